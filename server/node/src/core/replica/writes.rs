//! A leader's proposals: clients' writes, and the time, expiries, sweeps, evictions and digests that
//! it adds.

use std::collections::VecDeque;

use prost::Message;
use raft::eraftpb::Entry;
use ringkeep_proto::v1::{Error, ErrorCode, Operation, WriteId};
use ringkeep_proto::{NeedsLevel, checksum};
use ringkeep_shard::{Command, Expiry, Write};

use super::Replica;
use super::election::Lead;
use crate::core::apply::state::{Apply, Evictions, Read};
use crate::core::env::{Caller, Env};
use crate::wire::ConfigChange;

/// A write is small if this many fit in the log's memory.
const SMALL_WRITE_DIVISOR: usize = 4_096;
/// The most that a write adds to the log beyond its operation, with an entry to itself.
pub const WRITE_OVERHEAD_BYTES: usize = 192;
/// Writes that fill this part of an entry wait for no others.
const GATHER_DIVISOR: usize = 16;
const MIN_SWEEP_KEYS: u32 = 16;
const MAX_SWEEP_KEYS: u32 = 16_384;
/// After a flush, someone waits for the space. Such a sweep also reads no index, and costs less.
const BULK_SWEEP_FACTOR: u32 = 3;
/// This many writes between two sweeps halve the idle pace.
const TRICKLE_WRITES: u32 = 6;

#[derive(Default)]
pub struct Writes {
    queued: VecDeque<Queued>,
    queued_bytes: usize,
    /// Of the writes that are queued or proposed, and have no priority.
    ordinary_bytes: usize,
    /// Reads that wait for the log to pass their time.
    awaiting_time: Vec<Read>,
    /// Keys for the next entry to sweep.
    sweep_keys: u32,
    since_sweep: u32,
    /// The shard is below the cluster's feature level, and any entry would raise it.
    must_raise_level: bool,
    expiries: Vec<Expiry>,
    pub evictions: Evictions,
    /// The last entry that this leader proposed for a chore of its own. One runs at a time.
    chore_index: u64,
    /// Proposed and not yet committed, by index.
    proposals: VecDeque<Proposal>,
}

struct Queued {
    caller: Caller,
    write: Write,
    bytes: usize,
    ordinary_bytes: usize,
}

struct Proposal {
    index: u64,
    command: Command,
    callers: Vec<Caller>,
    reads: Vec<Read>,
    ordinary_bytes: usize,
}

impl Writes {
    pub fn await_time(&mut self, read: Read) {
        self.awaiting_time.push(read);
    }

    pub fn abandon(self, refusal: &Error, env: &mut Env) {
        let message = "the leader changed before the write was committed";
        let unknown = Error {
            leader_node_id: refusal.leader_node_id,
            ..Error::new(ErrorCode::OutcomeUnknown, message)
        };
        env.in_flight_bytes -= self.ordinary_bytes;
        let mut reads = self.awaiting_time;
        for proposal in self.proposals {
            proposal.callers.into_iter().for_each(|caller| env.reply(caller, unknown.clone()));
            reads.extend(proposal.reads);
        }
        let unsent = self.queued.into_iter().map(|queued| queued.caller);
        for caller in unsent.chain(reads.into_iter().map(|read| read.caller)) {
            env.reply(caller, refusal.clone());
        }
    }

    /// It has been given room.
    pub fn push(&mut self, caller: Caller, write: Write, env: &mut Env) {
        let operation = write.operation.as_ref().expect("a write has one");
        let bytes = operation.encoded_len() + write.unit.as_ref().map_or(0, Message::encoded_len);
        let ordinary_bytes = if operation.is_priority() { 0 } else { bytes + WRITE_OVERHEAD_BYTES };
        self.ordinary_bytes += ordinary_bytes;
        env.in_flight_bytes += ordinary_bytes;
        self.since_sweep = self.since_sweep.saturating_add(operation.weight() as u32);
        self.queued.push_back(Queued { caller, write, bytes, ordinary_bytes });
        self.queued_bytes += bytes;
    }

    pub fn has_queued(&self) -> bool {
        !self.queued.is_empty()
    }

    /// Has the latest `count` go ahead of all others that are queued.
    pub fn move_to_front(&mut self, count: usize) {
        self.queued.rotate_right(count);
    }

    fn take_committed(&mut self, index: u64, env: &mut Env) -> Option<Proposal> {
        let proposal = self.proposals.pop_front_if(|proposal| proposal.index == index)?;
        self.ordinary_bytes -= proposal.ordinary_bytes;
        env.in_flight_bytes -= proposal.ordinary_bytes;
        Some(proposal)
    }
}

/// The keys to sweep after this many `writes`. They are more than those can have added, so a backlog
/// always shrinks. The idle pace can take a small node's whole CPU, so it gives way to all but a trickle.
fn sweep_pace(idle_pace: u32, writes: u32) -> u32 {
    let keep_up = writes.saturating_add(writes.div_ceil(8));
    let load = writes.saturating_pow(2) / TRICKLE_WRITES.pow(2);
    keep_up.saturating_add(idle_pace / (1 + load)).min(MAX_SWEEP_KEYS)
}

