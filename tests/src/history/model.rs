//! What one family of keys may do, written without any of the server's code.
//!
//! A key whose TTL may or may not have run out leaves two possible worlds, so the state is a set
//! of worlds, and an operation is legal if its outcome fits any. Once only worlds without the key
//! remain, it can never be seen again.

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use ringkeep_proto::v1::{condition::Test, operation::Kind, put_request::Expiry, *};

use super::Event;
use crate::workload::{FAMILY_KEYS, split_key};

#[derive(Clone)]
pub struct Family;

#[derive(Clone, Debug)]
pub struct CheckedEvent {
    pub event: Arc<Event>,
    /// The outcome is unknown, so the write may take effect at any later time, or never.
    pub unknown: bool,
    /// It is given an end, so "never" needs worlds of its own.
    pub may_be_lost: bool,
    pub expiry_may_be_late: bool,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct World {
    cells: [Option<Cell>; FAMILY_KEYS],
    /// Every later change must have a higher version.
    highest_version: u64,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
struct Cell {
    value: i64,
    /// `None` after a write with an unknown outcome, until it is seen.
    version: Option<u64>,
    /// The earliest and latest real time at which it expires.
    life: Option<(Duration, Duration)>,
}

/// How far from its TTL a key's life may be: twice a leader's skew bound, and the rate error.
pub fn tolerance(ttl: Duration) -> Duration {
    Duration::from_micros(2 * ringkeep_node::core::MAX_SKEW_US as u64) + ttl / 200
}

fn number(value: &[u8]) -> Option<i64> {
    str::from_utf8(value).ok()?.parse().ok()
}

impl porcupine_rs::Model for Family {
    type State = Vec<World>;
    type Op = CheckedEvent;
    type Metadata = ();

    fn init() -> Vec<World> {
        vec![World::default()]
    }

    fn step(before: &Vec<World>, step: &CheckedEvent) -> (bool, Vec<World>) {
        let Event { operation, outcome, called, returned, .. } = &*step.event;
        let returned = if step.unknown { Duration::MAX } else { *returned };
        let mut worlds = before.clone();
        for place in 0..FAMILY_KEYS {
            for i in (0..worlds.len()).rev() {
                let Some((earliest, latest)) = worlds[i].cells[place].as_ref().and_then(|c| c.life)
                else {
                    continue;
                };
                if returned >= earliest && *called <= latest {
                    worlds.push(worlds[i].clone());
                }
                if returned >= earliest {
                    worlds[i].cells[place] = None;
                }
            }
        }
        worlds.retain_mut(|world| {
            let mut run = Run { floor: world.highest_version, world, step, returned };
            run.operation(operation, (!step.unknown).then_some(outcome)).is_some()
        });
        if step.may_be_lost {
            worlds.extend_from_slice(before);
        }
        worlds.sort();
        worlds.dedup();
        (!worlds.is_empty(), worlds)
    }
}

/// One operation in one world. Each method returns `None` if what was seen does not fit.
struct Run<'a> {
    world: &'a mut World,
    step: &'a CheckedEvent,
    returned: Duration,
    floor: u64,
}

fn require(condition: bool) -> Option<()> {
    condition.then_some(())
}

/// The response within `seen`, if anything was seen.
fn response<T: TryFrom<Outcome>>(seen: Option<&Outcome>) -> Option<Option<T>> {
    seen.map(|outcome| T::try_from(outcome.clone())).transpose().ok()
}

impl Run<'_> {
    fn operation(&mut self, operation: &Operation, seen: Option<&Outcome>) -> Option<()> {
        let place = operation.key().map_or(0, |(_, key)| split_key(key).1);
        let old = self.world.cells[place].clone();
        match operation.kind.as_ref()? {
            Kind::Get(_) => {
                response::<GetResponse>(seen)?.map_or(Some(()), |r| self.shows(place, &r.record))
            }
            Kind::Put(put) => {
                let (seen, applied) =
                    (response::<PutResponse>(seen)?, self.meets(place, &put.condition));
                if let Some(seen) = &seen {
                    require(seen.applied == applied)?;
                    self.shows_previous(place, put.return_previous, &seen.previous)?;
                }
                let life = match put.expiry {
                    Some(Expiry::TtlMs(ms)) => Some(self.life(ms)),
                    Some(Expiry::KeepTtl(_)) => old.and_then(|old| old.life),
                    Some(Expiry::LeaseId(_)) | None => None,
                    Some(Expiry::DeadlineUs(_)) => unreachable!("the workload gives TTLs"),
                };
                let version = seen.map(|seen| seen.version);
                self.set_if(place, applied.then_some((number(&put.value)?, life)), version)
            }
            Kind::Delete(delete) => {
                if let Some(seen) = response::<DeleteResponse>(seen)? {
                    require(seen.deleted == old.is_some() && seen.found == old.is_some())?;
                    self.shows_previous(place, delete.return_previous, &seen.previous)?;
                }
                self.world.cells[place] = None;
                Some(())
            }
            Kind::Increment(add) => {
                let seen = response::<IncrementResponse>(seen)?;
                let (value, life) = match old {
                    Some(old) => (old.value + add.delta, old.life),
                    None => (add.delta, add.initial_ttl_ms.map(|ms| self.life(ms))),
                };
                require(seen.is_none_or(|seen| seen.value == value))?;
                self.set_if(place, Some((value, life)), seen.map(|seen| seen.version))
            }
            Kind::SetTtl(set) => {
                let seen = response::<SetTtlResponse>(seen)?;
                require(seen.is_none_or(|seen| seen.applied == old.is_some()))?;
                let new = old.map(|old| (old.value, set.ttl_ms.map(|ms| self.life(ms))));
                self.set_if(place, new, seen.map(|seen| seen.version))
            }
            Kind::Txn(txn) => {
                let seen = response::<TxnResponse>(seen)?;
                let holds =
                    txn.guards.iter().all(|g| self.meets(split_key(&g.key).1, &g.condition));
                let branch = if holds { &txn.success } else { &txn.failure };
                require(
                    seen.as_ref()
                        .is_none_or(|s| s.succeeded == holds && s.outcomes.len() == branch.len()),
                )?;
                let mut steps = branch.iter().enumerate();
                steps.try_for_each(|(i, step)| {
                    self.operation(step, seen.as_ref().map(|s| &s.outcomes[i]))
                })
            }
            Kind::ScanShard(_) => {
                let page = response::<ScanShardResponse>(seen)??;
                require(page.next_key.is_none() && page.items.is_sorted_by(|a, b| a.key < b.key))?;
                (0..FAMILY_KEYS).try_for_each(|place| {
                    let item = page.items.iter().find(|item| split_key(&item.key).1 == place);
                    self.shows(place, &item.and_then(|item| item.record.clone()))
                })
            }
            Kind::DeletePrefix(_) => {
                response::<DeletePrefixResponse>(seen)?;
                self.world.cells = Default::default();
                Some(())
            }
            _ => unreachable!("the workload has only operations on keys"),
        }
    }

