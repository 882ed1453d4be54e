//! Collections at a million elements, and queues that never rest. These measure: `tests/faults collections`.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::thread;
use std::time::{Duration, Instant};

use super::wire::{Value, Wire, encode};
use super::{connect, start};
use crate::harness::{Cluster, MIB, Node, files, run};

const MILLION: usize = 1_000_000;

/// One command, with arguments made of each number in a range.
fn bulk(wire: &mut Wire, head: &str, item: &str, numbers: std::ops::Range<usize>) -> Value {
    let mut args = Vec::from_iter(head.split(' ').map(String::from));
    numbers
        .for_each(|n| args.extend(item.split(' ').map(|word| word.replace('%', &n.to_string()))));
    let reply = wire.call(&args);
    assert_ne!(reply.marker, b'-', "{head}: {reply:?}");
    reply
}

fn median(mut times: Vec<Duration>) -> f64 {
    times.sort();
    times[times.len() / 2].as_secs_f64()
}

fn time<T>(work: impl FnOnce() -> T) -> (T, Duration) {
    let began = Instant::now();
    (work(), began.elapsed())
}

fn cpu_time(cluster: &Cluster) -> Vec<Duration> {
    cluster.nodes.iter().map(Node::cpu_time).collect()
}

#[test]
#[ignore = "measures; run `tests/faults collections`"]
fn a_command_takes_a_million_keys_or_elements_with_no_election() {
    run(async {
        let mut cluster = start().await;
        cluster.settle_leaders().await;
        let (mut wire, terms) = (connect(&cluster, 0), cluster.sum_of_terms().await);
        for (head, item) in [
            ("MSET", "k% %"),
            ("MGET", "k%"),
            ("DEL", "k%"),
            ("HSET h", "f% %"),
            ("ZADD z", "% m%"),
        ] {
            let (_, took) = time(|| bulk(&mut wire, head, item, 0..MILLION));
            println!("{head} of a million: {took:.1?}");
        }
        for (command, count) in [("HGETALL h", 2 * MILLION), ("ZRANGE z 0 -1", MILLION)] {
            let (reply, took) = time(|| wire.say(command));
            println!("{command}: {took:.1?}");
            assert_eq!(reply.items.len(), count, "{}", reply.text());
        }
        wire.expect("ZREMRANGEBYRANK z 0 -101 => :999900\nDEL h z => :2");
        let refused = wire.call(
            &[vec!["DEL".to_owned()], (0..2 * MILLION).map(|n| n.to_string()).collect()].concat(),
        );
        assert!(refused.text().contains("the limit is 1048576"), "{refused:?}");
        let peak = cluster.nodes.iter().map(Node::peak_resident_bytes).max().unwrap();
        println!("the fullest node had {} MiB resident", peak / MIB);
        assert_eq!(cluster.sum_of_terms().await, terms);
    });
}

#[test]
#[ignore = "measures; run `tests/faults collections`"]
fn ranks_cost_little_more_at_a_million_and_a_whole_list_holds_no_one_up() {
    run(async {
        let cluster = start().await;
        let (mut wire, mut rng) = (connect(&cluster, 0), fastrand::Rng::with_seed(1));
        for size in [1_000, MILLION] {
            for from in (0..size).step_by(1_000) {
                bulk(&mut wire, &format!("ZADD {{s}}z{size}"), "% m%", from..from + 1_000);
                bulk(&mut wire, &format!("RPUSH {{s}}l{size}"), "item%", from..from + 1_000);
            }
        }
        let mut ratios = Vec::new();
        for read in ["ZRANK {s}z# m%", "ZRANGE {s}z# % %", "ZCOUNT {s}z# 5 %", "LINDEX {s}l# %"] {
            let mut times = [Vec::new(), Vec::new()];
            for (at, size) in [1_000, MILLION].into_iter().enumerate().cycle().take(6_000) {
                let read = read
                    .replace('#', &size.to_string())
                    .replace('%', &rng.usize(..size).to_string());
                times[at].push(time(|| assert_ne!(wire.say(&read).marker, b'-')).1);
            }
            let [small, large] = times.map(median);
            println!(
                "{read}: {:.0} µs at a thousand, and {:.2} times that at a million",
                small * 1e6,
                large / small
            );
            ratios.push(large / small);
        }
        let mut waits = Vec::new();
        for read in ["LRANGE {s}l1000000 0 -1", "LPOS {s}l1000000 absent"] {
            let (is_done, mut other) = (&AtomicBool::new(false), connect(&cluster, 1));
            thread::scope(|scope| {
                let neighbour = scope.spawn(move || {
                    let set =
                        || (!is_done.load(Relaxed)).then(|| time(|| other.say("SET {s}k v")).1);
                    std::iter::from_fn(set).max().unwrap()
                });
                let (reply, took) = time(|| wire.say(read));
                is_done.store(true, Relaxed);
                let waited = neighbour.join().unwrap();
                println!(
                    "{read}: {took:.1?}, while a write to its shard took at most {waited:.0?}"
                );
                assert!(reply.marker == b'_' || reply.items.len() == MILLION, "{}", reply.text());
                waits.push((took.as_secs_f64(), waited.as_secs_f64()));
            });
        }
        assert!(ratios.iter().all(|&ratio| ratio <= 3.0));
        assert!(waits.iter().all(|&(took, waited)| took < 3.0 && waited < 0.1));
    });
}

