//! Linearizable reads without the log.
//!
//! A read is confirmed once this replica is known to have led at some moment after the read
//! arrived, and it runs once the commit index of that moment is applied. A ReadIndex round shows
//! that (Raft dissertation, 6.4). So does the lease that a round leaves: a majority answered it,
//! and each of them helps elect no one for longer than the lease lasts.

use std::time::Duration;

use raft::ReadState;
use ringkeep_proto::v1::{Error, Operation};

use super::Replica;
use crate::core::config::{PARK_PERIOD, READ_LEASE};
use crate::core::env::{Caller, Env};
use crate::core::machine::Read;

pub struct Reads {
    /// Arrived after the round in flight was sent, so that round says nothing about them.
    waiting: Vec<Read>,
    round: Option<Round>,
    rounds_started: u64,
    /// When the lease ends, or `None` if this term may have none.
    lease_until: Option<Duration>,
}

struct Round {
    sent_at: Duration,
    reads: Vec<Read>,
}

impl Reads {
    pub fn new(may_lease: bool) -> Self {
        let lease_until = may_lease.then_some(Duration::ZERO);
        Self { waiting: Vec::new(), round: None, rounds_started: 0, lease_until }
    }

    pub fn give_up_lease(&mut self) {
        self.lease_until = None;
    }

    pub fn abandon(self, refusal: &Error, env: &mut Env) {
        for read in self.round.into_iter().flat_map(|round| round.reads).chain(self.waiting) {
            env.reply(read.caller, refusal.clone());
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
            Some(lead) => lead.reads.waiting.push(read),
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

    /// "No news" is confirmed like any read, or a deposed leader could say it for ever.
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
        self.lead.as_ref().is_some_and(|l| l.reads.round.is_none() && !l.reads.waiting.is_empty())
            && self.raw.raft.commit_to_current_term()
    }

    pub(super) fn confirm_reads(&mut self, env: &mut Env) {
        let can_start_round = self.can_start_round();
        let Some(reads) = self.lead.as_mut().map(|lead| &mut lead.reads) else { return };
        let now = env.now.mono;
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
