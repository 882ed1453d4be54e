//! The Redis port as a standalone client sees it, measured by `valkey-benchmark`.
//!
//! Both systems get the same command line, without `--cluster`: Ringkeep at one node of three, and
//! Valkey at a primary that syncs every write. [`rows`] lists the loads and their targets, [`data`]
//! stores what they need beforehand, [`benchmark`] runs the program, and [`table`] prints the result.

mod benchmark;
mod data;
pub mod rows;
pub mod table;

use std::net::SocketAddr;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use futures_util::future::try_join_all;
use tokio::time::sleep;

use super::Case;
use crate::Options;
use crate::cluster::Cluster;
use crate::report::{Figure, Unit};
use crate::systems::{Use, ringkeep};
use benchmark::VALUE_BYTES;
use data::Collection;
use rows::{Call, Row};

const DEFAULT_ENGINE: &str = "fjall";
const PEER: &str = "valkey-fsync";
const KVROCKS: &str = "kvrocks";
/// Shorter than in the other cases, since there are so many rows.
const DEFAULT_SECONDS: u64 = 2;

const LARGE_VALUES: u64 = 100;
const LARGE_VALUE_BYTES: usize = 8 << 10;
/// A first guess, which sizes the collection to pop from.
const POPS_A_SECOND: u64 = 50_000;
const POP_ATTEMPTS: usize = 3;

/// The servers are at rest once they use less than this share of a core for one interval.
const RESTING_SHARE: f64 = 0.25;
const REST_INTERVAL: Duration = Duration::from_millis(100);
const MAX_REST_INTERVALS: usize = 20;

pub const CASE: Case =
    Case::by_rows("valkey-benchmark", |cluster, options| Box::pin(run(cluster, options)))
        .needs(Use::RedisProtocol)
        .usually_on(&[DEFAULT_ENGINE, PEER, KVROCKS])
        .apart();

struct Measured {
    /// A command of a pipeline counts as one.
    calls: u64,
    calls_a_second: f64,
    /// Of all servers together.
    cpu_seconds: f64,
}

fn seconds(options: &Options) -> u64 {
    options.seconds.unwrap_or(DEFAULT_SECONDS)
}

async fn run(cluster: &mut Cluster, options: &Options) -> Result<Vec<Result<Figure>>> {
    let mut rows = rows::chosen(&options.rows);
    rows.retain(|row| cluster.system().is_ringkeep() || row.is_against_valkey());
    rows.retain(|row| cluster.system().name() != KVROCKS || row.is_for_kvrocks);
    if rows.is_empty() {
        return Ok(Vec::new());
    }
    cluster.connect().await?;
    data::fill_keys(cluster.system().redis_address(&cluster.members()[0])).await?;
    wait_for_rest(cluster).await?;

    let mut figures = Vec::new();
    for row in rows {
        let measured = measure(cluster, row, options).await;
        cluster.check_running().context(row.name)?;
        figures.push(measured.context(row.name).map(|measured| Figure {
            cpu_us_a_call: Some(measured.cpu_seconds * 1e6 / measured.calls as f64),
            ..Figure::new(row.name, Unit::PerSecond, measured.calls_a_second)
        }));
    }
    Ok(figures)
}

