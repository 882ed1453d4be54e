//! Seeing who holds locks, and breaking them.

use std::time::Duration;

use bytes::Bytes;
use ringkeep_proto::v1;

use crate::{Client, IntoBytes, Result};

/// A lock that is held.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct LockInfo {
    /// Without its namespace.
    pub name: Bytes,
    /// A semaphore's permits, or `None` for a lock.
    pub size: Option<u32>,
    /// The first 100, by token.
    pub holders: Vec<Holder>,
    /// All holders.
    pub holder_count: u32,
    /// Those in its queue.
    pub waiter_count: u32,
}

/// One holder of a lock.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Holder {
    /// Its fencing token.
    pub token: u64,
    /// Its client's [label](crate::ClientBuilder::label): normally the host and the process id.
    pub label: String,
    /// Empty if it named none.
    pub owner: Bytes,
    /// What it published, as a leader does its address.
    pub value: Bytes,
    /// It holds a read lock.
    pub shared: bool,
    /// How many of a semaphore's permits it has; otherwise 1.
    pub permits: u32,
    /// How long it has held the lock.
    pub age: Duration,
    /// Its lease's.
    pub ttl: Duration,
    /// 1, and 1 more for each time that its owner has re-entered.
    pub hold_count: u32,
    /// The lock was broken, and passes on when this holder lets go or its TTL has run.
    pub broken: bool,
}

impl LockInfo {
    fn from_wire(lock: v1::Lock) -> Self {
        let v1::Lock { name, size, holders, holder_count, waiter_count } = lock;
        let holders = holders.into_iter().map(Holder::from_wire).collect();
        Self { name, size: (size > 0).then_some(size), holders, holder_count, waiter_count }
    }
}

impl Holder {
    fn from_wire(holder: v1::Holder) -> Self {
        let v1::Holder { token, terms, label, ttl_ms, age_ms, hold_count, broken } = holder;
        let v1::Terms { shared, permits, owner, value, .. } = terms.unwrap_or_default();
        let (age, ttl) = (Duration::from_millis(age_ms), Duration::from_millis(ttl_ms));
        let permits = permits.max(1);
        Self { token, label, owner, value, shared, permits, age, ttl, hold_count, broken }
    }
}

impl Client {
    /// Who holds a lock, or `None` if it is free.
    pub async fn describe_lock(&self, name: impl IntoBytes) -> Result<Option<LockInfo>> {
        self.describe_lock_after(name.into_bytes(), None).await
    }

    pub(super) async fn describe_lock_after(
        &self,
        name: Bytes,
        wait_while_token: Option<u64>,
    ) -> Result<Option<LockInfo>> {
        let namespace = self.wire_namespace();
        let request = v1::DescribeLockRequest { namespace, name, wait_while_token };
        let response: v1::DescribeLockResponse =
            self.wire.forward(request.into()).await.try_into()?;
        Ok(response.lock.map(LockInfo::from_wire))
    }

    /// The held locks whose names start with `prefix`, in byte order. It is not a snapshot.
    pub async fn list_locks(&self, prefix: impl IntoBytes) -> Result<Vec<LockInfo>> {
        let (namespace, prefix) = (self.wire_namespace(), prefix.into_bytes());
        let mut request = v1::ListLocksRequest { namespace, prefix, ..Default::default() };
        let mut locks = Vec::new();
        loop {
            let page = self.wire.forward_list_locks(request.clone()).await?;
            locks.extend(page.locks.into_iter().map(LockInfo::from_wire));
            let Some(next_name) = page.next_name else { return Ok(locks) };
            request.start_name = next_name;
        }
    }

    /// Takes a lock from the holder with `token`, or with `None` from all, and returns how many
    /// that was. Their fenced writes are refused from now on, and they learn of it at their next
    /// renewal. The lock passes on when they let go, or at the latest one TTL from now.
    pub async fn break_lock(&self, name: impl IntoBytes, token: Option<u64>) -> Result<u32> {
        if token == Some(0) {
            return Ok(0);
        }
        let (namespace, name) = (self.wire_namespace(), name.into_bytes());
        let request = v1::BreakLockRequest { namespace, name, token: token.unwrap_or(0) };
        Ok(v1::BreakLockResponse::try_from(self.wire.forward(request.into()).await)?.holders)
    }
}
