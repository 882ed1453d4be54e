//! Finds members that have new addresses, and keeps a copy of a data directory from running beside
//! its original.

use std::path::PathBuf;
use std::time::Duration;

use ringkeep_proto::HexId;
use ringkeep_proto::v1::{self, ClusterMap, Member};
use ringkeep_routing::dial::Dialer;
use ringkeep_storage::LastKnown;
use tokio::time::{Instant, sleep};

use super::{ASK_TIMEOUT, PAUSE, ask_all};
use crate::Error;
use crate::core::Introduction;
use crate::server::Services;
use crate::server::driver::Handle;

/// Longer than peers go on hearing a node that has died.
const SILENCE_WAIT: Duration = Duration::from_secs(4);
/// A member may stay down for days.
const MAX_SEARCH_PAUSE: Duration = Duration::from_secs(4);

fn copied(node_id: u64, original: &str) -> Error {
    Error::Settings(format!(
        "node {} runs at {original}, so this data directory is a copy of that one's; never copy a \
         data directory, and start a new node with an empty one",
        HexId(node_id)
    ))
}

pub fn last_known(node_id: u64, map: &ClusterMap) -> LastKnown {
    LastKnown { node_id, addresses: map.members.iter().map(|m| m.address.clone()).collect() }
}

async fn search(
    dialer: &Dialer,
    map: &ClusterMap,
    peers: &[String],
    skip: &str,
) -> Vec<Introduction> {
    let mut addresses = dialer.expand(peers, ASK_TIMEOUT).await;
    addresses.extend(map.members.iter().map(|member| member.address.clone()));
    addresses.retain(|address| address != skip);
    let is_ours =
        |peer: &Introduction| peer.map.as_ref().is_some_and(|m| m.cluster_id == map.cluster_id);
    ask_all(dialer, addresses).await.into_values().flatten().filter(is_ours).collect()
}

/// For a node that starts at another address than its map has, before it says anything.
pub async fn check_is_original(
    dialer: &Dialer,
    own: &Member,
    map: &ClusterMap,
    peers: &[String],
) -> Result<(), Error> {
    let deadline = Instant::now() + SILENCE_WAIT;
    loop {
        // Its own port is bound, and does not answer yet.
        let found = search(dialer, map, peers, &own.address).await;
        if let Some(twin) = found.iter().find(|peer| peer.node.node_id == own.node_id) {
            return Err(copied(own.node_id, &twin.node.address));
        }
        let mut heard = found.iter().filter_map(|peer| peer.heard.get(&own.node_id));
        match heard.find(|address| **address != own.address) {
            None => return Ok(()),
            Some(address) if Instant::now() >= deadline => {
                return Err(copied(own.node_id, address));
            }
            Some(_) => sleep(PAUSE).await,
        }
    }
}

/// Looks for the peers whenever some are silent. Ends when the node stops.
pub async fn keep_in_touch(services: Services) -> Result<(), v1::Error> {
    let Services { node, dialer, admin, .. } = &services;
    let mut pause = PAUSE;
    loop {
        sleep(pause).await;
        let misses_peers = node.visit(|core, now| Ok(core.misses_peers(now))).await?;
        let Some(map) = node.map().filter(|_| misses_peers) else {
            pause = PAUSE;
            continue;
        };
        pause = (pause + PAUSE).min(MAX_SEARCH_PAUSE);
        let own = admin.introduce().await?;
        let found = search(dialer, &map, &own.founding.peers, "").await;
        // A member's map may have a newer address for this very node.
        let newest = found.iter().flat_map(|peer| &peer.map).max_by_key(|map| map.version);
        let found = match newest.filter(|newest| newest.version > map.version) {
            Some(newest) => search(dialer, newest, &own.founding.peers, "").await,
            None => found,
        };
        let original = original_among(&own, &found).map(|at| copied(own.node.node_id, at));
        node.visit(move |core, now| {
            found.iter().for_each(|peer| core.meet(peer, now));
            original.map_or(Ok(()), Err)
        })
        .await?;
    }
}

/// Where another process runs under this node's id. Of the two, the one that no member talks to goes.
fn original_among<'a>(own: &Introduction, found: &'a [Introduction]) -> Option<&'a str> {
    let is_twin = |peer: &&Introduction| {
        peer.node.node_id == own.node.node_id && peer.run_id != own.run_id && !peer.heard.is_empty()
    };
    found.iter().find(is_twin).filter(|_| own.heard.is_empty()).map(|twin| &twin.node.address[..])
}

/// Keeps the `members` file up to date. Ends when the node stops.
pub async fn keep_last_known(node: Handle, dir: PathBuf) {
    let (mut version, mut written) = (0, LastKnown::read(&dir));
    while let Ok(meta) = node.newer_than(version).await {
        version = meta.map.version;
        let known = last_known(node.id, &meta.map);
        if written.as_ref() != Some(&known) {
            let (dir, to_write) = (dir.clone(), known.clone());
            match tokio::task::spawn_blocking(move || to_write.write(&dir)).await {
                Ok(Err(error)) => tracing::warn!("a repair would need --peers: {error}"),
                _ => written = Some(known),
            }
        }
    }
}
