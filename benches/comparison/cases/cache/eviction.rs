//! What a cache with a budget keeps, and how soon it is back within it.

use std::collections::{BTreeMap, HashMap};
use std::time::Duration;

use anyhow::Result;

use super::{count, key, read};
use crate::cluster::Cluster;
use crate::report::{Figure, Unit};
use crate::workload::Zipf;

const KEYS: u64 = 100_000;
const ROOM: u64 = KEYS / 10;
/// Requests. The first half of the periods only warms the cache.
const PERIOD: u64 = 50_000;
const PERIODS: u64 = 8;
/// Of each period, for rows that are never read again.
const SCANNED: u64 = 15_000;

const BUDGET: u64 = 16 << 20;
const LARGE_VALUE_BYTES: usize = 1_008;

fn requests(has_scans: bool) -> Vec<u64> {
    let (zipf, mut rng) = (Zipf::new(KEYS), fastrand::Rng::with_seed(1));
    let request = |step| {
        let draw = rng.f64();
        if has_scans && step % PERIOD < SCANNED { KEYS + step } else { zipf.index(draw) }
    };
    (0..PERIOD * PERIODS).map(request).collect()
}

/// Valkey's clock for LRU ticks once a second, which is coarse for a run this fast. So this gives
/// what it approximates.
fn exact_lru_hits(requests: &[u64]) -> usize {
    let (mut used_at, mut by_use) = (HashMap::new(), BTreeMap::new());
    let is_hit = |(now, &id)| {
        let before = used_at.insert(id, now).inspect(|at| _ = by_use.remove(at));
        by_use.insert(now, id);
        if by_use.len() as u64 > ROOM {
            by_use.pop_first().map(|(_, oldest)| used_at.remove(&oldest));
        }
        before.is_some() && now >= requests.len() / 2
    };
    requests.iter().enumerate().map(is_hit).filter(|&is_hit| is_hit).count()
}

pub async fn hit_ratio(cluster: &mut Cluster) -> Result<Vec<Figure>> {
    let (cache, mut figures) = (cluster.cache().await?, Vec::new());
    // Each system has its own overhead, so its budget is what it says that this many rows take.
    cache.limit(1 << 40).await?;
    count(0..ROOM, async |id| read(&*cache, key(id)).await).await?;
    let (_, budget) = cache.usage().await?;
    for (traffic, has_scans) in [("Zipf", false), ("Zipf with scans", true)] {
        cache.limit(budget).await?;
        // Other keys than the last traffic's, of which a cache may still know the popularity.
        let (requests, first_id) = (requests(has_scans), u64::from(has_scans) * 100 * KEYS);
        let (mut hits, mut kept, stretch) = (0, Vec::new(), PERIOD / 10);
        for from in (0..PERIOD * PERIODS).step_by(stretch as usize) {
            let found = count(from..from + stretch, async |step| {
                read(&*cache, key(first_id + requests[step as usize])).await
            })
            .await?;
            if from >= PERIOD * PERIODS / 2 {
                hits += found;
                kept.push(cache.usage().await?.0 as f64);
            }
        }
        let percent = |hits: f64| 100.0 * hits / (requests.len() / 2) as f64;
        figures.extend([
            Figure::new(format!("hit ratio, {traffic}"), Unit::Percent, percent(hits as f64)),
            Figure::new(
                format!("hit ratio of exact LRU, {traffic}"),
                Unit::Percent,
                percent(exact_lru_hits(&requests) as f64),
            ),
            Figure::new(
                format!("keys kept on average, {traffic}"),
                Unit::Count,
                kept.iter().sum::<f64>() / kept.len() as f64,
            ),
        ]);
    }
    Ok(figures)
}

pub async fn overfill(cluster: &mut Cluster) -> Result<Vec<Figure>> {
    let (cache, value) = (cluster.cache().await?, bytes::Bytes::from(vec![7; LARGE_VALUE_BYTES]));
    cache.limit(BUDGET).await?;
    let writes = 10 * BUDGET / (key(0).len() + value.len()) as u64;
    let refused =
        count(0..writes, async |id| Ok(cache.put(key(id), value.clone()).await.is_err())).await?;
    tokio::time::sleep(Duration::from_secs(2)).await;
    Ok(vec![
        Figure::new("refused, of ten budgets of writes", Unit::Count, refused as f64),
        Figure::new(
            "size to budget, 2 s after them",
            Unit::Ratio,
            cache.usage().await?.1 as f64 / BUDGET as f64,
        ),
    ])
}
