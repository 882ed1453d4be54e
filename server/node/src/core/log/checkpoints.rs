//! When to write checkpoints, and how much of the log to give up behind them.
//!
//! A round asks every replica for its state, and one job writes them all with one sync.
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

pub struct Checkpoints {
    started_at: Duration,
    /// A round has started, and its first job is not done.
    in_round: bool,
    writing: bool,
    /// The round purges the log however little that has grown.
    shrinks_log: bool,
    /// The first frame that the next purge keeps.
    watermark: u64,
}

impl Checkpoints {
    pub fn new(now: Duration, watermark: u64) -> Self {
        Self { started_at: now, in_round: false, writing: false, shrinks_log: false, watermark }
    }
}

impl Core {
    /// Starts a round if one is due. Replicas answer as they advance.
    pub(in crate::core) fn plan_checkpoint(&mut self) {
        // After a crash, an engine with data beside a log with no map would look like damage.
        if self.map().is_none() {
            return;
        }
        let (env, checkpoints) = (&self.env, &mut self.checkpoints);
        let age = env.now.mono - checkpoints.started_at;
        let is_slow = age >= env.config.checkpoint_interval;
        // Once the writes have stopped, nothing else would give back what the log took for them.
        let shrinks_log =
            is_slow && env.space.log_file_bytes() > IDLE_SEGMENTS * env.config.segment_bytes;
        let due = env.usage.dirty >= env.dirty_bytes() / 2
            || env.usage.unsaved >= env.backlog_bytes() / 2
            || env.log_buffer.grown_bytes() >= env.space.reserve.purge_bytes
            || (is_slow && env.usage.unsaved > 0)
            || shrinks_log;
        if due && age >= TICK && !checkpoints.writing {
            (checkpoints.started_at, checkpoints.in_round) = (env.now.mono, true);
            checkpoints.shrinks_log = shrinks_log;
            for (&group, replica) in &mut self.replicas {
                replica.ask_checkpoint();
                self.touched.insert(group);
            }
        }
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
        } else if std::mem::take(&mut self.checkpoints.in_round) {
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
        self.checkpoints.in_round = false;
        self.trim_logs();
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
