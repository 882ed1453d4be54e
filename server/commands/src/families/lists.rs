//! The commands on lists.

use bytes::Bytes;

use super::blocking;
use super::list::{End, List, places};
use crate::call::{Answer, Call, at_least, error, every, symmetric, unknown_option, word};
use crate::draft::{Draft, Key};
use crate::reply::{OK, Reply};

fn load(draft: &mut Draft, call: &Call) -> Answer<List> {
    List::load(draft, call.key(1))
}

const ENDS: [&[u8]; 2] = [b"LEFT", b"RIGHT"];

/// A negative index counts from the end.
fn place(list: &List, index: i64) -> Option<u64> {
    let base = if index < 0 { list.len() } else { 0 };
    base.checked_add_signed(index).filter(|&place| place < list.len())
}

pub fn push_if_present(draft: &mut Draft, call: &Call, end: End) -> Answer {
    if load(draft, call)?.len() == 0 { Ok(0u64.into()) } else { push(draft, call, end) }
}

pub fn push(draft: &mut Draft, call: &Call, end: End) -> Answer {
    let mut list = load(draft, call)?;
    call.args[2..].iter().for_each(|value| list.push(end, value.clone()));
    let length = list.len();
    list.save(draft).map(|()| length.into())
}

/// The nearest to the end comes first.
fn take(draft: &mut Draft, mut list: List, end: End, count: u64) -> Answer<Vec<Bytes>> {
    let range = end.nearest(count, list.len());
    let mut items = list.read(draft, range.clone())?;
    if end == End::Right {
        items.reverse();
    }
    if !items.is_empty() {
        list.remove(draft, [range])?;
        list.save(draft)?;
    }
    Ok(items)
}

pub fn pop(draft: &mut Draft, call: &Call, end: End) -> Answer {
    let count = match &call.args[2..] {
        [] => None,
        [count] => Some(at_least(0, count, "value is out of range, must be positive")?),
        _ => return Err(call.wrong_arity()),
    };
    let list = load(draft, call)?;
    Ok(match count {
        None => take(draft, list, end, 1)?.pop().into(),
        Some(_) if list.len() == 0 => Reply::NilArray,
        Some(count) => Reply::bulks(take(draft, list, end, count)?),
    })
}

/// The key and items of the first of these arguments that has any.
fn take_first(
    draft: &mut Draft,
    call: &Call,
    keys: std::ops::Range<usize>,
    (end, count): (End, u64),
) -> Answer<Option<(Bytes, Vec<Bytes>)>> {
    every(keys.clone().map(|at| draft.head(&call.key(at))))?;
    for at in keys {
        let list = List::load(draft, call.key(at))?;
        if list.len() > 0 {
            return Ok(Some((call.args[at].clone(), take(draft, list, end, count)?)));
        }
    }
    Ok(None)
}

pub fn blocking_pop(draft: &mut Draft, call: &Call, end: End) -> Answer {
    let last = call.args.len() - 1;
    blocking::timeout(&call.args[last])?;
    let taken = take_first(draft, call, 1..last, (end, 1))?;
    Ok(taken.map_or(Reply::NilArray, |(key, items)| Reply::bulks([key].into_iter().chain(items))))
}

/// `LMPOP` and `BLMPOP`, whose count of keys is at this argument.
pub fn pop_many(draft: &mut Draft, call: &Call, at: usize) -> Answer {
    let (keys, end, count) = blocking::parse_many(call, at, ENDS)?;
    let taken = take_first(draft, call, keys, (end, count))?;
    Ok(taken.map_or(Reply::NilArray, |(key, items)| {
        Reply::Array(vec![key.into(), Reply::bulks(items)])
    }))
}

fn transfer(draft: &mut Draft, (from, from_end): (Key, End), (to, to_end): (Key, End)) -> Answer {
    every([&from, &to].into_iter().map(|key| draft.head(key)))?;
    let mut source = List::load(draft, from.clone())?;
    if source.len() == 0 {
        return Ok(Reply::Nil);
    }
    let (mut target, range) = (List::load(draft, to.clone())?, from_end.nearest(1, source.len()));
    let item = source.read(draft, range.clone())?.pop().unwrap_or_default();
    source.remove(draft, [range])?;
    if from == to {
        // One save, so that a list of one item is never empty, which would end its TTL.
        target = source;
    } else {
        source.save(draft)?;
    }
    target.push(to_end, item.clone());
    target.save(draft).map(|()| item.into())
}

