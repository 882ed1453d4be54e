//! Disks that really fill. A cache evicts, a store is refused, and no node stops unless another
//! program takes the last of its disk.

use std::collections::BTreeSet;
use std::sync::Mutex;
use std::time::{Duration, Instant};

use futures_util::{StreamExt, stream};
use ringkeep_client::{Client, DEFAULT_TIMEOUT, ErrorCode};
use ringkeep_storage::EngineKind::{self, Fjall, Sled};

use crate::harness::{
    Cluster, Ledger, Node, Spec, Volume, Writers, files, http_get, noise, run, settings, until,
};
use crate::redis::Wire;

const MB: u64 = 1_000_000;
const CALLERS: usize = 16;

async fn start(spec: Spec, disk_bytes: u64) -> (Cluster, Vec<Volume>) {
    let mut cluster = Cluster::unstarted(spec).await;
    let mount = |node| Volume::mount(&cluster.scratch(&format!("disk-{node}")), disk_bytes);
    let volumes = Vec::from_iter((0..3).map(mount));
    for (node, volume) in cluster.nodes.iter_mut().zip(&volumes) {
        node.dir = volume.path.join("data");
    }
    cluster.init().await;
    (cluster, volumes)
}

/// Returns the keys whose writes were refused for a disk. Any other failure ends the test.
async fn write(client: &Client, total_bytes: u64, value_bytes: usize) -> BTreeSet<u64> {
    let (client, refused) = (client.with_timeout(DEFAULT_TIMEOUT), Mutex::new(BTreeSet::new()));
    let put = async |number: u64| {
        let put = client.put(format!("{number}"), noise(number, value_bytes));
        if let Err(error) = put.ttl(Duration::from_secs(3_600)).await {
            let names_disk = error.to_string().contains("the disk of 127.0.0.1:");
            assert!(error.code() == ErrorCode::NamespaceFull && names_disk, "{error}");
            refused.lock().unwrap().insert(number);
        }
    };
    let callers = CALLERS.max((256 << 10) / value_bytes);
    stream::iter(0..total_bytes / value_bytes as u64).for_each_concurrent(callers, put).await;
    refused.into_inner().unwrap()
}

/// Returns how long after the flush a write worked again.
async fn overfill(
    engine: EngineKind,
    [disk_bytes, total_bytes]: [u64; 2],
    value_bytes: usize,
) -> Duration {
    let (mut cluster, _volumes) = start(Spec::standard(engine), disk_bytes).await;
    let (client, mut ledger, began) = (cluster.client().await, Ledger::default(), Instant::now());
    ledger.write(&client, 1_000, 1 << 10).await;
    let cache = client.with_namespace("cache");
    assert_eq!(write(&cache, total_bytes, value_bytes).await, BTreeSet::new());
    let disk = cluster.nodes[0].status().await.disk.unwrap();
    assert!(disk.cache_bytes > disk.cache_limit_bytes / 2 && !disk.full, "{disk:?}");
    println!(
        "{engine}, {value_bytes}-byte values: the cache took {:.0?}; {disk:?}",
        began.elapsed()
    );

    let store = client.with_namespace("bulk");
    let refused = write(&store, total_bytes, value_bytes).await;
    assert!(!refused.is_empty());
    let status = cluster.command(&["cluster", "status", "--check"]);
    assert!(status.code == Some(1) && status.stdout.contains("is full"), "{status:?}");
    let full =
        cluster.report()["nodes"].as_array().unwrap().iter().any(|n| n["disk"]["full"] == true);
    assert!(full);
    let (_, metrics) =
        http_get(&cluster.nodes[0].dialer, &cluster.nodes[0].http_address(), "/metrics").await;
    assert!(metrics.contains("ringkeep_disk_store_limit_bytes "));
    Wire::connect(&cluster.nodes[0].resp_address()).expect("SET more data => -OOM the disk of...");

    // All else goes on.
    ledger.check(&client).await;
    // Even the first may be refused, if it waited for evictions while later ones took the room.
    let all = 0..total_bytes / value_bytes as u64;
    let stored = Vec::from_iter(all.filter(|number| !refused.contains(number)));
    for number in &stored {
        assert!(store.get(number.to_string()).await.unwrap().is_some(), "{number} is lost");
    }
    store.delete(stored[0].to_string()).await.unwrap();
    client.lock("lock").await.unwrap().release().await.unwrap();
    cache.put("still", "cached").await.unwrap();
    cluster.kill_all();
    cluster.start_stopped();
    ledger.check(&client).await;

    cluster.command(&["namespace", "flush", "bulk", "--timeout", "1m"]).succeeded();
    let flushed = Instant::now();
    until("writes to work", async || store.put("again", noise(0, value_bytes)).await.is_ok()).await;
    let took = flushed.elapsed();
    cluster.assert_identical().await;
    took
}

#[test]
#[ignore = "needs user namespaces; run tests/faults tools"]
fn with_tools_a_cache_evicts_and_a_store_is_refused() {
    run(async {
        overfill(Fjall, [200 * MB, 300 * MB], 500_000).await;
        overfill(Sled, [120 * MB, 200 * MB], 20_000).await;
    });
}

