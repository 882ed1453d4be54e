//! Rebuilds every replica from the log and the engine, and refuses when the two do not fit.

use std::collections::{BTreeMap, VecDeque};

use bytes::Bytes;
use prost::Message;
use ringkeep_proto::FEATURE_LEVEL;
use ringkeep_storage::{Error as StorageError, Generation};

use super::memlog::MemLog;
use crate::Error;
use crate::core::apply::state::ShardState;
use crate::core::cluster::clock::Logged;
use crate::core::replica::message::MAX_NUMBER;
use crate::core::{Meta, Storage};
use crate::wire::{Checkpoint, Entry, Frame, GroupRecord};

/// What the log says, frame by frame.
#[derive(Default)]
pub struct Replay {
    pub meta: Option<Meta>,
    pub clock: Logged,
    pub bytes: usize,
    pub feature_level: u32,
    node_id: u64,
    groups: BTreeMap<u32, Replayed>,
}

#[derive(Default)]
struct Replayed {
    /// The latest record, less its entries.
    state: GroupRecord,
    first_index: u64,
    entries: VecDeque<Entry>,
}

/// All that a replica starts from.
pub struct Recovered {
    /// Its checkpoint and commit index are raised to what the engine holds.
    pub state: GroupRecord,
    pub log: MemLog,
    pub shard_state: Box<ShardState>,
}

pub struct Recovery {
    pub replicas: Vec<Recovered>,
    /// Generations of replicas that have moved away, or that a snapshot replaced or never filled.
    pub garbage: Vec<u64>,
    pub next_generation: u64,
}

impl Replay {
    pub fn frame(&mut self, number: u64, payload: Bytes) -> Result<(), StorageError> {
        let damaged = |what| StorageError::Damaged(format!("frame {number} of the log {what}"));
        self.bytes += payload.len();
        let frame = Frame::decode(payload).map_err(|_| damaged("cannot be decoded"))?;
        if frame.format_version > FEATURE_LEVEL {
            let (found, supported) = (frame.format_version, FEATURE_LEVEL);
            return Err(StorageError::NewerFormat { path: "log".into(), found, supported });
        }
        self.feature_level = self.feature_level.max(frame.format_version);
        if !frame.meta.is_empty() {
            let meta = Meta::from_bytes(&frame.meta);
            self.node_id = frame.node_id;
            self.meta = Some(meta.ok_or_else(|| damaged("holds an invalid cluster map"))?);
        }
        if frame.cluster_time_us != 0 {
            self.clock = Logged {
                time_us: frame.cluster_time_us,
                offset_us: frame.clock_offset_us,
                stepped_to_us: frame.stepped_to_us,
            };
        }
        for record in frame.groups {
            let GroupRecord { term, generation, commit_index, checkpoint_index, .. } = record;
            let numbers = [term, generation, commit_index, checkpoint_index, record.first_index];
            if numbers.iter().any(|&number| number >= MAX_NUMBER) {
                return Err(damaged("holds an impossible term, index or generation"));
            }
            let replayed = self.groups.entry(record.group).or_default();
            replayed.apply(record).ok_or_else(|| damaged("leaves a gap in a replica's entries"))?;
        }
        Ok(())
    }

    pub fn finish(&mut self, node_id: u64, storage: &Storage) -> Result<Recovery, Error> {
        let mut headers: BTreeMap<u64, Bytes> =
            Generation::list(&*storage.engine)?.into_iter().collect();
        let logged = self.groups.values().map(|replayed| replayed.state.generation);
        let next_generation = headers.keys().copied().chain(logged).max().unwrap_or(0) + 1;
        if self.meta.is_none() && next_generation > 1 {
            return Err(Error::damaged(
                "the node holds data, but its log has lost the cluster map",
            ));
        }
        if self.meta.is_some() && self.node_id != node_id {
            return Err(Error::damaged("the log is of another node than the identity names"));
        }
        let mut replicas = Vec::new();
        for (group, placement) in self.meta.iter().flat_map(|meta| meta.map.groups()) {
            let Some(own) = placement.on(node_id) else { continue };
            let replayed = (self.groups.remove(&group))
                .filter(|r| r.state.generation > 0 && r.state.replica_id == own.replica_id);
            let replayed = replayed
                .ok_or_else(|| Error::damaged(format!("the log has lost group {group}")))?;
            let applied = match headers.remove(&replayed.state.generation) {
                Some(header) => Checkpoint::decode(header).map_err(|_| {
                    Error::damaged(format!("the checkpoint of group {group} cannot be decoded"))
                })?,
                None => Checkpoint::default(),
            };
            replicas.push(replayed.join(applied, storage)?);
        }
        Ok(Recovery { replicas, garbage: headers.into_keys().collect(), next_generation })
    }
}

impl Replayed {
    fn apply(&mut self, mut record: GroupRecord) -> Option<()> {
        let entries = std::mem::take(&mut record.entries);
        if record.reset {
            self.entries.clear();
        }
        if !entries.is_empty() {
            (record.first_index > 0).then_some(())?;
            // Entries that a purge restated may start before those that were replayed so far.
            let kept = record.first_index.saturating_sub(self.first_index) as usize;
            if self.entries.is_empty() || kept == 0 {
                self.first_index = record.first_index;
            } else if kept > self.entries.len() {
                return None;
            }
            self.entries.truncate(kept);
            self.entries.extend(entries);
        }
        self.state = record;
        Some(())
    }

    /// Fits the entries to the engine's state, which includes everything up to `applied`.
    fn join(mut self, applied: Checkpoint, storage: &Storage) -> Result<Recovered, Error> {
        let GroupRecord { group, checkpoint_index, generation, .. } = self.state;
        if self.entries.is_empty() {
            self.first_index = checkpoint_index + 1;
        }
        let start = self.first_index - 1;
        let end = start + self.entries.len() as u64;
        if applied.index < start {
            return Err(Error::damaged(format!(
                "the engine has group {group} only up to entry {}, but the log starts after \
                 entry {start}, so the engine has lost writes",
                applied.index
            )));
        }
        let committed = self.state.commit_index.max(checkpoint_index).max(applied.index);
        if committed > end {
            return Err(Error::damaged(format!(
                "group {group} had committed entry {committed}, but its log ends at entry {end}"
            )));
        }

        // Entries before the checkpoint are kept, for peers that are a little behind. The first
        // only lends its term.
        let mut log = match self.entries.pop_front_if(|_| start < applied.index) {
            Some(first) => MemLog::new(start + 1, first.term),
            None => MemLog::new(start, applied.term),
        };
        log.append(log.base_index() + 1, self.entries);
        if raft::Storage::term(&log, applied.index).ok() != Some(applied.term) {
            return Err(Error::damaged(format!("group {group}'s engine and log disagree")));
        }
        let state =
            GroupRecord { commit_index: committed, checkpoint_index: applied.index, ..self.state };
        let shard_state =
            ShardState::open(storage.generation(generation), storage.cache.clone(), applied)?;
        Ok(Recovered { state, log, shard_state })
    }
}
