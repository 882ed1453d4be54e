//! Moves a damaged node's files out of the way, within its directory, which may be a whole volume.
//!
//! After a crash at any step, the directory either still counts as damaged, and this is repeated,
//! or opens as the new node's.

use std::fs;
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use crate::data_dir::{DirLock, IDENTITY, IDENTITY_DRAFT, SUBDIRECTORIES, write_identity};
use crate::disk::{list_dir, remove_tree, unless_gone};
use crate::error::IoContext;
use crate::identity::Identity;
use crate::{Disk, EngineKind, RealDisk, Result};

pub(crate) const SET_ASIDE_PREFIX: &str = "set-aside-";

/// A former node's data directory, inside its successor's.
pub struct SetAside {
    pub path: PathBuf,
    pub since: SystemTime,
}

impl SetAside {
    /// Leaves `dir` to the new node `successor_id`. No file is deleted.
    pub fn make(
        dir: &Path,
        node_id: u64,
        successor_id: u64,
        engine: EngineKind,
    ) -> Result<PathBuf> {
        let root = RealDisk::open(dir)?;
        let _lock = DirLock::acquire(dir)?;
        let path = dir.join(format!("{SET_ASIDE_PREFIX}{node_id:016x}"));
        let aside = RealDisk::open(&path)?;
        let put_aside = |name: &str| {
            let from = dir.join(name);
            unless_gone(fs::rename(&from, path.join(name))).context("move", &from)?;
            aside.sync_dir().and_then(|()| root.sync_dir())
        };
        // Beside a draft and no identity, a start would delete them.
        SUBDIRECTORIES.into_iter().try_for_each(put_aside)?;
        let identity = Identity { format: 1, node_id: successor_id, engine };
        write_identity(&root, IDENTITY_DRAFT, identity)?;
        root.sync_dir()?;
        put_aside(IDENTITY)?;
        Ok(path)
    }

    pub fn list(dir: &Path) -> Result<Vec<Self>> {
        let names = if dir.is_dir() { list_dir(dir)? } else { Vec::new() };
        let describe = |name: String| {
            let path = dir.join(name);
            let since = fs::metadata(&path).and_then(|found| found.modified());
            Ok(Self { since: since.context("inspect", &path)?, path })
        };
        names.into_iter().filter(|name| name.starts_with(SET_ASIDE_PREFIX)).map(describe).collect()
    }

    /// Keeps the directory, as a record of the repair. Returns whether it held anything.
    pub fn empty(&self) -> Result<bool> {
        let names = list_dir(&self.path)?;
        names.iter().try_for_each(|name| remove_tree(&self.path.join(name)))?;
        Ok(!names.is_empty())
    }

    pub fn delete(&self) -> Result<()> {
        remove_tree(&self.path)
    }
}
