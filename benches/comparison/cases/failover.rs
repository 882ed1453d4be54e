//! The longest pause in any caller's writes, after `kill -9` of a leader.

use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use futures_util::future::join_all;
use tokio::time::{sleep, timeout};

use super::Case;
use crate::Options;
use crate::cluster::Cluster;
use crate::report::{Figure, Unit};
use crate::systems::{Store, Use};
use crate::workload::PUTS;

const KILLS: usize = 3;
/// Each has a key, and together they reach every shard.
const CALLERS: u64 = 64;
const THINKING: Duration = Duration::from_millis(10);
/// A caller then tries again. etcd would let a write to a dead leader wait for 7 s.
const PATIENCE: Duration = Duration::from_millis(50);
/// For a member that has started again to catch up, and to take back what it led.
const SETTLE: Duration = Duration::from_secs(5);
const DOWNTIME: Duration = Duration::from_secs(4);

pub const CASE: Case = Case::new("failover", |cluster, options| Box::pin(run(cluster, options)))
    .needs(Use::Failover)
    .later();

async fn run(cluster: &mut Cluster, options: &Options) -> Result<Vec<Figure>> {
    let mut figures = Vec::new();
    for turn in 0..KILLS {
        cluster.connect().await?;
        let (victim, store) =
            cluster.system().leader_and_bystander(cluster.members(), turn).await?;
        let end = Instant::now() + DOWNTIME;
        let pauses = join_all((0..CALLERS).map(|index| longest_pause(&store, index, end)));
        let crash = async {
            sleep(DOWNTIME / 8).await;
            cluster.crash(victim, DOWNTIME, options).await
        };
        let (pauses, crashed) = tokio::join!(pauses, crash);
        crashed?;
        let pause = pauses
            .into_iter()
            .try_fold(Duration::ZERO, |most, own| own.map(|own| own.max(most)))?;
        let row = "pause in writes after kill -9 of a leader";
        figures.push(Figure::new(row, Unit::Seconds, pause.as_secs_f64()));
        sleep(SETTLE).await;
    }
    Ok(figures)
}

async fn longest_pause(store: &Arc<dyn Store>, index: u64, end: Instant) -> Result<Duration> {
    let ((key, value), mut written_at, mut longest) =
        (PUTS.pair(index), Instant::now(), Duration::ZERO);
    while written_at < end {
        if let Ok(Ok(())) = timeout(PATIENCE, store.put(key.clone(), value.clone())).await {
            longest = longest.max(written_at.elapsed());
            written_at = Instant::now();
        }
        ensure!(written_at.elapsed() < 4 * DOWNTIME, "writes never went on");
        sleep(THINKING).await;
    }
    Ok(longest)
}
