//! The load generator: callers that each wait for a reply before their next call.

use std::ops::Range;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, LazyLock, Mutex};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use bytes::Bytes;
use hdrhistogram::Histogram;
use tokio::task::JoinSet;

use crate::systems::Store;

pub const KEYS: u64 = 10_000;
pub const VALUE_BYTES: usize = 100;
const WARM_UP: Duration = Duration::from_millis(500);
/// How long the last calls of a measurement get before the system counts as hung.
const DRAIN_TIMEOUT: Duration = Duration::from_secs(90);

/// Made once, so that a measurement spends no time on it.
static PAIRS: LazyLock<Vec<(Bytes, Bytes)>> = LazyLock::new(|| (0..KEYS).map(pair).collect());

#[derive(Clone, Copy)]
pub enum Action {
    Put,
    /// A linearizable read, whose value is checked.
    Get,
}

/// A distinct 16-byte key for each index, in no order, and its incompressible value.
pub fn pair(index: u64) -> (Bytes, Bytes) {
    // An odd multiplier maps one to one.
    let scattered = index.wrapping_mul(0x9E37_79B9_7F4A_7C15);
    let mut value = vec![0; VALUE_BYTES];
    fastrand::Rng::with_seed(scattered).fill(&mut value);
    (format!("{scattered:016x}").into(), value.into())
}

async fn perform(store: &dyn Store, action: Action, (key, value): (Bytes, Bytes)) -> Result<()> {
    match action {
        Action::Put => store.put(key, value).await,
        Action::Get => {
            let found = store.get(key.clone()).await?;
            ensure!(found.as_ref() == Some(&value), "{key:?} holds {found:?}, not what was put");
            Ok(())
        }
    }
}

/// Runs `callers` tasks to their end, or stops them all at the first error.
async fn run_callers<F>(callers: u64, caller: impl Fn(u64) -> F) -> Result<()>
where
    F: Future<Output = Result<()>> + Send + 'static,
{
    let mut tasks: JoinSet<_> = (0..callers).map(caller).collect();
    while let Some(ended) = tasks.join_next().await {
        ended??;
    }
    Ok(())
}

/// Performs `action` once on the pair of every `step`th index.
pub async fn visit(
    store: &Arc<dyn Store>,
    action: Action,
    indexes: Range<u64>,
    step: u64,
    callers: u64,
) -> Result<()> {
    let (next, end) = (Arc::new(AtomicU64::new(indexes.start)), indexes.end);
    let caller = |_| {
        let (store, next) = (store.clone(), next.clone());
        async move {
            loop {
                let index = next.fetch_add(step, Ordering::Relaxed);
                if index >= end {
                    return Ok(());
                }
                perform(&*store, action, pair(index)).await?;
            }
        }
    };
    run_callers(callers, caller).await
}

/// Performs `action` on random keys. Returns the latency, in microseconds, of every call that
/// ended within `span` after a warm-up.
pub async fn measure(
    store: &Arc<dyn Store>,
    action: Action,
    callers: u64,
    span: Duration,
) -> Result<Histogram<u64>> {
    let pairs = &*PAIRS;
    let latencies = Arc::new(Mutex::new(Histogram::new(3)?));
    let start = Instant::now() + WARM_UP;
    let window = start..start + span;
    let caller = |seed| {
        let (store, latencies, window) = (store.clone(), latencies.clone(), window.clone());
        async move {
            let (mut rng, mut began) = (fastrand::Rng::with_seed(seed), Instant::now());
            while began < window.end {
                perform(&*store, action, pairs[rng.usize(..pairs.len())].clone()).await?;
                let ended = Instant::now();
                if window.contains(&ended) {
                    let mut latencies = latencies.lock().expect("no caller panics");
                    latencies.record((ended - began).as_micros() as u64)?;
                }
                began = ended;
            }
            Ok(())
        }
    };
    let run = tokio::time::timeout(span + DRAIN_TIMEOUT, run_callers(callers, caller));
    run.await.context("a call never returned")??;
    let latencies = latencies.lock().expect("no caller panics").clone();
    ensure!(!latencies.is_empty(), "no call ended during the measurement");
    Ok(latencies)
}
