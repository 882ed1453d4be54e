//! One write's way through a shard: the retry table, the pins, what carries it out, and the budget.

use bytes::Bytes;
use ringkeep_proto::v1::{
    DeletePrefixResponse, Error, ErrorCode, ForgetResponse, Operation, Outcome,
    RaiseRevisionResponse, WriteId, operation::Kind,
};

use crate::budget::namespaces;
use crate::cache::bloom;
use crate::format::layout::namespace_of;
use crate::format::refusals;
use crate::kv::changes::Changes;
use crate::kv::operations::Step;
use crate::kv::records::View;
use crate::kv::sweep::{self, MAX_TOMBSTONES};
use crate::txn::units;
use crate::{Fault, Limits, Shard, Table, UnitEffects, Write, record_key};

/// Past this, a command's remaining writes are refused as busy. Setting a TTL rewrites the value,
/// so a small command could otherwise fill any memory. Changing it changes what a log means.
const MAX_COMMAND_WRITTEN_BYTES: usize = 16 << 20;

/// The outer error is a replica's own. The inner one is every replica's, and has changed no key.
pub type Written = Result<Result<Outcome, Error>, Fault>;

impl Shard {
    pub(crate) fn write_once(
        &mut self,
        table: &mut impl Table,
        write: &Write,
        shard: u32,
        limits: &Limits,
    ) -> Result<Outcome, Fault> {
        let (Some(id), Some(operation @ Operation { kind: Some(_), .. })) =
            (&write.id, &write.operation)
        else {
            return Err(Fault::Malformed("a logged write lacks its id or operation"));
        };
        if operation.is_priority() && id.expires_at_us > self.summary.time_us {
            return match self.coordination.write(operation, &mut self.summary, shard, limits) {
                Some(outcome) => Ok(outcome),
                None => {
                    Ok(self.write(table, (id, operation), None, limits)?.unwrap_or_else(Into::into))
                }
            };
        }
        let may_outrun = self.may_outrun_transactions(operation);
        if may_outrun {
            table.await_disk()?;
        }
        let known = self.retries.screen(id, self.summary.time_us, limits).or_else(|| {
            let outcome = self.coordination.write(operation, &mut self.summary, shard, limits)?;
            Some(self.remember(id, outcome))
        });
        match known {
            Some(outcome) if may_outrun && outcome.error().is_none() => {
                return Ok(self.await_transactions(table, operation)?.map_or(outcome, Into::into));
            }
            Some(outcome) => return Ok(outcome),
            None => {}
        }
        if self.written_bytes >= MAX_COMMAND_WRITTEN_BYTES {
            let message = "the writes before this one rewrote large values; try again";
            return Ok(Error::new(ErrorCode::Busy, message).into());
        }
        let outcome = self
            .write(table, (id, operation), write.unit.as_ref(), limits)?
            .unwrap_or_else(Into::into);
        Ok(self.remember(id, outcome))
    }

    fn remember(&mut self, id: &WriteId, outcome: Outcome) -> Outcome {
        // After a passing refusal, the same write may still succeed.
        if outcome.error().is_none_or(|error| error.code().is_final()) {
            self.retries.record(id, refusals::stored(&self.summary, &outcome).into_owned());
            self.leave_line(id);
        }
        outcome
    }

