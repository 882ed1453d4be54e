//! Reads several shards as of one moment, with no log entry and no pin.
//!
//! Each leader says for how long its keys had not changed. If that is longer than the whole round
//! took, all of them held when it began. Otherwise a second round asks whether any answer has changed,
//! and if none has, all held at the moment between the two.

use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::{Either, OptionFuture, select};
use prost::Message;
use ringkeep_proto::limits::{MAX_REQUEST_BYTES, MAX_VALUE_BYTES};
use ringkeep_proto::v1::{Error, ErrorCode, PeekRequest, PeekResponse, TxnResponse};
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use super::parts::Parts;
use super::{Shards, all_of, conflict};
use crate::wire::gather::too_large;

/// Clocks on two machines may differ in rate by this part.
const CLOCK_RATE_DIVISOR: u32 = 8;
/// A read may fetch this much before it has reserved any memory.
const UNRESERVED_BYTES: usize = 1 << 20;
const MAX_SMALL_BYTES: usize = MAX_VALUE_BYTES + UNRESERVED_BYTES;

/// Whether a key that its leader found unchanged for so long was the same when the round began.
pub fn outlasts_round(unchanged_us: u64, took: Duration) -> bool {
    unchanged_us > (took + took / CLOCK_RATE_DIVISOR).as_micros() as u64 + 1
}

/// A permit for each byte that a node's large reads may hold. Those of up to about one value have their
/// own, so that they do not wait behind far larger ones.
#[derive(Clone)]
pub struct ReadMemory {
    small: Arc<Semaphore>,
    large: Arc<Semaphore>,
    max_wait: Option<Duration>,
}

impl Default for ReadMemory {
    fn default() -> Self {
        let [small, large] =
            [MAX_REQUEST_BYTES / 2, MAX_REQUEST_BYTES].map(|n| Semaphore::new(n).into());
        Self { small, large, max_wait: None }
    }
}

impl ReadMemory {
    /// For a write, whose client would send it again if it waited longer.
    pub fn waiting_at_most(self, span: Duration) -> Self {
        Self { max_wait: Some(span), ..self }
    }

    async fn reserve(
        self,
        shards: &impl Shards,
        bytes: u32,
    ) -> Result<OwnedSemaphorePermit, Error> {
        let memory = if bytes as usize <= MAX_SMALL_BYTES { self.small } else { self.large };
        let timer = OptionFuture::from(self.max_wait.map(|span| shards.sleep(span)));
        let timer = async {
            if timer.await.is_none() {
                std::future::pending().await
            }
        };
        match select(pin!(memory.acquire_many_owned(bytes)), pin!(timer)).await {
            Either::Left((permit, _)) => Ok(permit.expect("never closed")),
            Either::Right(_) => Err(Error::new(
                ErrorCode::Busy,
                "the node has no memory for the values, since other clients read large replies slowly",
            )),
        }
    }
}

#[derive(Default)]
pub struct Reader {
    pub memory: Option<ReadMemory>,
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
            let needed = if bytes > UNRESERVED_BYTES as u64 { bytes as u32 } else { 0 };
            self.reserved = Some(memory.reserve(shards, needed).await?);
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
