//! Everything that takes long or waits for the disk, other than the log. The core describes it,
//! and the driver runs it on another thread.

use std::collections::{BTreeSet, VecDeque};
use std::sync::Arc;

use bytes::Bytes;
use prost::Message;
use ringkeep_proto::v1::{self, ClusterMap, Digest};
use ringkeep_storage::{Cache, Disk, Engine, Frozen, Generation, KeyFilter, KeyScan, Log};

use super::apply::state::{Context, Output, Permits, ShardState, Slice, Task, Unsaved};
use super::snapshot::{export, spool};
use super::space::Measure;
use crate::Error;
use crate::wire::{Pull, Pulled, Scrubbed};

static DIGEST: crc::Crc<u64, crc::Table<16>> =
    crc::Crc::<u64, crc::Table<16>>::new(&crc::CRC_64_XZ);

#[derive(Clone)]
pub struct Storage {
    pub engine: Arc<dyn Engine>,
    pub cache: Arc<Cache>,
    /// For snapshots on their way to peers.
    pub spool: Arc<dyn Disk>,
}

impl Storage {
    pub(super) fn generation(&self, number: u64) -> Generation {
        Generation::new(self.engine.clone(), number)
    }
}

pub struct Job(pub(super) Work);

/// The result of a [`Job`].
pub struct Done {
    pub(super) finished: Finished,
    /// After a job that writes to the engine.
    pub(super) engine_data_bytes: Option<u64>,
    /// Of the snapshot's chunk that it wrote.
    pub(super) staged_bytes: u64,
}

pub(super) struct Loan {
    pub shard_state: Box<ShardState>,
    pub tasks: VecDeque<Task>,
    pub permits: Permits,
    pub output: Output,
}

pub(super) enum Work {
    RunShard {
        context: Context,
        loan: Loan,
    },
    Checkpoint(Vec<Unsaved>),
    RemoveGeneration {
        generation: u64,
        from: Bytes,
    },
    Measure {
        log: Arc<dyn Disk>,
    },
    Reclaim {
        disk_bytes: u64,
    },
    Digest(Unsaved),
    ScrubSlice(Box<Slice>),
    ScrubFiles {
        log: Arc<dyn Disk>,
        turn: u64,
    },
    ScanKeys {
        group: u32,
        scan: KeyScan,
    },
    Spool(Unsaved),
    ReadChunk {
        to_node_id: u64,
        pull: Pull,
    },
    RemoveSpool {
        snapshot_id: u64,
    },
    StageChunk {
        generation: u64,
        pulled: Pulled,
        min_free_bytes: u64,
    },
    Export {
        unsaved: Unsaved,
        entries: Vec<Bytes>,
        id: u64,
        cut: u64,
        min_free_bytes: u64,
    },
    PlanRebuild {
        map: Arc<ClusterMap>,
        overdue: BTreeSet<u64>,
        returned: BTreeSet<u64>,
        down: BTreeSet<u64>,
    },
}

pub(super) enum Finished {
    Checkpoint(Vec<Unsaved>),
    /// The job that goes on with it, if any.
    Chore(Option<Work>),
    /// With the generation, if the job used one: the group may have another replica here by now.
    Replica(u32, Option<u64>, ForReplica),
    Rebuild(Option<ClusterMap>),
    Measure(Measure),
    FilesScrubbed,
    Reclaim {
        has_more: bool,
    },
}

pub(super) enum ForReplica {
    ShardState(Loan),
    Digest(Digest),
    Slice {
        own: Scrubbed,
        next_key: Bytes,
    },
    KeyFilter {
        generation: u64,
        filter: Option<KeyFilter>,
    },
    Exported(Result<u64, v1::Error>),
    Spooled {
        snapshot_id: u64,
        end: Option<spool::End>,
    },
    /// Empty data if the spool does not have it.
    Chunk {
        to_node_id: u64,
        pulled: Pulled,
    },
    Staged {
        generation: u64,
        staged: Staged,
    },
}

