//! What the commands do beyond matching Valkey. "a", "b" and "c" are on three shards.

use std::collections::BTreeSet;

use ringkeep_client::{ErrorCode, Kind};

use super::wire::Wire;
use super::{connect, start};
use crate::harness::{run, until};

#[test]
fn any_node_serves_any_key_and_grpc_sees_the_same_data() {
    run(async {
        let cluster = start().await;
        let (client, [mut first, mut second]) =
            (cluster.client().await, [0, 1].map(|n| connect(&cluster, n)));
        client.with_namespace("db1").put("c", "by grpc").await.unwrap();
        first.expect(
            "MSET a 1 b 2 => +OK
             HSET h f 1 g 2 => :2
             PEXPIREAT h 4000000000123 => :1
             RENAME h c => +OK
             INCRBYFLOAT a 0.1 => 1.1
             INCR c => -WRONGTYPE ...
             DUMP z => -ERR unknown command \\'DUMP\\'...
             SET a 1 IFNE 2 => -ERR syntax error at \\'IFNE\\'
             SET a 1 EX 9999999999999 => -ERR the expire time is past the limit of 100,000 years",
        );
        second.expect(
            "MGET a b c => [1.1 2 nil]
             HMGET c g x => [2 nil]
             PEXPIRETIME c => :4000000000123
             MULTI => +OK
             DEL a b x => +QUEUED
             SELECT 1 => +QUEUED
             GET c => +QUEUED
             KEYS * => +QUEUED
             EXEC => [:2 +OK by grpc [c]]
             FLUSHDB => +OK
             DBSIZE => :0
             RK.SELECT default => +OK
             DBSIZE => :1",
        );
        assert_eq!(client.get("c").await.unwrap_err().code(), ErrorCode::WrongKind);
        assert_eq!(client.get("c").omit_value().await.unwrap().unwrap().kind, Kind::Hash);

        first.expect("WATCH a => +OK");
        second.expect("SET a 1 => +OK");
        second.expect("DEL a => :1");
        first.expect("MULTI => +OK\nSET b 1 => +QUEUED\nEXEC => nils\nEXISTS b => :0");

        // One failure in a pipeline is its command's alone.
        cluster.command(&["namespace", "set", "db2", "--max-bytes", "100"]).succeeded();
        let large = "x".repeat(200);
        first.expect(&format!("SELECT 2 => +OK\nSET a 1 => +OK\nSET b {large} => -OOM ...\nSET c 3 => +OK\nMGET a b c => [1 nil 3]"));

        let slots = first.say("CLUSTER SLOTS").items;
        let covered: i64 =
            slots.iter().map(|range| range.items[1].number() + 1 - range.items[0].number()).sum();
        assert_eq!(covered, 16_384);
    });
}

