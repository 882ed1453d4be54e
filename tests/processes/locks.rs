//! `ringkeep lock` while nodes die, and while its own process is frozen.

use std::cell::Cell;
use std::fs;
use std::time::{Duration, Instant};

use futures_util::future::join_all;
use ringkeep_storage::EngineKind::{self, Fjall};
use rustix::process::Signal;
use tokio::time::sleep;

use crate::harness::{BINARY, Background, Cluster, Spec, run, until};

const WORKERS: usize = 8;
const OUTAGE: Duration = Duration::from_secs(2);
/// Two at once would lose an increment, or fail to make the directory.
const INCREMENT: &str = "set -e; mkdir inside; n=$(cat count); echo $((n + 1)) >count; \
                         echo $RINGKEEP_FENCING_TOKEN >>tokens; rmdir inside";
const HOLD: &str = "echo $RINGKEEP_FENCING_TOKEN; until [ -e done ]; do sleep 0.05; done";

#[test]
#[ignore = "takes long; run tests/faults lengthy"]
fn lengthy_a_count_in_a_file_is_exact_while_each_node_in_turn_is_killed() {
    run(async {
        let mut cluster = Cluster::start(Spec::standard(Fjall)).await;
        fs::write(cluster.scratch("count"), "0").unwrap();
        let (done, began) = (Cell::new(false), Instant::now());
        let (endpoints, dir) = (cluster.endpoints(), cluster.scratch(""));
        let worker = async || {
            let mut ends = Vec::new();
            while !done.get() {
                let args = ["lock", "counter", "--", "sh", "-c", INCREMENT];
                let outcome = Background::start(&endpoints, &dir, &args).finish().await;
                assert_eq!(outcome, (Some(0), String::new()));
                ends.push(began.elapsed());
            }
            ends
        };
        let faults = async {
            let progress = || fs::metadata(dir.join("tokens")).map_or(0, |file| file.len());
            until("the first increment", async || progress() > 0).await;
            for node in 0..3 {
                cluster.nodes[node].kill();
                sleep(OUTAGE).await;
                let before = progress();
                until("an increment while a node is down", async || progress() > before).await;
                cluster.nodes[node].start();
                cluster.settle_leaders().await;
            }
            done.set(true);
        };
        let (ends, ()) = tokio::join!(join_all((0..WORKERS).map(|_| worker())), faults);

        let mut ends = ends.concat();
        let numbers = |name| -> Vec<u64> {
            let text = fs::read_to_string(dir.join(name)).unwrap();
            text.lines().map(|line| line.parse().unwrap()).collect()
        };
        let (commands, tokens) = (ends.len(), numbers("tokens"));
        assert_eq!((numbers("count"), tokens.len()), (vec![commands as u64], commands));
        assert!(tokens.is_sorted_by(|a, b| a < b), "{tokens:?}");
        ends.sort();
        let pause = ends.windows(2).map(|pair| pair[1] - pair[0]).max().unwrap();
        println!(
            "{commands} commands in {:.1?}; the longest pause was {pause:.2?}",
            began.elapsed()
        );
    });
}

#[test]
fn a_frozen_holder_is_fenced_off_and_then_stopped() {
    run(async {
        let cluster = Cluster::start(Spec::standard(Fjall)).await;
        let write = |value| {
            format!(
                "\"$0\" put {{job}}state {value} --fence {{job}}=$RINGKEEP_FENCING_TOKEN --json"
            )
        };
        // Only `lock` is frozen, so its command goes on, and writes after the next holder has.
        let late = format!("{HOLD}; {}; exec sleep 600", write("late"));
        let mut frozen =
            cluster.spawn(&["lock", "{job}", "--ttl", "4s", "--", "sh", "-c", &late, BINARY]);
        frozen.line().await.parse::<u64>().unwrap();
        frozen.signal(Signal::STOP);

        let next = cluster.spawn(&["lock", "{job}", "--", "sh", "-c", &write("next"), BINARY]);
        assert_eq!(next.finish().await.0, Some(0));
        fs::write(cluster.scratch("done"), "").unwrap();
        let refusal = frozen.line().await;
        assert!(refusal.contains("stale_token"), "{refusal}");

        frozen.signal(Signal::CONT);
        let (code, said) = frozen.finish().await;
        assert!(code == Some(3) && said.contains("the lock was lost"), "{code:?}: {said}");
        assert_eq!(cluster.command(&["get", "{job}state"]).stdout, "next\n");
    });
}

on_each_engine!(locks_and_ephemeral_keys_survive_a_restart_of_all_nodes);
async fn locks_and_ephemeral_keys_survive_a_restart_of_all_nodes(engine: EngineKind) {
    let mut cluster = Cluster::start(Spec::small(engine)).await;
    let args = ["lock", "job", "--ttl", "5m", "--", "sh", "-c", HOLD];
    let client = cluster.client().await;
    let describe = async || client.describe_lock("job").await.unwrap().unwrap();
    let mut holder = cluster.spawn(&args);
    let token: u64 = holder.line().await.parse().unwrap();
    let mut waiter = cluster.spawn(&args);
    until("the waiter to queue", async || describe().await.waiter_count == 1).await;
    let lease = client.lease(Duration::from_secs(300)).await.unwrap();
    lease.put("worker", "here").await.unwrap();

    cluster.kill_all();
    cluster.start_stopped();
    cluster.leaders().await;
    let lock = describe().await;
    assert_eq!((lock.holders[0].token, lock.holder_count, lock.waiter_count), (token, 1, 1));
    let get = || cluster.command(&["get", "worker", "--json", "--timeout", "2m"]).json();
    assert_eq!(get()["ephemeral"], true);
    assert!(lease.is_held());

    fs::write(cluster.scratch("done"), "").unwrap();
    assert_eq!(holder.finish().await.0, Some(0));
    assert!(waiter.line().await.parse::<u64>().unwrap() > token);
    assert_eq!(waiter.finish().await.0, Some(0));
    lease.revoke().await.unwrap();
    assert_eq!(get()["found"], false);
}