impl Replica {
    pub fn write(
        &mut self,
        caller: Caller,
        id: WriteId,
        operation: Operation,
        env: &mut Env,
    ) -> Result<(), Error> {
        operation
            .lease_id()
            .inspect(|&lease_id| self.bind_lease(lease_id, operation.user_id, caller.connection));
        self.check_room(operation.encoded_len(), operation.is_priority(), env)?;
        self.check_room_at_level_1(&operation, env)?;
        let Some(lead) = &mut self.lead else { return Err(self.not_leader()) };
        lead.writes.push(
            caller,
            Write { id: Some(id), operation: Some(operation), unit: None },
            env,
        );
        Ok(())
    }

    /// Refuses writes of this size unless this replica leads, and can take them now.
    pub(super) fn check_room(
        &mut self,
        bytes: usize,
        is_priority: bool,
        env: &mut Env,
    ) -> Result<(), Error> {
        let held_up = self.is_held_up_by_scan(env);
        let Some(lead) = &mut self.lead else { return Err(self.not_leader()) };
        // Renewals and other priority writes have room beyond other writes, so that overload costs
        // no one a lock.
        let budget = env.backlog_bytes() + if is_priority { env.backlog_bytes() / 2 } else { 0 };
        let mut own = self.usage.uncommitted + lead.writes.queued_bytes;
        // Nor do they use up the others' room. What an earlier leader left could be of either kind.
        if !is_priority && self.raw.raft.commit_to_current_term() {
            own = own.min(lead.writes.ordinary_bytes);
        }
        // Small writes have room beyond the large ones', or a stream of those would starve them.
        let share = if bytes <= budget / SMALL_WRITE_DIVISOR { budget / 2 } else { budget / 8 };
        // A shard with nothing in flight is not held up by others that have lost their quorum.
        let cause = if own >= share || (own > 0 && env.usage.uncommitted >= budget)
            // Or each shard could have one of the largest under way, and all of them together too much.
            || (bytes > env.config.entry_bytes && !is_priority && env.in_flight_bytes >= budget / 4)
        {
            "writes arrive faster than the replicas take them"
        } else if env.log_buffer.unsynced_bytes() >= budget / 2 {
            "writes arrive faster than the log syncs"
        } else if (held_up && !is_priority) || env.usage.unsaved >= budget {
            "writes arrive faster than the engine stores them"
        } else if !is_priority
            && ![&mut self.outgoing.throttle, &mut lead.laggards.throttle]
                .into_iter()
                .all(|throttle| throttle.admit(bytes + WRITE_OVERHEAD_BYTES, env))
        {
            "writes arrive faster than a replica that is catching up takes them"
        } else {
            return Ok(());
        };
        env.count("busy_refusals");
        Err(Error::new(ErrorCode::Busy, format!("{cause}; slow down, or add nodes or memory")))
    }

    pub(super) fn tick_writes(&mut self, env: &mut Env) {
        let applied = self.applier.seen.index;
        let is_free = self.lead.as_ref().is_some_and(|lead| applied >= lead.writes.chore_index);
        let Some(time_us) = env.cluster_time_us().filter(|_| is_free && self.is_caught_up_leader())
        else {
            return;
        };
        let expiries = self.due_expiries(time_us, env);
        self.applier.choose_evictions(self.cache_limit_bytes(env));
        let max_keys = self.max_deleted_keys(env);
        let Some(lead) = &mut self.lead else { return };
        let (writes, seen) = (&mut lead.writes, &self.applier.seen);
        writes.expiries = expiries;
        writes.must_raise_level = seen.feature_level < env.feature_level;
        if seen.sweep_due_us.is_some_and(|due| due <= time_us) {
            let least = MIN_SWEEP_KEYS.min(env.config.sweep_keys);
            let pace = if env.usage.dirty >= env.background_dirty_bytes() {
                least
            } else {
                let idle_pace = (env.config.sweep_keys / env.map.shard_count()).max(least);
                let idle_pace =
                    idle_pace * if seen.has_bulk_to_sweep { BULK_SWEEP_FACTOR } else { 1 };
                sweep_pace(idle_pace, std::mem::take(&mut writes.since_sweep))
            };
            writes.sweep_keys = pace.min(max_keys);
        } else {
            // With no backlog there is nothing to make up, and a first sweep must not be huge.
            writes.since_sweep = 0;
        }
    }

    /// During a handover, writes wait: Raft would drop them, and the successor is not ready.
    pub(super) fn can_propose(&self) -> bool {
        self.raw.raft.lead_transferee.is_none()
            && self.lead.as_ref().is_some_and(|lead| {
                let writes = &lead.writes;
                (writes.has_queued() && !lead.units.holds_other_writes())
                    || !writes.awaiting_time.is_empty()
                    || writes.sweep_keys > 0
                    || writes.must_raise_level
                    || !writes.expiries.is_empty()
                    || !writes.evictions.keys.is_empty()
            })
    }

