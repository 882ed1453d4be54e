//! Runs commands on a draft, and commits that as one transaction.
//!
//! A pass runs every command on what is known so far, and notes what they lack. After a fetch the
//! next pass starts afresh, until one lacks nothing. No reply is given, not even an error, before
//! what was read is known to have held together. On a conflict it all starts again, and after a few
//! the coordinator pins the keys first, so no command ever fails for one.

use std::ops::Range;
use std::sync::Arc;
use std::time::{Duration, Instant};

use ringkeep_proto::limits::MAX_REQUEST_BYTES;
use ringkeep_proto::v1::{Error, ErrorCode, Level};
use ringkeep_routing::commit::is_conflict;
use ringkeep_routing::panics::{contain, contain_async};
use ringkeep_routing::router::Patience;
use tokio::runtime::Handle;

use crate::Shared;
use crate::call::{Answer, Call, Stop, past_limit};
use crate::commands::multi::{Watched, spoil_if_come_and_gone};
use crate::draft::{Draft, Key};
use crate::reply::Reply;

/// With more than this to work through, a pass leaves the thread that Raft may be on.
const MAX_INLINE_BYTES: usize = 256 << 10;
/// A reply of the greatest size, with what it takes in memory.
const MAX_REPLY_BYTES: usize = MAX_REQUEST_BYTES + (16 << 20);
/// Units share one deadline, so no more are added to a pass that has taken this long.
const MAX_PASS_TIME: Duration = Duration::from_secs(1);

/// What succeeds or fails as one, and has one reply.
pub enum Unit {
    Single(Call),
    Exec { calls: Vec<Call>, watched: Vec<Watched> },
}

/// The replies to the first of some units, and the others, which have not run.
pub struct Ran {
    pub replies: Vec<Reply>,
    pub rest: Vec<Unit>,
}

impl Ran {
    pub fn failed(units: usize, error: Error) -> Self {
        Self { replies: vec![error.into(); units], rest: Vec::new() }
    }
}

struct Failure {
    error: Error,
    /// The unit that caused it, if that is known.
    at: Option<usize>,
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        Self { error, at: None }
    }
}

impl Unit {
    pub fn calls(&self) -> &[Call] {
        match self {
            Self::Single(call) => std::slice::from_ref(call),
            Self::Exec { calls, .. } => calls,
        }
    }

    fn watched(&self) -> &[Watched] {
        if let Self::Exec { watched, .. } = self { watched } else { &[] }
    }
}

/// The first key that the units read in order to write.
pub fn contested_key(units: &[Unit]) -> Option<Key> {
    let mut writes =
        units.iter().flat_map(Unit::calls).filter(|call| call.command.reads_to_write(&call.args));
    writes.find_map(|call| Some(call.key(call.command.keys(&call.args).next()?)))
}

/// Runs all the units, or at least the first: one that fails must not take the others with it.
pub async fn execute(shared: &Shared, units: Vec<Unit>, patience: &Patience) -> Ran {
    let (units, mut replies) = (Arc::new(units), Vec::new());
    let mut count = units.len();
    while count > 0 {
        let ended = contain_async(transact(shared, &units, 0..count, patience)).await;
        let Failure { error, at } = match ended.unwrap_or_else(|bug| Err(bug.unknown().into())) {
            Ok(all) => {
                replies = all;
                break;
            }
            Err(failure) => failure,
        };
        if count == 1 || !error.code().is_final() {
            replies = vec![error.into(); count];
            break;
        }
        count = at.unwrap_or(count / 2).max(1);
    }
    let rest = Arc::into_inner(units).map(|mut units| units.split_off(replies.len()));
    Ran { replies, rest: rest.expect("every pass has ended") }
}

async fn transact(
    shared: &Shared,
    units: &Arc<Vec<Unit>>,
    range: Range<usize>,
    patience: &Patience,
) -> Result<Vec<Reply>, Failure> {
    let calls = || units[range.clone()].iter().flat_map(Unit::calls);
    let only_reads = calls().all(|call| call.command.level < Level::Write);
    let is_slow = calls().any(|call| call.command.is_slow || call.args.len() > 1_000);
    let client = &shared.host.client()?.with_patience(Some(patience.clone()));
    let mut draft = Box::new(Draft::new(client, only_reads));
    loop {
        draft.now_us = shared.host.cluster_time_us();
        let ended = loop {
            let is_first = !draft.has_fetched();
            let passed = if !is_first && (is_slow || draft.fetched_bytes() > MAX_INLINE_BYTES) {
                let passed;
                (draft, passed) =
                    pass_on_thread(shared, draft, units.clone(), range.clone()).await?;
                passed
            } else {
                pass(&mut draft, &units[range.clone()], is_slow)
            };
            match passed {
                Ok(Some(replies)) => {
                    let watched = units[range.clone()].iter().flat_map(Unit::watched);
                    match spoil_if_come_and_gone(client, watched).await {
                        Ok(true) => {}
                        Ok(false) => {
                            break draft.commit().await.map(|()| replies).map_err(Failure::from);
                        }
                        Err(error) => break Err(error.into()),
                    }
                }
                Ok(None) => match contain_async(draft.fetch()).await {
                    Ok(Ok(())) => {}
                    Ok(Err(error)) => break Err(error.into()),
                    Err(bug) => break Err(bug.refusal().into()),
                },
                Err(failure) if failure.error.code() != ErrorCode::LimitExceeded => {
                    break Err(failure);
                }
                // Keys of different moments may have misled it.
                Err(failure) => {
                    draft.rewind();
                    break draft.commit().await.map_err(Failure::from).and(Err(failure));
                }
            }
        };
        match ended {
            Err(failure) if is_conflict(&failure.error) => draft.start_again().await?,
            ended => {
                for publication in draft.end(ended.is_ok()).await {
                    // At most once.
                    let _ = shared.host.publish(publication).await;
                }
                return ended;
            }
        }
    }
}

