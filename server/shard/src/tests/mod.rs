//! Tests of the state machine. `FUZZ_SCALE=100` runs the seeded ones a hundred times as long.

mod cache_commands;
mod caches;
mod changes;
mod commit_commands;
mod formats;
mod levels;
mod lock_commands;
mod model;
mod queues;
mod random;
mod replicas;
mod scenarios;
mod space;

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;

use bytes::Bytes;
use ringkeep_proto::v1::{
    Error, ErrorCode, Operation, Outcome, PutRequest, SetTtlRequest, WriteId,
};

use crate::budget::namespaces::Size;
use crate::cache::tags;
use crate::format::layout::{DEADLINES, LEASE_KEYS, Record, TAGS, namespace_of, user_key_len};
use crate::kv::records::Footprint;
use crate::{Command, Expiry, Limits, Purpose, Shard, Timer, Write};

type Map = BTreeMap<Bytes, Bytes>;

fn seeds(count: u64) -> Range<u64> {
    let scale = std::env::var("FUZZ_SCALE").map_or(Ok(1), |text| text.parse());
    0..count * scale.expect("FUZZ_SCALE is a whole number")
}

/// Ends every lease, and sweeps its keys.
fn end_all(shard: &Shard) -> Command {
    let expiry =
        |((lease_id, claim_id), Timer { renewals, .. })| Expiry { lease_id, claim_id, renewals };
    Command {
        expiries: shard.timers().map(expiry).collect(),
        sweep_keys: 999,
        ..Default::default()
    }
}

fn size_of_record(key: &[u8], record: &Record) -> u64 {
    let elements = record.header.as_ref().map_or(0, |header| header.bytes);
    (user_key_len(key) + record.value.len()) as u64 + elements
}

#[derive(Default)]
struct Replica {
    shard: Shard,
    table: Map,
    sequence: u64,
}

/// An empty command of this release.
fn latest() -> Command {
    Command { feature_level: ringkeep_proto::FEATURE_LEVEL, ..Default::default() }
}

impl Replica {
    /// Applies a command as it comes out of the log.
    fn apply(&mut self, command: &Command) -> Vec<Outcome> {
        let command = Command::from_entry(command.to_entry().into()).unwrap();
        let mut outcomes = Vec::new();
        self.shard.apply(&mut self.table, &command, &mut outcomes).unwrap();
        self.check_bookkeeping();
        outcomes
    }

    /// Applies one write, with the rest of `command`.
    fn write(&mut self, command: &Command, operation: impl Into<Operation>) -> Outcome {
        self.sequence += 1;
        self.repeat(command, operation)
    }

    /// The same, under the latest write's id.
    fn repeat(&mut self, command: &Command, operation: impl Into<Operation>) -> Outcome {
        let (sequence, expires_at_us) = (self.sequence, 1_000_000);
        let id = WriteId { client: 1, sequence, floor: sequence, expires_at_us, predecessor: 0 };
        let writes = vec![Write { id: Some(id), operation: Some(operation.into()), unit: None }];
        self.apply(&Command { writes, limits: Some(Limits::STANDARD), ..command.clone() }).remove(0)
    }

    fn save(&mut self) -> &Map {
        self.shard.save(&mut self.table, Purpose::Snapshot);
        &self.table
    }

    fn restart(&mut self) {
        self.shard = Shard::open(self.save()).unwrap();
    }

    fn tagged(&self, tag: u8) -> impl Iterator<Item = (&Bytes, &Bytes)> {
        self.table.iter().filter(move |(key, _)| key[0] == tag)
    }

    /// Every stored record, dead or alive.
    fn records(&self) -> impl Iterator<Item = (&Bytes, Record)> {
        self.tagged(2).map(|(key, bytes)| (key, Record::parse(bytes.clone()).unwrap()))
    }

