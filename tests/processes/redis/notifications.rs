//! Keyspace notifications. [`super::differential`] compares each command's events with Valkey's.

use std::collections::BTreeSet;

use super::wire::Wire;
use super::{connect, start};
use crate::harness::{run, until};

/// The channel and payload of a pattern's next message.
fn hear(subscriber: &mut Wire) -> String {
    let message = subscriber.read();
    format!("{} {}", message.items[2].text(), message.items[3].text())
}

#[test]
fn any_node_tells_of_writes_expiries_and_evictions_in_the_whole_cluster() {
    run(async {
        let cluster = start().await;
        let [mut setter, mut writer, mut subscriber] = [0, 1, 2].map(|n| connect(&cluster, n));
        setter.expect("CONFIG SET notify-keyspace-events Q => -ERR CONFIG SET failed...");
        setter.expect("CONFIG SET notify-keyspace-events Eg$xe => +OK");
        subscriber.expect("PSUBSCRIBE __key* => [psubscribe __key* :1]");
        writer.expect("CONFIG GET notify-* => [notify-keyspace-events g$xeE]");
        writer.expect("RPUSH of-another-class 1 => :1\nSET k v PX 50 => +OK");
        let heard = [(); 3].map(|()| hear(&mut subscriber));
        assert_eq!(heard, ["set", "expire", "expired"].map(|e| format!("__keyevent@0__:{e} k")));

        cluster.client().await.put("by-grpc", "v").await.unwrap();
        assert_eq!(hear(&mut subscriber), "__keyevent@0__:set by-grpc");

        setter.expect("CONFIG SET notify-keyspace-events Ke => +OK");
        let cache = ["namespace", "set", "db2", "--max-bytes", "1MiB", "--policy", "cache"];
        cluster.command(&cache).succeeded();
        writer.expect("SELECT 2 => +OK");
        (0..200).for_each(|n| drop(writer.call(&["SET", &n.to_string(), &"v".repeat(10_000)])));
        let heard = hear(&mut subscriber);
        let key = heard.strip_prefix("__keyspace@2__:").and_then(|h| h.strip_suffix(" evicted"));
        assert_eq!(writer.call(&["EXISTS", key.expect(&heard)]).number(), 0);
    });
}

#[test]
fn each_event_comes_once_through_a_failover_and_the_setting_survives_a_restart() {
    run(async {
        let mut cluster = start().await;
        connect(&cluster, 0).expect("CONFIG SET notify-keyspace-events El => +OK");
        cluster.kill_all();
        cluster.start_stopped();
        cluster.converge().await;
        let [mut writer, mut subscriber] = [1, 2].map(|n| connect(&cluster, n));
        for wire in [&mut writer, &mut subscriber] {
            until("the setting", async || wire.say("CONFIG GET notify-*").items[1].text == b"lE")
                .await;
        }
        subscriber.expect("PSUBSCRIBE __keyevent@0__:* => [psubscribe __keyevent@0__:* :1]");
        let mut expected = BTreeSet::new();
        for n in 0..400 {
            if n == 200 {
                cluster.nodes[0].kill();
            }
            // A retry changes nothing, if the first try took effect.
            let push =
                "if redis.call('exists', KEYS[1]) == 0 then redis.call('lpush', KEYS[1], 1) end";
            while writer.call(&["EVAL", push, "1", &n.to_string()]).marker == b'-' {}
            expected.insert(format!("__keyevent@0__:lpush {n}"));
        }
        while !expected.is_empty() {
            let heard = hear(&mut subscriber);
            assert!(expected.remove(&heard), "{heard} came twice");
        }
    });
}
