//! Messages that a shard keeps in memory, and writes to its table only when it is saved. One that
//! comes and goes between two saves never reaches the disk.

use std::collections::{BTreeMap, BTreeSet};

use bytes::{Buf, Bytes};
use prost::Message;

use super::layout::{numbered_key, split_numbered};
use crate::{Fault, Table};

/// What a row is charged beyond its own bytes: its place in the trees that index it.
/// Changing it changes what a log means.
pub const ROW_OVERHEAD_BYTES: usize = 256;

pub trait RowId: Copy + Ord {
    fn to_key(self, tag: u8) -> Bytes;
    fn from_key(key: Bytes) -> Result<Self, Fault>;
}

impl RowId for u64 {
    fn to_key(self, tag: u8) -> Bytes {
        numbered_key(tag, self, &[])
    }

    fn from_key(key: Bytes) -> Result<Self, Fault> {
        Ok(split_numbered(key)?.0)
    }
}

impl RowId for (u64, u64) {
    fn to_key(self, tag: u8) -> Bytes {
        numbered_key(tag, self.0, &self.1.to_be_bytes())
    }

    fn from_key(key: Bytes) -> Result<Self, Fault> {
        let (first, mut rest) = split_numbered(key)?;
        Ok((first, rest.try_get_u64().map_err(|_| Fault::Malformed("a row's key is too short"))?))
    }
}

pub struct Rows<const TAG: u8, K, V> {
    /// Each with whether the table has some version of it.
    rows: BTreeMap<K, (V, bool)>,
    unsaved: BTreeSet<K>,
}

impl<const TAG: u8, K, V> Default for Rows<TAG, K, V> {
    fn default() -> Self {
        Self { rows: BTreeMap::new(), unsaved: BTreeSet::new() }
    }
}

impl<const TAG: u8, K: RowId, V: Message + Default> Rows<TAG, K, V> {
    pub fn open(table: &impl Table) -> Result<Self, Fault> {
        let mut rows = Self::default();
        for pair in table.range(&[TAG], &[TAG + 1])? {
            let (key, bytes) = pair?;
            let row = V::decode(&bytes[..]).map_err(|_| {
                Fault::Malformed("a lease, claim, ticket, hold or transaction cannot be decoded")
            })?;
            rows.rows.insert(K::from_key(key)?, (row, true));
        }
        Ok(rows)
    }

    pub fn save(&mut self, table: &mut impl Table) {
        for id in std::mem::take(&mut self.unsaved) {
            match self.rows.get_mut(&id) {
                Some((row, is_stored)) => {
                    *is_stored = true;
                    table.put(id.to_key(TAG), row.encode_to_vec().into());
                }
                None => table.delete(id.to_key(TAG)),
            }
        }
    }

    pub fn get(&self, id: K) -> Option<&V> {
        self.rows.get(&id).map(|(row, _)| row)
    }

    pub fn get_mut(&mut self, id: K) -> Option<&mut V> {
        let (row, _) = self.rows.get_mut(&id)?;
        self.unsaved.insert(id);
        Some(row)
    }

    /// `id` must be absent.
    pub fn insert(&mut self, id: K, row: V) {
        let awaits_delete = !self.unsaved.insert(id);
        self.rows.insert(id, (row, awaits_delete));
    }

    pub fn remove(&mut self, id: K) -> Option<V> {
        let (row, is_stored) = self.rows.remove(&id)?;
        match is_stored {
            true => self.unsaved.insert(id),
            false => self.unsaved.remove(&id),
        };
        Some(row)
    }

    pub fn range(&self, ids: impl std::ops::RangeBounds<K>) -> impl Iterator<Item = (K, &V)> {
        self.rows.range(ids).map(|(&id, (row, _))| (id, row))
    }

    pub fn len(&self) -> usize {
        self.rows.len()
    }
}
