//! Which keys the callers put and get, and how often.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use anyhow::{Result, ensure};
use bytes::Bytes;

use crate::load::{Caller, join};
use crate::systems::Store;

pub const KEYS: u64 = 10_000;
pub const VALUE_BYTES: usize = 100;
/// YCSB's.
const ZIPF_EXPONENT: f64 = 0.99;
/// Callers that load keys. They are fewer if their values would be more than this.
const LOADERS: u64 = 1_024;
const LOADING_BYTES: u64 = 8 << 20;

#[derive(Clone, Copy)]
pub struct Workload {
    pub keys: u64,
    pub value_bytes: usize,
    /// The other calls are linearizable reads, whose values are checked.
    pub put_percent: u8,
    pub is_zipf: bool,
}

pub const PUTS: Workload =
    Workload { keys: KEYS, value_bytes: VALUE_BYTES, put_percent: 100, is_zipf: false };
pub const GETS: Workload = Workload { put_percent: 0, ..PUTS };

impl Workload {
    /// A distinct 16-byte key for each index, in no order, and its incompressible value.
    pub fn pair(self, index: u64) -> (Bytes, Bytes) {
        // An odd multiplier maps one to one.
        let scattered = index.wrapping_mul(0x9E37_79B9_7F4A_7C15);
        let mut value = vec![0; self.value_bytes];
        fastrand::Rng::with_seed(scattered).fill(&mut value);
        (format!("{scattered:016x}").into(), value.into())
    }

    /// Puts, or else gets, the key of every `step`th index once.
    pub async fn visit(self, store: &Arc<dyn Store>, indexes: Range<u64>, step: u64) -> Result<()> {
        let (next, end) = (Arc::new(AtomicU64::new(indexes.start)), indexes.end);
        let caller = |_| {
            let (store, next) = (store.clone(), next.clone());
            async move {
                loop {
                    let index = next.fetch_add(step, Ordering::Relaxed);
                    if index >= end {
                        return Ok(());
                    }
                    perform(&*store, self.put_percent > 0, self.pair(index)).await?;
                }
            }
        };
        join((0..LOADERS.min(LOADING_BYTES / self.value_bytes as u64)).map(caller).collect()).await
    }

    /// Puts every key, so that each later get finds a value and each put replaces one.
    pub async fn fill(self, store: &Arc<dyn Store>) -> Result<()> {
        Self { put_percent: 100, ..self }.visit(store, 0..self.keys, 1).await
    }

    /// Callers on random keys, which take turns over `stores`.
    pub fn callers(self, stores: &[Arc<dyn Store>], count: usize) -> Vec<OnRandomKeys> {
        let made = if self.keys <= KEYS { self.keys } else { 0 };
        let keys = Arc::new(Keys {
            workload: self,
            made: (0..made).map(|index| self.pair(index)).collect(),
            zipf: self.is_zipf.then(|| Zipf::new(self.keys)),
        });
        let caller =
            |store: &Arc<dyn Store>| OnRandomKeys { store: store.clone(), keys: keys.clone() };
        stores.iter().cycle().take(count).map(caller).collect()
    }
}

async fn perform(store: &dyn Store, is_put: bool, (key, value): (Bytes, Bytes)) -> Result<()> {
    if is_put {
        return store.put(key, value).await;
    }
    let found = store.get(key.clone()).await?;
    ensure!(found.as_ref() == Some(&value), "{key:?} does not hold what was put");
    Ok(())
}

/// Holds the running sum of the ranks' weights.
pub struct Zipf(Vec<f64>);

impl Zipf {
    pub fn new(count: u64) -> Self {
        let sums = (1..=count).scan(0.0, |sum, rank| {
            *sum += (rank as f64).powf(-ZIPF_EXPONENT);
            Some(*sum)
        });
        Self(sums.collect())
    }

    /// The index for a number that was drawn evenly from 0 to 1.
    pub fn index(&self, draw: f64) -> u64 {
        let draw = draw * self.0[self.0.len() - 1];
        self.0.partition_point(|&sum| sum < draw) as u64
    }
}

struct Keys {
    workload: Workload,
    /// All pairs if they are few, so that a measurement spends no time on making them.
    made: Vec<(Bytes, Bytes)>,
    zipf: Option<Zipf>,
}

#[derive(Clone)]
pub struct OnRandomKeys {
    store: Arc<dyn Store>,
    keys: Arc<Keys>,
}

impl Caller for OnRandomKeys {
    async fn call(&mut self) -> Result<()> {
        let Keys { workload, made, zipf } = &*self.keys;
        let index = match zipf {
            Some(zipf) => zipf.index(fastrand::f64()),
            None => fastrand::u64(..workload.keys),
        };
        let pair = made.get(index as usize).cloned().unwrap_or_else(|| workload.pair(index));
        perform(&*self.store, fastrand::u8(..100) < workload.put_percent, pair).await
    }
}
