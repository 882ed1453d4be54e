//! `watch`. Keys share a hash tag where the order of their changes matters.

use std::io::{BufRead, BufReader};
use std::process::Stdio;

use rustix::process::Signal;
use serde_json::{Value, json};

use crate::harness::*;

fn watching(cluster: &Cluster, flags: &str) -> Running {
    let watch = Running::merged(&mut cluster.command(&format!("watch {flags}")));
    assert!(watch.line().contains("watching"));
    watch
}

#[test]
fn each_change_is_a_line() {
    let cluster = Cluster::new(1);
    let (prefix, mut key) = (watching(&cluster, "{a}"), watching(&cluster, "--key {a}1 --limit 2"));
    for line in ["put b x", "put {a}1 x -n other"] {
        cluster.run(line).ok();
    }
    for (line, printed) in [
        ("put {a}1 \x1b", &["put\t{a}1\t\\x1b"][..]),
        ("incr {a}10", &["put\t{a}10\t1"]),
        ("del {a}1", &["delete\t{a}1"]),
        ("put {a}2 x --ttl 10ms", &["put\t{a}2\tx", "expire\t{a}2"]),
        ("del --prefix {a}1", &["delete_prefix\t{a}1\tshard 3"]),
    ] {
        cluster.run(line).ok();
        printed.iter().for_each(|printed| assert_eq!(prefix.line(), *printed));
    }
    assert_eq!(key.rest(), ["put\t{a}1\t\\x1b", "delete\t{a}1"]);
    assert_eq!(key.wait(), Some(0));
    assert_eq!(prefix.stop(Signal::INT), Some(0));
}

#[test]
fn a_watch_lists_first_and_resumes_from_any_cursor() {
    let cluster = Cluster::new(1);
    let version = cluster.run("put {a}0 old --json").json(0)["version"].take();
    let watch = Running::merged(&mut cluster.command("watch {a} --list --json --limit 3"));
    let listed = json!({
        "kind": "put", "key": "{a}0", "value": "old", "revision": version, "shard": 3, "listed": true
    });
    assert_eq!(watch.json(), listed);
    let start = watch.json()["watching"].take();
    for line in ["put {a}1 x", "put {a}2 y", "del {a}0"] {
        cluster.run(line).ok();
    }
    let changes = [(); 3].map(|()| watch.json());
    assert_eq!(changes.each_ref().map(|change| &change["key"]), ["{a}1", "{a}2", "{a}0"]);
    assert!(watch.rest().is_empty());

    let resume = |prefix: &str, line: &Value| {
        let cursor = line["cursor"].as_str().unwrap();
        cluster.run(&format!("watch {prefix} --json --limit 1 --cursor {cursor}"))
    };
    for (before, change) in [&start, &changes[0], &changes[1]].into_iter().zip(&changes) {
        let resumed = resume("{a}", before).json(0);
        assert_eq!((&resumed["key"], &resumed["revision"]), (&change["key"], &change["revision"]));
    }
    resume("{b}", &start).fails(3, "another namespace, key or prefix");
    cluster.run("watch {a} --cursor AAAA").fails(3, "damaged");
}

#[test]
fn a_cursor_that_is_too_old_is_a_resync() {
    let cluster = Cluster::new(1);
    let start = Running::merged(&mut cluster.command("watch {a} --json")).json();
    let cursor = start["watching"]["cursor"].as_str().unwrap();
    // Twice the history that a shard keeps here.
    let record = |n| format!("{}\n", json!({ "key": format!("{{a}}{n:08000}"), "value": "" }));
    cluster.command("import -").feed((0..1_000).map(record).collect::<String>().as_bytes()).ok();
    let resume = |flags| cluster.run(&format!("watch {{a}} --limit 1 --cursor {cursor} {flags}"));
    resume("").fails(3, "--list");
    assert_eq!(resume("--json").error(3)["code"], "resync");
}

#[test]
fn a_watch_ends_quietly_when_its_reader_goes() {
    let cluster = Cluster::new(1);
    let mut command = cluster.command("watch");
    let mut child = command.stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
    let (stdout, stderr) = (child.stdout.take().unwrap(), child.stderr.take().unwrap());
    let mut watch = Running::reading(child, stderr);
    assert_eq!(watch.line(), "watching prefix \"\" in namespace default");
    cluster.run("put k v").ok();
    assert_eq!(BufReader::new(stdout).lines().next().unwrap().unwrap(), "put\tk\tv");
    assert_eq!((watch.rest(), watch.wait()), (vec![], Some(0)));
}
