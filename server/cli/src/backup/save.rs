//! `backup`: every shard in turn, all as of one cut, while the cluster serves.

use std::cell::Cell;
use std::path::Path;
use std::time::{Duration, SystemTime};

use bytesize::ByteSize;
use indicatif::ProgressBar;
use ringkeep_cluster::address_of;
use ringkeep_proto::v1::{self, ClusterMap, CutStep, ExportShardRequest, backup_entry::Kind};
use ringkeep_routing::WireClient;
use ringkeep_routing::commit::{self, is_conflict, tend_cut};
use ringkeep_routing::dial::error_of;
use serde_json::json;
use tokio::time::{Instant, sleep, timeout};

use super::file::{Header, Writer};
use super::restore;
use crate::cluster::admin::{self, Admin, CALL_TIMEOUT, Found, POLL_INTERVAL};
use crate::failure::{Exit, Failure, Result};
use crate::output::{Output, counted};
use crate::signal::interruptible;
use crate::users;

/// How long a shard may go without a leader that takes the call.
pub const LEADER_WAIT: Duration = Duration::from_secs(30);
/// How often a node that is still spooling a shard is checked for life.
const LIFE_CHECK_INTERVAL: Duration = Duration::from_secs(5);
/// Of the cut, which lasts a minute.
const KEEP_INTERVAL: Duration = Duration::from_secs(10);

pub async fn run(
    path: &Path,
    admin: &Admin,
    timeout: Option<Duration>,
    out: Output,
) -> Result<Exit> {
    let unchanged = |failure: Failure| failure.and(format!("{path:?} is unchanged."));
    let found = admin.find(CALL_TIMEOUT).await.map_err(unchanged)?;
    let (client, shards) =
        (WireClient::from_map(found.map.clone(), admin.dialer.clone()), found.map.shard_count());
    let (patience, cut, next_shard) = (timeout.unwrap_or(LEADER_WAIT), Cell::new(0), Cell::new(0));
    let tend = |step, on| tend_cut(&client, cut.get(), step, on, CALL_TIMEOUT);
    let save = async {
        if restore::is_unfinished(admin, &found).await {
            return Err(Failure::unavailable(restore::UNFINISHED));
        }
        let mut backup = Backup::start(path, admin, &found, Vec::new(), out).await?;
        cut.set(commit::cut(&client, patience).await.map_err(|error| {
            Failure::from(error)
                .and("If a majority is lost for good, see `ringkeep cluster recover --help`.")
        })?);
        for shard in 0..shards {
            backup.copy_from_leader(shard, cut.get(), patience).await?;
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
    let saved = tokio::select! { saved = interruptible(save) => saved, never = keep => never };
    if cut.get() != 0 {
        let _ = tend(CutStep::End, next_shard.get()..shards).await;
    }
    let Saved { keys, filters, bytes } = saved.map_err(unchanged)?;
    let text = format!(
        "Saved {} and {} to {path:?} ({}).",
        counted(keys, "key"),
        counted(filters, "filter"),
        ByteSize(bytes)
    );
    out.result(&json!({ "keys": keys, "filters": filters, "bytes": bytes }), text)
        .map(|()| Exit::Done)
}

#[derive(Clone, Copy, Default)]
pub struct Saved {
    pub keys: u64,
    pub filters: u64,
    pub bytes: u64,
}

pub struct Backup<'a> {
    admin: &'a Admin,
    path: &'a Path,
    map: ClusterMap,
    survey: Option<ringkeep_cluster::Survey>,
    writer: Writer,
    saved: Saved,
    bar: ProgressBar,
}

fn unwritable(path: &Path, error: std::io::Error) -> Failure {
    Failure::other(format!("cannot write {path:?}: {error}"))
}

impl<'a> Backup<'a> {
    pub async fn start(
        path: &'a Path,
        admin: &'a Admin,
        found: &Found,
        caveats: Vec<String>,
        out: Output,
    ) -> Result<Self> {
        let taken_at_us = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_micros() as u64;
        let users = users::list(admin, found, true).await?;
        let header = Header { cluster_id: found.map.cluster_id, taken_at_us, users, caveats };
        let writer = Writer::create(path, &header, found.map.feature_level)
            .map_err(|error| unwritable(path, error))?;
        let (map, bar) = (found.map.clone(), out.progress("Saving keys", None));
        Ok(Self { admin, path, map, survey: None, writer, saved: Saved::default(), bar })
    }

    /// Starts the shard again if its leader changes or dies.
    pub async fn copy_from_leader(
        &mut self,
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
                Some((leader, _)) => match self.copy(leader, ExportShardRequest { shard, salvage: false, cut }).await? {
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
        &mut self,
        node_id: u64,
        request: ExportShardRequest,
    ) -> Result<admin::Answer<u64>> {
        let (mark, before, dialer) = (self.writer.mark(), self.saved, &self.admin.dialer);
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
                for entry in &chunk.entries {
                    self.saved.keys += u64::from(matches!(
                        entry.kind,
                        Some(Kind::Key(v1::BackupKey { continued: false, .. }))
                    ));
                    self.saved.filters += u64::from(matches!(entry.kind, Some(Kind::Bloom(_))));
                }
                self.bar.set_position(self.saved.keys);
                (time_us, write_failure) = (chunk.time_us, self.writer.frame(&chunk).err());
                if write_failure.is_some() {
                    return Ok(time_us);
                }
            }
        }
        .await;
        write_failure.map_or(Ok(()), |error| Err(unwritable(self.path, error)))?;
        match &copied {
            Err(error) if error.code().is_denial() || is_conflict(error) => {
                return Err(error.clone().into());
            }
            Err(_) => {
                self.saved = before;
                self.writer.rewind(&mark).map_err(|error| unwritable(self.path, error))?;
            }
            Ok(_) => {}
        }
        Ok(copied)
    }

    pub fn finish(self) -> Result<Saved> {
        let bytes = self.writer.finish().map_err(|error| unwritable(self.path, error))?;
        Ok(Saved { bytes, ..self.saved })
    }
}
