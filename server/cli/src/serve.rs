//! `serve`: one node, in a process that stops on a signal, or on a panic outside a call.

use std::io;
use std::net::SocketAddr;
use std::path::PathBuf;
use std::time::Duration;
use std::{panic, process, thread};

use ringkeep_node::{DEFAULT_MEMORY_BYTES, EngineKind, Options, Server, available_cores};
use ringkeep_proto::HexId;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use serde_json::json;
use tokio::sync::oneshot;
use tracing::level_filters::LevelFilter;

use crate::args::{Backups, Serve, Tuning};
use crate::backup::place::{Archive, Place};
use crate::backup::schedule::{DEFAULT_EVERY, DEFAULT_KEEP, Schedule};
use crate::failure::{Exit, Failure, Result};
use crate::output::Output;
use crate::parse::{self, LogFormat};
use crate::settings::Settings;
use crate::signal::stop_requested;
use crate::target::Target;

/// How long a node whose parent has gone may take to stop cleanly.
pub const ORPHAN_GRACE: Duration = Duration::from_secs(5);

/// [`Tuning`], with the settings and the defaults filled in.
#[derive(Clone, Copy)]
pub struct Tuned {
    /// `dev` has a default of its own: the directory's.
    pub engine: Option<EngineKind>,
    pub memory_bytes: u64,
    pub strict_reads: bool,
    pub log_level: LevelFilter,
}

impl Tuning {
    pub fn resolve(self, settings: &Settings) -> Result<Tuned> {
        let memory = settings.get("memory", self.memory, parse::memory)?;
        let strict_reads = settings.get("strict_reads", self.strict_reads, parse::boolean)?;
        let log_level = settings.get("log_level", self.log_level, parse::log_level)?;
        Ok(Tuned {
            engine: settings.get("engine", self.engine, parse::engine)?,
            memory_bytes: memory.unwrap_or(DEFAULT_MEMORY_BYTES),
            strict_reads: strict_reads.unwrap_or(false),
            log_level: log_level.unwrap_or(LevelFilter::INFO),
        })
    }
}

impl Backups {
    fn resolve(self, settings: &Settings) -> Result<Option<Schedule>> {
        let every = settings.get("backup_every", self.backup_every, parse::backup_every)?;
        let keep = settings.get("backup_keep", self.backup_keep, parse::backup_keep)?;
        let Some(folder) = settings.get("backup_to", self.backup_to, parse::path)? else {
            return match every.is_some() || keep.is_some() {
                true => Err(Failure::usage("--backup-every and --backup-keep need --backup-to")),
                false => Ok(None),
            };
        };
        let folder = Archive::named(&folder, self.encryption, settings)?;
        match &folder.place {
            Place::Object(..) => {}
            Place::File(path) if path.is_dir() => {}
            _ => return Err(Failure::usage(format!("--backup-to {folder} is not a directory"))),
        }
        let (every, keep) = (every.unwrap_or(DEFAULT_EVERY), keep.unwrap_or(DEFAULT_KEEP));
        Ok(Some(Schedule { folder, every, keep }))
    }
}

impl Serve {
    pub fn cores(&self, settings: &Settings) -> Result<usize> {
        let cores = settings.get("cores", self.cores, parse::cores)?;
        Ok(cores.map_or_else(available_cores, |cores| cores as usize))
    }
}

