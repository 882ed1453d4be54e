//! Runs `valkey-benchmark`, and reads its result. `--duration` and `__data__` need Valkey 9.1's.

use std::ffi::OsString;
use std::net::SocketAddr;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use tokio::time::timeout;

use crate::cluster;
use crate::load::DRAIN_TIMEOUT;

/// In a timed run, `__rand_int__` is below this.
pub const KEYS: u64 = 100_000;
pub const VALUE_BYTES: usize = 100;
const FILL_TIMEOUT: Duration = Duration::from_secs(600);
/// Few enough that a command of a fill is far from any limit on size or time.
const ITEMS_A_COMMAND: u64 = 500;

pub struct Run {
    pub requests: u64,
    pub requests_a_second: f64,
}

pub async fn run_for(node: SocketAddr, seconds: u64, arguments: &str) -> Result<Run> {
    let arguments = format!("-r {KEYS} --duration {seconds} {arguments}");
    let output = output(node, &arguments, Duration::from_secs(seconds) + DRAIN_TIMEOUT).await?;
    let run = parse(&output).with_context(|| format!("valkey-benchmark gave no rate: {output}"))?;
    ensure!(run.requests > 0, "no call ended during the measurement");
    Ok(run)
}

/// Sends `command` with copies of `item` until `count` items or more have gone. In them,
/// `__rand_int__` takes every value below `count`.
pub async fn fill(node: SocketAddr, command: &str, item: &str, count: u64) -> Result<()> {
    let batch = count.min(ITEMS_A_COMMAND);
    let arguments = format!(
        "-r {count} --sequential -d {VALUE_BYTES} -c 1 -n {} {command} {}",
        count.div_ceil(batch),
        vec![item; batch as usize].join(" "),
    );
    output(node, &arguments, FILL_TIMEOUT).await.map(drop)
}

/// The rate is the workers'. BullMQ must be where `.ci/run` installs it.
pub async fn run_bullmq(node: SocketAddr, prefix: &str) -> Result<Run> {
    const JOBS: u64 = 5_000;
    let program = concat!(env!("CARGO_MANIFEST_DIR"), "/../tests/clients/bullmq_jobs.cjs");
    let arguments = ["node", program, &node.to_string(), &JOBS.to_string(), "0", prefix];
    let mut command =
        tokio::process::Command::from(cluster::command(&arguments.map(OsString::from)));
    command.env("NODE_PATH", concat!(env!("CARGO_TARGET_TMPDIR"), "/../npm/node_modules"));
    let output = timeout(FILL_TIMEOUT, command.kill_on_drop(true).output()).await??;
    ensure!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    let result: serde_json::Value = serde_json::from_slice(&output.stdout)?;
    ensure!(result["acknowledged"] == JOBS && result["lost"] == 0, "BullMQ gave {result}");
    Ok(Run {
        requests: JOBS,
        requests_a_second: result["rate"].as_f64().context("it gave no rate")?,
    })
}

async fn output(node: SocketAddr, arguments: &str, limit: Duration) -> Result<String> {
    let line = format!("valkey-benchmark -h {} -p {} {arguments}", node.ip(), node.port());
    let command = cluster::command(&Vec::from_iter(line.split(' ').map(OsString::from)));
    let output = tokio::process::Command::from(command).kill_on_drop(true).output();
    let output = timeout(limit, output).await.context("valkey-benchmark hangs")??;
    // It exits with status 1 at the first error reply.
    ensure!(
        output.status.success(),
        "valkey-benchmark ended with {}: {}",
        output.status,
        String::from_utf8_lossy(&output.stderr).trim(),
    );
    Ok(String::from_utf8_lossy(&output.stdout).into_owned())
}

/// Reads the plain output, since `--csv` leaves out the number of requests.
fn parse(output: &str) -> Option<Run> {
    let word_before = |text| output.split_once(text)?.0.split_whitespace().next_back();
    Some(Run {
        requests: word_before(" requests completed in ")?.parse().ok()?,
        requests_a_second: word_before(" requests per second")?.parse().ok()?,
    })
}
