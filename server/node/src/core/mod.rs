//! The synchronous core of a node: all of its Raft groups, behind one log.
//!
//! A driver feeds it inputs, each with the time, and then calls [`Core::flush`] and carries out
//! the [`Effects`]. The more inputs between flushes, the larger the batches. After [`Core::open`]
//! the core touches no disk, socket or clock, and the same inputs give the same effects, so the
//! server and the simulator run the same code.
//!
//! This module is public for the simulator. It is not a stable API.

mod apply;
mod cluster;
mod config;
mod effects;
mod env;
mod jobs;
mod log;
mod replica;
mod scrub;
mod snapshot;
mod space;
mod stall;
mod strain;
#[cfg(test)]
mod tests;
mod traffic;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use ringkeep_proto::v1::{self, Call, CallBatch, ClusterMap, ErrorCode, ReplicaStatus};
use ringkeep_proto::{HexId, NeedsLevel, checksum};
use ringkeep_storage::{Disk, Log};

use self::cluster::clock::Clock;
pub use self::cluster::clock::MAX_SKEW_US;
pub use self::cluster::introduction::{Founding, Introduction};
pub use self::cluster::joining::{Answers, Joining, join};
use self::cluster::membership::Membership;
pub use self::cluster::meta::{Edit, Meta};
use self::cluster::rebalancer::Rebalancer;
pub use self::cluster::repair::{Repair, repair};
pub use self::config::{Config, READ_LEASE, TICK};
pub use self::effects::{ConnectionId, Effects, LogWrite, SpanningUnit, TrafficClass, write_log};
use self::env::{Caller, Env};
pub use self::env::{Now, Usage};
use self::jobs::Finished;
pub use self::jobs::{Done, Job, Storage};
use self::log::buffer::LogBuffer;
use self::log::checkpoints::Checkpoints;
use self::log::recovery::Replay;
use self::replica::Replica;
use self::scrub::Scrub;
pub use self::snapshot::export::Exported;
pub use self::snapshot::salvage::Salvage;
use self::space::Space;
use self::traffic::Traffic;
use crate::Error;
use crate::wire::{Hints, PeerBatch};

pub struct Core {
    env: Env,
    replicas: BTreeMap<u32, Replica>,
    /// The groups that may have something to do at the next flush.
    touched: BTreeSet<u32>,
    checkpoints: Checkpoints,
    membership: Membership,
    rebalancer: Rebalancer,
    scrub: Scrub,
    /// Why the node must stop.
    failure: Option<Error>,
}

fn no_replica() -> v1::Error {
    v1::Error::new(ErrorCode::NotLeader, "this node has no replica of the shard")
}

impl Core {
    /// Recovers from what the disks hold. The driver writes to the returned log.
    pub fn open(
        config: Config,
        storage: Storage,
        log_disk: Arc<dyn Disk>,
        now: Now,
    ) -> Result<(Self, Log), Error> {
        let mut replay = Replay::default();
        let log = Log::open(log_disk.clone(), config.segment_bytes, &mut |n, payload| {
            replay.frame(n, payload)
        })?;
        let recovery = replay.finish(config.node_id, &storage)?;
        let shard_times = recovery.replicas.iter().map(|r| r.shard_state.shard.time_us());
        replay.clock.time_us = shard_times.fold(replay.clock.time_us, u64::max);

        let mut rng = fastrand::Rng::with_seed(config.seed);
        let (run_id, scrub) = (rng.u64(..), Scrub::new(log_disk.clone(), &config, now.mono));
        let first_scrub = config.scrub_interval.unwrap_or_default();
        let env = Env {
            clock: Clock::new(run_id, replay.clock),
            log_buffer: LogBuffer::new(log.next_frame(), replay.bytes),
            next_generation: recovery.next_generation,
            traffic: Traffic::new(config.slow_after, now.mono),
            space: Space::open(&config, &storage, log_disk)?,
            engine_jobs: Default::default(),
            strain: Default::default(),
            health: Default::default(),
            in_flight_bytes: 0,
            config,
            storage,
            now,
            rng,
            map: Arc::default(),
            users: Arc::default(),
            feature_level: 1,
            offered_metas: Vec::new(),
            peers: Default::default(),
            stopping: false,
            effects: Effects::default(),
            unsaved: Vec::new(),
            usage: Default::default(),
            appended_bytes: 0,
            pending_calls: 0,
            last_unit_number: 0,
            awaiting_sync: BTreeSet::new(),
            next_slice_at: now.mono + first_scrub,
            spools: 0,
            catch_ups: 0,
            next_catch_up_at: now.mono,
            pulled_until: now.mono,
            exports: BTreeMap::new(),
            counters: BTreeMap::new(),
        };
        let mut core = Self {
            env,
            replicas: BTreeMap::new(),
            touched: BTreeSet::new(),
            checkpoints: Checkpoints::new(now.mono, log.next_frame()),
            membership: Membership::new(run_id),
            scrub,
            rebalancer: Rebalancer::new(),
            failure: None,
        };
        core.env.reach_level(replay.feature_level)?;
        if let Some(meta) = replay.meta {
            core.install(meta, 0)?;
        }
        for recovered in recovery.replicas {
            let group = recovered.state.group;
            core.replicas.insert(group, Replica::recover(recovered, &mut core.env)?);
            core.touched.insert(group);
        }
        for generation in recovery.garbage {
            core.env.remove_generation(generation);
        }
        Ok((core, log))
    }

