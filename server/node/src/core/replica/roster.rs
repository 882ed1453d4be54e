//! A group's voters and learners, and the one step that takes them nearer to its placement.
//!
//! A roster holds from when it is in a replica's log. A leader changes one voter at a time, and
//! only once the last roster and an entry of its own term are committed, so the majorities of any
//! two rosters in use overlap (Raft dissertation, 4.1). It never removes itself.
//!
//! A voter is not sent the roster that removes it. If it alone had that entry when the leader died,
//! it would not stand, and would refuse its vote to the others, who still need it (4.2.2).

use raft::eraftpb::ConfState;
use ringkeep_cluster::{MAX_MEMBERS, MAX_REPLICATION};
use ringkeep_proto::v1::{Placement, Replica};

use super::message::MAX_NUMBER;
use crate::wire::{ReplicaRef, Roster};

/// Raft needs some voter, even in a new replica that knows of none yet.
const UNKNOWN_VOTER: u64 = MAX_NUMBER;

/// How a leader sees a replica.
#[derive(Clone, Copy, PartialEq, PartialOrd)]
pub enum Condition {
    /// Its node has asked to be replaced, and waits to be dropped.
    Damaged,
    Down,
    Behind,
    CaughtUp,
}

#[derive(Debug, PartialEq)]
pub enum MoveAction {
    Log(Roster),
    /// Only the leader is left to go.
    HandOver,
    Wait,
}

impl From<&Replica> for ReplicaRef {
    fn from(&Replica { replica_id, node_id }: &Replica) -> Self {
        Self { replica_id, node_id }
    }
}

impl Roster {
    /// The roster that a group starts with, if `placement` is still its first.
    pub(in crate::core) fn first(placement: &Placement) -> Option<Self> {
        let count = placement.replicas.len() as u64;
        let is_first =
            placement.move_version == 0 && placement.all().all(|r| r.replica_id <= count);
        let mut voters: Vec<ReplicaRef> = placement.all().map(ReplicaRef::from).collect();
        voters.sort_by_key(|replica| replica.replica_id);
        is_first.then_some(Self { voters, ..Self::default() })
    }

    pub(in crate::core) fn replicas(&self) -> impl Iterator<Item = &ReplicaRef> {
        self.voters.iter().chain(&self.learners)
    }

    pub(in crate::core) fn has_voter(&self, replica_id: u64) -> bool {
        self.voters.iter().any(|replica| replica.replica_id == replica_id)
    }

    pub(in crate::core) fn is_well_formed(&self) -> bool {
        let is_sound = |(i, replica): (usize, &ReplicaRef)| {
            (1..UNKNOWN_VOTER).contains(&replica.replica_id)
                && self.replicas().take(i).all(|earlier| earlier.replica_id != replica.replica_id)
        };
        (1..=2 * MAX_REPLICATION as usize).contains(&self.voters.len())
            && self.learners.len() <= MAX_MEMBERS
            && self.replicas().enumerate().all(is_sound)
    }

    /// As Raft must see it at the replica `own_id`, which it needs to find there.
    pub(in crate::core) fn conf_state(&self, own_id: u64) -> ConfState {
        let ids = |replicas: &[ReplicaRef]| {
            replicas.iter().map(|replica| replica.replica_id).collect::<Vec<_>>()
        };
        let (mut voters, mut learners) = (ids(&self.voters), ids(&self.learners));
        voters.extend(voters.is_empty().then_some(UNKNOWN_VOTER));
        learners
            .extend(self.replicas().all(|replica| replica.replica_id != own_id).then_some(own_id));
        ConfState { voters, learners, ..Default::default() }
    }

    pub(in crate::core) fn fulfils(&self, placement: &Placement) -> bool {
        self.version == placement.move_version
            && self.learners.is_empty()
            && self.voters.len() == placement.replicas.len()
            && placement.replicas.iter().all(|replica| self.voters.contains(&replica.into()))
    }