pub async fn run(
    args: Serve,
    tls_dir: Option<PathBuf>,
    settings: &Settings,
    out: Output,
) -> Result<Exit> {
    let cores = args.cores(settings)?;
    let tuned = args.tuning.resolve(settings)?;
    let defaults = Options::new(
        settings.require("data_dir", args.data_dir, parse::path)?,
        settings.require("listen", args.listen, parse::listen)?,
    );
    let max_connections =
        settings.get("max_connections", args.max_connections, parse::connections)?;
    let move_rate = settings.get("move_rate", args.move_rate, parse::move_rate)?;
    let slow_after = settings.get("slow_after", args.slow_after, parse::duration)?;
    let replicas = settings.get("replicas", args.shape.replicas, parse::replicas)?;
    let self_repair = settings.get("self_repair", args.self_repair, parse::boolean)?;
    let mut schedule = args.backups.resolve(settings)?;
    let mut options = Options {
        http_listen: settings.get("http_listen", args.http_listen, parse::listen)?,
        resp_listen: settings.get("resp_listen", args.resp_listen, parse::listen)?,
        resp_advertise: settings.get("resp_advertise", args.resp_advertise, parse::address)?,
        resp_cluster_port: settings.get(
            "resp_cluster_port",
            args.resp_cluster_port,
            parse::port,
        )?,
        tls_dir,
        insecure: settings.get("insecure", args.insecure, parse::boolean)?.unwrap_or(false),
        max_connections: max_connections.map_or(defaults.max_connections, |most| most as usize),
        move_bytes_per_second: move_rate.unwrap_or(defaults.move_bytes_per_second),
        slow_after: slow_after.unwrap_or(defaults.slow_after),
        advertise: settings.get("advertise", args.advertise, parse::address)?,
        peers: settings
            .get("peers", args.peers, parse::endpoints)?
            .map_or(Vec::new(), |list| list.0),
        shards: settings
            .get("shards", args.shape.shards, parse::shards)?
            .unwrap_or(defaults.shards),
        replicas: replicas.unwrap_or(defaults.replicas),
        self_repair: self_repair.unwrap_or(defaults.self_repair),
        scrub: settings.get("scrub", args.scrub, parse::boolean)?.unwrap_or(defaults.scrub),
        engine: tuned.engine.unwrap_or_default(),
        memory_bytes: tuned.memory_bytes,
        cores,
        zone: settings.get("zone", args.zone, parse::zone)?.unwrap_or_default(),
        weight: settings.get("weight", args.weight, parse::weight)?.unwrap_or(1),
        strict_reads: tuned.strict_reads,
        cluster_id: settings.get("cluster_id", args.cluster_id, parse::cluster_id)?,
        held_feature_level: settings.get(
            "feature_level",
            args.feature_level,
            parse::feature_level,
        )?,
        ..defaults
    };
    let log_format = settings.get("log_format", args.log_format, parse::log_format)?;
    crate::log::to_stderr(tuned.log_level, log_format.unwrap_or(LogFormat::Text));
    // The engines make files of their own, which hold every value.
    rustix::process::umask(rustix::fs::Mode::from_raw_mode(0o077));
    options.max_connections = connections_within(allow_open_files(), options.max_connections);
    exit_on_panic();
    let (signal, orphaned) = (stop_requested()?, args.exit_with_stdin.then(watch_stdin));
    let stop = async {
        match orphaned {
            Some(orphaned) => tokio::select! { () = signal => {}, _ = orphaned => {} },
            None => signal.await,
        }
    };

    let (tls_dir, has_peers, mut is_first) =
        (options.tls_dir.clone(), !options.peers.is_empty(), true);
    let on_start = |server: &mut Server| {
        let resp_address = server.take_resp_port().map(|(port, address)| {
            tracing::info!(%address, "serving Redis clients");
            ringkeep_resp::spawn(port);
            address
        });
        // After a repair, all else is as it was.
        if !std::mem::take(&mut is_first) {
            return;
        }
        announce(server, resp_address, tls_dir.is_some(), out);
        if server.cluster_id().is_none() && !has_peers {
            tracing::info!(
                "this node is in no cluster yet; run `ringkeep cluster init` or `cluster add`"
            );
        }
        let node = Target::of_node(server.member().address, tls_dir.clone());
        if let Some(Err(error)) = schedule.take().map(|schedule| schedule.start(node)) {
            tracing::error!("this node takes no backups: {error}");
        }
    };
    let served = ringkeep_node::serve(options, stop, on_start).await;
    served.map(|()| Exit::Done).map_err(|error| Failure::other(error.to_string()))
}

