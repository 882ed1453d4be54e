//! The commands on a stream's entries. [`read`] has `XREAD` and `XREADGROUP`, [`groups`] and [`pending`]
//! those on consumer groups, and [`info`] has `XINFO`.
//!
//! Ids and idle times come from cluster time. An id is always above the stream's last, so ids rise
//! through a failover whatever the clocks do.

pub mod groups;
mod id;
pub mod info;
pub mod pending;
mod progress;
pub mod read;
mod stream;

use std::collections::BTreeSet;

use bytes::Bytes;

use self::id::Id;
use self::stream::{ALL_IDS, Stream, show_entry};
use super::list::End;
use crate::call::{
    Answer, Call, at_least, error, parse_integer, syntax_error, unknown_option, word,
};
use crate::draft::Draft;
use crate::reply::{OK, Reply};

/// `~` trims only so many entries at a time, as Valkey does with small ones.
const TRIM_STEP: u64 = 100;
const DEFAULT_TRIM_LIMIT: u64 = 100 * TRIM_STEP;

#[derive(Clone, Copy)]
enum Threshold {
    Length(u64),
    Id(Id),
}

/// The options of `XADD` and `XTRIM`.
#[derive(Default)]
struct Options {
    threshold: Option<Threshold>,
    is_approximate: bool,
    limit: Option<u64>,
    only_if_present: bool,
}

fn load(draft: &mut Draft, call: &Call) -> Answer<Stream> {
    Stream::load(draft, call.key(1))
}

fn parse_ids(texts: &[Bytes]) -> Answer<Vec<Id>> {
    texts.iter().map(|text| Id::parse(text)).collect()
}

impl Options {
    /// Also returns the arguments from the first that is no option.
    fn parse(mut args: &[Bytes], adds: bool) -> Answer<(Self, &[Bytes])> {
        let mut options = Self::default();
        while let [option, rest @ ..] = args {
            let name = word(option);
            args = match (&name[..], rest) {
                (b"MAXLEN" | b"MINID", [_, ..]) if options.threshold.is_some() => {
                    return Err(error(
                        "syntax error, MAXLEN and MINID options at the same time are not compatible",
                    ));
                }
                (b"MAXLEN" | b"MINID", [sign, ..]) => {
                    let at = usize::from(rest.len() > 1 && (sign == "~" || sign == "="));
                    options.is_approximate = at == 1 && sign == "~";
                    options.threshold = Some(match &name[..] {
                        b"MINID" => Threshold::Id(Id::parse(&rest[at])?),
                        _ => Threshold::Length(at_least(
                            0,
                            &rest[at],
                            "The MAXLEN argument must be >= 0.",
                        )?),
                    });
                    &rest[at + 1..]
                }
                (b"LIMIT", [limit, rest @ ..]) => {
                    options.limit = Some(at_least(0, limit, "The LIMIT argument must be >= 0.")?);
                    rest
                }
                (b"NOMKSTREAM", _) if adds => {
                    options.only_if_present = true;
                    rest
                }
                _ => break,
            };
        }
        if options.limit.is_some() && !options.is_approximate {
            return Err(error("syntax error, LIMIT cannot be used without the special ~ option"));
        }
        Ok((options, args))
    }

    /// Returns how many entries have gone.
    fn trim(&self, draft: &mut Draft, stream: &mut Stream) -> Answer<u64> {
        let Some(threshold) = self.threshold else { return Ok(0) };
        let all = stream.locate(draft, ALL_IDS)?;
        let length = all.end - all.start;
        let mut count = match threshold {
            Threshold::Length(most) => length.saturating_sub(most),
            Threshold::Id(least) => {
                stream.locate(draft, least..=Id::MAX)?.start.saturating_sub(all.start)
            }
        };
        if self.is_approximate {
            let limit = self
                .limit
                .map_or(DEFAULT_TRIM_LIMIT, |limit| if limit == 0 { u64::MAX } else { limit });
            count = count.min(limit);
            count -= if count < length { count % TRIM_STEP } else { 0 };
        }
        stream.remove_entries(draft, all.start..all.start + count).map(|()| count)
    }
}

