//! Ringkeep and its peers, side by side. `benches/compare` builds and runs this.
//!
//! Each system runs as three processes on loopback, alone on the machine, under the same load
//! generator. Rounds alternate between the systems, so that a slow minute hurts them alike. A run
//! with any error gives no figure and is reported.
//!
//! A peer is a file in `systems`, and a case is a file in `cases`.

mod cases;
mod chart;
mod cluster;
mod load;
mod report;
mod systems;
mod workload;

use std::ffi::OsString;
use std::net::SocketAddr;
use std::path::PathBuf;
use std::process::ExitCode;
use std::time::Duration;

use anyhow::{Context, Result};
use clap::builder::{PossibleValuesParser, TypedValueParser};
use clap::{Parser, value_parser};
use rustix::process::{Signal, set_parent_process_death_signal};
use tokio::signal::unix::{SignalKind, signal};

use cases::throughput::PEAK_ROWS;
use cases::{Case, Stage, redis_protocol};
use cluster::Cluster;
use report::Report;
use systems::System;

const DEFAULT_SECONDS: u64 = 4;

#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

/// Measures Ringkeep and its peers under one load generator, and prints a Markdown table.
#[derive(Clone, Parser)]
#[command(bin_name = "benches/compare")]
pub struct Options {
    /// The cases to run; cache stands for all that start so [default: all but those, set-tail, locks-held, large and soak]
    #[arg(long, value_delimiter = ',',
          value_parser = PossibleValuesParser::new(cases::ALL.iter().map(|case| case.name).chain(["cache"])))]
    cases: Vec<String>,
    /// Runs only the valkey-benchmark rows whose names start with one of these, as in set,get-50, and their baselines
    #[arg(long, value_delimiter = ',', value_parser = redis_protocol::rows::parse_prefix)]
    rows: Vec<String>,
    /// The systems to measure [default: all, but for valkey-benchmark only fjall, valkey-fsync and kvrocks]
    #[arg(long, value_delimiter = ',',
          value_parser = PossibleValuesParser::new(systems::ALL.iter().map(|system| system.name())))]
    systems: Vec<String>,
    /// How long each measurement lasts [default: 4, and 2 for valkey-benchmark]
    #[arg(long, value_parser = value_parser!(u64).range(1..=3_600))]
    seconds: Option<u64>,
    /// How often each of the default cases is measured
    #[arg(long, default_value_t = 3, value_parser = value_parser!(u64).range(1..=1_000))]
    rounds: u64,
    /// How long a system on a JVM is under a case's load before it is measured
    #[arg(long, default_value_t = 15, value_parser = value_parser!(u64).range(1..=3_600))]
    jvm_warm_up_seconds: u64,
    /// ZooKeeper's Java class path. The second jar only gives it a log
    #[arg(long, default_value = "/usr/share/java/zookeeper.jar:/usr/share/java/slf4j-simple.jar")]
    zookeeper_class_path: OsString,
    /// How many values the large case loads
    #[arg(long, default_value_t = 10_000_000, value_parser = value_parser!(u64).range(1..))]
    large_count: u64,
    /// How long the soak case runs
    #[arg(long, default_value_t = 30, value_parser = value_parser!(u64).range(1..=10_000))]
    soak_minutes: u64,
    /// Ringkeep's shards
    #[arg(long, default_value_t = 16, value_parser = value_parser!(u32).range(2..=1_024))]
    shards: u32,
    /// Has Ringkeep arrange its threads for this many cores [default: the machine's]
    #[arg(long, value_parser = value_parser!(u32).range(1..=1_024))]
    cores: Option<u32>,
    /// Runs Ringkeep without read leases, so that each read waits for a quorum as etcd's does
    #[arg(long)]
    strict_reads: bool,
    /// Puts a second in the set-tail and half-peak cases [default, for the second: half of etcd's peak in this run]
    #[arg(long, value_parser = value_parser!(u32).range(1..).map(f64::from))]
    fixed_rate: Option<f64>,
    /// Where to write the chart of the curve case, as an absolute path to an SVG file
    #[arg(long)]
    chart: Option<PathBuf>,
    /// Where the temporary data directories go, as an absolute path. Its disk is the one measured
    #[arg(long, default_value = env!("CARGO_TARGET_TMPDIR"))]
    dir: PathBuf,
    /// The binary to measure, as an absolute path [default: this workspace's release build]
    #[arg(long)]
    ringkeep: Option<PathBuf>,
    /// Makes this process one of a stampede, at these members of the one system.
    #[arg(long, hide = true, value_delimiter = ',')]
    stampede_at: Vec<SocketAddr>,
    /// Passed by `cargo bench`, and not by `cargo test --all-targets`.
    #[arg(long, hide = true)]
    bench: bool,
}

