//! How one map follows another: by an operator's change, by a node's long absence, return or new
//! address, and by moves coming to their end. Each returns `None` if the map would stay as it is.

use std::collections::{BTreeMap, BTreeSet};

use ringkeep_proto::HexId;
use ringkeep_proto::v1::{ChangeRequest, ClusterMap, Member, MemberState, Placement, Replica};

use crate::Error;
use crate::plan::{drop_departed, plan};
use crate::validate::validate_members;

/// Refuses a change that could not finish, or that would cost a group its quorum, while the nodes
/// in `down` stay so.
pub fn change(
    map: &ClusterMap,
    request: &ChangeRequest,
    down: &BTreeSet<u64>,
) -> Result<Option<ClusterMap>, Error> {
    let (mut members, mut down) = (map.members.clone(), down.clone());
    // Parts that undo each other would never come to hold.
    validate_members(&request.add)?;
    for new in &request.add {
        if request.remove_node_ids.contains(&new.node_id) {
            return Err(Error::DuplicateNode(new.node_id));
        }
        down.extend(join(&mut members, new)?);
        down.remove(&new.node_id);
    }
    for member in members.iter_mut().filter(|m| request.remove_node_ids.contains(&m.node_id)) {
        member.set_state(MemberState::Leaving);
    }
    for (&node_id, &weight) in &request.weights {
        let member = members.iter_mut().find(|member| member.node_id == node_id);
        member.ok_or(Error::NotAMember(node_id))?.weight = weight;
    }
    let settings = ClusterMap {
        replication: request.replication.unwrap_or(map.replication),
        rebuild_after_ms: request.rebuild_after_ms.unwrap_or(map.rebuild_after_ms),
        ..map.clone()
    };
    if members == map.members && settings.replication == map.replication {
        return Ok((settings != *map).then(|| ClusterMap { version: map.version + 1, ..settings }));
    }

    let next = plan(&settings, members)?;
    let has_majority = |placement: &Placement| has_majority(placement.replicas.iter(), &down);
    let groups_where = |test: &dyn Fn(&Placement, &Placement) -> bool| -> Vec<u32> {
        moved(map, &next).filter(|(_, old, new)| test(old, new)).map(|(group, ..)| group).collect()
    };
    // Who votes in a group that is moving already is known only to the group.
    let stuck = groups_where(&|old, _| old.move_version == 0 && !has_majority(old));
    if !stuck.is_empty() {
        return Err(Error::NoQuorum(stuck));
    }
    let lost = groups_where(&|_, new| !has_majority(new));
    if !lost.is_empty() {
        return Err(Error::WouldLoseQuorum(lost));
    }
    check_destinations(map, &next, &down)?;
    Ok(Some(next))
}

fn has_majority<'a>(replicas: impl Iterator<Item = &'a Replica>, down: &BTreeSet<u64>) -> bool {
    replicas.map(|replica| if down.contains(&replica.node_id) { -1 } else { 1 }).sum::<i32>() > 0
}

/// Returns the member that `new` replaces, which cannot be running at its address any more.
fn join(members: &mut Vec<Member>, new: &Member) -> Result<Option<u64>, Error> {
    let is_at_address = |member: &Member| member.address.eq_ignore_ascii_case(&new.address);
    match members.iter_mut().find(|member| member.node_id == new.node_id) {
        Some(known) if !is_at_address(known) => {
            return Err(Error::KnownElsewhere(known.address.clone()));
        }
        Some(known) => known.set_state(MemberState::Active),
        None => members.push(Member { state: MemberState::Active.into(), ..new.clone() }),
    }
    let mut others = members.iter_mut().filter(|member| member.node_id != new.node_id);
    Ok(others.find(|m| is_at_address(m) && m.state() != MemberState::Leaving).map(|old| {
        old.set_state(MemberState::Leaving);
        old.node_id
    }))
}

/// Takes the replicas off the `overdue` members as far as the others have room, and gives the
/// `returned` ones their share again. It waits while that would need a node that is `down`.
pub fn rebuild(
    map: &ClusterMap,
    overdue: &BTreeSet<u64>,
    returned: &BTreeSet<u64>,
    down: &BTreeSet<u64>,
) -> Option<ClusterMap> {
    let mut members = map.members.clone();
    let is = |member: &Member, state, among: &BTreeSet<u64>| {
        member.state() == state && among.contains(&member.node_id)
    };
    for member in members.iter_mut().filter(|m| is(m, MemberState::Away, returned)) {
        member.set_state(MemberState::Active);
    }
    let active = members.iter().filter(|member| member.state() == MemberState::Active).count();
    // A shard's only replica leaves nothing to rebuild from.
    let room =
        if map.replication == 1 { 0 } else { active.saturating_sub(map.replication as usize) };
    // A group without a majority cannot move, and needs this very member back.
    let can_go = |member: &Member| {
        map.groups().all(|(_, at)| at.on(member.node_id).is_none() || has_majority(at.all(), down))
    };
    let overdue = members.iter_mut().filter(|m| is(m, MemberState::Active, overdue) && can_go(m));
    for member in overdue.take(room) {
        member.set_state(MemberState::Away);
    }
    let next = (members != map.members).then(|| plan(map, members).ok())??;
    check_destinations(map, &next, down).is_ok().then_some(next)
}

