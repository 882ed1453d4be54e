//! What a caller that must be answered soon shares with the router.

use std::sync::{Arc, Mutex, MutexGuard};
use std::time::Duration;

/// Redis clients commonly send a command again after 5 s, and it would then count twice. This leaves
/// time to notice a stall, let go of pins, and still answer within 4 s.
pub const PATIENCE: Duration = Duration::from_millis(3_200);

/// How long one caller's calls may stall. Once it is over, a stalled call ends at once, and any
/// other still has until its deadline. Clones share all but the time.
#[derive(Clone, Debug)]
pub struct Patience {
    ends_at: Duration,
    state: Arc<Mutex<State>>,
}

#[derive(Debug, Default)]
struct State {
    caller_has_left: bool,
    follows_stall: bool,
    has_stalled: bool,
    has_given_up: bool,
    /// A long read that gets on earns more time.
    extended_to: Duration,
    unknown_writes: Vec<UnknownWrite>,
}

/// A write that has ended with its outcome unknown. No entry whose time is `expires_at_us` or later
/// applies it.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct UnknownWrite {
    pub shard: u32,
    pub expires_at_us: u64,
}

impl Patience {
    /// `ends_at` is on the router's clock.
    pub fn until(ends_at: Duration) -> Self {
        Self { ends_at, state: Arc::default() }
    }

    pub fn endless() -> Self {
        Self::until(Duration::MAX)
    }

    /// Whether both are one caller's.
    pub fn is_same(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.state, &other.state)
    }

    /// For work that may be shared. If it is, it goes on when one of the callers leaves.
    pub fn shortest_of<'a>(mut all: impl ExactSizeIterator<Item = &'a Self>) -> Self {
        if all.len() == 1 {
            return all.next().expect("it has one").clone();
        }
        all.fold(Self::endless(), |shared, own| {
            shared.state().follows_stall |= own.follows_stall();
            Self { ends_at: shared.ends_at.min(own.ends_at), ..shared }
        })
    }

    /// Whether it has enough left that others lose nothing by sharing work with it.
    pub fn may_share(&self, now: Duration) -> bool {
        !self.follows_stall() && self.ends_at.saturating_sub(now) >= PATIENCE * 3 / 4
    }

    /// Takes over what became of shared work.
    pub fn learn_from(&self, shared: &Self) {
        if !self.is_same(shared) {
            let (mut own, shared) = (self.state(), shared.state());
            own.has_stalled |= shared.has_stalled;
            own.has_given_up |= shared.has_given_up;
            own.unknown_writes.extend(&shared.unknown_writes);
        }
    }

    /// For the next step of a caller that waits on purpose, as for a lock.
    pub fn renewed(&self, now: Duration) -> Self {
        Self { ends_at: self.ends_at.max(now + PATIENCE), state: self.state.clone() }
    }

    pub fn is_over(&self, now: Duration) -> bool {
        let state = self.state();
        now >= self.ends_at.max(state.extended_to) || state.caller_has_left
    }

    /// The caller has hung up, and may be sending the same request again.
    pub fn note_caller_left(&self) {
        self.state().caller_has_left = true;
    }

    pub fn caller_has_left(&self) -> bool {
        self.state().caller_has_left
    }

    /// The caller has been queued behind a stall, so any slow call is taken for the same one.
    pub fn note_stall_ahead(&self) {
        self.state().follows_stall = true;
    }

    /// Whether one of its own calls has stalled, even if that went on later.
    pub fn has_stalled(&self) -> bool {
        self.state().has_stalled
    }

    pub fn note_given_up(&self) {
        let mut state = self.state();
        (state.has_stalled, state.has_given_up) = (true, true);
    }

    pub fn has_given_up(&self) -> bool {
        self.state().has_given_up
    }

    pub fn take_unknown_writes(&self) -> Vec<UnknownWrite> {
        std::mem::take(&mut self.state().unknown_writes)
    }

    pub(super) fn ends_at(&self) -> Duration {
        self.ends_at
    }

    pub(super) fn follows_stall(&self) -> bool {
        self.state().follows_stall
    }

    pub(super) fn note_progress(&self, now: Duration) {
        self.state().extended_to = now + PATIENCE;
    }

    pub(super) fn note_stalled(&self) {
        self.state().has_stalled = true;
    }

    pub(super) fn note_unknown(&self, write: UnknownWrite) {
        self.state().unknown_writes.push(write);
    }

    fn state(&self) -> MutexGuard<'_, State> {
        crate::lock(&self.state)
    }
}
