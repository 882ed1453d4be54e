//! A copy of the batch that sled is applying.
//!
//! When a write fails in the middle of a batch, as on a full disk, sled keeps the part before it. The
//! next start finds that the digest is off, and finishes the batch from this file. A crash needs none,
//! since sled then drops the whole batch. So the file is synced only after a failure, and is
//! otherwise removed before it reaches the disk.
//!
//! Each record is its key's length (u32), its own or `u32::MAX` for a delete, and those two. The
//! digest, which is among them, checks the result.

use std::fs::{self, File};
use std::io::{BufWriter, Write};
use std::path::Path;

use bytes::{Buf, Bytes};

use super::tree::Batch;
use crate::Result;
use crate::disk::{remove_tree, unless_gone};
use crate::error::IoContext;

const NAME: &str = "batch.redo";
const DELETED: u32 = u32::MAX;

pub(super) struct Redo(File);

impl Redo {
    pub fn save(dir: &Path, batch: &Batch) -> Result<Self> {
        let path = dir.join(NAME);
        let save = || {
            let mut file = BufWriter::with_capacity(64 << 10, File::create(&path)?);
            for (key, record) in batch {
                file.write_all(&(key.len() as u32).to_le_bytes())?;
                file.write_all(&record.as_ref().map_or(DELETED, |r| r.len() as u32).to_le_bytes())?;
                file.write_all(key)?;
                file.write_all(record.as_deref().unwrap_or_default())?;
            }
            Ok(Self(file.into_inner()?))
        };
        save().context("write", &path)
    }

    /// The batch has failed, and that error is the one to report.
    pub fn keep(&self) {
        let _ = self.0.sync_all();
    }

    pub fn discard(dir: &Path) -> Result<()> {
        remove_tree(&dir.join(NAME))
    }

    /// `None` unless there is a whole one.
    pub fn load(dir: &Path) -> Result<Option<Batch>> {
        let path = dir.join(NAME);
        let mut rest = Bytes::from(unless_gone(fs::read(&path)).context("read", &path)?);
        let mut batch = Batch::new();
        while !rest.is_empty() {
            let Some(record) = take_record(&mut rest) else { return Ok(None) };
            batch.push(record);
        }
        Ok((!batch.is_empty()).then_some(batch))
    }
}

fn take_record(rest: &mut Bytes) -> Option<(Bytes, Option<Bytes>)> {
    let (key_bytes, record_bytes) = (rest.try_get_u32_le().ok()?, rest.try_get_u32_le().ok()?);
    let mut take =
        |bytes: u32| (bytes as usize <= rest.len()).then(|| rest.split_to(bytes as usize));
    let key = take(key_bytes)?;
    Some((key, if record_bytes == DELETED { None } else { Some(take(record_bytes)?) }))
}
