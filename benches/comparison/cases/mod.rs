//! What is measured. To add a case, write its file and list it in [`ALL`].

pub mod cache;
mod failover;
pub mod fixed_rate;
mod idle;
mod large;
mod locks;
mod locks_held;
mod redis_protocol;
mod shards;
mod soak;
pub mod throughput;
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
    throughput::PUT_2048,
    redis_protocol::CASE,
    watches::CASE,
    fixed_rate::HALF_PEAK,
    failover::CASE,
    throughput::MANY_CLIENTS,
    throughput::PUT_4_KIB,
    throughput::PUT_1_MIB,
    fixed_rate::CURVE,
    fixed_rate::OVERLOAD,
    throughput::MIXES,
    shards::CASE,
    soak::CASE,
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

#[derive(Clone, Copy, PartialEq)]
pub enum Stage {
    /// In rounds. A system's cases of one round share a cluster.
    First,
    /// The same, once the first stage has found etcd's peak.
    Later,
    /// Once, on a cluster of its own.
    Alone,
}

pub struct Case {
    /// For `--cases`.
    pub name: &'static str,
    pub stage: Stage,
    /// Runs only when named.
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
        Self { name, stage: Stage::First, long: false, needs: Use::Keys, is_for_peers: true, run }
    }

    const fn of_caching(name: &'static str, run: Run) -> Self {
        Self::new(name, run).needs(Use::Caching).long()
    }

    const fn needs(self, needs: Use) -> Self {
        Self { needs, ..self }
    }

    const fn long(self) -> Self {
        Self { long: true, ..self.alone() }
    }

    const fn later(self) -> Self {
        Self { stage: Stage::Later, ..self }
    }

    const fn alone(self) -> Self {
        Self { stage: Stage::Alone, ..self }
    }

    const fn only_ringkeep(self) -> Self {
        Self { is_for_peers: false, ..self }
    }
}
