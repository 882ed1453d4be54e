//! Watching keys change.

mod cursor;
mod forward;
mod list;

use std::collections::VecDeque;
use std::fmt;
use std::ops::Range;

use bytes::Bytes;
use futures_util::future::BoxFuture;
use ringkeep_proto::slot::{shard_of, shards_of_prefix};
use ringkeep_proto::v1::{self, Filter};
use tokio::sync::oneshot;

use crate::driver::Handle;
use crate::feeds::Batch;
use crate::session::Id;
use crate::upkeep::Command;
use crate::{Client, IntoBytes, Result};

impl Client {
    /// Watches one key. See [`watch_prefix`](Self::watch_prefix).
    pub fn watch(&self, key: impl IntoBytes) -> NewWatch<'_> {
        let filter =
            Filter { namespace: self.wire_namespace(), key: key.into_bytes(), prefix: false };
        NewWatch { client: self, filter, cursor: None }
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
        new.filter.prefix = true;
        new
    }
}

/// Where a [`Watch`] starts. See [`Client::watch_prefix`].
#[derive(Clone, Debug)]
#[must_use = "a watch does not start until this is awaited"]
pub struct NewWatch<'a> {
    client: &'a Client,
    filter: Filter,
    cursor: Option<Bytes>,
}

impl NewWatch<'_> {
    /// Goes on from a [`Watch::cursor`] of the same key or prefix, from any client of the cluster.
    /// Fails with `Resync` if the changes since are no longer kept.
    pub fn after(self, cursor: impl IntoBytes) -> Self {
        Self { cursor: Some(cursor.into_bytes()), ..self }
    }

    /// Returns a put for each key that is there, in byte order, and a watch that goes on from
    /// exactly that state. The whole list is held in memory.
    pub async fn list_first(self) -> Result<(Vec<Change>, Watch)> {
        let (present, watch) = self.list(usize::MAX).await?;
        Ok((present.into_iter().filter_map(|put| watch.show(put)).collect(), watch))
    }

    async fn open(self) -> Result<Watch, v1::Error> {
        let Self { client, filter, cursor } = self;
        let filters = vec![filter.clone()];
        v1::Operation::from(v1::ReadChangesRequest { filters, ..Default::default() }).validate()?;
        let driver = &client.driver;
        let own = shard_of(&filter.key, driver.shards);
        let shards =
            if filter.prefix { shards_of_prefix(&filter.key, driver.shards) } else { own..own + 1 };
        let decode =
            |bytes: Bytes| cursor::decode(driver.cluster_id, &filter, shards.len(), &bytes);
        let positions = cursor.map(decode).transpose()?;
        let (id, (answer, answered)) = (driver.new_number(), oneshot::channel());
        let mut watch = Watch {
            client: client.clone(),
            id,
            filter: filter.clone(),
            shards: shards.clone(),
            positions: Vec::new(),
            unread: VecDeque::new(),
            positions_after_unread: Vec::new(),
            asked: Some(answered),
            failure: None,
        };
        let timeout = client.timeout;
        driver.command(Command::Watch { id, filter, shards, positions, timeout, answer });
        watch.next_batch(true).await?;
        Ok(watch)
    }
}

impl<'a> IntoFuture for NewWatch<'a> {
    type Output = Result<Watch>;
    type IntoFuture = BoxFuture<'a, Self::Output>;

    fn into_future(self) -> Self::IntoFuture {
        Box::pin(async move { Ok(self.open().await?) })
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
    client: Client,
    id: Id,
    filter: Filter,
    shards: Range<u32>,
    /// After the changes that have been returned.
    positions: Vec<u64>,
    unread: VecDeque<(u64, v1::Change)>,
    positions_after_unread: Vec<u64>,
    /// Outlives a cancelled call, so that no batch is lost.
    asked: Option<oneshot::Receiver<Result<Batch, v1::Error>>>,
    failure: Option<v1::Error>,
}

impl Watch {
    /// Waits for the next change, through any outage. Cancelling it loses none.
    ///
    /// A shard keeps only its latest changes. If this reader falls further behind, the error is
    /// `Resync`, now and from then on: start again with [`NewWatch::list_first`].
    pub async fn next(&mut self) -> Result<Change> {
        loop {
            match self.take_unread().map(|change| self.show(change)) {
                Some(Some(change)) => return Ok(change),
                Some(None) => {}
                None => self.next_batch(false).await?,
            }
        }
    }

    /// Where to [resume](NewWatch::after) after the changes that `next` has returned. It also moves
    /// on while `next` waits, so take it afresh when you save it.
    pub fn cursor(&self) -> Bytes {
        cursor::encode(self.client.driver.cluster_id, &self.filter, &self.positions)
    }

    fn take_unread(&mut self) -> Option<v1::Change> {
        let (position, change) = self.unread.pop_front()?;
        self.positions[(change.shard - self.shards.start) as usize] = position;
        if self.unread.is_empty() {
            self.positions.clone_from(&self.positions_after_unread);
        }
        Some(change)
    }

    /// Fills `unread`, which must be empty, or at least moves the positions.
    async fn next_batch(&mut self, eager: bool) -> Result<(), v1::Error> {
        self.failure.clone().map_or(Ok(()), Err)?;
        let answered = self.asked.get_or_insert_with(|| {
            let (answer, answered) = oneshot::channel();
            self.client.driver.command(Command::Read { id: self.id, eager, answer });
            answered
        });
        let batch = answered.await.unwrap_or_else(|_| Err(Handle::stopped(true)));
        (self.asked, self.failure) = (None, batch.as_ref().err().cloned());
        let Batch { changes, positions } = batch?;
        if changes.is_empty() {
            self.positions.clone_from(&positions);
        }
        (self.unread, self.positions_after_unread) = (changes.into(), positions);
        Ok(())
    }

    async fn next_changes(&mut self, eager: bool) -> Result<Vec<v1::Change>, v1::Error> {
        self.next_batch(eager).await?;
        Ok(std::iter::from_fn(|| self.take_unread()).collect())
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
        Some(Change { kind, key, value, revision, shard, shards: self.client.driver.shards })
    }
}

impl Drop for Watch {
    fn drop(&mut self) {
        self.client.driver.command(Command::Unwatch(self.id));
    }
}

impl fmt::Debug for Watch {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Watch").field("filter", &self.filter).finish_non_exhaustive()
    }
}
