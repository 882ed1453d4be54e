//! Cache-aside that neither stampedes nor goes stale. `docs/caching.md` is its manual.
//!
//! On a miss, one caller in the whole cluster gets the key's *ticket* and runs its loader, while
//! the others wait for that value. Any change or invalidation of the key ends the ticket, so a
//! value that was loaded before the change is not stored. An update *holds* the key while its row
//! changes, and invalidates it afterwards. An optional near cache keeps copies in the process, and
//! follows each shard's changes to drop them.
//!
//! A caller never shares a load that began before its own call, since an update may have returned
//! in between. While the cluster is unreachable, reads go to the loader, a bounded number at a
//! time, and store nothing there.

pub(crate) mod bloom;
mod builder;
mod codec;
mod error;
mod fallback;
mod load;
mod many;
mod near;
mod options;
mod read;
mod readers;
mod schedule;
mod stats;
mod tickets;
mod update;

use std::fmt;
use std::sync::{Arc, Mutex};
use std::time::Duration;

pub use self::builder::CacheBuilder;
pub use self::codec::{Codec, CodecError, Encoder, Json, Raw};
pub use self::error::{LoadError, UpdateError};
use self::fallback::Fallback;
use self::near::NearCache;
use self::options::Options;
use self::readers::Readers;
pub(crate) use self::readers::ReadersByNamespace;
use self::stats::Counters;
pub use self::stats::Stats;
use crate::{BloomFilter, Client, IntoBytes};

/// Typed values in front of a database, shared by every process that uses the cluster. Values are
/// stored as JSON by default, and one that would not come back the same is not cached. It is cheap to clone.
///
/// ```
/// # #[tokio::main]
/// # async fn main() -> anyhow::Result<()> {
/// # let cluster = ringkeep_node::LocalCluster::start(1).await?;
/// # let client = ringkeep_client::Client::connect(cluster.endpoints()).await?;
/// # async fn select_price(_: u64) -> anyhow::Result<Option<u32>> { Ok(Some(250)) }
/// # async fn update_price(_: u64, _: u32) -> anyhow::Result<()> { Ok(()) }
/// let cache = client.cache();
/// let price = cache.get_or_load("price:7", || select_price(7)).await?;
/// assert_eq!(price, Some(250));
///
/// cache.update(["price:7"], || update_price(7, 300)).await?;
/// # Ok(())
/// # }
/// ```
pub struct Cache<C = Json> {
    shared: Arc<Shared>,
    options: Arc<Options>,
    codec: Arc<C>,
}

impl<C> Clone for Cache<C> {
    fn clone(&self) -> Self {
        Self {
            shared: self.shared.clone(),
            options: self.options.clone(),
            codec: self.codec.clone(),
        }
    }
}

struct Shared {
    /// In the cache's namespace.
    client: Client,
    cluster_timeout: Duration,
    ticket_ttl: Duration,
    hold_ttl: Duration,
    fallback: Fallback,
    near: Option<NearCache>,
    readers: Arc<Mutex<Readers>>,
    counters: Counters,
}

impl Client {
    /// A cache with the default settings, in the namespace `cache`; or in `NAME.cache`, if this
    /// client's is NAME. Keep it and clone it: each new one has its own counts and its own limit on
    /// loads in an outage.
    pub fn cache(&self) -> Cache {
        Cache::builder(self).assemble()
    }
}

