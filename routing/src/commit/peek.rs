//! Reads several shards as of one moment, with no log entry and no pin.
//!
//! Each leader says for how long its keys had not changed. If that is longer than the whole round
//! took, all of them held when it began. Otherwise a second round asks whether any answer has changed,
//! and if none has, all held at the moment between the two.

use std::sync::Arc;
use std::time::Duration;

use prost::Message;
use ringkeep_proto::limits::MAX_REQUEST_BYTES;
use ringkeep_proto::v1::{Error, PeekRequest, PeekResponse, TxnResponse};
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use super::parts::Parts;
use super::{Shards, all_of, conflict};
use crate::wire::gather::too_large;

/// Clocks on two machines may differ in rate by this part.
const CLOCK_RATE_DIVISOR: u32 = 8;
/// A read may fetch this much before it has reserved any memory.
const UNRESERVED_BYTES: usize = 1 << 20;

/// Whether a key that its leader found unchanged for so long was the same when the round began.
pub fn outlasts_round(unchanged_us: u64, took: Duration) -> bool {
    unchanged_us > (took + took / CLOCK_RATE_DIVISOR).as_micros() as u64 + 1
}

#[derive(Default)]
pub struct Reader {
    /// A permit for each byte. It has at least [`MAX_REQUEST_BYTES`].
    pub memory: Option<Arc<Semaphore>>,
    pub reserved: Option<OwnedSemaphorePermit>,
}

impl Reader {
    /// Fails with a conflict if a key changes meanwhile. Waiting for memory puts `deadline` off.
    pub async fn read(
        &mut self,
        shards: &impl Shards,
        parts: &Parts,
        deadline: &mut Duration,
    ) -> Result<TxnResponse, Error> {
        let (first, took) = self.first_round(shards, parts, deadline).await?;
        if first.len() > 1 && !first.iter().all(|peek| outlasts_round(peek.unchanged_us, took)) {
            let second = self.round(shards, parts, Some(&first), *deadline).await?;
            let has_held = |(then, now): (&PeekResponse, PeekResponse)| {
                then.fingerprint == now.fingerprint && now.was_put == Some(false)
            };
            if !first.iter().zip(second).all(has_held) {
                return Err(conflict());
            }
        }
        merge(parts, first)
    }

    /// Each shard's answer is of its own moment.
    pub async fn read_apart(
        &mut self,
        shards: &impl Shards,
        parts: &Parts,
        deadline: &mut Duration,
    ) -> Result<TxnResponse, Error> {
        merge(parts, self.first_round(shards, parts, deadline).await?.0)
    }

    /// Also returns how long it took. It is made again if the values first need memory.
    async fn first_round(
        &mut self,
        shards: &impl Shards,
        parts: &Parts,
        deadline: &mut Duration,
    ) -> Result<(Vec<PeekResponse>, Duration), Error> {
        loop {
            let sent_at = shards.stopwatch();
            let peeks = self.round(shards, parts, None, *deadline).await?;
            let is_short = peeks.iter().any(|peek| peek.omitted_bytes > 0);
            let Some(memory) = self.memory.clone().filter(|_| is_short) else {
                return Ok((peeks, shards.stopwatch() - sent_at));
            };
            let size = |peek: PeekResponse| peek.omitted_bytes + peek.encoded_len() as u64;
            let bytes: u64 = peeks.into_iter().map(size).sum();
            if bytes > MAX_REQUEST_BYTES as u64 {
                return Err(too_large());
            }
            let began = shards.now();
            self.reserved =
                Some(memory.acquire_many_owned(bytes as u32).await.expect("never closed"));
            *deadline += shards.now() - began;
        }
    }

    async fn round(
        &self,
        shards: &impl Shards,
        parts: &Parts,
        earlier: Option<&[PeekResponse]>,
        deadline: Duration,
    ) -> Result<Vec<PeekResponse>, Error> {
        let is_bounded = self.memory.is_some() && self.reserved.is_none() && earlier.is_none();
        let reads: usize = parts.by_shard.values().map(|part| part.success.len()).sum();
        let bytes_per_read = if is_bounded { UNRESERVED_BYTES.div_ceil(reads.max(1)) } else { 0 };
        let calls = parts.by_shard.iter().enumerate().map(|(at, (&shard, part))| {
            let peek = PeekRequest {
                part: Some(part.clone()),
                attempt: 0,
                after_position: earlier.map(|earlier| earlier[at].position),
                wait: true,
                max_bytes: (bytes_per_read * part.success.len()) as u32,
            };
            (shard, peek.into())
        });
        all_of(shards.call_all(calls.collect(), deadline).await)
    }
}

fn merge(parts: &Parts, peeks: Vec<PeekResponse>) -> Result<TxnResponse, Error> {
    let votes = peeks.into_iter().map(|peek| peek.vote.unwrap_or_default());
    parts.merge(parts.by_shard.keys().copied().zip(votes).collect())
}
