//! One layer of changes in memory.
//!
//! Most use is by key, which a tree makes several times dearer than a hash table. So keys are put
//! in order only once a range is asked for. No result depends on the table's order.

use std::collections::hash_map::Entry;
use std::collections::{BTreeSet, HashMap};
use std::ops::Bound;
use std::sync::{Mutex, MutexGuard};

use bytes::Bytes;
use foldhash::fast::FixedState;

/// A key's memory beyond its bytes and its value's: its slots with room to grow, and two allocations.
const KEY_OVERHEAD_BYTES: usize = 192;

pub struct Layer {
    changes: HashMap<Bytes, Change, FixedState>,
    order: Mutex<Order>,
    pub bytes: usize,
}

pub struct Change {
    pub value: Option<Bytes>,
    /// Nothing below this layer has the key.
    pub is_new: bool,
}

/// Has each key of the layer, in one or the other.
#[derive(Default)]
struct Order {
    sorted: BTreeSet<Bytes>,
    unsorted: Vec<Bytes>,
}

impl Layer {
    pub fn new(hasher: FixedState) -> Self {
        Self { changes: HashMap::with_hasher(hasher), order: Mutex::default(), bytes: 0 }
    }

    pub fn get(&self, key: &[u8]) -> Option<&Change> {
        self.changes.get(key)
    }

    pub fn set(&mut self, key: Bytes, change: Change) {
        let key_bytes = key.len() + KEY_OVERHEAD_BYTES;
        let size = |change: &Change| key_bytes + change.value.as_ref().map_or(0, Bytes::len);
        let order = self.order.get_mut().expect("no panic while it is held");
        match self.changes.entry(key) {
            Entry::Vacant(vacant) => {
                order.unsorted.push(vacant.key().clone());
                self.bytes += size(vacant.insert(change));
            }
            Entry::Occupied(old) if old.get().is_new && change.value.is_none() => {
                let (key, old) = old.remove_entry();
                self.bytes -= size(&old);
                // No key that is gone may stay behind, since nothing counts it.
                order.sort();
                order.sorted.remove(&key);
            }
            Entry::Occupied(mut old) => {
                self.bytes = self.bytes + size(&change) - size(old.get());
                old.get_mut().value = change.value;
            }
        }
    }

    /// In no order.
    pub fn changes(&self) -> impl Iterator<Item = (&Bytes, &Change)> {
        self.changes.iter()
    }

    /// From `from` up to but excluding `to`, in order.
    pub fn range<'a>(
        &'a self,
        from: &[u8],
        to: &[u8],
    ) -> impl Iterator<Item = (Bytes, Option<Bytes>)> + use<'a> {
        let to = Bytes::copy_from_slice(to);
        let next = move |from: Bound<&[u8]>| {
            let order = self.sorted();
            order
                .sorted
                .range::<[u8], _>((from, Bound::Unbounded))
                .next()
                .filter(|&key| *key < to)
                .cloned()
        };
        std::iter::successors(next(Bound::Included(from)), move |last| next(Bound::Excluded(last)))
            .map(|key| (key.clone(), self.changes[&key].value.clone()))
    }

    fn sorted(&self) -> MutexGuard<'_, Order> {
        let mut order = self.order.lock().expect("no panic while it is held");
        order.sort();
        order
    }
}

impl Order {
    fn sort(&mut self) {
        self.sorted.extend(self.unsorted.drain(..));
    }
}
