//! A small cluster and its survey, for the tests of this crate and of the command.

use ringkeep_proto::v1::{ClusterMap, Member, ReplicaStatus, StatusResponse};

use crate::{Answer, Survey, bootstrap};

pub fn member(node_id: u64) -> Member {
    Member { node_id, address: format!("n{node_id}:1"), weight: 1, ..Default::default() }
}

/// Nodes 1 to 3, each with both shards and the meta group.
pub fn map() -> ClusterMap {
    bootstrap(7, (1..=3).map(member).collect(), 2, 3).expect("three nodes hold three replicas")
}

/// A healthy cluster in which node 1 leads everything, after `edit` has had each node's answer.
pub fn survey(edit: impl Fn(u64, &mut Answer<StatusResponse>)) -> Survey {
    survey_of(&map(), edit)
}

/// The same of any map.
pub fn survey_of(map: &ClusterMap, edit: impl Fn(u64, &mut Answer<StatusResponse>)) -> Survey {
    let answer = |&Member { node_id, .. }: &Member| {
        let replicas = map.groups().filter_map(|(group, placement)| {
            let leader_node_id = placement.all().map(|replica| replica.node_id).min()?;
            Some(ReplicaStatus {
                group,
                replica_id: placement.on(node_id)?.replica_id,
                term: 2,
                leader_node_id,
                serving: node_id == leader_node_id,
                voter: true,
                voters: placement.all().count() as u32,
                keys: 10,
                ..Default::default()
            })
        });
        let replicas = replicas.collect();
        let mut answer =
            Ok(StatusResponse { node_id, cluster_id: 7, replicas, ..Default::default() });
        edit(node_id, &mut answer);
        answer
    };
    Survey::new(map, map.members.iter().map(answer))
}
