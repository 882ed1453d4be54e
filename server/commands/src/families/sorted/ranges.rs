//! The commands that read, count, store or remove a range of a sorted set. Each first turns its range
//! into ranks.

use std::ops::Range;

use bytes::Bytes;

use super::set::{Scored, SortedSet, order_of};
use super::{load, reply_of};
use crate::call::{Answer, Call, error, parse_integer, syntax_error, unknown_option, word};
use crate::draft::Draft;
use crate::families::list::{End, places};
use crate::float;

#[derive(Clone, Copy, PartialEq)]
pub enum By {
    Rank,
    Score,
    /// For members that all have one score.
    Lex,
}

enum Bounds {
    Ranks(i64, i64),
    /// As [`order_of`] gives them, and without the second.
    Scores([u64; 2]),
    /// The second is left out. `None` is past all members.
    Members([Option<Vec<u8>>; 2]),
}

impl Bounds {
    fn parse(by: By, min: &Bytes, max: &Bytes) -> Answer<Self> {
        let score = |text: &[u8], is_max: bool| {
            let (number, is_open) =
                text.strip_prefix(b"(").map_or((text, false), |rest| (rest, true));
            let score = float::bound(number).ok_or_else(|| error("min or max is not a float"))?;
            Answer::Ok(order_of(score) + u64::from(is_open != is_max))
        };
        let member = |text: &[u8], is_max: bool| match text {
            b"-" => Ok(Some(Vec::new())),
            b"+" => Ok(None),
            [mark @ (b'(' | b'['), member @ ..] => {
                let is_after = (*mark == b'(') != is_max;
                Ok(Some([member, &[0][..is_after.into()]].concat()))
            }
            _ => Err(error("min or max not valid string range item")),
        };
        Ok(match by {
            By::Rank => Self::Ranks(parse_integer(min)?, parse_integer(max)?),
            By::Score => Self::Scores([score(min, false)?, score(max, true)?]),
            By::Lex => Self::Members([member(min, false)?, member(max, true)?]),
        })
    }

    /// Only ranks that were given count from `from`.
    fn ranks(&self, draft: &mut Draft, set: &SortedSet, from: End) -> Answer<Range<u64>> {
        let [start, end] = match self {
            &Self::Ranks(start, stop) => {
                let Range { start, end } = places(set.len(), start, stop);
                if from == End::Left { [start, end] } else { [set.len() - end, set.len() - start] }
                    .map(Ok)
            }
            Self::Scores(orders) => orders.map(|order| set.rank_of(draft, order, &[])),
            Self::Members(members) => {
                let order =
                    set.members(draft, 0..1)?.first().map_or(0, |(_, score)| order_of(*score));
                members.each_ref().map(|member| match member {
                    Some(member) => set.rank_of(draft, order, member),
                    None => Ok(set.len()),
                })
            }
        };
        let start = start?;
        Ok(start..end?.max(start))
    }
}

/// Reads the key at this argument. What the command's name leaves open, its options may choose.
/// Also returns whether scores were asked for.
fn select(
    draft: &mut Draft,
    call: &Call,
    at: usize,
    (mut by, mut from): (Option<By>, Option<End>),
) -> Answer<(Vec<Scored>, bool)> {
    let (mut with_scores, mut offset, mut limit) = (false, 0, -1);
    let mut args = call.args[at + 3..].iter();
    while let Some(option) = args.next() {
        match &word(option)[..] {
            b"WITHSCORES" if at == 1 => with_scores = true,
            b"LIMIT" if args.len() >= 2 => {
                let mut number = || parse_integer(args.next().ok_or_else(syntax_error)?);
                (offset, limit) = (number()?, number()?);
            }
            b"REV" if from.is_none() => from = Some(End::Right),
            b"BYSCORE" if by.is_none() => by = Some(By::Score),
            b"BYLEX" if by.is_none() => by = Some(By::Lex),
            _ => return Err(unknown_option(option)),
        }
    }
    let (by, from) = (by.unwrap_or(By::Rank), from.unwrap_or(End::Left));
    if by == By::Rank && limit != -1 {
        return Err(error(
            "syntax error, LIMIT is only supported in combination with either BYSCORE or BYLEX",
        ));
    }
    if by == By::Lex && with_scores {
        return Err(error("syntax error, WITHSCORES not supported in combination with BYLEX"));
    }
    let swaps = usize::from(by != By::Rank && from == End::Right);
    let bounds = Bounds::parse(by, &call.args[at + 1 + swaps], &call.args[at + 2 - swaps])?;
    let set = SortedSet::load(draft, call.key(at))?;
    let Range { start, end } = bounds.ranks(draft, &set, from)?;
    // A negative offset skips all, and a negative limit takes all.
    let skipped = if by == By::Rank { 0 } else { (offset as u64).min(end - start) };
    let count = (limit as u64).min(end - start - skipped);
    let first = if from == End::Left { start + skipped } else { end - skipped - count };
    let mut members = set.members(draft, first..first + count)?;
    if from == End::Right {
        members.reverse();
    }
    Ok((members, with_scores))
}

pub fn zrange(draft: &mut Draft, call: &Call) -> Answer {
    select(draft, call, 1, (None, None))
        .map(|(members, with_scores)| reply_of(members, with_scores))
}

pub fn range(draft: &mut Draft, call: &Call, by: By, from: End) -> Answer {
    let (members, with_scores) = select(draft, call, 1, (Some(by), Some(from)))?;
    Ok(reply_of(members, with_scores))
}

pub fn zrangestore(draft: &mut Draft, call: &Call) -> Answer {
    let (members, _) = select(draft, call, 2, (None, None))?;
    let count = members.len();
    SortedSet::replace(draft, call.key(1), members).map(|()| count.into())
}

fn locate(draft: &mut Draft, call: &Call, by: By) -> Answer<(SortedSet, Range<u64>)> {
    let (bounds, set) = (Bounds::parse(by, &call.args[2], &call.args[3])?, load(draft, call)?);
    let ranks = bounds.ranks(draft, &set, End::Left)?;
    Ok((set, ranks))
}

pub fn count(draft: &mut Draft, call: &Call, by: By) -> Answer {
    locate(draft, call, by).map(|(_, ranks)| (ranks.end - ranks.start).into())
}

pub fn remove(draft: &mut Draft, call: &Call, by: By) -> Answer {
    let (set, ranks) = locate(draft, call, by)?;
    set.remove_ranks(draft, ranks.clone()).map(|()| (ranks.end - ranks.start).into())
}
