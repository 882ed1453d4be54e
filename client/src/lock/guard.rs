//! A held lock, and the proof of it that a write can carry.

use std::fmt;
use std::task::Poll;

use bytes::Bytes;
use futures_util::future::poll_fn;
use ringkeep_proto::v1;
use ringkeep_routing::keeper::{Alarm, OwnedGrant};

use crate::{Client, Error, IntoBytes, Loss, Result};

/// A held lock. Dropping it releases the lock in the background, so a program that is about to
/// exit should await [`release`](Self::release), or others wait for the TTL.
#[must_use = "dropping a guard releases its lock"]
pub struct LockGuard {
    name: Bytes,
    client: Client,
    owned: OwnedGrant,
    alarm: Alarm,
}

impl LockGuard {
    pub(super) fn new(client: Client, name: Bytes, owned: OwnedGrant, alarm: Alarm) -> Self {
        Self { name, client, owned, alarm }
    }

    /// The lock's name.
    pub fn name(&self) -> &Bytes {
        &self.name
    }

    /// The fencing token: above that of every earlier grant of this lock, and below 2^53.
    pub fn token(&self) -> u64 {
        self.owned.grant.token
    }

    /// For a write's `fence`. Unlike the guard, it can be cloned.
    pub fn fence(&self) -> Fence {
        Fence::new(self.client.namespace(), self.name.clone(), self.token())
    }

    /// False from when the lock is lost, for good. It reads the clock, so it is right even after
    /// a pause; but the next pause may come just after it. Only a fence closes that gap.
    pub fn is_held(&self) -> bool {
        self.alarm.loss([&self.owned]).is_none()
    }

    /// Completes when the lock is lost. In a process that is running, that is before anyone else
    /// is granted it, by about a tenth of the TTL or more.
    pub fn lost(&self) -> impl Future<Output = Loss> + Send + use<> {
        self.is_held();
        self.alarm.rung(&self.client.wire)
    }

    /// Runs `work` while the lock is held. If it is lost first, `work` is dropped without being
    /// polled again, and the error is `LockLost`. So it is if the lock is lost by the time it ends.
    pub async fn run<F: IntoFuture>(&self, work: F) -> Result<F::Output> {
        let (mut lost, mut work) =
            (std::pin::pin!(self.lost()), std::pin::pin!(work.into_future()));
        poll_fn(|context| {
            self.is_held();
            match lost.as_mut().poll(context) {
                Poll::Ready(loss) => Poll::Ready(Err(Error::lock_lost(loss))),
                // The work may have blocked, or been paused, for longer than the lock lasted.
                Poll::Pending => work.as_mut().poll(context).map(|output| {
                    self.alarm
                        .loss([&self.owned])
                        .map_or(Ok(output), |loss| Err(Error::lock_lost(loss)))
                }),
            }
        })
        .await
    }

    /// Releases the lock, and returns once the cluster has. Fails with `LockLost` if it was lost
    /// before. After any other error, the client goes on trying in the background.
    pub async fn release(self) -> Result<()> {
        let loss = self.alarm.loss([&self.owned]);
        let released = self.owned.release().await.map_err(Error::from);
        loss.map_or(released, |loss| Err(Error::lock_lost(loss)))
    }
}

impl fmt::Debug for LockGuard {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut debug = f.debug_struct("LockGuard");
        debug.field("name", &self.name).field("token", &self.token()).finish_non_exhaustive()
    }
}

/// Lets a write through only while a lock is held with one token. Otherwise the write fails with
/// `StaleToken`. It is quickest if the lock and the key share a `{hash tag}`.
#[derive(Clone, Debug, PartialEq)]
pub struct Fence(v1::Fence);

impl Fence {
    /// A fence for a token that came from elsewhere, such as `RINGKEEP_FENCING_TOKEN`.
    pub fn new(namespace: impl AsRef<str>, name: impl IntoBytes, token: u64) -> Self {
        Self(v1::Fence { namespace: namespace.as_ref().into(), name: name.into_bytes(), token })
    }

    /// The fencing token.
    pub fn token(&self) -> u64 {
        self.0.token
    }

    pub(crate) fn into_wire(self) -> Option<Box<v1::Fence>> {
        Some(Box::new(self.0))
    }
}

impl From<&LockGuard> for Fence {
    fn from(guard: &LockGuard) -> Self {
        guard.fence()
    }
}

impl From<&Fence> for Fence {
    fn from(fence: &Fence) -> Self {
        fence.clone()
    }
}
