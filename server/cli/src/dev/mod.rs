//! `dev`: a local cluster of real `serve` processes, which never outlive this one.

mod child;
mod layout;
mod privacy;

use std::fs::{File, TryLockError};
use std::io;
use std::net::TcpListener;
use std::path::Path;
use std::time::Duration;

use futures_util::StreamExt;
use futures_util::future::{join_all, try_join_all};
use futures_util::stream::FuturesUnordered;
use ringkeep_proto::HexId;
use ringkeep_proto::v1::ClusterMap;
use serde_json::json;
use tokio::time::{Instant, sleep};

use self::child::{Child, log_path};
use self::layout::{Layout, Requested};
use crate::args::{Dev, Shape};
use crate::cluster::admin::{Admin, CALL_TIMEOUT, POLL_INTERVAL};
use crate::cluster::init;
use crate::failure::{Exit, Failure, Result};
use crate::output::{Output, table};
use crate::serve::{ORPHAN_GRACE, Tuned};
use crate::settings::Settings;
use crate::signal::stop_requested;

/// How long a process that was just killed may take to let go of its lock and ports.
const RELEASE_WAIT: Duration = Duration::from_secs(1);

pub async fn run(args: Dev, settings: &Settings, timeout: Duration, out: Output) -> Result<Exit> {
    let tuned = args.tuning.resolve(settings)?;
    let engine = tuned.engine.map(|engine| engine.to_string());
    let requested = Requested { nodes: args.nodes, port: args.port, engine, shape: args.shape };
    let dir = std::path::absolute(&args.dir).map_err(|error| unusable(&args.dir, error))?;
    let (_lock, layout, logs) = prepare(&dir, &requested).await?;

    let stop = stop_requested()?;
    let mut children = Vec::new();
    // Ctrl-C reaches the nodes too, and their stopping is then no news.
    let result = tokio::select! {
        biased;
        () = stop => Ok(Exit::Done),
        failure = supervise(&dir, &layout, logs, tuned, timeout, &mut children, out) => failure,
    };
    join_all(children.iter_mut().map(Child::stop)).await;
    if result.is_ok() {
        out.note(format_args!("Stopped. The data stays in {}, to resume from.", dir.display()));
    }
    result
}

/// Takes the directory and returns its lock, its layout, and a log for each node. A refusal leaves
/// no layout behind, so that the user is free to try other flags.
async fn prepare(dir: &Path, requested: &Requested) -> Result<(File, Layout, Vec<File>)> {
    let failed = |error| unusable(dir, error);
    if !dir.exists() {
        check_ports(&Layout::new(requested)?, false).await?;
    }
    privacy::create_dir(dir).map_err(failed)?;
    let in_use = |by: &str| {
        Failure::other(format!(
            "{} is in use by {by}; stop that, or give another --dir",
            dir.display()
        ))
    };
    let lock = locked(&dir.join("dev.lock"), RELEASE_WAIT).await.map_err(failed)?;
    let lock = lock.ok_or_else(|| in_use("another `ringkeep dev`"))?;
    let kept = Layout::resume(dir, requested)?;
    let resuming = kept.is_some();
    let layout = kept.map_or_else(|| Layout::new(requested), Ok)?;

    // A node inherits its log with the lock on it. So this waits for the nodes of a `dev` that was
    // killed, which are still stopping.
    let mut logs = Vec::new();
    for number in 0..layout.nodes.into() {
        let log = locked(&log_path(dir, number), ORPHAN_GRACE * 2).await.map_err(failed)?;
        logs.push(log.ok_or_else(|| in_use(&format!("node {number} of an earlier run")))?);
    }
    check_ports(&layout, resuming).await?;
    if !resuming {
        layout.save(dir).map_err(failed)?;
    }
    Ok((lock, layout, logs))
}

fn unusable(dir: &Path, error: io::Error) -> Failure {
    Failure::other(format!("cannot use {}: {error}; give another --dir", dir.display()))
}

/// Opens a file for appending, or returns `None` if another process keeps it locked.
async fn locked(path: &Path, patience: Duration) -> io::Result<Option<File>> {
    let file = privacy::append_to(path)?;
    let began = Instant::now();
    loop {
        match file.try_lock() {
            Ok(()) => return Ok(Some(file)),
            Err(TryLockError::Error(error)) => return Err(error),
            Err(TryLockError::WouldBlock) if began.elapsed() >= patience => return Ok(None),
            Err(TryLockError::WouldBlock) => sleep(POLL_INTERVAL).await,
        }
    }
}

async fn check_ports(layout: &Layout, resuming: bool) -> Result<()> {
    let began = Instant::now();
    for address in layout.ports().flat_map(|ports| [ports.grpc, ports.resp, ports.http]) {
        while let Err(error) = TcpListener::bind(&address) {
            if resuming && began.elapsed() < RELEASE_WAIT {
                sleep(POLL_INTERVAL).await;
                continue;
            }
            let other = if resuming { "--dir and --port" } else { "--port" };
            return Err(Failure::other(format!(
                "cannot listen on {address}: {error}; stop what uses it, or give another {other}"
            )));
        }
    }
    Ok(())
}

