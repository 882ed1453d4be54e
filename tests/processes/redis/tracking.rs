//! `CLIENT TRACKING`: a client that keeps what it reads is told when that is stale.

use std::collections::HashMap;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;
use std::{io, thread};

use tokio::time::sleep;

use super::stalls::{pause_majority, resume};
use super::wire::{Value, Wire, encode};
use super::{connect, start, valkey_program};
use crate::harness::{Cluster, output_of, run, until};

const RACED_KEYS: usize = 40;

fn track(cluster: &Cluster, node: usize, options: &str) -> Wire {
    let mut wire = connect(cluster, node);
    wire.say("HELLO 3");
    wire.expect(&format!("CLIENT TRACKING ON {options} => +OK"));
    wire
}

#[test]
fn every_mode_hears_of_writes_through_other_nodes() {
    run(async {
        let (cluster, stale) = (start().await, |key: &str| [format!(">[invalidate [{key}]]")]);
        let (mut writer, mut plain) = (connect(&cluster, 1), track(&cluster, 0, ""));
        plain.expect("GET a => nil\nHGET h f => nil");
        writer.expect("SET unread 1 => +OK\nSET a 1 => +OK");
        assert_eq!(plain.replies(1), stale("a"));
        // It is told once, until it reads again.
        writer.expect("SET a 2 => +OK\nHSET h f v => :1");
        assert_eq!(plain.replies(1), stale("h"));
        plain.expect("GET a => 2");
        cluster.client().await.delete("a").await.unwrap();
        assert_eq!(plain.replies(1), stale("a"));
        plain.expect("GET a => nil\nSET a own => +OK");
        assert_eq!(plain.replies(1), stale("a"));

        let mut broadcast = track(&cluster, 2, "BCAST PREFIX user:");
        writer.expect("SET other 1 => +OK\nSET user:7 1 PX 500 => +OK");
        assert_eq!(broadcast.replies(2), [stale("user:7"), stale("user:7")].concat());
        writer.expect("SELECT 9 => +OK\nSET user:9 1 => +OK\nSELECT 0 => +OK");
        assert_eq!(broadcast.replies(1), stale("user:9"));
        broadcast.expect("CLIENT TRACKING ON BCAST PREFIX user:7 => -ERR Prefix...");

        let mut opting = track(&cluster, 0, "OPTIN");
        opting.expect("GET {t}b => nil\nCLIENT CACHING YES => +OK\nGET {t}c => nil");
        writer.expect("SET {t}b 1 => +OK\nSET {t}c 1 => +OK");
        assert_eq!(opting.replies(1), stale("{t}c"));

        let [mut listener, mut old] = [0, 0].map(|n| connect(&cluster, n));
        let id = listener.say("CLIENT ID").number();
        listener.say("SUBSCRIBE __redis__:invalidate");
        old.expect(&format!("CLIENT TRACKING ON REDIRECT {id} => +OK\nGET d => nil"));
        writer.expect("SET d 1 => +OK");
        assert_eq!(listener.replies(1), ["[message __redis__:invalidate [d]]"]);
        old.expect("GET d => 1");
        writer.expect("FLUSHDB => +OK");
        assert_eq!(listener.replies(1), ["[message __redis__:invalidate nil]"]);

        // No one is left to tell it.
        drop(listener);
        until("the redirect breaks", async || {
            format!("{:?}", old.say("CLIENT TRACKINGINFO")).contains("broken")
        })
        .await;
        old.expect("GET e => nil");
        writer.expect("SET e 1 => +OK");
        assert!(old.ends());
    });
}

#[test]
fn a_node_that_is_cut_off_has_its_clients_flush() {
    run(async {
        let cluster = start().await;
        let mut wire = track(&cluster, 0, "");
        wire.expect("GET a => nil");
        pause_majority(&cluster).await;
        assert_eq!(wire.replies(1), [">[invalidate nil]"]);
        resume(&cluster);
    });
}

/// A client-side cache, as the libraries keep one.
struct Cache {
    wire: Wire,
    values: HashMap<Vec<u8>, Value>,
    hits: u64,
}

impl Cache {
    fn open(address: &str, options: &str) -> io::Result<Self> {
        let mut cache = Self { wire: Wire::try_connect(address)?, values: HashMap::new(), hits: 0 };
        cache.call(&["HELLO", "3"])?;
        match cache.call(&Vec::from_iter(options.split(' ')))?.marker {
            b'+' => Ok(cache),
            _ => Err(io::Error::other("tracking was refused")),
        }
    }

    fn call(&mut self, args: &[&str]) -> io::Result<Value> {
        self.wire.send(&encode(args))?;
        loop {
            let reply = self.wire.try_read()?;
            match &reply.items[..] {
                _ if reply.marker != b'>' => return Ok(reply),
                [_, keys] if keys.marker == b'_' => self.values.clear(),
                all => all[1].items.iter().for_each(|key| _ = self.values.remove(&key.text)),
            }
        }
    }

    fn get(&mut self, key: &str) -> io::Result<Value> {
        self.call(&["PING"])?;
        if let Some(value) = self.values.get(key.as_bytes()) {
            self.hits += 1;
            return Ok(value.clone());
        }
        let value = self.call(&["GET", key])?;
        self.values.extend((value.marker != b'-').then(|| (key.into(), value.clone())));
        Ok(value)
    }
}

