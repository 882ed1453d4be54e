//! Decides which queued calls go out now, to whom, and under which write id.

use std::mem;
use std::time::Duration;

use ringkeep_proto::v1::{self, CallBatch, ErrorCode, WriteId};

use super::call::{Attempt, Kind};
use super::shard::{Queue, Shard};
use super::timers::{CHECK_INTERVAL, backoff};
use super::{MAX_BYTES_PER_BATCH, MAX_CALLS_PER_BATCH, MAX_SEQUENCE_SPAN, Owner, Router};
use crate::balance::Balancer;

/// How long a write id outlives its call's deadline, for error in our idea of cluster time.
const WRITE_ID_SLACK: Duration = Duration::from_secs(5);
/// Short of the 60 s that shards allow, for the same reason.
const MAX_WRITE_ID_LIFE: Duration = Duration::from_secs(55);
const MAX_SEARCH_BACKOFF: Duration = Duration::from_millis(60);
/// A search this long suggests that the shard has moved.
const ROUNDS_BEFORE_REFRESH: u32 = 6;
/// When an unanswered probe counts as lost.
const PROBE_PATIENCE: Duration = Duration::from_millis(500);
/// How often local reads check whether a faulty replica is back.
const RECHECK_INTERVAL: Duration = Duration::from_secs(1);

/// What became of a queued call.
#[derive(PartialEq)]
enum Dispatched {
    /// It is with a usable node, and leaves the queue.
    Sent,
    /// It waits for its backoff or for another call.
    Held,
    /// It waits until a probe finds a node or the cluster time.
    Stuck,
}

impl<T> Router<T> {
    pub(super) fn dispatch(&mut self, now: Duration) {
        let mut active = mem::take(&mut self.active);
        active.retain(|&shard| {
            self.dispatch_shard(now, shard);
            !self.shards[shard].is_idle()
        });
        self.active = active;
        for batch in &self.output.batches {
            if let Some(node) = self.nodes.get_mut(&batch.node_id) {
                node.filling = None;
            }
        }
    }

    fn dispatch_shard(&mut self, now: Duration, shard: usize) {
        let mut queue = mem::take(&mut self.shards[shard].for_any_replica);
        let mut stuck = self.drain(now, &mut queue, |router, slot| router.try_local(now, slot));
        self.shards[shard].for_any_replica = queue;

        let mut queue = mem::take(&mut self.shards[shard].for_leader);
        stuck |= match self.shards[shard].leader.filter(|&leader| self.is_usable(leader)) {
            Some(leader) => {
                self.drain(now, &mut queue, |router, slot| router.try_leader(now, slot, leader))
            }
            None => !queue.is_empty(),
        };
        self.shards[shard].for_leader = queue;

        if stuck {
            self.search(now, shard);
        } else {
            let search = &mut self.shards[shard].search;
            (search.rounds, search.next_round_at) = (0, now);
        }
    }

    /// Offers each due call to `step`, oldest first. Returns whether any is stuck.
    fn drain(
        &mut self,
        now: Duration,
        queue: &mut Queue,
        mut step: impl FnMut(&mut Self, usize) -> Dispatched,
    ) -> bool {
        let mut stuck = false;
        queue.sort();
        queue.retain(|&(serial, slot)| {
            let Some(call) = self.calls.get(slot).filter(|call| call.serial == serial) else {
                return false;
            };
            if call.deadline <= now || call.is_given_up(now) {
                return true;
            }
            if call.not_before > now {
                self.wake_by(call.not_before);
                return true;
            }
            let step = step(self, slot);
            stuck |= step == Dispatched::Stuck;
            self.calls[slot].queued = step != Dispatched::Sent;
            step != Dispatched::Sent
        });
        stuck
    }

