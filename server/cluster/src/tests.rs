//! Seeded property tests of the planner, and the maps that validation must refuse.

use std::collections::{BTreeMap, BTreeSet};

use fastrand::Rng;
use ringkeep_proto::v1::{ClusterMap, Member, MemberState::Leaving, Placement};

use crate::*;

fn member(node_id: u64, zone: u64, weight: u32) -> Member {
    Member {
        node_id,
        address: format!("n{node_id}:7400"),
        zone: format!("z{zone}"),
        weight,
        state: 0,
    }
}

fn random_members(rng: &mut Rng, count: usize, zones: u64, max_weight: u32) -> Vec<Member> {
    (0..count).map(|_| member(rng.u64(1..), rng.u64(..zones), rng.u32(1..=max_weight))).collect()
}

fn random_map(rng: &mut Rng, zones: u64, max_weight: u32) -> ClusterMap {
    let replication = [1, 3, 5][rng.usize(..3)];
    let count = replication as usize + rng.usize(..12);
    let members = random_members(rng, count, zones, max_weight);
    bootstrap(7, members, rng.u32(1..=128), replication).unwrap()
}

fn for_seeds(count: u64, test: impl Fn(u64, &mut Rng)) {
    (0..count).for_each(|seed| test(seed, &mut Rng::with_seed(seed)));
}

fn nodes(placement: &Placement) -> Vec<u64> {
    placement.replicas.iter().map(|replica| replica.node_id).collect()
}

/// For each member, how many shards have it among their first `depth` replicas.
fn loads(map: &ClusterMap, depth: usize) -> Vec<usize> {
    let holds = |shard: &Placement, id| nodes(shard).iter().take(depth).any(|&node| node == id);
    map.members.iter().map(|m| map.shards.iter().filter(|s| holds(s, m.node_id)).count()).collect()
}

fn gap(loads: &[usize]) -> usize {
    loads.iter().max().unwrap() - loads.iter().min().unwrap()
}

fn moves(old: &ClusterMap, new: &[Vec<u64>]) -> usize {
    let pairs = old.shards.iter().zip(new);
    pairs.map(|(old, new)| new.iter().filter(|node| !nodes(old).contains(node)).count()).sum()
}

fn table(map: &ClusterMap) -> Vec<Vec<u64>> {
    map.shards.iter().map(nodes).collect()
}

/// No zone has two replicas more than a zone with a node to spare.
fn is_spread(members: &[Member], nodes: &[u64]) -> bool {
    let (used, spare): (Vec<_>, Vec<_>) = members.iter().partition(|m| nodes.contains(&m.node_id));
    let count = |of: &Member| used.iter().filter(|m| m.zone == of.zone).count();
    used.iter().all(|used| spare.iter().all(|spare| count(used) <= count(spare) + 1))
}

/// Joins, removes or changes a member.
fn change(rng: &mut Rng, map: &ClusterMap) -> Vec<Member> {
    let mut members = map.members.clone();
    let at = rng.usize(..members.len());
    match rng.u8(..4) {
        0 if members.len() > map.replication as usize => members[at].set_state(Leaving),
        1 => members[at] = member(members[at].node_id, rng.u64(..3), rng.u32(1..4)),
        2 => {
            members[at].set_state(Leaving);
            members.push(member(rng.u64(1..), rng.u64(..3), 1));
        }
        _ => members.extend(random_members(rng, 1, 3, 3)),
    }
    members
}

#[test]
fn a_first_map_is_spread_over_zones_whatever_the_member_order() {
    for_seeds(300, |seed, rng| {
        let map = random_map(rng, 1 + seed % 6, 1 + seed as u32 % 3 * 400);
        assert_eq!(validate(&map), Ok(()), "seed {seed}");
        for (_, group) in map.groups() {
            assert!(is_spread(&map.members, &nodes(group)), "seed {seed}");
            assert!(group.replicas.iter().zip(1..).all(|(r, id)| r.replica_id == id));
        }
        let meta = [0, 1, 1, 3, 3, 5][map.members.len().min(5)];
        assert_eq!((map.version, map.meta.as_ref().unwrap().replicas.len()), (1, meta));
        let mut members = map.members.clone();
        rng.shuffle(&mut members);
        assert_eq!(bootstrap(7, members, map.shard_count(), map.replication), Ok(map));
    });
}

#[test]
fn equal_nodes_differ_by_at_most_one_replica_and_one_leader() {
    for_seeds(300, |seed, rng| {
        let map = random_map(rng, 1, 1);
        assert!(gap(&loads(&map, 5)) <= 1 && gap(&loads(&map, 1)) <= 1, "seed {seed}");
    });
}

