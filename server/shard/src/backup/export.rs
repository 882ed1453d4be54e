//! What a backup keeps of a shard.

use ringkeep_proto::v1::{BackupKey, Element, Error, backup_entry::Kind};

use super::cut;
use crate::budget::namespaces;
use crate::cache::bloom;
use crate::format::layout::{Life, RECORDS, Record, Summary, split_record_key};
use crate::kv::records::View;
use crate::{Fault, Shard, Table, collections};

/// An entry of a collection ends with the element that takes it to one of these.
const ENTRY_ELEMENTS: usize = 1_000;
const ENTRY_BYTES: usize = 256 << 10;

impl Shard {
    /// Hands over the namespaces' settings, and every lasting key and filter, until `take` returns
    /// false. They are as of the cut with this id, or as they are if that is 0.
    pub fn export(
        &self,
        table: &impl Table,
        cut_id: u64,
        mut take: impl FnMut(Kind) -> bool,
    ) -> Result<Result<(), Error>, Fault> {
        let (revision, then) = match &self.summary.cut {
            _ if cut_id == 0 => (0, self.summary.clone()),
            Some(cut) if cut.id == cut_id && cut.revision != 0 => {
                let (time_us, tombstones) = (cut.time_us, cut.tombstones.clone());
                (cut.revision, Summary { time_us, tombstones, ..Summary::default() })
            }
            _ => return Ok(Err(cut::ended())),
        };
        if !namespaces::settings(&self.summary).map(Kind::Namespace).all(&mut take) {
            return Ok(Ok(()));
        }
        let range = |from: &[u8], to: &[u8]| cut::range_at(table, revision, from, to);
        let mut view = View::new(&then, &self.coordination, 0);
        for pair in range(&[RECORDS], &[RECORDS + 1])? {
            let (stored_key, stored) = pair?;
            let record = Record::parse(stored)?;
            let (namespace, key) = split_record_key(&stored_key)?;
            // Restoring it would undo the invalidations that came after the backup.
            let is_cached = record.cached.is_some() || self.summary.is_cache(namespace);
            let is_ephemeral = matches!(record.life, Life::Lease(_));
            if is_cached || is_ephemeral || !view.is_alive(&stored_key, &record) {
                continue;
            }
            let mut entry = BackupKey {
                namespace: namespace.into(),
                key: stored_key.slice_ref(key),
                value: record.value,
                deadline_us: record.life.deadline_us().unwrap_or(0),
                ..Default::default()
            };
            if let Some(header) = record.header {
                let ((from, to), mut bytes) = (collections::range_of_values(header.id), 0);
                entry.collection = Some(Box::new(header.collection.clone()));
                let stored = collections::split(range(&from, &to)?);
                let stored = stored.map(|next| next.map(|((_, name), value)| (name, value)));
                for element in collections::packed::elements(&header.packed).map(Ok).chain(stored) {
                    if entry.elements.len() >= ENTRY_ELEMENTS || bytes >= ENTRY_BYTES {
                        let elements = std::mem::take(&mut entry.elements);
                        if !take(Kind::Key(BackupKey { elements, ..entry.clone() })) {
                            return Ok(Ok(()));
                        }
                        (entry.continued, bytes) = (true, 0);
                    }
                    let (name, value) = element?;
                    let deadline_us = collections::deadline_of(&header, &name, |key| {
                        let found = range(key, &[key, &[0]].concat())?.next().transpose()?;
                        Ok(found.map(|(_, value)| value))
                    })?;
                    bytes += name.len() + value.len();
                    entry.elements.push(Element { deadline_us, ..Element::new(name, Some(value)) });
                }
            }
            if !take(Kind::Key(entry)) {
                return Ok(Ok(()));
            }
        }
        bloom::export(range, take).map(Ok)
    }
}
