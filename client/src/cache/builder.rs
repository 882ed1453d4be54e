//! The settings that a cache shares with its clones.

use std::sync::Arc;
use std::time::Duration;

use ringkeep_proto::CACHE_NAMESPACE;
use ringkeep_proto::v1;
use ringkeep_routing::clock::millis;

use super::fallback::Fallback;
use super::near::NearCache;
use super::{Cache, Shared};
use crate::{Client, Result};

/// See [`Cache::builder`].
#[derive(Clone, Debug)]
#[must_use]
pub struct CacheBuilder {
    client: Client,
    cluster_timeout: Duration,
    max_fallback_loads: u32,
    ticket_ttl: Duration,
    hold_ttl: Duration,
    near_bytes: u64,
    max_staleness: Duration,
}

impl Cache {
    /// Starts a cache with other settings than [`Client::cache`] gives it. The rest, such as the
    /// TTL, are set on the cache with its `with_` methods.
    pub fn builder(client: &Client) -> CacheBuilder {
        CacheBuilder {
            client: client.apart_for(CACHE_NAMESPACE),
            cluster_timeout: Duration::from_millis(1_500),
            max_fallback_loads: 16,
            ticket_ttl: Duration::from_secs(3),
            hold_ttl: Duration::from_secs(10),
            near_bytes: 0,
            max_staleness: Duration::from_secs(2),
        }
    }
}

impl CacheBuilder {
    /// The namespace of its keys. Keep nothing else there: [`Cache::invalidate_all`] deletes it all.
    pub fn namespace(self, name: impl AsRef<str>) -> Self {
        Self { client: self.client.with_namespace(name), ..self }
    }

    /// How long a read waits for a shard before it turns to its loader; 1.5 s unless set, which
    /// outlasts a failover. Later reads do not wait at all until that shard answers again.
    pub fn cluster_timeout(self, cluster_timeout: Duration) -> Self {
        Self { cluster_timeout, ..self }
    }

    /// How many loaders run at once for keys whose shards are unreachable; 16 unless set.
    pub fn max_fallback_loads(self, max_fallback_loads: u32) -> Self {
        Self { max_fallback_loads, ..self }
    }

    /// How long others wait for a loader whose process has died; 3 s unless set.
    pub fn ticket_ttl(self, ticket_ttl: Duration) -> Self {
        Self { ticket_ttl, ..self }
    }

    /// How long a key stays uncached after its writer has died, or was cut off; 10 s unless set.
    /// That writer's transaction must have committed or failed by then.
    pub fn hold_ttl(self, hold_ttl: Duration) -> Self {
        Self { hold_ttl, ..self }
    }

    /// Keeps up to `max_bytes` of hits in this process too. The cluster tells it of every change in
    /// the namespace, so another process's update reaches it about a round trip late.
    pub fn near_cache(self, max_bytes: u64) -> Self {
        Self { near_bytes: max_bytes, ..self }
    }

    /// The longest that the near cache serves a value after another process has invalidated it,
    /// even when cut off; 2 s unless set. Below about 1.1 s, it also misses when all is well.
    pub fn max_staleness(self, max_staleness: Duration) -> Self {
        Self { max_staleness, ..self }
    }

    /// Checks the settings, and starts the near cache on the present Tokio runtime.
    pub async fn build(self) -> Result<Cache> {
        for ttl in [self.ticket_ttl, self.hold_ttl] {
            let (namespace, ttl_ms) = (self.client.wire_namespace(), millis(ttl));
            v1::Operation::from(v1::HoldRequest { namespace, ttl_ms, ..Default::default() })
                .validate()?;
        }
        if self.max_fallback_loads == 0 || self.cluster_timeout.is_zero() {
            return Err(v1::Error::invalid(
                "a cache's cluster_timeout and max_fallback_loads must not be 0",
            )
            .into());
        }
        Ok(self.assemble())
    }

    pub(super) fn assemble(self) -> Cache {
        let Self { client, cluster_timeout, ticket_ttl, hold_ttl, near_bytes, .. } = self;
        let shared = Shared {
            fallback: Fallback::new(client.wire.shard_count(), self.max_fallback_loads),
            near: (near_bytes > 0)
                .then(|| NearCache::start(&client, near_bytes, self.max_staleness)),
            readers: client.cache_readers.of(client.namespace()),
            counters: Default::default(),
            client,
            cluster_timeout,
            ticket_ttl,
            hold_ttl,
        };
        Cache { shared: Arc::new(shared), options: Arc::default(), codec: Arc::default() }
    }
}
