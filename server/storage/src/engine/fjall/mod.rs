//! The fjall backend, tuned for a point read before every write within a fixed memory budget.
//!
//! fjall silently cuts any of its journals at a bad entry and goes on to the next journal, and it
//! does not checksum a batch's sequence number. So a batch can vanish from the middle of history or
//! change places. To catch that, each batch adds a link record and deletes its predecessor's: after
//! a gap or a reordering, more than one link is left.

mod files;
mod space;

use std::sync::atomic::AtomicU64;
use std::{io, ops::Bound, path::Path, sync::Mutex, time::Duration};

use bytes::Bytes;
use fjall::{
    CompressionType, Database, Keyspace, KeyspaceCreateOptions, PersistMode,
    config::{PartitioningPolicy, PinningPolicy},
};

use self::space::Garbage;
use super::{Backend, MAX_ENGINE_KEY_BYTES, Opening, Records, io_error, record};
use crate::{Error, Result, Volume};

const KEYSPACE: &str = "records";
/// Written by the first batch, whose loss would leave no link behind.
const ORIGIN_KEY: &[u8] = b"\xFForigin";
const LINK_PREFIX: &[u8] = b"\xFFlink";
/// Link keys are reused after this many batches, which bounds their tombstones. The memtables
/// together hold fewer batches, so no gap in what a journal restores is ever covered over.
const LINK_SLOTS: u64 = 1 << 20;

const MIN_MEMTABLE_BYTES: u64 = 1 << 20;
const MAX_MEMTABLE_BYTES: u64 = 32 << 20;
/// A memtable's memory per record beyond the key and value: the node and two allocations.
const MEMTABLE_OVERHEAD_BYTES: u64 = 128;
/// Full memtables that may wait for their flush before writers have to wait too.
const MAX_FULL_MEMTABLES: usize = 2;
const FLUSH_POLL: Duration = Duration::from_millis(5);
const MIN_CACHE_BYTES: u64 = 1 << 20;
const MAX_OPEN_TABLES: usize = 256;
const MAX_WORKERS: usize = 4;
/// With less free space, a worker has probably failed for want of it.
const FULL_DISK_BYTES: u64 = 16 << 20;

pub(super) struct Fjall {
    path: String,
    keyspace: Keyspace,
    db: Database,
    max_memtable_bytes: u64,
    data_bytes: AtomicU64,
    writer: Mutex<Writer>,
}

#[derive(Default)]
struct Writer {
    next_batch: u64,
    memtable_bytes: u64,
    garbage: Garbage,
}

fn link_key(batch: u64) -> Vec<u8> {
    [LINK_PREFIX, &((batch % LINK_SLOTS) as u32).to_be_bytes()].concat()
}

impl Fjall {
    pub fn open(dir: &Path, memory_bytes: u64, opening: Opening) -> Result<Self> {
        let path = dir.display().to_string();
        if opening == Opening::Existing {
            files::check(dir)?;
        }
        let db = match open_database(dir, memory_bytes) {
            Err(fjall::Error::JournalRecovery(_)) => {
                files::cut_torn_journal(dir)?;
                open_database(dir, memory_bytes)
            }
            opened => opened,
        };
        let db = db.map_err(|error| convert("open", &path, error))?;
        let keyspace = db.keyspace(KEYSPACE, keyspace_options);
        let mut engine = Self {
            keyspace: keyspace.map_err(|error| convert("open", &path, error))?,
            path,
            db,
            max_memtable_bytes: (memory_bytes / 4).clamp(MIN_MEMTABLE_BYTES, MAX_MEMTABLE_BYTES),
            data_bytes: AtomicU64::new(0),
            writer: Mutex::default(),
        };
        match opening {
            Opening::New => {
                engine.write(vec![(ORIGIN_KEY.into(), Some(record::encode(ORIGIN_KEY, &[])))])?;
            }
            Opening::Existing => {
                let next_batch = engine.last_batch()? + 1;
                let memtable_bytes = engine.db.write_buffer_size();
                let garbage = engine.guess_garbage()?;
                engine.writer = Mutex::new(Writer { next_batch, memtable_bytes, garbage });
            }
        }
        Ok(engine)
    }

