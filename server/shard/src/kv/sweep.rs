//! Reclaims the space of dead records, a bounded number at a time. Records are invisible from the
//! moment they die, so a sweep changes no answer. It is, though, when watches hear of an expiry.

use std::ops::RangeInclusive;

use bytes::Bytes;
use ringkeep_proto::v1::{ChangeKind, Error, ErrorCode};

use super::records::{self, Footprint};
use crate::cache::tags;
use crate::format::layout::{
    DEADLINES, LEASE_KEYS, Life, Record, Summary, Tombstone, namespace_of, numbered_key,
    prefix_end, split_numbered,
};
use crate::locks::coordination::Coordination;
use crate::txn::pins::Pins;
use crate::watch::history::{Change, History};
use crate::{Fault, Limits, Table};

// Changing one of these changes what a log means.
/// For a transaction's own deletes, and for the sweep, whose command need carry no [`Limits`].
pub const MAX_TOMBSTONES: u32 = 64;
/// A pass also ends once it has met this many bytes of records.
pub const MAX_PASS_BYTES: usize = 32 << 20;
/// It also ends once it has passed over this many that are pinned.
const MAX_PINNED_KEYS: usize = 1_000;
/// Of a pass's keys, a value of this size counts as one more.
const BYTES_PER_KEY: usize = 4 << 10;

pub type Dead = Vec<(Bytes, Footprint)>;

#[derive(Clone, Copy)]
pub enum Death {
    /// By its TTL, its lease or a tag.
    Expired,
    Evicted,
}

pub fn run(
    summary: &mut Summary,
    Coordination { leases, attempts, .. }: &mut Coordination,
    history: &mut History,
    table: &mut impl Table,
    max_keys: usize,
) -> Result<(), Fault> {
    if let Some(from_us) = summary.next_deadline_us.filter(|&next| next <= summary.time_us) {
        let (dead, next_deadline_us) = find_indexed(
            summary,
            table,
            &attempts.pins,
            DEADLINES,
            from_us..=summary.time_us,
            max_keys,
        )?;
        summary.next_deadline_us = next_deadline_us;
        expire(summary, history, table, dead, Death::Expired);
    }
    let mut keys_left = max_keys;
    while let Some(id) = leases.next_unswept().filter(|_| keys_left > 0) {
        let (dead, next_id) =
            find_indexed(summary, table, &attempts.pins, LEASE_KEYS, id..=id, keys_left)?;
        keys_left =
            if next_id == Some(id) { 0 } else { keys_left.saturating_sub(dead.len().max(1)) };
        expire(summary, history, table, dead, Death::Expired);
        if next_id != Some(id) {
            leases.forget(id);
        }
    }
    if let Some(tombstone) = summary.tombstones.first() {
        let (dead, rest) = find_deleted(table, tombstone, max_keys)?;
        // To the back of the line, so that a huge delete does not hold up small ones.
        let swept = summary.tombstones.remove(0);
        summary.tombstones.extend(rest);
        reclaim(summary, history, table, &swept, dead);
    }
    Ok(())
}

/// Kills at once every record under `prefix`, or those with `tag` if that is not empty. Or says
/// "busy", and changes nothing.
pub fn delete_in_bulk(
    summary: &mut Summary,
    history: &mut History,
    table: &mut impl Table,
    (prefix, tag): (Bytes, Bytes),
    limits: &Limits,
) -> Result<Result<(), Error>, Fault> {
    let revision = summary.next_revision();
    let next_key = if tag.is_empty() { prefix.clone() } else { tags::index_key(&prefix, &tag) };
    let tombstone = Tombstone { prefix, revision, next_key, tag };
    let (dead, rest) = find_deleted(table, &tombstone, limits.eager_delete_keys as usize)?;

    let Tombstone { prefix, tag, .. } = &tombstone;
    let survives = |older: &Tombstone| {
        !older.prefix.starts_with(prefix) || !(tag.is_empty() || older.tag == tag)
    };
    let others = summary.tombstones.iter().filter(|older| survives(older)).count();
    if rest.is_some() && others >= limits.tombstones as usize {
        return Ok(Err(still_sweeping()));
    }
    summary.revision = revision;
    if tag.is_empty() {
        history.push(ChangeKind::DeletePrefix, revision, prefix, &[]);
    } else if rest.is_some() {
        history.push(ChangeKind::InvalidateTag, revision, prefix, &[]);
    }
    summary.tombstones.retain(survives);
    summary.tombstones.extend(rest);
    reclaim(summary, history, table, &tombstone, dead);
    Ok(Ok(()))
}

pub fn still_sweeping() -> Error {
    let message = "the shard is still sweeping earlier deletes by prefix or tag; try again shortly";
    Error::new(ErrorCode::Busy, message)
}

/// Kills every record under `prefix` that is older than `revision`, and reads nothing.
pub fn delete_later(summary: &mut Summary, history: &mut History, prefix: Bytes, revision: u64) {
    history.push(ChangeKind::DeletePrefix, revision, &prefix, &[]);
    summary.tombstones.retain(|older| !older.prefix.starts_with(&prefix));
    if summary.size_of(namespace_of(&prefix)).keys > 0 {
        let (next_key, tag) = (prefix.clone(), Bytes::new());
        summary.tombstones.push(Tombstone { prefix, revision, next_key, tag });
    }
}

