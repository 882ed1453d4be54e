//! What hashes and sets have in common. A set is a hash whose values are empty.

use std::collections::BTreeMap;

use bytes::Bytes;
use ringkeep_proto::collection::CURSORS;
use ringkeep_proto::limits::MAX_ELEMENTS;
use ringkeep_proto::v1::CollectionKind;

use super::keyspace::Scan;
use crate::call::{Answer, Call, past_limit};
use crate::draft::{Draft, Key, Page};

/// A draw is from this many more neighbours than it takes, which evens out the gaps between cursors.
const SPARE_ELEMENTS: usize = 16;

/// Sets and removes elements. Returns how many were added, and how many removed.
pub fn change(
    draft: &mut Draft,
    key: &Key,
    kind: CollectionKind,
    changes: impl IntoIterator<Item = (Bytes, Option<Bytes>)>,
) -> Answer<(u64, u64)> {
    let changes: BTreeMap<_, _> = changes.into_iter().collect();
    let old = draft.elements(key, kind, &changes.keys().cloned().collect::<Vec<_>>())?;
    let (mut collection, mut added, mut removed) = (draft.collection(key, kind)?, 0, 0);
    let mut made = Vec::new();
    for ((name, new), old) in changes.into_iter().zip(old) {
        match (old, &new) {
            (None, Some(_)) => added += 1,
            (Some(_), None) => removed += 1,
            (Some(_), Some(_)) if kind == CollectionKind::Hash => {}
            _ => continue,
        }
        made.push((name, new));
    }
    if !made.is_empty() {
        collection.length = (collection.length + added).saturating_sub(removed);
        draft.put_elements(key, collection, made);
    }
    Ok((added, removed))
}

pub fn remove(draft: &mut Draft, key: &Key, kind: CollectionKind, names: &[Bytes]) -> Answer<u64> {
    Ok(change(draft, key, kind, names.iter().map(|name| (name.clone(), None)))?.1)
}

/// Up to `count` distinct elements at random; or, if that is negative, so many that may repeat.
pub fn draw(draft: &mut Draft, key: &Key, kind: CollectionKind, count: i64) -> Answer<Page> {
    let (mut rng, wanted) = (draft.rng(), count.unsigned_abs() as usize);
    let (start, enough) = (rng.u64(..CURSORS), wanted.saturating_add(SPARE_ELEMENTS));
    let mut pool = match draft.collection(key, kind)?.length as usize {
        0 => return Ok(Page::new()),
        _ if count < 0 && wanted > MAX_ELEMENTS => {
            return Err(past_limit("the count is past the limit of 100,000"));
        }
        length if length <= 2 * enough.min(length) => draft.all(key, kind)?,
        _ => {
            let (mut pool, _) = draft.page(key, kind, start, enough)?;
            if pool.len() < enough {
                pool.extend(draft.page(key, kind, 0, enough - pool.len())?.0);
            }
            pool
        }
    };
    if count < 0 {
        draft.afford(wanted)?;
        return Ok((0..wanted).filter_map(|_| rng.choice(&pool).cloned()).collect());
    }
    rng.shuffle(&mut pool);
    pool.truncate(wanted);
    Ok(pool)
}

pub fn scan(draft: &mut Draft, call: &Call, kind: CollectionKind) -> Answer {
    Scan::cursor(&call.args[2])?;
    if draft.collection(&call.key(1), kind)?.length == 0 {
        return Ok(Scan::reply(0, []));
    }
    let scan = Scan::parse(call, Some(kind))?;
    let (page, next) = draft.page(&call.key(1), kind, scan.cursor, scan.count)?;
    let shown = if kind == CollectionKind::Hash && !scan.omits_values { 2 } else { 1 };
    let found = page.into_iter().filter(|(name, _)| scan.matches(name));
    Ok(Scan::reply(next, found.flat_map(|(name, value)| [name, value].into_iter().take(shown))))
}
