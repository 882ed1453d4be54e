//! Criterion benchmarks of single parts: `cargo bench -p ringkeep-benches --bench micro`.

mod log;
mod planner;
mod routing;
mod shard;

criterion::criterion_group!(micro, routing::bench, shard::bench, log::bench, planner::bench);
criterion::criterion_main!(micro);
