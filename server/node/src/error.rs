use std::io;

use ringkeep_shard::Fault;

/// Why a node cannot start, or had to stop.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    #[error(transparent)]
    Storage(#[from] ringkeep_storage::Error),
    #[error("cannot listen on {address:?}: {cause}; {}", listen_remedy(cause))]
    Listen { address: String, cause: io::Error },
    /// The settings are unusable, or do not fit the data directory.
    #[error("{0}")]
    Settings(String),
    /// The data or the cluster needs a newer release.
    #[error("{0}")]
    Unreadable(String),
    #[error(
        "{damage}. The node has deleted nothing, and does not repair itself: {why}. If most \
         replicas are sound, start it again, or replace it: start it with an empty data directory, \
         and run `ringkeep cluster add` on its address. If they are not, keep every directory, and \
         restore a backup or see `ringkeep cluster recover --help`"
    )]
    Unrepaired { damage: String, why: String },
    #[error("the node cannot go on: {0}")]
    Internal(String),
}

impl Error {
    /// A newer format, a full disk and a disk that refuses are not damage.
    pub fn is_damage(&self) -> bool {
        matches!(self, Self::Storage(ringkeep_storage::Error::Damaged(_)))
    }

    pub(crate) fn damaged(what: impl Into<String>) -> Self {
        ringkeep_storage::Error::Damaged(what.into()).into()
    }
}

impl From<Fault> for Error {
    fn from(fault: Fault) -> Self {
        match fault {
            Fault::Malformed(what) => Self::damaged(what),
            Fault::NewerLevel(_) => Self::Unreadable(fault.to_string()),
            Fault::WouldBlock => Self::Internal(fault.to_string()),
            Fault::Storage(cause) => match cause.downcast() {
                Ok(storage) => Self::Storage(*storage),
                Err(other) => Self::Internal(other.to_string()),
            },
        }
    }
}

fn listen_remedy(cause: &io::Error) -> &'static str {
    match cause.kind() {
        io::ErrorKind::AddrInUse => "stop the process that uses the port, or choose another port",
        io::ErrorKind::PermissionDenied => "choose a port above 1023",
        _ => "give HOST:PORT with an address of this machine",
    }
}
