//! `CLUSTER`: who leads each slot, so that cluster clients can save a hop. Any node serves any key,
//! so a client whose picture is old is only slower, and is never redirected.
//!
//! Such a client adds up what each primary gives for `SCAN`, `KEYS` and `DBSIZE`. So only one is named
//! with its usual port, where those cover all keys. The others are named with their *cluster port*, where
//! those find none, or as replicas if they have no such port. That holds however old the picture is.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use futures_util::future::BoxFuture;
use ringkeep_node::Host;
use ringkeep_proto::HexId;
use ringkeep_proto::slot::{SLOTS, slot_of};
use tokio::sync::Mutex;

use crate::call::{Answer, Call, word};
use crate::context::ClientContext;
use ringkeep_commands::reply::Reply;

/// Each survey asks every member.
const FRESH_FOR: Duration = Duration::from_millis(500);

#[derive(Default)]
pub struct Cached(Mutex<Option<(Instant, Arc<Topology>)>>);

struct Topology {
    epoch: u64,
    has_all_leaders: bool,
    /// The members that are up and have a Redis port. Those with no slots are replicas of the first.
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

/// A host and a port.
pub fn split_address(address: &str) -> Option<(String, u32)> {
    let (host, port) = address.rsplit_once(':')?;
    Some((host.trim_matches(['[', ']']).into(), port.parse().ok()?))
}

impl Cached {
    async fn get(&self, host: &Host) -> Answer<Arc<Topology>> {
        let mut cached = self.0.lock().await;
        if let Some((_, topology)) = cached.as_ref().filter(|(at, _)| at.elapsed() < FRESH_FOR) {
            return Ok(topology.clone());
        }
        let (map, survey) = host.survey().await?;
        let node = |status: &ringkeep_proto::v1::StatusResponse| {
            let (host, port) = split_address(&status.resp_address).filter(|_| !status.stopping)?;
            let node = Node { node_id: status.node_id, host, port, slots: Vec::new() };
            Some((node, status.resp_cluster_port))
        };
        let (all, shards): (Vec<_>, _) =
            (survey.statuses().filter_map(node).collect(), map.shard_count());
        let nodes = assign(all, shards, |shard| survey.leader(shard).map(|(id, _)| id));
        let has_all_leaders = (0..shards).all(|shard| survey.leader(shard).is_some());
        let topology = Arc::new(Topology { epoch: map.version, has_all_leaders, nodes });
        Ok(cached.insert((Instant::now(), topology)).1.clone())
    }
}

/// Gives each shard's slots to its leader, if that has a cluster port, and otherwise to the first node.
/// That is the leader of the first shard, since clients ask there for what they want only once.
fn assign(
    mut all: Vec<(Node, u32)>,
    shards: u32,
    leader: impl Fn(u32) -> Option<u64>,
) -> Vec<Node> {
    all.sort_by_key(|(node, _)| (Some(node.node_id) != leader(0), node.node_id));
    for shard in 0..shards {
        let [first, end] = [shard, shard + 1].map(|shard| (shard * SLOTS).div_ceil(shards));
        let leads = |(node, port): &(Node, u32)| Some(node.node_id) == leader(shard) && *port != 0;
        let at = all.iter().position(leads).unwrap_or(0);
        if let Some((node, cluster_port)) = all.get_mut(at) {
            node.slots.push([first, end - 1]);
            node.port = if at == 0 { node.port } else { *cluster_port };
        }
    }
    all.into_iter().map(|(node, _)| node).collect()
}

pub fn cluster(_: &mut ClientContext, call: Call) -> BoxFuture<'_, Answer> {
    Box::pin(async move {
        let shared = &call.origin.shared;
        let (own_id, topology) = (shared.host.node_id(), shared.topology.get(&shared.host));
        Ok(match (&word(&call.args[1])[..], &call.args[2..]) {
            (b"KEYSLOT", [key]) => slot_of(key).into(),
            (b"MYID", []) => long_id(own_id).into(),
            (b"SLOTS", []) => topology.await?.slots(),
            (b"SHARDS", []) => topology.await?.shards(),
            (b"NODES", []) => Reply::Text(topology.await?.lines(own_id)),
            (b"INFO", []) => Reply::Text(topology.await?.summary()),
            _ => return Err(call.unknown_subcommand()),
        })
    })
}

