//! A cluster of real processes in a temporary directory. A failing test prints its nodes' logs.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::Arc;

use futures_util::future::join_all;
use ringkeep_client::Client;
use ringkeep_proto::slot::shard_of;
use ringkeep_proto::v1::{ClusterMap, ReplicaStatus};
use ringkeep_storage::EngineKind;
use rustix::process::Signal;
use tempfile::TempDir;

use super::network::{Link, Network, Source};
use super::{Background, Ledger, Node, Output, PATIENCE, ringkeep, until, until_some};

const PRINTED_LOG_LINES: usize = 40;

pub struct Spec {
    /// One for each node.
    pub engines: Vec<EngineKind>,
    pub shards: u32,
    pub replicas: u32,
    pub memory: Option<&'static str>,
    /// Network faults need a proxy in front of each node. Measurements are better off without.
    pub proxied: bool,
    /// With TLS and users. The harness is the administrator.
    pub secure: bool,
    /// Of a single node whose directory outlives the test. Others get free ports.
    pub address: Option<&'static str>,
    /// More for `serve`.
    pub flags: &'static [&'static str],
}

impl Spec {
    /// Three nodes with the least memory, so that checkpoints, purges and snapshots come soon.
    pub fn small(engine: EngineKind) -> Self {
        Self { shards: 4, memory: Some("16MiB"), proxied: true, ..Self::standard(engine) }
    }

    /// Three nodes with default settings.
    pub fn standard(engine: EngineKind) -> Self {
        Self {
            engines: vec![engine; 3],
            shards: 16,
            replicas: 3,
            memory: None,
            proxied: false,
            secure: false,
            address: None,
            flags: &[],
        }
    }

    /// One node with one copy of each shard.
    pub fn single(engine: EngineKind) -> Self {
        Self { engines: vec![engine], replicas: 1, proxied: false, ..Self::small(engine) }
    }
}

pub struct Cluster {
    pub nodes: Vec<Node>,
    pub network: Arc<Network>,
    pub map: ClusterMap,
    spec: Spec,
    root: TempDir,
}

impl Cluster {
    pub async fn start(spec: Spec) -> Self {
        let mut cluster = Self::unstarted(spec).await;
        cluster.init().await;
        cluster
    }

    /// Starts the nodes, and forms them into a cluster.
    pub async fn init(&mut self) {
        let (shards, replicas) = (self.spec.shards.to_string(), self.spec.replicas.to_string());
        self.start_stopped();
        let all = self.endpoints();
        self.change(&["init", &all, "--shards", &shards, "--replicas", &replicas]).await;
    }

    /// Its nodes have no directories yet.
    pub async fn unstarted(spec: Spec) -> Self {
        let root = tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR")).unwrap();
        let (network, map) = Default::default();
        let mut cluster = Self { nodes: Vec::new(), network, map, spec, root };
        if cluster.spec.secure || cluster.spec.address.is_some() {
            ringkeep(&["certs", &cluster.path("certs"), "localhost"]).succeeded();
        }
        for _ in 0..cluster.spec.engines.len() {
            cluster.add_node().await;
        }
        cluster
    }

    pub async fn add_node(&mut self) -> &mut Node {
        let (index, network) = (self.nodes.len(), self.network.clone());
        self.nodes.push(Node::new(index, &self.spec, self.root.path(), network).await);
        &mut self.nodes[index]
    }

    /// Starts one more node, which is no member yet, and returns its address.
    pub async fn start_node(&mut self) -> String {
        let node = self.add_node().await;
        node.start();
        node.address.clone()
    }

    /// Restarts the single node of a fixed address, with TLS and users or without.
    pub async fn restart(&mut self, secure: bool) {
        self.nodes.pop().unwrap().terminate().await;
        self.spec.secure = secure;
        self.start_node().await;
    }

    /// Runs a `cluster` command that must succeed, and takes up the map that it leaves.
    pub async fn change(&mut self, args: &[&str]) -> Output {
        let output = self.command(&[&["cluster"], args].concat()).succeeded();
        self.map = self.client().await.wire().cluster_map();
        output
    }

