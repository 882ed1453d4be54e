//! Hashes, sets and lists, at a cost that follows the change and not the collection's size.
//!
//! A collection is one record with a [`Header`], and a key in the table for each element, under the
//! collection's id. The record's version and deadline cover the whole. A change writes the header
//! and the elements that it names. A delete removes only the record, and [`dead_collections`]
//! sweeps the elements later.
//!
//! An id must never be used twice, or a new collection would show the unswept elements of an old
//! one. The bounds below are part of what a log entry means, so changing one needs a feature level.

pub mod dead_collections;

use std::collections::BTreeMap;

use bytes::{Buf, Bytes};
use ringkeep_proto::collection::{CURSORS, cursor_of};
use ringkeep_proto::limits::MAX_REQUEST_BYTES;
use ringkeep_proto::v1::{self, Element, Error, ErrorCode};

use crate::format::layout::{
    ELEMENTS, Header, Life, Record, Summary, numbered_key, prefix_end, split_numbered,
};
use crate::kv::changes::ElementChange;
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

impl<T: Table> Step<'_, T> {
    pub fn get_elements(&mut self, request: &v1::GetElementsRequest) -> Written {
        let found = self.find(&request.namespace, &request.key)?;
        let (mut response, none) = (v1::GetElementsResponse::default(), ElementChanges::new());
        if let Some(header) = found.live.as_ref().and_then(|live| live.header.as_ref()) {
            let changed = self.changes.get(&found.key).map_or(&none, |change| &change.elements);
            let mut bytes = 0;
            for name in &request.names {
                let place = key_of(name);
                let value = match changed.get(&place) {
                    Some(change) => change.new.clone(),
                    None => stored(self.table, header.id, &place)?,
                };
                bytes += name.len() + value.as_ref().map_or(0, Bytes::len);
                if bytes > MAX_REQUEST_BYTES {
                    return Ok(Err(too_large()));
                }
                // Copied, so that the retry table never keeps a log entry alive.
                response.elements.push(Element { name: Bytes::copy_from_slice(name), value });
            }
            if request.limit > 0 {
                (response.elements, response.next_cursor) =
                    page(self.table, header.id, changed, request)?;
            }
        }
        response.record = found.live.map(|live| self.view.show(live, true));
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
        let (mut changes, mut written_bytes) = (ElementChanges::new(), 0);
        let earlier = self.changes.get(&found.key).map(|change| &change.elements);
        // A list is read by its elements' names, and so never walks over removed ones.
        let counts_removals =
            !self.view.summary.is_level_1() && request.kind() != v1::CollectionKind::List;
        for Element { name, value } in &request.elements {
            let place = key_of(name);
            let size =
                |value: &Option<Bytes>| value.as_ref().map(|v| (name.len() + v.len()) as u64);
            let (is_stored, old) = match changes.get(&place).or_else(|| earlier?.get(&place)) {
                Some(change) => (change.is_stored, size(&change.new)),
                None => {
                    let old = size(&stored(self.table, header.id, &place)?);
                    (old.is_some(), old)
                }
            };
            let (new, length) = (size(value), &mut header.collection.length);
            // The counts were read from the table, so they may be anything.
            *length =
                length.saturating_add(new.is_some().into()).saturating_sub(old.is_some().into());
            header.bytes =
                header.bytes.saturating_add(new.unwrap_or(0)).saturating_sub(old.unwrap_or(0));
            header.removed = header
                .removed
                .saturating_add((counts_removals && old.is_some() && new.is_none()).into());
            written_bytes += name.len() + value.as_ref().map_or(0, Bytes::len);
            let [name, value] =
                [Some(name), value.as_ref()].map(|b| b.map(|b| Bytes::copy_from_slice(b)));
            changes.insert(
                (place.0, name.unwrap_or_default()),
                ElementChange { is_stored, new: value },
            );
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
        elements.extend(changes);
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
    let stored = split(table.range(&table_key(id, &(from, Bytes::new())), &range_of(id).1)?);
    let changed = changed.range((from, Bytes::new())..);
    let (mut elements, mut bytes, mut last) = (Vec::new(), 0, from);
    for next in overlay(stored, changed.map(|(at, change)| Ok((at.clone(), change.new.clone())))) {
        let ((cursor, name), value) = next?;
        if cursor > last && (elements.len() >= request.limit as usize || bytes >= MAX_PAGE_BYTES) {
            return Ok((elements, cursor));
        }
        (bytes, last) = (bytes + name.len() + value.len(), cursor);
        elements.push(Element { name, value: Some(value) });
    }
    Ok((elements, 0))
}

/// The changes that make these of collection `id`.
pub fn changes_of(
    table: &impl Table,
    id: u64,
    elements: &[Element],
) -> Result<ElementChanges, Fault> {
    let change = |Element { name, value }: &Element| {
        let place = key_of(name);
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
    if header.id == 0 {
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
