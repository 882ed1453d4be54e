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

/// A brief run is bounded by a count of checks, which does not depend on the machine or its load.
const BRIEF_CHECKS: u32 = 10_000;
const BRIEF_MEMORY_BYTES: usize = 1 << 20;
/// The clock counts too, since some instructions take far longer than others. A brief run gets this
/// twice, so that one pause of its thread does not decide.
const BRIEF_TIME: Duration = Duration::from_millis(10);
/// Of one value in a Lua table.
const SLOT_BYTES: usize = 16;

pub struct ScriptLimits {
    pub pace: Pace,
    /// The script has asked for RESP3.
    pub is_resp3: Cell<bool>,
    deadline: Cell<Instant>,
    checks: Cell<u32>,
    was_late: Cell<bool>,
    stop: RefCell<Option<Stop>>,
}

impl ScriptLimits {
    pub fn new(pace: Pace) -> Self {
        let deadline = Instant::now().into();
        Self {
            pace,
            is_resp3: false.into(),
            deadline,
            checks: 0.into(),
            was_late: false.into(),
            stop: None.into(),
        }
    }

    /// Few, since one of them may work on all of the script's memory.
    pub fn instructions_per_check(&self) -> u32 {
        if self.pace == Pace::Brief { 20 } else { 200 }
    }

    pub fn memory_bytes(&self) -> usize {
        if self.pace == Pace::Brief { BRIEF_MEMORY_BYTES } else { MEMORY_LIMIT_BYTES }
    }

    /// Of a list that fits in the script's memory.
    pub fn max_length(&self) -> usize {
        self.memory_bytes() / SLOT_BYTES
    }

    pub fn start(&self) {
        let time = if self.pace == Pace::Brief { BRIEF_TIME } else { TIME_LIMIT };
        self.deadline.set(Instant::now() + time);
        self.is_resp3.set(false);
        self.checks.set(0);
        self.was_late.set(false);
    }

    /// Counts a stretch of work, and fails if the script must stop.
    pub fn check(&self) -> mlua::Result<()> {
        let checks = self.checks.get().saturating_add(1);
        self.checks.set(checks);
        let now = Instant::now();
        let is_late = now >= self.deadline.get();
        match self.pace {
            Pace::Brief if checks > BRIEF_CHECKS || (is_late && self.was_late.replace(true)) => {
                self.stop(Stop::TooLong);
            }
            Pace::Brief if is_late => self.deadline.set(now + BRIEF_TIME),
            Pace::Long if is_late => self.stop(past_limit(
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
