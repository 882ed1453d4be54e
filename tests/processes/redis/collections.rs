//! What every kind of key has in common, and what the comparison with Valkey cannot show.

use ringkeep_client::Kind;

use super::wire::Wire;
use super::{connect, start};
use crate::harness::{run, until};

/// Makes a small and a large key of each kind that only Redis commands can build.
pub const FILL: &str = "
    for size, count in pairs({small = 3, large = 2500}) do
        for n = 1, count do
            redis.call('zadd', 'z' .. size, n / 7, '\\255' .. n)
            redis.call('xadd', 'x' .. size, n .. '-1', 'field', n)
            redis.call('setbit', 'b' .. size, n * 211, 1)
            redis.call('pfadd', 'p' .. size, n)
            redis.call('hset', 'h' .. size, n, n)
        end
        redis.call('hpexpireat', 'h' .. size, 4000000000000, 'fields', 1, 2)
        redis.call('xgroup', 'create', 'x' .. size, 'g', 0)
        redis.call('xgroup', 'createconsumer', 'x' .. size, 'g', 'idle')
        redis.call('xreadgroup', 'group', 'g', 'c', 'count', count - 1, 'streams', 'x' .. size, '>')
        redis.call('xack', 'x' .. size, 'g', '1-1')
        redis.call('xdel', 'x' .. size, count .. '-1')
        redis.call('expire', 'z' .. size, 4294967295)
    end
    redis.call('xgroup', 'create', 'xempty', 'g', '$', 'mkstream')";

/// Fails unless both have the same keys of [`FILL`].
#[track_caller]
pub fn assert_same_keys(wires: &mut [Wire; 2]) {
    let reads = "ZRANGE z% 0 -1 WITHSCORES;XRANGE x% - +;XPENDING x% g;XINFO GROUPS x%;GET b%;PFCOUNT p%;\
                 HMGET h% 1 2 3;HLEN h%;HTTL h% FIELDS 1 1;XINFO GROUPS xempty";
    for read in
        ["small", "large"].iter().flat_map(|size| reads.split(';').map(|r| r.replace('%', size)))
    {
        let [first, second] = wires.each_mut().map(|wire| wire.say(&read));
        assert!(first.marker != b'-' && first == second, "{read}: {first:.200?}");
    }
    for read in ["EXPIRETIME zsmall", "EXPIRETIME zlarge", "HEXPIRETIME hlarge FIELDS 1 2"] {
        let [first, second] = wires.each_mut().map(|wire| wire.say(read));
        let [first, second] = [&first, &second].map(|at| at.items.first().unwrap_or(at).number());
        assert!(first > 3_999_999_000 && (first - second).abs() < 100, "{read}: {first}, {second}");
    }
    for wire in wires {
        wire.expect("XADD xsmall 3-1 a b => -ERR The ID specified in XADD is equal or smaller...");
    }
}

