//! Keeps `dev`'s directory and logs from the machine's other users.

use std::fs::{self, DirBuilder, File, Permissions};
use std::io;
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt, PermissionsExt};
use std::path::Path;

/// One that exists is made private too, unless it also holds something else, as `/tmp` does.
pub fn create_dir(dir: &Path) -> io::Result<()> {
    dir.parent().map_or(Ok(()), fs::create_dir_all)?;
    DirBuilder::new().recursive(true).mode(0o700).create(dir)?;
    let is_ours = |entry: io::Result<fs::DirEntry>| {
        let name = entry.map(|entry| entry.file_name()).unwrap_or_default();
        name.to_str().is_some_and(|name| name.starts_with("node-") || name.starts_with("dev."))
    };
    if fs::read_dir(dir)?.all(is_ours) { restrict(dir, 0o700) } else { Ok(()) }
}

pub fn append_to(path: &Path) -> io::Result<File> {
    let file = File::options().create(true).append(true).mode(0o600).open(path)?;
    restrict(path, 0o600).map(|()| file)
}

/// What belongs to another user, or is on a file system without modes, stays as it is.
fn restrict(path: &Path, mode: u32) -> io::Result<()> {
    use io::ErrorKind::{PermissionDenied, Unsupported};
    match fs::set_permissions(path, Permissions::from_mode(mode)) {
        Err(error) if matches!(error.kind(), PermissionDenied | Unsupported) => Ok(()),
        result => result,
    }
}
