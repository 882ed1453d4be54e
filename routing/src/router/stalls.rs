//! Tells a call that is *stalled*, because a shard has no quorum, from one that is only slow. A
//! stalled call ends once its caller's [`Patience`](super::Patience) is over.

use std::time::Duration;

use prost::Message;
use ringkeep_proto::v1::{ErrorCode, Outcome, operation};

use super::call::{Call, Kind};
use super::node::Fault;
use super::timers::{MIN_CHECK_GAP, replication_time};
use super::{Finding, Router, UnknownWrite};

/// Longer than it takes to find a leader that exists.
pub const MIN_STALL: Duration = Duration::from_millis(200);
/// A leader may hear its followers, and yet get nothing committed, as when their disks hang.
const MAX_COMMIT_WAIT: Duration = Duration::from_secs(3);
/// For a write that is first sent when little patience is left. It outlasts a failover.
const MIN_WRITE_ID_LIFE: Duration = Duration::from_secs(2);
/// An answer of this size is one step of a long read.
const LARGE_ANSWER_BYTES: usize = 256 << 10;

impl<T> Router<T> {
    /// Much work that has succeeded explains why the next calls are slow.
    pub(super) fn note_success(&mut self, now: Duration, slot: usize, outcome: &Outcome) {
        let call = &self.calls[slot];
        if call.is_write() && call.work_bytes > call.bytes {
            let until = now + replication_time(call.work_bytes) / 4;
            if until > self.working_until {
                self.working_until = until;
                self.output.findings.push(Finding::WorkingUntil(until));
            }
        }
        // The time only spares quick calls the cost of measuring.
        if let Some(patience) = &call.patience
            && now >= call.submitted_at + MIN_CHECK_GAP
            && outcome.encoded_len() >= LARGE_ANSWER_BYTES
        {
            patience.note_progress(now);
        }
    }

    /// Whether some call, of any caller, was stalled when that was last checked.
    pub fn has_stalled_calls(&self) -> bool {
        self.has_stalled_calls
    }

    /// Returns whether the call must end now.
    pub(super) fn check_stall(&mut self, now: Duration, slot: usize) -> bool {
        let is_stalled = self.is_stalled(now, &self.calls[slot]);
        self.has_stalled_calls |= is_stalled;
        let call = &mut self.calls[slot];
        // One that its caller left during the stall must not go out when the shard is back.
        call.is_stalled |= is_stalled;
        let must_end = call.is_given_up(now);
        call.is_stalled = is_stalled;
        if let Some(patience) = &call.patience {
            if must_end {
                patience.note_given_up();
                self.shards[call.shard].gave_up_at = Some(now);
            } else if is_stalled {
                patience.note_stalled();
            }
        }
        must_end
    }

    fn is_connected(&self, node: u64) -> bool {
        self.nodes.get(&node).is_some_and(|node| matches!(node.fault, None | Some(Fault::Silent)))
    }

    fn is_stalled(&self, now: Duration, call: &Call<T>) -> bool {
        let (shard, waited) = (&self.shards[call.shard], now.saturating_sub(call.submitted_at));
        if now < self.working_until && shard.leader.is_some_and(|node| self.is_connected(node)) {
            return false;
        }
        if !shard.leader.is_some_and(|leader| self.is_usable(leader)) {
            // A node is silent while it works on very many keys.
            let working = replication_time(call.work_bytes - call.bytes);
            return waited >= working + MIN_STALL
                || (working.is_zero() && shard.has_just_stalled(now));
        }
        // A read waits for a commit if a transaction has pinned its key.
        let was_refused = call.last_setback.as_ref().map(|last| last.error.code());
        let awaits_commit = call.is_write() || was_refused.is_some_and(|c| c != ErrorCode::Busy);
        let limit = match call.patience.as_ref().is_some_and(|own| own.follows_stall()) {
            true => MIN_STALL,
            false => MAX_COMMIT_WAIT + replication_time(call.work_bytes),
        };
        awaits_commit && waited >= limit
    }
}

impl<T> Call<T> {
    pub(super) fn is_given_up(&self, now: Duration) -> bool {
        self.is_stalled && self.patience.as_ref().is_some_and(|patience| patience.is_over(now))
    }

    /// A write's id expires when its caller gives up, so that it cannot take effect long after.
    pub(super) fn patient_life(&self, now: Duration) -> Duration {
        self.patience.as_ref().map_or(Duration::MAX, |patience| {
            let left = patience.ends_at().saturating_sub(now).max(MIN_WRITE_ID_LIFE);
            left.saturating_add(replication_time(self.work_bytes))
        })
    }

    /// Tells the caller of a write that has ended with its outcome unknown.
    pub(super) fn report_unknown(&self) {
        // Only a transaction's decision says whether its writes take effect.
        let is_undecisive = matches!(
            self.operation.kind,
            Some(operation::Kind::Prepare(_) | operation::Kind::Finish(_))
        );
        if let (Some(patience), Kind::Write { expires_at_us, .. }) = (&self.patience, &self.kind)
            && !is_undecisive
        {
            let (shard, expires_at_us) = (self.shard as u32, *expires_at_us);
            patience.note_unknown(UnknownWrite { shard, expires_at_us });
        }
    }
}