    fn try_local(&mut self, now: Duration, slot: usize) -> Dispatched {
        let call = &self.calls[slot];
        if call.attempts.iter().any(|attempt| self.is_usable(attempt.node)) {
            return Dispatched::Sent;
        }
        let (shard, refuser) = (call.shard, call.last_setback.as_ref().map(|last| last.node));
        for position in 0..self.shards[shard].replicas.len() {
            let node = self.shards[shard].replicas[position];
            if !self.is_usable(node) && now >= self.nodes[&node].probed_at + RECHECK_INTERVAL {
                self.probe(now, shard, node);
            }
        }
        // A refused read goes round the replicas, since a policy might choose the refuser again.
        let replicas = &self.shards[shard].replicas;
        let chosen = match replicas.iter().position(|&node| Some(node) == refuser) {
            Some(at) => {
                replicas[at + 1..].iter().chain(replicas).copied().find(|&n| self.is_usable(n))
            }
            None => self.choose_replica(shard),
        };
        let Some(node) = chosen else { return Dispatched::Stuck };
        self.attempt(now, slot, node, None);
        Dispatched::Sent
    }

    fn choose_replica(&mut self, shard: usize) -> Option<u64> {
        let Shard { balancer, replicas, .. } = &mut self.shards[shard];
        let target =
            |&node: &u64| (node.to_le_bytes(), self.map.member(node).map_or(1, |m| m.weight));
        let balancer = balancer
            .get_or_insert_with(|| Balancer::new(self.balance, replicas.iter().map(target)));
        let load = |id: &[u8; 8]| {
            let node = self.nodes.get(&u64::from_le_bytes(*id))?;
            node.fault.is_none().then_some(node.open_attempts)
        };
        balancer
            .pick(&self.client_id.to_le_bytes(), &mut self.rng, load)
            .copied()
            .map(u64::from_le_bytes)
    }

    fn try_leader(&mut self, now: Duration, slot: usize, leader: u64) -> Dispatched {
        if self.calls[slot].attempt_at(leader).is_some() {
            return Dispatched::Sent;
        }
        let write_id = match self.write_id(now, slot, leader) {
            Ok(write_id) => write_id,
            Err(step) => return step,
        };
        self.attempt(now, slot, leader, write_id);
        Dispatched::Sent
    }

    /// The id for a call's next attempt, or why there can be no attempt yet.
    fn write_id(
        &mut self,
        now: Duration,
        slot: usize,
        to: u64,
    ) -> Result<Option<WriteId>, Dispatched> {
        let call = &self.calls[slot];
        let (sequence, ordered_in, mut expires_at_us) = match call.kind {
            Kind::LocalRead | Kind::LinearizableRead => return Ok(None),
            Kind::CallersWrite(id) => return Ok(Some(id)),
            Kind::Write { sequence, ordered_in, expires_at_us } => {
                (sequence, ordered_in, expires_at_us)
            }
        };
        let shard = &self.shards[call.shard];
        let floor = shard.floor();
        // A finish may be what the write at the floor waits for, and the shard keeps no outcome of it.
        if sequence - floor >= MAX_SEQUENCE_SPAN && !call.operation.is_priority() {
            return Err(Dispatched::Held);
        }
        // A claim whose outcome is unknown could apply after its release, unless the release
        // brings a floor that shuts it out.
        let is_release = matches!(call.operation.kind, Some(v1::operation::Kind::Release(_)));
        if is_release && floor <= shard.last_unknown && floor < sequence {
            return Err(Dispatched::Held);
        }
        let predecessor = ordered_in.and_then(|batch| shard.predecessor(batch, sequence));
        if let Some((_, earlier)) = predecessor {
            // Until the predecessor goes out (again), the shard could only refuse this write.
            let earlier = &self.calls[earlier];
            let missed = call.last_setback.as_ref().is_some_and(|last| {
                last.error.code() == ErrorCode::OutOfOrder && last.id > earlier.last_id
            });
            if earlier.queued || missed {
                return Err(Dispatched::Held);
            }
        }
        // The shard remembers an outcome only until the expiry that it was applied with, so a
        // later expiry could let the write apply twice.
        if !call.may_have_applied() {
            let clock = self.nodes[&to].clock.or(self.clock).ok_or(Dispatched::Stuck)?;
            let life = (call.deadline - now).saturating_add(WRITE_ID_SLACK);
            let life = life.min(MAX_WRITE_ID_LIFE).min(call.patient_life(now));
            expires_at_us = clock.time_us_at(now + life);
            self.calls[slot].kind = Kind::Write { sequence, ordered_in, expires_at_us };
        }
        let predecessor = predecessor.map_or(0, |(sequence, _)| sequence);
        Ok(Some(WriteId { client: self.client_id, sequence, floor, expires_at_us, predecessor }))
    }

