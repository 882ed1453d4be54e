//! What a node that is in no cluster does, from what its peers say.
//!
//! A cluster is formed only if every peer answers, and none has ever held data. Of those nodes the
//! one with the lowest id forms it, and the others learn the map from that one.

use std::collections::BTreeMap;

use ringkeep_proto::HexId;
use ringkeep_proto::v1::{ClusterMap, Member, MemberState};

use super::introduction::Introduction;

/// By the address that was asked: the answer, or why there is none.
pub type Answers = BTreeMap<String, Result<Introduction, String>>;

#[derive(Debug, PartialEq)]
pub enum Joining {
    Form {
        members: Vec<Member>,
        feature_level: u32,
    },
    /// Ask these members to add this node, which replaces the member at its address.
    TakePlace {
        via: Vec<String>,
    },
    /// For this, which comes by itself.
    Wait(String),
    /// Until someone mends this.
    Refuse(String),
}

pub fn join(own: &Introduction, answers: &Answers) -> Joining {
    let present = || answers.iter().filter_map(|(at, answer)| Some((at, answer.as_ref().ok()?)));
    let maps = || present().filter_map(|(at, peer)| Some((at, peer.map.as_ref()?)));
    let Some((via, map)) = maps().max_by_key(|(_, map)| map.version) else {
        return form(own, answers);
    };
    if let Some((other, _)) = maps().find(|(_, other)| other.cluster_id != map.cluster_id) {
        return Joining::Refuse(format!(
            "{via} and {other} are in different clusters; give --peers the nodes of only one"
        ));
    }
    // Until the map has caught up, it may be wrong about whose address this node has.
    let has_moved = |peer: &Introduction| {
        map.member(peer.node.node_id).is_some_and(|known| known.address != peer.node.address)
    };
    if let Some((at, _)) = present().find(|(_, peer)| has_moved(peer)) {
        return Joining::Wait(format!("the cluster to take up the new address of {at}"));
    }
    let hears = |node_id| present().any(|(_, peer)| peer.heard.contains_key(&node_id));
    take_place(&own.node, map, hears)
        .unwrap_or_else(|| Joining::TakePlace { via: maps().map(|(at, _)| at.clone()).collect() })
}

/// Returns what stands in the way.
fn take_place(own: &Member, map: &ClusterMap, hears: impl Fn(u64) -> bool) -> Option<Joining> {
    let (cluster, address) = (HexId(map.cluster_id), &own.address);
    let mut staying = map.members.iter().filter(|member| member.state() != MemberState::Leaving);
    match staying.find(|member| member.address.eq_ignore_ascii_case(address)) {
        _ if map.member(own.node_id).is_some() => {
            Some(Joining::Wait(format!("the members of cluster {cluster} to reach {address}")))
        }
        None => Some(Joining::Refuse(format!(
            "its peers are in cluster {cluster}, which has no member at {address}; if this node \
             belongs there, run `ringkeep cluster add {address}`"
        ))),
        Some(member) if hears(member.node_id) => {
            Some(Joining::Wait(format!("the member that was at {address} to fall silent")))
        }
        Some(_) => None,
    }
}

fn form(own: &Introduction, answers: &Answers) -> Joining {
    let mut members = BTreeMap::new();
    for (at, peer) in answers.iter().filter_map(|(at, answer)| Some((at, answer.as_ref().ok()?))) {
        let twin = members.insert(peer.node.node_id, (at, peer));
        if let Some(obstacle) = obstacle(own, at, peer).or_else(|| {
            twin.map(|(other, _)| format!("{other} and {at} are one node; list each once"))
        }) {
            return Joining::Refuse(obstacle);
        }
    }
    let absent = answers.iter().filter_map(|(at, a)| Some(format!("{at} ({})", a.as_ref().err()?)));
    let absent = Vec::from_iter(absent);
    if !absent.is_empty() {
        return Joining::Wait(absent.join(", "));
    }
    let (shards, replicas) = (own.founding.shards as usize, own.founding.replicas);
    if !members.contains_key(&own.node.node_id) {
        return Joining::Refuse("none of --peers leads to this node; list it too".into());
    }
    if let Err(error) = ringkeep_cluster::validate_shape(members.len(), shards, replicas) {
        return Joining::Refuse(format!("{error} with --replicas"));
    }
    match members.first_key_value().filter(|(id, _)| **id != own.node.node_id) {
        Some((_, (first, _))) => Joining::Wait(format!("{first} to form the cluster")),
        None => Joining::Form {
            feature_level: members.values().map(|(_, peer)| peer.feature_level).min().unwrap_or(1),
            members: members.into_values().map(|(_, peer)| peer.node.clone()).collect(),
        },
    }
}

