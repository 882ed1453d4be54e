//! Puts of ever new keys with a TTL, for a long time: whether disk, memory and the rate hold.

use std::time::Duration;

use anyhow::Result;
use ringkeep_client::Client;

use super::Case;
use crate::Options;
use crate::cluster::Cluster;
use crate::load::{self, Caller};
use crate::report::{Figure, Unit};
use crate::systems::ringkeep;
use crate::workload::PUTS;

const CALLERS: usize = 256;
const TTL: Duration = Duration::from_secs(30);
const WINDOW: Duration = Duration::from_secs(10);
/// The run's sizes are reported for each of this many parts.
const PARTS: usize = 3;

pub const CASE: Case =
    Case::new("soak", |cluster, options| Box::pin(run(cluster, options))).only_ringkeep().long();

#[derive(Clone)]
struct Expiring(Client);

impl Caller for Expiring {
    async fn call(&mut self) -> Result<()> {
        let (key, value) = PUTS.pair(fastrand::u64(..));
        Ok(self.0.put(key, value).ttl(TTL).await.map(drop)?)
    }
}

async fn run(cluster: &mut Cluster, options: &Options) -> Result<Vec<Figure>> {
    let callers = vec![Expiring(ringkeep::connect(cluster.members()).await?); CALLERS];
    let (mut rates, mut sizes) = (Vec::new(), Vec::new());
    for _ in 0..options.soak_minutes * 60 / WINDOW.as_secs() {
        let rate = load::measure(callers.clone(), Duration::ZERO, WINDOW).await?.rate();
        let (disk, resident) = (cluster.disk_mib()?, cluster.resident_mib()?);
        eprintln!("  {rate:.0}/s, {disk:.0} MiB on disk, {resident:.0} MiB resident");
        rates.push(rate);
        sizes.push([disk, resident]);
    }
    let mean = |rates: &[f64]| rates.iter().sum::<f64>() / rates.len() as f64;
    let (before, expiring) = rates.split_at((TTL.as_secs() / WINDOW.as_secs()) as usize);
    let kept = mean(expiring) / mean(before);
    rates.sort_by(f64::total_cmp);
    let median = rates[rates.len() / 2];
    let mut figures = vec![
        Figure::new("soak: puts in the median 10 s", Unit::PerSecond, median),
        Figure::new("soak: once keys expire, to before", Unit::Ratio, kept),
        Figure::new("soak: the slowest 10 s, to the median", Unit::Ratio, rates[0] / median),
    ];
    for (at, name) in ["on disk", "resident"].into_iter().enumerate() {
        for (part, sizes) in (1..).zip(sizes.chunks(sizes.len() / PARTS)) {
            let most = sizes.iter().map(|size| size[at]).fold(0.0, f64::max);
            let row = format!("soak: most {name} in part {part} of {PARTS}, largest node");
            figures.push(Figure::new(row, Unit::Mebibytes, most));
        }
    }
    Ok(figures)
}
