//! Replaces a file all at once, so that a crash or an error leaves the old one whole.

use std::fs::{self, File, Permissions};
use std::io;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use tempfile::NamedTempFile;

pub const STAGED_PREFIX: &str = ".ringkeep-";

/// A file that takes another's place all at once, or is removed when dropped.
pub struct StagedFile {
    pub file: NamedTempFile,
    directory: PathBuf,
    destination: PathBuf,
}

impl StagedFile {
    /// A link is followed. Only the owner can read the file, from its creation on, whoever could
    /// read the one that it replaces.
    pub fn beside(path: &Path) -> io::Result<Self> {
        let destination = fs::canonicalize(path).or_else(|_| std::path::absolute(path))?;
        let directory = destination.parent().unwrap_or(&destination).to_owned();
        // Its error, unlike the next one's, does not name a file that the user has never heard of.
        File::open(&directory)?;
        let file = tempfile::Builder::new()
            .prefix(STAGED_PREFIX)
            .permissions(Permissions::from_mode(0o600))
            .tempfile_in(&directory)?;
        Ok(Self { file, directory, destination })
    }

    pub fn publish(self) -> io::Result<()> {
        self.file.as_file().sync_all()?;
        self.file.persist(&self.destination)?;
        File::open(&self.directory)?.sync_all()
    }
}
