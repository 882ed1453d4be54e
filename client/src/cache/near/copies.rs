//! Every decision of the near cache, with time as an input.
//!
//! A copy is served only while it is *confirmed*: its lookup, or a poll that brought all of its
//! shard's changes, was sent less than the bound ago. Times of sending are used, so a delayed reply
//! confirms nothing new. And a reply is kept only if no change of its key came while it was on its
//! way.

use std::hash::{BuildHasher, RandomState};
use std::time::Duration;

use bytes::Bytes;
use quick_cache::{Weighter, unsync};
use ringkeep_proto::slot::shard_of;
use ringkeep_proto::v1::{CacheEntry, ChangeKind, ReadChangesResponse, invalidate_request::Target};
use ringkeep_routing::clock::millis;

const COPY_OVERHEAD_BYTES: usize = 256;
/// Keys that share one of these also share each other's changes.
const STRIPES: usize = 4_096;

pub struct Copies {
    copies: unsync::Cache<Bytes, Copy, RealBytes>,
    max_staleness: Duration,
    cursors: Vec<ShardCursor>,
    /// Counts of changes, by a hash of the key.
    stripes: Box<[u64]>,
    prefix_deletes: u64,
    hasher: RandomState,
}

#[derive(Clone, Default)]
struct ShardCursor {
    position: Option<u64>,
    confirmed_at: Duration,
    /// Copies from an earlier one are void.
    epoch: u64,
}

struct Copy {
    entry: CacheEntry,
    stamp: Stamp,
}

/// Taken just before a lookup is sent.
#[derive(Clone, Copy, PartialEq)]
pub struct Stamp {
    sent_at: Duration,
    shard: usize,
    epoch: u64,
    changes_seen: u64,
}

#[derive(Clone)]
struct RealBytes;

impl Weighter<Bytes, Copy> for RealBytes {
    fn weight(&self, key: &Bytes, copy: &Copy) -> u64 {
        let tags = copy.entry.tags.iter().flat_map(|own| &own.tags);
        let tag_bytes: usize = tags.map(|tag| size_of::<Bytes>() + tag.len()).sum();
        (COPY_OVERHEAD_BYTES + key.len() + copy.entry.value.len() + tag_bytes) as u64
    }
}

impl Copies {
    pub fn new(shards: u32, max_bytes: u64, max_staleness: Duration) -> Self {
        let expected_copies = (max_bytes / 1_024).clamp(1, 1 << 20) as usize;
        Self {
            copies: unsync::Cache::with_weighter(expected_copies, max_bytes, RealBytes),
            max_staleness,
            cursors: vec![ShardCursor::default(); shards as usize],
            stripes: vec![0; STRIPES].into(),
            prefix_deletes: 0,
            hasher: RandomState::new(),
        }
    }

    pub fn get(&self, key: &[u8], now: Duration) -> Option<CacheEntry> {
        let (entry, confirmed_at) = self.get_unconfirmed(key, now)?;
        let is_fresh = entry.fresh_ms.is_none_or(|fresh_ms| fresh_ms > 0);
        (is_fresh && now.saturating_sub(confirmed_at) < self.max_staleness).then_some(entry)
    }

    /// A copy that is not known to be invalid, however old, and when it was last confirmed.
    pub fn get_unconfirmed(&self, key: &[u8], now: Duration) -> Option<(CacheEntry, Duration)> {
        let Copy { entry, stamp } = self.copies.get(key)?;
        let cursor =
            Some(&self.cursors[stamp.shard]).filter(|cursor| cursor.epoch == stamp.epoch)?;
        let age_ms = millis(now.saturating_sub(stamp.sent_at));
        let fresh_ms = entry.fresh_ms.map(|fresh_ms| fresh_ms.saturating_sub_unsigned(age_ms));
        Some((CacheEntry { fresh_ms, ..entry.clone() }, cursor.confirmed_at.max(stamp.sent_at)))
    }

    pub fn stamp(&self, key: &[u8], sent_at: Duration) -> Stamp {
        let shard = shard_of(key, self.cursors.len() as u32) as usize;
        let changes_seen = self.stripes[self.stripe(key)] + self.prefix_deletes;
        Stamp { sent_at, shard, epoch: self.cursors[shard].epoch, changes_seen }
    }

    pub fn insert(&mut self, key: &[u8], entry: &CacheEntry, stamp: Stamp) {
        if self.stamp(key, stamp.sent_at) == stamp {
            // Copied, so that neither keeps a network buffer alive.
            let mut entry =
                CacheEntry { value: Bytes::copy_from_slice(&entry.value), ..entry.clone() };
            for tag in entry.tags.iter_mut().flat_map(|own| &mut own.tags) {
                *tag = Bytes::copy_from_slice(tag);
            }
            self.copies.insert(Bytes::copy_from_slice(key), Copy { entry, stamp });
        }
    }

    pub fn forget(&mut self, target: &Target) {
        match target {
            Target::Key(key) => {
                self.stripes[self.stripe(key)] += 1;
                self.copies.remove(key);
            }
            Target::Prefix(prefix) => {
                self.prefix_deletes += 1;
                self.copies.retain(|key, _| !key.starts_with(prefix));
            }
            Target::Tag(_) | Target::WholeNamespace(_) => {
                self.cursors.iter_mut().for_each(|cursor| cursor.epoch += 1)
            }
        }
    }

