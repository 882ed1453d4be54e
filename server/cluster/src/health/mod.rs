//! Judges a cluster from its map and a survey. The report's fields are the JSON of `cluster status`.

mod margin;
mod nodes;

use std::collections::BTreeMap;

use ringkeep_proto::HexId;
use ringkeep_proto::v1::{ClusterMap, Member, MemberState, Placement, Replica, ReplicaStatus};
use serde::Serialize;

pub use self::margin::Margin;
use self::nodes::Findings;
pub use self::nodes::{Disk, running_out};
use crate::change::is_displaced;
use crate::{NodeState, Survey, address_of, name_groups};

/// Under load, healthy replicas answer some way apart.
const MAX_LAG_ENTRIES: u64 = 10_000;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Health {
    Healthy,
    /// Every shard serves, but something is missing or a disk is full.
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
    /// What an operator should do now.
    pub next_steps: Vec<String>,
    /// Which further failures would leave every shard serving.
    pub tolerates: Margin,
    /// The groups whose replicas are on their way to other nodes.
    pub moving: Vec<u32>,
    pub rebuild_after_ms: u64,
    pub feature_level: u32,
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
    /// "active", "leaving" or "away".
    pub membership: &'static str,
    /// Shard replicas that the map places here.
    pub replicas: usize,
    #[serde(flatten)]
    pub live: Option<LiveNode>,
}

#[derive(Serialize)]
pub struct LiveNode {
    pub version: String,
    pub feature_level: u32,
    pub stopping: bool,
    pub engine: String,
    pub uptime_ms: u64,
    pub cluster_time_us: u64,
    pub wall_clock_offset_ms: i64,
    pub leaders: usize,
    pub keys: u64,
    pub bytes: u64,
    pub held_feature_level: Option<u32>,
    /// Unset on release 0.1.0.
    pub disk: Option<Disk>,
    pub engine_stalled: bool,
    pub set_aside: u32,
    pub certificate_expires_at_s: Option<u64>,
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
    pub leaving: bool,
    #[serde(flatten)]
    pub live: Option<LiveReplica>,
}

#[derive(Serialize)]
pub struct LiveReplica {
    pub voter: bool,
    /// Committed entries that it has not applied.
    pub lag: u64,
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
    /// New here, and not a voter yet.
    Joining,
    /// A move has taken its vote, or will.
    Leaving,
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

    let needed = map.members.iter().filter(|member| member.state() == MemberState::Active);
    let mut problems: Vec<_> = needed.filter_map(|m| survey.absence(m)).collect();
    problems.sort();
    problems.extend(group_problems(&groups));
    let Findings { problems: of_nodes, mut warnings, next_steps: mut steps_for_nodes } =
        Findings::of(map, &nodes);
    problems.extend(of_nodes);
    warnings.extend(nodes.iter().filter(|node| node.membership == "away").map(|node| {
        format!("{} was down so long that its replicas were sent elsewhere", node.address)
    }));
    let tolerates = Margin::of(map, survey, &groups);
    let mut next_steps = next_steps(map, survey, &nodes, &groups);
    next_steps.append(&mut steps_for_nodes);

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
        next_steps,
        tolerates,
        moving: map.moving_groups().collect(),
        rebuild_after_ms: map.rebuild_after_ms,
        feature_level: map.feature_level,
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
            feature_level: status.feature_level,
            stopping: status.stopping,
            engine: status.engine.clone(),
            uptime_ms: status.uptime_ms,
            cluster_time_us: status.cluster_time_us,
            wall_clock_offset_ms: status.wall_clock_offset_ms,
            leaders: shards().filter(|replica| replica.serving).count(),
            keys: shards().map(|replica| replica.keys).fold(0, u64::saturating_add),
            bytes: shards().map(|replica| replica.bytes).fold(0, u64::saturating_add),
            held_feature_level: Some(status.held_feature_level).filter(|&level| level != 0),
            disk: status.disk.map(Disk::from),
            engine_stalled: status.engine_stalled,
            set_aside: status.set_aside,
            certificate_expires_at_s: Some(status.certificate_expires_at_s).filter(|&at| at != 0),
            counters: status.counters.clone(),
        }
    });
    Node {
        node_id: HexId(id).to_string(),
        address: member.address.clone(),
        zone: member.zone.clone(),
        weight: member.weight,
        state: survey.node(id).map_or_else(|absence| absence.state, |_| NodeState::Up),
        membership: match member.state() {
            MemberState::Active => "active",
            MemberState::Leaving => "leaving",
            MemberState::Away => "away",
        },
        replicas: map.shards.iter().flat_map(|s| &s.replicas).filter(|r| r.node_id == id).count(),
        live,
    }
}