    /// The cluster's map, once it is durable that this node has joined.
    pub fn map(&self) -> Option<&Arc<ClusterMap>> {
        self.env.log_buffer.is_synced(self.membership.joined_in_frame?).then_some(&self.env.map)
    }

    /// The map with the users.
    pub fn meta(&self) -> Option<Meta> {
        self.map().map(|_| self.env.meta())
    }

    pub fn tick(&mut self, now: Now) {
        self.env.now = now;
        self.env.engine_jobs.tick();
        self.env.strain.tick(self.env.excess_dirty_bytes());
        self.tick_space();
        if !self.is_member() {
            return;
        }
        self.tick_health();
        self.env.traffic.tick(now.mono);
        for (node_id, ping) in self.env.clock.tick(now) {
            let (hello, batch) = (self.hello(), self.env.batch_to(node_id, TrafficClass::Control));
            (batch.ping, batch.hello) = (Some(ping), Some(hello));
        }
        if self.env.clock.take_step_back() {
            self.env.log_buffer.record_offset();
        }
        self.env.catch_ups =
            self.replicas.values().filter(|r| r.has_lagging_learner(&self.env)).count();
        if self.env.clock.take_partial_cold_start() {
            self.env.count("partial_cold_starts");
        }
        for (&group, replica) in &mut self.replicas {
            replica.tick(&mut self.env);
            self.touched.insert(group);
        }
        self.tick_rebalancer();
        self.tick_scrub();
    }

    /// Takes a client's calls. Each gets exactly one reply.
    pub fn calls(&mut self, connection: ConnectionId, batch: CallBatch, now: Now) {
        self.env.now = now;
        let misaddressed = self.check_identity(batch.cluster_id, batch.node_id).err();
        for call in batch.calls {
            let is_user = call.operation.as_ref().is_none_or(traffic::is_users);
            let caller =
                Caller { connection, call_id: call.id, arrived_at: now.mono, is_user, unit: 0 };
            self.env.pending_calls += 1;
            if let Err(error) = misaddressed.clone().map_or_else(|| self.call(caller, call), Err) {
                self.env.reply(caller, error);
            }
        }
    }

    fn call(&mut self, caller: Caller, call: Call) -> Result<(), v1::Error> {
        let operation = call.operation.unwrap_or_default();
        // An older follower is not made for more.
        if self.env.feature_level < 2 { operation.validate() } else { operation.validate_large() }?;
        operation.check_level(self.env.feature_level)?;
        let shards = self.env.map.shard_count();
        if call.shard >= shards || operation.shard(shards)?.is_some_and(|own| own != call.shard) {
            return Err(v1::Error::invalid(format!(
                "the call does not belong to shard {} of {shards}; route it by the cluster map",
                call.shard
            )));
        }
        let extra_room =
            if operation.is_priority() { config::MAX_PENDING_PRIORITY_WRITES } else { 0 };
        if self.env.pending_calls > config::MAX_PENDING_CALLS + extra_room {
            self.env.count("busy_refusals");
            return Err(v1::Error::new(ErrorCode::Busy, "the node has too many calls; slow down"));
        }
        let replica = self.replicas.get_mut(&call.shard).ok_or_else(no_replica)?;
        self.touched.insert(call.shard);
        if operation.read_consistency().is_some() {
            return replica.read(caller, operation, &self.env);
        }
        let id = call.write_id.ok_or_else(|| v1::Error::invalid("a write needs a write id"))?;
        id.validate()?;
        match operation.kind {
            Some(v1::operation::Kind::Unit(unit)) => {
                replica.take_unit(caller, id, unit, &mut self.env)
            }
            _ => replica.write(caller, id, operation, &mut self.env),
        }
    }

