//! Sets.

use std::collections::BTreeSet;
use std::ops::Range;

use bytes::Bytes;
use ringkeep_proto::v1::{Collection, CollectionKind::Set, Element};

use super::unordered;
use crate::call::{
    Answer, Call, at_least, error, every, integer, symmetric, syntax_error, unknown_option, word,
};
use crate::draft::{Draft, Key, MAX_ORDERED_ELEMENTS, Page};
use crate::reply::Reply;

fn names(page: Page) -> Vec<Bytes> {
    page.into_iter().map(|(name, _)| name).collect()
}

/// A small set of integers is in their order, as in Valkey.
fn set_of(mut members: Vec<Bytes>) -> Reply {
    if members.len() as u64 <= MAX_ORDERED_ELEMENTS && members.iter().all(|m| integer(m).is_some())
    {
        members.sort_by_cached_key(|member| integer(member));
    }
    Reply::Set(members.into_iter().map(Into::into).collect())
}

fn add(draft: &mut Draft, key: &Key, members: &[Bytes]) -> Answer<u64> {
    let changes = members.iter().map(|member| Element::new(member.clone(), Some(Bytes::new())));
    Ok(unordered::change(draft, key, Set, changes)?.0)
}

pub fn sadd(draft: &mut Draft, call: &Call) -> Answer {
    add(draft, &call.key(1), &call.args[2..]).map(Into::into)
}

pub fn srem(draft: &mut Draft, call: &Call) -> Answer {
    unordered::remove(draft, &call.key(1), Set, &call.args[2..]).map(Into::into)
}

pub fn scard(draft: &mut Draft, call: &Call) -> Answer {
    Ok(draft.collection(&call.key(1), Set)?.length.into())
}

pub fn sismember(draft: &mut Draft, call: &Call) -> Answer {
    Ok(draft.element(&call.key(1), Set, &call.args[2])?.is_some().into())
}

pub fn smismember(draft: &mut Draft, call: &Call) -> Answer {
    Ok(Reply::bulks(
        draft.elements(&call.key(1), Set, &call.args[2..])?.iter().map(Option::is_some),
    ))
}

pub fn smembers(draft: &mut Draft, call: &Call) -> Answer {
    draft.all(&call.key(1), Set).map(names).map(set_of)
}

pub fn smove(draft: &mut Draft, call: &Call) -> Answer {
    let (from, to, member) = (call.key(1), call.key(2), &call.args[3..]);
    let found = every([&from, &to].into_iter().map(|key| draft.element(key, Set, &member[0])));
    if draft.head(&from)?.is_none() {
        return Ok(false.into());
    }
    let is_member = found?[0].is_some();
    if is_member && from != to {
        unordered::remove(draft, &from, Set, member)?;
        add(draft, &to, member)?;
    }
    Ok(is_member.into())
}

fn count_of<T>(call: &Call, parse: impl Fn(&[u8]) -> Answer<T>) -> Answer<Option<T>> {
    match &call.args[2..] {
        [] => Ok(None),
        [count] => parse(count).map(Some),
        _ => Err(syntax_error()),
    }
}

pub fn spop(draft: &mut Draft, call: &Call) -> Answer {
    let count =
        count_of(call, |text| at_least(0, text, "value is out of range, must be positive"))?;
    let mut drawn = names(unordered::draw(draft, &call.key(1), Set, count.unwrap_or(1) as i64)?);
    unordered::remove(draft, &call.key(1), Set, &drawn)?;
    Ok(if count.is_some() { set_of(drawn) } else { drawn.pop().into() })
}

pub fn srandmember(draft: &mut Draft, call: &Call) -> Answer {
    let count = count_of(call, symmetric)?;
    let mut drawn = names(unordered::draw(draft, &call.key(1), Set, count.unwrap_or(1))?);
    Ok(if count.is_some() { Reply::bulks(drawn) } else { drawn.pop().into() })
}

pub fn sscan(draft: &mut Draft, call: &Call) -> Answer {
    unordered::scan(draft, call, Set)
}

#[derive(Clone, Copy, PartialEq)]
pub enum Combination {
    Difference,
    Intersection,
    Union,
}

/// Of the keys at `places`.
fn combine(
    draft: &mut Draft,
    call: &Call,
    places: Range<usize>,
    how: Combination,
) -> Answer<Vec<Bytes>> {
    let mut keys: Vec<_> = places.map(|at| call.key(at)).collect();
    let sizes = every(keys.iter().map(|key| draft.collection(key, Set).map(|set| set.length)))?;
    if how == Combination::Union {
        let all =
            every(keys.iter().collect::<BTreeSet<_>>().into_iter().map(|key| draft.all(key, Set)))?;
        return Ok(all.into_iter().flat_map(names).collect::<BTreeSet<_>>().into_iter().collect());
    }
    // Only one set is read whole. Its members are looked up in the others.
    let intersects = how == Combination::Intersection;
    let smallest = (0..keys.len()).min_by_key(|&at| sizes[at]).filter(|_| intersects);
    let mut members = names(draft.all(&keys.swap_remove(smallest.unwrap_or(0)), Set)?);
    let others = keys.iter().collect::<BTreeSet<_>>().into_iter();
    let verdicts = every(others.map(|key| {
        let found = draft.elements(key, Set, &members)?;
        members = members
            .drain(..)
            .zip(found)
            .filter(|(_, found)| found.is_some() == intersects)
            .map(|(m, _)| m)
            .collect();
        Ok(())
    }));
    verdicts.map(|_| members)
}

pub fn combined(draft: &mut Draft, call: &Call, how: Combination) -> Answer {
    combine(draft, call, 1..call.args.len(), how).map(set_of)
}

pub fn store_combined(draft: &mut Draft, call: &Call, how: Combination) -> Answer {
    let members = combine(draft, call, 2..call.args.len(), how)?;
    let length = members.len() as u64;
    let set = Collection { kind: Set.into(), length, ..Default::default() };
    let elements = members.into_iter().map(|name| Element::new(name, Some(Bytes::new())));
    draft.replace_elements(&call.key(1), set, elements);
    Ok(length.into())
}

pub fn sintercard(draft: &mut Draft, call: &Call) -> Answer {
    let end = (at_least(1, &call.args[1], "numkeys should be greater than 0")? as usize)
        .saturating_add(2);
    let options = call
        .args
        .get(end..)
        .ok_or_else(|| error("Number of keys can't be greater than number of args"))?;
    let mut limit = 0;
    for option in options.chunks(2) {
        match option {
            [name, value] if word(name) == b"LIMIT" => {
                limit = at_least(0, value, "LIMIT can't be negative")?
            }
            _ => return Err(unknown_option(&option[0])),
        }
    }
    let count = combine(draft, call, 2..end, Combination::Intersection)?.len() as u64;
    Ok(if limit == 0 { count } else { count.min(limit) }.into())
}
