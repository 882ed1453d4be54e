//! What is compared. To add a peer, write its file and list it in [`ALL`].

mod etcd;
mod ringkeep;

use std::ffi::OsString;
use std::sync::Arc;

use anyhow::Result;
use bytes::Bytes;
use tonic::async_trait;

use crate::Options;
use crate::cluster::Member;

pub const ALL: &[&dyn System] =
    &[&ringkeep::Ringkeep { engine: "fjall" }, &ringkeep::Ringkeep { engine: "sled" }, &etcd::Etcd];

/// How to run a system with three copies and its default durability.
#[async_trait]
pub trait System: Sync {
    /// For `--systems` and the table.
    fn name(&self) -> &'static str;

    /// The program and arguments that start `member`, the first time or again.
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
}
