//! What an application asks of its client's lease keeper and watch polls, and what it hears from
//! them.

use std::ops::Range;
use std::time::Duration;

use ringkeep_proto::v1::{Error, Filter, Operation, Outcome};
use ringkeep_routing::keeper::{self, Call, GrantRequest, Id};
use ringkeep_routing::watch::polls::Batch;

use super::{Caller, ClientEvent, DEFAULT_TIMEOUT};
use crate::history;
use crate::sim::host::{HandedOver, HostEvent, Input, Thread};
use crate::sim::{Event, Paths, Sim, ms};

/// A client's monotonic clock. It runs on through a pause.
#[derive(Clone, Copy)]
pub struct Clock {
    pub(super) drift_ppm: i64,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Phase {
    Working,
    /// It starts nothing.
    Resting,
    /// The faults and the writes are over, and it brings its locks and watches to an end.
    Settling,
    Closed,
}

#[derive(Debug)]
pub enum Command {
    Acquire(Id, GrantRequest),
    Release(Id),
    Watch {
        id: Id,
        filter: Filter,
        shards: Range<u32>,
        positions: Option<Vec<u64>>,
    },
    Read {
        id: Id,
        eager: bool,
    },
    Unwatch(Id),
    Call(Operation),
    CallShard(u32, Operation),
    /// Its outcome also comes as [`Seen::Answer`], with this number.
    Ask {
        number: u64,
        shard: u32,
        operation: Operation,
        timeout: Duration,
    },
    EndUnit(Box<(HandedOver, Outcome)>),
}

#[derive(Clone, Copy)]
pub enum Seen<'a> {
    Command(&'a Command),
    Event(Id, &'a keeper::Event),
    Batch(Id, &'a Result<Batch, Error>),
    /// Any call, the lease keeper's and the watch polls' included.
    Call(&'a Operation),
    /// Comes before the caller has it.
    Outcome(&'a history::Event),
    Answer(u64, &'a Outcome),
    /// The application has died or ended.
    Exit,
}

/// Where and when a feature acts or observes.
pub struct Scene<'a> {
    pub client: usize,
    pub clock: Clock,
    pub phase: Phase,
    /// Real time.
    pub now: Duration,
    paths: &'a mut Paths,
}

impl Clock {
    pub fn read(self, real: Duration) -> Duration {
        let real_us = real.as_micros() as i64;
        Duration::from_micros((real_us + real_us * self.drift_ppm / 1_000_000) as u64)
    }

    /// A real span, never 0, in which this clock advances by at least `span`.
    pub(super) fn real_span(self, span: Duration) -> Duration {
        let span_us = span.as_micros() as i64;
        Duration::from_micros((span_us * 1_000_000 / (1_000_000 + self.drift_ppm) + 2) as u64)
    }
}

impl Scene<'_> {
    pub fn count(&mut self, path: &'static str) {
        *self.paths.entry(path).or_default() += 1;
    }
}

impl Sim {
    pub(in crate::sim) fn schedule_act(&mut self, index: usize) {
        // The short pauses fall within a call's round trip.
        let round_trip = 4 * self.plan.latency + self.plan.sync_time;
        let longest = if self.chance(25) { round_trip } else { ms(60) };
        let pause = self.between(Duration::from_micros(1), longest);
        self.after(pause, Event::Client(index, ClientEvent::Act));
    }

    pub(super) fn act(&mut self, index: usize) {
        let (clock, phase) = (self.clients[index].clock, self.clients[index].phase);
        let mut scene =
            Scene { client: index, clock, phase, now: self.now, paths: &mut self.paths };
        let mut commands = Vec::new();
        match phase {
            Phase::Closed => return,
            Phase::Resting => {}
            _ => self.features.iter_mut().for_each(|f| f.act(&mut scene, &mut commands)),
        }
        if !commands.is_empty() {
            self.command(index, commands);
        }
        self.schedule_act(index);
    }

    pub(in crate::sim) fn command(
        &mut self,
        index: usize,
        commands: impl IntoIterator<Item = Command>,
    ) {
        for command in commands {
            if !matches!(command, Command::Call(_) | Command::CallShard(..) | Command::Ask { .. }) {
                self.note(|| format!("client {index} asks {command:?}"));
            }
            self.show(index, Seen::Command(&command));
            let client = &mut self.clients[index];
            let now = client.clock.read(self.now);
            match command {
                Command::Acquire(id, request) => client.keeper.acquire(now, id, request),
                Command::Release(id) => client.keeper.release(now, id, true),
                Command::Watch { id, filter, shards, positions } => {
                    client.polls.open(id, filter, shards, positions, DEFAULT_TIMEOUT);
                }
                Command::Read { id, eager } => client.polls.read(now, id, eager),
                Command::Unwatch(id) => client.polls.close(id),
                Command::CallShard(shard, operation) => {
                    let call = Call { tag: (), operation, shard, timeout: DEFAULT_TIMEOUT };
                    self.start_call(index, call, |()| Caller::Application);
                }
                Command::Ask { number, shard, operation, timeout } => {
                    let call = Call { tag: number, operation, shard, timeout };
                    self.start_call(index, call, Caller::Asker);
                }
                Command::EndUnit(ended) => {
                    let (HandedOver { host, run, unit }, outcome) = *ended;
                    let report = Thread::Report(Input::UnitEnded((unit, outcome).into()));
                    self.after(Duration::ZERO, Event::Host(host, HostEvent::Thread(run, report)));
                }
                Command::Call(call) => {
                    self.route(index, call, DEFAULT_TIMEOUT, Caller::Application)
                }
            }
        }
        self.step(index);
    }

    /// Delivers events, and hands calls to the router. Returns when to poll again.
    pub(super) fn poll_background(&mut self, index: usize, now: Duration) -> Option<Duration> {
        let client = &mut self.clients[index];
        let polls = if client.phase == Phase::Closed {
            client.keeper.close();
            Default::default()
        } else {
            client.polls.poll(now)
        };
        let keeper = client.keeper.poll(now);
        let is_scripted = self.plan.clients == 0;
        for (id, event) in keeper.events {
            self.note(|| format!("client {index} hears of request {id}: {event:?}"));
            self.show(index, Seen::Event(id, &event));
            self.clients[index].events.extend(is_scripted.then_some((id, self.now, event)));
        }
        for (id, batch) in polls.batches {
            self.note(|| format!("client {index} hears of watch {id}: {batch:?}"));
            self.show(index, Seen::Batch(id, &batch));
            self.clients[index].batches.extend(is_scripted.then_some((id, batch)));
        }
        keeper.calls.into_iter().for_each(|call| self.start_call(index, call, Caller::LeaseKeeper));
        polls.calls.into_iter().for_each(|call| self.start_call(index, call, Caller::WatchPolls));
        keeper.wake_at.into_iter().chain(polls.wake_at).min()
    }

    pub(super) fn show(&mut self, index: usize, seen: Seen) {
        let (clock, phase) = (self.clients[index].clock, self.clients[index].phase);
        let mut scene =
            Scene { client: index, clock, phase, now: self.now, paths: &mut self.paths };
        for feature in &mut self.features {
            if let Err(violation) = feature.observe(&mut scene, seen) {
                self.violation.get_or_insert(violation);
            }
        }
    }
}
