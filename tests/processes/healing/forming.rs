//! `--peers` forms one cluster of empty nodes, and never a second.

use std::fs;

use ringkeep_storage::EngineKind::Fjall;

use super::{await_health, await_log, formed, give_peers};
use crate::harness::{Cluster, Ledger, Spec, run};

#[test]
#[ignore = "run `tests/faults healing`"]
fn peers_form_a_cluster_and_a_wiped_one_takes_its_own_place() {
    run(async {
        let spec = Spec { secure: true, flags: &["--shards", "5"], ..Spec::small(Fjall) };
        let (mut cluster, mut ledger) = (formed(spec).await, Ledger::default());
        ledger.write(&cluster.client().await, 500, 100).await;
        let before = cluster.map.clone();
        assert_eq!(before.shard_count(), 5);

        cluster.nodes[0].kill();
        fs::remove_dir_all(&cluster.nodes[0].dir).unwrap();
        cluster.nodes[0].start();
        await_log(&cluster.nodes[0], "takes the place").await;
        await_health(&mut cluster).await;
        assert_eq!(cluster.map.cluster_id, before.cluster_id);
        assert!(before.member(cluster.node_id(0)).is_none());
        cluster.assert_identical().await;
        ledger.check(&cluster.client().await).await;
    });
}

#[test]
#[ignore = "run `tests/faults healing`"]
fn two_wiped_nodes_of_three_form_nothing_and_say_what_to_do() {
    run(async {
        let (mut cluster, mut ledger) = (formed(Spec::small(Fjall)).await, Ledger::default());
        ledger.write(&cluster.client().await, 500, 100).await;
        cluster.converge().await;
        cluster.kill_all();
        for node in &mut cluster.nodes[..2] {
            fs::remove_dir_all(&node.dir).unwrap();
            node.start();
        }
        await_log(&cluster.nodes[0], &format!("waiting for {}", cluster.nodes[2].address)).await;
        cluster.nodes[2].start();
        for node in &cluster.nodes[..2] {
            await_log(node, "see `ringkeep cluster recover --help`").await;
            assert_eq!(node.status().await.cluster_id, 0);
        }

        cluster.kill_all();
        let (file, dir) = (cluster.path("salvage"), cluster.nodes[2].dir.display().to_string());
        cluster.command(&["cluster", "recover", &file, "--from-dir", &dir]).succeeded();
        let new = Cluster::start(Spec::single(Fjall)).await;
        new.command(&["restore", &file]).succeeded();
        ledger.check(&new.client().await).await;
    });
}

#[test]
#[ignore = "run `tests/faults healing`"]
fn peers_that_disagree_or_are_in_another_cluster_change_nothing() {
    run(async {
        let mut cluster = Cluster::unstarted(Spec::small(Fjall)).await;
        give_peers(&mut cluster);
        let two = cluster.addresses()[1..].join(",");
        cluster.nodes[2].flags.extend(["--peers".into(), two]);
        cluster.start_stopped();
        for node in &cluster.nodes {
            await_log(node, "the peer lists disagree").await;
            assert_eq!(node.status().await.cluster_id, 0);
        }

        let other = Cluster::start(Spec::single(Fjall)).await;
        cluster.nodes[2].kill();
        let with_stranger = format!("{},{}", cluster.nodes[2].address, other.endpoints());
        *cluster.nodes[2].flags.last_mut().unwrap() = with_stranger;
        cluster.nodes[2].start();
        await_log(&cluster.nodes[2], "which has no member at").await;
        assert_eq!(other.client().await.wire().cluster_map(), other.map);

        cluster.nodes[2].kill();
        *cluster.nodes[2].flags.last_mut().unwrap() = cluster.endpoints();
        cluster.nodes[2].start();
        await_health(&mut cluster).await;
    });
}
