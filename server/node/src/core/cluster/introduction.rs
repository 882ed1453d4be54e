//! What a node tells one that is empty, damaged or out of touch.

use std::collections::BTreeMap;

use bytes::Bytes;
use prost::Message;
use ringkeep_proto::checksum;
use ringkeep_proto::v1::{ClusterMap, Member};

use crate::core::{Core, Now};
use crate::wire::Roster;

#[derive(Clone, PartialEq, Message)]
pub struct Introduction {
    #[prost(message, required, tag = "1")]
    pub node: Member,
    /// Tells apart two processes on copies of one directory.
    #[prost(fixed64, tag = "2")]
    pub run_id: u64,
    #[prost(message, optional, tag = "3")]
    pub map: Option<ClusterMap>,
    /// The members that it hears, each with the address at which it does.
    #[prost(btree_map = "fixed64, string", tag = "4")]
    pub heard: BTreeMap<u64, String>,
    /// By group: the latest roster that it has applied, if that gives it a vote.
    #[prost(btree_map = "uint32, message", tag = "5")]
    pub rosters: BTreeMap<u32, Roster>,
    #[prost(uint32, tag = "6")]
    pub feature_level: u32,
    /// Some cluster takes its address for a member's.
    #[prost(bool, tag = "7")]
    pub is_sought: bool,
    #[prost(uint32, tag = "8")]
    pub set_aside: u32,
    #[prost(message, required, tag = "9")]
    pub founding: Founding,
}

/// The cluster that a node would form, if it and all its peers were empty.
#[derive(Clone, PartialEq, Message)]
pub struct Founding {
    /// Sorted. Empty for a node that forms none.
    #[prost(string, repeated, tag = "1")]
    pub peers: Vec<String>,
    #[prost(uint32, tag = "2")]
    pub shards: u32,
    #[prost(uint32, tag = "3")]
    pub replicas: u32,
}

impl Introduction {
    pub fn to_bytes(&self) -> Bytes {
        checksum::encode(self)
    }

    pub fn from_bytes(data: &Bytes) -> Option<Self> {
        let is_valid = |map| ringkeep_cluster::validate(map).is_ok();
        let introduction: Self = checksum::decode(data)?;
        let is_sound = ringkeep_cluster::validate_member(&introduction.node).is_ok()
            && introduction.map.iter().all(is_valid);
        is_sound.then_some(introduction)
    }
}

impl Core {
    /// The driver adds what the core does not know: the settings, and what is set aside.
    pub fn introduce(&self, now: Now) -> Introduction {
        let (node_id, address) = (self.env.config.node_id, self.own_address().into());
        let heard = self.env.map.members.iter().map(|member| member.node_id);
        let heard = heard.filter(|&id| self.env.peers.is_heard(id, now.mono));
        let rosters = self.replicas.iter().filter_map(|(&group, replica)| {
            let roster = replica.applied_roster().filter(|r| r.has_voter(replica.id()))?;
            Some((group, roster.clone()))
        });
        Introduction {
            node: Member { node_id, address, weight: 1, ..Default::default() },
            run_id: self.membership.run_id,
            // Even before it is durable, since the node would then be taken for empty.
            map: self.membership.joined_in_frame.map(|_| ClusterMap::clone(&self.env.map)),
            heard: heard.filter_map(|id| Some((id, self.address_of(id)?.into()))).collect(),
            rosters: rosters.collect(),
            feature_level: self.env.offered_level(),
            is_sought: self.membership.is_sought(now.mono),
            ..Default::default()
        }
    }
}
