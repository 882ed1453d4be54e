//! Rates of taking and releasing locks. A latency is from the request to the confirmed release.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use futures_util::future::try_join_all;
use tokio::task::yield_now;
use tokio::time::{sleep, timeout};

use super::Case;
use crate::Options;
use crate::cluster::Cluster;
use crate::load::{self, Caller, DRAIN_TIMEOUT, Measurement};
use crate::report::{Figure, Unit};
use crate::systems::{Contender, Use};

/// Long enough that callers who are all let in at once are seen to overlap.
const TRIAL_HOLD: Duration = Duration::from_millis(20);
const TRIAL_CALLERS: usize = 16;

pub const SEPARATE_64: Case = Case::new("locks-64", |cluster, options| {
    Box::pin(async move {
        let measured = measure(cluster, options, 64, 1).await?;
        Ok(vec![Figure::rate("acquire and release, 64 callers on separate locks", measured)])
    })
})
.needs(Use::Locks);

pub const HAND_OFFS_16: Case = Case::new("hand-offs-16", |cluster, options| {
    Box::pin(async move {
        let measured = measure(cluster, options, 1, 16).await?;
        Ok(vec![Figure::rate("hand-offs of one lock, 16 callers", measured)])
    })
})
.needs(Use::Locks);

pub const WAITERS: Case =
    Case::new("waiters", |cluster, options| Box::pin(waiters(cluster, options))).only_ringkeep();

async fn waiters(cluster: &mut Cluster, options: &Options) -> Result<Vec<Figure>> {
    let [few, many] = load::alternate(async |burdened| {
        let waiters = if burdened { 1_000 } else { 10 };
        measure(cluster, options, 1, 1 + waiters).await
    })
    .await?;
    let ratio = many.rate() / few.rate();
    Ok(vec![
        Figure::rate("hand-offs, 10 waiters", few),
        Figure::rate("hand-offs, 1000 waiters", many),
        Figure::new("hand-offs, 1000 waiters to 10", Unit::Ratio, ratio),
    ])
}

async fn measure(
    cluster: &mut Cluster,
    options: &Options,
    locks: usize,
    callers_per_lock: usize,
) -> Result<Measurement> {
    let (store, mut callers) = (cluster.connect().await?, Vec::new());
    for lock in 0..locks {
        let (name, held) = (format!("lock-{lock}"), Arc::new(AtomicBool::new(false)));
        for _ in 0..callers_per_lock {
            callers.push(Turns { contender: store.contender(&name).await?, held: held.clone() });
        }
    }
    // The measured holds are so brief that two could miss each other by luck. These cannot.
    let trial = callers.iter().take(TRIAL_CALLERS);
    let trial = try_join_all(trial.map(|caller| caller.take(async { sleep(TRIAL_HOLD).await })));
    timeout(DRAIN_TIMEOUT, trial).await.context("a lock was never granted")??;
    load::measure(callers, cluster.system().warm_up(options), options.span()).await
}

/// A caller's turns at a lock, each of which fails if it overlaps another caller's.
struct Turns {
    contender: Box<dyn Contender>,
    held: Arc<AtomicBool>,
}

impl Turns {
    async fn take(&self, hold: impl Future<Output = ()> + Send) -> Result<()> {
        let work = async {
            ensure!(!self.held.swap(true, Ordering::SeqCst), "two callers hold one lock");
            hold.await;
            self.held.store(false, Ordering::SeqCst);
            Ok(())
        };
        self.contender.with_lock(Box::pin(work)).await
    }
}

impl Caller for Turns {
    async fn call(&mut self) -> Result<()> {
        // The yield lets any other caller that has a grant run into this one.
        self.take(yield_now()).await
    }
}
