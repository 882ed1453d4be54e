//! A node's data directory: its lock, identity, log, spool and engine.
//!
//! The identity file appears last and atomically, so a directory that has one is complete, and
//! anything missing from it is damage. A directory that is refused is left as it was.
//!
//! A new directory has format 1, since the node may join a cluster of an older release. It keeps
//! that until its [`Migration`] is run.

use std::{
    fs::{self, File, TryLockError},
    os::unix::fs::PermissionsExt,
    path::{Path, PathBuf},
    sync::Arc,
};

use crate::{
    Disk, Engine, EngineKind, Error, Log, RealDisk, Result,
    disk::{list_dir, remove_tree, unless_gone},
    engine::{self, Opening},
    error::IoContext,
    identity::{FORMAT, Identity},
    members::{MEMBERS, MEMBERS_DRAFT},
    set_aside::SET_ASIDE_PREFIX,
};

pub(crate) const IDENTITY: &str = "identity";
/// Made before anything else and renamed to `IDENTITY` last. While it exists, the directory holds
/// only an unfinished first start, and what a former node has set aside.
pub(crate) const IDENTITY_DRAFT: &str = "identity.new";
/// Takes the place of `IDENTITY` in a migration.
const IDENTITY_NEXT: &str = "identity.next";
const LOG: &str = "log";
const ENGINE: &str = "engine";
const SPOOL: &str = "spool";
pub(crate) const SUBDIRECTORIES: [&str; 3] = [LOG, ENGINE, SPOOL];
/// A file system's own, at the root of a volume.
const LOST_AND_FOUND: &str = "lost+found";

pub struct DataDir {
    /// Random and nonzero; drawn when the directory is first used.
    pub node_id: u64,
    /// Holds a log, ready for [`Log::open`].
    pub log: Arc<dyn Disk>,
    /// For snapshots and backups in transit. It is emptied at each start.
    pub spool: Arc<dyn Disk>,
    pub engine: Arc<dyn Engine>,
    /// Keep it for as long as any of the others is in use.
    pub lock: DirLock,
    /// Set if the directory is of an older format.
    pub migration: Option<Migration>,
}

/// Raises a directory to this release's format, which older releases refuse.
pub struct Migration {
    path: PathBuf,
    identity: Identity,
    engine: Arc<dyn Engine>,
}

impl Migration {
    /// One rename makes it, so a crash leaves either format whole. The engine changes its files only
    /// afterwards, as it goes.
    pub fn run(self) -> Result<()> {
        let root = RealDisk::open(&self.path)?;
        write_identity(&root, IDENTITY_NEXT, Identity { format: FORMAT, ..self.identity })?;
        root.rename(IDENTITY_NEXT, IDENTITY)?;
        root.sync_dir()?;
        self.engine.allow_latest_format();
        Ok(())
    }
}

pub(crate) fn write_identity(root: &RealDisk, name: &str, identity: Identity) -> Result<()> {
    let file = root.create(name)?;
    file.write_at(0, identity.encode().as_bytes())?;
    file.sync()
}

/// Keeps other processes out of a data directory until it is dropped or its process ends.
#[derive(Debug)]
pub struct DirLock {
    _dir: File,
}

impl DirLock {
    /// Locks the directory itself: that needs no file in a directory that may not be ours.
    pub(crate) fn acquire(path: &Path) -> Result<Self> {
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

        let (identity, engine) = if names.iter().any(|name| name == IDENTITY) {
            (check_existing(path, engine, &names)?, open_engine(Opening::Existing)?)
        } else {
            check_unused(path, &names)?;
            // A draft may name the id that the cluster expects of this node.
            let drafted = Identity::read(&path.join(IDENTITY_DRAFT)).ok();
            let node_id = drafted.map_or(root.random_u64()?.max(1), |draft| draft.node_id);
            let identity = Identity { format: 1, node_id, engine };
            // An earlier attempt's draft outlives its other leavings, in case this one stops too.
            for name in SUBDIRECTORIES {
                remove_tree(&path.join(name))?;
            }
            root.sync_dir()?;
            match drafted == Some(identity) {
                true => root.open(IDENTITY_DRAFT)?.sync()?,
                false => write_identity(&root, IDENTITY_DRAFT, identity)?,
            }
            root.sync_dir()?;

            Log::create(Arc::new(RealDisk::open(path.join(LOG))?), segment_bytes)?;
            let engine = open_engine(Opening::New)?;
            root.sync_dir()?;
            root.rename(IDENTITY_DRAFT, IDENTITY)?;
            (identity, engine)
        };
        root.sync_dir()?;

        let log = Arc::new(RealDisk::open(path.join(LOG))?);
        let spool = Arc::new(RealDisk::open(path.join(SPOOL))?);
        spool.list()?.iter().try_for_each(|name| spool.remove(name))?;
        make_private(path)?;
        let is_older = identity.format < FORMAT;
        if !is_older {
            engine.allow_latest_format();
        }
        let migration =
            is_older.then(|| Migration { path: path.into(), identity, engine: engine.clone() });
        Ok(Self { node_id: identity.node_id, log, spool, engine, lock, migration })
    }

