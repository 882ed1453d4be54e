//! Collections, at a cost that follows the change and not the collection's size.
//!
//! A collection is one record with a [`Header`]. A small one has its elements [`packed`] there. Any
//! other has a key in the table for each element, under the collection's id. The record's version and
//! deadline cover the whole. A change writes the header and the elements that it names. A delete
//! removes only the record, and [`dead_collections`] sweeps the elements later.
//!
//! Nothing here knows what a kind's elements mean. So snapshots, backups, budgets and eviction treat
//! all kinds alike, and none can miss one.
//!
//! An id must never be used twice, or a new collection would show the unswept elements of an old
//! one. The bounds below are part of what a log entry means, so changing one needs a feature level.

pub mod dead_collections;
mod field_expiry;
pub mod packed;

use std::collections::BTreeMap;

use bytes::{Buf, Bytes};
use ringkeep_proto::collection::{CURSORS, cursor_of, unpack};
use ringkeep_proto::limits::MAX_REQUEST_BYTES;
use ringkeep_proto::v1::{self, CollectionKind as Kind, Element, Error, ErrorCode};

use self::field_expiry::{change_deadline, deadline_key, parse_deadline};
use crate::format::layout::{
    ELEMENTS, Header, Life, Record, Summary, numbered_key, prefix_end, split_numbered,
};
use crate::kv::changes::{ElementChange, ElementEffect};
use crate::kv::operations::{Step, plain, too_large};
use crate::table::overlay;
use crate::{Fault, Pairs, Table, Written};

// Changing one of these changes what a log means.
const MAX_PAGE_BYTES: usize = 4 << 20;
/// A collection up to this size moves to a new id once far more elements were removed than remain.
const MAX_MOVED_ELEMENTS: u64 = 4_096;
const MAX_MOVED_BYTES: u64 = 1 << 20;
const MIN_REMOVED_ELEMENTS: u64 = 256;
const REMOVED_PER_ELEMENT: u64 = 4;

/// An element's cursor and name.
type ElementKey = (u64, Bytes);
type ElementChanges = BTreeMap<ElementKey, ElementChange>;

fn key_of(name: &Bytes) -> ElementKey {
    (cursor_of(name), name.clone())
}

fn table_key(id: u64, (cursor, name): &ElementKey) -> Bytes {
    [&[ELEMENTS][..], &id.to_be_bytes(), &cursor.to_be_bytes(), name].concat().into()
}

fn stored(table: &impl Table, id: u64, place: &ElementKey) -> Result<Option<Bytes>, Fault> {
    if id == 0 { Ok(None) } else { table.get(&table_key(id, place)) }
}

/// Where a collection's elements are in the table.
pub fn range_of(id: u64) -> (Bytes, Vec<u8>) {
    let prefix = numbered_key(ELEMENTS, id, &[]);
    let end = prefix_end(&prefix);
    (prefix, end)
}

/// The same, without the deadlines of fields.
pub fn range_of_values(id: u64) -> (Bytes, Bytes) {
    (range_of(id).0, table_key(id, &(CURSORS, Bytes::new())))
}

/// A field's deadline, or 0. `get` reads the table.
pub fn deadline_of(
    header: &Header,
    name: &Bytes,
    get: impl FnOnce(&[u8]) -> Result<Option<Bytes>, Fault>,
) -> Result<u64, Fault> {
    match header.field_deadline_us {
        0 => Ok(0),
        _ => get(&table_key(header.id, &deadline_key(name))).map(parse_deadline),
    }
}

/// The elements in pairs from that range.
pub fn split(pairs: Pairs) -> impl Iterator<Item = Result<(ElementKey, Bytes), Fault>> {
    pairs.map(|pair| {
        let (key, value) = pair?;
        let mut name = split_numbered(key)?.1;
        let cursor =
            name.try_get_u64().map_err(|_| Fault::Malformed("an element has no cursor"))?;
        Ok(((cursor, name), value))
    })
}

pub fn wrong_kind(record: &Record) -> Error {
    let kind = record.header.as_ref().map_or("string", |header| header.collection.kind().word());
    let message = format!("the key holds a {kind}; use an operation for that, or delete the key");
    Error::new(ErrorCode::WrongKind, message)
}

/// A collection's keys in the table, as a step has left them.
struct Current<'a, T> {
    table: &'a T,
    id: u64,
    /// By earlier operations of the step, and then by this one.
    earlier: Option<&'a ElementChanges>,
    changes: ElementChanges,
}

