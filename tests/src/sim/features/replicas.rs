//! Replicas at the same index hold the same state: by their counts at every tick, and by a hash
//! of everything at each digest.

use std::collections::HashMap;

use ringkeep_node::core::{Core, Effects};

use super::Feature;
use crate::sim::Checked;

/// Both by group and index.
#[derive(Default)]
pub struct Replicas {
    counts: HashMap<(u32, u64), (u64, u64)>,
    hashes: HashMap<(u32, u64), u64>,
}

impl Feature for Replicas {
    fn node_stepped(&mut self, node_id: u64, core: &Core, _: &Effects, ticked: bool) -> Checked {
        if ticked && core.counters().contains_key("slices_differing") {
            return Err(format!("the scrub of node {node_id:x} has found replicas that differ"));
        }
        for replica in core.replicas().take_while(|_| ticked) {
            let (group, counts) = (replica.group, (replica.keys, replica.bytes));
            let differs = |index| {
                Err(format!(
                    "node {node_id:x} differs from a peer in group {group} at entry {index}"
                ))
            };
            if *self.counts.entry((group, replica.applied_index)).or_insert(counts) != counts {
                return differs(replica.applied_index);
            }
            if let Some(digest) = replica.digest
                && *self.hashes.entry((group, digest.index)).or_insert(digest.hash) != digest.hash
            {
                return differs(digest.index);
            }
        }
        Ok(())
    }
}
