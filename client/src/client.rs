//! The handle that applications hold.

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use ringkeep_proto::v1;
use ringkeep_proto::{DEFAULT_NAMESPACE, HexId};
use ringkeep_routing::WireClient;

use crate::{
    ClientBuilder, Delete, Error, Get, Increment, IntoBytes, Put, Result, Scan, SetTtl, Txn,
};

/// A connection to a cluster. Clones share it, and it closes when the last one is dropped.
///
/// Calls that run at the same time, from any clones, travel in shared batches. Dropping a call's
/// future is safe, and does not disturb other calls; a write dropped that way may still take effect.
#[derive(Clone)]
pub struct Client {
    pub(crate) wire: WireClient,
    namespace: Arc<str>,
    pub(crate) cache_readers: Arc<crate::cache::ReadersByNamespace>,
}

impl Client {
    /// Connects through any of `endpoints`, each `HOST:PORT`, with default settings.
    /// See [`ClientBuilder::connect`].
    pub async fn connect(endpoints: impl IntoIterator<Item = impl AsRef<str>>) -> Result<Self> {
        Self::builder().connect(endpoints).await
    }

    /// Starts a client with other settings.
    pub fn builder() -> ClientBuilder {
        ClientBuilder::default()
    }

    pub(crate) fn new(wire: WireClient) -> Self {
        let namespace = DEFAULT_NAMESPACE.into();
        Self { wire, namespace, cache_readers: Arc::default() }
    }

    /// Drops this clone, and returns once the others and all guards, leases and watches are gone
    /// too, and the cluster has been told. Await it before exiting: otherwise a lock or a place in
    /// a queue that was only dropped may stay for its TTL.
    pub async fn close(self) {
        let wire = self.wire.clone();
        drop(self);
        wire.close().await;
    }

    /// A clone that works in another namespace. A namespace needs no creation. Its name is at most
    /// 128 of `A-Z a-z 0-9 . _ -`; with any other, calls are refused.
    #[must_use]
    pub fn with_namespace(&self, name: impl AsRef<str>) -> Self {
        let name = Some(name.as_ref()).filter(|name| !name.is_empty());
        Self { namespace: name.unwrap_or(DEFAULT_NAMESPACE).into(), ..self.clone() }
    }

    /// A clone whose calls each end within `timeout`, retries included.
    #[must_use]
    pub fn with_timeout(&self, timeout: Duration) -> Self {
        Self {
            wire: self.wire.with_timeout(timeout),
            namespace: self.namespace.clone(),
            cache_readers: self.cache_readers.clone(),
        }
    }

    /// The namespace that calls use.
    pub fn namespace(&self) -> &str {
        &self.namespace
    }

    /// The connection below this client, which takes the messages of `ringkeep.v1`. This is for
    /// Ringkeep's own programs: the types of `ringkeep-routing` may change in any release.
    pub fn wire(&self) -> &WireClient {
        &self.wire
    }

    /// Reads a key, linearizably unless made [`local`](Get::local). `None` if it is absent.
    /// A collection, such as a hash, fails with `WrongKind`, unless the value is [left out](Get::omit_value).
    pub fn get(&self, key: impl IntoBytes) -> Get<&Self> {
        Get::new(key).on(self)
    }

    /// Writes a key, and returns once a majority of its replicas has it on disk. The key does not
    /// expire unless given a [`ttl`](Put::ttl) or told to [`keep_ttl`](Put::keep_ttl).
    pub fn put(&self, key: impl IntoBytes, value: impl IntoBytes) -> Put<&Self> {
        Put::new(key, value).on(self)
    }

    /// Deletes a key. An absent key is not an error, unless a condition needs it.
    pub fn delete(&self, key: impl IntoBytes) -> Delete<&Self> {
        Delete::new(key).on(self)
    }

    /// Adds `delta` to a counter: a value that holds an `i64` in decimal. An absent key counts as
    /// 0, and one that exists keeps its deadline.
    pub fn increment(&self, key: impl IntoBytes, delta: i64) -> Increment<&Self> {
        Increment::new(key, delta).on(self)
    }

    /// Makes a key expire after `ttl`. Fails with `NotFound` if it is absent.
    pub fn set_ttl(&self, key: impl IntoBytes, ttl: Duration) -> SetTtl<&Self> {
        SetTtl::new(key, ttl).on(self)
    }

    /// Makes a key stay. Fails with `NotFound` if it is absent.
    pub fn remove_ttl(&self, key: impl IntoBytes) -> SetTtl<&Self> {
        SetTtl::remove(key).on(self)
    }

    /// The time that a key has left, or `None` if it does not expire. Fails with `NotFound` if it
    /// is absent.
    pub async fn ttl(&self, key: impl IntoBytes) -> Result<Option<Duration>> {
        Ok(self.get(key).omit_value().await?.ok_or_else(Error::not_found)?.ttl)
    }

    /// Starts a transaction of guards and operations, on any keys. If an operation ends in an error,
    /// such as an overflow, the transaction does, and nothing changes. To decide in code what to
    /// write, see [`transact`](Self::transact).
    pub fn txn(&self) -> Txn<'_> {
        Txn::new(self)
    }

    /// Lists the keys with a prefix, in byte order. Await it for one [`Page`](crate::Page), or
    /// call [`items`](Scan::items) for all.
    ///
    /// A key that is present for the whole of a scan appears exactly once. A scan is not a snapshot.
    pub fn scan(&self, prefix: impl IntoBytes) -> Scan<'_> {
        Scan::new(self, prefix.into_bytes())
    }

    /// Deletes every key with a prefix, which must not be empty: atomically on each shard, but not
    /// across shards. If only some shards did it, the error is `OutcomeUnknown`.
    pub async fn delete_prefix(&self, prefix: impl IntoBytes) -> Result<()> {
        let (namespace, prefix) = (self.wire_namespace(), prefix.into_bytes());
        let request = v1::DeletePrefixRequest { namespace, prefix, whole_namespace: false };
        Ok(self.wire.forward_delete_prefix(request).await?)
    }

    /// Deletes every key in this client's namespace, as [`delete_prefix`](Self::delete_prefix) does.
    pub async fn clear_namespace(&self) -> Result<()> {
        let namespace = self.wire_namespace();
        let request =
            v1::DeletePrefixRequest { namespace, whole_namespace: true, ..Default::default() };
        Ok(self.wire.forward_delete_prefix(request).await?)
    }

    /// A clone for a cache or for sessions, which must not share a namespace with durable keys.
    pub(crate) fn apart_for(&self, purpose: &str) -> Self {
        match self.namespace() {
            own if own == DEFAULT_NAMESPACE || own == purpose => self.with_namespace(purpose),
            own => self.with_namespace(format!("{own}.{purpose}")),
        }
    }

    /// The default namespace travels as the empty name, which costs no allocation.
    pub(crate) fn wire_namespace(&self) -> String {
        if &*self.namespace == DEFAULT_NAMESPACE { String::new() } else { self.namespace().into() }
    }
}

impl fmt::Debug for Client {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Client")
            .field("cluster", &format_args!("{}", HexId(self.wire.cluster_id())))
            .field("namespace", &self.namespace)
            .field("timeout", &self.wire.timeout())
            .finish_non_exhaustive()
    }
}
