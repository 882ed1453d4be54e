//! Linearizable reads without the log.
//!
//! A read is confirmed once this replica is known to have led at some moment after the read
//! arrived, and it runs once the commit index of that moment is applied. A ReadIndex round shows
//! that (Raft dissertation, 6.4). So does the lease that a round leaves: a majority answered it,
//! and each of them helps elect no one for longer than the lease lasts.

use std::collections::VecDeque;
use std::time::Duration;

use raft::ReadState;
use ringkeep_proto::v1::{Error, Operation};

use super::Replica;
use crate::core::apply::state::Read;
use crate::core::config::{PARK_PERIOD, READ_LEASE, TICK};
use crate::core::env::{Caller, Env};

/// A read waits for proposals that have been uncommitted for this long. Their writers may have
/// given up, and a Redis connection's next read must not be followed by its earlier write.
const OVERDUE: Duration = Duration::from_millis(500);

pub struct Reads {
    /// The end of the log at each of these times, as far as it is uncommitted.
    proposed: VecDeque<(Duration, u64)>,
    /// Each waits for the commit of an overdue index.
    held: VecDeque<(u64, Read)>,
    /// Arrived after the round in flight was sent, so that round says nothing about them.
    waiting: Vec<Read>,
    round: Option<Round>,
    rounds_started: u64,
    /// When the lease ends, or `None` if this term may have none.
    lease_until: Option<Duration>,
    /// A unit has turned out to be a read, so more may.
    wants_lease: bool,
}

struct Round {
    sent_at: Duration,
    reads: Vec<Read>,
}

impl Reads {
    pub fn new(may_lease: bool) -> Self {
        let lease_until = may_lease.then_some(Duration::ZERO);
        let (proposed, held) = Default::default();
        Self {
            proposed,
            held,
            waiting: Vec::new(),
            round: None,
            rounds_started: 0,
            lease_until,
            wants_lease: false,
        }
    }

    pub fn give_up_lease(&mut self) {
        self.lease_until = None;
    }

    pub fn want_lease(&mut self) {
        self.wants_lease = self.lease_until.is_some();
    }

    /// Whether a read that has arrived by `now` needs to wait for nothing but applying.
    pub fn may_skip_round(&self, now: Duration) -> bool {
        self.lease_until.is_some_and(|until| now < until)
            && self.proposed.front().is_none_or(|&(at, _)| now < at + OVERDUE)
    }

    pub fn abandon(self, refusal: &Error, env: &mut Env) {
        let waiting = self.held.into_iter().map(|(_, read)| read).chain(self.waiting);
        for read in self.round.into_iter().flat_map(|round| round.reads).chain(waiting) {
            env.reply(read.caller, refusal.clone());
        }
    }

    fn push(&mut self, read: Read, now: Duration) {
        match self.proposed.iter().take_while(|&&(at, _)| now >= at + OVERDUE).last() {
            Some(&(_, index)) => self.held.push_back((index, read)),
            None => self.waiting.push(read),
        }
    }

    fn note_log(&mut self, committed: u64, last_index: u64, now: Duration) {
        match self.proposed.back_mut() {
            Some((at, index)) if now < *at + TICK || *index == last_index => *index = last_index,
            _ => self.proposed.push_back((now, last_index)),
        }
        while self.proposed.pop_front_if(|(_, index)| *index <= committed).is_some() {}
        while let Some((_, read)) = self.held.pop_front_if(|(index, _)| *index <= committed) {
            self.waiting.push(read);
        }
    }
}

impl Replica {
    pub fn read(&mut self, caller: Caller, operation: Operation, env: &Env) -> Result<(), Error> {
        let read = Read { caller, operation, time_us: env.cluster_time_us(), may_park: true };
        // A replica that is still learning would show a shard that has lost its keys.
        let has_data = self.applier.seen.is_voter;
        match &mut self.lead {
            _ if read.is_local() && !has_data => return Err(self.not_leader()),
            _ if read.is_local() => self.applier.read_after(0, vec![read]),
            Some(lead) => lead.reads.push(read, env.now.mono),
            None => return Err(self.not_leader()),
        }
        Ok(())
    }

    /// All shards end their periods together, so that a client's polls travel together.
    pub(super) fn tick_parked(&mut self, env: &Env) {
        let period = env.now.mono.as_millis() / PARK_PERIOD.as_millis();
        let is_new = std::mem::replace(&mut self.park_period, period) != period;
        self.unpark_due |= is_new || self.lead.is_none();
    }

    /// "No change" is confirmed like any read, or a deposed leader could say it for ever.
    pub(super) fn unpark(&mut self, env: &mut Env) {
        let Some(reads) = self.unpark_due.then(|| self.applier.take_parked()).flatten() else {
            return;
        };
        self.unpark_due = false;
        for read in reads {
            match &mut self.lead {
                Some(lead) => lead.reads.waiting.push(Read { may_park: false, ..read }),
                None => env.reply(read.caller, self.not_leader()),
            }
        }
    }

    /// Raft silently drops a round until the leader has committed in its own term.
    pub(super) fn can_start_round(&self) -> bool {
        let is_wanted = |reads: &Reads| reads.wants_lease || !reads.waiting.is_empty();
        self.lead.as_ref().is_some_and(|lead| lead.reads.round.is_none() && is_wanted(&lead.reads))
            && self.raw.raft.commit_to_current_term()
    }

    pub(super) fn confirm_reads(&mut self, env: &mut Env) {
        if let Some(lead) = &mut self.lead {
            let log = &self.raw.raft.raft_log;
            lead.reads.note_log(log.committed, log.last_index(), env.now.mono);
        }
        let can_start_round = self.can_start_round();
        let Some(reads) = self.lead.as_mut().map(|lead| &mut lead.reads) else { return };
        let now = env.now.mono;
        reads.wants_lease = false;
        let lease_left = reads.lease_until.unwrap_or_default().saturating_sub(now);
        if !lease_left.is_zero() {
            let commit_index = self.raw.raft.raft_log.committed;
            self.applier.read_after(commit_index, std::mem::take(&mut reads.waiting));
        }
        // Only reads renew the lease, so an idle group sends no rounds.
        if can_start_round && lease_left < READ_LEASE / 2 {
            reads.rounds_started += 1;
            reads.round = Some(Round { sent_at: now, reads: std::mem::take(&mut reads.waiting) });
            // If it is lost, the next heartbeats carry the same context.
            self.raw.read_index(reads.rounds_started.to_le_bytes().to_vec());
            env.count("read_rounds");
        }
    }

    pub(super) fn round_confirmed(&mut self, state: ReadState) {
        let Some(reads) = self.lead.as_mut().map(|lead| &mut lead.reads) else { return };
        let context = reads.rounds_started.to_le_bytes();
        if let Some(round) = reads.round.take_if(|_| state.request_ctx == context) {
            reads.lease_until = reads.lease_until.map(|_| round.sent_at + READ_LEASE);
            self.applier.read_after(state.index, round.reads);
        }
    }
}