/// Starts the cluster and watches it. Returns only with a failure.
async fn supervise(
    dir: &Path,
    layout: &Layout,
    logs: Vec<File>,
    tuned: Tuned,
    timeout: Duration,
    children: &mut Vec<Child>,
    out: Output,
) -> Result<Exit> {
    let addresses = layout.addresses();
    for (number, (ports, log)) in layout.ports().zip(logs).enumerate() {
        let child = Child::spawn(dir, number, ports, log, &layout.engine, tuned);
        children
            .push(child.map_err(|error| Failure::other(format!("cannot run a node: {error}")))?);
    }
    let bar = out.progress("Starting nodes", Some(addresses.len() as u64));
    try_join_all(
        children.iter_mut().map(async |child| child.listening().await.map(|()| bar.inc(1))),
    )
    .await?;
    drop(bar);

    let shape = Shape { shards: Some(layout.shards), replicas: Some(layout.replicas) };
    let mut endings: FuturesUnordered<_> = children.iter_mut().map(Child::ended).collect();
    let (map, created) = tokio::select! {
        formed = form_or_resume(addresses, shape, timeout, out) => formed?,
        Some(why) = endings.next() => return Err(Failure::other(why)),
    };
    drop(endings);
    fit_to_members(&map, children, out).await?;
    announce(dir, &map, created, children, out)?;

    let watch =
        async |child: &mut Child| (child.ended().await, child.restart_command(), child.number);
    let mut endings: FuturesUnordered<_> = children.iter_mut().map(watch).collect();
    while let Some((why, restart, node)) = endings.next().await {
        if endings.is_empty() {
            return Err(
                Failure::other(why).and("No node is left. Run `ringkeep dev` again to resume.")
            );
        }
        let json =
            json!({ "event": "node_stopped", "node": node, "message": why, "restart": restart });
        out.result(&json, format_args!("\n{why}\nThe others go on. To restart it:\n  {restart}"))?;
    }
    Ok(Exit::Failed)
}

/// A cluster that has been changed since it was formed is taken as it is, since the nodes that were
/// added to it are not ours to start.
async fn form_or_resume(
    endpoints: Vec<String>,
    shape: Shape,
    timeout: Duration,
    out: Output,
) -> Result<(ClusterMap, bool)> {
    let admin = Admin { endpoints, ..Admin::default() };
    let is_as_formed = |map: &ClusterMap| {
        map.members.len() == admin.endpoints.len()
            && map.members.iter().all(|member| admin.endpoints.contains(&member.address))
            && Some(map.replication) == shape.replicas
    };
    // Every answer is awaited, since a removed node may have a map that still lists it.
    let answers = join_all(admin.endpoints.iter().map(|at| admin.describe(at, CALL_TIMEOUT))).await;
    let maps = answers.into_iter().filter_map(|answer| answer.ok()?.map);
    match maps.max_by_key(|map| map.version) {
        Some(map) if !is_as_formed(&map) => Ok((map, false)),
        _ => init::form(&admin, &admin.endpoints, shape, timeout, out).await,
    }
}

/// Stops and drops the nodes that are no longer members, and names the members that are not ours.
/// At least one node is left.
async fn fit_to_members(map: &ClusterMap, children: &mut Vec<Child>, out: Output) -> Result<()> {
    let is_member = |child: &Child| map.members.iter().any(|m| m.address == child.address);
    for child in children.iter_mut().filter(|child| !is_member(child)) {
        child.stop().await;
        let (number, address, restart) = (child.number, &child.address, child.restart_command());
        out.note(format_args!(
            "Node {number} ({address}) was removed from the cluster, and is left out. To add it \
             again, delete its data directory, start it, and run `ringkeep cluster add {address}`. \
             To start it:\n  {restart}\n"
        ));
    }
    children.retain(is_member);

    let addresses = map.members.iter().map(|member| member.address.as_str());
    let added = addresses.filter(|address| children.iter().all(|child| child.address != *address));
    let added = Vec::from_iter(added).join(", ");
    if children.is_empty() {
        return Err(Failure::other(format!(
            "every node of this directory was removed from its cluster, which is now at {added}; \
             give another --dir for a new cluster"
        )));
    }
    if !added.is_empty() {
        out.note(format_args!("Start the nodes that you added, too: {added}\n"));
    }
    Ok(())
}

fn announce(
    dir: &Path,
    map: &ClusterMap,
    created: bool,
    children: &[Child],
    out: Output,
) -> Result<()> {
    let cluster = HexId(map.cluster_id).to_string();
    let addresses: Vec<_> = children.iter().map(|child| child.address.as_str()).collect();
    let endpoints = addresses.join(",");
    let dashboard = format!("http://{}/", children[0].http_address);
    let redis_url = format!("redis://{}", children[0].resp_address);
    let node = |child: &Child| {
        let log = child.log.to_string_lossy();
        json!({ "node": child.number, "address": child.address, "pid": child.pid, "log": log })
    };
    let json = json!({
        "event": "ready",
        "cluster_id": cluster,
        "created": created,
        "dir": dir.to_string_lossy(),
        "endpoints": endpoints,
        "dashboard": dashboard,
        "redis_url": redis_url,
        "nodes": Vec::from_iter(children.iter().map(node)),
    });

    let row = |Child { number, address, pid, log, .. }: &Child| {
        vec![number.to_string(), address.clone(), pid.to_string(), log.display().to_string()]
    };
    // Under `cargo run` there is no `ringkeep` on the PATH, so show the name that was used.
    let program = std::env::args_os().next().unwrap_or_else(|| "ringkeep".into());
    let program = program.display();
    let text = format!(
        "Cluster {cluster} is ready{}: {}.\n\n{}\n\n\
         Try, in another terminal:\n  \
         export RINGKEEP_ENDPOINTS={endpoints}\n  \
         {program} put greeting hello\n  \
         {program} get greeting\n  \
         {program} cluster status\n\n\
         Redis clients connect to {redis_url}\n\
         The dashboard is at {dashboard}\n\
         Ctrl-C stops the cluster, and keeps its data.",
        if created { "" } else { ", with its earlier data" },
        init::summary(map),
        table(&["NODE", "ADDRESS", "PID", "LOG"], children.iter().map(row)),
    );
    out.result(&json, text)
}
