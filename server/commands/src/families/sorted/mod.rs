//! The commands on sorted sets. [`ranges`] has those that take a range, and [`combine`] those on
//! several sets.

pub mod combine;
pub mod ranges;
pub mod set;

use std::collections::BTreeSet;

use bytes::Bytes;
use foldhash::HashMap;
use ringkeep_proto::v1::CollectionKind;

use self::set::{Scored, SortedSet};
use super::keyspace::Scan;
use super::list::End;
use super::{blocking, unordered};
use crate::call::{Answer, Call, at_least, error, every, syntax_error, unknown_option, word};
use crate::draft::{Draft, Key};
use crate::float;
use crate::reply::Reply;

fn load(draft: &mut Draft, call: &Call) -> Answer<SortedSet> {
    SortedSet::load(draft, call.key(1))
}

pub fn reply_of(all: Vec<Scored>, with_scores: bool) -> Reply {
    match with_scores {
        true => Reply::Pairs(flat(all)),
        false => Reply::bulks(all.into_iter().map(|(member, _)| member)),
    }
}

fn flat(all: Vec<Scored>) -> Vec<Reply> {
    all.into_iter().flat_map(|(member, score)| [member.into(), score.into()]).collect()
}

/// The options of `ZADD`.
#[derive(Clone, Copy, Default)]
pub struct Adding {
    pub only_new: bool,
    pub only_present: bool,
    only_higher: bool,
    only_lower: bool,
    pub counts_changes: bool,
    increments: bool,
}

impl Adding {
    /// The member's score afterwards, or `None` if an option rules the change out.
    fn score(self, old: Option<f64>, given: f64) -> Answer<Option<f64>> {
        let Some(old) = old else { return Ok((!self.only_present).then_some(given)) };
        let new = if self.increments { old + given } else { given };
        if new.is_nan() && !self.only_new {
            return Err(error("resulting score is not a number (NaN)"));
        }
        let is_ruled_out =
            self.only_new || (self.only_higher && new <= old) || (self.only_lower && new >= old);
        Ok((!is_ruled_out).then_some(new))
    }

    pub fn run(self, draft: &mut Draft, key: Key, given: Vec<Scored>) -> Answer {
        let mut set = SortedSet::load(draft, key)?;
        let members: Vec<_> = given.iter().map(|(member, _)| member.clone()).collect();
        let mut scores: HashMap<_, _> = members.iter().zip(set.scores(draft, &members)?).collect();
        let (mut moves, mut last, mut count) = (Vec::new(), None, 0u64);
        for (member, (_, given)) in members.iter().zip(given) {
            let old = scores[member];
            last = self.score(old, given)?;
            if last.is_some() && last != old {
                count += u64::from(old.is_none() || self.counts_changes);
                scores.insert(member, last);
                moves.push((member.clone(), [old, last]));
            }
        }
        set.change(draft, moves)?;
        set.save(draft)?;
        Ok(if self.increments { last.into() } else { count.into() })
    }
}

pub fn zadd(draft: &mut Draft, call: &Call) -> Answer {
    add(draft, call, Adding::default())
}

pub fn zincrby(draft: &mut Draft, call: &Call) -> Answer {
    add(draft, call, Adding { increments: true, ..Adding::default() })
}

fn add(draft: &mut Draft, call: &Call, mut how: Adding) -> Answer {
    let mut rest = &call.args[2..];
    while let [option, after @ ..] = rest {
        *match &word(option)[..] {
            b"NX" => &mut how.only_new,
            b"XX" => &mut how.only_present,
            b"GT" => &mut how.only_higher,
            b"LT" => &mut how.only_lower,
            b"CH" => &mut how.counts_changes,
            b"INCR" => &mut how.increments,
            _ => break,
        } = true;
        rest = after;
    }
    let (pairs @ [_, ..], []) = rest.as_chunks() else { return Err(syntax_error()) };
    if how.only_new && how.only_present {
        return Err(error("XX and NX options at the same time are not compatible"));
    }
    if u8::from(how.only_new) + u8::from(how.only_higher) + u8::from(how.only_lower) > 1 {
        return Err(error("GT, LT, and/or NX options at the same time are not compatible"));
    }
    if how.increments && pairs.len() > 1 {
        return Err(error("INCR option supports a single increment-element pair"));
    }
    let given =
        pairs.iter().map(|[score, member]| Ok((member.clone(), float::double_argument(score)?)));
    let given = given.collect::<Answer<_>>()?;
    how.run(draft, call.key(1), given)
}

pub fn zrem(draft: &mut Draft, call: &Call) -> Answer {
    let mut set = load(draft, call)?;
    let members = Vec::from_iter(BTreeSet::from_iter(call.args[2..].iter().cloned()));
    let scores = set.scores(draft, &members)?;
    let present = members.into_iter().zip(scores).filter(|(_, score)| score.is_some());
    let moves: Vec<_> = present.map(|(member, score)| (member, [score, None])).collect();
    let count = moves.len();
    set.change(draft, moves)?;
    set.save(draft).map(|()| count.into())
}

pub fn zcard(draft: &mut Draft, call: &Call) -> Answer {
    Ok(load(draft, call)?.len().into())
}

pub fn zscore(draft: &mut Draft, call: &Call) -> Answer {
    load(draft, call)?.score(draft, &call.args[2]).map(Into::into)
}