/// Ends the address of a member that has lost its own. No resolver knows that domain.
const NOWHERE: &str = ".invalid:1";

/// Whether [`relocate`] has given this member's address to another.
pub(crate) fn is_displaced(address: &str) -> bool {
    address.ends_with(NOWHERE)
}

/// Gives members the `addresses` at which they run now. One that is `down`, and whose address another
/// has taken, gets a name that leads nowhere until it tells its own.
pub fn relocate(
    map: &ClusterMap,
    addresses: &BTreeMap<u64, String>,
    down: &BTreeSet<u64>,
) -> Option<ClusterMap> {
    let mut members = map.members.clone();
    for member in &mut members {
        let is_taken = addresses.values().any(|new| new.eq_ignore_ascii_case(&member.address));
        if let Some(address) = addresses.get(&member.node_id) {
            member.address.clone_from(address);
        } else if is_taken && down.contains(&member.node_id) {
            member.address = format!("{}{NOWHERE}", HexId(member.node_id));
        }
    }
    let is_new = members != map.members && validate_members(&members).is_ok();
    is_new.then(|| ClusterMap { version: map.version + 1, members, ..map.clone() })
}

/// The id under which a damaged node comes back. It follows from the old one, so the node need not
/// write it down, and anyone can tell from the map that a member is being repaired.
pub fn successor_of(node_id: u64) -> u64 {
    node_id.wrapping_add(0x9e37_79b9_7f4a_7c00).max(1)
}

/// Ends the moves that their groups have `finished`, each given with its version.
pub fn settle(map: &ClusterMap, finished: &BTreeMap<u32, u64>) -> Option<ClusterMap> {
    let mut next = ClusterMap { version: map.version + 1, ..map.clone() };
    let groups = (0..).zip(&mut next.shards);
    let mut any = false;
    for (group, placement) in
        groups.chain(next.meta.iter_mut().map(|m| (ringkeep_proto::META_GROUP, m)))
    {
        if placement.move_version != 0 && finished.get(&group) == Some(&placement.move_version) {
            (placement.leaving, placement.move_version, any) = (Vec::new(), 0, true);
        }
    }
    drop_departed(&mut next);
    any.then_some(next)
}

/// The replicas that `next` has and `map` has not, with their groups.
pub fn new_replicas<'a>(
    map: &'a ClusterMap,
    next: &'a ClusterMap,
) -> impl Iterator<Item = (u32, &'a Replica)> {
    moved(map, next).flat_map(|(group, old, new)| {
        new.replicas.iter().filter(|r| !old.replicas.contains(r)).map(move |r| (group, r))
    })
}

fn moved<'a>(
    map: &'a ClusterMap,
    next: &'a ClusterMap,
) -> impl Iterator<Item = (u32, &'a Placement, &'a Placement)> {
    let pairs = map.groups().zip(next.groups()).map(|((group, old), (_, new))| (group, old, new));
    pairs.filter(|(_, old, new)| new.move_version > old.move_version)
}

