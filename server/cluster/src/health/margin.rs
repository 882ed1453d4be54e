//! Which failures a cluster can still take.

use std::collections::BTreeSet;

use ringkeep_proto::v1::ClusterMap;
use serde::Serialize;

use super::{Group, ReplicaState};
use crate::Survey;

#[derive(Debug, PartialEq, Serialize)]
pub struct Margin {
    /// Any this many nodes may fail.
    pub nodes: usize,
    /// Any one zone may fail.
    pub zone: bool,
    /// The running nodes that some shard cannot do without.
    pub critical_nodes: Vec<String>,
}

impl Margin {
    /// Counts only the voters that are up to date.
    pub(super) fn of(map: &ClusterMap, survey: &Survey, groups: &[Group]) -> Self {
        let zones: BTreeSet<_> = map.members.iter().map(|member| &member.zone).collect();
        let (mut nodes, mut zone, mut critical) = (usize::MAX, zones.len() > 1, BTreeSet::new());
        for (group, placement) in groups.iter().zip(&map.shards) {
            let replicas = group.replicas.iter().zip(placement.all());
            let sound = replicas.filter(|(seen, _)| seen.state <= ReplicaState::Follower);
            let sound: Vec<_> =
                sound.filter_map(|(_, placed)| map.member(placed.node_id)).collect();
            let voters = survey.leader(group.group).map_or(usize::MAX, |(_, l)| l.voters as usize);
            let spare = sound.len().min(voters).saturating_sub(voters / 2 + 1);
            nodes = nodes.min(spare);
            zone &= !sound.is_empty()
                && sound.iter().all(|a| sound.iter().filter(|b| a.zone == b.zone).count() <= spare);
            critical.extend(sound.iter().filter(|_| spare == 0).map(|m| m.address.clone()));
        }
        Self { nodes, zone, critical_nodes: critical.into_iter().collect() }
    }

    pub fn sentence(&self) -> String {
        let zone = if self.zone { ", or any one zone" } else { "" };
        match self.nodes {
            0 if self.critical_nodes.is_empty() => "It can take no further failure.".into(),
            0 => format!("It cannot lose {}.", self.critical_nodes.join(" or ")),
            1 => format!("It can lose any one node{zone}."),
            nodes => format!("It can lose any {nodes} nodes{zone}."),
        }
    }
}

#[cfg(test)]
mod tests {
    use ringkeep_proto::v1::Member;

    use crate::bootstrap;
    use crate::fixtures::{member, survey_of};
    use crate::health::assess;

    #[test]
    fn the_margin_is_that_of_the_weakest_shard() {
        for (zones, replicas, down, expected) in [
            ("aaa", 3, 0, "It can lose any one node."),
            ("abc", 3, 0, "It can lose any one node, or any one zone."),
            ("aab", 3, 0, "It can lose any one node."),
            ("abc", 3, 3, "It cannot lose n1:1 or n2:1."),
            ("aabbc", 5, 0, "It can lose any 2 nodes, or any one zone."),
            ("aabbc", 5, 5, "It can lose any one node."),
            ("a", 1, 0, "It cannot lose n1:1."),
        ] {
            let in_zone = |(id, zone): (u64, char)| Member { zone: zone.into(), ..member(id) };
            let members = (1..).zip(zones.chars()).map(in_zone).collect();
            let map = bootstrap(7, members, 4, replicas).unwrap();
            let survey =
                survey_of(&map, |id, answer| _ = (id == down).then(|| *answer = Err("".into())));
            assert_eq!(assess(&map, &survey).tolerates.sentence(), expected, "{zones}");
        }
    }
}
