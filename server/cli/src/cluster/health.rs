//! Judges a cluster from its map and a survey. The report's fields are the JSON of `cluster status`.

use std::collections::BTreeMap;

use ringkeep_proto::HexId;
use ringkeep_proto::v1::{ClusterMap, Member, Placement, Replica, ReplicaStatus};
use serde::Serialize;

use super::admin::{NodeState, Survey, address_of};
use super::name_groups;

/// Under load, healthy replicas answer some way apart.
const MAX_LAG_ENTRIES: u64 = 10_000;
/// Past this, a wall clock earns a warning. Cluster time does not follow one wrong clock.
const MAX_CLOCK_OFFSET_MS: u64 = 1_000;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Health {
    Healthy,
    /// Every key can be read and written, but something is missing.
    Degraded,
    /// Some keys cannot be written.
    Unavailable,
}

#[derive(Serialize)]
pub struct Report {
    pub cluster_id: String,
    pub map_version: u64,
    pub health: Health,
    pub healthy: bool,
    pub problems: Vec<String>,
    pub warnings: Vec<String>,
    pub replicas: u32,
    pub keys: u64,
    pub nodes: Vec<Node>,
    pub shards: Vec<Group>,
    pub meta: Option<Group>,
}

#[derive(Serialize)]
pub struct Node {
    pub node_id: String,
    pub address: String,
    pub zone: String,
    pub weight: u32,
    pub state: NodeState,
    /// Shard replicas that the map places here.
    pub replicas: usize,
    #[serde(flatten)]
    pub live: Option<LiveNode>,
}

#[derive(Serialize)]
pub struct LiveNode {
    pub version: String,
    pub engine: String,
    pub uptime_ms: u64,
    pub cluster_time_us: u64,
    pub wall_clock_offset_ms: i64,
    pub leaders: usize,
    pub keys: u64,
    pub bytes: u64,
    pub counters: BTreeMap<String, u64>,
}

#[derive(Serialize)]
pub struct Group {
    pub group: u32,
    pub health: Health,
    pub leader: Option<String>,
    pub leader_address: Option<String>,
    pub keys: u64,
    pub replicas: Vec<GroupReplica>,
}

#[derive(Serialize)]
pub struct GroupReplica {
    pub replica_id: u64,
    pub node_id: String,
    pub address: String,
    pub state: ReplicaState,
    #[serde(flatten)]
    pub live: Option<LiveReplica>,
}

