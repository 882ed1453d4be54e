//! The task that ends the transactions which their clients have left undone on the shards that this
//! node leads.

use std::sync::Arc;
use std::time::Duration;

use futures_util::future::join_all;
use ringkeep_routing::commit::settle;

use super::forwarder::Forwarder;
use crate::core::Core;

const INTERVAL: Duration = Duration::from_millis(200);

/// Ends when the node stops.
pub async fn keep_settling(forwarder: Arc<Forwarder>) {
    let overdue =
        |core: &mut Core, _| Ok(core.shards_to_settle(core.cluster_time_us().unwrap_or(0)));
    while let Ok(shards) = forwarder.node().visit(overdue).await {
        let mut ended = 0;
        if let Ok(client) = forwarder.own_client() {
            let rounds = join_all(shards.into_iter().map(|shard| settle(client, shard))).await;
            ended = rounds.into_iter().flatten().sum();
        }
        // A round takes only so many, so there may be more.
        tokio::time::sleep(if ended > 0 { INTERVAL / 10 } else { INTERVAL }).await;
    }
}
