//! Keeps a client's map fresh, so that it outlives every address that it began with.

use std::time::Duration;

use futures_util::future::join_all;
use ringkeep_proto::limits::MAX_SHARDS;
use ringkeep_proto::v1::{self, ClusterMap, DescribeResponse};
use tokio::sync::{mpsc, watch};
use tokio::time;

use super::Event;
use crate::dial::{DEFAULT_CONNECT_TIMEOUT, Dialer, describe_after};

/// Between two waits, so that a run of changes does not send every map to every client.
const FOLLOW_PAUSE: Duration = Duration::from_secs(1);
/// Longer than a node holds a `Describe`.
const FOLLOW_TIMEOUT: Duration = Duration::from_secs(25);

/// Where maps come from.
#[derive(Clone, Default)]
pub struct Sources {
    pub dialer: Dialer,
    /// Asked besides the members. A name among them may come to stand for other nodes.
    pub seeds: Vec<String>,
}

/// A member's map and cluster time.
pub fn map_of(answer: DescribeResponse) -> Result<(ClusterMap, u64), v1::Error> {
    let unavailable = |cause| v1::Error::new(v1::ErrorCode::Unavailable, cause);
    match answer.map {
        None => Err(unavailable("not a member of a cluster yet; see `ringkeep cluster init`")),
        Some(map) if map.cluster_id == 0 || !(1..=MAX_SHARDS).contains(&map.shard_count()) => {
            Err(unavailable("its cluster map is not valid"))
        }
        Some(map) => Ok((map, answer.cluster_time_us)),
    }
}

impl Sources {
    /// Asks every known address at once.
    pub(super) async fn refresh(self, map: ClusterMap, events: mpsc::Sender<Event>) {
        let ask = async |address: &str| {
            // A node that is down has no map to give; calls report it when it matters.
            let answer = self.dialer.describe((address, None), DEFAULT_CONNECT_TIMEOUT).await;
            if let Ok((map, cluster_time_us)) = answer.and_then(map_of) {
                let _ = events.send(Event::Map { map, cluster_time_us }).await;
            }
        };
        // A node gives its own client each new map unasked.
        let own_id = self.dialer.own_node.as_ref().map(|node| node.id());
        let members = map.members.iter().filter(|_| !self.dialer.is_proxied());
        let members = members.filter(|member| Some(member.node_id) != own_id);
        let members: Vec<_> = members.map(|member| member.address.clone()).collect();
        let ask_seeds = async {
            let seeds = self.dialer.expand(&self.seeds, DEFAULT_CONNECT_TIMEOUT).await;
            join_all(seeds.iter().filter(|seed| !members.contains(seed)).map(|seed| ask(seed)))
                .await
        };
        tokio::join!(join_all(members.iter().map(|address| ask(address))), ask_seeds);
    }

    /// Waits at one member for each new map, even while the client makes no calls.
    pub(super) async fn follow(
        self,
        known: watch::Receiver<ClusterMap>,
        events: mpsc::Sender<Event>,
    ) {
        loop {
            time::sleep(FOLLOW_PAUSE).await;
            let map = known.borrow().clone();
            if let Some(member) = fastrand::choice(&map.members) {
                self.follow_at(member, &known, &events).await;
            }
            self.clone().refresh(map, events.clone()).await;
        }
    }

    /// Returns when that member fails or leaves.
    async fn follow_at(
        &self,
        member: &v1::Member,
        known: &watch::Receiver<ClusterMap>,
        events: &mpsc::Sender<Event>,
    ) -> Option<()> {
        let connecting = self.dialer.connect(&member.address, Some(member.node_id));
        let connection = time::timeout(DEFAULT_CONNECT_TIMEOUT, connecting).await.ok()?.ok()?;
        loop {
            let (cluster_id, version) = {
                let known = known.borrow();
                (known.member(member.node_id).map(|_| known.cluster_id)?, known.version)
            };
            let answer = time::timeout(FOLLOW_TIMEOUT, describe_after(connection.clone(), version));
            let (map, cluster_time_us) = map_of(answer.await.ok()?.ok()?.into_inner()).ok()?;
            (map.cluster_id == cluster_id).then_some(())?;
            events.send(Event::Map { map, cluster_time_us }).await.ok()?;
            time::sleep(FOLLOW_PAUSE).await;
        }
    }
}