#[test]
#[ignore = "measures; run `tests/faults collections`"]
fn blocked_clients_cost_little_and_wake_soon() {
    run(async {
        let mut cluster = start().await;
        cluster.settle_leaders().await;
        let [mut pusher, mut popper] = [0, 1].map(|node| connect(&cluster, node));
        let (mut sets, mut wakes) = (Vec::new(), Vec::new());
        for n in 0..800 {
            popper.post(&format!("BLPOP q{n} 0"));
            thread::sleep(Duration::from_millis(3));
            sets.push(time(|| pusher.say(&format!("SET k{n} v"))).1);
            thread::sleep(Duration::from_millis(3));
            pusher.post(&format!("RPUSH q{n} v"));
            wakes.push(time(|| assert_eq!(popper.read().items.len(), 2)).1);
            pusher.read();
        }
        let (set, wake) = (median(sets), median(wakes));
        println!(
            "from a push to its pop's reply: {:.0} µs, or {:.2} times a SET",
            wake * 1e6,
            wake / set
        );

        let block = |n: usize| {
            let mut wire = connect(&cluster, n);
            wire.post(&if n < 2_500 { "BLPOP shared 0".into() } else { format!("BLPOP own{n} 0") });
            wire
        };
        let mut waiters: Vec<_> = (0..5_000).map(block).collect();
        thread::sleep(Duration::from_secs(3));
        let before = cpu_time(&cluster);
        thread::sleep(Duration::from_secs(10));
        let busiest =
            cpu_time(&cluster).iter().zip(before).map(|(after, before)| *after - before).max();
        let share = busiest.unwrap().as_secs_f64() / 10.0;
        println!("5,000 blocked clients: {:.1}% of a core on the busiest node", share * 100.0);
        pusher.expect("RPUSH shared v => :1");
        thread::sleep(Duration::from_secs(1));
        assert_eq!(waiters.iter_mut().filter_map(|wire| wire.has_reply().then_some(())).count(), 1);
        assert!(share < 0.05 && wake <= 2.0 * set);
    });
}

#[test]
#[ignore = "measures; run `tests/faults collections`"]
fn five_million_items_pass_through_each_kind_of_queue_at_a_steady_rate() {
    const BATCH: usize = 250;
    let queues: [&[&str]; 3] = [
        &["RPUSH q item%", "LPOP q"],
        &["ZADD q % item%", "ZPOPMIN q"],
        &["XADD q MAXLEN 1000 * f item%"],
    ];
    for commands in queues {
        run(async {
            let cluster = start().await;
            let (mut wire, mut tenths) = (connect(&cluster, 0), Vec::new());
            let request = |command: &str, n: usize| {
                encode(&Vec::from_iter(command.replace('%', &format!("{n:030}")).split(' ')))
            };
            // So that it is stored as elements, and not as one record.
            wire.send(&Vec::from_iter((0..1_000).flat_map(|n| request(commands[0], n)))).unwrap();
            wire.replies(1_000);
            for tenth in 0..10 {
                let began = Instant::now();
                for from in (1_000 + tenth * MILLION / 2..).step_by(BATCH).take(MILLION / 2 / BATCH)
                {
                    let all = commands
                        .iter()
                        .flat_map(|one| (from..from + BATCH).map(|n| request(one, n)));
                    wire.send(&Vec::from_iter(all.flatten())).unwrap();
                    assert!((0..BATCH * commands.len()).all(|_| wire.read().marker != b'-'));
                }
                let node = &cluster.nodes[0];
                let rate = MILLION as f64 / 2.0 / began.elapsed().as_secs_f64();
                tenths.push((rate, files::bytes(&node.dir) / MIB, node.resident_bytes() / MIB));
            }
            println!("{}: items a second, MiB on disk and resident: {tenths:.0?}", commands[0]);
            assert!(tenths[9].0 >= 0.8 * tenths[0].0);
        });
    }
}