    /// Where the next poll of `shard` starts.
    pub fn position(&self, shard: u32) -> Option<u64> {
        self.cursors[shard as usize].position
    }

    /// Takes the reply to a poll from that position.
    pub fn hear(&mut self, shard: u32, response: &ReadChangesResponse, sent_at: Duration) {
        let ReadChangesResponse { position, latest_position, dropped_position, .. } = *response;
        let has_gap = position < dropped_position
            || self.position(shard).is_none_or(|own| own > latest_position);
        let mut voids_all = has_gap;
        for change in response.changes.iter().filter_map(|found| found.change.as_ref()) {
            match change.kind() {
                ChangeKind::Put | ChangeKind::Delete | ChangeKind::Expire => {
                    self.forget(&Target::Key(change.key.clone()))
                }
                ChangeKind::DeletePrefix if !change.key.is_empty() => {
                    self.forget(&Target::Prefix(change.key.clone()))
                }
                _ => voids_all = true,
            }
        }
        let cursor = &mut self.cursors[shard as usize];
        cursor.epoch += u64::from(voids_all);
        cursor.position = Some(if has_gap { latest_position } else { position });
        if cursor.position == Some(latest_position) {
            cursor.confirmed_at = sent_at;
        }
    }

    fn stripe(&self, key: &[u8]) -> usize {
        self.hasher.hash_one(key) as usize % STRIPES
    }
}

#[cfg(test)]
mod tests {
    use ringkeep_proto::v1::{Change, ShardChange};

    use super::*;

    const KEY: &[u8] = b"key";

    fn at(millis: u64) -> Duration {
        Duration::from_millis(millis)
    }

    fn polled(position: u64, changes: &[(ChangeKind, &'static str)]) -> ReadChangesResponse {
        let change = |&(kind, key): &(ChangeKind, &'static str)| ShardChange {
            change: Some(Change { kind: kind.into(), key: key.into(), ..Default::default() }),
            ..Default::default()
        };
        ReadChangesResponse {
            changes: changes.iter().map(change).collect(),
            position,
            latest_position: position,
            dropped_position: 0,
        }
    }

    /// It follows from position 1, and has a copy that was asked for at 100 ms.
    fn with_a_copy() -> Copies {
        let mut copies = Copies::new(1, 1 << 20, at(2_000));
        copies.hear(0, &polled(1, &[]), at(0));
        let entry = CacheEntry { fresh_ms: Some(60_000), ..Default::default() };
        copies.insert(KEY, &entry, copies.stamp(KEY, at(100)));
        copies
    }

    #[test]
    fn a_copy_lasts_for_the_bound_after_the_last_complete_poll_was_sent_and_never_past_its_ttl() {
        let mut copies = with_a_copy();
        let ends_at = |copies: &Copies| (0..).find(|&now| copies.get(KEY, at(now)).is_none());
        assert_eq!(ends_at(&copies), Some(2_100));
        copies.hear(
            0,
            &polled(2, &[(ChangeKind::Put, "other"), (ChangeKind::DeletePrefix, "ot")]),
            at(1_000),
        );
        assert_eq!(ends_at(&copies), Some(3_000));
        copies.hear(0, &ReadChangesResponse { latest_position: 9, ..polled(3, &[]) }, at(2_000));
        assert_eq!(ends_at(&copies), Some(3_000));
        copies.hear(0, &polled(9, &[]), at(59_000));
        assert_eq!(ends_at(&copies), Some(60_100));
    }

    #[test]
    fn a_change_of_a_key_or_a_gap_voids_its_copy_and_any_reply_on_its_way() {
        let kinds = [
            (ChangeKind::Put, "key"),
            (ChangeKind::Expire, "key"),
            (ChangeKind::DeletePrefix, "k"),
            (ChangeKind::InvalidateTag, ""),
        ];
        let gap = ReadChangesResponse { dropped_position: 5, latest_position: 9, ..polled(1, &[]) };
        for response in kinds.map(|change| polled(2, &[change])).into_iter().chain([gap]) {
            let mut copies = with_a_copy();
            let delayed = copies.stamp(KEY, at(200));
            copies.hear(0, &response, at(300));
            copies.insert(KEY, &CacheEntry::default(), delayed);
            assert_eq!(copies.get_unconfirmed(KEY, at(400)), None, "{response:?}");
            copies.insert(KEY, &CacheEntry::default(), copies.stamp(KEY, at(500)));
            assert!(copies.get(KEY, at(600)).is_some());
        }
    }

    #[test]
    fn it_keeps_within_its_bytes() {
        let mut copies = Copies::new(4, 10_000, at(2_000));
        for key in (0..1_000u32).map(u32::to_be_bytes) {
            let entry = CacheEntry { value: vec![0; 500].into(), ..Default::default() };
            copies.insert(&key, &entry, copies.stamp(&key, at(0)));
        }
        assert!((1..=20).contains(&copies.copies.len()), "{}", copies.copies.len());
    }
}
