//! Far more data than memory: the rates at a million keys and at all of them, a node's peak memory,
//! and how soon it reads back after `kill -9` of all three nodes.

use std::time::{Duration, Instant};

use anyhow::{Context, Result};

use super::Case;
use crate::Options;
use crate::cluster::Cluster;
use crate::load;
use crate::report::{Figure, Unit};
use crate::systems::Use;
use crate::workload::{GETS, PUTS, Workload};

const STEP: u64 = 1_000_000;
const SAMPLE: u64 = 1_000;
const CALLERS: usize = 256;
/// Of the usual span, so that puts meet the engine's compactions.
const SPANS: u32 = 5;

pub const CASE: Case = Case::new("large", |cluster, options| Box::pin(run(cluster, options)))
    .needs(Use::Volume)
    .long();

async fn run(cluster: &mut Cluster, options: &Options) -> Result<Vec<Figure>> {
    let (count, stores) = (options.large_count, [cluster.connect().await?]);
    let (mut loading, mut figures) = (Duration::ZERO, Vec::new());
    for start in (0..count).step_by(STEP as usize) {
        let (keys, began) = (count.min(start + STEP), Instant::now());
        PUTS.visit(&stores[0], start..keys, 1).await.context("loading")?;
        loading += began.elapsed();
        eprintln!(
            "  {keys} keys after {loading:.0?}, peak {:.0} MiB",
            cluster.peak_resident_mib()?
        );
        if start > 0 && keys < count {
            continue;
        }
        for (name, workload) in [("put", PUTS), ("get", GETS)] {
            let callers = Workload { keys, ..workload }.callers(&stores, CALLERS);
            let measured = load::measure(callers, options.span(), SPANS * options.span()).await?;
            figures.push(Figure::rate(format!("{keys} keys: {name}, {CALLERS} callers"), measured));
        }
        let row = format!("{keys} keys: peak resident, largest node");
        figures.push(Figure::new(row, Unit::Mebibytes, cluster.peak_resident_mib()?));
    }
    drop(stores);

    cluster.kill()?;
    let restarted = Instant::now();
    cluster.start(options)?;
    // Spread evenly and ending at the last value, so that both old and barely written data count.
    let step = (count / SAMPLE).max(1);
    let sample = (count - 1).saturating_sub(step * (SAMPLE - 1))..count;
    GETS.visit(&cluster.connect().await?, sample, step).await.context("reading back")?;
    let (recovery, rate) =
        (restarted.elapsed().as_secs_f64(), count as f64 / loading.as_secs_f64());
    figures.extend([
        Figure::new(format!("{count} keys: loading"), Unit::PerSecond, rate),
        Figure::new(format!("{count} keys: restart to sample read"), Unit::Seconds, recovery),
    ]);
    Ok(figures)
}
