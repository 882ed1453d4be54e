//! Valkey's own benchmark. Only Ringkeep is asked as a cluster.

use anyhow::{Context, Result, ensure};

use super::Case;
use crate::Options;
use crate::cluster::{self, Cluster};
use crate::report::{Figure, Unit};
use crate::systems::Use;

const COMMAND: &str = "valkey-benchmark -t set,get -r 100000 -d 100 -c 48 -P 16 --csv";
/// It counts requests, and not time.
const REQUESTS_A_SECOND: u64 = 150_000;

pub const CASE: Case =
    Case::new("valkey-benchmark", |cluster, options| Box::pin(run(cluster, options)))
        .needs(Use::RedisProtocol);

async fn run(cluster: &mut Cluster, options: &Options) -> Result<Vec<Figure>> {
    let (system, requests) = (cluster.system(), REQUESTS_A_SECOND * options.seconds);
    let port = system.redis_address(&cluster.members()[0]).port();
    let mode = if system.is_ringkeep() { "--cluster" } else { "" };
    let line = format!("{COMMAND} -n {requests} -h 127.0.0.1 -p {port} {mode}");
    let command = cluster::command(&line.split_whitespace().map(Into::into).collect::<Vec<_>>());
    let output = tokio::process::Command::from(command).kill_on_drop(true).output().await?;
    // It exits at the first error reply.
    let stderr = String::from_utf8_lossy(&output.stderr);
    ensure!(output.status.success(), "valkey-benchmark ended with {}: {stderr}", output.status);
    let csv = String::from_utf8_lossy(&output.stdout);
    let figure = |name| {
        let rest = csv.lines().find_map(|line| line.strip_prefix(&format!("\"{name}\",\"")));
        let rate = rest.and_then(|rest| rest.split('"').next()?.parse().ok());
        let rate =
            rate.with_context(|| format!("valkey-benchmark gave no rate of {name}: {csv}"))?;
        Ok(Figure::new(format!("valkey-benchmark {name}, pipeline 16"), Unit::PerSecond, rate))
    };
    ["SET", "GET"].into_iter().map(figure).collect()
}