/// Deletes from a range until `keys_left` is used up. Returns the first key that is left, if any.
pub fn delete_range(
    table: &mut impl Table,
    from: &[u8],
    to: &[u8],
    keys_left: &mut usize,
) -> Result<Option<Bytes>, Fault> {
    let (mut keys, mut rest) = (Vec::new(), None);
    for pair in table.range(from, to)? {
        let (key, value) = pair?;
        // A key read from an engine may keep a whole block alive.
        let key = Bytes::copy_from_slice(&key);
        if *keys_left == 0 {
            rest = Some(key);
            break;
        }
        *keys_left = keys_left.saturating_sub(1 + (key.len() + value.len()) / BYTES_PER_KEY);
        keys.push(key);
    }
    *keys_left = keys_left.saturating_sub(keys.is_empty().into());
    keys.into_iter().for_each(|key| table.delete(key));
    Ok(rest)
}

/// A watch knows which keys a prefix covers, but must be told which had a tag.
fn reclaim(
    summary: &mut Summary,
    history: &mut History,
    table: &mut impl Table,
    tombstone: &Tombstone,
    dead: Dead,
) {
    match tombstone.tag.is_empty() {
        true => remove(summary, table, dead),
        false => expire(summary, history, table, dead, Death::Expired),
    }
}

/// Returns the records whose deadline or lease is in `dying`, and the index's next number. Those that
/// are pinned stay.
fn find_indexed(
    summary: &Summary,
    table: &impl Table,
    pins: &Pins,
    index: u8,
    dying: RangeInclusive<u64>,
    max_keys: usize,
) -> Result<(Dead, Option<u64>), Fault> {
    let (mut dead, mut bytes, mut pinned) = (Dead::new(), 0, Vec::new());
    for pair in table.range(&numbered_key(index, *dying.start(), &[]), &[index + 1])? {
        let (index_key, indexed) = pair?;
        let (number, key) = split_numbered(index_key)?;
        let is_spent =
            dead.len() >= max_keys || bytes >= MAX_PASS_BYTES || pinned.len() >= MAX_PINNED_KEYS;
        if number > *dying.end() || is_spent {
            return Ok((dead, pinned.first().copied().or(Some(number))));
        }
        if pins.has_any((&key, false)) {
            pinned.push(number);
            continue;
        }
        let life = if index == DEADLINES {
            Life::Until { deadline_us: number }
        } else {
            Life::Lease(number)
        };
        // Whether a bulk delete came first takes the record's version.
        if !summary.has_deleted(&key, 0)
            && let Some(footprint) = Footprint::from_index(life, &indexed)
        {
            // It is not read, but a backup's cut may have to copy it.
            bytes += footprint.bytes(&key) as usize;
            dead.push((key, footprint));
            continue;
        }
        let record = table.get_last(&key)?.map(Record::parse).transpose()?;
        let record = record
            .filter(|record| record.life == life)
            .ok_or(Fault::Malformed("an index disagrees with a record"))?;
        bytes += record.value.len();
        dead.push((key, Footprint::of(&record)));
    }
    Ok((dead, pinned.first().copied()))
}

/// Returns the next records that `tombstone` killed, and what remains of it.
fn find_deleted(
    table: &impl Table,
    tombstone: &Tombstone,
    max_keys: usize,
) -> Result<(Dead, Option<Tombstone>), Fault> {
    let (mut dead, mut bytes) = (Dead::new(), 0);
    let Tombstone { prefix, tag, .. } = tombstone;
    let start = if tag.is_empty() { prefix.clone() } else { tags::index_key(prefix, tag) };
    for (examined, pair) in table.range(&tombstone.next_key, &prefix_end(&start))?.enumerate() {
        let (mut key, mut stored) = pair?;
        if examined >= max_keys || bytes >= MAX_PASS_BYTES {
            let next_key = Bytes::copy_from_slice(&key);
            return Ok((dead, Some(Tombstone { next_key, ..tombstone.clone() })));
        }
        if !tag.is_empty() {
            key = [prefix, key.get(start.len()..).unwrap_or_default()].concat().into();
            stored =
                table.get(&key)?.ok_or(Fault::Malformed("an index disagrees with a record"))?;
        }
        let record = Record::parse(stored)?;
        bytes += record.value.len();
        if record.version < tombstone.revision {
            dead.push((key, Footprint::of(&record)));
        }
    }
    Ok((dead, None))
}

/// Counts a key's death, and has watches hear of it.
pub fn tell(summary: &mut Summary, history: &mut History, revision: u64, key: &[u8], death: Death) {
    let (count, key_events) = match death {
        _ if summary.is_level_1() => (&mut 0, None),
        Death::Expired => (&mut summary.expired_keys, None),
        Death::Evicted => (&mut summary.evicted_keys, Some("evicted")),
    };
    *count = count.saturating_add(1);
    let (kind, value) = (ChangeKind::Expire, Some(&[][..]));
    history.push_change(Change { kind, revision, key, value, key_events });
}

pub fn expire(
    summary: &mut Summary,
    history: &mut History,
    table: &mut impl Table,
    dead: Dead,
    death: Death,
) {
    let revision = summary.revision.max(summary.time_us);
    for (key, old) in &dead {
        if !summary.has_deleted(key, old.version) {
            tell(summary, history, revision, key, death);
        }
    }
    remove(summary, table, dead);
}

fn remove(summary: &mut Summary, table: &mut impl Table, dead: Dead) {
    for (key, footprint) in dead {
        // A key read from an engine may keep a whole block alive.
        records::replace(summary, table, Bytes::copy_from_slice(&key), Some(footprint), None);
    }
}
