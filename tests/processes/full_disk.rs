//! A node with a full disk stops with a clear error, and starts again as it is once there is room.

use ringkeep_storage::EngineKind;

use crate::harness::{Cluster, Ledger, Link, MIB, Spec, Writers, files, until};

on_each_engine!(during_an_append);
async fn during_an_append(engine: EngineKind) {
    let mut cluster = Cluster::start(Spec::small(engine)).await;
    let (client, ledger) = (cluster.client().await, Ledger::default());
    // The log reaches this odd offset before the first checkpoint, in the middle of a write.
    cluster.nodes[0].fill_disk(300_001);
    let writers = Writers::start(&ledger, &client, 4 << 10);
    cluster.nodes[0].exit().await.assert_disk_full();
    writers.advance(400).await;
    cluster.nodes[0].start();
    writers.advance(100).await;

    fill_all(&mut cluster).await;
    cluster.start_stopped();
    writers.advance(100).await;
    writers.stop().await;
    ledger.check(&client).await;
    cluster.assert_identical().await;
}

on_each_engine!(during_a_snapshot);
async fn during_a_snapshot(engine: EngineKind) {
    let mut cluster = Cluster::start(Spec { shards: 1, ..Spec::small(engine) }).await;
    let (client, mut ledger) = (cluster.client().await, Ledger::default());
    cluster.leave_behind(0, &mut ledger).await;

    start_receiving(&mut cluster).await;
    cluster.nodes[0].fill_disk(0);
    cluster.network.heal();
    cluster.nodes[0].exit().await.assert_disk_full();

    start_receiving(&mut cluster).await;
    let writers = Writers::start(&ledger, &client, 100);
    fill_all(&mut cluster).await;
    // The meta group's small snapshot may have got through.
    let is_installed =
        |cluster: &Cluster| cluster.nodes[0].log().contains("installed a snapshot group=0 ");
    assert!(!is_installed(&cluster), "the disk filled too late");

    cluster.start_stopped();
    writers.advance(20).await;
    writers.stop().await;
    cluster.assert_identical().await;
    assert!(cluster.nodes[0].counter("snapshots_installed").await > 0);
    until("the log to tell of the shard's snapshot", async || is_installed(&cluster)).await;
    ledger.check(&client).await;
}

/// Starts node 0, lets it have the first chunks of its snapshot, and holds back the rest.
async fn start_receiving(cluster: &mut Cluster) {
    cluster.set_inbound(0, Link::Slow { bytes_per_s: 2 * MIB });
    let before = cluster.inbound_bytes(0);
    cluster.nodes[0].start();
    until("a snapshot to be under way", async || {
        let spooled = cluster.nodes.iter().any(|n| !files::list(&n.dir.join("spool")).is_empty());
        spooled && cluster.inbound_bytes(0) > before + 5 * MIB / 2
    })
    .await;
    cluster.set_inbound(0, Link::Slow { bytes_per_s: MIB / 16 });
}

/// Fills every disk while clients write. Once two nodes have stopped the third may have nothing
/// to write, and then it is killed.
async fn fill_all(cluster: &mut Cluster) {
    cluster.nodes.iter().for_each(|node| node.fill_disk(0));
    cluster.network.heal();
    until("a majority to stop", async || {
        let exits = cluster.nodes.iter_mut().filter_map(|node| node.try_exit());
        exits.for_each(|exit| exit.assert_disk_full());
        cluster.nodes.iter().filter(|node| node.is_started()).count() <= 1
    })
    .await;
    let exits = cluster.nodes.iter_mut().filter_map(|node| node.stop());
    exits.for_each(|exit| exit.assert_disk_full());
}
