//! Plays a node's blocked clients and its polls, with the shipped [`Waiters`].

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::future::poll_fn;
use std::pin::Pin;
use std::rc::Rc;
use std::task;
use std::time::Duration;

use ringkeep_commands::dispatch::waiters::{BucketId, Waiters};
use ringkeep_proto::internal::AwaitKeysResponse;
use ringkeep_routing::commit::Shards;

use super::connection::{Connection, Ended, Form, unit};
use super::value::Value;
use crate::history::ledger::Fate;
use crate::sim::ms;

type Boxed<'a, T> = Pin<Box<dyn Future<Output = T> + 'a>>;

pub struct Node<'a> {
    connection: &'a Connection,
    waiters: RefCell<Waiters<Rc<Cell<bool>>>>,
}

/// How a blocking command has ended.
pub struct Served {
    pub ended: Ended,
    /// When it was last woken.
    pub woken_at: Option<Duration>,
}

impl<'a> Node<'a> {
    pub fn new(connection: &'a Connection) -> Self {
        let process = &connection.process;
        Self { connection, waiters: Waiters::new(process.count(), process.random()).into() }
    }

    /// Runs a command as the port does. It must be among the clients of [`Self::serve`].
    pub async fn block(&self, command: String) -> Served {
        let (process, command) = (&self.connection.process, vec![command]);
        let blocking = unit(Form::Single, &command).calls()[0].blocking().expect("it blocks");
        let (arrived_at, woken) = (process.now(), Rc::new(Cell::new(false)));
        let until = arrived_at + blocking.timeout.expect("it has a timeout");
        let attempt = || self.connection.run_one(Form::Single, command.clone());
        let mut served = Served { ended: attempt().await, woken_at: None };
        if served.ended.1 != [Value::Nil] {
            return served;
        }
        let arrived_at_us = arrived_at.as_micros() as u64;
        let id = self.waiters.borrow_mut().join(arrived_at_us, blocking.lines, woken.clone());
        loop {
            let is_due = || woken.get() || process.now() >= until;
            poll_fn(|_| if is_due() { task::Poll::Ready(()) } else { task::Poll::Pending }).await;
            if !woken.take() || process.now() >= until {
                break;
            }
            process.count_path("waiters_woken");
            let woken_at = Some(process.now());
            served = Served { ended: attempt().await, woken_at };
            let has_looked = served.ended.1 == [Value::Nil];
            if !has_looked && served.ended.0 != Fate::Refused {
                break;
            }
            self.waiters.borrow_mut().wait_on(id, has_looked);
        }
        self.waiters.borrow_mut().leave(id);
        served
    }

    /// Polls until the clients have ended, and their leaders have been told.
    pub async fn serve<'b>(&'b self, mut clients: Vec<Boxed<'b, ()>>) {
        let mut polls = BTreeMap::<BucketId, Boxed<()>>::new();
        poll_fn(|context| {
            // A second turn lets those that an answer has woken act at once.
            for _ in 0..2 {
                clients.retain_mut(|client| client.as_mut().poll(context).is_pending());
                for bucket in self.waiters.borrow_mut().take_outdated() {
                    polls.insert(bucket, Box::pin(self.keep_polling(bucket)));
                }
                polls.retain(|_, poll| poll.as_mut().poll(context).is_pending());
            }
            let has_ended = clients.is_empty() && polls.is_empty();
            if has_ended { task::Poll::Ready(()) } else { task::Poll::Pending }
        })
        .await;
    }

    async fn keep_polling(&self, bucket: BucketId) {
        let process = &self.connection.process;
        loop {
            let poll = self.waiters.borrow_mut().poll(bucket);
            let deadline = process.now() + ms(2_000);
            let outcome = process.call(bucket.0, poll.request.clone().into(), deadline).await;
            match AwaitKeysResponse::try_from(outcome) {
                _ if poll.request.lines.is_empty() => return,
                Ok(response) => {
                    self.waiters.borrow_mut().answered(&poll, response, |one| one.set(true))
                }
                Err(_) => process.sleep(ms(50)).await,
            }
        }
    }
}
