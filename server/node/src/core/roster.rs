//! A group's voters and learners, and the one step that takes them nearer to its placement.
//!
//! A roster holds from when it is in a replica's log. A leader changes one voter at a time, and
//! only once the last roster and an entry of its own term are committed, so the majorities of any
//! two rosters in use overlap (Raft dissertation, 4.1). It never removes itself.

use raft::eraftpb::ConfState;
use ringkeep_cluster::{MAX_MEMBERS, MAX_REPLICATION};
use ringkeep_proto::v1::{Placement, Replica};

use super::message::MAX_NUMBER;
use crate::wire::{Roster, Seat};

/// Raft needs some voter, even in a new replica that knows of none yet.
const UNKNOWN_VOTER: u64 = MAX_NUMBER;

/// How a leader sees a replica.
#[derive(Clone, Copy, PartialEq, PartialOrd)]
pub enum Condition {
    Down,
    Behind,
    CaughtUp,
}

#[derive(Debug, PartialEq)]
pub enum Step {
    Log(Roster),
    /// Only the leader is left to go.
    HandOver,
    Wait,
}

impl From<&Replica> for Seat {
    fn from(&Replica { replica_id, node_id }: &Replica) -> Self {
        Self { replica_id, node_id }
    }
}

impl Roster {
    /// The roster that a group starts with, if `placement` is still its first.
    pub(super) fn first(placement: &Placement) -> Option<Self> {
        let count = placement.replicas.len() as u64;
        let is_first =
            placement.move_version == 0 && placement.all().all(|r| r.replica_id <= count);
        let mut voters: Vec<Seat> = placement.all().map(Seat::from).collect();
        voters.sort_by_key(|seat| seat.replica_id);
        is_first.then_some(Self { voters, ..Self::default() })
    }

    pub(super) fn seats(&self) -> impl Iterator<Item = &Seat> {
        self.voters.iter().chain(&self.learners)
    }

    pub(super) fn has_voter(&self, replica_id: u64) -> bool {
        self.voters.iter().any(|seat| seat.replica_id == replica_id)
    }

    pub(super) fn is_well_formed(&self) -> bool {
        let is_sound = |(i, seat): (usize, &Seat)| {
            (1..UNKNOWN_VOTER).contains(&seat.replica_id)
                && self.seats().take(i).all(|earlier| earlier.replica_id != seat.replica_id)
        };
        (1..=2 * MAX_REPLICATION as usize).contains(&self.voters.len())
            && self.learners.len() <= MAX_MEMBERS
            && self.seats().enumerate().all(is_sound)
    }

    /// As Raft must see it at the replica `own_id`, which it needs to find there.
    pub(super) fn conf_state(&self, own_id: u64) -> ConfState {
        let ids = |seats: &[Seat]| seats.iter().map(|seat| seat.replica_id).collect::<Vec<_>>();
        let (mut voters, mut learners) = (ids(&self.voters), ids(&self.learners));
        voters.extend(voters.is_empty().then_some(UNKNOWN_VOTER));
        learners.extend(self.seats().all(|seat| seat.replica_id != own_id).then_some(own_id));
        ConfState { voters, learners, ..Default::default() }
    }

    pub(super) fn fulfils(&self, placement: &Placement) -> bool {
        self.version == placement.move_version
            && self.learners.is_empty()
            && self.voters.len() == placement.replicas.len()
            && placement.replicas.iter().all(|replica| self.voters.contains(&replica.into()))
    }

    /// Learners are added only if `may_teach`.
    pub(super) fn step_toward(
        &self,
        placement: &Placement,
        leader_id: u64,
        may_teach: bool,
        condition: impl Fn(&Seat) -> Condition,
    ) -> Step {
        let wanted: Vec<Seat> = placement.replicas.iter().map(Seat::from).collect();
        let is_up = |seat: &Seat| condition(seat) > Condition::Down;
        // The version shuts out a leader whose map still has an earlier placement.
        let mut next = Self { version: placement.move_version, ..self.clone() };
        next.learners.retain(|seat| wanted.contains(seat));

        let ready = next.learners.iter().position(|seat| condition(seat) == Condition::CaughtUp);
        let unwanted = self.voters.iter().filter(|seat| !wanted.contains(seat));
        let leaver = unwanted.min_by_key(|seat| (seat.replica_id == leader_id, is_up(seat)));
        // A voter goes only after its successor has come, so the group can always lose one.
        match (leaver, ready) {
            (Some(leaver), _) if self.voters.len() > wanted.len() => {
                if leaver.replica_id == leader_id {
                    return Step::HandOver;
                }
                next.voters.retain(|seat| seat != leaver);
            }
            (_, Some(ready)) => next.voters.push(next.learners.remove(ready)),
            _ if may_teach => {
                let absent = wanted.iter().filter(|seat| self.seats().all(|own| own != *seat));
                next.learners.extend(absent.filter(|seat| is_up(seat)));
            }
            _ => {}
        }
        let has_majority = 2 * next.voters.iter().filter(|s| is_up(s)).count() > next.voters.len();
        let is_news = (&next.voters, &next.learners) != (&self.voters, &self.learners)
            || (next.fulfils(placement) && next != *self);
        if has_majority && is_news { Step::Log(next) } else { Step::Wait }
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
        let digits =
            |seats: &[Seat]| seats.iter().map(|s| s.replica_id.to_string()).collect::<String>();
        let condition = |seat: &Seat| match down.contains(&seat.replica_id) {
            true => Condition::Down,
            false => Condition::CaughtUp,
        };
        loop {
            match roster.step_toward(&to, leader, true, condition) {
                Step::Log(next) => {
                    shown.push(format!("{}+{}", digits(&next.voters), digits(&next.learners)));
                    roster = next;
                }
                Step::HandOver => {
                    leader = roster.voters.last().unwrap().replica_id;
                    shown.push(">".into());
                }
                Step::Wait if roster.fulfils(&to) => return shown.join(" "),
                Step::Wait => return shown.join(" ") + " stuck",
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
