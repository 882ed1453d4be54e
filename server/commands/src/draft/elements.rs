//! A draft's hashes, sets and lists. Only the elements that a command needs are fetched.

use bytes::Bytes;
use ringkeep_proto::collection::{CURSORS, cursor_of};
use ringkeep_proto::limits::MAX_PAGE_ITEMS;
use ringkeep_proto::v1::{Collection, CollectionKind};

use super::{Draft, Elements, Key, OVERHEAD_BYTES, Pace, wrong_type};
use crate::call::{Answer, Stop};

/// Names and their values.
pub type Page = Vec<(Bytes, Bytes)>;

const MAX_BRIEF_PAGE_ITEMS: u32 = 1_024;

static NONE: Elements = Elements::new();

/// What is known of one collection.
struct Layers<'a> {
    written: &'a Elements,
    known: &'a Elements,
    pages: &'a [std::ops::Range<u64>],
    /// The stored elements do not show through.
    is_fresh: bool,
}

impl Layers<'_> {
    /// Every element from `cursor` up to the one returned is known.
    fn known_until(&self, cursor: u64) -> u64 {
        let page = self.pages.iter().find(|page| page.contains(&cursor));
        if self.is_fresh { CURSORS } else { page.map_or(cursor, |page| page.end) }
    }

    fn get(&self, name: &Bytes) -> Option<Option<Bytes>> {
        let place = (cursor_of(name), name.clone());
        let found = self.written.get(&place).or_else(|| self.known.get(&place)).cloned();
        found.or_else(|| (self.known_until(place.0) > place.0).then_some(None))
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
        let is_absent = match self.collection(key, kind) {
            Err(Stop::Miss) => return Ok(None),
            collection => collection?.length == 0,
        };
        let written = self.pass.written.get(key);
        let is_fresh = is_absent || written.is_some_and(|written| written.is_fresh);
        let known = self.reads.known.get(key).filter(|_| !is_fresh);
        Ok(Some(Layers {
            written: written.map_or(&NONE, |written| &written.elements),
            known: known.map_or(&NONE, |known| &known.elements),
            pages: known.map_or(&[], |known| &known.pages),
            is_fresh,
        }))
    }

    /// The value of each name, or `None` where there is no such element.
    pub fn elements(
        &mut self,
        key: &Key,
        kind: CollectionKind,
        names: &[Bytes],
    ) -> Answer<Vec<Option<Bytes>>> {
        self.afford(names.len())?;
        let layers = self.layers(key, kind)?;
        let found: Vec<_> = names.iter().map(|name| layers.as_ref()?.get(name)).collect();
        if layers.is_some() && found.iter().all(Option::is_some) {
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

    /// At least `limit` elements from a cursor on, or all that there are; and the next cursor, or 0.
    pub fn page(
        &mut self,
        key: &Key,
        kind: CollectionKind,
        cursor: u64,
        limit: usize,
    ) -> Answer<(Page, u64)> {
        // Until the head is known, so is no element.
        let length = self.look(key).flatten().and_then(|head| head.collection.as_ref());
        self.afford(limit.min(length.map_or(0, |collection| collection.length as usize)))?;
        let (cursor, mut page) = (cursor.min(CURSORS), Page::new());
        let mut end = cursor;
        if let Some(layers) = self.layers(key, kind)? {
            end = layers.known_until(cursor);
            // For all of them, there is no use in starting before all are known.
            let range = (cursor, Bytes::new())
                ..(if limit < usize::MAX || end == CURSORS { end } else { cursor }, Bytes::new());
            let mut written = layers.written.range(range.clone()).peekable();
            let mut known = layers
                .known
                .range(range)
                .filter(|(at, _)| !layers.written.contains_key(at))
                .peekable();
            let mut last = cursor;
            while let Some(((at, name), value)) = written
                .next_if(|(at, _)| known.peek().is_none_or(|(other, _)| at < other))
                .or_else(|| known.next())
            {
                let Some(value) = value else { continue };
                if page.len() >= limit && *at > last {
                    return Ok((page, *at));
                }
                last = *at;
                page.push((name.clone(), value.clone()));
            }
            if end == CURSORS || page.len() >= limit {
                return Ok((page, end % CURSORS));
            }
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
        changes: impl IntoIterator<Item = (Bytes, Option<Bytes>)>,
    ) {
        if collection.length == 0 {
            return self.delete(key.clone());
        }
        self.edit(key, |written, head| {
            head.collection = Some(collection);
            let change = |(name, value): (Bytes, Option<Bytes>)| {
                let size = |value: &Option<Bytes>| {
                    (OVERHEAD_BYTES + name.len() + value.as_ref().map_or(0, Bytes::len)) as isize
                };
                let new = size(&value);
                new - written
                    .elements
                    .insert((cursor_of(&name), name.clone()), value)
                    .as_ref()
                    .map_or(0, size)
            };
            changes.into_iter().map(change).sum()
        });
    }

    /// Makes the key a collection of just these elements. It needs no read.
    pub fn replace_elements(&mut self, key: &Key, collection: Collection, elements: Page) {
        self.delete(key.clone());
        self.put_elements(
            key,
            collection,
            elements.into_iter().map(|(name, value)| (name, Some(value))),
        );
    }
}
