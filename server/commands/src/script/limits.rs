//! When a script must stop. From then on it cannot catch its errors.

use std::cell::{Cell, RefCell};
use std::time::{Duration, Instant};

use ringkeep_proto::limits::MAX_REQUEST_BYTES;

use super::convert::Room;
use crate::call::{Stop, past_limit};
use crate::draft::{MAX_BRIEF_BYTES, Pace};

/// Waiting for keys does not count.
const TIME_LIMIT: Duration = Duration::from_secs(2);
const MEMORY_LIMIT_BYTES: usize = 64 << 20;
/// Few, since one of them may work on all of that memory.
pub const INSTRUCTIONS_PER_CHECK: u32 = 200;

/// A brief run is bounded by a count of checks, which does not depend on the machine or its load.
const BRIEF_CHECKS: u32 = 1_000;
const BRIEF_MEMORY_BYTES: usize = 1 << 20;
/// Past the first few checks the clock counts too, since some instructions take far longer than others.
const UNTIMED_CHECKS: u32 = 8;
const BRIEF_TIME: Duration = Duration::from_millis(20);

pub struct ScriptLimits {
    pub pace: Pace,
    deadline: Cell<Instant>,
    checks: Cell<u32>,
    stop: RefCell<Option<Stop>>,
}

impl ScriptLimits {
    pub fn new(pace: Pace) -> Self {
        Self { pace, deadline: Instant::now().into(), checks: 0.into(), stop: None.into() }
    }

    /// Starts a run, and returns the memory that it may take.
    pub fn start(&self) -> usize {
        let (time, bytes) = match self.pace {
            Pace::Brief => (BRIEF_TIME, BRIEF_MEMORY_BYTES),
            Pace::Long => (TIME_LIMIT, MEMORY_LIMIT_BYTES),
        };
        self.deadline.set(Instant::now() + time);
        self.checks.set(0);
        bytes
    }

    /// Counts a stretch of work, and fails if the script must stop.
    pub fn check(&self) -> mlua::Result<()> {
        let checks = self.checks.get().saturating_add(1);
        self.checks.set(checks);
        let is_late = || Instant::now() >= self.deadline.get();
        match self.pace {
            Pace::Brief if checks > BRIEF_CHECKS || (checks > UNTIMED_CHECKS && is_late()) => {
                self.stop(Stop::TooLong);
            }
            Pace::Long if is_late() => self.stop(past_limit(
                "the script ran past the limit of 2 s, so it was stopped and has changed nothing",
            )),
            _ => {}
        }
        self.unless_stopped()
    }

    pub fn checks(&self) -> u32 {
        self.checks.get()
    }

    pub fn unless_stopped(&self) -> mlua::Result<()> {
        if self.stop.borrow().is_some() { Err(mlua::Error::runtime("stopped")) } else { Ok(()) }
    }

    pub fn discount(&self, waited: Duration) {
        self.deadline.set(self.deadline.get() + waited);
    }

    pub fn stop(&self, stop: Stop) {
        self.stop.borrow_mut().get_or_insert(stop);
    }

    pub fn take_stop(&self) -> Option<Stop> {
        self.stop.take()
    }

    /// For a value that is built outside Lua.
    pub fn room(&self) -> Room {
        Room(if self.pace == Pace::Brief { MAX_BRIEF_BYTES } else { MAX_REQUEST_BYTES })
    }

    pub fn out_of_memory(&self) -> Stop {
        match self.pace {
            Pace::Brief => Stop::TooLong,
            Pace::Long => past_limit(
                "the script used more than the limit of 64 MiB, so it was stopped and has changed nothing",
            ),
        }
    }
}
