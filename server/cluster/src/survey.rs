//! What every member said when asked for its status.

use std::collections::BTreeMap;

use ringkeep_proto::v1::{ClusterMap, Member, ReplicaStatus, StatusResponse};
use ringkeep_proto::{HexId, META_GROUP};
use serde::Serialize;

/// A node's reply, or in a few words why there is none.
pub type Answer<T> = Result<T, String>;

/// What was found at a member's address.
#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum NodeState {
    Up,
    Down,
    OtherNode,
    OtherCluster,
    Uninitialized,
}

/// Why a member's own status is missing.
pub struct Absence {
    pub state: NodeState,
    /// Follows the address in a sentence.
    pub reason: String,
}

/// Every member's status, by node id. A stranger's answer is never taken for a member's.
pub struct Survey(BTreeMap<u64, Result<StatusResponse, Absence>>);

impl Survey {
    /// `answers` go with the map's members, in order.
    pub fn new(
        map: &ClusterMap,
        answers: impl IntoIterator<Item = Answer<StatusResponse>>,
    ) -> Self {
        let judge = |member: &Member, answer: Answer<StatusResponse>| {
            let (state, reason) = match answer {
                Err(reason) => (NodeState::Down, format!("is down: {reason}")),
                Ok(status) if ![0, map.cluster_id].contains(&status.cluster_id) => {
                    let cluster = HexId(status.cluster_id);
                    (NodeState::OtherCluster, format!("is a node of another cluster, {cluster}"))
                }
                Ok(status) if status.node_id != member.node_id => {
                    let (found, wanted) = (HexId(status.node_id), HexId(member.node_id));
                    let remedy = format!(
                        "start it with that member's data directory, or let it replace that \
                         member with `ringkeep cluster add {}`",
                        member.address
                    );
                    (NodeState::OtherNode, format!("is node {found}, not {wanted}; {remedy}"))
                }
                Ok(status) if status.cluster_id == 0 => {
                    let reason = "has not joined yet; check that the members can reach it";
                    (NodeState::Uninitialized, reason.into())
                }
                Ok(mut status) => {
                    status.replicas.sort_by_key(|replica| replica.group);
                    return Ok(status);
                }
            };
            Err(Absence { state, reason })
        };
        Self(map.members.iter().zip(answers).map(|(m, a)| (m.node_id, judge(m, a))).collect())
    }

    /// The statuses that were given.
    pub fn statuses(&self) -> impl Iterator<Item = &StatusResponse> {
        self.0.values().flatten()
    }

    /// The node must be a member.
    pub fn node(&self, node_id: u64) -> Result<&StatusResponse, &Absence> {
        self.0[&node_id].as_ref()
    }

    /// A sentence on why the member gave no status, if it gave none.
    pub fn absence(&self, member: &Member) -> Option<String> {
        Some(format!("{} {}", member.address, self.node(member.node_id).err()?.reason))
    }

    pub fn replica(&self, node_id: u64, group: u32) -> Option<&ReplicaStatus> {
        let replicas = &self.node(node_id).ok()?.replicas;
        replicas.binary_search_by_key(&group, |replica| replica.group).ok().map(|i| &replicas[i])
    }

    /// The serving replica and its node. Answers are not simultaneous, so the highest term wins.
    pub fn leader(&self, group: u32) -> Option<(u64, &ReplicaStatus)> {
        let replicas = self.0.keys().filter_map(|&node| Some((node, self.replica(node, group)?)));
        replicas.filter(|(_, replica)| replica.serving).max_by_key(|(_, replica)| replica.term)
    }
}

/// The node must be a member.
pub fn address_of(map: &ClusterMap, node_id: u64) -> &str {
    &map.member(node_id).expect("a valid map's replicas are on members").address
}

/// "shard 3", "shards 1, 2, meta": a few, and a count of the rest.
pub fn name_groups(groups: &[u32]) -> String {
    // The default number of shards, and the meta group.
    const MAX_NAMED: usize = 17;
    let name = |&group: &u32| if group == META_GROUP { "meta".into() } else { group.to_string() };
    let names = groups.iter().take(MAX_NAMED).map(name).collect::<Vec<_>>().join(", ");
    match groups {
        [META_GROUP] => "the meta group".into(),
        [_] => format!("shard {names}"),
        _ if groups.len() <= MAX_NAMED => format!("shards {names}"),
        _ => format!("shards {names} and {} more", groups.len() - MAX_NAMED),
    }
}
