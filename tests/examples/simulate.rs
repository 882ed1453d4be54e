//! Sweeps simulator seeds, or replays one. `tests/simulate` builds and runs this.

use std::io::Write;
use std::process::ExitCode;
use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::time::Instant;

use clap::Parser;
use ringkeep_tests::sim::{Paths, costs, sweep};

#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

/// Runs a cluster under seeded faults, and checks its promises.
#[derive(Parser)]
#[command(name = "simulate")]
struct Args {
    /// The first seed.
    #[arg(long, default_value_t = 0)]
    from: u64,
    /// How many seeds to run.
    #[arg(long, default_value_t = 1_000)]
    seeds: u64,
    /// Stop after this long, such as 1h, even if seeds remain.
    #[arg(long)]
    time: Option<humantime::Duration>,
    /// Defaults to the number of cores.
    #[arg(long)]
    threads: Option<usize>,
    /// List every failing seed in a line, rather than stop at the first.
    #[arg(long)]
    keep_going: bool,
    /// Print this seed's whole trace.
    #[arg(long, value_name = "SEED")]
    replay: Option<u64>,
    /// Count what a write costs in clusters of these sizes, with no faults.
    #[arg(long, value_name = "NODES", value_delimiter = ',', value_parser = clap::value_parser!(u8).range(3..=192))]
    costs: Vec<u8>,
}

fn main() -> ExitCode {
    let args = Args::parse();
    let passed = match args.replay {
        Some(seed) => replay(seed),
        None if args.costs.is_empty() => run_sweep(&args),
        None => args.costs.into_iter().all(count_costs),
    };
    if passed { ExitCode::SUCCESS } else { ExitCode::FAILURE }
}

fn replay(seed: u64) -> bool {
    let mut report = sweep::run(seed, true);
    let lines: String = report.trace.drain(..).map(|(_, line)| line + "\n").collect();
    // A reader such as `head` may leave early.
    let _ = writeln!(std::io::stdout(), "{lines}{report}");
    report.verdict.is_ok()
}

fn count_costs(nodes: u8) -> bool {
    let measured = costs::measure(nodes.into());
    match &measured {
        Ok(costs::Costs { shards, write, idle_second }) => println!(
            "{nodes} nodes, {shards} shards: a write takes {:.1} messages, {:.0} bytes and {:.1} \
             syncs; an idle node sends {:.0} messages and {:.0} bytes a second",
            write.messages, write.bytes, write.syncs, idle_second.messages, idle_second.bytes
        ),
        Err(violation) => println!("{nodes} nodes: {violation}"),
    }
    measured.is_ok()
}

fn run_sweep(args: &Args) -> bool {
    let (started, taken, stop) = (Instant::now(), AtomicU64::new(0), AtomicBool::new(false));
    let results = Mutex::new((0u64, Paths::new(), Vec::new()));
    let work = || {
        while !stop.load(Relaxed) && args.time.is_none_or(|time| started.elapsed() < *time) {
            let nth = taken.fetch_add(1, Relaxed);
            if nth >= args.seeds {
                return;
            }
            let report = sweep::run(args.from + nth, false);
            let (done, paths, failed) = &mut *results.lock().expect("no panic while it is held");
            *done += 1;
            sweep::add_paths(paths, &report.paths);
            if let Err(violation) = report.verdict {
                println!(
                    "seed {}: {}",
                    report.plan.seed,
                    violation.lines().next().unwrap_or_default()
                );
                failed.push(report.plan.seed);
                stop.store(!args.keep_going, Relaxed);
            } else if *done % 10_000 == 0 {
                println!("{done} seeds after {:.0?}", started.elapsed());
            }
        }
    };
    let threads =
        args.threads.unwrap_or_else(|| std::thread::available_parallelism().map_or(1, usize::from));
    std::thread::scope(|scope| (0..threads).for_each(|_| drop(scope.spawn(work))));

    let (done, paths, failed) = results.into_inner().expect("no panic while it is held");
    let seconds = started.elapsed().as_secs_f64();
    if let Some(&first) = failed.iter().min() {
        println!("{}", sweep::run(first, true));
        println!(
            "{} of {done} seeds failed; the first was number {}",
            failed.len(),
            first - args.from + 1
        );
        return false;
    }
    paths.iter().for_each(|(path, count)| println!("{count:>12} {path}"));
    println!(
        "{done} seeds, no violation, {seconds:.0} s on {threads} threads, {:.1} seeds/s",
        done as f64 / seconds
    );
    let missed = sweep::missed_paths(&paths);
    if !missed.is_empty() {
        println!("but the sweep never reached: {}", missed.join(", "));
    }
    missed.is_empty()
}
