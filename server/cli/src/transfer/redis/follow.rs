//! `import redis:// --follow`: keeps a namespace equal to a Redis that is being written to.
//!
//! Hosting services refuse replication and `CONFIG SET`, but not broadcast tracking, which names every
//! key that changes. Tracking starts before the first copy, and each key that it names is copied afresh
//! after that. So a key that was read halfway through a change is read again. Whenever a name may have
//! been missed, everything is copied again.
//!
//! Tracking tells nothing of a stream's groups, so the drain compares those. Nor does it tell of [`UNTOLD`].

use std::collections::HashSet;
use std::pin::pin;
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::{Duration, Instant};

use bytes::Bytes;
use indicatif::ProgressBar;
use redis::{PushInfo, PushKind, Value, cmd};
use ringkeep_client::Client;
use serde_json::json;
use tokio::sync::watch;
use tokio::time::{sleep, timeout};

use super::compare::{self, Strays};
use super::keys::Copier;
use super::source::{Primaries, SCANNED_KEYS, Server, Source};
use super::{copy_all, exit_unless_partial, unfinished};
use crate::args::Import;
use crate::deletion::review_mirror;
use crate::failure::{Exit, Failure, Result};
use crate::output::{Output, counted};
use crate::signal::{interruptible, stop_requested};
use crate::transfer::writer::Writer;

/// Of the names that await their copy. Past it they are dropped, and everything is copied again.
const MAX_NAME_BYTES: usize = 256 << 20;
const NAME_OVERHEAD_BYTES: usize = 48;
const ROUND_PAUSE: Duration = Duration::from_millis(100);
const RETRY_PAUSE: Duration = Duration::from_secs(1);
const REPORT_EVERY: Duration = Duration::from_secs(2);
/// A link that is cut may say nothing.
const PING_TIMEOUT: Duration = Duration::from_secs(10);
/// The server's counts of these show that they have run.
const UNTOLD: [&str; 2] = ["swapdb", "xsetid"];

#[derive(Default)]
struct Changed {
    keys: HashSet<Vec<u8>>,
    bytes: usize,
    /// Why names may have been missed.
    gap: Option<&'static str>,
}

/// One primary's connection for tracking, and what it has been told.
struct Tracked(Server, Arc<Mutex<Changed>>);

struct Follower<'a> {
    source: &'a Source,
    client: &'a Client,
    out: Output,
    copier: Copier,
    stop: watch::Receiver<bool>,
    /// The namespace may have keys that Redis lacks.
    may_have_strays: bool,
    has_tracked: bool,
    full_copies: u64,
    changes: u64,
}

fn lock(changed: &Mutex<Changed>) -> MutexGuard<'_, Changed> {
    changed.lock().expect("nothing panics while it is held")
}

/// Hosting services may refuse to say.
async fn count_untold(primaries: &mut Primaries) -> Vec<Option<String>> {
    let mut counts = Vec::new();
    for server in &mut primaries.servers {
        let info = server.info("commandstats").await.ok();
        counts.extend(UNTOLD.map(|name| info.as_ref()?.get(&format!("cmdstat_{name}"))));
    }
    counts
}

impl Changed {
    fn take_push(&mut self, PushInfo { kind, data }: PushInfo) {
        match (kind, data.into_iter().next()) {
            (PushKind::Invalidate, Some(Value::Array(names))) => {
                for name in names {
                    let Value::BulkString(key) = name else { continue };
                    let bytes = NAME_OVERHEAD_BYTES + key.len();
                    self.bytes += if self.keys.insert(key) { bytes } else { 0 };
                }
                if self.bytes > MAX_NAME_BYTES {
                    let gap = Some("keys change faster than they are copied");
                    *self = Self { gap, ..Self::default() };
                }
            }
            (PushKind::Invalidate, _) => self.gap = Some("a database of Redis was flushed"),
            (PushKind::Disconnection, _) => self.gap = Some("the connection to Redis was lost"),
            _ => {}
        }
    }
}

impl Tracked {
    async fn start(source: &Source, server: &Server) -> Result<Self> {
        let changed = Arc::<Mutex<Changed>>::default();
        let own = changed.clone();
        let take = move |push| {
            lock(&own).take_push(push);
            Ok::<(), ()>(())
        };
        Ok(Self(source.track(server, take).await?, changed))
    }

