//! An index of waiting watches, so that a change costs the same however many wait for other keys.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Bound;

use ringkeep_proto::v1::Filter;

use super::history::Change;
use crate::format::layout::record_key;

type Index = BTreeMap<Vec<u8>, BTreeSet<u64>>;

/// Watches by a number of the caller's choosing. Not part of the replicated state.
#[derive(Default)]
pub struct Watchers {
    keys: Index,
    /// By the prefix's length.
    prefixes: BTreeMap<usize, Index>,
}

impl Watchers {
    pub fn is_empty(&self) -> bool {
        self.keys.is_empty() && self.prefixes.is_empty()
    }

    pub fn insert(&mut self, number: u64, filters: &[Filter]) {
        for filter in filters {
            let key = record_key(&filter.namespace, &filter.key);
            self.index_of(filter, key.len()).entry(key).or_default().insert(number);
        }
    }

    pub fn remove(&mut self, number: u64, filters: &[Filter]) {
        for filter in filters {
            let key = record_key(&filter.namespace, &filter.key);
            let index = self.index_of(filter, key.len());
            if index.get_mut(&key).is_some_and(|all| all.remove(&number) && all.is_empty()) {
                index.remove(&key);
            }
        }
        self.prefixes.retain(|_, index| !index.is_empty());
    }

    fn index_of(&mut self, filter: &Filter, length: usize) -> &mut Index {
        if filter.prefix { self.prefixes.entry(length).or_default() } else { &mut self.keys }
    }

    pub(crate) fn find(&self, change: &Change, found: &mut BTreeSet<u64>) {
        let key = change.key;
        found.extend(self.keys.get(key).into_iter().flatten());
        for (&length, index) in self.prefixes.range(..=key.len()) {
            found.extend(index.get(&key[..length]).into_iter().flatten());
        }
        if change.is_bulk() {
            for index in self.prefixes.values().chain([&self.keys]) {
                let later = index.range::<[u8], _>((Bound::Included(key), Bound::Unbounded));
                found
                    .extend(later.take_while(|(k, _)| k.starts_with(key)).flat_map(|(_, all)| all));
            }
        }
    }
}
