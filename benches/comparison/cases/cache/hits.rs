//! The speed of a hit, beside that of a plain get of the same keys.

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Result, ensure};
use bytes::Bytes;

use super::{CALLERS, count, key, read};
use crate::Options;
use crate::cluster::Cluster;
use crate::load::{self, Caller};
use crate::report::{Figure, Unit};
use crate::systems::CacheAside;
use crate::workload::KEYS;

/// Short turns, so that a slow second hurts both sides alike.
const TURNS: u32 = 4;
const WARM_UP: Duration = Duration::from_millis(100);
/// A caller that never waits would keep the client's own tasks from running.
const CALLS_BETWEEN_YIELDS: u32 = 1_024;

struct Reader {
    cache: Arc<dyn CacheAside>,
    keys: Arc<[Bytes]>,
    is_plain: bool,
    rng: fastrand::Rng,
}

impl Caller for Reader {
    async fn call(&mut self) -> Result<()> {
        if self.rng.u32(..CALLS_BETWEEN_YIELDS) == 0 {
            tokio::task::yield_now().await;
        }
        let key = self.keys[self.rng.usize(..self.keys.len())].clone();
        let is_hit = if self.is_plain {
            self.cache.get(key).await?.is_some()
        } else {
            read(&*self.cache, key).await?
        };
        ensure!(is_hit, "a key was not cached");
        Ok(())
    }
}

pub async fn run(cluster: &mut Cluster, options: &Options) -> Result<Vec<Figure>> {
    let (remote, mut figures) = (cluster.cache().await?, Vec::new());
    count(0..KEYS, async |id| read(&*remote, key(id)).await).await?;
    let keys: Arc<[Bytes]> = (0..KEYS).map(key).collect();
    for (what, callers) in [("hit", CALLERS as u64), ("near hit", 1)] {
        let Some(cache) = (if callers == 1 { remote.near().await? } else { Some(remote.clone()) })
        else {
            continue;
        };
        for _ in 0..2 {
            count(0..KEYS, async |id| read(&*cache, key(id)).await).await?;
        }
        for _ in 0..TURNS {
            let [plain, hits] = load::alternate(async |is_hit| {
                let reader = |seed| Reader {
                    cache: cache.clone(),
                    keys: keys.clone(),
                    is_plain: !is_hit,
                    rng: fastrand::Rng::with_seed(seed),
                };
                load::measure((0..callers).map(reader).collect(), WARM_UP, options.span() / TURNS)
                    .await
            })
            .await?;
            figures.push(Figure::new(
                format!("{what} to plain get, {callers} callers"),
                Unit::Ratio,
                hits.rate() / plain.rate(),
            ));
            figures
                .push(Figure::rate(format!("plain get of a cached row, {callers} callers"), plain));
            figures.push(Figure::rate(format!("{what}, {callers} callers"), hits));
        }
    }
    Ok(figures)
}
