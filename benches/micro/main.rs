//! Criterion benchmarks of single parts: `cargo bench -p ringkeep-benches --bench micro`.

mod log;
mod routing;
mod shard;

criterion::criterion_group!(micro, routing::bench, shard::bench, log::bench);
criterion::criterion_main!(micro);
