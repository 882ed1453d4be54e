//! Watches: every change of a key or a prefix, delivered once and through failovers.
//!
//! A shard numbers its changes, so a *position* means the same on every replica, and a watch is one
//! position for each of its shards. [`polls`] decides which long polls to send, and runs on the
//! driver task. A [`WireWatch`] is the reader's end, which takes batches from there. `cursor`
//! encodes its positions for later, and `list` starts it from a consistent list of the keys.
//!
//! A watch's positions must never pass a change that its reader has not been given, even when a
//! wait is cancelled. Otherwise resuming from a cursor would skip that change.

mod cursor;
mod forward;
mod list;
pub mod polls;

use std::collections::VecDeque;
use std::fmt;
use std::ops::Range;

use bytes::Bytes;
use ringkeep_proto::slot::{shard_of, shards_of_prefix};
use ringkeep_proto::v1::{self, Filter};
use tokio::sync::oneshot;

use self::polls::Batch;
use crate::WireClient;
use crate::driver::Handle;
use crate::driver::background::Command;
use crate::keeper::Id;

/// What a watch is to see, and where it starts.
#[derive(Clone, Debug)]
pub struct WatchStart<'a> {
    pub client: &'a WireClient,
    pub filter: Filter,
    /// `None` for the present.
    pub cursor: Option<Bytes>,
}

impl WatchStart<'_> {
    /// Returns once the watch has a position on each of its shards.
    pub async fn open(self) -> Result<WireWatch, v1::Error> {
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
        let mut watch = WireWatch {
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

/// A running watch. Dropping it ends it.
pub struct WireWatch {
    client: WireClient,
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

impl WireWatch {
    /// Waits for the next change, through any outage. Cancelling it loses none.
    pub async fn next(&mut self) -> Result<v1::Change, v1::Error> {
        loop {
            match self.take_unread() {
                Some(change) => return Ok(change),
                None => self.next_batch(false).await?,
            }
        }
    }

    /// Where to resume after the changes that have been returned.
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
}

impl Drop for WireWatch {
    fn drop(&mut self) {
        self.client.driver.command(Command::Unwatch(self.id));
    }
}

impl fmt::Debug for WireWatch {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Watch").field("filter", &self.filter).finish_non_exhaustive()
    }
}
