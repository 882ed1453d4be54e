//! Queues work for a replica's shard state, lends that out when it needs the disk, and freezes it
//! for checkpoints, snapshots and digests.

use std::collections::VecDeque;

use ringkeep_proto::checksum;
use ringkeep_proto::v1::{self, Digest, ErrorCode, outcome::Kind};
use ringkeep_shard::Purpose;
use ringkeep_storage::Frozen;

use super::Replica;
use super::key_scans::KeyScans;
use super::scrub::Slices;
use crate::Error;
use crate::core::TrafficClass;
use crate::core::apply::hints::KeptHints;
use crate::core::apply::state::{Apply, Context, Output, Permits, Read, ShardState, Task, Unsaved};
use crate::core::apply::units::Batch;
use crate::core::env::Env;
use crate::core::jobs::{Loan, Work};
use crate::core::space::Footprint;
use crate::core::stall::STALL_TICKS;
use crate::wire::Hints;

/// A follower puts off applying until it has this part of a full entry, or until the next tick.
/// A run of entries costs less than each alone, and does not delay its answer to the leader.
const BATCH_DIVISOR: usize = 16;
/// Of an entry of many small keys, on a busy machine.
const APPLIED_BYTES_PER_TICK: usize = 64 << 10;
/// Of one shard's changes, when a checkpoint has saved them.
const SLOW_TO_FREE_BYTES: usize = 16 << 20;

pub struct Applier {
    /// `None` while it is lent.
    shard_state: Option<Box<ShardState>>,
    tasks: VecDeque<Task>,
    /// The bytes of the entries in `tasks`, while all of those may be put off.
    put_off_bytes: Option<usize>,
    /// The last entry put in `tasks`.
    queued_index: u64,
    /// Confirmed reads, each with the entry that it must follow.
    deferred: VecDeque<(u64, Vec<Read>)>,
    hints: KeptHints,
    pub seen: Seen,
    /// Renewed once a tick, since it takes a look at every namespace.
    pub footprint: Footprint,
    holding_index: Option<u64>,
    is_holding_due: bool,
    /// For how long the shard state has been lent.
    lent_ticks: u32,
    /// How much longer than others that loan may take, for its size.
    allowed_ticks: u32,
    pub digest: Option<Digest>,
    digesting: bool,
    pub slices: Slices,
    pub key_scans: KeyScans,
    choosing_evictions: bool,
    checkpoint_asked: bool,
    checkpointing: bool,
    /// A checkpoint whose layers the store still holds.
    written: Option<Frozen>,
}

/// The shard state as it was when last here.
pub struct Seen {
    pub index: u64,
    pub term: u64,
    pub keys: u64,
    pub bytes: u64,
    pub dirty_bytes: usize,
    pub sweep_due_us: Option<u64>,
    settle_due_us: Option<u64>,
    pub time_us: u64,
    pub feature_level: u32,
    pub has_bulk_to_sweep: bool,
    pub has_cut: bool,
    pub has_budgets: bool,
    /// The replica had a vote as of `index`.
    pub is_voter: bool,
    must_evict: bool,
    claim_counts: (usize, usize),
}

impl Seen {
    fn of(shard_state: &ShardState, replica_id: u64) -> Self {
        Self {
            index: shard_state.applied.index,
            term: shard_state.applied.term,
            keys: shard_state.size.keys,
            bytes: shard_state.size.bytes,
            dirty_bytes: shard_state.store.dirty_bytes(),
            sweep_due_us: shard_state.shard.sweep_due_us(),
            settle_due_us: shard_state.shard.settle_due_us(),
            time_us: shard_state.shard.time_us(),
            feature_level: shard_state.shard.feature_level(),
            has_bulk_to_sweep: shard_state.shard.has_bulk_to_sweep(),
            has_cut: shard_state.shard.has_cut(),
            has_budgets: shard_state.shard.has_budgets(),
            is_voter: shard_state.applied.roster.as_ref().is_some_and(|r| r.has_voter(replica_id)),
            must_evict: shard_state.shard.must_evict(),
            claim_counts: shard_state.shard.claim_counts(),
        }
    }
}

impl Applier {
    pub fn new(shard_state: Box<ShardState>, replica_id: u64) -> Self {
        Self {
            footprint: Footprint {
                size: shard_state.size,
                saved: shard_state.size,
                ..Footprint::default()
            },
            holding_index: None,
            is_holding_due: true,
            lent_ticks: 0,
            allowed_ticks: 0,
            queued_index: shard_state.applied.index,
            seen: Seen::of(&shard_state, replica_id),
            shard_state: Some(shard_state),
            tasks: VecDeque::new(),
            put_off_bytes: None,
            deferred: VecDeque::new(),
            hints: KeptHints::default(),
            digest: None,
            digesting: false,
            slices: Slices::default(),
            key_scans: KeyScans::default(),
            choosing_evictions: false,
            checkpoint_asked: false,
            checkpointing: false,
            written: None,
        }
    }

