//! A node's memory follows its settings, and not how long a fault lasts.

use ringkeep_node::core::{Core, Effects};

use super::Feature;
use crate::sim::{Checked, Plan};

/// What a group may add past a budget: its last entry or message, and entries that carry no write.
const GROUP_SLACK_BYTES: usize = 8 << 10;
/// A freeze writes a shard's history as 64 chunks and deletes as many, each with this overhead.
const HISTORY_FREEZE_BYTES: usize = 2 * 64 * 170;
/// The pages that one entry may write: of the filter, and of two builds.
const BLOOM_BYTES: usize = 3 * ringkeep_proto::bloom::PAGE_BYTES;

/// What one sweep can delete, which shows only beside the workload that fills disks.
const SWEEP_BYTES: usize = 2_048 * 250;

pub struct Bounds {
    log_bytes: usize,
    dirty_bytes: usize,
}

impl Bounds {
    pub fn new(plan: &Plan) -> Self {
        let (config, slack) = (&plan.config, (plan.shards as usize + 1) * GROUP_SLACK_BYTES);
        let sweep_bytes = plan.disk_bytes.map_or(0, |_| SWEEP_BYTES);
        Self {
            // A restart also reads back all that the disk holds.
            log_bytes: 4 * config.log_bytes
                + 6 * (config.purge_bytes + config.segment_bytes as usize)
                + slack,
            // Shards that run at once may each take what is free. A freeze then adds the history.
            dirty_bytes: plan.shards as usize * (config.dirty_bytes + HISTORY_FREEZE_BYTES)
                + config.history_bytes
                + BLOOM_BYTES
                + sweep_bytes
                + slack,
        }
    }
}

impl Feature for Bounds {
    fn node_stepped(&mut self, node_id: u64, core: &Core, _: &Effects, _: bool) -> Checked {
        let usage = core.usage();
        if usage.log > self.log_bytes || usage.dirty > self.dirty_bytes {
            return Err(format!("node {node_id:x} is past its memory bounds: {usage:?}"));
        }
        Ok(())
    }
}
