//! The synchronous core of a node: all of its Raft groups, behind one log.
//!
//! A driver feeds it inputs, each with the time, and then calls [`Core::flush`] and carries out
//! the [`Effects`]. The more inputs between flushes, the larger the batches. After [`Core::open`]
//! the core touches no disk, socket or clock, and the same inputs give the same effects, so the
//! server and the simulator run the same code.
//!
//! This module is public for the simulator. It is not a stable API.

mod checkpoints;
mod clock;
mod config;
mod effects;
mod env;
mod jobs;
mod journal;
mod machine;
mod memlog;
mod message;
mod parked;
mod recovery;
mod replica;
mod spool;
#[cfg(test)]
mod tests;
mod timers;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use bytes::Bytes;
use ringkeep_proto::HexId;
use ringkeep_proto::v1::{self, Call, CallBatch, ClusterMap, ErrorCode, ReplicaStatus};
use ringkeep_storage::{Disk, Wal};

use self::checkpoints::Checkpoints;
use self::clock::Clock;
pub use self::clock::MAX_SKEW_US;
pub use self::config::{Config, TICK};
pub use self::effects::{ConnectionId, Effects, Lane, LogWrite, write_log};
use self::env::{Caller, Env};
pub use self::env::{Now, Usage};
pub use self::jobs::{Done, Job, Storage};
use self::jobs::{Finished, Work};
use self::journal::Journal;
use self::recovery::Replay;
use self::replica::Replica;
use crate::{Error, wire::PeerBatch};

pub struct Core {
    env: Env,
    replicas: BTreeMap<u32, Replica>,
    /// The groups that may have something to do at the next flush.
    touched: BTreeSet<u32>,
    checkpoints: Checkpoints,
    /// The frame that made this node a member.
    joined_in_frame: Option<u64>,
}

impl Core {
    /// Recovers from what the disks hold. The driver writes to the returned log.
    pub fn open(
        config: Config,
        storage: Storage,
        log: Arc<dyn Disk>,
        now: Now,
    ) -> Result<(Self, Wal), Error> {
        let mut replay = Replay::default();
        let wal = Wal::open(log, config.segment_bytes, &mut |n, payload| replay.frame(n, payload))?;
        let recovery = replay.finish(config.node_id, &storage)?;
        let shard_times = recovery.replicas.iter().map(|r| r.machine.shard.time_us());
        replay.clock.time_us = shard_times.fold(replay.clock.time_us, u64::max);

        let mut rng = fastrand::Rng::with_seed(config.seed);
        let env = Env {
            clock: Clock::new(rng.u64(..), replay.clock),
            journal: Journal::new(wal.next_frame(), replay.bytes),
            next_generation: recovery.next_generation,
            config,
            storage,
            now,
            rng,
            map: Arc::default(),
            effects: Effects::default(),
            unsaved: Vec::new(),
            usage: Default::default(),
            pending_calls: 0,
            spools: 0,
            counters: BTreeMap::new(),
        };
        let mut core = Self {
            env,
            replicas: BTreeMap::new(),
            touched: BTreeSet::new(),
            checkpoints: Checkpoints::new(now.mono, wal.next_frame()),
            joined_in_frame: None,
        };
        if let Some(map) = replay.map {
            core.adopt(map, 0);
        }
        for recovered in recovery.replicas {
            let group = recovered.state.group;
            core.replicas.insert(group, Replica::recover(recovered, &mut core.env)?);
            core.touched.insert(group);
        }
        for generation in recovery.garbage {
            core.env
                .effects
                .jobs
                .push(Job(Work::RemoveGeneration { generation, from: Bytes::new() }));
        }
        Ok((core, wal))
    }

    /// Joins the cluster of a valid `map` that names this node, unless it has joined one already.
    /// [`Self::map`] tells when that is durable.
    pub fn bootstrap(&mut self, map: ClusterMap, now: Now) -> Result<(), Error> {
        if self.joined_in_frame.is_some() {
            return Ok(());
        }
        self.env.now = now;
        self.env.journal.record_map(&map);
        for (group, voters) in recovery::groups_on(&map, self.env.config.node_id) {
            self.replicas.insert(group, Replica::create(group, voters, &mut self.env)?);
        }
        self.adopt(map, self.env.journal.open_frame());
        Ok(())
    }

    fn adopt(&mut self, map: ClusterMap, frame: u64) {
        let members = map.members.iter().map(|member| member.node_id);
        self.env.clock.set_peers(members.filter(|&id| id != self.env.config.node_id));
        self.env.map = Arc::new(map);
        self.joined_in_frame = Some(frame);
    }

    /// The cluster's map, once this node's membership is durable.
    pub fn map(&self) -> Option<&Arc<ClusterMap>> {
        self.env.journal.is_synced(self.joined_in_frame?).then_some(&self.env.map)
    }

    pub fn tick(&mut self, now: Now) {
        self.env.now = now;
        if self.map().is_none() {
            return;
        }
        for (node_id, ping) in self.env.clock.tick(now) {
            self.env.batch_to(node_id, Lane::Control).ping = Some(ping);
        }
        if self.env.clock.take_partial_cold_start() {
            self.env.count("partial_cold_starts");
        }
        for (&group, replica) in &mut self.replicas {
            replica.tick(&mut self.env);
            self.touched.insert(group);
        }
    }

