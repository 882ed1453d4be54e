//! Nodes come, go and restart, and callers notice nothing.

use std::fs;

use futures_util::future::try_join_all;
use ringkeep_client::Client;
use ringkeep_storage::EngineKind::{Fjall, Sled};
use rustix::process::Signal;

use crate::harness::{Cluster, Counters, Ledger, Route, Spec, run, until};

async fn count_on(cluster: &Cluster, client: &Client) -> Counters {
    Counters::start(Route::Library(client.clone()), cluster.key_per_shard("counter")).await
}

fn replicas_on(cluster: &Cluster, node: usize) -> usize {
    let id = cluster.node_id(node);
    cluster.map.shards.iter().flat_map(|at| &at.replicas).filter(|r| r.node_id == id).count()
}

#[test]
fn a_client_follows_the_cluster_onto_three_other_nodes() {
    run(async {
        let spec = Spec { engines: vec![Fjall, Sled, Fjall], ..Spec::standard(Fjall) };
        let mut cluster = Cluster::start(spec).await;
        let (client, idle) = (cluster.client().await, cluster.client().await);
        let (old, mut ledger) = (cluster.endpoints(), Ledger::default());
        ledger.write(&client, 2_000, 100).await;
        let counters = count_on(&cluster, &client).await;
        let lock = client.lock("held").await.unwrap();
        let mut watch = client.watch("watched").await.unwrap();
        let new =
            [cluster.start_node().await, cluster.start_node().await, cluster.start_node().await];
        let (new, before) = (new.join(","), cluster.map.clone());

        let plan = cluster.change(&["add", &new, "--dry-run", "--json"]).await.json();
        assert_eq!((&plan["plan"]["replicas_to_copy"], &cluster.map), (&24.into(), &before));
        cluster.change(&["add", &new]).await;
        assert!((0..6).all(|node| replicas_on(&cluster, node) == 8));
        cluster.change(&["remove", &old]).await;
        for node in &mut cluster.nodes[..3] {
            let is_empty = async || node.status().await.replicas.is_empty();
            until("a removed node to drop its replicas", is_empty).await;
            node.kill();
        }

        let settled = cluster.map.clone();
        cluster.change(&["add", &new]).await;
        cluster.change(&["remove", &old]).await;
        assert_eq!(cluster.map, settled, "repeating the commands changed the cluster");
        counters.stop().await;
        ledger.check(&idle).await;
        idle.put("watched", "still").await.unwrap();
        assert_eq!(watch.next().await.unwrap().value.unwrap(), "still");
        client.put("held", "fenced").fence(&lock).await.unwrap();
        cluster.assert_identical().await;
    });
}

#[test]
fn a_wiped_node_replaces_itself_and_an_unsafe_removal_is_refused() {
    run(async {
        let mut cluster = Cluster::start(Spec::small(Fjall)).await;
        let (client, mut ledger) = (cluster.client().await, Ledger::default());
        ledger.write(&client, 500, 100).await;
        let [first, wiped] = [0, 2].map(|node| cluster.nodes[node].address.clone());
        cluster.command(&["cluster", "remove", &first]).assert_failed(3, "need 3 nodes");

        cluster.nodes[2].kill();
        fs::remove_dir_all(&cluster.nodes[2].dir).unwrap();
        cluster.nodes[2].start();
        cluster.leaders().await;
        let report = cluster.report();
        assert_eq!(report["tolerates"]["nodes"], 0, "{report}");
        assert!(report["next_steps"][0].as_str().unwrap().contains(&format!("add {wiped}")));
        let old_id = cluster.node_id(2);
        cluster.change(&["add", &wiped]).await;
        assert_ne!(cluster.node_id(2), old_id);

        // Only the replacement and one other are left to serve.
        cluster.assert_identical().await;
        let fourth = cluster.start_node().await;
        cluster.change(&["add", &fourth]).await;
        cluster.nodes[0].kill();
        ledger.check(&client).await;
        cluster.command(&["cluster", "remove", &wiped, "--json"]).assert_failed(3, "unsafe_change");
        cluster.change(&["remove", &first]).await;
        assert_eq!(cluster.map.members.len(), 3);
        ledger.check(&client).await;
    });
}

#[test]
#[ignore = "takes long; run tests/faults lengthy"]
fn lengthy_a_dead_nodes_replicas_are_rebuilt_and_return_with_it() {
    run(async {
        let spec = Spec { engines: vec![Fjall; 4], ..Spec::small(Fjall) };
        let mut cluster = Cluster::start(spec).await;
        let (client, mut ledger) = (cluster.client().await, Ledger::default());
        ledger.write(&client, 500, 100).await;
        cluster.nodes[3].kill();
        cluster.change(&["set", "--rebuild-after", "2s"]).await;
        cluster.change(&["wait"]).await;
        assert_eq!(replicas_on(&cluster, 3), 0);

        cluster.change(&["set", "--rebuild-after", "never"]).await;
        cluster.nodes[3].start();
        until("the node to have its share again", async || {
            cluster.change(&["wait"]).await;
            replicas_on(&cluster, 3) == 3
        })
        .await;
        ledger.check(&client).await;
        cluster.assert_identical().await;
    });
}

