//! How a disk is divided among the log, stores and caches.

use ringkeep_shard::{Growth, Size};
use ringkeep_storage::Space;

use crate::core::Config;

/// What a record takes beyond the key and value that a shard counts: its header, and its share of
/// the indexes.
const RECORD_OVERHEAD_BYTES: u64 = 64;

/// What is set aside, of the space that a node could use.
pub struct Reserve {
    /// The log's bounds, which are the settings' unless the disk is small.
    pub backlog_bytes: usize,
    pub purge_bytes: usize,
    /// Of the write-behind layer. One checkpoint may add that much before anything is reclaimed.
    pub dirty_bytes: usize,
    /// The most that the log takes.
    pub log_bytes: u64,
    /// What the log leaves for the engine.
    pub engine_bytes: u64,
    /// Snapshots and backups wait rather than leave less than this free.
    pub free_beside_snapshots_bytes: u64,
    /// Writes that add data wait while less than this is free, whatever the estimates say.
    pub min_free_bytes: u64,
}

impl Reserve {
    pub fn within(usable_bytes: u64, config: &Config) -> Self {
        let most = (usable_bytes / 48).max(config.segment_bytes / 2) as usize;
        let backlog_bytes = config.backlog_bytes().min(most);
        let purge_bytes = config.purge_bytes.min(most / 2);
        // The log keeps two periods between purges. Each can run over by what is in flight and what
        // awaits a checkpoint, and a purge may write some of that again. A round in steps adds an eighth.
        let log_bytes = (5 * backlog_bytes + 2 * (purge_bytes + purge_bytes / 8)) as u64
            + 3 * config.segment_bytes;
        Self {
            backlog_bytes,
            purge_bytes,
            dirty_bytes: config.dirty_bytes.min(8 * most.max(config.segment_bytes as usize)),
            log_bytes,
            engine_bytes: usable_bytes.saturating_sub(log_bytes),
            free_beside_snapshots_bytes: (usable_bytes / 8).min(2 << 30),
            min_free_bytes: (usable_bytes / 16).min(1 << 30),
        }
    }
}

/// What one replica has.
#[derive(Default)]
pub struct Footprint {
    pub size: Size,
    /// As of its last checkpoint, which is what the engine knows of.
    pub saved: Size,
    pub caches: Vec<Size>,
    /// Something that was deleted still takes space.
    pub is_sweeping: bool,
    /// A backup keeps a copy of whatever is deleted.
    pub has_cut: bool,
}

/// In bytes of the engine's data, but for `shard_cache_bytes`.
pub struct Limits {
    pub engine_capacity_bytes: u64,
    /// With what awaits a checkpoint.
    pub data_bytes: u64,
    pub cache_bytes: u64,
    pub largest_replica_bytes: u64,
    pub store_limit_bytes: u64,
    pub cache_limit_bytes: u64,
    /// What that leaves one cache on one shard, in bytes of keys and values. `None` while it is far.
    pub shard_cache_bytes: Option<u64>,
    pub for_stores: Growth,
    pub for_caches: Growth,
}

impl Default for Limits {
    fn default() -> Self {
        Self {
            engine_capacity_bytes: 0,
            data_bytes: 0,
            cache_bytes: 0,
            largest_replica_bytes: 0,
            store_limit_bytes: 0,
            cache_limit_bytes: 0,
            shard_cache_bytes: None,
            for_stores: Growth::Allowed,
            for_caches: Growth::Allowed,
        }
    }
}

/// About how much of the engine's data those keys make.
fn estimate(engine: &dyn Space, Size { keys, bytes }: Size) -> u64 {
    engine.estimate(keys, bytes.saturating_add(keys.saturating_mul(RECORD_OVERHEAD_BYTES)))
}

