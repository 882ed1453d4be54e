//! Writes entries in concurrent batches.
//!
//! Of two entries with one key, the later comes later. A batch keeps its writes to a key in order, and
//! waits for any earlier batch that shares a key with it.

use std::collections::{HashMap, HashSet, VecDeque};

use bytes::Bytes;
use futures_util::{StreamExt, TryStreamExt, stream};
use indicatif::ProgressBar;
use ringkeep_client::Client;
use ringkeep_proto::v1;
use tokio::task::JoinHandle;

use super::commands::Commands;
use super::entry::{Content, Entry};
use crate::failure::{Failure, Result};

const MAX_BATCH_ENTRIES: usize = 1_024;
/// A batch closes with the entry that takes it past this.
const MAX_BATCH_BYTES: usize = 2 << 20;
const MAX_BATCHES_IN_FLIGHT: usize = 4;
const MAX_CHAINS_IN_FLIGHT: usize = 64;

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
        let batch = std::mem::take(&mut self.batch);
        self.batch_bytes = 0;
        if !batch.is_empty() {
            self.flying.push_back((keys, tokio::spawn(write_batch(self.client.clone(), batch))));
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

/// The entries of a key that needs commands go one by one, and all others in one request.
async fn write_batch(client: Client, batch: Vec<Entry>) -> Result<u64> {
    let count = batch.len() as u64;
    let parts = batch.iter().filter(|entry| matches!(entry.content, Content::Part { .. }));
    let mut chains: HashMap<_, _> = parts.map(|entry| (entry.key.clone(), Vec::new())).collect();
    let mut calls = Vec::new();
    for entry in batch {
        match chains.get_mut(&entry.key) {
            Some(chain) => chain.push(entry),
            None => calls.push(call_of(&client, entry)),
        }
    }
    let writes: Vec<_> = chains.into_values().map(|chain| write_chain(&client, chain)).collect();
    stream::iter(writes).buffer_unordered(MAX_CHAINS_IN_FLIGHT).try_collect::<()>().await?;
    if !calls.is_empty() {
        write_all(&client, calls).await?;
    }
    Ok(count)
}

async fn write_chain(client: &Client, chain: Vec<Entry>) -> Result<()> {
    for entry in chain {
        if let Content::Part { part, is_first } = &entry.content {
            let commands = part.commands(&entry.key, *is_first, entry.ttl_ms);
            Commands(client).write(&entry.key, &commands, part.needs_key(*is_first)).await?;
        } else {
            write_all(client, vec![call_of(client, entry)]).await?;
        }
    }
    Ok(())
}

fn call_of(client: &Client, entry: Entry) -> v1::Call {
    v1::Call { operation: Some(entry.into_write(client.namespace())), ..Default::default() }
}

/// Returns how many there were.
pub async fn write_all(client: &Client, calls: Vec<v1::Call>) -> Result<u64> {
    let outcomes = client.wire().forward_batch(v1::BatchRequest { calls }).await?.outcomes;
    match outcomes.iter().find_map(v1::Outcome::error) {
        Some(error) => Err(error.clone().into()),
        None => Ok(outcomes.len() as u64),
    }
}
