//! Which stored records are alive, and the one way to change a record, which keeps the
//! indexes and the summary's counts in step.

use bytes::Bytes;
use ringkeep_proto::v1;

use crate::layout::{Life, Record, Summary, user_key_len};
use crate::leases::Leases;
use crate::tags::{self, Tags};
use crate::{Table, namespaces};

/// A shard as seen at one moment.
pub struct View<'a> {
    pub summary: &'a Summary,
    leases: &'a Leases,
    pub now_us: u64,
    /// See [`crate::Read::ahead_of_log`].
    pub ahead_of_log: bool,
}

impl<'a> View<'a> {
    pub fn new(summary: &'a Summary, leases: &'a Leases, now_us: u64) -> Self {
        Self { summary, leases, now_us: now_us.max(summary.time_us), ahead_of_log: false }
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
            return false;
        }
        if let Life::Lease(id) = record.life {
            return self.leases.live(id).is_some();
        }
        let passed = record.life.deadline_us().filter(|&deadline| deadline <= self.now_us);
        self.ahead_of_log |= passed.is_some_and(|deadline| deadline > self.summary.time_us);
        passed.is_none()
    }

    /// A live record as callers see it.
    pub fn show(&self, record: Record, omit_value: bool) -> v1::Record {
        v1::Record {
            value: if omit_value { Bytes::new() } else { record.value },
            version: record.version,
            ttl_ms: record.life.deadline_us().map(|at| (at - self.now_us).div_ceil(1_000)),
            ephemeral: matches!(record.life, Life::Lease(_)),
        }
    }
}

/// What replacing a record needs to know of it.
#[derive(Clone)]
pub struct Footprint {
    pub version: u64,
    life: Life,
    value_bytes: usize,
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
            value_bytes: record.value.len(),
            tags,
            not_found: record.is_not_found(),
        }
    }

    /// What it counts for in a budget.
    pub fn bytes(&self, key: &[u8]) -> u64 {
        (user_key_len(key) + self.value_bytes) as u64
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

    let [old_life, new_life] = both.map(|f| f.map_or(Life::Endless, |f| f.life));
    if old_life != new_life {
        if let Some(indexed) = old_life.index_key(&key) {
            table.delete(indexed);
        }
        if let Some(indexed) = new_life.index_key(&key) {
            table.put_new(indexed, Bytes::new());
        }
        if let Some(deadline) = new_life.deadline_us() {
            summary.next_deadline_us =
                Some(summary.next_deadline_us.unwrap_or(deadline).min(deadline));
        }
    }
    match (old, new) {
        (None, Some(new)) => table.put_new(key, new.to_bytes()),
        (Some(_), Some(new)) => table.put(key, new.to_bytes()),
        (Some(_), None) => table.delete(key),
        (None, None) => {}
    }
}
