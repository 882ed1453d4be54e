//! A shard's steps in a transaction across shards, which must take effect on all of them or on
//! none. `transactions.proto` has the protocol, and `ringkeep_routing::commit` the coordinator's
//! side.
//!
//! One of the shards is the *primary*. Each of the others first *prepares* its part: it works out
//! the changes, keeps them back ([`attempts`]), and *pins* the keys against other writes
//! ([`pins`]). One entry in the primary's log then decides, and the others *finish* by applying or
//! dropping what they kept.
//!
//! - A prepare does all that can fail, so a finish cannot.
//! - The primary commits only before the attempt's deadline, by its own log. From then on it calls
//!   the attempt aborted. Log time never falls, so those two never disagree, whatever the clocks
//!   do.

pub mod attempts;
pub mod pins;
pub mod units;

use std::collections::BTreeMap;
use std::sync::LazyLock;

use prost::Message;
use ringkeep_proto::limits::{MAX_PIN_TTL_MS, MAX_REQUEST_BYTES};
use ringkeep_proto::v1::{self, Error, ErrorCode, Operation, Outcome, Verdict, Vote, WriteId};

use self::attempts::{Decision, Prepared};
use self::pins::{Attempt, PinMode, attempt_of, spans_of};
use crate::format::refusals;
use crate::kv::changes::Changes;
use crate::kv::operations::Step;
use crate::{Fault, Limits, Shard, ShardEvent, Table, Written, watch};

// Changing it changes what a log means.
const MAX_DECISION_LIFE_US: u64 = MAX_PIN_TTL_MS as u64 * 1_000;

static NO_PART: LazyLock<v1::TxnRequest> = LazyLock::new(Default::default);

fn part_of(operation: &Operation) -> &v1::TxnRequest {
    operation.part().unwrap_or(&NO_PART)
}

fn has_failed(outcomes: &[Outcome]) -> bool {
    outcomes.last().is_some_and(|last| last.error().is_some())
}

impl<T: Table> Step<'_, T> {
    /// Checks a part's fence, and says whether its guards hold.
    fn open(&mut self, operation: &Operation) -> Result<Result<bool, Error>, Fault> {
        match operation.fence().map(|fence| self.view.coordination.check_fence(fence)) {
            Some(Err(stale)) => Ok(Err(stale)),
            _ => self.guards_hold(part_of(operation)),
        }
    }

    /// Runs each branch that may be chosen, from the same state.
    fn vote(
        &mut self,
        operation: &Operation,
    ) -> Result<Result<(Vote, [Changes; 2]), Error>, Fault> {
        let guards_hold = match self.open(operation)? {
            Ok(hold) => hold,
            Err(error) => return Ok(Err(error)),
        };
        let mut run = |operations: &[Operation]| {
            let outcomes = self.branch(operations, MAX_REQUEST_BYTES)?;
            let changes = std::mem::take(&mut self.changes);
            Ok::<_, Fault>((
                if has_failed(&outcomes) { Changes::default() } else { changes },
                outcomes,
            ))
        };
        let part = part_of(operation);
        let (on_success, success) = run(if guards_hold { &part.success } else { &[] })?;
        let (on_failure, failure) = run(&part.failure)?;
        Ok(Ok((Vote { guards_hold, success, failure }, [on_success, on_failure])))
    }
}

impl Shard {
    pub(crate) fn peek<T: Table>(
        &self,
        step: &mut Step<T>,
        operation: &Operation,
        &v1::PeekRequest { after_position, max_bytes, .. }: &v1::PeekRequest,
    ) -> Written {
        Ok(step.vote(operation)?.map(|(vote, _)| {
            let was_put = |after| watch::was_put(&self.history, after, spans_of(operation));
            let bytes = (max_bytes > 0).then(|| vote.encoded_len() as u64);
            let omitted_bytes = bytes.filter(|&bytes| bytes > max_bytes.into()).unwrap_or(0);
            v1::PeekResponse {
                vote: (after_position.is_none() && omitted_bytes == 0).then_some(vote),
                omitted_bytes,
                position: self.latest_position(),
                fingerprint: step.view.fingerprint,
                was_put: after_position.and_then(was_put),
                unchanged_us: 0,
            }
            .into()
        }))
    }

