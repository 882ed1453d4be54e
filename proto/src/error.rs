//! What each error code says about a write, and how it travels as a gRPC status.

use std::fmt;

use tonic::{Code, Status, metadata::MetadataValue};

use crate::v1::{Error, ErrorCode, Outcome, outcome};

/// The trailer in which a failed unary call names its [`ErrorCode`].
pub const ERROR_TRAILER: &str = "ringkeep-error";

impl ErrorCode {
    /// No attempt of this write took effect, and none will.
    pub fn is_final(self) -> bool {
        use ErrorCode::*;
        matches!(self, InvalidArgument | LimitExceeded | CrossShard | NotAnInteger | Overflow)
            || matches!(
                self,
                LeaseEnded
                    | NotHolder
                    | StaleToken
                    | SizeMismatch
                    | QueueFull
                    | Resync
                    | NamespaceFull
                    | UnsafeChange
                    | WrongKind
                    | Conflict
                    | UpgradeUnfinished
            )
            || self.is_denial()
    }

    /// The node refused the caller, so the shard never saw this attempt.
    pub fn is_denial(self) -> bool {
        matches!(self, Self::Unauthenticated | Self::PermissionDenied)
    }

    /// This attempt may have taken effect.
    pub fn is_ambiguous(self) -> bool {
        matches!(self, Self::OutcomeUnknown | Self::Unspecified)
    }
}

impl Error {
    pub fn stopping() -> Self {
        Self::new(ErrorCode::Unavailable, "this node is stopping; use another")
    }

    pub fn new(code: ErrorCode, message: impl Into<String>) -> Self {
        Self { code: code.into(), message: message.into(), leader_node_id: 0 }
    }

    pub fn invalid(message: impl Into<String>) -> Self {
        Self::new(ErrorCode::InvalidArgument, message)
    }

    /// The error that a node sent, or `None` if the call failed on the way.
    pub fn from_status(status: &Status) -> Option<Self> {
        let name = status.metadata().get(ERROR_TRAILER)?.to_str().ok()?;
        Some(Self::new(ErrorCode::from_str_name(name)?, status.message()))
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.message)
    }
}

impl std::error::Error for Error {}

impl From<Error> for Status {
    fn from(error: Error) -> Self {
        use ErrorCode::*;
        let code = error.code();
        let grpc = match code {
            InvalidArgument | LimitExceeded | CrossShard => Code::InvalidArgument,
            NotAnInteger | WrongNode | LeaseEnded | NotHolder | StaleToken | SizeMismatch
            | UnsafeChange | WrongKind | UpgradeUnfinished => Code::FailedPrecondition,
            Unauthenticated => Code::Unauthenticated,
            PermissionDenied => Code::PermissionDenied,
            Overflow | Resync => Code::OutOfRange,
            Unavailable | NotLeader => Code::Unavailable,
            Busy | QueueFull | NamespaceFull => Code::ResourceExhausted,
            StaleWriteId | OutOfOrder | Conflict | Pinned => Code::Aborted,
            OutcomeUnknown | Unspecified => Code::Unknown,
        };
        let mut status = Status::new(grpc, error.message);
        status.metadata_mut().insert(ERROR_TRAILER, MetadataValue::from_static(code.as_str_name()));
        status
    }
}

impl From<Error> for Outcome {
    fn from(error: Error) -> Self {
        outcome::Kind::Error(error).into()
    }
}

impl Outcome {
    pub fn error(&self) -> Option<&Error> {
        match &self.kind {
            Some(outcome::Kind::Error(error)) => Some(error),
            _ => None,
        }
    }
}