    fn life(&self, ttl_ms: u64) -> (Duration, Duration) {
        let ttl = Duration::from_millis(ttl_ms);
        let earliest = (self.step.event.called + ttl).saturating_sub(tolerance(ttl));
        let latest = self.returned.saturating_add(ttl + tolerance(ttl));
        (earliest, if self.step.expiry_may_be_late { Duration::MAX } else { latest })
    }

    /// A condition names only versions that were seen before its call, which the model knows.
    fn meets(&self, place: usize, condition: &Option<Condition>) -> bool {
        let cell = self.world.cells[place].as_ref();
        let holds = |value: &Bytes| cell.is_some_and(|cell| Some(cell.value) == number(value));
        match condition.as_ref().and_then(|condition| condition.test.as_ref()) {
            None => true,
            Some(Test::Present(present)) => cell.is_some() == *present,
            Some(Test::Version(version)) => cell.map_or(Some(0), |c| c.version) == Some(*version),
            Some(Test::Value(value)) => holds(value),
        }
    }

    fn shows(&mut self, place: usize, record: &Option<Record>) -> Option<()> {
        let held =
            self.world.cells[place].as_ref().map(|cell| (Some(cell.value), cell.life.is_some()));
        require(held == record.as_ref().map(|r| (number(&r.value), r.ttl_ms.is_some())))?;
        self.has_version(place, record.as_ref().map_or(0, |record| record.version))
    }

    fn shows_previous(&mut self, place: usize, asked: bool, record: &Option<Record>) -> Option<()> {
        if asked { self.shows(place, record) } else { require(record.is_none()) }
    }

    fn has_version(&mut self, place: usize, version: u64) -> Option<()> {
        self.world.highest_version = self.world.highest_version.max(version);
        match &mut self.world.cells[place] {
            Some(cell) => require(*cell.version.get_or_insert(version) == version && version > 0),
            None => require(version == 0),
        }
    }

    /// Writes `new`, if any. Either way `version`, if seen, is the key's afterwards.
    fn set_if(
        &mut self,
        place: usize,
        new: Option<(i64, Option<(Duration, Duration)>)>,
        version: Option<u64>,
    ) -> Option<()> {
        if let Some((value, life)) = new {
            require(version.is_none_or(|version| version > self.floor))?;
            self.world.cells[place] = Some(Cell { value, version, life });
        }
        version.map_or(Some(()), |version| self.has_version(place, version))
    }
}
