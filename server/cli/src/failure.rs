//! How a command ends: its exit status and, if it failed, whether anything may have changed.

use std::fmt::Display;

use ringkeep_client::ErrorCode;
use serde::Serialize;

pub type Result<T> = std::result::Result<T, Failure>;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Exit {
    Done = 0,
    /// Not found, or a condition did not hold.
    No = 1,
    Usage = 2,
    Failed = 3,
}

impl Exit {
    pub fn done_if(yes: bool) -> Self {
        if yes { Self::Done } else { Self::No }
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
            _ => "other",
        };
        Self::refused(code, message)
    }
}

impl From<ringkeep_proto::v1::Error> for Failure {
    fn from(error: ringkeep_proto::v1::Error) -> Self {
        ringkeep_client::Error::from(error).into()
    }
}
