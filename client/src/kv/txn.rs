//! Transactions as guards and two branches.

use futures_util::future::BoxFuture;
use ringkeep_proto::v1;

use super::operations::{Expected, mismatch};
use crate::{Client, Condition, Fence, IntoBytes, Operation, Result, TxnResult};

/// Guards and two branches, run as one atomic step. See [`Client::txn`].
#[derive(Clone, Debug)]
#[must_use = "a transaction does nothing until it is awaited"]
pub struct Txn<'a> {
    client: &'a Client,
    guards: Vec<v1::Guard>,
    success: Vec<Operation>,
    failure: Vec<Operation>,
    fence: Option<Box<v1::Fence>>,
}

impl<'a> Txn<'a> {
    pub(crate) fn new(client: &'a Client) -> Self {
        Self { client, guards: Vec::new(), success: Vec::new(), failure: Vec::new(), fence: None }
    }

    /// Adds a guard on a key in the client's namespace.
    pub fn when(self, key: impl IntoBytes, condition: Condition) -> Self {
        let namespace = self.client.wire_namespace();
        self.when_in(namespace, key, condition)
    }

    /// Adds a guard on a key in another namespace.
    pub fn when_in(
        mut self,
        namespace: impl AsRef<str>,
        key: impl IntoBytes,
        condition: Condition,
    ) -> Self {
        let (namespace, condition) = (namespace.as_ref().to_owned(), Some(condition.into_wire()));
        self.guards.push(v1::Guard { namespace, key: key.into_bytes(), condition });
        self
    }

    /// Runs either branch only while the lock is held, and otherwise fails with `StaleToken`.
    pub fn fence(self, fence: impl Into<Fence>) -> Self {
        Self { fence: fence.into().into_wire(), ..self }
    }

    /// Adds an operation to run if every guard holds. It sees the earlier ones' writes.
    pub fn then(mut self, operation: impl Into<Operation>) -> Self {
        self.success.push(operation.into());
        self
    }

    /// Adds an operation to run if any guard fails.
    pub fn otherwise(mut self, operation: impl Into<Operation>) -> Self {
        self.failure.push(operation.into());
        self
    }
}

impl<'a> IntoFuture for Txn<'a> {
    type Output = Result<TxnResult>;
    type IntoFuture = BoxFuture<'a, Self::Output>;

    fn into_future(self) -> Self::IntoFuture {
        let Self { client, guards, success, failure, fence } = self;
        let split = |branch: Vec<Operation>| -> (Vec<_>, Vec<Expected>) {
            branch.into_iter().map(|operation| operation.into_wire(client)).unzip()
        };
        let ((success, on_success), (failure, on_failure)) = (split(success), split(failure));
        Box::pin(async move {
            let request =
                v1::TxnRequest { guards, success, failure, fence, range_guards: Vec::new() };
            let v1::TxnResponse { succeeded, outcomes } =
                client.wire.forward(request.into()).await.try_into()?;
            let expected = if succeeded { on_success } else { on_failure };
            if expected.len() != outcomes.len() {
                return Err(mismatch());
            }
            let outcomes = expected.into_iter().zip(outcomes).map(|(e, outcome)| e.read(outcome));
            Ok(TxnResult { succeeded, outcomes: outcomes.collect() })
        })
    }
}