    /// The keys that have changed, with every change that Redis had acknowledged before this call.
    async fn take(&mut self) -> Result<Vec<Vec<u8>>> {
        // Redis sends the names of one turn of its loop after the replies of that turn.
        for _ in 0..2 {
            let answer = timeout(PING_TIMEOUT, self.0.ask::<()>(&cmd("PING"))).await;
            answer.map_err(|_| Failure::unavailable("Redis has stopped answering"))??;
        }
        let Changed { keys, gap, .. } = std::mem::take(&mut *lock(&self.1));
        gap.map_or(Ok(keys.into_iter().collect()), |gap| Err(Failure::unavailable(gap)))
    }
}

impl Follower<'_> {
    /// Ends once a stop was requested, and all changes are copied.
    async fn run(&mut self) -> Result<()> {
        loop {
            let was_stopping = *self.stop.borrow();
            let failure = match self.follow().await {
                Ok(true) => return Ok(()),
                Ok(false) => {
                    return Err(Failure::refused(
                        "still_written",
                        "Redis is still being written to, so the namespace is behind it. Stop every \
                         writer, and run this again",
                    ));
                }
                Err(failure) => failure,
            };
            if !self.has_tracked {
                return Err(failure);
            }
            if was_stopping || self.copier.has_failed_to_write {
                return Err(unfinished(failure));
            }
            self.out.warning(&failure.and("Changes may have been missed, so all is copied again."));
            self.copier.flush().await.map_err(unfinished)?;
            sleep(RETRY_PAUSE).await;
        }
    }

    /// Copies everything, and then the changes. Returns whether the writers have stopped.
    async fn follow(&mut self) -> Result<bool> {
        let (mut primaries, mut tracked) = (self.source.connect_all().await?, Vec::new());
        for server in &primaries.servers {
            tracked.push(Tracked::start(self.source, server).await?);
        }
        self.has_tracked = true;
        let untold = count_untold(&mut primaries).await;
        self.copy_everything(&mut primaries).await?;
        let mut reported_at = None::<Instant>;
        loop {
            let (began, is_last) = (Instant::now(), *self.stop.borrow());
            self.copy_changes(&mut primaries, &mut tracked).await?;
            if is_last {
                self.copy_regrouped(&mut primaries).await?;
            }
            if is_last || reported_at.is_none_or(|at| at.elapsed() >= REPORT_EVERY) {
                self.source.check_unchanged(&mut primaries).await?;
                if count_untold(&mut primaries).await != untold {
                    return Err(Failure::unavailable("Redis has run SWAPDB or XSETID"));
                }
                self.report(began.elapsed(), is_last);
                reported_at = Some(Instant::now());
            }
            sleep(ROUND_PAUSE.saturating_sub(began.elapsed())).await;
            if is_last {
                return self.has_come_to_rest(&primaries, &mut tracked).await;
            }
        }
    }

    async fn copy_everything(&mut self, primaries: &mut Primaries) -> Result<()> {
        let total = primaries.count_keys().await?;
        self.out
            .note(format_args!("Copying {}. Leave the writers running.", counted(total, "key")));
        let had_strays = std::mem::replace(&mut self.may_have_strays, true);
        self.copier.tally = Default::default();
        self.copier.bar = self.out.progress("Copying keys", Some(total));
        let copied = copy_all(self.source, primaries, &mut self.copier).await;
        self.copier.bar = ProgressBar::hidden();
        copied?;
        let mut strays = Strays::new(self.client);
        while had_strays && let Some(page) = strays.next(primaries).await? {
            for key in page {
                self.copier.delete(key).await?;
            }
        }
        // One that fitted at an earlier copy must not stay as it was then.
        for key in Vec::from_iter(self.copier.tally.skipped.keys().cloned()) {
            self.copier.delete(key).await?;
        }
        self.full_copies += 1;
        Ok(())
    }

    async fn copy_changes(&mut self, primaries: &mut Primaries, all: &mut [Tracked]) -> Result<()> {
        for (server, tracked) in primaries.servers.iter_mut().zip(all) {
            let mut keys = tracked.take().await?;
            self.changes += keys.len() as u64;
            while !keys.is_empty() {
                let page = keys.split_off(keys.len().saturating_sub(SCANNED_KEYS));
                self.copier.copy_changed(server, page).await?;
            }
        }
        self.copier.flush().await
    }

    /// By server.
    async fn regrouped(&self, primaries: &Primaries) -> Result<Vec<Vec<Bytes>>> {
        let mut all = Vec::new();
        for (place, server) in primaries.servers.iter().enumerate() {
            let streams =
                self.copier.tally.streams.iter().map(|(key, &has_groups)| (key, has_groups));
            let own = Vec::from_iter(streams.filter(|(key, _)| primaries.place_of(key) == place));
            all.push(compare::regrouped(&mut server.clone(), self.client, &own).await?);
        }
        Ok(all)
    }

    async fn copy_regrouped(&mut self, primaries: &mut Primaries) -> Result<()> {
        for (keys, server) in
            self.regrouped(primaries).await?.into_iter().zip(&mut primaries.servers)
        {
            self.changes += keys.len() as u64;
            for page in keys.chunks(SCANNED_KEYS) {
                self.copier
                    .copy_changed(server, page.iter().map(|key| key.to_vec()).collect())
                    .await?;
            }
        }
        self.copier.flush().await
    }

    /// Expiries and other databases' keys are named too, so only a key that differs tells of a writer.
    async fn has_come_to_rest(&self, primaries: &Primaries, all: &mut [Tracked]) -> Result<bool> {
        let mut keys = self.regrouped(primaries).await?.concat();
        for tracked in all {
            keys.extend(tracked.take().await?.into_iter().map(Bytes::from));
        }
        keys.retain(|key| !self.copier.tally.skipped.contains_key(key));
        Ok(compare::some(primaries, self.client, keys).await?.is_empty())
    }

    fn report(&self, lag: Duration, is_last: bool) {
        let json = json!({ "lag_ms": lag.as_millis() as u64, "changes": self.changes });
        let advice = match (is_last, lag < Duration::from_secs(1)) {
            (true, _) => "",
            (false, true) => " To finish, stop the writers and press Ctrl-C.",
            (false, false) => " It is catching up.",
        };
        let (seconds, changes) = (lag.as_secs_f64(), counted(self.changes, "change"));
        self.out.notice(
            "following",
            &json,
            format_args!("Lag {seconds:.2} s, after {changes}.{advice}"),
        );
    }
}

