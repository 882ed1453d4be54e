//! The sled backend.
//!
//! Damage can make sled lose or revert single keys without a word. So each batch also stores a
//! digest of all records, the sum of their checksums, and opening checks it by a full scan.

use std::{
    collections::HashMap,
    fs, io,
    path::{Path, PathBuf},
    sync::Mutex,
    time::{Duration, Instant},
};

use bytes::Bytes;

use super::{Backend, Opening, Records, io_error, record};
use crate::{
    Error, Result,
    disk::{list_dir, sync_path},
    error::IoContext,
};

const DIGEST_KEY: &[u8] = b"\xFFdigest";
const MIN_CACHE_BYTES: u64 = 1 << 20;
/// How long a closed instance's background threads may take to let go of its file lock.
const MAX_LOCK_WAIT: Duration = Duration::from_secs(10);
const LOCK_RETRY: Duration = Duration::from_millis(10);
/// A scan frees sled's garbage after this many records.
const RECORDS_PER_COLLECTION: usize = 1024;

pub(super) struct Sled {
    dir: PathBuf,
    path: String,
    db: sled::Db,
    writer: Mutex<Writer>,
}

#[derive(Default)]
struct Writer {
    digest: u64,
    /// The length of each blob file when it was synced. Blobs are written once.
    synced_blobs: HashMap<String, u64>,
}

impl Sled {
    pub fn open(dir: &Path, memory_bytes: u64, opening: Opening) -> Result<Self> {
        if opening == Opening::Existing {
            // A kill during start-up leaves a draft snapshot, which stops sled from opening.
            for name in list_dir(dir)? {
                if name.starts_with("snap.") && name.ends_with(".generating") {
                    let draft = dir.join(name);
                    fs::remove_file(&draft).context("remove", &draft)?;
                }
            }
        }
        let path = dir.display().to_string();
        let db = open_database(dir, memory_bytes).map_err(|error| convert("open", &path, error))?;
        let mut engine = Self { dir: dir.to_owned(), path, db, writer: Mutex::default() };
        match opening {
            Opening::New => engine.write(Vec::new())?,
            Opening::Existing => {
                let digest = engine.verified_digest()?;
                engine.writer = Mutex::new(Writer { digest, ..Writer::default() });
            }
        }
        Ok(engine)
    }

    fn verified_digest(&self) -> Result<u64> {
        let (mut stored, mut scanned) = (None, 0u64);
        for found in self.records(self.db.iter()) {
            let (key, found) = found?;
            if key == DIGEST_KEY {
                stored = Some(record::decode_u64(&self.path, &key, &found)?);
            } else {
                scanned = scanned.wrapping_add(self.digest_share(&key, Some(&found))?);
            }
        }
        if stored != Some(scanned) {
            return Err(Error::damaged(&self.path, "the engine has lost or reverted some records"));
        }
        Ok(scanned)
    }

    /// What a record adds to the digest. The high bits count records.
    fn digest_share(&self, key: &[u8], record: Option<&[u8]>) -> Result<u64> {
        let Some(record) = record else { return Ok(0) };
        Ok(1 << 32 | u64::from(record::verify(&self.path, key, record)?.1))
    }

    fn records(&self, found: sled::Iter) -> Records<'_> {
        Box::new(found.enumerate().map(|(index, found)| {
            if (index + 1) % RECORDS_PER_COLLECTION == 0 {
                collect_garbage(RECORDS_PER_COLLECTION);
            }
            let (key, record) = found.map_err(|error| convert("read", &self.path, error))?;
            Ok((Bytes::from_owner(key), Bytes::from_owner(record)))
        }))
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

impl Backend for Sled {
    fn path(&self) -> &str {
        &self.path
    }

    fn get(&self, key: &[u8]) -> Result<Option<Bytes>> {
        let found = self.db.get(key).map_err(|error| convert("read", &self.path, error))?;
        Ok(found.map(Bytes::from_owner))
    }

    fn range(&self, from: &[u8], to: &[u8]) -> Records<'_> {
        self.records(self.db.range(from..to))
    }

    fn write(&self, records: Vec<(Bytes, Option<Bytes>)>) -> Result<()> {
        let mut writer = self.writer.lock().expect("an earlier write panicked");
        let mut digest = writer.digest;
        let mut batch = sled::Batch::default();
        for (key, record) in &records {
            digest = digest
                .wrapping_sub(self.digest_share(key, self.get(key)?.as_deref())?)
                .wrapping_add(self.digest_share(key, record.as_deref())?);
            match record {
                Some(record) => batch.insert(&key[..], &record[..]),
                None => batch.remove(&key[..]),
            }
        }
        batch.insert(DIGEST_KEY, &record::encode(DIGEST_KEY, &digest.to_le_bytes())[..]);
        self.db.apply_batch(batch).map_err(|error| convert("write", &self.path, error))?;
        writer.digest = digest;
        collect_garbage(records.len());
        Ok(())
    }

    fn sync(&self) -> Result<()> {
        let mut writer = self.writer.lock().expect("an earlier write panicked");
        // `flush` only calls sync_file_range, and never on blobs.
        self.db.flush().map_err(|error| convert("sync", &self.path, error))?;
        writer.synced_blobs = sync_files(&self.dir.join("blobs"), &writer.synced_blobs)?;
        sync_files(&self.dir, &HashMap::new()).map(drop)
    }
}

fn convert(action: &'static str, path: &str, error: sled::Error) -> Error {
    match error {
        sled::Error::Io(cause) => io_error(action, path, cause),
        other => Error::damaged(path, format!("an engine file is corrupt ({other})")),
    }
}
