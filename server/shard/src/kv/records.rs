//! Which stored records are alive, and the one way to change a record, which keeps the
//! indexes and the summary's counts in step.

use bytes::Bytes;
use prost::encoding::{decode_varint, encode_varint, encoded_len_varint};
use ringkeep_proto::v1;

use crate::Table;
use crate::budget::namespaces;
use crate::cache::tags::{self, Tags};
use crate::collections::dead_collections;
use crate::format::layout::{
    Cached, FIELD_DEADLINES, Life, Record, Summary, numbered_key, user_key_len,
};
use crate::locks::coordination::Coordination;
use crate::txn::pins::{Attempt, NO_ATTEMPT, PinMode};

/// A shard as seen at one moment.
pub struct View<'a> {
    pub summary: &'a Summary,
    pub coordination: &'a Coordination,
    pub now_us: u64,
    /// See [`crate::Read::ahead_of_log`].
    pub ahead_of_log: bool,
    /// See [`crate::Read::saw_dead`].
    pub saw_dead: bool,
    /// Whose pins are not in the way.
    pub attempt: Attempt,
    /// The answer must wait for a transaction. One that saw a key alive must commit before anyone
    /// sees it expired.
    pub met_pin: bool,
    /// Of the versions of the live records that were looked at.
    pub fingerprint: u64,
}

impl<'a> View<'a> {
    pub fn new(summary: &'a Summary, coordination: &'a Coordination, now_us: u64) -> Self {
        Self {
            summary,
            coordination,
            now_us: now_us.max(summary.time_us),
            ahead_of_log: false,
            saw_dead: false,
            attempt: NO_ATTEMPT,
            met_pin: false,
            fingerprint: 0,
        }
    }

    pub fn is_alive(&mut self, key: &[u8], record: &Record) -> bool {
        !record.is_not_found() && self.is_cached(key, record)
    }

    /// Whether it is alive, or is a "not found" that still counts.
    pub fn is_cached(&mut self, key: &[u8], record: &Record) -> bool {
        let is_invalidated = |tags| self.summary.has_invalidated(key, record.version, tags);
        if self.summary.has_deleted(key, record.version)
            || record.cached.as_ref().is_some_and(|cached| is_invalidated(&cached.tags))
        {
            self.saw_dead = true;
            return false;
        }
        let has_ended = match record.life {
            Life::Endless => false,
            Life::Lease(id) => self.coordination.leases.live(id).is_none(),
            Life::Until { deadline_us } => {
                self.ahead_of_log |=
                    deadline_us <= self.now_us && deadline_us > self.summary.time_us;
                deadline_us <= self.now_us
            }
        };
        if has_ended {
            self.saw_dead = true;
            let pins = &self.coordination.attempts.pins;
            self.met_pin |= pins.has((key, false), PinMode::Shared, self.attempt);
        } else {
            let is_due = |at_us| at_us <= self.now_us && at_us > self.summary.time_us;
            self.ahead_of_log |= record.field_deadline_us().is_some_and(is_due);
            let mixed = self.fingerprint.rotate_left(23) ^ record.version;
            self.fingerprint = mixed.wrapping_mul(0x9E37_79B9_7F4A_7C15);
        }
        !has_ended
    }

    /// As [`Self::show`], with a collection's size, and the elements of a small one.
    pub fn show_whole(&self, mut record: Record, omit_value: bool) -> v1::Record {
        if let Some(header) = record.header.as_mut().filter(|_| !self.summary.is_level_1()) {
            header.collection.element_bytes = header.bytes;
            header.collection.packed = std::mem::take(&mut header.packed);
        }
        self.show(record, omit_value)
    }

    /// A live record as callers see it.
    pub fn show(&self, record: Record, omit_value: bool) -> v1::Record {
        let cached = record.cached.filter(|_| !self.summary.is_level_1());
        v1::Record {
            cache_info: cached.map(|Cached { stale_ms, tags, .. }| {
                let tags = tags.iter().map(Bytes::copy_from_slice).collect();
                Box::new(v1::CacheInfo { tags, stale_ms })
            }),
            value: if omit_value { Bytes::new() } else { record.value },
            version: record.version,
            ttl_ms: record.life.deadline_us().map(|at| (at - self.now_us).div_ceil(1_000)),
            ephemeral: matches!(record.life, Life::Lease(_)),
            deadline_us: record.life.deadline_us().unwrap_or(0),
            collection: record.header.map(|header| Box::new(header.collection)),
        }
    }
}

