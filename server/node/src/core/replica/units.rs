//! A leader's queue of forwarded Redis commands that may write.
//!
//! A unit waits while an earlier one's effects on its keys are in flight. All that then wait run
//! back to back, and their effects share an entry. So a hot key has one queue in the whole cluster,
//! and takes many commands in each round of replication.
//!
//! Other writes are not tracked, and may make a unit's effects stale. It then runs again. One that
//! keeps losing gets the shard to itself for one round, so none starves.
//!
//! A unit that spans shards is handed over to the node, as a [`SpanningUnit`]. A repeat never is: its
//! entry either finds the first attempt's outcome, or shuts that attempt out.

use std::collections::{BTreeMap, VecDeque};

use ringkeep_commands::draft::Key;
use ringkeep_commands::leader::Forwarded;
use ringkeep_proto::internal::{UnitRequest, UnitResponse};
use ringkeep_proto::slot::shard_of;
use ringkeep_proto::v1::{Error, ErrorCode, Operation, Outcome, WriteId};
use ringkeep_shard::{UnitEffects, Write};
use smallvec::SmallVec;

use super::Replica;
use super::election::Lead;
use super::writes::WRITE_OVERHEAD_BYTES;
use crate::core::SpanningUnit;
use crate::core::apply::units::{Batch, Decision, Unit};
use crate::core::env::{Caller, Env};

const MAX_BATCH_UNITS: usize = 256;
/// Of the requests that one shard has taken and not answered. One more is refused as busy.
const MAX_QUEUED_BYTES: usize = 16 << 20;
/// After so many, a unit is run with no other write ahead of it.
const MAX_SETBACKS: u32 = 3;

#[derive(Default)]
pub struct Units {
    ready: VecDeque<Unit>,
    /// By the hash of a key that effects in flight write.
    busy: BTreeMap<u32, Busy>,
    /// By their callers' numbers, each with the keys that it keeps busy.
    proposed: BTreeMap<u64, (Unit, SmallVec<[u32; 2]>)>,
    bytes: usize,
    /// A batch is with the shard state. One runs at a time.
    is_running: bool,
    /// Other writes are held back, and the next batch runs once this entry is applied.
    alone_after: Option<u64>,
}

#[derive(Default)]
struct Busy {
    writers: u32,
    waiting: Vec<Unit>,
}

impl Units {
    pub fn holds_other_writes(&self) -> bool {
        self.alone_after.is_some()
    }

    /// Those that are proposed or running are answered by whoever has their callers.
    pub fn abandon(self, refusal: &Error, env: &mut Env) {
        let waiting = self.busy.into_values().flat_map(|busy| busy.waiting);
        for unit in waiting.chain(self.ready) {
            env.reply(unit.caller, refusal.clone());
        }
    }

    /// Takes ready units whose keys are free, and has the others wait.
    fn take_batch(&mut self) -> Vec<Unit> {
        let mut batch = Vec::new();
        while batch.len() < MAX_BATCH_UNITS
            && let Some(mut unit) = self.ready.pop_front()
        {
            let busy = unit
                .commands
                .keys()
                .map(|key| Key::hash_of(key))
                .find(|key| self.busy.contains_key(key));
            match busy.filter(|_| unit.setbacks < MAX_SETBACKS) {
                Some(key) => {
                    let earlier = unit.awaited.replace(key);
                    unit.setbacks += u32::from(earlier.is_some_and(|earlier| earlier != key));
                    self.busy.entry(key).or_default().waiting.push(unit);
                }
                None => batch.push(unit),
            }
        }
        batch
    }

    /// They go ahead of later arrivals.
    fn put_back(&mut self, units: impl DoubleEndedIterator<Item = Unit>) {
        units.rev().for_each(|unit| self.ready.push_front(unit));
    }

    fn release(&mut self, key: u32) {
        let busy = self.busy.get_mut(&key).expect("a proposed unit keeps its keys busy");
        busy.writers -= 1;
        if busy.writers == 0
            && let Some(Busy { waiting, .. }) = self.busy.remove(&key)
        {
            self.put_back(waiting.into_iter());
        }
    }

    fn answer(&mut self, group: u32, unit: Unit, outcome: Outcome, env: &mut Env) {
        self.bytes -= unit.request.body.len();
        env.count_call(group, unit.caller, &unit.request.into(), &outcome);
        env.reply(unit.caller, outcome);
    }
}

impl Replica {
    pub fn take_unit(
        &mut self,
        caller: Caller,
        id: WriteId,
        request: UnitRequest,
        env: &mut Env,
    ) -> Result<(), Error> {
        let Some(lead) = &mut self.lead else { return Err(self.not_leader()) };
        if lead.units.bytes >= MAX_QUEUED_BYTES {
            env.count("busy_refusals");
            let message = "commands arrive faster than the shard runs them; slow down";
            return Err(Error::new(ErrorCode::Busy, message));
        }
        let (commands, shards) = (Forwarded::decode(&request), env.map.shard_count());
        if !request.is_repeat && commands.keys().any(|key| shard_of(key, shards) != self.group) {
            env.effects.units.push(SpanningUnit { shard: self.group, id, request, caller });
            return Ok(());
        }
        lead.units.bytes += request.body.len();
        lead.units.ready.push_back(Unit {
            caller,
            id,
            request,
            commands,
            setbacks: 0,
            awaited: None,
        });
        Ok(())
    }

