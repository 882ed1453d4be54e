//! One transaction, through all of its attempts.
//!
//! An attempt waits for others' pins only while all its own are on lower shards, so no two wait for
//! each other. It first tries every shard at once without waiting, and after conflicts goes in order.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use bytes::Bytes;
use prost::Message;
use ringkeep_proto::internal::UnitReply;
use ringkeep_proto::limits::{
    DEFAULT_PAGE_ITEMS, MAX_PAGE_BYTES, MAX_PIN_TTL_MS, MAX_REQUEST_BYTES, MAX_TXN_KEYS,
    MIN_HUGE_ITEMS,
};
use ringkeep_proto::slot::{shard_of, shards_of_prefix};
use ringkeep_proto::v1::{self, Error, ErrorCode, Operation, Outcome, TxnRequest, TxnResponse};
use ringkeep_proto::{Touch, v1::Verdict};
use tokio::sync::OwnedSemaphorePermit;

use super::parts::{Parts, Votes, room_after};
use super::peek::{ReadMemory, Reader};
use super::{Finish, Shards, all_of, call, conflict, is_conflict};
use crate::router::as_refusal;

/// Outlasts a failover. It is also how long a dead client's pins stay.
const MIN_PIN_TTL: Duration = Duration::from_secs(2);
const MAX_PIN_TTL: Duration = Duration::from_secs(30);
/// The conflicts after which a reader or a closure takes pins first.
const OPTIMISTIC_TRIES: u32 = 2;
/// A huge transaction goes to one shard at a time, so that it leaves the nodes time for Raft. Each of
/// its keys and elements adds this to its deadline, and to the life of its pins.
const ITEM_TIME: Duration = Duration::from_micros(40);
const MAX_BACKOFF: Duration = Duration::from_millis(100);

pub struct Coordinator<S> {
    shards: S,
    began: Duration,
    deadline: Duration,
    /// The pins that were taken ahead of the reads.
    attempt: Option<Attempt>,
    conflicts: u32,
    /// What it has been given for being huge.
    extra_time: Duration,
    finishes_later: bool,
    /// If unset, it is the highest shard of each attempt.
    primary: Option<u32>,
    max_keys: usize,
    reader: Reader,
    /// What earlier runs touched, by namespace, key and whether that is a prefix: whether they wrote.
    touched: BTreeMap<(String, Bytes, bool), bool>,
}

struct Attempt {
    id: u64,
    primary: u32,
    /// Those that were sent a prepare.
    shards: BTreeSet<u32>,
    deadline_us: Option<u64>,
    replies: Vec<UnitReply>,
}

/// Going in order takes a round for each shard, with pins held all the while. So the more shards there
/// are, the more often it pays to try them all at once.
fn tries_at_once(shards: usize) -> u32 {
    match shards {
        ..=2 => 0,
        3..=4 => 1,
        _ => 3,
    }
}

impl Attempt {
    fn end(self, verdict: Verdict) -> Finish {
        Finish { attempt: self.id, primary: self.primary, participants: self.shards, verdict }
    }
}

impl<S: Shards> Coordinator<S> {
    pub fn new(shards: S, timeout: Duration) -> Self {
        let began = shards.now();
        let deadline = began.saturating_add(timeout);
        Self {
            shards,
            began,
            deadline,
            attempt: None,
            conflicts: 0,
            extra_time: Duration::ZERO,
            finishes_later: false,
            primary: None,
            max_keys: MAX_TXN_KEYS,
            reader: Reader::default(),
            touched: BTreeMap::new(),
        }
    }

    /// Returns from a commit once it is decided. That is for a process that stays to finish it,
    /// since until then others wait for its keys.
    pub fn finishing_later(self) -> Self {
        Self { finishes_later: true, ..self }
    }

    pub fn with_max_keys(self, max_keys: usize) -> Self {
        Self { max_keys, ..self }
    }

    /// Has this shard decide every attempt.
    pub fn decided_by(self, primary: u32) -> Self {
        Self { primary: Some(primary), ..self }
    }

    /// Has large reads wait their turn for this many bytes, before they fetch their values.
    pub fn reserve_from(&mut self, memory: Option<ReadMemory>) {
        self.reader.memory = memory;
    }

