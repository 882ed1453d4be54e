//! A machine: its clocks and disks, and the node's process with the driver's and workers' parts.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use fastrand::Rng;
use ringkeep_node::core::{
    Config, ConnectionId, Core, Done, Effects, Job, LogWrite, Now, SpanningUnit, Storage, TICK,
    TrafficClass, write_log,
};
use ringkeep_node::wire::PeerBatch;
use ringkeep_proto::v1::{CallBatch, Member, Outcome, ReplyBatch};
use ringkeep_storage::sim::{Fault, MemoryEngine, Power, SimDisk};
use ringkeep_storage::{Cache, Disk, Engine, Log, Volume};

use super::healing::Healing;
use super::network::End;
use super::trace::describe_batch;
use super::{Checked, Event, Plan, Sim, ms};

/// Real time 0, in Unix microseconds.
const EPOCH_US: i64 = 1_800_000_000_000_000;
const SEAL_AFTER: Duration = Duration::from_millis(20);

pub struct Host {
    pub node_id: u64,
    /// Its address changes with this.
    pub port: u16,
    pub healing: Healing,
    pub power: Arc<Power>,
    pub log: Arc<SimDisk>,
    pub spool: Arc<SimDisk>,
    pub engine: Arc<MemoryEngine>,
    pub drift_ppm: i64,
    /// Added to its monotonic clock, so that a scenario need not wait for hours of drift.
    pub gained_us: i64,
    pub wall_error_us: i64,
    pub paused_until: Duration,
    pub slow_disk_until: Duration,
    /// Disk calls that start before then end then.
    pub stalled_disk_until: Duration,
    /// Likewise for the engine alone.
    pub stalled_engine_until: Duration,
    /// By another program, so that the node may run out of room.
    is_disk_filled: bool,
    /// Of the release that it starts next.
    pub feature_level: u32,
    pub held_feature_level: Option<u32>,
    pub process: Option<Process>,
    /// Counts starts, so that what a dead process had begun is ignored.
    pub run: u64,
}

pub struct Process {
    pub core: Core,
    pub log: Log,
    storage: Storage,
    inbox: Vec<Input>,
    wake_scheduled: bool,
    log_queue: Vec<LogWrite>,
    syncing: bool,
    /// Of the log.
    pub syncs: u64,
    engine_queue: VecDeque<Job>,
}

pub enum Input {
    Tick,
    /// The simulator has called the core itself, as the admin service does.
    Visit,
    Peer(PeerBatch),
    HungUp(u64),
    Calls(ConnectionId, CallBatch),
    Closed(ConnectionId),
    Synced(u64),
    Done(Done),
    UnitEnded(Box<(SpanningUnit, Outcome)>),
}

/// Commands that a core has left to its node's Redis port, which a client plays.
#[derive(Clone, Debug)]
pub struct HandedOver {
    pub host: usize,
    pub run: u64,
    pub unit: SpanningUnit,
}

pub enum HostEvent {
    Start,
    Heal,
    Receive(Input),
    /// A step of one of the threads of that run.
    Thread(u64, Thread),
}

pub enum Thread {
    Timer,
    Driver,
    Log,
    /// Seals the log if that is still its next frame.
    Seal(u64),
    Engine,
    Pool(Job),
    /// Hands a result to the driver.
    Report(Input),
}

impl Host {
    /// A node's id is its host's index, and this for each node that the host has had.
    pub const IDS_PER_LIFE: u64 = 0x100;