pub(super) enum Staged {
    Refused,
    NoRoom,
    More {
        next_offset: u64,
        /// What follows are only changes.
        has_state: bool,
    },
    /// The whole snapshot is durable in its generation.
    Complete(Box<ShardState>),
}

impl Job {
    /// Jobs that write to the engine must run one at a time, in order. The rest may run freely.
    pub fn writes_engine(&self) -> bool {
        matches!(
            self.0,
            Work::Checkpoint(_)
                | Work::RemoveGeneration { .. }
                | Work::StageChunk { .. }
                | Work::Reclaim { .. }
        )
    }

    /// Such a job is short, and callers wait for it.
    pub fn runs_shard(&self) -> bool {
        matches!(self.0, Work::RunShard { .. })
    }

    /// An error means that the node must stop.
    pub fn run(self, storage: &Storage) -> Result<Done, Error> {
        let writes_engine = self.writes_engine();
        let staged_bytes = match &self.0 {
            Work::StageChunk { pulled, .. } => pulled.data.len() as u64,
            _ => 0,
        };
        let finished = self.0.run(storage)?;
        let engine_data_bytes = writes_engine.then(|| storage.engine.space().data_bytes());
        Ok(Done { finished, engine_data_bytes, staged_bytes })
    }
}

impl Work {
    fn run(self, storage: &Storage) -> Result<Finished, Error> {
        Ok(match self {
            Work::Measure { log } => Finished::Measure(Measure::take(storage, &*log)?),
            Work::Reclaim { disk_bytes } => {
                Finished::Reclaim { has_more: storage.engine.reclaim(disk_bytes)? }
            }
            Work::RunShard { context, mut loan } => {
                let group = context.group;
                loan.shard_state.run(
                    context,
                    &mut loan.tasks,
                    &mut loan.permits,
                    &mut loan.output,
                )?;
                Finished::Replica(
                    group,
                    Some(loan.shard_state.store.generation()),
                    ForReplica::ShardState(loan),
                )
            }
            Work::Checkpoint(mut all) => {
                for unsaved in &mut all {
                    if let Some(end) = unsaved.spool {
                        unsaved.spool = spool::write(&*storage.spool, end, unsaved)?;
                    }
                    unsaved.state.write(unsaved.checkpoint.encode_to_vec().into())?;
                }
                storage.engine.sync()?;
                Finished::Checkpoint(all)
            }
            Work::RemoveGeneration { generation, mut from } => {
                let gone = storage.generation(generation).remove_step(&mut from)?;
                Finished::Chore((!gone).then_some(Work::RemoveGeneration { generation, from }))
            }
            Work::Digest(Unsaved { group, checkpoint, state, .. }) => {
                let (hash, _) = hash(&state, &[], usize::MAX)?;
                let digest = Digest { index: checkpoint.index, hash };
                Finished::Replica(group, Some(state.generation()), ForReplica::Digest(digest))
            }
            Work::ScrubSlice(slice) => {
                let Unsaved { group, checkpoint, state, .. } = slice.unsaved;
                let (hash, next_key) = hash(&state, &slice.from, slice.bytes as usize)?;
                let own = Scrubbed { group, index: checkpoint.index, hash };
                Finished::Replica(
                    group,
                    Some(state.generation()),
                    ForReplica::Slice { own, next_key },
                )
            }
            Work::ScrubFiles { log, turn } => {
                Log::scrub(&*log, turn)?;
                storage.engine.scrub(turn)?;
                Finished::FilesScrubbed
            }
            Work::ScanKeys { group, scan } => {
                let generation = scan.generation();
                Finished::Replica(
                    group,
                    None,
                    ForReplica::KeyFilter { generation, filter: scan.run() },
                )
            }
            Work::Spool(unsaved) => {
                let start = unsaved.spool.expect("it was sealed for a spool");
                let (snapshot_id, end) =
                    (start.snapshot_id, spool::write(&*storage.spool, start, &unsaved)?);
                Finished::Replica(
                    unsaved.group,
                    Some(unsaved.state.generation()),
                    ForReplica::Spooled { snapshot_id, end },
                )
            }
            Work::Export { unsaved, entries, id, cut, min_free_bytes } => {
                let exported = ForReplica::Exported(export::write(
                    (&*storage.spool, min_free_bytes),
                    (id, cut),
                    &unsaved,
                    entries,
                )?);
                Finished::Replica(unsaved.group, Some(unsaved.state.generation()), exported)
            }
            Work::PlanRebuild { map, overdue, returned, down } => {
                Finished::Rebuild(ringkeep_cluster::rebuild(&map, &overdue, &returned, &down))
            }
            Work::ReadChunk { to_node_id, pull } => {
                let data = spool::read(&*storage.spool, &pull).unwrap_or_default();
                let pulled = Pulled { pull: Some(pull), data, last: false };
                Finished::Replica(pull.group, None, ForReplica::Chunk { to_node_id, pulled })
            }
            Work::RemoveSpool { snapshot_id } => {
                if let Err(error) = storage.spool.remove(&spool::file_name(snapshot_id)) {
                    tracing::warn!("a spooled snapshot stays until the next start: {error}");
                }
                Finished::Chore(None)
            }
            Work::StageChunk { generation, pulled, min_free_bytes } => {
                let pull = pulled.pull.unwrap_or_default();
                // The core's last measure lacks what spools have taken since.
                let staged = if storage.spool.volume()?.free_bytes
                    < min_free_bytes + pulled.data.len() as u64
                {
                    Staged::NoRoom
                } else {
                    stage(storage, generation, &pull, pulled)?
                };
                Finished::Replica(pull.group, None, ForReplica::Staged { generation, staged })
            }
        })
    }
}

