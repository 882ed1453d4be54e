//! The backups that nodes take by themselves.
//!
//! Every node that has a schedule looks whether one is due, and the one that gets the lock takes it.
//! A backup counts only once it has been read back whole, and only then are older ones deleted. Its
//! name has the cluster's id, so a new and empty cluster deletes none of its predecessor's.

use std::io;
use std::time::{Duration, Instant, SystemTime};

use prost::Message;
use ringkeep_client::{Client, LockGuard};
use ringkeep_proto::HexId;
use ringkeep_proto::schedule::{BackupStatus, NAMESPACE, STATUS_KEY};

use super::contents::Contents;
use super::place::Archive;
use super::save::{self, Saved};
use crate::cluster::admin::{CALL_TIMEOUT, Found};
use crate::failure::{Failure, Result};
use crate::output::Output;
use crate::target::Target;

pub const DEFAULT_EVERY: Duration = Duration::from_secs(6 * 3_600);
pub const DEFAULT_KEEP: u32 = 28;
const LOCK: &str = "backup";
const SUFFIX: &str = ".backup";
/// So that a schedule which was turned off is forgotten.
const STATUS_TTL: Duration = Duration::from_secs(24 * 3_600);
const REFRESH_INTERVAL: Duration = Duration::from_secs(3_600);
const MAX_LOOK_INTERVAL: Duration = Duration::from_secs(30);
const MAX_RETRY_PAUSE: Duration = Duration::from_secs(300);
/// The backup is whole, and the status cannot say so, as when the disks are full.
const UNRECORDED: &str = "unrecorded";
/// No bars, and no notes.
const QUIET: Output = Output { json: true };

pub struct Schedule {
    pub folder: Archive,
    pub every: Duration,
    pub keep: u32,
}

impl Schedule {
    /// Runs until the process ends, on threads of its own: it waits for the store, and the node must not.
    pub fn start(self, node: Target) -> io::Result<()> {
        let mut builder = tokio::runtime::Builder::new_multi_thread();
        let runtime = builder.worker_threads(1).thread_name("backup").enable_all().build()?;
        let thread = std::thread::Builder::new().name("backup".into());
        thread.spawn(move || runtime.block_on(self.run(&node))).map(drop)
    }

    async fn run(&self, node: &Target) {
        let mut refreshed_at: Option<Instant> = None;
        loop {
            tokio::time::sleep((self.every / 10).min(MAX_LOOK_INTERVAL)).await;
            // Anew each time, since certificates are renewed.
            let Ok(client) = node.connect().await else { continue };
            let must_refresh = refreshed_at.is_none_or(|at| at.elapsed() >= REFRESH_INTERVAL);
            let turn = self.take_turn(&client.with_namespace(NAMESPACE), node, must_refresh).await;
            let _ = client.close().await;
            match turn {
                Ok(true) => refreshed_at = Some(Instant::now()),
                Ok(false) => {}
                Err(failure) => {
                    tracing::error!(cause = failure.message, "a scheduled backup has failed");
                    let longest =
                        if failure.code == UNRECORDED { self.every } else { MAX_RETRY_PAUSE };
                    tokio::time::sleep(self.every.min(longest)).await;
                }
            }
        }
    }

    /// Returns whether it has written the status.
    async fn take_turn(&self, client: &Client, node: &Target, must_refresh: bool) -> Result<bool> {
        // A cluster that is down has alerts of its own.
        let Ok((found, status)) = self.read(client, node).await else { return Ok(false) };
        if !must_refresh && !status.is_due(found.cluster_time_us) {
            return Ok(false);
        }
        let Ok(Some(guard)) = client.lock(LOCK).try_acquire().await else { return Ok(false) };
        let held = guard.run(async {
            let (found, mut status) = self.read(client, node).await?;
            if !status.is_due(found.cluster_time_us) {
                return write(client, &guard, &status).await;
            }
            let taken = self.take((client, &guard), node, &found, &mut status).await;
            status.problem = taken.as_ref().err().map(|f| f.message.clone()).unwrap_or_default();
            taken.and(write(client, &guard, &status).await)
        });
        held.await?.map(|()| true)
    }

    async fn read(&self, client: &Client, node: &Target) -> Result<(Found, BackupStatus)> {
        let record = client.get(STATUS_KEY).await?;
        let found = node.admin()?.find(CALL_TIMEOUT).await?;
        if found.cluster_time_us == 0 {
            return Err(Failure::unavailable("the cluster does not know its time yet"));
        }
        let first = || BackupStatus { since_us: found.cluster_time_us, ..Default::default() };
        let status = record.and_then(|r| BackupStatus::decode(r.value).ok()).unwrap_or_else(first);
        Ok((found, BackupStatus { every_us: self.every.as_micros() as u64, ..status }))
    }

    async fn take(
        &self,
        (client, guard): (&Client, &LockGuard),
        node: &Target,
        found: &Found,
        status: &mut BackupStatus,
    ) -> Result<()> {
        let prefix = format!("ringkeep-{}-", HexId(found.map.cluster_id));
        let is_ours = |name: &str| {
            let time = name.strip_prefix(&prefix).and_then(|rest| rest.strip_suffix(SUFFIX));
            time.is_some_and(|time| time.bytes().all(|b| b.is_ascii_digit() || b"TZ".contains(&b)))
        };
        let untidy = |error| Failure::other(format!("cannot tidy {}: {error}", self.folder));
        if is_ours(&status.unfinished) {
            let left = self.folder.child(&status.unfinished).place;
            left.abandon(&status.upload_id).and_then(|()| left.delete()).map_err(untidy)?;
        }

        let began = SystemTime::UNIX_EPOCH + Duration::from_micros(found.cluster_time_us);
        let time = humantime::format_rfc3339_seconds(began).to_string().replace(['-', ':'], "");
        let name = format!("{prefix}{time}{SUFFIX}");
        let archive = self.folder.child(&name);
        let sink = save::create(&archive)?;
        (status.unfinished, status.upload_id) = (name.clone(), sink.id());
        // The disks may be too full for that, and the backup is then all the more needed.
        let _ = write(client, guard, status).await;
        tracing::info!(name, "taking a scheduled backup");
        let never = std::future::pending();
        let Saved { keys, bytes, .. } =
            save::take((&archive, sink), &node.admin()?, None, never, QUIET).await?;
        Contents::read(&archive, None, QUIET)?;
        tracing::info!(name, keys, bytes, "the backup is whole");

        (status.unfinished, status.upload_id) = Default::default();
        (status.latest, status.latest_at_us, status.latest_bytes) =
            (name, found.cluster_time_us, bytes);
        // First, or the next holder of the lock would delete this one as unfinished.
        let recorded = write(client, guard, status).await;
        let mut names = self.folder.place.list(&prefix).map_err(untidy)?;
        names.retain(|name| is_ours(name) && *name != status.latest);
        names.truncate((names.len() + 1).saturating_sub(self.keep as usize));
        names.iter().try_for_each(|name| self.folder.child(name).place.delete()).map_err(untidy)?;
        recorded.map_err(|failure| Failure { code: UNRECORDED, ..failure })
    }
}

async fn write(client: &Client, guard: &LockGuard, status: &BackupStatus) -> Result<()> {
    client.put(STATUS_KEY, status.encode_to_vec()).ttl(STATUS_TTL).fence(guard.fence()).await?;
    Ok(())
}