pub fn xadd(draft: &mut Draft, call: &Call) -> Answer {
    let (options, rest) = Options::parse(&call.args[2..], true)?;
    let [id, parts @ ..] = rest else { return Err(call.wrong_arity()) };
    // The least that it may be, and whether only that will do.
    let (least, given_ms, is_exact) = match id.strip_suffix(b"-*") {
        _ if id == "*" => (Id::new(draft.now_ms(), 0), None, false),
        Some(ms) if !ms.contains(&b'-') => Id::parse(ms).map(|id| (id, Some(id.ms()), false))?,
        _ => (Id::parse(id)?, None, true),
    };
    if parts.is_empty() || !parts.len().is_multiple_of(2) {
        return Err(call.wrong_arity());
    }
    if is_exact && least == Id::MIN {
        return Err(error("The ID specified in XADD must be greater than 0-0"));
    }
    let mut stream = load(draft, call)?;
    if options.only_if_present && !stream.exists() {
        return Ok(Reply::Nil);
    }
    let next = stream.summary.last_id().next();
    let id = least.max(next.ok_or_else(|| {
        error("The stream has exhausted the last possible ID, unable to add more items")
    })?);
    if (is_exact && id != least) || given_ms.is_some_and(|ms| ms != id.ms()) {
        return Err(error(
            "The ID specified in XADD is equal or smaller than the target stream top item",
        ));
    }
    stream.append(draft, id, parts)?;
    if options.trim(draft, &mut stream)? > 0 {
        draft.announce(stream.key(), "xtrim");
    }
    stream.save(draft).map(|()| id.into())
}

pub fn xtrim(draft: &mut Draft, call: &Call) -> Answer {
    let (options @ Options { threshold: Some(_), .. }, []) =
        Options::parse(&call.args[2..], false)?
    else {
        return Err(syntax_error());
    };
    let mut stream = load(draft, call)?;
    let count = options.trim(draft, &mut stream)?;
    if count > 0 {
        stream.save(draft)?;
    }
    Ok(count.into())
}

pub fn xlen(draft: &mut Draft, call: &Call) -> Answer {
    load(draft, call)?.len(draft).map(Into::into)
}

pub fn range(draft: &mut Draft, call: &Call, from: End) -> Answer {
    let [start, end] = if from == End::Left { [2, 3] } else { [3, 2] }.map(|at| &call.args[at]);
    let (ids, mut count) = (Id::parse_start(start)?..=Id::parse_end(end)?, u64::MAX);
    for option in call.args[4..].chunks(2) {
        match option {
            [name, value] if word(name) == b"COUNT" => count = parse_integer(value)?.max(0) as u64,
            _ => return Err(unknown_option(&option[0])),
        }
    }
    let stream = load(draft, call)?;
    if count == 0 && stream.exists() {
        return Ok(Reply::NilArray);
    }
    let all = stream.locate(draft, ids)?;
    let places = from.nearest(count, all.end - all.start);
    let mut entries = stream.entries(draft, all.start + places.start..all.start + places.end)?;
    if from == End::Right {
        entries.reverse();
    }
    Ok(Reply::bulks(entries.into_iter().map(show_entry)))
}

pub fn xdel(draft: &mut Draft, call: &Call) -> Answer {
    let mut stream = load(draft, call)?;
    if !stream.exists() {
        return Ok(0u64.into());
    }
    let ids = Vec::from_iter(BTreeSet::from_iter(parse_ids(&call.args[2..])?));
    let found = ids.iter().zip(stream.entries_by_id(draft, &ids)?);
    let present: Vec<_> = found.filter_map(|(&id, entry)| entry.map(|_| id)).collect();
    for &id in &present {
        let ranks = stream.locate(draft, id..=id)?;
        stream.remove_entries(draft, ranks)?;
        stream.summary.set_max_deleted_id(id.max(stream.summary.max_deleted_id()));
    }
    stream.save(draft).map(|()| present.len().into())
}

pub fn xsetid(draft: &mut Draft, call: &Call) -> Answer {
    let (id, mut added, mut max_deleted) = (Id::parse(&call.args[2])?, None, Id::MIN);
    for option in call.args[3..].chunks(2) {
        match (&word(&option[0])[..], option.get(1)) {
            (b"ENTRIESADDED", Some(text)) => {
                added = Some(at_least(0, text, "entries_added must be positive")?)
            }
            (b"MAXDELETEDID", Some(text)) => max_deleted = Id::parse(text)?,
            _ => return Err(unknown_option(&option[0])),
        }
        if id < max_deleted {
            return Err(error(
                "The ID specified in XSETID is smaller than the provided max_deleted_entry_id",
            ));
        }
    }
    let mut stream =
        Some(load(draft, call)?).filter(Stream::exists).ok_or_else(|| error("no such key"))?;
    if id < stream.summary.max_deleted_id() {
        return Err(error(
            "The ID specified in XSETID is smaller than current max_deleted_entry_id",
        ));
    }
    if stream.last_entry(draft)?.is_some_and(|(last, _)| id < last) {
        return Err(error("The ID specified in XSETID is smaller than the target stream top item"));
    }
    if added.unwrap_or(u64::MAX) < stream.len(draft)? {
        return Err(error(
            "The entries_added specified in XSETID is smaller than the target stream length",
        ));
    }
    stream.summary.set_last_id(id);
    stream.summary.entries_added = added.unwrap_or(stream.summary.entries_added);
    if max_deleted != Id::MIN {
        stream.summary.set_max_deleted_id(max_deleted);
    }
    stream.save(draft).map(|()| OK)
}
