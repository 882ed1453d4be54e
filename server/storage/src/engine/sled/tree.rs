//! One sled database, whose batches are whole and whose records are accounted for.
//!
//! Damage can make sled lose or revert single keys without a word. So each batch also stores a
//! digest of all records, the sum of their checksums, and opening checks it by a full scan.

use std::{
    collections::HashMap,
    fs, io,
    path::{Path, PathBuf},
    sync::Mutex,
    sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed},
    time::{Duration, Instant},
};

use bytes::Bytes;

use super::{redo::Redo, values::Pointer};
use crate::{
    Error, Result,
    disk::{list_dir, remove_tree, sync_path, tree_bytes},
    engine::{Opening, Records, io_error, record},
    error::IoContext,
};

const DIGEST_KEY: &[u8] = b"\xFFdigest";
const MIN_CACHE_BYTES: u64 = 1 << 20;
/// How long a closed instance's background threads may take to let go of its file lock.
const MAX_LOCK_WAIT: Duration = Duration::from_secs(10);
const LOCK_RETRY: Duration = Duration::from_millis(10);
/// A scan frees sled's garbage after this many records.
const RECORDS_PER_COLLECTION: usize = 1024;

pub(super) type Batch = Vec<(Bytes, Option<Bytes>)>;

pub(super) struct Tree {
    dir: PathBuf,
    path: String,
    db: sled::Db,
    /// Of its keys and records.
    bytes: AtomicU64,
    has_failed: AtomicBool,
    writer: Mutex<Writer>,
}

#[derive(Default)]
struct Writer {
    digest: u64,
    /// The length of each blob file when it was synced. Blobs are written once.
    synced_blobs: HashMap<String, u64>,
}

impl Tree {
    /// Also returns the pointers among its records.
    pub fn open(dir: &Path, memory_bytes: u64, opening: Opening) -> Result<(Self, Vec<Pointer>)> {
        if opening == Opening::Existing {
            // A kill during start-up leaves a draft snapshot, which stops sled from opening.
            for name in list_dir(dir)? {
                if name.starts_with("snap.") && name.ends_with(".generating") {
                    remove_tree(&dir.join(name))?;
                }
            }
        }
        let path = dir.display().to_string();
        let db = open_database(dir, memory_bytes).map_err(|error| convert("open", &path, error))?;
        let (bytes, has_failed, writer) = Default::default();
        let tree = Self { dir: dir.to_owned(), path, db, bytes, has_failed, writer };
        let pointers = match opening {
            Opening::New => tree.write(&[]).map(|_| Vec::new())?,
            Opening::Existing => tree.recover()?,
        };
        Ok((tree, pointers))
    }

    fn recover(&self) -> Result<Vec<Pointer>> {
        let mut verified = self.verify()?;
        if verified.is_none()
            && let Some(redo) = Redo::load(&self.dir)?
        {
            self.apply(&redo)?;
            self.sync()?;
            verified = self.verify()?;
        }
        let lost = || Error::damaged(&self.path, "the engine has lost or reverted some records");
        let pointers = verified.ok_or_else(lost)?;
        Redo::discard(&self.dir).map(|()| pointers)
    }

    /// Counts the records, and returns the pointers. `None` if they do not add up to the digest.
    fn verify(&self) -> Result<Option<Vec<Pointer>>> {
        let (mut stored, mut scanned, mut bytes, mut pointers) = (None, 0u64, 0, Vec::new());
        for found in self.records(self.db.iter()) {
            let (key, found) = found?;
            if key == DIGEST_KEY {
                stored = Some(record::decode_u64(&self.path, &key, &found)?);
            } else {
                scanned = scanned.wrapping_add(self.digest_share(&key, Some(&found))?);
                bytes += (key.len() + found.len()) as u64;
                pointers.extend(Pointer::in_record(&key, &found));
            }
        }
        self.bytes.store(bytes, Relaxed);
        self.writer().digest = scanned;
        Ok((stored == Some(scanned)).then_some(pointers))
    }

    /// What a record adds to the digest. The high bits count records.
    fn digest_share(&self, key: &[u8], found: Option<&[u8]>) -> Result<u64> {
        let Some(found) = found else { return Ok(0) };
        if record::pointer_in(key, found).is_none() {
            record::verify(&self.path, key, found)?;
        }
        Ok(1 << 32 | u64::from(record::stated_checksum(found)))
    }

    pub fn get(&self, key: &[u8]) -> Result<Option<Bytes>> {
        let found = self.db.get(key).map_err(|error| convert("read", &self.path, error))?;
        Ok(found.map(Bytes::from_owner))
    }

