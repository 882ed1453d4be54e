//! As many calls as a cluster takes, none of which may fail.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Instant;

use ringkeep_client::{Client, DEFAULT_TIMEOUT};
use tokio::task::JoinSet;

use super::noise;

const KEYS: u32 = 10_000;
const VALUE_BYTES: usize = 100;

pub struct Load {
    callers: JoinSet<()>,
    done: Arc<AtomicU64>,
    since: Instant,
}

impl Load {
    pub const CALLERS: u64 = 256;

    /// `get_percent` of the calls are gets, and the others puts.
    pub fn start(client: &Client, get_percent: u8) -> Self {
        Self::start_with(Self::CALLERS, client, get_percent)
    }

    pub fn start_with(count: u64, client: &Client, get_percent: u8) -> Self {
        let (done, mut callers) = (Arc::new(AtomicU64::new(0)), JoinSet::new());
        for seed in 0..count {
            let (client, done) = (client.with_timeout(DEFAULT_TIMEOUT), done.clone());
            let (mut rng, value) = (fastrand::Rng::with_seed(seed), noise(seed, VALUE_BYTES));
            callers.spawn(async move {
                loop {
                    let key = format!("key/{}", rng.u32(..KEYS));
                    match rng.u8(..100) < get_percent {
                        true => drop(client.get(key).await.unwrap()),
                        false => drop(client.put(key, value.clone()).await.unwrap()),
                    }
                    done.fetch_add(1, Relaxed);
                }
            });
        }
        Self { callers, done, since: Instant::now() }
    }

    /// Calls a second since this was last asked.
    pub fn rate(&mut self) -> f64 {
        assert!(self.callers.try_join_next().is_none(), "a call failed");
        let since = std::mem::replace(&mut self.since, Instant::now());
        self.done.swap(0, Relaxed) as f64 / since.elapsed().as_secs_f64()
    }

    pub async fn stop(mut self) {
        self.rate();
        self.callers.shutdown().await;
    }
}
