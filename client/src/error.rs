//! The one error type, which says whether a failed write may have changed anything.

use std::fmt;

use ringkeep_proto::v1;

use crate::{Loss, Record};

/// The result of a Ringkeep call.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why a call failed. Every code but [`OutcomeUnknown`](Self::OutcomeUnknown) and
/// [`LockLost`](Self::LockLost) is a refusal.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum ErrorCode {
    /// The operation's condition did not hold.
    ConditionFailed,
    /// The key whose TTL was to be read or changed is absent.
    NotFound,
    /// The request is malformed.
    InvalidArgument,
    /// The request, or its response, is past a limit.
    LimitExceeded,
    /// The key holds a collection, such as a hash, and the operation is for plain values.
    WrongKind,
    /// An increment found a value that is not a counter.
    NotAnInteger,
    /// An increment would leave the range of `i64`.
    Overflow,
    /// Others held the lock for the whole wait.
    NotAcquired,
    /// The lock was lost before its work was done. What the work had done by then stands.
    LockLost,
    /// The lease has ended, and what it held is gone.
    LeaseEnded,
    /// The lock is not held by whoever tried to release it.
    NotHolder,
    /// The write's fence names a lock that is not held with its token, or a Bloom filter's build
    /// has ended.
    StaleToken,
    /// The name is in use as a semaphore of another size, or as a lock.
    SizeMismatch,
    /// The lock has as many waiters as it can have.
    QueueFull,
    /// The changes that a watch needs are no longer kept.
    Resync,
    /// The write would take a store namespace past its budget, or a node's disk has no room for it.
    NamespaceFull,
    /// The call needs a feature that the cluster has only once every node runs the new release.
    UpgradeUnfinished,
    /// The nodes need credentials, and got none or wrong ones.
    Unauthenticated,
    /// The user lacks the right.
    PermissionDenied,
    /// No node could be reached in time, or the shard has no leader. A later call may succeed.
    Unavailable,
    /// The cluster or this client was overloaded until the deadline. A later call may succeed.
    Busy,
    /// The endpoints are not all in the same cluster, or not in the expected one.
    WrongCluster,
    /// A cache's loader, or the wait for another's, outlasted the cache's timeout.
    TimedOut,
    /// The write may or may not have taken effect, or may still.
    OutcomeUnknown,
}

/// A failed call. Its text names the cause and the remedy.
#[derive(Clone, Debug)]
pub struct Error {
    code: ErrorCode,
    message: String,
    current: Option<Box<Record>>,
}

impl Error {
    pub(crate) fn new(code: ErrorCode, message: impl Into<String>) -> Self {
        Self { code, message: message.into(), current: None }
    }

    pub(crate) fn condition_failed(current: Option<Record>) -> Self {
        let message = "the condition did not hold, so nothing changed";
        Self { current: current.map(Box::new), ..Self::new(ErrorCode::ConditionFailed, message) }
    }

    pub(crate) fn lock_lost(loss: Loss) -> Self {
        let message = format!("the lock was lost: {loss}; another holder may have it now");
        Self::new(ErrorCode::LockLost, message)
    }

    pub(crate) fn not_found() -> Self {
        Self::new(ErrorCode::NotFound, "the key does not exist, or has expired")
    }

    /// The kind of failure.
    pub fn code(&self) -> ErrorCode {
        self.code
    }

    /// The call changed nothing, and never will. Every failed read is a refusal.
    pub fn is_refused(&self) -> bool {
        !self.is_outcome_unknown() && self.code != ErrorCode::LockLost
    }

    /// The write may or may not have taken effect, or may still. Calling again is a new write.
    pub fn is_outcome_unknown(&self) -> bool {
        self.code == ErrorCode::OutcomeUnknown
    }

    /// The operation's condition did not hold.
    pub fn is_condition_failed(&self) -> bool {
        self.code == ErrorCode::ConditionFailed
    }

    /// The record that failed a condition, if there is one and the write asked for
    /// `return_previous`.
    pub fn current(&self) -> Option<&Record> {
        self.current.as_deref()
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.message)
    }
}

impl std::error::Error for Error {}

impl From<v1::Error> for Error {
    fn from(error: v1::Error) -> Self {
        use v1::ErrorCode as Wire;
        let code = match error.code() {
            Wire::UpgradeUnfinished => ErrorCode::UpgradeUnfinished,
            Wire::InvalidArgument | Wire::CrossShard | Wire::UnsafeChange => {
                ErrorCode::InvalidArgument
            }
            Wire::LimitExceeded => ErrorCode::LimitExceeded,
            Wire::WrongKind => ErrorCode::WrongKind,
            Wire::NotAnInteger => ErrorCode::NotAnInteger,
            Wire::Overflow => ErrorCode::Overflow,
            Wire::LeaseEnded => ErrorCode::LeaseEnded,
            Wire::NotHolder => ErrorCode::NotHolder,
            Wire::StaleToken => ErrorCode::StaleToken,
            Wire::SizeMismatch => ErrorCode::SizeMismatch,
            Wire::QueueFull => ErrorCode::QueueFull,
            Wire::Resync => ErrorCode::Resync,
            Wire::NamespaceFull => ErrorCode::NamespaceFull,
            Wire::Unauthenticated => ErrorCode::Unauthenticated,
            Wire::PermissionDenied => ErrorCode::PermissionDenied,
            Wire::Busy | Wire::Conflict | Wire::Pinned => ErrorCode::Busy,
            Wire::WrongNode => ErrorCode::WrongCluster,
            Wire::Unavailable | Wire::NotLeader | Wire::StaleWriteId | Wire::OutOfOrder => {
                ErrorCode::Unavailable
            }
            Wire::OutcomeUnknown | Wire::Unspecified => ErrorCode::OutcomeUnknown,
        };
        Self::new(code, error.message)
    }
}
