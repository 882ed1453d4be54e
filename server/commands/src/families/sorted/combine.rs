//! Unions, intersections and differences of sorted sets. A plain set counts with scores of 1.

use bytes::Bytes;
use foldhash::HashMap;
use ringkeep_proto::v1::CollectionKind::Set;

use super::reply_of;
use super::set::{Scored, SortedSet, sort};
use crate::call::{Answer, Call, at_least, error, every, syntax_error, unknown_option, word};
use crate::draft::{Draft, Key};
use crate::families::sets::Combination::{self, Difference, Intersection, Union};
use crate::float;

/// What becomes of the result.
#[derive(Clone, Copy, PartialEq)]
pub enum Use {
    Reply,
    Store,
    Count,
}

enum Source {
    Plain(Key, u64),
    Sorted(Box<SortedSet>),
}

type Aggregate = fn(f64, f64) -> f64;

struct Options {
    weights: Vec<f64>,
    aggregate: Aggregate,
    with_scores: bool,
    /// 0 for none.
    limit: u64,
}

impl Source {
    fn load(draft: &mut Draft, key: Key) -> Answer<Self> {
        match draft.head(&key)?.and_then(|head| head.collection).filter(|own| own.kind() == Set) {
            Some(set) => Ok(Self::Plain(key, set.length)),
            None => Ok(Self::Sorted(SortedSet::load(draft, key)?.into())),
        }
    }

    fn len(&self) -> u64 {
        match self {
            Self::Plain(_, length) => *length,
            Self::Sorted(set) => set.len(),
        }
    }

    fn all(&self, draft: &mut Draft) -> Answer<Vec<Scored>> {
        match self {
            Self::Plain(key, _) => {
                Ok(draft.all(key, Set)?.into_iter().map(|(m, _)| (m, 1.0)).collect())
            }
            Self::Sorted(set) => set.all(draft),
        }
    }

    fn scores(&self, draft: &mut Draft, members: &[Bytes]) -> Answer<Vec<Option<f64>>> {
        match self {
            Self::Plain(key, _) => Ok(draft
                .elements(key, Set, members)?
                .into_iter()
                .map(|one| one.map(|_| 1.0))
                .collect()),
            Self::Sorted(set) => set.scores(draft, members),
        }
    }
}

/// Infinities of both signs, or one with a weight of 0, come to 0.
fn defined(score: f64) -> f64 {
    if score.is_nan() { 0.0 } else { score }
}

impl Options {
    fn parse(mut args: &[Bytes], sources: usize, how: Combination, usage: Use) -> Answer<Self> {
        let sum: Aggregate = |a, b| defined(a + b);
        let mut options =
            Self { weights: vec![1.0; sources], aggregate: sum, with_scores: false, limit: 0 };
        let has_scores = how != Difference && usage != Use::Count;
        while let [option, rest @ ..] = args {
            let taken = match (&word(option)[..], rest) {
                (b"WEIGHTS", _) if has_scores && rest.len() >= sources => {
                    let weights = rest[..sources].iter().map(|text| float::double(text));
                    options.weights = weights
                        .collect::<Option<_>>()
                        .ok_or_else(|| error("weight value is not a float"))?;
                    sources
                }
                (b"AGGREGATE", [name, ..]) if has_scores => {
                    options.aggregate = match &word(name)[..] {
                        b"SUM" => sum,
                        b"MIN" => f64::min,
                        b"MAX" => f64::max,
                        _ => return Err(unknown_option(name)),
                    };
                    1
                }
                (b"WITHSCORES", _) if usage == Use::Reply => {
                    options.with_scores = true;
                    0
                }
                (b"LIMIT", [limit, ..]) if usage == Use::Count => {
                    options.limit = at_least(0, limit, "LIMIT can't be negative")?;
                    1
                }
                _ => return Err(unknown_option(option)),
            };
            args = &rest[taken..];
        }
        Ok(options)
    }
}

pub fn combine(draft: &mut Draft, call: &Call, how: Combination, usage: Use) -> Answer {
    let first = if usage == Use::Store { 3 } else { 2 };
    let needs_key = || {
        error(format_args!("at least 1 input key is needed for '{}' command", call.command.name))
    };
    let count =
        usize::try_from(call.integer(first - 1)?).ok().filter(|&n| n > 0).ok_or_else(needs_key)?;
    let rest = call.args[first..].get(count..).ok_or_else(syntax_error)?;
    let sources = every((first..first + count).map(|at| Source::load(draft, call.key(at))))?;
    let Options { weights, aggregate, with_scores, limit } =
        Options::parse(rest, count, how, usage)?;
    let mut sources: Vec<_> = sources.into_iter().zip(weights).collect();
    // Only the first is read whole. The order also decides how sums are rounded.
    if how != Difference {
        sources.sort_by_key(|(source, _)| source.len());
    }
    let mut members = match how {
        Union => unite(draft, &sources, aggregate)?,
        _ => filter(draft, &sources, how, aggregate)?,
    };
    let count = members.len() as u64;
    match usage {
        Use::Count => Ok(if limit == 0 { count } else { count.min(limit) }.into()),
        Use::Store => SortedSet::replace(draft, call.key(1), members).map(|()| count.into()),
        Use::Reply => {
            sort(&mut members);
            Ok(reply_of(members, with_scores))
        }
    }
}

fn unite(
    draft: &mut Draft,
    sources: &[(Source, f64)],
    aggregate: Aggregate,
) -> Answer<Vec<Scored>> {
    let (all, mut union) =
        (every(sources.iter().map(|(source, _)| source.all(draft)))?, HashMap::default());
    for (members, (_, weight)) in all.into_iter().zip(sources) {
        for (member, score) in members {
            let score = defined(score * weight);
            union.entry(member).and_modify(|old| *old = aggregate(*old, score)).or_insert(score);
        }
    }
    // Its callers sort it.
    Ok(union.into_iter().collect())
}

/// Looks the first source's members up in the others.
fn filter(
    draft: &mut Draft,
    sources: &[(Source, f64)],
    how: Combination,
    aggregate: Aggregate,
) -> Answer<Vec<Scored>> {
    let (first, weight) = &sources[0];
    let (members, scores): (Vec<_>, Vec<_>) = first.all(draft)?.into_iter().unzip();
    let mut scores: Vec<_> =
        scores.into_iter().map(|score| Some(defined(score * weight))).collect();
    let others = every(sources[1..].iter().map(|(source, _)| source.scores(draft, &members)))?;
    for (found, (_, weight)) in others.into_iter().zip(&sources[1..]) {
        for (own, other) in scores.iter_mut().zip(found) {
            *own = match how {
                Intersection => own.zip(other).map(|(own, other)| aggregate(own, other * weight)),
                _ => own.filter(|_| other.is_none()),
            };
        }
    }
    Ok(members
        .into_iter()
        .zip(scores)
        .filter_map(|(member, score)| Some((member, score?)))
        .collect())
}
