//! Locks, read-write locks, semaphores, elections and ephemeral keys: whatever must end when its
//! process does.
//!
//! The first three are one queue on a shard, entered on different terms, and an election's leader
//! is whoever holds a lock. The builders here hand a request to the lease keeper of
//! `ringkeep-routing`, which acquires it and renews its lease in the background. `guard` is a held
//! lock, [`lease`] keeps ephemeral keys, and `inspect` shows and breaks locks.
//!
//! Dropping a guard, or an acquire that still waits, gives the claim up. A guard must report a loss
//! before the cluster can pass the lock on, and a loss is final. Since a process can pause at any
//! moment, only a fenced write is sure to be made under the lock.

mod election;
mod guard;
mod inspect;
pub(crate) mod lease;

use std::time::Duration;

use bytes::Bytes;
use futures_util::future::BoxFuture;
use ringkeep_proto::v1::{self, Terms};
use ringkeep_routing::clock::millis;
use ringkeep_routing::keeper::{Alarm, GrantRequest, LeaseKey, LockRequest, OwnedGrant};

pub use self::election::{Election, Observer};
pub use self::guard::{Fence, LockGuard};
pub use self::inspect::{Holder, LockInfo};
use crate::{Client, Error, ErrorCode, IntoBytes, Result};

/// How long a dead holder keeps a lock, unless [`Acquire::ttl`] says otherwise.
pub const DEFAULT_LOCK_TTL: Duration = Duration::from_secs(10);

impl Client {
    /// Takes a lock exclusively. Await it to wait in a first-come queue for as long as it takes.
    /// The lock is renewed in the background until its guard is dropped.
    ///
    /// A lock's name is in the client's namespace, and does not clash with a key's.
    ///
    /// ```
    /// # #[tokio::main]
    /// # async fn main() -> Result<(), Box<dyn std::error::Error>> {
    /// # let cluster = ringkeep_node::LocalCluster::start(1).await?;
    /// # let client = ringkeep_client::Client::connect(cluster.endpoints()).await?;
    /// let guard = client.lock("{report}").await?;
    /// assert!(client.lock("{report}").try_acquire().await?.is_none());
    ///
    /// // Refused unless the lock is still held, however long this process was paused.
    /// client.put("{report}:state", "done").fence(&guard).await?;
    /// guard.release().await?;
    /// # Ok(())
    /// # }
    /// ```
    pub fn lock(&self, name: impl IntoBytes) -> Acquire<'_> {
        Acquire {
            client: self,
            name: name.into_bytes(),
            terms: Terms::default(),
            ttl_ms: millis(DEFAULT_LOCK_TTL),
            end_on_disconnect: false,
            wait: None,
            max_hold: None,
            refusal: None,
        }
    }

    /// Takes a lock together with other readers. A reader that comes after a waiting writer waits
    /// behind it, so neither starves.
    pub fn read_lock(&self, name: impl IntoBytes) -> Acquire<'_> {
        Acquire { terms: Terms { shared: true, ..Terms::default() }, ..self.lock(name) }
    }

    /// The same as [`lock`](Self::lock), which excludes readers too.
    pub fn write_lock(&self, name: impl IntoBytes) -> Acquire<'_> {
        self.lock(name)
    }

    /// Takes one of `size` permits, or as many as [`Acquire::permits`] says. While it is in use,
    /// opening the semaphore with another size fails with `SizeMismatch`.
    pub fn semaphore(&self, name: impl IntoBytes, size: u32) -> Acquire<'_> {
        Acquire { terms: Terms { size, ..Terms::default() }, ..self.lock(name) }
            .refuse_if(size == 0, "a semaphore's size must be at least 1")
    }

    /// Short for [`lock`](Self::lock) and [`Acquire::run`].
    ///
    /// ```
    /// # #[tokio::main]
    /// # async fn main() -> Result<(), Box<dyn std::error::Error>> {
    /// # let cluster = ringkeep_node::LocalCluster::start(1).await?;
    /// # let client = ringkeep_client::Client::connect(cluster.endpoints()).await?;
    /// let work = |fence| client.increment("{job}:runs", 1).fence(fence).into_future();
    /// // The outer error is the lock's, and the inner one the work's.
    /// assert_eq!(client.with_lock("{job}", work).await??.value, 1);
    /// # Ok(())
    /// # }
    /// ```
    pub async fn with_lock<F: IntoFuture>(
        &self,
        name: impl IntoBytes,
        work: impl FnOnce(Fence) -> F,
    ) -> Result<F::Output> {
        self.lock(name).run(work).await
    }
}

