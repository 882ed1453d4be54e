//! What a cache counts.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

#[derive(Default)]
pub struct Counter(AtomicU64);

impl Counter {
    pub fn add(&self) {
        self.0.fetch_add(1, Relaxed);
    }
}

macro_rules! counts {
    ($($(#[$doc:meta])* $name:ident,)*) => {
        /// See [`Cache::stats`](super::Cache::stats). Each key that is read is one hit or one miss.
        #[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
        #[non_exhaustive]
        pub struct Stats {
            $($(#[$doc])* pub $name: u64,)*
        }

        #[derive(Default)]
        pub struct Counters {
            $(pub $name: Counter,)*
        }

        impl Counters {
            pub fn read(&self) -> Stats {
                Stats { $($name: self.$name.0.load(Relaxed),)* }
            }
        }
    };
}

counts! {
    /// Keys that were cached, as a value or as "not found".
    hits,
    /// The hits that needed no round trip.
    near_hits,
    /// Keys that were not cached, or whose shard was unreachable.
    misses,
    /// Calls of a loader.
    loads,
    /// Those that returned an error.
    load_errors,
    /// The misses that waited for another caller's load.
    waits,
    /// The misses that the Bloom filter answered.
    filtered,
    /// The misses that could not reach the cluster.
    fallbacks,
    /// Values served past their TTL.
    stale_served,
    /// Loads that were not stored, since their key was invalidated meanwhile.
    fills_refused,
    /// Entries that were taken for misses, since they are not of the type asked for.
    undecodable,
}
