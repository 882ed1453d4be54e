//! Upgrades a cluster of the released version under load, as the runbook says. `tests/upgrade` builds
//! that version and runs this.

use std::fs;
use std::process::Command;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use ringkeep_client::{Client, ErrorCode};
use ringkeep_proto::FEATURE_LEVEL;
use ringkeep_proto::v1::{self, kv_client::KvClient};
use ringkeep_storage::EngineKind::{Fjall, Sled};
use serde_json::Value;
use tokio::task::JoinHandle;

use crate::harness::{
    BINARY, Cluster, Counters, Ledger, Output, Route, Spec, output_of, run, settings, until,
};
use crate::redis::Wire;
use crate::released::contents;

const HOLD: [&str; 2] = ["--feature-level", "1"];

/// Calls that must all succeed: through the library, and through one node's gRPC and Redis ports.
struct Traffic {
    unary: Counters,
    redis: JoinHandle<()>,
    stopping: Arc<AtomicBool>,
}

impl Traffic {
    async fn start(cluster: &Cluster, node: usize) -> Self {
        let prefix = format!("{}/", fastrand::u64(..));
        let keys = cluster.key_per_shard(&prefix);
        let (mut wire, stopping) =
            (Wire::connect(&cluster.nodes[node].resp_address()), Arc::new(AtomicBool::new(false)));
        let stop = stopping.clone();
        let redis = tokio::task::spawn_blocking(move || {
            for n in (1..).take_while(|_| !stop.load(Relaxed)) {
                wire.expect(&format!(
                    "INCR {prefix}count => :{n}
                     MULTI => +OK
                     INCR {{a}}{prefix} => +QUEUED
                     DECR {{b}}{prefix} => +QUEUED
                     EXEC => [:{n} :-{n}]
                     HSET {prefix}hash a 1 b 2 => :2
                     HDEL {prefix}hash a => :1"
                ));
                wire.expect(&format!("DEL {prefix}hash => :1"));
                wire.expect(&format!("SET {prefix}brief{n} 1 PX 50 => +OK"));
                std::thread::sleep(Duration::from_millis(10));
            }
        });
        Self {
            unary: Counters::start(Route::Unary(cluster.nodes[node].channel()), keys).await,
            redis,
            stopping,
        }
    }

    async fn stop(self) {
        self.stopping.store(true, Relaxed);
        self.redis.await.unwrap();
        assert!(self.unary.stop().await.increments > 0);
    }
}

struct Upgrade {
    cluster: Cluster,
    client: Client,
    ledger: Ledger,
    released: String,
    /// With the node that it goes through.
    traffic: (usize, Traffic),
}

impl Upgrade {
    /// SIGTERM. The clients of that one node go to another first, as behind a load balancer.
    async fn stop(&mut self, node: usize) {
        if self.traffic.0 == node {
            let other = (node + 1) % 3;
            let next = (other, Traffic::start(&self.cluster, other).await);
            std::mem::replace(&mut self.traffic, next).1.stop().await;
        }
        self.cluster.nodes[node].terminate().await;
    }

    async fn start(&mut self, node: usize, binary: &str, flags: &[&str]) {
        let node = &mut self.cluster.nodes[node];
        node.flags.retain(|flag| !HOLD.contains(&flag.as_str()));
        node.flags.extend(flags.iter().map(|&flag| flag.into()));
        node.binary = binary.into();
        node.start();
        self.cluster.command(&["cluster", "wait"]).succeeded();
    }

    async fn restart(&mut self, node: usize, binary: &str, flags: &[&str]) {
        self.stop(node).await;
        self.start(node, binary, flags).await;
        self.check().await;
    }

    /// The node comes back so far behind that it needs snapshots.
    async fn restart_by_snapshot(&mut self, node: usize, binary: &str) {
        self.stop(node).await;
        self.ledger.write(&self.client, 400, 32 << 10).await;
        self.start(node, binary, &[]).await;
        self.cluster.converge().await;
        assert!(self.cluster.nodes[node].counter("snapshots_installed").await > 0);
        self.check().await;
    }

    /// Every node leads something, each shard stores what the releases differ in, and all agree.
    async fn check(&mut self) {
        self.cluster.settle_leaders().await;
        for key in self.cluster.key_per_shard("text/") {
            self.client.put(key.clone(), "text").await.unwrap();
            // A client of its own, whose refusal stays in the retry table.
            let refusal = self.cluster.client().await.increment(key, 1).await.unwrap_err();
            assert_eq!(refusal.code(), ErrorCode::NotAnInteger);
        }
        self.cluster.assert_identical().await;
    }

    async fn use_new_feature(&self) -> Result<(), String> {
        let put = v1::PutRequest { cache_info: Some(Default::default()), ..Default::default() };
        let answer = KvClient::new(self.cluster.nodes[0].channel()).put(put).await;
        answer.map(drop).map_err(|status| status.message().into())
    }

    fn old_command(&self, args: &[&str]) -> Output {
        let endpoints = ["--endpoints", &self.cluster.endpoints()];
        output_of(Command::new(&self.released).env_clear().args(endpoints).args(args)).succeeded()
    }

    fn formats(&self) -> Vec<String> {
        let format = |identity: String| identity.lines().nth(1).unwrap().to_owned();
        let nodes = self.cluster.nodes.iter();
        nodes.map(|node| format(fs::read_to_string(node.dir.join("identity")).unwrap())).collect()
    }
}

