//! What is measured. To add a case, write its file and list it in [`ALL`].

pub mod cache;
mod failover;
pub mod fixed_rate;
mod idle;
mod large;
mod locks;
mod locks_held;
pub mod redis_protocol;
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
    watches::CASE,
    fixed_rate::HALF_PEAK,
    failover::CASE,
    throughput::MANY_CLIENTS,
    throughput::PUT_4_KIB,
    throughput::PUT_1_MIB,
    redis_protocol::CASE,
    fixed_rate::CURVE,
    fixed_rate::OVERLOAD,
    throughput::MIXES,
    shards::CASE,
    fixed_rate::SET_TAIL,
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

type Run<Row = Figure> =
    for<'a> fn(&'a mut Cluster, &'a Options) -> LocalBoxFuture<'a, Result<Vec<Row>>>;

#[derive(Clone, Copy)]
enum Runner {
    /// An error voids all of the case's figures.
    Whole(Run),
    /// A row can fail while the others count.
    ByRows(Run<Result<Figure>>),
}

#[derive(Clone, Copy, PartialEq)]
pub enum Stage {
    /// In rounds. A system's cases of one round share a cluster.
    First,
    /// The same, once the first stage has found etcd's peak.
    Later,
    /// In rounds, each on a cluster of its own.
    Apart,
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
    /// The systems that it runs on unless `--systems` is given. None means all that it suits.
    usual_systems: Option<&'static [&'static str]>,
    runner: Runner,
}

impl Case {
    pub fn suits(&self, system: &dyn System, options: &Options) -> bool {
        let is_usual = self.usual_systems.is_none_or(|names| names.contains(&system.name()));
        system.uses().contains(&self.needs)
            && (self.is_for_peers || system.is_ringkeep())
            && (is_usual || !options.systems.is_empty())
    }

    /// Each row's figure, or why it has none.
    pub async fn run(
        &self,
        cluster: &mut Cluster,
        options: &Options,
    ) -> Result<Vec<Result<Figure>>> {
        match self.runner {
            Runner::Whole(run) => Ok(run(cluster, options).await?.into_iter().map(Ok).collect()),
            Runner::ByRows(run) => run(cluster, options).await,
        }
    }

    /// A short case on plain keys.
    const fn new(name: &'static str, run: Run) -> Self {
        Self::with_runner(name, Runner::Whole(run))
    }

    const fn by_rows(name: &'static str, run: Run<Result<Figure>>) -> Self {
        Self::with_runner(name, Runner::ByRows(run))
    }

    const fn with_runner(name: &'static str, runner: Runner) -> Self {
        Self {
            name,
            stage: Stage::First,
            long: false,
            needs: Use::Keys,
            is_for_peers: true,
            usual_systems: None,
            runner,
        }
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

    const fn apart(self) -> Self {
        Self { stage: Stage::Apart, ..self }
    }

    const fn usually_on(self, systems: &'static [&'static str]) -> Self {
        Self { usual_systems: Some(systems), ..self }
    }

    const fn alone(self) -> Self {
        Self { stage: Stage::Alone, ..self }
    }

    const fn only_ringkeep(self) -> Self {
        Self { is_for_peers: false, ..self }
    }
}
