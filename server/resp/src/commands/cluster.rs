//! `CLUSTER`: who leads each slot, so that cluster clients can save a hop. Any node serves any key,
//! so a client whose picture is old is only slower, and is never redirected.

use std::sync::Arc;
use std::time::{Duration, Instant};

use futures_util::future::BoxFuture;
use ringkeep_node::Host;
use ringkeep_proto::HexId;
use ringkeep_proto::slot::{SLOTS, slot_of};
use tokio::sync::Mutex;

use crate::call::{Answer, Call, word};
use crate::session::Session;
use ringkeep_commands::reply::Reply;

/// Each survey asks every member.
const FRESH_FOR: Duration = Duration::from_millis(500);

#[derive(Default)]
pub struct Cached(Mutex<Option<(Instant, Arc<Topology>)>>);

struct Topology {
    epoch: u64,
    has_all_leaders: bool,
    /// The members that are up and have a Redis port.
    nodes: Vec<Node>,
}

struct Node {
    node_id: u64,
    host: String,
    port: u32,
    /// The first and last of each range.
    slots: Vec<[u32; 2]>,
}

impl Node {
    fn id(&self) -> String {
        long_id(self.node_id)
    }
}

/// Clients expect 40 digits.
pub fn long_id(node_id: u64) -> String {
    format!("{:0>40}", HexId(node_id).to_string())
}

impl Cached {
    async fn get(&self, host: &Host) -> Answer<Arc<Topology>> {
        let mut cached = self.0.lock().await;
        if let Some((_, topology)) = cached.as_ref().filter(|(at, _)| at.elapsed() < FRESH_FOR) {
            return Ok(topology.clone());
        }
        let (map, survey) = host.survey().await?;
        let node = |status: &ringkeep_proto::v1::StatusResponse| {
            let (host, port) = status.resp_address.rsplit_once(':').filter(|_| !status.stopping)?;
            let (host, port) = (host.trim_matches(['[', ']']).into(), port.parse().ok()?);
            Some(Node { node_id: status.node_id, host, port, slots: Vec::new() })
        };
        let (mut nodes, shards): (Vec<_>, _) =
            (survey.statuses().filter_map(node).collect(), map.shard_count());
        for shard in 0..shards {
            let [first, end] = [shard, shard + 1].map(|shard| (shard * SLOTS).div_ceil(shards));
            let leader = survey
                .leader(shard)
                .and_then(|(id, _)| nodes.iter().position(|node| node.node_id == id));
            let at = leader.unwrap_or(shard as usize % nodes.len().max(1));
            if let Some(node) = nodes.get_mut(at) {
                node.slots.push([first, end - 1]);
            }
        }
        let has_all_leaders = (0..shards).all(|shard| survey.leader(shard).is_some());
        let topology = Arc::new(Topology { epoch: map.version, has_all_leaders, nodes });
        Ok(cached.insert((Instant::now(), topology)).1.clone())
    }
}

pub fn cluster(_: &mut Session, call: Call) -> BoxFuture<'_, Answer> {
    Box::pin(async move {
        let shared = &call.origin.shared;
        let (own_id, topology) = (shared.host.node_id(), shared.topology.get(&shared.host));
        Ok(match (&word(&call.args[1])[..], &call.args[2..]) {
            (b"KEYSLOT", [key]) => slot_of(key).into(),
            (b"MYID", []) => long_id(own_id).into(),
            (b"SLOTS", []) => topology.await?.slots(),
            (b"SHARDS", []) => Reply::bulks(topology.await?.nodes.iter().map(shard)),
            (b"NODES", []) => Reply::Text(topology.await?.lines(own_id)),
            (b"INFO", []) => Reply::Text(topology.await?.summary()),
            _ => return Err(call.unknown_subcommand()),
        })
    })
}

fn shard(node: &Node) -> Reply {
    let own = Reply::map([
        ("id", node.id().into()),
        ("port", node.port.into()),
        ("ip", node.host.as_str().into()),
        ("endpoint", node.host.as_str().into()),
        ("role", "master".into()),
        ("replication-offset", 0u32.into()),
        ("health", "online".into()),
    ]);
    Reply::map([("slots", Reply::bulks(node.slots.concat())), ("nodes", Reply::Array(vec![own]))])
}

impl Topology {
    fn slots(&self) -> Reply {
        let mut ranges: Vec<_> = self
            .nodes
            .iter()
            .flat_map(|node| node.slots.iter().map(move |slots| (slots, node)))
            .collect();
        ranges.sort_by_key(|&(slots, _)| slots);
        Reply::bulks(ranges.into_iter().map(|(&[first, last], node)| {
            let address =
                vec![node.host.as_str().into(), node.port.into(), node.id().into(), Reply::map([])];
            Reply::Array(vec![first.into(), last.into(), Reply::Array(address)])
        }))
    }

    fn lines(&self, own_id: u64) -> String {
        let line = |node @ Node { host, port, .. }: &Node| {
            let flags = if node.node_id == own_id { "myself,master" } else { "master" };
            let slots: String =
                node.slots.iter().map(|[first, last]| format!(" {first}-{last}")).collect();
            format!("{} {host}:{port}@0 {flags} - 0 0 {} connected{slots}\n", node.id(), self.epoch)
        };
        self.nodes.iter().map(line).collect()
    }

    fn summary(&self) -> String {
        let (state, size) = (if self.has_all_leaders { "ok" } else { "fail" }, self.nodes.len());
        format!(
            "cluster_state:{state}\r\ncluster_slots_assigned:{SLOTS}\r\ncluster_known_nodes:{size}\r\n\
             cluster_size:{size}\r\ncluster_current_epoch:{}\r\n",
            self.epoch
        )
    }
}
