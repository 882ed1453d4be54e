//! The task that divides namespaces' budgets. It works only on the node that leads shard 0, and
//! only once some namespace has settings.

use std::sync::Arc;
use std::time::Duration;

use futures_util::future::join_all;
use ringkeep_cluster::Budgets;
use ringkeep_proto::v1::{ReadUsageRequest, SetShareResponse};
use ringkeep_routing::WireClient;

use super::forwarder::Forwarder;

const BUSY_INTERVAL: Duration = Duration::from_millis(20);
const IDLE_INTERVAL: Duration = Duration::from_millis(200);
/// Short, so that a shard with no leader holds up the others' shares only a little.
const CALL_TIMEOUT: Duration = Duration::from_millis(500);
/// A round reads every shard, so the pause after it grows with their number.
const SHARDS_PER_INTERVAL: u32 = 64;

/// Ends when the node stops.
pub async fn divide(forwarder: Arc<Forwarder>) {
    let mut budgets = Budgets::default();
    while let Ok(is_ours) = forwarder.node().visit(|core, _| Ok(core.divides_budgets())).await {
        let mut pause = IDLE_INTERVAL;
        match is_ours.then(|| forwarder.own_client().ok()).flatten() {
            Some(client) => {
                let shards = client.cluster_map().shard_count();
                if run_round(&mut budgets, &client.with_timeout(CALL_TIMEOUT), shards).await {
                    pause = BUSY_INTERVAL;
                }
                pause *= shards.div_ceil(SHARDS_PER_INTERVAL);
            }
            None => budgets = Budgets::default(),
        }
        tokio::time::sleep(pause).await;
    }
}

/// Returns whether the next round is needed soon.
async fn run_round(budgets: &mut Budgets, client: &WireClient, shards: u32) -> bool {
    let request = ReadUsageRequest { only_with_settings: true };
    let reports = join_all((0..shards).map(|shard| client.call_shard(shard, request.into()))).await;
    let round = budgets.plan(reports.into_iter().map(Result::ok).collect());
    let is_busy = round.is_busy || !round.writes.is_empty();
    // The next round reads what came of them.
    join_all(
        round
            .writes
            .into_iter()
            .map(|(shard, write)| client.call_shard::<SetShareResponse>(shard, write)),
    )
    .await;
    is_busy
}
