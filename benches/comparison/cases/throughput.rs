//! Rates and latencies of puts and linearizable gets.

use anyhow::Result;

use super::Case;
use crate::Options;
use crate::cluster::Cluster;
use crate::load::{self, Action};
use crate::report::Figure;

pub const PUT_256: Case = Case::new("put-256", |cluster, options| {
    Box::pin(run(cluster, options, "put, 256 callers", Action::Put, 256))
});

pub const GET_256: Case = Case::new("get-256", |cluster, options| {
    Box::pin(run(cluster, options, "linearizable get, 256 callers", Action::Get, 256))
});

pub const PUT_1: Case = Case::new("put-1", |cluster, options| {
    Box::pin(run(cluster, options, "put, one caller", Action::Put, 1))
});

async fn run(
    cluster: &mut Cluster,
    options: &Options,
    row: &str,
    action: Action,
    callers: u64,
) -> Result<Vec<Figure>> {
    let callers = load::on_random_keys(&cluster.connect().await?, action, callers).await?;
    let measured = load::measure(callers, cluster.system().warm_up(options), options.span());
    Ok(vec![Figure::rate(row, measured.await?)])
}
