//! Spares followers the reads from disk that their leader has just made.
//!
//! Applying a write needs the record that it replaces. A leader that had to fetch one from its engine
//! sends it on as a *hint*: what the key held as of one entry. Followers apply later, and put the hint
//! into their read cache when they are at exactly that entry. Replicas are alike at every entry, so the
//! cache stays true. A hint that comes late or never costs only the read that it would have saved.

use std::cell::RefCell;
use std::collections::{BTreeMap, BTreeSet, VecDeque};

use bytes::Bytes;
use prost::Message;

use super::state::Task;
use crate::wire::{Hints, Pair};

/// A larger record costs less to read than to send.
const MAX_VALUE_BYTES: usize = 2 << 10;
/// What a leader sends for one entry, and what a follower keeps for one shard.
const MAX_SENT_BYTES: usize = 64 << 10;
const MAX_KEPT_BYTES: usize = 256 << 10;

/// What a leader has read from its engine since the last entry.
#[derive(Default)]
pub struct EngineReads {
    pairs: RefCell<(Vec<Pair>, usize)>,
    /// The engine says "absent" for a key that was put and deleted since the last checkpoint. That is
    /// not what it held as of the last entry, if this one has deleted it.
    deleted: BTreeSet<Bytes>,
}

impl EngineReads {
    pub fn note_read(&self, key: &[u8], value: &Option<Bytes>) {
        let (pairs, bytes) = &mut *self.pairs.borrow_mut();
        let is_small = value.as_ref().is_none_or(|value| value.len() <= MAX_VALUE_BYTES);
        if is_small && *bytes < MAX_SENT_BYTES && !self.deleted.contains(key) {
            let pair = Pair { key: Bytes::copy_from_slice(key), value: value.clone() };
            *bytes += pair.encoded_len();
            pairs.push(pair);
        }
    }

    pub fn note_deleted(&mut self, key: &Bytes) {
        self.deleted.insert(key.clone());
    }

    /// `index` is that of the entry before the work which made the reads.
    pub fn take(&mut self, group: u32, index: u64) -> Option<Hints> {
        let (pairs, _) = std::mem::take(self).pairs.into_inner();
        (!pairs.is_empty()).then_some(Hints { group, index, pairs })
    }
}

/// A follower's, by the entry that they are as of.
#[derive(Default)]
pub struct KeptHints {
    by_index: BTreeMap<u64, (Vec<Pair>, usize)>,
    bytes: usize,
}

impl KeptHints {
    pub fn keep(&mut self, hints: Hints) {
        let bytes = hints.encoded_len();
        if self.bytes + bytes > MAX_KEPT_BYTES {
            return;
        }
        let (pairs, own_bytes) = self.by_index.entry(hints.index).or_default();
        // Copied, so that the cache keeps no message alive.
        let copy = |bytes: &Bytes| Bytes::copy_from_slice(bytes);
        pairs.extend(
            hints
                .pairs
                .iter()
                .map(|pair| Pair { key: copy(&pair.key), value: pair.value.as_ref().map(copy) }),
        );
        *own_bytes += bytes;
        self.bytes += bytes;
    }

    /// Gives each queued entry the hints as of the one before, and drops those that came too late.
    pub fn hand_out(&mut self, applied_index: u64, tasks: &mut VecDeque<Task>) {
        if self.by_index.is_empty() {
            return;
        }
        while let Some(late) = self.by_index.first_entry().filter(|e| *e.key() < applied_index) {
            self.bytes -= late.remove().1;
        }
        for task in tasks {
            if let Task::Apply(apply) = task
                && let Some((pairs, bytes)) = self.by_index.remove(&(apply.index - 1))
            {
                (apply.hints, self.bytes) = (pairs, self.bytes - bytes);
            }
        }
    }
}