    fn write(
        &mut self,
        table: &mut impl Table,
        (id, operation): (&WriteId, &Operation),
        unit: Option<&UnitEffects>,
        limits: &Limits,
    ) -> Written {
        if unit.is_some_and(|unit| unit.follows > self.effects_in_a_row) {
            return Ok(Err(units::stale()));
        }
        if let Err(refusal) = self.take_turn(id, operation) {
            return Ok(Err(refusal));
        }
        let user_id = operation.user_id;
        // Nothing evicts a filter, so it grows as a store does.
        let room_for_filters = || self.shortage.as_ref().map_or(Ok(()), |short| short.admit(false));
        let (summary, written_bytes) = (&mut self.summary, &mut self.written_bytes);
        match &operation.kind {
            Some(Kind::DeletePrefix(request)) => {
                let prefix = record_key(&request.namespace, &request.prefix).into();
                let deleted = self.delete_in_bulk(table, prefix, Bytes::new(), limits)?;
                Ok(deleted.map(|()| DeletePrefixResponse {}.into()))
            }
            Some(Kind::TakeTicket(request)) => self.take_ticket(table, request, limits),
            Some(Kind::Fill(request)) => self.fill(table, id, request),
            Some(Kind::Extend(request)) => Ok(Ok(self.extend(request).into())),
            Some(Kind::Hold(request)) => self.hold(table, request, limits),
            Some(Kind::ReleaseHold(request)) => self.release_hold(table, id, request, limits),
            Some(Kind::Invalidate(request)) => self.invalidate(table, request, limits),
            Some(Kind::StartBloomBuild(request)) => bloom::start_build(summary, table, request),
            Some(Kind::AddToBloom(request)) => {
                match self.retries.check_room(id, &bloom::largest_outcome(request), limits) {
                    Ok(()) => {
                        bloom::add(summary, table, request, room_for_filters(), written_bytes)
                    }
                    Err(full) => Ok(Err(full)),
                }
            }
            Some(Kind::FinishBloomBuild(request)) => bloom::finish_build(summary, table, request),
            Some(Kind::VouchForBloom(request)) => bloom::vouch(summary, table, request),
            Some(Kind::DeleteBloom(request)) => bloom::delete(summary, table, request),
            Some(Kind::LoadBloom(request)) => match room_for_filters() {
                Ok(()) => bloom::load(table, request, written_bytes),
                Err(refusal) => Ok(Err(refusal)),
            },
            Some(Kind::RaiseRevision(request)) => {
                summary.revision = summary.revision.max(request.revision);
                Ok(Ok(RaiseRevisionResponse {}.into()))
            }
            Some(Kind::SetNamespace(request)) => Ok(namespaces::set(summary, request)),
            Some(Kind::SetShare(request)) => Ok(Ok(namespaces::set_share(summary, request).into())),
            Some(Kind::Prepare(request)) => self.prepare(table, (id, operation), request, limits),
            Some(Kind::Decide(request)) => self.decide(table, (id, operation), request, limits),
            Some(Kind::Finish(r)) => self.finish(table, (user_id, r.attempt), r.verdict()),
            Some(Kind::Inquire(r)) => {
                Ok(Ok(self.inquire((user_id, r.attempt), r.deadline_us).into()))
            }
            Some(Kind::Forget(request)) => {
                self.coordination.attempts.forget((user_id, request.attempt));
                Ok(Ok(ForgetResponse {}.into()))
            }
            Some(Kind::Cut(request)) => Ok(self.cut(request)),
            _ => {
                let mut step = self.step(table);
                let outcome = step.run(operation)?;
                let outcome = match unit {
                    Some(unit) => unit.outcome(outcome),
                    None => outcome,
                };
                let Step { changes, view, .. } = step;
                if view.met_pin {
                    return Ok(Err(self.wait(id, operation)));
                }
                if outcome.error().is_some() {
                    return Ok(Ok(outcome));
                }
                Ok((self.retries.check_room(id, &outcome, limits))
                    .and_then(|()| self.check_tombstones(&changes, limits))
                    .and_then(|()| self.admit_and_commit(table, id, changes))
                    .inspect(|()| self.effects_in_a_row += u32::from(unit.is_some()))
                    .map(|()| outcome))
            }
        }
    }

    pub(crate) fn step<'a, T: Table>(&'a self, table: &'a T) -> Step<'a, T> {
        Step::new(View::new(&self.summary, &self.coordination, 0), table)
    }

    pub(crate) fn check_tombstones(&self, changes: &Changes, limits: &Limits) -> Result<(), Error> {
        if changes.cleared.is_empty() {
            return Ok(());
        }
        let others = self.summary.tombstones.iter().filter(|old| !changes.has_cleared(&old.prefix));
        let needed =
            changes.cleared.iter().filter(|p| self.summary.size_of(namespace_of(p)).keys > 0);
        match (others.count(), needed.count()) {
            (_, needed) if needed > MAX_TOMBSTONES as usize => {
                let message = format!(
                    "a transaction deletes at most {MAX_TOMBSTONES} prefixes on a shard; split it"
                );
                Err(Error::new(ErrorCode::LimitExceeded, message))
            }
            (others, needed) if others > 0 && others + needed > limits.tombstones as usize => {
                Err(sweep::still_sweeping())
            }
            _ => Ok(()),
        }
    }

    pub(crate) fn admit(&mut self, name: &str, bytes: i64, id: &WriteId) -> Result<(), Error> {
        if let Some(shortage) = self.shortage.as_ref().filter(|_| bytes > 0) {
            shortage.admit(self.summary.is_cache(name))?;
        }
        let reserved = || self.coordination.attempts.reserved_bytes(name);
        namespaces::admit(&mut self.summary, name, (bytes, reserved), id)
    }

    /// Commits, unless a namespace or a disk has no room.
    pub(crate) fn admit_and_commit(
        &mut self,
        table: &mut impl Table,
        id: &WriteId,
        changes: Changes,
    ) -> Result<(), Error> {
        if self.shortage.is_some() || namespaces::may_refuse(&self.summary) {
            changes.growth().try_for_each(|(name, bytes)| self.admit(name, bytes, id))?;
        }
        self.commit(table, changes);
        Ok(())
    }

    pub(crate) fn commit(&mut self, table: &mut impl Table, changes: Changes) {
        if !changes.is_empty() {
            let revision = self.summary.take_revision();
            self.commit_at(revision, table, changes);
        }
    }

    pub(crate) fn commit_at(&mut self, revision: u64, table: &mut impl Table, changes: Changes) {
        self.written_bytes += changes.written_bytes;
        let Self { summary, coordination, history, .. } = self;
        changes.commit(revision, summary, (coordination, history), table);
    }
}
