//! How much of fjall's files is garbage, and when to compact it away.
//!
//! fjall compacts only as more is written, and cannot say how much of its data is live. So deleted
//! records would keep their space, and their tombstones would slow every range that passes them.
//! We estimate the live data from a sample of each batch, and correct that after each compaction.
//!
//! All sizes are before compression. fjall compresses only its lower levels, and may write a table
//! out in full again whenever it likes.

use std::collections::HashMap;
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Instant;

use bytes::Bytes;
use fjall::{AbstractTree, SeqNo, compaction::Leveled};
use lsm_tree::TableId;

use super::{Fjall, MIN_MEMTABLE_BYTES, Writer, convert, files};
use crate::disk::tree_bytes;
use crate::engine::{Space, capacity_within, pace::Pace};
use crate::{Result, Volume};

/// fjall starts a new journal only once the old one has this size.
const JOURNAL_BYTES: u64 = 64 << 20;
const TABLE_BYTES: u64 = 64 << 20;
/// Up to this size, all tables are compacted in one step.
const MAX_WHOLE_BYTES: u64 = 1 << 30;
/// A step of a larger compaction takes up to 50 tables of one level, and those above them.
const MAX_STEP_BYTES: u64 = 64 * TABLE_BYTES;
/// A record's bytes in a table beyond its key and value.
const RECORD_OVERHEAD_BYTES: u64 = 8;
/// Of each batch, this many large records and this many others are compared with what they replace.
const SAMPLES: usize = 32;
const LARGE_RECORD_BYTES: usize = 16 << 10;
/// Less than these is not worth a compaction.
const MIN_GARBAGE_BYTES: u64 = 8 << 20;
const MIN_TOMBSTONES: u64 = 20_000;

#[derive(Default)]
pub(super) struct Garbage {
    /// Deletes since the last compaction.
    tombstones: u64,
    /// What the engine may use, once it has been told.
    disk_bytes: Option<u64>,
    /// A compaction in steps is under way.
    is_draining: bool,
    /// The estimate of the live data still rests on the guess made at the start.
    is_guessed: bool,
    table_bytes: HashMap<TableId, u64>,
    pace: Pace,
}

impl Garbage {
    /// The journals hold a few memtables more than their own size.
    pub fn max_memtable_bytes(&self) -> u64 {
        self.disk_bytes.map_or(u64::MAX, |disk| (disk / 48).max(MIN_MEMTABLE_BYTES))
    }
}

/// What journals may take.
fn journal_room(disk_bytes: u64) -> u64 {
    JOURNAL_BYTES + (disk_bytes / 6).min(256 << 20)
}

/// What garbage may take, beyond a quarter of the data.
fn garbage_room(disk_bytes: u64) -> u64 {
    (disk_bytes / 10).min(512 << 20)
}

impl Space for Fjall {
    fn file_bytes(&self) -> Result<u64> {
        tree_bytes(Path::new(&self.path))
    }

    fn data_bytes(&self) -> u64 {
        self.data_bytes.load(Relaxed)
    }

    fn estimate(&self, records: u64, bytes: u64) -> u64 {
        bytes.saturating_add(records.saturating_mul(RECORD_OVERHEAD_BYTES))
    }

    fn capacity(&self, disk_bytes: u64) -> u64 {
        let fixed = journal_room(disk_bytes) + garbage_room(disk_bytes);
        capacity_within(disk_bytes.saturating_sub(fixed), MAX_STEP_BYTES)
    }

    fn compaction_bytes(&self, data_bytes: u64) -> u64 {
        (data_bytes + data_bytes / 8).min(MAX_STEP_BYTES) + self.db.write_buffer_size()
    }
}

impl Fjall {
    /// In tables and memtables, live or not.
    fn held_bytes(&self, garbage: &mut Garbage) -> Result<u64> {
        let known = std::mem::take(&mut garbage.table_bytes);
        for table in self.keyspace.tree.current_version().iter_tables() {
            let bytes = match known.get(&table.id()) {
                Some(&bytes) => bytes,
                None => files::uncompressed_bytes(table)?,
            };
            garbage.table_bytes.insert(table.id(), bytes);
        }
        Ok(garbage.table_bytes.values().sum::<u64>() + self.db.write_buffer_size())
    }