type Passed = Result<Option<Vec<Reply>>, Failure>;

async fn pass_on_thread(
    shared: &Shared,
    mut draft: Box<Draft>,
    units: Arc<Vec<Unit>>,
    range: Range<usize>,
) -> Result<(Box<Draft>, Passed), Error> {
    let (_turn, runtime) = (shared.threads.acquire().await, Handle::current());
    let work = move || {
        draft.runtime = Some(runtime);
        let passed = pass(&mut draft, &units[range], false);
        draft.runtime = None;
        (draft, passed)
    };
    let stopping = |_| Error::new(ErrorCode::Unavailable, "this node is stopping; use another");
    tokio::task::spawn_blocking(work).await.map_err(stopping)
}

/// Returns `None` if the draft must fetch first. If it `only_asks`, slow commands do not run, and
/// have their keys fetched.
fn pass(draft: &mut Draft, units: &[Unit], only_asks: bool) -> Passed {
    // The draft outlives a panic, so that its pins are let go.
    contain(|| run_units(draft, units, only_asks)).unwrap_or_else(|bug| Err(bug.refusal().into()))
}

fn run_units(draft: &mut Draft, units: &[Unit], only_asks: bool) -> Passed {
    draft.rewind();
    let (mut replies, mut has_missed, mut bytes) = (Vec::with_capacity(units.len()), only_asks, 0);
    let began = Instant::now();
    // `execute` then runs the units before that one by themselves.
    let cut =
        |at| Failure { error: Error::invalid("the commands must commit apart"), at: Some(at) };
    for (at, unit) in units.iter().enumerate() {
        if at > 0 && draft.runtime.is_some() && began.elapsed() > MAX_PASS_TIME {
            return Err(cut(at));
        }
        draft.start_unit(at);
        let mut run = |draft: &mut Draft, call: &Call| {
            let reply = match only_asks && call.command.is_slow {
                true => {
                    call.command.keys(&call.args).for_each(|at| draft.ask_for(&call.key(at)));
                    Err(Stop::Miss)
                }
                false => run_call(draft, call),
            };
            bytes += reply.as_ref().map_or(0, Reply::size);
            match reply {
                _ if bytes > MAX_REPLY_BYTES => {
                    Err(past_limit("the reply is past the limit of 64 MiB; ask for less at once"))
                }
                Err(Stop::Refused(text)) => Ok(Reply::Error(text)),
                other => other,
            }
        };
        let reply = match unit {
            Unit::Single(call) => run(draft, call),
            Unit::Exec { calls, watched } => {
                let versions = every(watched.iter().map(|watched| watched.holds_in(draft)));
                match versions {
                    Ok(kept) if kept.contains(&false) => Ok(Reply::NilArray),
                    // Run even on a miss, to learn what else to fetch.
                    _ => {
                        let replies = every(calls.iter().map(|call| run(draft, call)));
                        versions.and(replies).map(Reply::Array)
                    }
                }
            }
        };
        match reply {
            // After a miss, what the commands found means nothing.
            Err(Stop::Failed(error)) if !has_missed && !draft.has_wants() => {
                return Err(Failure { error, at: Some(at) });
            }
            Err(Stop::Failed(error)) if draft.runtime.is_some() => {
                return Err(Failure { error, at: Some(at) });
            }
            Err(Stop::Failed(_)) => return Ok(None),
            Err(_) => has_missed = true,
            Ok(_) if !has_missed && draft.hides_a_write() => return Err(cut(at)),
            Ok(reply) => replies.push(reply),
        }
    }
    Ok((!has_missed).then_some(replies))
}

/// Goes on after a miss, so that one fetch gets what all of them lack.
pub fn every<T>(answers: impl Iterator<Item = Answer<T>>) -> Answer<Vec<T>> {
    let (mut all, mut has_missed) = (Vec::new(), false);
    for answer in answers {
        match answer {
            Ok(value) => all.push(value),
            Err(Stop::Miss) => has_missed = true,
            Err(Stop::Refused(_)) if has_missed => {}
            Err(stop) => return Err(stop),
        }
    }
    if has_missed { Err(Stop::Miss) } else { Ok(all) }
}

/// On a thread of its own, a command waits for what it lacks, so it never misses.
pub fn run_call(draft: &mut Draft, call: &Call) -> Answer {
    let run = call.command.on_draft().expect("only such commands reach a draft");
    loop {
        let (writes, answer) = (draft.writes(), run(draft, call));
        match (answer, draft.runtime.clone()) {
            (Err(Stop::Miss), Some(runtime)) => {
                debug_assert_eq!(
                    draft.writes(),
                    writes,
                    "{} wrote before it had read",
                    call.command.name
                );
                runtime.block_on(draft.fetch())?;
            }
            (answer, _) => return draft.end_command().and(answer),
        }
    }
}
