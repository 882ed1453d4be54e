//! The state machine on a map in memory: what an entry of puts costs to apply, and what a get does.

use std::collections::BTreeMap;

use bytes::Bytes;
use criterion::{BatchSize, Criterion, Throughput};
use ringkeep_proto::v1::{GetRequest, Operation, PutRequest, WriteId, put_request::Expiry};
use ringkeep_shard::{Command, Limits, Shard, Write};

const KEYS: u64 = 10_000;
const WRITES_PER_ENTRY: u64 = 64;

fn key(number: u64) -> Bytes {
    format!("key{:013}", number * 7_919 % KEYS).into()
}

/// Its floor lets the retry table forget the entry before it.
fn entry(number: u64, expiry: Option<Expiry>) -> Bytes {
    let floor = number * WRITES_PER_ENTRY + 1;
    let write = |sequence| {
        let id = WriteId { client: 1, sequence, floor, expires_at_us: number + 1, predecessor: 0 };
        let value = vec![7; 100].into();
        let put = PutRequest { key: key(sequence), value, expiry, ..Default::default() };
        Write { id: Some(id), operation: Some(put.into()), unit: None }
    };
    let writes = (floor..floor + WRITES_PER_ENTRY).map(write).collect();
    let limits = Some(Limits::STANDARD);
    Command { time_us: number, writes, limits, ..Default::default() }.to_entry().into()
}

pub fn bench(criterion: &mut Criterion) {
    let mut group = criterion.benchmark_group("shard");
    for (name, expiry) in [("no TTL", None), ("with a TTL", Some(Expiry::TtlMs(3_600_000)))] {
        let (mut shard, mut table) = (Shard::default(), BTreeMap::new());
        let mut entries = (1..).map(|number| entry(number, expiry));
        let mut apply = |entry| {
            let mut outcomes = Vec::new();
            shard.apply(&mut table, &Command::from_entry(entry).unwrap(), &mut outcomes).unwrap();
            assert!(outcomes[0].error().is_none());
        };
        entries.by_ref().take(KEYS.div_ceil(WRITES_PER_ENTRY) as usize).for_each(&mut apply);

        group.throughput(Throughput::Elements(WRITES_PER_ENTRY));
        group.bench_function(format!("decode and apply puts, {name}"), |b| {
            b.iter_batched(|| entries.next().unwrap(), &mut apply, BatchSize::SmallInput);
        });

        let get = |number| GetRequest { key: key(number), ..Default::default() }.into();
        let gets: Vec<Operation> = (0..KEYS).map(get).collect();
        let mut gets = gets.iter().cycle();
        group.throughput(Throughput::Elements(1));
        group.bench_function(format!("get, {name}"), |b| {
            b.iter(|| shard.read(&table, gets.next().unwrap(), 0).unwrap());
        });
    }
}
