//! Placing the most shards on a large cluster.

use criterion::Criterion;
use ringkeep_cluster::{bootstrap, replan};
use ringkeep_proto::v1::Member;

fn members(count: u64) -> Vec<Member> {
    let member = |node_id| {
        let (address, zone) = (format!("n{node_id}:7400"), format!("z{}", node_id % 3));
        Member { node_id, address, zone, weight: 1, state: 0 }
    };
    (1..=count).map(member).collect()
}

pub fn bench(criterion: &mut Criterion) {
    let mut group = criterion.benchmark_group("planner, 1,024 shards in 3 zones");
    group.sample_size(10);
    let first = || bootstrap(1, members(100), 1_024, 3).unwrap();
    group.bench_function("100 nodes", |b| b.iter(first));
    let map = first();
    group.bench_function("one joins", |b| b.iter(|| replan(&map, members(101)).unwrap()));
}