fn check_destinations(
    map: &ClusterMap,
    next: &ClusterMap,
    down: &BTreeSet<u64>,
) -> Result<(), Error> {
    let unreachable = new_replicas(map, next).find(|(_, replica)| down.contains(&replica.node_id));
    match unreachable.and_then(|(_, replica)| next.member(replica.node_id)) {
        Some(member) => Err(Error::DestinationDown(member.address.clone())),
        None => Ok(()),
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::bootstrap;
    use crate::fixtures::member;

    fn cluster(nodes: u64) -> ClusterMap {
        bootstrap(7, (1..=nodes).map(member).collect(), 16, 3).unwrap()
    }

    fn remove(node_ids: &[u64]) -> ChangeRequest {
        ChangeRequest { remove_node_ids: node_ids.into(), ..Default::default() }
    }

    fn finish_all(map: &ClusterMap) -> ClusterMap {
        settle(map, &map.groups().map(|(group, at)| (group, at.move_version)).collect()).unwrap()
    }

    fn ids(map: &ClusterMap) -> Vec<u64> {
        map.members.iter().map(|member| member.node_id).collect()
    }

    #[test]
    fn a_removed_member_stays_until_the_latest_move_of_each_of_its_groups_has_finished() {
        let none = BTreeSet::new();
        let first = change(&cluster(5), &remove(&[1]), &none).unwrap().unwrap();
        assert_eq!(change(&first, &remove(&[1, 99]), &none), Ok(None));
        let second = change(&first, &remove(&[2]), &none).unwrap().unwrap();
        let outdated = first.groups().map(|(group, at)| (group, at.move_version)).collect();
        assert_eq!(ids(&settle(&second, &outdated).unwrap()), [1, 2, 3, 4, 5]);
        assert_eq!(ids(&finish_all(&second)), [3, 4, 5]);
    }

    #[test]
    fn a_new_node_at_a_members_address_takes_exactly_its_replicas() {
        let (map, new) = (cluster(5), Member { node_id: 9, ..member(2) });
        let request = ChangeRequest { add: vec![new], ..Default::default() };
        let next = change(&map, &request, &BTreeSet::new()).unwrap().unwrap();
        let held = map.groups().filter(|(_, at)| at.on(2).is_some()).count();
        assert_eq!(new_replicas(&map, &next).count(), held);
        for (group, replica) in new_replicas(&map, &next) {
            assert_eq!(
                (replica.node_id, next.placement(group).unwrap().leaving[0].node_id),
                (9, 2)
            );
        }
        assert_eq!(change(&next, &request, &BTreeSet::new()), Ok(None));
        assert_eq!(ids(&finish_all(&next)), [1, 3, 4, 5, 9]);
    }

    #[test]
    fn removing_a_node_that_is_still_joining_goes_back_to_the_replicas_that_have_the_data() {
        let map = cluster(3);
        let request = ChangeRequest { add: vec![member(4)], ..Default::default() };
        let joining = change(&map, &request, &BTreeSet::new()).unwrap().unwrap();
        let undone = change(&joining, &remove(&[4]), &[4].into()).unwrap().unwrap();
        for ((_, before), (_, after)) in map.groups().zip(finish_all(&undone).groups()) {
            assert!(before.replicas.iter().all(|replica| after.replicas.contains(replica)));
        }
    }

    #[test]
    fn a_change_that_could_not_finish_is_refused() {
        let refusal = |nodes, request, down: &[u64]| {
            change(&cluster(nodes), &request, &down.iter().copied().collect()).unwrap_err()
        };
        assert!(matches!(refusal(3, remove(&[1]), &[]), Error::TooFewNodes { nodes: 2, .. }));
        assert_eq!(refusal(4, remove(&[1]), &[2]), Error::DestinationDown("n2:1".into()));
        assert!(matches!(refusal(5, remove(&[1, 2]), &[1, 2]), Error::NoQuorum(_)));
        let single = ChangeRequest { replication: Some(1), ..Default::default() };
        assert!(matches!(refusal(3, single, &[1]), Error::WouldLoseQuorum(_)));
        let twins = vec![member(4), Member { node_id: 5, ..member(4) }];
        let twins = ChangeRequest { add: twins, ..remove(&[]) };
        assert_eq!(refusal(3, twins, &[]), Error::DuplicateAddress("n4:1".into()));
        let torn = ChangeRequest { add: vec![member(1)], ..remove(&[1]) };
        assert_eq!(refusal(4, torn, &[]), Error::DuplicateNode(1));
        let moved = ChangeRequest { add: vec![Member { node_id: 1, ..member(8) }], ..remove(&[]) };
        assert_eq!(refusal(3, moved, &[]), Error::KnownElsewhere("n1:1".into()));
    }

    #[test]
    fn members_can_swap_addresses_and_take_that_of_one_that_is_down() {
        let moved = |to: &[(u64, u64)], down: &[u64]| {
            let to = to.iter().map(|&(id, to)| (id, member(to).address)).collect();
            let map = relocate(&cluster(3), &to, &down.iter().copied().collect())?;
            Some(Vec::from_iter(map.members.into_iter().map(|member| member.address)).join(" "))
        };
        assert_eq!(moved(&[(1, 2), (2, 1)], &[]).unwrap(), "n2:1 n1:1 n3:1");
        assert_eq!(moved(&[(1, 3)], &[3]).unwrap(), "n3:1 n2:1 0000000000000003.invalid:1");
        assert_eq!((moved(&[(1, 3)], &[]), moved(&[(1, 1)], &[])), (None, None));
    }

    #[test]
    fn an_overdue_member_is_emptied_only_if_there_is_room_and_refilled_when_it_returns() {
        let (none, one) = (BTreeSet::new(), BTreeSet::from([1]));
        assert_eq!(rebuild(&cluster(3), &one, &none, &one), None);
        assert_eq!(rebuild(&cluster(4), &one, &none, &[1, 2].into()), None);
        let two = BTreeSet::from([1, 2]);
        assert_eq!(rebuild(&cluster(6), &two, &none, &two), None);
        let holds = |map: &ClusterMap| map.shards.iter().filter(|s| s.on(1).is_some()).count();
        let away = finish_all(&rebuild(&cluster(4), &one, &none, &one).unwrap());
        assert_eq!((away.members[0].state(), holds(&away)), (MemberState::Away, 0));
        assert_eq!(holds(&finish_all(&rebuild(&away, &none, &one, &none).unwrap())), 12);
    }
}
