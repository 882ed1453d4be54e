//! What it costs the cluster that one client keeps many locks, against few.

use std::time::Instant;

use anyhow::{Result, ensure};
use futures_util::{StreamExt, TryStreamExt, stream};
use ringkeep_client::{Client, DEFAULT_LOCK_TTL, LockGuard};
use tokio::time::sleep;

use super::Case;
use crate::Options;
use crate::cluster::Cluster;
use crate::report::{Figure, Unit};
use crate::systems::ringkeep;

/// The smaller is enough to put locks on every shard.
const COUNTS: [usize; 2] = [1_000, 100_000];
const TAKERS: usize = 256;
const MEASURED_TTLS: u32 = 2;
const PREFIX: &str = "held-";

pub const CASE: Case = Case::new("locks-held", |cluster, options| Box::pin(run(cluster, options)))
    .only_ringkeep()
    .long();

async fn run(cluster: &mut Cluster, _: &Options) -> Result<Vec<Figure>> {
    let client = ringkeep::connect(cluster.members()).await?;
    let (mut guards, mut figures) = (Vec::new(), Vec::new());
    for count in COUNTS {
        // Padded, so that the guards are in the order of a listing.
        let taken = stream::iter(guards.len()..count)
            .map(|index| client.lock(format!("{PREFIX}{index:06}")).into_future())
            .buffered(TAKERS);
        guards.extend(taken.try_collect::<Vec<_>>().await?);
        // For the checkpoints of those grants to end.
        sleep(DEFAULT_LOCK_TTL).await;

        let (entries, bytes) = (committed_entries(cluster).await?, cluster.written_bytes()?);
        let began = Instant::now();
        sleep(DEFAULT_LOCK_TTL * MEASURED_TTLS).await;
        let entries = (committed_entries(cluster).await? - entries) as f64;
        let kibibytes = (cluster.written_bytes()? - bytes) / 1024.0;
        let seconds = began.elapsed().as_secs_f64();
        check_held(&client, &guards).await?;

        let row = |what| format!("{count} locks held: {what}");
        figures.extend([
            Figure::new(row("log entries"), Unit::PerSecond, entries / seconds),
            Figure::new(row("all nodes' writes"), Unit::KibibytesPerSecond, kibibytes / seconds),
        ]);
    }
    Ok(figures)
}

/// Of all groups together.
async fn committed_entries(cluster: &Cluster) -> Result<u64> {
    ringkeep::sum_over_groups(cluster.members(), |replica| replica.commit_index).await
}

/// Both the client and the cluster must say that every lock still has its first grant.
async fn check_held(client: &Client, guards: &[LockGuard]) -> Result<()> {
    let lost = guards.iter().filter(|guard| !guard.is_held()).count();
    ensure!(lost == 0, "the client lost {lost} of {} locks", guards.len());
    let listed = client.list_locks(PREFIX).await?;
    ensure!(listed.len() == guards.len(), "{} of {} locks are listed", listed.len(), guards.len());
    for (lock, guard) in listed.iter().zip(guards) {
        let tokens = lock.holders.iter().map(|holder| holder.token);
        ensure!(lock.name == guard.name() && tokens.eq([guard.token()]), "{guard:?} is {lock:?}");
    }
    Ok(())
}