    /// Of the transactions that an entry may finish.
    pub fn prepared_bytes(&self) -> usize {
        self.coordination.attempts.prepared_bytes
    }

    pub(crate) fn prepare(
        &mut self,
        table: &impl Table,
        (id, operation): (&WriteId, &Operation),
        request: &v1::PrepareRequest,
        limits: &Limits,
    ) -> Written {
        let (attempt, attempts) = (attempt_of(operation), &self.coordination.attempts);
        let earlier = attempts.prepared(attempt);
        if earlier.is_none() && attempts.prepared_bytes >= limits.transaction_bytes as usize {
            return Ok(Err(if request.wait { full() } else { pins::conflict() }));
        }
        let deadline_us = self.summary.time_us.saturating_add(u64::from(request.ttl_ms) * 1_000);
        let (primary, deadline_us) =
            earlier.map_or((request.primary, deadline_us), |e| (e.primary, e.deadline_us));
        let mut step = self.step(table);
        step.view.attempt = attempt;
        let voted = step.vote(operation)?;
        if step.view.met_pin {
            return Ok(Err(self.wait(id, operation)));
        }
        Ok(voted.and_then(|(vote, branches)| {
            let outcome = v1::PrepareResponse { vote: Some(vote), deadline_us }.into();
            self.retries.check_room(id, &refusals::stored(&self.summary, &outcome), limits)?;
            let mut growth = BTreeMap::new();
            for (name, bytes) in branches.iter().flat_map(Changes::growth) {
                let most = growth.entry(name.to_owned()).or_insert(bytes);
                *most = bytes.max(*most);
            }
            branches.iter().try_for_each(|changes| self.check_tombstones(changes, limits))?;
            growth.iter().try_for_each(|(name, &bytes)| self.admit(name, bytes, id))?;

            let writes = branches.iter().any(|changes| !changes.is_empty());
            let revision = if writes { self.summary.take_revision() } else { 0 };
            let [success, failure] = branches.map(Changes::into_effects);
            let (spans, fences) = Default::default();
            let prepared = Prepared {
                primary,
                deadline_us,
                spans,
                fences,
                revision,
                success,
                failure,
                growth,
            };
            self.pin(attempt, operation, prepared);
            Ok(outcome)
        }))
    }

    fn pin(&mut self, attempt: Attempt, operation: &Operation, mut prepared: Prepared) {
        prepared.spans = spans_of(operation);
        let of_part = &mut prepared.spans[..part_of(operation).touches().count()];
        for span in of_part.iter_mut().filter(|span| span.mode() == PinMode::Exclusive) {
            span.set_mode(PinMode::Staged);
        }
        let coordination = &mut self.coordination;
        if let Some(earlier) = coordination.attempts.remove(attempt) {
            prepared.spans.extend(earlier.spans);
            prepared.fences = earlier.fences;
        }
        // The strongest pin on each key stays.
        prepared
            .spans
            .sort_by(|a, b| (&a.key, a.is_prefix, b.mode).cmp(&(&b.key, b.is_prefix, a.mode)));
        prepared.spans.dedup_by(|a, b| (&a.key, a.is_prefix) == (&b.key, b.is_prefix));
        for fence in operation.with_nested().filter_map(Operation::fence) {
            if !prepared.fences.contains(fence) && coordination.check_fence(fence).is_ok() {
                coordination.pin_fence(fence);
                prepared
                    .fences
                    .push(v1::Fence { name: fence.name.to_vec().into(), ..fence.clone() });
            }
        }
        coordination.attempts.insert(attempt, prepared);
    }

    fn unpin(&mut self, attempt: Attempt) {
        if let Some(prepared) = self.coordination.attempts.remove(attempt) {
            prepared
                .fences
                .iter()
                .for_each(|f| self.coordination.unpin_fence(f, &mut self.summary));
            self.coordination.events.push(ShardEvent::Unpinned);
        }
    }