    pub fn new(index: usize, plan: &Plan, rng: &mut Rng) -> Self {
        let power = Power::new(rng.u64(..));
        let log = SimDisk::new(&power);
        Log::create(log.clone(), plan.config.segment_bytes).expect("no fault is armed yet");
        power.set_disk_bytes(plan.disk_bytes.unwrap_or(Volume::UNLIMITED.total_bytes));
        let wrong = plan.wrong_wall.filter(|&(host, _)| host == index);
        Self {
            node_id: Self::IDS_PER_LIFE + index as u64,
            port: 7400,
            healing: Healing::Nothing,
            spool: SimDisk::new(&power),
            engine: MemoryEngine::new(&power),
            power,
            log,
            drift_ppm: [-plan.drift_ppm, plan.drift_ppm][rng.usize(..2)],
            gained_us: 0,
            wall_error_us: wrong.map_or(0, |(_, error)| error) + rng.i64(-20_000..20_000),
            paused_until: Duration::ZERO,
            slow_disk_until: Duration::ZERO,
            stalled_disk_until: Duration::ZERO,
            stalled_engine_until: Duration::ZERO,
            is_disk_filled: false,
            feature_level: plan.config.feature_level,
            held_feature_level: plan.upgrade_at.filter(|_| index == 0).map(|_| 1),
            process: None,
            run: 0,
        }
    }

    /// A new machine in the old one's place.
    pub fn wipe(&mut self, plan: &Plan, rng: &mut Rng) {
        let fresh = Self::new(usize::MAX / 2, plan, rng);
        let node_id = self.node_id.wrapping_add(Self::IDS_PER_LIFE);
        *self =
            Self { node_id, port: self.port, healing: Healing::Joining, run: self.run, ..fresh };
    }

    /// Leaves it this much more, unless it had less.
    pub fn fill_disk(&mut self, left_bytes: u64) {
        let left_bytes = left_bytes.min(self.power.volume().free_bytes);
        self.power.set_disk_bytes(self.power.used_bytes() + left_bytes);
        self.is_disk_filled = true;
    }

    pub fn free_disk(&mut self, plan: &Plan) {
        self.power.set_disk_bytes(plan.disk_bytes.unwrap_or(Volume::UNLIMITED.total_bytes));
        self.is_disk_filled = false;
    }

    /// A node must never fill its own disk. If another program has, its next write fails.
    fn check_disk(&self) -> Checked {
        match self.power.volume().free_bytes {
            1.. => {}
            0 if self.is_disk_filled => self.power.fail_after(0, Fault::DiskFull),
            0 => {
                let [log, spool] = [&self.log, &self.spool].map(|disk| disk.file_bytes().ok());
                let node = self.describe();
                return Err(format!(
                    "a node has filled its disk: log {log:?}, spool {spool:?}, {node}"
                ));
            }
        }
        Ok(())
    }

    pub fn address(&self) -> String {
        format!("node{}:{}", self.node_id % Self::IDS_PER_LIFE, self.port)
    }

    pub fn member(&self) -> Member {
        Member { node_id: self.node_id, address: self.address(), weight: 1, ..Default::default() }
    }

    pub fn core(&self) -> Option<&Core> {
        self.process.as_ref().map(|process| &process.core)
    }

    pub fn clocks(&self, real: Duration) -> Now {
        let real_us = real.as_micros() as i64;
        let mono_us = real_us
            + real_us * self.drift_ppm / 1_000_000
            + self.gained_us
            + (self.node_id % 7) as i64 * 1_000_000_000;
        Now {
            mono: Duration::from_micros(mono_us as u64),
            wall_us: (EPOCH_US + real_us + self.wall_error_us) as u64,
        }
    }

    pub fn describe(&self) -> String {
        let Some(core) = self.core() else { return format!("node {:x} is down", self.node_id) };
        let replicas = core.replicas().map(|r| {
            let (commit, applied, role) =
                (r.commit_index, r.applied_index, if r.voter { "of" } else { "beside" });
            format!(
                " [g{} r{} {role} {} t{} led by {:x} c{commit} a{applied}]",
                r.group, r.replica_id, r.voters, r.term, r.leader_node_id
            )
        });
        let (time, usage, disk) = (core.cluster_time_us(), core.usage(), core.disk_status());
        let space = [disk.data_bytes, disk.store_limit_bytes, disk.used_bytes];
        format!(
            "node {:x}: map {:?}, time {time:?}, {usage:?}, data, limit and files {space:?},{}",
            self.node_id,
            core.map().map(|map| map.version),
            replicas.collect::<String>()
        )
    }