impl<T: Table> Current<'_, T> {
    /// Also says whether the table has the key.
    fn get(&self, place: &ElementKey) -> Result<(Option<Bytes>, bool), Fault> {
        Ok(match self.changes.get(place).or_else(|| self.earlier?.get(place)) {
            Some(change) => (change.new.clone(), change.is_stored),
            None => {
                let value = stored(self.table, self.id, place)?;
                (value.clone(), value.is_some())
            }
        })
    }

    fn deadline_us(&self, header: &Header, name: &Bytes) -> Result<u64, Fault> {
        match header.field_deadline_us {
            0 => Ok(0),
            _ => Ok(parse_deadline(self.get(&deadline_key(name))?.0)),
        }
    }

    /// The header's elements get keys of their own.
    fn unpack(&mut self, packed: &Bytes, is_wanted: impl Fn(&[u8]) -> bool) {
        for (name, value) in unpack(packed).filter(|(name, _)| is_wanted(name)) {
            let change = ElementChange { is_stored: false, new: Some(packed.slice_ref(value)) };
            self.changes.insert(key_of(&packed.slice_ref(name)), change);
        }
    }

    /// Returns the bytes written, or `None` if the element is a splice that does not fit.
    fn put(&mut self, header: &mut Header, element: &Element) -> Result<Option<usize>, Fault> {
        // Copied, so that the table never keeps a log entry alive.
        let name = Bytes::copy_from_slice(&element.name);
        let place = key_of(&name);
        let (old, is_stored) = self.get(&place)?;
        let new = match (&element.value, element.splice) {
            (Some(middle), Some(splice)) => {
                let Some(new) = old.as_ref().and_then(|old| splice.apply(old, middle)) else {
                    return Ok(None);
                };
                Some(new)
            }
            (new, _) => new.as_deref().map(Bytes::copy_from_slice),
        };
        let deadline_us = if new.is_some() { element.deadline_us } else { 0 };
        let old_deadline_us = self.deadline_us(header, &name)?;
        for (place, new) in change_deadline(header, &name, old_deadline_us, deadline_us) {
            let is_stored = self.get(&place)?.1;
            self.changes.insert(place, ElementChange { is_stored, new });
        }
        let size =
            |value: &Option<Bytes>| value.as_ref().map_or(0, |v| (name.len() + v.len()) as u64);
        let length = &mut header.collection.length;
        // The counts were read from the table, so they may be anything.
        *length = length.saturating_add(new.is_some().into()).saturating_sub(old.is_some().into());
        header.bytes = header.bytes.saturating_add(size(&new)).saturating_sub(size(&old));
        header.removed = header.removed.saturating_add((old.is_some() && new.is_none()).into());
        let written_bytes = name.len() + new.as_ref().map_or(0, Bytes::len);
        self.changes.insert(place, ElementChange { is_stored, new });
        Ok(Some(written_bytes))
    }
}

impl<T: Table> Step<'_, T> {
    fn current(&self, key: &[u8], header: &Header) -> Current<'_, T> {
        let earlier = self.changes.get(key).map(|change| &change.elements);
        Current { table: self.table, id: header.id, earlier, changes: ElementChanges::new() }
    }

    pub fn get_elements(&mut self, request: &v1::GetElementsRequest) -> Written {
        let found = self.find(&request.namespace, &request.key)?;
        let mut response = v1::GetElementsResponse::default();
        if let Some(header) = found.live.as_ref().and_then(|live| live.header.as_ref()) {
            let (mut current, mut bytes) = (self.current(&found.key, header), 0);
            // A few names are found sooner than all are put in order.
            let is_wanted = |name: &[u8]| match request.names.len() {
                1..=16 => request.names.iter().any(|wanted| wanted == name),
                _ => true,
            };
            current.unpack(&header.packed, is_wanted);
            for name in &request.names {
                let value = current.get(&key_of(name))?.0;
                bytes += name.len() + value.as_ref().map_or(0, Bytes::len);
                if bytes > MAX_REQUEST_BYTES {
                    return Ok(Err(too_large()));
                }
                // Copied, so that the retry table never keeps a log entry alive.
                response.elements.push(Element::new(Bytes::copy_from_slice(name), value));
            }
            if request.limit > 0 {
                let changed = current.earlier.filter(|_| header.packed.is_empty());
                (response.elements, response.next_cursor) =
                    page(self.table, header.id, changed.unwrap_or(&current.changes), request)?;
            }
            for element in &mut response.elements {
                element.deadline_us = current.deadline_us(header, &element.name)?;
            }
        }
        response.record = found.live.map(|live| self.view.show_whole(live, true));
        Ok(Ok(response.into()))
    }

    pub fn put_elements(&mut self, request: &v1::PutElementsRequest) -> Written {
        let found = self.find(&request.namespace, &request.key)?;
        let (mut header, life) = match &found.live {
            None => (Header::default(), Life::Endless),
            Some(Record { header: Some(header), life, .. })
                if header.collection.kind == request.kind =>
            {
                (Header::clone(header), *life)
            }
            Some(other) => return Ok(Err(wrong_kind(other))),
        };
        let is_level_1 = self.view.summary.is_level_1();
        let is_small = !is_level_1 && (found.live.is_none() || !header.packed.is_empty());
        let (mut current, mut written_bytes) = (self.current(&found.key, &header), 0);
        if !(is_small && packed::put(&mut header, request)) {
            current.unpack(&std::mem::take(&mut header.packed), |_| true);
            for element in &request.elements {
                let Some(bytes) = current.put(&mut header, element)? else {
                    return Ok(Err(Error::invalid("a splice does not fit its element")));
                };
                written_bytes += bytes;
            }
        }
        let changes = current.changes;
        // The other kinds are read only by name, and so never walk over removed elements.
        let is_walked = matches!(request.kind(), Kind::Hash | Kind::Set | Kind::SortedSet);
        if is_level_1 || !is_walked {
            header.removed = 0;
        }
        if header.collection.length == 0 {
            self.remove(found);
            return Ok(Ok(v1::PutElementsResponse { version: 0 }.into()));
        }
        (header.collection.kind, header.collection.runs) = (request.kind, request.runs.clone());
        let old_id = header.is_mostly_removed().then(|| std::mem::take(&mut header.id));
        if old_id.is_some() {
            header.removed = 0;
            written_bytes += header.bytes as usize;
        }
        let (version, header) = (self.view.summary.next_revision(), Some(Box::new(header)));
        let record = Record { version, header, ..plain(Bytes::new(), life) };
        let table = self.table;
        let elements = &mut self.change(found, Some(record)).elements;
        match elements.is_empty() {
            true => *elements = changes,
            false => elements.extend(changes),
        }
        if let Some(old_id) = old_id {
            *elements = as_new(table, old_id, elements)?;
        }
        self.changes.written_bytes += written_bytes;
        Ok(Ok(v1::PutElementsResponse { version }.into()))
    }
}

