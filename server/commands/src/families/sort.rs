//! `SORT`, of a list, a set or a sorted set. Its patterns may read any keys.

use std::cmp::Ordering;

use bytes::Bytes;
use ringkeep_proto::v1::CollectionKind;

use super::list::List;
use super::sorted::set::SortedSet;
use crate::call::{Answer, Call, Stop, error, every, parse_integer, unknown_option, word};
use crate::draft::{Draft, Key};
use crate::float;
use crate::reply::Reply;

#[derive(Default)]
struct Options<'a> {
    by: Option<&'a Bytes>,
    gets: Vec<&'a Bytes>,
    limit: Option<(i64, i64)>,
    is_descending: bool,
    is_alpha: bool,
    target: Option<&'a Bytes>,
}

impl<'a> Options<'a> {
    fn parse(mut args: &'a [Bytes], may_store: bool) -> Answer<Self> {
        let mut options = Self::default();
        while let [option, rest @ ..] = args {
            let name = word(option);
            match (&name[..], rest) {
                (b"ASC" | b"DESC", _) => options.is_descending = name == b"DESC",
                (b"ALPHA", _) => options.is_alpha = true,
                (b"LIMIT", [offset, count, ..]) => {
                    options.limit = Some((parse_integer(offset)?, parse_integer(count)?))
                }
                (b"STORE", [target, ..]) if may_store => options.target = Some(target),
                (b"BY", [pattern, ..]) => options.by = Some(pattern),
                (b"GET", [pattern, ..]) => options.gets.push(pattern),
                _ => return Err(unknown_option(option)),
            }
            args = match &name[..] {
                b"LIMIT" => &rest[2..],
                b"STORE" | b"BY" | b"GET" => &rest[1..],
                _ => rest,
            };
        }
        Ok(options)
    }
}

/// `#` is the item itself. Otherwise the item takes the place of `*`, and a field may follow `->`.
fn look_up(draft: &mut Draft, call: &Call, pattern: &Bytes, item: &Bytes) -> Answer<Option<Bytes>> {
    if pattern == "#" {
        return Ok(Some(item.clone()));
    }
    let Some(star) = memchr::memchr(b'*', pattern) else { return Ok(None) };
    let rest = pattern.slice(star + 1..);
    let arrow = memchr::memmem::find(&rest, b"->").filter(|at| at + 2 < rest.len());
    let name = [&pattern[..star], item, &rest[..arrow.unwrap_or(rest.len())]].concat();
    draft.afford(1)?;
    let key = Key { namespace: call.namespace.clone(), name: name.into() };
    let found = match arrow {
        Some(at) => draft.element(&key, CollectionKind::Hash, &rest.slice(at + 2..)),
        None => draft.string(&key),
    };
    if let Err(Stop::Refused(_)) = found { Ok(None) } else { found }
}

/// Also says whether they have an order of their own.
fn items_of(draft: &mut Draft, key: Key) -> Answer<(Vec<Bytes>, bool)> {
    Ok(match draft.head(&key)?.and_then(|head| head.kind()) {
        Some(CollectionKind::Set) => (
            draft.all(&key, CollectionKind::Set)?.into_iter().map(|(name, _)| name).collect(),
            false,
        ),
        Some(CollectionKind::SortedSet) => {
            let all = SortedSet::load(draft, key)?.all(draft)?;
            (all.into_iter().map(|(member, _)| member).collect(), true)
        }
        _ => {
            let list = List::load(draft, key)?;
            (list.read(draft, 0..list.len())?, true)
        }
    })
}

fn sort_by(items: &mut Vec<Bytes>, weights: Vec<Option<Bytes>>, is_alpha: bool) -> Answer<()> {
    let mut all = Vec::with_capacity(items.len());
    for (item, weight) in items.drain(..).zip(weights) {
        // As in C, a number ends at a zero byte.
        let number = weight
            .as_ref()
            .filter(|_| !is_alpha)
            .map_or(Some(0.0), |text| float::double(text.split(|&byte| byte == 0).next()?));
        let number =
            number.ok_or_else(|| error("One or more scores can't be converted into double"))?;
        all.push((number, weight.filter(|_| is_alpha), item));
    }
    all.sort_unstable_by(|a, b| a.partial_cmp(b).unwrap_or(Ordering::Equal));
    items.extend(all.into_iter().map(|(.., item)| item));
    Ok(())
}

pub fn sort(draft: &mut Draft, call: &Call, may_store: bool) -> Answer {
    let options = Options::parse(&call.args[2..], may_store)?;
    let (mut items, has_order) = items_of(draft, call.key(1))?;
    match options.by {
        Some(pattern) if !pattern.contains(&b'*') && has_order => {}
        Some(pattern) if !pattern.contains(&b'*') => items.sort_unstable(),
        by => {
            let weight = |item| look_up(draft, call, by.unwrap_or(&Bytes::from_static(b"#")), item);
            let weights = every(items.iter().map(weight))?;
            sort_by(&mut items, weights, options.is_alpha)?;
        }
    }
    if options.is_descending {
        items.reverse();
    }
    // A negative count takes all.
    let (offset, count) = options.limit.unwrap_or((0, -1));
    let items = items.iter().skip(offset.max(0) as usize).take(count as usize);
    let found = match &options.gets[..] {
        [] => items.cloned().map(Some).collect(),
        gets => {
            let wanted = items.flat_map(|item| gets.iter().map(move |pattern| (pattern, item)));
            every(wanted.map(|(pattern, item)| look_up(draft, call, pattern, item)))?
        }
    };
    let Some(name) = options.target else { return Ok(Reply::bulks(found)) };
    let (count, target) =
        (found.len(), Key { namespace: call.namespace.clone(), name: name.clone() });
    List::replace(draft, target, found.into_iter().map(Option::unwrap_or_default).collect());
    Ok(count.into())
}
