//! Redis commands are strictly serializable, keep a pipeline's order, take effect once with the
//! reply of the run that did, and succeed once the faults are over.
//!
//! Clients play the nodes that Redis clients reach, with the shipped `dispatch`. [`logs`] works on
//! several keys at once. [`registers`] races commands with what a log cannot have: blind writes,
//! deletions, TTLs and flushes. [`claims`] catches a repeat that finds nothing left to write.
//! [`pairs`] overwrites keys of two shards in shared rounds. [`queues`] has clients that block.
//! [`events`] checks what keyspace notifications are made from.

mod blocked;
mod claims;
mod connection;
mod events;
mod lanes;
mod logs;
mod pairs;
mod queues;
mod registers;
mod value;

use std::cell::RefCell;
use std::rc::Rc;

use fastrand::Rng;
use ringkeep_node::core::{Core, Effects};
use ringkeep_proto::v1::{Outcome, operation, outcome};

use self::connection::Connection;
use self::lanes::Turn;
use self::pairs::Pairs;
use self::queues::Queues;
use self::registers::Registers;
use super::Feature;
use super::runtime::Runtimes;
use crate::history::appends::Appends;
use crate::sim::client::{Command, Phase, Scene, Seen};
use crate::sim::host::HandedOver;
use crate::sim::{Checked, Plan, Violation};

const NAMESPACE: &str = "redis";
/// Logs only grow, so a long run would take quadratic time.
const MAX_UNITS: usize = 1_500;

pub struct Redis {
    rng: Rng,
    connections_per_client: usize,
    runtimes: Runtimes,
    handed_over: Vec<HandedOver>,
    shared: Rc<RefCell<Shared>>,
}

/// What all connections have in common.
#[derive(Default)]
struct Shared {
    /// The highest of any node, so a leader's may be lower.
    feature_level: u32,
    cluster_time_us: u64,
    appends: Appends,
    registers: Registers,
    pairs: Pairs,
    queues: Queues,
    ended_units: Vec<(HandedOver, Outcome)>,
    /// Each way of appending has succeeded since the faults ended.
    has_recovered: bool,
    last_logs: Option<Vec<Vec<u16>>>,
    violation: Option<Violation>,
}

impl Redis {
    pub fn new(plan: &Plan, rng: &mut Rng) -> Self {
        Self {
            rng: rng.fork(),
            connections_per_client: plan.redis_connections_per_client,
            runtimes: Runtimes::new(plan.shards, rng.fork()),
            handed_over: Vec::new(),
            shared: Rc::default(),
        }
    }
}

impl Feature for Redis {
    fn act(&mut self, scene: &mut Scene, commands: &mut Vec<Command>) {
        if self.connections_per_client == 0 {
            return;
        }
        let is_quiet = self.runtimes.is_quiet();
        let runtime = self.runtimes.of(scene);
        let connect = || Connection::new(runtime.process.for_task(), self.shared.clone());
        while let Some(turn) = Turn::next(&mut self.handed_over, connect) {
            runtime.tasks.push(Box::pin(turn.run()));
        }
        let shared = self.shared.borrow();
        if scene.phase == Phase::Working && shared.appends.begun() < MAX_UNITS {
            // In bursts, which reach a leader together.
            let burst = if self.rng.u8(..5) == 0 { self.rng.usize(1..=4) } else { 0 };
            let workload = self.rng.u8(..if shared.feature_level < 2 { 9 } else { 13 });
            for _ in 0..burst.min(self.connections_per_client.saturating_sub(runtime.tasks.len())) {
                runtime.tasks.push(match workload {
                    0..4 => Box::pin(logs::work(connect())),
                    4..6 => Box::pin(registers::work(connect())),
                    6..8 => Box::pin(claims::work(connect())),
                    8 => Box::pin(pairs::work(connect())),
                    9 => Box::pin(events::work(connect())),
                    _ => Box::pin(queues::work(connect())),
                });
            }
        } else if scene.phase == Phase::Settling && is_quiet && shared.last_logs.is_none() {
            runtime.tasks.push(match shared.has_recovered {
                true if shared.feature_level >= 2 && !shared.queues.is_checked => {
                    Box::pin(queues::settle(connect()))
                }
                true => Box::pin(logs::read_last(connect())),
                false => Box::pin(logs::recover(connect())),
            });
        }
        drop(shared);
        runtime.act(scene, commands);
        let ended = std::mem::take(&mut self.shared.borrow_mut().ended_units);
        commands.extend(ended.into_iter().map(|ended| Command::EndUnit(ended.into())));
    }

    fn take_unit(&mut self, unit: &HandedOver) {
        self.handed_over.push(unit.clone());
    }

    fn observe(&mut self, scene: &mut Scene, seen: Seen) -> Checked {
        if let Seen::Outcome(call) = seen
            && let Some(operation::Kind::Unit(request)) = &call.operation.kind
            && let Some(outcome::Kind::Unit(response)) = &call.outcome.kind
            && !request.only_reads
        {
            scene.count(match response.is_logged {
                _ if response.body.is_empty() => "units_declined",
                true => "units_logged",
                false => "units_unlogged",
            });
        }
        self.runtimes.observe(scene, seen);
        self.shared.borrow_mut().violation.take().map_or(Ok(()), Err)
    }

    fn node_stepped(&mut self, _: u64, core: &Core, _: &Effects, ticked: bool) -> Checked {
        if ticked && self.connections_per_client > 0 {
            self.runtimes.node_ticked(core);
            let shared = &mut *self.shared.borrow_mut();
            shared.feature_level = shared.feature_level.max(core.feature_level());
            shared.cluster_time_us = core.cluster_time_us().unwrap_or(shared.cluster_time_us);
        }
        Ok(())
    }

    fn awaited(&self) -> Option<String> {
        let is_read = self.connections_per_client == 0 || self.shared.borrow().last_logs.is_some();
        let is_idle = self.handed_over.is_empty() && self.shared.borrow().ended_units.is_empty();
        (!is_read || !is_idle).then(|| "Redis commands succeed, and their logs are read".into())
    }

    fn finish(&mut self) -> Checked {
        let mut shared = self.shared.borrow_mut();
        shared.violation.take().map_or(Ok(()), Err)?;
        let Some(last) = &shared.last_logs else { return Ok(()) };
        let verdict = shared.appends.check(last).and_then(|()| shared.registers.check());
        verdict.map_err(|violation| format!("Redis: {violation}"))
    }
}
