//! Reads that have nothing to tell yet: for a grant, another holder, a fill, a change, a turn, or a pin.
//!
//! They live with the shard state, which wakes them right after the entry that concerns them. So a
//! watch on a quiet key keeps up with the history however fast other keys change.

use std::collections::{BTreeMap, BTreeSet};

use bytes::Bytes;
use prost::Message;
use ringkeep_proto::internal::AwaitKeysRequest;
use ringkeep_proto::v1::{Filter, operation::Kind};
use ringkeep_shard::{Shard, ShardEvent, Watchers, lock_key, record_key};

use super::state::Read;

/// The requests that wait on one shard. One more is refused as busy.
const MAX_PARKED_BYTES: usize = 8 << 20;

#[derive(Default)]
pub struct Parked {
    reads: BTreeMap<u64, Read>,
    last_number: u64,
    bytes: usize,
    by_lease: BTreeMap<u64, Vec<u64>>,
    by_lock: BTreeMap<Bytes, Vec<u64>>,
    by_ticket: BTreeMap<Bytes, Vec<u64>>,
    by_pin: Vec<u64>,
    /// The polls of blocked clients, by bucket.
    polls: BTreeSet<(u32, u64)>,
    watchers: Watchers,
    /// No change up to here concerns a parked watch.
    position: u64,
}

impl Parked {
    pub fn is_empty(&self) -> bool {
        self.reads.is_empty()
    }

    pub fn is_full(&self) -> bool {
        self.bytes >= MAX_PARKED_BYTES
    }

    /// Takes a read that `shard` has just found quiet.
    pub fn park(&mut self, read: Read, is_pinned: bool, shard: &Shard) {
        self.position = shard.latest_position();
        self.last_number += 1;
        let number = self.last_number;
        match &read.operation.kind {
            _ if is_pinned => self.by_pin.push(number),
            Some(Kind::AwaitGrants(request)) => {
                self.by_lease.entry(request.lease_id).or_default().push(number);
            }
            Some(Kind::DescribeLock(request)) => {
                let key = lock_key(&request.namespace, &request.name);
                self.by_lock.entry(key).or_default().push(number);
            }
            Some(Kind::Lookup(request)) => {
                let key = record_key(&request.namespace, &request.key).into();
                self.by_ticket.entry(key).or_default().push(number);
            }
            Some(Kind::ReadChanges(request)) => self.watchers.insert(number, &request.filters),
            Some(Kind::AwaitKeys(request)) => {
                self.watchers.insert(number, &filters_of(request));
                self.polls.insert((request.bucket, number));
            }
            _ => {}
        }
        self.bytes += read.operation.encoded_len();
        self.reads.insert(number, read);
    }

    /// Returns the reads that the entry just applied concerns.
    pub fn wake(&mut self, shard: &Shard, events: &[ShardEvent]) -> Vec<Read> {
        if self.is_empty() {
            return Vec::new();
        }
        let mut woken: BTreeSet<u64> = shard.watchers_of(&self.watchers, self.position);
        for event in events {
            let numbers = match event {
                ShardEvent::Lease(id) => self.by_lease.remove(id),
                ShardEvent::Lock(key) => self.by_lock.remove(key),
                ShardEvent::Ticket(key) => self.by_ticket.remove(key),
                ShardEvent::Unpinned => Some(std::mem::take(&mut self.by_pin)),
                ShardEvent::Started(..) | ShardEvent::Stopped(_) => None,
            };
            woken.extend(numbers.into_iter().flatten());
        }
        let reads = woken.into_iter().filter_map(|number| self.take(number)).collect();
        self.position = shard.latest_position();
        reads
    }

    /// The polls of one poller, or with `None` all of the bucket.
    pub fn take_polls(&mut self, bucket: u32, poller: Option<u64>) -> Vec<Read> {
        let is_wanted = |number: &u64| match &self.reads[number].operation.kind {
            Some(Kind::AwaitKeys(request)) => poller.is_none_or(|own| own == request.poller),
            _ => false,
        };
        let all = self.polls.range((bucket, 0)..=(bucket, u64::MAX)).map(|&(_, number)| number);
        let numbers: Vec<_> = all.filter(is_wanted).collect();
        numbers.into_iter().filter_map(|number| self.take(number)).collect()
    }

    fn take(&mut self, number: u64) -> Option<Read> {
        let mut read = self.reads.remove(&number)?;
        self.bytes -= read.operation.encoded_len();
        match &mut read.operation.kind {
            Some(Kind::ReadChanges(request)) => {
                self.watchers.remove(number, &request.filters);
                request.after_position = Some(self.position);
            }
            Some(Kind::AwaitKeys(request)) => {
                self.watchers.remove(number, &filters_of(request));
                self.polls.remove(&(request.bucket, number));
            }
            _ => {}
        }
        Some(read)
    }

    pub fn take_all(&mut self) -> Vec<Read> {
        let Self { reads, position, .. } = std::mem::take(self);
        let mut reads: Vec<_> = reads.into_values().collect();
        for read in &mut reads {
            if let Some(Kind::ReadChanges(request)) = &mut read.operation.kind {
                request.after_position = Some(position);
            }
        }
        reads
    }
}

fn filters_of(request: &AwaitKeysRequest) -> Vec<Filter> {
    let lines = request.lines.iter().filter(|line| !line.is_trying);
    lines
        .map(|line| Filter {
            namespace: line.namespace.clone(),
            key: line.key.clone(),
            prefix: false,
        })
        .collect()
}
