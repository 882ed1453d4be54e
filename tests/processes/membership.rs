//! Each node holds its own share of its own cluster, and nothing else.

use std::collections::BTreeMap;

use ringkeep_client::{Client, ErrorCode};
use ringkeep_proto::META_GROUP;
use ringkeep_proto::slot::shard_of;
use ringkeep_storage::EngineKind::Fjall;

use crate::harness::{Cluster, Ledger, PATIENCE, Spec, ringkeep, run, until, until_some};

#[test]
fn five_nodes_share_replicas_and_leaders() {
    run(async {
        let spec = Spec { engines: vec![Fjall; 5], ..Spec::standard(Fjall) };
        let mut cluster = Cluster::start(spec).await;
        let (client, mut ledger) = (cluster.client().await, Ledger::default());
        ledger.write(&client, 2_000, 100).await;
        let mut keys_of_shard = [0; 16];
        for (key, _) in ledger.acknowledged() {
            keys_of_shard[shard_of(key.as_bytes(), 16) as usize] += 1;
        }

        cluster.converge().await;
        let mut copies = [0; 16];
        for node in 0..5 {
            let id = cluster.node_id(node);
            let placed = (0..).zip(&cluster.map.shards);
            let placed = placed.filter(|(_, at)| at.replicas.iter().any(|r| r.node_id == id));
            let share: BTreeMap<u32, u64> =
                placed.map(|(shard, _)| (shard, keys_of_shard[shard as usize])).collect();
            let replicas = cluster.nodes[node].status().await.replicas;
            let held = replicas.iter().filter(|r| r.group != META_GROUP).map(|r| (r.group, r.keys));
            assert_eq!(held.collect::<BTreeMap<_, _>>(), share, "node {node}");
            assert!(matches!(share.len(), 9 | 10), "node {node} has {} of 48", share.len());
            share.keys().for_each(|&shard| copies[shard as usize] += 1);
        }
        assert_eq!(copies, [3; 16]);

        // A node that was away gets its leaders back.
        cluster.nodes[0].kill();
        ledger.check(&client).await;
        cluster.nodes[0].start();
        until("each node to lead 3 or 4 of the 16 shards", async || {
            let mut led = [0; 5];
            cluster.leaders().await.range(..16).for_each(|(_, (node, _))| led[*node] += 1);
            led.iter().all(|shards| matches!(shards, 3 | 4))
        })
        .await;
        cluster.assert_identical().await;
    });
}

#[test]
fn a_stranger_at_a_members_address_changes_neither_cluster() {
    run(async {
        let mut cluster = Cluster::start(Spec::small(Fjall)).await;
        let (client, mut ledger) = (cluster.client().await, Ledger::default());
        ledger.write(&client, 100, 100).await;

        cluster.nodes[2].kill();
        let strangers_dir = cluster.scratch("stranger");
        let members_dir = std::mem::replace(&mut cluster.nodes[2].dir, strangers_dir);
        cluster.nodes[2].start();
        let address = cluster.nodes[2].address.clone();
        ringkeep(&["cluster", "init", &address, "--shards", "4", "--replicas", "1"]).succeeded();
        let connect = async || Client::builder().timeout(PATIENCE).connect([&address]).await.ok();
        let stranger = until_some("the stranger to answer", connect).await;
        let strangers_map = stranger.wire().cluster_map();
        stranger.put("theirs", "value").await.unwrap();

        // This client still takes the address for a member's, as the members do.
        ledger.write(&client, 200, 100).await;
        let member = cluster.nodes[0].address.clone();
        until("a peer to report the stranger", async || {
            let names_it = |line: &str| line.contains(&address) && line.contains("of cluster");
            cluster.nodes[..2].iter().any(|node| node.log().lines().any(names_it))
        })
        .await;
        until("`cluster status` to report the stranger", async || {
            let status = ringkeep(&["cluster", "status", "--json", "--endpoints", &member]);
            status.stdout.contains(r#""other_cluster""#)
        })
        .await;
        until("a new client to report the stranger", async || {
            let connected = Client::connect([&member, &address]).await;
            connected.is_err_and(|error| error.code() == ErrorCode::WrongCluster)
        })
        .await;

        let theirs = stranger.scan("").items().into_vec().await.unwrap();
        assert_eq!(theirs.iter().map(|item| &item.key[..]).collect::<Vec<_>>(), [b"theirs"]);
        let again = until_some("the stranger to answer", connect).await;
        assert_eq!(again.wire().cluster_map(), strangers_map);

        cluster.nodes[2].kill();
        cluster.nodes[2].dir = members_dir;
        cluster.nodes[2].start();
        cluster.assert_identical().await;
        ledger.check(&client).await;
        assert!(client.get("theirs").await.unwrap().is_none());
        assert_eq!(cluster.client().await.wire().cluster_map(), cluster.map);
    });
}
