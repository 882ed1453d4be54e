//! Criterion benchmarks of single parts: `cargo bench -p ringkeep-benches --bench micro`.

mod log;
mod routing;

criterion::criterion_group!(micro, routing::bench, log::bench);
criterion::criterion_main!(micro);
