//! A *pass*: one connection that reads the database's log, from the stored position until something
//! fails.

use std::convert::Infallible;
use std::fmt;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail};
use futures_util::StreamExt;
use futures_util::stream::BoxStream;
use ringkeep_client::{Client, Fence};
use ringkeep_proto::follower;
use serde::{Deserialize, Serialize};
use tokio::sync::{mpsc, watch};
use tokio::task::JoinSet;
use tokio::time::sleep;

use crate::batch::Batch;
use crate::database::{
    self, Database, Event, Inspection, Log, Position, Unreadable, place, promptly,
};
use crate::failures::Failures;
use crate::invalidate::Invalidator;
use crate::{Rules, Severity, filters};

const STORE_EVERY: Duration = Duration::from_millis(200);
const NOTE_END_EVERY: Duration = Duration::from_millis(250);
const INSPECT_EVERY: Duration = Duration::from_secs(1);
const MAX_VISIBILITY_POLL: Duration = Duration::from_millis(100);

/// Every change before the position is handled, for the rules of these shapes. A stored format.
#[derive(Default, Serialize, Deserialize)]
struct Stored {
    position: Option<Position>,
    shapes: Vec<String>,
}

/// A table or a setting has changed, and a new pass must look at it afresh.
#[derive(Debug)]
pub struct Reshaped;

impl fmt::Display for Reshaped {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("the database's tables or settings have changed")
    }
}

struct Pass<'a> {
    invalidator: &'a Invalidator,
    rules: &'a Arc<Rules>,
    database: Arc<dyn Database>,
    own: Client,
    fence: &'a Fence,
}

/// What an inspection means for each rule.
struct Sight {
    shapes: Vec<String>,
    /// The rules whose changes may be missed, each with the cause.
    blind: Vec<(usize, String)>,
    /// Why the log cannot be read at all.
    obstacle: Option<String>,
}

impl Sight {
    fn of(Inspection { mut problems, shapes }: Inspection, invalidator: &Invalidator) -> Self {
        problems.retain(|problem| problem.severity == Severity::Error);
        let cause = |rule| {
            problems
                .iter()
                .find(|p| p.rule.is_none_or(|own| own == rule))
                .map(|p| p.message.clone())
        };
        let rules = &invalidator.rules.all;
        let namespaces = [invalidator.cache.namespace(), invalidator.client.namespace()];
        let shape = |(index, shape)| {
            let rule: &crate::rules::Rule = &rules[index];
            format!(
                "{} in {namespaces:?}: {shape}{}",
                rule.summary(),
                cause(index).unwrap_or_default()
            )
        };
        Self {
            shapes: shapes.into_iter().enumerate().map(shape).collect(),
            blind: (0..rules.len()).filter_map(|rule| Some((rule, cause(rule)?))).collect(),
            obstacle: problems
                .iter()
                .find(|problem| problem.rule.is_none())
                .map(|p| p.message.clone()),
        }
    }
}

pub async fn run(
    invalidator: &Invalidator,
    fence: &Fence,
    failures: &mut Failures,
) -> Result<Infallible> {
    let (rules, own) = (&invalidator.rules, invalidator.client.with_namespace(follower::NAMESPACE));
    Pass { invalidator, rules, database: database::connect(rules).await?, own, fence }
        .run(failures)
        .await
}

