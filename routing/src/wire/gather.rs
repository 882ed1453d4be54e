//! Runs many calls under one deadline, with writes in order, and collects their outcomes.
//!
//! The driver files each outcome as it arrives, and one that is past the byte limit is dropped
//! there and then. So the limit bounds memory, and not only the response.

use std::mem;
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::Duration;

use prost::Message;
use ringkeep_proto::v1::{Error, ErrorCode, Operation, Outcome, WriteId, outcome};
use tokio::sync::Notify;

use crate::WireClient;
use crate::driver::{Handle, Recipient};
use crate::router::{Patience, Submission};

/// Set aside for each outcome, so that a plain write's result or a short error always fits.
const RESERVED_BYTES: usize = 512;
/// The tag and length around an outcome, or the fields around an error's message.
const FRAMING_BYTES: usize = 32;
/// Reads in flight under a byte limit, which bounds what is fetched only to be dropped.
const MAX_LIMITED_READS: usize = 128;

pub(crate) struct Gather<'a> {
    driver: &'a Handle,
    deadline: Duration,
    patience: Option<Patience>,
    batch: u64,
    is_limited: bool,
    shared: Arc<Shared>,
}

#[derive(Default)]
struct Shared {
    state: Mutex<State>,
    progress: Notify,
}

#[derive(Default)]
struct State {
    outcomes: Vec<Outcome>,
    open: usize,
    open_reads: usize,
    /// What is left beyond the reservations, if there is a limit.
    spare_bytes: Option<usize>,
    full: bool,
}

/// The slot for one call's outcome. It is filled even if the driver stops.
pub(crate) struct OutcomeSlot {
    shared: Arc<Shared>,
    index: usize,
    is_read: bool,
    outcome: Option<Outcome>,
}

impl<'a> Gather<'a> {
    pub fn new(driver: &'a Handle, deadline: Duration, calls: usize) -> Self {
        let shared = Arc::new(Shared::default());
        shared.lock().outcomes.reserve_exact(calls);
        Self {
            driver,
            deadline,
            patience: None,
            batch: driver.new_number(),
            is_limited: false,
            shared,
        }
    }

    pub fn with_patience(self, patience: Option<Patience>) -> Self {
        Self { patience, ..self }
    }

    /// Keeps the encoded outcomes of the calls announced to `new` within `limit`.
    pub fn within_bytes(self, limit: usize) -> Self {
        let mut state = self.shared.lock();
        state.spare_bytes = Some(limit.saturating_sub(state.outcomes.capacity() * RESERVED_BYTES));
        drop(state);
        Self { is_limited: true, ..self }
    }

    /// Starts the next call, waiting for room if the client is at its limits.
    pub async fn start(&mut self, operation: Operation, shard: u32, write_id: Option<WriteId>) {
        let is_read = operation.read_consistency().is_some();
        if is_read && self.is_limited {
            self.wait(|state| state.open_reads < MAX_LIMITED_READS).await;
            if self.shared.lock().full {
                return self.refuse(too_large());
            }
        }
        let (deadline, ordered_in) = (self.deadline, Some(self.batch));
        let patience = self.patience.clone();
        let submission = Submission { operation, shard, deadline, write_id, ordered_in, patience };
        self.driver.submit(submission, Recipient::Gather(self.slot(is_read))).await;
    }

    /// Runs the next call as a transaction. It runs alone, which keeps the writes in order.
    pub async fn coordinate(&mut self, client: &WireClient, operation: Operation) {
        self.wait(|state| state.open == 0).await;
        let left = self.deadline.saturating_sub(self.driver.deadline(Duration::ZERO));
        let outcome = Box::pin(client.with_timeout(left).coordinate(operation)).await;
        self.slot(false).fill(outcome);
    }

    /// Ends the next call without sending it.
    pub fn refuse(&mut self, error: Error) {
        self.slot(false).fill(error.into());
    }

    pub async fn finish(self) -> Vec<Outcome> {
        self.wait(|state| state.open == 0).await;
        mem::take(&mut self.shared.lock().outcomes)
    }

    fn slot(&self, is_read: bool) -> OutcomeSlot {
        let mut state = self.shared.lock();
        let index = state.outcomes.len();
        state.outcomes.push(Outcome::default());
        state.open += 1;
        state.open_reads += usize::from(is_read);
        OutcomeSlot { shared: self.shared.clone(), index, is_read, outcome: None }
    }

    async fn wait(&self, ready: impl Fn(&State) -> bool) {
        while !ready(&self.shared.lock()) {
            self.shared.progress.notified().await;
        }
    }
}

impl Shared {
    fn lock(&self) -> MutexGuard<'_, State> {
        crate::lock(&self.state)
    }
}

impl OutcomeSlot {
    pub fn fill(mut self, outcome: Outcome) {
        self.outcome = Some(outcome);
    }
}

impl Drop for OutcomeSlot {
    fn drop(&mut self) {
        let outcome = self.outcome.take().unwrap_or_else(|| Handle::stopped(self.is_read).into());
        let mut state = self.shared.lock();
        state.outcomes[self.index] = state.fit(outcome, self.is_read);
        state.open -= 1;
        state.open_reads -= usize::from(self.is_read);
        // Only these two changes can end a wait.
        let has_made_room = self.is_read && state.open_reads + 1 == MAX_LIMITED_READS;
        let must_wake = state.open == 0 || (has_made_room && state.spare_bytes.is_some());
        drop(state);
        if must_wake {
            self.shared.progress.notify_one();
        }
    }
}

impl State {
    /// Charges an outcome to the limit, or replaces it with one that fits its reservation.
    fn fit(&mut self, outcome: Outcome, is_read: bool) -> Outcome {
        let Some(spare) = &mut self.spare_bytes else { return outcome };
        let excess = (outcome.encoded_len() + FRAMING_BYTES).saturating_sub(RESERVED_BYTES);
        if let Some(left) = spare.checked_sub(excess) {
            *spare = left;
            return outcome;
        }
        self.full = true;
        match outcome.kind {
            Some(outcome::Kind::Error(mut error)) => {
                let end = error.message.floor_char_boundary(RESERVED_BYTES - 2 * FRAMING_BYTES);
                error.message = error.message[..end].to_owned();
                error.into()
            }
            Some(outcome::Kind::Prepare(_)) => too_large().into(),
            _ if is_read => too_large().into(),
            _ => Error::new(
                ErrorCode::OutcomeUnknown,
                "the write ran, but its result does not fit in the batch's response of 64 MiB; \
                 ask for fewer values in one batch",
            )
            .into(),
        }
    }
}

pub(crate) fn too_large() -> Error {
    let message = "the response is at its limit of 64 MiB; read fewer keys in one call";
    Error::new(ErrorCode::LimitExceeded, message)
}
