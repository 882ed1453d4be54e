//! Clients that block. "a", "b" and "c" are on three shards.

use std::time::Duration;

use tokio::time::sleep;

use super::wire::Wire;
use super::{connect, start};
use crate::harness::{Cluster, run};

/// Returns once the node has taken the command, and had ample time to tell the key's leader.
async fn blocked(cluster: &Cluster, node: usize, command: &str) -> Wire {
    let mut wire = connect(cluster, node);
    wire.post(&format!("PING\n{command}"));
    assert_eq!(wire.replies(1), ["+PONG"]);
    sleep(Duration::from_millis(300)).await;
    wire
}

#[test]
fn an_element_goes_to_the_client_that_came_first_and_never_to_one_that_has_gone() {
    run(async {
        let mut cluster = start().await;
        cluster.settle_leaders().await;
        let mut waiters = Vec::new();
        for node in [0, 2, 1, 2] {
            waiters.push(blocked(&cluster, node, "BLPOP b a 0").await);
        }
        waiters[0].hang_up();
        assert_eq!(waiters.remove(0).replies(1), ["nils"]);
        let mut pusher = connect(&cluster, 1);
        for (item, waiter) in waiters.iter_mut().enumerate() {
            pusher.expect(&format!("RPUSH a {item} => :1"));
            assert_eq!(waiter.replies(1), [format!("[a {item}]")]);
        }
        pusher.expect("BLPOP a 0.05 => nils\nMULTI => +OK\nBLPOP a 0 => +QUEUED\nEXEC => [nils]");
    });
}

#[test]
fn every_kind_of_wait_outlasts_a_failover() {
    run(async {
        let mut cluster = start().await;
        let keys = cluster.key_per_shard("q");
        let mut wire = connect(&cluster, 0);
        let cases = [
            ("BLMOVE % done LEFT RIGHT 0", "RPUSH % item", "item"),
            ("BZPOPMIN % 0", "ZADD % 2 item", "[% item 2]"),
            ("XREAD BLOCK 0 STREAMS % $", "XADD % 5-1 f v", "[[% [[5-1 [f v]]]]]"),
            ("XREADGROUP GROUP g c BLOCK 0 STREAMS % >", "XADD % 5-1 f v", "[[% [[5-1 [f v]]]]]"),
        ];
        let mut waiters = Vec::new();
        for (key, (wait, ..)) in keys.iter().zip(cases.iter().cycle()) {
            if wait.starts_with('X') {
                wire.expect(&format!("XGROUP CREATE {key} g $ MKSTREAM => +OK"));
            }
            waiters.push(connect(&cluster, 0));
            waiters.last_mut().unwrap().post(&wait.replace('%', key));
        }
        drop(blocked(&cluster, 0, "PING").await);
        for node in [1, 2] {
            cluster.nodes[node].kill();
            cluster.leaders().await;
            cluster.nodes[node].start();
            cluster.converge().await;
        }
        for ((key, (_, push, reply)), waiter) in
            keys.iter().zip(cases.iter().cycle()).zip(&mut waiters)
        {
            assert!(!waiter.has_reply());
            connect(&cluster, 1).say(&push.replace('%', key));
            assert_eq!(waiter.replies(1), [reply.replace('%', key)]);
        }
    });
}

#[test]
fn a_waiter_with_a_key_of_another_type_holds_no_one_up() {
    run(async {
        let cluster = start().await;
        let mut spoiled = blocked(&cluster, 0, "BLPOP a b 0").await;
        let (mut sound, mut wire) = (blocked(&cluster, 1, "BLPOP b 0").await, connect(&cluster, 2));
        wire.expect("SET a x => +OK");
        wire.expect("RPUSH b job => :1");
        assert_eq!(sound.replies(1), ["[b job]"]);
        wire.expect("RPUSH b more => :1");
        assert!(spoiled.read().text().starts_with("WRONGTYPE"));
    });
}
