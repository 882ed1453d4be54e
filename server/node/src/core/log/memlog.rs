//! A replica's log in memory, which is all that the `raft` crate reads. The write-ahead log is
//! read only at start-up, so a peer that needs an entry older than these gets a snapshot.

use std::cell::Cell;
use std::collections::VecDeque;

use raft::eraftpb::{ConfState, Entry, HardState, Snapshot};
use raft::{GetEntriesContext, RaftState, StorageError};

use crate::core::replica::message;
use crate::wire;

/// An entry's memory beyond its data.
const ENTRY_OVERHEAD_BYTES: usize = 96;

pub struct MemLog {
    initial: RaftState,
    /// The entry before the first one kept.
    base: Slot,
    base_index: u64,
    slots: VecDeque<Slot>,
    /// The snapshot to offer a peer that needs one.
    pub offer: Option<wire::Offer>,
    /// Raft asked for a snapshot, and there was none.
    pub snapshot_wanted: Cell<bool>,
}

struct Slot {
    entry: wire::Entry,
    /// The size of the log up to and including this entry, from an arbitrary start.
    end_bytes: usize,
}

impl Slot {
    fn base(term: u64, end_bytes: usize) -> Self {
        Self { entry: wire::Entry { term, ..Default::default() }, end_bytes }
    }
}

pub fn bytes_of(entry: &wire::Entry) -> usize {
    entry.data.len() + entry.config_change.len() + ENTRY_OVERHEAD_BYTES
}

impl MemLog {
    /// An empty log that follows the entry at `index` and `term`.
    pub fn new(index: u64, term: u64) -> Self {
        Self {
            initial: RaftState::default(),
            base: Slot::base(term, 0),
            base_index: index,
            slots: VecDeque::new(),
            offer: None,
            snapshot_wanted: Cell::new(false),
        }
    }

    pub fn set_initial(&mut self, hard_state: HardState, conf_state: ConfState) {
        self.initial = RaftState { hard_state, conf_state };
    }

    pub fn base_index(&self) -> u64 {
        self.base_index
    }

    pub fn end_index(&self) -> u64 {
        self.base_index + self.slots.len() as u64
    }

    /// Replaces every entry from `first_index` on.
    pub fn append(&mut self, first_index: u64, entries: impl IntoIterator<Item = wire::Entry>) {
        assert!((self.base_index + 1..=self.end_index() + 1).contains(&first_index));
        self.slots.truncate((first_index - self.base_index - 1) as usize);
        for entry in entries {
            let start = self.slots.back().unwrap_or(&self.base).end_bytes;
            let end_bytes = start + bytes_of(&entry);
            self.slots.push_back(Slot { entry, end_bytes });
        }
    }

    /// Drops the entries up to and including `index`.
    pub fn compact(&mut self, index: u64) {
        if let Some(slot) = self.slot(index) {
            self.base = Slot::base(slot.entry.term, slot.end_bytes);
            self.slots.drain(..(index - self.base_index) as usize);
            self.base_index = index;
        }
    }

    pub fn entries_after(&self, index: u64) -> impl Iterator<Item = &wire::Entry> {
        self.slots.range((index - self.base_index) as usize..).map(|slot| &slot.entry)
    }

    pub fn bytes_after(&self, index: u64) -> usize {
        self.offset_of(self.end_index()) - self.offset_of(index)
    }

    /// Where an entry ends, in a count of bytes that compaction does not reset.
    pub fn offset_of(&self, index: u64) -> usize {
        self.slot(index.clamp(self.base_index, self.end_index())).map_or(0, |slot| slot.end_bytes)
    }

    fn slot(&self, index: u64) -> Option<&Slot> {
        match index.checked_sub(self.base_index)? {
            0 => Some(&self.base),
            after => self.slots.get(after as usize - 1),
        }
    }
}

impl raft::Storage for MemLog {
    fn initial_state(&self) -> raft::Result<RaftState> {
        Ok(self.initial.clone())
    }

    fn entries(
        &self,
        low: u64,
        high: u64,
        max_size: impl Into<Option<u64>>,
        _: GetEntriesContext,
    ) -> raft::Result<Vec<Entry>> {
        if low <= self.base_index {
            return Err(StorageError::Compacted.into());
        }
        let max_bytes = max_size.into().unwrap_or(u64::MAX);
        let (mut entries, mut bytes) = (Vec::new(), 0);
        for (index, entry) in (low..high).zip(self.entries_after(low - 1)) {
            bytes += bytes_of(entry) as u64;
            if bytes > max_bytes && !entries.is_empty() {
                break;
            }
            entries.push(message::raft_entry(index, entry.clone()));
        }
        Ok(entries)
    }

    fn term(&self, index: u64) -> raft::Result<u64> {
        match self.slot(index) {
            Some(slot) => Ok(slot.entry.term),
            None if index < self.base_index => Err(StorageError::Compacted.into()),
            None => Err(StorageError::Unavailable.into()),
        }
    }

    fn first_index(&self) -> raft::Result<u64> {
        Ok(self.base_index + 1)
    }

    fn last_index(&self) -> raft::Result<u64> {
        Ok(self.end_index())
    }

    fn snapshot(&self, _: u64, to: u64) -> raft::Result<Snapshot> {
        self.snapshot_wanted.set(self.offer.is_none());
        let offer = self.offer.as_ref().ok_or(StorageError::SnapshotTemporarilyUnavailable)?;
        Ok(message::raft_snapshot(offer, to))
    }
}
