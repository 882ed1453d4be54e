//! A node's blocked clients, and the polls by which it learns when it is their turn.
//!
//! A blocking command is an ordinary unit that is run again. While it finds nothing, its client waits in
//! a *line* for each of its keys. The node polls each key's leader with the first client of its line, and
//! the leader wakes the node whose client came first. So clients are served in order across the cluster,
//! and a change of a key wakes one. Keys share a poll by *bucket*, so idle clients cost next to nothing.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use bytes::Bytes;
use ringkeep_proto::internal::{self, AwaitKeysRequest, AwaitKeysResponse};
use ringkeep_proto::slot::shard_of;

use crate::draft::Key;

const BUCKETS_PER_SHARD: u32 = 8;

/// What a command waits for.
pub struct Blocking {
    /// `None` waits for ever.
    pub timeout: Option<Duration>,
    pub lines: Vec<Line>,
    /// Where a key is among its arguments, and an id that stands for that stream's latest.
    pub latest_ids: Vec<(usize, usize)>,
    /// If set, it waits on while a key holds another type, and none holds this one.
    pub awaited_type: Option<&'static str>,
}

#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
pub struct Line {
    pub key: Key,
    /// Clients with one name compete for the same elements. With none, they only read.
    pub name: Option<Bytes>,
}

/// A shard, and a number within it.
pub type BucketId = (u32, u32);

/// The time of arrival, and a number of the node's.
pub type WaiterId = (u64, u64);

/// Each waiter has what its caller needs to wake it.
pub struct Waiters<T> {
    shards: u32,
    rng: fastrand::Rng,
    waiters: BTreeMap<WaiterId, Waiter<T>>,
    last_number: u64,
    buckets: BTreeMap<BucketId, Bucket>,
    /// Those whose leaders have not been told the latest.
    outdated: BTreeSet<BucketId>,
}

struct Waiter<T> {
    /// Each with the version at which its key had nothing.
    lines: BTreeMap<Line, u64>,
    /// The line and the version that it is trying for.
    woken_by: Option<(Line, u64)>,
    waker: T,
}

#[derive(Default)]
struct Bucket {
    poller: u64,
    sequence: u64,
    lines: BTreeMap<Line, BTreeSet<WaiterId>>,
}

pub struct Poll {
    pub request: AwaitKeysRequest,
    bucket: BucketId,
    /// Each with the waiter whose turn it asks for.
    lines: Vec<(Line, Option<WaiterId>)>,
}

impl<T> Waiters<T> {
    pub fn new(shards: u32, seed: u64) -> Self {
        let (waiters, buckets, outdated) = Default::default();
        Self {
            shards,
            rng: fastrand::Rng::with_seed(seed),
            waiters,
            last_number: 0,
            buckets,
            outdated,
        }
    }

    fn bucket_of(&self, line: &Line) -> BucketId {
        (shard_of(&line.key.name, self.shards), Key::hash_of(&line.key.name) % BUCKETS_PER_SHARD)
    }

    pub fn join(&mut self, arrived_at_us: u64, lines: Vec<Line>, waker: T) -> WaiterId {
        self.last_number += 1;
        let id = (arrived_at_us.max(1), self.last_number);
        for line in &lines {
            let bucket = self.bucket_of(line);
            let new = || Bucket { poller: self.rng.u64(..), ..Bucket::default() };
            let lines = &mut self.buckets.entry(bucket).or_insert_with(new).lines;
            lines.entry(line.clone()).or_default().insert(id);
        }
        let lines = lines.into_iter().map(|line| (line, 0)).collect();
        self.waiters.insert(id, Waiter { lines, woken_by: None, waker });
        self.note_change(id);
        id
    }

    pub fn leave(&mut self, id: WaiterId) {
        self.note_change(id);
        for line in self.waiters.remove(&id).into_iter().flat_map(|waiter| waiter.lines.into_keys())
        {
            let Some(Bucket { lines, .. }) = self.buckets.get_mut(&self.bucket_of(&line)) else {
                continue;
            };
            if lines.get_mut(&line).is_some_and(|all| all.remove(&id) && all.is_empty()) {
                lines.remove(&line);
            }
        }
    }

    /// A waiter that was woken has tried, and goes on waiting. If it `has_looked`, there was nothing.
    pub fn wait_on(&mut self, id: WaiterId, has_looked: bool) {
        if let Some(waiter) = self.waiters.get_mut(&id) {
            waiter.lines.extend(waiter.woken_by.take().filter(|_| has_looked));
        }
        self.note_change(id);
    }

    /// A leader hears only of the first of a line that takes turns.
    fn note_change(&mut self, id: WaiterId) {
        for line in self.waiters.get(&id).into_iter().flat_map(|waiter| waiter.lines.keys()) {
            let bucket = self.bucket_of(line);
            if line.name.is_none() || self.buckets[&bucket].lines[line].first() == Some(&id) {
                self.outdated.insert(bucket);
            }
        }
    }

    /// The buckets that need a new poll now, in place of any that is under way.
    pub fn take_outdated(&mut self) -> BTreeSet<BucketId> {
        std::mem::take(&mut self.outdated)
    }

    /// One that has no lines is the bucket's last, until it is outdated again.
    pub fn poll(&mut self, id: BucketId) -> Poll {
        let bucket = self.buckets.entry(id).or_default();
        bucket.sequence += 1;
        let (poller, sequence) = (bucket.poller, bucket.sequence);
        let request = AwaitKeysRequest { poller, sequence, bucket: id.1, lines: Vec::new() };
        let mut poll = Poll { request, bucket: id, lines: Vec::new() };
        for (line, ids) in &bucket.lines {
            let first = ids.first().copied().filter(|_| line.name.is_some());
            let asking =
                ids.iter().take(first.map_or(usize::MAX, |_| 1)).map(|id| &self.waiters[id]);
            let seen = asking.filter(|one| one.woken_by.is_none()).map(|one| one.lines[line]).min();
            poll.request.lines.push(internal::Line {
                namespace: line.key.namespace.to_string(),
                key: line.key.name.clone(),
                name: line.name.clone().unwrap_or_default(),
                arrived_at_us: first.map_or(0, |(arrived_at_us, _)| arrived_at_us),
                seen_version: seen.unwrap_or(0),
                is_trying: seen.is_none(),
            });
            poll.lines.push((line.clone(), first));
        }
        poll
    }

    /// Each waiter that it wakes must try, and then leave or wait on.
    pub fn answered(&mut self, poll: &Poll, response: AwaitKeysResponse, mut wake: impl FnMut(&T)) {
        for (at, version) in response.versions {
            let Some((line, first)) = poll.lines.get(at as usize) else { continue };
            let all = self.buckets[&poll.bucket].lines.get(line).into_iter().flatten();
            let woken = first.map_or_else(|| all.copied().collect(), |first| vec![first]);
            for id in woken {
                let is_waiting =
                    |one: &&mut Waiter<T>| one.woken_by.is_none() && one.lines[line] != version;
                if let Some(waiter) = self.waiters.get_mut(&id).filter(is_waiting) {
                    waiter.woken_by = Some((line.clone(), version));
                    wake(&waiter.waker);
                }
            }
        }
    }
}