    /// The memory that it has taken, to be kept for as long as what it has read.
    pub fn take_reserved(&mut self) -> Option<OwnedSemaphorePermit> {
        self.reader.reserved.take()
    }

    pub fn has_pins(&self) -> bool {
        self.attempt.is_some()
    }

    /// Runs a valid request, however many attempts that takes.
    pub async fn run(&mut self, request: TxnRequest) -> Result<TxnResponse, Error> {
        let only_reads = request.only_reads();
        let mut parts = self.split(request)?;
        for conflicts in 0.. {
            let result = if only_reads && conflicts < OPTIMISTIC_TRIES {
                self.reader.read(&self.shards, &parts, &mut self.deadline).await
            } else if parts.by_shard.len() <= 1 {
                return self.run_on_one_shard(&mut parts).await.map_err(|error| match only_reads {
                    true => as_refusal(error),
                    false => error,
                });
            } else {
                let in_order = conflicts >= tries_at_once(parts.by_shard.len());
                let highest = parts.by_shard.keys().next_back().copied().unwrap_or(0);
                self.commit_parts(&parts, self.new_attempt(highest), in_order, true).await
            };
            match result {
                Err(error) if is_conflict(&error) => self.back_off(conflicts).await?,
                Err(error) if only_reads => return Err(as_refusal(error)),
                result => return result,
            }
        }
        Err(conflict())
    }

    /// Makes valid reads, each on its shard. They are not of one instant, so [`Self::commit`] must
    /// guard what they found. With pins it fails rather than wait for another's.
    pub async fn read(&mut self, reads: Vec<(u32, Operation)>) -> Result<Vec<Outcome>, Error> {
        let Some(attempt) = self.attempt.as_ref().map(|attempt| attempt.id) else {
            let outcomes = match <[_; 1]>::try_from(reads) {
                Ok([(shard, read)]) => vec![self.shards.call(shard, read, self.deadline).await],
                Err(reads) => Box::pin(self.shards.call_all(reads, self.deadline)).await,
            };
            return outcomes.iter().find_map(Outcome::error).cloned().map_or(Ok(outcomes), Err);
        };
        self.note(reads.iter().filter_map(|(_, read)| read.touch()));
        let peek = |(shard, read)| {
            let part = Some(TxnRequest { success: vec![read], ..Default::default() });
            (shard, v1::PeekRequest { part, attempt, ..Default::default() }.into())
        };
        let peeks =
            Box::pin(self.shards.call_all(reads.into_iter().map(peek).collect(), self.deadline))
                .await;
        let outcome = |peek: v1::PeekResponse| {
            let outcome = peek.vote.and_then(|mut vote| vote.success.pop()).unwrap_or_default();
            outcome.error().cloned().map_or(Ok(outcome), Err)
        };
        all_of(peeks)?.into_iter().map(outcome).collect()
    }

    /// As [`Self::read`], with one call to each shard, and within the memory that it may reserve.
    pub async fn read_by_shard(&mut self, request: TxnRequest) -> Result<Vec<Outcome>, Error> {
        let count = self.shards.count();
        if self.has_pins() {
            let route = |read: Operation| Ok((read.shard(count)?.unwrap_or(0), read));
            let reads = request.success.into_iter().map(route).collect::<Result<_, Error>>()?;
            return self.read(reads).await;
        }
        let parts = self.split(request)?;
        Ok(self.reader.read_apart(&self.shards, &parts, &mut self.deadline).await?.outcomes)
    }

