//! A replica's *shard state*, which is its shard with that shard's store, and the queue of work
//! that runs on them.
//!
//! The core runs the work itself for as long as it needs only memory. At the first step that needs
//! the disk, it lends the whole shard state to a job, and goes on with Raft until it comes back.
//! Having one owner at a time, the shard state needs no lock, and its work stays in order.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use prost::Message;
use ringkeep_commands::leader::Setting;
use ringkeep_proto::v1::{self, ErrorCode, Operation, Outcome, operation, outcome};
use ringkeep_routing::work::extra_items;
use ringkeep_shard::{Command, Eviction, Evictor, Fault, Purpose, Shard, ShardEvent, Size};
use ringkeep_storage::{Cache, Frozen, Generation, Store};

use super::hints::EngineReads;
use super::lines::Lines;
use super::parked::Parked;
use super::recency::Recency;
use super::table::StoreTable;
use super::units::{self, Batch};
use crate::Error;
use crate::core::env::Caller;
use crate::core::snapshot::spool;
use crate::wire::{Checkpoint, ConfigChange, Hints, Pair};

/// One run ends after this many bytes of entries and replies.
const MAX_RUN_BYTES: usize = 4 << 20;
/// On the core's thread it ends short of this many, since heartbeats wait for it.
const MAX_INLINE_BYTES: usize = 1 << 20;
/// A larger entry or prepared transaction may be of many keys, which take too long for that thread.
const MAX_INLINE_ENTRY_BYTES: usize = 192 << 10;

pub struct ShardState {
    pub shard: Shard,
    /// The last entry applied.
    pub applied: Checkpoint,
    /// The shard's as of `applied`. Its own counts move within an entry.
    pub size: Size,
    pub store: Store,
    pub parked: Parked,
    lines: Lines,
    evictor: Evictor,
    recency: Recency,
    engine_reads: EngineReads,
}

pub enum Task {
    Apply(Apply),
    Read(Read),
    RunUnits(Box<Batch>),
    /// With the most that the disks let one cache keep.
    ChooseEvictions(Option<u64>),
}

pub struct Apply {
    pub index: u64,
    pub term: u64,
    pub data: Bytes,
    pub config_change: Option<Box<ConfigChange>>,
    /// `data` decoded, if that has been done.
    pub command: Option<Command>,
    /// One for each write, on the leader that proposed the entry.
    pub callers: Vec<Caller>,
    /// Of the writes applied so far.
    pub outcomes: Vec<Outcome>,
    /// What keys hold just before it. See `hints.rs`.
    pub hints: Vec<Pair>,
}

pub struct Read {
    pub caller: Caller,
    pub operation: Operation,
    /// Cluster time at its arrival, or `None` if the node has not learned it.
    pub time_us: Option<u64>,
    /// Off once it has waited for a change long enough.
    pub may_park: bool,
}

/// What a run knows of its replica, as of its start.
#[derive(Clone, Copy)]
pub struct Context {
    pub group: u32,
    pub shards: u32,
    /// On the monotonic clock.
    pub now: Duration,
    /// Since when it has led, if it does and may trust that clock.
    pub leads_since: Option<Duration>,
    pub seed: u64,
}

#[derive(Clone, Copy)]
pub struct Permits {
    pub disk: bool,
    /// Off while the write-behind layer is full. It changes only between entries.
    pub apply: bool,
    /// The size at which this replica fills that layer.
    pub dirty_bytes: usize,
}

#[derive(Default)]
pub struct Output {
    pub replies: Vec<(Caller, Operation, Outcome)>,
    /// Reads that found a key expired by the clock, but not yet by the log.
    pub ahead_of_log: Vec<Read>,
    pub events: Vec<ShardEvent>,
    pub evictions: Option<Evictions>,
    pub units: Option<Box<Batch>>,
    pub hints: Vec<Hints>,
    /// The state at an entry that asked for a digest.
    pub digest: Option<Box<Unsaved>>,
    /// The latest that an entry has asked to be scrubbed.
    pub slice: Option<Box<Slice>>,
}

pub struct Slice {
    pub unsaved: Unsaved,
    pub from: Bytes,
    pub bytes: u32,
}

#[derive(Default)]
pub struct Evictions {
    pub keys: Vec<Eviction>,
    /// That they were chosen for.
    pub disk_limit_bytes: Option<u64>,
}

/// A replica's state as of one entry, of which the engine may lack the latest part.
pub struct Unsaved {
    pub group: u32,
    pub checkpoint: Checkpoint,
    pub feature_level: u32,
    pub size: Size,
    pub state: Frozen,
    /// The spool that it is to be added to. Once that is done, its new end, or `None` if it failed.
    pub spool: Option<spool::End>,
}

pub fn open_shard(table: &StoreTable, applied_index: u64) -> Result<Shard, Fault> {
    if applied_index == 0 { Ok(Shard::default()) } else { Shard::open(table) }
}

