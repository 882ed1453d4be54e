//! A node's memory follows its settings, and not how long a fault lasts.

use std::collections::BTreeMap;
use std::sync::Arc;

use ringkeep_node::core::{Core, Effects};
use ringkeep_storage::{Engine, Generation};

use super::Feature;
use crate::sim::{Checked, Plan};

/// What a group may add past a budget: its last entry or message, and entries that carry no write.
const GROUP_SLACK_BYTES: usize = 8 << 10;
/// A freeze writes a shard's history as 64 chunks and deletes as many, each with this overhead.
const HISTORY_FREEZE_BYTES: usize = 2 * 64 * 170;
/// The pages that one entry may write: of the filter, and of two builds.
const BLOOM_BYTES: usize = 3 * ringkeep_proto::bloom::PAGE_BYTES;

/// What one sweep can delete, and what each of those keys takes until a checkpoint.
const SWEPT_KEYS: usize = 2_048;
const SWEPT_KEY_BYTES: usize = 250;
/// The first byte of the keys of a backup's copies, in a shard's stored format.
const COPIES: u8 = 15;

pub struct Bounds {
    log_bytes: usize,
    dirty_bytes: usize,
    nodes: BTreeMap<u64, Node>,
}

struct Node {
    engine: Arc<dyn Engine>,
    /// The most that the engine has held since the node last kept within `dirty_bytes`.
    copies: usize,
}

/// How many of a backup's copies one sweep of each shard could delete.
fn sweepable_copies(engine: &dyn Engine) -> usize {
    let of_generation = |&(number, _): &(u64, _)| {
        let key = |first| [&number.to_be_bytes()[..], &[first]].concat();
        engine.range(&key(COPIES), &key(COPIES + 1)).map_while(Result::ok).take(SWEPT_KEYS).count()
    };
    Generation::list(engine).unwrap_or_default().iter().map(of_generation).sum()
}

impl Bounds {
    pub fn new(plan: &Plan) -> Self {
        let (config, slack) = (&plan.config, (plan.shards as usize + 1) * GROUP_SLACK_BYTES);
        // Only the workload that fills disks has enough keys for a whole sweep.
        let sweep_bytes = plan.disk_bytes.map_or(0, |_| SWEPT_KEYS * SWEPT_KEY_BYTES);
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
            nodes: BTreeMap::new(),
        }
    }
}

impl Feature for Bounds {
    fn node_started(&mut self, node_id: u64, engine: Arc<dyn Engine>) {
        self.nodes.insert(node_id, Node { engine, copies: 0 });
    }

    fn node_stepped(&mut self, node_id: u64, core: &Core, _: &Effects, _: bool) -> Checked {
        let usage = core.usage();
        let excess_bytes = usage.dirty.saturating_sub(self.dirty_bytes);
        let node = self.nodes.get_mut(&node_id).expect("it has started");
        // A cut that outlasts an outage leaves many copies, which one entry sweeps.
        node.copies = match excess_bytes {
            0 => 0,
            _ => node.copies.max(sweepable_copies(&*node.engine)),
        };
        if usage.log > self.log_bytes || excess_bytes > node.copies * SWEPT_KEY_BYTES {
            return Err(format!("node {node_id:x} is past its memory bounds: {usage:?}"));
        }
        Ok(())
    }
}