    pub fn range(&self, from: &[u8], to: &[u8]) -> Records<'static> {
        self.records(self.db.range(from..to))
    }

    fn records(&self, found: sled::Iter) -> Records<'static> {
        let path = self.path.clone();
        Box::new(found.enumerate().map(move |(index, found)| {
            if (index + 1) % RECORDS_PER_COLLECTION == 0 {
                collect_garbage(RECORDS_PER_COLLECTION);
            }
            let (key, record) = found.map_err(|error| convert("read", &path, error))?;
            Ok((Bytes::from_owner(key), Bytes::from_owner(record)))
        }))
    }

    /// Returns the keys and records that the batch has replaced.
    pub fn write(&self, batch: &[(Bytes, Option<Bytes>)]) -> Result<Vec<(Bytes, Bytes)>> {
        let mut writer = self.writer();
        let (mut digest, mut bytes, mut replaced) = (writer.digest, self.bytes(), Vec::new());
        for (key, record) in batch {
            let old = self.get(key)?;
            digest = digest
                .wrapping_sub(self.digest_share(key, old.as_deref())?)
                .wrapping_add(self.digest_share(key, record.as_deref())?);
            let size = |found: &Option<Bytes>| found.as_ref().map_or(0, |r| key.len() + r.len());
            bytes = bytes + size(record) as u64 - size(&old) as u64;
            replaced.extend(old.map(|old| (key.clone(), old)));
        }
        let mut batch = batch.to_vec();
        batch.push((DIGEST_KEY.into(), Some(record::encode(DIGEST_KEY, &digest.to_le_bytes()))));
        let redo = Redo::save(&self.dir, &batch)?;
        self.apply(&batch).inspect_err(|_| redo.keep())?;
        Redo::discard(&self.dir)?;
        writer.digest = digest;
        self.bytes.store(bytes, Relaxed);
        Ok(replaced)
    }

    fn apply(&self, records: &Batch) -> Result<()> {
        let mut batch = sled::Batch::default();
        for (key, record) in records {
            match record {
                Some(record) => batch.insert(&key[..], &record[..]),
                None => batch.remove(&key[..]),
            }
        }
        self.db.apply_batch(batch).map_err(|error| self.fail("write", error))?;
        collect_garbage(records.len());
        Ok(())
    }

    pub fn sync(&self) -> Result<()> {
        let mut writer = self.writer();
        // `flush` only calls sync_file_range, and never on blobs.
        self.db.flush().map_err(|error| self.fail("sync", error))?;
        writer.synced_blobs = sync_files(&self.dir.join("blobs"), &writer.synced_blobs)?;
        sync_files(&self.dir, &HashMap::new()).map(drop)
    }

    /// Closing sled after a failed write waits for that write for ever, so it is never closed.
    fn fail(&self, action: &'static str, error: sled::Error) -> Error {
        if !self.has_failed.swap(true, Relaxed) {
            std::mem::forget(self.db.clone());
        }
        convert(action, &self.path, error)
    }

    fn writer(&self) -> std::sync::MutexGuard<'_, Writer> {
        self.writer.lock().expect("an earlier write panicked")
    }

    /// Of its keys and records.
    pub fn bytes(&self) -> u64 {
        self.bytes.load(Relaxed)
    }

    pub fn file_bytes(&self) -> Result<u64> {
        Ok(tree_bytes(&self.dir.join("db"))? + tree_bytes(&self.dir.join("blobs"))?)
    }
}

fn open_database(dir: &Path, memory_bytes: u64) -> sled::Result<sled::Db> {
    let deadline = Instant::now() + MAX_LOCK_WAIT;
    loop {
        // sled takes about twice its cache's capacity. Its periodic flusher stays on, because that
        // also frees space.
        let cache_bytes = (memory_bytes / 2).max(MIN_CACHE_BYTES);
        match sled::Config::new().path(dir).cache_capacity(cache_bytes).open() {
            Err(sled::Error::Io(error))
                if error.to_string().contains("could not acquire lock")
                    && Instant::now() < deadline =>
            {
                std::thread::sleep(LOCK_RETRY);
            }
            opened => return opened,
        }
    }
}

/// sled defers freeing memory, and under load defers faster than it frees.
fn collect_garbage(records: usize) {
    for _ in 0..records / 16 + 2 {
        crossbeam_epoch::pin().flush();
    }
}

/// Syncs the files in `dir` whose length is not the one in `synced`, then `dir` itself, and
/// returns all the lengths.
fn sync_files(dir: &Path, synced: &HashMap<String, u64>) -> Result<HashMap<String, u64>> {
    let mut lengths = HashMap::new();
    for name in list_dir(dir)? {
        let path = dir.join(&name);
        let length = fs::metadata(&path).and_then(|metadata| {
            if metadata.is_file() && synced.get(&name) != Some(&metadata.len()) {
                fs::File::open(&path)?.sync_data()?;
            }
            Ok(metadata.len())
        });
        match length {
            // sled removes files that it no longer needs in the background.
            Err(error) if error.kind() == io::ErrorKind::NotFound => {}
            length => drop(lengths.insert(name, length.context("sync", &path)?)),
        }
    }
    sync_path(dir)?;
    Ok(lengths)
}

fn convert(action: &'static str, path: &str, error: sled::Error) -> Error {
    match error {
        sled::Error::Io(cause) => io_error(action, path, cause),
        other => Error::damaged(path, format!("an engine file is corrupt ({other})")),
    }
}