    /// A new leader's state lacks what earlier ones committed, until it has caught up.
    pub(super) fn can_run_units(&self) -> bool {
        self.lead.as_ref().is_some_and(|lead| {
            let Units { ready, is_running, alone_after, .. } = &lead.units;
            !ready.is_empty() && !is_running && *alone_after <= Some(self.applier.seen.index)
        }) && self.is_caught_up_leader()
    }

    pub(super) fn run_units(&mut self, env: &mut Env) {
        let can_run = self.can_run_units();
        let Some(lead) = self.lead.as_mut().filter(|_| can_run) else { return };
        let units = lead.units.take_batch();
        let is_starving = units.iter().any(|unit| unit.setbacks >= MAX_SETBACKS);
        if is_starving
            && lead.units.alone_after.is_none()
            && self.raw.raft.lead_transferee.is_none()
        {
            lead.units.put_back(units.into_iter());
            return self.hold_other_writes(env);
        }
        if units.is_empty() {
            return;
        }
        // Their effects are not known yet, and are usually about as large.
        let bytes: usize = units.iter().map(|unit| unit.request.body.len()).sum();
        let room = self.check_room(bytes + (units.len() - 1) * WRITE_OVERHEAD_BYTES, false, env);
        let (log, term) = (&self.raw.raft.raft_log, self.raw.raft.term);
        let Some(Lead { units: queue, reads, .. }) = &mut self.lead else { return };
        if let Err(refusal) = room {
            queue.alone_after = None;
            for unit in units {
                queue.bytes -= unit.request.body.len();
                env.reply(unit.caller, refusal.clone());
            }
            return;
        }
        queue.is_running = true;
        self.applier.run_units(Batch {
            term,
            units,
            time_us: env.cluster_time_us().expect("a leader knows cluster time"),
            may_read: reads.may_skip_round(env.now.mono) && self.applier.has_queued(log.committed),
            max_bytes: env.config.entry_bytes / 2,
            decisions: Vec::new(),
        });
    }

    /// What is queued goes first, so that the batch will part no effects that follow others.
    fn hold_other_writes(&mut self, env: &mut Env) {
        env.count("units_run_alone");
        while self.can_propose() {
            self.propose(Default::default(), env);
        }
        let lead = self.lead.as_mut().expect("it runs units");
        assert!(!lead.writes.has_queued(), "a leader that is not handing over proposes all");
        lead.units.alone_after = Some(self.raw.raft.raft_log.last_index());
    }

    pub(super) fn units_ran(&mut self, batch: Batch, env: &mut Env) {
        let is_own = batch.term == self.raw.raft.term;
        let Some(lead) = self.lead.as_mut().filter(|_| is_own) else {
            return batch
                .units
                .into_iter()
                .for_each(|unit| env.reply(unit.caller, self.not_leader()));
        };
        let queue = &mut lead.units;
        assert!(queue.is_running && !batch.decisions.is_empty(), "a batch decides some unit");
        if batch.decisions.iter().any(|d| matches!(d, Decision::Log(_, unit) if unit.follows > 0)) {
            env.count("units_following");
        }
        let (mut units, mut logged) = (batch.units.into_iter(), 0);
        for (decision, unit) in batch.decisions.into_iter().zip(&mut units) {
            let (transaction, effects) = match decision {
                Decision::Log(transaction, effects) => (transaction, effects),
                Decision::HandOver => {
                    let Unit { id, request, caller, .. } = unit;
                    queue.bytes -= request.body.len();
                    env.effects.units.push(SpanningUnit { shard: self.group, id, request, caller });
                    continue;
                }
                Decision::Reply(body) => {
                    lead.reads.want_lease();
                    let response = UnitResponse { body, is_logged: false };
                    queue.answer(self.group, unit, response.into(), env);
                    continue;
                }
            };
            if transaction.success.is_empty() {
                lead.reads.want_lease();
            }
            let written = transaction.operations().filter_map(Operation::key);
            let keys: SmallVec<_> = written.map(|(_, key)| Key::hash_of(key)).collect();
            keys.iter().for_each(|&key| queue.busy.entry(key).or_default().writers += 1);
            let number = env.new_unit_number();
            let write = Write {
                id: Some(unit.id),
                operation: Some(transaction.into()),
                unit: Some(effects),
            };
            lead.writes.push(Caller { unit: number, ..unit.caller }, write, env);
            queue.proposed.insert(number, (unit, keys));
            logged += 1;
        }
        queue.put_back(units);
        queue.is_running = false;
        if queue.alone_after.take().is_some() {
            lead.writes.move_to_front(logged);
        }
    }

    /// Takes the outcome of a unit's effects. Gives any other back, as it does those of an earlier term.
    pub(super) fn unit_applied(
        &mut self,
        number: u64,
        outcome: Outcome,
        env: &mut Env,
    ) -> Option<Outcome> {
        let Some(Lead { units: queue, .. }) = self.lead.as_mut().filter(|_| number != 0) else {
            return Some(outcome);
        };
        let Some((mut unit, keys)) = queue.proposed.remove(&number) else { return Some(outcome) };
        keys.into_iter().for_each(|key| queue.release(key));
        if UnitEffects::were_stale(&outcome) {
            env.count("units_run_again");
            unit.setbacks += 1;
            queue.ready.push_front(unit);
        } else {
            queue.answer(self.group, unit, outcome, env);
        }
        None
    }
}
