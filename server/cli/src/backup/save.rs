//! `backup`: every shard in turn, all as of one cut, while the cluster serves.

use std::cell::Cell;
use std::io;
use std::time::{Duration, SystemTime};

use bytesize::ByteSize;
use indicatif::ProgressBar;
use ringkeep_cluster::address_of;
use ringkeep_proto::schedule;
use ringkeep_proto::v1::{self, ClusterMap, CutStep, ExportShardRequest, backup_entry::Kind};
use ringkeep_routing::WireClient;
use ringkeep_routing::commit::{self, is_conflict, tend_cut};
use ringkeep_routing::dial::error_of;
use serde_json::json;
use tokio::time::{Instant, sleep, timeout};

use super::file::{Header, Writer};
use super::place::{Archive, Place, Sink};
use super::restore;
use crate::cluster::admin::{self, Admin, CALL_TIMEOUT, POLL_INTERVAL};
use crate::failure::{Exit, Failure, Result};
use crate::output::{Output, counted};
use crate::signal::stop_requested;
use crate::users;

/// How long a shard may go without a leader that takes the call.
pub const LEADER_WAIT: Duration = Duration::from_secs(30);
/// How often a node that is still spooling a shard is checked for life.
const LIFE_CHECK_INTERVAL: Duration = Duration::from_secs(5);
/// Of the cut, which lasts a minute.
const KEEP_INTERVAL: Duration = Duration::from_secs(10);

pub async fn run(
    archive: &Archive,
    admin: &Admin,
    timeout: Option<Duration>,
    out: Output,
) -> Result<Exit> {
    let taken = async {
        let (stop, sink) = (stop_requested()?, create(archive)?);
        take((archive, sink), admin, timeout, stop, out).await
    };
    let Saved { keys, filters, bytes } =
        taken.await.map_err(|failure| archive.unchanged(failure))?;
    let text = format!(
        "Saved {} and {} to {archive} ({}).",
        counted(keys, "key"),
        counted(filters, "filter"),
        ByteSize(bytes)
    );
    let json = json!({ "keys": keys, "filters": filters, "bytes": bytes });
    match archive.place {
        Place::Standard => out.notice("backup", &json, text),
        _ => out.result(&json, text)?,
    }
    Ok(Exit::Done)
}

pub fn create(archive: &Archive) -> Result<Sink> {
    archive.place.create().map_err(|error| unwritable(archive, error))
}

/// Gives up when `stop` completes.
pub async fn take(
    to: (&Archive, Sink),
    admin: &Admin,
    timeout: Option<Duration>,
    stop: impl Future<Output = ()>,
    out: Output,
) -> Result<Saved> {
    let found = admin.find(CALL_TIMEOUT).await?;
    let (client, shards) =
        (WireClient::from_map(found.map.clone(), admin.dialer.clone()), found.map.shard_count());
    let (patience, cut, next_shard) = (timeout.unwrap_or(LEADER_WAIT), Cell::new(0), Cell::new(0));
    let tend = |step, on| tend_cut(&client, cut.get(), step, on, CALL_TIMEOUT);
    let save = async {
        if restore::is_unfinished(admin, &found).await {
            return Err(Failure::unavailable(restore::UNFINISHED));
        }
        let users = users::list(admin, &found, true).await?;
        let mut backup = Backup::start(to, &found.map, users, Vec::new(), out)?;
        let mut nodes = Nodes::new(admin, found.map.clone());
        cut.set(commit::cut(&client, patience).await.map_err(|error| {
            Failure::from(error)
                .and("If a majority is lost for good, see `ringkeep cluster recover --help`.")
        })?);
        for shard in 0..shards {
            nodes.copy_from_leader(&mut backup, shard, cut.get(), patience).await?;
            next_shard.set(shard + 1);
            // Its writes cost more for as long as it has the cut, which ends by itself anyway.
            let _ = tend(CutStep::End, shard..shard + 1).await;
        }
        backup.finish()
    };
    let keep = async {
        loop {
            sleep(KEEP_INTERVAL).await;
            // A cut that has ended shows when its shard is copied.
            if cut.get() != 0 {
                let _ = tend(CutStep::Keep, next_shard.get()..shards).await;
            }
        }
    };
    let saved = tokio::select! {
        biased;
        () = stop => Err(Failure::other("interrupted")),
        never = keep => never,
        saved = save => saved,
    };
    if cut.get() != 0 {
        let _ = tend(CutStep::End, next_shard.get()..shards).await;
    }
    saved
}

#[derive(Clone, Copy, Default)]
pub struct Saved {
    pub keys: u64,
    pub filters: u64,
    pub bytes: u64,
}

/// A backup that is being written.
pub struct Backup<'a> {
    archive: &'a Archive,
    writer: Writer,
    saved: Saved,
    bar: ProgressBar,
}

fn unwritable(archive: &Archive, error: io::Error) -> Failure {
    Failure::other(format!("cannot write {archive}: {error}"))
}

/// What tells of its backups, and of its restores.
fn is_of_this_cluster_alone(key: &v1::BackupKey) -> bool {
    match &key.namespace[..] {
        schedule::NAMESPACE => key.key == schedule::STATUS_KEY,
        restore::MARKER_NAMESPACE => {
            key.key.starts_with(restore::NAMESPACE_MARKER_PREFIX.as_bytes())
        }
        _ => false,
    }
}

