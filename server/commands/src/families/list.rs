//! A list as runs of numbered elements. An item is found by arithmetic, and a push, an insert or a
//! removal writes one element and the runs.
//!
//! The runs of one space keep their order. So the numbers before the first run, and after the last,
//! are free in their spaces, and a push can take one.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;

use bytes::Bytes;
use ringkeep_proto::limits::{MAX_RUNS, MAX_UNIT_ITEMS};
use ringkeep_proto::v1::{Collection, CollectionKind, Element, Run};

use crate::call::{Answer, Stop, error, past_limit, unknown_option, word};
use crate::draft::{Draft, Key};

/// More could not be within a reply's limit.
const MAX_READ_ITEMS: u64 = 2_000_000;
const FIRST_SEARCHED_ITEMS: u64 = 128;
/// An item read by name costs several that are read in a row. So from this many, a read of a good part
/// of a list takes all of it.
const MIN_WHOLE_READ_ITEMS: u64 = 8_192;
const WHOLE_READ_DIVISOR: u64 = 2;
/// More would pass the limit on what a command reads.
const MAX_WHOLE_READ_ITEMS: u64 = 2 * MAX_UNIT_ITEMS as u64;
/// A longer trim keeps the items at less cost than it removes them.
const MIN_COPYING_TRIM_ITEMS: u64 = 1_024;

#[derive(Clone, Copy, PartialEq)]
pub enum End {
    Left,
    Right,
}

impl End {
    /// `words` are for the left and the right.
    pub fn parse(text: &[u8], words: [&[u8]; 2]) -> Answer<Self> {
        let at = words.iter().position(|known| *known == word(text));
        at.map(|at| [Self::Left, Self::Right][at]).ok_or_else(|| unknown_option(text))
    }

    /// The `count` places nearest to it, among so many.
    pub fn nearest(self, count: u64, length: u64) -> Range<u64> {
        match self {
            Self::Left => 0..count.min(length),
            Self::Right => length.saturating_sub(count)..length,
        }
    }
}

/// From the index `start` up to and with `stop`. A negative index counts from the end.
pub fn places(length: u64, start: i64, stop: i64) -> Range<u64> {
    let [start, stop] =
        [start, stop].map(|index| i128::from(index) + if index < 0 { length.into() } else { 0 });
    let [from, to] = [start, stop + 1].map(|place| place.clamp(0, length.into()) as u64);
    from..to.max(from)
}

/// Its changes reach the draft only when it is saved.
pub struct List {
    key: Key,
    runs: Vec<Run>,
    changes: BTreeMap<Bytes, Option<Bytes>>,
}

/// The runs, cut down to a range of places in the list.
fn slice(runs: &[Run], range: Range<u64>) -> impl Iterator<Item = Run> {
    let mut next = 0u64;
    runs.iter().filter_map(move |run| {
        let start = next;
        next = next.saturating_add(run.length);
        let (from, to) = (range.start.max(start), range.end.min(next));
        (from < to).then(|| Run {
            first: run.first.wrapping_add_unsigned(from - start),
            length: to - from,
            ..*run
        })
    })
}

fn names(runs: impl Iterator<Item = Run>) -> impl Iterator<Item = Bytes> {
    runs.flat_map(|run| (0..run.length).map(move |index| run.name(index)))
}

impl List {
    pub fn load(draft: &mut Draft, key: Key) -> Answer<Self> {
        let Collection { runs, length, .. } = draft.collection(&key, CollectionKind::List)?;
        let list = Self { key, runs, changes: BTreeMap::new() };
        if list.len() == length { Ok(list) } else { Err(malformed()) }
    }

    pub fn len(&self) -> u64 {
        self.runs.iter().fold(0, |sum, run| sum.saturating_add(run.length))
    }

    /// Makes the key a list of just these items, with no TTL.
    pub fn replace(draft: &mut Draft, key: Key, items: Vec<Bytes>) {
        let run = Run { space: 0, first: 0, length: items.len() as u64 };
        let kind = CollectionKind::List.into();
        let list = Collection { kind, length: run.length, runs: vec![run], ..Default::default() };
        let element = |(index, item)| Element::new(run.name(index), Some(item));
        draft.replace_elements(&key, list, (0..).zip(items).map(element));
    }