    pub fn unit_ended(&mut self, unit: SpanningUnit, outcome: v1::Outcome, now: Now) {
        self.env.now = now;
        self.env.count_call(unit.shard, unit.caller, &unit.request.into(), &outcome);
        self.env.reply(unit.caller, outcome);
    }

    /// Ends the leases that asked to go with this connection.
    pub fn connection_closed(&mut self, connection: ConnectionId) {
        self.replicas.values_mut().for_each(|replica| replica.connection_closed(connection));
    }

    /// Refuses a client or peer that means to reach another node or cluster.
    pub fn check_identity(&self, cluster_id: u64, node_id: u64) -> Result<(), v1::Error> {
        let own = (self.map().map(|map| map.cluster_id), self.env.config.node_id);
        let message = match own {
            _ if own == (Some(cluster_id), node_id) => return Ok(()),
            (None, own_node) => {
                format!("this is node {}, which is in no cluster yet", HexId(own_node))
            }
            (Some(own_cluster), own_node) => format!(
                "this is node {} of cluster {}, not node {} of cluster {}; check the address",
                HexId(own_node),
                HexId(own_cluster),
                HexId(node_id),
                HexId(cluster_id)
            ),
        };
        Err(v1::Error::new(ErrorCode::WrongNode, message))
    }

    /// As [`Self::check_identity`], but a node that is in no cluster listens to any that names it.
    pub fn check_peer(&mut self, cluster_id: u64, node_id: u64) -> Result<(), v1::Error> {
        match self.map() {
            None if node_id == self.env.config.node_id => Ok(()),
            _ => self.check_identity(cluster_id, node_id),
        }
        .inspect_err(|_| self.membership.mistaken_at = Some(self.env.now.mono))
    }

    pub fn peer_batch(&mut self, mut batch: PeerBatch, now: Now) {
        self.env.now = now;
        let from = batch.from_node_id;
        if self.check_peer(batch.cluster_id, batch.to_node_id).is_err()
            || from == self.env.config.node_id
        {
            return self.env.count("foreign_messages");
        }
        // Until its joining is durable, a node says nothing of the cluster.
        if self.map().is_some() || self.membership.joined_in_frame.is_none() {
            self.compare_maps(&mut batch);
        }
        if !self.is_member() || self.env.map.member(from).is_none() {
            return;
        }
        // Before any of it is stored. The node stops at the next flush.
        if let Err(error) = self.env.reach_level(batch.level()) {
            self.failure = Some(error);
            return;
        }
        self.rebalancer.hear(&batch.finished_moves, &self.env.map);
        if let Some(ping) = batch.ping {
            let mut pong = self.env.clock.pong(ping, now);
            pong.running &= self.env.log_buffer.is_offset_synced();
            self.env.batch_to(from, TrafficClass::Control).pong = Some(pong);
        }
        if let Some(pong) = &batch.pong {
            self.env.clock.hear(from, pong, now.mono);
        }
        for hints in batch.hints.iter().filter_map(checksum::decode::<Hints>) {
            self.with_replica(hints.group, |replica, env| replica.take_hints(hints, env));
        }
        for scrubbed in batch.scrubbed {
            self.with_replica(scrubbed.group, |replica, _| replica.hear_scrubbed(from, scrubbed));
        }
        for message in batch.raft {
            self.with_replica(message.group, |replica, env| replica.receive(from, message, env));
        }
        for pull in batch.pulls {
            self.with_replica(pull.group, |replica, env| replica.serve_pull(from, pull, env));
        }
        for pulled in batch.pulled {
            let pull = pulled.pull.unwrap_or_default();
            self.with_replica(pull.group, |replica, env| replica.take_chunk(pulled, env));
        }
    }

    /// The connection that brought a peer's heartbeats has ended.
    pub fn peer_hung_up(&mut self, node_id: u64, now: Now) {
        self.env.now = now;
        self.replicas.values_mut().for_each(|replica| replica.peer_hung_up(node_id, &mut self.env));
    }

    /// Every frame up to `frame` is durable.
    pub fn log_synced(&mut self, frame: u64) {
        self.touched.extend(self.env.log_buffer.synced(frame));
        self.touched.append(&mut self.env.awaiting_sync);
    }

