//! Reads the replicas of a node that does not run, for `cluster recover`.

use std::collections::BTreeMap;
use std::path::Path;

use ringkeep_proto::v1::{ReplicaStatus, StatusResponse};
use ringkeep_shard::Purpose;
use ringkeep_storage::{Cache, DataDir, DirLock, Log};

use super::export::{self, Exported};
use crate::Error;
use crate::core::log::recovery::{Recovered, Replay};
use crate::core::replica::Logged;
use crate::core::{Config, Meta, Storage};

const MEMORY_BYTES: u64 = 32 << 20;

pub struct Salvage {
    pub node_id: u64,
    pub meta: Meta,
    replicas: BTreeMap<u32, Recovered>,
    storage: Storage,
    _lock: DirLock,
}

impl Salvage {
    /// It recovers the log and the engine as a start does, and changes no data.
    pub fn open(path: &Path) -> Result<Self, Error> {
        let (node_id, engine) = DataDir::identify(path)?;
        let dir = DataDir::open(path, engine, MEMORY_BYTES, Config::SEGMENT_BYTES)?;
        let mut replay = Replay::default();
        Log::open(dir.log, Config::SEGMENT_BYTES, &mut |n, payload| replay.frame(n, payload))?;
        let storage =
            Storage { engine: dir.engine, cache: Cache::new(MEMORY_BYTES, 0), spool: dir.spool };
        let replicas = replay.finish(node_id, &storage)?.replicas;
        let replicas = replicas.into_iter().map(|replica| (replica.state.group, replica)).collect();
        let unused = || Error::Settings(format!("{path:?} has never been in a cluster"));
        let meta = replay.meta.ok_or_else(unused)?;
        Ok(Self { node_id, meta, replicas, storage, _lock: dir.lock })
    }

    /// As much of it as tells which replica's log goes furthest.
    pub fn status(&self) -> StatusResponse {
        let status = |Recovered { state, log, shard_state }: &Recovered| {
            let applied = &shard_state.applied;
            let later = Logged::among(applied.index, log.entries_after(applied.index)).pop();
            let roster = later.unwrap_or_else(|| Logged::at(applied)).roster;
            ReplicaStatus {
                group: state.group,
                replica_id: state.replica_id,
                voter: roster.has_voter(state.replica_id),
                voters: roster.voters.len() as u32,
                last_term: raft::Storage::term(log, log.end_index()).unwrap_or(applied.term),
                last_index: log.end_index(),
                ..Default::default()
            }
        };
        StatusResponse {
            node_id: self.node_id,
            cluster_id: self.meta.map.cluster_id,
            replicas: self.replicas.values().map(status).collect(),
            ..Default::default()
        }
    }

    /// With every entry of its log, committed or not.
    pub fn export(&mut self, shard: u32) -> Result<Exported, Error> {
        let absent = || Error::Settings(format!("it has no replica of shard {shard}"));
        let Recovered { log, shard_state, .. } =
            self.replicas.get_mut(&shard).ok_or_else(absent)?;
        let unsaved = shard_state.freeze(shard, Purpose::Checkpoint);
        let entries = log.entries_after(unsaved.checkpoint.index).map(|entry| entry.data.clone());
        let (spool, id) = (&self.storage.spool, shard.into());
        let chunks = export::write((&**spool, 0), (id, 0), &unsaved, entries.collect())?;
        Ok(Exported::new(spool.clone(), id, chunks))
    }
}
