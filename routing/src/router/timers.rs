//! Deadlines, silent nodes and lost calls. One periodic check finds them all, so that a call that
//! is answered promptly costs no timer.

use std::time::Duration;

use super::node::Fault;
use super::{Finding, Router};

pub(super) const CHECK_INTERVAL: Duration = Duration::from_millis(100);
/// Deadlines this close together share a check.
pub(super) const MIN_CHECK_GAP: Duration = Duration::from_millis(5);
/// About one election: by then a frozen leader has a successor.
const SUSPECT_AFTER: Duration = Duration::from_secs(1);
/// What a node that is busy, and not frozen, is expected to get through.
const COMMITTED_BYTES_PER_MS: usize = 8 << 10;
/// After this much silence the connection itself may be what is dead.
const DROP_AFTER: Duration = Duration::from_secs(5);
/// The slowest upload that is waited for before a connection is dropped.
const MIN_UPLOAD_BYTES_PER_MS: usize = 128;
const MAX_UPLOAD_WAIT: Duration = Duration::from_secs(60);
/// When a call that a live node has passed over is first sent again. It doubles each time.
const RESEND_AFTER: Duration = Duration::from_secs(2);
/// The slowest replication that is waited for before that.
const MIN_REPLICATION_BYTES_PER_MS: usize = 1_024;

/// A wait that doubles from about 3 ms with each round, with jitter so that clients drift apart.
pub(super) fn backoff(rng: &mut fastrand::Rng, round: u32, cap: Duration) -> Duration {
    let most_us = (2_000 << round.min(16)).min(cap.as_micros() as u64);
    Duration::from_micros(rng.u64(most_us / 2..=most_us))
}

fn transfer_time(bytes: usize, bytes_per_ms: usize) -> Duration {
    Duration::from_millis((bytes / bytes_per_ms) as u64)
}

pub(super) fn replication_time(bytes: usize) -> Duration {
    transfer_time(bytes, MIN_REPLICATION_BYTES_PER_MS)
}

impl<T> Router<T> {
    pub(super) fn check_by(&mut self, at: Duration) {
        self.check_at = Some(self.check_at.map_or(at, |known| known.min(at)));
    }

    pub(super) fn check_all(&mut self, now: Duration) {
        self.check_at = None;
        self.has_stalled_calls = false;
        for node in self.nodes.keys().copied().collect::<Vec<_>>() {
            self.check_silence(now, node);
        }
        for slot in self.calls.iter().map(|(slot, _)| slot).collect::<Vec<_>>() {
            let is_given_up = self.check_stall(now, slot);
            let call = &self.calls[slot];
            if is_given_up || call.deadline <= now {
                self.finish(slot, self.timed_out(call).into());
            } else {
                self.check_by(call.deadline.clamp(now + MIN_CHECK_GAP, now + CHECK_INTERVAL));
                self.check_overdue(now, slot);
            }
        }
        for &shard in &self.active {
            let shard = &mut self.shards[shard];
            for queue in [&mut shard.for_leader, &mut shard.for_any_replica] {
                queue.retain(|&(serial, slot)| {
                    self.calls.get(slot).is_some_and(|call| call.serial == serial)
                });
            }
        }
    }

    fn check_silence(&mut self, now: Duration, id: u64) {
        let Some(node) = self.nodes.get_mut(&id) else { return };
        let Some(since) = node.silent_since else { return };
        let silence = now.saturating_sub(since);
        if node.fault == Some(Fault::Silent) {
            let upload = transfer_time(node.owed_bytes, MIN_UPLOAD_BYTES_PER_MS);
            if silence >= DROP_AFTER + upload.min(MAX_UPLOAD_WAIT) {
                return self.drop_connection(now, id, "it does not answer");
            }
        } else if silence >= SUSPECT_AFTER {
            // The attempts stay open: if the node is only slow, their replies still count.
            let owed = self.calls.iter().filter(|(_, call)| call.attempt_at(id).is_some());
            let owed: Vec<_> = owed.map(|(slot, call)| (slot, call.work_bytes)).collect();
            node.owed_bytes = owed.iter().map(|&(_, bytes)| bytes).sum();
            // Sending large values again would add to the load that keeps it silent.
            if silence >= SUSPECT_AFTER + transfer_time(node.owed_bytes, COMMITTED_BYTES_PER_MS) {
                node.fault = Some(Fault::Silent);
                self.output.findings.push(Finding::Silent(id));
                owed.into_iter().for_each(|(slot, _)| self.enqueue(slot));
            }
        }
        self.check_by(now + CHECK_INTERVAL);
    }

    /// Gives up on an attempt that is old and that its node has passed over. A node that is merely
    /// working through a long queue passes over nothing.
    fn check_overdue(&mut self, now: Duration, slot: usize) {
        let call = &mut self.calls[slot];
        let patience =
            RESEND_AFTER * (1 << call.overdue_attempts.min(4)) + replication_time(call.work_bytes);
        let overdue = call.attempts.iter().position(|attempt| {
            now >= attempt.sent_at + patience
                && self.nodes[&attempt.node].newest_answered > attempt.id
        });
        let Some(position) = overdue else { return };
        if let Some(node) = self.nodes.get_mut(&call.attempts.remove(position).node) {
            node.open_attempts -= 1;
        }
        call.overdue_attempts += 1;
        call.ambiguous_attempts += 1;
        self.enqueue(slot);
    }
}
