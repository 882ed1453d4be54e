//! Invalidations that the shard owes: at the end of each write hold, and as delayed repeats.

use std::collections::{BTreeMap, BTreeSet};

use bytes::Bytes;
use prost::Message;

use crate::format::layout::INVALIDATIONS;
use crate::format::rows::{ROW_OVERHEAD_BYTES, Rows};
use crate::{Fault, Table};

/// A stored format.
#[derive(Clone, PartialEq, Message)]
pub struct Invalidation {
    /// A record's key; or, if `in_bulk`, a prefix of those.
    #[prost(bytes = "bytes", tag = "1")]
    pub key: Bytes,
    #[prost(bool, tag = "2")]
    pub in_bulk: bool,
    /// If not empty, only the records with this tag.
    #[prost(bytes = "bytes", tag = "3")]
    pub tag: Bytes,
    #[prost(uint64, tag = "4")]
    pub due_us: u64,
    /// Until it has run, the key is not filled.
    #[prost(bool, tag = "5")]
    pub is_hold: bool,
    #[prost(uint64, tag = "6")]
    pub repeat_after_ms: u64,
}

impl Invalidation {
    pub fn charge(&self) -> usize {
        ROW_OVERHEAD_BYTES + self.key.len() + self.tag.len()
    }

    /// What is owed once this has run.
    pub fn repeat(self, now_us: u64) -> Option<Self> {
        let due_us = now_us.saturating_add(self.repeat_after_ms.saturating_mul(1_000));
        (self.repeat_after_ms > 0).then_some(Self {
            due_us,
            is_hold: false,
            repeat_after_ms: 0,
            ..self
        })
    }
}

#[derive(Default)]
pub struct Invalidations {
    rows: Rows<INVALIDATIONS, u64, Invalidation>,
    by_due: BTreeSet<(u64, u64)>,
    /// How many holds each key has.
    held: BTreeMap<Bytes, usize>,
    pub charged_bytes: usize,
}

impl Invalidations {
    pub fn open(table: &impl Table) -> Result<Self, Fault> {
        let (rows, mut all): (Rows<INVALIDATIONS, u64, Invalidation>, _) =
            (Rows::open(table)?, Self::default());
        rows.range(..).for_each(|(id, row)| all.index(id, row));
        Ok(Self { rows, ..all })
    }

    pub fn save(&mut self, table: &mut impl Table) {
        self.rows.save(table);
    }

    pub fn is_held(&self, record_key: &[u8]) -> bool {
        self.held.contains_key(record_key)
    }

    pub fn has_hold(&self, record_key: &[u8], id: u64) -> bool {
        self.rows.get(id).is_some_and(|row| row.is_hold && row.key == record_key)
    }

    pub fn next_due_us(&self) -> Option<u64> {
        self.by_due.first().map(|&(at_us, _)| at_us)
    }

    pub fn due(&self, now_us: u64) -> impl Iterator<Item = (u64, &Invalidation)> {
        self.by_due
            .range(..=(now_us, u64::MAX))
            .filter_map(|&(_, id)| Some((id, self.rows.get(id)?)))
    }

    pub fn insert(&mut self, id: u64, row: Invalidation) {
        self.index(id, &row);
        self.rows.insert(id, row);
    }

    pub fn postpone(&mut self, id: u64, due_us: u64) {
        if let Some(row) = self.remove(id) {
            self.insert(id, Invalidation { due_us, ..row });
        }
    }

    pub fn remove(&mut self, id: u64) -> Option<Invalidation> {
        let row = self.rows.remove(id)?;
        self.by_due.remove(&(row.due_us, id));
        self.charged_bytes -= row.charge();
        if let Some(holds) = self.held.get_mut(&row.key).filter(|_| row.is_hold) {
            *holds -= 1;
            if *holds == 0 {
                self.held.remove(&row.key);
            }
        }
        Some(row)
    }

    fn index(&mut self, id: u64, row: &Invalidation) {
        self.by_due.insert((row.due_us, id));
        self.charged_bytes += row.charge();
        if row.is_hold {
            *self.held.entry(row.key.clone()).or_default() += 1;
        }
    }
}
