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
const FILLERS: u64 = 256;
/// How long the last calls of a measurement get before the system counts as hung.
pub const DRAIN_TIMEOUT: Duration = Duration::from_secs(90);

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

/// Runs `tasks` to their end, or stops them all at the first error.
pub async fn join(mut tasks: JoinSet<Result<()>>) -> Result<()> {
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
    join((0..callers).map(caller).collect()).await
}

/// One of the callers in a measurement.
pub trait Caller: Send + 'static {
    fn call(&mut self) -> impl Future<Output = Result<()>> + Send;
}

struct OnRandomKeys {
    store: Arc<dyn Store>,
    action: Action,
    rng: fastrand::Rng,
}

impl Caller for OnRandomKeys {
    async fn call(&mut self) -> Result<()> {
        perform(&*self.store, self.action, PAIRS[self.rng.usize(..PAIRS.len())].clone()).await
    }
}

/// Callers that perform `action` on random keys. The keys are put first, so that every get finds a
/// value and every put replaces one.
pub async fn on_random_keys(
    store: &Arc<dyn Store>,
    action: Action,
    callers: u64,
) -> Result<Vec<impl Caller + use<>>> {
    visit(store, Action::Put, 0..KEYS, 1, FILLERS).await?;
    LazyLock::force(&PAIRS);
    let caller =
        |seed| OnRandomKeys { store: store.clone(), action, rng: fastrand::Rng::with_seed(seed) };
    Ok((0..callers).map(caller).collect())
}

/// The calls that ended within a span.
pub struct Measurement {
    pub span: Duration,
    pub latencies_us: Histogram<u64>,
}

impl Measurement {
    pub fn rate(&self) -> f64 {
        self.latencies_us.len() as f64 / self.span.as_secs_f64()
    }
}

/// Keeps every caller calling through `warm_up`, and then measures them for `span`.
pub async fn measure(
    callers: Vec<impl Caller>,
    warm_up: Duration,
    span: Duration,
) -> Result<Measurement> {
    let latencies = Arc::new(Mutex::new(Histogram::new(3)?));
    let start = Instant::now() + warm_up;
    let tasks = callers.into_iter().map(|mut caller| {
        let (latencies, window) = (latencies.clone(), start..start + span);
        async move {
            let mut began = Instant::now();
            while began < window.end {
                caller.call().await?;
                let ended = Instant::now();
                if window.contains(&ended) {
                    let mut latencies = latencies.lock().expect("no caller panics");
                    latencies.record((ended - began).as_micros() as u64)?;
                }
                began = ended;
            }
            Ok(())
        }
    });
    let run = tokio::time::timeout(warm_up + span + DRAIN_TIMEOUT, join(tasks.collect()));
    run.await.context("a call never returned")??;
    let latencies_us = latencies.lock().expect("no caller panics").clone();
    ensure!(!latencies_us.is_empty(), "no call ended during the measurement");
    Ok(Measurement { span, latencies_us })
}

/// Measures without a burden and with it, twice each, in an order that cancels a steady drift.
pub async fn alternate(
    mut measure: impl AsyncFnMut(bool) -> Result<Measurement>,
) -> Result<[Measurement; 2]> {
    let mut both = [measure(false).await?, measure(true).await?];
    for burdened in [true, false] {
        let (sum, more) = (&mut both[usize::from(burdened)], measure(burdened).await?);
        sum.span += more.span;
        sum.latencies_us.add(more.latencies_us)?;
    }
    Ok(both)
}
