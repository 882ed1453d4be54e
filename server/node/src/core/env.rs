//! What a node's replicas share: the time, the budgets, and the effects being gathered.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use ringkeep_proto::v1::{self, ClusterMap, Operation, Outcome, Reply, User};

use super::apply::state::Unsaved;
use super::cluster::clock::Clock;
use super::cluster::peers::Peers;
use super::jobs::Work;
use super::log::buffer::LogBuffer;
use super::space::Space;
use super::stall::EngineJobs;
use super::strain::Strain;
use super::traffic::Traffic;
use super::{Config, ConnectionId, Effects, Job, Meta, Storage, TrafficClass};
use crate::wire;

/// Both of the node's clocks, read after every input that it is passed with had arrived.
#[derive(Clone, Copy, Debug)]
pub struct Now {
    /// Never steps, and counts time spent suspended.
    pub mono: Duration,
    /// Unix time, which may be wrong or step.
    pub wall_us: u64,
}

/// Who waits for an outcome.
#[derive(Clone, Copy, Debug)]
pub struct Caller {
    pub connection: ConnectionId,
    pub call_id: u64,
    pub arrived_at: Duration,
    /// Only a user's call counts as traffic.
    pub is_user: bool,
    /// If the write is a unit's effects: the number under which its leader keeps that unit. Else 0.
    pub unit: u64,
}

/// Memory in bytes, of one replica or of all.
#[derive(Clone, Copy, Debug, Default)]
pub struct Usage {
    pub log: usize,
    /// The part of `log` that is committed, and that only a checkpoint can free.
    pub unsaved: usize,
    /// The part of `log` that is not committed.
    pub uncommitted: usize,
    pub dirty: usize,
}

impl Usage {
    /// Replaces one replica's share of the total.
    pub(super) fn update(&mut self, old: Self, new: Self) {
        self.log = self.log + new.log - old.log;
        self.unsaved = self.unsaved + new.unsaved - old.unsaved;
        self.uncommitted = self.uncommitted + new.uncommitted - old.uncommitted;
        self.dirty = self.dirty + new.dirty - old.dirty;
    }
}

pub struct Env {
    pub config: Config,
    pub storage: Storage,
    pub now: Now,
    pub clock: Clock,
    pub rng: fastrand::Rng,
    /// Empty until the node is a member.
    pub map: Arc<ClusterMap>,
    pub users: Arc<[User]>,
    /// The cluster's, as far as this node knows. See `cluster/level.rs`.
    pub feature_level: u32,
    /// Encoded, and committed by the meta group. The core adopts them as it flushes.
    pub offered_metas: Vec<Bytes>,
    pub peers: Peers,
    /// The node hands its shards over.
    pub stopping: bool,
    pub log_buffer: LogBuffer,
    pub effects: Effects,
    /// What the next checkpoint job will write.
    pub unsaved: Vec<Unsaved>,
    pub usage: Usage,
    pub space: Space,
    pub engine_jobs: EngineJobs,
    pub strain: Strain,
    /// This node's, as of the last tick.
    pub health: wire::Health,
    /// Of the writes that this node's leaders have taken, and that are not committed.
    pub in_flight_bytes: usize,
    /// Of the entries taken from leaders since the last flush, which `usage` does not have yet.
    pub appended_bytes: usize,
    pub pending_calls: usize,
    pub spools: usize,
    /// The groups in which this node, as leader, is bringing a learner up to date.
    pub catch_ups: usize,
    pub next_catch_up_at: Duration,
    /// When the snapshot chunks pulled so far are paid for.
    pub pulled_until: Duration,
    /// By id: how many chunks each finished export has.
    pub exports: BTreeMap<u64, Result<u64, v1::Error>>,
    pub next_generation: u64,
    pub last_unit_number: u64,
    /// The groups whose leaders have writes to propose once the log has synced.
    pub awaiting_sync: BTreeSet<u32>,
    /// When one of its leaders may next have a slice compared.
    pub next_slice_at: Duration,
    pub traffic: Traffic,
    pub counters: BTreeMap<&'static str, u64>,
}

impl Env {
    pub fn cluster_time_us(&self) -> Option<u64> {
        self.clock.time_us(self.now.mono)
    }

    /// The share of the log that no checkpoint has yet.
    pub fn backlog_bytes(&self) -> usize {
        self.space.reserve.backlog_bytes
    }

    /// Applying pauses when the write-behind layer has this size.
    pub fn dirty_bytes(&self) -> usize {
        self.space.reserve.dirty_bytes
    }

    /// By how much a very large write has overfilled the write-behind layer.
    pub fn excess_dirty_bytes(&self) -> usize {
        self.usage.dirty.saturating_sub(self.dirty_bytes())
    }

    /// Past this, only what callers wait for is applied: followers lag, and sweeps crawl. An engine
    /// that is compacting can hold a checkpoint up for seconds.
    pub fn background_dirty_bytes(&self) -> usize {
        self.dirty_bytes() * 3 / 4
    }

    /// `None` for a peer that is down, or whose release does not tell.
    pub fn health_of(&self, node_id: u64) -> Option<&wire::Health> {
        match node_id == self.config.node_id {
            true => Some(&self.health),
            false => self.peers.health(node_id, self.now.mono),
        }
    }

    pub fn reply(&mut self, caller: Caller, outcome: impl Into<Outcome>) {
        let outcome = outcome.into();
        if let Some(error) = outcome.error().filter(|_| caller.is_user) {
            self.traffic.count_error(error.code());
        }
        self.pending_calls -= 1;
        let reply = Reply { id: caller.call_id, outcome: Some(outcome) };
        self.effects.replies.entry(caller.connection).or_default().push(reply);
    }

    pub fn meta(&self) -> Meta {
        Meta { map: self.map.clone(), users: self.users.clone() }
    }

    pub fn offer_meta(&mut self, data: &Bytes) {
        self.offered_metas.extend((!data.is_empty()).then(|| data.clone()));
    }

    /// For a node that the map may lack.
    pub fn batch_to_address(
        &mut self,
        node_id: u64,
        address: String,
        class: TrafficClass,
    ) -> &mut wire::PeerBatch {
        self.effects.addresses.insert(node_id, address);
        self.batch_to(node_id, class)
    }

    pub fn batch_to(&mut self, node_id: u64, class: TrafficClass) -> &mut wire::PeerBatch {
        self.effects.messages.entry((node_id, class)).or_insert_with(|| wire::PeerBatch {
            cluster_id: self.map.cluster_id,
            from_node_id: self.config.node_id,
            to_node_id: node_id,
            ..Default::default()
        })
    }

    pub fn count(&mut self, event: &'static str) {
        *self.counters.entry(event).or_default() += 1;
    }

    pub(super) fn start_job(&mut self, work: Work) {
        let job = Job(work);
        if job.writes_engine() {
            self.engine_jobs.start();
        }
        self.effects.jobs.push(job);
    }

    pub fn remove_generation(&mut self, generation: u64) {
        self.start_job(Work::RemoveGeneration { generation, from: Bytes::new() });
    }

    pub fn new_unit_number(&mut self) -> u64 {
        self.last_unit_number += 1;
        self.last_unit_number
    }

    pub fn count_call(&mut self, shard: u32, caller: Caller, call: &Operation, outcome: &Outcome) {
        if caller.is_user {
            let took = self.now.mono.saturating_sub(caller.arrived_at);
            self.traffic.count(shard, call, outcome, took, self.now);
        }
    }

    pub fn new_generation(&mut self) -> u64 {
        self.next_generation += 1;
        self.next_generation - 1
    }
}
