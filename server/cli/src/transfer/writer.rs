//! Writes entries in concurrent batches.
//!
//! Of two entries with one key, the later comes later. A batch keeps its writes to a key in order, and
//! waits for any earlier batch that shares a key with it.

use std::collections::{HashSet, VecDeque};

use bytes::Bytes;
use indicatif::ProgressBar;
use ringkeep_client::Client;
use ringkeep_proto::v1;
use tokio::task::JoinHandle;

use super::entry::Entry;
use crate::failure::{Failure, Result};

const MAX_BATCH_ENTRIES: usize = 1_024;
/// A batch closes with the entry that takes it past this.
const MAX_BATCH_BYTES: usize = 2 << 20;
const MAX_BATCHES_IN_FLIGHT: usize = 4;

pub struct Writer {
    client: Client,
    bar: ProgressBar,
    batch: Vec<Entry>,
    batch_bytes: usize,
    flying: VecDeque<(HashSet<Bytes>, JoinHandle<Result<u64>>)>,
    written: u64,
}

impl Writer {
    pub fn new(client: Client, bar: ProgressBar) -> Self {
        Self { client, bar, batch: Vec::new(), batch_bytes: 0, flying: VecDeque::new(), written: 0 }
    }

    pub async fn push(&mut self, entry: Entry) -> Result<()> {
        self.batch_bytes += entry.size();
        self.batch.push(entry);
        if self.batch.len() >= MAX_BATCH_ENTRIES || self.batch_bytes >= MAX_BATCH_BYTES {
            self.send().await?;
        }
        Ok(())
    }

    pub async fn flush(&mut self) -> Result<()> {
        self.send().await?;
        while !self.flying.is_empty() {
            self.land().await?;
        }
        Ok(())
    }

    /// How many of the first entries are known to be written.
    pub fn end(self) -> u64 {
        self.written
    }

    async fn send(&mut self) -> Result<()> {
        let keys: HashSet<_> = self.batch.iter().map(|entry| entry.key.clone()).collect();
        while self.flying.len() == MAX_BATCHES_IN_FLIGHT
            || self.flying.iter().any(|(earlier, _)| !earlier.is_disjoint(&keys))
        {
            self.land().await?;
        }
        let client = self.client.clone();
        let call = |entry: Entry| v1::Call {
            operation: Some(entry.into_write(client.namespace())),
            ..Default::default()
        };
        let calls: Vec<_> = self.batch.drain(..).map(call).collect();
        self.batch_bytes = 0;
        if !calls.is_empty() {
            self.flying
                .push_back((keys, tokio::spawn(async move { write_all(&client, calls).await })));
        }
        Ok(())
    }

    async fn land(&mut self) -> Result<()> {
        if let Some((_, sent)) = self.flying.pop_front() {
            self.written += sent.await.map_err(|error| Failure::other(error.to_string()))??;
            self.bar.set_position(self.written);
        }
        Ok(())
    }
}

/// Returns how many there were.
pub async fn write_all(client: &Client, calls: Vec<v1::Call>) -> Result<u64> {
    let outcomes = client.wire().forward_batch(v1::BatchRequest { calls }).await?.outcomes;
    match outcomes.iter().find_map(v1::Outcome::error) {
        Some(error) => Err(error.clone().into()),
        None => Ok(outcomes.len() as u64),
    }
}