impl Header {
    /// An engine keeps removed elements for a while, and every page would walk over them. Under a
    /// new id there are none, and the removals have paid for the copy.
    fn is_mostly_removed(&self) -> bool {
        let length = self.collection.length;
        length <= MAX_MOVED_ELEMENTS
            && self.bytes <= MAX_MOVED_BYTES
            && self.removed >= MIN_REMOVED_ELEMENTS + REMOVED_PER_ELEMENT * length
    }
}

/// All elements of collection `id` after `changed`, as changes to an empty one.
fn as_new(table: &impl Table, id: u64, changed: &ElementChanges) -> Result<ElementChanges, Fault> {
    let (from, to) = range_of(id);
    let changed = changed.iter().map(|(at, change)| Ok((at.clone(), change.new.clone())));
    let add = |((cursor, name), value): (ElementKey, Bytes)| {
        // What an engine returns may keep a whole block alive.
        let [name, value] = [name, value].map(|bytes| Bytes::copy_from_slice(&bytes));
        ((cursor, name), ElementChange { is_stored: false, new: Some(value) })
    };
    overlay(split(table.range(&from, &to)?), changed).map(|next| next.map(add)).collect()
}

/// Elements that share a cursor stay on one page, so that the next can start at a cursor.
fn page(
    table: &impl Table,
    id: u64,
    changed: &ElementChanges,
    request: &v1::GetElementsRequest,
) -> Result<(Vec<Element>, u64), Fault> {
    let from = request.cursor.min(CURSORS);
    let stored = match id {
        0 => Box::new(std::iter::empty()),
        _ => table.range(&table_key(id, &(from, Bytes::new())), &range_of_values(id).1)?,
    };
    let stored = split(stored);
    let changed = changed.range((from, Bytes::new())..(CURSORS, Bytes::new()));
    let (mut elements, mut bytes, mut last) = (Vec::new(), 0, from);
    for next in overlay(stored, changed.map(|(at, change)| Ok((at.clone(), change.new.clone())))) {
        let ((cursor, name), value) = next?;
        if cursor > last && (elements.len() >= request.limit as usize || bytes >= MAX_PAGE_BYTES) {
            return Ok((elements, cursor));
        }
        (bytes, last) = (bytes + name.len() + value.len(), cursor);
        elements.push(Element::new(name, Some(value)));
    }
    Ok((elements, 0))
}

/// The changes that make these of collection `id`.
pub fn changes_of(
    table: &impl Table,
    id: u64,
    elements: &[ElementEffect],
) -> Result<ElementChanges, Fault> {
    let change = |ElementEffect { name, value, cursor }: &ElementEffect| {
        let place = if *cursor == 0 { key_of(name) } else { (*cursor, name.clone()) };
        let is_stored = stored(table, id, &place)?.is_some();
        Ok((place, ElementChange { is_stored, new: value.clone() }))
    };
    elements.iter().map(change).collect()
}

pub fn commit(
    summary: &mut Summary,
    table: &mut impl Table,
    header: &mut Header,
    elements: ElementChanges,
) {
    if header.id == 0 && header.packed.is_empty() {
        header.id = summary.take_collection_id();
    }
    for (place, ElementChange { is_stored, new }) in elements {
        let key = table_key(header.id, &place);
        match (is_stored, new) {
            (false, Some(value)) => table.put_new(key, value),
            (true, Some(value)) => table.put(key, value),
            (true, None) => table.delete(key),
            (false, None) => {}
        }
    }
}
