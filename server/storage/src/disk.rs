//! One flat directory of files, real or simulated.
//!
//! A file's bytes are durable only after its `sync`, and its name only after `sync_dir`. Until
//! then a power cut may keep any part of them, in any order.

use std::{
    fs::{self, File},
    io,
    os::unix::fs::{FileExt, MetadataExt},
    path::{Path, PathBuf},
};

use crate::{Result, error::IoContext};

/// The file system that a directory is on.
#[derive(Clone, Copy, Debug, Default)]
pub struct Volume {
    pub total_bytes: u64,
    /// What this user may still write.
    pub free_bytes: u64,
}

impl Volume {
    pub fn of(path: &Path) -> Result<Self> {
        let found = rustix::fs::statvfs(path).map_err(io::Error::from).context("measure", path)?;
        let bytes = |blocks: u64| blocks.saturating_mul(found.f_frsize);
        Ok(match found.f_blocks {
            // Some file systems, such as ramfs, have no size.
            0 => Self::UNLIMITED,
            blocks => Self { total_bytes: bytes(blocks), free_bytes: bytes(found.f_bavail) },
        })
    }

    pub const UNLIMITED: Self = Self { total_bytes: 1 << 50, free_bytes: 1 << 50 };
}

pub trait Disk: Send + Sync {
    /// The files' names, sorted.
    fn list(&self) -> Result<Vec<String>>;
    /// Makes an empty file, in place of any other of that name.
    fn create(&self, name: &str) -> Result<Box<dyn DiskFile>>;
    /// Opens an existing file to read and write.
    fn open(&self, name: &str) -> Result<Box<dyn DiskFile>>;
    /// Renames atomically, in place of any file named `to`.
    fn rename(&self, from: &str, to: &str) -> Result<()>;
    /// Removes a name. Open handles keep working.
    fn remove(&self, name: &str) -> Result<()>;
    /// Makes all earlier creations, renames and removals durable.
    fn sync_dir(&self) -> Result<()>;
    /// How messages refer to a file.
    fn path_of(&self, name: &str) -> String;
    /// A number that users cannot guess. It comes from the disk so that a simulation can seed it.
    fn random_u64(&self) -> Result<u64>;
    fn volume(&self) -> Result<Volume>;
    /// What the files take of the volume.
    fn file_bytes(&self) -> Result<u64>;
}

#[expect(clippy::len_without_is_empty)]
pub trait DiskFile: Send + Sync {
    /// Fills all of `buffer`; reading past the end is an error.
    fn read_at(&self, offset: u64, buffer: &mut [u8]) -> Result<()>;
    /// Writes all of `data`. A gap before `offset` reads as zeros.
    fn write_at(&self, offset: u64, data: &[u8]) -> Result<()>;
    fn len(&self) -> Result<u64>;
    /// Makes the bytes and length durable. After a failure, a later success proves nothing about
    /// earlier writes, even if they still read back.
    fn sync(&self) -> Result<()>;

    fn read_all(&self) -> Result<Vec<u8>> {
        let mut bytes = vec![0; self.len()? as usize];
        self.read_at(0, &mut bytes)?;
        Ok(bytes)
    }
}

/// A directory of the operating system.
pub struct RealDisk {
    dir: PathBuf,
}

impl RealDisk {
    /// Opens the directory, creating it durably if need be.
    pub fn open(path: impl AsRef<Path>) -> Result<Self> {
        create_dir(path.as_ref())?;
        Ok(Self::existing(path.as_ref()))
    }

    pub(crate) fn existing(path: &Path) -> Self {
        Self { dir: path.to_owned() }
    }
}

impl Disk for RealDisk {
    fn list(&self) -> Result<Vec<String>> {
        list_dir(&self.dir)
    }

    fn create(&self, name: &str) -> Result<Box<dyn DiskFile>> {
        let path = self.dir.join(name);
        // Unlinking rather than truncating leaves an open handle its bytes.
        unless_gone(fs::remove_file(&path)).context("replace", &path)?;
        let file = File::create_new(&path).context("create", &path)?;
        Ok(Box::new(RealFile { file, path }))
    }

