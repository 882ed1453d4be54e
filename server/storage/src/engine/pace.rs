//! When an engine may spend time on a compaction that it could do without. Checkpoints wait for one.

use std::time::{Duration, Instant};

/// After a compaction, none starts for this many times as long as it took.
const BUSY_REST_FACTOR: u32 = 20;
const QUIET_REST_FACTOR: u32 = 3;
/// An engine is quiet once it has gone this long without writing as much as one of the next two.
const QUIET_SPELL: Duration = Duration::from_secs(3);
const QUIET_RECORDS: usize = 2_000;
const QUIET_BYTES: usize = 1 << 20;

pub(super) struct Pace {
    busy_at: Instant,
    records: usize,
    bytes: usize,
    compacted_at: Instant,
    compacted_for: Duration,
}

impl Default for Pace {
    fn default() -> Self {
        let now = Instant::now();
        Self {
            busy_at: now,
            records: 0,
            bytes: 0,
            compacted_at: now,
            compacted_for: Duration::ZERO,
        }
    }
}

impl Pace {
    pub fn note_write(&mut self, records: usize, bytes: usize) {
        (self.records, self.bytes) = (self.records + records, self.bytes + bytes);
        if self.records >= QUIET_RECORDS || self.bytes >= QUIET_BYTES {
            (self.busy_at, self.records, self.bytes) = (Instant::now(), 0, 0);
        }
    }

    /// A compaction that began at `began` has just ended.
    pub fn note_compaction(&mut self, began: Instant) {
        (self.compacted_at, self.compacted_for) = (Instant::now(), began.elapsed());
    }

    pub fn is_quiet(&self) -> bool {
        self.busy_at.elapsed() >= QUIET_SPELL
    }

    pub fn has_rested(&self) -> bool {
        let factor = if self.is_quiet() { QUIET_REST_FACTOR } else { BUSY_REST_FACTOR };
        self.compacted_at.elapsed() >= self.compacted_for * factor
    }
}
