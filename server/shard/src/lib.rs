//! The replicated state machine of one shard.
//!
//! Replicas that apply the same [`Command`]s hold the same bytes and give the same outcomes. So
//! nothing here reads a clock, draws a random number or depends on a node's settings: whatever
//! can change a result arrives in the command, or is a constant that a later release must keep.
//!
//! A [`Table`] may refuse a read with [`Fault::WouldBlock`]. Every step therefore finishes its
//! reads before its first write, and can be run again on a thread that may wait for the disk.
//!
//! Each folder is one feature. A write reaches them through `writes`, after the `retry` table has
//! made sure that it takes effect once, and `events` is what the shard tells its node besides
//! outcomes.

mod backup;
mod budget;
mod cache;
mod collections;
mod events;
mod format;
mod kv;
mod locks;
mod retry;
mod table;
#[cfg(test)]
mod tests;
mod txn;
mod watch;
mod writes;

use std::collections::BTreeSet;

use bytes::Bytes;
use prost::Message;
use ringkeep_proto::v1::{
    AwaitGrantsResponse, Consistency, DescribeLockResponse, Error, ErrorCode, ListOverdueResponse,
    Operation, Outcome, ReadUsageResponse, operation::Kind,
};

use backup::cut::{self, Copying};
pub use budget::eviction::{Eviction, Evictor};
use budget::namespaces;
pub use budget::namespaces::Size;
pub use budget::shortage::{Growth, Shortage};
use cache::bloom;
use collections::dead_collections;
pub use events::{Expiry, ShardEvent, Timer, TimerId};
pub use format::command::{Command, Limits, UnitEffects, Write};
use format::layout::{SUMMARY_KEY, Summary};
pub use format::layout::{is_alike_on_replicas, lock_key, record_key};
use kv::operations::Step;
use kv::records::View;
use kv::sweep;
use locks::coordination::Coordination;
use retry::RetryTable;
pub use table::{Fault, Pairs, Table};
use txn::pins;
pub use txn::units::{Doubts, Speculation};
use watch::history::History;
pub use watch::watchers::Watchers;
use writes::Written;

/// What a shard keeps in memory. Its records are in the [`Table`] that each call is given.
pub struct Shard {
    summary: Summary,
    retries: RetryTable,
    coordination: Coordination,
    history: History,
    /// Value bytes that the latest command has written.
    written_bytes: usize,
    /// The latest command's.
    shortage: Option<Shortage>,
    /// How many of that command's latest writes, in a row, were units' effects that held.
    effects_in_a_row: u32,
}

/// Why a shard is saved. Only a snapshot is sure to have all the history that is in memory.
#[derive(Clone, Copy)]
pub enum Purpose {
    Checkpoint,
    Snapshot,
}

/// The answer to a read.
pub struct Read {
    pub outcome: Outcome,
    /// The read hid a key whose deadline the log has not passed yet. A linearizable read must not
    /// answer so: a next leader with a slower clock would bring the key back.
    pub ahead_of_log: bool,
    /// The read may wait for a change, and there has been none yet.
    pub quiet: bool,
    /// It hid a record that is still stored, and that may have been alive a moment ago.
    pub saw_dead: bool,
}

impl Read {
    pub fn plain(outcome: Outcome, ahead_of_log: bool) -> Self {
        Self { outcome, ahead_of_log, quiet: false, saw_dead: false }
    }

    /// It may wait for the pin to go.
    pub fn pinned() -> Self {
        Self { quiet: true, ..Self::plain(pins::pinned().into(), false) }
    }
}

impl Default for Shard {
    fn default() -> Self {
        let summary = Summary { feature_level: 1, ..Summary::default() };
        Self {
            summary,
            retries: RetryTable::default(),
            coordination: Coordination::default(),
            history: History::default(),
            written_bytes: 0,
            shortage: None,
            effects_in_a_row: 0,
        }
    }
}

impl Shard {
    /// Loads the shard that was last [saved](Self::save) to `table`.
    pub fn open(table: &impl Table) -> Result<Self, Fault> {
        let bytes = table.get(SUMMARY_KEY)?.ok_or(Fault::Malformed("a shard has no summary"))?;
        let summary = Summary::parse(bytes)?;
        Ok(Self {
            retries: RetryTable::open(table)?,
            coordination: Coordination::open(table)?,
            history: History::open(table, summary.position)?,
            summary,
            written_bytes: 0,
            shortage: None,
            effects_in_a_row: 0,
        })
    }

    /// Writes what is only in memory, so that `table` holds the whole shard.
    pub fn save(&mut self, table: &mut impl Table, purpose: Purpose) {
        self.summary.position = self.history.latest_position();
        table.put(Bytes::from_static(SUMMARY_KEY), self.summary.encode_to_vec().into());
        self.retries.save(table);
        self.coordination.save(table);
        self.history.save(table, purpose);
    }

