//! The CPU that a node uses when nobody calls it.

use std::time::{Duration, Instant};

use anyhow::Result;
use tokio::time::sleep;

use super::Case;
use crate::Options;
use crate::cluster::Cluster;
use crate::report::{Figure, Unit};

/// For the work of starting up to end.
const SETTLE: Duration = Duration::from_secs(1);

pub const CASE: Case = Case::new("idle", |cluster, options| Box::pin(run(cluster, options)));

async fn run(cluster: &mut Cluster, options: &Options) -> Result<Vec<Figure>> {
    let percent = percent_of_core(cluster, options).await?;
    Ok(vec![Figure::new("idle, share of a core on the busiest node", Unit::PercentOfCore, percent)])
}

pub async fn percent_of_core(cluster: &mut Cluster, options: &Options) -> Result<f64> {
    cluster.connect().await?;
    sleep(SETTLE).await;
    let (before, began) = (cluster.cpu_seconds()?, Instant::now());
    sleep(options.span()).await;
    let used = cluster.cpu_seconds()?.into_iter().zip(before).map(|(after, before)| after - before);
    Ok(100.0 * used.fold(0.0, f64::max) / began.elapsed().as_secs_f64())
}