    pub fn push(&mut self, apply: Apply) {
        self.queued_index = apply.index;
        let before = if self.tasks.is_empty() { Some(0) } else { self.put_off_bytes };
        let may_wait = apply.config_change.is_none() && apply.callers.is_empty();
        self.put_off_bytes = before.filter(|_| may_wait).map(|bytes| bytes + apply.data.len());
        self.tasks.push_back(Task::Apply(apply));
        self.release_reads();
    }

    /// Runs `reads` once the committed entry at `index` is applied.
    pub fn read_after(&mut self, index: u64, reads: Vec<Read>) {
        if index <= self.queued_index {
            self.push_reads(reads);
        } else if !reads.is_empty() {
            self.deferred.push_back((index, reads));
        }
    }

    pub fn has_queued(&self, index: u64) -> bool {
        index <= self.queued_index
    }

    pub fn run_units(&mut self, batch: Batch) {
        self.hurry();
        self.tasks.push_back(Task::RunUnits(batch.into()));
    }

    fn release_reads(&mut self) {
        while let Some((_, reads)) = self.deferred.pop_front_if(|(i, _)| *i <= self.queued_index) {
            self.push_reads(reads);
        }
    }

    fn push_reads(&mut self, reads: Vec<Read>) {
        if !reads.is_empty() {
            self.hurry();
        }
        self.tasks.extend(reads.into_iter().map(Task::Read));
    }

    /// What is queued is put off no longer.
    pub fn hurry(&mut self) {
        self.put_off_bytes = None;
    }

    pub fn tick(&mut self) {
        self.hurry();
        self.is_holding_due = true;
        self.lent_ticks = self.lent_ticks.saturating_add(self.shard_state.is_none().into());
    }

    fn note(&mut self, shard_state: &ShardState, replica_id: u64) {
        self.seen = Seen::of(shard_state, replica_id);
        if self.is_holding_due && self.holding_index != Some(self.seen.index) {
            (self.is_holding_due, self.holding_index) = (false, Some(self.seen.index));
            (self.footprint.size, self.footprint.is_sweeping) =
                (shard_state.size, self.seen.has_bulk_to_sweep);
            self.footprint.has_cut = self.seen.has_cut;
            self.footprint.caches = shard_state.shard.cache_sizes().collect();
        }
    }

    pub fn choose_evictions(&mut self, disk_limit_bytes: Option<u64>) {
        let is_over = |limit: &u64| self.footprint.caches.iter().any(|cache| cache.bytes > *limit);
        let disk_limit_bytes = disk_limit_bytes.filter(is_over);
        if (self.seen.must_evict || disk_limit_bytes.is_some())
            && !std::mem::replace(&mut self.choosing_evictions, true)
        {
            self.tasks.push_back(Task::ChooseEvictions(disk_limit_bytes));
        }
    }

    pub fn digest_done(&mut self, digest: Digest) {
        (self.digest, self.digesting) = (Some(digest), false);
    }

    /// No job is using the shard state or its generation, spools and exports aside.
    pub fn is_at_rest(&self) -> bool {
        self.shard_state.is_some() && !self.checkpointing && !self.is_hashing()
    }

    fn is_hashing(&self) -> bool {
        self.digesting || self.slices.hashing_since.is_some()
    }

    /// Swaps in a snapshot's shard state, which is past every queued entry.
    pub fn replace(&mut self, shard_state: Box<ShardState>, replica_id: u64, env: &mut Env) {
        let mut old = std::mem::replace(self, Self::new(shard_state, replica_id));
        self.tasks.extend(old.give_up_tasks(env).into_iter().map(Task::Read));
        (self.digest, self.deferred) = (old.digest, old.deferred);
        self.release_reads();
    }

    /// Answers every caller that waits.
    pub fn abandon(&mut self, refusal: &v1::Error, env: &mut Env) {
        let reads = self.give_up_tasks(env);
        for read in self.deferred.drain(..).flat_map(|(_, reads)| reads).chain(reads) {
            env.reply(read.caller, refusal.clone());
        }
    }

    /// Returns the reads. The writes are committed, but this shard state will not apply them.
    fn give_up_tasks(&mut self, env: &mut Env) -> Vec<Read> {
        let unknown = v1::Error::new(ErrorCode::OutcomeUnknown, "the replica was replaced");
        let mut reads = Vec::new();
        for task in self.tasks.drain(..) {
            match task {
                Task::Apply(apply) => {
                    apply.callers.into_iter().for_each(|caller| env.reply(caller, unknown.clone()));
                }
                Task::Read(read) => reads.push(read),
                Task::RunUnits(batch) => {
                    let refusal = v1::Error::new(ErrorCode::NotLeader, "the replica was replaced");
                    batch
                        .units
                        .into_iter()
                        .for_each(|unit| env.reply(unit.caller, refusal.clone()));
                }
                Task::ChooseEvictions(_) => {}
            }
        }
        reads.extend(self.take_parked().into_iter().flatten());
        reads
    }

