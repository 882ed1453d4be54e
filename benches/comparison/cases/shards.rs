//! What many shards cost, under load and at rest.

use anyhow::Result;

use super::{Case, idle};
use crate::Options;
use crate::cluster::Cluster;
use crate::load;
use crate::report::{Figure, Unit};
use crate::workload::PUTS;

const MANY: u32 = 256;

pub const CASE: Case =
    Case::new("shards", |cluster, options| Box::pin(run(cluster, options))).only_ringkeep().alone();

/// Only one of the two clusters runs at a time.
async fn run(cluster: &mut Cluster, options: &Options) -> Result<Vec<Figure>> {
    let (system, mut figures) = (cluster.system(), Vec::new());
    cluster.kill()?;
    for _ in 0..options.rounds {
        let mut rates = Vec::new();
        for shards in [options.shards, MANY] {
            let options = &Options { shards, ..options.clone() };
            let mut cluster = Cluster::launch(system, options).await?;
            let percent = idle::percent_of_core(&mut cluster, options).await?;
            figures.push(Figure::new(
                format!("{shards} shards: idle"),
                Unit::PercentOfCore,
                percent,
            ));
            let stores = [cluster.connect().await?];
            PUTS.fill(&stores[0]).await?;
            for callers in [256, 2_048] {
                let measured = load::measure(
                    PUTS.callers(&stores, callers),
                    system.warm_up(options),
                    options.span(),
                )
                .await?;
                rates.push((callers, measured.rate()));
                figures.push(Figure::rate(
                    format!("{shards} shards: put, {callers} callers"),
                    measured,
                ));
            }
        }
        let (few, many) = rates.split_at(rates.len() / 2);
        for ((callers, few), (_, many)) in few.iter().zip(many) {
            let row = format!("{MANY} shards to {}: put, {callers} callers", options.shards);
            figures.push(Figure::new(row, Unit::Ratio, many / few));
        }
    }
    Ok(figures)
}
