//! Moving in from a real Valkey while it is written to, and back out.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::thread;
use std::time::{Duration, Instant};

use rustix::process::Signal;
use serde_json::json;

use super::collections::{FILL, assert_same_keys};
use super::valkey::Valkey;
use super::wire::Wire;
use super::{connect, start};
use crate::harness::{Background, PATIENCE, run};

/// As hosting services have it.
const MANAGED: &str = "user default on nopass ~* &* +@all -config -psync -sync -replconf -debug";
/// One for each kind, whose number is the key's, modulo their count. `%` is the key.
const WRITES: [&str; 10] = [
    "SET % value-#",
    "SET % value-# EX 9000",
    "HSET % field-# v",
    "RPUSH % #",
    "SADD % #",
    "ZADD % #.5 member-#",
    "XADD % * field #",
    "SETBIT % # 1",
    "PFADD % #",
    "HSETEX % EX 9000 FIELDS 1 field-# v",
];
const WRITES_PER_SECOND: u32 = 2_000;

fn write_of(key: usize, number: usize) -> String {
    WRITES[key % WRITES.len()]
        .replace('%', &format!("key:{key}"))
        .replace('#', &(number % 500).to_string())
}

fn send_all(wire: &mut Wire, commands: &[String]) {
    wire.post(&commands.join("\n"));
    assert!(wire.replies(commands.len()).iter().all(|reply| !reply.starts_with('-')));
}

/// Returns the rate that it has kept.
fn write_until(is_over: &AtomicBool, mut wire: Wire, keys: usize) -> f64 {
    let (began, mut rng, mut sent) = (Instant::now(), fastrand::Rng::with_seed(1), 0);
    while !is_over.load(Relaxed) {
        let command = |_| match (rng.u8(..20), rng.usize(..keys + keys / 10)) {
            (0, key) => format!("DEL key:{key}"),
            (1, key) => format!("PEXPIRE key:{key} {}", rng.u32(1..2_000)),
            (2, key) => format!("PERSIST key:{key}"),
            (_, key) => write_of(key, rng.usize(..)),
        };
        send_all(&mut wire, &Vec::from_iter((0..20).map(command)));
        sent += 20;
        thread::sleep(
            (Duration::from_secs(1) * sent / WRITES_PER_SECOND).saturating_sub(began.elapsed()),
        );
    }
    f64::from(sent) / began.elapsed().as_secs_f64()
}

async fn until_it_says(import: &mut Background, words: &str) -> String {
    loop {
        // Without a terminal, it shows no progress during a copy.
        let line = import.line_within(5 * PATIENCE).await;
        if line.contains(words) {
            return line;
        }
    }
}

/// Returns for how long the writers had to stop.
async fn move_live(keys: usize) -> Duration {
    let (cluster, valkey) = (start().await, Valkey::configured(MANAGED, "--port {port}").await);
    let (mut theirs, url) = (Wire::connect(&valkey.address), format!("redis://{}", valkey.address));
    for page in Vec::from_iter(0..keys).chunks(1_000) {
        send_all(&mut theirs, &Vec::from_iter(page.iter().map(|&key| write_of(key, key))));
    }
    theirs.call(&["EVAL", FILL, "0"]);
    theirs.expect("CONFIG GET save => -NOPERM...\nSET gone-in-the-gap 1 => +OK");
    let (is_over, wire) = (Arc::new(AtomicBool::new(false)), Wire::connect(&valkey.address));
    let own = is_over.clone();
    let writer = thread::spawn(move || write_until(&own, wire, keys));

    let (began, mut import) = (Instant::now(), cluster.spawn(&["import", &url, "--follow"]));
    until_it_says(&mut import, "To finish").await;
    println!("{keys} keys: caught up after {:.1?}", began.elapsed());
    theirs.post("MULTI\nCLIENT KILL FLAGS t\nDEL gone-in-the-gap\nEXEC");
    assert_eq!(theirs.replies(4)[3], "[:1 :1]");
    until_it_says(&mut import, "copied again").await;
    until_it_says(&mut import, "To finish").await;
    println!("caught up again after {:.1?}", began.elapsed());
    println!("{}", until_it_says(&mut import, "To finish").await);

    // Redis names no key for these.
    theirs.expect("XACK xlarge g 2-1 => :1\nXGROUP CREATE key:6 late 0 MKSTREAM => +OK\nXGROUP DESTROY xempty g => :1");
    theirs.expect("XGROUP CREATE xempty g2 0 => +OK");
    is_over.store(true, Relaxed);
    let (rate, stopped_at) = (writer.join().unwrap(), Instant::now());
    import.signal(Signal::INT);
    let ((code, rest), stopped_for) = (import.finish().await, stopped_at.elapsed());
    assert!(code == Some(0) && rest.contains("Drained"), "{rest}");
    let (began, verdict) = (
        Instant::now(),
        cluster.command(&["import", &url, "--verify", "--json"]).succeeded().json(),
    );
    println!(
        "under {rate:.0} writes a second; drained in {stopped_for:.2?}; {verdict} in {:.1?}",
        began.elapsed()
    );
    assert!(verdict["different"] == 0 && verdict["compared"].as_u64() > Some(keys as u64 / 2));
    let mut ours = connect(&cluster, 0);
    ours.expect("EXISTS gone-in-the-gap => :0");
    assert_same_keys(&mut [ours, theirs]);
    stopped_for
}