    /// Much of a small write's cost is that of its entry. So while the last entry is uncommitted, or the
    /// log is syncing, small writes wait and share the next. Neither could be committed before that ends.
    pub(super) fn should_propose(&self, env: &Env) -> bool {
        self.can_propose()
            && self.lead.as_ref().is_some_and(|Lead { writes, .. }| {
                (writes.proposals.is_empty() && !env.log_buffer.is_syncing())
                    || writes.queued_bytes >= env.config.entry_bytes / GATHER_DIVISOR
            })
    }

    pub(super) fn propose_queued(&mut self, env: &mut Env) {
        while self.should_propose(env) {
            self.propose(Command::default(), env);
        }
    }

    pub fn start_digest(&mut self, env: &mut Env) -> Option<u64> {
        let lead = self.lead.as_ref().filter(|_| self.raw.raft.lead_transferee.is_none())?;
        // However often it is asked for, digests take a bounded part of the log.
        let pending = lead.writes.proposals.iter().find(|proposal| proposal.command.digest);
        pending
            .map(|p| p.index)
            .or_else(|| self.propose(Command { digest: true, ..Default::default() }, env))
    }

    /// Adds an entry's worth of what is queued to `command`, and proposes it.
    pub(super) fn propose(&mut self, mut command: Command, env: &mut Env) -> Option<u64> {
        let shortage = self.shortage(env).filter(|_| env.feature_level > 1);
        let limits = self.entry_limits(env);
        let lead = self.lead.as_mut()?;
        let (writes, is_held) = (&mut lead.writes, lead.units.holds_other_writes());
        let (mut callers, mut bytes, mut ordinary_bytes) = (Vec::new(), 0, 0);
        let fits = |bytes: usize, next: &Queued| {
            !is_held && (bytes == 0 || bytes + next.bytes <= env.config.entry_bytes)
        };
        while let Some(queued) = writes.queued.pop_front_if(|next| fits(bytes, next)) {
            bytes += queued.bytes;
            ordinary_bytes += queued.ordinary_bytes;
            callers.push(queued.caller);
            command.writes.push(queued.write);
        }
        writes.queued_bytes -= bytes;
        let reads = std::mem::take(&mut writes.awaiting_time);
        let times = reads.iter().map(|read| read.time_us).chain([env.cluster_time_us()]);
        command.time_us = times.max().flatten().expect("a leader knows cluster time");
        if !callers.is_empty() {
            command.limits = Some(limits);
            (command.shard, command.shortage) = (self.group, shortage);
        }
        command.expiries = std::mem::take(&mut writes.expiries);
        let Evictions { keys, disk_limit_bytes } = std::mem::take(&mut writes.evictions);
        command.cache_limit_bytes = disk_limit_bytes.filter(|_| !keys.is_empty());
        command.evictions = keys;
        command.sweep_keys = std::mem::take(&mut writes.sweep_keys);
        command.feature_level = if env.feature_level > 1 { env.feature_level } else { 0 };
        assert_eq!(command.check_level(env.feature_level), Ok(()), "old replicas would diverge");

        self.raw
            .propose(Vec::new(), command.to_entry())
            .expect("a leader that is not handing over");
        let index = self.raw.raft.raft_log.last_index();
        let chores = [
            (command.sweep_keys > 0, "sweeps"),
            (std::mem::take(&mut writes.must_raise_level), "shard_levels_raised"),
            (!command.expiries.is_empty(), "lease_expiries_logged"),
            (!command.evictions.is_empty(), "evictions_logged"),
        ];
        for (_, chore) in chores.into_iter().filter(|&(is_done, _)| is_done) {
            writes.chore_index = index;
            env.count(chore);
        }
        writes.proposals.push_back(Proposal { index, command, callers, reads, ordinary_bytes });
        Some(index)
    }

    /// A leader's own entries are never replaced while it leads, so the index identifies them.
    pub(super) fn queue_committed(&mut self, entry: Entry, env: &mut Env) {
        let Entry { index, term, data, context, .. } = entry;
        let config_change = checksum::decode::<ConfigChange>(&context).map(Box::new);
        config_change.iter().for_each(|config_change| env.offer_meta(&config_change.meta));
        let (callers, outcomes, hints) = Default::default();
        let mut apply =
            Apply { index, term, data, config_change, command: None, callers, outcomes, hints };
        let mut reads = Vec::new();
        if let Some(proposal) =
            self.lead.as_mut().and_then(|lead| lead.writes.take_committed(index, env))
        {
            apply.outcomes.reserve(proposal.callers.len());
            (apply.command, apply.callers, reads) =
                (Some(proposal.command), proposal.callers, proposal.reads);
        }
        self.applier.push(apply);
        self.applier.read_after(index, reads);
    }
}

#[test]
fn a_sweep_outruns_the_writes_and_leaves_a_busy_shard_to_them() {
    assert!((0..TRICKLE_WRITES).all(|writes| sweep_pace(128, writes) >= 128));
    assert!((0..10_000).all(|writes| sweep_pace(128, writes) > writes));
    assert!((32..10_000).all(|writes| sweep_pace(128, writes) < writes * 3 / 2));
}
