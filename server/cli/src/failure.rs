//! How a command ends: its exit status and, if it failed, whether anything may have changed.

use std::fmt::Display;

use ringkeep_client::ErrorCode;
use serde::Serialize;

pub type Result<T> = std::result::Result<T, Failure>;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Exit {
    Done,
    /// Not found, a condition did not hold, or a lock was not obtained.
    No,
    Usage,
    Failed,
    /// What a shell would report of the command that `lock` runs.
    Command(u8),
}

impl Exit {
    pub fn done_if(yes: bool) -> Self {
        if yes { Self::Done } else { Self::No }
    }

    pub fn by_signal(signal: i32) -> Self {
        Self::Command(128 + signal as u8)
    }

    pub fn status(self) -> u8 {
        match self {
            Self::Done => 0,
            Self::No => 1,
            Self::Usage => 2,
            Self::Failed => 3,
            Self::Command(status) => status,
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Kind {
    /// The command line or a setting is wrong. Nothing was tried.
    Usage,
    /// Nothing changed.
    Refused,
    /// The write may or may not have taken effect, or may still.
    OutcomeUnknown,
    /// Anything else. The message says what was done.
    Failed,
}

/// Its fields are the JSON of an error.
#[derive(Debug, Serialize)]
pub struct Failure {
    pub kind: Kind,
    pub code: &'static str,
    pub message: String,
}

impl Failure {
    pub fn usage(message: impl Into<String>) -> Self {
        Self { kind: Kind::Usage, code: "usage", message: message.into() }
    }

    pub fn refused(code: &'static str, message: impl Into<String>) -> Self {
        Self { kind: Kind::Refused, code, message: message.into() }
    }

    pub fn unavailable(message: impl Into<String>) -> Self {
        Self::refused("unavailable", message)
    }

    pub fn other(message: impl Into<String>) -> Self {
        Self { kind: Kind::Failed, code: "other", message: message.into() }
    }

    /// Adds a line to the message.
    pub fn and(self, more: impl Display) -> Self {
        Self { message: format!("{}\n{more}", self.message), ..self }
    }

    pub fn exit(&self) -> Exit {
        if self.kind == Kind::Usage { Exit::Usage } else { Exit::Failed }
    }
}

impl From<ringkeep_client::Error> for Failure {
    fn from(error: ringkeep_client::Error) -> Self {
        let message = error.to_string();
        if error.is_outcome_unknown() {
            let message = format!("outcome unknown: {message}");
            return Self { kind: Kind::OutcomeUnknown, code: "outcome_unknown", message };
        }
        let code = match error.code() {
            ErrorCode::InvalidArgument => "invalid_argument",
            ErrorCode::LimitExceeded => "limit_exceeded",
            ErrorCode::NotAnInteger => "not_an_integer",
            ErrorCode::Overflow => "overflow",
            ErrorCode::Unavailable => "unavailable",
            ErrorCode::Busy => "busy",
            ErrorCode::WrongCluster => "wrong_cluster",
            ErrorCode::WrongKind => "wrong_kind",
            ErrorCode::NotAcquired => "not_acquired",
            ErrorCode::LockLost => "lock_lost",
            ErrorCode::LeaseEnded => "lease_ended",
            ErrorCode::NotHolder => "not_holder",
            ErrorCode::StaleToken => "stale_token",
            ErrorCode::SizeMismatch => "size_mismatch",
            ErrorCode::QueueFull => "queue_full",
            ErrorCode::NamespaceFull => "namespace_full",
            ErrorCode::UpgradeUnfinished => "upgrade_unfinished",
            ErrorCode::Unauthenticated => "unauthenticated",
            ErrorCode::PermissionDenied => "permission_denied",
            ErrorCode::Resync => "resync",
            _ => "other",
        };
        Self { kind: if error.is_refused() { Kind::Refused } else { Kind::Failed }, code, message }
    }
}

impl From<ringkeep_proto::v1::Error> for Failure {
    fn from(error: ringkeep_proto::v1::Error) -> Self {
        match error.code() {
            ringkeep_proto::v1::ErrorCode::UnsafeChange => {
                Self::refused("unsafe_change", error.message)
            }
            _ => ringkeep_client::Error::from(error).into(),
        }
    }
}