    /// The JSON of `cluster status`.
    pub fn report(&self) -> serde_json::Value {
        self.command(&["cluster", "status", "--json"]).succeeded().json()
    }

    pub fn addresses(&self) -> Vec<&str> {
        self.nodes.iter().map(|node| node.address.as_str()).collect()
    }

    pub fn endpoints(&self) -> String {
        self.addresses().join(",")
    }

    /// A path beside the nodes' directories.
    pub fn scratch(&self, name: &str) -> PathBuf {
        self.root.path().join(name)
    }

    /// The same, for a command line.
    pub fn path(&self, name: &str) -> String {
        self.scratch(name).display().to_string()
    }

    /// A new client, whose calls outlast any fault that heals.
    pub async fn client(&self) -> Client {
        let builder = Client::builder().timeout(PATIENCE).dialer(self.nodes[0].dialer.clone());
        let connect = async || builder.clone().connect(self.addresses()).await;
        until_some("a client to connect", async || connect().await.ok()).await
    }

    pub fn command(&self, args: &[&str]) -> Output {
        let tls = ["--tls-dir", &self.path("certs/admin")];
        let tls = if self.spec.secure { &tls[..] } else { &[] };
        ringkeep(&[args, tls, &["--endpoints", &self.endpoints()]].concat())
    }

    /// Starts a client command in the scratch directory.
    pub fn spawn(&self, args: &[&str]) -> Background {
        Background::start(&self.endpoints(), self.root.path(), args)
    }

    /// What `ringkeep bench` reaches a second.
    pub fn bench_puts(&self) -> f64 {
        self.command(&["bench", "--json"]).succeeded().json()["put"]["per_second"].as_f64().unwrap()
    }

    pub fn node_id(&self, node: usize) -> u64 {
        let mut members = self.map.members.iter();
        members.find(|member| member.address == self.nodes[node].address).unwrap().node_id
    }

    /// One key on each shard, in shard order.
    pub fn key_per_shard(&self, prefix: &str) -> Vec<String> {
        let shards = self.map.shard_count();
        let keys = || (0..).map(|n| format!("{prefix}{n}"));
        let on = |shard| keys().find(|key| shard_of(key.as_bytes(), shards) == shard).unwrap();
        (0..shards).map(on).collect()
    }

    pub fn start_stopped(&mut self) {
        self.nodes.iter_mut().filter(|node| !node.is_started()).for_each(Node::start);
    }

    /// `kill -9` of all at once, so that none sees another go.
    pub fn kill_all(&mut self) {
        self.assert_alive();
        let mut running: Vec<_> = self.nodes.iter_mut().filter(|node| node.is_started()).collect();
        running.iter().for_each(|node| node.signal(Signal::KILL));
        running.iter_mut().for_each(|node| drop(node.reap()));
    }

    pub fn assert_alive(&mut self) {
        self.nodes.iter_mut().for_each(Node::assert_alive);
    }

    pub fn others(&self, node: usize) -> impl Iterator<Item = usize> + use<> {
        (0..self.nodes.len()).filter(move |&other| other != node)
    }

    /// Cuts a node off from its peers. Clients still reach it.
    pub fn isolate(&self, node: usize) {
        self.others(node).for_each(|other| self.network.set_between(node, other, Link::Cut));
    }

    /// Sets the links from all its peers to a node.
    pub fn set_inbound(&self, node: usize, link: Link) {
        self.others(node).for_each(|other| self.network.set(Source::Node(other), node, link));
    }

    /// Sets the links from the clients to every node.
    pub fn set_client_links(&self, link: Link) {
        (0..self.nodes.len()).for_each(|node| self.network.set(Source::Clients, node, link));
    }

    /// What a node's peers have sent it so far.
    pub fn inbound_bytes(&self, node: usize) -> u64 {
        self.others(node).map(|other| self.network.delivered_bytes(Source::Node(other), node)).sum()
    }

