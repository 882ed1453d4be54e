//! Setting, listing and flushing namespaces.

use serde_json::{Value, json};

use crate::harness::*;

#[test]
fn a_namespace_is_set_filled_listed_and_flushed() {
    let cluster = Cluster::new(1);
    let run = |line: &str| cluster.run(line);
    let listed = || -> Vec<Value> {
        run("namespace list --json").ok().lines().map(|line| line.parse().unwrap()).collect()
    };
    let table = run("namespace list").ok();
    let rows: Vec<Vec<_>> = table.lines().map(|row| row.split_whitespace().collect()).collect();
    assert_eq!(
        rows[1..],
        [["cache", "cache", "0", "0B", "none"], ["default", "store", "0", "0B", "none"]]
    );

    assert_eq!(
        run("namespace set small --max-bytes 10B").ok(),
        "Namespace small is a store with a budget of 10B.\n"
    );
    run("put a 12345678 -n small").ok();
    assert_eq!(run("put b 12345678 -n small --json").error(3)["code"], "namespace_full");
    assert_eq!(
        listed()[2],
        json!({"name": "small", "policy": "store", "max_bytes": 10, "keys": 1, "bytes": 9})
    );
    run("namespace flush small").ok();
    run("put b 12345678 -n small").ok();

    run("namespace set small --policy cache").ok();
    run("put c 12345678 -n small").ok();
    eventually("it has evicted", || listed()[2]["bytes"].as_u64().unwrap() <= 10);
    run("namespace set small --max-bytes none").ok();
    assert_eq!(
        (&listed()[2]["policy"], &listed()[2]["max_bytes"]),
        (&json!("cache"), &Value::Null)
    );

    assert!(run("namespace set shop.cache --max-bytes 1MiB").ok().contains("is a cache"));
    for (line, cause) in [
        ("set x", "--policy"),
        ("set x --max-bytes 0", "none"),
        ("set x --policy lru", "store"),
        ("flush a/b", "A-Z"),
    ] {
        run(&format!("namespace {line}")).fails(2, cause);
    }
}