    pub fn job_done(&mut self, done: Done, now: Now) {
        self.env.now = now;
        if let Some(data_bytes) = done.engine_data_bytes {
            self.env.engine_jobs.finish();
            self.env.space.engine_data_bytes = data_bytes;
            self.env.space.note_staged(done.staged_bytes);
        }
        match done.finished {
            Finished::Checkpoint(all) => self.checkpoint_written(all),
            Finished::Chore(next) => next.into_iter().for_each(|next| self.env.start_job(next)),
            Finished::Measure(measure) => self.measured(measure),
            Finished::Reclaim { has_more } => self.reclaimed(has_more),
            Finished::FilesScrubbed => self.files_scrubbed(),
            Finished::Rebuild(next) => self.rebuild_planned(next),
            Finished::Replica(group, generation, result) => {
                self.touched.insert(group);
                if let (Some(replica), env) = self.owner_of(group, generation) {
                    replica.job_done(result, env);
                }
            }
        }
    }

    /// Acts on the inputs since the last flush. An error means that the node must stop.
    pub fn flush(&mut self, now: Now) -> Result<Effects, Error> {
        self.env.now = now;
        self.failure.take().map_or(Ok(()), Err)?;
        self.plan_checkpoint();
        self.bury_retired();
        self.adopt_offered()?;
        while let Some(group) = self.touched.pop_first() {
            if let Some(replica) = self.replicas.get_mut(&group) {
                replica.advance(&mut self.env)?;
            }
            self.adopt_offered()?;
        }
        self.env.appended_bytes = 0;
        self.write_checkpoint();
        let env = &mut self.env;
        env.effects.log = env.log_buffer.close_frame(now, &env.clock, env.feature_level);
        Ok(std::mem::take(&mut self.env.effects))
    }

    /// On the group's leader, has every replica hash its state. Returns the index to compare at.
    pub fn start_digest(&mut self, group: u32) -> Option<u64> {
        self.touched.insert(group);
        self.replicas.get_mut(&group)?.start_digest(&mut self.env)
    }

    pub fn cluster_time_us(&self) -> Option<u64> {
        self.env.cluster_time_us()
    }

    pub fn replicas(&self) -> impl Iterator<Item = ReplicaStatus> {
        self.replicas.values().map(|replica| replica.status(self.env.now.mono))
    }

    /// Whether this node leads shard 0, and some namespace has settings.
    pub fn divides_budgets(&self) -> bool {
        self.replicas.get(&0).is_some_and(Replica::leads_with_budgets)
    }

    /// The shards that this node leads, and that have a transaction which is overdue at this time.
    pub fn shards_to_settle(&self, time_us: u64) -> Vec<u32> {
        let overdue =
            self.replicas.iter().filter(|(_, replica)| replica.leads_with_overdue(time_us));
        overdue.map(|(&shard, _)| shard).collect()
    }

    /// The cluster's, as far as this node knows.
    pub fn feature_level(&self) -> u32 {
        self.env.feature_level
    }

    /// The level that this node agrees to.
    pub fn offered_level(&self) -> u32 {
        self.env.offered_level()
    }

    pub fn usage(&self) -> Usage {
        self.env.usage
    }

    pub fn traffic(&self, now: Now) -> v1::Traffic {
        self.env.traffic.report(now.mono)
    }

    /// Calls that have been taken and not answered.
    pub fn pending_calls(&self) -> usize {
        self.env.pending_calls
    }

    /// The leases and broken claims that this node's replicas are timing.
    pub fn lease_timers(&self) -> usize {
        self.replicas.values().map(Replica::lease_timers).sum()
    }

    /// How many claims hold a lock, and how many wait, on the shards that this node leads.
    pub fn claim_counts(&self) -> (usize, usize) {
        let led = self.replicas.values().filter_map(Replica::claim_counts);
        led.fold((0, 0), |sum, own| (sum.0 + own.0, sum.1 + own.1))
    }

    /// How often each notable event has happened since the node started.
    pub fn counters(&self) -> &BTreeMap<&'static str, u64> {
        &self.env.counters
    }

    /// The replica that a job was for, which may have been retired since.
    fn owner_of(
        &mut self,
        group: u32,
        generation: Option<u64>,
    ) -> (Option<&mut Replica>, &mut Env) {
        let mut retired = self.membership.retired.iter_mut().map(|(_, replica)| replica);
        let retired = retired.find(|replica| Some(replica.generation()) == generation);
        (retired.or_else(|| self.replicas.get_mut(&group)), &mut self.env)
    }

    fn with_replica(&mut self, group: u32, act: impl FnOnce(&mut Replica, &mut Env)) {
        if let Some(replica) = self.replicas.get_mut(&group) {
            act(replica, &mut self.env);
            self.touched.insert(group);
        }
    }
}
