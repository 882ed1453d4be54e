//! The load generator: callers that each wait for a reply before their next call, or calls that
//! arrive at a fixed rate.

use std::sync::{Arc, Mutex};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use hdrhistogram::Histogram;
use tokio::sync::mpsc;
use tokio::task::JoinSet;

/// How long the last calls of a measurement get before the system counts as hung.
pub const DRAIN_TIMEOUT: Duration = Duration::from_secs(90);
/// At a fixed rate, a call that arrives while this many are unanswered is not made.
const MAX_OPEN_CALLS: usize = 65_536;
/// Calls that are due within this of each other arrive together.
const ARRIVAL_GRAIN: Duration = Duration::from_micros(100);

/// Runs `tasks` to their end, or stops them all at the first error.
pub async fn join(mut tasks: JoinSet<Result<()>>) -> Result<()> {
    while let Some(ended) = tasks.join_next().await {
        ended??;
    }
    Ok(())
}

/// One of the callers in a measurement.
pub trait Caller: Send + 'static {
    fn call(&mut self) -> impl Future<Output = Result<()>> + Send;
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

#[derive(Clone)]
struct Recorder {
    start: Instant,
    end: Instant,
    latencies_us: Arc<Mutex<Histogram<u64>>>,
}

impl Recorder {
    fn new(warm_up: Duration, span: Duration) -> Result<Self> {
        let start = Instant::now() + warm_up;
        Ok(Self { start, end: start + span, latencies_us: Arc::new(Histogram::new(3)?.into()) })
    }

    /// Notes that a call has ended, and returns the time.
    fn record(&self, began: Instant) -> Result<Instant> {
        let ended = Instant::now();
        if (self.start..self.end).contains(&ended) {
            let mut latencies = self.latencies_us.lock().expect("no caller panics");
            latencies.record((ended - began).as_micros() as u64)?;
        }
        Ok(ended)
    }

    async fn finish(self, tasks: JoinSet<Result<()>>) -> Result<Measurement> {
        let ended = tokio::time::timeout_at((self.end + DRAIN_TIMEOUT).into(), join(tasks));
        ended.await.context("a call never returned")??;
        let latencies_us = self.latencies_us.lock().expect("no caller panics").clone();
        ensure!(!latencies_us.is_empty(), "no call ended during the measurement");
        Ok(Measurement { span: self.end - self.start, latencies_us })
    }
}

/// Keeps every caller calling through `warm_up`, and then measures them for `span`.
pub async fn measure(
    callers: Vec<impl Caller>,
    warm_up: Duration,
    span: Duration,
) -> Result<Measurement> {
    let recorder = Recorder::new(warm_up, span)?;
    let tasks = callers.into_iter().map(|mut caller| {
        let recorder = recorder.clone();
        async move {
            let mut began = Instant::now();
            while began < recorder.end {
                caller.call().await?;
                began = recorder.record(began)?;
            }
            Ok(())
        }
    });
    recorder.clone().finish(tasks.collect()).await
}

/// Starts `rate` calls a second, whether or not earlier ones have ended. A latency counts from when
/// the call was due, so a stall cannot hide the calls that it held up.
pub async fn offer(
    callers: Vec<impl Caller + Clone>,
    rate: f64,
    warm_up: Duration,
    span: Duration,
) -> Result<Measurement> {
    let (recorder, began) = (Recorder::new(warm_up, span)?, Instant::now());
    let (end, (alarm, mut alarms)) = (recorder.end, mpsc::channel(1));
    let due = move |nth: u64| began + Duration::from_secs_f64(nth as f64 / rate);
    let due_by_now = move || (began.elapsed().as_secs_f64() * rate) as u64 + 1;
    // A thread, since the runtime's timers would add up to a millisecond to every latency.
    thread::spawn(move || {
        while Instant::now() < end && alarm.blocking_send(()).is_ok() {
            let wait = due(due_by_now()).saturating_duration_since(Instant::now());
            thread::sleep(wait.max(ARRIVAL_GRAIN));
        }
    });
    let (mut tasks, mut arrived) = (JoinSet::new(), 0);
    while alarms.recv().await.is_some() {
        while let Some(ended) = tasks.try_join_next() {
            ended??;
        }
        let first = std::mem::replace(&mut arrived, due_by_now());
        for nth in (first..arrived).take(MAX_OPEN_CALLS - tasks.len()) {
            let (mut caller, recorder) =
                (callers[nth as usize % callers.len()].clone(), recorder.clone());
            tasks.spawn(async move {
                caller.call().await?;
                recorder.record(due(nth)).map(drop)
            });
        }
    }
    recorder.finish(tasks).await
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
