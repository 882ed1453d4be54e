//! The sled backend: a [`Tree`] of small records, with the large ones in files beside it.
//!
//! In directory format 1 every record is in the tree, and the tree is the engine's directory. Format 2
//! adds the files of `values.rs`, and the copies of `rewrite.rs`.

mod redo;
mod rewrite;
mod tree;
mod values;

use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Mutex, MutexGuard, RwLock};

use bytes::Bytes;

use self::rewrite::Rewrites;
use self::tree::{Batch, Tree};
use self::values::{Pointer, Values};
use super::{Backend, Opening, Records, Space, capacity_within};
use crate::{Error, Result, Volume};

/// sled's files take about this many times the bytes of its keys and records.
const AMPLIFICATION: u64 = 4;
/// A larger tree is rewritten only if there happens to be room. sled reuses the space in its file.
const MAX_RESERVED_COPY_BYTES: u64 = 2 << 30;
/// A batch is not begun with less free space than this beyond its own.
const MIN_FREE_BYTES: u64 = 1 << 20;

pub(super) struct Sled {
    dir: PathBuf,
    path: String,
    memory_bytes: u64,
    tree: RwLock<Arc<Tree>>,
    values: Values,
    has_format_2: AtomicBool,
    writer: Mutex<Writer>,
}

struct Writer {
    /// Their files go at the next sync.
    replaced: Vec<Pointer>,
    rewrites: Rewrites,
}

impl Sled {
    pub fn open(dir: &Path, memory_bytes: u64, opening: Opening) -> Result<Self> {
        let rewrites = Rewrites::open(dir)?;
        let (tree, pointers) = Tree::open(&rewrites.tree_dir(), memory_bytes, opening)?;
        // What is removed next must not be needed after a power cut.
        tree.sync()?;
        let values = Values::open(dir, &pointers)?;
        rewrites.remove_other_trees()?;
        Ok(Self {
            dir: dir.to_owned(),
            path: dir.display().to_string(),
            memory_bytes,
            tree: RwLock::new(tree.into()),
            values,
            has_format_2: false.into(),
            writer: Mutex::new(Writer { replaced: Vec::new(), rewrites }),
        })
    }

    fn tree(&self) -> Arc<Tree> {
        self.tree.read().expect("no panic while it is held").clone()
    }

    fn writer(&self) -> MutexGuard<'_, Writer> {
        self.writer.lock().expect("an earlier write panicked")
    }

    /// The record that `found` is or points to. `None` if the key has been deleted since.
    fn resolve(&self, key: &[u8], mut found: Bytes) -> Result<Option<Bytes>> {
        while let Some(pointer) = Pointer::in_record(key, &found) {
            if let Some(record) = self.values.read(pointer)? {
                return Ok(Some(record));
            }
            match self.tree().get(key)? {
                Some(same) if same == found => return Err(self.values.lost(pointer)),
                Some(newer) => found = newer,
                None => return Ok(None),
            }
        }
        Ok(Some(found))
    }
}

impl Backend for Sled {
    fn path(&self) -> &str {
        &self.path
    }

    fn get(&self, key: &[u8]) -> Result<Option<Bytes>> {
        self.tree().get(key)?.map_or(Ok(None), |found| self.resolve(key, found))
    }

    fn range(&self, from: &[u8], to: &[u8]) -> Records<'_> {
        let tree = self.tree();
        Box::new(tree.range(from, to).filter_map(move |found| {
            // Its files stay for as long as it is held, though a rewrite may replace it.
            let _ = &tree;
            let resolved =
                |(key, found): (Bytes, _)| Ok(self.resolve(&key, found)?.map(|r| (key, r)));
            found.and_then(resolved).transpose()
        }))
    }

    fn write(&self, mut batch: Batch) -> Result<()> {
        let mut writer = self.writer();
        if self.has_format_2.load(Relaxed) {
            self.values.move_out(&mut batch)?;
        }
        // sled takes a full disk badly, so it is kept from one where that can be foreseen.
        let bytes: usize =
            batch.iter().map(|(k, r)| k.len() + r.as_ref().map_or(0, Bytes::len)).sum();
        if Volume::of(&self.dir)?.free_bytes < MIN_FREE_BYTES + 2 * bytes as u64 {
            return Err(Error::disk_full(&self.path));
        }
        let mut replaced = self.tree().write(&batch)?;
        replaced.extend(writer.rewrites.follow(batch, bytes)?);
        let pointers = replaced.iter().filter_map(|(key, old)| Pointer::in_record(key, old));
        let mut pointers = Vec::from_iter(pointers);
        // The tree and its copy mostly point to the same files.
        pointers.sort_unstable_by_key(|pointer| pointer.number);
        pointers.dedup_by_key(|pointer| pointer.number);
        writer.replaced.extend(pointers);
        Ok(())
    }

    fn sync(&self) -> Result<()> {
        let mut writer = self.writer();
        self.tree().sync()?;
        writer.replaced.drain(..).try_for_each(|pointer| self.values.remove(pointer))
    }

    fn reclaim(&self, disk_bytes: u64) -> Result<bool> {
        // Steps of a removal are not synced by themselves.
        if !self.writer().replaced.is_empty() {
            self.sync()?;
        }
        match self.has_format_2.load(Relaxed) {
            true => self.rewrite_if_due(&mut self.writer().rewrites, disk_bytes),
            false => Ok(false),
        }
    }

    fn allow_latest_format(&self) {
        self.has_format_2.store(true, Relaxed);
    }
}

impl Space for Sled {
    fn file_bytes(&self) -> Result<u64> {
        Ok(rewrite::all_trees_bytes(&self.dir)? + self.values.file_bytes())
    }

    fn data_bytes(&self) -> u64 {
        self.tree().bytes() * AMPLIFICATION + self.values.file_bytes()
    }

    fn estimate(&self, records: u64, bytes: u64) -> u64 {
        let are_large = bytes / records.max(1) >= values::MIN_BYTES as u64;
        bytes.saturating_mul(if are_large && self.has_format_2.load(Relaxed) {
            1
        } else {
            AMPLIFICATION
        })
    }

    fn capacity(&self, disk_bytes: u64) -> u64 {
        // A checkpoint's new records come before its old ones go.
        capacity_within(disk_bytes - (disk_bytes / 4).min(512 << 20), MAX_RESERVED_COPY_BYTES)
    }

    fn compaction_bytes(&self, data_bytes: u64) -> u64 {
        rewrite::room_for(data_bytes.min(MAX_RESERVED_COPY_BYTES))
    }
}
