//! What a damaged node does, from what its peers say. Its core has stopped, so it has no vote.
//!
//! It asks for a successor at its address. Each of its groups then drops it, and only when a majority
//! of each has applied that does it give its files up. One bad entry can strike every replica, and
//! those files may then be the best that is left.

use ringkeep_cluster::{name_groups, successor_of};
use ringkeep_proto::v1::{ChangeRequest, ClusterMap, Member, MemberState, Placement};

use super::introduction::Introduction;

#[derive(Debug, PartialEq)]
pub enum Repair {
    /// Of any of these members.
    Ask {
        change: ChangeRequest,
        via: Vec<String>,
    },
    /// Says what is missing.
    Wait(String),
    /// And start as the successor.
    SetAside,
    Refuse(&'static str),
}

pub fn repair(node_id: u64, address: &str, answers: &[Introduction]) -> Repair {
    let successor = successor_of(node_id);
    let knows = |map: &ClusterMap| {
        let mut all = map.members.iter().chain(&map.former_members);
        all.any(|member| [node_id, successor].contains(&member.node_id))
    };
    let peers = Vec::from_iter(answers.iter().filter(|peer| peer.map.as_ref().is_some_and(knows)));
    let Some(map) = peers.iter().flat_map(|peer| &peer.map).max_by_key(|map| map.version) else {
        return Repair::Wait("no member of its cluster answers".into());
    };
    // A damaged copy of a directory must neither evict its original, nor share a successor with it.
    if peers.iter().any(|peer| peer.node.node_id == node_id) {
        return Repair::Refuse("this directory is a copy of a running node's");
    }
    if let Some(other) =
        peers.iter().filter_map(|p| p.heard.get(&node_id)).find(|at| *at != address)
    {
        return Repair::Wait(format!("its peers hear a node with its id at {other}"));
    }
    match map.member(successor) {
        Some(asked) if asked.address == address => return await_removal(node_id, map, &peers),
        Some(_) => return Repair::Refuse("its repair was begun at another address"),
        None => {}
    }
    match map.member(node_id).filter(|own| own.state() != MemberState::Leaving) {
        None => Repair::Refuse("it has been removed from its cluster"),
        Some(_) if map.replication == 1 => Repair::Refuse("its shards have no other replicas"),
        Some(_) if map.feature_level < 2 => Repair::Refuse("the cluster's upgrade is unfinished"),
        Some(own) => {
            let add = vec![Member { node_id: successor, address: address.into(), ..own.clone() }];
            let change =
                ChangeRequest { add, remove_node_ids: vec![node_id], ..Default::default() };
            Repair::Ask {
                change,
                via: peers.iter().map(|peer| peer.node.address.clone()).collect(),
            }
        }
    }
}

fn await_removal(node_id: u64, map: &ClusterMap, peers: &[&Introduction]) -> Repair {
    // Starting as a successor that has voted would forget those votes.
    let successor = successor_of(node_id);
    let has_run = |peer: &&Introduction| {
        let mut voters = peer.rosters.values().flat_map(|roster| &roster.voters);
        peer.node.node_id == successor || voters.any(|voter| voter.node_id == successor)
    };
    let is_settled = |at: &Placement| at.move_version == 0 && at.on(successor).is_some();
    if peers.iter().any(has_run) || map.groups().any(|(_, at)| is_settled(at)) {
        return Repair::Refuse("this directory is from before an earlier repair");
    }

    let has_dropped_it = |group: u32, placement: &Placement| {
        let rosters = peers.iter().filter_map(|peer| peer.rosters.get(&group));
        let without = rosters.filter(|roster| {
            roster.version >= placement.move_version
                && roster.replicas().all(|replica| replica.node_id != node_id)
        });
        without.clone().any(|roster| 2 * without.clone().count() > roster.voters.len())
    };
    let groups = map.groups().filter(|&(n, at)| at.on(node_id).is_some() && !has_dropped_it(n, at));
    match Vec::from_iter(groups.map(|(group, _)| group)) {
        none if none.is_empty() => Repair::SetAside,
        groups => Repair::Wait(format!("{} cannot go on without it", name_groups(&groups))),
    }
}

#[cfg(test)]
mod tests {
    use ringkeep_cluster::fixtures::{map, member};

    use super::*;

    #[test]
    fn a_damaged_copy_leaves_its_original_alone() {
        let map = ClusterMap { feature_level: 2, ..map() };
        let peer = |id, map: &ClusterMap| Introduction {
            node: member(id),
            map: Some(map.clone()),
            ..Default::default()
        };
        let Repair::Ask { change, .. } = repair(1, "n1:1", &[peer(2, &map)]) else { panic!() };
        assert!(matches!(repair(1, "copy:1", &[peer(1, &map), peer(2, &map)]), Repair::Refuse(_)));
        let hearing = Introduction { heard: [(1, "n1:1".into())].into(), ..peer(2, &map) };
        assert!(matches!(repair(1, "copy:1", &[hearing]), Repair::Wait(_)));

        let begun = ringkeep_cluster::change(&map, &change, &[].into()).unwrap().unwrap();
        assert!(matches!(repair(1, "n1:1", &[peer(2, &begun)]), Repair::Wait(_)));
        assert!(matches!(repair(1, "copy:1", &[peer(2, &begun)]), Repair::Refuse(_)));
    }
}
