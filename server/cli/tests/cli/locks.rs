//! Who gets a lock and when; listing and breaking locks; fenced writes.

use rustix::process::Signal;
use serde_json::json;

use crate::harness::*;

#[test]
fn waiters_give_up_leave_or_get_their_turn() {
    let cluster = Cluster::new(1);
    let (mut holder, token) = cluster.hold("job --ttl 1h");
    for flags in ["--no-wait", "--wait 0", "--wait 200ms"] {
        cluster.lock(&format!("job --ttl 1h {flags}"), "echo ran").run().fails(1, "not obtained");
        assert_eq!(cluster.waiters("job"), 0, "{flags}");
    }
    assert_eq!(cluster.run("lock job --no-wait --json -- true").error(1)["code"], "not_acquired");
    cluster.run("lock job --no-wait -n other -- true").ok();
    cluster.run(&format!("lock {} -- true", "n".repeat(8_193))).fails(3, "8192");

    let [mut first, leaver, second] = [1, 2, 3].map(|place| {
        let waiter = cluster.contend("job --ttl 1h");
        eventually("it has queued", || cluster.waiters("job") == place);
        waiter
    });
    assert_eq!(leaver.stop(Signal::INT), Some(128 + 2));
    assert_eq!(cluster.waiters("job"), 2);

    holder.type_in("\n");
    assert_eq!(holder.wait(), Some(0));
    let first_token: u64 = first.line().parse().unwrap();
    first.type_in("\n");
    assert!(token < first_token && first_token < second.line().parse().unwrap());
}

#[test]
fn readers_and_permits_are_shared() {
    let cluster = Cluster::new(1);
    let attempt = |flags: &str| cluster.run(&format!("lock {flags} --no-wait -- true"));
    let _reader = cluster.hold("book --shared --ttl 1h");
    attempt("book --shared").ok();
    attempt("book").exits(1);

    let _two = cluster.hold("pool --semaphore 3 --permits 2 --ttl 1h");
    attempt("pool --semaphore 3").ok();
    attempt("pool --semaphore 3 --permits 2").exits(1);
    assert_eq!(attempt("pool --semaphore 4 --json").error(3)["code"], "size_mismatch");

    let table = cluster.run("locks").ok();
    let modes: Vec<_> = table.lines().filter_map(|row| row.split_whitespace().last()).collect();
    assert_eq!(modes, ["MODE", "shared", "2/3"]);
}

#[test]
fn locks_are_listed_and_broken() {
    let cluster = Cluster::new(1);
    let run = |line: &str| cluster.run(line);
    assert_eq!(run("locks").ok() + &run("locks --json").ok(), "");
    let (holder, token) = cluster.hold("job\x1b --ttl 1h");
    let _others = (cluster.contend("job\x1b --ttl 1h"), cluster.hold("other --ttl 1h"));
    eventually("one waits", || cluster.waiters("job") == 1);

    let lock = run("locks list job --json").json(0);
    let shown = &lock["holders"][0];
    assert_eq!((&lock["name"], &lock["holder_count"]), (&json!("job\x1b"), &json!(1)));
    assert_eq!(
        [&shown["token"], &shown["pid"], &shown["ttl_ms"]],
        [token, holder.pid(), 3_600_000]
    );
    let table = run("locks").ok();
    let rows: Vec<Vec<_>> = table.lines().map(|row| row.split_whitespace().collect()).collect();
    let (pid, host) = (holder.pid().to_string(), shown["host"].as_str().unwrap());
    assert_eq!(rows[0], ["NAME", "HOLDER", "HOST", "TOKEN", "AGE", "WAITERS", "MODE"]);
    assert_eq!(rows[1][..4], [r"job\x1b", &pid, host, &token.to_string()]);
    assert_eq!(rows[1][5..], ["1", "exclusive"]);
    assert_eq!((rows[2][0], rows.len()), ("other", 3));

    run("locks break absent").fails(1, "not held");
    let break_with = |token| run(&format!("locks break job\x1b --json --token {token}"));
    assert_eq!(break_with(token + 1).json(1), json!({ "broken": false, "holders": 0 }));
    assert_eq!(break_with(token).json(0), json!({ "broken": true, "holders": 1 }));
    assert!(run("locks list job").ok().contains("exclusive,broken"));
}

#[test]
fn a_fenced_write_needs_the_holders_token() {
    let cluster = Cluster::new(1);
    let (mut holder, token) = cluster.hold("{job} --ttl 1h");
    let fenced = |line: &str| cluster.run(&format!("{line} --json --fence {{job}}={token}"));
    let writes =
        ["put {job}n 1", "incr {job}n", "ttl {job}n 1h", "ttl {job}n --remove", "del {job}n"];
    writes.iter().for_each(|line| _ = fenced(line).ok());
    let elsewhere = (0..).map(|n| format!("k{n}")).find(|key| {
        let shard = |key: &str| ringkeep_proto::slot::shard_of(key.as_bytes(), 4);
        shard(key) != shard("{job}")
    });
    fenced(&format!("incr {}", elsewhere.unwrap())).ok();

    holder.type_in("\n");
    assert_eq!(holder.wait(), Some(0));
    cluster.run("put {job}n 5").ok();
    let before = cluster.run("get {job}n --json").json(0);
    for line in writes {
        let error = fenced(line).error(3);
        assert_eq!([&error["kind"], &error["code"]], ["refused", "stale_token"], "{line}");
    }
    assert_eq!(cluster.run("get {job}n --json").json(0), before);
}