    /// Learners are added only if `may_add_learner`.
    pub(in crate::core) fn step_toward(
        &self,
        placement: &Placement,
        leader_id: u64,
        may_add_learner: bool,
        condition: impl Fn(&ReplicaRef) -> Condition,
    ) -> MoveAction {
        let wanted: Vec<ReplicaRef> = placement.replicas.iter().map(ReplicaRef::from).collect();
        let is_up = |replica: &ReplicaRef| condition(replica) > Condition::Down;
        // The version shuts out a leader whose map still has an earlier placement.
        let mut next = Self { version: placement.move_version, ..self.clone() };
        next.learners.retain(|replica| wanted.contains(replica));

        let ready =
            next.learners.iter().position(|replica| condition(replica) == Condition::CaughtUp);
        let unwanted = self.voters.iter().filter(|replica| !wanted.contains(replica));
        let leaver =
            unwanted.min_by_key(|replica| (replica.replica_id == leader_id, is_up(replica)));
        let is_damaged = |replica: &ReplicaRef| {
            !wanted.contains(replica) && condition(replica) == Condition::Damaged
        };
        let damaged = self.voters.iter().find(|replica| is_damaged(replica));
        // Any other voter goes only after its successor has come, so the group can always lose one.
        match (leaver, ready) {
            _ if damaged.is_some() => next.voters.retain(|replica| Some(replica) != damaged),
            (Some(leaver), _) if self.voters.len() > wanted.len() => {
                if leaver.replica_id == leader_id {
                    return MoveAction::HandOver;
                }
                next.voters.retain(|replica| replica != leaver);
            }
            (_, Some(ready)) => next.voters.push(next.learners.remove(ready)),
            _ if may_add_learner => {
                let absent =
                    wanted.iter().filter(|replica| self.replicas().all(|own| own != *replica));
                next.learners.extend(absent.filter(|replica| is_up(replica)));
            }
            _ => {}
        }
        let has_majority = 2 * next.voters.iter().filter(|s| is_up(s)).count() > next.voters.len();
        // A damaged node waits for a roster of this version, even if it was in none before.
        let is_awaited = placement.leaving.iter().any(|replica| is_damaged(&replica.into()));
        let is_changed = (&next.voters, &next.learners) != (&self.voters, &self.learners)
            || (next != *self && (next.fulfils(placement) || is_awaited));
        if has_majority && is_changed { MoveAction::Log(next) } else { MoveAction::Wait }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn placement(ids: &str, move_version: u64) -> Placement {
        let replica = |id: u8| Replica { replica_id: (id - b'0').into(), node_id: id.into() };
        Placement { replicas: ids.bytes().map(replica).collect(), leaving: vec![], move_version }
    }

    /// Each roster on the way, as "voters+learners", and ">" where the lead passes.
    fn walk(from: &str, to: &str, down: &[u64]) -> String {
        let (mut roster, to) = (Roster::first(&placement(from, 0)).unwrap(), placement(to, 2));
        let (mut leader, mut shown) = (1, Vec::new());
        let digits = |replicas: &[ReplicaRef]| {
            replicas.iter().map(|s| s.replica_id.to_string()).collect::<String>()
        };
        let condition = |replica: &ReplicaRef| match down.contains(&replica.replica_id) {
            true => Condition::Down,
            false => Condition::CaughtUp,
        };
        loop {
            match roster.step_toward(&to, leader, true, condition) {
                MoveAction::Log(next) => {
                    shown.push(format!("{}+{}", digits(&next.voters), digits(&next.learners)));
                    roster = next;
                }
                MoveAction::HandOver => {
                    leader = roster.voters.last().unwrap().replica_id;
                    shown.push(">".into());
                }
                MoveAction::Wait if roster.fulfils(&to) => return shown.join(" "),
                MoveAction::Wait => return shown.join(" ") + " stuck",
            }
        }
    }

    #[test]
    fn a_replica_learns_then_votes_and_the_leader_goes_last() {
        assert_eq!(walk("123", "124", &[]), "123+4 1234+ 124+");
        assert_eq!(walk("123", "124", &[3]), "123+4 1234+ 124+");
        assert_eq!(walk("123", "456", &[]), "123+456 1234+56 134+56 1345+6 145+6 1456+ > 456+");
        assert_eq!(walk("1", "123", &[]), "1+23 12+3 123+");
        assert_eq!(walk("123", "3", &[]), "13+ > 3+");
        assert_eq!(walk("123", "123", &[]), "123+");
        assert_eq!(walk("123", "124", &[4]), " stuck");
        assert_eq!(walk("12345", "145", &[4, 5]), " stuck");
    }
}
