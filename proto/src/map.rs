//! Lookups in the cluster map.

use std::fmt;

use crate::v1::{ClusterMap, Member, Placement, Replica};

/// The meta group's number. A shard's group has the shard's number.
pub const META_GROUP: u32 = 65_535;

/// Shows a node or cluster id as logs and commands do.
#[derive(Clone, Copy, Debug)]
pub struct HexId(pub u64);

impl fmt::Display for HexId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:016x}", self.0)
    }
}

impl ClusterMap {
    pub fn shard_count(&self) -> u32 {
        self.shards.len() as u32
    }

    pub fn member(&self, node_id: u64) -> Option<&Member> {
        self.members.iter().find(|member| member.node_id == node_id)
    }

    pub fn placement(&self, group: u32) -> Option<&Placement> {
        if group == META_GROUP { self.meta.as_ref() } else { self.shards.get(group as usize) }
    }

    /// The groups whose replicas are not yet where they should be.
    pub fn moving_groups(&self) -> impl Iterator<Item = u32> {
        self.groups().filter(|(_, placement)| placement.move_version != 0).map(|(group, _)| group)
    }

    /// Every Raft group by number: the shards, then the meta group.
    pub fn groups(&self) -> impl Iterator<Item = (u32, &Placement)> {
        (0..).zip(&self.shards).chain(self.meta.iter().map(|meta| (META_GROUP, meta)))
    }
}

impl Placement {
    /// Every replica that exists: those that stay, and then those that leave.
    pub fn all(&self) -> impl Iterator<Item = &Replica> + Clone {
        self.replicas.iter().chain(&self.leaving)
    }

    pub fn on(&self, node_id: u64) -> Option<&Replica> {
        self.all().find(|replica| replica.node_id == node_id)
    }
}