    fn open(&self, name: &str) -> Result<Box<dyn DiskFile>> {
        let path = self.dir.join(name);
        let file = File::options().read(true).write(true).open(&path).context("open", &path)?;
        Ok(Box::new(RealFile { file, path }))
    }

    fn rename(&self, from: &str, to: &str) -> Result<()> {
        let from = self.dir.join(from);
        fs::rename(&from, self.dir.join(to)).context("rename", &from)
    }

    fn remove(&self, name: &str) -> Result<()> {
        let path = self.dir.join(name);
        fs::remove_file(&path).context("remove", &path)
    }

    fn sync_dir(&self) -> Result<()> {
        sync_path(&self.dir)
    }

    fn path_of(&self, name: &str) -> String {
        self.dir.join(name).display().to_string()
    }

    fn random_u64(&self) -> Result<u64> {
        getrandom::u64()
            .map_err(|error| io::Error::other(error.to_string()))
            .context("draw a random number for", &self.dir)
    }

    fn volume(&self) -> Result<Volume> {
        Volume::of(&self.dir)
    }

    fn file_bytes(&self) -> Result<u64> {
        tree_bytes(&self.dir)
    }
}

struct RealFile {
    file: File,
    path: PathBuf,
}

impl DiskFile for RealFile {
    fn read_at(&self, offset: u64, buffer: &mut [u8]) -> Result<()> {
        self.file.read_exact_at(buffer, offset).context("read", &self.path)
    }

    fn write_at(&self, offset: u64, data: &[u8]) -> Result<()> {
        self.file.write_all_at(data, offset).context("write", &self.path)
    }

    fn len(&self) -> Result<u64> {
        Ok(self.file.metadata().context("inspect", &self.path)?.len())
    }

    fn sync(&self) -> Result<()> {
        self.file.sync_data().context("sync", &self.path)
    }
}

/// The sorted names in a directory.
pub(crate) fn list_dir(dir: &Path) -> Result<Vec<String>> {
    let mut names = Vec::new();
    for entry in fs::read_dir(dir).context("list", dir)? {
        names.push(entry.context("list", dir)?.file_name().to_string_lossy().into_owned());
    }
    names.sort();
    Ok(names)
}

/// Syncs a file or a directory.
pub(crate) fn sync_path(path: &Path) -> Result<()> {
    File::open(path).and_then(|file| file.sync_all()).context("sync", path)
}

/// Creates a directory and its missing parents, each durably.
pub(crate) fn create_dir(path: &Path) -> Result<()> {
    let path = std::path::absolute(path).context("find", path)?;
    let missing = path.ancestors().take_while(|dir| !dir.exists()).count();
    fs::create_dir_all(&path).context("create the directory", &path)?;
    path.ancestors().skip(1).take(missing).try_for_each(sync_path)
}

/// What a file, or all below a directory, takes of its volume. Files may go meanwhile.
pub(crate) fn tree_bytes(path: &Path) -> Result<u64> {
    fn walk(path: &Path) -> io::Result<u64> {
        let metadata = fs::symlink_metadata(path)?;
        if !metadata.is_dir() {
            return Ok(metadata.blocks() * 512);
        }
        fs::read_dir(path)?.map(|entry| unless_gone(walk(&entry?.path()))).sum()
    }
    // With the slash, a link to a directory is followed.
    let path = if path.is_dir() { &path.join("") } else { path };
    unless_gone(walk(path)).context("measure", path)
}

/// Removes a file or a directory, if there is one.
pub(crate) fn remove_tree(path: &Path) -> Result<()> {
    let removed = if path.is_dir() { fs::remove_dir_all(path) } else { fs::remove_file(path) };
    unless_gone(removed).context("remove", path)
}

pub(crate) fn unless_gone<T: Default>(result: io::Result<T>) -> io::Result<T> {
    match result {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(T::default()),
        other => other,
    }
}
