//! What is measured. To add a case, write its file and list it in [`ALL`].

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
        Self { name, long: false, suits: |system| !system.is_only_for_locks(), run }
    }

    const fn of_locks(name: &'static str, run: Run) -> Self {
        Self { suits: |_| true, ..Self::new(name, run) }
    }

    const fn only_ringkeep(self) -> Self {
        Self { suits: |system| system.is_ringkeep(), ..self }
    }
}
