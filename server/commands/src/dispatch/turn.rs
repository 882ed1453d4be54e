//! Runs the units that have waited in one key's lane back to back, and commits them together.
//!
//! They read that key in order to write it, and span shards, so apart they would conflict. Most were
//! forwarded to the node that leads the key's shard, so that rivals queue in one place. That shard is
//! the primary, and keeps each forwarded job's reply under its write id in the entry that commits it.
//! The node that forwarded a job can therefore always learn its outcome, by asking again.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use ringkeep_proto::internal::{UnitReply, UnitRequest, UnitResponse};
use ringkeep_proto::limits::MAX_UNIT_BYTES;
use ringkeep_proto::v1::{Error, Outcome, WriteId};
use ringkeep_routing::commit::Coordinator;

use super::Node;
use super::across::{Attempts, Committed};
use super::sharing::Impatient;
use crate::Unit;
use crate::reply::Reply;
use crate::unit::Failure;
use crate::wire::{decode_units, encode_replies};

/// For a shard other than the primary.
const SHARD_TIMEOUT: Duration = Duration::from_millis(700);

/// One connection's units. In a turn, all of them run or none.
pub struct Job {
    pub units: Vec<Unit>,
    forwarded: Option<Forwarded>,
}

#[derive(Clone, Copy)]
struct Forwarded {
    id: WriteId,
    is_resp3: bool,
}

/// How a job has ended.
pub enum Turned {
    Replies(Vec<Reply>),
    /// That of any forwarded job, for its node.
    Outcome(Outcome),
    /// It has not run, and must do so outside the lane.
    Alone(Vec<Unit>),
}

/// A job whose units have joined the others'.
pub(super) struct Member {
    units: usize,
    forwarded: Option<Forwarded>,
}

impl Job {
    pub fn local(units: Vec<Unit>) -> Self {
        Self { units, forwarded: None }
    }

    /// `None` if this release cannot run it.
    pub fn forwarded(id: WriteId, request: &UnitRequest) -> Option<Self> {
        let (units, is_resp3) = decode_units(request.body.clone())?;
        (!units.is_empty()).then_some(Self { units, forwarded: Some(Forwarded { id, is_resp3 }) })
    }

    /// For a job that will not run in the lane.
    pub fn leave(self) -> Turned {
        match self.forwarded {
            Some(_) => Turned::Outcome(UnitResponse::default().into()),
            None => Turned::Alone(self.units),
        }
    }
}

/// A long job would hold the others up, and the write id of a forwarded one would expire.
pub(super) fn must_be_brief(members: &[Member]) -> bool {
    !matches!(members, [Member { forwarded: None, .. }])
}

/// What the decision must keep.
pub(super) fn replies_to_keep(
    members: &[Member],
    units: &[Unit],
    replies: &[Reply],
) -> Result<Vec<UnitReply>, Failure> {
    let (mut kept, mut at) = (Vec::new(), 0);
    for member in members {
        if let Some(Forwarded { id, is_resp3 }) = member.forwarded {
            let own = at..at + member.units;
            if replies[own.clone()].iter().map(Reply::size).sum::<usize>() > MAX_UNIT_BYTES {
                return Err(Failure::apart(at));
            }
            let body = encode_replies(&units[own.clone()], &replies[own], is_resp3);
            kept.push(UnitReply { id: Some(id), body });
        }
        at += member.units;
    }
    Ok(kept)
}

/// Calls `answer` for each job, in order. `primary` is the shard of the lane's key.
pub async fn take_turn(
    node: &impl Node,
    primary: u32,
    jobs: Vec<Job>,
    mut answer: impl FnMut(Turned),
) {
    let member = |job: &Job| Member { units: job.units.len(), forwarded: job.forwarded };
    let mut members: VecDeque<_> = jobs.iter().map(member).collect();
    let mut units: Vec<_> = jobs.into_iter().flat_map(|job| job.units).collect();
    while !members.is_empty() {
        let shared = Arc::new(units);
        let (count, mut ended) = run_first(node, primary, members.make_contiguous(), &shared).await;
        // A thread that still has them has lost its node, which then serves no more commands.
        let Some(all) = Arc::into_inner(shared) else { return };
        let mut all = all.into_iter();
        for Member { units, forwarded } in members.drain(..count) {
            answer(turned(
                Job { units: all.by_ref().take(units).collect(), forwarded },
                &mut ended,
            ));
        }
        units = all.collect();
    }
}

/// Runs as many of the first jobs as can commit together, or fails at least one. Returns their number.
async fn run_first(
    node: &impl Node,
    primary: u32,
    members: &[Member],
    units: &Arc<Vec<Unit>>,
) -> (usize, Result<Committed, Failure>) {
    let shards = Impatient { shards: node.shards().clone(), primary, timeout: SHARD_TIMEOUT };
    let mut count = members.len();
    loop {
        let members = &members[..count];
        let coordinator = Coordinator::new(shards.clone(), node.timeout()).decided_by(primary);
        let unit_count = members.iter().map(|member| member.units).sum();
        let attempts = Attempts::new(node, coordinator, units, unit_count);
        match attempts.in_turn(members).run().await {
            Err(Failure { error, at }) if count > 1 && error.code().is_final() => {
                let ends = members.iter().scan(0, |end, member| {
                    *end += member.units;
                    Some(*end)
                });
                count = at.map_or(count / 2, |at| ends.take_while(|&end| end <= at).count()).max(1);
            }
            ended => return (count, ended),
        }
    }
}

/// Takes the job's part of how its transaction has ended.
fn turned(job: Job, ended: &mut Result<Committed, Failure>) -> Turned {
    let count = job.units.len();
    let fail = |error: &Error| match job.forwarded {
        Some(_) => Turned::Outcome(error.clone().into()),
        None => Turned::Replies(vec![error.clone().into(); count]),
    };
    match ended {
        Ok(Committed { replies, kept, is_logged, .. }) => {
            let replies = replies.drain(..count).collect();
            match job.forwarded {
                None => Turned::Replies(replies),
                Some(_) => {
                    let body = kept.remove(0).body;
                    Turned::Outcome(UnitResponse { body, is_logged: *is_logged }.into())
                }
            }
        }
        Err(Failure { error, .. }) if error.code().is_ambiguous() => fail(error),
        // Its own fault, which may have taken long to find.
        Err(Failure { error, at: Some(_) })
            if count == 1 && job.forwarded.is_none() && error.code().is_final() =>
        {
            fail(error)
        }
        Err(_) => job.leave(),
    }
}
