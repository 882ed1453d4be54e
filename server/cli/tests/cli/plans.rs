//! A command that destroys something shows its plan and asks a person, and never asks a script.

use std::fs;

use serde_json::json;

use crate::harness::*;

/// Puts 100 keys of 100 bytes, from the file `keys`.
fn fill(cluster: &Cluster) {
    let line = |n| format!("{}\n", json!({ "key": format!("k{n:02}"), "value": "v".repeat(97) }));
    fs::write(cluster.dir.path().join("keys"), String::from_iter((0..100).map(line))).unwrap();
    cluster.run("import keys").ok();
}

fn count_keys(cluster: &Cluster) -> usize {
    cluster.run("scan").ok().lines().count()
}

/// The question is answered with no.
#[track_caller]
fn assert_asks(cluster: &Cluster, line: &str, plan: &str) {
    let shown = cluster.on_a_terminal(line, "n\n").exits(3);
    assert!(shown.contains(plan) && shown.contains("[y/N]"), "{shown}");
}

#[track_caller]
fn assert_does_not_ask(cluster: &Cluster, line: &str) {
    let shown = cluster.on_a_terminal(line, "").ok();
    assert!(!shown.contains("[y/N]"), "{shown}");
}

#[test]
fn a_change_of_a_namespace_is_asked_about_if_it_puts_keys_at_risk() {
    let cluster = Cluster::new(1);
    fill(&cluster);
    let before = cluster.run("namespace list").ok();
    let shrink = "namespace set default --policy cache --max-bytes 1000B";
    assert_eq!(
        cluster.run(&format!("{shrink} --dry-run --json")).json(0)["plan"],
        json!({ "keys": 100, "bytes": 10_000, "bytes_to_evict": 9_000 })
    );
    assert_asks(&cluster, shrink, "DELETED");
    assert_asks(&cluster, "namespace set default --policy cache", "stop being durable");
    assert_eq!(cluster.run("namespace list").ok(), before);

    assert_does_not_ask(&cluster, "namespace set empty --policy cache --max-bytes 1MiB");
    assert_does_not_ask(&cluster, "namespace set default --max-bytes 1000B");
    cluster.on_a_terminal("namespace set default --policy cache --max-bytes 2MiB", "y\n").ok();
    assert_does_not_ask(&cluster, "namespace set default --max-bytes 1MiB");
    assert_asks(&cluster, "namespace set default --max-bytes 1000B", "DELETED");
    assert_eq!(count_keys(&cluster), 100);

    assert_eq!(cluster.run(shrink).ok(), "Namespace default is a cache with a budget of 1000B.\n");
    eventually("it has evicted", || count_keys(&cluster) <= 10);
}

#[test]
fn a_bulk_delete_counts_its_keys_first() {
    let cluster = Cluster::new(1);
    for (line, keys) in
        [("del --prefix k1", 10), ("del --all", 100), ("namespace flush default", 100)]
    {
        fill(&cluster);
        let plan = cluster.run(&format!("{line} --dry-run --json")).json(0)["plan"].take();
        assert_eq!(plan, json!({ "keys": keys, "more": false }));
        assert_asks(&cluster, line, &format!("That is {keys} keys"));
        assert_eq!(count_keys(&cluster), 100);
        assert_does_not_ask(&cluster, &format!("{line} --yes"));
        assert_eq!(count_keys(&cluster), 100 - keys);
        assert_does_not_ask(&cluster, line);
    }
    fill(&cluster);
    cluster.run("del k00 --dry-run").fails(2, "--prefix and --all");
    assert_does_not_ask(&cluster, "del k00");
}

#[test]
fn replacing_keys_and_breaking_a_lock_are_asked_about() {
    let cluster = Cluster::new(1);
    fill(&cluster);
    cluster.run("put k00 newer").ok();
    let (_holder, token) = cluster.hold("job --ttl 1h");
    for (line, plan) in [("import keys", "holds 100 keys"), ("locks break job", &token.to_string())]
    {
        assert_eq!(cluster.run(&format!("{line} --dry-run --json")).json(0)["dry_run"], true);
        assert_asks(&cluster, line, plan);
    }
    assert_eq!(cluster.run("get k00").ok(), "newer\n");
    assert_eq!(cluster.run("locks --json").json(0)["holders"][0]["broken"], false);
    cluster.run("locks break job --token 1 --dry-run").exits(1);
    assert_does_not_ask(&cluster, "import keys -n empty");
}

#[test]
fn deleting_a_user_is_asked_about() {
    let cluster = Cluster::secure();
    cluster.run("user set app --right read:shop").ok();
    assert_eq!(cluster.run("user delete app --dry-run --json").json(0)["plan"]["name"], "app");
    cluster.run("user delete other --dry-run").exits(1);
    assert_asks(&cluster, "user delete app", "read:shop");
    assert!(cluster.run("user list").ok().contains("app"));
    cluster.on_a_terminal("user delete app", "y\n").ok();
    assert!(!cluster.run("user list").ok().contains("app"));
}
