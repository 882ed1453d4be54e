//! Transactions across shards, from the side of whoever runs them. `transactions.proto` has the
//! protocol. Calls, time and randomness all come from [`Shards`], so the simulator runs this code.
//!
//! A [`Coordinator`] prepares every shard but one, the *primary*, which pins their keys. One entry
//! in the primary's log then commits, and the others are told to finish. If a coordinator dies, the
//! nodes [`settle`] what it left. Only the primary may decide, and everyone else only passes its
//! decision on. [`cut`] pauses all shards for a backup.

mod coordinator;
mod cut;
mod finish;
mod parts;
mod peek;
mod routed;
mod settle;

use std::time::Duration;

use futures_util::FutureExt;
use ringkeep_proto::v1::{Error, ErrorCode, Operation, Outcome};

pub use coordinator::Coordinator;
pub use cut::{cut, tend_cut};
pub use finish::Finish;
pub use peek::{ReadMemory, outlasts_round};
pub(crate) use routed::Finished;
pub use settle::settle;

/// A cluster, as one client sees it.
pub trait Shards {
    fn count(&self) -> u32;

    /// On a monotonic clock, which deadlines share.
    fn now(&self) -> Duration;

    /// A monotonic clock that also counts the time for which the machine was suspended.
    fn stopwatch(&self) -> Duration {
        self.now()
    }

    fn random(&self) -> u64;

    fn sleep(&self, span: Duration) -> impl Future<Output = ()>;

    /// Makes valid calls at once, each to its shard, and returns their outcomes in order.
    fn call_all(
        &self,
        calls: Vec<(u32, Operation)>,
        deadline: Duration,
    ) -> impl Future<Output = Vec<Outcome>>;

    fn call(
        &self,
        shard: u32,
        operation: Operation,
        deadline: Duration,
    ) -> impl Future<Output = Outcome> {
        self.call_all(vec![(shard, operation)], deadline)
            .map(|mut all| all.pop().unwrap_or_default())
    }

    /// Has [`Finish::run`] run, and does not wait for it.
    fn finish_later(&self, finish: Finish);

    /// Every participant has finished this attempt, so its primary may forget it.
    fn note_finished(&self, primary: u32, attempt: u64);

    fn take_finished(&self, primary: u32) -> Vec<u64>;
}

async fn call<T: TryFrom<Outcome, Error = Error>>(
    shards: &impl Shards,
    shard: u32,
    operation: impl Into<Operation>,
    deadline: Duration,
) -> Result<T, Error> {
    shards.call(shard, operation.into(), deadline).await.try_into()
}

/// Fails with the error that says most: any other before a conflict.
fn all_of<T: TryFrom<Outcome, Error = Error>>(outcomes: Vec<Outcome>) -> Result<Vec<T>, Error> {
    match outcomes.iter().filter_map(Outcome::error).min_by_key(|error| is_conflict(error)) {
        Some(error) => Err(error.clone()),
        None => outcomes.into_iter().map(T::try_from).collect(),
    }
}

pub fn is_conflict(error: &Error) -> bool {
    error.code() == ErrorCode::Conflict
}

pub fn conflict() -> Error {
    Error::new(ErrorCode::Conflict, "a key that the transaction read has changed")
}
