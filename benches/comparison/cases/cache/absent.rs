//! Requests for rows that do not exist, each for another id.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use anyhow::Result;

use super::{count, key};
use crate::cluster::Cluster;
use crate::report::{Figure, Unit};

const ROWS: u64 = 100_000;
const REQUESTS: u64 = 100_000;

pub async fn run(cluster: &mut Cluster) -> Result<Vec<Figure>> {
    let cache = cluster.cache().await?.guarded((0..ROWS).map(key).collect()).await?;
    let reaches_database = async |id| {
        let reached = AtomicBool::new(false);
        let load = async {
            reached.store(true, Relaxed);
            None
        };
        cache.get_or_load(key(id), Box::pin(load)).await?;
        Ok(reached.into_inner())
    };
    let is_hidden = async |id| {
        Ok(cache.get_or_load(key(id), Box::pin(async { Some(String::new()) })).await?.is_none())
    };
    Ok(vec![
        Figure::new(
            "of 100,000 absent ids, reach the database",
            Unit::Count,
            count(ROWS..ROWS + REQUESTS, reaches_database).await? as f64,
        ),
        Figure::new(
            "of 100,000 rows, are called absent",
            Unit::Count,
            count(0..ROWS, is_hidden).await? as f64,
        ),
    ])
}
