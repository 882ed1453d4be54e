//! What replies and broken connections mean for calls, nodes and the guesses at leaders.

use std::time::Duration;

use ringkeep_proto::v1::{Error, ErrorCode, Outcome, ReplyBatch, outcome};

use super::call::{Kind, Setback};
use super::node::{ClusterClock, Fault};
use super::timers::backoff;
use super::{Ids, Owner, Router, explain};

/// Hints that a call follows at once. After that they may be going round in a circle.
const FREE_REDIRECTS: u32 = 2;
const MAX_RETRY_BACKOFF: Duration = Duration::from_millis(60);
/// Longer, since each retry adds to the load that caused the refusal.
const MAX_BUSY_BACKOFF: Duration = Duration::from_millis(500);
/// Most pins go within this. The wait grows slowly, since those behind in the line wait too.
const PINNED_BACKOFF: Duration = Duration::from_millis(1);
const TRIES_PER_PINNED_BACKOFF: u32 = 3;
const RECONNECT_INTERVAL: Duration = Duration::from_millis(50);

impl<T> Router<T> {
    /// Takes replies from a node. Late and repeated ones do no harm.
    pub fn receive(&mut self, now: Duration, from: u64, batch: ReplyBatch) {
        let Some(node) = self.nodes.get_mut(&from) else { return };
        let mut errors = batch.replies.iter().filter_map(|reply| reply.outcome.as_ref()?.error());
        if errors.any(|error| error.code() == ErrorCode::WrongNode) {
            // Its time is another cluster's.
            node.fault = Some(Fault::WrongNode);
            node.no_probe_before = now + RECONNECT_INTERVAL;
            self.want_refresh(now);
        } else if !batch.replies.is_empty() {
            node.fault = None;
            node.clock = ClusterClock::new(now, batch.cluster_time_us);
            self.clock = node.clock.or(self.clock);
        }
        let mut newest = 0;
        for reply in batch.replies {
            newest = newest.max(reply.id);
            let result = settled(reply.outcome);
            match Ids::owner(reply.id) {
                Owner::Probe { shard } => self.probe_answered(now, from, reply.id, shard, result),
                Owner::Call { slot } => self.call_answered(now, from, reply.id, slot, result),
            }
        }
        if let Some(node) = self.nodes.get_mut(&from) {
            node.newest_answered = node.newest_answered.max(newest);
            node.silent_since = (node.open_attempts > 0).then_some(now);
        }
    }

    /// Notes that part of a reply has arrived, so that a long download is not taken for silence.
    pub fn receiving(&mut self, now: Duration, from: u64) {
        if let Some(since) = self.nodes.get_mut(&from).and_then(|n| n.silent_since.as_mut()) {
            *since = now;
        }
    }

    /// The connection to a node broke, or could not be made. `never_sent` has the ids of the calls
    /// that surely did not leave this process; any other may have arrived. `reason` is for people.
    pub fn connection_lost(&mut self, now: Duration, to: u64, never_sent: &[u64], reason: &str) {
        let Some(node) = self.nodes.get_mut(&to) else { return };
        node.fault = Some(Fault::Disconnected(reason.to_owned()));
        (node.open_attempts, node.silent_since) = (0, None);
        node.no_probe_before = now + RECONNECT_INTERVAL;
        for shard in &mut self.shards {
            shard.search.unanswered.remove(&to);
        }
        let mut never_sent = never_sent.to_vec();
        never_sent.sort_unstable();
        let mut orphans = Vec::new();
        for (slot, call) in &mut self.calls {
            if let Some(position) = call.attempt_at(to) {
                let attempt = call.attempts.remove(position);
                call.ambiguous_attempts +=
                    u32::from(never_sent.binary_search(&attempt.id).is_err());
                orphans.push(slot);
            }
        }
        orphans.into_iter().for_each(|slot| self.enqueue(slot));
    }

    pub(super) fn drop_connection(&mut self, now: Duration, to: u64, reason: &str) {
        self.connection_lost(now, to, &[], reason);
        self.output.drop_connections.push(to);
    }

    fn probe_answered(&mut self, now: Duration, from: u64, id: u64, index: usize, result: Settled) {
        let Some(shard) = self.shards.get_mut(index) else { return };
        shard.search.unanswered.remove(&from);
        if id < shard.leader_since {
            return;
        }
        let leader = shard.leader;
        let guess = match result {
            Ok(_) => Some(from),
            // Only a real call can tell whether a busy node leads.
            Err(error) if error.code() == ErrorCode::Busy => {
                leader.filter(|&leader| self.is_usable(leader)).or(Some(from))
            }
            // Replicas speak for themselves in the same round. Only a hint at another node counts.
            Err(error) => (self.hint(now, index, from, &error))
                .filter(|hint| !self.shards[index].replicas.contains(hint))
                .or(leader.filter(|&leader| leader != from)),
        };
        match guess {
            // The other probes of this round still count, so `leader_since` stays.
            None => self.shards[index].leader = None,
            _ if guess != leader => self.shards[index].set_leader(guess, &mut self.ids),
            _ => {}
        }
    }