impl Limits {
    /// Stores may take seven eighths of the engine's capacity. Caches evict at half of what the
    /// stores leave, and may have as much again while eviction catches up.
    pub fn of<'a>(
        reserve: &Reserve,
        free_bytes: u64,
        (engine, engine_data_bytes): (&dyn Space, u64),
        footprints: impl Iterator<Item = &'a Footprint>,
    ) -> Self {
        let estimate = |keys, bytes| estimate(engine, Size { keys, bytes });
        let (mut added, mut removed, mut cache_bytes) = (engine_data_bytes, 0u64, 0u64);
        let (mut caches, mut is_sweeping, mut sizes) = (Vec::new(), false, Vec::new());
        for footprint in footprints {
            let (size, saved) = (footprint.size, footprint.saved);
            let change = estimate(size.keys.abs_diff(saved.keys), size.bytes.abs_diff(saved.bytes));
            if size.bytes >= saved.bytes {
                added = added.saturating_add(change);
            } else if !footprint.has_cut {
                removed = removed.saturating_add(change);
            }
            for cache in &footprint.caches {
                cache_bytes = cache_bytes.saturating_add(estimate(cache.keys, cache.bytes));
                caches.push(cache.bytes);
            }
            is_sweeping |= footprint.is_sweeping;
            sizes.push(estimate(size.keys, size.bytes) as f64);
        }
        let data_bytes = added.saturating_sub(removed);
        // The engine may keep it in less than the estimate.
        let cache_bytes = cache_bytes.min(data_bytes);
        let store_bytes = data_bytes - cache_bytes;

        let engine_capacity_bytes = engine.capacity(reserve.engine_bytes);
        // A snapshot of the largest replica must fit beside the rest. With many shards it does.
        let largest =
            sizes.iter().copied().fold(0.0, f64::max) / sizes.iter().sum::<f64>().max(1.0);
        let largest_replica_bytes = (largest * data_bytes as f64) as u64;
        let capacity_bytes = (engine_capacity_bytes / 10 * 13)
            .saturating_sub(largest_replica_bytes)
            .clamp(engine_capacity_bytes / 2, engine_capacity_bytes);
        let store_limit_bytes = capacity_bytes / 8 * 7;
        let cache_limit_bytes = (capacity_bytes - store_bytes.min(store_limit_bytes)) / 2;
        let must_wait = cache_bytes > 2 * cache_limit_bytes || free_bytes < reserve.min_free_bytes;
        let growth = |is_full| match () {
            () if is_full && !is_sweeping => Growth::Refused,
            () if is_full || must_wait => Growth::Delayed,
            () => Growth::Allowed,
        };
        let shard_cache_bytes = (cache_bytes > cache_limit_bytes / 2).then(|| {
            let total = caches.iter().map(|&bytes| bytes as f64).sum::<f64>();
            let allowed = total * cache_limit_bytes as f64 / cache_bytes as f64;
            ringkeep_cluster::common_level(allowed as u64, caches)
        });
        Self {
            engine_capacity_bytes,
            data_bytes,
            cache_bytes,
            largest_replica_bytes,
            store_limit_bytes,
            cache_limit_bytes,
            shard_cache_bytes,
            for_stores: growth(store_bytes >= store_limit_bytes),
            // Writes in flight take stores a little past their limit, which must not stop caches.
            for_caches: growth(
                store_bytes >= engine_capacity_bytes / 8 * 9 + 2 * reserve.backlog_bytes as u64,
            ),
        }
    }

    /// Whether a snapshot has taken the node too far past its capacity. The replica that it replaces
    /// is left out, as long as `spare_bytes` suffice to compact all: fjall may do that of its own accord.
    pub fn is_overfull(&self, engine: &dyn Space, replaced: Size, spare_bytes: u64) -> bool {
        let replaced_bytes = estimate(engine, replaced).min(self.largest_replica_bytes);
        let can_compact = spare_bytes >= engine.compaction_bytes(self.data_bytes);
        let left_out_bytes = if can_compact { replaced_bytes } else { 0 };
        self.data_bytes.saturating_sub(left_out_bytes) >= self.engine_capacity_bytes / 2 * 3
    }

    /// At feature level 1 nothing evicts for a disk, and the data may be from a release that kept no
    /// reserves. So that an upgrade stops no write, only a disk that is really short then counts:
    /// one on which a snapshot would soon not fit into `spool_room_bytes`.
    pub fn go_by_free_space(&mut self, reserve: &Reserve, spool_room_bytes: u64) {
        let is_short =
            spool_room_bytes < self.largest_replica_bytes + reserve.free_beside_snapshots_bytes;
        let growth = match (self.for_stores, self.for_caches) {
            (Growth::Allowed, Growth::Allowed) => Growth::Allowed,
            _ if is_short => Growth::Refused,
            _ => Growth::Allowed,
        };
        (self.for_stores, self.for_caches) = (growth, growth);
    }
}

#[cfg(test)]
mod tests {
    use ringkeep_storage::Engine;
    use ringkeep_storage::sim::{MemoryEngine, Power};

    use super::Growth::*;
    use super::*;

    fn reserve() -> Reserve {
        Reserve { engine_bytes: 32_000, ..Reserve::within(0, &Config::new(0, 0, 0)) }
    }