    fn attempt(&mut self, now: Duration, slot: usize, node: u64, write_id: Option<WriteId>) {
        let id = self.ids.draw(Owner::Call { slot });
        let call = &mut self.calls[slot];
        call.last_id = id;
        let is_repeat = call.may_have_applied();
        if let Some(v1::operation::Kind::Unit(unit)) = &mut call.operation.kind {
            unit.is_repeat = is_repeat;
        }
        call.attempts.push(Attempt { id, node, sent_at: now });
        let (shard, bytes, operation) = (call.shard as u32, call.bytes, call.operation.clone());
        self.send(now, node, bytes, v1::Call { id, shard, write_id, operation: Some(operation) });
    }

    /// Probes every replica, in rounds that slow down.
    fn search(&mut self, now: Duration, shard: usize) {
        if now >= self.shards[shard].search.next_round_at {
            for node in self.shards[shard].replicas.clone() {
                self.probe(now, shard, node);
            }
            let search = &mut self.shards[shard].search;
            search.rounds = search.rounds.saturating_add(1);
            search.next_round_at = now + backoff(&mut self.rng, search.rounds, MAX_SEARCH_BACKOFF);
            if search.rounds >= ROUNDS_BEFORE_REFRESH {
                self.want_refresh(now);
            }
        }
        self.wake_by(self.shards[shard].search.next_round_at);
    }

    fn probe(&mut self, now: Duration, index: usize, to: u64) {
        let (shard, Some(node)) = (&mut self.shards[index], self.nodes.get_mut(&to)) else {
            return;
        };
        let awaited = shard.search.unanswered.get(&to).is_some_and(|&at| now < at + PROBE_PATIENCE);
        if awaited || now < node.no_probe_before {
            return;
        }
        shard.search.unanswered.insert(to, now);
        node.probed_at = now;
        let operation = Some(shard.probe(index as u32, self.map.shard_count()));
        let id = self.ids.draw(Owner::Probe { shard: index });
        self.send(now, to, 0, v1::Call { id, shard: index as u32, write_id: None, operation });
    }

    fn send(&mut self, now: Duration, node_id: u64, bytes: usize, call: v1::Call) {
        let Some(node) = self.nodes.get_mut(&node_id) else { return };
        node.silent_since.get_or_insert(now);
        if let Owner::Call { .. } = super::Ids::owner(call.id) {
            node.open_attempts += 1;
        }
        let batches = &mut self.output.batches;
        match &mut node.filling {
            Some((position, filled))
                if batches[*position].calls.len() < MAX_CALLS_PER_BATCH
                    && *filled + bytes <= MAX_BYTES_PER_BATCH =>
            {
                *filled += bytes;
                batches[*position].calls.push(call);
            }
            filling => {
                *filling = Some((batches.len(), bytes));
                let cluster_id = self.map.cluster_id;
                batches.push(CallBatch { cluster_id, node_id, calls: vec![call] });
            }
        }
        self.check_by(now + CHECK_INTERVAL);
    }

    fn wake_by(&mut self, at: Duration) {
        self.output.wake_at = Some(self.output.wake_at.map_or(at, |known| known.min(at)));
    }
}