    fn call_answered(&mut self, now: Duration, from: u64, id: u64, slot: usize, result: Settled) {
        let Some(call) = self.calls.get_mut(slot).filter(|call| id > call.serial) else { return };
        let is_alone = call.ambiguous_attempts == 0 && call.attempts.iter().all(|a| a.id == id);
        let error = match result {
            // The shard has not kept this answer, so another attempt could come to something else.
            Ok(Outcome { kind: Some(outcome::Kind::Unit(unit)) })
                if call.is_write() && !unit.is_logged && !is_alone =>
            {
                Error::new(ErrorCode::OutOfOrder, "another attempt may still take effect")
            }
            Ok(outcome)
                if outcome.error().is_some_and(|error| is_refused_at_the_door(error.code())) =>
            {
                // An earlier attempt may have been let in, as when the user still had the right.
                let unknown = outcome.error().filter(|_| call.may_have_applied() && !is_alone);
                return self.finish(
                    slot,
                    unknown.map(explain::unknown).map_or(outcome.clone(), Into::into),
                );
            }
            // Any attempt's result will do, even one given up for lost.
            Ok(outcome) => {
                self.note_success(now, slot, &outcome);
                return self.finish(slot, outcome);
            }
            Err(error) => error,
        };
        let Some(position) = call.attempts.iter().position(|a| a.id == id && a.node == from) else {
            return;
        };
        let Some(node) = self.nodes.get_mut(&from) else { return };
        call.attempts.remove(position);
        node.open_attempts -= 1;
        let code = error.code();
        call.ambiguous_attempts += u32::from(code.is_ambiguous());
        call.setbacks = call.setbacks.saturating_add(1);

        let hopeless = match (&call.kind, code) {
            (Kind::CallersWrite(_), ErrorCode::StaleWriteId | ErrorCode::OutOfOrder) => true,
            (&Kind::Write { expires_at_us, .. }, ErrorCode::StaleWriteId) => {
                let expired = node.clock.is_some_and(|c| c.time_us_at(now) >= expires_at_us);
                expired && call.ambiguous_attempts > 0
            }
            _ => false,
        };
        if hopeless {
            let error = if call.may_have_applied() { explain::unknown(&error) } else { error };
            return self.finish(slot, error.into());
        }

        let misdirected = !matches!(
            code,
            ErrorCode::Busy | ErrorCode::StaleWriteId | ErrorCode::OutOfOrder | ErrorCode::Pinned
        );
        let redirect = misdirected && call.setbacks <= FREE_REDIRECTS;
        if !redirect {
            let hurries = matches!(call.kind, Kind::Write { sequence, .. } if self.shards[call.shard].holds_up_others(sequence));
            let cap = if code == ErrorCode::Busy && !hurries {
                MAX_BUSY_BACKOFF
            } else if code == ErrorCode::Pinned {
                MAX_RETRY_BACKOFF
                    .min(PINNED_BACKOFF * (1 + call.setbacks / TRIES_PER_PINNED_BACKOFF))
            } else {
                MAX_RETRY_BACKOFF
            };
            call.not_before = now + backoff(&mut self.rng, call.setbacks, cap);
        }
        // A pin can last for seconds, and the shard's other writes must not wait for this one.
        if code == ErrorCode::Pinned
            && !call.may_have_applied()
            && let Kind::Write { sequence, ordered_in: None, .. } = &mut call.kind
        {
            *sequence = self.shards[call.shard].renumber(*sequence, slot);
        }
        let (index, shard) = (call.shard, &self.shards[call.shard]);
        let disproves_guess = shard.leader == Some(from) && id > shard.leader_since;
        if misdirected && disproves_guess && !matches!(call.kind, Kind::LocalRead) {
            let hint = self.hint(now, index, from, &error).filter(|_| redirect);
            self.shards[index].set_leader(hint, &mut self.ids);
        }
        self.calls[slot].last_setback = Some(Box::new(Setback { id, node: from, error }));
        self.enqueue(slot);
    }

    /// The node that a refusal points to, if it is worth trying.
    fn hint(&mut self, now: Duration, shard: usize, from: u64, error: &Error) -> Option<u64> {
        let hint = Some(error.leader_node_id).filter(|&hint| hint != 0 && hint != from)?;
        if !self.shards[shard].replicas.contains(&hint) {
            self.want_refresh(now);
        }
        self.is_usable(hint).then_some(hint)
    }
}

/// A final refusal that the shard never saw, and that so says nothing of other attempts.
fn is_refused_at_the_door(code: ErrorCode) -> bool {
    code.is_denial() || code == ErrorCode::UpgradeUnfinished
}

/// An outcome that ends a call, or the reason to try again.
type Settled = Result<Outcome, Error>;

fn settled(outcome: Option<Outcome>) -> Settled {
    match outcome.and_then(|outcome| outcome.kind) {
        Some(outcome::Kind::Error(error)) if !error.code().is_final() => Err(error),
        Some(kind) => Ok(kind.into()),
        None => Err(Error::new(
            ErrorCode::OutcomeUnknown,
            "the reply is empty, or is newer than this release; upgrade the client",
        )),
    }
}