    /// `None` while the shard state is lent.
    pub fn take_parked(&mut self) -> Option<Vec<Read>> {
        Some(self.shard_state.as_mut()?.parked.take_all())
    }
}

impl Replica {
    pub fn leads_with_budgets(&self) -> bool {
        self.is_caught_up_leader() && self.applier.seen.has_budgets
    }

    pub fn leads_with_overdue(&self, time_us: u64) -> bool {
        self.applier.seen.settle_due_us.is_some_and(|due| due <= time_us)
            && self.is_caught_up_leader()
    }

    /// `None` on a follower.
    pub fn claim_counts(&self) -> Option<(usize, usize)> {
        self.is_caught_up_leader().then_some(self.applier.seen.claim_counts)
    }

    pub fn footprint(&self) -> &Footprint {
        &self.applier.footprint
    }

    pub fn is_shard_stuck(&self) -> bool {
        self.applier.lent_ticks >= STALL_TICKS + self.applier.allowed_ticks
    }

    pub fn take_hints(&mut self, hints: Hints, env: &mut Env) {
        if hints.index >= self.applier.seen.index {
            env.count("hints_in_time");
            self.applier.hints.keep(hints);
        }
    }

    pub fn ask_checkpoint(&mut self) {
        self.applier.checkpoint_asked = true;
    }

    pub fn checkpoint_written(&mut self, saved: Unsaved, env: &mut Env) {
        self.spool_extended(&saved, env);
        (self.checkpoint_index, self.applier.footprint.saved) =
            (saved.checkpoint.index, saved.size);
        (self.applier.checkpointing, self.applier.written) = (false, Some(saved.state));
    }

    pub(super) fn shard_returned(&mut self, mut loan: Loan, env: &mut Env) {
        if !loan.tasks.is_empty() {
            self.applier.hurry();
        }
        self.applier.lent_ticks = 0;
        loan.tasks.append(&mut self.applier.tasks);
        (self.applier.shard_state, self.applier.tasks) = (Some(loan.shard_state), loan.tasks);
        self.deliver(loan.output, env);
    }

    pub(super) fn run_shard(&mut self, env: &mut Env) -> Result<(), Error> {
        // Here, and nowhere later, the shard state is sure to be between two entries.
        self.freeze_if_wanted(env);
        let installing = self.incoming.as_ref().is_some_and(|incoming| incoming.is_complete());
        let held_up = self.is_held_up_by_scan(env);
        let applier = &mut self.applier;
        let Some(mut shard_state) = applier.shard_state.take() else { return Ok(()) };
        let budget =
            if self.lead.is_some() { env.dirty_bytes() } else { env.background_dirty_bytes() };
        let dirty_bytes = budget.saturating_sub(env.usage.dirty - self.usage.dirty);
        let apply = !held_up && shard_state.store.dirty_bytes() < dirty_bytes;
        let mut permits = Permits { disk: false, apply, dirty_bytes };
        let mut output = Output::default();
        let batch_bytes = env.config.entry_bytes / BATCH_DIVISOR;
        let may_put_off =
            self.lead.is_none() && applier.put_off_bytes.is_some_and(|bytes| bytes < batch_bytes);
        let context = Context {
            group: self.group,
            shards: env.map.shard_count(),
            now: env.now.mono,
            leads_since: self
                .lead
                .as_ref()
                .filter(|_| !env.config.strict_reads)
                .map(|lead| lead.since),
            seed: if applier.tasks.is_empty() { 0 } else { env.rng.u64(..) },
        };
        if !may_put_off {
            applier.hints.hand_out(shard_state.applied.index, &mut applier.tasks);
        }
        let lend = match applier.tasks.front() {
            None => false,
            Some(_) if may_put_off => false,
            // Not to be lent again, or the snapshot might never get its turn.
            Some(_) if installing => false,
            Some(Task::Apply(_)) if !apply => {
                env.count("applies_paused");
                false
            }
            // What is in memory is read at once, however many cores there are.
            Some(Task::Apply(_)) if env.config.always_lend => true,
            Some(_) => shard_state.run(context, &mut applier.tasks, &mut permits, &mut output)?,
        };
        applier.note(&shard_state, self.raw.raft.id);
        if lend {
            let tasks = std::mem::take(&mut applier.tasks);
            let size =
                |task: &Task| if let Task::Apply(apply) = task { apply.data.len() } else { 0 };
            let bytes =
                tasks.iter().map(size).max().unwrap_or(0).max(shard_state.shard.prepared_bytes());
            applier.allowed_ticks = (bytes / APPLIED_BYTES_PER_TICK) as u32;
            let permits = Permits { disk: true, ..permits };
            let loan = Loan { shard_state, tasks, permits, output: Output::default() };
            env.start_job(Work::RunShard { context, loan });
        } else {
            applier.shard_state = Some(shard_state);
        }
        self.deliver(output, env);

        // An installed snapshot counts as applied only once its frame is synced.
        let (log, applied) = (&self.raw.raft.raft_log, self.applier.seen.index);
        if log.applied < applied && applied <= log.persisted {
            self.raw.advance_apply_to(applied);
        }
        Ok(())
    }

