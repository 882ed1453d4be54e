//! What the router keeps for one shard: its guess at the leader, the calls that wait to be sent,
//! and the sequences of unfinished writes.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use bytes::Bytes;
use ringkeep_proto::PROBE_NAMESPACE;
use ringkeep_proto::slot::shard_of;
use ringkeep_proto::v1::{GetRequest, Operation};

use super::call::Kind;
use super::{Ids, MAX_SEQUENCE_SPAN, MIN_STALL};
use crate::balance::Balancer;

/// Calls as `(serial, slot)`. An entry outlives its call, so check the serial.
pub(super) type Queue = Vec<(u64, usize)>;

#[derive(Default)]
pub(super) struct Shard {
    /// Node ids, the preferred leader first.
    pub replicas: Vec<u64>,
    /// Over `replicas`, from the first local read on.
    pub balancer: Option<Balancer<[u8; 8]>>,
    pub leader: Option<u64>,
    /// Replies to ids below this are older than the guess, and do not change it.
    pub leader_since: u64,
    pub for_leader: Queue,
    pub for_any_replica: Queue,
    pub search: Search,
    probe_key: Option<Bytes>,
    /// The highest sequence that finished with its outcome unknown.
    pub last_unknown: u64,
    /// When a call last ended because it was stalled.
    pub gave_up_at: Option<Duration>,
    next_sequence: u64,
    unfinished: BTreeSet<u64>,
    /// The slots of unfinished ordered writes, by batch and sequence.
    ordered: BTreeMap<(u64, u64), usize>,
}

/// The state of a search for the leader.
#[derive(Default)]
pub(super) struct Search {
    pub rounds: u32,
    pub next_round_at: Duration,
    /// When each node that has not answered its probe was sent it.
    pub unanswered: BTreeMap<u64, Duration>,
}

impl Shard {
    pub fn new() -> Self {
        Self { next_sequence: 1, ..Self::default() }
    }

    pub fn set_leader(&mut self, leader: Option<u64>, ids: &mut Ids) {
        self.leader = leader;
        self.leader_since = ids.mark();
    }

    pub fn is_idle(&self) -> bool {
        self.for_leader.is_empty() && self.for_any_replica.is_empty()
    }

    /// Calls that were queued behind the stalled one need not each wait to find the same.
    pub fn has_just_stalled(&self, now: Duration) -> bool {
        self.gave_up_at.is_some_and(|at| now < at + MIN_STALL)
    }

    pub fn queue_for(&mut self, kind: &Kind) -> &mut Queue {
        match kind {
            Kind::LocalRead => &mut self.for_any_replica,
            _ => &mut self.for_leader,
        }
    }

    /// Returns the new write's sequence.
    pub fn begin_write(&mut self, ordered_in: Option<u64>, slot: usize) -> u64 {
        let sequence = self.next_sequence;
        self.next_sequence += 1;
        self.unfinished.insert(sequence);
        if let Some(batch) = ordered_in {
            self.ordered.insert((batch, sequence), slot);
        }
        sequence
    }

    pub fn end_write(&mut self, ordered_in: Option<u64>, sequence: u64) {
        self.unfinished.remove(&sequence);
        if let Some(batch) = ordered_in {
            self.ordered.remove(&(batch, sequence));
        }
    }

    /// Gives a write that no attempt has applied a new sequence, if it is far behind the others.
    pub fn renumber(&mut self, sequence: u64, slot: usize) -> u64 {
        if self.next_sequence - sequence < MAX_SEQUENCE_SPAN / 2 {
            return sequence;
        }
        self.end_write(None, sequence);
        self.begin_write(None, slot)
    }

    pub fn floor(&self) -> u64 {
        self.unfinished.first().copied().unwrap_or(self.next_sequence)
    }

    /// Whether the shard keeps the outcomes of later writes only because this one has not ended.
    pub fn holds_up_others(&self, sequence: u64) -> bool {
        sequence == self.floor() && self.next_sequence - sequence > self.unfinished.len() as u64
    }

    /// The sequence and slot of the batch's last unfinished write before `sequence`.
    pub fn predecessor(&self, batch: u64, sequence: u64) -> Option<(u64, usize)> {
        let earlier = self.ordered.range((batch, 0)..(batch, sequence)).next_back();
        earlier.map(|(&(_, sequence), &slot)| (sequence, slot))
    }

    /// A read that only this shard's leader answers.
    pub fn probe(&mut self, shard: u32, shards: u32) -> Operation {
        // CRC16 maps two-byte keys one to one, so they reach every slot.
        let key = self.probe_key.get_or_insert_with(|| {
            let mut keys = (0..=u16::MAX).map(u16::to_be_bytes);
            let key = keys.find(|key| shard_of(key, shards) == shard).unwrap_or_default();
            Bytes::copy_from_slice(&key)
        });
        let (namespace, key) = (PROBE_NAMESPACE.to_owned(), key.clone());
        GetRequest { namespace, key, omit_value: true, ..Default::default() }.into()
    }
}
