//! Hashes.

use bytes::Bytes;
use ringkeep_proto::v1::CollectionKind::Hash;
use ringkeep_proto::v1::Element;
use rustc_apfloat::Float;

use super::{strings, unordered};
use crate::call::{Answer, Call, error, integer};
use crate::draft::Draft;
use crate::float;
use crate::reply::{OK, Reply};

fn field(draft: &mut Draft, call: &Call) -> Answer<Option<Bytes>> {
    draft.element(&call.key(1), Hash, &call.args[2])
}

/// The field has been read. It keeps its deadline.
fn set_field(draft: &mut Draft, call: &Call, value: Bytes) -> Answer<()> {
    let (key, name) = (call.key(1), call.args[2].clone());
    let deadline_us = draft.deadline_of(&key, &name);
    let field = Element { deadline_us, ..Element::new(name, Some(value)) };
    unordered::change(draft, &key, Hash, [field]).map(drop)
}

pub fn hset(draft: &mut Draft, call: &Call) -> Answer {
    let (pairs, []) = call.args[2..].as_chunks() else { return Err(call.wrong_arity()) };
    let changes = pairs.iter().map(|[name, value]| Element::new(name.clone(), Some(value.clone())));
    let (added, _) = unordered::change(draft, &call.key(1), Hash, changes)?;
    Ok(added.into())
}

pub fn hmset(draft: &mut Draft, call: &Call) -> Answer {
    hset(draft, call).map(|_| OK)
}

pub fn hsetnx(draft: &mut Draft, call: &Call) -> Answer {
    let is_absent = field(draft, call)?.is_none();
    if is_absent {
        set_field(draft, call, call.args[3].clone())?;
    }
    Ok(is_absent.into())
}

pub fn hget(draft: &mut Draft, call: &Call) -> Answer {
    field(draft, call).map(Into::into)
}

pub fn hmget(draft: &mut Draft, call: &Call) -> Answer {
    draft.elements(&call.key(1), Hash, &call.args[2..]).map(Reply::bulks)
}

pub fn hexists(draft: &mut Draft, call: &Call) -> Answer {
    Ok(field(draft, call)?.is_some().into())
}

pub fn hstrlen(draft: &mut Draft, call: &Call) -> Answer {
    Ok(field(draft, call)?.unwrap_or_default().len().into())
}

pub fn hlen(draft: &mut Draft, call: &Call) -> Answer {
    Ok(draft.collection(&call.key(1), Hash)?.length.into())
}

pub fn hdel(draft: &mut Draft, call: &Call) -> Answer {
    unordered::remove(draft, &call.key(1), Hash, &call.args[2..]).map(Into::into)
}

pub fn hgetdel(draft: &mut Draft, call: &Call) -> Answer {
    let (key, names) = (call.key(1), &call.args[4..]);
    if call.integer(3)? != names.len() as i64 {
        return Err(error(
            "numfields should be greater than 0 and match the provided number of fields",
        ));
    }
    let (mut values, mut seen) =
        (draft.elements(&key, Hash, names)?, std::collections::BTreeSet::new());
    names
        .iter()
        .zip(&mut values)
        .filter(|(name, _)| !seen.insert(*name))
        .for_each(|(_, value)| *value = None);
    unordered::remove(draft, &key, Hash, names)?;
    Ok(Reply::bulks(values))
}

pub fn hgetall(draft: &mut Draft, call: &Call) -> Answer {
    let all = draft.all(&call.key(1), Hash)?.into_iter();
    Ok(Reply::Map(all.flat_map(|(name, value)| [name.into(), value.into()]).collect()))
}

pub fn hkeys(draft: &mut Draft, call: &Call) -> Answer {
    Ok(Reply::bulks(draft.all(&call.key(1), Hash)?.into_iter().map(|(name, _)| name)))
}

pub fn hvals(draft: &mut Draft, call: &Call) -> Answer {
    Ok(Reply::bulks(draft.all(&call.key(1), Hash)?.into_iter().map(|(_, value)| value)))
}

pub fn hincrby(draft: &mut Draft, call: &Call) -> Answer {
    let step = call.integer(3)?;
    let old = field(draft, call)?.map_or(Some(0), |old| integer(&old));
    let sum = strings::add(old.ok_or_else(|| error("hash value is not an integer"))?, step)?;
    set_field(draft, call, sum.to_string().into()).map(|()| sum.into())
}

pub fn hincrbyfloat(draft: &mut Draft, call: &Call) -> Answer {
    let step = Some(float::parse_argument(&call.args[3])?).filter(|step| step.is_finite());
    let step = step.ok_or_else(|| error("value is NaN or Infinity"))?;
    let old = field(draft, call)?
        .map(|old| float::parse(&old).ok_or_else(|| error("hash value is not a float")));
    let sum = Bytes::from(float::add(old.transpose()?, step)?);
    set_field(draft, call, sum.clone()).map(|()| sum.into())
}

pub fn hrandfield(draft: &mut Draft, call: &Call) -> Answer {
    let (count, with_values) = unordered::parse_draw(call, b"WITHVALUES")?;
    let mut drawn = unordered::draw(draft, &call.key(1), Hash, count.unwrap_or(1))?.into_iter();
    Ok(match count {
        None => drawn.next().map(|(name, _)| name).into(),
        Some(_) if with_values => {
            Reply::Pairs(drawn.flat_map(|(name, value)| [name.into(), value.into()]).collect())
        }
        Some(_) => Reply::bulks(drawn.map(|(name, _)| name)),
    })
}

pub fn hscan(draft: &mut Draft, call: &Call) -> Answer {
    unordered::scan(draft, call, Hash)
}