    /// Applies `command`, and pushes an outcome for each of its writes. After
    /// [`Fault::WouldBlock`], a call with the same `outcomes` goes on where this one stopped.
    pub fn apply(
        &mut self,
        table: &mut impl Table,
        command: &Command,
        outcomes: &mut Vec<Outcome>,
    ) -> Result<(), Fault> {
        if self.summary.is_level_1() && command.feature_level > 1 {
            namespaces::count_expiring(&mut self.summary, table)?;
        }
        self.summary.time_us = self.summary.time_us.max(command.time_us);
        self.summary.feature_level = self.summary.feature_level.max(command.feature_level);
        if outcomes.is_empty() {
            (self.written_bytes, self.effects_in_a_row) = (0, 0);
            self.shortage.clone_from(&command.shortage);
            // Stores were refused long before this, so what still grows is a backup's copies.
            if command.shortage.as_ref().is_some_and(|s| s.for_caches() == Growth::Refused) {
                self.summary.end_cut();
            }
            let limits = command.limits.as_ref();
            self.summary.history_bytes =
                limits.map_or(self.summary.history_bytes, |l| l.history_bytes);
            self.history.trim(self.summary.history_bytes);
            if self.has_due_fields() {
                table.await_disk()?;
                let mut table = Copying::new(table, &self.summary)?;
                self.expire_fields(&mut table)?;
                table.finish()?;
            }
        }
        let limits = command.limits.unwrap_or_default();
        for write in &command.writes[outcomes.len()..] {
            let mut table = Copying::new(table, &self.summary)?;
            let in_a_row = self.effects_in_a_row;
            let outcome = self.write_once(&mut table, write, command.shard, &limits)?;
            if self.effects_in_a_row == in_a_row {
                self.effects_in_a_row = 0;
            }
            self.written_bytes += table.finish()?;
            outcomes.push(outcome);
        }
        self.coordination.expire(&command.expiries, &mut self.summary);
        if command.sweep_keys > 0 || !command.evictions.is_empty() {
            table.await_disk()?;
            let mut table = Copying::new(table, &self.summary)?;
            self.evict(&mut table, &command.evictions, command.cache_limit_bytes)?;
            if command.sweep_keys > 0 {
                self.sweep(&mut table, command.sweep_keys as usize)?;
            }
            table.finish()?;
        }
        Ok(())
    }

    fn sweep(&mut self, table: &mut impl Table, max_keys: usize) -> Result<(), Fault> {
        self.sweep_fills(table, max_keys)?;
        let Self { summary, coordination, history, retries, .. } = self;
        bloom::sweep(summary, table)?;
        sweep::run(summary, coordination, history, table, max_keys)?;
        dead_collections::sweep(summary, table, max_keys)?;
        cut::sweep(summary, table)?;
        retries.expire(summary.time_us);
        Ok(())
    }

    /// Answers a read as of cluster time `now_us`, or of the log's time if that is later.
    pub fn read(&self, table: &impl Table, read: &Operation, now_us: u64) -> Result<Read, Fault> {
        let mut step = Step::new(View::new(&self.summary, &self.coordination, now_us), table);
        step.view.attempt = pins::attempt_of(read);
        let (now_us, mut quiet) = (step.view.now_us, false);
        let outcome = match &read.kind {
            Some(Kind::Get(_) | Kind::GetElements(_) | Kind::ScanShard(_)) => step.run(read)?,
            Some(Kind::GetMany(request)) => {
                return Ok(Read::plain(
                    kv::get_many::read(step.view, table, request)?.into(),
                    false,
                ));
            }
            Some(Kind::AwaitKeys(request)) => {
                let changed = kv::get_many::changed(step.view, table, request)?;
                return Ok(Read::plain(changed.into(), false));
            }
            Some(Kind::Peek(request)) => {
                self.peek(&mut step, read, request)?.unwrap_or_else(Into::into)
            }
            Some(Kind::ListOverdue(_)) => {
                ListOverdueResponse { attempts: self.coordination.attempts.overdue(now_us) }.into()
            }
            Some(Kind::AwaitGrants(request)) => match self
                .coordination
                .check_user(read)
                .and_then(|()| self.coordination.await_grants(request))
            {
                Ok(grants) => {
                    quiet = grants.is_empty();
                    AwaitGrantsResponse { grants }.into()
                }
                Err(error) => error.into(),
            },
            Some(Kind::DescribeLock(request)) => {
                let lock = self.coordination.describe(request, now_us);
                let first = lock.as_ref().and_then(|lock| lock.holders.first());
                let token = first.filter(|first| !first.broken).map_or(0, |first| first.token);
                quiet = request.wait_while_token == Some(token);
                DescribeLockResponse { lock }.into()
            }
            Some(Kind::ListLocks(request)) => self.coordination.list(request, now_us).into(),
            Some(Kind::ReadChanges(request)) => {
                let response = watch::read(&self.history, table, request)?;
                let kept = response.dropped_position..=response.latest_position;
                quiet = response.changes.is_empty()
                    && request.after_position.is_some_and(|after| kept.contains(&after));
                response.into()
            }
            Some(Kind::Lookup(request)) => {
                let key = record_key(&request.namespace, &request.key);
                let response = self.lookup(&mut step.view, table, &key)?;
                let loading = response.as_ref().map_or(0, |response| response.loading);
                quiet = loading != 0 && loading == request.wait_while_loading;
                response.map_or_else(Into::into, Into::into)
            }
            Some(Kind::TestBloom(request)) => bloom::test(table, request, now_us)?.into(),
            Some(Kind::ReadUsage(request)) => {
                let with_locks = self.coordination.namespaces();
                let prepared = self.coordination.attempts.all_prepared().map(|one| one.revision);
                ReadUsageResponse {
                    namespaces: namespaces::usage(&self.summary, with_locks, request, now_us),
                    revision: self.summary.revision,
                    expired_keys: self.summary.expired_keys,
                    evicted_keys: self.summary.evicted_keys,
                    unfinished_revision: prepared
                        .filter(|&revision| revision > 0)
                        .min()
                        .unwrap_or(0),
                }
                .into()
            }
            _ => Error::invalid("the operation is not a read").into(),
        };
        // A scan has found out for itself how far it may go.
        let is_scan = matches!(read.kind, Some(Kind::ScanShard(_)));
        if (step.view.met_pin || (!is_scan && self.is_pinned(read)))
            && read.read_consistency() != Some(Consistency::Local)
        {
            let refusal = pins::refusal(read);
            let quiet = refusal.code() == ErrorCode::Pinned;
            return Ok(Read { quiet, ..Read::plain(refusal.into(), false) });
        }
        let View { ahead_of_log, saw_dead, .. } = step.view;
        Ok(Read { outcome, ahead_of_log, quiet, saw_dead })
    }

