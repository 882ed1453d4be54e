//! The crate's errors. Each names what failed, why, and what the operator should do.

use std::{fmt::Display, io};

use crate::EngineKind;

pub type Result<T> = std::result::Result<T, Error>;

/// A storage failure. After any of them the node must stop: what reached the disk is unknown.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    #[error("cannot {action} {path:?}: {cause}; {}", remedy(cause))]
    Io { action: &'static str, path: String, cause: io::Error },

    #[error("stored data is damaged: {0}")]
    Damaged(String),

    #[error(
        "data directory {path:?} is in use by another process; stop that process or choose \
         another directory"
    )]
    InUse { path: String },

    #[error(
        "data directory {path:?} was made with the {found} engine, not {wanted}; start with \
         `--engine {found}` or choose an empty directory"
    )]
    OtherEngine { path: String, found: EngineKind, wanted: EngineKind },

    #[error(
        "{path:?} has format {found}, which is newer than this release's format {supported}; \
         upgrade this node"
    )]
    NewerFormat { path: String, found: u32, supported: u32 },

    #[error(
        "{path:?} is not a Ringkeep data directory and is not empty (it holds {entry:?}); choose \
         an empty or new directory"
    )]
    NotOurs { path: String, entry: String },

    /// Nothing was written, and the node can go on.
    #[error("the disk of {path:?} has too little free space for it; delete keys or free some")]
    NoRoom { path: String },

    /// The caller broke this crate's contract. Nothing was changed.
    #[error("invalid storage request: {0}")]
    Invalid(String),
}

impl Error {
    pub(crate) fn io(action: &'static str, path: impl Display, cause: io::Error) -> Self {
        Self::Io { action, path: path.to_string(), cause }
    }

    pub fn disk_full(path: impl Display) -> Self {
        Self::io("write", path, io::ErrorKind::StorageFull.into())
    }

    pub(crate) fn damaged(path: impl Display, what: impl Display) -> Self {
        Self::Damaged(format!("{:?}: {what}", path.to_string()))
    }
}

fn remedy(cause: &io::Error) -> &'static str {
    use io::ErrorKind::*;
    match cause.kind() {
        StorageFull | QuotaExceeded | FileTooLarge => {
            "the disk is full: free some space and restart the node"
        }
        PermissionDenied | ReadOnlyFilesystem => {
            "let this user read and write there, or choose another directory"
        }
        NotFound | NotADirectory | AlreadyExists => "check the path",
        _ => "check the disk and its free space, then restart the node",
    }
}

/// Names the action and the file in an I/O error.
pub(crate) trait IoContext<T> {
    fn context(self, action: &'static str, path: &std::path::Path) -> Result<T>;
}

impl<T> IoContext<T> for io::Result<T> {
    fn context(self, action: &'static str, path: &std::path::Path) -> Result<T> {
        self.map_err(|cause| Error::io(action, path.display(), cause))
    }
}