pub fn zmscore(draft: &mut Draft, call: &Call) -> Answer {
    load(draft, call)?.scores(draft, &call.args[2..]).map(Reply::bulks)
}

pub fn rank(draft: &mut Draft, call: &Call, from: End) -> Answer {
    let with_score = match &call.args[3..] {
        [] => false,
        [option] if word(option) == b"WITHSCORE" => true,
        [option] => return Err(unknown_option(option)),
        _ => return Err(call.wrong_arity()),
    };
    let (set, member) = (load(draft, call)?, &call.args[2]);
    let Some(score) = set.score(draft, member)? else {
        return Ok(if with_score { Reply::NilArray } else { Reply::Nil });
    };
    let rank = set.rank_of(draft, set::order_of(score), member)?;
    let rank = if from == End::Left { rank } else { set.len().saturating_sub(rank + 1) };
    Ok(if with_score { Reply::Array(vec![rank.into(), score.into()]) } else { rank.into() })
}

/// The lowest scores are at the left. The nearest to the end comes first.
fn take(draft: &mut Draft, set: SortedSet, end: End, count: u64) -> Answer<Vec<Scored>> {
    let ranks = end.nearest(count, set.len());
    let mut members = set.members(draft, ranks.clone())?;
    set.take(draft, ranks, &members)?;
    if end == End::Right {
        members.reverse();
    }
    Ok(members)
}

pub fn pop(draft: &mut Draft, call: &Call, end: End) -> Answer {
    let count = match &call.args[2..] {
        [] => None,
        [count] => Some(at_least(0, count, "value is out of range, must be positive")?),
        _ => return Err(syntax_error()),
    };
    let set = load(draft, call)?;
    let members = flat(take(draft, set, end, count.unwrap_or(1))?);
    Ok(if count.is_some() { Reply::Pairs(members) } else { Reply::Array(members) })
}

/// The key and members of the first of these arguments that has any.
fn take_first(
    draft: &mut Draft,
    call: &Call,
    keys: std::ops::Range<usize>,
    (end, count): (End, u64),
) -> Answer<Option<(Reply, Vec<Scored>)>> {
    every(keys.clone().map(|at| draft.head(&call.key(at))))?;
    for at in keys {
        let set = SortedSet::load(draft, call.key(at))?;
        if set.len() > 0 {
            return Ok(Some((call.args[at].clone().into(), take(draft, set, end, count)?)));
        }
    }
    Ok(None)
}

pub fn blocking_pop(draft: &mut Draft, call: &Call, end: End) -> Answer {
    let last = call.args.len() - 1;
    blocking::timeout(&call.args[last])?;
    let taken = take_first(draft, call, 1..last, (end, 1))?;
    Ok(taken.map_or(Reply::NilArray, |(key, members)| {
        Reply::Array([vec![key], flat(members)].concat())
    }))
}

/// `ZMPOP` and `BZMPOP`, whose count of keys is at this argument.
pub fn pop_many(draft: &mut Draft, call: &Call, at: usize) -> Answer {
    let (keys, end, count) = blocking::parse_many(call, at, [b"MIN", b"MAX"])?;
    let pair = |(member, score): Scored| Reply::Array(vec![member.into(), score.into()]);
    Ok(take_first(draft, call, keys, (end, count))?.map_or(Reply::NilArray, |(key, members)| {
        Reply::Array(vec![key, Reply::bulks(members.into_iter().map(pair))])
    }))
}

pub fn zrandmember(draft: &mut Draft, call: &Call) -> Answer {
    let (count, with_scores) = unordered::parse_draw(call, b"WITHSCORES")?;
    let (set, mut rng) = (load(draft, call)?, draft.rng());
    let (wanted, may_repeat) = count.map_or((1, false), |count| (count.unsigned_abs(), count < 0));
    let wanted = if may_repeat && set.len() > 0 { wanted } else { wanted.min(set.len()) };
    unordered::afford_draw(draft, wanted)?;
    let mut drawn = if set.len() <= 4 * wanted {
        let mut all = set.all(draft)?;
        if may_repeat {
            (0..wanted).filter_map(|_| rng.choice(&all).cloned()).collect()
        } else {
            rng.shuffle(&mut all);
            all
        }
    } else {
        let mut seen = BTreeSet::new();
        let ranks = std::iter::repeat_with(|| rng.u64(..set.len()));
        let ranks = ranks.filter(|&rank| may_repeat || seen.insert(rank)).take(wanted as usize);
        every(ranks.map(|rank| set.members(draft, rank..rank + 1)))?.concat()
    };
    drawn.truncate(wanted as usize);
    Ok(if count.is_some() {
        reply_of(drawn, with_scores)
    } else {
        drawn.pop().map(|(m, _)| m).into()
    })
}

pub fn zscan(draft: &mut Draft, call: &Call) -> Answer {
    Scan::cursor(&call.args[2])?;
    let set = load(draft, call)?;
    if set.len() == 0 {
        return Ok(Scan::reply(0, []));
    }
    let scan = Scan::parse(call, Some(CollectionKind::SortedSet))?;
    let (page, next) = set.page(draft, scan.cursor, scan.count)?;
    let shown = |(member, score): Scored| {
        [member]
            .into_iter()
            .chain((!scan.omits_values).then(|| Bytes::from(float::shortest(score))))
    };
    Ok(Scan::reply(
        next,
        page.into_iter().filter(|(member, _)| scan.matches(member)).flat_map(shown),
    ))
}