    /// A scan sees the engine through the layers frozen for it, so no checkpoint may run.
    pub(super) fn is_scanned(&self) -> bool {
        self.applier.is_hashing() || self.outgoing.is_spooling() || self.is_exporting()
    }

    /// A scanned shard frees no memory, so it stops before it takes all that the others have.
    pub(super) fn is_held_up_by_scan(&self, env: &Env) -> bool {
        self.is_scanned()
            && (self.usage.dirty >= env.dirty_bytes() * 3 / 4
                || self.usage.unsaved >= env.backlog_bytes() * 3 / 4)
    }

    fn freeze_if_wanted(&mut self, env: &mut Env) {
        let wants_export = self.wants_export(env);
        let wants_spool = self.wants_spool(env);
        let may_checkpoint = !self.is_scanned() && !self.spares_slow_taker(env);
        let applier = &mut self.applier;
        let Some(shard_state) = &mut applier.shard_state else { return };
        applier.key_scans.tend(self.group, shard_state, env);
        if let Some(written) = applier.written.take() {
            shard_state.store.release(&written);
            let dirty_bytes = shard_state.store.dirty_bytes();
            if self.usage.dirty >= dirty_bytes + SLOW_TO_FREE_BYTES {
                env.effects.garbage.push(Box::new(written));
            }
            env.usage.dirty = env.usage.dirty + dirty_bytes - self.usage.dirty;
            self.usage.dirty = dirty_bytes;
        }
        if applier.checkpoint_asked && !applier.checkpointing && may_checkpoint {
            applier.checkpoint_asked = false;
            // Freezing for a snapshot adds to the layer even if nothing was applied since.
            let has_changes = self.checkpoint_index > 0 && shard_state.store.dirty_bytes() > 0;
            if shard_state.applied.index > self.checkpoint_index || has_changes {
                applier.checkpointing = true;
                let spool = self.outgoing.extend();
                env.unsaved
                    .push(Unsaved { spool, ..shard_state.freeze(self.group, Purpose::Checkpoint) });
            }
        }
        if wants_spool {
            let unsaved = shard_state.freeze(self.group, Purpose::Snapshot);
            self.start_spool(unsaved, env);
        } else if wants_export {
            let unsaved = shard_state.freeze(self.group, Purpose::Checkpoint);
            self.write_export(unsaved, env);
        }
    }

    fn deliver(&mut self, output: Output, env: &mut Env) {
        let has_level = env.feature_level > 1;
        for encoded in output.hints.iter().filter(|_| has_level).map(checksum::encode) {
            for peer in &self.peers {
                env.batch_to(peer.replica.node_id, TrafficClass::Bulk).hints.push(encoded.clone());
            }
        }
        output.events.into_iter().for_each(|event| self.hear(event, env));
        for (caller, operation, outcome) in output.replies {
            let Some(outcome) = self.unit_applied(caller.unit, outcome, env) else { continue };
            env.count_call(self.group, caller, &operation, &outcome);
            if let Some(Kind::GrantLease(granted)) = &outcome.kind {
                self.bind_lease(granted.lease_id, operation.user_id, caller.connection);
            }
            env.reply(caller, outcome);
            if operation.is_slow_to_free() {
                env.effects.garbage.push(Box::new(operation));
            }
        }
        for read in output.ahead_of_log {
            match self.lead.as_mut().filter(|_| read.time_us.is_some()) {
                Some(lead) => {
                    lead.writes.await_time(read);
                    env.count("expiries_logged_for_reads");
                }
                None => env.reply(read.caller, self.not_leader()),
            }
        }
        if let Some(batch) = output.units {
            self.units_ran(*batch, env);
        }
        if let Some(evictions) = output.evictions {
            self.applier.choosing_evictions = false;
            if let Some(lead) = &mut self.lead {
                lead.writes.evictions = evictions;
            }
        }
        if let Some(slice) = output.slice {
            self.start_slice(slice, env);
        }
        if let Some(unsaved) = output.digest.filter(|_| !self.applier.digesting) {
            self.applier.digesting = true;
            env.start_job(Work::Digest(*unsaved));
        }
    }
}
