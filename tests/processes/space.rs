//! What deleting costs, and how soon the space is back. These measure; `tests/faults disks` runs them.

use std::time::{Duration, Instant};

use futures_util::{StreamExt, stream};
use ringkeep_storage::EngineKind::{self, Fjall, Sled};

use crate::harness::{Cluster, Node, Spec, files, noise, run, settings, until};
use crate::redis::Wire;

const ENGINES: [EngineKind; 2] = [Fjall, Sled];

fn engine_bytes(cluster: &Cluster) -> u64 {
    cluster.nodes.iter().map(|node| files::bytes(&node.dir.join("engine"))).max().unwrap()
}

#[test]
#[ignore = "long; run tests/faults disks"]
fn comes_back_after_a_flush() {
    for engine in settings::engines(&ENGINES) {
        for value_bytes in [500_000, 10_000, 300] {
            run(async {
                let cluster = Cluster::start(Spec::standard(engine)).await;
                let client = cluster.client().await;
                let put = async |n| {
                    drop(client.put(format!("{n}"), noise(n, value_bytes)).await.unwrap())
                };
                let callers = ((4 << 20) / value_bytes).min(256);
                stream::iter(0..300_000_000 / value_bytes as u64)
                    .for_each_concurrent(callers, put)
                    .await;
                let mut peak = engine_bytes(&cluster);
                cluster.command(&["namespace", "flush", "default"]).succeeded();
                let flushed = Instant::now();
                until("the engine's files to shrink", async || {
                    tokio::time::sleep(Duration::from_millis(500)).await;
                    let bytes = engine_bytes(&cluster);
                    peak = peak.max(bytes);
                    bytes < peak / 4
                })
                .await;
                let (took, left) = (flushed.elapsed(), engine_bytes(&cluster));
                println!(
                    "{engine}, {value_bytes}-byte values: {peak} bytes, and {left} after {took:.0?}"
                );
                assert!(took < Duration::from_secs(60));
            });
        }
    }
}

/// The nodes' CPU time, once they have nothing left to sweep, checkpoint or compact.
async fn cpu_at_rest(cluster: &Cluster) -> Duration {
    let cpu = || cluster.nodes.iter().map(Node::cpu_time).sum::<Duration>();
    let mut last_busy = (Instant::now(), cpu());
    let began = Instant::now();
    // A checkpoint comes within 10 s.
    while last_busy.0.elapsed() < Duration::from_secs(12) {
        assert!(began.elapsed() < Duration::from_secs(600), "the nodes never rest");
        let before = cpu();
        tokio::time::sleep(Duration::from_millis(500)).await;
        // sled rewrites pages even when it is idle.
        if cpu() - before > Duration::from_millis(80) {
            last_busy = (Instant::now(), cpu());
        }
    }
    last_busy.1
}

fn call_in_batches(redis: &mut Wire, start: [&str; 2], items: std::ops::Range<u32>, times: usize) {
    for first in items.clone().step_by(1_000) {
        let batch =
            (first..items.end.min(first + 1_000)).flat_map(|n| vec![format!("field{n}"); times]);
        let args = Vec::from_iter(start.map(String::from).into_iter().chain(batch));
        let reply = redis.call(&args);
        assert_eq!(reply.marker, b':', "{reply:?}");
    }
}

#[test]
#[ignore = "long; run tests/faults disks"]
fn a_hash_costs_less_to_delete_than_to_write() {
    for engine in settings::engines(&ENGINES) {
        let mut costs = Vec::new();
        for fields in [1_000_000, 2_000_000] {
            run(async {
                let cluster = Cluster::start(Spec::standard(engine)).await;
                let mut redis = Wire::connect(&cluster.nodes[0].resp_address());
                let at_start = cpu_at_rest(&cluster).await;
                call_in_batches(&mut redis, ["HSET", "hash"], 0..fields, 2);
                let written = cpu_at_rest(&cluster).await;
                redis.expect("DEL hash => :1");
                let (mut slowest, began) = (Duration::ZERO, Instant::now());
                while began.elapsed() < Duration::from_secs(10) {
                    let asked = Instant::now();
                    redis.expect("GET {hash}other => nil");
                    slowest = slowest.max(asked.elapsed());
                    tokio::time::sleep(Duration::from_millis(20)).await;
                }
                let (writing, deleting) =
                    (written - at_start, cpu_at_rest(&cluster).await - written);
                println!(
                    "{engine}, {fields} fields: {writing:.1?} of CPU to write, {deleting:.1?} to \
                     delete; a read of the shard waited up to {slowest:.0?}"
                );
                assert!(deleting <= writing);
                costs.push(deleting);
            });
        }
        assert!(costs[1] < costs[0] * 3);
    }
}

