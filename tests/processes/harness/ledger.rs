//! Writes of keys that are each written once, and the check that the cluster kept its word on them.

use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use bytes::Bytes;
use futures_util::{StreamExt, stream};
use ringkeep_client::Client;
use tokio::task::JoinSet;

use super::until;

const MAX_BYTES_IN_FLIGHT: usize = 1 << 20;
const MAX_CALLS_IN_FLIGHT: usize = 256;
const WRITERS: usize = 8;
/// Short, so that writes end in errors of both kinds while a fault lasts.
const WRITER_TIMEOUT: Duration = Duration::from_secs(2);
const WRITER_PAUSE: Duration = Duration::from_millis(5);

/// Bytes that no engine can compress.
pub fn noise(seed: u64, bytes: usize) -> Bytes {
    let mut noise = vec![0; bytes];
    fastrand::Rng::with_seed(seed).fill(&mut noise);
    noise.into()
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Told {
    Acknowledged,
    Refused,
    Unknown,
}

#[derive(Clone, Copy)]
struct Entry {
    value_bytes: usize,
    told: Told,
}

/// Clones share their entries. An entry's number gives its key and its value.
#[derive(Clone, Default)]
pub struct Ledger {
    entries: Arc<Mutex<Vec<Entry>>>,
}

fn key(number: usize) -> String {
    format!("ledger/{number}")
}

fn in_flight(value_bytes: usize) -> usize {
    (MAX_BYTES_IN_FLIGHT / value_bytes).clamp(1, MAX_CALLS_IN_FLIGHT)
}

impl Ledger {
    /// Writes one new key, and notes what the client was told.
    pub async fn try_write(
        &self,
        client: &Client,
        value_bytes: usize,
    ) -> ringkeep_client::Result<()> {
        let number = {
            let mut entries = self.entries.lock().unwrap();
            entries.push(Entry { value_bytes, told: Told::Unknown });
            entries.len() - 1
        };
        let result = client.put(key(number), noise(number as u64, value_bytes)).await;
        self.entries.lock().unwrap()[number].told = match &result {
            Ok(_) => Told::Acknowledged,
            Err(error) if error.is_refused() => Told::Refused,
            Err(_) => Told::Unknown,
        };
        result.map(drop)
    }

    /// Writes new keys, all of which must be acknowledged.
    pub async fn write(&mut self, client: &Client, keys: usize, value_bytes: usize) {
        let write = async |_| self.try_write(client, value_bytes).await.unwrap();
        stream::iter(0..keys).for_each_concurrent(in_flight(value_bytes), write).await;
    }

    /// The keys and values of the acknowledged writes.
    pub fn acknowledged(&self) -> Vec<(String, Bytes)> {
        let entries = self.entries.lock().unwrap();
        let kept = entries.iter().enumerate().filter(|(_, e)| e.told == Told::Acknowledged);
        kept.map(|(number, entry)| (key(number), noise(number as u64, entry.value_bytes))).collect()
    }

    /// Every acknowledged write is there, no refused one is, and no key has a wrong value.
    pub async fn check(&self, client: &Client) {
        let entries = self.entries.lock().unwrap().clone();
        let largest = entries.iter().map(|entry| entry.value_bytes).max().expect("no writes");
        let check = async |(number, Entry { value_bytes, told })| {
            let key = key(number);
            match client.get(key.clone()).await.unwrap() {
                Some(record) => {
                    assert_ne!(told, Told::Refused, "{key} took effect");
                    assert!(record.value == noise(number as u64, value_bytes), "{key} is wrong");
                }
                None => assert_ne!(told, Told::Acknowledged, "{key} is lost"),
            }
        };
        let entries = stream::iter(entries.into_iter().enumerate());
        entries.for_each_concurrent(in_flight(largest).max(8), check).await;
    }
}

/// Tasks that add to a ledger until they are stopped.
pub struct Writers {
    tasks: JoinSet<()>,
    progress: Arc<Progress>,
}

#[derive(Default)]
struct Progress {
    stopping: AtomicBool,
    acknowledged: AtomicU64,
}

impl Writers {
    pub fn start(ledger: &Ledger, client: &Client, value_bytes: usize) -> Self {
        let (mut tasks, progress) = (JoinSet::new(), Arc::new(Progress::default()));
        for _ in 0..WRITERS {
            let (ledger, progress) = (ledger.clone(), progress.clone());
            let client = client.with_timeout(WRITER_TIMEOUT);
            tasks.spawn(async move {
                while !progress.stopping.load(Relaxed) {
                    if ledger.try_write(&client, value_bytes).await.is_ok() {
                        progress.acknowledged.fetch_add(1, Relaxed);
                    }
                    tokio::time::sleep(WRITER_PAUSE).await;
                }
            });
        }
        Self { tasks, progress }
    }

    /// Waits for this many more writes to be acknowledged.
    pub async fn advance(&self, writes: u64) {
        let goal = self.progress.acknowledged.load(Relaxed) + writes;
        until("writes to be acknowledged", async || {
            self.progress.acknowledged.load(Relaxed) >= goal
        })
        .await;
    }

    pub async fn stop(self) {
        self.progress.stopping.store(true, Relaxed);
        self.tasks.join_all().await;
    }
}