/// What replacing a record needs to know of it.
#[derive(Clone)]
pub struct Footprint {
    pub version: u64,
    life: Life,
    value_bytes: u64,
    is_collection: bool,
    /// 0 unless it has elements with keys of their own.
    collection_id: u64,
    field_deadline_us: Option<u64>,
    tags: Tags,
    pub not_found: bool,
}

impl Footprint {
    pub fn of(record: &Record) -> Self {
        let Record { version, life, .. } = *record;
        let tags = record.cached.as_ref().map(|cached| cached.tags.clone()).unwrap_or_default();
        Self {
            version,
            life,
            value_bytes: record.value_bytes(),
            is_collection: record.header.is_some(),
            collection_id: record.header.as_ref().map_or(0, |header| header.id),
            field_deadline_us: record.field_deadline_us(),
            tags,
            not_found: record.is_not_found(),
        }
    }

    /// What the index of its deadline or lease holds for it: the size of a value that has no tags. The
    /// sweep needs no more, and so removes it without reading it. A collection's size changes too often.
    pub fn indexed_size(&self) -> Option<u64> {
        (!self.is_collection && self.tags.0.is_empty()).then_some(self.value_bytes)
    }

    /// `None` unless the index has its size. Its version is not known, and counts as 0.
    pub fn from_index(life: Life, mut indexed: &[u8]) -> Option<Self> {
        Some(Self {
            version: 0,
            life,
            value_bytes: decode_varint(&mut indexed).ok()?,
            is_collection: false,
            collection_id: 0,
            field_deadline_us: None,
            tags: Tags::default(),
            not_found: false,
        })
    }

    /// What it counts for in a budget.
    pub fn bytes(&self, key: &[u8]) -> u64 {
        self.value_bytes.saturating_add(user_key_len(key) as u64)
    }
}

/// Replaces `old`, which is what `table` holds under `key`, alive or not.
pub fn replace(
    summary: &mut Summary,
    table: &mut impl Table,
    key: Bytes,
    old: Option<Footprint>,
    new: Option<&Record>,
) {
    let footprint = new.map(Footprint::of);
    let both = [old.as_ref(), footprint.as_ref()];
    let [removed, added] = both.map(|record| record.map(|record| record.bytes(&key)));
    namespaces::recount(summary, &key, removed, added);
    let [old_tags, new_tags] = both.map(|record| record.map(|record| &record.tags));
    tags::reindex(table, &key, old_tags, new_tags);

    let [old_id, new_id] = both.map(|record| record.map_or(0, |record| record.collection_id));
    if old_id != 0 && old_id != new_id {
        dead_collections::discard(summary, table, old_id);
    }

    let [old_due, new_due] = both.map(|record| record?.field_deadline_us);
    if old_due != new_due {
        old_due.inspect(|&at_us| table.delete(numbered_key(FIELD_DEADLINES, at_us, &key)));
        if let Some(at_us) = new_due {
            table.put_new(numbered_key(FIELD_DEADLINES, at_us, &key), Bytes::new());
            summary.next_field_deadline_us =
                Some(summary.next_field_deadline_us.unwrap_or(at_us).min(at_us));
        }
    }

    let [old_life, new_life] = both.map(|f| f.map_or(Life::Endless, |f| f.life));
    let [old_size, new_size] =
        both.map(|record| record?.indexed_size().filter(|_| !summary.is_level_1()));
    if old_life != new_life {
        let has_ttl = new_life.deadline_us().is_some();
        if has_ttl != old_life.deadline_us().is_some() && !summary.is_level_1() {
            namespaces::recount_expiring(summary, &key, has_ttl);
        }
        if let Some(indexed) = old_life.index_key(&key) {
            table.delete(indexed);
        }
        if let Some(indexed) = new_life.index_key(&key) {
            table.put_new(indexed, encode_size(new_size));
        }
        if let Some(deadline) = new_life.deadline_us() {
            summary.next_deadline_us =
                Some(summary.next_deadline_us.unwrap_or(deadline).min(deadline));
        }
    } else if old_size != new_size
        && let Some(indexed) = new_life.index_key(&key)
    {
        table.put(indexed, encode_size(new_size));
    }
    match (old, new) {
        (None, Some(new)) => table.put_new(key, new.to_bytes()),
        (Some(_), Some(new)) => table.put(key, new.to_bytes()),
        (Some(_), None) => table.delete(key),
        (None, None) => {}
    }
}

fn encode_size(size: Option<u64>) -> Bytes {
    let Some(size) = size else { return Bytes::new() };
    let mut encoded = Vec::with_capacity(encoded_len_varint(size));
    encode_varint(size, &mut encoded);
    encoded.into()
}