    /// As [`Self::read`], for every key with a prefix. They are in byte order.
    pub async fn list(
        &mut self,
        namespace: &str,
        prefix: &Bytes,
        omit_values: bool,
    ) -> Result<Vec<v1::Item>, Error> {
        let shards = shards_of_prefix(prefix, self.shards.count());
        let page = |start_key| v1::ScanShardRequest {
            namespace: namespace.into(),
            prefix: prefix.clone(),
            start_key,
            limit: DEFAULT_PAGE_ITEMS,
            max_bytes: MAX_PAGE_BYTES,
            omit_values,
            consistency: 0,
        };
        Operation::from(page(Bytes::new())).validate()?;
        let (mut items, mut bytes) = (Vec::new(), 0);
        let mut next: Vec<_> = shards.map(|shard| (shard, Bytes::new())).collect();
        while !next.is_empty() {
            let shards: Vec<_> = next.iter().map(|&(shard, _)| shard).collect();
            let reads = next.drain(..).map(|(shard, from)| (shard, page(from).into())).collect();
            for (shard, outcome) in shards.into_iter().zip(self.read(reads).await?) {
                bytes += outcome.encoded_len();
                let page = v1::ScanShardResponse::try_from(outcome)?;
                next.extend(page.next_key.map(|from| (shard, from)));
                items.extend(page.items);
            }
            if items.len() > self.max_keys || bytes > MAX_REQUEST_BYTES {
                let message = format!(
                    "a transaction or script can list at most {} keys or 64 MiB; give a longer prefix",
                    self.max_keys
                );
                return Err(Error::new(ErrorCode::LimitExceeded, message));
            }
        }
        items.sort_by(|a, b| a.key.cmp(&b.key));
        Ok(items)
    }

    /// Runs a valid request whose guards are what was read. If one fails, that is a conflict.
    pub async fn commit(&mut self, mut request: TxnRequest) -> Result<Vec<Outcome>, Error> {
        let is_guarded = !request.guards.is_empty() || !request.range_guards.is_empty();
        if is_guarded || self.attempt.is_some() {
            self.note(request.touches());
        } else if let ([write], [], None) =
            (&request.success[..], &request.failure[..], &request.fence)
            && let Some((_, key)) = write.key().filter(|_| write.fence().is_none())
        {
            // One write needs no transaction.
            let (shard, write) = (shard_of(key, self.shards.count()), request.success.remove(0));
            let outcome = self.shards.call(shard, write, self.deadline).await;
            return outcome.error().cloned().map_or(Ok(vec![outcome]), Err);
        }
        let response = match self.attempt.take() {
            None => Box::pin(self.run(request)).await?,
            Some(attempt) => {
                let only_reads = request.only_reads();
                let parts = self.split(request)?;
                let result = Box::pin(self.commit_parts(&parts, attempt, false, false)).await;
                result.map_err(|error| if only_reads { as_refusal(error) } else { error })?
            }
        };
        if response.succeeded { Ok(response.outcomes) } else { Err(conflict()) }
    }

    /// As [`Self::commit`], in one attempt that always ends in a decision, which keeps `replies`.
    /// Unless it `may_wait`, a pin in its way is a conflict.
    pub async fn commit_once(
        &mut self,
        request: TxnRequest,
        replies: Vec<UnitReply>,
        may_wait: bool,
    ) -> Result<(), Error> {
        if !request.guards.is_empty() || self.has_pins() {
            self.note(request.touches());
        }
        let parts = self.split(request)?;
        let may_wait = may_wait && !self.has_pins();
        let attempt = self.attempt.take().unwrap_or_else(|| self.new_attempt(0));
        let attempt = Attempt { replies, ..attempt };
        let response = self.commit_parts(&parts, attempt, false, may_wait).await?;
        if response.succeeded { Ok(()) } else { Err(conflict()) }
    }

    /// Ends a run that has read, decided and tried to commit, with its `failure` if it has one. Returns
    /// whether to run again, which is after a conflict. Otherwise it lets go of pins that it took ahead.
    pub async fn end_run(&mut self, failure: Option<&Error>) -> Result<bool, Error> {
        let must_run_again = failure.is_some_and(is_conflict);
        // Boxed, so that the usual end makes a small future.
        if must_run_again {
            Box::pin(self.retry()).await?;
        } else if self.has_pins() {
            Box::pin(self.release()).await;
        }
        Ok(must_run_again)
    }

    /// Gets ready to read again after a conflict. After a few, it first pins all that was touched,
    /// waiting its turn, so the next run cannot lose unless it touches more.
    async fn retry(&mut self) -> Result<(), Error> {
        loop {
            self.release().await;
            self.back_off(self.conflicts.saturating_sub(OPTIMISTIC_TRIES)).await?;
            self.conflicts += 1;
            if self.conflicts < OPTIMISTIC_TRIES {
                return Ok(());
            }
            match self.pin_touched().await {
                Err(error) if is_conflict(&error) => {}
                result => return result,
            }
        }
    }

