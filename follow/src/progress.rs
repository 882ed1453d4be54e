//! How far a follower has come, for its status.
//!
//! Lag compares no clocks. The follower notes where the log ends at some moments, and its lag is the
//! age of the oldest such note that it has not reached.

use std::collections::VecDeque;
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use ringkeep_proto::v1::FollowerStatus;

use crate::database::LogOffset;

/// Past this many, a new note replaces the last one's place, which overstates the lag.
const MAX_NOTES: usize = 4_096;
/// One that goes on is logged again after this long.
const REPEAT_LOG_AFTER: Duration = Duration::from_secs(60);
const MAX_RECENT_LINES: usize = 256;
/// A problem that is not met again in this long is over.
const PROBLEM_LASTS: Duration = Duration::from_secs(3);

pub struct Progress(Mutex<State>);

struct State {
    status: FollowerStatus,
    notes: VecDeque<(Instant, LogOffset)>,
    reached: LogOffset,
    /// The lag at a moment. It grows from there while no note can be taken.
    last_known: (Instant, Duration),
    is_connected: bool,
    problem_at: Instant,
    recent_lines: VecDeque<(Instant, String)>,
}

impl Progress {
    /// Goes on from the last leader's status.
    pub fn new(status: FollowerStatus, now: Instant) -> Self {
        Self(Mutex::new(State {
            last_known: (now, Duration::from_millis(status.lag_ms)),
            status: FollowerStatus { problem: String::new(), ..status },
            notes: VecDeque::new(),
            reached: (0, 0),
            is_connected: false,
            problem_at: now,
            recent_lines: VecDeque::new(),
        }))
    }

    fn lock(&self) -> MutexGuard<'_, State> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// The log ended here when it was asked, `at` that moment.
    pub fn note_end(&self, at: Instant, end: LogOffset) {
        let mut state = self.lock();
        let is_full = state.notes.len() >= MAX_NOTES;
        match state.notes.back_mut() {
            Some(last) if is_full => last.1 = end,
            _ => state.notes.push_back((at, end)),
        }
        state.drop_reached();
    }

    pub fn note_reached(&self, place: LogOffset) {
        let mut state = self.lock();
        state.reached = place;
        state.drop_reached();
    }

    /// The next pass may read another log.
    pub fn note_disconnected(&self) {
        let mut state = self.lock();
        (state.is_connected, state.reached) = (false, (0, 0));
        state.notes.clear();
    }

    pub fn note_rows(&self, rows: u64) {
        self.lock().status.rows += rows;
    }

    pub fn note_gap(&self, text: String) {
        let mut state = self.lock();
        state.log(&text);
        (state.status.gaps, state.status.last_gap) = (state.status.gaps + 1, text);
    }

    pub fn note_problem(&self, text: String) {
        let mut state = self.lock();
        state.log(&text);
        (state.problem_at, state.status.problem) = (Instant::now(), text);
    }

    /// Whether the present pass has at some time reached the log's end.
    pub fn has_caught_up(&self) -> bool {
        self.lock().is_connected
    }

    /// Whether everything that was committed `span` ago has been handled.
    pub fn is_within(&self, span: Duration, now: Instant) -> bool {
        let state = self.lock();
        state.is_connected && now - state.last_known.0 <= span
    }

    pub fn status(&self, now: Instant) -> FollowerStatus {
        let mut state = self.lock();
        if state.is_connected && now - state.problem_at > PROBLEM_LASTS {
            state.status.problem.clear();
        }
        let lag = match state.notes.front() {
            Some(&(at, _)) if state.is_connected => now - at,
            None if state.is_connected && now - state.last_known.0 < PROBLEM_LASTS => {
                Duration::ZERO
            }
            _ => state.last_known.1.saturating_add(now - state.last_known.0),
        };
        FollowerStatus { lag_ms: lag.as_millis() as u64, ..state.status.clone() }
    }
}

impl State {
    fn drop_reached(&mut self) {
        while let Some(&(at, _)) = self.notes.front().filter(|&&(_, end)| end <= self.reached) {
            (self.is_connected, self.last_known) = (true, (at, Duration::ZERO));
            self.notes.pop_front();
        }
    }

    fn log(&mut self, text: &str) {
        let now = Instant::now();
        self.recent_lines.retain(|(at, _)| now - *at < REPEAT_LOG_AFTER);
        if self.recent_lines.iter().all(|(_, line)| line != text) {
            // A database's own words may have line breaks.
            tracing::warn!("{}", text.replace(char::is_control, " "));
            self.recent_lines.truncate(MAX_RECENT_LINES);
            self.recent_lines.push_front((now, text.into()));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn lag_is_the_age_of_the_oldest_end_not_reached() {
        let start = Instant::now();
        let at = |seconds| start + Duration::from_secs(seconds);
        let progress = Progress::new(FollowerStatus { lag_ms: 5_000, ..Default::default() }, start);
        let lag = |seconds| progress.status(at(seconds)).lag_ms / 1_000;
        progress.note_end(at(1), (1, 10));
        assert_eq!((lag(2), progress.is_within(Duration::MAX, at(2))), (7, false));
        progress.note_end(at(2), (2, 5));
        progress.note_reached((1, 10));
        assert_eq!(lag(4), 2);
        progress.note_reached((2, 5));
        assert_eq!((lag(4), progress.is_within(Duration::from_secs(1), at(3))), (0, true));
        // The database has stopped answering.
        assert_eq!(lag(9), 7);
        progress.note_disconnected();
        assert_eq!((lag(12), progress.is_within(Duration::MAX, at(12))), (10, false));
    }
}