impl<'a> Backup<'a> {
    pub fn start(
        (archive, sink): (&'a Archive, Sink),
        map: &ClusterMap,
        users: Vec<v1::User>,
        caveats: Vec<String>,
        out: Output,
    ) -> Result<Self> {
        let taken_at_us = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_micros() as u64;
        let header = Header { cluster_id: map.cluster_id, taken_at_us, users, caveats };
        let writer = Writer::create(sink, archive.key.as_ref(), &header, map.feature_level)
            .map_err(|error| unwritable(archive, error))?;
        let bar = out.progress("Saving keys", None);
        Ok(Self { archive, writer, saved: Saved::default(), bar })
    }

    pub fn add(&mut self, mut chunk: v1::ExportShardResponse) -> Result<()> {
        chunk.entries.retain(|entry| match &entry.kind {
            Some(Kind::Key(key)) if is_of_this_cluster_alone(key) => false,
            kind => {
                self.saved.keys +=
                    u64::from(matches!(kind, Some(Kind::Key(key)) if !key.continued));
                self.saved.filters += u64::from(matches!(kind, Some(Kind::Bloom(_))));
                true
            }
        });
        self.bar.set_position(self.saved.keys);
        self.writer.frame(&chunk).map_err(|error| unwritable(self.archive, error))
    }

    pub fn finish(self) -> Result<Saved> {
        let bytes = self.writer.finish().map_err(|error| unwritable(self.archive, error))?;
        Ok(Saved { bytes, ..self.saved })
    }
}

/// The running nodes that shards are copied from.
pub struct Nodes<'a> {
    admin: &'a Admin,
    map: ClusterMap,
    survey: Option<ringkeep_cluster::Survey>,
}

impl<'a> Nodes<'a> {
    pub fn new(admin: &'a Admin, map: ClusterMap) -> Self {
        Self { admin, map, survey: None }
    }

    /// Starts the shard again if its leader changes or dies.
    pub async fn copy_from_leader(
        &mut self,
        backup: &mut Backup<'_>,
        shard: u32,
        cut: u64,
        patience: Duration,
    ) -> Result<()> {
        let mut failing_since = None;
        loop {
            let survey = match self.survey.take() {
                Some(survey) => survey,
                None => self.admin.survey(&self.map, CALL_TIMEOUT).await?,
            };
            let cause = match survey.leader(shard) {
                None => "it has no leader; if its majority is lost for good, see `ringkeep cluster recover --help`".into(),
                Some((leader, _)) => match self.copy(backup, leader, ExportShardRequest { shard, salvage: false, cut }).await? {
                    Ok(_) => {
                        self.survey = Some(survey);
                        return Ok(());
                    }
                    Err(error) => error.message,
                },
            };
            if failing_since.get_or_insert_with(Instant::now).elapsed() >= patience {
                return Err(Failure::unavailable(format!("cannot save shard {shard}: {cause}")));
            }
            sleep(POLL_INTERVAL).await;
            self.map = self.admin.find_again(&self.map).await?.map;
        }
    }

    /// Returns the cluster time of the shard's last entry. After the inner error, nothing of the
    /// shard is in the file.
    pub async fn copy(
        &self,
        backup: &mut Backup<'_>,
        node_id: u64,
        request: ExportShardRequest,
    ) -> Result<admin::Answer<u64>> {
        let (mark, before, dialer) = (backup.writer.mark(), backup.saved, &self.admin.dialer);
        let at = (address_of(&self.map, node_id), Some(node_id));
        let export = async |connection| admin::client(connection).export_shard(request).await;
        // A stranger at the member's address would send another cluster's shard.
        let check = async || {
            let found =
                dialer.describe(at, CALL_TIMEOUT).await?.node.is_some_and(|n| n.node_id == node_id);
            found.then_some(()).ok_or_else(|| {
                v1::Error::new(v1::ErrorCode::WrongNode, "another node has its address")
            })
        };
        let mut write_failure = None;
        let copied: admin::Answer<u64> = async {
            let (mut chunks, mut time_us) = (dialer.call(at, CALL_TIMEOUT, export).await?, 0);
            check().await?;
            loop {
                let Ok(next) = timeout(LIFE_CHECK_INTERVAL, chunks.message()).await else {
                    check().await?;
                    continue;
                };
                let Some(chunk) = next.map_err(|status| error_of(&status))? else {
                    return Ok(time_us);
                };
                (time_us, write_failure) = (chunk.time_us, backup.add(chunk).err());
                if write_failure.is_some() {
                    return Ok(time_us);
                }
            }
        }
        .await;
        write_failure.map_or(Ok(()), Err)?;
        let Err(error) = &copied else { return Ok(copied) };
        if error.code().is_denial() || is_conflict(error) {
            return Err(error.clone().into());
        }
        backup.saved = before;
        match backup.writer.rewind(&mark).map_err(|error| unwritable(backup.archive, error))? {
            true => Ok(copied),
            false => Err(Failure::unavailable(format!(
                "shard {} broke off while it was being sent ({error}); try again",
                request.shard
            ))),
        }
    }
}
