//! Full load with no faults causes no election, and memory stays flat.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::{Duration, Instant};

use ringkeep_client::{Client, DEFAULT_TIMEOUT};
use ringkeep_storage::EngineKind::{self, Fjall};
use tokio::task::JoinSet;

use crate::harness::{Cluster, MIB, Spec, noise, run, settings};

const CALLERS: u64 = 256;
const KEYS: u32 = 10_000;
const VALUE_BYTES: usize = 100;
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
    let client = cluster.client().await.with_timeout(DEFAULT_TIMEOUT);
    let (done, mut callers) = (Arc::new(AtomicU64::new(0)), JoinSet::new());
    for seed in 0..CALLERS {
        callers.spawn(call_for_ever(client.clone(), seed, done.clone()));
    }

    println!("{engine}: {CALLERS} callers, three puts to each get, for {duration:?}");
    let (began, mut peaks) = (Instant::now(), Vec::new());
    for period in 1..=PERIODS {
        let (period_began, mut peak) = (Instant::now(), [0; 3]);
        while peak[0] == 0 || began.elapsed() < duration * period / PERIODS {
            tokio::time::sleep(SAMPLE_INTERVAL).await;
            cluster.assert_alive();
            assert!(callers.try_join_next().is_none(), "a call failed");
            for (peak, node) in peak.iter_mut().zip(&cluster.nodes) {
                *peak = (node.resident_bytes() / MIB).max(*peak);
            }
        }
        let rate = done.swap(0, Relaxed) as f64 / period_began.elapsed().as_secs_f64();
        let (at, elections) = (began.elapsed(), cluster.sum_of_terms().await - terms);
        println!("  {at:>5.0?}: {rate:.0} calls/s, {peak:?} MiB resident, {elections} elections");
        peaks.push(peak);
    }
    callers.shutdown().await;

    assert_eq!(cluster.sum_of_terms().await - terms, 0, "there were elections");
    let (early, late) = peaks.split_at(peaks.len() / 2);
    for node in 0..3 {
        let [early, late] = [early, late].map(|half| half.iter().map(|p| p[node]).max().unwrap());
        let flat = late * 100 <= early * (100 + MAX_GROWTH_PERCENT);
        assert!(flat, "node {node} grew from {early} to {late} MiB in the second half of the run");
    }
    cluster.assert_identical().await;
}

async fn call_for_ever(client: Client, seed: u64, done: Arc<AtomicU64>) {
    let (mut rng, value) = (fastrand::Rng::with_seed(seed), noise(seed, VALUE_BYTES));
    loop {
        let key = format!("key/{}", rng.u32(..KEYS));
        match rng.u8(..4) {
            0 => drop(client.get(key).await.unwrap()),
            _ => drop(client.put(key, value.clone()).await.unwrap()),
        }
        done.fetch_add(1, Relaxed);
    }
}