    /// The node id and the engine that a directory's identity file names.
    pub fn identify(path: &Path) -> Result<(u64, EngineKind)> {
        Identity::read(&path.join(IDENTITY)).map(|identity| (identity.node_id, identity.engine))
    }

    pub fn has_identity(path: &Path) -> bool {
        !matches!(path.join(IDENTITY).try_exists(), Ok(false))
    }
}

/// Returns the identity, if this release can open the directory with the engine `wanted`.
fn check_existing(path: &Path, wanted: EngineKind, names: &[String]) -> Result<Identity> {
    let identity = Identity::read(&path.join(IDENTITY))?;
    if identity.engine != wanted {
        let path = path.display().to_string();
        return Err(Error::OtherEngine { path, found: identity.engine, wanted });
    }
    if !names.iter().any(|name| name == LOG) || list_dir(&path.join(LOG))?.is_empty() {
        return Err(Error::damaged(path.join(LOG).display(), "the log is missing"));
    }
    Ok(identity)
}

/// Checks that a directory without an identity is empty, or holds only an unfinished first start.
fn check_unused(path: &Path, names: &[String]) -> Result<()> {
    let has = |wanted| names.iter().any(|name| name == wanted);
    let unfinished = has(IDENTITY_DRAFT);
    let has_set_aside = names.iter().any(|name| name.starts_with(SET_ASIDE_PREFIX));
    let has_been_used = path.join(LOG).join("manifest").exists()
        || has(ENGINE) && has(SPOOL)
        || has(MEMBERS) && has_set_aside;
    if !unfinished && has_been_used {
        return Err(Error::damaged(path.join(IDENTITY).display(), "the identity file is missing"));
    }
    let is_expected = |name: &str| {
        [LOST_AND_FOUND, MEMBERS, MEMBERS_DRAFT].contains(&name)
            || name.starts_with(SET_ASIDE_PREFIX)
            || unfinished && (name == IDENTITY_DRAFT || SUBDIRECTORIES.contains(&name))
    };
    match names.iter().find(|name| !is_expected(name)) {
        Some(entry) => {
            Err(Error::NotOurs { path: path.display().to_string(), entry: entry.clone() })
        }
        None => Ok(()),
    }
}

/// The files hold every value, and the users' password hashes.
fn make_private(root: &Path) -> Result<()> {
    for path in [IDENTITY].into_iter().chain(SUBDIRECTORIES).map(|name| root.join(name)) {
        close_to_others(&path, true).context("restrict access to", &path)?;
    }
    match close_to_others(root, false) {
        // A volume's root may be another user's. All that is ours in it is closed.
        Err(error) if error.kind() == std::io::ErrorKind::PermissionDenied => Ok(()),
        closed => closed.context("restrict access to", root),
    }
}

/// A directory comes after its contents, so one that is closed need not be searched again.
fn close_to_others(path: &Path, with_contents: bool) -> std::io::Result<()> {
    let metadata = fs::metadata(path)?;
    let mode = metadata.permissions().mode();
    if mode & 0o077 == 0 {
        return Ok(());
    }
    if with_contents && metadata.is_dir() {
        for entry in fs::read_dir(path)? {
            // The engine is open, and may be removing files.
            unless_gone(close_to_others(&entry?.path(), true))?;
        }
    }
    fs::set_permissions(path, fs::Permissions::from_mode(mode & !0o077))
}