    pub(crate) fn decide(
        &mut self,
        table: &mut impl Table,
        (id, operation): (&WriteId, &Operation),
        request: &v1::DecideRequest,
        limits: &Limits,
    ) -> Written {
        let (attempt, attempts) = (attempt_of(operation), &mut self.coordination.attempts);
        request.forget.iter().for_each(|&number| attempts.forget((attempt.0, number)));
        let is_late = request.deadline_us != 0 && self.summary.time_us >= request.deadline_us;
        if is_late || attempts.verdict(attempt).is_some() {
            return Ok(Err(pins::conflict()));
        }
        let keeps_decision = !request.participants.is_empty();
        if keeps_decision && attempts.decision_bytes >= limits.transaction_bytes as usize {
            return Ok(Err(full()));
        }
        if let Err(refusal) = self.screen_replies(&request.replies, limits) {
            return Ok(Err(refusal));
        }
        let (mut step, part, mut vote) = (self.step(table), part_of(operation), Vote::default());
        step.view.attempt = attempt;
        let opened = step.open(operation)?;
        vote.guards_hold = opened == Ok(true);
        let (verdict, branch, room, outcomes) = match vote.guards_hold && request.guards_hold {
            true => (Verdict::Success, &part.success, request.success_room, &mut vote.success),
            false => (Verdict::Failure, &part.failure, request.failure_room, &mut vote.failure),
        };
        *outcomes = step.branch(branch, room.map_or(MAX_REQUEST_BYTES, |room| room as usize))?;
        let commits = room.is_some() && !has_failed(outcomes);
        let Step { changes, view, .. } = step;
        if view.met_pin {
            return Ok(Err(self.wait(id, operation)));
        }
        Ok(opened.and_then(|_| {
            let outcome = v1::DecideResponse { vote: Some(vote) }.into();
            self.retries.check_room(id, &refusals::stored(&self.summary, &outcome), limits)?;
            if commits {
                self.check_tombstones(&changes, limits)?;
                self.admit_and_commit(table, id, changes)?;
                self.unpin(attempt);
            }
            if commits && verdict == Verdict::Success {
                self.keep_replies(&request.replies);
            }
            if commits && keeps_decision {
                let (participants, verdict) = (request.participants.clone(), verdict.into());
                // So that no client can make the shard keep it for ever.
                let latest_us = self.summary.time_us.saturating_add(MAX_DECISION_LIFE_US);
                let deadline_us = request.deadline_us.min(latest_us);
                self.coordination
                    .attempts
                    .decide(attempt, Decision { verdict, deadline_us, participants });
            }
            Ok(outcome)
        }))
    }

    pub(crate) fn finish(
        &mut self,
        table: &mut impl Table,
        attempt: Attempt,
        verdict: Verdict,
    ) -> Written {
        if let Some(prepared) = self.coordination.attempts.prepared(attempt) {
            let (mut step, revision) = (self.step(table), prepared.revision);
            match verdict {
                Verdict::Success => step.redo(&prepared.success)?,
                Verdict::Failure => step.redo(&prepared.failure)?,
                Verdict::Aborted | Verdict::Undecided => {}
            }
            let changes = step.changes;
            self.commit_at(revision, table, changes);
            self.unpin(attempt);
        }
        Ok(Ok(v1::FinishResponse {}.into()))
    }

    pub(crate) fn inquire(&self, attempt: Attempt, deadline_us: u64) -> v1::InquireResponse {
        let is_late = self.summary.time_us >= deadline_us;
        let otherwise = if is_late { Verdict::Aborted } else { Verdict::Undecided };
        let verdict = self.coordination.attempts.verdict(attempt).unwrap_or(otherwise);
        v1::InquireResponse { verdict: verdict.into() }
    }
}

fn full() -> Error {
    let message = "the shard has as many unfinished transactions as it can keep; try again shortly";
    Error::new(ErrorCode::Busy, message)
}
