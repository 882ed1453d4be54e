//! A shard's part in a backup's cut: a pause in its writes, and from then on a copy of whatever
//! changes. The copies are replicated, so any later leader can export the shard as of the cut.
//!
//! A copy is a byte, 1 if the key was present, and then its value.

use bytes::Bytes;
use prost::Message;
use ringkeep_proto::v1::{self, CutStep, Error, ErrorCode, Outcome};

use crate::budget::namespaces::Policies;
use crate::format::layout::{
    BLOOM_PAGES, BLOOMS, COPIES, ELEMENTS, RECORDS, Summary, Tombstone, namespace_of, numbered_key,
    split_numbered,
};
use crate::kv::sweep::delete_range;
use crate::table::overlay;
use crate::{Fault, Pairs, Shard, Table};

// Changing one of these changes what a log means.
const MAX_PAUSE_US: u64 = 10_000_000;
const LIFE_US: u64 = 60_000_000;
const SWEPT_COPIES: usize = 2_048;

/// A stored format.
#[derive(Clone, PartialEq, Message)]
pub struct Cut {
    #[prost(fixed64, tag = "1")]
    pub id: u64,
    /// Begins the keys of its copies. 0 while it waits for prepared transactions.
    #[prost(uint64, tag = "2")]
    pub revision: u64,
    #[prost(uint64, tag = "3")]
    pub time_us: u64,
    #[prost(message, repeated, tag = "4")]
    pub tombstones: Vec<Tombstone>,
    #[prost(uint64, tag = "5")]
    paused_until_us: u64,
    #[prost(uint64, tag = "6")]
    pub until_us: u64,
}

pub fn ended() -> Error {
    let message = "the backup's cut has ended: it was not kept alive, or another backup has begun";
    Error::new(ErrorCode::Conflict, message)
}

impl Summary {
    pub fn is_paused(&self) -> bool {
        self.cut.as_ref().is_some_and(|cut| self.time_us < cut.paused_until_us)
    }

    pub(crate) fn end_cut(&mut self) {
        self.has_dead_copies |= self.cut.take().is_some();
    }
}

impl Shard {
    pub(crate) fn cut(&mut self, request: &v1::CutRequest) -> Result<Outcome, Error> {
        let summary = &mut self.summary;
        let (time_us, is_paused) = (summary.time_us, summary.is_paused());
        let pause_us = MAX_PAUSE_US.min(u64::from(request.pause_ms) * 1_000);
        let [paused_until_us, until_us] = [pause_us, LIFE_US].map(|us| time_us.saturating_add(us));
        let own = summary.cut.as_mut().filter(|cut| cut.id == request.cut);
        match (request.step(), own) {
            (CutStep::Pause, _) => {
                let is_drained = !self.coordination.attempts.has_staged();
                let revision = if is_drained { summary.take_revision() } else { 0 };
                let (id, tombstones) = (request.cut, summary.tombstones.clone());
                summary.end_cut();
                summary.cut =
                    Some(Cut { id, revision, time_us, tombstones, paused_until_us, until_us });
                if !is_drained {
                    return Err(crate::txn::pins::pinned());
                }
            }
            (CutStep::Resume, Some(cut)) if is_paused && cut.revision != 0 => {
                (cut.paused_until_us, cut.until_us) = (0, until_us);
            }
            (CutStep::Keep, Some(cut)) => cut.until_us = until_us,
            (CutStep::End, Some(_)) => summary.end_cut(),
            (CutStep::End, None) => {}
            _ => return Err(ended()),
        }
        Ok(v1::CutResponse {}.into())
    }
}