#[test]
fn a_cluster_client_that_adds_up_the_primaries_counts_each_key_once() {
    run(async {
        let mut cluster = start().await;
        cluster.settle_leaders().await;
        let mut wire = connect(&cluster, 0);
        wire.say(r#"EVAL "for n = 1, 100 do redis.call('set', n, n) end" 0"#);
        let slots = wire.say("CLUSTER SLOTS").items;
        let ports: BTreeSet<_> = slots.iter().map(|range| range.items[2].items[1].text()).collect();
        let mut counts = [0; 3];
        for mut primary in ports.iter().map(|port| Wire::connect(&format!("127.0.0.1:{port}"))) {
            primary.expect("GET 7 => 7");
            counts[0] += primary.say("DBSIZE").number() as usize;
            counts[1] += primary.say("KEYS *").items.len();
            counts[2] += scan(&mut [primary], "SCAN").len();
        }
        assert_eq!((ports.len(), counts), (3, [100; 3]));
        (0..3).for_each(|node| connect(&cluster, node).expect("DBSIZE => :100"));
    });
}

/// Goes through a cursor's pages, each on the next node.
fn scan(wires: &mut [Wire], command: &str) -> Vec<String> {
    let (mut cursor, mut found) = ("0".to_owned(), Vec::new());
    for page in 0.. {
        let reply = wires[page % wires.len()].say(&format!("{command} {cursor}"));
        found.extend(reply.items[1].items.iter().map(|item| item.text()));
        cursor = reply.items[0].text();
        if cursor == "0" {
            break;
        }
    }
    found.sort();
    found
}

#[test]
fn large_collections_page_move_and_come_back_from_a_backup() {
    run(async {
        let (old, new) = (start().await, start().await);
        let mut wires = [0, 1, 2].map(|n| connect(&old, n));
        let names: Vec<_> = (0..12_000).map(|n| format!("m{n:05}")).collect();
        let with = |head: &[&str], rest: &[String]| {
            Vec::from_iter(head.iter().map(|s| s.to_string()).chain(rest.iter().cloned()))
        };
        assert_eq!(wires[0].call(&with(&["SADD", "s"], &names)).number(), 12_000);
        assert_eq!(scan(&mut wires, "SSCAN s"), names);
        let popped: BTreeSet<_> = wires[1].say("SPOP s 500").items.into_iter().collect();
        assert_eq!(popped.len(), 500);
        wires[2].expect("RENAME s a => +OK\nEXPIRE a 9000 => :1\nSCARD a => :11500");

        // So many edits in the middle that the runs are merged several times.
        let (mut list, mut rng) = (names[..600].to_vec(), fastrand::Rng::with_seed(1));
        wires[0].call(&with(&["RPUSH", "l"], &list));
        for round in 0..30 {
            let mut edit = |n| {
                let (at, item) = (rng.usize(..list.len()), format!("new{round}.{n}"));
                if rng.bool() {
                    return format!("LREM l 1 {} => :1\n", list.remove(at));
                }
                list.insert(at, item.clone());
                format!("LINSERT l BEFORE {} {item} => :{}\n", list[at + 1], list.len())
            };
            wires[round % 3].expect(&String::from_iter((0..30).map(&mut edit)));
        }
        wires[0].expect("SELECT 3 => +OK");
        wires[0].call(&with(&["MSET"], &names[..2_000]));
        wires[1].expect("SELECT 3 => +OK");
        assert_eq!(
            scan(&mut wires[..2], "SCAN"),
            Vec::from_iter(names[..2_000].iter().step_by(2).cloned())
        );

        let file = old.path("backup");
        old.command(&["backup", &file]).succeeded();
        new.command(&["restore", &file]).succeeded();
        let mut restored = connect(&new, 0);
        restored.expect(&format!("LRANGE l 0 -1 => [{}]\nSCARD a => :11500", list.join(" ")));
        assert!((1..=9_000).contains(&restored.say("TTL a").number()));
        assert!(restored.say("SMEMBERS a").items.iter().all(|member| !popped.contains(member)));
    });
}

#[test]
#[ignore = "takes long; run tests/faults lengthy"]
fn lengthy_a_script_that_is_stopped_changes_nothing_and_one_that_errs_keeps_its_writes() {
    run(async {
        let cluster = start().await;
        connect(&cluster, 0).expect(
            r#"SET a 1 => +OK
               EVAL "redis.call('set', 'b', 1) while true do end" 0 => -ERR the script ran past the limit of 2 s...
               EVAL "redis.call('del', 'a') local s = 'x' while true do s = s .. s end" 0 => -ERR the script used more...
               EVAL "redis.call('set', 'c', 1) return nothing" 0 => -ERR user_script:1: Script attempted...
               MGET a b c => [1 nil 1]
               EVAL_RO "return redis.call('del', 'a')" 0 => -ERR Write commands are not allowed...
               EVAL "for _, key in ipairs(redis.call('keys', '*')) do redis.call('del', key) end" 0 => nil
               DBSIZE => :0"#,
        );
    });
}

#[test]
fn messages_reach_subscribers_on_every_node() {
    run(async {
        let cluster = start().await;
        let [mut publisher, mut old, mut new] = [0, 1, 2].map(|n| connect(&cluster, n));
        old.expect("SUBSCRIBE news => [subscribe news :1]\nGET a => -ERR Can...\nPING => [pong ]");
        new.expect("HELLO 3 => %[server ...\nPSUBSCRIBE n* => >[psubscribe n* :1]\nGET a => nil");
        // A peer that was slow to answer is left out until it has answered a probe.
        until("both are reached", async || publisher.say("PUBLISH news 1").number() == 2).await;
        publisher.say(r#"EVAL "redis.call('publish', 'news', 2)" 0"#);
        for (wire, last) in [(&mut old, "[message news 2]"), (&mut new, ">[pmessage n* news 2]")] {
            let after_ones = std::iter::repeat_with(|| format!("{:?}", wire.read()))
                .find(|m| !m.ends_with("1]"));
            assert_eq!(after_ones.unwrap(), last);
        }
    });
}

#[test]
fn locks_are_those_of_grpc_and_tickets_and_filters_work() {
    run(async {
        let cluster = start().await;
        let (client, [mut first, mut second]) =
            (cluster.client().await, [0, 1].map(|n| connect(&cluster, n)));
        let held = first.say("RK.LOCK a 3600000").items;
        let (token, lease) = (held[0].number(), held[1].text());
        let fenced = |reply| {
            format!(
                "MULTI => +OK\nRK.FENCE a {token} => +QUEUED\nINCR b => +QUEUED\nEXEC => {reply}"
            )
        };
        first.expect(&fenced("[+OK :1]"));
        let refused = "-ERR RK.FENCE guards only the writes of its own MULTI or script...";
        first.expect(&format!("RK.FENCE a {token} => {refused}\nRK.FENCE a 1 => {refused}"));
        let script =
            r#"EVAL "redis.call('rk.fence', 'a', ARGV[1]) return redis.call('incr', 'c')" 0"#;
        first.expect(&format!("{script} 1 => -LOCKLOST ...\n{script} {token} => :1"));
        second.expect("RK.LOCK a 1000 => nils");
        let waiters =
            async || client.describe_lock("a").await.unwrap().map_or(0, |lock| lock.waiter_count);
        let mut impatient = connect(&cluster, 2);
        impatient.send(b"RK.LOCK a 3600000 WAIT 3600000\r\n").unwrap();
        until("one waits", async || waiters().await == 1).await;
        second.send(b"RK.LOCK a 3600000 WAIT 3600000\r\n").unwrap();
        until("two wait", async || waiters().await == 2).await;
        drop(impatient);
        until("one has left", async || waiters().await == 1).await;
        first.expect(&format!("RK.RENEW {lease} => :3240000\nRK.UNLOCK {lease} => +OK\nRK.RENEW {lease} => -LOCKLOST ..."));
        assert!(second.read().items[0].number() > token);
        first.expect(&(fenced("-LOCKLOST ...") + "\nGET b => 1"));

        first.expect("SET row untagged => +OK");
        let void = first.say("RK.GET row 60000 TAG t").items[1].number();
        second.expect("RK.GET row 60000 WAIT 0 TAG t => [+BUSY nil]\nDEL row => :1");
        first.expect(&format!("RK.FILL row {void} 60000 old => :0"));
        let ticket = first.say("RK.GET row 60000 TAG t").items[1].number();
        first.expect(&format!("RK.FILL row {ticket} 600000 new => :1"));
        for change in ["INCR n => :6", "APPEND n 0 => :2", "SETRANGE n 1 0 => :2"] {
            let ticket = first.say("RK.GET n 60000 TAG numbers").items[1].number();
            first.expect(&format!("RK.FILL n {ticket} 600000 5 => :1\n{change}"));
            first.expect("RK.INVALIDATE TAG numbers => +OK\nGET n => nil");
        }
        let ticket = first.say("RK.GET n 60000 TAG numbers").items[1].number();
        first.expect(&format!("RK.FILL n {ticket} 600000 5 => :1\nRENAME n moved => +OK"));
        first.expect("RK.INVALIDATE TAG numbers => +OK\nGET moved => nil");
        second.expect(
            "RK.GET row 60000 => [+HIT new]
             RK.INVALIDATE TAG t => +OK
             GET row => nil
             BF.EXISTS f x => :0
             BF.MADD f x y x => [:1 :1 :0]
             BF.RESERVE f 0.01 100 => -ERR item exists
             BF.MEXISTS f y z => [:1 :0]
             BF.INFO f ITEMS => :2",
        );
    });
}

#[test]
fn a_list_of_one_rotates_onto_itself() {
    run(async {
        let cluster = start().await;
        let mut wire = connect(&cluster, 0);
        // Apart, so that each is stored before the next.
        for line in
            ["LPUSH l a b => :2", "RPOP l => a", "RPOPLPUSH l l => b", "LRANGE l 0 -1 => [b]"]
        {
            wire.expect(line);
        }
    });
}

#[test]
fn a_key_that_comes_and_goes_in_a_pipeline_is_noticed_and_every_delete_voids_a_ticket() {
    run(async {
        let cluster = start().await;
        let (mut watcher, mut writer) = (connect(&cluster, 0), connect(&cluster, 1));
        for come_and_go in
            ["SET k 1 => +OK\nDEL k => :1", "RPUSH k a => :1\nRPUSH k b => :2\nLPOP k 2 => [a b]"]
        {
            watcher.expect("WATCH k => +OK");
            writer.expect(come_and_go);
            watcher.expect("MULTI => +OK\nSET won 1 => +QUEUED\nEXEC => nils\nEXISTS won => :0");
        }
        for delete in ["GETDEL t => nil", "EXPIRE t 0 => :0", "DEL t => :0"] {
            let ticket = watcher.say("RK.GET t 60000").items[1].text();
            writer.expect(delete);
            watcher.expect(&format!("RK.FILL t {ticket} 1000 stale => :0"));
        }

        watcher.say("HELLO 3");
        watcher.say("SUBSCRIBE news");
        watcher.expect("AUTH default any => +OK");
        writer.expect(
            r#"PUBLISH news m => :1
            SCRIPT FLUSH BOGUS => -ERR...
            EVAL "return {big_number = '12'}" 0 => 12"#,
        );
    });
}
