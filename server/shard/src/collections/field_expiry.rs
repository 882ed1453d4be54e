//! Hashes' fields that expire.
//!
//! Such a field has two more keys among its collection's elements, at cursors that no element has: its
//! deadline by its name, and its name by its deadline. So they go wherever the elements do. The header
//! has the earliest deadline, by which the shard indexes the hash.
//!
//! Each entry begins by removing the fields that its time has passed, as a change of their key. So no
//! read has to hide one. A read that is ahead of the log first has a later time logged, as for a key.

use bytes::{Buf, Bytes};
use ringkeep_proto::collection::{CURSORS, cursor_of};
use ringkeep_proto::v1::ChangeKind;

use super::{ElementKey, key_of, split, stored, table_key};
use crate::format::layout::{FIELD_DEADLINES, Header, Record, numbered_key, split_numbered};
use crate::kv::records::{self, Footprint, View};
use crate::watch::history::Change;
use crate::{Fault, Shard, ShardEvent, Table};

/// Deadlines are between [`CURSORS`] and this, and are cursors themselves.
const BY_NAME: u64 = 1 << 63;
/// In one entry. Changing one of these changes what a log means.
const MAX_EXPIRED_FIELDS: usize = 16_384;
const MAX_EXPIRED_HASHES: usize = 4_096;

/// Where a field's deadline is.
pub fn deadline_key(name: &Bytes) -> ElementKey {
    (BY_NAME | cursor_of(name), name.clone())
}

pub fn parse_deadline(value: Option<Bytes>) -> u64 {
    value.and_then(|mut value| value.try_get_u64().ok()).unwrap_or(0)
}

/// What must be put and deleted when a field's deadline changes. 0 stands for none.
pub fn change_deadline(
    header: &mut Header,
    name: &Bytes,
    old_us: u64,
    new_us: u64,
) -> Vec<(ElementKey, Option<Bytes>)> {
    let new_us = if new_us == 0 { 0 } else { new_us.clamp(CURSORS, BY_NAME - 1) };
    if old_us == new_us {
        return Vec::new();
    }
    let by_name = (new_us != 0).then(|| Bytes::copy_from_slice(&new_us.to_be_bytes()));
    let mut changes = vec![(deadline_key(name), by_name)];
    changes.extend((old_us != 0).then(|| ((old_us, name.clone()), None)));
    if new_us != 0 {
        changes.push(((new_us, name.clone()), Some(Bytes::new())));
        if !(1..=new_us).contains(&header.field_deadline_us) {
            header.field_deadline_us = new_us;
        }
    }
    changes
}

impl Shard {
    pub(crate) fn has_due_fields(&self) -> bool {
        self.summary.next_field_deadline_us.is_some_and(|next| next <= self.summary.time_us)
    }

    /// It reads between its writes. Pinned keys are left for a later entry.
    pub(crate) fn expire_fields(&mut self, table: &mut impl Table) -> Result<(), Fault> {
        let from =
            numbered_key(FIELD_DEADLINES, self.summary.next_field_deadline_us.unwrap_or(0), &[]);
        let (mut due, mut next_us) = (Vec::new(), None);
        for pair in table.range(&from, &[FIELD_DEADLINES + 1])? {
            let (at_us, key) = split_numbered(pair?.0)?;
            if at_us > self.summary.time_us || due.len() >= MAX_EXPIRED_HASHES {
                next_us = Some(at_us);
                break;
            }
            // A key read from an engine may keep a whole block alive.
            due.push((at_us, Bytes::copy_from_slice(&key)));
        }
        self.summary.next_field_deadline_us = next_us;
        let mut fields_left = MAX_EXPIRED_FIELDS;
        for (at_us, key) in due {
            if fields_left == 0 || self.coordination.attempts.pins.has_any((&key, false)) {
                let next_us = &mut self.summary.next_field_deadline_us;
                *next_us = Some(next_us.unwrap_or(at_us).min(at_us));
            } else {
                self.expire_fields_of(table, key, &mut fields_left)?;
            }
        }
        // Reads of a hash that had fields left over wait as for a pin.
        self.coordination.events.push(ShardEvent::Unpinned);
        Ok(())
    }

    fn expire_fields_of(
        &mut self,
        table: &mut impl Table,
        key: Bytes,
        fields_left: &mut usize,
    ) -> Result<(), Fault> {
        let disagrees = || Fault::Malformed("an index disagrees with a record");
        let mut record = Record::load(table, &key)?.ok_or_else(disagrees)?;
        let is_alive = View::new(&self.summary, &self.coordination, 0).is_alive(&key, &record);
        let old = Footprint::of(&record);
        let header = record.header.as_mut().ok_or_else(disagrees)?;
        let (id, from_us) = (header.id, std::mem::take(&mut header.field_deadline_us));
        let [from, to] = [from_us, BY_NAME].map(|cursor| table_key(id, &(cursor, Bytes::new())));
        let mut expired = Vec::new();
        for next in split(table.range(&from, &to)?).take_while(|_| is_alive) {
            let (at_us, name) = next?.0;
            if at_us > self.summary.time_us || *fields_left == 0 {
                header.field_deadline_us = at_us;
                break;
            }
            *fields_left -= 1;
            expired.push((at_us, name));
        }
        for place @ (_, name) in &expired {
            let bytes = name.len() + stored(table, id, &key_of(name))?.ok_or_else(disagrees)?.len();
            header.bytes = header.bytes.saturating_sub(bytes as u64);
            header.collection.length = header.collection.length.saturating_sub(1);
            header.removed = header.removed.saturating_add(1);
            for place in [place, &key_of(name), &deadline_key(name)] {
                table.delete(table_key(id, place));
            }
        }
        let is_empty = header.collection.length == 0;
        if !expired.is_empty() {
            record.version = self.summary.take_revision();
            self.history.push_change(Change {
                kind: if is_empty { ChangeKind::Expire } else { ChangeKind::Put },
                revision: record.version,
                key: &key,
                value: Some(&[]),
                key_events: Some(if is_empty { "hexpired del" } else { "hexpired" }),
            });
        }
        records::replace(&mut self.summary, table, key, Some(old), (!is_empty).then_some(&record));
        Ok(())
    }
}
