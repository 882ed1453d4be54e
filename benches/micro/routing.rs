//! From a key to its shard, and a call's whole way through the client's router.

use std::hint::black_box;
use std::time::Duration;

use criterion::{Criterion, Throughput};
use ringkeep_proto::slot::shard_of;
use ringkeep_proto::v1::*;
use ringkeep_routing::router::{Router, Submission};

const SHARDS: u32 = 16;
const NODES: u64 = 3;
const CALLS: usize = 256;
const CLUSTER_TIME_US: u64 = 1_700_000_000_000_000;

pub fn bench(criterion: &mut Criterion) {
    let mut group = criterion.benchmark_group("routing");
    group.throughput(Throughput::Elements(1));
    for (name, key) in [("slot", "session:3f2a9c1e"), ("slot with a tag", "user:{1234}:profile")] {
        group.bench_function(name, |b| b.iter(|| shard_of(black_box(key.as_bytes()), SHARDS)));
    }

    group.throughput(Throughput::Elements(CALLS as u64));
    let keys = || (0..CALLS).map(|n| bytes::Bytes::from(format!("key:{n:012}")));
    let gets = keys().map(|key| GetRequest { key, ..Default::default() }.into());
    let puts = keys()
        .map(|key| PutRequest { key, value: vec![7; 100].into(), ..Default::default() }.into());
    let loads: [(_, Vec<Operation>, Outcome); 2] = [
        ("256 gets", gets.collect(), GetResponse::default().into()),
        ("256 puts", puts.collect(), PutResponse::default().into()),
    ];
    for (name, operations, outcome) in loads {
        let mut router = Router::new(map(), 1);
        router.set_map(Duration::ZERO, map(), CLUSTER_TIME_US);
        group.bench_function(name, |b| b.iter(|| round_trip(&mut router, &operations, &outcome)));
    }
}

fn map() -> ClusterMap {
    let placement = |shard| {
        let nodes = (0..NODES).map(|n| (u64::from(shard) + n) % NODES + 1);
        Placement {
            replicas: nodes.map(|id| Replica { replica_id: id, node_id: id }).collect(),
            ..Default::default()
        }
    };
    ClusterMap {
        cluster_id: 1,
        version: 1,
        members: (1..=NODES).map(|node_id| Member { node_id, ..Default::default() }).collect(),
        shards: (0..SHARDS).map(placement).collect(),
        ..Default::default()
    }
}

fn round_trip(router: &mut Router<()>, operations: &[Operation], outcome: &Outcome) {
    let (now, deadline) = (Duration::ZERO, Duration::from_secs(10));
    for operation in operations {
        let shard = operation.shard(SHARDS).unwrap().unwrap();
        router.submit(now, Submission::new(operation.clone(), shard, deadline), ());
    }
    for batch in router.poll(now).batches {
        let reply = |call: &Call| Reply { id: call.id, outcome: Some(outcome.clone()) };
        let replies = batch.calls.iter().map(reply).collect();
        router.receive(
            now,
            batch.node_id,
            ReplyBatch { cluster_time_us: CLUSTER_TIME_US, replies },
        );
    }
    assert_eq!(router.poll(now).finished.len(), operations.len());
}
