//! When to write checkpoints, and how much of the log to give up behind them.
//!
//! A round asks every replica for its state, and one job writes them all with one sync. A round that
//! is in no hurry asks a few at a time, a tick apart, so that it takes no core from callers for long.
//!
//! A purge restates in one frame all that is still needed of the frames before a *watermark*. It
//! uses the watermark set by the previous purge, so the entries before it are nearly always in a
//! checkpoint and need no copying.

use std::time::Duration;

use crate::core::Core;
use crate::core::apply::state::Unsaved;
use crate::core::config::TICK;
use crate::core::jobs::Work;

/// The active one, one that a purge has just cut in, and a spare.
const IDLE_SEGMENTS: u64 = 3;
/// Each step syncs the engine.
const MAX_STEPS: usize = 16;

#[derive(Default)]
pub struct Checkpoints {
    started_at: Duration,
    /// The groups that the round has yet to ask, and how many a step takes.
    unasked: Vec<u32>,
    step_groups: usize,
    stepped_at: Duration,
    /// A round has asked its last groups, and their job is not done.
    is_ending: bool,
    writing: bool,
    /// The round purges the log however little that has grown.
    shrinks_log: bool,
    /// The first frame that the next purge keeps.
    watermark: u64,
}

impl Checkpoints {
    pub fn new(now: Duration, watermark: u64) -> Self {
        Self { started_at: now, watermark, ..Self::default() }
    }
}

impl Core {
    /// Starts a round, or its next step, if that is due. Replicas answer as they advance.
    pub(in crate::core) fn plan_checkpoint(&mut self) {
        // After a crash, an engine with data beside a log with no map would look like damage.
        if self.map().is_none() || self.checkpoints.writing {
            return;
        }
        let env = &self.env;
        let purge_bytes = env.space.reserve.purge_bytes;
        let is_urgent = env.usage.dirty >= env.dirty_bytes() / 2
            || env.usage.unsaved >= env.backlog_bytes() / 2
            || env.log_buffer.grown_bytes() >= purge_bytes + purge_bytes / 8;
        let is_due = match self.checkpoints.unasked.is_empty() {
            true => self.start_round(is_urgent),
            false => is_urgent || env.now.mono - self.checkpoints.stepped_at >= TICK,
        };
        if !is_due {
            return;
        }
        let Checkpoints { unasked, step_groups, .. } = &mut self.checkpoints;
        let left = if is_urgent { 0 } else { unasked.len().saturating_sub(*step_groups) };
        for group in unasked.drain(left..) {
            if let Some(replica) = self.replicas.get_mut(&group) {
                replica.ask_checkpoint();
                self.touched.insert(group);
            }
        }
        if left > 0 {
            self.env.count("checkpoint_steps");
        }
        (self.checkpoints.stepped_at, self.checkpoints.is_ending) = (self.env.now.mono, left == 0);
    }

    /// Returns whether one was due.
    fn start_round(&mut self, is_urgent: bool) -> bool {
        let (env, checkpoints) = (&self.env, &mut self.checkpoints);
        let age = env.now.mono - checkpoints.started_at;
        let is_slow = age >= env.config.checkpoint_interval;
        // Once the writes have stopped, nothing else would give back what the log took for them.
        let shrinks_log =
            is_slow && env.space.log_file_bytes() > IDLE_SEGMENTS * env.config.segment_bytes;
        let is_due = is_urgent
            || env.log_buffer.grown_bytes() >= env.space.reserve.purge_bytes
            || (is_slow && env.usage.unsaved > 0)
            || shrinks_log;
        if !is_due || age < TICK {
            return false;
        }
        // Together the steps take at most an eighth of the time that the changes took to gather.
        let affordable = (age.div_duration_f64(TICK) / 8.0) as usize;
        let steps = affordable.min(env.usage.dirty / env.config.checkpoint_step_bytes);
        (checkpoints.started_at, checkpoints.shrinks_log) = (env.now.mono, shrinks_log);
        checkpoints.unasked = self.replicas.keys().copied().collect();
        checkpoints.step_groups = self.replicas.len().div_ceil(steps.clamp(1, MAX_STEPS));
        true
    }

    /// Hands over the states that replicas have frozen, and ends a round that has none left.
    pub(in crate::core) fn write_checkpoint(&mut self) {
        if self.checkpoints.writing {
            return;
        }
        if !self.env.unsaved.is_empty() {
            self.checkpoints.writing = true;
            let unsaved = std::mem::take(&mut self.env.unsaved);
            self.env.start_job(Work::Checkpoint(unsaved));
        } else if std::mem::take(&mut self.checkpoints.is_ending) {
            self.trim_logs();
        }
    }

    pub(in crate::core) fn checkpoint_written(&mut self, all: Vec<Unsaved>) {
        self.checkpoints.writing = false;
        self.env.count("checkpoints");
        for saved in all {
            if let (Some(replica), env) = self.owner_of(saved.group, Some(saved.state.generation()))
            {
                replica.checkpoint_written(saved, env);
            }
        }
        if self.checkpoints.unasked.is_empty() {
            self.checkpoints.is_ending = false;
            self.trim_logs();
        }
        self.reclaim();
        self.env.space.note_checkpoint();
        // Memory was freed, which any replica may be waiting for.
        self.touched.extend(self.replicas.keys());
    }

    fn trim_logs(&mut self) {
        let env = &mut self.env;
        if env.usage.log > env.config.log_bytes / 2 {
            let spare_peers = env.usage.log < env.config.log_bytes * 2;
            self.replicas.values_mut().for_each(|replica| replica.compact(spare_peers, env));
        }
        if std::mem::take(&mut self.checkpoints.shrinks_log)
            || env.log_buffer.grown_bytes() >= env.space.reserve.purge_bytes
        {
            env.log_buffer.record_meta(env.meta().to_bytes(), env.config.node_id);
            self.replicas.values_mut().for_each(|replica| replica.restate(env));
            let next_watermark = env.log_buffer.open_frame();
            env.log_buffer
                .purge_before(std::mem::replace(&mut self.checkpoints.watermark, next_watermark));
            env.count("log_purges");
        }
    }
}
