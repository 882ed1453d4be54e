//! [`Shards`] for a real client.

use std::collections::BTreeMap;
use std::hash::{BuildHasher, RandomState};
use std::sync::{Mutex, MutexGuard};
use std::time::Duration;

use ringkeep_proto::limits::{MAX_REQUEST_BYTES, MAX_TXN_KEYS};
use ringkeep_proto::v1::{Operation, Outcome, TxnRequest, operation::Kind};

use super::{Coordinator, Finish, Shards};
use crate::WireClient;
use crate::driver::{Handle, MAX_TIMEOUT};
use crate::panics::contain_async;
use crate::wire::gather::Gather;

type ByUserAndPrimary = BTreeMap<(u64, u32), Vec<u64>>;

/// The attempts that a client's next decisions will have forgotten. Nodes see to the last few.
#[derive(Default)]
pub struct Finished(Mutex<ByUserAndPrimary>);

impl Finished {
    fn lock(&self) -> MutexGuard<'_, ByUserAndPrimary> {
        crate::lock(&self.0)
    }
}

impl Shards for WireClient {
    fn count(&self) -> u32 {
        self.driver.shards
    }

    fn now(&self) -> Duration {
        self.driver.deadline(Duration::ZERO)
    }

    fn stopwatch(&self) -> Duration {
        crate::clock::monotonic()
    }

    fn random(&self) -> u64 {
        // `RandomState` is keyed from the operating system's randomness.
        RandomState::new().hash_one(())
    }

    async fn sleep(&self, span: Duration) {
        tokio::time::sleep(span).await;
    }

    async fn call_all(&self, mut calls: Vec<(u32, Operation)>, deadline: Duration) -> Vec<Outcome> {
        for (_, operation) in calls.iter_mut().filter(|_| self.user_id != 0) {
            operation.user_id = self.user_id;
        }
        let mut gather = Gather::new(&self.driver, deadline, calls.len())
            .with_patience(self.patience.clone())
            .within_bytes(MAX_REQUEST_BYTES);
        for (shard, operation) in calls {
            gather.start(operation, shard, None).await;
        }
        gather.finish().await
    }

    fn call(
        &self,
        shard: u32,
        operation: Operation,
        deadline: Duration,
    ) -> impl Future<Output = Outcome> {
        self.driver.call(self.submission(operation, shard, deadline))
    }

    fn finish_later(&self, finish: Finish) {
        let client = self.with_patience(None);
        tokio::spawn(contain_async(async move { finish.run(&client).await }));
    }

    fn note_finished(&self, primary: u32, attempt: u64) {
        let mut finished = self.driver.finished.lock();
        let attempts = finished.entry((self.user_id, primary)).or_default();
        attempts.extend((attempts.len() < MAX_TXN_KEYS).then_some(attempt));
    }

    fn take_finished(&self, primary: u32) -> Vec<u64> {
        self.driver.finished.lock().remove(&(self.user_id, primary)).unwrap_or_default()
    }
}

impl WireClient {
    pub fn coordinator(&self) -> Coordinator<Self> {
        Coordinator::new(self.clone(), self.timeout.min(MAX_TIMEOUT))
    }

    /// Runs a valid transaction, or a write as a transaction of its own. That is on a task, so a
    /// caller who stops waiting leaves no pins behind.
    pub(crate) async fn coordinate(&self, operation: Operation) -> Outcome {
        let (request, is_wrapped) = match operation.kind {
            Some(Kind::Txn(request)) => (request, false),
            _ => (TxnRequest { success: vec![operation], ..Default::default() }, true),
        };
        let (mut coordinator, only_reads) = (self.coordinator(), request.only_reads());
        let run = async move {
            let ran = contain_async(coordinator.run(request)).await;
            ran.unwrap_or_else(|bug| Err(if only_reads { bug.refusal() } else { bug.unknown() }))
        };
        let ran = tokio::spawn(run).await;
        match ran.unwrap_or_else(|_| Err(Handle::stopped(only_reads))) {
            Ok(mut response) if is_wrapped => response.outcomes.pop().unwrap_or_default(),
            Ok(response) => response.into(),
            Err(error) => error.into(),
        }
    }
}
