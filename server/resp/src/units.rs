//! Gives `ringkeep_commands` this node's client, clock and threads, to run a connection's units with.

use std::sync::Arc;
use std::time::Duration;

use ringkeep_commands::Unit;
use ringkeep_commands::dispatch::{self, Node, Ran, together};
use ringkeep_proto::v1::Error;
use ringkeep_routing::WireClient;
use ringkeep_routing::panics::contain_async;
use ringkeep_routing::router::Patience;

use tokio::sync::Semaphore;

use crate::{Shared, lanes, rounds};

pub struct ThisNode<'a> {
    shared: &'a Shared,
    client: WireClient,
}

impl<'a> ThisNode<'a> {
    pub fn new(shared: &'a Shared, patience: &Patience) -> Result<Self, Error> {
        Ok(Self { shared, client: shared.host.client()?.with_patience(Some(patience.clone())) })
    }
}

impl Node for ThisNode<'_> {
    type Shards = WireClient;

    fn shards(&self) -> &WireClient {
        &self.client
    }

    fn timeout(&self) -> Duration {
        self.client.timeout()
    }

    fn cluster_time_us(&self) -> u64 {
        self.shared.host.cluster_time_us()
    }

    fn feature_level(&self) -> u32 {
        self.shared.host.feature_level()
    }

    fn read_memory(&self) -> Option<Arc<Semaphore>> {
        Some(self.shared.read_memory.clone())
    }

    async fn run_long<T: Send + 'static>(
        &self,
        work: impl FnOnce(bool) -> T + Send + 'static,
    ) -> Result<T, Error> {
        self.shared.on_thread(move || work(true)).await
    }
}

/// Runs at least the first unit.
pub async fn run(
    shared: &Arc<Shared>,
    units: Vec<Unit>,
    is_resp3: bool,
    patience: &Patience,
) -> Ran {
    let node = match ThisNode::new(shared, patience) {
        Ok(node) => node,
        Err(error) => return Ran::failed(units.len(), error),
    };
    if let Some(strings) = together::Strings::of(&node, &units)
        && let Some(values) = rounds::join(shared, strings).await
        && let Some(replies) = together::replies_to(&units, values)
    {
        return Ran { replies, ..Ran::default() };
    }
    match contain_async(dispatch::at_leader(&node, &units, is_resp3)).await {
        Ok(Some(replies)) => return Ran { replies, ..Ran::default() },
        Ok(None) => {}
        Err(bug) => return Ran::failed(units.len(), bug.unknown()),
    }
    match units.iter().find_map(Unit::contested_key) {
        Some(key) => Box::pin(lanes::submit(shared, key, units, patience.clone())).await,
        None => across_shards(&node, units).await,
    }
}

pub async fn across_shards(node: &ThisNode<'_>, units: Vec<Unit>) -> Ran {
    let mut ran = dispatch::across_shards(node, units).await;
    for publication in std::mem::take(&mut ran.publications) {
        // At most once.
        let _ = Box::pin(node.shared.publish(publication)).await;
    }
    ran
}