#[test]
#[ignore = "needs the released binary; run tests/upgrade"]
fn from_the_released_version() {
    let old = std::env::var("RELEASED_BINARY").expect("tests/upgrade sets it");
    for engine in settings::engines(&[Fjall, Sled]) {
        run(async {
            let mut cluster =
                Cluster::unstarted(Spec { shards: 6, proxied: false, ..Spec::small(engine) }).await;
            cluster.nodes.iter_mut().for_each(|node| node.binary.clone_from(&old));
            cluster.init().await;
            contents::write_lasting(&cluster).await;
            let passing = contents::write_passing(&cluster).await;
            contents::write_last(&cluster).await;

            let client = cluster.client().await;
            let guard = client.lock("held throughout").await.unwrap();
            let mut watch = cluster.spawn(&["watch", "watched", "--json", "--timeout", "2m"]);
            assert!(watch.line().await.contains("watching"));
            let counters =
                Counters::start(Route::Library(client.clone()), cluster.key_per_shard("n/")).await;
            let watched =
                Counters::start(Route::Library(client.clone()), vec!["watched".into()]).await;
            let changes = tokio::spawn(async move {
                for count in 1.. {
                    let change: Value = serde_json::from_str(&watch.line().await).unwrap();
                    if change["value"] == "end" {
                        return count - 1;
                    }
                    assert_eq!(change["value"], count.to_string(), "{change}");
                }
                unreachable!()
            });
            let traffic = (0, Traffic::start(&cluster, 0).await);
            let (ledger, released) = (Ledger::default(), old.clone());
            let mut upgrade =
                Upgrade { cluster, client: client.clone(), ledger, released, traffic };

            // Two old nodes send snapshots to a new one, and two new nodes to one that has gone back.
            upgrade.restart_by_snapshot(0, BINARY).await;
            assert!(
                upgrade.use_new_feature().await.unwrap_err().contains("finish the upgrade first")
            );
            upgrade.restart(1, BINARY, &HOLD).await;
            upgrade.restart(2, BINARY, &[]).await;
            assert!(
                upgrade.cluster.report()["warnings"][0].as_str().unwrap().contains("held at 1")
            );
            upgrade.restart_by_snapshot(2, &old).await;
            upgrade.restart(2, BINARY, &[]).await;
            assert_eq!(upgrade.formats(), ["format = 1"; 3]);

            // The level rises, and a node dies at the first sign of its migration.
            upgrade.stop(1).await;
            let victim = 2 - upgrade.traffic.0;
            let dir = upgrade.cluster.nodes[victim].dir.clone();
            let identity = fs::read(dir.join("identity")).unwrap();
            let node = &mut upgrade.cluster.nodes[1];
            node.flags.retain(|flag| !HOLD.contains(&flag.as_str()));
            node.start();
            let began = std::time::Instant::now();
            while !dir.join("identity.next").exists()
                && fs::read(dir.join("identity")).unwrap() == identity
            {
                assert!(began.elapsed() < crate::harness::PATIENCE, "the level did not rise");
                std::thread::yield_now();
            }
            upgrade.cluster.nodes[victim].kill();
            upgrade.start(victim, BINARY, &[]).await;
            until("every directory to migrate", async || upgrade.formats() == ["format = 2"; 3])
                .await;
            assert_eq!(upgrade.cluster.report()["feature_level"], FEATURE_LEVEL);
            upgrade.use_new_feature().await.unwrap();
            upgrade.check().await;

            // There is no way back now, and trying harms nothing.
            upgrade.stop(0).await;
            upgrade.cluster.nodes[0].binary.clone_from(&old);
            upgrade.cluster.nodes[0].try_start().unwrap_err().assert_says("run a newer release");
            upgrade.start(0, BINARY, &[]).await;

            let backup = upgrade.cluster.path("backup");
            upgrade.old_command(&["put", "by the old command", "1", "--ttl", "1h"]);
            assert_eq!(upgrade.old_command(&["incr", "by the old command"]).stdout.trim(), "2");
            assert!(upgrade.old_command(&["scan", "by"]).stdout.contains("by the old command"));
            upgrade.old_command(&["lock", "another", "--", "/bin/true"]);
            upgrade.old_command(&["namespace", "list"]);
            upgrade.old_command(&["cluster", "set", "--rebuild-after", "1h"]);
            upgrade.old_command(&["cluster", "wait"]);
            upgrade.old_command(&["backup", &backup]);
            upgrade.cluster.command(&["backup", "--check", &backup]).succeeded();

            let Upgrade { mut cluster, ledger, traffic, .. } = upgrade;
            traffic.1.stop().await;
            assert!(counters.stop().await.increments > 0);
            let increments = watched.stop().await.increments;
            client.put("watched", "end").await.unwrap();
            assert_eq!(changes.await.unwrap(), increments);
            client.put("fenced", "still held").fence(&guard).await.unwrap();
            assert!(client.get("ephemeral").await.unwrap().is_some());
            drop(passing);
            contents::check_lasting(&cluster).await;
            contents::check_passing(&cluster).await;
            ledger.check(&client).await;
            cluster.assert_identical().await;
            println!("{engine}: upgraded, with {increments} increments of the watched counter");
        });
    }
}
