//! `bench`: a closed loop of puts, then of linearizable gets, in a namespace that it removes.
//!
//! Any error ends the run, so a rate counts only calls that succeeded.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Instant;

use bytes::Bytes;
use hdrhistogram::Histogram;
use ringkeep_client::Client;
use serde::Serialize;
use serde_json::json;
use tokio::task::JoinSet;

use crate::args::Bench;
use crate::failure::{Exit, Failure, Result};
use crate::output::{Output, counted, table};
use crate::signal::interruptible;
use crate::target::Target;

/// Each caller hands over its latencies in lots of this many.
const MAX_UNRECORDED: usize = 256;

#[derive(Clone, Copy)]
enum Phase {
    Put,
    /// Reads only keys that were written, which are this many.
    Get(u64),
}

#[derive(Serialize)]
struct Figures {
    operations: u64,
    per_second: u64,
    p50_us: u64,
    p99_us: u64,
    max_us: u64,
}

pub async fn run(args: Bench, target: &Target, out: Output) -> Result<Exit> {
    let namespace = format!("bench-{:016x}", fastrand::u64(..));
    let client = target.connect().await?.with_namespace(&namespace);
    let value: Bytes = (0..args.value_size).map(|_| fastrand::u8(..)).collect();
    let phases = async {
        let put = measure(&client, args, &value, Phase::Put, out).await?;
        let get =
            measure(&client, args, &value, Phase::Get(put.operations.min(args.keys)), out).await?;
        Ok((put, get))
    };
    let measured = interruptible(phases).await;
    let cleaned = interruptible(async { Ok(client.clear_namespace().await?) }).await;
    let left = format!("Keys may be left; remove them with: ringkeep del --all -n {namespace}");
    let (put, get) = measured.map_err(|f| if cleaned.is_ok() { f } else { f.and(&left) })?;

    let row = |name: &str, figures: &Figures| {
        let ms = |us: u64| format!("{:.2}ms", us as f64 / 1e3);
        let Figures { per_second, p50_us, p99_us, max_us, .. } = *figures;
        vec![name.into(), per_second.to_string(), ms(p50_us), ms(p99_us), ms(max_us)]
    };
    let rows = [row("put", &put), row("get", &get)];
    let text = format!(
        "{}, {}, {}-byte values\n\n{}",
        counted(args.concurrency, "caller"),
        counted(args.keys, "key"),
        args.value_size,
        table(&["OPERATION", "PER SECOND", "P50", "P99", "MAX"], rows)
    );
    let json = json!({
        "namespace": namespace,
        "concurrency": args.concurrency,
        "keys": args.keys,
        "value_bytes": args.value_size,
        "put": put,
        "get": get,
    });
    out.result(&json, text)?;
    cleaned.map(|()| Exit::Done).map_err(|failure| failure.and(left))
}

/// What a phase's callers share.
struct Load {
    client: Client,
    args: Bench,
    phase: Phase,
    value: Bytes,
    began: Instant,
    calls: AtomicU64,
    latencies_us: std::sync::Mutex<Histogram<u64>>,
    bar: indicatif::ProgressBar,
}

async fn measure(
    client: &Client,
    args: Bench,
    value: &Bytes,
    phase: Phase,
    out: Output,
) -> Result<Figures> {
    let load = Arc::new(Load {
        client: client.clone(),
        args,
        phase,
        value: value.clone(),
        began: Instant::now(),
        calls: AtomicU64::new(0),
        latencies_us: Histogram::new(3).expect("3 digits is a valid precision").into(),
        bar: out.progress(if matches!(phase, Phase::Put) { "Putting" } else { "Getting" }, None),
    });
    let mut callers: JoinSet<_> = (0..args.concurrency).map(|_| load.clone().call()).collect();
    while let Some(ended) = callers.join_next().await {
        ended.map_err(|error| Failure::other(error.to_string()))??;
    }
    let latencies = load.latencies_us.lock().expect("no caller panicked");
    Ok(Figures {
        operations: latencies.len(),
        per_second: (latencies.len() as f64 / load.began.elapsed().as_secs_f64()) as u64,
        p50_us: latencies.value_at_quantile(0.5),
        p99_us: latencies.value_at_quantile(0.99),
        max_us: latencies.max(),
    })
}

impl Load {
    /// One caller's calls, of which there is at least one.
    async fn call(self: Arc<Self>) -> Result<()> {
        let mut unrecorded = Vec::new();
        loop {
            let (nth, sent) = (self.calls.fetch_add(1, Relaxed), Instant::now());
            let key = |of: u64| format!("key:{:012}", nth % of);
            match self.phase {
                Phase::Put => drop(self.client.put(key(self.args.keys), self.value.clone()).await?),
                Phase::Get(keys) => {
                    if self.client.get(key(keys)).await?.is_none_or(|read| read.value != self.value)
                    {
                        return Err(Failure::other(format!("{} did not read back", key(keys))));
                    }
                }
            }
            let now = Instant::now();
            unrecorded.push((now - sent).as_micros() as u64);
            let over = now - self.began >= self.args.duration;
            if over || unrecorded.len() == MAX_UNRECORDED {
                self.bar.inc(unrecorded.len() as u64);
                let mut latencies = self.latencies_us.lock().expect("no caller panicked");
                unrecorded.drain(..).for_each(|us| *latencies += us);
            }
            if over {
                return Ok(());
            }
        }
    }
}
