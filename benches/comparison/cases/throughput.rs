//! Rates and latencies of puts and linearizable gets.

use std::time::Duration;

use anyhow::Result;

use super::Case;
use crate::Options;
use crate::cluster::Cluster;
use crate::load::{self, Action};
use crate::report::{Figure, Unit};

pub const PUT_256: Case = Case {
    name: "put-256",
    long: false,
    run: |cluster, options| Box::pin(run(cluster, options, "put, 256 callers", Action::Put, 256)),
};

pub const GET_256: Case = Case {
    name: "get-256",
    long: false,
    run: |cluster, options| {
        Box::pin(run(cluster, options, "linearizable get, 256 callers", Action::Get, 256))
    },
};

pub const PUT_1: Case = Case {
    name: "put-1",
    long: false,
    run: |cluster, options| Box::pin(run(cluster, options, "put, one caller", Action::Put, 1)),
};

async fn run(
    cluster: &mut Cluster,
    options: &Options,
    row: &str,
    action: Action,
    callers: u64,
) -> Result<Vec<Figure>> {
    let store = cluster.connect().await?;
    if let Action::Get = action {
        load::visit(&store, Action::Put, 0..load::KEYS, 1, callers).await?;
    }
    let span = Duration::from_secs(options.seconds);
    let latencies_us = load::measure(&store, action, callers, span).await?;
    let rate = latencies_us.len() as f64 / span.as_secs_f64();
    Ok(vec![Figure { latencies_us: Some(latencies_us), ..Figure::new(row, Unit::PerSecond, rate) }])
}
