//! Every decision about a client's watches, as a synchronous state machine.
//!
//! A watch has a position on each of its shards. Up to 256 watches share one long poll, which asks
//! from the lowest of their positions; each then takes only what is past its own. A watch whose
//! reader falls behind is left out of the polls, so its buffer stays small, and it is told to
//! resync if the shard has moved on too far by the time that it returns.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;
use std::time::Duration;

use ringkeep_proto::limits::MAX_FILTERS;
use ringkeep_proto::v1::{self, Change, Error, ErrorCode, Filter, Outcome};

use crate::keeper::{Call, Id, RETRY_PAUSE};

/// A watch that holds this much is not polled for. One response from each shard may come on top.
const MAX_BUFFERED_BYTES: usize = 256 << 10;
const CHANGE_OVERHEAD_BYTES: usize = 128;
/// A shard's polls beyond those that its watches would fill. Further watches wait to share one.
const MAX_SPARE_POLLS: usize = 16;
/// Longer than a failover.
pub const POLL_TIMEOUT: Duration = Duration::from_secs(5);
/// How often a reader hears of positions that have moved past no change of its own.
const PROGRESS_INTERVAL: Duration = Duration::from_secs(2);

/// What a reader is given at a time.
#[derive(Clone, Debug, Default)]
pub struct Batch {
    /// In order on each shard, each with its position.
    pub changes: Vec<(u64, Change)>,
    /// On each of the watch's shards, after those changes.
    pub positions: Vec<u64>,
}

/// Goes back to [`WatchPolls::finish`] with the call's outcome.
#[derive(Debug)]
pub struct CallTag {
    shard: u32,
    watches: Vec<Id>,
    starts: bool,
}

#[derive(Debug, Default)]
pub struct Output {
    /// One for each [`WatchPolls::open`] and [`WatchPolls::read`]. An error ends the watch.
    pub batches: Vec<(Id, Result<Batch, Error>)>,
    pub calls: Vec<Call<CallTag>>,
    pub wake_at: Option<Duration>,
}

struct Watch {
    filter: Filter,
    shards: Range<u32>,
    buffer: Batch,
    buffered_bytes: usize,
    resumes: bool,
    ends_in_outage: bool,
    /// The shards that have yet to give or confirm a first position.
    unstarted: usize,
    timeout: Duration,
    /// The shards that are left out until the buffer is read.
    paused: Vec<u32>,
    /// If a reader waits: whether it wants to hear of any progress at once.
    reader: Option<bool>,
    moved: bool,
    told_at: Duration,
    /// It is given once the buffer is empty.
    failure: Option<Error>,
}

#[derive(Default)]
struct Shard {
    starting: Vec<Id>,
    /// In no poll.
    idle: Vec<Id>,
    polls: usize,
    watches_in_polls: usize,
    retry_at: Duration,
}

#[derive(Default)]
pub struct WatchPolls {
    watches: BTreeMap<Id, Watch>,
    shards: BTreeMap<u32, Shard>,
    touched: BTreeSet<u32>,
    output: Output,
}

impl WatchPolls {
    /// Starts a watch after `positions`, one for each shard, or else at the present. Its first
    /// batch comes as soon as it is in place.
    pub fn open(
        &mut self,
        id: Id,
        filter: Filter,
        shards: Range<u32>,
        positions: Option<Vec<u64>>,
        timeout: Duration,
    ) {
        for shard in shards.clone() {
            self.shards.entry(shard).or_default().starting.push(id);
            self.touched.insert(shard);
        }
        let resumes = positions.is_some();
        let positions = positions.unwrap_or_else(|| vec![0; shards.len()]);
        let watch = Watch {
            filter,
            unstarted: shards.len(),
            shards,
            buffer: Batch { changes: Vec::new(), positions },
            buffered_bytes: 0,
            resumes,
            ends_in_outage: false,
            timeout,
            paused: Vec::new(),
            reader: Some(true),
            moved: true,
            told_at: Duration::ZERO,
            failure: None,
        };
        self.watches.insert(id, watch);
    }

    /// Asks for the next batch. An `eager` reader gets one as soon as any position has moved.
    pub fn read(&mut self, now: Duration, id: Id, eager: bool) {
        if let Some(watch) = self.watches.get_mut(&id) {
            watch.reader = Some(eager);
            self.deliver(now, id);
        }
    }

    /// For a node's watch, whose reader may have a better node to turn to.
    pub fn end_in_outage(&mut self, id: Id) {
        if let Some(watch) = self.watches.get_mut(&id) {
            watch.ends_in_outage = true;
        }
    }

    pub fn close(&mut self, id: Id) {
        self.watches.remove(&id);
    }

    pub fn finish(&mut self, now: Duration, tag: CallTag, outcome: Outcome) {
        let CallTag { shard: number, watches, starts } = tag;
        let (shard, result) = (self.shards.entry(number).or_default(), outcome.try_into());
        if !starts {
            shard.polls -= 1;
            shard.watches_in_polls -= watches.len();
        }
        if result.is_err() {
            shard.retry_at = now + RETRY_PAUSE;
        }
        self.touched.insert(number);
        for id in watches {
            let Some(watch) = self.watches.get_mut(&id) else { continue };
            let taken = match &result {
                Ok(response) if starts => watch.start(number, response),
                Ok(response) => watch.take(number, response),
                Err::<_, Error>(error)
                    if starts || watch.ends_in_outage || error.code().is_final() =>
                {
                    Err(error.clone())
                }
                Err(_) => Ok(()),
            };
            match taken {
                Err(error) => watch.failure = watch.failure.take().or(Some(error)),
                Ok(()) if watch.failure.is_some() => {}
                // Its first batch must be empty, so that its first cursor is where it began.
                Ok(()) if starts || watch.buffered_bytes >= MAX_BUFFERED_BYTES => {
                    watch.paused.push(number);
                }
                Ok(()) => self.shards.entry(number).or_default().idle.push(id),
            }
            self.deliver(now, id);
        }
    }

