//! Nodes start at new addresses, and a copy of one does not.

use std::fs;
use std::time::Instant;

use ringkeep_storage::EngineKind::Fjall;

use super::{await_health, give_peers};
use crate::harness::{Cluster, Counters, Ledger, Route, Spec, files, reserve_port, run, until};

#[test]
#[ignore = "run `tests/faults healing`"]
fn one_node_and_then_all_start_at_new_addresses() {
    run(async {
        let mut cluster = Cluster::start(Spec { secure: true, ..Spec::standard(Fjall) }).await;
        let (client, mut ledger) = (cluster.client().await, Ledger::default());
        ledger.write(&client, 500, 100).await;
        let counters =
            Counters::start(Route::Library(client.clone()), cluster.key_per_shard("n")).await;
        // The client was given only the addresses that are now left, one after another.
        let mut left = Vec::new();
        for node in 0..3 {
            cluster.nodes[node].kill();
            let began = Instant::now();
            left.push(cluster.nodes[node].relocate(reserve_port()));
            cluster.nodes[node].start();
            await_health(&mut cluster).await;
            println!("one node at a new address: healthy after {:.1?}", began.elapsed());
            let knows = async || client.wire().cluster_map().members == cluster.map.members;
            until("the client to follow", knows).await;
        }
        counters.stop().await;

        cluster.kill_all();
        let began = Instant::now();
        // Two take addresses that others had.
        let first = cluster.nodes[0].relocate(reserve_port());
        let second = cluster.nodes[1].relocate(first);
        left.push(cluster.nodes[2].relocate(second));
        give_peers(&mut cluster);
        cluster.start_stopped();
        await_health(&mut cluster).await;
        ledger.write(&cluster.client().await, 100, 100).await;
        println!("all at new addresses: serving after {:.1?}", began.elapsed());
        ledger.check(&cluster.client().await).await;
    });
}

#[test]
#[ignore = "run `tests/faults healing`"]
fn a_copy_of_a_directory_is_refused_while_the_original_runs() {
    run(async {
        let mut cluster = Cluster::start(Spec::standard(Fjall)).await;
        cluster.nodes[0].terminate().await;
        let original = cluster.nodes[0].dir.clone();
        files::copy(&original, &cluster.add_node().await.dir);
        cluster.nodes[0].start();
        cluster.nodes[3].try_start().unwrap_err().assert_says("is a copy");

        let manifest = cluster.nodes[3].dir.join("log/manifest");
        let sound = fs::read(&manifest).unwrap();
        fs::write(&manifest, "?").unwrap();
        cluster.nodes[3].try_start().unwrap_err().assert_says("is a copy");
        fs::write(&manifest, sound).unwrap();

        // Nor can it run at the address that the original has left.
        cluster.nodes[0].kill();
        let left = cluster.nodes[0].relocate(reserve_port());
        cluster.nodes[0].start();
        let mut copy = cluster.nodes.pop().unwrap();
        await_health(&mut cluster).await;
        copy.relocate(left);
        copy.start();
        copy.exit().await.assert_says("is a copy");
        let map = cluster.map.clone();
        await_health(&mut cluster).await;
        assert_eq!(cluster.map, map);
    });
}
