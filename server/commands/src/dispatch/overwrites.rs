//! Commits the strings that many connections overwrite on several shards, in one transaction.
//!
//! A pipeline of 16 `SET`s meets about ten shards, and a transaction makes two entries on each. So
//! writers share one round. They have no key in common, so each keeps its own changes and events, and
//! [`sharing`](super::sharing) keeps their troubles apart.

use std::collections::VecDeque;
use std::time::Duration;

use foldhash::HashSet;
use prost::Message;
use ringkeep_proto::slot::shard_of;
use ringkeep_proto::v1::{Error, ErrorCode, Level, Operation, TxnRequest};
use ringkeep_routing::commit::{Coordinator, Shards, is_conflict};

use super::Node;
use super::sharing::Impatient;
use crate::Unit;
use crate::draft::{Draft, Key, Pace};
use crate::reply::Reply;
use crate::unit::{Passed, pass};

const MAX_ROUND_KEYS: usize = 2_048;
const MAX_ROUND_BYTES: usize = 1 << 20;
/// With this many under way, writers gather until they fill another.
const EAGER_ROUNDS: usize = 2;
const MAX_CONSIDERED_WRITERS: usize = 256;
/// For a shard other than the primary, and for a writer's wait.
pub const TIMEOUT: Duration = Duration::from_millis(200);
/// After a shard has not answered, writers go alone for so long.
const REST: Duration = Duration::from_secs(2);

/// What one connection's units write.
pub struct Overwrites {
    writes: Vec<Operation>,
    bytes: usize,
    /// Sorted, and distinct.
    shards: Vec<u32>,
    key_hashes: Vec<u32>,
}

/// A node's writers, each with what its caller needs to answer it.
pub struct Writers<T> {
    waiting: VecDeque<(Overwrites, T)>,
    waiting_keys: usize,
    /// Of the rounds under way.
    busy_keys: HashSet<u32>,
    rounds: usize,
    /// Any key may meet another node's transaction. So this halves at a conflict, and grows slowly.
    max_keys: usize,
    rests_until: Duration,
}

pub struct Round<T> {
    pub writers: Vec<T>,
    primary: u32,
    writes: Vec<Operation>,
    key_hashes: Vec<u32>,
}

impl Overwrites {
    /// `None` unless the units only overwrite strings, of several shards. The replies hold once a
    /// round has committed.
    pub fn of(node: &impl Node, units: &[Unit]) -> Option<(Self, Vec<Reply>)> {
        let mut calls = units.iter().flat_map(Unit::calls);
        if units.iter().flat_map(Unit::keys).nth(1).is_none()
            || !calls.all(|call| call.command.level == Level::Write && call.is_plain())
        {
            return None;
        }
        let mut draft = Draft::new(0);
        draft.now_us = node.cluster_time_us();
        let Ok(Passed::Replies(replies)) = pass(&mut draft, units, Pace::Brief, None) else {
            return None;
        };
        let request = draft.take_transaction();
        let keys = request.success.iter().filter_map(Operation::key).map(|(_, key)| key);
        let mut shards: Vec<_> =
            keys.clone().map(|key| shard_of(key, node.shards().count())).collect();
        shards.sort_unstable();
        shards.dedup();
        let (key_hashes, bytes) =
            (keys.map(|key| Key::hash_of(key)).collect(), request.encoded_len());
        (shards.len() > 1 && bytes <= MAX_ROUND_BYTES && request.validate().is_ok())
            .then_some((Self { writes: request.success, bytes, shards, key_hashes }, replies))
    }

    fn is_on(&self, shard: u32) -> bool {
        self.shards.binary_search(&shard).is_ok()
    }

    fn meets(&self, busy_keys: &HashSet<u32>) -> bool {
        self.key_hashes.iter().any(|key| busy_keys.contains(key))
    }
}

