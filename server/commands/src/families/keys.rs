//! Commands on named keys of any kind.

use std::collections::BTreeSet;

use ringkeep_proto::v1::{CollectionKind as Kind, Element, Level};

use super::keyspace::database;
use crate::call::{Answer, Call, error, every, integer, syntax_error, unknown_option, word};
use crate::draft::{Draft, Head, Key};
use crate::reply::{OK, Reply};

fn count_present(draft: &mut Draft, keys: impl Iterator<Item = Key>) -> Answer<usize> {
    Ok(every(keys.map(|key| draft.head(&key)))?.into_iter().flatten().count())
}

pub fn exists(draft: &mut Draft, call: &Call) -> Answer {
    count_present(draft, (1..call.args.len()).map(|at| call.key(at))).map(Into::into)
}

pub fn del(draft: &mut Draft, call: &Call) -> Answer {
    let keys: BTreeSet<_> = (1..call.args.len()).map(|at| call.key(at)).collect();
    let deleted = count_present(draft, keys.iter().cloned())?;
    keys.into_iter().for_each(|key| draft.delete(key));
    Ok(deleted.into())
}

pub fn kind(draft: &mut Draft, call: &Call) -> Answer {
    Ok(Reply::status(draft.head(&call.key(1))?.map_or("none", |head| head.type_name())))
}

/// The head of `from`, and whether `to` is present. One fetch gets all that a string's copy needs.
fn look_at_both(draft: &mut Draft, from: &Key, to: &Key) -> Answer<(Option<Head>, bool)> {
    draft.ask_for(from);
    let mut heads = every([from, to].into_iter().map(|key| draft.head(key)))?;
    let is_taken = heads.pop().flatten().is_some();
    Ok((heads.pop().flatten(), is_taken))
}

fn duplicate(draft: &mut Draft, from: &Key, head: Head, to: &Key) -> Answer<()> {
    let Some(collection) = head.collection else {
        let value = draft.string(from)?.unwrap_or_default();
        draft.replace_with_head(to.clone(), value, head);
        return Ok(());
    };
    let all = draft.all(from, collection.kind())?;
    let element = |(name, value)| {
        let deadline_us = draft.deadline_of(from, &name);
        Element { deadline_us, ..Element::new(name, Some(value)) }
    };
    let elements: Vec<_> = all.into_iter().map(element).collect();
    draft.replace_elements(to, collection, elements);
    draft.expire(to, head.expiry);
    Ok(())
}

pub fn rename(draft: &mut Draft, call: &Call) -> Answer {
    move_key(draft, call, false).map(|_| OK)
}

pub fn renamenx(draft: &mut Draft, call: &Call) -> Answer {
    move_key(draft, call, true).map(Into::into)
}

/// Returns whether it has moved.
fn move_key(draft: &mut Draft, call: &Call, spares_target: bool) -> Answer<bool> {
    let (from, to) = (call.key(1), call.key(2));
    let (head, is_taken) = look_at_both(draft, &from, &to)?;
    let head = head.ok_or_else(|| error("no such key"))?;
    let moves = from != to && !(spares_target && is_taken);
    if moves {
        duplicate(draft, &from, head, &to)?;
        draft.delete(from);
    }
    Ok(moves)
}

pub fn copy(draft: &mut Draft, call: &Call) -> Answer {
    let (from, mut to, mut replaces) = (call.key(1), call.key(2), false);
    let mut args = call.args[3..].iter();
    while let Some(option) = args.next() {
        match &word(option)[..] {
            b"REPLACE" => replaces = true,
            b"DB" => {
                let number = args.next().ok_or_else(syntax_error)?;
                to.namespace = database(number, &call.connection()?.home())?;
            }
            _ => return Err(unknown_option(option)),
        }
    }
    call.permit(Level::Write, &to.namespace)?;
    if from == to {
        return Err(error("source and destination objects are the same"));
    }
    match look_at_both(draft, &from, &to)? {
        (Some(head), is_taken) if replaces || !is_taken => {
            duplicate(draft, &from, head, &to).map(|()| true.into())
        }
        _ => Ok(false.into()),
    }
}

pub fn move_to_database(draft: &mut Draft, call: &Call) -> Answer {
    let namespace = database(&call.args[2], &call.connection()?.home())?;
    let (from, to) = (call.key(1), Key { namespace, ..call.key(1) });
    call.permit(Level::Write, &to.namespace)?;
    if from == to {
        return Err(error("source and destination objects are the same"));
    }
    let (Some(head), false) = look_at_both(draft, &from, &to)? else { return Ok(false.into()) };
    duplicate(draft, &from, head, &to)?;
    draft.delete(from);
    Ok(true.into())
}

pub fn object(draft: &mut Draft, call: &Call) -> Answer {
    let key = call.key(2);
    draft.ask_for(&key);
    let Some(head) = draft.head(&key)? else { return Ok(Reply::Nil) };
    match &word(&call.args[1])[..] {
        b"ENCODING" => encoding(draft, &key, head.kind()).map(Into::into),
        b"REFCOUNT" => Ok(1u32.into()),
        _ => Err(error("Ringkeep keeps no time or count of each key's reads")),
    }
}

/// Valkey's word for the nearest thing. A collection that is one record is a `listpack`.
fn encoding(draft: &mut Draft, key: &Key, kind: Option<Kind>) -> Answer<&'static str> {
    Ok(match kind {
        None => match draft.string(key)?.unwrap_or_default() {
            value if integer(&value).is_some() => "int",
            value if value.len() <= 44 => "embstr",
            _ => "raw",
        },
        Some(Kind::Bitmap | Kind::Filter) => "raw",
        Some(Kind::Stream) => "stream",
        Some(_) if draft.is_packed(key) => "listpack",
        Some(Kind::List) => "quicklist",
        Some(Kind::SortedSet) => "skiplist",
        Some(Kind::Hash | Kind::Set | Kind::Unspecified) => "hashtable",
    })
}
