//! The read cache: values, and the absence of values, within a budget of real bytes.
//!
//! The same seed and calls give the same hits and misses.

use std::sync::Arc;

use bytes::Bytes;
use foldhash::fast::FixedState;
use quick_cache::{OptionsBuilder, Weighter, sync::DefaultLifecycle};

use crate::Key;

/// Fixed, because quick_cache's default follows the number of cores.
const SHARDS: usize = 4;
/// An entry's memory beyond its key and value: its slot and table bucket with room to grow, its
/// share of the evicted keys' ghosts, and the allocator's rounding.
const ENTRY_OVERHEAD_BYTES: u64 = 224;
/// Only sizes the list of ghosts.
const TYPICAL_ENTRY_BYTES: u64 = 512;

#[derive(Clone)]
struct RealBytes;

impl Weighter<Key, Option<Bytes>> for RealBytes {
    fn weight(&self, key: &Key, value: &Option<Bytes>) -> u64 {
        ENTRY_OVERHEAD_BYTES + (key.len() + value.as_ref().map_or(0, Bytes::len)) as u64
    }
}

pub struct Cache {
    entries: quick_cache::sync::Cache<Key, Option<Bytes>, RealBytes, FixedState>,
    hash_seed: u64,
}

impl Cache {
    pub fn new(bytes: u64, hash_seed: u64) -> Arc<Self> {
        let options = OptionsBuilder::new()
            .shards(SHARDS)
            .weight_capacity(bytes)
            .estimated_items_capacity((bytes / TYPICAL_ENTRY_BYTES).max(1) as usize)
            .build()
            .expect("both capacities are set");
        let hasher = FixedState::with_seed(hash_seed);
        let lifecycle = DefaultLifecycle::default();
        let entries = quick_cache::sync::Cache::with_options(options, RealBytes, hasher, lifecycle);
        Arc::new(Self { entries, hash_seed })
    }

    /// For other tables of users' keys, who must not be able to make those collide.
    pub(crate) fn hasher(&self) -> FixedState {
        FixedState::with_seed(self.hash_seed)
    }

    /// `None` is a miss; `Some(None)` says that the key is known to be absent.
    pub fn get(&self, key: &[u8]) -> Option<Option<Bytes>> {
        self.entries.get(key)
    }

    /// Replaces what is known of `key`. The older value is gone even if this one is not kept.
    pub fn insert(&self, key: &[u8], value: Option<Bytes>) {
        if value.as_ref().is_some_and(|value| value.len() as u64 > self.entries.shard_capacity()) {
            return self.remove(key);
        }
        // It is copied: a slice would keep its whole buffer alive, outside the budget.
        self.entries.insert(Key::from_slice(key), value.as_deref().map(Bytes::copy_from_slice));
    }

    /// Whether it can take entries that may never be read, and push out no other for a while.
    pub(crate) fn has_spare_room(&self) -> bool {
        self.entries.weight() < self.entries.capacity() / 4 * 3
    }

    /// Only a key that is here is remembered as absent.
    pub(crate) fn note_deleted(&self, key: &[u8]) {
        let _ = self.entries.replace(Key::from_slice(key), None, true);
    }

    pub(crate) fn remove(&self, key: &[u8]) {
        self.entries.remove(key);
    }

    /// The memory that the entries are charged for.
    #[cfg(test)]
    pub(crate) fn used_bytes(&self) -> u64 {
        self.entries.weight()
    }
}
