//! Ephemeral keys, which last only while the process that wrote them does.

use std::collections::BTreeMap;
use std::fmt;
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use bytes::Bytes;
use futures_util::future::{BoxFuture, join_all};
use ringkeep_proto::slot::shard_of;
use ringkeep_proto::v1;
use ringkeep_routing::clock::millis;
use ringkeep_routing::keeper::{Alarm, GrantRequest, LeaseKey, OwnedGrant};

use crate::{Client, Error, ErrorCode, IntoBytes, Loss, Put, Result};

impl Client {
    /// Starts a lease for ephemeral keys. They go `ttl` after this process stops renewing it: from
    /// 100 ms to 24 hours. It outlasts a failover from about 3 s up.
    ///
    /// ```
    /// # #[tokio::main]
    /// # async fn main() -> Result<(), Box<dyn std::error::Error>> {
    /// # let cluster = ringkeep_node::LocalCluster::start(1).await?;
    /// # let client = ringkeep_client::Client::connect(cluster.endpoints()).await?;
    /// let lease = client.lease(std::time::Duration::from_secs(10)).await?;
    /// lease.put("workers/7", "10.0.0.7:9000").await?;
    /// assert!(client.get("workers/7").await?.is_some());
    ///
    /// lease.revoke().await?;
    /// assert!(client.get("workers/7").await?.is_none());
    /// # Ok(())
    /// # }
    /// ```
    pub fn lease(&self, ttl: Duration) -> NewLease<'_> {
        NewLease { client: self, ttl_ms: millis(ttl), end_on_disconnect: false }
    }
}

/// Settings for a [`Lease`]. See [`Client::lease`].
#[derive(Clone, Debug)]
#[must_use = "a lease is not made until this is awaited"]
pub struct NewLease<'a> {
    client: &'a Client,
    ttl_ms: u64,
    end_on_disconnect: bool,
}

impl NewLease<'_> {
    /// Also ends the lease as soon as this client's connection closes, as it does when the process
    /// dies. A network fault can then end it too, before [`Lease::lost`] tells.
    pub fn end_on_disconnect(self) -> Self {
        Self { end_on_disconnect: true, ..self }
    }
}

impl<'a> IntoFuture for NewLease<'a> {
    type Output = Result<Lease>;
    type IntoFuture = BoxFuture<'a, Self::Output>;

    fn into_future(self) -> Self::IntoFuture {
        let Self { client, ttl_ms, end_on_disconnect } = self;
        Box::pin(async move {
            check_ttl(ttl_ms)?;
            let group = client.wire.new_number();
            Ok(Lease {
                client: client.clone(),
                key: LeaseKey { group, shard: 0, ttl_ms, end_on_disconnect },
                alarm: Alarm::default(),
                grants: Mutex::default(),
                granting: tokio::sync::Mutex::default(),
            })
        })
    }
}

pub(crate) fn check_ttl(ttl_ms: u64) -> Result<(), v1::Error> {
    v1::Operation::from(v1::GrantLeaseRequest { ttl_ms, ..Default::default() }).validate()
}

/// Keeps ephemeral keys alive. It is renewed in the background, and revoked when dropped.
#[must_use = "dropping a lease removes its keys"]
pub struct Lease {
    pub(crate) client: Client,
    key: LeaseKey,
    alarm: Alarm,
    /// It exists only on the shards of its keys.
    grants: Mutex<BTreeMap<u32, OwnedGrant>>,
    granting: tokio::sync::Mutex<()>,
}

impl Lease {
    /// Writes a key that goes when this lease ends, unless a later write makes it an ordinary key.
    /// It fails with `LeaseEnded` once the lease is lost, and cannot have a TTL of its own.
    pub fn put(&self, key: impl IntoBytes, value: impl IntoBytes) -> Put<&Self> {
        Put::new(key, value).on(self)
    }

    /// False from when the lease is lost, for good.
    pub fn is_held(&self) -> bool {
        self.alarm.loss(self.grants().values()).is_none()
    }

    /// Completes if the lease could not be renewed in time. All its keys then go: take a new
    /// lease, and put them again.
    pub fn lost(&self) -> impl Future<Output = Loss> + Send + use<> {
        self.alarm.rung(&self.client.wire)
    }

    /// Ends the lease, and returns once its keys are gone. After an error they go with the TTL.
    pub async fn revoke(self) -> Result<()> {
        let grants = std::mem::take(&mut *self.grants());
        let released = join_all(grants.into_values().map(OwnedGrant::release)).await;
        Ok(released.into_iter().collect::<Result<(), _>>()?)
    }

    fn grants(&self) -> MutexGuard<'_, BTreeMap<u32, OwnedGrant>> {
        self.grants.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// The lease's id on the shard of `key`.
    pub(crate) async fn id_for(&self, key: &Bytes) -> Result<u64> {
        let shard = shard_of(key, self.client.wire.shard_count());
        let known = || self.grants().get(&shard).map(|owned| owned.grant.token);
        if known().is_none() {
            let _turn = self.granting.lock().await;
            if known().is_none() && self.is_held() {
                let (lease, timeout) = (LeaseKey { shard, ..self.key }, self.client.wire.timeout());
                let request = GrantRequest { lease, key: key.clone(), lock: None, timeout };
                let owned = OwnedGrant::acquire(&self.client.wire, request, &self.alarm).await?;
                let owned = owned.filter(|_| self.is_held());
                self.grants().extend(owned.map(|owned| (shard, owned)));
            }
        }
        known().filter(|_| self.is_held()).ok_or_else(|| {
            let message = "the lease was lost, and its keys are gone; take a new one";
            Error::new(ErrorCode::LeaseEnded, message)
        })
    }
}

impl fmt::Debug for Lease {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Lease").field("ttl_ms", &self.key.ttl_ms).finish_non_exhaustive()
    }
}
