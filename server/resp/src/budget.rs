//! Bounds what all connections together hold of requests and unsent replies.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

/// A connection may always hold this much.
const FREE_BYTES: usize = 32 << 10;
const MAX_BYTES: usize = 256 << 20;

#[derive(Default)]
pub struct Budget(AtomicUsize);

/// One connection's part.
pub struct Share<'a> {
    budget: &'a Budget,
    bytes: usize,
}

impl Budget {
    pub fn share(&self) -> Share<'_> {
        Share { budget: self, bytes: 0 }
    }
}

impl Share<'_> {
    /// Returns false, and stays as it is, if there is no room for so much.
    pub fn resize(&mut self, bytes: usize) -> bool {
        let (old, new) = (self.bytes, bytes.saturating_sub(FREE_BYTES));
        let resized =
            |all: usize| Some(all - old + new).filter(|&all| new < old || all <= MAX_BYTES);
        let fits = old == new || self.budget.0.fetch_update(Relaxed, Relaxed, resized).is_ok();
        self.bytes = if fits { new } else { old };
        fits
    }

    pub fn is_empty(&self) -> bool {
        self.bytes == 0
    }
}

impl Drop for Share<'_> {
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
        let (mut large, mut small) = (budget.share(), budget.share());
        assert!(large.resize(MAX_BYTES + FREE_BYTES));
        assert!(small.resize(FREE_BYTES) && !small.resize(FREE_BYTES + 1));
        drop(large);
        assert!(small.resize(MAX_BYTES));
    }
}
