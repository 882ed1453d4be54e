//! The ordered map that a shard keeps its state in.

use std::collections::BTreeMap;
use std::ops::Bound;

use bytes::Bytes;

/// Why a step could not run. Unlike an error in an outcome, this is local to one replica.
#[derive(Debug, thiserror::Error)]
pub enum Fault {
    /// The read needs the disk, and this thread must not wait for it.
    #[error("the read needs the disk")]
    WouldBlock,
    #[error("{0}")]
    Malformed(&'static str),
    #[error("the cluster uses feature level {0}, which this release lacks; upgrade this node")]
    NewerLevel(u32),
    #[error(transparent)]
    Storage(Box<dyn std::error::Error + Send + Sync>),
}

/// Keys and their values, in key order.
pub type Pairs<'a> = Box<dyn Iterator<Item = Result<(Bytes, Bytes), Fault>> + 'a>;

pub trait Table {
    fn get(&self, key: &[u8]) -> Result<Option<Bytes>, Fault>;

    /// Gets a key that is about to be deleted, and so is not worth caching.
    fn get_last(&self, key: &[u8]) -> Result<Option<Bytes>, Fault> {
        self.get(key)
    }

    /// From `from` up to but excluding `to`. Once this succeeds, no later read of the same table
    /// may give [`Fault::WouldBlock`].
    fn range(&self, from: &[u8], to: &[u8]) -> Result<Pairs<'_>, Fault>;

    /// For a step that reads between its writes: once this succeeds, none of them would block.
    fn await_disk(&self) -> Result<(), Fault> {
        self.range(&[], &[]).map(drop)
    }

    fn put(&mut self, key: Bytes, value: Bytes);

    /// Puts a key that is known to be absent, so that deleting it soon need not reach the disk.
    fn put_new(&mut self, key: Bytes, value: Bytes) {
        self.put(key, value);
    }

    fn delete(&mut self, key: Bytes);
}

impl Table for BTreeMap<Bytes, Bytes> {
    fn get(&self, key: &[u8]) -> Result<Option<Bytes>, Fault> {
        Ok(BTreeMap::get(self, key).cloned())
    }

    fn range(&self, from: &[u8], to: &[u8]) -> Result<Pairs<'_>, Fault> {
        let bounds = (Bound::Included(from), Bound::Excluded(to.max(from)));
        let pairs = BTreeMap::range::<[u8], _>(self, bounds);
        Ok(Box::new(pairs.map(|(key, value)| Ok((key.clone(), value.clone())))))
    }

    fn put(&mut self, key: Bytes, value: Bytes) {
        self.insert(key, value);
    }

    fn delete(&mut self, key: Bytes) {
        self.remove(&key);
    }
}

/// `pairs` with `changes` made, of which `None` deletes. Both are in key order.
pub fn overlay<K: Ord>(
    pairs: impl Iterator<Item = Result<(K, Bytes), Fault>>,
    changes: impl Iterator<Item = Result<(K, Option<Bytes>), Fault>>,
) -> impl Iterator<Item = Result<(K, Bytes), Fault>> {
    let (mut pairs, mut changes) = (pairs.peekable(), changes.peekable());
    std::iter::from_fn(move || {
        loop {
            match (pairs.peek(), changes.peek()) {
                (Some(Ok((old, _))), Some(Ok((new, _)))) if old < new => return pairs.next(),
                (Some(Ok((old, _))), Some(Ok((new, _)))) if old == new => drop(pairs.next()),
                (Some(Err(_)), _) | (_, None) => return pairs.next(),
                _ => {}
            }
            let change = changes.next()?.map(|(key, value)| Some((key, value?)));
            if let Some(pair) = change.transpose() {
                return Some(pair);
            }
        }
    })
}
