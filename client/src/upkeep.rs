//! Joins the [`Session`] and the [`Feeds`] to the tasks that wait for them. It runs on the driver.

use std::collections::HashMap;
use std::ops::Range;
use std::time::Duration;

use ringkeep_proto::v1::{Error, Filter, Outcome};
use tokio::sync::oneshot;

use crate::clock::monotonic;
use crate::feeds::{self, Batch, Feeds};
use crate::hold::Alarm;
use crate::session::{self, Call, Event, Id, Session, Wish};

/// Timers stand still while a machine is suspended, so a lease's clock is read this often.
const MAX_SLEEP: Duration = Duration::from_millis(250);

pub(crate) type BatchSender = oneshot::Sender<Result<Batch, Error>>;

pub(crate) enum Command {
    Acquire {
        id: Id,
        wish: Wish,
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

pub(crate) enum Ticket {
    Session(session::Ticket),
    Feeds(feeds::Ticket),
}

#[derive(Default)]
pub(crate) struct Upkeep {
    pub session: Session,
    feeds: Feeds,
    answers: HashMap<Id, oneshot::Sender<Event>>,
    alarms: HashMap<Id, Alarm>,
    readers: HashMap<Id, BatchSender>,
}

impl Upkeep {
    pub fn new(label: String) -> Self {
        Self { session: Session::new(label), ..Self::default() }
    }

    pub fn command(&mut self, command: Command) {
        let now = monotonic();
        match command {
            Command::Acquire { id, wish, answer, alarm } => {
                self.answers.insert(id, answer);
                self.alarms.insert(id, alarm);
                self.session.acquire(now, id, wish);
            }
            Command::Release { id, answer } => {
                self.session.release(now, id, answer.is_some());
                self.alarms.remove(&id);
                self.answers.remove(&id);
                self.answers.extend(answer.map(|answer| (id, answer)));
            }
            Command::Watch { id, filter, shards, positions, timeout, answer } => {
                self.readers.insert(id, answer);
                self.feeds.open(id, filter, shards, positions, timeout);
            }
            Command::Read { id, eager, answer } => {
                self.readers.insert(id, answer);
                self.feeds.read(now, id, eager);
            }
            Command::EndInOutage(id) => self.feeds.end_in_outage(id),
            Command::Unwatch(id) => {
                self.readers.remove(&id);
                self.feeds.close(id);
            }
        }
    }

    pub fn finish(&mut self, ticket: Ticket, outcome: Outcome) {
        match ticket {
            Ticket::Session(ticket) => self.session.finish(monotonic(), ticket, outcome),
            Ticket::Feeds(ticket) => self.feeds.finish(monotonic(), ticket, outcome),
        }
    }

    /// Wakes callers, and hands calls to `submit`. Returns how soon to poll again.
    pub fn poll(&mut self, mut submit: impl FnMut(Call<Ticket>)) -> Option<Duration> {
        let now = monotonic();
        let (session, feeds) = (self.session.poll(now), self.feeds.poll(now));
        for (id, event) in session.events {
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
        for (id, batch) in feeds.batches {
            self.readers.remove(&id).map(|reader| reader.send(batch));
        }
        session.calls.into_iter().for_each(|call| submit(call.map(Ticket::Session)));
        feeds.calls.into_iter().for_each(|call| submit(call.map(Ticket::Feeds)));
        let wake_at = session.wake_at.into_iter().chain(feeds.wake_at).min();
        wake_at.map(|at| at.saturating_sub(now).min(MAX_SLEEP))
    }
}

impl<T> Call<T> {
    fn map<U>(self, wrap: impl FnOnce(T) -> U) -> Call<U> {
        let Self { ticket, operation, shard, timeout } = self;
        Call { ticket: wrap(ticket), operation, shard, timeout }
    }
}