#[derive(Serialize)]
pub struct LiveReplica {
    pub term: u64,
    pub commit_index: u64,
    pub applied_index: u64,
    pub keys: u64,
    pub bytes: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum ReplicaState {
    Leader,
    Follower,
    /// Running, but not following a serving leader.
    Leaderless,
    Behind,
    /// Its node is up, and does not run it.
    Missing,
    Down,
}

pub fn assess(map: &ClusterMap, survey: &Survey) -> Report {
    let mut groups: Vec<_> = map.groups().map(|(n, at)| group(map, survey, n, at)).collect();
    let mut nodes: Vec<_> = map.members.iter().map(|member| node(map, survey, member)).collect();
    nodes.sort_by(|a, b| a.address.cmp(&b.address));

    let absent =
        |m: &Member| Some(format!("{} {}", m.address, survey.node(m.node_id).err()?.reason));
    let mut problems: Vec<_> = map.members.iter().filter_map(absent).collect();
    problems.sort();
    problems.extend(group_problems(&groups));
    let warnings = nodes.iter().filter_map(|node| {
        let offset = node.live.as_ref()?.wall_clock_offset_ms;
        (offset.unsigned_abs() > MAX_CLOCK_OFFSET_MS).then(|| {
            format!("the clock of {} is {offset:+} ms from cluster time; check NTP", node.address)
        })
    });
    let warnings = warnings.collect();

    // Data traffic goes on without the meta group's leader, so that only degrades the cluster.
    let (meta, shards) = (groups.pop(), groups);
    let least = if problems.is_empty() { Health::Healthy } else { Health::Degraded };
    let health = shards.iter().map(|shard| shard.health).fold(least, Health::max);
    Report {
        cluster_id: HexId(map.cluster_id).to_string(),
        map_version: map.version,
        health,
        healthy: health == Health::Healthy,
        problems,
        warnings,
        replicas: map.replication,
        keys: shards.iter().map(|shard| shard.keys).fold(0, u64::saturating_add),
        nodes,
        shards,
        meta,
    }
}

fn node(map: &ClusterMap, survey: &Survey, member: &Member) -> Node {
    let id = member.node_id;
    let live = survey.node(id).ok().map(|status| {
        let shards = || status.replicas.iter().filter(|replica| replica.group < map.shard_count());
        LiveNode {
            version: status.version.clone(),
            engine: status.engine.clone(),
            uptime_ms: status.uptime_ms,
            cluster_time_us: status.cluster_time_us,
            wall_clock_offset_ms: status.wall_clock_offset_ms,
            leaders: shards().filter(|replica| replica.serving).count(),
            keys: shards().map(|replica| replica.keys).fold(0, u64::saturating_add),
            bytes: shards().map(|replica| replica.bytes).fold(0, u64::saturating_add),
            counters: status.counters.clone(),
        }
    });
    Node {
        node_id: HexId(id).to_string(),
        address: member.address.clone(),
        zone: member.zone.clone(),
        weight: member.weight,
        state: survey.node(id).map_or_else(|absence| absence.state, |_| NodeState::Up),
        replicas: map.shards.iter().flat_map(|s| &s.replicas).filter(|r| r.node_id == id).count(),
        live,
    }
}

fn group(map: &ClusterMap, survey: &Survey, group: u32, placement: &Placement) -> Group {
    let leader = survey.leader(group);
    let replica = |&Replica { replica_id, node_id }: &Replica| {
        let status = survey.replica(node_id, group);
        let state = match (status, leader) {
            (None, _) if survey.node(node_id).is_err() => ReplicaState::Down,
            (None, _) => ReplicaState::Missing,
            (Some(_), Some((leader, _))) if leader == node_id => ReplicaState::Leader,
            (Some(own), Some((leader, leading))) if own.leader_node_id == leader => {
                let lag = leading.commit_index.saturating_sub(own.applied_index);
                if lag > MAX_LAG_ENTRIES { ReplicaState::Behind } else { ReplicaState::Follower }
            }
            (Some(_), _) => ReplicaState::Leaderless,
        };
        let live =
            status.map(
                |&ReplicaStatus { term, commit_index, applied_index, keys, bytes, .. }| {
                    LiveReplica { term, commit_index, applied_index, keys, bytes }
                },
            );
        let address = address_of(map, node_id).into();
        GroupReplica { replica_id, node_id: HexId(node_id).to_string(), address, state, live }
    };
    let replicas: Vec<_> = placement.replicas.iter().map(replica).collect();
    let health = match leader {
        None => Health::Unavailable,
        Some(_) if replicas.iter().all(|r| r.state <= ReplicaState::Follower) => Health::Healthy,
        Some(_) => Health::Degraded,
    };
    let newest = replicas.iter().filter_map(|r| r.live.as_ref()).max_by_key(|r| r.applied_index);
    Group {
        group,
        health,
        leader: leader.map(|(node_id, _)| HexId(node_id).to_string()),
        leader_address: leader.map(|(node_id, _)| address_of(map, node_id).into()),
        keys: newest.map_or(0, |replica| replica.keys),
        replicas,
    }
}

/// One sentence for each kind of trouble, naming the groups that have it.
fn group_problems(groups: &[Group]) -> impl Iterator<Item = String> {
    let mut troubled = BTreeMap::<_, Vec<_>>::new();
    for group in groups {
        let mut add = |trouble: String| troubled.entry(trouble).or_default().push(group.group);
        if group.leader.is_none() {
            let running = group.replicas.iter().filter(|replica| replica.live.is_some()).count();
            add(if running * 2 > group.replicas.len() {
                "no leader; if that lasts, check the network between the nodes, and their logs"
                    .into()
            } else {
                "no quorum; bring back a majority of the replicas".into()
            });
            continue;
        }
        for GroupReplica { address, state, .. } in &group.replicas {
            let trouble = match state {
                ReplicaState::Leader | ReplicaState::Follower => continue,
                ReplicaState::Leaderless => "does not hear from the leader",
                ReplicaState::Behind => "is catching up",
                ReplicaState::Missing => "is not running",
                ReplicaState::Down => "is down",
            };
            add(format!("the replica on {address} {trouble}"));
        }
    }
    troubled.into_iter().map(|(trouble, groups)| format!("{}: {trouble}", name_groups(&groups)))
}

#[cfg(test)]
mod tests {
    use ringkeep_proto::v1::StatusResponse;

    use super::*;
    use crate::cluster::fixtures::{map, survey};

    fn with(node: u64, edit: fn(&mut StatusResponse)) -> Report {
        assess(
            &map(),
            &survey(|id, answer| answer.iter_mut().filter(|_| id == node).for_each(edit)),
        )
    }

    #[test]
    fn a_healthy_cluster_counts_each_key_once_and_a_wrong_clock_only_warns() {
        let report = with(2, |status| status.wall_clock_offset_ms = -5_000);
        assert_eq!((report.health, report.keys, report.problems.len()), (Health::Healthy, 20, 0));
        assert_eq!(report.nodes[0].live.as_ref().unwrap().leaders, 2);
        assert!(report.warnings[0].contains("n2:1 is -5000 ms"));
    }

    #[test]
    fn each_trouble_is_named() {
        use Health::*;
        for (report, health, expected) in [
            (with(2, |s| s.node_id = 9), Degraded, "n2:1 is node 0000000000000009"),
            (with(2, |s| s.cluster_id = 8), Degraded, "another cluster"),
            (with(2, |s| s.cluster_id = 0), Degraded, "has not joined"),
            (with(2, |s| s.replicas.truncate(1)), Degraded, "shards 1, meta: the replica on n2:1"),
            (with(3, |s| s.replicas[0].leader_node_id = 0), Degraded, "does not hear"),
            (with(1, |s| s.replicas[0].commit_index = 20_000), Degraded, "catching up"),
            (with(1, |s| s.replicas[2].serving = false), Degraded, "the meta group: no leader"),
            (with(1, |s| s.replicas[1].serving = false), Unavailable, "shard 1: no leader"),
            (with(1, |s| s.cluster_id = 8), Unavailable, "no leader"),
        ] {
            assert_eq!(report.health, health, "{expected}");
            assert!(report.problems.iter().any(|p| p.contains(expected)), "{:?}", report.problems);
        }
        let minority = survey(|id, answer| _ = (id < 3).then(|| *answer = Err("refused".into())));
        assert!(assess(&map(), &minority).problems[2].contains("no quorum"));
    }
}
