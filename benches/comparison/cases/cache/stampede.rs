//! A thousand callers in four processes miss one key, whose row takes 100 ms to load.

use std::process::Stdio;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use futures_util::future::try_join_all;
use tokio::io::{AsyncBufReadExt, BufReader};
use tokio::process::Command;

use super::{key, read};
use crate::cluster::Cluster;
use crate::report::{Figure, Unit};
use crate::{Options, systems};

const PROCESSES: usize = 4;
const CALLERS_EACH: usize = 250;
const LOAD_TIME: Duration = Duration::from_millis(100);

pub async fn run(cluster: &mut Cluster) -> Result<Vec<Figure>> {
    let addresses: Vec<_> = cluster.addresses().iter().map(ToString::to_string).collect();
    let mut children = Vec::new();
    for _ in 0..PROCESSES {
        let mut command = Command::new(std::env::current_exe()?);
        command.args([
            "--bench",
            "--systems",
            cluster.system().name(),
            "--stampede-at",
            &addresses.join(","),
        ]);
        let mut child =
            command.stdin(Stdio::piped()).stdout(Stdio::piped()).kill_on_drop(true).spawn()?;
        let mut lines = BufReader::new(child.stdout.take().context("it has no output")?).lines();
        lines.next_line().await?.context("a process did not connect")?;
        children.push((child, lines));
    }
    children.iter_mut().for_each(|(child, _)| child.stdin = None);
    let mut loads = 0.0;
    for (_, lines) in &mut children {
        loads += lines.next_line().await?.context("a process failed")?.parse::<f64>()?;
    }
    Ok(vec![Figure::new(
        "loads when 1,000 callers in 4 processes miss one key",
        Unit::Count,
        loads,
    )])
}

/// One of those processes. It starts when its input ends, and prints how often it loaded.
pub async fn join(options: &Options) -> Result<()> {
    let system = systems::ALL.iter().find(|system| options.systems == [system.name()]);
    let cache = system.context("name one system")?.cache(&options.stampede_at).await?;
    read(&*cache, key(1)).await?;
    println!("connected");
    tokio::task::spawn_blocking(|| std::io::read_to_string(std::io::stdin())).await??;
    let loads = AtomicU64::new(0);
    let load = async || {
        loads.fetch_add(1, Relaxed);
        tokio::time::sleep(LOAD_TIME).await;
        Some("row".to_owned())
    };
    let rows = try_join_all((0..CALLERS_EACH).map(|_| cache.get_or_load(key(0), Box::pin(load()))))
        .await?;
    ensure!(rows.iter().all(|row| row.as_deref() == Some("row")), "a caller got another value");
    println!("{}", loads.into_inner());
    Ok(())
}