    /// On an engine whose capacity is 16,000 bytes, and which has all but `unsaved` of the data.
    fn limits(store: u64, caches: &[u64], unsaved: i64, is_sweeping: bool) -> Limits {
        let size = |bytes| Size { keys: 0, bytes };
        let data = store + caches.iter().sum::<u64>();
        let saved = data.saturating_add_signed(-unsaved);
        let caches = caches.iter().copied().map(size).collect();
        let mut footprints: [Footprint; 10] = Default::default();
        for footprint in &mut footprints {
            (footprint.size, footprint.saved) = (size(data / 10), size(saved / 10));
        }
        (footprints[0].caches, footprints[0].is_sweeping) = (caches, is_sweeping);

        let engine = MemoryEngine::new(&Power::new(0));
        Limits::of(&reserve(), 0, (engine.space(), saved), footprints.iter())
    }

    #[test]
    fn a_lone_shard_leaves_room_for_its_snapshot() {
        let engine = MemoryEngine::new(&Power::new(0));
        for (bytes, expected) in [(9_000, Allowed), (10_000, Refused)] {
            let size = Size { keys: 0, bytes };
            let footprint = Footprint { size, saved: size, ..Default::default() };
            let limits =
                Limits::of(&reserve(), 0, (engine.space(), bytes), [&footprint].into_iter());
            assert_eq!(limits.for_stores, expected);
        }
    }

    /// An engine that compacts by copying all that it holds.
    struct Copying;

    impl Space for Copying {
        fn file_bytes(&self) -> ringkeep_storage::Result<u64> {
            Ok(0)
        }

        fn data_bytes(&self) -> u64 {
            0
        }

        fn estimate(&self, _: u64, bytes: u64) -> u64 {
            bytes
        }

        fn capacity(&self, disk_bytes: u64) -> u64 {
            disk_bytes / 2
        }

        fn compaction_bytes(&self, data_bytes: u64) -> u64 {
            data_bytes
        }
    }

    #[test]
    fn a_replaced_replica_is_left_out_only_if_the_engine_can_compact_both_copies() {
        let limits = Limits {
            engine_capacity_bytes: 100,
            data_bytes: 170,
            largest_replica_bytes: 50,
            ..Limits::default()
        };
        for (replaced, spare, expected) in
            [(50, 170, false), (50, 169, true), (0, 900, true), (10, 900, true)]
        {
            let size = Size { keys: 0, bytes: replaced };
            let found = limits.is_overfull(&Copying, size, spare);
            assert_eq!(found, expected, "{replaced} replaced, {spare} spare");
        }
        // One that is compressed counts as no more than the largest replica.
        let limits = Limits { largest_replica_bytes: 10, ..limits };
        assert!(limits.is_overfull(&Copying, Size { keys: 0, bytes: 50 }, 900));
    }

    #[test]
    fn at_level_1_only_a_short_disk_stops_writes() {
        let reserve = Reserve { free_beside_snapshots_bytes: 4_000, ..reserve() };
        for (store, cache, free_bytes, expected) in [
            (0, 20_000, 9_000, Allowed),
            (20_000, 0, 9_000, Allowed),
            (0, 20_000, 5_000, Refused),
            (1_000, 1_000, 3_000, Allowed),
        ] {
            let mut found = limits(store, &[cache], 0, false);
            found.go_by_free_space(&reserve, free_bytes);
            assert_eq!((found.for_stores, found.for_caches), (expected, expected));
        }
    }

    #[test]
    fn caches_give_way_before_a_store_is_refused() {
        for (store, caches, expected) in [
            (0, &[4_000][..], (Allowed, Allowed, None)),
            (0, &[1_000, 9_000], (Allowed, Allowed, Some(7_000))),
            (10_000, &[1_000, 9_000], (Delayed, Delayed, Some(2_000))),
            (13_990, &[1_000], (Allowed, Allowed, Some(1_005))),
            (15_000, &[1_500], (Refused, Allowed, Some(1_000))),
            (20_000, &[], (Refused, Refused, None)),
        ] {
            // Whether a checkpoint has the data yet makes no difference.
            for unsaved in [0, 3_000, -3_000] {
                let found = limits(store, caches, unsaved, false);
                assert_eq!((found.for_stores, found.for_caches, found.shard_cache_bytes), expected);
            }
        }
        assert_eq!(limits(15_000, &[], 0, true).for_stores, Delayed);
    }
}