#[test]
fn every_kind_travels_whole_through_a_backup_an_export_and_a_move() {
    run(async {
        let (mut old, new) = (start().await, start().await);
        let mut wire = connect(&old, 0);
        assert_eq!(wire.call(&["EVAL", FILL, "0"]).marker, b'_');
        wire.say(r#"EVAL "for n = 1, 900 do redis.call('bf.add', 'f', n) end" 0"#);
        let (backup, lines) = (old.path("backup"), old.path("lines"));
        old.command(&["backup", &backup]).succeeded();
        old.command(&["export", &lines]).succeeded();
        new.command(&["restore", &backup]).succeeded();
        new.command(&["import", &lines, "--namespace", "db1"]).succeeded();
        for database in 0..2 {
            let mut wires = [connect(&old, 1), connect(&new, 2)];
            wires[1].say(&format!("SELECT {database}"));
            assert_same_keys(&mut wires);
            wires[1].expect("BF.MEXISTS f 1 500 900 => [:1 :1 :1]\nBF.INFO f FILTERS => :4");
        }
        let zset = old.client().await.get("zlarge").omit_value().await.unwrap().unwrap();
        assert_eq!(zset.kind, Kind::SortedSet);

        let address = old.start_node().await;
        old.change(&["add", &address, "--yes"]).await;
        old.assert_identical().await;
    });
}

#[test]
fn every_kind_expires_and_is_watched_and_sorted_sets_and_streams_count_toward_a_budget() {
    run(async {
        let cluster = start().await;
        let (mut wire, mut other) = (connect(&cluster, 0), connect(&cluster, 1));
        let writes = ["ZADD k 1 m%", "XADD k * f %", "SETBIT k 9999% 1", "PFADD k %", "BF.ADD k %"];
        for write in writes {
            wire.say(&write.replace('%', "1"));
            wire.expect("WATCH k => +OK");
            other.say(&write.replace('%', "2"));
            wire.expect("MULTI => +OK\nPING => +QUEUED\nEXEC => nils\nPEXPIRE k 50 => :1");
            until("it expires", async || wire.say("EXISTS k").number() == 0).await;
        }
        wire.expect("BF.ADD f a => :1\nTYPE f => +bloomfltr\nDEL f => :1\nBF.EXISTS f a => :0");
        wire.expect("BF.ADD f a => :1\nFLUSHDB => +OK\nBF.EXISTS f a => :0");
        wire.expect(
            "BF.RESERVE f 0.001 1 NONSCALING => +OK\nBF.MADD f a b => [:1 -ERR non scaling...",
        );

        cluster.command(&["namespace", "set", "db1", "--max-bytes", "64KiB"]).succeeded();
        let cache = ["namespace", "set", "db2", "--max-bytes", "1MiB", "--policy", "cache"];
        cluster.command(&cache).succeeded();
        let large = "m".repeat(100_000);
        wire.expect("SELECT 1 => +OK");
        for write in [["ZADD", "k", "1", &large].as_slice(), &["XADD", "k", "*", "f", &large]] {
            assert!(wire.call(write).text().starts_with("OOM"));
        }
        wire.expect("SELECT 2 => +OK");
        (0..400).for_each(|n| drop(wire.call(&["ZADD", &n.to_string(), "1", &large[..10_000]])));
        until("most are evicted", async || wire.say("DBSIZE").number() <= 110).await;
    });
}

#[test]
fn a_field_that_expires_is_a_change_of_its_hash() {
    run(async {
        let cluster = start().await;
        let mut wire = connect(&cluster, 0);
        wire.expect("HSET h name Ada email e age 36 => :3\nHKEYS h => [name email age]");
        wire.expect("HPEXPIRE h 300 FIELDS 1 email => [:1]\nWATCH h => +OK");
        until("the field goes", async || wire.say("HLEN h").number() == 2).await;
        wire.expect("MULTI => +OK\nPING => +QUEUED\nEXEC => nils\nHGET h email => nil");
        wire.expect("HPEXPIRE h 50 FIELDS 2 name age => [:1 :1]");
        // Nothing reads it meanwhile.
        until("the hash goes", async || wire.say("DBSIZE").number() == 0).await;
    });
}

#[test]
fn scripts_functions_and_subscribers_are_known_to_every_node() {
    run(async {
        let mut cluster = start().await;
        let [mut first, mut second, mut third] = [0, 1, 2].map(|n| connect(&cluster, n));
        let sha = first.say(r#"SCRIPT LOAD "return 7""#).text();
        second.expect(&format!("EVALSHA {sha} 0 => :7"));
        let library = "#!lua name=l\nredis.register_function('add', function(k) return redis.call('incr', k[1]) end)";
        assert_eq!(first.call(&["FUNCTION", "LOAD", library]).text(), "l");
        third.expect("FCALL add 1 n => :1\nFCALL_RO add 1 n => -ERR Can not execute...");

        second.expect("SUBSCRIBE news => [subscribe news :1]");
        third.expect("SSUBSCRIBE news => [ssubscribe news :1]");
        until("it is counted", async || first.say("PUBSUB NUMSUB news").items[1].number() == 1)
            .await;
        until("it is reached", async || first.say("SPUBLISH news m").number() == 1).await;
        assert_eq!(third.replies(1), ["[smessage news m]"]);
        first.expect("PUBSUB CHANNELS n* => [news]\nPUBSUB SHARDNUMSUB news => [news :1]");

        cluster.kill_all();
        cluster.start_stopped();
        cluster.converge().await;
        connect(&cluster, 1).expect("FCALL add 1 n => :2");
    });
}

#[test]
#[ignore = "takes long; run tests/faults lengthy"]
fn lengthy_many_keys_and_long_lists_are_within_the_limits() {
    run(async {
        let cluster = start().await;
        let mut wire = connect(&cluster, 0);
        let mut with_numbers = |head: &[&str], count| {
            let numbers = (0..count).map(|n: u32| n.to_string());
            wire.call(&Vec::from_iter(head.iter().map(|word| word.to_string()).chain(numbers)))
        };
        assert_eq!(with_numbers(&["MSET"], 24_000).text(), "OK");
        assert_eq!(with_numbers(&["DEL"], 24_000).number(), 12_000);
        assert_eq!(with_numbers(&["RPUSH", "l"], 150_000).number(), 150_000);
        for item in (0..300).map(|n| 7 + n * 13) {
            wire.expect(&format!("LREM l 1 {item} => :1"));
        }
        wire.expect("LINSERT l BEFORE 9 x => :149701\nRENAME l log => +OK");
        wire.expect("LTRIM log -100 -1 => +OK\nLRANGE log 0 0 => [149900]");
        wire.expect("EXPIREAT log 9999999999 => :1\nEXPIRETIME log => :9999999999");
    });
}

#[test]
fn a_hash_whose_fields_keep_expiring_can_be_read_whole_and_imported() {
    run(async {
        let cluster = start().await;
        let mut wire = connect(&cluster, 0);
        let fill = "for n = 1, 20000 do redis.call('hsetex', 'h', 'px', 500 + n * 5, 'fields', 1, n, n) end";
        wire.call(&["EVAL", fill, "0"]);
        until("they begin to go", async || wire.say("HLEN h").number() < 20_000).await;
        assert!(wire.say("HGETALL h").items.len() > 2_000);
        wire.expect("COPY h a => :1");

        let (file, rest) =
            (cluster.path("lines"), r#"{"key": "k", "continued": true, "hash": {"%": "v"}}"#);
        let first =
            r#"{"key": "k", "ttl_ms": 900000, "expiring_hash": [["brief", "v", 1]]}"#.to_owned();
        let lines = [first].into_iter().chain((0..5).map(|n| rest.replace('%', &n.to_string())));
        std::fs::write(&file, Vec::from_iter(lines).join("\n")).unwrap();
        cluster.command(&["import", &file]).succeeded();
        wire.expect("HMGET k 0 4 => [v v]");
        assert!(wire.say("TTL k").number() > 700);
    });
}
