//! Long and large requests are served whole, cause no election, and take bounded memory.

use std::sync::atomic::{AtomicBool, Ordering};
use std::thread;

use super::wire::encode;
use super::{connect, start};
use crate::harness::{Cluster, MIB, run};

/// Twice the default `--memory`, and 256 MiB.
const MAX_RESIDENT_BYTES: u64 = 768 * MIB;

async fn terms(cluster: &Cluster) -> Vec<u64> {
    cluster.nodes[0].status().await.replicas.iter().map(|replica| replica.term).collect()
}

#[test]
fn ten_thousand_pops_run_in_one_transaction() {
    run(async {
        let cluster = start().await;
        let (mut wire, items) = (connect(&cluster, 0), (0..10_000).map(|n| n.to_string()));
        wire.call(&Vec::from_iter(
            ["RPUSH".into(), "list".into()].into_iter().chain(items.clone()),
        ));
        let pops = encode(&["LPOP", "list"]).repeat(10_000);
        wire.send(&[encode(&["MULTI"]), pops, encode(&["EXEC"])].concat()).unwrap();
        wire.replies(10_001);
        assert!(wire.read().items.iter().map(|item| item.text()).eq(items));
    });
}

#[test]
fn a_pipeline_that_is_sent_whole_before_any_reply_is_read_gets_every_reply() {
    run(async {
        let cluster = start().await;
        let (mut wire, key, value) = (connect(&cluster, 0), "k".repeat(100), "v".repeat(1_000));
        wire.call(&["SET", &key, &value]);
        wire.send(&encode(&["GET", &key]).repeat(200_000)).unwrap();
        assert!((0..200_000).all(|_| wire.read().text == value.as_bytes()));
    });
}

#[test]
fn long_scripts_and_large_reads_do_not_wait_for_each_other() {
    // It is on its thread by the time that it wants the large values.
    const SCRIPT: &str = "redis.call('GET', 'a') redis.call('GET', 'b') for i = 1, 300000 do end
                          redis.call('GET', 'c') return #redis.call('MGET', '0', '1')";
    run(async {
        let cluster = start().await;
        let keys = Vec::from_iter((0..15).map(|n| n.to_string()));
        let (mut wire, value) = (connect(&cluster, 0), "v".repeat(4 * MIB as usize));
        keys.iter().for_each(|key| assert_eq!(wire.call(&["SET", key, &value]).text(), "OK"));
        let (request, is_done) =
            ([&["MGET".to_owned()], &keys[..]].concat(), AtomicBool::new(false));
        thread::scope(|scope| {
            for mut wire in (0..24).map(|_| connect(&cluster, 0)) {
                let is_done = &is_done;
                scope.spawn(move || {
                    while !is_done.load(Ordering::Relaxed) {
                        assert_eq!(wire.call(&["EVAL_RO", SCRIPT, "0"]).text(), "2");
                    }
                });
            }
            let found = [(); 2].map(|()| wire.call(&request).items.len());
            is_done.store(true, Ordering::Relaxed);
            assert_eq!(found, [15; 2]);
        });
    });
}

#[test]
#[ignore = "long; run tests/faults redis"]
fn at_full_size_many_large_reads_are_served_in_turn() {
    for (command, keys, value_mib, clients) in [("MGET", 60, 1, 150), ("GET", 1, 8, 300)] {
        run(read_at_once(command, keys, value_mib, clients));
    }
}

async fn read_at_once(command: &str, keys: usize, value_mib: u64, clients: usize) {
    let mut cluster = start().await;
    let keys = Vec::from_iter((0..keys).map(|n| n.to_string()));
    let (mut wire, value) = (connect(&cluster, 0), "v".repeat((value_mib * MIB) as usize));
    keys.iter().for_each(|key| assert_eq!(wire.call(&["SET", key, &value]).text(), "OK"));
    cluster.settle_leaders().await;
    let (before, request) = (terms(&cluster).await, [&[command.to_owned()], &keys[..]].concat());
    thread::scope(|scope| {
        for mut wire in (0..clients).map(|_| connect(&cluster, 0)) {
            let (request, value) = (&request, value.as_bytes());
            scope.spawn(move || {
                let found = wire.call(request);
                let whole = found.items.iter().chain([&found]).filter(|item| item.text == value);
                assert_eq!(whole.count(), request.len() - 1, "{}", found.text());
            });
        }
    });
    assert_eq!(terms(&cluster).await, before);
    let peak = cluster.nodes.iter().map(|node| node.peak_resident_bytes()).max().unwrap();
    println!("{command}: the fullest node had {} MiB resident", peak / MIB);
    assert!(peak <= MAX_RESIDENT_BYTES);
}
