//! Many clients on the same keys, through every node.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::thread;
use std::time::Instant;

use super::wire::encode;
use super::{connect, start};
use crate::harness::{PATIENCE, run, until};

#[test]
fn fifty_clients_run_one_script_on_one_key_and_each_call_counts_once() {
    const SCRIPT: &str =
        "local n = (redis.call('get', KEYS[1]) or 0) + 1 redis.call('set', KEYS[1], n) return n";
    const CALLS: usize = 40;
    run(async {
        let cluster = start().await;
        let wires = Vec::from_iter((0..50).map(|n| connect(&cluster, n)));
        let (began, client) = (Instant::now(), |mut wire: super::Wire| {
            thread::spawn(move || {
                Vec::from_iter((0..CALLS).map(|_| wire.call(&["EVAL", SCRIPT, "1", "n"]).number()))
            })
        });
        let clients: Vec<_> = wires.into_iter().map(client).collect();
        let seen: Vec<_> = clients.into_iter().map(|client| client.join().unwrap()).collect();
        let overtaken =
            seen.iter().flat_map(|own| own.windows(2)).map(|pair| pair[1] - pair[0] - 1).max();
        println!(
            "{} scripts in {:.1?}; a call was overtaken by at most {overtaken:?}",
            50 * CALLS,
            began.elapsed()
        );
        let mut all = seen.concat();
        all.sort_unstable();
        assert!(all.into_iter().eq(1..=50 * CALLS as i64));
    });
}

#[test]
#[ignore = "takes long; run tests/faults lengthy"]
fn lengthy_scripts_on_hot_keys_of_two_shards_count_once_through_a_failover() {
    const SCRIPT: &str = "redis.call('decr', KEYS[2]) return redis.call('incr', KEYS[1])";
    run(async {
        let (mut cluster, stop) = (start().await, Arc::new(AtomicBool::new(false)));
        let client = |mut wire: super::Wire| {
            let stop = stop.clone();
            thread::spawn(move || {
                let calls = std::iter::repeat_with(|| wire.call(&["EVAL", SCRIPT, "2", "a", "b"]));
                Vec::from_iter(calls.take_while(|_| !stop.load(Relaxed)).map(|got| got.number()))
            })
        };
        // The third node has no client, and at some time leads the lane.
        for victim in 0..3 {
            stop.store(false, Relaxed);
            let others = (0..12).filter(|n| n % 3 != victim).map(|n| connect(&cluster, n));
            let clients: Vec<_> = others.map(client).collect();
            let mut wire = connect(&cluster, victim + 1);
            let first = wire.call(&["INCRBY", "a", "0"]).number();
            let mut passes = async |count: i64| {
                let from = wire.call(&["INCRBY", "a", "0"]).number();
                until("they count", async || {
                    wire.call(&["INCRBY", "a", "0"]).number() > from + count
                })
                .await;
            };
            passes(100).await;
            cluster.nodes[victim].kill();
            passes(100).await;
            stop.store(true, Relaxed);
            let mut seen: Vec<_> =
                clients.into_iter().flat_map(|one| one.join().unwrap()).collect();
            seen.sort_unstable();
            // Each client's last reply was dropped.
            let last = wire.call(&["INCRBY", "a", "0"]).number();
            assert!(seen.is_sorted_by(|a, b| a < b) && seen.len() as i64 + 8 >= last - first);
            assert_eq!(wire.call(&["INCRBY", "b", "0"]).number(), -last);
            cluster.nodes[victim].start();
            cluster.settle_leaders().await;
        }
    });
}

#[test]
fn a_watch_hears_of_each_command_on_a_hot_key() {
    run(async {
        let cluster = start().await;
        let mut watch = cluster.spawn(&["watch", "n", "--json", "--timeout", "2m"]);
        assert!(watch.line().await.contains("watching"));
        thread::scope(|scope| {
            for mut wire in (0..12).map(|n| connect(&cluster, n)) {
                scope.spawn(move || (0..25).for_each(|_| _ = wire.call(&["INCR", "n"]).number()));
            }
        });
        for count in 1..=12 * 25 {
            let change: serde_json::Value = serde_json::from_str(&watch.line().await).unwrap();
            assert_eq!(change["value"], count.to_string());
        }
    });
}

#[test]
fn readers_and_backups_see_whole_transactions_and_pipelines_in_order() {
    run(async {
        let (cluster, restored, stop) = (start().await, start().await, AtomicBool::new(false));
        let keys = Vec::from_iter((0..12).map(|n| format!("account{n}")));
        let audit = |wire: &mut super::Wire| {
            let found = wire
                .call(&[&["MGET".into(), "first".into(), "then".into()], &keys[..]].concat())
                .items;
            let numbers =
                Vec::from_iter(found.iter().map(|value| value.text().parse::<i64>().unwrap_or(0)));
            assert!(
                numbers[0] >= numbers[1] && numbers[2..].iter().sum::<i64>() == 0,
                "{numbers:?}"
            );
            numbers[1]
        };
        let file = cluster.path("backup");
        thread::scope(|scope| {
            for n in 0..6 {
                let (mut wire, mut rng, keys, stop) =
                    (connect(&cluster, n), fastrand::Rng::with_seed(n as u64), &keys, &stop);
                scope.spawn(move || {
                    while !stop.load(Relaxed) {
                        let [from, to] = [(); 2].map(|()| rng.choice(keys).unwrap());
                        match n {
                            0 => ["first", "then"].iter().for_each(|key| _ = wire.call(&["INCR", key]).number()),
                            _ => wire.expect(&format!("MULTI => +OK\nDECR {from} => +QUEUED\nINCR {to} => +QUEUED\nEXEC => [:...")),
                        }
                    }
                });
            }
            let checked = std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| {
                let (mut wire, began) = (connect(&cluster, 0), Instant::now());
                while audit(&mut wire) < 100 {
                    assert!(began.elapsed() < PATIENCE, "the counting writer has stopped");
                }
                cluster.command(&["backup", &file]).succeeded();
            }));
            stop.store(true, Relaxed);
            checked.unwrap();
        });
        restored.command(&["restore", &file]).succeeded();
        assert!(audit(&mut connect(&restored, 0)) >= 100);

        // All are sent before any reply is read.
        let mut wire = connect(&cluster, 1);
        wire.send(
            &(0..5_000)
                .flat_map(|n| encode(&["INCR", &format!("p{}", n % 50)]))
                .collect::<Vec<_>>(),
        )
        .unwrap();
        (0..5_000).for_each(|n| assert_eq!(wire.read().number(), n / 50 + 1));
    });
}