    fn is_near_capacity(&self, bytes: u64, disk_bytes: u64) -> bool {
        bytes > self.capacity(disk_bytes) / 4 * 3
    }

    fn free_bytes(&self) -> Result<u64> {
        Ok(Volume::of(Path::new(&self.path))?.free_bytes)
    }

    /// A compaction that ran out of room would stop the node. So where the answer hangs on a guess,
    /// the live data is counted, up to the most that a step writes.
    fn has_room_to_compact(&self, held: u64, garbage: &mut Garbage) -> Result<bool> {
        if garbage.is_guessed && self.free_bytes()? < self.compaction_bytes(held) {
            let (mut records, mut live) = (self.records(self.keyspace.iter()), 0);
            while live < MAX_STEP_BYTES
                && let Some((key, record)) = records.next().transpose()?
            {
                live += self.estimate(1, (key.len() + record.len()) as u64);
            }
            let counted = if live < MAX_STEP_BYTES { live } else { live.max(self.data_bytes()) };
            self.data_bytes.store(counted.min(held), Relaxed);
            garbage.is_guessed = false;
        }
        Ok(self.free_bytes()? >= self.compaction_bytes(self.data_bytes()))
    }

    /// At a start, only the count of tombstones tells of garbage. Each may hide a record.
    pub(super) fn guess_garbage(&self) -> Result<Garbage> {
        let memtable = self.keyspace.tree.active_memtable();
        let tombstones = self.keyspace.tree.tombstone_count()
            + memtable.iter().filter(|item| item.is_tombstone()).count() as u64;
        let values = (self.keyspace.approximate_len() as u64).saturating_sub(tombstones);
        let live = values.saturating_sub(tombstones) as f64 / values.max(1) as f64;
        let mut garbage = Garbage { tombstones, is_guessed: true, ..Garbage::default() };
        self.data_bytes.store((self.held_bytes(&mut garbage)? as f64 * live) as u64, Relaxed);
        Ok(garbage)
    }

    /// Counts a batch that is about to be written.
    pub(super) fn account_for(
        &self,
        records: &[(Bytes, Option<Bytes>)],
        garbage: &mut Garbage,
    ) -> Result<()> {
        let length = |record: &Option<Bytes>| record.as_ref().map_or(0, Bytes::len);
        let (large, others): (Vec<_>, Vec<_>) =
            records.iter().partition(|(_, record)| length(record) >= LARGE_RECORD_BYTES);
        // Near the limit an error would refuse writes or let the disk fill, so all are compared.
        let is_tight =
            garbage.disk_bytes.is_some_and(|disk| self.is_near_capacity(self.data_bytes(), disk));
        let mut growth = 0;
        for alike in [large, others] {
            let samples = if is_tight { alike.len() } else { alike.len().min(SAMPLES) };
            let mut sampled = 0;
            for (key, record) in
                (0..samples).map(|nth| alike[(2 * nth + 1) * alike.len() / (2 * samples)])
            {
                let old = self.keyspace.size_of(key).map_err(|e| convert("read", &self.path, e))?;
                let size = |bytes: Option<usize>| {
                    bytes.map_or(0, |bytes| self.estimate(1, (key.len() + bytes) as u64) as i64)
                };
                sampled +=
                    size(record.as_ref().map(Bytes::len)) - size(old.map(|old| old as usize));
            }
            growth += sampled * alike.len() as i64 / samples.max(1) as i64;
        }
        self.data_bytes.store(self.data_bytes().saturating_add_signed(growth), Relaxed);
        garbage.tombstones += records.iter().filter(|(_, record)| record.is_none()).count() as u64;
        garbage
            .pace
            .note_write(records.len(), records.iter().map(|(_, record)| length(record)).sum());
        Ok(())
    }

