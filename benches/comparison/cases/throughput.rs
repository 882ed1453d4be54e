//! Rates and latencies of puts and linearizable gets.

use anyhow::Result;

use super::Case;
use crate::Options;
use crate::cluster::Cluster;
use crate::load;
use crate::report::Figure;
use crate::systems::Use;
use crate::workload::{GETS, PUTS, Workload};

/// The rows of which the higher is a system's peak.
pub const PEAK_ROWS: [&str; 2] = ["put, 256 callers", "put, 2048 callers"];
const CONNECTIONS: usize = 1_000;

pub const PUT_256: Case = Case::new("put-256", |cluster, options| {
    Box::pin(run(cluster, options, PEAK_ROWS[0], PUTS, 256))
});

pub const PUT_2048: Case = Case::new("put-2048", |cluster, options| {
    Box::pin(run(cluster, options, PEAK_ROWS[1], PUTS, 2_048))
});

pub const GET_256: Case = Case::new("get-256", |cluster, options| {
    Box::pin(run(cluster, options, "linearizable get, 256 callers", GETS, 256))
});

pub const PUT_1: Case = Case::new("put-1", |cluster, options| {
    Box::pin(run(cluster, options, "put, one caller", PUTS, 1))
});

pub const PUT_4_KIB: Case = Case::new("put-4kib", |cluster, options| {
    let workload = Workload { value_bytes: 4 << 10, ..PUTS };
    Box::pin(run(cluster, options, "put of 4 KiB, 256 callers", workload, 256))
})
.needs(Use::Volume)
.later();

pub const PUT_1_MIB: Case = Case::new("put-1mib", |cluster, options| {
    let workload = Workload { keys: 100, value_bytes: 1 << 20, ..PUTS };
    Box::pin(run(cluster, options, "put of 1 MiB, 8 callers, 100 keys", workload, 8))
})
.needs(Use::Volume)
.later();

pub const MANY_CLIENTS: Case =
    Case::new("clients", |cluster, options| Box::pin(many_clients(cluster, options)))
        .needs(Use::Volume)
        .later();

pub const MIXES: Case = Case::new("ycsb", |cluster, options| Box::pin(mixes(cluster, options)))
    .needs(Use::Volume)
    .alone();

async fn run(
    cluster: &mut Cluster,
    options: &Options,
    row: &str,
    workload: Workload,
    callers: usize,
) -> Result<Vec<Figure>> {
    let store = cluster.connect().await?;
    workload.fill(&store).await?;
    let callers = workload.callers(&[store], callers);
    let measured = load::measure(callers, cluster.system().warm_up(options), options.span());
    Ok(vec![Figure::rate(row, measured.await?)])
}

async fn many_clients(cluster: &mut Cluster, options: &Options) -> Result<Vec<Figure>> {
    let (stores, mut figures) = (cluster.connect_many(CONNECTIONS).await?, Vec::new());
    PUTS.fill(&stores[0]).await?;
    for (name, workload) in [("put", PUTS), ("linearizable get", GETS)] {
        let callers = workload.callers(&stores, CONNECTIONS);
        let measured = load::measure(callers, options.span(), options.span()).await?;
        figures
            .push(Figure::rate(format!("{name}, {CONNECTIONS} clients of one caller"), measured));
    }
    Ok(figures)
}

/// Its rounds share one cluster, since loading takes etcd minutes.
async fn mixes(cluster: &mut Cluster, options: &Options) -> Result<Vec<Figure>> {
    let (stores, mut figures) = ([cluster.connect().await?], Vec::new());
    let workload = Workload { keys: 1_000_000, is_zipf: true, ..PUTS };
    workload.fill(&stores[0]).await?;
    for (name, put_percent) in [("A", 50), ("B", 5)].repeat(options.rounds as usize) {
        let callers = Workload { put_percent, ..workload }.callers(&stores, 256);
        let measured = load::measure(callers, cluster.system().warm_up(options), options.span());
        let row = format!("mix {name}: {put_percent}% puts, Zipf, a million keys, 256 callers");
        figures.push(Figure::rate(row, measured.await?));
    }
    Ok(figures)
}