    /// The items as they were when it was loaded.
    pub fn read(&self, draft: &mut Draft, range: Range<u64>) -> Answer<Vec<Bytes>> {
        if range.end.saturating_sub(range.start) > MAX_READ_ITEMS {
            return Err(past_limit(
                "the reply is past the limit of 64 MiB; ask for a shorter range",
            ));
        }
        let count = range.end.saturating_sub(range.start);
        if count >= MIN_WHOLE_READ_ITEMS.max(self.len() / WHOLE_READ_DIVISOR)
            && self.len() <= MAX_WHOLE_READ_ITEMS
        {
            draft.afford(self.len() as usize)?;
            draft.fetch_all(&self.key, CollectionKind::List)?;
        }
        let read = |draft: &mut Draft, range: Range<u64>| {
            draft.afford(range.end.saturating_sub(range.start) as usize)?;
            draft.elements(
                &self.key,
                CollectionKind::List,
                &names(slice(&self.runs, range)).collect::<Vec<_>>(),
            )
        };
        let items = read(draft, range.clone());
        if let (Err(Stop::Miss), ahead @ 1..) = (&items, draft.read_ahead() as u64) {
            let _ = read(draft, range.start.saturating_sub(ahead)..range.end.saturating_add(ahead));
        }
        items?.into_iter().collect::<Option<_>>().ok_or_else(malformed)
    }

    /// The places of the first `most` items that equal `value`, among the `within` nearest an end.
    pub fn find(
        &self,
        draft: &mut Draft,
        value: &Bytes,
        (from, within): (End, u64),
        most: u64,
    ) -> Answer<Vec<u64>> {
        let (mut found, mut searched, all) = (Vec::new(), 0, within.min(self.len()));
        while searched < all && (found.len() as u64) < most {
            // A search that has gone far is likely to go on to the end.
            let is_far = searched >= MIN_WHOLE_READ_ITEMS && self.len() <= MAX_UNIT_ITEMS as u64;
            let until =
                if is_far { all } else { all.min(searched + searched.max(FIRST_SEARCHED_ITEMS)) };
            let range = if from == End::Left {
                searched..until
            } else {
                self.len() - until..self.len() - searched
            };
            let items = range.clone().zip(self.read(draft, range)?);
            let mut places: Vec<_> =
                items.filter(|(_, item)| item == value).map(|(place, _)| place).collect();
            if from == End::Right {
                places.reverse();
            }
            found.extend(places);
            searched = until;
        }
        found.truncate(most.try_into().unwrap_or(usize::MAX));
        Ok(found)
    }

    pub fn set(&mut self, place: u64, value: Bytes) {
        self.changes.extend(
            names(slice(&self.runs, place..place + 1)).map(|name| (name, Some(value.clone()))),
        );
    }

    pub fn push(&mut self, end: End, value: Bytes) {
        let place = if end == End::Left { 0 } else { self.len() };
        match if end == End::Left { self.runs.first_mut() } else { self.runs.last_mut() } {
            None => self.runs.push(Run { space: 0, first: 0, length: 1 }),
            Some(run) => {
                (run.first, run.length) =
                    (run.first.wrapping_sub((end == End::Left).into()), run.length + 1)
            }
        }
        self.set(place, value);
    }

    pub fn insert(&mut self, place: u64, value: Bytes) {
        match place {
            0 => self.push(End::Left, value),
            _ if place == self.len() => self.push(End::Right, value),
            _ => {
                let own = self.free_spaces().next().map(|space| Run { space, first: 0, length: 1 });
                self.runs = slice(&self.runs, 0..place)
                    .chain(own)
                    .chain(slice(&self.runs, place..u64::MAX))
                    .collect();
                self.set(place, value);
            }
        }
    }

    /// Removes ranges, which are in order and apart.
    pub fn remove(
        &mut self,
        draft: &mut Draft,
        ranges: impl IntoIterator<Item = Range<u64>>,
    ) -> Answer<()> {
        let (mut kept, mut from) = (Vec::new(), 0);
        for range in ranges.into_iter().filter(|range| !range.is_empty()) {
            // Saving then deletes the key. A list of one may be rotating, and get its item back first.
            let is_all = range.end - range.start == self.len() && self.len() > 1;
            if !is_all
                && self.changes.len() as u64 + (range.end - range.start) > MAX_UNIT_ITEMS as u64
            {
                return Err(past_limit(
                    "a command can remove at most a million items of a list, or all",
                ));
            }
            draft.afford(if is_all { 0 } else { (range.end - range.start) as usize })?;
            kept.extend(slice(&self.runs, from..range.start));
            from = range.end;
            self.changes.extend(
                names(slice(&self.runs, range)).take_while(|_| !is_all).map(|name| (name, None)),
            );
        }
        kept.extend(slice(&self.runs, from..u64::MAX));
        self.runs = kept;
        Ok(())
    }