/// How to take a lock. See [`Client::lock`].
///
/// Dropping its future, or an error, leaves nothing behind. Until it has a place in the queue, it
/// fails if the cluster cannot be reached within the client's timeout. After that it waits through
/// any outage, but goes to the back of the queue if one outlasts its TTL.
#[derive(Clone, Debug)]
#[must_use = "a lock is not taken until this is awaited"]
pub struct Acquire<'a> {
    client: &'a Client,
    name: Bytes,
    terms: Terms,
    ttl_ms: u64,
    end_on_disconnect: bool,
    wait: Option<Duration>,
    max_hold: Option<Duration>,
    refusal: Option<&'static str>,
}

impl Acquire<'_> {
    /// How long others wait for this holder if it dies: from 100 ms to 24 hours, and 10 s unless
    /// set. It does not limit the hold. A lock outlasts a failover from about 3 s up.
    pub fn ttl(self, ttl: Duration) -> Self {
        Self { ttl_ms: millis(ttl), ..self }
    }

    /// Fails with `NotAcquired` if the lock is not granted within `wait`.
    pub fn wait(self, wait: Duration) -> Self {
        Self { wait: Some(wait), ..self }
    }

    /// Gives the lock up after holding it for this long, in case the holder hangs.
    pub fn max_hold(self, max_hold: Duration) -> Self {
        Self { max_hold: Some(max_hold), ..self }
            .refuse_if(max_hold.is_zero(), "the longest hold must not be 0; leave it out for none")
    }

    /// Makes the lock reentrant. If `owner` holds it through this client or a clone, it is granted
    /// again at once, with the same token and TTL, and stays held until every guard is gone.
    /// A read lock cannot be re-entered as a write lock, and a semaphore has no owners.
    /// If the first hold has `end_on_disconnect`, a re-entry must have it too.
    pub fn owner(mut self, owner: impl IntoBytes) -> Self {
        self.terms.owner = owner.into_bytes();
        let is_empty = self.terms.owner.is_empty();
        self.refuse_if(is_empty, "an owner must not be empty; leave it out for none")
    }

    /// Takes this many of a semaphore's permits, all at once.
    pub fn permits(mut self, permits: u32) -> Self {
        self.terms.permits = permits;
        self.refuse_if(permits == 0, "take at least 1 permit")
    }

    /// Up to 1 KiB for others to see in [`Holder::value`].
    pub fn value(mut self, value: impl IntoBytes) -> Self {
        self.terms.value = value.into_bytes();
        self
    }

    /// Also releases the lock as soon as this client's connection closes, as it does when the
    /// process dies. A network fault can then pass the lock on before this holder knows, so fence
    /// every write.
    pub fn end_on_disconnect(self) -> Self {
        Self { end_on_disconnect: true, ..self }
    }

    fn refuse_if(self, is_wrong: bool, why: &'static str) -> Self {
        Self { refusal: self.refusal.or(is_wrong.then_some(why)), ..self }
    }

    /// Takes the lock only if it is free and no one waits for it.
    pub async fn try_acquire(self) -> Result<Option<LockGuard>> {
        self.wait(Duration::ZERO).acquire().await
    }

    /// Takes the lock, runs `work` with its fence, and releases it. If the lock is lost first,
    /// `work` is dropped at its next `await`, and the error is `LockLost`.
    pub async fn run<F: IntoFuture>(self, work: impl FnOnce(Fence) -> F) -> Result<F::Output> {
        let guard = self.await?;
        let output = guard.run(work(guard.fence())).await?;
        // The work is done under the lock. A release that fails is repeated in the background.
        let _ = guard.release().await;
        Ok(output)
    }

    async fn acquire(self) -> Result<Option<LockGuard>> {
        let Self { client, name, terms, ttl_ms, end_on_disconnect, wait, max_hold, refusal } = self;
        refusal.map_or(Ok(()), |why| Err(v1::Error::invalid(why)))?;
        self::lease::check_ttl(ttl_ms)?;
        let namespace = client.wire_namespace();
        let shard = client.wire.check_claim(&namespace, &name, &terms)?;
        let request = GrantRequest {
            lease: LeaseKey { group: 0, shard, ttl_ms, end_on_disconnect },
            key: name.clone(),
            lock: Some(LockRequest { namespace, terms, wait, max_hold }),
            timeout: client.wire.timeout(),
        };
        let alarm = Alarm::default();
        let owned = OwnedGrant::acquire(&client.wire, request, &alarm).await?;
        Ok(owned.map(|owned| LockGuard::new(client.clone(), name, owned, alarm)))
    }
}

impl<'a> IntoFuture for Acquire<'a> {
    type Output = Result<LockGuard>;
    type IntoFuture = BoxFuture<'a, Self::Output>;

    fn into_future(self) -> Self::IntoFuture {
        Box::pin(async move {
            let wait = self.wait.unwrap_or_default();
            self.acquire().await?.ok_or_else(|| {
                let message = format!("the lock was held by others for the whole wait of {wait:?}");
                Error::new(ErrorCode::NotAcquired, message)
            })
        })
    }
}