fn announce(server: &Server, resp_address: Option<SocketAddr>, has_tls: bool, out: Output) {
    let (member, scheme) = (server.member(), if has_tls { "https" } else { "http" });
    let (node_id, address) = (HexId(member.node_id).to_string(), member.address);
    let cluster = server.cluster_id().map(|id| HexId(id).to_string());
    let dashboard = server.http_address().map(|http| format!("{scheme}://{http}/"));
    let json = json!({ "node_id": node_id, "address": address, "cluster_id": cluster, "dashboard": dashboard, "resp_address": resp_address });
    dashboard.inspect(|url| tracing::info!(url, "serving the dashboard and metrics"));
    // A node does not stop serving for want of a place to say so.
    let _ = out.result(&json, format_args!("Node {node_id} is listening at {address}"));
}

/// Raises the limit on open files, which is often 1,024, and returns it.
fn allow_open_files() -> Option<u64> {
    let Rlimit { maximum, .. } = getrlimit(Resource::Nofile);
    let _ = setrlimit(Resource::Nofile, Rlimit { current: maximum, maximum });
    getrlimit(Resource::Nofile).current
}

/// Clients that took every file would starve the engine, and shut out peers and the operator.
fn connections_within(open_files: Option<u64>, wanted: usize) -> usize {
    const OWN_FILES: u64 = 2_048;
    let Some(limit) = open_files else { return wanted };
    let allowed = limit.saturating_sub(OWN_FILES).max(limit / 4).min(wanted as u64) as usize;
    if allowed < wanted {
        tracing::warn!(
            limit,
            "too few open files are allowed, so this node takes {allowed} client connections and \
             not {wanted}; raise the limit, or lower --max-connections"
        );
    }
    allowed
}

/// A panic is a broken invariant. Tokio would end only the task, and leave half a node serving.
/// The exception is one that is contained in the handling of a single call.
fn exit_on_panic() {
    let report = panic::take_hook();
    panic::set_hook(Box::new(move |info| {
        if ringkeep_node::panic_is_caught() {
            return;
        }
        if ringkeep_routing::panics::is_contained() {
            return tracing::error!("a call met a bug, and has failed: {info}");
        }
        report(info);
        process::exit(Exit::Failed.status().into());
    }));
}

/// Completes when standard input ends, and soon after that ends the process in any case.
fn watch_stdin() -> oneshot::Receiver<()> {
    let (ended, receiver) = oneshot::channel();
    thread::spawn(move || {
        let _ = io::copy(&mut io::stdin(), &mut io::sink());
        let _ = ended.send(());
        thread::sleep(ORPHAN_GRACE);
        process::exit(Exit::Failed.status().into());
    });
    receiver
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn clients_never_get_the_files_that_the_node_needs() {
        let limits = [None, Some(1 << 20), Some(4_096), Some(1_024)];
        let allowed = limits.map(|limit| connections_within(limit, 10_000));
        assert_eq!(allowed, [10_000, 10_000, 2_048, 256]);
    }

    /// The hook ends the process, so the test runs itself again as a child.
    #[test]
    fn only_a_panic_outside_a_call_ends_the_process() {
        const IN_CHILD: &str = "RINGKEEP_TEST_PANICS";
        if std::env::var_os(IN_CHILD).is_some() {
            crate::log::to_stderr(LevelFilter::INFO, LogFormat::Text);
            exit_on_panic();
            ringkeep_routing::panics::contain(|| panic!("in a call")).unwrap_err();
            let _ = thread::spawn(|| panic!("in the log")).join();
            return;
        }
        let mut child = process::Command::new(std::env::current_exe().unwrap());
        child.args(["only_a_panic_outside_a_call", "--nocapture"]).env(IN_CHILD, "1");
        let output = child.output().unwrap();
        let log = String::from_utf8_lossy(&output.stderr);
        assert_eq!(output.status.code(), Some(Exit::Failed.status().into()), "{log}");
        assert!(log.contains("in a call") && log.contains("in the log"), "{log}");
    }
}
