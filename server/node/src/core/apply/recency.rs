//! When a leader's keys last changed, so that a read of several shards needs only one round.
//!
//! If no shard's keys changed for as long as the whole round took, then all of them held when it
//! began. Keys share slots, so the answer may be more recent than the truth, and never older.

use std::time::Duration;

use ringkeep_proto::Touch;
use ringkeep_proto::v1::outcome::Kind;
use ringkeep_shard::record_key;

use super::state::Read;

const SLOTS: usize = 2_048;

/// It is kept only from the first question on, so followers and most leaders pay nothing.
#[derive(Default)]
pub struct Recency {
    /// In microseconds on the node's monotonic clock. Empty until asked.
    changed_at: Vec<u64>,
    now_us: u64,
}

fn slot(key: &[u8]) -> usize {
    crc32fast::hash(key) as usize % SLOTS
}

impl Recency {
    /// `now` is later than the arrival of every read that will not see the next changes.
    pub fn set_time(&mut self, now: Duration) {
        self.now_us = now.as_micros() as u64 + 1;
    }

    pub fn note_change(&mut self, key: &[u8]) {
        if !self.changed_at.is_empty() {
            self.changed_at[slot(key)] = self.now_us;
        }
    }

    /// Says in the answer to a read of several keys for how long before its arrival they had not
    /// changed. That is known only within a leader's own term, which began at `leads_since`.
    pub fn fill_in(
        &mut self,
        answer: &mut ringkeep_shard::Read,
        read: &Read,
        leads_since: Option<Duration>,
    ) {
        let mut unchanged_us = |touch: Touch| {
            let Some(since) = leads_since.filter(|_| !touch.is_prefix) else { return 0 };
            self.changed_at.resize(SLOTS, self.now_us);
            let changed_at = self.changed_at[slot(&record_key(touch.namespace, touch.key))];
            let latest_us = changed_at.max(since.as_micros() as u64);
            (read.caller.arrived_at.as_micros() as u64).saturating_sub(latest_us)
        };
        match &mut answer.outcome.kind {
            Some(Kind::Peek(peek)) if !answer.saw_dead => {
                peek.unchanged_us = read.operation.touches().map(unchanged_us).min().unwrap_or(0);
            }
            Some(Kind::GetMany(many)) => {
                let all = many.found.iter_mut().zip(read.operation.touches());
                for (found, touch) in all.filter(|(found, _)| found.is_read) {
                    found.unchanged_us = unchanged_us(touch).min(u32::MAX.into()) as u32;
                }
            }
            _ => {}
        }
    }
}