    /// The counts and the indexes must follow from the records alone.
    fn check_bookkeeping(&self) {
        let summary = &self.shard.summary;
        let bytes = self.records().map(|(key, record)| size_of_record(key, &record));
        assert_eq!(self.shard.bytes(), bytes.sum::<u64>());
        assert_eq!(self.shard.keys(), self.records().count() as u64);
        assert!(self.records().all(|(_, record)| record.version <= summary.revision));
        let (mut sizes, mut tagged) = (BTreeMap::<String, Size>::new(), BTreeSet::new());
        for (key, record) in self.records() {
            let size = sizes.entry(namespace_of(key).into()).or_default();
            (size.keys, size.bytes) = (size.keys + 1, size.bytes + size_of_record(key, &record));
            let own = record.cached.iter().flat_map(|cached| cached.tags.iter());
            tagged.extend(own.map(|tag| tags::index_key(key, tag)));
        }
        assert_eq!(summary.sizes, sizes);
        assert!(self.tagged(TAGS).map(|(key, _)| key).eq(&tagged));

        let mut deadlines: Vec<_> = self
            .records()
            .filter_map(|(key, record)| Some((record.life.deadline_us()?, key)))
            .collect();
        deadlines.sort();
        let mut expiring = BTreeMap::new();
        for (_, key) in deadlines.iter().filter(|_| !summary.is_level_1()) {
            *expiring.entry(namespace_of(key).to_owned()).or_default() += 1;
        }
        assert_eq!(summary.expiring_keys, expiring);
        let index = self.records().filter_map(|(key, record)| record.life.index_key(key));
        let stored = self.tagged(DEADLINES).chain(self.tagged(LEASE_KEYS));
        assert!(stored.map(|(key, _)| key.clone()).eq(BTreeSet::from_iter(index)));
        let indexed: BTreeMap<_, _> =
            self.tagged(DEADLINES).chain(self.tagged(LEASE_KEYS)).collect();
        for (key, record) in self.records() {
            let value = record.life.index_key(key).map(|index_key| indexed[&index_key]);
            if let Some(told) = value.and_then(|value| Footprint::from_index(record.life, value)) {
                assert!(!summary.is_level_1());
                assert_eq!(told.indexed_size(), Footprint::of(&record).indexed_size());
            }
        }
        if let Some((first_us, _)) = deadlines.first() {
            assert!(summary.next_deadline_us.is_some_and(|next_us| next_us <= *first_us));
            assert!(self.shard.sweep_due_us().is_some_and(|due_us| due_us <= *first_us));
        }
    }
}

#[test]
fn a_small_command_rewrites_a_bounded_amount() {
    let mut sequence = 0;
    let mut command = |operations: Vec<Operation>| {
        let write = |operation| {
            sequence += 1;
            let id = WriteId { client: 1, sequence, expires_at_us: 9, ..Default::default() };
            Write { id: Some(id), operation: Some(operation), unit: None }
        };
        let writes = operations.into_iter().map(write).collect();
        Command { time_us: 1, writes, limits: Some(Limits::STANDARD), ..Default::default() }
    };
    let mut replica = Replica::default();
    let put = PutRequest { value: vec![0; 8 << 20].into(), ..Default::default() };
    replica.apply(&command(vec![put.into()]));

    let touch = SetTtlRequest { ttl_ms: Some(5), ..Default::default() };
    for _ in 0..2 {
        let outcomes = replica.apply(&command(vec![touch.clone().into(); 3]));
        let codes: Vec<_> = outcomes.iter().map(|o| o.error().map(Error::code)).collect();
        assert_eq!(codes, [None, None, Some(ErrorCode::Busy)]);
    }
}

#[test]
fn a_sweep_takes_plain_values_by_their_index_and_a_bounded_amount_of_them() {
    let (mut replica, value) = (Replica::default(), Bytes::from(vec![0; 4 << 20]));
    let expiry = Some(ringkeep_proto::v1::put_request::Expiry::TtlMs(1));
    for key in 0..10 {
        let (key, value) = (vec![key].into(), value.clone());
        replica.write(&latest(), PutRequest { key, value, expiry, ..Default::default() });
    }
    // A sweep that read one of these would fail.
    let records = Vec::from_iter(replica.records().map(|(key, _)| key.clone()));
    replica.table.extend(records.into_iter().map(|key| (key, Bytes::new())));

    let sweep = Command { time_us: 2_000, sweep_keys: 100, ..latest() };
    for keys_left in [2, 0] {
        replica.shard.apply(&mut replica.table, &sweep, &mut Vec::new()).unwrap();
        assert_eq!(replica.shard.keys(), keys_left);
    }
    replica.check_bookkeeping();
}
