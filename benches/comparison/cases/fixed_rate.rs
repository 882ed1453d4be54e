//! Puts that arrive at a fixed rate, as those of independent users do.

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};

use super::Case;
use crate::Options;
use crate::cluster::Cluster;
use crate::load;
use crate::report::{Figure, Unit};
use crate::systems::{Store, Use, ringkeep, valkey};
use crate::workload::PUTS;

/// The chart has the rows that start so.
pub const CURVE_ROW: &str = "curve: puts offered at";
const CURVE_START: f64 = 1_000.0;
/// A curve ends at the first rate of which less is served, or whose p99 is longer.
const CURVE_LEAST_SERVED: f64 = 0.9;
const CURVE_LONGEST_P99: Duration = Duration::from_millis(200);
/// One client would hold the excess back itself.
const OVERLOADING_CLIENTS: usize = 4;
/// As in the rows of `valkey-benchmark`.
const REDIS_CONNECTIONS: usize = 50;

pub const HALF_PEAK: Case =
    Case::new("half-peak", |cluster, options| Box::pin(half_peak(cluster, options)))
        .needs(Use::Volume)
        .later();

pub const SET_TAIL: Case =
    Case::new("set-tail", |cluster, options| Box::pin(set_tail(cluster, options)))
        .needs(Use::RedisProtocol)
        .usually_on(&["fjall", "valkey-fsync"])
        .long();

pub const CURVE: Case =
    Case::new("curve", |cluster, options| Box::pin(curve(cluster, options))).alone();

pub const OVERLOAD: Case =
    Case::new("overload", |cluster, options| Box::pin(overload(cluster, options)))
        .only_ringkeep()
        .alone();

async fn half_peak(cluster: &mut Cluster, options: &Options) -> Result<Vec<Figure>> {
    let rate = options.fixed_rate.context("measure etcd on put-256 too, or give --fixed-rate")?;
    let stores = [cluster.connect().await?];
    p99_at(rate, "puts", &stores, cluster, options).await
}

async fn set_tail(cluster: &mut Cluster, options: &Options) -> Result<Vec<Figure>> {
    let rate = options.fixed_rate.context("give --fixed-rate, as half of the row set-50")?;
    let address = cluster.system().redis_address(&cluster.members()[0]);
    let mut stores = Vec::<Arc<dyn Store>>::new();
    for _ in 0..REDIS_CONNECTIONS {
        stores.push(Arc::new(valkey::Connection::open(address).await?));
    }
    p99_at(rate, "SETs", &stores, cluster, options).await
}

async fn p99_at(
    rate: f64,
    calls: &str,
    stores: &[Arc<dyn Store>],
    cluster: &Cluster,
    options: &Options,
) -> Result<Vec<Figure>> {
    PUTS.fill(&stores[0]).await?;
    let (callers, warm_up) =
        (PUTS.callers(stores, stores.len()), cluster.system().warm_up(options));
    let measured = load::offer(callers, rate, warm_up, options.span()).await?;
    let p99_ms = measured.latencies_us.value_at_quantile(0.99) as f64 / 1e3;
    let row = format!("p99 of {calls} offered at {rate:.0}/s");
    let figure = Figure::new(row, Unit::Milliseconds, p99_ms);
    Ok(vec![Figure { latencies_us: Some(measured.latencies_us), ..figure }])
}

async fn curve(cluster: &mut Cluster, options: &Options) -> Result<Vec<Figure>> {
    let (stores, mut figures) = ([cluster.connect().await?], Vec::new());
    PUTS.fill(&stores[0]).await?;
    let warm_up = cluster.system().warm_up(options);
    load::measure(PUTS.callers(&stores, 256), Duration::ZERO, warm_up).await?;
    for rate in (0..).map(|doublings| CURVE_START * 2f64.powi(doublings)) {
        let span = options.span();
        let measured = load::offer(PUTS.callers(&stores, 1), rate, span / 8, span).await?;
        let p99 = Duration::from_micros(measured.latencies_us.value_at_quantile(0.99));
        let is_last = measured.rate() < rate * CURVE_LEAST_SERVED || p99 > CURVE_LONGEST_P99;
        figures.push(Figure::rate(format!("{CURVE_ROW} {rate}/s"), measured));
        if is_last {
            break;
        }
    }
    Ok(figures)
}

/// Rises with every election, won or not.
async fn sum_of_terms(cluster: &Cluster) -> Result<u64> {
    ringkeep::sum_over_groups(cluster.members(), |replica| replica.term).await
}

async fn overload(cluster: &mut Cluster, options: &Options) -> Result<Vec<Figure>> {
    let (stores, mut figures) = (cluster.connect_many(OVERLOADING_CLIENTS).await?, Vec::new());
    PUTS.fill(&stores[0]).await?;
    let (terms, span) = (sum_of_terms(cluster).await?, options.span());
    for _ in 0..options.rounds {
        let peak = load::measure(PUTS.callers(&stores, 2_048), span / 4, span).await?.rate();
        let callers = PUTS.callers(&stores, stores.len());
        let served = load::offer(callers, 2.0 * peak, span / 2, 2 * span).await?;
        let row = "twice the peak offered: served, to the peak";
        figures.push(Figure::new(row, Unit::Ratio, served.rate() / peak));
        figures.push(Figure::rate("twice the peak offered: served", served));
    }
    let elections = sum_of_terms(cluster).await? - terms;
    figures.extend([
        Figure::new("twice the peak offered: elections", Unit::Count, elections as f64),
        Figure::new(
            "twice the peak offered: peak resident",
            Unit::Mebibytes,
            cluster.peak_resident_mib()?,
        ),
    ]);
    Ok(figures)
}
