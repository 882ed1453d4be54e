//! `ringkeep import redis://`, from a real Valkey.

use std::time::Instant;

use serde_json::json;

use super::collections::{FILL, assert_same_keys};
use super::valkey::Valkey;
use super::wire::Wire;
use super::{connect, start};
use crate::harness::{ringkeep, run, until};

#[test]
#[ignore = "needs Valkey; run `tests/faults tools`"]
fn with_tools_a_secured_server_is_copied_but_for_what_is_too_large() {
    run(async {
        let cluster = start().await;
        let certs = cluster.path("theirs");
        ringkeep(&["certs", &certs, "localhost"]).succeeded();
        let [ca, cert, key] =
            ["ca", "cert", "key"].map(|name| format!("{certs}/node-localhost/{name}.pem"));
        let valkey = Valkey::start(&format!(
            "--port {{port}} --tls-port {{other}} --tls-cert-file {cert} --tls-key-file {key} --tls-auth-clients no --requirepass s@cret"
        ))
        .await;
        let mut theirs = Wire::connect(&valkey.address);
        theirs.expect(
            r#"AUTH s@cret => +OK
               SELECT 3 => +OK
               SET "s\xff" "\x00\xfe" EX 9000 => +OK
               EVAL "for i = 1, 2600 do for c, k in pairs({rpush = 'l', sadd = 'e'}) do redis.call(c, k, i) end redis.call('hset', 'h', i, -i) end" 0 => nil
               EXPIRE l 9000 => :1
               SETRANGE long 9000000 x => :9000001
               EVAL "return redis.call('rpush', 'large', ('x'):rep(9e6))" 0 => :1"#,
        );
        theirs.call(&["EVAL", FILL, "0"]);
        let url = |password| format!("rediss://:{password}@localhost:{}/3", valkey.other_port);
        let import = |more: &[&str]| {
            cluster.command(
                &[&["import", &url("s%40cret"), "--json", "--redis-ca", &ca], more].concat(),
            )
        };
        let refused = cluster.command(&["import", &url("wrong"), "--redis-ca", &ca]);
        assert!(refused.code == Some(3) && !refused.stderr.contains(":wrong"), "{refused:?}");
        cluster.command(&["import", &url("s%40cret")]).assert_failed(3, "certificate");
        let keyed = cluster.command(&["import", &url("s%40cret"), "--redis-ca", &key]);
        keyed.assert_failed(2, "holds no certificate");
        // The imports below take it as a Windows editor saves it.
        let pem = std::fs::read_to_string(&ca).unwrap();
        std::fs::write(&ca, format!("\u{feff}{}", pem.replace('\n', "\r\n"))).unwrap();

        let mut ours = connect(&cluster, 0);
        let (dry, skipped) = (import(&["--dry-run"]), json!({ "too large": 1 }));
        assert_eq!((&dry.json()["skipped"], &dry.json()["imported"]), (&skipped, &json!(16)));
        ours.expect("SELECT 3 => +OK\nDBSIZE => :0\nSADD e stray => :1");
        for _ in 0..2 {
            let copied = import(&[]);
            copied.assert_failed(1, "partial");
            assert_eq!(
                copied.json()["kinds"],
                json!({ "string": 6, "hash": 3, "set": 1, "list": 1, "zset": 2, "stream": 3 })
            );
        }
        assert_eq!(ours.say("DBSIZE").number(), 16);
        ours.expect("GETRANGE long 8999999 -1 => \\x00x");
        for read in
            [r#"GET "s\xff""#, "LRANGE l 0 -1", "SMEMBERS e", "HVALS h", "HGET h 77", "TTL h"]
        {
            let [mut ours, mut theirs] = [ours.say(read), theirs.say(read)];
            [&mut ours, &mut theirs]
                .into_iter()
                .filter(|_| !read.starts_with('L'))
                .for_each(|reply| reply.items.sort());
            assert!(ours == theirs, "{read}");
        }
        assert!(
            ["TTL l", r#"TTL "s\xff""#]
                .iter()
                .all(|ttl| (8_000..=9_000).contains(&ours.say(ttl).number()))
        );
        // Each reads the other's HyperLogLog.
        ours.say("PFADD plarge one more");
        theirs.call(&[&b"SET"[..], b"plarge", &ours.say("GET plarge").text]);
        assert_same_keys(&mut [ours, theirs]);
    });
}

#[test]
#[ignore = "needs Valkey; run `tests/faults tools`"]
fn with_tools_every_primary_of_a_cluster_is_copied() {
    run(async {
        let (cluster, flags) =
            (start().await, "--port {port} --cluster-enabled yes --cluster-port {other}");
        let nodes = [Valkey::start(flags).await, Valkey::start(flags).await];
        let mut wires = [0, 1].map(|n| Wire::connect(&nodes[n].address));
        wires[0].expect("CLUSTER ADDSLOTSRANGE 0 8191 => +OK");
        let url = format!("redis://{}", nodes[0].address);
        cluster.command(&["import", &url]).assert_failed(3, "no primary");
        let meet =
            format!("CLUSTER MEET {} {}", nodes[0].address.replace(':', " "), nodes[0].other_port);
        wires[1].expect(&format!("CLUSTER ADDSLOTSRANGE 8192 16383 => +OK\n{meet} => +OK"));
        for wire in &mut wires {
            until("the Valkey cluster forms", async || {
                wire.say("CLUSTER INFO").text().contains("state:ok")
            })
            .await;
            // Each takes the keys of its own slots.
            (0..100).for_each(|n| drop(wire.say(&format!("SET k{n} {n}"))));
        }
        assert_eq!(
            cluster.command(&["import", &url, "--json"]).succeeded().json()["imported"],
            100
        );
        connect(&cluster, 0).expect("DBSIZE => :100\nMGET k1 k2 k3 => [1 2 3]");

        let target = wires[0].say("CLUSTER MYID").text();
        wires[1].expect(&format!("CLUSTER SETSLOT 9000 MIGRATING {target} => +OK"));
        cluster.command(&["import", &url]).assert_failed(3, "is moving slot 9000");
    });
}

#[test]
#[ignore = "needs Valkey; run `tests/faults tools`"]
fn with_tools_a_replica_is_copied_only_while_it_follows_its_primary() {
    run(async {
        let cluster = start().await;
        let primary = Valkey::start("--port {port} --repl-diskless-sync-delay 0").await;
        let replica = Valkey::start("--port {port}").await;
        let mut wire = Wire::connect(&replica.address);
        let import = |more: &[&str]| {
            cluster.command(&[&["import", &format!("redis://{}", replica.address)], more].concat())
        };
        // Nothing listens at the primary's other port.
        wire.expect(&format!("REPLICAOF 127.0.0.1 {} => +OK", primary.other_port));
        import(&[]).assert_failed(3, "link to its primary");
        import(&["--dry-run"]).assert_failed(3, "link to its primary");

        Wire::connect(&primary.address).expect("SET k v => +OK");
        wire.expect(&format!("REPLICAOF {} => +OK", primary.address.replace(':', " ")));
        let mut link_is = async |state: &str| {
            let line = format!("master_link_status:{state}");
            until(&line, async || wire.say("INFO replication").text().contains(&line)).await;
        };
        link_is("up").await;
        assert_eq!(import(&["--json"]).succeeded().json()["imported"], 1);
        let empty = cluster.command(&["import", &format!("redis://{}/1", replica.address)]);
        assert!(empty.stderr.contains("those with keys are 0"), "{empty:?}");

        drop(primary);
        link_is("down").await;
        import(&[]).assert_failed(3, "REPLICAOF NO ONE");
        wire.expect("REPLICAOF NO ONE => +OK");
        import(&[]).succeeded();
    });
}

#[test]
#[ignore = "needs Valkey; run `tests/faults tools`"]
fn with_tools_a_list_that_shifts_arrives_whole_or_is_reported() {
    run(async {
        let (cluster, valkey) = (start().await, Valkey::start("--port {port}").await);
        let mut wire = Wire::connect(&valkey.address);
        for (key, length) in [("short", 3_000), ("long", 110_000), ("still", 110_000)] {
            let fill = "for n = 1, ARGV[1] do redis.call('rpush', KEYS[1], n) end";
            wire.call(&["EVAL", fill, "1", key, &length.to_string()]);
        }
        let url = format!("redis://{}", valkey.address);
        let copied = std::thread::scope(|scope| {
            let import = scope.spawn(|| cluster.command(&["import", &url, "--json"]));
            while !import.is_finished() {
                wire.say("LMOVE short short LEFT RIGHT");
                wire.say("LPUSH long new");
            }
            import.join().unwrap()
        });
        copied.assert_failed(1, "partial");
        assert_eq!(copied.json()["skipped"], json!({ "list that shifted": 1 }));
        let mut ours = connect(&cluster, 0);
        ours.expect("EXISTS long => :0\nLLEN still => :110000\nLINDEX still -1 => 110000");
        let mut short =
            Vec::from_iter(ours.say("LRANGE short 0 -1").items.iter().map(|n| n.number()));
        short.sort();
        assert!(short == Vec::from_iter(1..=3_000));
    });
}

#[test]
#[ignore = "measures; run `tests/faults integrations`"]
fn at_scale_an_import_has_half_the_rate_of_puts() {
    run(async {
        let (cluster, valkey) =
            (start().await, Valkey::start("--port {port} --enable-debug-command yes").await);
        Wire::connect(&valkey.address).expect("DEBUG POPULATE 1000000 key 100 => +OK");
        let (puts, began) = (cluster.bench_puts(), Instant::now());
        let copied = cluster
            .command(&["import", &format!("redis://{}", valkey.address), "--json"])
            .succeeded();
        let rate = 1e6 / began.elapsed().as_secs_f64();
        println!("import: {rate:.0} keys a second, {:.2} times {puts:.0} puts", rate / puts);
        assert!(copied.json()["imported"].as_u64() >= Some(1_000_000) && rate >= puts / 2.0);
    });
}
