//! Commands on shards that have no quorum, and clients that hang up.

use std::thread;
use std::time::{Duration, Instant};

use ringkeep_storage::EngineKind::Fjall;
use rustix::process::Signal;
use tokio::time::sleep;

use super::{Wire, connect};
use crate::harness::{Cluster, Link, Source, Spec, run, until};

/// The promise is 4 s, which `with_tools_redis_py_…` measures. This leaves room for a loaded
/// machine, and none for a call's whole timeout or for three stalls in a row.
const ANSWERED_WITHIN: Duration = Duration::from_secs(9);

async fn start() -> Cluster {
    let mut cluster = Cluster::start(Spec { proxied: false, ..Spec::small(Fjall) }).await;
    cluster.settle_leaders().await;
    cluster
}

/// Leaves node 0 alone. A signal takes a moment, so this waits until the others do not answer.
pub async fn pause_majority(cluster: &Cluster) {
    cluster.nodes[1..].iter().for_each(|node| node.signal(Signal::STOP));
    until("the nodes to stop", async || {
        let mut wires = [1, 2].map(|node| connect(cluster, node));
        wires.iter_mut().for_each(|wire| wire.post("PING"));
        sleep(Duration::from_millis(200)).await;
        !wires.iter_mut().any(Wire::has_reply)
    })
    .await;
}

pub fn resume(cluster: &Cluster) {
    cluster.nodes.iter().for_each(|node| node.signal(Signal::CONT));
}

fn changed_nothing(reply: &str) -> bool {
    reply.starts_with("-CLUSTERDOWN ") || reply.starts_with("-TRYAGAIN ")
}

/// Repeats a command for as long as it is refused.
async fn insist(wire: &mut Wire, command: &str) -> String {
    let mut reply = String::new();
    until("a command to run", async || {
        reply = format!("{:?}", wire.say(command));
        !changed_nothing(&reply)
    })
    .await;
    reply
}

#[test]
fn stalled_commands_are_answered_in_time_wherever_they_queue() {
    run(async {
        let cluster = start().await;
        let keys = cluster.key_per_shard("key");
        let pipelines = [
            // Each of these is its own turn in one lane.
            "INCR n".to_owned(),
            r#"EVAL "return redis.call('incr', KEYS[1])" 1 n"#.into(),
            "MULTI\nINCR n\nEXEC".into(),
            // More of these than there are threads.
            r#"EVAL "return redis.call('incr', 'n')" 0"#.into(),
            format!("MSET {} v", keys.join(" v ")),
            format!("SET {} v\nPING\n", keys[0]).repeat(3) + "MULTI\nINCR n\nEXEC\nPING",
            "RK.GET row 600000\nRK.LOCK a 1000 WAIT 600000\nKEYS *\nDBSIZE\nBF.ADD f x".into(),
            "RK.INVALIDATE TAG t\nWATCH n\nSCAN 0".into(),
        ];
        let counts = [8, 4, 4, 40, 1, 1, 1, 1];
        let pipelines = pipelines.iter().zip(counts).flat_map(|(lines, count)| vec![lines; count]);
        let clients = Vec::from_iter(pipelines.map(|lines| (lines, connect(&cluster, 0))));
        let (mut reader, mut at_paused_node) = (connect(&cluster, 0), connect(&cluster, 1));
        at_paused_node.expect("PING => +PONG");
        assert_eq!(insist(&mut reader, &format!("DEL {}", keys.join(" "))).await, ":0");

        pause_majority(&cluster).await;
        at_paused_node.post("INCRBY n 100");
        at_paused_node.hang_up();
        let ask = |(at, (lines, mut wire)): (u64, (&String, Wire))| {
            thread::sleep(Duration::from_millis(10 * at));
            let sent_at = Instant::now();
            wire.post(lines);
            let replies = wire.replies(lines.lines().count());
            println!("{:.2?} {lines:?}", sent_at.elapsed());
            assert!(sent_at.elapsed() < ANSWERED_WITHIN, "{lines}");
            (lines.clone(), wire, replies)
        };
        let answered: Vec<_> = thread::scope(|scope| {
            let all = (0..).zip(clients).map(|client| scope.spawn(move || ask(client)));
            Vec::from_iter(all).into_iter().map(|client| client.join().unwrap()).collect()
        });
        resume(&cluster);

        assert!(changed_nothing(&at_paused_node.replies(1)[0]));
        let mut unknown_increments = 0;
        for (lines, mut wire, replies) in answered {
            for reply in replies {
                let is_unknown = reply.starts_with("-UNKNOWN ");
                let needs_no_shard = ["+OK", "+QUEUED", "+PONG"].contains(&&reply[..]);
                assert!(
                    is_unknown || changed_nothing(&reply) || needs_no_shard,
                    "{lines}: {reply}"
                );
                unknown_increments +=
                    i64::from(is_unknown && lines.to_lowercase().contains("incr"));
            }
            assert_eq!(insist(&mut wire, "EXISTS other").await, ":0", "{lines}");
        }
        assert!(reader.say("INCRBY n 0").number() <= unknown_increments);
    });
}