    /// The number of the last batch, provided that none before it is missing.
    fn last_batch(&self) -> Result<u64> {
        let links = self.records(self.keyspace.prefix(LINK_PREFIX)).take(2);
        match (self.get(ORIGIN_KEY)?, &links.collect::<Result<Vec<_>>>()?[..]) {
            (Some(_), [(key, link)]) => record::decode_u64(&self.path, key, link),
            _ => Err(Error::damaged(&self.path, "the engine has lost some of its writes")),
        }
    }

    /// Hands the memtable over for flushing, once there is room. fjall's own wait for room would
    /// never end if the flush failed.
    fn rotate_memtable(&self) -> fjall::Result<()> {
        while self.keyspace.sealed_memtable_count() >= MAX_FULL_MEMTABLES {
            self.await_workers()?;
        }
        self.keyspace.rotate_memtable().map(drop)
    }

    /// Gives fjall's workers a moment, and fails once one of them has.
    fn await_workers(&self) -> fjall::Result<()> {
        self.db.persist(PersistMode::Buffer)?;
        std::thread::sleep(FLUSH_POLL);
        Ok(())
    }

    /// fjall does not say why one of its workers has failed. If it met a damaged table, the node must
    /// be repaired and not only restarted. A full disk is cause enough, and spares the search.
    fn failure(&self, action: &'static str, error: fjall::Error) -> Error {
        let has_room = || {
            Volume::of(Path::new(&self.path)).is_ok_and(|disk| disk.free_bytes >= FULL_DISK_BYTES)
        };
        if matches!(error, fjall::Error::Poisoned) && has_room() {
            let version = fjall::AbstractTree::current_version(&self.keyspace.tree);
            for table in version.iter_tables() {
                if let Err(damage @ Error::Damaged(_)) =
                    files::check_table(&table.path, table.checksum().into_u128())
                {
                    return damage;
                }
            }
        }
        convert(action, &self.path, error)
    }

    fn records(&self, found: fjall::Iter) -> Records<'_> {
        Box::new(found.map(|guard| match guard.into_inner() {
            Ok((key, record)) => Ok((key.into(), record.into())),
            Err(error) => Err(convert("read", &self.path, error)),
        }))
    }
}

fn open_database(dir: &Path, memory_bytes: u64) -> fjall::Result<Database> {
    // With several workers the first spins while the others compact, which two cores cannot spare.
    let cores = std::thread::available_parallelism().map_or(1, usize::from);
    let workers = if cores <= 2 { 1 } else { cores.min(MAX_WORKERS) };
    Database::builder(dir)
        .cache_size((memory_bytes / 2).max(MIN_CACHE_BYTES))
        .max_cached_files(Some(MAX_OPEN_TABLES))
        .journal_compression(CompressionType::None)
        .worker_threads(workers)
        .open()
}

/// fjall stores these when the keyspace is made, and ignores them afterwards.
fn keyspace_options() -> KeyspaceCreateOptions {
    // Below the first level, filters and indexes come in small blocks through the cache: memory
    // does not grow with the data, and a miss never loads a whole table's filter.
    KeyspaceCreateOptions::default()
        .filter_block_partitioning_policy(PartitioningPolicy::new([false, true]))
        .index_block_partitioning_policy(PartitioningPolicy::new([false, true]))
        .filter_block_pinning_policy(PinningPolicy::new([true, false]))
        .index_block_pinning_policy(PinningPolicy::new([true, false]))
        // `write` rotates memtables. fjall would leave it to a worker, and a memtable would grow
        // without bound while the workers are busy.
        .max_memtable_size(u64::MAX)
}

impl Backend for Fjall {
    fn path(&self) -> &str {
        &self.path
    }

    fn scrub(&self, turn: u64) -> Result<()> {
        // A table's file stays for as long as a version names it.
        let version = fjall::AbstractTree::current_version(&self.keyspace.tree);
        let nth = (turn as usize).checked_rem(version.iter_tables().count()).unwrap_or(0);
        let table = version.iter_tables().nth(nth);
        table.map_or(Ok(()), |table| files::check_table(&table.path, table.checksum().into_u128()))
    }

