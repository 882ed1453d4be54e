//! What a step has changed and not yet committed, and how it is committed or kept for later.

use std::collections::BTreeMap;

use bytes::Bytes;
use prost::Message;
use ringkeep_proto::collection::CURSORS;
use ringkeep_proto::v1::ChangeKind;

use super::records::{self, Footprint};
use super::sweep::{self, Death};
use crate::format::layout::{Life, Record, Summary, namespace_of};
use crate::locks::coordination::Coordination;
use crate::watch::history::{self, History};
use crate::{Table, collections};

#[derive(Default)]
pub struct Changes {
    /// Prefixes of records' keys that were deleted. The changes below came after that.
    pub cleared: Vec<Bytes>,
    /// Apart from the others, so that an operation on one key builds no tree.
    latest: Option<(Vec<u8>, Change)>,
    earlier: BTreeMap<Vec<u8>, Change>,
    /// New values are held until the commit, and setting a TTL rewrites a value of any size.
    pub written_bytes: usize,
}

pub struct Change {
    /// What the table holds, alive or not.
    pub stored: Option<Footprint>,
    pub was_alive: bool,
    pub new: Option<Record>,
    /// Of the collection in `new`, by cursor and name.
    pub elements: BTreeMap<(u64, Bytes), ElementChange>,
    pub key_events: Option<String>,
}

pub struct ElementChange {
    pub is_stored: bool,
    pub new: Option<Bytes>,
}

/// Changes, as a prepared transaction keeps them. A stored format.
#[derive(Clone, PartialEq, Message)]
pub struct Effects {
    #[prost(bytes = "bytes", repeated, tag = "1")]
    pub cleared: Vec<Bytes>,
    #[prost(message, repeated, tag = "2")]
    pub records: Vec<Effect>,
}

#[derive(Clone, PartialEq, Message)]
pub struct Effect {
    #[prost(bytes = "bytes", tag = "1")]
    pub key: Bytes,
    /// As it is stored. Unset for a delete.
    #[prost(bytes = "bytes", optional, tag = "2")]
    pub record: Option<Bytes>,
    #[prost(message, repeated, tag = "3")]
    pub elements: Vec<ElementEffect>,
    #[prost(string, optional, tag = "4")]
    pub key_events: Option<String>,
}

#[derive(Clone, PartialEq, Message)]
pub struct ElementEffect {
    #[prost(bytes = "bytes", tag = "1")]
    pub name: Bytes,
    #[prost(bytes = "bytes", optional, tag = "2")]
    pub value: Option<Bytes>,
    /// 0 if it follows from the name.
    #[prost(uint64, tag = "3")]
    pub cursor: u64,
}

impl Change {
    fn growth(&self, key: &[u8]) -> i64 {
        let new = self.new.as_ref().map_or(0, |new| Footprint::of(new).bytes(key));
        (new as i64).saturating_sub_unsigned(self.stored.as_ref().map_or(0, |old| old.bytes(key)))
    }
}

impl Changes {
    pub fn get(&self, key: &[u8]) -> Option<&Change> {
        match &self.latest {
            Some((latest, change)) if latest == key => Some(change),
            _ => self.earlier.get(key),
        }
    }

    /// Returns the key's change. It keeps its elements while it stays the same collection.
    pub fn insert(&mut self, key: Vec<u8>, mut change: Change) -> &mut Change {
        self.written_bytes += change.new.as_ref().map_or(0, |new| new.value.len());
        let before = match self.latest.take() {
            Some((latest, before)) if latest == key => Some(before),
            other => {
                self.earlier.extend(other);
                self.earlier.remove(&key)
            }
        };
        if change.new.as_ref().is_some_and(|new| new.header.is_some()) {
            change.elements = before.map(|before| before.elements).unwrap_or_default();
        }
        &mut self.latest.insert((key, change)).1
    }

