//! Bad input and stalled readers cost one connection, and bounded memory.

use super::wire::encode;
use super::{connect, start};
use crate::harness::{MIB, run, until};

#[test]
fn malformed_input_ends_only_its_own_connection() {
    run(async {
        let cluster = start().await;
        let mut bystander = connect(&cluster, 0);
        for input in [
            b"*1\r\n".repeat(100_000),
            b"*1\r\n$99999999999\r\n".into(),
            b"*2147483647\r\n".into(),
            vec![0xFF; 100_000],
        ] {
            let mut wire = connect(&cluster, 0);
            wire.send(&[b"PING\r\n", &input[..]].concat()).unwrap();
            assert_eq!(wire.read().text(), "PONG");
            assert!(wire.read().text().starts_with("ERR Protocol error") && wire.ends());
        }
        let mut browser = connect(&cluster, 0);
        browser.send(b"POST / HTTP/1.1\r\nHost: a\r\n\r\nSET a 1\r\n").unwrap();
        assert!(browser.ends());

        assert!(
            bystander.call(&["SET", &"k".repeat(8_193), "v"]).text().contains("the limit is 8192")
        );
        assert!(bystander.call(&["no\r\n+OK"]).text().contains("'no  +OK'"));
        bystander.expect("SETRANGE a 8388607 x => :8388608\nAPPEND a x => -ERR string exceeds...\nMGET a a a a a a a a a a a => -ERR the reply is past...\nDEL a => :1");
    });
}

#[test]
#[ignore = "takes long; run tests/faults lengthy"]
fn lengthy_readers_that_stall_cost_bounded_memory() {
    run(async {
        let cluster = start().await;
        let (mut bystander, value) = (connect(&cluster, 0), "x".repeat(MIB as usize));
        bystander.call(&["SET", "large", &value]);
        let stall = |_| {
            let mut wire = connect(&cluster, 0);
            wire.send(&encode(&["GET", "large"]).repeat(1_000)).unwrap();
            wire
        };
        let (_stalled, mut deaf): (Vec<_>, _) =
            ((0..12).map(stall).collect(), connect(&cluster, 0));
        deaf.say("SUBSCRIBE news");
        until("the subscriber is dropped", async || {
            bystander.call(&["PUBLISH", "news", &value]).number() == 0
        })
        .await;
        bystander.expect("INCR n => :1");
        // They have asked for 12 GiB.
        assert!(cluster.nodes[0].peak_resident_bytes() < 1_024 * MIB);
    });
}