    fn get(&self, key: &[u8]) -> Result<Option<Bytes>> {
        let found = self.keyspace.get(key).map_err(|error| convert("read", &self.path, error))?;
        Ok(found.map(Bytes::from))
    }

    fn range(&self, from: &[u8], to: &[u8]) -> Records<'_> {
        // fjall panics on a bound longer than a key. No key lies between one and its longest prefix.
        let from = match from.split_at_checked(MAX_ENGINE_KEY_BYTES) {
            Some((prefix, [_, ..])) => Bound::Excluded(prefix),
            _ => Bound::Included(from),
        };
        let to = match to.split_at_checked(MAX_ENGINE_KEY_BYTES) {
            Some((prefix, [_, ..])) => Bound::Included(prefix),
            _ => Bound::Excluded(to),
        };
        self.records(self.keyspace.range::<&[u8], _>((from, to)))
    }

    fn write(&self, mut records: Vec<(Bytes, Option<Bytes>)>) -> Result<()> {
        let mut writer = self.writer.lock().expect("an earlier write panicked");
        self.account_for(&records, &mut writer.garbage)?;
        let link = link_key(writer.next_batch);
        let link_record = record::encode(&link, &writer.next_batch.to_le_bytes());
        records.push((link.into(), Some(link_record)));
        if let Some(previous) = writer.next_batch.checked_sub(1) {
            records.push((link_key(previous).into(), None));
        }

        let mut batch = self.db.batch();
        for (key, record) in records {
            let bytes = key.len() + record.as_ref().map_or(0, Bytes::len);
            writer.memtable_bytes += bytes as u64 + MEMTABLE_OVERHEAD_BYTES;
            match record {
                Some(record) => batch.insert(&self.keyspace, key, record),
                None => batch.remove(&self.keyspace, key),
            }
        }
        batch.commit().map_err(|error| self.failure("write", error))?;
        writer.next_batch += 1;

        if writer.memtable_bytes >= self.max_memtable_bytes.min(writer.garbage.max_memtable_bytes())
        {
            self.rotate_memtable().map_err(|error| self.failure("write", error))?;
            writer.memtable_bytes = 0;
        }
        Ok(())
    }

    fn sync(&self) -> Result<()> {
        self.db.persist(PersistMode::SyncData).map_err(|error| self.failure("sync", error))
    }

    fn reclaim(&self, disk_bytes: u64) -> Result<bool> {
        self.compact_if_due(&mut self.writer.lock().expect("an earlier write panicked"), disk_bytes)
    }
}

fn convert(action: &'static str, path: &str, error: fjall::Error) -> Error {
    match error {
        fjall::Error::Io(cause) | fjall::Error::Storage(fjall::LsmError::Io(cause)) => {
            io_error(action, path, cause)
        }
        fjall::Error::Poisoned => {
            Error::io(action, path, io::Error::other("an earlier write or compaction failed"))
        }
        fjall::Error::Locked => Error::InUse { path: path.to_owned() },
        other => Error::damaged(path, format!("an engine file is corrupt ({other})")),
    }
}

#[test]
fn a_compaction_that_meets_a_damaged_table_is_reported_as_damage() {
    use std::os::unix::fs::FileExt;

    let dir = tempfile::tempdir().unwrap();
    let engine = Fjall::open(dir.path(), 0, Opening::New).unwrap();
    // Each fills a memtable. No key is written twice, so only a compaction reads the first table.
    let write = |number: u32| {
        let key = Bytes::copy_from_slice(&number.to_be_bytes());
        engine.write(vec![(key, Some(vec![7; MIN_MEMTABLE_BYTES as usize].into()))])
    };
    write(0).unwrap();
    let table = loop {
        let version = fjall::AbstractTree::current_version(&engine.keyspace.tree);
        match version.iter_tables().next() {
            Some(table) => break table.path.clone(),
            None => std::thread::sleep(FLUSH_POLL),
        };
    };
    std::fs::File::options().write(true).open(&*table).unwrap().write_all_at(&[8], 1_000).unwrap();

    let error = (1..200).find_map(|number| write(number).err()).expect("a compaction fails");
    assert!(matches!(error, Error::Damaged(_)), "{error}");
}
