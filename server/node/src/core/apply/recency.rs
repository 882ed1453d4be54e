//! When a leader's keys last changed, so that a read of several shards needs only one round.
//!
//! If no shard's keys changed for as long as the whole round took, then all of them held when it
//! began. Keys share slots, so the answer may be more recent than the truth, and never older.

use std::time::Duration;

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

    pub fn last_change(&mut self, key: &[u8]) -> Duration {
        self.changed_at.resize(SLOTS, self.now_us);
        Duration::from_micros(self.changed_at[slot(key)])
    }
}