#[test]
#[ignore = "needs user namespaces; run tests/faults tools"]
fn with_tools_past_changes_take_little_of_a_small_disk() {
    run(async {
        let (cluster, _volumes) =
            start(Spec { memory: Some("2GiB"), ..Spec::standard(Fjall) }, 200 * MB).await;
        let client = cluster.client().await;
        for _ in 0..40 {
            assert_eq!(write(&client, 4 * MB, 10_000).await, BTreeSet::new());
        }
    });
}

/// fjall compresses such values in one compaction, and writes them out in full in the next.
#[test]
#[ignore = "needs user namespaces; run tests/faults tools"]
fn with_tools_values_that_compress_well_do_not_fill_a_disk() {
    run(async {
        let (mut cluster, _volumes) = start(Spec::standard(Fjall), 400 * MB).await;
        let client = cluster.client().await;
        let value = r#"{"status":"active","currency":"EUR"},"#.repeat(500);
        let fill = async |mut number: u64| loop {
            match client.put(number.to_string(), value.clone()).await {
                Ok(_) => number += 1,
                Err(error) if error.code() == ErrorCode::NamespaceFull => break number,
                Err(error) => panic!("{error}"),
            }
        };
        let fitting = fill(0).await;
        let first = fitting / 2;
        for number in 0..first {
            client.delete(number.to_string()).await.unwrap();
        }
        let table_bytes = |node: &Node| files::bytes(&node.dir.join("engine/keyspaces"));
        let compressed_bytes = first * value.len() as u64 / 4;
        let is_compressed = |node| table_bytes(node) < compressed_bytes;
        let compacted = until("a compaction", async || cluster.nodes.iter().all(is_compressed));
        // None comes if fjall happens to have merged the garbage away already.
        tokio::time::timeout(Duration::from_secs(30), compacted).await.ok();
        let end = fill(fitting).await;
        let kept = end - first;
        assert!((fitting * 3 / 4..fitting * 5 / 4).contains(&kept), "{fitting} keys, then {kept}");
        for number in first..end {
            assert!(client.get(number.to_string()).await.unwrap().is_some(), "{number} is lost");
        }
        cluster.assert_alive();
    });
}

/// The snapshot would fit beside the old replica, but a compaction of the two would not.
#[test]
#[ignore = "needs user namespaces; run tests/faults tools"]
fn with_tools_a_disk_that_is_outgrown_while_its_node_is_down_does_not_fill() {
    run(async {
        let spec = Spec { shards: 1, memory: Some("32MiB"), ..Spec::standard(Fjall) };
        let mut cluster = Cluster::unstarted(spec).await;
        let volume = Volume::mount(&cluster.scratch("disk"), 400 << 20);
        cluster.nodes[2].dir = volume.path.join("data");
        cluster.init().await;
        let client = cluster.client().await;
        assert_eq!(write(&client, 48 * MB, 16_000).await, BTreeSet::new());
        cluster.converge().await;
        cluster.nodes[2].kill();
        let grow = async || write(&client, 120 * MB, 16_000).await.is_empty();
        until("the others to outgrow it", grow).await;

        cluster.nodes[1].kill();
        cluster.nodes[2].start();
        let has_refused = async || cluster.nodes[2].log().contains("no room for a snapshot");
        until("it to refuse the snapshot", has_refused).await;
        let says_so = async || cluster.report()["health"] == "unavailable";
        until("status to say that the shard is down", says_so).await;

        cluster.nodes[1].start();
        for number in 0..120 * MB / 16_000 {
            assert!(client.get(number.to_string()).await.unwrap().is_some(), "{number} is lost");
        }
        cluster.assert_alive();
    });
}

#[test]
#[ignore = "long; run tests/faults disks"]
fn at_full_size() {
    for engine in settings::engines(&[Fjall, Sled]) {
        for (total_bytes, value_bytes) in
            [(2_000 * MB, 500_000), (2_000 * MB, 20_000), (500 * MB, 1_000)]
        {
            run(async {
                let took = overfill(engine, [400 * MB, total_bytes], value_bytes).await;
                println!("{engine}: writes worked {took:.1?} after the flush");
                assert!(took < Duration::from_secs(60));
            });
        }
    }
}

#[test]
#[ignore = "needs user namespaces; run tests/faults tools"]
fn with_tools_a_disk_that_another_program_fills_harms_nothing() {
    // Level 1 keeps sled's large values in its tree, where a full disk can tear a batch.
    for (engine, flags) in [(Fjall, &[][..]), (Sled, &[]), (Sled, &["--feature-level", "1"])] {
        run(async {
            let (mut cluster, volumes) =
                start(Spec { flags, ..Spec::small(engine) }, 800 * MB).await;
            let (client, mut ledger) = (cluster.client().await, Ledger::default());
            for _ in 0..3 {
                let writers = Writers::start(&ledger, &client, 10_000);
                writers.advance(150).await;
                // A node that sees it coming may refuse the writes and live.
                let began = Instant::now();
                while began.elapsed() < Duration::from_secs(2) {
                    volumes.iter().for_each(Volume::fill);
                }
                writers.stop().await;
                volumes.iter().for_each(Volume::free);
                for node in &mut cluster.nodes {
                    if let Some(exit) = node.try_exit().or_else(|| node.stop()) {
                        exit.assert_disk_full();
                    }
                }
                cluster.start_stopped();
            }
            ledger.write(&client, 50, 10_000).await;
            ledger.check(&client).await;
            cluster.assert_identical().await;
        });
    }
}
