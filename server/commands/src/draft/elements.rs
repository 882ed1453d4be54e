//! A draft's collections. A small one comes whole with its head. Of any other, only the elements that
//! a command needs are fetched.

use std::collections::BTreeMap;
use std::collections::btree_map::Entry;

use bytes::Bytes;
use foldhash::HashMap;
use ringkeep_proto::collection::{CURSORS, cursor_of, unpack};
use ringkeep_proto::limits::MAX_PAGE_ITEMS;
use ringkeep_proto::v1::{Collection, CollectionKind, Element};

use super::{Draft, Elements, Key, OVERHEAD_BYTES, Pace, Position, WrittenElement, wrong_type};
use crate::call::{Answer, Stop};

/// Names and their values.
pub type Page = Vec<(Bytes, Bytes)>;

/// Up to this many keep the order in which they were added, if their bytes are few too.
pub const MAX_ORDERED_ELEMENTS: u64 = 512;
const MAX_BRIEF_PAGE_ITEMS: u32 = 1_024;
/// More names than this are looked up in a table of the packed elements.
const MAX_SEARCHED_NAMES: usize = 8;
/// So many are looked up in the order that they are kept in, which spares the processor's cache.
const MIN_SORTED_NAMES: usize = 4_096;

static NONE_KNOWN: Elements = Elements::new();
static NONE_WRITTEN: BTreeMap<Position, WrittenElement> = BTreeMap::new();
static NONE_PACKED: Bytes = Bytes::new();

/// What is known of one collection.
struct Layers<'a> {
    length: u64,
    written: &'a BTreeMap<Position, WrittenElement>,
    /// All that is stored, if that is known. It is empty for a key that is new.
    packed: Option<&'a Bytes>,
    known: &'a Elements,
    pages: &'a [std::ops::Range<u64>],
}

fn position_of(name: &Bytes) -> Position {
    (cursor_of(name), name.clone())
}

impl Layers<'_> {
    /// Every element from `cursor` up to the one returned is known.
    fn known_until(&self, cursor: u64) -> u64 {
        let page = self.pages.iter().find(|page| page.contains(&cursor));
        if self.packed.is_some() { CURSORS } else { page.map_or(cursor, |page| page.end) }
    }

    /// For each name: `None` if it is not known, and otherwise its value if it has one.
    fn get_all(&self, names: &[Bytes]) -> Vec<Option<Option<Bytes>>> {
        let many = self.packed.filter(|_| names.len() > MAX_SEARCHED_NAMES);
        let table: Option<HashMap<_, _>> = many.map(|packed| unpack(packed).collect());
        let get = |name: &Bytes| {
            let position =
                (self.packed.is_none() || !self.written.is_empty()).then(|| position_of(name));
            if let Some(written) = position.as_ref().and_then(|at| self.written.get(at)) {
                return Some(written.value.clone());
            }
            let Some(packed) = self.packed else {
                let position = position?;
                let known = self.known.get(&position).cloned();
                return known
                    .or_else(|| (self.known_until(position.0) > position.0).then_some(None));
            };
            let found = match &table {
                Some(table) => table.get(&name[..]).copied(),
                None => unpack(packed).find(|(own, _)| own == name).map(|(_, value)| value),
            };
            Some(found.map(|value| packed.slice_ref(value)))
        };
        if names.len() < MIN_SORTED_NAMES {
            return names.iter().map(get).collect();
        }
        let mut order = Vec::from_iter(names.iter().map(|name| cursor_of(name)).zip(0..));
        order.sort_unstable();
        let mut all = vec![None; names.len()];
        order.into_iter().for_each(|(_, at): (_, usize)| all[at] = get(&names[at]));
        all
    }

    /// All of a small collection, in the order that they were added.
    fn in_order(&self) -> Option<Page> {
        let packed = self.packed.filter(|_| self.length <= MAX_ORDERED_ELEMENTS)?;
        let mut written: HashMap<_, _> =
            self.written.iter().map(|((_, name), one)| (&name[..], (name, one))).collect();
        let mut page = Page::with_capacity(self.length as usize);
        for (name, value) in unpack(packed) {
            let value = match written.get(name) {
                None => Some(packed.slice_ref(value)),
                Some((_, one)) if one.is_moved => None,
                Some(_) => written.remove(name).and_then(|(_, one)| one.value.clone()),
            };
            page.extend(value.map(|value| (packed.slice_ref(name), value)));
        }
        let mut added = Vec::from_iter(written.into_values());
        added.sort_unstable_by_key(|(_, one)| one.number);
        page.extend(
            added.into_iter().filter_map(|(name, one)| Some((name.clone(), one.value.clone()?))),
        );
        Some(page)
    }

    /// At least `limit` elements from a cursor up to `end`, if there are so many; and the cursor of the
    /// next, if that is before `end`.
    fn by_cursor(&self, cursor: u64, end: u64, limit: usize) -> (Page, Option<u64>) {
        let range = (cursor, Bytes::new())..(end, Bytes::new());
        let written = self.written.range(range.clone()).map(|(at, one)| (at, &one.value));
        let known = self.known.range(range).filter(|(at, _)| !self.written.contains_key(at));
        let (mut written, mut known) = (written.peekable(), known.peekable());
        let (mut page, mut last) = (Page::new(), cursor);
        while let Some(((at, name), value)) = written
            .next_if(|(at, _)| known.peek().is_none_or(|(other, _)| at < other))
            .or_else(|| known.next())
        {
            let Some(value) = value else { continue };
            if page.len() >= limit && *at > last {
                return (page, Some(*at));
            }
            last = *at;
            page.push((name.clone(), value.clone()));
        }
        (page, None)
    }
}

