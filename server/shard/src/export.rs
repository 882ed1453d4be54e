//! What a backup keeps of a shard.

use ringkeep_proto::v1::{BackupKey, backup_entry::Kind};

use crate::layout::{Life, RECORDS, Record, split_record_key};
use crate::records::View;
use crate::{Fault, Shard, Table, bloom, namespaces};

impl Shard {
    /// Hands over the namespaces' settings, and every lasting key and filter, until `take` returns false.
    pub fn export(
        &self,
        table: &impl Table,
        mut take: impl FnMut(Kind) -> bool,
    ) -> Result<(), Fault> {
        if !namespaces::settings(&self.summary).map(Kind::Namespace).all(&mut take) {
            return Ok(());
        }
        let mut view = View::new(&self.summary, &self.coordination.leases, 0);
        for pair in table.range(&[RECORDS], &[RECORDS + 1])? {
            let (stored_key, stored) = pair?;
            let record = Record::parse(stored)?;
            // A restored fill would undo the invalidations that came after the backup.
            let is_lasting = record.cached.is_none() && !matches!(record.life, Life::Lease(_));
            if !is_lasting || !view.is_alive(&stored_key, &record) {
                continue;
            }
            let (namespace, key) = split_record_key(&stored_key)?;
            let key = BackupKey {
                namespace: namespace.into(),
                key: stored_key.slice_ref(key),
                value: record.value,
                deadline_us: record.life.deadline_us().unwrap_or(0),
            };
            if !take(Kind::Key(key)) {
                return Ok(());
            }
        }
        bloom::export(table, take)
    }
}