    /// Lets go of the pins of a transaction that will not commit.
    async fn release(&mut self) {
        if let Some(attempt) = self.attempt.take() {
            attempt.end(Verdict::Aborted).run(&self.shards).await;
        }
    }

    /// Adds to what is pinned after a few conflicts. A commit notes all that it names.
    pub fn note<'a>(&mut self, touches: impl Iterator<Item = Touch<'a>>) {
        for Touch { namespace, key, is_prefix, writes } in touches {
            if self.touched.len() < 2 * self.max_keys {
                *self.touched.entry((namespace.into(), key.clone(), is_prefix)).or_default() |=
                    writes;
            }
        }
    }

    async fn pin_touched(&mut self) -> Result<(), Error> {
        let (mut by_shard, count) = (BTreeMap::<u32, Vec<_>>::new(), self.shards.count());
        for ((namespace, key, is_prefix), &writes) in &self.touched {
            let (touch, own) =
                (Touch { namespace, key, is_prefix: *is_prefix, writes }, shard_of(key, count));
            for shard in if *is_prefix { shards_of_prefix(key, count) } else { own..own + 1 } {
                by_shard.entry(shard).or_default().push(touch.to_pin());
            }
        }
        let Some(&primary) = by_shard.keys().next_back() else { return Ok(()) };
        let mut attempt = self.new_attempt(primary);
        for (shard, pins) in by_shard {
            let request = v1::PrepareRequest { pins, wait: true, ..Default::default() };
            if let Err(error) = self.prepare(&mut attempt, vec![(shard, request)]).await {
                attempt.end(Verdict::Aborted).run(&self.shards).await;
                return Err(error);
            }
        }
        self.attempt = Some(attempt);
        Ok(())
    }

    fn split(&mut self, request: TxnRequest) -> Result<Parts, Error> {
        let parts = Parts::split(request, self.shards.count())?;
        if parts.items() >= MIN_HUGE_ITEMS {
            let extra_time = self.extra_time.max(ITEM_TIME * parts.items() as u32);
            self.deadline = self.deadline.saturating_add(extra_time - self.extra_time);
            self.extra_time = extra_time;
        }
        Ok(parts)
    }

    fn is_huge(&self) -> bool {
        !self.extra_time.is_zero()
    }

    async fn run_on_one_shard(&self, parts: &mut Parts) -> Result<TxnResponse, Error> {
        let (shard, part) = parts.by_shard.pop_first().unwrap_or_default();
        let TxnResponse { succeeded, outcomes } =
            call(&self.shards, shard, part, self.deadline).await?;
        let (success, failure) = if succeeded { (outcomes, vec![]) } else { (vec![], outcomes) };
        parts.merge([(shard, v1::Vote { guards_hold: succeeded, success, failure })].into())
    }

    async fn commit_parts(
        &self,
        parts: &Parts,
        mut attempt: Attempt,
        in_order: bool,
        may_wait: bool,
    ) -> Result<TxnResponse, Error> {
        let (result, verdict) = match self.decide(&mut attempt, parts, in_order, may_wait).await {
            // Only the primary knows, and the nodes will ask it.
            Err(error) if error.code().is_ambiguous() => return Err(error),
            Err(error) => (Err(error), Verdict::Aborted),
            Ok((response, false)) => (Ok(response), Verdict::Aborted),
            Ok((response, true)) => {
                attempt.shards.remove(&attempt.primary);
                let verdict = if response.succeeded { Verdict::Success } else { Verdict::Failure };
                (Ok(response), verdict)
            }
        };
        match attempt.end(verdict) {
            finish if self.is_huge() => finish.run_one_by_one(&self.shards).await,
            // An attempt that is tried again must not meet its own pins.
            finish if self.finishes_later && verdict == Verdict::Success => {
                self.shards.finish_later(finish)
            }
            finish => finish.run(&self.shards).await,
        }
        result
    }

    /// Returns the response, and whether the primary has committed.
    async fn decide(
        &self,
        attempt: &mut Attempt,
        parts: &Parts,
        in_order: bool,
        may_wait: bool,
    ) -> Result<(TxnResponse, bool), Error> {
        let (primary, mut votes) = (attempt.primary, Votes::new());
        let others: Vec<_> =
            parts.by_shard.iter().filter(|&(&shard, _)| shard != primary).collect();
        for round in others.chunks(if in_order || self.is_huge() { 1 } else { usize::MAX }) {
            let request = |&(&shard, part): &(&u32, &TxnRequest)| {
                (
                    shard,
                    v1::PrepareRequest {
                        part: Some(part.clone()),
                        wait: in_order,
                        ..Default::default()
                    },
                )
            };
            let requests = round.iter().map(request).collect();
            votes.extend(self.prepare(attempt, requests).await?);
            if votes.values().any(|vote| !vote.guards_hold) && parts.ends_at_failed_guard() {
                return Ok((TxnResponse::default(), false));
            }
        }
        let request = v1::DecideRequest {
            attempt: attempt.id,
            part: parts.by_shard.get(&primary).cloned(),
            participants: attempt
                .shards
                .iter()
                .copied()
                .filter(|&shard| shard != primary)
                .collect(),
            deadline_us: attempt.deadline_us.unwrap_or(0),
            guards_hold: votes.values().all(|vote| vote.guards_hold),
            success_room: room_after(votes.values().flat_map(|vote| &vote.success)),
            failure_room: room_after(votes.values().flat_map(|vote| &vote.failure)),
            wait: may_wait && attempt.shards.last().is_none_or(|&last| last < primary),
            replies: std::mem::take(&mut attempt.replies),
            forget: self.shards.take_finished(primary),
        };
        let v1::DecideResponse { vote } =
            call(&self.shards, primary, request, self.deadline).await?;
        votes.insert(primary, vote.unwrap_or_default());
        // The primary commits exactly if the branch has no error on any shard.
        Ok((parts.merge(votes)?, true))
    }

    fn new_attempt(&self, highest_shard: u32) -> Attempt {
        let id = self.shards.random().max(1);
        let primary = self.primary.unwrap_or(highest_shard);
        Attempt { id, primary, shards: BTreeSet::new(), deadline_us: None, replies: Vec::new() }
    }

    async fn prepare(
        &self,
        attempt: &mut Attempt,
        requests: Vec<(u32, v1::PrepareRequest)>,
    ) -> Result<Votes, Error> {
        // An attempt that ran out of time gives the next one more.
        let ttl = (2 * (self.shards.now() - self.began)).clamp(MIN_PIN_TTL, MAX_PIN_TTL);
        let ttl_ms = (ttl + self.extra_time).as_millis().min(MAX_PIN_TTL_MS.into()) as u32;
        let (id, primary) = (attempt.id, attempt.primary);
        let shards: Vec<u32> = requests.iter().map(|&(shard, _)| shard).collect();
        attempt.shards.extend(&shards);
        let call = |(shard, request)| {
            (shard, v1::PrepareRequest { attempt: id, primary, ttl_ms, ..request }.into())
        };
        let outcomes =
            self.shards.call_all(requests.into_iter().map(call).collect(), self.deadline).await;
        // Before its decision, no failure of a transaction is ambiguous.
        let prepared: Vec<v1::PrepareResponse> = all_of(outcomes).map_err(as_refusal)?;
        let deadlines = prepared.iter().map(|prepared| prepared.deadline_us);
        attempt.deadline_us = deadlines.chain(attempt.deadline_us).min();
        Ok(shards
            .into_iter()
            .zip(prepared.into_iter().map(|p| p.vote.unwrap_or_default()))
            .collect())
    }

    async fn back_off(&self, conflicts: u32) -> Result<(), Error> {
        if conflicts > 0 {
            let most = MAX_BACKOFF.min(Duration::from_millis(1 << conflicts.min(16)));
            self.shards
                .sleep(Duration::from_micros(self.shards.random() % most.as_micros() as u64))
                .await;
        }
        let message = "timed out: the transaction kept meeting others; allow more time, or have \
                       fewer work on the same keys";
        (self.shards.now() < self.deadline)
            .then_some(())
            .ok_or_else(|| Error::new(ErrorCode::Busy, message))
    }
}
