//! Notices that this process has been paused, as by SIGSTOP or with its virtual machine.
//!
//! What clients sent meanwhile has stalled in the kernel, where no one could see it. A client that
//! has hung up since has probably sent it again.

use std::sync::Mutex;
use std::time::{Duration, Instant};

const TICK: Duration = Duration::from_millis(250);
/// Longer than load alone keeps the process from running.
const MIN_PAUSE: Duration = Duration::from_secs(2);
/// Connections have this long after a pause to read what arrived during it.
const AFTERMATH: Duration = Duration::from_millis(500);

pub struct Pauses(Mutex<State>);

struct State {
    ran_at: Instant,
    resumed_at: Option<Instant>,
}

impl Pauses {
    pub fn new(now: Instant) -> Self {
        Self(Mutex::new(State { ran_at: now, resumed_at: None }))
    }

    /// When the last pause ended, if that was a moment ago.
    pub fn just_ended(&self, now: Instant) -> Option<Instant> {
        let mut state = crate::lock(&self.0);
        if now >= state.ran_at + MIN_PAUSE {
            state.resumed_at = Some(now);
        }
        state.ran_at = state.ran_at.max(now);
        state.resumed_at.filter(|&at| now < at + AFTERMATH)
    }

    /// Keeps an idle port from passing for a paused one. It never ends.
    pub async fn keep_ticking(&self) {
        loop {
            self.just_ended(Instant::now());
            tokio::time::sleep(TICK).await;
        }
    }
}
