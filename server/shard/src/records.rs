//! Which stored records are alive, and the one way to change a record, which keeps the
//! indexes and the summary's counts in step.

use bytes::Bytes;
use ringkeep_proto::v1;

use crate::Table;
use crate::layout::{Life, Record, Summary, user_key_len};
use crate::leases::Leases;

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
        if self.summary.has_deleted(key, record.version) {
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
#[derive(Clone, Copy)]
pub struct Footprint {
    pub version: u64,
    life: Life,
    value_bytes: usize,
}

impl Footprint {
    pub fn of(record: &Record) -> Self {
        Self { version: record.version, life: record.life, value_bytes: record.value.len() }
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
    let size = |record: Footprint| (user_key_len(&key) + record.value_bytes) as u64;
    // The counts were read from the table, so they may be anything.
    let recount = |count: u64, added, removed| count.saturating_add(added).saturating_sub(removed);
    summary.keys = recount(summary.keys, new.is_some().into(), old.is_some().into());
    summary.bytes = recount(summary.bytes, footprint.map_or(0, size), old.map_or(0, size));

    let [old_life, new_life] = [old, footprint].map(|f| f.map_or(Life::Endless, |f| f.life));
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