pub fn sweep(summary: &mut Summary, table: &mut impl Table) -> Result<(), Fault> {
    if summary.cut.as_ref().is_some_and(|cut| cut.until_us <= summary.time_us) {
        summary.end_cut();
    }
    if summary.has_dead_copies {
        let live = summary.cut.as_ref().map(|cut| cut.revision).filter(|&revision| revision != 0);
        let to = numbered_key(COPIES, live.unwrap_or(u64::MAX), &[]);
        let from = summary.next_dead_copy.as_ref().max(&[COPIES]);
        let rest = delete_range(table, from, &to, &mut { SWEPT_COPIES })?;
        summary.has_dead_copies = rest.is_some();
        // A later cut's copies sort after it, so it stays true between cuts too.
        if let Some(rest) = rest.filter(|_| !summary.is_level_1()) {
            summary.next_dead_copy = rest;
        }
    }
    Ok(())
}

/// A table that, while the shard has a cut, copies each key of a backup before its first change.
pub struct Copying<'a, T> {
    table: &'a mut T,
    /// The cut's, or 0.
    revision: u64,
    /// Backups leave caches out, whose churn would fill the disk with copies. `None` at level 1.
    policies: Option<Policies>,
    /// The bytes copied so far. A write cannot fail, so a fault waits here.
    copied: Result<usize, Fault>,
}

impl<'a, T: Table> Copying<'a, T> {
    pub fn new(table: &'a mut T, summary: &Summary) -> Result<Self, Fault> {
        let revision = summary.cut.as_ref().map_or(0, |cut| cut.revision);
        if revision != 0 {
            table.await_disk()?;
        }
        let policies = (revision != 0 && !summary.is_level_1()).then(|| Policies::of(summary));
        Ok(Self { table, revision, policies, copied: Ok(0) })
    }

    pub fn finish(self) -> Result<usize, Fault> {
        self.copied
    }

    #[inline]
    fn keep(&mut self, key: &[u8]) {
        if self.revision != 0
            && matches!(key.first(), Some(&(RECORDS | ELEMENTS | BLOOMS | BLOOM_PAGES)))
            && !(key[0] == RECORDS
                && self.policies.as_ref().is_some_and(|all| all.is_cache(namespace_of(key))))
            && let Ok(before) = self.copied
        {
            self.copied = self.copy(key).map(|bytes| before + bytes);
        }
    }

    fn copy(&mut self, key: &[u8]) -> Result<usize, Fault> {
        let copy_key = numbered_key(COPIES, self.revision, key);
        if self.table.get(&copy_key)?.is_some() {
            return Ok(0);
        }
        let copy = self.table.get(key)?.map_or(vec![0], |value| [&[1], &value[..]].concat());
        let bytes = copy.len();
        self.table.put_new(copy_key, copy.into());
        Ok(bytes)
    }
}

impl<T: Table> Table for Copying<'_, T> {
    fn get(&self, key: &[u8]) -> Result<Option<Bytes>, Fault> {
        self.table.get(key)
    }

    fn get_last(&self, key: &[u8]) -> Result<Option<Bytes>, Fault> {
        self.table.get_last(key)
    }

    fn range(&self, from: &[u8], to: &[u8]) -> Result<Pairs<'_>, Fault> {
        self.table.range(from, to)
    }

    fn await_disk(&self) -> Result<(), Fault> {
        self.table.await_disk()
    }

    fn put(&mut self, key: Bytes, value: Bytes) {
        self.keep(&key);
        self.table.put(key, value);
    }

    fn put_new(&mut self, key: Bytes, value: Bytes) {
        self.keep(&key);
        self.table.put_new(key, value);
    }

    fn delete(&mut self, key: Bytes) {
        self.keep(&key);
        self.table.delete(key);
    }
}

/// A range of a table as it was at the cut with this revision, or as it is if that is 0.
pub fn range_at<'a>(
    table: &'a impl Table,
    revision: u64,
    from: &[u8],
    to: &[u8],
) -> Result<Pairs<'a>, Fault> {
    let [copies_from, copies_to] = [from, to].map(|key| numbered_key(COPIES, revision, key));
    let copies = table.range(&copies_from, &copies_to)?.map(|pair| {
        let (key, copy) = pair?;
        Ok((split_numbered(key)?.1, (copy.first() == Some(&1)).then(|| copy.slice(1..))))
    });
    Ok(Box::new(overlay(table.range(from, to)?, copies)))
}