#[test]
fn one_copy_becomes_three_and_weights_shift_the_shares() {
    run(async {
        let mut cluster = Cluster::start(Spec { shards: 8, ..Spec::single(Fjall) }).await;
        let (client, mut ledger) = (cluster.client().await, Ledger::default());
        ledger.write(&client, 500, 100).await;
        let counters = count_on(&cluster, &client).await;
        let (second, third) = (cluster.start_node().await, cluster.start_node().await);
        cluster.change(&["add", &second, &third]).await;
        cluster.change(&["set", "--replicas", "3"]).await;
        assert_eq!([0, 1, 2].map(|node| replicas_on(&cluster, node)), [8; 3]);
        cluster.assert_identical().await;

        cluster.change(&["set", "--replicas", "1", "--weight", &format!("{third}=6")]).await;
        assert_eq!([0, 1, 2].map(|node| replicas_on(&cluster, node)), [1, 1, 6]);
        counters.stop().await;
        ledger.check(&client).await;
    });
}

#[test]
fn a_move_outlives_its_command_its_destination_and_its_source() {
    run(async {
        let spec = Spec { flags: &["--move-rate", "1MiB"], ..Spec::small(Fjall) };
        let mut cluster = Cluster::start(spec).await;
        let (client, mut ledger) = (cluster.client().await, Ledger::default());
        // More than the log in memory holds, so that the replicas move as snapshots.
        ledger.write(&client, 400, 32 << 10).await;
        let new = cluster.start_node().await;
        let add = cluster.spawn(&["cluster", "add", &new]);
        until("the copying to begin", async || cluster.inbound_bytes(3) > 256 << 10).await;
        add.signal(Signal::KILL);
        cluster.nodes[3].kill();
        cluster.nodes[3].start();
        let so_far = cluster.inbound_bytes(3);
        until("the copying to resume", async || cluster.inbound_bytes(3) > so_far + (256 << 10))
            .await;
        cluster.kill_all();
        cluster.nodes[3].flags.clear();
        cluster.start_stopped();

        cluster.change(&["add", &new]).await;
        assert_eq!(replicas_on(&cluster, 3), 3);
        assert!(cluster.nodes[3].counter("snapshots_installed").await > 0);
        ledger.check(&client).await;
        cluster.assert_identical().await;
    });
}

#[test]
fn a_rolling_restart_hands_the_shards_over_and_fails_no_call() {
    run(async {
        let mut cluster = Cluster::start(Spec::small(Fjall)).await;
        let counters = count_on(&cluster, &cluster.client().await).await;
        let mut handovers = 0;
        for node in 0..3 {
            cluster.settle_leaders().await;
            cluster.nodes[node].terminate().await;
            handovers += u32::from(!cluster.nodes[node].log().contains("no replica was ready"));
            cluster.nodes[node].start();
            cluster.change(&["wait"]).await;
        }
        counters.stop().await;
        assert!(handovers > 0, "every node stopped with shards in its hands");
    });
}

#[test]
#[ignore = "takes long; run tests/faults lengthy"]
fn lengthy_a_scan_sees_each_key_once_while_shards_fail_over_and_move() {
    const KEYS: usize = 100_000;
    run(async {
        let mut cluster = Cluster::start(Spec::standard(Fjall)).await;
        let client = cluster.client().await;
        let key = |n| format!("stable/{n:06}");
        for first in (0..KEYS).step_by(2_000) {
            let puts = (first..first + 2_000).map(|n| client.put(key(n), "v").into_future());
            try_join_all(puts).await.unwrap();
        }
        let (old, new) = (cluster.nodes[0].address.clone(), cluster.start_node().await);

        let mut items = client.scan("stable/").page_size(500).items();
        for n in 0..KEYS {
            match n {
                10_000 => drop(cluster.change(&["add", &new, "--no-wait"]).await),
                20_000 => cluster.nodes[1].kill(),
                40_000 => cluster.nodes[1].start(),
                50_000 => drop(cluster.change(&["wait"]).await),
                60_000 => drop(cluster.change(&["remove", &old, "--no-wait"]).await),
                80_000 => drop(cluster.change(&["wait"]).await),
                90_000 => cluster.nodes[0].kill(),
                _ => {}
            }
            assert_eq!(items.try_next().await.unwrap().unwrap().key, key(n));
        }
        assert!(items.try_next().await.unwrap().is_none());
    });
}
