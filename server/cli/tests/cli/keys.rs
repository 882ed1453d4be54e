//! The commands on keys, and `bench`.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;

use serde_json::json;

use crate::harness::*;

#[test]
fn keys_are_written_read_and_deleted() {
    let cluster = Cluster::new(1);
    let run = |line: &str| cluster.run(line);
    run("get k").fails(1, "not found");
    assert_eq!(run("get k --json").json(1), json!({ "found": false }));
    assert_eq!(run("put k -5").ok(), "OK\n");
    assert_eq!(run("get k").ok(), "-5\n");
    assert_eq!(run("get k --local --raw").ok(), "-5");
    run("get k --namespace other").fails(1, "namespace other");
    assert_eq!(run("put k new --previous").ok(), "-5\n");
    assert_eq!(run("del k --previous").ok(), "new\n");
    run("del k").fails(1, "not found");
}

#[test]
fn a_failed_condition_has_status_1_and_changes_nothing() {
    let cluster = Cluster::new(1);
    let run = |line: &str| cluster.run(line);
    run("put k a --if-present").fails(1, "condition");
    let version = run("put k a --if-absent --json").json(0)["version"].take();
    let record = json!({ "found": true, "key": "k", "value": "a", "version": version });
    for line in ["put k b --if-absent", "put k b --if-version 1", "del k --if-value b"] {
        run(line).fails(1, "condition");
        assert_eq!(run("get k --json").json(0), record);
    }
    let refused = json!({ "applied": false, "previous": { "value": "a", "version": version } });
    assert_eq!(run("put k b --if-absent --previous --json").json(1), refused);
    run(&format!("put k b --if-version {version}")).ok();
    assert_eq!(run("del k --if-value b --json").json(0), json!({ "deleted": true }));
}

#[test]
fn a_ttl_is_set_kept_read_and_removed() {
    let cluster = Cluster::new(1);
    let run = |line: &str| cluster.run(line);
    let minutes = || run("ttl k --json").json(0)["ttl_ms"].as_u64().map(|ms| ms / 60_000);
    run("ttl k 1h").fails(1, "not found");
    run("put k a --ttl 1h").ok();
    run("put k b --keep-ttl").ok();
    assert!(matches!(minutes(), Some(50..=60)));
    assert_eq!(run("ttl k --remove").ok(), "none\n");
    assert_eq!(minutes(), None);
    assert_eq!(run("ttl k 50ms").ok(), "50ms\n");
    eventually("the key expires", || run("get k").code == Some(1));
    run("incr k --ttl 2h").ok();
    assert!(matches!(minutes(), Some(110..=120)));
}

#[test]
fn a_counter_neither_overflows_nor_reads_text() {
    let cluster = Cluster::new(1);
    let run = |line: &str| cluster.run(line);
    assert_eq!(run("incr n").ok(), "1\n");
    assert_eq!(run("incr n -3").ok(), "-2\n");
    let error = run("incr n -9223372036854775808 --json").error(3);
    assert_eq!((&error["kind"], &error["code"]), (&json!("refused"), &json!("overflow")));
    assert_eq!(run("get n").ok(), "-2\n");
    run("put n text").ok();
    assert_eq!(run("incr n --json").error(3)["code"], "not_an_integer");
}

#[test]
fn any_bytes_within_the_limits_come_back() {
    let cluster = Cluster::new(1);
    let value: Vec<u8> = (0..=255).cycle().take(8 << 20).collect();
    cluster.command("put --stdin").arg(OsStr::from_bytes(b"\xff\n\x1b")).feed(&value).ok();
    assert!(cluster.run("get /wob --key-base64 --raw").stdout == value);
    cluster.command("put big --stdin").feed(&vec![0; (8 << 20) + 1]).fails(3, "8 MiB");
    cluster.run(&format!("put {} v", "k".repeat(8_193))).fails(3, "8 KiB");
    assert_eq!(cluster.run("scan").ok(), "\\xff\\n\\x1b\n");
    assert_eq!(cluster.run("scan --json").json(0)["key_base64"], "/wob");

    for line in ["get /wob --key-base64", "scan --values", "export -", "completions bash"] {
        let (reader, writer) = std::io::pipe().unwrap();
        drop(reader);
        let ran = cluster.command(line).stdout(writer).run();
        assert_eq!((ran.code, &*ran.stderr), (Some(0), ""), "{line} into a closed pipe");
    }
}

#[test]
fn prefixes_are_listed_and_deleted() {
    let cluster = Cluster::new(1);
    let run = |line: &str| cluster.run(line);
    for line in ["put b:2 y", "put a x", "put b:1 x", "put c x", "put b:3 x -n other"] {
        run(line).ok();
    }
    assert_eq!(run("scan").ok(), "a\nb:1\nb:2\nc\n");
    assert_eq!(run("scan b: --values").ok(), "b:1\tx\nb:2\ty\n");
    assert_eq!(run("scan --limit 2 --local").ok(), "a\nb:1\n");
    run("del --prefix b:").ok();
    assert_eq!(run("scan").ok(), "a\nc\n");
    run("del --all").ok();
    assert_eq!(run("scan").ok(), "");
    assert_eq!(run("scan -n other").ok(), "b:3\n");
}

#[test]
fn bench_leaves_nothing_and_touches_nothing() {
    let cluster = Cluster::new(1);
    cluster.run("put k v").ok();
    let report = cluster.run("bench --duration 200ms --concurrency 8 --json").json(0);
    assert!(["put", "get"].iter().all(|phase| report[phase]["operations"].as_u64() >= Some(8)));
    assert_eq!(cluster.run(&format!("scan -n {}", report["namespace"].as_str().unwrap())).ok(), "");
    assert_eq!(cluster.run("scan").ok(), "k\n");
}
