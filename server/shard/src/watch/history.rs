//! A shard's latest changes, for watches. They are numbered from 1 as the log is applied, so a
//! position means the same on every replica. How many of them a replica still has may differ.
//!
//! Changes are packed into chunks, and the oldest chunks are dropped. Where a chunk ends depends
//! only on the log, never on when a replica saved. A change is stored as its kind (a byte), its
//! revision (u64), the lengths of its record key and value (u32 each), and those two.
//! From level 2, the length (u32) and names of its keyspace events may follow.

use std::collections::{BTreeSet, VecDeque};

use bytes::{Buf, BufMut, Bytes};
use ringkeep_proto::v1::ChangeKind;

use crate::format::layout::{HISTORY, numbered_key, split_numbered};
use crate::{Fault, Purpose, Table};

/// A reader walks a chunk from its start, so chunks are short.
const MAX_CHUNK_BYTES: usize = 16 << 10;
/// No chunk, and no value that is kept, is more than this part of the history.
const PARTS: usize = 64;
/// Set in a put's kind when its value was not kept.
const VALUE_OMITTED: u8 = 0x80;
const HAS_KEY_EVENTS: u8 = 0x40;

#[derive(Clone, Copy)]
pub struct Change<'a> {
    pub kind: ChangeKind,
    pub revision: u64,
    /// A record's key, or a prefix of those.
    pub key: &'a [u8],
    /// `None` if it was too large to keep.
    pub value: Option<&'a [u8]>,
    pub key_events: Option<&'a str>,
}

impl Change<'_> {
    /// Its key is a prefix.
    pub fn is_bulk(&self) -> bool {
        matches!(self.kind, ChangeKind::DeletePrefix | ChangeKind::InvalidateTag)
    }
}

#[derive(Default)]
pub struct History {
    /// Each with the position before its first change.
    closed: VecDeque<(u64, Bytes)>,
    closed_bytes: usize,
    open: Vec<u8>,
    before_open: u64,
    latest: u64,
    max_bytes: usize,
    /// The chunks that the table holds, the last perhaps unfinished.
    saved: BTreeSet<u64>,
    saved_position: u64,
}

impl History {
    pub fn open(table: &impl Table, position: u64) -> Result<Self, Fault> {
        let malformed = || Fault::Malformed("the history of changes cannot be decoded");
        let mut history = Self::default();
        for pair in table.range(&[HISTORY], &[HISTORY + 1])? {
            let (key, chunk) = pair?;
            let before = split_numbered(key)?.0;
            if !history.saved.is_empty() {
                if before != history.latest {
                    return Err(malformed());
                }
                history.close();
            }
            (history.before_open, history.latest) = (before, before);
            let mut rest = &chunk[..];
            while !rest.is_empty() {
                take_change(&mut rest).ok_or_else(malformed)?;
                history.latest = history.latest.checked_add(1).ok_or_else(malformed)?;
            }
            history.open = chunk.to_vec();
            history.saved.insert(before);
        }
        history.saved_position = position;
        if history.latest == position { Ok(history) } else { Err(malformed()) }
    }

    /// A checkpoint leaves out a history that is mostly new since the last one. It would soon be
    /// dropped anyway, and writing it costs a busy shard a tenth of its speed.
    pub fn save(&mut self, table: &mut impl Table, purpose: Purpose) {
        if self.latest == 0 {
            return;
        }
        let (first, last) = (self.saved.first().copied(), self.saved.last().copied());
        let fresh = self.closed.iter().rev().take_while(|(before, _)| Some(*before) >= last);
        let is_busy = fresh.map(|(_, chunk)| chunk.len()).sum::<usize>() > self.max_bytes / 2;
        let from = match purpose {
            Purpose::Snapshot => self.dropped_position(),
            Purpose::Checkpoint if is_busy => self.before_open,
            Purpose::Checkpoint => self.dropped_position().max(first.unwrap_or(0)),
        };
        for before in self.saved.extract_if(..from, |_| true) {
            table.delete(numbered_key(HISTORY, before, &[]));
        }
        let has_grown = std::mem::replace(&mut self.saved_position, self.latest) != self.latest;
        let open = (self.before_open, Bytes::copy_from_slice(&self.open));
        for (before, chunk) in self.closed.iter().chain([&open]).filter(|(b, _)| *b >= from) {
            if self.saved.insert(*before) || (has_grown && Some(*before) == last) {
                table.put(numbered_key(HISTORY, *before, &[]), chunk.clone());
            }
        }
    }