    /// Takes a client's calls. Each gets exactly one reply.
    pub fn calls(&mut self, connection: ConnectionId, batch: CallBatch, now: Now) {
        self.env.now = now;
        let stranger = self.check_identity(batch.cluster_id, batch.node_id).err();
        for call in batch.calls {
            let caller = Caller { connection, call_id: call.id };
            self.env.pending_calls += 1;
            if let Err(error) = stranger.clone().map_or_else(|| self.call(caller, call), Err) {
                self.env.reply(caller, error);
            }
        }
    }

    fn call(&mut self, caller: Caller, call: Call) -> Result<(), v1::Error> {
        let operation = call.operation.unwrap_or_default();
        operation.validate()?;
        let shards = self.env.map.shard_count();
        if call.shard >= shards || operation.shard(shards)?.is_some_and(|own| own != call.shard) {
            return Err(v1::Error::invalid(format!(
                "the call does not belong to shard {} of {shards}; route it by the cluster map",
                call.shard
            )));
        }
        if self.env.pending_calls > config::MAX_PENDING_CALLS {
            self.env.count("busy_refusals");
            return Err(v1::Error::new(ErrorCode::Busy, "the node has too many calls; slow down"));
        }
        let replica = self.replicas.get_mut(&call.shard).ok_or_else(|| {
            v1::Error::new(ErrorCode::NotLeader, "this node has no replica of the shard")
        })?;
        self.touched.insert(call.shard);
        if operation.read_consistency().is_some() {
            return replica.read(caller, operation, &self.env);
        }
        let id = call.write_id.ok_or_else(|| v1::Error::invalid("a write needs a write id"))?;
        id.validate()?;
        replica.write(caller, id, operation, &mut self.env)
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
            (None, _) => "this node is in no cluster yet".to_owned(),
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

    pub fn peer_batch(&mut self, batch: PeerBatch, now: Now) {
        self.env.now = now;
        let from = batch.from_node_id;
        if self.check_identity(batch.cluster_id, batch.to_node_id).is_err()
            || self.env.map.member(from).is_none()
            || from == self.env.config.node_id
        {
            return self.env.count("foreign_messages");
        }
        if let Some(ping) = batch.ping {
            self.env.batch_to(from, Lane::Control).pong = Some(self.env.clock.pong(ping, now));
        }
        if let Some(pong) = &batch.pong {
            self.env.clock.hear(from, pong, now.mono);
        }
        for message in batch.raft {
            self.with_replica(message.group, |replica, env| replica.receive(from, message, env));
        }
        for pull in batch.pulls {
            self.with_replica(pull.group, |replica, env| replica.serve_pull(from, pull, env));
        }
        for pulled in batch.pulled {
            let pull = pulled.pull.unwrap_or_default();
            self.with_replica(pull.group, |replica, env| {
                replica.take_chunk(pull, pulled.data, env)
            });
        }
    }

    /// Every frame up to `frame` is durable.
    pub fn log_synced(&mut self, frame: u64) {
        self.touched.extend(self.env.journal.synced(frame));
    }

    pub fn job_done(&mut self, done: Done, now: Now) {
        self.env.now = now;
        match done.0 {
            Finished::Checkpoint(all) => self.checkpoint_written(all),
            Finished::Chore(next) => self.env.effects.jobs.extend(next.map(Job)),
            Finished::Replica(group, result) => {
                self.with_replica(group, |replica, env| replica.job_done(result, env));
            }
        }
    }

    /// Acts on the inputs since the last flush. An error means that the node must stop.
    pub fn flush(&mut self, now: Now) -> Result<Effects, Error> {
        self.env.now = now;
        self.plan_checkpoint();
        while let Some(group) = self.touched.pop_first() {
            if let Some(replica) = self.replicas.get_mut(&group) {
                replica.advance(&mut self.env)?;
            }
        }
        self.write_checkpoint();
        self.env.effects.log = self.env.journal.close_frame(now, self.env.cluster_time_us());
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
        self.replicas.values().map(Replica::status)
    }

    /// Whether this node leads shard 0, and some namespace has settings.
    pub fn divides_budgets(&self) -> bool {
        self.replicas.get(&0).is_some_and(Replica::leads_with_budgets)
    }

    pub fn usage(&self) -> Usage {
        self.env.usage
    }

    /// Calls that have been taken and not answered.
    pub fn pending_calls(&self) -> usize {
        self.env.pending_calls
    }

    /// The leases and broken claims that this node's replicas are timing.
    pub fn lease_timers(&self) -> usize {
        self.replicas.values().map(Replica::lease_timers).sum()
    }

    /// How often each notable event has happened since the node started.
    pub fn counters(&self) -> &BTreeMap<&'static str, u64> {
        &self.env.counters
    }

    fn with_replica(&mut self, group: u32, act: impl FnOnce(&mut Replica, &mut Env)) {
        if let Some(replica) = self.replicas.get_mut(&group) {
            act(replica, &mut self.env);
            self.touched.insert(group);
        }
    }
}