    pub fn get_mut(&mut self, key: &[u8]) -> Option<&mut Change> {
        match &mut self.latest {
            Some((latest, change)) if latest == key => Some(change),
            _ => self.earlier.get_mut(key),
        }
    }

    pub fn clear(&mut self, prefix: Bytes) {
        self.earlier.extend(self.latest.take());
        self.earlier.retain(|key, _| !key.starts_with(&prefix));
        if !self.has_cleared(&prefix) {
            self.cleared.push(prefix);
        }
    }

    pub fn has_cleared(&self, key: &[u8]) -> bool {
        self.cleared.iter().any(|prefix| key.starts_with(prefix))
    }

    /// By how many bytes each namespace that gets a record would grow.
    pub fn growth(&self) -> impl Iterator<Item = (&str, i64)> {
        let mut others: BTreeMap<&str, (i64, bool)> = BTreeMap::new();
        for (key, change) in &self.earlier {
            let (bytes, gets_record) = others.entry(namespace_of(key)).or_default();
            (*bytes, *gets_record) =
                (bytes.saturating_add(change.growth(key)), *gets_record || change.new.is_some());
        }
        let latest = self.latest.as_ref().map(|(key, change)| {
            let (bytes, gets_record) = others.remove(namespace_of(key)).unwrap_or_default();
            let bytes = bytes.saturating_add(change.growth(key));
            (namespace_of(key), (bytes, gets_record || change.new.is_some()))
        });
        others
            .into_iter()
            .chain(latest)
            .filter_map(|(name, (bytes, gets))| gets.then_some((name, bytes)))
    }

    pub fn is_empty(&self) -> bool {
        self.latest.is_none() && self.earlier.is_empty() && self.cleared.is_empty()
    }

    pub fn into_effects(self) -> Effects {
        let effect = |(key, change): (Vec<u8>, Change)| Effect {
            key: key.into(),
            record: change.new.as_ref().map(Record::to_bytes),
            key_events: change.key_events,
            elements: (change.elements.into_iter())
                .map(|((cursor, name), ElementChange { new: value, .. })| ElementEffect {
                    name,
                    value,
                    cursor: if cursor < CURSORS { 0 } else { cursor },
                })
                .collect(),
        };
        let records = self.earlier.into_iter().chain(self.latest).map(effect).collect();
        Effects { cleared: self.cleared, records }
    }

    /// `revision` is that of the new records, and has been taken.
    pub fn commit(
        self,
        revision: u64,
        summary: &mut Summary,
        (coordination, history): (&mut Coordination, &mut History),
        table: &mut impl Table,
    ) {
        for prefix in self.cleared {
            coordination.tickets.end_in_bulk(&prefix, &[], &mut coordination.events);
            sweep::delete_later(summary, history, prefix, revision);
        }
        for (key, change) in self.earlier.into_iter().chain(self.latest) {
            let Change { stored, was_alive, mut new, elements, key_events } = change;
            // The sweep will not find it now, and a watch must still hear that it expired.
            if !was_alive
                && stored.as_ref().is_some_and(|old| !summary.has_deleted(&key, old.version))
            {
                sweep::tell(summary, history, revision, &key, Death::Expired);
            }
            let value = new.as_ref().filter(|new| !new.is_not_found()).map(|new| &new.value[..]);
            // A key that has come and gone in one transaction still has events.
            if value.is_some() || was_alive || key_events.is_some() {
                history.push_change(history::Change {
                    kind: if value.is_some() { ChangeKind::Put } else { ChangeKind::Delete },
                    revision,
                    key: &key,
                    value: Some(value.unwrap_or_default()),
                    key_events: key_events.as_deref(),
                });
            }
            match &mut new {
                Some(Record { life: Life::Lease(id), .. }) => coordination.leases.note_key(*id),
                Some(Record { header: Some(header), .. }) => {
                    collections::commit(summary, table, header, elements);
                }
                _ => {}
            }
            coordination.tickets.end(&key, &mut coordination.events);
            records::replace(summary, table, key.into(), stored, new.as_ref());
        }
    }
}
