//! What is compared. To add a peer, write its file and list it in [`ALL`].

mod etcd;
pub mod ringkeep;
pub mod valkey;
#[cfg(feature = "zookeeper")]
mod zookeeper;

use std::ffi::OsString;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Result, bail};
use bytes::Bytes;
use futures_util::future::BoxFuture;
use tonic::async_trait;

use crate::Options;
use crate::cluster::Member;

pub const ALL: &[&dyn System] = &[
    &ringkeep::Ringkeep { engine: "fjall" },
    &ringkeep::Ringkeep { engine: "sled" },
    &etcd::Etcd,
    &valkey::Valkey::Replicated,
    &valkey::Valkey::Synced,
    &valkey::Valkey::Kvrocks,
    #[cfg(feature = "zookeeper")]
    &zookeeper::ZooKeeper { session_per_caller: false },
    #[cfg(feature = "zookeeper")]
    &zookeeper::ZooKeeper { session_per_caller: true },
];

/// What a case asks of a system.
#[derive(Clone, Copy, PartialEq)]
pub enum Use {
    Keys,
    /// Many keys, large values, or many clients.
    Volume,
    Failover,
    Locks,
    Transactions,
    Caching,
    RedisProtocol,
}

/// How to run a system.
#[async_trait]
pub trait System: Sync {
    /// For `--systems` and the table.
    fn name(&self) -> &'static str;

    /// False for a peer.
    fn is_ringkeep(&self) -> bool {
        false
    }

    /// The cases that it is measured on.
    fn uses(&self) -> &'static [Use];

    /// How long it is under a load before that load is measured.
    fn warm_up(&self, _options: &Options) -> Duration {
        Duration::from_millis(500)
    }

    /// The program and arguments that start `member`, the first time or again. Writes any file
    /// that they name.
    fn arguments(
        &self,
        member: &Member,
        all: &[Member],
        options: &Options,
    ) -> Result<Vec<OsString>>;

    /// Makes a cluster of members that were just started for the first time.
    async fn form(&self, _members: &[Member], _options: &Options) -> Result<()> {
        Ok(())
    }

    /// One attempt to make a client.
    async fn connect(&self, members: &[Member]) -> Result<Arc<dyn Store>>;

    /// A member that leads, and a client that outlives it. Where several lead, they take turns.
    async fn leader_and_bystander(
        &self,
        members: &[Member],
        turn: usize,
    ) -> Result<(usize, Arc<dyn Store>)> {
        Ok((turn % members.len(), self.connect(members).await?))
    }

    /// Where `member` serves Redis clients.
    fn redis_address(&self, member: &Member) -> SocketAddr {
        member.client_address
    }

    /// A client of its own, used as a cache before a database.
    async fn cache(&self, _addresses: &[SocketAddr]) -> Result<Arc<dyn CacheAside>> {
        bail!("it is not measured as a cache")
    }
}

/// Caches rows by its system's standard recipe.
#[async_trait]
pub trait CacheAside: Send + Sync {
    async fn get_or_load(
        &self,
        key: Bytes,
        load: BoxFuture<'_, Option<String>>,
    ) -> Result<Option<String>>;

    async fn update(&self, key: Bytes, write: BoxFuture<'_, ()>) -> Result<()>;

    /// A plain read and a plain write, where the rows are cached.
    async fn get(&self, key: Bytes) -> Result<Option<Bytes>>;

    async fn put(&self, key: Bytes, value: Bytes) -> Result<()>;

    /// The same cache with a filter of these keys at 1%, if its recipe has one.
    async fn guarded(self: Arc<Self>, keys: Vec<Bytes>) -> Result<Arc<dyn CacheAside>>;

    /// The same cache with copies in this process, if its recipe has them.
    async fn near(&self) -> Result<Option<Arc<dyn CacheAside>>> {
        Ok(None)
    }

    /// Empties it, and has it evict past this many bytes, as it counts them.
    async fn limit(&self, bytes: u64) -> Result<()>;

    /// Its keys, and their bytes as it counts them.
    async fn usage(&self) -> Result<(u64, u64)>;
}

pub type ChangeBoth = fn([Bytes; 2]) -> Result<[Bytes; 2]>;

/// One client, shared by all callers.
#[async_trait]
pub trait Store: Send + Sync {
    async fn put(&self, key: Bytes, value: Bytes) -> Result<()>;

    /// The strongest read that the system has. Valkey's and ZooKeeper's are not linearizable.
    async fn get(&self, key: Bytes) -> Result<Option<Bytes>>;

    /// One caller's use of a lock, which excludes every other contender for `name`.
    async fn contender(&self, _name: &str) -> Result<Box<dyn Contender>> {
        bail!("it is not measured on locks")
    }

    /// Reads two keys that are present, and replaces both unless either has changed since. It goes
    /// on until that succeeds.
    async fn change_both(&self, _keys: [Bytes; 2], _change: ChangeBoth) -> Result<()> {
        bail!("it is not measured on transactions")
    }
}

/// Takes a lock by its system's standard recipe.
#[async_trait]
pub trait Contender: Send + Sync {
    /// Waits for the lock, runs `work`, and returns once the system has confirmed the release.
    async fn with_lock(&self, work: BoxFuture<'_, Result<()>>) -> Result<()>;
}
