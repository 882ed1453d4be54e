//! Notices an engine that has stopped answering while the log still syncs. Such a node would win
//! elections and keep its leads, and could serve none of them.
//!
//! Time is counted in ticks, so that a process which was paused does not blame its engine.

use super::Core;

/// A compaction can hold a checkpoint up for a second or two.
pub const STALL_TICKS: u32 = 60;
/// One very large write can overfill the write-behind layer, and its checkpoint then takes longer.
const EXCESS_BYTES_PER_TICK: usize = 256 << 10;

/// The jobs that write to the engine, which run one at a time.
#[derive(Default)]
pub struct EngineJobs {
    outstanding: usize,
    /// That the running one has taken.
    ticks: u32,
}

impl EngineJobs {
    pub fn start(&mut self) {
        self.outstanding += 1;
    }

    pub fn finish(&mut self) {
        (self.outstanding, self.ticks) = (self.outstanding - 1, 0);
    }

    /// The engine's files have changed, so a long job is getting on.
    pub fn note_progress(&mut self) {
        self.ticks = 0;
    }

    pub fn tick(&mut self) {
        self.ticks = self.ticks.saturating_add((self.outstanding > 0).into());
    }

    pub fn are_stuck(&self) -> bool {
        self.ticks >= STALL_TICKS
    }
}

impl Core {
    /// A write that hangs harms no caller until memory is full. A read that hangs does at once.
    pub fn is_engine_stalled(&self) -> bool {
        let env = &self.env;
        let is_memory_full = env.usage.dirty >= env.background_dirty_bytes()
            || env.usage.unsaved >= env.backlog_bytes();
        let allowed_ticks = STALL_TICKS + (env.excess_dirty_bytes() / EXCESS_BYTES_PER_TICK) as u32;
        (env.engine_jobs.ticks >= allowed_ticks && is_memory_full)
            || self.replicas.values().any(|replica| replica.is_shard_stuck())
    }
}
