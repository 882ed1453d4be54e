//! One write's way through a shard: the retry table, what carries it out, and the budget.

use bytes::Bytes;
use ringkeep_proto::v1::{
    DeletePrefixResponse, Error, ErrorCode, Operation, Outcome, RaiseRevisionResponse, WriteId,
    operation::Kind,
};

use crate::operations::{Changes, Step};
use crate::{Fault, Limits, Shard, Table, Write, bloom, namespaces, record_key};

/// Past this, a command's remaining writes are refused as busy. Setting a TTL rewrites the value,
/// so a small command could otherwise fill any memory. Changing it changes what a log means.
const MAX_COMMAND_WRITTEN_BYTES: usize = 16 << 20;

/// The outer error is a replica's own. The inner one is every replica's, and has changed nothing.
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
        if operation.is_upkeep() && id.expires_at_us > self.summary.time_us {
            return match self.coordination.write(operation, &mut self.summary, shard, limits) {
                Some(outcome) => Ok(outcome),
                None => Ok(self.write(table, id, operation, limits)?.unwrap_or_else(Into::into)),
            };
        }
        if let Some(outcome) = self.retries.screen(id, self.summary.time_us, limits) {
            return Ok(outcome);
        }
        if let Some(outcome) = self.coordination.write(operation, &mut self.summary, shard, limits)
        {
            self.retries.record(id, outcome.clone());
            return Ok(outcome);
        }
        if self.written_bytes >= MAX_COMMAND_WRITTEN_BYTES {
            let message = "the writes before this one rewrote large values; try again";
            return Ok(Error::new(ErrorCode::Busy, message).into());
        }
        let outcome = self.write(table, id, operation, limits)?.unwrap_or_else(Into::into);
        // After a passing refusal, the same write may still succeed.
        if outcome.error().is_none_or(|error| error.code().is_final()) {
            self.retries.record(id, outcome.clone());
        }
        Ok(outcome)
    }

    fn write(
        &mut self,
        table: &mut impl Table,
        id: &WriteId,
        operation: &Operation,
        limits: &Limits,
    ) -> Written {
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
            Some(Kind::AddToBloom(request)) => bloom::add(summary, table, request, written_bytes),
            Some(Kind::FinishBloomBuild(request)) => bloom::finish_build(summary, table, request),
            Some(Kind::DeleteBloom(request)) => bloom::delete(summary, table, request),
            Some(Kind::LoadBloom(request)) => bloom::load(table, request, written_bytes),
            Some(Kind::RaiseRevision(request)) => {
                summary.revision = summary.revision.max(request.revision);
                Ok(Ok(RaiseRevisionResponse {}.into()))
            }
            Some(Kind::SetNamespace(request)) => Ok(namespaces::set(summary, request)),
            Some(Kind::SetShare(request)) => Ok(Ok(namespaces::set_share(summary, request).into())),
            _ => {
                let mut step = self.step(table);
                let outcome = step.run(operation)?;
                if outcome.error().is_some() {
                    return Ok(Ok(outcome));
                }
                let changes = step.into_changes();
                let room = self.retries.check_room(id, &outcome, limits);
                Ok(room.and_then(|()| self.admit_and_commit(table, id, changes)).map(|()| outcome))
            }
        }
    }

    pub(crate) fn step<'a, T: Table>(&'a self, table: &'a T) -> Step<'a, T> {
        Step::new(&self.summary, &self.coordination, table, self.summary.time_us)
    }

    /// Commits, unless a namespace has no room.
    pub(crate) fn admit_and_commit(
        &mut self,
        table: &mut impl Table,
        id: &WriteId,
        changes: Changes,
    ) -> Result<(), Error> {
        for (name, bytes) in changes.growth() {
            namespaces::admit(&mut self.summary, name, bytes, id)?;
        }
        self.commit(table, changes);
        Ok(())
    }

    pub(crate) fn commit(&mut self, table: &mut impl Table, changes: Changes) {
        self.written_bytes += changes.written_bytes;
        changes.commit(&mut self.summary, &mut self.coordination, &mut self.history, table);
    }
}
