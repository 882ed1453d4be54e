//! What is compared. To add a peer, write its file and list it in [`ALL`].

mod etcd;
pub mod ringkeep;
#[cfg(feature = "zookeeper")]
mod zookeeper;

use std::ffi::OsString;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use bytes::Bytes;
use futures_util::future::BoxFuture;
use tonic::async_trait;

use crate::Options;
use crate::cluster::Member;

pub const ALL: &[&dyn System] = &[
    &ringkeep::Ringkeep { engine: "fjall" },
    &ringkeep::Ringkeep { engine: "sled" },
    &etcd::Etcd,
    #[cfg(feature = "zookeeper")]
    &zookeeper::ZooKeeper { session_per_caller: false },
    #[cfg(feature = "zookeeper")]
    &zookeeper::ZooKeeper { session_per_caller: true },
];

/// How to run a system with three copies and its default durability.
#[async_trait]
pub trait System: Sync {
    /// For `--systems` and the table.
    fn name(&self) -> &'static str;

    /// False for a peer.
    fn is_ringkeep(&self) -> bool {
        false
    }

    /// True for a second way to take another entry's locks.
    fn is_only_for_locks(&self) -> bool {
        false
    }

    /// Whether it can keep more data than it has memory.
    fn can_exceed_memory(&self) -> bool {
        true
    }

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
}

/// One client, shared by all callers.
#[async_trait]
pub trait Store: Send + Sync {
    async fn put(&self, key: Bytes, value: Bytes) -> Result<()>;

    /// A linearizable read.
    async fn get(&self, key: Bytes) -> Result<Option<Bytes>>;

    /// One caller's use of a lock, which excludes every other contender for `name`.
    async fn contender(&self, name: &str) -> Result<Box<dyn Contender>>;
}

/// Takes a lock by its system's standard recipe.
#[async_trait]
pub trait Contender: Send + Sync {
    /// Waits for the lock, runs `work`, and returns once the system has confirmed the release.
    async fn with_lock(&self, work: BoxFuture<'_, Result<()>>) -> Result<()>;
}