impl ShardState {
    /// Loads what `generation` holds, which is nothing if `applied` is at index 0.
    pub fn open(
        generation: Generation,
        cache: Arc<Cache>,
        applied: Checkpoint,
    ) -> Result<Box<Self>, Error> {
        let mut store = Store::new(generation, cache);
        let shard = open_shard(&StoreTable::new(&mut store, true), applied.index)?;
        let (size, parked) = (Size { keys: shard.keys(), bytes: shard.bytes() }, Parked::default());
        Ok(Box::new(Self {
            size,
            shard,
            applied,
            store,
            parked,
            lines: Lines::default(),
            evictor: Evictor::default(),
            recency: Recency::default(),
            engine_reads: EngineReads::default(),
        }))
    }

    pub fn freeze(&mut self, group: u32, purpose: Purpose) -> Unsaved {
        self.shard.save(&mut StoreTable::new(&mut self.store, false), purpose);
        Unsaved {
            group,
            checkpoint: self.applied.clone(),
            feature_level: self.shard.feature_level(),
            size: self.size,
            state: self.store.freeze(),
            spool: None,
        }
    }

    /// Works through `tasks`. Returns whether it stopped at one that a job should go on with.
    pub fn run(
        &mut self,
        context: Context,
        tasks: &mut VecDeque<Task>,
        permits: &mut Permits,
        output: &mut Output,
    ) -> Result<bool, Error> {
        let mut bytes = 0;
        self.recency.set_time(context.now);
        while let Some(task) = tasks.front_mut() {
            let next_bytes = match task {
                Task::Apply(_) if !permits.apply => return Ok(false),
                Task::Apply(apply)
                    if !permits.disk
                        && apply.data.len().max(self.shard.prepared_bytes())
                            > MAX_INLINE_ENTRY_BYTES =>
                {
                    return Ok(true);
                }
                Task::Apply(apply) => apply.data.len(),
                Task::Read(read) if !permits.disk && extra_items(&read.operation) > 0 => {
                    return Ok(true);
                }
                Task::RunUnits(batch) if !permits.disk && batch.has_large_script() => {
                    return Ok(true);
                }
                Task::Read(_) | Task::RunUnits(_) => 0,
                Task::ChooseEvictions(_) if !permits.disk => return Ok(true),
                Task::ChooseEvictions(_) => 0,
            };
            if bytes >= MAX_RUN_BYTES || (!permits.disk && bytes + next_bytes > MAX_INLINE_BYTES) {
                return Ok(true);
            }
            bytes += next_bytes;
            let is_leaders_write = match task {
                Task::Apply(apply) => {
                    // One that has been decoded may have been applied in part.
                    let hints = apply.hints.drain(..).filter(|_| apply.command.is_none());
                    hints.for_each(|Pair { key, value }| self.store.warm(&key, value));
                    !apply.callers.is_empty()
                }
                Task::RunUnits(_) => true,
                Task::Read(_) | Task::ChooseEvictions(_) => false,
            };
            let mut table = StoreTable::new(&mut self.store, permits.disk);
            table.engine_reads = is_leaders_write.then_some(&mut self.engine_reads);
            table.is_for_reader = matches!(task, Task::Read(_));
            table.recency = Some(&mut self.recency);
            let (mut answer, work_bytes) =
                match task.step(&mut self.shard, &mut table, context, permits.disk) {
                    Err(Fault::WouldBlock) => return Ok(true),
                    stepped => stepped?,
                };
            bytes += work_bytes;
            if is_leaders_write {
                output.hints.extend(self.engine_reads.take(context.group, self.applied.index));
            }
            let task = tasks.pop_front().expect("the task just run");
            if let (Task::Read(read), Some(found)) = (&task, &mut answer) {
                let others = self.take_turns(read, found, context.now);
                others.into_iter().for_each(|read| tasks.push_front(Task::Read(read)));
            }
            match (task, answer) {
                (Task::Apply(apply), _) => {
                    (self.applied.index, self.applied.term) = (apply.index, apply.term);
                    bytes += self.shard.written_bytes().saturating_sub(next_bytes);
                    self.size = Size { keys: self.shard.keys(), bytes: self.shard.bytes() };
                    match apply.config_change.map(|config_change| *config_change) {
                        Some(ConfigChange { roster: Some(roster), .. }) => {
                            self.applied.roster = Some(roster)
                        }
                        Some(ConfigChange { meta, .. }) => self.applied.meta = meta,
                        None => {}
                    }
                    let Command { writes, digest, scrub_from, scrub_bytes: slice_bytes, .. } =
                        apply.command.unwrap_or_default();
                    let answers = apply.callers.into_iter().zip(writes).zip(apply.outcomes);
                    output.replies.extend(answers.map(|((caller, write), outcome)| {
                        (caller, write.operation.unwrap_or_default(), outcome)
                    }));
                    if digest {
                        output.digest =
                            Some(self.freeze(context.group, Purpose::Checkpoint).into());
                    }
                    if let Some(from) = scrub_from {
                        let unsaved = self.freeze(context.group, Purpose::Checkpoint);
                        output.slice = Some(Slice { unsaved, from, bytes: slice_bytes }.into());
                    }
                    permits.apply = self.store.dirty_bytes() < permits.dirty_bytes;
                    let events = self.shard.take_events();
                    for read in self.parked.wake(&self.shard, &events).into_iter().rev() {
                        tasks.push_front(Task::Read(read));
                    }
                    output.events.extend(events);
                }
                (Task::Read(read), Some(found)) if found.quiet && read.may_park => {
                    if self.parked.is_full() {
                        let message = "too many watches and lookups wait on the shard; send fewer";
                        let busy = v1::Error::new(ErrorCode::Busy, message);
                        output.replies.push((read.caller, read.operation, busy.into()));
                    } else {
                        self.parked.park(read, found.outcome.error().is_some(), &self.shard);
                    }
                }
                (Task::Read(read), Some(mut found)) => {
                    self.recency.fill_in(&mut found, &read, context.leads_since);
                    bytes += found.outcome.encoded_len();
                    self.evictor.note(&self.shard, &read.operation);
                    output.replies.push((read.caller, read.operation, found.outcome));
                }
                (Task::Read(read), None) => output.ahead_of_log.push(read),
                (Task::RunUnits(batch), _) => output.units = Some(batch),
                (Task::ChooseEvictions(disk_limit_bytes), _) => {
                    let table = StoreTable::new(&mut self.store, true);
                    let keys = self.evictor.choose(&self.shard, &table, disk_limit_bytes)?;
                    output.evictions = Some(Evictions { keys, disk_limit_bytes });
                }
            }
        }
        Ok(false)
    }