pub async fn run(source: &Source, client: &Client, args: &Import, out: Output) -> Result<Exit> {
    let may_have_strays = review_mirror(client, args.caution, out).await?;
    let (stop_sender, stop) = watch::channel(false);
    let writer = Writer::new(client.clone(), ProgressBar::hidden());
    let mut follower = Follower {
        source,
        client,
        out,
        copier: Copier::new(Some(writer), ProgressBar::hidden()),
        stop,
        may_have_strays,
        has_tracked: false,
        full_copies: 0,
        changes: 0,
    };
    {
        let (stopped, mut following) = (stop_requested()?, pin!(follower.run()));
        tokio::select! {
            ended = &mut following => ended?,
            () = stopped => {
                stop_sender.send_replace(true);
                out.note("Draining. Press Ctrl-C again to leave the copy unfinished.");
                let again = stop_requested()?;
                tokio::select! {
                    ended = following => ended?,
                    () = again => return Err(unfinished(Failure::other("interrupted"))),
                }
            }
        }
    }
    let Follower { copier, full_copies, changes, .. } = follower;
    let (namespace, skipped) = (client.namespace(), copier.tally.skipped_by_reason());
    let mut json = json!({ "namespace": namespace, "full_copies": full_copies, "changes": changes, "skipped": skipped });
    let drained = format!("Drained: namespace {namespace} has every change that Redis had.");
    if !args.verify {
        out.result(&json, drained)?;
        return Ok(exit_unless_partial(&skipped, "is", out));
    }
    out.notice("drained", &json, drained);
    let verdict = interruptible(compare::all(source, client, out)).await?;
    json["verify"] = json!(verdict);
    out.result(&json, &verdict)?;
    Ok(verdict.exit(out))
}
