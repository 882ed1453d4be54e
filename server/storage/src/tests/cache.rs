//! The cache forgets, but never lies and never outgrows its budget.

use std::collections::BTreeMap;

use bytes::Bytes;
use fastrand::Rng;

use super::{random_bytes, random_key};
use crate::Cache;

/// Checks random use against a model, and returns which lookups hit.
fn hits(budget_bytes: u64) -> Vec<bool> {
    let (cache, mut model, mut rng) =
        (Cache::new(budget_bytes, 7), BTreeMap::new(), Rng::with_seed(1));
    let step = |_| {
        let (key, len) = (random_key(&mut rng), [0, 10, 300, 3_900, 30_000][rng.usize(..5)]);
        let value = (rng.u8(..4) > 0).then(|| random_bytes(&mut rng, len));
        cache.insert(&key, value.clone());
        model.insert(key, value);
        assert!(cache.used_bytes() <= budget_bytes);

        let key = random_key(&mut rng);
        let found = cache.get(&key);
        assert!(found.is_none() || found.as_ref() == model.get(&key));
        found.is_some()
    };
    (0..5_000).map(step).collect()
}

#[test]
fn serves_only_the_latest_value_and_repeats_exactly_at_any_size() {
    for budget_bytes in [0, 1, 300, 4_096, 100_000] {
        let first = hits(budget_bytes);
        assert_eq!(first, hits(budget_bytes));
        assert_eq!(first.contains(&true), budget_bytes >= 300);
    }
}

#[test]
fn remembers_absence_and_keeps_no_large_buffer_alive() {
    let cache = Cache::new(1 << 20, 1);
    let buffer = Bytes::from(vec![1; 1 << 20]);
    cache.insert(&buffer[..4], Some(buffer.slice(4..8)));
    cache.insert(b"absent", Some(Bytes::new()));
    cache.note_deleted(b"absent");
    cache.note_deleted(b"unread");
    assert!(buffer.is_unique());
    assert_eq!(cache.get(&[1; 4]), Some(Some(vec![1; 4].into())));
    assert_eq!((cache.get(b"absent"), cache.get(b"unread")), (Some(None), None));
}