/// Hashes about `max_bytes`. Also returns the key that comes next, which is empty at the end.
fn hash(state: &Frozen, from: &[u8], max_bytes: usize) -> Result<(u64, Bytes), Error> {
    let (mut digest, mut bytes) = (DIGEST.digest(), 0);
    for pair in state.all_from(from) {
        let (key, value) = pair?;
        if !ringkeep_shard::is_alike_on_replicas(&key) {
            continue;
        }
        if bytes >= max_bytes {
            return Ok((digest.finalize(), key));
        }
        for part in [key, value] {
            digest.update(&(part.len() as u64).to_le_bytes());
            digest.update(&part);
            bytes += size_of::<u64>() + part.len();
        }
    }
    Ok((digest.finalize(), Bytes::new()))
}

fn stage(storage: &Storage, generation: u64, pull: &Pull, pulled: Pulled) -> Result<Staged, Error> {
    let next_offset = spool::next_offset(pull.offset, &pulled.data);
    let Some(chunk) = spool::open(pulled.data, pull) else { return Ok(Staged::Refused) };
    let (generation, has_state) = (storage.generation(generation), chunk.checkpoint.is_some());
    let checkpoint = chunk.checkpoint.filter(|_| pulled.last);
    let header = checkpoint.as_ref().map_or(Vec::new(), Message::encode_to_vec);
    let pairs = chunk.pairs.iter().map(|pair| (&pair.key[..], pair.value.clone()));
    generation.write(pairs, header.into())?;
    let Some(checkpoint) = checkpoint else { return Ok(Staged::More { next_offset, has_state }) };
    storage.engine.sync()?;
    Ok(match ShardState::open(generation, storage.cache.clone(), checkpoint) {
        Ok(shard_state) => Staged::Complete(shard_state),
        Err(error) => {
            tracing::error!(group = pull.group, "a received snapshot is unusable: {error}");
            Staged::Refused
        }
    })
}
