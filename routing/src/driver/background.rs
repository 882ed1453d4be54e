//! Joins the [`LeaseKeeper`] and the [`WatchPolls`] to the tasks that wait for them. It runs on the
//! driver.

use std::collections::HashMap;
use std::ops::Range;
use std::time::Duration;

use ringkeep_proto::v1::{Error, Filter, Outcome};
use tokio::sync::oneshot;

use crate::clock::monotonic;
use crate::keeper::{self, Alarm, Call, Event, GrantRequest, Id, LeaseKeeper};
use crate::watch::polls::{self, Batch, WatchPolls};

/// Timers stand still while a machine is suspended, so a lease's clock is read this often.
const MAX_SLEEP: Duration = Duration::from_millis(250);

pub(crate) type BatchSender = oneshot::Sender<Result<Batch, Error>>;

pub(crate) enum Command {
    Acquire {
        id: Id,
        request: GrantRequest,
        answer: oneshot::Sender<Event>,
        alarm: Alarm,
    },
    Release {
        id: Id,
        answer: Option<oneshot::Sender<Event>>,
    },
    Watch {
        id: Id,
        filter: Filter,
        shards: Range<u32>,
        positions: Option<Vec<u64>>,
        timeout: Duration,
        answer: BatchSender,
    },
    Read {
        id: Id,
        eager: bool,
        answer: BatchSender,
    },
    EndInOutage(Id),
    Unwatch(Id),
}

pub(crate) enum CallTag {
    LeaseKeeper(keeper::CallTag),
    WatchPolls(polls::CallTag),
}

#[derive(Default)]
pub(crate) struct Background {
    pub keeper: LeaseKeeper,
    polls: WatchPolls,
    answers: HashMap<Id, oneshot::Sender<Event>>,
    alarms: HashMap<Id, Alarm>,
    readers: HashMap<Id, BatchSender>,
}

impl Background {
    pub fn new(label: String) -> Self {
        Self { keeper: LeaseKeeper::new(label), ..Self::default() }
    }

    pub fn command(&mut self, command: Command) {
        let now = monotonic();
        match command {
            Command::Acquire { id, request, answer, alarm } => {
                self.answers.insert(id, answer);
                self.alarms.insert(id, alarm);
                self.keeper.acquire(now, id, request);
            }
            Command::Release { id, answer } => {
                self.keeper.release(now, id, answer.is_some());
                self.alarms.remove(&id);
                self.answers.remove(&id);
                self.answers.extend(answer.map(|answer| (id, answer)));
            }
            Command::Watch { id, filter, shards, positions, timeout, answer } => {
                self.readers.insert(id, answer);
                self.polls.open(id, filter, shards, positions, timeout);
            }
            Command::Read { id, eager, answer } => {
                self.readers.insert(id, answer);
                self.polls.read(now, id, eager);
            }
            Command::EndInOutage(id) => self.polls.end_in_outage(id),
            Command::Unwatch(id) => {
                self.readers.remove(&id);
                self.polls.close(id);
            }
        }
    }

    pub fn finish(&mut self, tag: CallTag, outcome: Outcome) {
        match tag {
            CallTag::LeaseKeeper(tag) => self.keeper.finish(monotonic(), tag, outcome),
            CallTag::WatchPolls(tag) => self.polls.finish(monotonic(), tag, outcome),
        }
    }

    /// Wakes callers, and hands calls to `submit`. Returns how soon to poll again.
    pub fn poll(&mut self, mut submit: impl FnMut(Call<CallTag>)) -> Option<Duration> {
        let now = monotonic();
        let (keeper, polls) = (self.keeper.poll(now), self.polls.poll(now));
        for (id, event) in keeper.events {
            // Whoever waited may have gone.
            match event {
                Event::Lost(loss) => {
                    self.alarms.get(&id).inspect(|alarm| alarm.ring(loss));
                }
                // An earlier answer, which the release has overtaken.
                Event::Granted(_) | Event::NotAcquired | Event::Failed(_)
                    if !self.alarms.contains_key(&id) => {}
                event => drop(self.answers.remove(&id).map(|answer| answer.send(event))),
            }
        }
        for (id, batch) in polls.batches {
            self.readers.remove(&id).map(|reader| reader.send(batch));
        }
        keeper.calls.into_iter().for_each(|call| submit(call.map(CallTag::LeaseKeeper)));
        polls.calls.into_iter().for_each(|call| submit(call.map(CallTag::WatchPolls)));
        let wake_at = keeper.wake_at.into_iter().chain(polls.wake_at).min();
        wake_at.map(|at| at.saturating_sub(now).min(MAX_SLEEP))
    }
}

impl<T> Call<T> {
    fn map<U>(self, wrap: impl FnOnce(T) -> U) -> Call<U> {
        let Self { tag, operation, shard, timeout } = self;
        Call { tag: wrap(tag), operation, shard, timeout }
    }
}
