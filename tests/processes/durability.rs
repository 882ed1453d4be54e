//! Acknowledged writes outlive `kill -9`, and only a majority acknowledges.

use std::time::Duration;

use futures_util::future::join_all;
use ringkeep_storage::EngineKind::{self, Fjall, Sled};

use crate::harness::{Cluster, Ledger, Link, Source, Spec, Writers, run, until};
use crate::released::contents;

on_each_engine!(acknowledged_writes_survive_kills);
async fn acknowledged_writes_survive_kills(engine: EngineKind) {
    let mut cluster = Cluster::start(Spec::small(engine)).await;
    let (client, ledger) = (cluster.client().await, Ledger::default());
    // Large enough that some writes are in the engine at each kill, and some only in the log.
    let writers = Writers::start(&ledger, &client, 4 << 10);
    writers.advance(400).await;

    let leader = cluster.leaders().await[&0].0;
    cluster.nodes[leader].kill();
    writers.advance(200).await;
    cluster.start_stopped();
    writers.advance(200).await;

    // The two that come back first must have everything between them.
    cluster.kill_all();
    cluster.nodes[leader].start();
    cluster.nodes[(leader + 1) % 3].start();
    writers.advance(100).await;
    writers.stop().await;
    ledger.check(&client).await;

    cluster.start_stopped();
    cluster.assert_identical().await;
}

on_each_engine!(a_node_that_missed_a_purged_log_catches_up);
async fn a_node_that_missed_a_purged_log_catches_up(engine: EngineKind) {
    catch_up_by_snapshot(Spec::small(engine)).await;
}

#[test]
fn a_snapshot_passes_between_engines() {
    run(async {
        for engines in [vec![Sled, Fjall, Fjall], vec![Fjall, Sled, Sled]] {
            catch_up_by_snapshot(Spec { engines, ..Spec::small(Fjall) }).await;
        }
    });
}

#[test]
fn every_redis_kind_passes_through_a_snapshot() {
    run(async {
        let mut cluster = Cluster::start(Spec { shards: 1, ..Spec::small(Fjall) }).await;
        contents::write_level_2(&cluster);
        // A snapshot replaces all that the node had.
        cluster.leave_behind(2, &mut Ledger::default()).await;
        cluster.nodes[2].start();
        cluster.assert_identical().await;
        assert!(cluster.nodes[2].log().contains("installed a snapshot group=0 "));
        contents::check_level_2(&cluster);
    });
}

async fn catch_up_by_snapshot(spec: Spec) {
    let mut cluster = Cluster::start(spec).await;
    let (client, mut ledger) = (cluster.client().await, Ledger::default());
    client.put("deleted meanwhile", "old").await.unwrap();
    cluster.converge().await;
    cluster.isolate(0);
    client.delete("deleted meanwhile").await.unwrap();
    cluster.leave_behind(0, &mut ledger).await;

    cluster.network.heal();
    cluster.nodes[0].start();
    cluster.converge().await;
    let status = cluster.nodes[0].status().await;
    assert_eq!(status.engine, cluster.nodes[0].engine.to_string());
    assert!(status.counters.get("snapshots_installed") > Some(&0), "{:?}", status.counters);

    // What it installed is durable too.
    cluster.nodes[0].kill();
    cluster.nodes[0].start();
    cluster.assert_identical().await;
    ledger.check(&client).await;
    assert!(client.get("deleted meanwhile").await.unwrap().is_none());
}

#[test]
fn a_minority_acknowledges_nothing_and_says_why() {
    run(async {
        let mut cluster = Cluster::start(Spec::small(Fjall)).await;
        let (client, mut ledger) = (cluster.client().await, Ledger::default());
        ledger.write(&client, 100, 100).await;
        let hasty = client.with_timeout(Duration::from_secs(1));
        let assert_no_writes = async || {
            let results = join_all((0..32).map(|_| ledger.try_write(&hasty, 100))).await;
            assert!(results.iter().all(Result::is_err), "a minority acknowledged a write");
        };

        // The clients are on the side of a node that believes that it leads.
        let leader = cluster.leaders().await[&0].0;
        cluster.isolate(leader);
        for other in cluster.others(leader) {
            cluster.network.set(Source::Clients, other, Link::Cut);
        }
        assert_no_writes().await;

        cluster.others(leader).for_each(|other| cluster.nodes[other].kill());
        cluster.network.heal();
        assert_no_writes().await;
        for command in [&["put", "key", "value"][..], &["get", "ledger/0"]] {
            until("an error that names the lost majority", async || {
                let output = cluster.command(&[command, &["--timeout", "500ms"]].concat());
                assert_eq!((output.code, output.stdout.as_str()), (Some(3), ""), "{output:?}");
                output.stderr.contains("majority") && output.stderr.contains("cluster status")
            })
            .await;
        }

        cluster.start_stopped();
        ledger.write(&client, 100, 100).await;
        ledger.check(&client).await;
        cluster.assert_identical().await;
    });
}