#[test]
fn replicas_and_leaders_follow_weight() {
    for_seeds(50, |seed, rng| {
        // With this many nodes, no share is more than one replica of every shard.
        let map = bootstrap(7, random_members(rng, 16, 1, 4), 256, 3).unwrap();
        let total: u32 = map.members.iter().map(|member| member.weight).sum();
        for depth in [1, 3] {
            for (member, load) in map.members.iter().zip(loads(&map, depth)) {
                let share = (256 * depth) as f64 * f64::from(member.weight) / f64::from(total);
                assert!((load as f64 - share).abs() < 1.5, "seed {seed}: {load} for {share}");
            }
        }
    });
}

#[test]
fn a_join_moves_only_the_new_nodes_share() {
    for_seeds(200, |seed, rng| {
        let old = random_map(rng, 1, 1);
        let members = [old.members.clone(), random_members(rng, 1, 1, 1)].concat();
        let share = old.shards.len() * old.replication as usize / members.len();
        let new = replan(&old, members).unwrap();
        assert_eq!(moves(&old, &table(&new)), share, "seed {seed}");
        assert!(gap(&loads(&new, 5)) <= 1 && gap(&loads(&new, 1)) <= 1, "seed {seed}");
    });
}

#[test]
fn no_table_is_better_balanced_or_as_balanced_with_fewer_moves() {
    for_seeds(400, |seed, rng| {
        let count = rng.usize(3..=5);
        let replication = if seed % 4 == 0 { 1 } else { 3 };
        let old = bootstrap(7, random_members(rng, count, 3, 3), 4, replication).unwrap();
        let all = change(rng, &old);
        let members: Vec<_> = all.iter().filter(|m| m.state() != Leaving).cloned().collect();
        let score = |table: &[Vec<u64>]| {
            let load = |m: &Member| table.iter().filter(|set| set.contains(&m.node_id)).count();
            let strain = members.iter().map(|m| load(m).pow(2) * 6 / m.weight as usize);
            (strain.sum::<usize>(), moves(&old, table))
        };
        let subset = |bits: u32| {
            let chosen = members.iter().enumerate().filter(|(i, _)| bits >> i & 1 == 1);
            chosen.map(|(_, member)| member.node_id).collect::<Vec<_>>()
        };
        let sets = (0u32..1 << members.len()).filter(|bits| bits.count_ones() == replication);
        let sets: Vec<_> = sets.map(subset).filter(|set| is_spread(&members, set)).collect();
        let nth = |n: usize| [0, 1, 2, 3].map(|i| sets[n / sets.len().pow(i) % sets.len()].clone());
        let best = (0..sets.len().pow(4)).map(|n| score(&nth(n))).min().unwrap();
        assert_eq!(score(&table(&replan(&old, all).unwrap())), best, "seed {seed}");
    });
}

#[test]
fn changes_keep_the_rules_settle_at_once_and_never_reuse_an_id() {
    for_seeds(100, |seed, rng| {
        let mut map = random_map(rng, 3, 3);
        let mut used = BTreeSet::new();
        let mut live = BTreeMap::new();
        for _ in 0..12 {
            let mut now = BTreeMap::new();
            for (group, placement) in map.groups() {
                assert!(is_spread(&map.members, &nodes(placement)), "seed {seed}");
                for replica in &placement.replicas {
                    match live.get(&(group, replica.node_id)) {
                        Some(&id) => assert_eq!(id, replica.replica_id, "seed {seed}"),
                        None => assert!(used.insert((group, replica.replica_id)), "seed {seed}"),
                    }
                    now.insert((group, replica.node_id), replica.replica_id);
                }
            }
            live = now;
            let same = ClusterMap { version: map.version + 1, ..map.clone() };
            assert_eq!(replan(&map, map.members.clone()), Ok(same), "seed {seed}");
            map = replan(&map, change(rng, &map)).unwrap();
            let finished = map.groups().map(|(group, at)| (group, at.move_version)).collect();
            map = settle(&map, &finished).unwrap_or(map);
        }
    });
}

#[test]
fn a_large_cluster_is_balanced() {
    let members = |count| (1..=count).map(|id| member(id, id % 5, 1)).collect();
    let map = bootstrap(7, members(100), 1024, 3).unwrap();
    assert!(gap(&loads(&map, 3)) <= 1 && gap(&loads(&map, 1)) <= 1);
    assert_eq!(moves(&map, &table(&replan(&map, members(101)).unwrap())), 1024 * 3 / 101);
}

