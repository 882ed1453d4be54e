//! How much puts are slowed by a second client's watches on other keys.

use anyhow::{Context, Result, ensure};
use futures_util::future::try_join_all;
use ringkeep_client::Client;
use tokio::task::JoinSet;
use tokio::time::timeout;

use super::Case;
use crate::Options;
use crate::cluster::Cluster;
use crate::load::{self, DRAIN_TIMEOUT};
use crate::report::{Figure, Unit};
use crate::systems::ringkeep;
use crate::workload::PUTS;

const WATCHES: usize = 10_000;
const CALLERS: usize = 256;

pub const CASE: Case =
    Case::new("watches", |cluster, options| Box::pin(run(cluster, options))).only_ringkeep();

async fn run(cluster: &mut Cluster, options: &Options) -> Result<Vec<Figure>> {
    let stores = [cluster.connect().await?];
    PUTS.fill(&stores[0]).await?;
    let watcher = ringkeep::connect(cluster.members()).await?;
    let [unwatched, watched] = load::alternate(async |burdened| {
        let callers = PUTS.callers(&stores, CALLERS);
        let count = if burdened { WATCHES } else { 0 };
        let keys: Vec<_> = (0..count).map(|index| format!("watched-{index}")).collect();
        let readers = watch(&watcher, &keys).await?;
        let measured =
            load::measure(callers, cluster.system().warm_up(options), options.span()).await?;

        // A watch that had died would have cost nothing.
        try_join_all(keys.iter().map(|key| watcher.put(key, "end").into_future())).await?;
        timeout(DRAIN_TIMEOUT, load::join(readers)).await.context("a watch missed its put")??;
        Ok(measured)
    })
    .await?;
    let ratio = watched.rate() / unwatched.rate();
    Ok(vec![
        Figure::rate(format!("put, {CALLERS} callers, no watches"), unwatched),
        Figure::rate(format!("put, {CALLERS} callers, {WATCHES} watches on other keys"), watched),
        Figure::new(format!("put, {WATCHES} watches to none"), Unit::Ratio, ratio),
    ])
}

/// Returns once every key is watched. Each reader ends at its key's first change.
async fn watch(client: &Client, keys: &[String]) -> Result<JoinSet<Result<()>>> {
    let watches = try_join_all(keys.iter().map(|key| client.watch(key).into_future())).await?;
    let readers = watches.into_iter().zip(keys.to_vec()).map(|(mut watch, key)| async move {
        let change = watch.next().await?;
        ensure!(change.key == key, "the watch on {key} got {change:?}");
        Ok(())
    });
    Ok(readers.collect())
}
