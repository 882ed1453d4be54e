//! The failures of a cache before a database, and what a hit costs.

mod absent;
mod eviction;
mod hits;
mod race;
pub mod stampede;

use std::ops::Range;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use anyhow::{Result, ensure};
use bytes::Bytes;
use futures_util::{StreamExt, TryStreamExt, stream};

use super::Case;
use crate::systems::CacheAside;
use crate::workload::VALUE_BYTES;

pub const STAMPEDE: Case =
    Case::of_caching("cache-stampede", |cluster, _| Box::pin(stampede::run(cluster)));
pub const RACE: Case =
    Case::of_caching("cache-race", |cluster, options| Box::pin(race::run(cluster, options)));
pub const ABSENT: Case =
    Case::of_caching("cache-absent", |cluster, _| Box::pin(absent::run(cluster)));
pub const HITS: Case =
    Case::of_caching("cache-hits", |cluster, options| Box::pin(hits::run(cluster, options)));
pub const HIT_RATIO: Case =
    Case::of_caching("cache-hit-ratio", |cluster, _| Box::pin(eviction::hit_ratio(cluster)));
pub const OVERFILL: Case =
    Case::of_caching("cache-overfill", |cluster, _| Box::pin(eviction::overfill(cluster)));

const CALLERS: usize = 256;

/// Of 16 bytes.
fn key(id: u64) -> Bytes {
    format!("row:{id:012}").into()
}

/// Reads a row that exists, and returns whether that was a hit.
async fn read(cache: &dyn CacheAside, key: Bytes) -> Result<bool> {
    let is_hit = AtomicBool::new(true);
    let load = async {
        is_hit.store(false, Relaxed);
        Some("r".repeat(VALUE_BYTES))
    };
    let row = cache.get_or_load(key, Box::pin(load)).await?;
    ensure!(row.as_ref().is_some_and(|row| row.len() == VALUE_BYTES), "a row was read as {row:?}");
    Ok(is_hit.into_inner())
}

/// Calls `visit` for each id, many at once, and counts those for which it is true.
async fn count(ids: Range<u64>, visit: impl AsyncFn(u64) -> Result<bool>) -> Result<u64> {
    let visits = stream::iter(ids).map(|id| visit(id)).buffer_unordered(CALLERS);
    visits.try_fold(0, async |sum, is_true| Ok(sum + u64::from(is_true))).await
}
