//! Units, and one pass of them over a draft.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::{Duration, Instant};

use bytes::Bytes;
use ringkeep_proto::limits::MAX_REQUEST_BYTES;
use ringkeep_proto::v1::{Error, Level};
use ringkeep_routing::panics::contain;

use crate::call::{Answer, Call, Stop, error, every, past_limit};
use crate::draft::{Draft, Key, Namespace, Pace, Source};
use crate::reply::Reply;
use crate::table::{OnDraft, Run};
use crate::{events, script};

/// What each part of a reply counts for in its limit, beyond its bytes.
const PART_BYTES: usize = 16;
/// Units share one deadline, so no more are added to a long pass that has taken this long.
const MAX_PASS_TIME: Duration = Duration::from_secs(1);

/// What succeeds or fails as one, and has one reply.
pub enum Unit {
    Single(Call),
    Exec { calls: Vec<Call>, watched: Vec<Watched> },
}

/// A key that an `EXEC` needs to be as `WATCH` found it.
pub struct Watched {
    pub(crate) key: Key,
    /// 0 if it was absent.
    pub(crate) version: u64,
    /// Its shard's position in the history of changes, if it was absent.
    pub(crate) position: Option<u64>,
    is_spoiled: AtomicBool,
}

pub enum Passed {
    Replies(Vec<Reply>),
    /// The draft must fetch first.
    Missed,
    /// It needs [`Pace::Long`].
    TooLong,
}

pub struct Failure {
    pub error: Error,
    /// The unit that caused it, if that is known.
    pub at: Option<usize>,
}

/// Where a command gets what it lacks at once. Without one, it stops with [`Stop::Miss`].
pub type MaybeSource<'a, 'b> = Option<&'a mut (dyn Source + 'b)>;

impl Failure {
    /// Has the caller run the units before this one by themselves.
    pub(crate) fn apart(at: usize) -> Self {
        Self { error: Error::invalid("the commands must commit apart"), at: Some(at) }
    }
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        Self { error, at: None }
    }
}

impl Watched {
    pub(crate) fn new(key: Key, version: u64, position: Option<u64>) -> Self {
        Self { key, version, position, is_spoiled: false.into() }
    }

    pub(crate) fn is_spoiled(&self) -> bool {
        self.is_spoiled.load(Relaxed)
    }

    pub(crate) fn spoil(&self) {
        self.is_spoiled.store(true, Relaxed);
    }
}

impl Unit {
    pub fn calls(&self) -> &[Call] {
        match self {
            Self::Single(call) => std::slice::from_ref(call),
            Self::Exec { calls, .. } => calls,
        }
    }

    pub(crate) fn watched(&self) -> &[Watched] {
        if let Self::Exec { watched, .. } = self { watched } else { &[] }
    }

    pub(crate) fn only_reads(&self) -> bool {
        self.calls().iter().all(|call| call.command.level < Level::Write)
    }

    pub fn scripts(&self) -> usize {
        self.calls().iter().filter(|call| matches!(call.command.run, Run::Script(_))).count()
    }

    /// Those that it declares. A script may reach others.
    pub(crate) fn keys(&self) -> impl Iterator<Item = (&Namespace, &Bytes)> {
        let named = self.calls().iter().flat_map(|call| {
            call.command.keys(&call.args).map(|at| (&call.namespace, &call.args[at]))
        });
        named.chain(self.watched().iter().map(|Watched { key, .. }| (&key.namespace, &key.name)))
    }

    /// Whether it watches a key that was absent, which takes a look at its shard's history.
    pub(crate) fn watches_absent_key(&self) -> bool {
        self.watched().iter().any(|watched| watched.position.is_some())
    }

    /// The first key that it reads in order to write.
    pub(crate) fn contested_key(&self) -> Option<Key> {
        let mut writes = self
            .calls()
            .iter()
            .filter(|call| call.command.level == Level::Write && !call.is_plain());
        writes.find_map(|call| Some(call.key(call.command.keys(&call.args).next()?)))
    }
}

/// Runs the units in turn, on what the draft has read. A panic fails only them.
pub fn pass(
    draft: &mut Draft,
    units: &[Unit],
    pace: Pace,
    source: MaybeSource,
) -> Result<Passed, Failure> {
    draft.rewind();
    draft.pace = pace;
    contain(|| run_units(draft, units, source)).unwrap_or_else(|bug| Err(bug.refusal().into()))
}