/// Each stays with one node, and starts empty whenever it has lost its connection.
fn read_until(is_over: &AtomicBool, address: &str, options: &str, cache: &mut Option<Cache>) {
    while !is_over.load(Relaxed) {
        *cache = cache.take().or_else(|| Cache::open(address, options).ok());
        let key = fastrand::usize(..RACED_KEYS).to_string();
        if cache.as_mut().is_none_or(|cache| cache.get(&key).is_err()) {
            *cache = None;
            thread::sleep(Duration::from_millis(20));
        }
    }
}

fn write_until(is_over: &AtomicBool, address: &str) {
    let mut wire = None;
    while !is_over.load(Relaxed) {
        wire = wire.or_else(|| Wire::try_connect(address).ok()).and_then(|mut wire| {
            wire.send(&encode(&["INCR", &fastrand::usize(..RACED_KEYS).to_string()])).ok()?;
            wire.try_read().ok().map(|_| wire)
        });
        thread::sleep(Duration::from_millis(1));
    }
}

/// A later write would mend a stale value, so the writes end just as each kill strikes.
async fn race(rounds: usize) {
    let mut cluster = start().await;
    let addresses = Vec::from_iter(cluster.nodes.iter().map(|node| node.resp_address()));
    let modes = ["CLIENT TRACKING ON", "CLIENT TRACKING ON BCAST"];
    let (mut caches, mut checked) = ([const { None }; 6], 0);
    for round in 0..rounds {
        let [writes_are_over, reads_are_over] = &[false; 2].map(AtomicBool::new);
        thread::scope(|scope| {
            for (n, cache) in caches.iter_mut().enumerate() {
                let address = &addresses[n % 3];
                scope.spawn(move || read_until(reads_are_over, address, modes[n % 2], cache));
            }
            let writers = [0, 1, 2]
                .map(|n| &addresses[n])
                .map(|a| scope.spawn(move || write_until(writes_are_over, a)));
            thread::sleep(Duration::from_millis(700));
            writes_are_over.store(true, Relaxed);
            cluster.nodes[round % 3].kill();
            writers.into_iter().for_each(|writer| writer.join().unwrap());
            thread::sleep(Duration::from_millis(700));
            reads_are_over.store(true, Relaxed);
        });
        let mut truth = connect(&cluster, round + 1);
        for cache in caches.iter_mut().flatten() {
            until("no cached value is stale", async || {
                cache.call(&["PING"]).is_err()
                    || cache
                        .values
                        .iter()
                        .all(|(key, value)| truth.call(&[&b"GET"[..], key]) == *value)
            })
            .await;
            checked += cache.values.len();
        }
        cluster.nodes[round % 3].start();
        cluster.converge().await;
    }
    let hits: u64 = caches.iter().flatten().map(|cache| cache.hits).sum();
    println!("{rounds} kills: none of {checked} cached values was stale");
    assert!(checked > 0 && hits > 0);
}

#[test]
fn no_client_keeps_a_stale_value_while_writes_race_reads_and_nodes_die() {
    run(race(3));
}

#[test]
#[ignore = "takes minutes; run `tests/faults events`"]
fn at_full_size_no_client_keeps_a_stale_value() {
    run(race(30));
}

fn set_rate(cluster: &Cluster) -> f64 {
    let mut benchmark = valkey_program("valkey-benchmark", &cluster.nodes[0].resp_address());
    benchmark.args("-t set -r 100000 -d 100 -n 60000 --csv".split(' '));
    let table = output_of(&mut benchmark).succeeded().stdout;
    table.lines().last().unwrap().split(',').nth(1).unwrap().trim_matches('"').parse().unwrap()
}

#[test]
#[ignore = "measures; run `tests/faults events`"]
fn at_full_size_set_keeps_its_rate_with_trackers_or_notifications() {
    run(async {
        let (mut cluster, mut ratios) = (start().await, [const { Vec::new() }; 2]);
        cluster.settle_leaders().await;
        let mut setter = connect(&cluster, 0);
        set_rate(&cluster);
        for _ in 0..5 {
            let plain = set_rate(&cluster);
            // Between them they have read every key.
            let tracker = |n: usize| {
                let mut wire = track(&cluster, n, "");
                let keys = (100 * n..100 * n + 100).map(|key| format!("key:{key:012}"));
                wire.call(&Vec::from_iter(["MGET".into()].into_iter().chain(keys)));
                wire
            };
            let mut trackers = Vec::from_iter((0..1_000).map(tracker));
            ratios[0].push(set_rate(&cluster) / plain);
            assert!(trackers.iter_mut().all(|wire| wire.read().items[1].marker == b'*'));
            drop(trackers);

            setter.expect("CONFIG SET notify-keyspace-events EA => +OK");
            let mut subscriber = connect(&cluster, 1);
            subscriber.say("SUBSCRIBE __keyevent@0__:set");
            let hearing = thread::spawn(move || (0..60_000).for_each(|_| drop(subscriber.read())));
            ratios[1].push(set_rate(&cluster) / plain);
            hearing.join().unwrap();
            setter.expect("CONFIG SET notify-keyspace-events \"\" => +OK");
            sleep(Duration::from_millis(200)).await;
        }
        ratios.iter_mut().for_each(|all| all.sort_by(f64::total_cmp));
        println!("SET's rate with 1,000 trackers, and with notifications: {ratios:.2?}");
        assert!(ratios.iter().all(|all| all[2] >= 0.7));
    });
}