/// Why no cluster may be formed with this peer.
fn obstacle(own: &Introduction, at: &str, peer: &Introduction) -> Option<String> {
    let (ours, theirs) = (&own.founding, &peer.founding);
    if peer.set_aside > 0 {
        Some(format!(
            "{at} has data set aside, so it forms no new cluster; start the other members, or see \
             `ringkeep cluster recover --help`"
        ))
    } else if peer.is_sought {
        Some(format!(
            "a running cluster takes {at} for a member, so it forms no new one; add a member of \
             that cluster to --peers, or stop its nodes"
        ))
    } else if theirs.peers != ours.peers {
        Some(format!(
            "the peer lists disagree: {at} has [{}], and this node [{}]; give all the same --peers",
            theirs.peers.join(","),
            ours.peers.join(",")
        ))
    } else if theirs != ours {
        Some(format!("{at} has other --shards or --replicas than this node; give all the same"))
    } else {
        None
    }
}

#[cfg(test)]
mod tests {
    use ringkeep_cluster::fixtures::{map, member};

    use super::super::introduction::Founding;
    use super::*;

    fn empty(node_id: u64) -> Introduction {
        let peers = (1..=3).map(|id| member(id).address).collect();
        let founding = Founding { peers, shards: 4, replicas: 3 };
        Introduction { node: member(node_id), founding, feature_level: 2, ..Default::default() }
    }

    /// What node 1 does, once `edit` has changed the answers of the empty nodes 2 and 3.
    fn verdict(own: Introduction, edit: impl Fn(&mut Introduction, &mut Introduction)) -> String {
        let [mut second, mut third] = [2, 3].map(empty);
        edit(&mut second, &mut third);
        let answer =
            |peer: Introduction| if peer.run_id == 1 { Err("down".into()) } else { Ok(peer) };
        let answers =
            own.founding.peers.iter().cloned().zip([own.clone(), second, third].map(answer));
        format!("{:?}", join(&own, &answers.collect()))
    }

    #[test]
    fn only_nodes_that_all_say_that_they_are_empty_form_a_cluster() {
        type Edit = fn(&mut Introduction, &mut Introduction);
        let cases: [(Edit, &str); 7] = [
            (|_, _| {}, "Form"),
            (|peer, _| peer.run_id = 1, "Wait(\"n2:1 (down)"),
            (|peer, _| peer.set_aside = 1, "data set aside"),
            (|peer, _| peer.is_sought = true, "a running cluster"),
            (|peer, _| peer.founding.peers.clear(), "lists disagree"),
            (|peer, _| peer.founding.shards = 5, "other --shards"),
            (|peer, other| peer.node = other.node.clone(), "are one node"),
        ];
        for (edit, expected) in cases {
            assert!(verdict(empty(1), edit).contains(expected), "{}", verdict(empty(1), edit));
        }
        assert!(verdict(empty(9), |_, _| {}).contains("n2:1 to form"));
    }

    #[test]
    fn an_empty_node_takes_only_the_place_of_a_silent_member_at_its_address() {
        let wiped = || Introduction { node: Member { node_id: 9, ..member(1) }, ..empty(1) };
        assert!(verdict(wiped(), |peer, _| peer.map = Some(map())).starts_with("TakePlace"));
        assert!(verdict(empty(9), |peer, _| peer.map = Some(map())).contains("cluster add n9:1"));
        let heard = verdict(wiped(), |peer, other| {
            (peer.map, other.heard) = (Some(map()), [(1, "elsewhere:1".into())].into());
        });
        assert!(heard.contains("to fall silent"));
        let rotated = verdict(wiped(), |peer, _| (peer.map, peer.node.node_id) = (Some(map()), 1));
        assert!(rotated.contains("new address of n2:1"));
        let rivals = verdict(wiped(), |peer, other| {
            (peer.map, other.map) = (Some(map()), Some(ClusterMap { cluster_id: 8, ..map() }));
        });
        assert!(rivals.contains("different clusters"));
    }
}