#[test]
fn a_write_that_is_held_up_never_lands_after_a_later_one_on_another_shard() {
    run(async {
        let mut cluster = Cluster::start(Spec { replicas: 1, ..Spec::small(Fjall) }).await;
        let (leaders, keys) = (cluster.leaders().await, cluster.key_per_shard("key"));
        let on = |node| (0..).zip(&keys).find(|(shard, _)| leaders[shard].0 == node).unwrap().1;
        let (earlier, later) = (on(1), on(0));
        let (mut writer, mut observer) = (connect(&cluster, 0), connect(&cluster, 1));
        writer.expect(&format!("SET {earlier} old => +OK"));

        // The link keeps what is sent, and delivers it when it heals.
        cluster.network.set(Source::Node(0), 1, Link::Cut);
        writer.expect(&format!("SET {earlier} late => -UNKNOWN ..."));
        assert_eq!(insist(&mut writer, &format!("SET {later} new")).await, "+OK");
        observer.expect(&format!("GET {earlier} => old"));
        cluster.network.heal();

        // This goes the same way, and then through the same log.
        let neighbour = format!("SET {{{earlier}}}neighbour 1");
        until("the link to heal", async || writer.say(&neighbour).text() == "OK").await;
        observer.expect(&format!("GET {earlier} => old"));
    });
}

#[test]
fn a_hang_up_drops_the_stalled_commands_and_no_others() {
    run(async {
        let cluster = start().await;
        let mut reader = connect(&cluster, 0);
        // The node sees the hang-up while the script runs, and its replies then fail.
        let mut sender = connect(&cluster, 0);
        let slow = r#"EVAL "for i = 1, 1e7 do end" 0"#;
        sender.post(&format!("PING\n{slow}\n{}SET sent all", "INCR n\n".repeat(5_000)));
        drop(sender);
        until("what was sent to run", async || reader.say("GET sent").text() == "all").await;
        reader.expect("GET n => 5000");

        pause_majority(&cluster).await;
        until("every shard to stall", async || {
            cluster.nodes[0].status().await.replicas.iter().all(|at| at.leader_node_id == 0)
        })
        .await;
        // Until the node has found its peers silent, a write would go to one, and might still land.
        let of_every_shard = format!("MGET {}", cluster.key_per_shard("key").join(" "));
        assert!(changed_nothing(&format!("{:?}", connect(&cluster, 0).say(&of_every_shard))));
        // One shares its key with this, and one has a key to itself.
        reader.post("INCR n");
        for key in ["n", "own"] {
            let mut leaver = connect(&cluster, 0);
            leaver.post(&format!("INCRBY {key} 100\nPING\nINCRBY {key} 100"));
            leaver.hang_up();
            let replies = leaver.replies(3);
            assert!(changed_nothing(&replies[0]) && changed_nothing(&replies[2]), "{replies:?}");
        }
        assert!(!reader.has_reply(), "they were dropped only when their patience was over");
        resume(&cluster);

        reader.read();
        assert!(
            ["[5000 nil]", "[5001 nil]"].contains(&&insist(&mut reader, "MGET n own").await[..])
        );
    });
}
