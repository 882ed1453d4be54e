//! What hashes and sets have in common. A set is a hash whose values are empty.

use bytes::Bytes;
use foldhash::HashMap;
use ringkeep_proto::collection::CURSORS;
use ringkeep_proto::limits::MAX_UNIT_ITEMS;
use ringkeep_proto::v1::{CollectionKind, Element};

use super::keyspace::Scan;
use crate::call::{Answer, Call, error, past_limit, symmetric, syntax_error, unknown_option, word};
use crate::draft::{Draft, Key, Page};

/// A draw is from this many more neighbours than it takes, which evens out the gaps between cursors.
const SPARE_ELEMENTS: usize = 16;

/// Sets and removes elements. Returns how many were added, and how many removed.
pub fn change(
    draft: &mut Draft,
    key: &Key,
    kind: CollectionKind,
    changes: impl IntoIterator<Item = Element>,
) -> Answer<(u64, u64)> {
    let changes: Vec<_> = changes.into_iter().collect();
    let names: Vec<_> = changes.iter().map(|element| element.name.clone()).collect();
    let stored = draft.elements(key, kind, &names)?;
    let (mut collection, mut added, mut removed) = (draft.collection(key, kind)?, 0, 0);
    let (mut made, mut is_present) = (Vec::new(), HashMap::default());
    for ((name, change), stored) in names.iter().zip(changes).zip(stored) {
        let was_present = match names.len() {
            1 => stored.is_some(),
            _ => is_present.insert(name, change.value.is_some()).unwrap_or(stored.is_some()),
        };
        match (was_present, change.value.is_some()) {
            (false, true) => added += 1,
            (true, false) => removed += 1,
            (true, true) if kind == CollectionKind::Hash => {}
            _ => continue,
        }
        made.push(change);
    }
    if !made.is_empty() {
        collection.length = (collection.length + added).saturating_sub(removed);
        draft.put_elements(key, collection, made);
    }
    Ok((added, removed))
}

pub fn remove(draft: &mut Draft, key: &Key, kind: CollectionKind, names: &[Bytes]) -> Answer<u64> {
    Ok(change(draft, key, kind, names.iter().map(|name| Element::new(name.clone(), None)))?.1)
}

/// The count of a command that draws at random, and whether it has the option for values.
pub fn parse_draw(call: &Call, option_word: &[u8]) -> Answer<(Option<i64>, bool)> {
    let count = call.args.get(2).map(|count| symmetric(count)).transpose()?;
    let with_values = match call.args.get(3..).unwrap_or_default() {
        [] => false,
        [option] if word(option) == option_word => true,
        [option] => return Err(unknown_option(option)),
        _ => return Err(syntax_error()),
    };
    if with_values && count.is_some_and(|count| count.abs() > i64::MAX / 2) {
        return Err(error("value is out of range"));
    }
    Ok((count, with_values))
}

pub fn afford_draw(draft: &mut Draft, count: u64) -> Answer<()> {
    if count > MAX_UNIT_ITEMS as u64 {
        return Err(past_limit("the count is past the limit of a million"));
    }
    draft.afford(count as usize)
}

/// Up to `count` distinct elements at random; or, if that is negative, so many that may repeat.
pub fn draw(draft: &mut Draft, key: &Key, kind: CollectionKind, count: i64) -> Answer<Page> {
    let (mut rng, wanted) = (draft.rng(), count.unsigned_abs() as usize);
    let (start, enough) = (rng.u64(..CURSORS), wanted.saturating_add(SPARE_ELEMENTS));
    let mut pool = match draft.collection(key, kind)?.length as usize {
        0 => return Ok(Page::new()),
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
        afford_draw(draft, wanted as u64)?;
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
