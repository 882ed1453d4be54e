//! Full load with no faults causes no election, and memory stays flat.

use std::time::{Duration, Instant};

use ringkeep_storage::EngineKind::{self, Fjall};

use crate::harness::{Cluster, Load, MIB, Spec, run, settings};

/// The run is judged in this many periods, each by its highest sample of memory.
const PERIODS: u32 = 10;
const SAMPLE_INTERVAL: Duration = Duration::from_millis(100);
/// Memory is flat if no period of the second half is further above the whole first half, in
/// which the buffers fill.
const MAX_GROWTH_PERCENT: u64 = 10;

#[test]
#[ignore = "takes minutes; run `tests/faults steady`"]
fn full_load() {
    for engine in settings::engines(&[Fjall]) {
        run(hold_load(engine, settings::duration(Duration::from_secs(600))));
    }
}

async fn hold_load(engine: EngineKind, duration: Duration) {
    let mut cluster = Cluster::start(Spec::standard(engine)).await;
    cluster.settle_leaders().await;
    let terms = cluster.sum_of_terms().await;
    let mut load = Load::start(&cluster.client().await, 25);

    println!("{engine}: {} callers, three puts to each get, for {duration:?}", Load::CALLERS);
    let (began, mut peaks) = (Instant::now(), Vec::new());
    for period in 1..=PERIODS {
        let mut peak = [0; 3];
        while peak[0] == 0 || began.elapsed() < duration * period / PERIODS {
            tokio::time::sleep(SAMPLE_INTERVAL).await;
            cluster.assert_alive();
            for (peak, node) in peak.iter_mut().zip(&cluster.nodes) {
                *peak = (node.resident_bytes() / MIB).max(*peak);
            }
        }
        let rate = load.rate();
        let (at, elections) = (began.elapsed(), cluster.sum_of_terms().await - terms);
        println!("  {at:>5.0?}: {rate:.0} calls/s, {peak:?} MiB resident, {elections} elections");
        peaks.push(peak);
    }
    load.stop().await;

    assert_eq!(cluster.sum_of_terms().await - terms, 0, "there were elections");
    let (early, late) = peaks.split_at(peaks.len() / 2);
    for node in 0..3 {
        let [early, late] = [early, late].map(|half| half.iter().map(|p| p[node]).max().unwrap());
        let flat = late * 100 <= early * (100 + MAX_GROWTH_PERCENT);
        assert!(flat, "node {node} grew from {early} to {late} MiB in the second half of the run");
    }
    cluster.assert_identical().await;
}
