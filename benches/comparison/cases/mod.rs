//! What is measured. To add a case, write its file and list it in [`ALL`].

pub mod cache;
mod idle;
mod large;
mod locks;
mod locks_held;
mod redis_protocol;
mod throughput;
mod transfers;
mod watches;

use anyhow::Result;
use futures_util::future::LocalBoxFuture;

use crate::Options;
use crate::cluster::Cluster;
use crate::report::Figure;
use crate::systems::{System, Use};

/// In the order in which they run. Those that leave background work behind come late.
pub const ALL: &[Case] = &[
    idle::CASE,
    throughput::GET_256,
    throughput::PUT_1,
    locks::HAND_OFFS_16,
    locks::WAITERS,
    locks::SEPARATE_64,
    transfers::CASE,
    throughput::PUT_256,
    redis_protocol::CASE,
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
    needs: Use,
    is_for_peers: bool,
    pub run: Run,
}

impl Case {
    pub fn suits(&self, system: &dyn System) -> bool {
        system.uses().contains(&self.needs) && (self.is_for_peers || system.is_ringkeep())
    }

    /// A short case on plain keys.
    const fn new(name: &'static str, run: Run) -> Self {
        Self { name, long: false, needs: Use::Keys, is_for_peers: true, run }
    }

    const fn of_caching(name: &'static str, run: Run) -> Self {
        Self::new(name, run).needs(Use::Caching).long()
    }

    const fn needs(self, needs: Use) -> Self {
        Self { needs, ..self }
    }

    const fn long(self) -> Self {
        Self { long: true, ..self }
    }

    const fn only_ringkeep(self) -> Self {
        Self { is_for_peers: false, ..self }
    }
}
