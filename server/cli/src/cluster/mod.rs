//! `ringkeep cluster`. Each command asks the nodes one by one, and decides apart from asking.

pub mod admin;
mod health;
pub mod init;
pub mod status;
pub mod verify;

use ringkeep_proto::META_GROUP;

/// "shard 3", "shards 1, 2, meta": a few, and a count of the rest.
fn name_groups(groups: &[u32]) -> String {
    const MAX_NAMED: usize = 16;
    let name = |&group: &u32| if group == META_GROUP { "meta".into() } else { group.to_string() };
    let names = groups.iter().take(MAX_NAMED).map(name).collect::<Vec<_>>().join(", ");
    match groups {
        [META_GROUP] => "the meta group".into(),
        [_] => format!("shard {names}"),
        _ if groups.len() <= MAX_NAMED => format!("shards {names}"),
        _ => format!("shards {names} and {} more", groups.len() - MAX_NAMED),
    }
}

#[cfg(test)]
mod fixtures {
    use ringkeep_proto::v1::{ClusterMap, Member, ReplicaStatus, StatusResponse};

    use super::admin::{Answer, Survey};

    pub fn member(node_id: u64) -> Member {
        Member { node_id, address: format!("n{node_id}:1"), zone: String::new(), weight: 1 }
    }

    /// Nodes 1 to 3, each with both shards and the meta group.
    pub fn map() -> ClusterMap {
        ringkeep_cluster::bootstrap(7, (1..=3).map(member).collect(), 2, 3).unwrap()
    }

    /// A healthy cluster in which node 1 leads everything, after `edit` has had each node's answer.
    pub fn survey(edit: impl Fn(u64, &mut Answer<StatusResponse>)) -> Survey {
        let answer = |node_id| {
            let replica = |(group, _)| ReplicaStatus {
                group,
                term: 2,
                leader_node_id: 1,
                serving: node_id == 1,
                keys: 10,
                ..Default::default()
            };
            let replicas = map().groups().map(replica).collect();
            let mut answer =
                Ok(StatusResponse { node_id, cluster_id: 7, replicas, ..Default::default() });
            edit(node_id, &mut answer);
            answer
        };
        Survey::new(&map(), (1..=3).map(answer))
    }
}
