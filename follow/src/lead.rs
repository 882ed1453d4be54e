//! Takes the follower's lock, and runs passes for as long as it is held.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::Result;
use prost::Message;
use ringkeep_client::{Client, Fence};
use ringkeep_proto::follower::{self, REPORT_EVERY, STATUS_PREFIX, STATUS_TTL};
use ringkeep_proto::v1::FollowerStatus;
use tokio::time::sleep;

use crate::failures::Failures;
use crate::invalidate::{Invalidator, cache_of};
use crate::pass;
use crate::progress::Progress;
use crate::rules::Rules;

/// Outlasts a failover of the cluster.
const LOCK_TTL: Duration = Duration::from_secs(5);
const RETRY_AFTER: Duration = Duration::from_millis(500);

/// Follows until it is dropped, and logs what goes wrong. Of several with one name, one leads.
///
/// The client's namespace is the application's: it has the filters, and names the usual cache.
pub async fn follow(rules: Arc<Rules>, client: Client) -> Infallible {
    loop {
        let Err(error) = lead(&rules, &client).await;
        tracing::warn!("not leading: {error:#}");
        sleep(RETRY_AFTER).await;
    }
}

async fn lead(rules: &Arc<Rules>, client: &Client) -> Result<Infallible> {
    let own = client.with_namespace(follower::NAMESPACE);
    let lock = || own.lock(rules.name.clone()).ttl(LOCK_TTL);
    let guard = match lock().try_acquire().await? {
        Some(guard) => guard,
        None => {
            tracing::info!("another copy of {} leads; standing by", rules.name);
            lock().await?
        }
    };
    tracing::info!("leading {}", rules.name);
    let (key, fence) = (format!("{STATUS_PREFIX}{}", rules.name), guard.fence());
    let last = own.get(&key).await?.map(|record| FollowerStatus::aged(&record.value, record.ttl));
    let progress = Arc::new(Progress::new(last.unwrap_or_default(), Instant::now()));
    let cache = cache_of(rules, client).await?;
    let invalidator = Invalidator { rules: rules.clone(), client: client.clone(), cache, progress };
    let both = async {
        tokio::select! {
            never = run_passes(&invalidator, &fence) => never,
            never = report(&own, &key, &fence, &invalidator.progress) => never,
        }
    };
    Ok(guard.run(both).await?)
}

async fn run_passes(invalidator: &Invalidator, fence: &Fence) -> Infallible {
    let mut failures = Failures::default();
    loop {
        let Err(error) = pass::run(invalidator, fence, &mut failures).await;
        invalidator.progress.note_disconnected();
        if !error.is::<pass::Reshaped>() {
            invalidator.progress.note_problem(format!("{error:#}"));
            sleep(RETRY_AFTER).await;
        }
    }
}

async fn report(own: &Client, key: &str, fence: &Fence, progress: &Progress) -> Infallible {
    loop {
        let status = progress.status(Instant::now()).encode_to_vec();
        // One that is not written shows as lag.
        let _ = own.put(key, status).ttl(STATUS_TTL).fence(fence.clone()).await;
        sleep(REPORT_EVERY).await;
    }
}