impl Draft {
    /// It is empty if the key is absent.
    pub fn collection(&mut self, key: &Key, kind: CollectionKind) -> Answer<Collection> {
        match self.head(key)?.map(|head| head.collection) {
            None => Ok(Collection { kind: kind.into(), ..Default::default() }),
            Some(Some(collection)) if collection.kind() == kind => Ok(collection),
            Some(_) => Err(wrong_type()),
        }
    }

    /// `None` until the key's head is known.
    fn layers(&mut self, key: &Key, kind: CollectionKind) -> Answer<Option<Layers<'_>>> {
        let Some(head) = self.look(key) else {
            self.want(key);
            return Ok(None);
        };
        let length = match head.map(|head| head.collection.as_ref()) {
            None => 0,
            Some(Some(collection)) if collection.kind() == kind => collection.length,
            Some(_) => return Err(wrong_type()),
        };
        let written = self.pass.written.get(key);
        let is_fresh = length == 0 || written.is_some_and(|written| written.is_fresh);
        let known = self.reads.known.get(key).filter(|_| !is_fresh);
        Ok(Some(Layers {
            length,
            written: written.map_or(&NONE_WRITTEN, |written| &written.elements),
            packed: known.map_or(Some(&NONE_PACKED), |known| known.packed.as_ref()),
            known: known.map_or(&NONE_KNOWN, |known| &known.elements),
            pages: known.map_or(&[], |known| &known.pages),
        }))
    }

    /// Whether all elements of a key that has been read were stored with its head.
    pub fn is_packed(&self, key: &Key) -> bool {
        self.reads.known.get(key).is_none_or(|known| known.packed.is_some() || known.version == 0)
    }

    /// The value of each name, or `None` where there is no such element.
    pub fn elements(
        &mut self,
        key: &Key,
        kind: CollectionKind,
        names: &[Bytes],
    ) -> Answer<Vec<Option<Bytes>>> {
        self.afford(names.len())?;
        let found = self.layers(key, kind)?.map(|layers| layers.get_all(names));
        let is_head_known = found.is_some();
        let found = found.unwrap_or_else(|| vec![None; names.len()]);
        if is_head_known && found.iter().all(Option::is_some) {
            return Ok(found.into_iter().flatten().collect());
        }
        let unknown = names.iter().zip(found).filter(|(_, found)| found.is_none());
        self.want(key).names.extend(unknown.map(|(name, _)| name.clone()));
        Err(Stop::Miss)
    }

    pub fn element(
        &mut self,
        key: &Key,
        kind: CollectionKind,
        name: &Bytes,
    ) -> Answer<Option<Bytes>> {
        Ok(self.elements(key, kind, std::slice::from_ref(name))?.pop().flatten())
    }

    /// When a field that has been read expires, or 0.
    pub fn deadline_of(&self, key: &Key, name: &Bytes) -> u64 {
        let written = self.pass.written.get(key);
        match written.and_then(|written| written.elements.get(&position_of(name))) {
            Some(element) => element.deadline_us,
            None if written.is_some_and(|written| written.is_fresh) => 0,
            None => {
                self.reads.known.get(key).and_then(|k| k.deadlines.get(name)).map_or(0, |at| *at)
            }
        }
    }

    /// At least `limit` elements from a cursor on, or all that there are; and the next cursor, or 0.
    /// A small collection comes whole.
    pub fn page(
        &mut self,
        key: &Key,
        kind: CollectionKind,
        cursor: u64,
        limit: usize,
    ) -> Answer<(Page, u64)> {
        let length = self.layers(key, kind)?.ok_or(Stop::Miss)?.length;
        self.afford(limit.max(MAX_ORDERED_ELEMENTS as usize / 8).min(length as usize))?;
        if let Some(all) = self.layers(key, kind)?.and_then(|layers| layers.in_order()) {
            return Ok((all, 0));
        }
        // It was small, and this draft has made it large.
        if let Some(known) = self.reads.known.get_mut(key)
            && let Some(packed) = known.packed.as_ref().filter(|_| known.pages.is_empty())
        {
            let element = |(name, value)| {
                (position_of(&packed.slice_ref(name)), Some(packed.slice_ref(value)))
            };
            known.elements.extend(unpack(packed).map(element));
            known.pages.push(0..CURSORS);
        }
        let (cursor, layers) = (cursor.min(CURSORS), self.layers(key, kind)?.ok_or(Stop::Miss)?);
        let end = layers.known_until(cursor);
        // For all of them, there is no use in starting before all are known.
        let until = if limit < usize::MAX || end == CURSORS { end } else { cursor };
        let (page, next) = layers.by_cursor(cursor, until, limit);
        if next.is_some() || end == CURSORS || page.len() >= limit {
            return Ok((page, next.unwrap_or(end % CURSORS)));
        }
        let most = if self.pace == Pace::Brief { MAX_BRIEF_PAGE_ITEMS } else { MAX_PAGE_ITEMS };
        let more = (limit - page.len()).max(self.read_ahead()).min(most as usize) as u32;
        let wanted = self.want(key).pages.entry(end).or_default();
        *wanted = more.max(*wanted);
        Err(Stop::Miss)
    }

    pub fn all(&mut self, key: &Key, kind: CollectionKind) -> Answer<Page> {
        Ok(self.page(key, kind, 0, usize::MAX)?.0)
    }

    /// Stops until every element is known, without listing them.
    pub fn fetch_all(&mut self, key: &Key, kind: CollectionKind) -> Answer<()> {
        let end = self.layers(key, kind)?.ok_or(Stop::Miss)?.known_until(0);
        if end == CURSORS {
            return Ok(());
        }
        self.want(key).pages.insert(end, MAX_PAGE_ITEMS);
        Err(Stop::Miss)
    }

    /// How many neighbours to fetch with an element. It grows with each fetch, so that commands
    /// which each go one step further do not each need their own.
    pub fn read_ahead(&self) -> usize {
        (1 << self.reads.fetches.saturating_sub(1).min(10)) - 1
    }

    /// Sets and removes elements of a key that has been read, after which it is `collection`.
    pub fn put_elements(
        &mut self,
        key: &Key,
        collection: Collection,
        changes: impl IntoIterator<Item = Element>,
    ) {
        if collection.length == 0 {
            return self.delete(key.clone());
        }
        self.edit(key, |written, head| {
            head.collection = Some(collection);
            let change = |Element { name, value, deadline_us, .. }| {
                let size = |value: &Option<Bytes>| value.as_ref().map_or(0, Bytes::len) as isize;
                written.last_element_number += 1;
                let (number, bytes) = (written.last_element_number, size(&value));
                let new = WrittenElement { value, deadline_us, number, is_moved: false };
                match written.elements.entry(position_of(&name)) {
                    Entry::Vacant(vacant) => {
                        vacant.insert(new);
                        bytes + (OVERHEAD_BYTES + name.len()) as isize
                    }
                    Entry::Occupied(mut old) => {
                        let (old, is_back) = (old.get_mut(), new.value.is_some());
                        let (old_bytes, is_back) =
                            (size(&old.value), is_back && old.value.is_none());
                        let number = if is_back { number } else { old.number };
                        *old = WrittenElement { number, is_moved: old.is_moved || is_back, ..new };
                        bytes - old_bytes
                    }
                }
            };
            changes.into_iter().map(change).sum()
        });
    }

    /// Makes the key a collection of just these elements, with no TTL. It needs no read.
    pub fn replace_elements(
        &mut self,
        key: &Key,
        collection: Collection,
        elements: impl IntoIterator<Item = Element>,
    ) {
        self.delete(key.clone());
        self.put_elements(key, collection, elements);
    }
}
