//! One unfinished call, and its attempts.

use std::time::Duration;

use prost::Message;
use ringkeep_proto::v1::{Consistency, Error, Operation, WriteId};
use smallvec::SmallVec;

use super::{Patience, Submission};

pub(super) enum Kind {
    LocalRead,
    LinearizableRead,
    /// A write whose id the router makes.
    Write {
        sequence: u64,
        ordered_in: Option<u64>,
        expires_at_us: u64,
    },
    /// A write that brought its own id.
    CallersWrite(WriteId),
}

impl Kind {
    pub fn of(submission: &Submission, begin_write: impl FnOnce(Option<u64>) -> u64) -> Self {
        match (submission.operation.read_consistency(), submission.write_id) {
            (Some(Consistency::Local), _) => Self::LocalRead,
            (Some(Consistency::Linearizable), _) => Self::LinearizableRead,
            (None, Some(id)) => Self::CallersWrite(id),
            (None, None) => {
                let ordered_in = submission.ordered_in;
                Self::Write { sequence: begin_write(ordered_in), ordered_in, expires_at_us: 0 }
            }
        }
    }
}

/// A call that was sent and not yet answered.
pub(super) struct Attempt {
    pub id: u64,
    pub node: u64,
    pub sent_at: Duration,
}

pub(super) struct Call<T> {
    pub token: T,
    pub operation: Operation,
    pub bytes: usize,
    /// With those that stand for its [work](crate::work).
    pub work_bytes: usize,
    pub kind: Kind,
    pub shard: usize,
    pub submitted_at: Duration,
    pub deadline: Duration,
    pub patience: Option<Patience>,
    /// As the last check found it.
    pub is_stalled: bool,
    /// Orders calls by submission. Ids below it belong to an earlier call in the same slot.
    pub serial: u64,
    /// At most one for each node.
    pub attempts: SmallVec<[Attempt; 1]>,
    /// The id of the latest attempt, answered or not.
    pub last_id: u64,
    /// Attempts that ended without saying whether they took effect.
    pub ambiguous_attempts: u32,
    /// Attempts that a live node never answered.
    pub overdue_attempts: u32,
    /// Attempts that were answered with something other than a result.
    pub setbacks: u32,
    pub last_setback: Option<Box<Setback>>,
    /// Whether the call is in one of its shard's queues.
    pub queued: bool,
    pub not_before: Duration,
}

pub(super) struct Setback {
    pub id: u64,
    pub node: u64,
    pub error: Error,
}

impl<T> Call<T> {
    pub fn new(now: Duration, submission: Submission, kind: Kind, serial: u64, token: T) -> Self {
        let bytes = submission.operation.encoded_len();
        Self {
            token,
            bytes,
            work_bytes: bytes + crate::work::extra_bytes(&submission.operation),
            operation: submission.operation,
            kind,
            shard: submission.shard as usize,
            submitted_at: now,
            deadline: submission.deadline,
            patience: submission.patience,
            is_stalled: false,
            serial,
            attempts: SmallVec::new(),
            last_id: 0,
            ambiguous_attempts: 0,
            overdue_attempts: 0,
            setbacks: 0,
            last_setback: None,
            queued: false,
            not_before: Duration::ZERO,
        }
    }

    pub fn is_write(&self) -> bool {
        matches!(self.kind, Kind::Write { .. } | Kind::CallersWrite(_))
    }

    /// Whether this is a write that may have taken effect, or still may.
    pub fn may_have_applied(&self) -> bool {
        self.is_write() && (self.ambiguous_attempts > 0 || !self.attempts.is_empty())
    }

    /// The position in `attempts` of the one at this node.
    pub fn attempt_at(&self, node: u64) -> Option<usize> {
        self.attempts.iter().position(|attempt| attempt.node == node)
    }
}