impl Pass<'_> {
    async fn run(&self, failures: &mut Failures) -> Result<Infallible> {
        let sight = self.inspect().await?;
        if let Some(obstacle) = sight.obstacle {
            self.invalidator.apply(Batch::of_gaps(&self.rules.all, sight.blind)).await;
            self.store(None, Vec::new()).await?;
            bail!("{obstacle}; `ringkeep follow --check` says how to mend that");
        }
        // A record that cannot be read is as good as none.
        let stored = self.own.get(self.key()).await?;
        let stored: Stored = stored
            .and_then(|record| serde_json::from_slice(&record.value).ok())
            .unwrap_or_default();
        let (confirm, confirmed) = watch::channel(0);
        let log = self.open(stored.position, confirmed, failures).await?;

        let changed = "its table or its rule has changed in a way that the log does not tell";
        let cause =
            |shape| log.gap.clone().or((!stored.shapes.contains(shape)).then(|| changed.into()));
        let gaps =
            sight.shapes.iter().enumerate().filter_map(|(rule, shape)| Some((rule, cause(shape)?)));
        self.invalidator.apply(Batch::of_gaps(&self.rules.all, gaps)).await;
        self.store(Some(log.start.clone()), sight.shapes.clone()).await?;
        self.invalidator.progress.note_reached(place(&log.start.file, log.start.offset));
        tracing::info!("following the database");

        let start = log.start.clone();
        let Err(error) = self.follow(log, confirm, &sight).await;
        if self.invalidator.progress.has_caught_up() {
            failures.clear();
        } else if !error.is::<Reshaped>() {
            failures.note(&start, format!("{error:#}"));
        }
        Err(error)
    }

    /// Opens the log at its end instead, if passes keep failing from this position.
    async fn open(
        &self,
        from: Option<Position>,
        confirmed: watch::Receiver<u64>,
        failures: &mut Failures,
    ) -> Result<Log> {
        if let Some(cause) = from.as_ref().and_then(|from| failures.cause_to_skip(from)) {
            return Ok(Log { gap: Some(cause), ..self.database.open(None, confirmed).await? });
        }
        self.database.open(from.clone(), confirmed).await.inspect_err(|error| {
            if let Some(from) = from.filter(|_| error.is::<Unreadable>()) {
                failures.note(&from, format!("{error:#}"));
            }
        })
    }

    async fn follow(
        &self,
        log: Log,
        confirm: watch::Sender<u64>,
        sight: &Sight,
    ) -> Result<Infallible> {
        let ((sender, batches), (handle, handled)) = (mpsc::channel(1), watch::channel(log.start));
        // On a task, since the binlog's decoder can panic. It ends when this is dropped.
        let mut reader = JoinSet::new();
        reader.spawn(read(self.rules.clone(), log.events, sender));
        let has_sight = |rule: &usize| sight.blind.iter().all(|(blind, _)| blind != rule);
        let seen = (0..self.rules.all.len()).filter(has_sight);
        tokio::select! {
            Some(ended) = reader.join_next() => ended.context(Unreadable)?,
            ended = self.apply(batches, handle) => ended,
            ended = self.store_positions(handled, confirm, &sight.shapes) => ended,
            ended = self.note_ends() => ended,
            ended = self.watch_shapes(&sight.shapes) => ended,
            never = filters::keep(self.invalidator, &*self.database, seen) => match never {},
        }
    }

    fn key(&self) -> String {
        format!("position/{}", self.rules.name)
    }

    async fn store(&self, position: Option<Position>, shapes: Vec<String>) -> Result<()> {
        let json = serde_json::to_vec(&Stored { position, shapes })?;
        self.own
            .put(self.key(), json)
            .fence(self.fence.clone())
            .await
            .context("cannot store the position")?;
        Ok(())
    }

    async fn inspect(&self) -> Result<Sight> {
        Ok(Sight::of(promptly(self.database.inspect()).await?, self.invalidator))
    }

    async fn apply(
        &self,
        mut batches: mpsc::Receiver<Batch>,
        handle: watch::Sender<Position>,
    ) -> Result<Infallible> {
        while let Some(mut batch) = batches.recv().await {
            let mut pause = Duration::from_millis(1);
            while !batch.commits.is_empty()
                && !promptly(self.database.are_visible(&batch.commits)).await?
            {
                sleep(pause).await;
                pause = MAX_VISIBILITY_POLL.min(2 * pause);
            }
            let position = batch.position.take();
            self.invalidator.apply(batch).await;
            if let Some(position) = position {
                self.invalidator.progress.note_reached(place(&position.file, position.offset));
                handle
                    .send_if_modified(|last| std::mem::replace(last, position.clone()) != position);
            }
        }
        // The reader has ended, and says why.
        std::future::pending().await
    }

    async fn store_positions(
        &self,
        mut handled: watch::Receiver<Position>,
        confirm: watch::Sender<u64>,
        shapes: &[String],
    ) -> Result<Infallible> {
        loop {
            handled.changed().await?;
            let position = handled.borrow_and_update().clone();
            match self.store(Some(position.clone()), shapes.into()).await {
                Ok(()) => drop(confirm.send_replace(position.offset)),
                Err(error) => {
                    self.invalidator.progress.note_problem(format!("{error:#}"));
                    handled.mark_changed();
                }
            }
            sleep(STORE_EVERY).await;
        }
    }

    async fn note_ends(&self) -> Result<Infallible> {
        loop {
            let asked_at = Instant::now();
            self.invalidator.progress.note_end(asked_at, promptly(self.database.end()).await?);
            sleep(NOTE_END_EVERY).await;
        }
    }

    async fn watch_shapes(&self, shapes: &[String]) -> Result<Infallible> {
        loop {
            sleep(INSPECT_EVERY).await;
            let sight = self.inspect().await?;
            if sight.shapes != shapes {
                bail!(Reshaped);
            }
            if let Some((_, cause)) = sight.blind.first() {
                self.invalidator.progress.note_problem(cause.clone());
                self.invalidator.apply(Batch::of_gaps(&self.rules.all, sight.blind)).await;
            }
        }
    }
}

/// Hands over a batch whenever one can be taken, so a lone change never waits for company.
async fn read(
    rules: Arc<Rules>,
    mut events: BoxStream<'static, Result<Vec<Event>>>,
    sender: mpsc::Sender<Batch>,
) -> Result<Infallible> {
    let mut batch = Batch::default();
    loop {
        tokio::select! {
            biased;
            next = events.next(), if !batch.is_full() => {
                let events = next.context("the database has closed its log")?.context(Unreadable)?;
                events.into_iter().for_each(|event| batch.push(&rules.all, event));
            }
            room = sender.reserve(), if !batch.is_empty() => room?.send(batch.take()),
        }
    }
}
