//! Far more data than memory: the rate of loading it, a node's peak memory, and how soon it reads
//! back after `kill -9` of all three nodes.

use std::time::Instant;

use anyhow::{Context, Result};

use super::Case;
use crate::Options;
use crate::cluster::Cluster;
use crate::load::{self, Action};
use crate::report::{Figure, Unit};
use crate::systems::Use;

const LOADERS: u64 = 1_024;
const VALUES_PER_PROGRESS_LINE: u64 = 1_000_000;
const SAMPLE: u64 = 1_000;
const SAMPLE_READERS: u64 = 64;

pub const CASE: Case = Case::new("large", |cluster, options| Box::pin(run(cluster, options)))
    .needs(Use::MoreThanMemory)
    .long();

async fn run(cluster: &mut Cluster, options: &Options) -> Result<Vec<Figure>> {
    let (count, store) = (options.large_count, cluster.connect().await?);
    let began = Instant::now();
    for start in (0..count).step_by(VALUES_PER_PROGRESS_LINE as usize) {
        let end = count.min(start + VALUES_PER_PROGRESS_LINE);
        load::visit(&store, Action::Put, start..end, 1, LOADERS).await.context("loading")?;
        let (elapsed, peak) = (began.elapsed(), cluster.peak_resident_mib()?);
        eprintln!("  {end} values after {elapsed:.0?}, peak {peak:.0} MiB");
    }
    let rate = count as f64 / began.elapsed().as_secs_f64();
    let loading_peak = cluster.peak_resident_mib()?;
    drop(store);

    cluster.kill()?;
    let restarted = Instant::now();
    cluster.start(options)?;
    let store = cluster.connect().await?;
    // Spread evenly and ending at the last value, so that both old and barely written data count.
    let step = (count / SAMPLE).max(1);
    let sample = (count - 1).saturating_sub(step * (SAMPLE - 1))..count;
    load::visit(&store, Action::Get, sample, step, SAMPLE_READERS).await.context("reading back")?;
    let recovery = restarted.elapsed().as_secs_f64();
    let peak = loading_peak.max(cluster.peak_resident_mib()?);

    Ok(vec![
        Figure::new(format!("{count} values: load, {LOADERS} callers"), Unit::PerSecond, rate),
        Figure::new(format!("{count} values: peak resident, largest node"), Unit::Mebibytes, peak),
        Figure::new(format!("{count} values: restart to sample read"), Unit::Seconds, recovery),
    ])
}
