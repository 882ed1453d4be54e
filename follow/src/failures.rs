//! Decides when to give up on a position in the log. It does no I/O.
//!
//! Some errors belong to the log's content, such as a cut-off event or text that the server cannot
//! convert, and no retry gets past them. No list of such errors is complete, so any error counts.
//! The price of a wrong guess is one needless gap.

use crate::database::Position;

/// Passes in a row that start at one position and fail.
const MAX_FAILURES: u32 = 3;

#[derive(Default)]
pub struct Failures {
    position: Position,
    count: u32,
    last_error: String,
}

impl Failures {
    /// A pass that started at `position` has failed before it reached the log's end.
    pub fn note(&mut self, position: &Position, error: String) {
        let count = if self.position == *position { self.count.saturating_add(1) } else { 1 };
        *self = Self { position: position.clone(), count, last_error: error };
    }

    pub fn clear(&mut self) {
        self.count = 0;
    }

    /// The cause of the gap, if the log must be skipped from this position to its end.
    pub fn cause_to_skip(&self, position: &Position) -> Option<String> {
        (self.count >= MAX_FAILURES && self.position == *position)
            .then(|| format!("the log fails again and again at one position ({})", self.last_error))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_failures_in_a_row_at_one_position_skip_it() {
        let [first, second] = [1, 2].map(|offset| Position { offset, ..Position::default() });
        let mut failures = Failures::default();
        for position in [&first, &first, &second, &second] {
            failures.note(position, "reset".into());
            assert_eq!(failures.cause_to_skip(position), None);
        }
        failures.note(&second, "bad byte".into());
        assert!(failures.cause_to_skip(&second).unwrap().contains("bad byte"));
        assert_eq!(failures.cause_to_skip(&first), None);
        failures.clear();
        failures.note(&second, "reset".into());
        assert_eq!(failures.cause_to_skip(&second), None);
    }
}
