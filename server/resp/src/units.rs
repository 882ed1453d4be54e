//! Gives `ringkeep_commands` this node's client, clock and threads, to run a connection's units with.

use std::sync::Arc;
use std::time::Duration;

use ringkeep_commands::Unit;
use ringkeep_commands::dispatch::overwrites::Overwrites;
use ringkeep_commands::dispatch::turn::{Job, Turned};
use ringkeep_commands::dispatch::{self, Node, Ran, together};
use ringkeep_commands::draft::Publication;
use ringkeep_proto::limits::MIN_HUGE_ITEMS;
use ringkeep_proto::v1::Error;
use ringkeep_routing::WireClient;
use ringkeep_routing::commit::{ReadMemory, Shards};
use ringkeep_routing::panics::{Panicked, contain_async};
use ringkeep_routing::router::Patience;
use tokio::runtime::Handle;

use crate::{Shared, lanes, read_rounds, write_rounds};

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

    fn read_memory(&self) -> Option<ReadMemory> {
        Some(self.shared.read_memory.clone())
    }

    async fn publish(&self, publication: Publication) {
        let _ = self.shared.publish(publication).await;
    }

    async fn run_long<T: Send + 'static>(
        &self,
        work: impl FnOnce(bool) -> T + Send + 'static,
    ) -> Result<T, Error> {
        self.shared.on_thread(move || work(true)).await
    }
}

/// Even routing so many keys would hold up the runtime, which may be Raft's too.
async fn run_on_own_thread(shared: &Arc<Shared>, units: Vec<Unit>, patience: &Patience) -> Ran {
    let (_turn, count) = (shared.huge_units.acquire().await, units.len());
    let (own, patience, runtime) = (shared.clone(), patience.clone(), Handle::current());
    let run = move || {
        Ok(runtime.block_on(dispatch::across_shards(&ThisNode::new(&own, &patience)?, units)))
    };
    let ran = tokio::task::spawn_blocking(run).await.unwrap_or_else(|_| Err(Panicked.unknown()));
    ran.unwrap_or_else(|error| Ran::failed(count, error))
}

/// Runs at least the first unit.
pub async fn run(
    shared: &Arc<Shared>,
    mut units: Vec<Unit>,
    is_resp3: bool,
    patience: &Patience,
) -> Ran {
    let node = match ThisNode::new(shared, patience) {
        Ok(node) => node,
        Err(error) => return Ran::failed(units.len(), error),
    };
    if units.iter().flat_map(Unit::calls).map(|call| call.args.len()).sum::<usize>()
        >= MIN_HUGE_ITEMS
    {
        return Box::pin(run_on_own_thread(shared, units, patience)).await;
    }
    if let Some(strings) = together::Strings::of(&node, &units)
        && let Some(values) = read_rounds::join(shared, strings).await
        && let Some(replies) = together::replies_to(&units, values)
    {
        return Ran { replies, ..Ran::default() };
    }
    if let Some((overwrites, replies)) = Overwrites::of(&node, &units)
        && patience.may_share(node.client.now())
        && let Some(ended) = Box::pin(write_rounds::join(shared, overwrites, patience)).await
    {
        return match ended {
            Ok(()) => Ran { replies, ..Ran::default() },
            Err(error) => Ran::failed(units.len(), error),
        };
    }
    let began = node.client.now();
    match contain_async(dispatch::at_leader(&node, &units, is_resp3)).await {
        Ok(Some(replies)) => return Ran { replies, ..Ran::default() },
        Ok(None) => {}
        Err(bug) => return Ran::failed(units.len(), bug.unknown()),
    }
    // One that has waited in a leader's lane waits in no other.
    let lane = dispatch::lane_of(&units)
        .filter(|_| node.client.now() < began + lanes::MAX_WAIT && patience.may_share(began));
    if let Some(key) = lane {
        let count = units.len();
        units = match Box::pin(lanes::submit(shared, key, Job::local(units), patience)).await {
            Some(Turned::Replies(replies)) => return Ran { replies, ..Ran::default() },
            Some(Turned::Alone(units)) => units,
            Some(Turned::Outcome(_)) | None => return Ran::failed(count, Panicked.unknown()),
        };
    }
    dispatch::across_shards(&node, units).await
}