fn group(map: &ClusterMap, survey: &Survey, group: u32, placement: &Placement) -> Group {
    let leader = survey.leader(group);
    let replica = |placed: &Replica| {
        let (&Replica { replica_id, node_id }, leaving) =
            (placed, placement.leaving.contains(placed));
        let status = survey.replica(node_id, group).filter(|own| own.replica_id == replica_id);
        let committed = leader.map_or(0, |(_, leading)| leading.commit_index);
        let lag = status.map_or(0, |own| committed.saturating_sub(own.applied_index));
        let is_moving = placement.move_version != 0;
        let state = match (status, leader) {
            (None, _) if survey.node(node_id).is_err() => ReplicaState::Down,
            (Some(_), Some((leader, _))) if leader == node_id => ReplicaState::Leader,
            _ if is_moving && !leaving && status.is_none_or(|own| !own.voter) => {
                ReplicaState::Joining
            }
            (Some(own), Some((leader, _)))
                if own.leader_node_id == leader && lag <= MAX_LAG_ENTRIES =>
            {
                ReplicaState::Follower
            }
            _ if leaving => ReplicaState::Leaving,
            (None, _) => ReplicaState::Missing,
            (Some(own), Some((leader, _))) if own.leader_node_id == leader => ReplicaState::Behind,
            (Some(_), _) => ReplicaState::Leaderless,
        };
        let live = status.map(|own| {
            let ReplicaStatus { voter, term, commit_index, applied_index, keys, bytes, .. } = *own;
            LiveReplica { voter, lag, term, commit_index, applied_index, keys, bytes }
        });
        let (node_id, address) = (HexId(node_id).to_string(), address_of(map, node_id).into());
        GroupReplica { replica_id, node_id, address, state, leaving, live }
    };
    let replicas: Vec<_> = placement.all().map(replica).collect();
    let health = match leader {
        None => Health::Unavailable,
        Some(_) if replicas.iter().all(|r| r.state <= ReplicaState::Leaving) => Health::Healthy,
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

impl Group {
    fn has_majority(&self) -> bool {
        let voters = self.replicas.iter().filter(|replica| replica.state != ReplicaState::Joining);
        2 * voters.clone().filter(|replica| replica.live.is_some()).count() > voters.count()
    }
}

fn next_steps(map: &ClusterMap, survey: &Survey, nodes: &[Node], groups: &[Group]) -> Vec<String> {
    let stuck = || groups.iter().filter(|group| group.leader.is_none() && !group.has_majority());
    let active = || nodes.iter().filter(|node| node.membership == "active");
    let has_room = active().count() > map.replication as usize;
    let is_distrusted = |member: &&Member| {
        survey
            .node(member.node_id)
            .is_err_and(|why| why.reason.to_lowercase().contains("certificate"))
    };
    let distrusted: Vec<_> =
        map.members.iter().filter(is_distrusted).map(|m| m.address.clone()).collect();
    let mut steps = Vec::new();
    for Node { node_id, address, membership, state, .. } in nodes {
        let holds =
            |group: &Group| group.replicas.iter().any(|replica| replica.node_id == *node_id);
        steps.push(match (*membership, state) {
            (_, NodeState::Up) => continue,
            _ if distrusted.contains(address) => {
                format!("{address} runs, but TLS to it fails; check its certificates, and yours.")
            }
            ("active", _) if is_displaced(address) && !stuck().any(holds) => format!(
                "Another member has the address of node {node_id}. Start it at a new one. If it is \
                 lost, add a node and run `ringkeep cluster remove {node_id}`."
            ),
            // Even one that was on its way out.
            _ if stuck().any(holds) => format!("Start {address} with its data directory."),
            ("leaving", _) => continue,
            ("away", _) if groups.iter().any(holds) => continue,
            ("away", _) => {
                format!("Start {address}, or forget it with `ringkeep cluster remove {address}`.")
            }
            (_, NodeState::OtherNode) => format!(
                "Run `ringkeep cluster add {address}`, if the member's data directory is lost."
            ),
            _ if has_room => {
                format!("Start {address}. If it is lost, run `ringkeep cluster remove {address}`.")
            }
            _ => format!(
                "Start {address}. If its data is lost, start it with an empty directory and run \
                 `ringkeep cluster add {address}`."
            ),
        });
    }
    if stuck().next().is_some() {
        steps.push("If they are lost for good, see `ringkeep cluster recover --help`.".into());
    } else if map.moving_groups().next().is_some() {
        steps.push("Replicas are moving; follow them with `ringkeep cluster wait`.".into());
    }
    steps
}

/// One sentence for each kind of trouble, naming the groups that have it.
fn group_problems(groups: &[Group]) -> impl Iterator<Item = String> {
    let mut troubled = BTreeMap::<_, Vec<_>>::new();
    for group in groups {
        let mut add = |trouble: String| troubled.entry(trouble).or_default().push(group.group);
        if group.leader.is_none() {
            add(if group.has_majority() {
                "no leader; if that lasts, check the network between the nodes, their disks, and their logs"
                    .into()
            } else {
                "no quorum; bring back a majority of the replicas".into()
            });
            continue;
        }
        for GroupReplica { address, state, .. } in &group.replicas {
            let trouble = match state {
                ReplicaState::Leader
                | ReplicaState::Follower
                | ReplicaState::Joining
                | ReplicaState::Leaving => continue,
                ReplicaState::Leaderless => "does not hear from the leader",
                ReplicaState::Behind => "is catching up",
                ReplicaState::Missing => "is not running",
                ReplicaState::Down => "is down",
            };
            add(format!("the replica on {address} {trouble}"));
        }
    }
    // A member and its replacement share an address.
    troubled.values_mut().for_each(Vec::dedup);
    troubled.into_iter().map(|(trouble, groups)| format!("{}: {trouble}", name_groups(&groups)))
}

#[cfg(test)]
mod tests {
    use ringkeep_proto::v1::{DiskStatus, StatusResponse};

    use super::*;
    use crate::fixtures::{map, survey};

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

    fn disk(data_bytes: u64) -> Option<DiskStatus> {
        let (store_limit_bytes, full) = (100, data_bytes >= 100);
        Some(DiskStatus { data_bytes, store_limit_bytes, full, ..Default::default() })
    }

    #[test]
    fn what_is_running_out_warns_before_it_degrades() {
        assert_eq!(with(2, |s| s.disk = disk(79)).warnings, [""; 0]);
        for (report, expected) in [
            (with(2, |s| s.disk = disk(80)), "the disk of n2:1 is filling"),
            (with(2, |s| s.set_aside = 1), "n2:1 has found damage, and mended itself"),
            (with(2, |s| s.certificate_expires_at_s = 20 * 86_400), "n2:1 expires within 21 days"),
            (with(2, |s| (s.feature_level, s.held_feature_level) = (3, 2)), "held at 2 by n2:1"),
        ] {
            assert_eq!(report.health, Health::Healthy);
            assert!(report.warnings[0].contains(expected), "{:?}", report.warnings);
        }
    }

    #[test]
    fn each_trouble_is_named() {
        use Health::*;
        for (report, health, expected) in [
            (with(2, |s| s.node_id = 9), Degraded, "n2:1 is node 0000000000000009"),
            (with(2, |s| s.disk = disk(100)), Degraded, "the disk of n2:1 is full"),
            (with(2, |s| s.engine_stalled = true), Degraded, "the engine of n2:1"),
            (
                with(2, |s| (s.certificate_expires_at_s, s.cluster_time_us) = (1, 2_000_000)),
                Degraded,
                "has expired",
            ),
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
        let report = assess(&map(), &minority);
        assert!(report.problems[2].contains("no quorum"));
        assert!(report.next_steps[2].contains("cluster recover"), "{:?}", report.next_steps);
    }
}