    /// What `DataDir::open` and the server do at a start.
    fn open(&self, plan: &Plan, seed: u64, now: Now) -> Result<Process, ringkeep_node::Error> {
        self.spool.list()?.iter().try_for_each(|name| self.spool.remove(name))?;
        self.engine.sync()?;
        let cache = Cache::new(plan.cache_bytes, seed);
        let storage = Storage { engine: self.engine.clone(), cache, spool: self.spool.clone() };
        let Self { node_id, feature_level, held_feature_level, .. } = *self;
        let config = Config {
            node_id,
            address: self.address(),
            seed,
            feature_level,
            held_feature_level,
            ..plan.config.clone()
        };
        let (core, log) = Core::open(config, storage.clone(), self.log.clone(), now)?;
        Ok(Process {
            core,
            log,
            storage,
            inbox: Vec::new(),
            wake_scheduled: false,
            log_queue: Vec::new(),
            syncing: false,
            syncs: 0,
            engine_queue: VecDeque::new(),
        })
    }
}

impl Sim {
    pub(super) fn host_event(&mut self, index: usize, event: HostEvent) -> Checked {
        let host = &self.hosts[index];
        let result = match event {
            HostEvent::Start if host.process.is_none() => self.start(index),
            HostEvent::Heal => {
                self.heal(index);
                Ok(())
            }
            HostEvent::Receive(input) if host.process.is_some() => {
                self.receive(index, input);
                Ok(())
            }
            HostEvent::Thread(run, thread) if run == host.run && host.process.is_some() => {
                let uses_engine = match &thread {
                    Thread::Pool(job) => job.runs_shard(),
                    other => matches!(other, Thread::Engine),
                };
                let stalled_until =
                    if uses_engine { host.stalled_engine_until } else { Duration::ZERO };
                match host
                    .paused_until
                    .max(stalled_until)
                    .checked_sub(self.now)
                    .filter(|left| !left.is_zero())
                {
                    Some(left) => {
                        let late = self.between(left, left + ms(1));
                        self.spawn(index, late, thread);
                        Ok(())
                    }
                    None => {
                        if self.plan.disks_may_fill()
                            && matches!(thread, Thread::Log | Thread::Engine)
                        {
                            host.check_disk()?;
                        }
                        self.run_thread(index, thread)?
                    }
                }
            }
            _ => Ok(()),
        };
        result.or_else(|error| self.failed(index, &error))
    }

    fn start(&mut self, index: usize) -> Result<(), ringkeep_node::Error> {
        self.headline(|| format!("node {index} starts"));
        let (seed, host) = (self.rng.u64(..), &mut self.hosts[index]);
        let now = host.clocks(self.now);
        host.run += 1;
        let mut process = host.open(&self.plan, seed, now).inspect_err(|_| {
            *self.paths.entry("starts_that_failed").or_default() += 1;
        })?;
        if self.first_map.member(host.node_id).is_some() {
            process.core.bootstrap(self.first_map.clone(), now)?;
        }
        host.process = Some(process);
        for feature in &mut self.features {
            feature.node_started(host.node_id, host.engine.clone());
        }
        if host.healing == Healing::Repairing {
            host.healing = Healing::Nothing;
        }
        self.spawn(index, Duration::ZERO, Thread::Timer);
        Ok(())
    }

    /// Only a fault that was injected excuses a node that stops.
    fn failed(&mut self, index: usize, error: &ringkeep_node::Error) -> Checked {
        self.headline(|| format!("node {index} stops: {error}"));
        let host = &self.hosts[index];
        let is_full = host.is_disk_filled && error.to_string().contains("the disk is full");
        if host.power.tripped() || is_full {
            self.count("stops_at_a_disk_call");
            self.kill(index);
            self.hosts[index].power.restore();
            let downtime = self.between(ms(10), ms(1_500));
            self.restart_after(index, downtime);
        } else if self.doomed.contains(&host.node_id) && error.is_damage() {
            self.count("damage_reported");
            self.kill(index);
            self.hosts[index].healing = Healing::Repairing;
        } else {
            return Err(format!("node {index} stopped with no fault to blame: {error}"));
        }
        Ok(())
    }