    /// For a poll of blocked clients: leaves in its answer what it is their turn for. Returns the
    /// parked polls that must be looked at again.
    fn take_turns(
        &mut self,
        read: &Read,
        found: &mut ringkeep_shard::Read,
        now: Duration,
    ) -> Vec<Read> {
        let (Some(operation::Kind::AwaitKeys(request)), Some(outcome::Kind::AwaitKeys(changed))) =
            (&read.operation.kind, &mut found.outcome.kind)
        else {
            return Vec::new();
        };
        if self.lines.is_replaced(request) {
            changed.versions.clear();
            return Vec::new();
        }
        let has_given_up = self.lines.note(request, now);
        self.lines.keep_turns(request, changed);
        found.quiet = changed.versions.is_empty() && !request.lines.is_empty();
        let Some(has_given_up) = has_given_up else { return Vec::new() };
        self.parked.take_polls(request.bucket, (!has_given_up).then_some(request.poller))
    }
}

impl Task {
    /// Returns a read's answer, if it may be given, and the work that commands took.
    fn step(
        &mut self,
        shard: &mut Shard,
        table: &mut StoreTable,
        Context { group, shards, seed, .. }: Context,
        is_lent: bool,
    ) -> Result<(Option<ringkeep_shard::Read>, usize), Fault> {
        let setting = |now_us, seed| Setting { shard: group, shards, now_us, seed };
        match self {
            Self::Apply(Apply { command, data, outcomes, .. }) => {
                let command = match command {
                    Some(command) => command,
                    None => command.insert(Command::from_entry(data.clone())?),
                };
                shard.apply(table, command, outcomes)?;
                Ok((None, 0))
            }
            Self::Read(read) => {
                // With no clock, any deadline may have passed.
                let now_us = read.time_us.unwrap_or(u64::MAX);
                let (found, work_bytes) = match &read.operation.kind {
                    Some(operation::Kind::Unit(request)) => {
                        let Caller { connection, call_id, .. } = read.caller;
                        let own_seed = seed ^ call_id.rotate_left(16) ^ connection.rotate_right(8);
                        units::read(request, shard, table, setting(now_us, own_seed))?
                    }
                    _ => (shard.read(table, &read.operation, now_us)?, 0),
                };
                let trusts_clock = read.is_local() && read.time_us.is_some();
                Ok(((trusts_clock || !found.ahead_of_log).then_some(found), work_bytes))
            }
            Self::RunUnits(batch) => {
                let most = if is_lent { MAX_RUN_BYTES } else { MAX_INLINE_BYTES };
                let work_bytes = batch.run(shard, table, setting(batch.time_us, seed), most)?;
                // Heavy commands are not for the core's thread.
                if work_bytes > most && !is_lent {
                    Err(Fault::WouldBlock)
                } else {
                    Ok((None, work_bytes))
                }
            }
            Self::ChooseEvictions(_) => Ok((None, 0)),
        }
    }
}

impl Read {
    pub fn is_local(&self) -> bool {
        self.operation.read_consistency() == Some(ringkeep_proto::v1::Consistency::Local)
    }
}