    /// Runs before each command, so a command's own changes outlast it however many they are.
    pub fn trim(&mut self, max_bytes: u32) {
        self.max_bytes = max_bytes as usize;
        while self.closed_bytes > self.max_bytes {
            self.closed_bytes -= self.closed.pop_front().map_or(0, |(_, chunk)| chunk.len());
        }
    }

    pub fn push(&mut self, kind: ChangeKind, revision: u64, key: &[u8], value: &[u8]) {
        self.push_change(Change { kind, revision, key, value: Some(value), key_events: None });
    }

    pub fn push_change(&mut self, Change { kind, revision, key, value, key_events }: Change) {
        let part = self.max_bytes / PARTS;
        let (omitted, value) = match value.filter(|value| value.len() <= part) {
            Some(value) => (0, value),
            None => (VALUE_OMITTED, &[][..]),
        };
        self.open.put_u8(kind as u8 | omitted | key_events.map_or(0, |_| HAS_KEY_EVENTS));
        self.open.put_u64_le(revision);
        self.open.put_u32_le(key.len() as u32);
        self.open.put_u32_le(value.len() as u32);
        self.open.put_slice(key);
        self.open.put_slice(value);
        if let Some(names) = key_events {
            self.open.put_u32_le(names.len() as u32);
            self.open.put_slice(names.as_bytes());
        }
        self.latest = self.latest.saturating_add(1);
        if self.open.len() >= part.min(MAX_CHUNK_BYTES) {
            self.close();
        }
    }

    fn close(&mut self) {
        self.closed.push_back((self.before_open, Bytes::copy_from_slice(&self.open)));
        self.closed_bytes += self.open.len();
        self.open.clear();
        self.before_open = self.latest;
    }

    pub fn latest_position(&self) -> u64 {
        self.latest
    }

    /// The changes up to here are gone.
    pub fn dropped_position(&self) -> u64 {
        self.closed.front().map_or(self.before_open, |&(before, _)| before)
    }

    /// The changes that are kept after `position`, each with its own.
    pub fn after(&self, position: u64) -> impl Iterator<Item = (u64, Change<'_>)> {
        let first = match position >= self.before_open {
            true => self.closed.len(),
            false => self.closed.partition_point(|&(b, _)| b <= position).saturating_sub(1),
        };
        let closed = self.closed.range(first..).map(|(before, chunk)| (*before, &chunk[..]));
        let chunks = closed.chain([(self.before_open, &self.open[..])]);
        let changes = chunks.flat_map(|(mut at, mut rest)| {
            std::iter::from_fn(move || {
                let change = take_change(&mut rest)?;
                at = at.saturating_add(1);
                Some((at, change))
            })
        });
        changes.skip_while(move |&(at, _)| at <= position)
    }
}

fn take_change<'a>(bytes: &mut &'a [u8]) -> Option<Change<'a>> {
    let (flagged, revision) = (bytes.try_get_u8().ok()?, bytes.try_get_u64_le().ok()?);
    let (key_len, value_len) = (bytes.try_get_u32_le().ok()?, bytes.try_get_u32_le().ok()?);
    let (key, value) =
        (bytes.split_off(..key_len as usize)?, bytes.split_off(..value_len as usize)?);
    let kind = ChangeKind::try_from(i32::from(flagged & !(VALUE_OMITTED | HAS_KEY_EVENTS))).ok()?;
    let mut key_events = None;
    if flagged & HAS_KEY_EVENTS != 0 {
        let length = bytes.try_get_u32_le().ok()?;
        key_events = Some(str::from_utf8(bytes.split_off(..length as usize)?).ok()?);
    }
    let value = (flagged & VALUE_OMITTED == 0).then_some(value);
    Some(Change { kind, revision, key, value, key_events })
}
