//! Large records, each in a file of its own, with a pointer in the tree.
//!
//! sled rewrites sixteen neighbours with each record, and reads them all for one. It also keeps a
//! large page's old copies until much more has been logged, and loses track of some for good.
//!
//! A file is durable before its pointer is written, and is removed only once the batch that replaced
//! it is durable. A start removes those that nothing points to.

use std::collections::HashMap;
use std::fs::{self, File};
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use bytes::{Buf, Bytes};

use super::tree::Batch;
use crate::disk::{create_dir, list_dir, remove_tree, sync_path};
use crate::engine::record;
use crate::error::IoContext;
use crate::{Error, Result};

pub(super) const DIRECTORY: &str = "values";
/// A page of smaller ones stays below the size at which sled gives it a file.
pub(super) const MIN_BYTES: usize = 7 << 10;
/// Files are written this many at a time, and then synced, which lets the disk work on them together.
const FILES_PER_ROUND: usize = 64;
const BLOCK_BYTES: u64 = 4 << 10;

/// Stored as these numbers, in this order.
#[derive(Clone, Copy)]
pub(super) struct Pointer {
    pub number: u64,
    length: u32,
    /// Of the record in the file.
    checksum: u32,
}

impl Pointer {
    pub fn in_record(key: &[u8], found: &[u8]) -> Option<Self> {
        let mut bytes = record::pointer_in(key, found)?;
        let number = bytes.try_get_u64_le().ok()?;
        Some(Self {
            number,
            length: bytes.try_get_u32_le().ok()?,
            checksum: bytes.try_get_u32_le().ok()?,
        })
    }

    fn to_record(self, key: &[u8]) -> Bytes {
        let Self { number, length, checksum } = self;
        let parts = [&number.to_le_bytes()[..], &length.to_le_bytes(), &checksum.to_le_bytes()];
        record::encode_pointer(key, &parts.concat())
    }

    pub fn file_bytes(self) -> u64 {
        u64::from(self.length).next_multiple_of(BLOCK_BYTES)
    }
}

pub(super) struct Values {
    dir: PathBuf,
    next_number: AtomicU64,
    file_bytes: AtomicU64,
}

impl Values {
    /// Keeps the files that the tree has `pointers` to.
    pub fn open(engine_dir: &Path, pointers: &[Pointer]) -> Result<Self> {
        let mut wanted: HashMap<_, _> = pointers.iter().map(|p| (p.number, *p)).collect();
        let dir = engine_dir.join(DIRECTORY);
        let next_number = wanted.keys().max().map_or(0, |highest| highest + 1).into();
        let file_bytes = wanted.values().map(|pointer| pointer.file_bytes()).sum::<u64>().into();
        let mut unwanted = if dir.exists() { list_dir(&dir)? } else { Vec::new() };
        unwanted
            .retain(|name| name.parse().ok().and_then(|number| wanted.remove(&number)).is_none());
        let values = Self { dir, next_number, file_bytes };
        if let Some(&missing) = wanted.values().next() {
            return Err(values.lost(missing));
        }
        unwanted.iter().try_for_each(|name| remove_tree(&values.dir.join(name)))?;
        Ok(values)
    }

    fn path_of(&self, pointer: Pointer) -> PathBuf {
        self.dir.join(pointer.number.to_string())
    }

    pub fn lost(&self, pointer: Pointer) -> Error {
        Error::damaged(self.path_of(pointer).display(), "a value's file is missing or is another's")
    }

    /// Moves the large records of `batch` to files, and puts pointers in their place.
    pub fn move_out(&self, batch: &mut Batch) -> Result<()> {
        let records = batch.iter_mut().filter_map(|(key, record)| Some((key, record.as_mut()?)));
        let mut large = Vec::from_iter(records.filter(|(_, record)| record.len() >= MIN_BYTES));
        if large.is_empty() {
            return Ok(());
        }
        create_dir(&self.dir)?;
        for round in large.chunks_mut(FILES_PER_ROUND) {
            let mut files = Vec::new();
            for (key, found) in round {
                let number = self.next_number.fetch_add(1, Relaxed);
                let checksum = record::stated_checksum(found);
                let pointer = Pointer { number, length: found.len() as u32, checksum };
                let path = self.path_of(pointer);
                let mut file = File::create_new(&path).context("create", &path)?;
                file.write_all(found).context("write", &path)?;
                self.file_bytes.fetch_add(pointer.file_bytes(), Relaxed);
                **found = pointer.to_record(key);
                files.push((file, path));
            }
            files.iter().try_for_each(|(file, path)| file.sync_data().context("sync", path))?;
        }
        sync_path(&self.dir)
    }

    /// `None` if the file is gone, as it is soon after its record was replaced.
    pub fn read(&self, pointer: Pointer) -> Result<Option<Bytes>> {
        let path = self.path_of(pointer);
        match fs::read(&path) {
            Ok(found) if record::stated_checksum(&found) == pointer.checksum => {
                Ok(Some(found.into()))
            }
            Ok(_) => Err(self.lost(pointer)),
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
            Err(error) => Err(error).context("read", &path),
        }
    }

    pub fn remove(&self, pointer: Pointer) -> Result<()> {
        self.file_bytes.fetch_sub(pointer.file_bytes(), Relaxed);
        remove_tree(&self.path_of(pointer))
    }

    pub fn file_bytes(&self) -> u64 {
        self.file_bytes.load(Relaxed)
    }
}