/// Stores what `row` needs, and then times it.
async fn measure(cluster: &Cluster, row: &Row, options: &Options) -> Result<Measured> {
    let nodes = nodes_to_ask(cluster, row, options).await?;
    let time = async |value_bytes, command: &str| {
        time(cluster, &nodes, row, seconds(options), value_bytes, command).await
    };
    let large_pairs = (0..LARGE_VALUES).map(|index| format!("large:{index} __data__"));
    match row.call {
        Call::Plain(command) => time(VALUE_BYTES, command).await,
        Call::Pop(collection) => {
            let time = async || time(VALUE_BYTES, collection.pop_test()).await;
            time_pops(cluster, nodes[0], collection, POPS_A_SECOND * seconds(options), time).await
        }
        Call::Range => time(VALUE_BYTES, &data::prepare_range(nodes[0]).await?).await,
        Call::Limiter => time(VALUE_BYTES, &data::prepare_limiter(&nodes).await?).await,
        Call::BullMq(prefix) => {
            let cpu_before = cpu_seconds(cluster)?;
            let run = benchmark::run_bullmq(nodes[0], prefix).await?;
            let cpu_seconds = cpu_seconds(cluster)? - cpu_before;
            Ok(Measured { calls: run.requests, calls_a_second: run.requests_a_second, cpu_seconds })
        }
        Call::LargeMset => {
            let command = format!("MSET {}", Vec::from_iter(large_pairs).join(" "));
            time(LARGE_VALUE_BYTES, &command).await
        }
        Call::LargeSets => {
            // With `-P`, all would have the same value, which compresses as MSET's do not.
            let commands = format!("SET {}", Vec::from_iter(large_pairs).join(" ; SET "));
            let sets = time(LARGE_VALUE_BYTES, &commands).await?;
            Ok(Measured {
                calls: sets.calls.div_ceil(LARGE_VALUES),
                calls_a_second: sets.calls_a_second / LARGE_VALUES as f64,
                ..sets
            })
        }
    }
}

/// Each new cluster places its leaders differently, and a key's leader saves a hop. So that rounds
/// agree, a row on one key asks a node that does not lead it, as two of three clients do.
async fn nodes_to_ask(cluster: &Cluster, row: &Row, options: &Options) -> Result<Vec<SocketAddr>> {
    let (system, members) = (cluster.system(), cluster.members());
    let first_leads = match row.only_key {
        Some(key) if system.is_ringkeep() => ringkeep::leads(&members[0], key, options).await?,
        _ => false,
    };
    let asked = members.iter().cycle().skip(usize::from(first_leads)).take(row.nodes);
    Ok(asked.map(|member| system.redis_address(member)).collect())
}

/// Runs one `valkey-benchmark` for each of `nodes`, all at once. They divide the row's connections.
async fn time(
    cluster: &Cluster,
    nodes: &[SocketAddr],
    row: &Row,
    seconds: u64,
    value_bytes: usize,
    command: &str,
) -> Result<Measured> {
    let runs = nodes.iter().enumerate().map(|(index, &node)| {
        let connections = (row.connections + index) / nodes.len();
        let arguments = format!("-d {value_bytes} -c {connections} -P {} {command}", row.pipeline);
        async move { benchmark::run_for(node, seconds, &arguments).await }
    });
    let cpu_before = cpu_seconds(cluster)?;
    let runs = try_join_all(runs).await?;
    Ok(Measured {
        calls: runs.iter().map(|run| run.requests).sum(),
        calls_a_second: runs.iter().map(|run| run.requests_a_second).sum(),
        cpu_seconds: cpu_seconds(cluster)? - cpu_before,
    })
}

/// A pop of an empty key writes nothing, so a run that empties the key is repeated on a larger one.
async fn time_pops(
    cluster: &Cluster,
    node: SocketAddr,
    collection: Collection,
    mut size: u64,
    time: impl AsyncFn() -> Result<Measured>,
) -> Result<Measured> {
    for _ in 0..POP_ATTEMPTS {
        let before = collection.fill(node, size).await?;
        wait_for_rest(cluster).await?;
        let measured = time().await?;
        let left = collection.len(node).await?;
        if left > 0 {
            let (pops, removed) = (measured.calls, before.saturating_sub(left));
            ensure!(removed >= pops, "{pops} pops removed only {removed} elements");
            return Ok(measured);
        }
        size = measured.calls.max(2 * before);
    }
    bail!("{} ran empty in each of {POP_ATTEMPTS} attempts", collection.key())
}

/// Gives the background work of a fill some time to end, so that no row is charged for it.
async fn wait_for_rest(cluster: &Cluster) -> Result<()> {
    for _ in 0..MAX_REST_INTERVALS {
        let before = cpu_seconds(cluster)?;
        sleep(REST_INTERVAL).await;
        if cpu_seconds(cluster)? - before < RESTING_SHARE * REST_INTERVAL.as_secs_f64() {
            break;
        }
    }
    Ok(())
}

fn cpu_seconds(cluster: &Cluster) -> Result<f64> {
    Ok(cluster.cpu_seconds()?.into_iter().sum())
}