#[test]
#[ignore = "needs Valkey; run `tests/faults tools`"]
fn with_tools_a_live_move_survives_a_cut() {
    run(async { _ = move_live(5_000).await });
}

#[test]
#[ignore = "measures; run `tests/faults move`"]
fn at_full_size_a_live_move_stops_the_writers_for_under_five_seconds() {
    run(async { assert!(move_live(1_000_000).await < Duration::from_secs(5)) });
}

#[test]
#[ignore = "needs Valkey; run `tests/faults tools`"]
fn with_tools_every_kind_goes_back_and_every_difference_is_found() {
    run(async {
        let (cluster, valkey) = (start().await, Valkey::start("--port {port}").await);
        let (mut ours, mut theirs) = (connect(&cluster, 0), Wire::connect(&valkey.address));
        let url = format!("redis://{}", valkey.address);
        ours.call(&["EVAL", FILL, "0"]);
        send_all(&mut ours, &Vec::from_iter((0..30).map(|n| write_of(n % 10, n))));
        cluster.command(&["export", &url]).succeeded();
        assert_eq!(theirs.say("DBSIZE"), ours.say("DBSIZE"));
        let verify = || cluster.command(&["import", &url, "--verify", "--json"]);
        assert_eq!(verify().succeeded().json()["compared"], 21);
        let mut wires = [ours, theirs];
        assert_same_keys(&mut wires);

        let changes = "APPEND key:0 x;PERSIST key:1;HSET key:2 field-2 w;LMOVE key:3 key:3 LEFT RIGHT;SPOP key:4;\
            ZINCRBY key:5 1 member-5;XTRIM key:6 MAXLEN 1;SETBIT key:7 7 0;DEL key:8;\
            HPERSIST key:9 FIELDS 1 field-9;XACK xlarge g 2-1;SET extra 1";
        send_all(&mut wires[1], &Vec::from_iter(changes.split(';').map(String::from)));
        let different = verify();
        different.assert_failed(1, "different");
        let verdict = different.json();
        assert_eq!(verdict["different"], 12, "{verdict}");
        let named = ["key:1", "key:8", "extra"].map(|key| &verdict["keys"][key]);
        assert_eq!(named, ["has another TTL", "only in Ringkeep", "only in Redis"]);

        // It would delete keys, so it needs leave.
        cluster.command(&["import", &url, "--follow"]).assert_failed(3, "--yes");
        let mut import = cluster.spawn(&["import", &url, "--follow", "--verify", "--yes"]);
        until_it_says(&mut import, "To finish").await;
        wires[1].expect("SWAPDB 0 1 => +OK\nSET swapped 1 => +OK");
        import.signal(Signal::INT);
        let (code, rest) = import.finish().await;
        assert!(code == Some(0) && rest.contains("no difference"), "{rest}");
    });
}

#[test]
#[ignore = "needs Valkey; run `tests/faults tools`"]
fn with_tools_a_dry_run_says_whether_the_workload_fits() {
    run(async {
        let flags =
            "--port {port} --maxmemory 100mb --maxmemory-policy allkeys-lru --requirepass secret";
        let (cluster, valkey) = (start().await, Valkey::start(flags).await);
        let (mut theirs, url) =
            (Wire::connect(&valkey.address), format!("redis://:secret@{}", valkey.address));
        theirs.expect("AUTH secret => +OK\nSET k v => +OK\nZADD z 1 m => :1\nSAVE => +OK");
        let text = cluster.command(&["import", &url, "--dry-run"]).succeeded().stdout;
        let next = "It fits. Run next:\n  ringkeep namespace set default --policy cache --max-bytes 104857600\n";
        assert!(
            text.contains(next)
                && text.ends_with("--follow --verify\n")
                && !text.contains("secret"),
            "{text}"
        );

        theirs.say("DUMP k");
        theirs.say("CONFIG SET notify-keyspace-events Ex");
        theirs.call(&[
            "FUNCTION",
            "LOAD",
            "#!lua name=own\nredis.register_function('f', function() end)",
        ]);
        theirs.call(&["SET", &"k".repeat(9_000), "v"]);
        let fit = &cluster.command(&["import", &url, "--dry-run", "--json"]).json()["fit"];
        let found = ["fits", "missing_commands", "missing_operator_commands", "skipped_count"]
            .map(|name| &fit[name]);
        assert_eq!(json!(found), json!([false, { "DUMP": 1 }, ["SAVE"], 1]));
        assert_eq!(
            json!([fit["function_libraries"], fit["notify_keyspace_events"]]),
            json!([["own"], "xE"])
        );
        connect(&cluster, 0).expect("DBSIZE => :0");
    });
}
