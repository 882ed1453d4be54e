//! The effects of Redis commands that a leader has run on its own state.
//!
//! They are logged as a transaction whose guards are what the commands read, with the reply. Between
//! running and applying, another write, a sweep or a new leader may change that state. The effects
//! are then *stale*: they change nothing, the retry table does not keep that, and the commands run again.
//!
//! So that a hot key takes many commands in one entry, a [`Speculation`] shows each the writes of
//! those before it. Such a key has no version yet to guard. The effects then name how many writes
//! they follow, and hold only if all of those have just taken effect, in the same entry.
//!
//! Forwarded commands that span shards commit by a decision instead, which brings their replies.

use bytes::Bytes;
use ringkeep_proto::internal::{UnitReply, UnitResponse};
use ringkeep_proto::v1::{
    Error, ErrorCode, Operation, Outcome, TxnRequest, TxnResponse, operation::Kind, outcome,
    put_request::Expiry,
};

use crate::kv::operations::Step;
use crate::kv::records::View;
use crate::{Fault, Limits, Shard, Table, UnitEffects, record_key};

/// The shard as it would be after some effects that are not logged yet.
pub struct Speculation<'a, T> {
    shard: &'a Shard,
    step: Step<'a, T>,
}

/// What stands between some reads and answering with them, without the log.
#[derive(Clone, Copy, Default, PartialEq)]
pub struct Doubts {
    /// They saw a write that is not logged yet.
    pub follows: bool,
    /// See [`crate::Read::ahead_of_log`].
    pub ahead_of_log: bool,
    /// A transaction may have changed a key already.
    pub is_pinned: bool,
}

impl Shard {
    pub fn speculate<'a, T: Table>(&'a self, table: &'a T, now_us: u64) -> Speculation<'a, T> {
        let view = View::new(&self.summary, &self.coordination, now_us);
        Speculation { shard: self, step: Step::new(view, table) }
    }

    /// Refuses for good a decision whose commands may have had another attempt, or have no room.
    pub(crate) fn screen_replies(
        &mut self,
        all: &[UnitReply],
        limits: &Limits,
    ) -> Result<(), Error> {
        for reply in all {
            let id = reply.id.unwrap_or_default();
            if self.retries.screen(&id, self.summary.time_us, limits).is_some()
                || self.retries.check_room(&id, &logged(&reply.body), limits).is_err()
            {
                return Err(Error::invalid("the shard cannot keep a forwarded command's reply"));
            }
        }
        Ok(())
    }

    pub(crate) fn keep_replies(&mut self, all: &[UnitReply]) {
        for reply in all {
            self.retries.record(&reply.id.unwrap_or_default(), logged(&reply.body));
        }
    }
}

impl<T: Table> Speculation<'_, T> {
    /// Answers a valid `Get` or `GetElements`.
    pub fn read(&mut self, read: &Operation) -> Result<Outcome, Fault> {
        self.step.view.met_pin |= self.shard.is_pinned(read);
        self.step.run(read)
    }

    /// Ends one unit's reads, and drops its guards of keys that earlier ones have written.
    pub fn conclude(&mut self, transaction: &mut TxnRequest) -> Doubts {
        let (Step { view, changes, .. }, guards) = (&mut self.step, transaction.guards.len());
        if !changes.is_empty() {
            transaction.guards.retain(|g| changes.get(&record_key(&g.namespace, &g.key)).is_none());
        }
        Doubts {
            follows: transaction.guards.len() < guards,
            ahead_of_log: std::mem::take(&mut view.ahead_of_log),
            is_pinned: std::mem::take(&mut view.met_pin),
        }
    }

    /// Makes a unit's writes. Returns false if applying them may come to something else, after which
    /// this must not be used: one has failed, or has a deadline that could pass meanwhile.
    pub fn write(&mut self, transaction: &TxnRequest) -> Result<bool, Fault> {
        for write in &transaction.success {
            let has_deadline = match &write.kind {
                Some(Kind::Put(put)) => matches!(put.expiry, Some(Expiry::DeadlineUs(_))),
                Some(Kind::SetTtl(set)) => set.deadline_us != 0,
                _ => false,
            };
            if has_deadline || self.step.run(write)?.error().is_some() {
                return Ok(false);
            }
        }
        (self.step.view.ahead_of_log, self.step.view.met_pin) = (false, false);
        Ok(true)
    }
}

impl UnitEffects {
    /// Whether a write with effects has found them stale.
    pub fn were_stale(outcome: &Outcome) -> bool {
        outcome.error().is_some_and(|error| error.code() == ErrorCode::OutOfOrder)
    }

    /// The unit's outcome, given that of its transaction.
    pub(crate) fn outcome(&self, of_transaction: Outcome) -> Outcome {
        match of_transaction.kind {
            Some(outcome::Kind::Error(_)) => of_transaction,
            Some(outcome::Kind::Txn(TxnResponse { succeeded: true, .. })) => logged(&self.reply),
            _ => stale().into(),
        }
    }
}

pub fn stale() -> Error {
    Error::new(ErrorCode::OutOfOrder, "what the command read has changed, so it must run again")
}

fn logged(reply: &[u8]) -> Outcome {
    // Copied, so that the retry table never keeps a log entry alive.
    UnitResponse { body: Bytes::copy_from_slice(reply), is_logged: true }.into()
}
