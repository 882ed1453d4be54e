//! How the retry table keeps a refusal: by its code alone, so that a later release may reword it and
//! still store the same bytes as its peers. At level 1 the words are kept too, and cannot change.

use std::borrow::Cow;

use ringkeep_proto::v1::{Error, ErrorCode, Outcome, outcome::Kind};

use super::layout::Summary;

/// `outcome` as it is stored, and counted against limits.
pub fn stored<'a>(summary: &Summary, outcome: &'a Outcome) -> Cow<'a, Outcome> {
    let may_hold_errors =
        matches!(outcome.kind, Some(Kind::Error(_) | Kind::Prepare(_) | Kind::Decide(_)));
    if summary.is_level_1() || !may_hold_errors {
        return Cow::Borrowed(outcome);
    }
    let mut outcome = outcome.clone();
    for_each_error(&mut outcome, &|error| error.message = String::new());
    Cow::Owned(outcome)
}

/// A stored outcome, as a repeat of its write gets it.
pub fn with_words(mut outcome: Outcome) -> Outcome {
    for_each_error(&mut outcome, &|error| {
        if error.message.is_empty() {
            error.message = words(error.code()).into();
        }
    });
    outcome
}

fn for_each_error(outcome: &mut Outcome, change: &impl Fn(&mut Error)) {
    let vote = match &mut outcome.kind {
        Some(Kind::Error(error)) => return change(error),
        Some(Kind::Prepare(prepared)) => &mut prepared.vote,
        Some(Kind::Decide(decided)) => &mut decided.vote,
        _ => return,
    };
    for nested in vote.iter_mut().flat_map(|vote| vote.success.iter_mut().chain(&mut vote.failure))
    {
        for_each_error(nested, change);
    }
}

fn words(code: ErrorCode) -> &'static str {
    match code {
        ErrorCode::LimitExceeded => {
            "the call, or its result, is past a limit; ask for less at once"
        }
        ErrorCode::NotAnInteger => "the value is not a 64-bit integer in plain decimal",
        ErrorCode::Overflow => "the sum overflows a signed 64-bit integer",
        ErrorCode::WrongKind => "the key holds another kind of value",
        ErrorCode::LeaseEnded => "the lease has ended; take a new one",
        ErrorCode::NotHolder => "this claim neither holds nor awaits a lock",
        ErrorCode::StaleToken => {
            "the lock is not held with this token, or the filter's build has ended"
        }
        ErrorCode::SizeMismatch => {
            "the name is in use as a semaphore of another size, or as a lock"
        }
        ErrorCode::QueueFull => "the lock has as many waiters as it can have",
        ErrorCode::PermissionDenied => "the lease is another user's",
        ErrorCode::Conflict => "the transaction has met another, or has run out of time",
        ErrorCode::NamespaceFull => {
            "the namespace's budget or a node's disk has no room for this write; see `ringkeep \
             namespace list` and `ringkeep cluster status`"
        }
        _ => "the request does not fit what the shard holds, so it was refused",
    }
}