/// Each `with_` method returns a clone that differs in one setting.
impl<C: Send + Sync + 'static> Cache<C> {
    /// How long loaded values stay fresh, before jitter; 5 minutes unless set.
    #[must_use]
    pub fn with_ttl(&self, ttl: Duration) -> Self {
        self.with(|options| options.ttl = ttl)
    }

    /// How long "not found" is cached; 10 s unless set, and never longer than values. With 0, it is not.
    #[must_use]
    pub fn with_not_found_ttl(&self, ttl: Duration) -> Self {
        self.with(|options| options.not_found_ttl = ttl)
    }

    /// Cuts each TTL short by a random part of up to this share, so that keys which were filled
    /// together do not expire together: from 0 to 1, and 0.1 unless set.
    #[must_use]
    pub fn with_jitter(&self, share: f64) -> Self {
        self.with(|options| options.jitter = share)
    }

    /// Adds tags to what it stores, for [`invalidate_tag`](Self::invalidate_tag): up to 16, of up
    /// to 255 bytes each. Every caller that loads a key must give it the same tags.
    #[must_use]
    pub fn with_tags(&self, tags: impl IntoIterator<Item = impl IntoBytes>) -> Self {
        self.with(|options| options.tags.extend(tags.into_iter().map(IntoBytes::into_bytes)))
    }

    /// Has one caller load a value again once it has only this long left, or half its TTL.
    #[must_use]
    pub fn with_refresh_ahead(&self, span: Duration) -> Self {
        self.with(|options| options.refresh_ahead = span)
    }

    /// Serves a value for this long past its TTL, while one caller loads it again. A value that was
    /// invalidated is never served.
    #[must_use]
    pub fn with_stale_while_revalidate(&self, span: Duration) -> Self {
        self.with(|options| options.stale_while_revalidate = span)
    }

    /// Serves a value for this long past its TTL if its loader fails or times out. If the cluster is
    /// unreachable too, the near cache's copy is served, which may have missed an invalidation.
    #[must_use]
    pub fn with_stale_if_error(&self, span: Duration) -> Self {
        self.with(|options| options.stale_if_error = span)
    }

    /// How long a read may take, with its wait and its load; 30 s unless set.
    #[must_use]
    pub fn with_timeout(&self, timeout: Duration) -> Self {
        self.with(|options| options.timeout = timeout)
    }

    /// Has the cluster repeat each update's or invalidation's delete after `delay`. Use it if
    /// loaders read from a replica of the database that may lag by that much. Once this clone
    /// has loaded a key, it holds for all of the client's caches in the namespace.
    #[must_use]
    pub fn with_repeat_after(&self, delay: Duration) -> Self {
        self.with(|options| options.repeat_after = delay)
    }

    /// Answers "not found", without the loader, for keys that `filter` does not have. It must have
    /// every key that this clone can find. From now on, updates and invalidations by key add their
    /// keys to it, through any of the client's caches in the namespace.
    #[must_use]
    pub fn with_bloom_filter(&self, filter: BloomFilter) -> Self {
        // One that cannot work fails its own clone's calls, and must not fail the others'.
        if filter.is_of(&self.shared.client) && filter.test_request(Vec::new()).validate().is_ok() {
            self.readers().add_filter(filter.full_name());
        }
        self.with(|options| options.filter = Some(filter))
    }

    /// Stores values in another way than as [`Json`], such as [`Raw`]. Every caller that shares a key
    /// must use the same.
    #[must_use]
    pub fn with_codec<Other>(&self, codec: Other) -> Cache<Other> {
        Cache { shared: self.shared.clone(), options: self.options.clone(), codec: Arc::new(codec) }
    }

    fn with(&self, change: impl FnOnce(&mut Options)) -> Self {
        let mut options = Options::clone(&self.options);
        change(&mut options);
        Self { shared: self.shared.clone(), options: Arc::new(options), codec: self.codec.clone() }
    }

    /// The namespace of its keys.
    pub fn namespace(&self) -> &str {
        self.shared.client.namespace()
    }

    /// What this cache and its clones have done so far.
    pub fn stats(&self) -> Stats {
        self.shared.counters.read()
    }
}

impl<C: Send + Sync + 'static> fmt::Debug for Cache<C> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut debug = f.debug_struct("Cache");
        debug
            .field("namespace", &self.namespace())
            .field("options", &self.options)
            .finish_non_exhaustive()
    }
}

/// A key for the application's log, which is no place for a session's id.
fn shown(key: &[u8]) -> String {
    const MAX_BYTES: usize = 256;
    String::from_utf8_lossy(&ringkeep_proto::redact("", key, MAX_BYTES)).escape_debug().to_string()
}

#[cfg(test)]
mod tests {
    use super::shown;

    #[test]
    fn a_warning_shows_a_key_without_its_session_id_and_on_one_line() {
        assert_eq!(shown(b"product:7\n"), "product:7\\n");
        let session = shown(b"sess:kT3x9QpLm2Vb8RzYw4Nc7Hd1");
        assert!(session.starts_with("sess:") && !session.contains("kT3x9"), "{session}");
    }
}
