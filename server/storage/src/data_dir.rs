//! A node's data directory: its lock, identity, log, spool and engine.
//!
//! The identity file appears last and atomically, so a directory that has one is complete, and
//! anything missing from it is damage. A directory that is refused is left as it was.

use std::{
    fs::{self, File, TryLockError},
    path::Path,
    sync::Arc,
};

use crate::{
    Disk, Engine, EngineKind, Error, RealDisk, Result, Wal,
    disk::list_dir,
    engine::{self, Opening},
    error::IoContext,
    identity::Identity,
};

const IDENTITY: &str = "identity";
/// Made before anything else and renamed to `IDENTITY` last. While it exists, the directory holds
/// only an unfinished first start.
const IDENTITY_DRAFT: &str = "identity.new";
const LOG: &str = "log";
const ENGINE: &str = "engine";
const SPOOL: &str = "spool";
const SUBDIRECTORIES: [&str; 3] = [LOG, ENGINE, SPOOL];
/// A file system's own, at the root of a volume.
const LOST_AND_FOUND: &str = "lost+found";

pub struct DataDir {
    /// Random and nonzero; drawn when the directory is first used.
    pub node_id: u64,
    /// Holds a log, ready for [`Wal::open`].
    pub log: Arc<dyn Disk>,
    /// For snapshots and backups in transit. It is emptied at each start.
    pub spool: Arc<dyn Disk>,
    pub engine: Arc<dyn Engine>,
    /// Keep it for as long as any of the others is in use.
    pub lock: DirLock,
}

/// Keeps other processes out of a data directory until it is dropped or its process ends.
#[derive(Debug)]
pub struct DirLock {
    _dir: File,
}

impl DirLock {
    /// Locks the directory itself: that needs no file in a directory that may not be ours.
    fn acquire(path: &Path) -> Result<Self> {
        let dir = File::open(path).context("open", path)?;
        match dir.try_lock() {
            Ok(()) => Ok(Self { _dir: dir }),
            Err(TryLockError::WouldBlock) => Err(Error::InUse { path: path.display().to_string() }),
            Err(TryLockError::Error(cause)) => Err(cause).context("lock", path),
        }
    }
}

impl DataDir {
    /// Opens a node's directory, or makes one where there is none or an empty one.
    pub fn open(
        path: &Path,
        engine: EngineKind,
        engine_memory_bytes: u64,
        segment_bytes: u64,
    ) -> Result<Self> {
        let root = RealDisk::open(path)?;
        let lock = DirLock::acquire(path)?;
        let names = root.list()?;
        let open_engine =
            |opening| engine::open(engine, &path.join(ENGINE), engine_memory_bytes, opening);

        let (node_id, engine) = if names.iter().any(|name| name == IDENTITY) {
            (check_existing(path, engine, &names)?, open_engine(Opening::Existing)?)
        } else {
            check_unused(path, &names)?;
            let identity = Identity { node_id: root.random_u64()?.max(1), engine };
            // An earlier attempt's draft outlives its other leavings, in case this one stops too.
            for name in SUBDIRECTORIES {
                remove_tree(&path.join(name))?;
            }
            root.sync_dir()?;
            let draft = root.create(IDENTITY_DRAFT)?;
            draft.write_at(0, identity.encode().as_bytes())?;
            draft.sync()?;
            root.sync_dir()?;

            Wal::create(Arc::new(RealDisk::open(path.join(LOG))?), segment_bytes)?;
            let engine = open_engine(Opening::New)?;
            root.sync_dir()?;
            root.rename(IDENTITY_DRAFT, IDENTITY)?;
            (identity.node_id, engine)
        };
        root.sync_dir()?;

        let log = Arc::new(RealDisk::open(path.join(LOG))?);
        let spool = Arc::new(RealDisk::open(path.join(SPOOL))?);
        spool.list()?.iter().try_for_each(|name| spool.remove(name))?;
        Ok(Self { node_id, log, spool, engine, lock })
    }
}

/// Returns the node's id, if this release can open the directory with the engine `wanted`.
fn check_existing(path: &Path, wanted: EngineKind, names: &[String]) -> Result<u64> {
    let file = path.join(IDENTITY);
    let identity = Identity::decode(&file, &fs::read(&file).context("read", &file)?)?;
    if identity.engine != wanted {
        let path = path.display().to_string();
        return Err(Error::OtherEngine { path, found: identity.engine, wanted });
    }
    if !names.iter().any(|name| name == LOG) || list_dir(&path.join(LOG))?.is_empty() {
        return Err(Error::damaged(path.join(LOG).display(), "the log is missing"));
    }
    Ok(identity.node_id)
}

/// Checks that a directory without an identity is empty, or holds only an unfinished first start.
fn check_unused(path: &Path, names: &[String]) -> Result<()> {
    let has = |wanted| names.iter().any(|name| name == wanted);
    let unfinished = has(IDENTITY_DRAFT);
    if !unfinished && (path.join(LOG).join("manifest").exists() || has(ENGINE) && has(SPOOL)) {
        return Err(Error::damaged(path.join(IDENTITY).display(), "the identity file is missing"));
    }
    let is_expected = |name: &str| {
        name == LOST_AND_FOUND
            || unfinished && (name == IDENTITY_DRAFT || SUBDIRECTORIES.contains(&name))
    };
    match names.iter().find(|name| !is_expected(name)) {
        Some(entry) => {
            Err(Error::NotOurs { path: path.display().to_string(), entry: entry.clone() })
        }
        None => Ok(()),
    }
}

fn remove_tree(path: &Path) -> Result<()> {
    match fs::remove_dir_all(path) {
        Err(error) if error.kind() == std::io::ErrorKind::NotFound => Ok(()),
        removed => removed.context("remove", path),
    }
}