#[test]
#[ignore = "long; run tests/faults disks"]
fn a_set_that_has_shrunk_reads_like_a_fresh_one() {
    for engine in settings::engines(&ENGINES) {
        run(async {
            let cluster = Cluster::start(Spec::standard(engine)).await;
            let mut redis = Wire::connect(&cluster.nodes[0].resp_address());
            call_in_batches(&mut redis, ["SADD", "{s}shrunk"], 0..200_000, 1);
            cpu_at_rest(&cluster).await;
            call_in_batches(&mut redis, ["SREM", "{s}shrunk"], 100..200_000, 1);
            call_in_batches(&mut redis, ["SADD", "{s}fresh"], 0..100, 1);
            let [shrunk, fresh] = ["{s}shrunk", "{s}fresh"].map(|key| {
                let mut times = [(); 101].map(|()| {
                    let began = Instant::now();
                    assert_eq!(
                        redis.call(&["SSCAN", key, "0", "COUNT", "200"]).items[1].items.len(),
                        100
                    );
                    began.elapsed()
                });
                times.sort();
                times[50]
            });
            println!(
                "{engine}: SSCAN takes {shrunk:.1?} on the shrunk set, {fresh:.1?} on a fresh one"
            );
            assert!(shrunk < 3 * fresh);
        });
    }
}

#[test]
#[ignore = "long; run tests/faults disks"]
fn keys_that_keep_expiring_are_written_at_a_steady_rate() {
    for engine in settings::engines(&ENGINES) {
        run(async {
            let cluster = Cluster::start(Spec::standard(engine)).await;
            let (client, began) = (cluster.client().await, Instant::now());
            let caller = async |caller: u32| {
                let (mut counts, mut slowest) = ([0; 9], Duration::ZERO);
                for number in 0u64.. {
                    let asked = Instant::now();
                    let put = client.put(format!("{caller}/{number}"), noise(number, 100));
                    put.ttl(Duration::from_secs(10)).await.unwrap();
                    slowest = slowest.max(asked.elapsed());
                    let Some(count) = counts.get_mut(began.elapsed().as_secs() as usize / 10)
                    else {
                        break;
                    };
                    *count += 1;
                }
                (counts, slowest)
            };
            let all = futures_util::future::join_all((0..256).map(caller)).await;
            let rates: [u32; 9] =
                std::array::from_fn(|at| all.iter().map(|(n, _)| n[at]).sum::<u32>() / 10);
            let slowest = all.iter().map(|&(_, slowest)| slowest).max().unwrap();
            println!("{engine}: {rates:?} writes a second, and the slowest took {slowest:.1?}");
            // Nothing expires in the first ten seconds.
            let expiring = &rates[1..];
            assert!(expiring.iter().min().unwrap() * 2 > *expiring.iter().max().unwrap());
            assert!(slowest < Duration::from_secs(2));
        });
    }
}

#[test]
#[ignore = "long; run tests/faults disks"]
fn the_largest_values_from_many_connections_cause_no_election() {
    for engine in settings::engines(&ENGINES) {
        run(async {
            let mut cluster = Cluster::start(Spec::standard(engine)).await;
            cluster.settle_leaders().await;
            let (terms, began) = (cluster.sum_of_terms().await, Instant::now());
            let (address, value) = (cluster.nodes[0].resp_address(), noise(1, 8 << 20));
            let connection = |number: u32| {
                let mut redis = Wire::connect(&address);
                let key = format!("large{number}");
                let set = |_| format!("{:?}", redis.call(&[b"SET", key.as_bytes(), &value]));
                Vec::from_iter((0..4).map(set))
            };
            let mut replies = std::thread::scope(|scope| {
                let all = Vec::from_iter((0..50).map(|n| scope.spawn(move || connection(n))));
                Vec::from_iter(all.into_iter().flat_map(|one| one.join().unwrap()))
            });
            let peak = cluster.nodes.iter().map(Node::peak_resident_bytes).max().unwrap();
            println!(
                "{engine}: 200 values of 8 MiB in {:.1?}, with {} MiB resident",
                began.elapsed(),
                peak >> 20
            );
            replies.retain(|reply| reply != "+OK");
            replies.iter().for_each(|reply| println!("{reply}"));
            assert_eq!((cluster.sum_of_terms().await, replies.len()), (terms, 0));
        });
    }
}
