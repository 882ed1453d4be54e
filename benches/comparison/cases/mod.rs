//! What is measured. To add a case, write its file and list it in [`ALL`].

pub mod cache;
mod idle;
mod large;
mod locks;
mod locks_held;
mod throughput;
mod watches;

use anyhow::Result;
use futures_util::future::LocalBoxFuture;

use crate::Options;
use crate::cluster::Cluster;
use crate::report::Figure;
use crate::systems::System;

/// In the order in which they run. Those that leave background work behind come late.
pub const ALL: &[Case] = &[
    idle::CASE,
    throughput::GET_256,
    throughput::PUT_1,
    locks::HAND_OFFS_16,
    locks::WAITERS,
    locks::SEPARATE_64,
    throughput::PUT_256,
    watches::CASE,
    locks_held::CASE,
    large::CASE,
    cache::STAMPEDE,
    cache::RACE,
    cache::ABSENT,
    cache::HITS,
    cache::HIT_RATIO,
    cache::OVERFILL,
];

type Run = for<'a> fn(&'a mut Cluster, &'a Options) -> LocalBoxFuture<'a, Result<Vec<Figure>>>;

pub struct Case {
    /// For `--cases`.
    pub name: &'static str,
    /// Runs only when named, once, and on a cluster of its own.
    pub long: bool,
    /// Whether it runs on a system.
    pub suits: fn(&dyn System) -> bool,
    pub run: Run,
}

impl Case {
    /// A short case for every system.
    const fn new(name: &'static str, run: Run) -> Self {
        Self {
            name,
            long: false,
            suits: |system| !system.is_only_for_locks() && !system.is_only_for_caching(),
            run,
        }
    }

    const fn of_locks(name: &'static str, run: Run) -> Self {
        Self { suits: |system| !system.is_only_for_caching(), ..Self::new(name, run) }
    }

    const fn of_caching(name: &'static str, run: Run) -> Self {
        Self {
            name,
            long: true,
            suits: |system| system.is_ringkeep() || system.is_only_for_caching(),
            run,
        }
    }

    const fn only_ringkeep(self) -> Self {
        Self { suits: |system| system.is_ringkeep(), ..self }
    }
}
