//! The callers' side of a client: it bounds the calls in flight, and hands each to a driver.
//!
//! A node on many cores has several drivers, each with a router, so that no one task routes all its
//! calls. Each has the calls of some shards. A shard's calls therefore keep one order and one series of write ids.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::time::Duration;

use futures_util::future::{BoxFuture, FutureExt, OptionFuture};
use prost::Message;
use ringkeep_proto::v1::{ClusterMap, Error, ErrorCode, Outcome};
use tokio::sync::{Semaphore, SemaphorePermit, broadcast, mpsc, oneshot, watch};
use tokio::time::{self, Instant};

use super::background::Command;
use super::{
    Common, Driver, Event, MAX_BYTES_IN_FLIGHT, MAX_CALLS_IN_FLIGHT, MAX_TIMEOUT, Recipient, Setup,
    Token,
};
use crate::commit::Finished;
use crate::router::{MIN_STALL, Patience, Submission};

/// What a small call is charged, so that one budget bounds both calls and bytes.
const MIN_CALL_COST: usize = MAX_BYTES_IN_FLIGHT / MAX_CALLS_IN_FLIGHT;
/// A driver that has been idle through more of them misses the oldest.
const MAX_UNREAD_FINDINGS: usize = 16;

/// The way to one driver. Dropping it ends the driver, once that has revoked its leases.
pub(super) struct Inbox {
    pub map: watch::Receiver<ClusterMap>,
    /// Bounded by the budget.
    pub calls: mpsc::UnboundedSender<(Submission, Token)>,
    /// At most two for each acquire or watch that a caller has.
    pub commands: mpsc::UnboundedSender<Command>,
    pub events: mpsc::Sender<Event>,
    pub has_stalled_calls: Arc<AtomicBool>,
}

pub(crate) struct Handle {
    pub cluster_id: u64,
    pub shards: u32,
    /// Never empty. The first also makes the calls of the lease keeper and of watches, to any shard.
    drivers: Vec<Inbox>,
    budget: Arc<Semaphore>,
    epoch: Instant,
    numbers: AtomicU64,
    pub finished: Finished,
}

impl Handle {
    pub fn spawn(setup: &Setup, routers: usize) -> Self {
        let budget = Arc::new(Semaphore::new(MAX_BYTES_IN_FLIGHT));
        let epoch = Instant::now();
        let findings = broadcast::Sender::new(MAX_UNREAD_FINDINGS);
        let common = Common { epoch, budget: budget.clone(), findings };
        let spawn = |number| Driver::spawn(number, setup.clone(), common.clone());
        Self {
            cluster_id: setup.map.cluster_id,
            shards: setup.map.shard_count(),
            drivers: (0..routers.max(1)).map(spawn).collect(),
            budget,
            epoch,
            numbers: AtomicU64::new(1),
            finished: Finished::default(),
        }
    }

    pub fn map(&self) -> ClusterMap {
        self.drivers[0].map.borrow().clone()
    }

    pub async fn offer_map(&self, map: ClusterMap) {
        for driver in &self.drivers {
            let _ = driver.events.send(Event::Map { map: map.clone(), cluster_time_us: 0 }).await;
        }
    }

    pub fn deadline(&self, timeout: Duration) -> Duration {
        self.epoch.elapsed() + timeout.min(MAX_TIMEOUT)
    }

    /// A fresh number, never 0, for a batch, a request or a watch.
    pub fn new_number(&self) -> u64 {
        self.numbers.fetch_add(1, Ordering::Relaxed)
    }

    /// If the driver has stopped, the command's senders are dropped, which tells who waits.
    pub fn command(&self, command: Command) {
        let _ = self.drivers[0].commands.send(command);
    }

    pub fn is_running(&self) -> bool {
        !self.drivers[0].commands.is_closed()
    }

    /// Completes when the driver has stopped. It does not keep the driver running.
    pub fn ended(&self) -> impl Future<Output = ()> + use<> {
        let mut map = self.drivers[0].map.clone();
        async move { while map.changed().await.is_ok() {} }
    }

    /// Starts the call at once, if there is room. The future stays small, as callers copy it about.
    pub fn call(&self, submission: Submission) -> impl Future<Output = Outcome> {
        let is_read = submission.operation.read_consistency().is_some();
        let (sender, outcome) = oneshot::channel();
        let submitted = self.submit(submission, Recipient::Caller(sender));
        async move {
            submitted.await;
            outcome.await.unwrap_or_else(|_| Self::stopped(is_read).into())
        }
    }

    /// Hands a call to the driver: at once if the budget has room for it, and else when awaited.
    pub fn submit(
        &self,
        submission: Submission,
        recipient: Recipient,
    ) -> OptionFuture<BoxFuture<'_, ()>> {
        let bytes = submission.operation.encoded_len();
        let cost = bytes.clamp(MIN_CALL_COST, MAX_BYTES_IN_FLIGHT) as u32;
        if let Ok(permit) = self.budget.try_acquire_many(cost) {
            self.hand_over(submission, recipient, permit);
            return None.into();
        }
        let waiting = async move {
            let deadline = self.epoch + submission.deadline;
            let permit = tokio::select! {
                biased;
                permit = self.budget.acquire_many(cost) => permit.ok(),
                () = time::sleep_until(deadline) => None,
                () = self.give_up_behind_stall(submission.patience.as_ref()) => None,
            };
            let Some(permit) = permit else {
                let message = format!(
                    "timed out: this client is at its limit of {MAX_CALLS_IN_FLIGHT} calls or 64 MiB \
                     in flight; send less at once, or see `ringkeep cluster status`"
                );
                return recipient.deliver(Error::new(ErrorCode::Busy, message).into());
            };
            self.hand_over(submission, recipient, permit);
        };
        Some(waiting.boxed()).into()
    }

    /// Completes when a call has waited for room behind stalled calls until its patience is over.
    async fn give_up_behind_stall(&self, patience: Option<&Patience>) {
        let Some(patience) = patience else { return std::future::pending().await };
        loop {
            time::sleep(MIN_STALL).await;
            // They share the budget, so another's stall may be what holds it.
            if self.drivers.iter().any(|driver| driver.has_stalled_calls.load(Ordering::Relaxed))
                && patience.is_over(self.epoch.elapsed())
            {
                return patience.note_given_up();
            }
        }
    }

    fn hand_over(&self, submission: Submission, recipient: Recipient, permit: SemaphorePermit) {
        let cost = permit.num_permits() as u32;
        let driver = &self.drivers[submission.shard as usize % self.drivers.len()];
        match driver.calls.send((submission, Token::Caller { recipient, cost })) {
            Err(mpsc::error::SendError((_, Token::Caller { recipient, .. }))) => {
                recipient.deliver(Self::stopped(true).into());
            }
            _ => permit.forget(),
        }
    }

    /// The error for a call that outlives the driver.
    pub fn stopped(changed_nothing: bool) -> Error {
        Error::new(
            if changed_nothing { ErrorCode::Unavailable } else { ErrorCode::OutcomeUnknown },
            "the Tokio runtime that this client was made on has shut down; connect again",
        )
    }
}
