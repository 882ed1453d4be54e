//! Readers race writers over a database in memory, in which a row is a counter. A read is stale if
//! it gives less than an update had written that returned before the read began.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};
use std::time::Duration;

use anyhow::{Context, Result};
use futures_util::future::try_join_all;
use tokio::time::sleep;

use super::{CALLERS, count, key, read};
use crate::cluster::Cluster;
use crate::report::{Figure, Unit};
use crate::systems::CacheAside;
use crate::{Options, load};

const OPERATIONS: u64 = 1_000_000;
const CLIENTS: usize = 4;
const WRITTEN_ROWS: u64 = 1_000;
const UNTOUCHED_ROWS: u64 = 1_000;
const FAILOVERS: u64 = 4;
const DOWNTIME: Duration = Duration::from_secs(2);

#[derive(Default)]
struct Row {
    committed: AtomicU64,
    updated: AtomicU64,
}

#[derive(Default)]
struct Race {
    rows: Vec<Row>,
    begun: AtomicU64,
    stale: AtomicU64,
    untouched_misses: AtomicU64,
}

pub async fn run(cluster: &mut Cluster, options: &Options) -> Result<Vec<Figure>> {
    let caches = try_join_all((0..CLIENTS).map(|_| cluster.cache())).await?;
    count(WRITTEN_ROWS..WRITTEN_ROWS + UNTOUCHED_ROWS, async |id| read(&*caches[0], key(id)).await)
        .await?;
    let race = Arc::new(Race {
        rows: (0..WRITTEN_ROWS).map(|_| Row::default()).collect(),
        ..Default::default()
    });
    let callers = (0..CALLERS)
        .map(|number| call(race.clone(), caches[number % CLIENTS].clone(), number as u64));

    // Nothing here would promote a Valkey replica, so its run has no faults.
    let failovers = if cluster.system().is_ringkeep() { FAILOVERS } else { 0 };
    let crashes = async {
        let mut made = 0;
        while made < failovers && race.begun.load(SeqCst) < OPERATIONS {
            sleep(DOWNTIME).await;
            if race.begun.load(SeqCst) >= (made + 1) * OPERATIONS / (FAILOVERS + 2) {
                cluster.crash(made as usize % cluster.members().len(), DOWNTIME, options).await?;
                made += 1;
            }
        }
        Ok(made)
    };
    let ((), crashes) = tokio::try_join!(load::join(callers.collect()), crashes)?;
    Ok(vec![
        Figure::new(
            "stale reads in a million operations",
            Unit::Count,
            race.stale.load(SeqCst) as f64,
        ),
        Figure::new(
            "misses on untouched rows meanwhile",
            Unit::Count,
            race.untouched_misses.load(SeqCst) as f64,
        ),
        Figure::new("nodes killed meanwhile", Unit::Count, crashes as f64),
    ])
}

/// One call in twenty is an update, and four read an untouched row.
async fn call(race: Arc<Race>, cache: Arc<dyn CacheAside>, seed: u64) -> Result<()> {
    let mut rng = fastrand::Rng::with_seed(seed);
    while race.begun.fetch_add(1, SeqCst) < OPERATIONS {
        let id = rng.u64(..WRITTEN_ROWS);
        let (row, longest_ms) = (&race.rows[id as usize], if rng.u8(..50) == 0 { 100 } else { 5 });
        let delay = Duration::from_millis(rng.u64(..=longest_ms));
        match rng.u8(..20) {
            0 => {
                let mut written = 0;
                cache
                    .update(
                        key(id),
                        Box::pin(async { written = row.committed.fetch_add(1, SeqCst) + 1 }),
                    )
                    .await?;
                row.updated.fetch_max(written, SeqCst);
            }
            1..5 => {
                let is_hit = read(&*cache, key(WRITTEN_ROWS + rng.u64(..UNTOUCHED_ROWS))).await?;
                race.untouched_misses.fetch_add((!is_hit).into(), SeqCst);
            }
            _ => {
                let floor = row.updated.load(SeqCst);
                let load = async {
                    let value = row.committed.load(SeqCst);
                    sleep(delay).await;
                    Some(value.to_string())
                };
                let value: u64 = cache
                    .get_or_load(key(id), Box::pin(load))
                    .await?
                    .context("a row is absent")?
                    .parse()?;
                race.stale.fetch_add((value < floor).into(), SeqCst);
            }
        }
    }
    Ok(())
}