/// And `BLMOVE`.
pub fn lmove(draft: &mut Draft, call: &Call) -> Answer {
    let (from, to) = (End::parse(&call.args[3], ENDS)?, End::parse(&call.args[4], ENDS)?);
    call.args.get(5).map(|text| blocking::timeout(text)).transpose()?;
    transfer(draft, (call.key(1), from), (call.key(2), to))
}

/// And `BRPOPLPUSH`.
pub fn rpoplpush(draft: &mut Draft, call: &Call) -> Answer {
    call.args.get(3).map(|text| blocking::timeout(text)).transpose()?;
    transfer(draft, (call.key(1), End::Right), (call.key(2), End::Left))
}

pub fn llen(draft: &mut Draft, call: &Call) -> Answer {
    Ok(load(draft, call)?.len().into())
}

pub fn lindex(draft: &mut Draft, call: &Call) -> Answer {
    let list = load(draft, call)?;
    match if list.len() == 0 { None } else { place(&list, call.integer(2)?) } {
        Some(place) => Ok(list.read(draft, place..place + 1)?.pop().into()),
        None => Ok(Reply::Nil),
    }
}

pub fn lset(draft: &mut Draft, call: &Call) -> Answer {
    let mut list = Some(load(draft, call)?)
        .filter(|list| list.len() > 0)
        .ok_or_else(|| error("no such key"))?;
    let place = place(&list, call.integer(2)?).ok_or_else(|| error("index out of range"))?;
    list.set(place, call.args[3].clone());
    list.save(draft).map(|()| OK)
}

pub fn lrange(draft: &mut Draft, call: &Call) -> Answer {
    let (start, stop, list) = (call.integer(2)?, call.integer(3)?, load(draft, call)?);
    list.read(draft, places(list.len(), start, stop)).map(Reply::bulks)
}

pub fn ltrim(draft: &mut Draft, call: &Call) -> Answer {
    let (start, stop, list) = (call.integer(2)?, call.integer(3)?, load(draft, call)?);
    if list.len() > 0 {
        let kept =
            Some(places(list.len(), start, stop)).filter(|kept| !kept.is_empty()).unwrap_or(0..0);
        list.trim(draft, kept)?;
    }
    Ok(OK)
}

pub fn linsert(draft: &mut Draft, call: &Call) -> Answer {
    let offset = match &word(&call.args[2])[..] {
        b"BEFORE" => 0,
        b"AFTER" => 1,
        _ => return Err(unknown_option(&call.args[2])),
    };
    let mut list = load(draft, call)?;
    let Some(pivot) = list.find(draft, &call.args[3], (End::Left, u64::MAX), 1)?.pop() else {
        return Ok(Reply::Integer(if list.len() == 0 { 0 } else { -1 }));
    };
    list.insert(pivot + offset, call.args[4].clone());
    let length = list.len();
    list.save(draft).map(|()| length.into())
}

pub fn lrem(draft: &mut Draft, call: &Call) -> Answer {
    let (count, mut list) = (symmetric(&call.args[2])?, load(draft, call)?);
    let (from, most) = (if count < 0 { End::Right } else { End::Left }, count.unsigned_abs());
    let mut found =
        list.find(draft, &call.args[3], (from, u64::MAX), if most == 0 { u64::MAX } else { most })?;
    found.sort_unstable();
    if !found.is_empty() {
        list.remove(draft, found.iter().map(|&place| place..place + 1))?;
        list.save(draft)?;
    }
    Ok(found.len().into())
}

pub fn lpos(draft: &mut Draft, call: &Call) -> Answer {
    let (mut rank, mut count, mut within) = (1, None, 0);
    for option in call.args[3..].chunks(2) {
        match (&word(&option[0])[..], option.get(1)) {
            (b"RANK", Some(value)) => rank = symmetric(value)?,
            (b"COUNT", Some(value)) => count = Some(at_least(0, value, "COUNT can't be negative")?),
            (b"MAXLEN", Some(value)) => within = at_least(0, value, "MAXLEN can't be negative")?,
            _ => return Err(unknown_option(&option[0])),
        }
        if rank == 0 {
            return Err(error(
                "RANK can't be zero: use 1 to start from the first match, or -1 from the last",
            ));
        }
    }
    let (from, skipped) = (if rank < 0 { End::Right } else { End::Left }, rank.unsigned_abs() - 1);
    let [most, within] =
        [count.unwrap_or(1), within].map(|limit| if limit == 0 { u64::MAX } else { limit });
    let found = load(draft, call)?.find(
        draft,
        &call.args[2],
        (from, within),
        most.saturating_add(skipped),
    )?;
    let mut found = found.into_iter().skip(skipped as usize);
    Ok(if count.is_some() { Reply::bulks(found) } else { found.next().into() })
}