    fn deliver(&mut self, now: Duration, id: Id) {
        let Some(watch) = self.watches.get_mut(&id) else { return };
        let Some(eager) = watch.reader else { return };
        let has_changes = !watch.buffer.changes.is_empty();
        if let Some(error) = watch.failure.take_if(|_| !has_changes) {
            self.watches.remove(&id);
            return self.output.batches.push((id, Err(error)));
        }
        let has_progress = watch.moved && (eager || now >= watch.told_at + PROGRESS_INTERVAL);
        if watch.unstarted > 0 || !(has_changes || has_progress) {
            return;
        }
        (watch.reader, watch.moved, watch.told_at, watch.buffered_bytes) = (None, false, now, 0);
        let changes = std::mem::take(&mut watch.buffer.changes);
        self.output.batches.push((id, Ok(Batch { changes, ..watch.buffer.clone() })));
        for shard in watch.paused.drain(..) {
            self.shards.entry(shard).or_default().idle.push(id);
            self.touched.insert(shard);
        }
    }

    pub fn poll(&mut self, now: Duration) -> Output {
        for number in std::mem::take(&mut self.touched) {
            self.poll_shard(now, number);
        }
        std::mem::take(&mut self.output)
    }

    fn poll_shard(&mut self, now: Duration, number: u32) {
        let (shard, all) = (self.shards.entry(number).or_default(), &self.watches);
        let mut call = |watches, request: v1::ReadChangesRequest, timeout| {
            let tag = CallTag { shard: number, watches, starts: request.filters.is_empty() };
            self.output.calls.push(Call { tag, operation: request.into(), shard: number, timeout });
        };
        let starting = std::mem::take(&mut shard.starting);
        if let Some(timeout) = starting.iter().filter_map(|id| Some(all.get(id)?.timeout)).min() {
            call(starting, v1::ReadChangesRequest::default(), timeout);
        }
        if now < shard.retry_at {
            self.touched.insert(number);
            self.output.wake_at = self.output.wake_at.into_iter().chain([shard.retry_at]).min();
            return;
        }
        let has_room = |s: &Shard| s.polls < MAX_SPARE_POLLS + s.watches_in_polls / MAX_FILTERS;
        if !has_room(shard) {
            return;
        }
        shard.idle.retain(|id| all.contains_key(id));
        shard.idle.sort_by_cached_key(|id| all[id].position(number));
        while !shard.idle.is_empty() && has_room(shard) {
            let watches: Vec<_> = shard.idle.drain(..shard.idle.len().min(MAX_FILTERS)).collect();
            let filters = watches.iter().map(|id| all[id].filter.clone()).collect();
            let after_position = Some(all[&watches[0]].position(number));
            shard.polls += 1;
            shard.watches_in_polls += watches.len();
            call(
                watches,
                v1::ReadChangesRequest { filters, after_position, for_near_cache: false },
                POLL_TIMEOUT,
            );
        }
    }
}

impl Watch {
    fn position(&self, shard: u32) -> u64 {
        self.buffer.positions[(shard - self.shards.start) as usize]
    }

    fn start(&mut self, shard: u32, response: &v1::ReadChangesResponse) -> Result<(), Error> {
        self.unstarted -= 1;
        if !self.resumes {
            self.buffer.positions[(shard - self.shards.start) as usize] = response.latest_position;
        }
        self.check(shard, response)
    }

    fn check(&self, shard: u32, response: &v1::ReadChangesResponse) -> Result<(), Error> {
        if (response.dropped_position..=response.latest_position).contains(&self.position(shard)) {
            return Ok(());
        }
        let message = format!(
            "resync: shard {shard} no longer keeps the changes that this watch needs, because \
             its cursor is too old or its reader too slow; list the keys, and watch from there"
        );
        Err(Error::new(ErrorCode::Resync, message))
    }

    fn take(&mut self, shard: u32, response: &v1::ReadChangesResponse) -> Result<(), Error> {
        // A poll that waited has moved past changes that matched nothing, kept or not.
        if response.position < response.dropped_position
            || self.position(shard) > response.latest_position
        {
            return self.check(shard, response);
        }
        let own = self.position(shard);
        for found in response.changes.iter().filter(|found| found.position > own) {
            let change = found.change.as_ref();
            if let Some(change) = change.filter(|c| self.filter.matches(&found.namespace, c)) {
                self.buffered_bytes +=
                    CHANGE_OVERHEAD_BYTES + change.key.len() + change.value.len();
                self.buffer.changes.push((found.position, Change { shard, ..change.clone() }));
            }
        }
        self.moved |= response.position > own;
        self.buffer.positions[(shard - self.shards.start) as usize] = own.max(response.position);
        Ok(())
    }
}