    /// The replicas of the running nodes, each with its node.
    pub async fn replicas(&self) -> Vec<(usize, ReplicaStatus)> {
        let running = self.nodes.iter().enumerate().filter(|(_, node)| node.is_started());
        let of_node = async |(index, node): (usize, &Node)| {
            node.status().await.replicas.into_iter().map(move |replica| (index, replica))
        };
        join_all(running.map(of_node)).await.into_iter().flatten().collect()
    }

    /// Waits until every group serves, and returns its leader.
    pub async fn leaders(&mut self) -> BTreeMap<u32, (usize, ReplicaStatus)> {
        until_some("every group to have a leader", async || {
            self.assert_alive();
            let mut serving = self.replicas().await;
            serving.retain(|(_, replica)| replica.serving);
            serving.sort_by_key(|(_, replica)| replica.term);
            let leaders: BTreeMap<_, _> = serving.into_iter().map(|at| (at.1.group, at)).collect();
            (leaders.len() == self.map.groups().count()).then_some(leaders)
        })
        .await
    }

    /// Waits until every running replica has applied all that is committed now.
    pub async fn converge(&mut self) {
        let leaders = self.leaders().await;
        until("every replica to catch up", async || {
            self.assert_alive();
            let replicas = self.replicas().await;
            replicas.iter().all(|(_, r)| r.applied_index >= leaders[&r.group].1.commit_index)
        })
        .await;
    }

    /// Waits until each group is led where the map prefers, after which none has cause to elect.
    pub async fn settle_leaders(&mut self) {
        until("the preferred replicas to lead", async || {
            let leaders = self.leaders().await;
            let mut groups = self.map.groups();
            groups.all(|(group, at)| self.node_id(leaders[&group].0) == at.replicas[0].node_id)
        })
        .await;
        self.converge().await;
    }

    /// Rises with every election, won or not.
    pub async fn sum_of_terms(&self) -> u64 {
        let mut terms = BTreeMap::new();
        for (_, replica) in self.replicas().await {
            let term = terms.entry(replica.group).or_default();
            *term = replica.term.max(*term);
        }
        terms.values().sum()
    }

    /// Kills a node of a [small](Spec::small) cluster, and writes until the others have dropped
    /// the entries that it needs, from memory and from disk.
    pub async fn leave_behind(&mut self, node: usize, ledger: &mut Ledger) {
        self.nodes[node].kill();
        let client = self.client().await;
        // Twice the entries that a node keeps in memory at most.
        ledger.write(&client, 400, 32 << 10).await;
        for other in self.others(node) {
            until("the log to be purged", async || {
                ledger.write(&client, 8, 32 << 10).await;
                self.nodes[other].counter("log_purges").await >= 2
            })
            .await;
        }
    }

    /// `cluster verify`, repeated while an election keeps it from comparing some replica.
    pub async fn verify(&mut self) -> Output {
        until_some("`cluster verify` to compare every replica", async || {
            self.converge().await;
            Some(self.command(&["cluster", "verify", "--json"])).filter(|out| out.code != Some(3))
        })
        .await
    }

    pub async fn assert_identical(&mut self) {
        let verified = self.verify().await;
        assert!(
            verified.code == Some(0) && verified.json()["verdict"] == "identical",
            "{verified:?}"
        );
    }
}

impl Drop for Cluster {
    fn drop(&mut self) {
        if !std::thread::panicking() {
            return;
        }
        for (index, node) in self.nodes.iter().enumerate() {
            let log = node.log();
            let lines: Vec<_> = log.lines().collect();
            let tail = lines[lines.len().saturating_sub(PRINTED_LOG_LINES)..].join("\n");
            eprintln!("=== node {index} ({}) at {}\n{tail}", node.engine, node.address);
        }
        self.root.disable_cleanup(true);
        eprintln!("=== the logs and data directories are kept in {:?}", self.root.path());
    }
}
