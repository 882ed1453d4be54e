//! Values of the largest size are written over slow links while a replica takes a snapshot.

use std::time::Instant;

use ringkeep_proto::limits::MAX_VALUE_BYTES;
use ringkeep_storage::EngineKind::{self, Fjall};

use crate::harness::{
    Cluster, Counters, Ledger, Link, MIB, Route, Spec, files, run, settings, until,
};

struct Scale {
    memory: &'static str,
    /// Written while the replica is down: more than the others keep of their logs.
    missed_mib: usize,
    largest_values: usize,
    link_bytes_per_s: u64,
}

#[test]
fn largest_values_during_a_snapshot() {
    let scale =
        Scale { memory: "16MiB", missed_mib: 16, largest_values: 2, link_bytes_per_s: 12 * MIB };
    run(async {
        write_during_snapshot(Fjall, scale).await;
    });
}

/// One value takes 2 s on this link, which is longer than any election timeout.
#[test]
#[ignore = "depends on timing; run `tests/faults scenarios`"]
fn at_full_size() {
    for engine in settings::engines(&[Fjall]) {
        let scale = Scale {
            memory: "256MiB",
            missed_mib: 128,
            largest_values: 8,
            link_bytes_per_s: 4 * MIB,
        };
        run(async { assert_eq!(write_during_snapshot(engine, scale).await, 0, "elections") });
    }
}

/// Returns the number of elections from the start of the snapshot until the replica caught up.
async fn write_during_snapshot(engine: EngineKind, scale: Scale) -> u64 {
    let spec = Spec { shards: 1, memory: Some(scale.memory), ..Spec::small(engine) };
    let mut cluster = Cluster::start(spec).await;
    let (client, mut ledger) = (cluster.client().await, Ledger::default());
    // No group prefers this node, so its return gives no cause for a handover.
    let is_preferred = |id| cluster.map.groups().any(|(_, at)| at.replicas[0].node_id == id);
    let laggard = (0..3).find(|&node| !is_preferred(cluster.node_id(node))).unwrap();
    cluster.nodes[laggard].kill();
    ledger.write(&client, scale.missed_mib * 16, 64 << 10).await;
    cluster.settle_leaders().await;

    let link = Link::Slow { bytes_per_s: scale.link_bytes_per_s };
    (0..3).for_each(|node| cluster.set_inbound(node, link));
    let (began, terms) = (Instant::now(), cluster.sum_of_terms().await);
    let traffic = Route::Library(cluster.client().await);
    let traffic = Counters::start(traffic, cluster.key_per_shard("counter/")).await;
    cluster.nodes[laggard].start();
    until("a snapshot to be under way", async || {
        cluster.nodes.iter().any(|node| !files::list(&node.dir.join("spool")).is_empty())
            || cluster.nodes[laggard].counter("snapshots_installed").await > 0
    })
    .await;
    ledger.write(&client, scale.largest_values, MAX_VALUE_BYTES).await;
    let written_after = began.elapsed();
    cluster.converge().await;

    let (caught_up_after, elections) = (began.elapsed(), cluster.sum_of_terms().await - terms);
    let traffic = traffic.stop().await;
    let snapshots = cluster.nodes[laggard].counter("snapshots_installed").await;
    assert!(snapshots > 0, "the replica caught up without a snapshot");
    cluster.network.heal();
    cluster.assert_identical().await;
    ledger.check(&client).await;
    println!(
        "{engine}: at {} MiB/s, {} values of 8 MiB took {written_after:.1?}; a replica {} MiB \
         behind caught up in {caught_up_after:.1?} with {snapshots} snapshots; {elections} \
         elections; {} other writes, longest pause {:.1?}",
        scale.link_bytes_per_s / MIB,
        scale.largest_values,
        scale.missed_mib,
        traffic.increments,
        traffic.longest_pause
    );
    elections
}
