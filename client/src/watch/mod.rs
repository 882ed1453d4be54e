//! Watching keys change.
//!
//! An application that mirrors some keys needs each change once, in order for each key, and a way
//! to go on after a restart. `ringkeep-routing` does the polling and keeps the positions. This
//! module gives it the public types, and leaves out the kinds of change that this release does not
//! know.

use std::fmt;

use bytes::Bytes;
use futures_util::future::BoxFuture;
use ringkeep_proto::slot::shard_of;
use ringkeep_proto::v1::{self, Filter};
use ringkeep_routing::watch::{WatchStart, WireWatch};

use crate::{Client, IntoBytes, Result};

impl Client {
    /// Watches one key. See [`watch_prefix`](Self::watch_prefix).
    pub fn watch(&self, key: impl IntoBytes) -> NewWatch<'_> {
        let filter =
            Filter { namespace: self.wire_namespace(), key: key.into_bytes(), prefix: false };
        NewWatch(WatchStart { client: &self.wire, filter, cursor: None })
    }

    /// Watches the keys with a prefix. Once this is awaited, every later change is delivered once,
    /// through failovers. Changes on one shard, and so those of one key, come in order.
    ///
    /// ```
    /// use ringkeep_client::ChangeKind;
    /// # #[tokio::main]
    /// # async fn main() -> Result<(), Box<dyn std::error::Error>> {
    /// # let cluster = ringkeep_node::LocalCluster::start(1).await?;
    /// # let client = ringkeep_client::Client::connect(cluster.endpoints()).await?;
    /// client.put("config/colour", "red").await?;
    /// let (present, mut watch) = client.watch_prefix("config/").list_first().await?;
    /// assert_eq!(present[0].key, "config/colour");
    ///
    /// client.delete("config/colour").await?;
    /// assert_eq!(watch.next().await?.kind, ChangeKind::Delete);
    /// # Ok(())
    /// # }
    /// ```
    pub fn watch_prefix(&self, prefix: impl IntoBytes) -> NewWatch<'_> {
        let mut new = self.watch(prefix);
        new.0.filter.prefix = true;
        new
    }
}

/// Where a [`Watch`] starts. See [`Client::watch_prefix`].
#[derive(Clone, Debug)]
#[must_use = "a watch does not start until this is awaited"]
pub struct NewWatch<'a>(WatchStart<'a>);

impl NewWatch<'_> {
    /// Goes on from a [`Watch::cursor`] of the same key or prefix, from any client of the cluster.
    /// Fails with `Resync` if the changes since are no longer kept.
    pub fn after(self, cursor: impl IntoBytes) -> Self {
        Self(WatchStart { cursor: Some(cursor.into_bytes()), ..self.0 })
    }

    /// Returns a put for each key that is there, in byte order, and a watch that goes on from
    /// exactly that state. The whole list is held in memory.
    pub async fn list_first(self) -> Result<(Vec<Change>, Watch)> {
        let shards = self.0.client.shard_count();
        let (present, wire) = self.0.list(usize::MAX).await?;
        let watch = Watch { wire, shards };
        Ok((present.into_iter().filter_map(|put| watch.show(put)).collect(), watch))
    }
}

impl<'a> IntoFuture for NewWatch<'a> {
    type Output = Result<Watch>;
    type IntoFuture = BoxFuture<'a, Self::Output>;

    fn into_future(self) -> Self::IntoFuture {
        let shards = self.0.client.shard_count();
        Box::pin(async move { Ok(Watch { wire: self.0.open().await?, shards }) })
    }
}

/// What happened to a key.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum ChangeKind {
    /// A put, an increment, or a new TTL.
    Put,
    /// A delete of this key.
    Delete,
    /// Its TTL or lease ran out, it was evicted, or one of its tags was invalidated.
    Expire,
    /// The keys with a prefix are gone from one shard. Each shard tells of its own, so use
    /// [`Change::affects`] to find them.
    DeletePrefix,
}

/// One change that a watch saw.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Change {
    /// What happened.
    pub kind: ChangeKind,
    /// For `DeletePrefix`, the prefix, which may be shorter than the one watched.
    pub key: Bytes,
    /// A put's value. `None` for other kinds, and for a large value that has been replaced since.
    pub value: Option<Bytes>,
    /// After a put, the key's version. It never falls within a shard.
    pub revision: u64,
    /// The shard that changed.
    pub shard: u32,
    shards: u32,
}

impl Change {
    /// Whether this change is of `key`, or is a prefix delete that covers it.
    pub fn affects(&self, key: impl AsRef<[u8]>) -> bool {
        let key = key.as_ref();
        match self.kind {
            ChangeKind::DeletePrefix => {
                key.starts_with(&self.key) && shard_of(key, self.shards) == self.shard
            }
            _ => self.key == key,
        }
    }
}

/// A running watch. Dropping it ends it.
#[must_use = "dropping a watch ends it"]
pub struct Watch {
    wire: WireWatch,
    shards: u32,
}

impl Watch {
    /// Waits for the next change, through any outage. Cancelling it loses none.
    ///
    /// A shard keeps only its latest changes. If this reader falls further behind, the error is
    /// `Resync`, now and from then on: start again with [`NewWatch::list_first`].
    pub async fn next(&mut self) -> Result<Change> {
        loop {
            let change = self.wire.next().await?;
            if let Some(change) = self.show(change) {
                return Ok(change);
            }
        }
    }

    /// Where to [resume](NewWatch::after) after the changes that `next` has returned. It also moves
    /// on while `next` waits, so take it afresh when you save it.
    pub fn cursor(&self) -> Bytes {
        self.wire.cursor()
    }

    /// `None` for a kind from a later release.
    fn show(&self, change: v1::Change) -> Option<Change> {
        let kind = match change.kind() {
            v1::ChangeKind::Put => ChangeKind::Put,
            v1::ChangeKind::Delete => ChangeKind::Delete,
            v1::ChangeKind::Expire => ChangeKind::Expire,
            v1::ChangeKind::DeletePrefix => ChangeKind::DeletePrefix,
            v1::ChangeKind::Unspecified | v1::ChangeKind::InvalidateTag => return None,
        };
        let v1::Change { key, value, value_omitted, revision, shard, .. } = change;
        let value = (kind == ChangeKind::Put && !value_omitted).then_some(value);
        Some(Change { kind, key, value, revision, shard, shards: self.shards })
    }
}

impl fmt::Debug for Watch {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.wire.fmt(f)
    }
}