    /// Keeps only a range, and saves.
    pub fn trim(mut self, draft: &mut Draft, kept: Range<u64>) -> Answer<()> {
        let removed = self.len() - (kept.end - kept.start);
        if kept.is_empty() || removed < MIN_COPYING_TRIM_ITEMS.max(2 * (kept.end - kept.start)) {
            self.remove(draft, [0..kept.start, kept.end..self.len()])?;
            return self.save(draft);
        }
        let (items, head) = (self.read(draft, kept)?, draft.head(&self.key)?);
        Self::replace(draft, self.key.clone(), items);
        draft.expire(&self.key, head.and_then(|head| head.expiry));
        Ok(())
    }

    fn free_spaces(&self) -> impl Iterator<Item = u32> + use<> {
        let used: BTreeSet<_> = self.runs.iter().map(|run| run.space).collect();
        (0..).filter(move |space| !used.contains(space))
    }

    /// Copies the shortest neighbours into one run each, until the runs are within their limit. After one
    /// edit in the middle, that is at most a thirty-second of the list.
    fn merge_runs(&mut self, draft: &mut Draft) -> Answer<()> {
        let mut groups: Vec<(u64, Vec<Run>)> =
            self.runs.iter().map(|run| (run.length, vec![*run])).collect();
        let mut longest = 2;
        while groups.len() > MAX_RUNS {
            let mut excess = groups.len() - MAX_RUNS;
            groups.dedup_by(|(length, runs), (kept_length, kept)| {
                let merges = excess > 0 && *length + *kept_length <= longest;
                if merges {
                    (*kept_length, excess) = (*kept_length + *length, excess - 1);
                    kept.append(runs);
                }
                merges
            });
            longest = longest.saturating_mul(2);
        }
        let moved = groups
            .iter()
            .filter(|(_, runs)| runs.len() > 1)
            .flat_map(|(_, runs)| runs.iter().copied());
        draft.afford(moved.clone().map(|run| run.length as usize).sum())?;
        let old_names: Vec<_> = names(moved).take(MAX_UNIT_ITEMS + 1).collect();
        if old_names.len() > MAX_UNIT_ITEMS {
            return Err(past_limit(
                "the edit would move over a million items of the list; edit fewer places at once",
            ));
        }
        let stored = draft.elements(&self.key, CollectionKind::List, &old_names)?;
        let mut take = |(name, stored): (Bytes, Option<Bytes>)| {
            self.changes.insert(name, None).unwrap_or(stored)
        };
        let values: Vec<_> = old_names.into_iter().zip(stored).map(&mut take).collect();
        let (mut values, mut spaces) = (values.into_iter(), self.free_spaces());
        self.runs.clear();
        for (length, runs) in groups {
            let run = match runs[..] {
                [run] => run,
                _ => Run { space: spaces.next().unwrap_or_default(), first: 0, length },
            };
            self.changes.extend(
                names([run].into_iter()).take_while(|_| runs.len() > 1).zip(values.by_ref()),
            );
            self.runs.push(run);
        }
        Ok(())
    }

    /// It can miss only after an insert or a removal in the middle.
    pub fn save(mut self, draft: &mut Draft) -> Answer<()> {
        if self.runs.len() > MAX_RUNS {
            self.merge_runs(draft)?;
        }
        let (kind, length) = (CollectionKind::List.into(), self.len());
        let list = Collection { kind, length, runs: self.runs, ..Default::default() };
        let changes = self.changes.into_iter().map(|(name, value)| Element::new(name, value));
        draft.put_elements(&self.key, list, changes);
        Ok(())
    }
}

/// Only a gRPC client that writes elements by itself can cause this.
fn malformed() -> Stop {
    error("the list's runs do not match its elements; delete it")
}