    /// `kill -9`. What was written and not synced stays so.
    pub(super) fn kill(&mut self, index: usize) {
        self.collect_paths(index);
        self.hosts[index].paused_until = Duration::ZERO;
        if self.hosts[index].process.take().is_some() {
            self.reset_connections(index);
            // A machine that dies with its process closes nothing.
            if self.rng.bool() {
                self.hang_up(index);
            }
        }
    }

    /// A host's peers see its connections end, as far as the network lets them.
    pub(super) fn hang_up(&mut self, index: usize) {
        for to in (0..self.hosts.len()).filter(|&to| to != index) {
            if let Some(delay) =
                self.transit(End::Host(index), End::Host(to), TrafficClass::Control)
            {
                let input = Input::HungUp(self.hosts[index].node_id);
                self.after(delay, Event::Host(to, HostEvent::Receive(input)));
            }
        }
    }

    pub(super) fn collect_paths(&mut self, index: usize) {
        let Some(Process { core, log, .. }) = &self.hosts[index].process else { return };
        let log = [
            ("segments_recycled", log.stats().segments_recycled),
            ("torn_tails_cut", log.stats().torn_tails_cut),
        ];
        for (path, count) in core.counters().iter().map(|(&path, &count)| (path, count)).chain(log)
        {
            *self.paths.entry(path).or_default() += count;
        }
    }

    fn spawn(&mut self, index: usize, delay: Duration, thread: Thread) {
        self.after(delay, Event::Host(index, HostEvent::Thread(self.hosts[index].run, thread)));
    }

    fn process(&mut self, index: usize) -> &mut Process {
        self.hosts[index].process.as_mut().expect("the host's process runs")
    }

    pub(super) fn receive(&mut self, index: usize, input: Input) {
        self.process(index).inbox.push(input);
        if !std::mem::replace(&mut self.process(index).wake_scheduled, true) {
            let delay = self.between(Duration::ZERO, Duration::from_micros(300));
            self.spawn(index, delay, Thread::Driver);
        }
    }

    fn disk_time(&mut self, index: usize) -> Duration {
        if self.now < self.hosts[index].stalled_disk_until {
            return self.hosts[index].stalled_disk_until - self.now;
        }
        if self.now < self.hosts[index].slow_disk_until {
            return self.between(ms(50), ms(2_000));
        }
        self.between(self.plan.sync_time / 4, self.plan.sync_time)
    }

    /// The outer error is a violation, and the inner one stops the node.
    fn run_thread(
        &mut self,
        index: usize,
        thread: Thread,
    ) -> Checked<Result<(), ringkeep_node::Error>> {
        let process = self.process(index);
        Ok(match thread {
            Thread::Driver => return self.drive(index),
            Thread::Timer => {
                self.receive(index, Input::Tick);
                // Never early by the node's own clock, however that drifts.
                let period = self.between(TICK + Duration::from_micros(400), TICK + ms(2));
                self.spawn(index, period, Thread::Timer);
                Ok(())
            }
            Thread::Report(input) => {
                self.receive(index, input);
                Ok(())
            }
            Thread::Log => {
                process.syncing = false;
                process.syncs += 1;
                write_log(&mut process.log, process.log_queue.drain(..)).map(|frame| {
                    self.receive(index, Input::Synced(frame));
                    self.spawn(index, SEAL_AFTER, Thread::Seal(frame + 1));
                })
            }
            Thread::Seal(next) if next == process.log.next_frame() => {
                process.log.seal().map_err(Into::into)
            }
            Thread::Seal(_) => Ok(()),
            Thread::Engine => {
                let job = process.engine_queue.pop_front().expect("a job for each step");
                let more = !process.engine_queue.is_empty();
                job.run(&process.storage).map(|done| {
                    self.receive(index, Input::Done(done));
                    if more {
                        let delay = self.disk_time(index);
                        self.spawn(index, delay, Thread::Engine);
                    }
                })
            }
            Thread::Pool(job) => job.run(&process.storage).map(|done| {
                let delay = self.between(Duration::ZERO, self.plan.sync_time / 4);
                self.spawn(index, delay, Thread::Report(Input::Done(done)));
            }),
        })
    }

