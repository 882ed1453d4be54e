//! Gives back a tree's space by copying its records to a new one, since sled's file hardly shrinks.
//!
//! The copy is made in steps between batches, and each batch also goes to the part that is copied.
//! A file in the copy marks it complete, and a start opens the highest-numbered complete tree. Tree 0
//! is the engine's own directory.

use std::fs::File;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Weak};
use std::time::Instant;

use bytes::Bytes;

use super::tree::{Batch, Tree};
use super::{AMPLIFICATION, Sled, values};
use crate::disk::{list_dir, remove_tree, sync_path, tree_bytes};
use crate::engine::{BOOKKEEPING, Opening, Space, pace::Pace};
use crate::error::IoContext;
use crate::{Result, Volume};

const PREFIX: &str = "tree-";
const COMPLETE: &str = "complete";
const STEP_RECORDS: usize = 2_048;
const STEP_BYTES: usize = 2 << 20;
/// Less than this is not worth a rewrite.
const MIN_GARBAGE_BYTES: u64 = 8 << 20;

pub(super) struct Rewrites {
    dir: PathBuf,
    /// Of the tree in use.
    number: u64,
    copy: Option<Copy>,
    /// The tree before it, whose files go once nothing reads it.
    replaced: Option<Weak<Tree>>,
    /// By how much the files of the last copy exceeded the estimate. Another would gain none of it.
    surplus_bytes: u64,
    pace: Pace,
}

struct Copy {
    tree: Tree,
    /// The keys below this are copied.
    next_key: Bytes,
    began: Instant,
}

/// The names of all that belongs to some tree.
fn tree_files(dir: &Path) -> Result<impl Iterator<Item = String>> {
    let names = if dir.exists() { list_dir(dir)? } else { Vec::new() };
    Ok(names.into_iter().filter(|name| name != values::DIRECTORY))
}

pub(super) fn all_trees_bytes(dir: &Path) -> Result<u64> {
    tree_files(dir)?.map(|name| tree_bytes(&dir.join(name))).sum()
}

fn number_of(name: &str) -> u64 {
    name.strip_prefix(PREFIX).and_then(|number| number.parse().ok()).unwrap_or(0)
}

/// The free space with which a tree of this size is rewritten.
pub(super) fn room_for(tree_bytes: u64) -> u64 {
    tree_bytes + tree_bytes / 4 + MIN_GARBAGE_BYTES
}

impl Rewrites {
    pub fn open(dir: &Path) -> Result<Self> {
        let complete = tree_files(dir)?.filter(|name| dir.join(name).join(COMPLETE).exists());
        let number = complete.map(|name| number_of(&name)).max().unwrap_or(0);
        Ok(Self {
            dir: dir.into(),
            number,
            copy: None,
            replaced: None,
            surplus_bytes: 0,
            pace: Pace::default(),
        })
    }

    fn dir_of(&self, number: u64) -> PathBuf {
        if number == 0 { self.dir.clone() } else { self.dir.join(format!("{PREFIX}{number}")) }
    }

    pub fn tree_dir(&self) -> PathBuf {
        self.dir_of(self.number)
    }

    pub fn remove_other_trees(&self) -> Result<()> {
        // The mark of the one in use may be in the page cache alone.
        [self.tree_dir(), self.dir.clone()].iter().try_for_each(|dir| sync_path(dir))?;
        let mut others = tree_files(&self.dir)?.filter(|name| number_of(name) != self.number);
        others.try_for_each(|name| remove_tree(&self.dir.join(name)))
    }

    /// Takes a batch that the tree in use has had. Returns what that replaces in the copy.
    pub fn follow(&mut self, mut batch: Batch, bytes: usize) -> Result<Vec<(Bytes, Bytes)>> {
        self.pace.note_write(batch.len(), bytes);
        let Some(copy) = &self.copy else { return Ok(Vec::new()) };
        batch.retain(|(key, _)| *key < copy.next_key);
        if batch.is_empty() { Ok(Vec::new()) } else { copy.tree.write(&batch) }
    }
}

impl Sled {
    /// Returns whether there is more to do at once.
    pub(super) fn rewrite_if_due(&self, rewrites: &mut Rewrites, disk_bytes: u64) -> Result<bool> {
        if rewrites.replaced.take_if(|old| old.strong_count() == 0).is_some() {
            rewrites.remove_other_trees()?;
        }
        let tree = self.tree();
        let needed =
            tree.bytes() * AMPLIFICATION + rewrites.surplus_bytes.min(tree.bytes() * AMPLIFICATION);
        let dead = tree.file_bytes()?.saturating_sub(needed);
        let is_urgent = dead > (needed / 4 + disk_bytes / 16)
            && self.capacity(disk_bytes) < self.data_bytes() + dead;
        if rewrites.copy.is_none() {
            let least = MIN_GARBAGE_BYTES.max(if rewrites.pace.is_quiet() {
                needed / 4
            } else {
                2 * needed
            });
            // Tree 0 may be of format 1, whose large values take less room once they are moved out.
            let may_shrink = rewrites.number == 0 && needed > self.capacity(disk_bytes) / 2;
            let is_due = is_urgent || may_shrink || (dead >= least && rewrites.pace.has_rested());
            if !is_due
                || rewrites.replaced.is_some()
                || Volume::of(&self.dir)?.free_bytes < room_for(needed)
            {
                return Ok(false);
            }
            let dir = rewrites.dir_of(rewrites.number + 1);
            let (tree, _) = Tree::open(&dir, self.memory_bytes, Opening::New)?;
            rewrites.copy = Some(Copy { tree, next_key: Bytes::new(), began: Instant::now() });
        }
        while let Some(copy) = &mut rewrites.copy {
            if self.copy_step(&tree, copy)? {
                self.switch(rewrites)?;
            } else if !is_urgent {
                // Checkpoints get their turn, unless they would fill the disk first.
                return Ok(true);
            }
        }
        // The next call removes the old tree.
        Ok(true)
    }

    /// Returns whether the copy is complete.
    fn copy_step(&self, tree: &Tree, copy: &mut Copy) -> Result<bool> {
        let (mut batch, mut bytes, mut next_key) = (Batch::new(), 0, None);
        for found in tree.range(&copy.next_key, BOOKKEEPING) {
            let (key, record) = found?;
            if batch.len() >= STEP_RECORDS || bytes >= STEP_BYTES {
                next_key = Some(key);
                break;
            }
            bytes += key.len() + record.len();
            batch.push((key, Some(record)));
        }
        // Those that format 1 left in the tree.
        self.values.move_out(&mut batch)?;
        copy.tree.write(&batch)?;
        let is_complete = next_key.is_none();
        copy.next_key = next_key.unwrap_or_default();
        Ok(is_complete)
    }

    fn switch(&self, rewrites: &mut Rewrites) -> Result<()> {
        let Some(Copy { tree, began, .. }) = rewrites.copy.take() else { return Ok(()) };
        tree.sync()?;
        let dir = rewrites.dir_of(rewrites.number + 1);
        let mark = dir.join(COMPLETE);
        File::create(&mark).context("create", &mark)?;
        [&mark, &dir, &self.dir].into_iter().try_for_each(|path| sync_path(path))?;

        rewrites.number += 1;
        rewrites.surplus_bytes = tree.file_bytes()?.saturating_sub(tree.bytes() * AMPLIFICATION);
        rewrites.pace.note_compaction(began);
        let mut current = self.tree.write().expect("no panic while it is held");
        rewrites.replaced = Some(Arc::downgrade(&std::mem::replace(&mut current, tree.into())));
        Ok(())
    }
}
