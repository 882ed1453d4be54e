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

use crate::Key;

/// A key's memory beyond its bytes and its value's: its slots with room to grow, and the value's allocation.
const KEY_OVERHEAD_BYTES: usize = 192;

pub struct Layer {
    changes: HashMap<Key, Change, FixedState>,
    order: Mutex<Order>,
    pub bytes: usize,
}

pub struct Change {
    pub value: Option<Bytes>,
    /// Nothing below this layer has the key.
    pub is_new: bool,
    /// Where the key is among the unsorted, counting those that have been sorted before them.
    place: usize,
}

/// Has each key of the layer, in one or the other.
#[derive(Default)]
struct Order {
    sorted: BTreeSet<Key>,
    unsorted: Vec<Key>,
    ever_sorted: usize,
}

impl Layer {
    pub fn new(hasher: FixedState) -> Self {
        Self { changes: HashMap::with_hasher(hasher), order: Mutex::default(), bytes: 0 }
    }

    pub fn get(&self, key: &[u8]) -> Option<&Change> {
        self.changes.get(key)
    }

    pub fn set(&mut self, key: &[u8], value: Option<Bytes>, is_new: bool) {
        let key_bytes = key.len() + KEY_OVERHEAD_BYTES;
        let size = |value: &Option<Bytes>| key_bytes + value.as_ref().map_or(0, Bytes::len);
        let order = self.order.get_mut().expect("no panic while it is held");
        match self.changes.entry(Key::from_slice(key)) {
            Entry::Vacant(vacant) => {
                let place = order.ever_sorted + order.unsorted.len();
                order.unsorted.push(vacant.key().clone());
                self.bytes += size(&vacant.insert(Change { value, is_new, place }).value);
            }
            Entry::Occupied(old) if old.get().is_new && value.is_none() => {
                let (key, Change { value, place, .. }) = old.remove_entry();
                self.bytes -= size(&value);
                if let Some(moved) = order.remove(&key, place) {
                    self.changes.get_mut(moved).expect("the order has no other keys").place = place;
                }
            }
            Entry::Occupied(mut old) => {
                self.bytes += size(&value);
                self.bytes -= size(&std::mem::replace(&mut old.get_mut().value, value));
            }
        }
    }

    /// In no order.
    pub fn changes(&self) -> impl Iterator<Item = (&[u8], &Change)> {
        self.changes.iter().map(|(key, change)| (&key[..], change))
    }

    /// From `from` up to but excluding `to`, in order.
    pub fn range<'a>(
        &'a self,
        from: &[u8],
        to: &[u8],
    ) -> impl Iterator<Item = (Bytes, Option<Bytes>)> + use<'a> {
        let to = Key::from_slice(to);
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
            .map(|key| (Bytes::copy_from_slice(&key), self.changes[&key].value.clone()))
    }

    fn sorted(&self) -> MutexGuard<'_, Order> {
        let mut order = self.order.lock().expect("no panic while it is held");
        order.sort();
        order
    }
}

impl Order {
    fn sort(&mut self) {
        self.ever_sorted += self.unsorted.len();
        self.sorted.extend(self.unsorted.drain(..));
    }

    /// Returns the key that has taken its place. It sorts nothing, since Raft's thread may call it.
    fn remove(&mut self, key: &[u8], place: usize) -> Option<&Key> {
        let Some(index) = place.checked_sub(self.ever_sorted) else {
            self.sorted.remove(key);
            return None;
        };
        self.unsorted.swap_remove(index);
        self.unsorted.get(index)
    }
}

#[test]
fn keys_that_come_and_go_between_ranges_leave_nothing_behind() {
    let (mut layer, mut model) = (Layer::new(FixedState::default()), BTreeSet::new());
    let mut rng = fastrand::Rng::with_seed(1);
    for _ in 0..200 {
        for _ in 0..rng.usize(..50) {
            let key = Bytes::from(vec![rng.u8(..40)]);
            let is_new = !model.remove(&key) && model.insert(key.clone());
            layer.set(&key, is_new.then(Bytes::new), is_new);
        }
        let keys = Vec::from_iter(layer.range(&[], &[u8::MAX]).map(|(key, _)| key));
        assert_eq!(keys, Vec::from_iter(model.clone()));
        assert_eq!(layer.bytes, model.len() * (1 + KEY_OVERHEAD_BYTES));
    }
}
