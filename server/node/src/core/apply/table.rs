//! A replica's store, as the table that its shard reads and writes.

use bytes::Bytes;
use ringkeep_shard::{Fault, Pairs, Table};
use ringkeep_storage::Store;

use super::hints::EngineReads;
use super::recency::Recency;

pub struct StoreTable<'a> {
    store: &'a mut Store,
    disk: bool,
    /// Its reads are a client's.
    pub is_for_reader: bool,
    /// Hears of every change.
    pub recency: Option<&'a mut Recency>,
    /// Set on a leader, while it runs a write.
    pub engine_reads: Option<&'a mut EngineReads>,
}

impl<'a> StoreTable<'a> {
    /// Without `disk`, a read that needs it gives [`Fault::WouldBlock`].
    pub fn new(store: &'a mut Store, disk: bool) -> Self {
        Self { store, disk, is_for_reader: false, recency: None, engine_reads: None }
    }

    fn set(&mut self, key: Bytes, value: Option<Bytes>, is_new: bool) {
        if let Some(recency) = &mut self.recency {
            recency.note_change(&key);
        }
        self.store.set(key, value, is_new);
    }
}

fn fault(error: ringkeep_storage::Error) -> Fault {
    Fault::Storage(Box::new(error))
}

impl Table for StoreTable<'_> {
    fn get(&self, key: &[u8]) -> Result<Option<Bytes>, Fault> {
        if let Some(known) = self.store.get_resident(key) {
            return Ok(known);
        }
        self.await_disk()?;
        let value = match self.is_for_reader {
            true => self.store.get_for_reader(key).map_err(fault)?,
            false => self.store.get(key).map_err(fault)?,
        };
        self.engine_reads.iter().for_each(|reads| reads.note_read(key, &value));
        Ok(value)
    }

    fn get_last(&self, key: &[u8]) -> Result<Option<Bytes>, Fault> {
        if self.disk { self.store.get_uncached(key).map_err(fault) } else { self.get(key) }
    }

    fn range(&self, from: &[u8], to: &[u8]) -> Result<Pairs<'_>, Fault> {
        match self.disk {
            true => Ok(Box::new(self.store.range(from, to).map(|pair| pair.map_err(fault)))),
            false => Err(Fault::WouldBlock),
        }
    }

    fn await_disk(&self) -> Result<(), Fault> {
        if self.disk { Ok(()) } else { Err(Fault::WouldBlock) }
    }

    fn put(&mut self, key: Bytes, value: Bytes) {
        self.set(key, Some(value), false);
    }

    fn put_new(&mut self, key: Bytes, value: Bytes) {
        self.set(key, Some(value), true);
    }

    fn delete(&mut self, key: Bytes) {
        self.engine_reads.iter_mut().for_each(|reads| reads.note_deleted(&key));
        self.set(key, None, false);
    }
}