impl Topology {
    /// Each primary, followed by its replicas.
    fn groups(&self) -> impl Iterator<Item = Vec<&Node>> {
        let primaries = self.nodes.iter().filter(|node| !node.slots.is_empty());
        primaries.enumerate().map(|(at, primary)| {
            let replicas = self.nodes.iter().filter(|node| at == 0 && node.slots.is_empty());
            [primary].into_iter().chain(replicas).collect()
        })
    }

    fn shards(&self) -> Reply {
        let describe = |node: &&Node| {
            Reply::map([
                ("id", node.id().into()),
                ("port", node.port.into()),
                ("ip", node.host.as_str().into()),
                ("endpoint", node.host.as_str().into()),
                ("role", if node.slots.is_empty() { "replica" } else { "master" }.into()),
                ("replication-offset", 0u32.into()),
                ("health", "online".into()),
            ])
        };
        Reply::bulks(self.groups().map(|group| {
            let nodes = Reply::bulks(group.iter().map(describe));
            Reply::map([("slots", Reply::bulks(group[0].slots.concat())), ("nodes", nodes)])
        }))
    }

    fn slots(&self) -> Reply {
        let address = |node: &&Node| {
            let (host, id) = (node.host.as_str().into(), node.id().into());
            Reply::Array(vec![host, node.port.into(), id, Reply::map([])])
        };
        let mut ranges = BTreeMap::new();
        for group in self.groups() {
            for range in &group[0].slots {
                let parts = range.map(Reply::from).into_iter().chain(group.iter().map(address));
                ranges.insert(*range, Reply::bulks(parts));
            }
        }
        Reply::bulks(ranges.into_values())
    }

    fn lines(&self, own_id: u64) -> String {
        let line = |node @ Node { host, port, .. }: &Node| {
            let (id, myself) = (node.id(), if node.node_id == own_id { "myself," } else { "" });
            let role = match node.slots.is_empty() {
                true => format!("slave {}", self.nodes[0].id()),
                false => "master -".into(),
            };
            let slots: String =
                node.slots.iter().map(|[first, last]| format!(" {first}-{last}")).collect();
            format!("{id} {host}:{port}@0 {myself}{role} 0 0 {} connected{slots}\n", self.epoch)
        };
        self.nodes.iter().map(line).collect()
    }

    fn summary(&self) -> String {
        let state = if self.has_all_leaders { "ok" } else { "fail" };
        let (known, size) = (self.nodes.len(), self.groups().count());
        format!(
            "cluster_state:{state}\r\ncluster_slots_assigned:{SLOTS}\r\ncluster_known_nodes:{known}\r\n\
             cluster_size:{size}\r\ncluster_current_epoch:{}\r\n",
            self.epoch
        )
    }
}

#[test]
fn only_one_primary_has_its_usual_port_whichever_nodes_have_a_second() {
    for with_second in 0..8 {
        let node = |node_id: u64| {
            let node = Node { node_id, host: String::new(), port: 7500, slots: Vec::new() };
            (node, 7700 * (with_second >> node_id & 1))
        };
        let nodes =
            assign((0..3).map(node).collect(), 16, |shard| Some((u64::from(shard) + 1) % 4));
        let primaries = Vec::from_iter(nodes.iter().filter(|node| !node.slots.is_empty()));
        let usual = primaries.iter().filter(|node| node.port == 7500).map(|node| node.node_id);
        assert_eq!(Vec::from_iter(usual), [1]);
        assert_eq!(primaries.len() as u32, 1 + (with_second & 0b101).count_ones());
        assert_eq!(primaries.iter().map(|node| node.slots.len()).sum::<usize>(), 16);
    }
}
