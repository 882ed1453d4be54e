//! Bounds what all connections together hold of requests and unsent replies.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

/// A connection may always hold this much.
const FREE_BYTES: usize = 32 << 10;
const MAX_BYTES: usize = 256 << 20;

#[derive(Default)]
pub struct Budget {
    bytes: AtomicUsize,
    /// Reservations whose last resize was refused.
    waiting: AtomicUsize,
}

/// One connection's part.
pub struct Reservation<'a> {
    budget: &'a Budget,
    bytes: usize,
    is_waiting: bool,
}

impl Budget {
    pub fn reservation(&self) -> Reservation<'_> {
        Reservation { budget: self, bytes: 0, is_waiting: false }
    }
}

impl Reservation<'_> {
    /// Returns false, and stays as it is, if there is no room for so much.
    pub fn resize(&mut self, bytes: usize) -> bool {
        let (old, new) = (self.bytes, bytes.saturating_sub(FREE_BYTES));
        let resized =
            |all: usize| Some(all - old + new).filter(|&all| new < old || all <= MAX_BYTES);
        let fits = old == new || self.budget.bytes.fetch_update(Relaxed, Relaxed, resized).is_ok();
        self.bytes = if fits { new } else { old };
        match (std::mem::replace(&mut self.is_waiting, !fits), !fits) {
            (false, true) => drop(self.budget.waiting.fetch_add(1, Relaxed)),
            (true, false) => drop(self.budget.waiting.fetch_sub(1, Relaxed)),
            _ => {}
        }
        fits
    }

    /// The same, for memory that it can do without. That never takes more than half of the budget,
    /// and waits for no one.
    pub fn resize_if_spare(&mut self, bytes: usize) -> bool {
        let more = bytes.saturating_sub(FREE_BYTES).saturating_sub(self.bytes);
        (more == 0 || self.budget.bytes.load(Relaxed) + more <= MAX_BYTES / 2) && self.resize(bytes)
    }

    /// Whether it may take a little more that it could do without.
    pub fn has_spare(&self) -> bool {
        self.budget.bytes.load(Relaxed) < MAX_BYTES / 4 * 3
    }

    /// Whether it holds memory while some connection waits for room.
    pub fn is_in_the_way(&self) -> bool {
        !self.is_empty() && self.budget.waiting.load(Relaxed) > 0
    }

    pub fn is_empty(&self) -> bool {
        self.bytes == 0
    }
}

impl Drop for Reservation<'_> {
    fn drop(&mut self) {
        self.resize(0);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_full_budget_still_serves_small_connections() {
        let budget = Budget::default();
        let (mut large, mut small) = (budget.reservation(), budget.reservation());
        assert!(large.resize(MAX_BYTES + FREE_BYTES));
        assert!(small.resize(FREE_BYTES) && !large.is_in_the_way());
        assert!(!small.resize(FREE_BYTES + 1) && large.is_in_the_way() && !small.is_in_the_way());
        drop(large);
        assert!(small.resize(MAX_BYTES) && !small.is_in_the_way());
    }
}
