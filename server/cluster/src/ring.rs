//! The consistent-hash ring, which gives each group its order of preference among the nodes.
//!
//! What is hashed is spelled out in little-endian bytes, so that every platform and release
//! builds the same ring.

use std::collections::BTreeMap;
use std::hash::{Hash, Hasher};

use hashring::HashRing;
use ringkeep_proto::v1::Member;

/// Virtual nodes for the heaviest member. The others get their share of it, and at least one.
const MAX_VIRTUAL_NODES: u32 = 128;

enum Point {
    VirtualNode { node: usize, node_id: u64, number: u32 },
    Group(u32),
}

impl Hash for Point {
    fn hash<H: Hasher>(&self, state: &mut H) {
        match self {
            Self::VirtualNode { node_id, number, .. } => {
                state.write(&node_id.to_le_bytes());
                state.write(&number.to_le_bytes());
            }
            Self::Group(group) => state.write(&group.to_le_bytes()),
        }
    }
}

pub struct Ring {
    /// Each virtual node's member, as an index, in ring order.
    nodes: Vec<usize>,
    /// Where in `nodes` each group's walk begins.
    starts: BTreeMap<u32, usize>,
}

impl Ring {
    pub fn new(members: &[Member], groups: impl Iterator<Item = u32>) -> Self {
        // `HashRing` can walk from a key only by cloning itself. So the groups go on the ring
        // too, and one pass over it finds them all.
        let mut points: Vec<_> = groups.map(Point::Group).collect();
        let heaviest = members.iter().map(|member| member.weight).max().unwrap_or(1);
        for (node, &Member { node_id, weight, .. }) in members.iter().enumerate() {
            let count = (weight * MAX_VIRTUAL_NODES).div_ceil(heaviest);
            points.extend((0..count).map(|number| Point::VirtualNode { node, node_id, number }));
        }
        let mut hashed = HashRing::new();
        hashed.batch_add(points);

        let mut ring = Self { nodes: Vec::new(), starts: BTreeMap::new() };
        for point in hashed {
            match point {
                Point::VirtualNode { node, .. } => ring.nodes.push(node),
                Point::Group(group) => drop(ring.starts.insert(group, ring.nodes.len())),
            }
        }
        ring
    }

    /// Once around the ring from the group's point. Every member appears, most of them often.
    pub fn walk(&self, group: u32) -> impl Iterator<Item = usize> {
        let (before, after) = self.nodes.split_at(self.starts[&group]);
        after.iter().chain(before).copied()
    }
}

/// The ring for showing: each virtual node's member as an index, and where each shard's walk begins.
pub fn ring_order(members: &[Member], shards: u32) -> (Vec<usize>, Vec<usize>) {
    let Ring { nodes, starts } = Ring::new(members, 0..shards);
    (nodes, starts.into_values().collect())
}
