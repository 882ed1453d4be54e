//! Plans a table: keep what can stay, fill the gaps from the ring, then balance.

use ringkeep_proto::v1::{ClusterMap, Member, MemberState, Placement, Replica};
use ringkeep_proto::{FEATURE_LEVEL, META_GROUP};

use crate::balance::balance;
use crate::ring::Ring;
use crate::validate::validate_members;
use crate::zones::Spread;
use crate::{Error, MAX_REPLICATION, validate, validate_shape};

pub const DEFAULT_SHARDS: u32 = 16;
pub const DEFAULT_REPLICAS: u32 = 3;
/// Longer than a reboot, and short beside the time in which a second node is likely to fail.
const DEFAULT_REBUILD_AFTER_MS: u64 = 10 * 60 * 1_000;
const MAX_FORMER_MEMBERS: usize = 32;

/// A new cluster's first map. Each group's replicas have the ids 1, 2 and so on.
pub fn bootstrap(
    cluster_id: u64,
    members: Vec<Member>,
    shards: u32,
    replication: u32,
) -> Result<ClusterMap, Error> {
    validate_shape(members.len(), shards as usize, replication)?;
    let shards = vec![Placement::default(); shards as usize];
    let empty = ClusterMap {
        cluster_id,
        replication,
        shards,
        rebuild_after_ms: DEFAULT_REBUILD_AFTER_MS,
        feature_level: FEATURE_LEVEL,
        ..Default::default()
    };
    plan(&empty, members)
}

/// The map that follows `current` when the members, or their weights, zones or states, change.
///
/// A replica that stays keeps its id, and a new one gets an id that its group has never used.
/// With unchanged members, a planned map changes only its version.
pub fn replan(current: &ClusterMap, members: Vec<Member>) -> Result<ClusterMap, Error> {
    validate(current)?;
    plan(current, members)
}

/// Places `old.replication` replicas of each shard on the active members.
pub(crate) fn plan(old: &ClusterMap, mut all: Vec<Member>) -> Result<ClusterMap, Error> {
    all.sort_by_key(|member| member.node_id);
    // From here on, a node is an index into `members`.
    let members: Vec<_> =
        all.iter().filter(|m| m.state() == MemberState::Active).cloned().collect();
    validate_shape(members.len(), old.shards.len(), old.replication)?;
    validate_members(&all)?;
    let version = old.version.checked_add(1).ok_or(Error::Malformed("its version is too high"))?;
    let node_of = |replica: &Replica| {
        members.binary_search_by_key(&replica.node_id, |member| member.node_id).ok()
    };
    // A move that loses its destination falls back on the replicas that were about to leave.
    let survivors = |placement: &Placement| {
        placement.all().filter_map(node_of).take(placement.replicas.len()).collect::<Vec<_>>()
    };
    let weights: Vec<_> = members.iter().map(|member| member.weight).collect();
    let ring = Ring::new(&members, (0..old.shard_count()).chain([META_GROUP]));
    let seed = |spread: &Spread, group, home: &[usize]| {
        spread.choose(home.iter().copied().chain(ring.walk(group)))
    };

    let spread = Spread::new(&members, old.replication as usize);
    let homes: Vec<_> = old.shards.iter().map(survivors).collect();
    let mut assigned: Vec<_> = (0..).zip(&homes).map(|(n, home)| seed(&spread, n, home)).collect();
    balance(&mut assigned, &homes, &weights, |_, nodes, from, to| {
        spread.allows_move(nodes, from, to)
    });

    let old_leader = |shard: &Placement| Vec::from_iter(shard.replicas.first().and_then(node_of));
    put_leaders_first(&mut assigned, &Vec::from_iter(old.shards.iter().map(old_leader)), &weights);

    let old_meta = old.meta.clone().unwrap_or_default();
    let meta_size = ((members.len() - 1) | 1).min(MAX_REPLICATION as usize);
    let meta = seed(&Spread::new(&members, meta_size), META_GROUP, &survivors(&old_meta));

    let place = |before: &Placement, nodes: &Vec<usize>| {
        number_replicas(before, old.version, nodes.iter().map(|&node| members[node].node_id))
    };
    let shards = old.shards.iter().zip(&assigned).map(|(before, nodes)| place(before, nodes));
    let (shards, meta) = (shards.collect::<Result<_, _>>()?, Some(place(&old_meta, &meta)?));
    let mut map = ClusterMap { version, members: all, shards, meta, ..old.clone() };
    drop_departed(&mut map);
    validate(&map)?;
    Ok(map)
}

/// Drops the leaving members that hold nothing any more.
pub(crate) fn drop_departed(map: &mut ClusterMap) {
    let has_departed = |member: &Member| {
        member.state() == MemberState::Leaving
            && map.groups().all(|(_, placement)| placement.on(member.node_id).is_none())
    };
    let (departed, members): (Vec<_>, _) = map.members.iter().cloned().partition(has_departed);
    map.members = members;
    map.former_members.extend(departed);
    map.former_members.drain(..map.former_members.len().saturating_sub(MAX_FORMER_MEMBERS));
}

/// `homes` holds each shard's previous leader, if that is still a member.
fn put_leaders_first(assigned: &mut [Vec<usize>], homes: &[Vec<usize>], weights: &[u32]) {
    let mut leaders: Vec<_> = assigned.iter().map(|nodes| vec![nodes[0]]).collect();
    for ((leader, home), nodes) in leaders.iter_mut().zip(homes).zip(&*assigned) {
        if home.iter().any(|node| nodes.contains(node)) {
            leader.clone_from(home);
        }
    }
    balance(&mut leaders, homes, weights, |shard, _, _, to| assigned[shard].contains(&to));
    for (nodes, leader) in assigned.iter_mut().zip(leaders) {
        nodes.sort_by_key(|&node| node != leader[0]);
    }
}

fn number_replicas(
    before: &Placement,
    old_version: u64,
    node_ids: impl Iterator<Item = u64>,
) -> Result<Placement, Error> {
    // Each version has ids of its own. Counting on from the highest id in the group would reuse
    // one after the group had shrunk.
    let ids = before.all().map(|replica| replica.replica_id);
    let mut last_id = ids.fold(old_version.saturating_mul(MAX_REPLICATION.into()), u64::max);
    let replicas = node_ids.map(|node_id| {
        if let Some(kept) = before.on(node_id) {
            return Ok(*kept);
        }
        last_id = last_id.checked_add(1).ok_or(Error::Malformed("its replica ids are too high"))?;
        Ok(Replica { replica_id: last_id, node_id })
    });
    let replicas: Vec<_> = replicas.collect::<Result<_, Error>>()?;
    let leaving = before.all().filter(|replica| !replicas.contains(replica)).copied().collect();
    let stays = before.replicas.len() == replicas.len()
        && before.replicas.iter().all(|replica| replicas.contains(replica));
    let move_version =
        if stays || old_version == 0 { before.move_version } else { old_version + 1 };
    Ok(Placement { replicas, leaving, move_version })
}