    fn drive(&mut self, index: usize) -> Checked<Result<(), ringkeep_node::Error>> {
        let now = self.hosts[index].clocks(self.now);
        let Process { core, inbox, wake_scheduled, .. } = self.process(index);
        *wake_scheduled = false;
        let mut ticked = false;
        for input in inbox.drain(..) {
            match input {
                Input::Tick => ticked = true,
                Input::Visit => {}
                Input::Peer(batch) => core.peer_batch(batch, now),
                Input::HungUp(node_id) => core.peer_hung_up(node_id, now),
                Input::Calls(connection, batch) => core.calls(connection, batch, now),
                Input::Closed(connection) => core.connection_closed(connection),
                Input::Synced(frame) => core.log_synced(frame),
                Input::Done(done) => core.job_done(done, now),
                Input::UnitEnded(ended) => core.unit_ended(ended.0, ended.1, now),
            }
        }
        if ticked {
            core.tick(now);
        }
        let effects = match core.flush(now) {
            Ok(effects) => effects,
            Err(error) => return Ok(Err(error)),
        };
        let host = &self.hosts[index];
        for feature in &mut self.features {
            feature.node_stepped(
                host.node_id,
                host.core().expect("it just ran"),
                &effects,
                ticked,
            )?;
        }
        if let Some(map) = host.core().and_then(Core::map).filter(|m| m.version > self.map.version)
        {
            self.map = map.clone();
        }
        self.plan_ambush(index, &effects);
        self.carry_out(index, effects);
        Ok(Ok(()))
    }

    fn carry_out(&mut self, index: usize, effects: Effects) {
        for ((node_id, class), batch) in effects.messages {
            let to = self.host_of(node_id);
            let known = self.hosts[index].core().and_then(|core| core.address_of(node_id));
            let address = known.or(effects.addresses.get(&node_id).map(String::as_str));
            let is_there = address.is_some_and(|address| address == self.hosts[to].address());
            let transit = self.transit(End::Host(index), End::Host(to), class).filter(|_| is_there);
            self.note(|| {
                format!("node {index} > node {to} ({transit:?}):{}", describe_batch(&batch))
            });
            if let Some(delay) = transit.and_then(|_| self.duplicate()) {
                self.after(delay, Event::Host(to, HostEvent::Receive(Input::Peer(batch.clone()))));
            }
            if let Some(delay) = transit {
                self.after(delay, Event::Host(to, HostEvent::Receive(Input::Peer(batch))));
            }
        }
        let cluster_time_us = self.process(index).core.cluster_time_us().unwrap_or(0);
        for (connection, replies) in effects.replies {
            self.send_replies(index, connection, ReplyBatch { cluster_time_us, replies });
        }
        if let Some(write) = effects.log {
            self.process(index).log_queue.push(write);
            if !std::mem::replace(&mut self.process(index).syncing, true) {
                let delay = self.disk_time(index);
                self.spawn(index, delay, Thread::Log);
            }
        }
        for unit in effects.units {
            let unit = HandedOver { host: index, run: self.hosts[index].run, unit };
            self.features.iter_mut().for_each(|feature| feature.take_unit(&unit));
        }
        for job in effects.jobs {
            let delay = self.disk_time(index);
            if !job.writes_engine() {
                self.spawn(index, delay / 4, Thread::Pool(job));
                continue;
            }
            let queue = &mut self.process(index).engine_queue;
            queue.push_back(job);
            if queue.len() == 1 {
                self.spawn(index, delay, Thread::Engine);
            }
        }
    }
}