impl Options {
    fn span(&self) -> Duration {
        Duration::from_secs(self.seconds.unwrap_or(DEFAULT_SECONDS))
    }
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<ExitCode> {
    let mut options = Options::parse();
    if !options.rows.is_empty() {
        options.cases.push(redis_protocol::CASE.name.to_owned());
    }
    if !options.bench {
        eprintln!("the comparison is not a test; run benches/compare");
        return Ok(ExitCode::SUCCESS);
    }
    // Cargo does not pass signals on.
    set_parent_process_death_signal(Some(Signal::TERM))?;
    if !options.stampede_at.is_empty() {
        return cases::cache::stampede::join(&options).await.map(|()| ExitCode::SUCCESS);
    }
    let mut interrupt = signal(SignalKind::interrupt())?;
    let mut terminate = signal(SignalKind::terminate())?;
    let mut hangup = signal(SignalKind::hangup())?;

    let mut report = Report::default();
    // A signal drops the running cluster, which kills its processes and removes its data.
    let finished = tokio::select! {
        () = compare(&options, &mut report) => true,
        _ = interrupt.recv() => false,
        _ = terminate.recv() => false,
        _ = hangup.recv() => false,
    };
    if !finished {
        report.errors.push("the comparison was interrupted".to_owned());
    }
    print!("{}", report.to_markdown(&options)?);
    if let Some(path) = &options.chart {
        chart::write(path, &report).with_context(|| format!("cannot write {path:?}"))?;
    }
    Ok(if report.errors.is_empty() { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}

async fn compare(options: &Options, report: &mut Report) {
    let named = |names: &[String], name: &str| names.iter().any(|given| given == name);
    let systems = (systems::ALL.iter().copied())
        .filter(|system| options.systems.is_empty() || named(&options.systems, system.name()));
    let mut systems: Vec<_> = systems.collect();
    let is_chosen = |case: &&Case| {
        named(&options.cases, case.name)
            || (named(&options.cases, "cache") && case.name.starts_with("cache-"))
            || (options.cases.is_empty() && !case.long)
    };
    let of = |stage| cases::ALL.iter().filter(is_chosen).filter(move |case| case.stage == stage);
    let rounds = |stage| vec![Vec::from_iter(of(stage)); options.rounds as usize];
    let apart =
        of(Stage::Apart).flat_map(|case| vec![vec![case]; options.rounds as usize]).collect();
    let alone = of(Stage::Alone).map(|case| vec![case]).collect();
    let mut round = 0;
    for stage in [rounds(Stage::First), rounds(Stage::Later), apart, alone] {
        let peak = PEAK_ROWS.iter().filter_map(|row| report.median(row, "etcd")).reduce(f64::max);
        let fixed_rate = options.fixed_rate.or(peak.map(|peak| peak / 2.0));
        let options = &Options { fixed_rate, ..options.clone() };
        for cases in stage.into_iter().filter(|cases| !cases.is_empty()) {
            round += 1;
            for &system in &systems {
                let cases: Vec<_> =
                    cases.iter().copied().filter(|case| case.suits(system, options)).collect();
                if cases.is_empty() {
                    continue;
                }
                eprintln!("round {round}: {}", system.name());
                if let Err(error) = run(system, &cases, round, options, report).await {
                    report.add_error(system.name(), round, &error);
                }
            }
            systems.rotate_left(1);
        }
    }
}

/// Runs `cases` on one fresh cluster.
async fn run(
    system: &'static dyn System,
    cases: &[&Case],
    round: usize,
    options: &Options,
    report: &mut Report,
) -> Result<()> {
    let mut cluster = Cluster::launch(system, options).await?;
    for case in cases {
        let figures = case.run(&mut cluster, options).await;
        // A dead process explains an error, and makes a figure worthless.
        cluster.check_running().context(case.name)?;
        for figure in figures.context(case.name)? {
            match figure.context(case.name) {
                Ok(figure) => {
                    eprintln!("  {}: {}", figure.row, figure.unit.show(figure.value));
                    report.figures.push((system.name(), figure));
                }
                Err(error) => report.add_error(system.name(), round, &error),
            }
        }
    }
    Ok(())
}