    pub(super) fn compact_if_due(&self, writer: &mut Writer, disk_bytes: u64) -> Result<bool> {
        let failed = |error| self.failure("compact", error);
        self.remove_replaced_tables().map_err(failed)?;
        let garbage = &mut writer.garbage;
        garbage.disk_bytes = Some(disk_bytes);
        // Tables leave out what neighbouring keys share, which the samples do not see.
        let held = self.held_bytes(garbage)?;
        let data = self.data_bytes.fetch_min(held, Relaxed).min(held);
        let dead = held - data;

        let is_quiet = garbage.pace.is_quiet();
        let may_outgrow_disk = self.capacity(disk_bytes) < held;
        let is_urgent = may_outgrow_disk && dead > data / 4 + garbage_room(disk_bytes);
        let records = self.keyspace.approximate_len() as u64;
        // The guess takes overwritten records for live ones, and near the limit that refuses writes.
        let is_in_doubt = garbage.is_guessed && self.is_near_capacity(held, disk_bytes);
        let is_worth_it = is_in_doubt
            || dead >= MIN_GARBAGE_BYTES.max(if is_quiet { data / 4 } else { 2 * data })
            || garbage.tombstones >= MIN_TOMBSTONES.max(records / if is_quiet { 16 } else { 3 });
        if !is_urgent && !((is_worth_it || garbage.is_draining) && garbage.pace.has_rested()) {
            return Ok(false);
        }
        if !self.has_room_to_compact(held, garbage)? {
            return Ok(false);
        }

        let began = Instant::now();
        if !garbage.is_draining {
            self.flush().map_err(failed)?;
            writer.memtable_bytes = 0;
        }
        if self.free_bytes()? < 2 * self.compaction_bytes(held) {
            self.finish_own_compactions().map_err(failed)?;
            if !self.has_room_to_compact(held, garbage)? {
                return Ok(false);
            }
        }
        if !garbage.is_draining {
            garbage.tombstones = 0;
        }
        garbage.is_draining = self.compact_step(held <= MAX_WHOLE_BYTES).map_err(failed)?;
        if !garbage.is_draining {
            self.data_bytes.store(self.held_bytes(garbage)?, Relaxed);
            garbage.is_guessed = false;
        }
        garbage.pace.note_compaction(began);
        Ok(garbage.is_draining && is_urgent)
    }

    /// Puts all that is in memory into tables, which also lets a full journal go.
    fn flush(&self) -> fjall::Result<()> {
        self.rotate_memtable()?;
        while self.keyspace.sealed_memtable_count() > 0 {
            self.await_workers()?;
        }
        Ok(())
    }

    /// A flush queues compactions of fjall's own. Ours would wait for one, and then write a third
    /// copy beside its inputs and its outputs. The queue cannot be seen, so it is left nothing to do.
    fn finish_own_compactions(&self) -> fjall::Result<()> {
        let tree = &self.keyspace.tree;
        loop {
            let before = tree.current_version().id();
            self.remove_replaced_tables()?;
            if self.db.active_compactions() == 0 {
                tree.compact(self.keyspace.config.compaction_strategy.clone(), SeqNo::MAX)?;
                if self.db.active_compactions() == 0 && tree.current_version().id() == before {
                    return Ok(());
                }
            }
            self.await_workers()?;
        }
    }

    /// Returns whether more steps are needed. No reader uses a snapshot, so no old version is kept.
    fn compact_step(&self, is_whole: bool) -> fjall::Result<bool> {
        let tree = &self.keyspace.tree;
        let before = tree.current_version().id();
        if is_whole {
            tree.major_compact(TABLE_BYTES, SeqNo::MAX)?;
        } else {
            // With no threshold, every level but the last is over its size. So each step takes a
            // few tables one level down, and tombstones end in the last.
            let drain = Leveled::default().with_l0_threshold(0).with_table_target_size(TABLE_BYTES);
            tree.compact(Arc::new(drain), SeqNo::MAX)?;
        }
        self.remove_replaced_tables()?;
        Ok(!is_whole && (tree.current_version().id() != before || self.db.active_compactions() > 0))
    }

    /// fjall would keep the inputs of a compaction until the next memtable is full. A range that is
    /// being read keeps its own tables.
    fn remove_replaced_tables(&self) -> fjall::Result<()> {
        let mut versions = self.keyspace.tree.get_version_history_lock();
        Ok(versions.maintenance(self.keyspace.path(), SeqNo::MAX)?)
    }
}