#[test]
fn in_three_zones_every_node_is_within_one_replica_of_its_zones_mean() {
    let members = |count| (1..=count).map(|id| member(id, id % 3, 1)).collect();
    let first = bootstrap(7, members(100), 1024, 3).unwrap();
    let joined = replan(&first, members(101)).unwrap();
    for (map, zone) in [&first, &joined].into_iter().flat_map(|m| [(m, "z0"), (m, "z1"), (m, "z2")])
    {
        let in_zone = map.members.iter().zip(loads(map, 3)).filter(|(m, _)| m.zone == zone);
        assert!(gap(&in_zone.map(|(_, load)| load).collect::<Vec<_>>()) <= 1);
    }
    assert_eq!(moves(&first, &table(&joined)), 1024 / 34);
}

#[test]
fn the_ring_does_not_drift() {
    let map = bootstrap(7, (1..=7).map(|id| member(id, id % 4, 1 + id as u32 % 2)).collect(), 8, 3);
    let digits = |(_, group)| nodes(group).iter().map(u64::to_string).collect::<String>();
    let groups: Vec<_> = map.as_ref().unwrap().groups().map(digits).collect();
    assert_eq!(groups.join(" "), "217 534 471 714 163 635 352 752 75324");
}

#[test]
fn impossible_clusters_are_refused() {
    let three = || (1..=3).map(|id| member(id, 0, 1)).collect::<Vec<_>>();
    assert_eq!(bootstrap(7, three(), 0, 3), Err(Error::ShardCount(0)));
    assert_eq!(bootstrap(7, three(), u32::MAX, 3), Err(Error::ShardCount(u32::MAX as usize)));
    assert_eq!(bootstrap(7, three(), 1, 2), Err(Error::Replication(2)));
    assert_eq!(bootstrap(7, three(), 1, 5), Err(Error::TooFewNodes { nodes: 3, replication: 5 }));
    assert_eq!(bootstrap(7, vec![member(1, 0, 1); 3], 1, 3), Err(Error::DuplicateNode(1)));
    assert_eq!(bootstrap(7, vec![member(1, 0, 0)], 1, 1), Err(Error::Weight(0)));
    assert!(bootstrap(0, three(), 1, 3).is_err());

    let mut worn = bootstrap(7, three(), 1, 3).unwrap();
    worn.shards[0].replicas[0].replica_id = u64::MAX;
    assert!(replan(&worn, (2..=4).map(|id| member(id, 0, 1)).collect()).is_err());
    assert!(replan(&ClusterMap { version: u64::MAX, ..worn }, three()).is_err());
}

#[test]
fn every_flaw_in_a_map_is_refused() {
    let flaws: &[fn(&mut ClusterMap)] = &[
        |map| map.cluster_id = 0,
        |map| map.version = 0,
        |map| map.replication = 0,
        |map| map.replication = 1,
        |map| map.members.clear(),
        |map| map.members.extend((5..=513).map(|id| member(id, 0, 1))),
        |map| map.members.push(member(0, 0, 1)),
        |map| map.members.push(Member { address: "other:1".into(), ..member(1, 0, 1) }),
        |map| map.members[0].address = "N2:7400".into(),
        |map| map.members[0].address = "nowhere".into(),
        |map| map.members[0].weight = 1001,
        |map| map.members[0].zone = "\x1b[2J".into(),
        |map| map.members[0].zone = "z".repeat(129),
        |map| map.shards.clear(),
        |map| map.shards = vec![map.shards[0].clone(); 1025],
        |map| map.shards[1].replicas.clear(),
        |map| map.shards[1].replicas[0].replica_id = 0,
        |map| map.shards[1].replicas[0].replica_id = 2,
        |map| map.shards[1].replicas[0].node_id = 9,
        |map| map.shards[1].replicas[0].node_id = map.shards[1].replicas[2].node_id,
        |map| map.shards[1].leaving = vec![map.shards[0].replicas[0]],
        |map| map.meta = None,
        |map| map.meta.as_mut().unwrap().replicas.truncate(2),
        |map| map.meta.as_mut().unwrap().replicas[0].node_id = 9,
    ];
    for (number, flaw) in flaws.iter().enumerate() {
        let mut map = bootstrap(7, (1..=4).map(|id| member(id, 0, 1)).collect(), 2, 3).unwrap();
        flaw(&mut map);
        assert!(validate(&map).is_err(), "flaw {number}");
    }
}

#[test]
fn an_address_is_a_host_and_a_port() {
    for good in ["a:1", "db-1.example_net:65535", "127.0.0.1:7400", "[::1]:7400"] {
        assert_eq!(validate_address(good), Ok(()));
    }
    let long = format!("{}:1", "a".repeat(258));
    for bad in ["", ":1", "a", "a:0", "a:+1", "a:65536", "::1:7", "[x]:1", "http://a:1", &long] {
        assert!(validate_address(bad).is_err(), "{bad}");
    }
}
