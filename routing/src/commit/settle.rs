//! Ends the transactions that their clients have left undone. Anyone may do so at any time, since
//! every step only passes on what the primary has decided.

use std::time::Duration;

use ringkeep_proto::v1::{self, Error, ErrorCode, Operation, Outcome, Overdue, Verdict};

use super::{Shards, call};

/// Short, so that a shard with no leader holds up the other transactions only a little.
const CALL_TIMEOUT: Duration = Duration::from_millis(500);

fn of_its_user(overdue: &Overdue, request: impl Into<Operation>) -> Operation {
    Operation { user_id: overdue.user_id, ..request.into() }
}

/// The client named a shard that the cluster lacks, where nothing can be decided or prepared.
fn is_nowhere(error: &Error) -> bool {
    error.code() == ErrorCode::InvalidArgument
}

/// One round over a shard's overdue transactions. Returns how many it has ended.
pub async fn settle(shards: &impl Shards, shard: u32) -> Result<usize, Error> {
    let soon = || shards.now() + CALL_TIMEOUT;
    let v1::ListOverdueResponse { attempts } =
        call(shards, shard, v1::ListOverdueRequest {}, soon()).await?;
    let (prepared, decided): (Vec<_>, Vec<_>) =
        attempts.into_iter().partition(|overdue| overdue.verdict() == Verdict::Undecided);

    let inquire = |overdue: &Overdue| {
        let Overdue { attempt, deadline_us, primary, .. } = *overdue;
        (primary, of_its_user(overdue, v1::InquireRequest { attempt, deadline_us }))
    };
    let answers = shards.call_all(prepared.iter().map(inquire).collect(), soon()).await;
    let finish = |overdue: &Overdue, verdict: Verdict| {
        of_its_user(
            overdue,
            v1::FinishRequest { attempt: overdue.attempt, verdict: verdict.into() },
        )
    };
    let mut last_steps = Vec::new();
    for (overdue, answer) in prepared.iter().zip(answers) {
        let verdict = match v1::InquireResponse::try_from(answer) {
            Ok(answer) => answer.verdict(),
            Err(error) if is_nowhere(&error) => Verdict::Aborted,
            Err(_) => Verdict::Undecided,
        };
        last_steps
            .extend((verdict != Verdict::Undecided).then(|| (shard, finish(overdue, verdict))));
    }

    let mut calls = Vec::new();
    for overdue in &decided {
        calls.extend(
            overdue.participants.iter().map(|&to| (to, finish(overdue, overdue.verdict()))),
        );
    }
    let mut outcomes = shards.call_all(calls, soon()).await.into_iter();
    let has_failed = |outcome: &Outcome| outcome.error().is_some_and(|error| !is_nowhere(error));
    for overdue in &decided {
        if outcomes.by_ref().take(overdue.participants.len()).filter(has_failed).count() == 0 {
            last_steps.push((
                shard,
                of_its_user(overdue, v1::ForgetRequest { attempt: overdue.attempt }),
            ));
        }
    }
    let outcomes = shards.call_all(last_steps, soon()).await;
    Ok(outcomes.iter().filter(|outcome| outcome.error().is_none()).count())
}
