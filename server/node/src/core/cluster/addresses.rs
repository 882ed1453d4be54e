//! Where the members run now, which the map learns only once they have found each other.
//!
//! A node believes that a member has moved only while it does not hear that member at the address
//! that it knows. Everything for a member goes to one address, so a copy of its directory hears
//! nothing while the original runs.

use std::collections::BTreeMap;

use ringkeep_proto::v1::ClusterMap;

use super::introduction::Introduction;
use crate::core::{Core, Now};

impl Core {
    /// Where to send what is for a member.
    pub fn address_of(&self, node_id: u64) -> Option<&str> {
        let in_map = || self.env.map.member(node_id).map(|member| &member.address);
        self.membership.relocated.get(&node_id).or_else(in_map).map(String::as_str)
    }

    pub(super) fn own_address(&self) -> &str {
        match &self.env.config.address[..] {
            "" => self.address_of(self.env.config.node_id).unwrap_or_default(),
            address => address,
        }
    }

    /// Whether its peers should be looked for.
    pub fn misses_peers(&self, now: Now) -> bool {
        self.is_member()
            && (self.cluster_time_us().is_none() || !self.env.peers.down(now.mono).is_empty())
    }

    /// Takes note of a node that the driver has found.
    pub fn meet(&mut self, peer: &Introduction, now: Now) {
        self.env.now = now;
        if peer.node.node_id != self.env.config.node_id {
            self.accept_address(peer.node.node_id, &peer.node.address);
        }
    }

    /// Returns false if the member is heard elsewhere, so that this is a copy of it.
    pub(super) fn accept_address(&mut self, node_id: u64, address: &str) -> bool {
        if self.address_of(node_id).is_none_or(|known| known == address)
            || ringkeep_cluster::validate_address(address).is_err()
        {
            return true;
        }
        if self.env.peers.is_heard(node_id, self.env.now.mono) {
            return false;
        }
        tracing::info!(peer = address, "a member runs at a new address");
        self.env.count("relocations_heard");
        self.membership.relocated.insert(node_id, address.into());
        true
    }

    /// What a new map says of a member's address outranks what was heard before it.
    pub(super) fn forget_relocations(&mut self, next: &ClusterMap) {
        let before = &self.env.map;
        self.membership.relocated.retain(|&node_id, _| {
            let [old, new] = [before, next].map(|map| map.member(node_id).map(|m| &m.address));
            new.is_some() && old == new
        });
    }

    /// For the meta group's leader, which hears every member.
    pub(super) fn relocated_map(&self) -> Option<ClusterMap> {
        let (env, now) = (&self.env, self.env.now.mono);
        let others =
            self.membership.relocated.iter().filter(|(id, _)| env.peers.is_heard(**id, now));
        let own = (env.config.node_id, self.own_address());
        let all = others.map(|(&node_id, address)| (node_id, address.as_str())).chain([own]);
        let moved = all.filter(|&(id, at)| env.map.member(id).is_some_and(|m| m.address != at));
        let moved = BTreeMap::from_iter(moved.map(|(node_id, at)| (node_id, at.to_owned())));
        (!moved.is_empty() && env.feature_level > 1)
            .then(|| ringkeep_cluster::relocate(&env.map, &moved, &env.peers.down(now)))?
    }
}