impl<T> Default for Writers<T> {
    fn default() -> Self {
        let (waiting, waiting_keys, busy_keys, rounds, rests_until) = Default::default();
        Self { waiting, waiting_keys, busy_keys, rounds, max_keys: MAX_ROUND_KEYS, rests_until }
    }
}

impl<T> Writers<T> {
    /// Returns false if the writer must go alone.
    pub fn join(&mut self, overwrites: Overwrites, writer: T, now: Duration) -> bool {
        if now >= self.rests_until {
            self.waiting_keys += overwrites.key_hashes.len();
            self.waiting.push_back((overwrites, writer));
        }
        now >= self.rests_until
    }

    /// Returns whether the writer was still waiting.
    pub fn leave(&mut self, is_it: impl Fn(&T) -> bool) -> bool {
        let at = self.waiting.iter().position(|(_, writer)| is_it(writer));
        let left = at.and_then(|at| self.waiting.remove(at));
        left.inspect(|(own, _)| self.waiting_keys -= own.key_hashes.len()).is_some()
    }

    pub fn is_round_due(&self) -> bool {
        !self.waiting.is_empty()
            && (self.rounds < EAGER_ROUNDS || self.waiting_keys >= self.max_keys)
    }

    /// The oldest writer whose keys are free, with those that have its most common shard.
    pub fn start_round(&mut self) -> Option<Round<T>> {
        let considered = self.waiting.len().min(MAX_CONSIDERED_WRITERS);
        let all = || self.waiting.range(..considered).map(|(overwrites, _)| overwrites);
        let oldest = all().find(|own| self.is_round_due() && !own.meets(&self.busy_keys))?;
        let users = |&shard: &u32| all().filter(|other| other.is_on(shard)).count();
        let primary = oldest.shards.iter().copied().max_by_key(users)?;

        let (writers, writes, key_hashes) = Default::default();
        let (mut round, mut bytes) = (Round { writers, primary, writes, key_hashes }, 0);
        let mut passed_over = Vec::new();
        for (own, writer) in self.waiting.drain(..considered) {
            let fits = round.key_hashes.len() + own.key_hashes.len() <= self.max_keys
                && bytes + own.bytes <= MAX_ROUND_BYTES;
            if (fits || bytes == 0) && own.is_on(primary) && !own.meets(&self.busy_keys) {
                bytes += own.bytes;
                self.busy_keys.extend(&own.key_hashes);
                round.key_hashes.extend(own.key_hashes);
                round.writes.extend(own.writes);
                round.writers.push(writer);
            } else {
                passed_over.push((own, writer));
            }
        }
        passed_over.into_iter().rev().for_each(|writer| self.waiting.push_front(writer));
        self.waiting_keys -= round.key_hashes.len();
        self.rounds += 1;
        Some(round)
    }

    pub fn end_round(&mut self, round: &Round<T>, ended: &Result<(), Error>, now: Duration) {
        self.rounds -= 1;
        round.key_hashes.iter().for_each(|key| _ = self.busy_keys.remove(key));
        match ended {
            Ok(()) => self.max_keys = MAX_ROUND_KEYS.min(self.max_keys + self.max_keys / 16 + 1),
            Err(error) if is_conflict(error) || error.code() == ErrorCode::NamespaceFull => {
                self.max_keys = self.max_keys.min(round.key_hashes.len() / 2)
            }
            Err(_) => self.rests_until = now + REST,
        }
    }
}

impl<T> Round<T> {
    /// After an error that is not ambiguous, nothing has changed and each writer must go alone.
    pub async fn commit(&mut self, node: &impl Node) -> Result<(), Error> {
        let (primary, success) = (self.primary, std::mem::take(&mut self.writes));
        let shards = Impatient { shards: node.shards().clone(), primary, timeout: TIMEOUT };
        let mut coordinator =
            Coordinator::new(shards, node.timeout()).decided_by(primary).finishing_later();
        // One writer's key may be pinned for a shard that the others do not need.
        coordinator
            .commit_once(TxnRequest { success, ..Default::default() }, Vec::new(), false)
            .await
    }
}