    /// The watchers that a change after `position` concerns.
    pub fn watchers_of(&self, watchers: &Watchers, position: u64) -> BTreeSet<u64> {
        let mut found = BTreeSet::new();
        if !watchers.is_empty() && position < self.latest_position() {
            self.history.after(position).for_each(|(_, change)| watchers.find(&change, &mut found));
        }
        found
    }

    /// The position of the latest change.
    pub fn latest_position(&self) -> u64 {
        self.history.latest_position()
    }

    /// What has happened since the last call.
    pub fn take_events(&mut self) -> Vec<ShardEvent> {
        std::mem::take(&mut self.coordination.events)
    }

    /// How many claims hold a lock, and how many wait for one.
    pub fn claim_counts(&self) -> (usize, usize) {
        self.coordination.locks.claim_counts()
    }

    /// The timers that should be running.
    pub fn timers(&self) -> impl Iterator<Item = (TimerId, Timer)> {
        self.coordination.timers()
    }

    pub fn feature_level(&self) -> u32 {
        self.summary.feature_level
    }

    /// Whether something that was deleted as a whole still takes space.
    pub fn has_bulk_to_sweep(&self) -> bool {
        let Summary { tombstones, dead_builds, has_dead_collections, has_dead_copies, .. } =
            &self.summary;
        *has_dead_collections
            || *has_dead_copies
            || !tombstones.is_empty()
            || !dead_builds.is_empty()
    }

    /// Whether a backup has it keep a copy of whatever changes.
    pub fn has_cut(&self) -> bool {
        self.summary.cut.is_some()
    }

    /// The cluster time from which a sweep would reclaim something.
    pub fn sweep_due_us(&self) -> Option<u64> {
        let now = self.coordination.leases.next_unswept().is_some() || self.has_bulk_to_sweep();
        let Coordination { tickets, invalidations, .. } = &self.coordination;
        [
            now.then_some(0),
            self.summary.cut.as_ref().map(|cut| cut.until_us),
            tickets.next_due_us(),
            invalidations.next_due_us(),
            self.summary.next_deadline_us,
            self.summary.next_field_deadline_us,
            self.retries.next_expiry_us(),
        ]
        .into_iter()
        .flatten()
        .min()
    }

    /// The cluster time from which a transaction here is overdue, if there is any.
    pub fn settle_due_us(&self) -> Option<u64> {
        self.coordination.attempts.next_deadline_us()
    }

    /// The latest cluster time that the log has carried.
    pub fn time_us(&self) -> u64 {
        self.summary.time_us
    }

    /// The highest revision so far.
    pub fn revision(&self) -> u64 {
        self.summary.revision
    }

    /// The value bytes that the latest command wrote, which its size does not tell.
    pub fn written_bytes(&self) -> usize {
        self.written_bytes
    }

    /// Stored keys, with dead ones that await the sweep.
    pub fn keys(&self) -> u64 {
        self.summary.keys
    }

    /// The bytes of those keys and their values.
    pub fn bytes(&self) -> u64 {
        self.summary.bytes
    }
}
