//! Looks for damage in what no one reads, in small steps that take about a hundredth of the time.
//!
//! The node checks its own files, a log segment and an engine's table at a time. And its leaders have
//! their shards' replicas [compare](super::replica::scrub) a slice at a time.

use std::sync::Arc;
use std::time::Duration;

use ringkeep_proto::META_GROUP;
use ringkeep_storage::Disk;

use super::jobs::Work;
use super::{Config, Core};

/// After a step, the scrub rests so many times as long. The files and the slices each take half of
/// its time.
const REST_FACTOR: u32 = 200;
/// A step that a pause of the process has drawn out must not end the scrub.
const MAX_REST: Duration = Duration::from_secs(60);

pub struct Scrub {
    log: Arc<dyn Disk>,
    turn: u64,
    files: Files,
    last_shard: u32,
}

enum Files {
    DueAt(Duration),
    CheckingSince(Duration),
}

impl Scrub {
    pub fn new(log: Arc<dyn Disk>, config: &Config, now: Duration) -> Self {
        let files = Files::DueAt(now + config.scrub_interval.unwrap_or_default());
        // So that a node which restarts often does not always check the same.
        Self { log, turn: config.seed >> 32, files, last_shard: 0 }
    }
}

pub fn rest_after(took: Duration) -> Duration {
    (took * REST_FACTOR).min(MAX_REST)
}

impl Core {
    pub(super) fn tick_scrub(&mut self) {
        let (now, env, scrub) = (self.env.now.mono, &mut self.env, &mut self.scrub);
        let Some(interval) = env.config.scrub_interval.filter(|_| !env.stopping) else { return };
        if matches!(scrub.files, Files::DueAt(at) if now >= at) {
            (scrub.files, scrub.turn) = (Files::CheckingSince(now), scrub.turn + 1);
            env.start_job(Work::ScrubFiles { log: scrub.log.clone(), turn: scrub.turn });
        }
        if now < env.next_slice_at || env.feature_level < 2 {
            return;
        }
        env.next_slice_at = now + interval;
        let led =
            self.replicas.iter().filter(|(n, r)| **n != META_GROUP && r.is_caught_up_leader());
        let next =
            led.map(|(&shard, _)| shard).min_by_key(|&shard| (shard <= scrub.last_shard, shard));
        if let Some(shard) = next {
            scrub.last_shard = shard;
            self.with_replica(shard, |replica, env| replica.propose_scrub(env));
        }
    }

    pub(super) fn files_scrubbed(&mut self) {
        let (now, interval) = (self.env.now.mono, self.env.config.scrub_interval);
        if let Files::CheckingSince(since) = self.scrub.files {
            let rest = rest_after(now - since).max(interval.unwrap_or_default());
            self.scrub.files = Files::DueAt(now + rest);
            self.env.count("files_scrubbed");
        }
    }
}
