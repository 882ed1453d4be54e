//! What a cache's readers need from its writers, whichever clone each goes through.
//!
//! Two settings are given where keys are read, and must be honoured where they are changed: a Bloom
//! filter has to get each new key, and a loader that reads a lagging replica needs each delete
//! repeated. So a client's caches in one namespace share a [`Readers`], which does no I/O and takes
//! the time as an input.
//!
//! A reader can appear after a change that concerns it. It then doubts its filter about the keys
//! that were changed before, and caches only until its replica must have caught up.

use std::collections::HashMap;
use std::hash::{DefaultHasher, Hasher};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, Weak};
use std::time::Duration;

use bytes::Bytes;
use ringkeep_proto::limits::MAX_REPEAT_AFTER_MS;

use super::Cache;
use super::bloom::FilterName;

/// Each costs every update two writes. A further filter gets only the keys of its own clones, and
/// is doubted about all that were changed.
const MAX_SHARED_FILTERS: usize = 16;
/// 128 KiB, which takes 3% of other keys for changed once it has 100,000.
const KEY_SET_BITS: usize = 1 << 20;

/// The [`Readers`] of a client's live caches.
#[derive(Default)]
pub struct ReadersByNamespace(Mutex<HashMap<String, Weak<Mutex<Readers>>>>);

impl ReadersByNamespace {
    pub fn of(&self, namespace: &str) -> Arc<Mutex<Readers>> {
        let mut all = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        all.get(namespace).and_then(Weak::upgrade).unwrap_or_else(|| {
            if all.len() == all.capacity() {
                all.retain(|_, readers| readers.strong_count() > 0);
            }
            let readers = Arc::default();
            all.insert(namespace.into(), Arc::downgrade(&readers));
            readers
        })
    }
}

impl<C: Send + Sync + 'static> Cache<C> {
    pub(super) fn readers(&self) -> MutexGuard<'_, Readers> {
        self.shared.readers.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

#[derive(Default)]
pub struct Readers {
    /// Each with the keys that were changed before it was known.
    filters: Vec<(FilterName, KeySet)>,
    changed: KeySet,
    /// The longest `repeat_after` of a clone that has loaded.
    lag: Duration,
    last_delete_at: Option<Duration>,
    /// Until then, a loader may miss a change whose delete is not repeated late enough.
    caught_up_at: Duration,
}

impl Readers {
    pub fn add_filter(&mut self, filter: FilterName) {
        if self.filters.len() < MAX_SHARED_FILTERS
            && self.filters.iter().all(|(known, _)| *known != filter)
        {
            self.filters.push((filter, self.changed.clone()));
        }
    }

    /// Notes that the rows of `keys` change, and returns the filters that must get them.
    pub fn change<'a>(&mut self, keys: impl IntoIterator<Item = &'a Bytes>) -> Vec<FilterName> {
        keys.into_iter().for_each(|key| self.changed.insert(key));
        self.filters.iter().map(|(filter, _)| filter.clone()).collect()
    }

    /// Whether `key` may have been changed without being added to `filter`.
    pub fn may_lack(&self, filter: &FilterName, key: &[u8]) -> bool {
        let known = self.filters.iter().find(|(known, _)| known == filter);
        known.map_or(&self.changed, |(_, missed)| missed).may_contain(key)
    }

    pub fn repeat_after(&self, own_repeat_after: Duration) -> Duration {
        own_repeat_after.max(self.lag)
    }

    /// Notes a delete that follows a commit, and returns how much later it must be repeated.
    pub fn delete(&mut self, own_repeat_after: Duration, now: Duration) -> Duration {
        self.last_delete_at = Some(now);
        self.repeat_after(own_repeat_after)
    }

    /// Notes a load from a replica that lags by up to `lag`. If that may miss a change which no
    /// repeat will follow, returns the longest that its value may be cached.
    pub fn load(&mut self, lag: Duration, now: Duration) -> Option<Duration> {
        let lag = lag.min(Duration::from_millis(MAX_REPEAT_AFTER_MS));
        if lag > self.lag {
            self.lag = lag;
            self.caught_up_at = self.last_delete_at.map_or(Duration::ZERO, |at| at + lag);
        }
        (!lag.is_zero() && now < self.caught_up_at).then(|| self.caught_up_at - now)
    }
}

/// A Bloom filter in this process. Clones share its bits until one is changed.
#[derive(Clone, Default)]
struct KeySet(Option<Arc<Vec<u8>>>);

impl KeySet {
    /// Each as a byte's index and a mask.
    fn bits_of(key: &[u8]) -> [(usize, u8); 2] {
        let mut hasher = DefaultHasher::new();
        hasher.write(key);
        let hash = hasher.finish();
        [hash, hash >> 32]
            .map(|half| half as usize % KEY_SET_BITS)
            .map(|bit| (bit / 8, 1 << (bit % 8)))
    }

    fn insert(&mut self, key: &[u8]) {
        let bytes = Arc::make_mut(self.0.get_or_insert_with(|| vec![0; KEY_SET_BITS / 8].into()));
        Self::bits_of(key).into_iter().for_each(|(at, mask)| bytes[at] |= mask);
    }

    fn may_contain(&self, key: &[u8]) -> bool {
        (self.0.as_ref())
            .is_some_and(|bytes| Self::bits_of(key).iter().all(|&(at, mask)| bytes[at] & mask != 0))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_filter_gets_each_changed_key_or_is_doubted_about_it() {
        let filter = |n: usize| FilterName { namespace: "".into(), name: n.to_string().into() };
        let mut readers = Readers::default();
        assert_eq!(readers.change([&"early".into()]), []);
        (0..=MAX_SHARED_FILTERS).flat_map(|n| [n, n]).for_each(|n| readers.add_filter(filter(n)));
        assert_eq!(
            readers.change([&"late".into()]),
            Vec::from_iter((0..MAX_SHARED_FILTERS).map(filter))
        );
        let doubts =
            |n| ["early", "late", "never"].map(|key| readers.may_lack(&filter(n), key.as_bytes()));
        assert_eq!(doubts(0), [true, false, false]);
        assert_eq!(doubts(MAX_SHARED_FILTERS), [true, true, false]);
    }

    #[test]
    fn a_lagging_loader_has_later_deletes_repeated_and_outlasts_the_earlier_ones() {
        let seconds = Duration::from_secs;
        let mut readers = Readers::default();
        assert_eq!(readers.delete(seconds(60), seconds(99)), seconds(60));
        assert_eq!(readers.delete(seconds(0), seconds(100)), seconds(0));
        assert_eq!(readers.load(seconds(5), seconds(101)), Some(seconds(4)));
        assert_eq!(readers.load(seconds(0), seconds(101)), None);
        assert_eq!(readers.delete(seconds(0), seconds(104)), seconds(5));
        assert_eq!(readers.load(seconds(5), seconds(105)), None);
    }
}
