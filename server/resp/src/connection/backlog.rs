//! The requests that were parsed while an earlier command waited for other clients.

use std::collections::VecDeque;

use bytes::Bytes;
use foldhash::HashMap;
use tokio::time::Instant;

use crate::request::{Malformed, size_of_all};
use crate::table::{self, Row, Run};
use ringkeep_commands::reply::Reply;

pub struct Request {
    pub args: Vec<Bytes>,
    pub arrived_at: Instant,
}

pub enum Next {
    Request(Request),
    /// It has run ahead of its turn.
    Passed(Reply),
    Malformed(Malformed),
}

/// It counts what a wait asks about, so that many waits need not each search it.
#[derive(Default)]
pub struct Backlog {
    queue: VecDeque<Next>,
    bytes: usize,
    /// This many at the front are waits, or have passed.
    passable: usize,
    ending_waits: usize,
    /// By key, those that may pass waits and have not.
    passing: HashMap<Bytes, usize>,
}

impl Request {
    /// `None` if it will be refused anyway.
    fn command(&self) -> Option<&'static Row> {
        table::find(&self.args[0]).filter(|row| row.command.takes(self.args.len()))
    }
}

impl Backlog {
    pub fn bytes(&self) -> usize {
        self.bytes
    }

    /// Nothing can be parsed after a protocol error.
    pub fn has_ended(&self) -> bool {
        matches!(self.queue.back(), Some(Next::Malformed(_)))
    }

    pub fn push(&mut self, next: Next) {
        self.count(&next, 1);
        self.queue.push_back(next);
    }

    pub fn pop(&mut self) -> Option<Next> {
        let next = self.queue.pop_front()?;
        self.count(&next, -1);
        self.passable = self.passable.saturating_sub(1);
        if self.queue.is_empty() {
            *self = Self::default();
        }
        Some(next)
    }

    /// Takes the first request that may pass waits, if only those are before it. Its reply must be
    /// given to [`Self::put_reply`] before any other is taken.
    pub fn take_passing(&mut self) -> Option<Request> {
        loop {
            match self.queue.get(self.passable)? {
                Next::Request(request) => match request.command()?.run {
                    Run::Waiting(_) => self.passable += 1,
                    Run::Passing(_) => break,
                    _ => return None,
                },
                Next::Passed(_) => self.passable += 1,
                Next::Malformed(_) => return None,
            }
        }
        match self.replace(Next::Passed(Reply::Nil)) {
            Next::Request(request) => Some(request),
            _ => unreachable!("the search stops only at a request"),
        }
    }

    pub fn put_reply(&mut self, reply: Reply) {
        self.replace(Next::Passed(reply));
    }

    pub fn has_command_that_ends_waits(&self) -> bool {
        self.ending_waits > 0
    }

    /// Whether a fill or an extension of this key has yet to run.
    pub fn has_passing_for(&self, key: &Bytes) -> bool {
        self.passing.contains_key(key)
    }

    fn replace(&mut self, new: Next) -> Next {
        self.count(&new, 1);
        let old = std::mem::replace(&mut self.queue[self.passable], new);
        self.count(&old, -1);
        old
    }

    fn count(&mut self, next: &Next, sign: isize) {
        let Next::Request(request) = next else {
            self.bytes = self.bytes.strict_add_signed(sign * size_of::<Next>() as isize);
            return;
        };
        let bytes = size_of::<Next>() + size_of_all(&request.args);
        self.bytes = self.bytes.strict_add_signed(sign * bytes as isize);
        let Some(command) = request.command() else { return };
        if command.ends_waits {
            self.ending_waits = self.ending_waits.strict_add_signed(sign);
        }
        if let Run::Passing(_) = command.run {
            let count = self.passing.entry(request.args[1].clone()).or_default();
            *count = count.strict_add_signed(sign);
            if *count == 0 {
                self.passing.remove(&request.args[1]);
            }
        }
    }
}