fn run_units(
    draft: &mut Draft,
    units: &[Unit],
    mut source: MaybeSource,
) -> Result<Passed, Failure> {
    let (mut replies, mut has_missed, mut bytes) = (Vec::with_capacity(units.len()), false, 0);
    let began = (draft.pace == Pace::Long).then(Instant::now);
    for (at, unit) in units.iter().enumerate() {
        if at > 0 && began.is_some_and(|began| began.elapsed() > MAX_PASS_TIME) {
            return Err(Failure::apart(at));
        }
        draft.start_unit(at);
        match run_unit(draft, unit, source.as_deref_mut(), &mut bytes) {
            Err(Stop::TooLong) => return Ok(Passed::TooLong),
            // After a miss, what the commands found means nothing.
            Err(Stop::Failed(_)) if source.is_none() && (has_missed || draft.has_wants()) => {
                return Ok(Passed::Missed);
            }
            Err(Stop::Failed(error)) => return Err(Failure { error, at: Some(at) }),
            Err(_) => has_missed = true,
            Ok(_) if !has_missed && draft.hides_a_write() => return Err(Failure::apart(at)),
            Ok(reply) => replies.push(reply),
        }
    }
    Ok(if has_missed { Passed::Missed } else { Passed::Replies(replies) })
}

fn run_unit(draft: &mut Draft, unit: &Unit, mut source: MaybeSource, bytes: &mut usize) -> Answer {
    let watched = unit.watched();
    let holds = with_source(draft, source.as_deref_mut(), |draft| {
        draft.afford(watched.len())?;
        let holds =
            |one: &Watched| Ok(!one.is_spoiled() && draft.version(&one.key)? == one.version);
        Ok(!every(watched.iter().map(holds))?.contains(&false))
    });
    let mut run = |call: &Call| {
        let reply = run_call(draft, call, source.as_deref_mut());
        *bytes += reply.as_ref().map_or(0, |reply| reply.size_with(PART_BYTES));
        match reply {
            _ if *bytes > MAX_REQUEST_BYTES => {
                Err(past_limit("the reply is past the limit of 64 MiB; ask for less at once"))
            }
            Err(Stop::Refused(text)) => Ok(Reply::Error(text)),
            other => other,
        }
    };
    match (unit, holds) {
        (Unit::Single(call), _) => run(call),
        (_, Ok(false)) => Ok(Reply::NilArray),
        // They run even after a miss, to learn what else to fetch.
        (Unit::Exec { calls, .. }, holds @ (Ok(true) | Err(Stop::Miss))) => {
            let replies = every(calls.iter().map(run))?;
            holds.map(|_| Reply::Array(replies))
        }
        (_, Err(stop)) => Err(stop),
    }
}

pub fn run_call(draft: &mut Draft, call: &Call, source: MaybeSource) -> Answer {
    draft.afford(call.args.len())?;
    let answer = match call.command.run {
        Run::Draft(run) if call.classes.are_on() => {
            with_source(draft, source, |draft| run_with_events(draft, call, run))
        }
        Run::Draft(run) => with_source(draft, source, |draft| run(draft, call)),
        Run::Script(_) => script::eval(draft, call, source),
        Run::Port => Err(error(format_args!("'{}' cannot run here", call.command.name))),
    };
    draft.end_command().and(answer)
}

fn run_with_events(draft: &mut Draft, call: &Call, run: OnDraft) -> Answer {
    let writes = call.command.level == Level::Write;
    let needs_presence = call.classes.need_presence(writes);
    if needs_presence {
        every(call.command.keys(&call.args).map(|at| draft.head(&call.key(at))))?;
    }
    draft.start_events();
    let (before, answer) = (draft.writes(), run(draft, call));
    draft.end_events(call, draft.writes() > before);
    if needs_presence && !writes && answer.is_ok() {
        events::publish_misses(draft, call)?;
    }
    answer
}

/// Repeats `read` after each miss, for as long as there is a source to fetch from.
fn with_source<T>(
    draft: &mut Draft,
    mut source: MaybeSource,
    read: impl Fn(&mut Draft) -> Answer<T>,
) -> Answer<T> {
    loop {
        let writes = draft.writes();
        match (read(draft), &mut source) {
            (Err(Stop::Miss), Some(source)) => {
                assert_eq!(draft.writes(), writes, "a command wrote before it had read");
                draft.fetch_from(*source)?;
            }
            (answer, _) => return answer,
        }
    }
}
