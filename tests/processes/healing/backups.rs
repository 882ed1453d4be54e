//! Backups through pipes and S3, under a key, on a schedule, and of one namespace.

use std::fs;
use std::process::{Command, Stdio};
use std::time::Duration;

use ringkeep_client::Policy;
use ringkeep_storage::EngineKind::Fjall;
use rustix::process::Signal;

use super::s3::S3;
use crate::harness::{BINARY, Cluster, Ledger, Spec, run, until, until_some};

pub fn key_flag(cluster: &Cluster, name: &str) -> String {
    fs::write(cluster.scratch(name), format!("\u{feff}{name:-<44}\r\n")).unwrap();
    format!("--backup-key-file={}", cluster.path(name))
}

#[test]
#[ignore = "run `tests/faults healing`"]
fn a_backup_goes_through_a_pipe_and_a_bucket_under_its_key() {
    run(async {
        let (s3, old) = tokio::join!(S3::start(), Cluster::start(Spec::single(Fjall)));
        let (client, mut ledger) = (old.client().await, Ledger::default());
        // More than two parts.
        ledger.write(&client, 300, 64 << 10).await;
        client.put("telltale", "in the clear").await.unwrap();
        let (key, wrong, url) =
            (key_flag(&old, "key"), key_flag(&old, "wrong"), "s3://backups/a b/one");
        s3.command(&old, &["backup", url, &key]).succeeded();
        let whole = s3.get("a b/one");
        assert!(!whole.windows(8).any(|bytes| bytes == b"telltale"));

        let new = Cluster::start(Spec::single(Fjall)).await;
        s3.put("cut", &whole[..whole.len() / 2]);
        for (args, cause) in [
            (&[url][..], "it is encrypted"),
            (&[url, &wrong], "another key"),
            (&["s3://backups/cut", &key], "cut short"),
            (&["s3://backups/absent", &key], "NoSuchKey"),
            (&["s3://backups/a b/", &key], "names a folder"),
        ] {
            s3.command(&new, &[&["restore"], args].concat()).assert_failed(3, cause);
        }
        let mut denied = s3.prepare(&old);
        let denied = crate::harness::output_of(
            denied.env("AWS_SECRET_ACCESS_KEY", "other").args(["backup", url]),
        );
        denied.assert_failed(3, "403");
        assert!(!denied.stderr.contains("X-Amz") && s3.get("a b/one") == whole, "{denied:?}");
        assert_eq!(new.report()["keys"], 0);
        s3.command(&new, &["restore", url, &key]).succeeded();
        ledger.check(&new.client().await).await;

        let piped = Cluster::start(Spec::single(Fjall)).await;
        let command = |verb, cluster: &Cluster| {
            let mut command = Command::new(BINARY);
            command.env_clear().args([verb, "-", &key, "--endpoints", &cluster.endpoints()]);
            command
        };
        let mut backup = command("backup", &old).stdout(Stdio::piped()).spawn().unwrap();
        let restore = command("restore", &piped).stdin(backup.stdout.take().unwrap()).status();
        assert!(backup.wait().unwrap().success() && restore.unwrap().success());
        ledger.check(&piped.client().await).await;
    });
}

#[test]
#[ignore = "run `tests/faults healing`"]
fn one_namespace_comes_back_into_a_live_cluster() {
    run(async {
        let cluster = Cluster::start(Spec::single(Fjall)).await;
        let (client, mut ledger) = (cluster.client().await, Ledger::default());
        let shop = client.with_namespace("shop");
        client.set_namespace("shop", Policy::Store, Some(1 << 30)).await.unwrap();
        ledger.write(&shop, 500, 100).await;
        for (client, item) in [(&shop, "ours"), (&client, "theirs")] {
            let build = client.bloom_filter("seen").rebuild(1_000, 0.001).await.unwrap();
            build.add_many([item]).await.unwrap();
            build.finish().await.unwrap();
        }
        client.put("other", "old").await.unwrap();
        let file = cluster.path("backup");
        cluster.command(&["backup", &file]).succeeded();
        client.put("other", "new").await.unwrap();

        let restore = |args: &[&str]| cluster.command(&[&["restore", &file], args].concat());
        restore(&["--namespace", "shop"]).assert_failed(3, "the namespace shop is not empty");
        restore(&["--namespace", "shpo"]).assert_failed(3, "nothing in the namespace shpo");
        restore(&["--namespace", "cache"]).assert_failed(3, "is a cache");
        restore(&["--as", "copy"]).assert_failed(2, "--as needs --namespace");
        restore(&["--namespace", "shop", "--as", "_restore"]).assert_failed(2, "Ringkeep's own");
        client.with_namespace("_restore").put("namespace/shop", "another").await.unwrap();
        assert!(cluster.report()["warnings"].to_string().contains("restore of namespace shop"));
        restore(&["--namespace", "shop", "--as", "old.cache"]).succeeded();
        cluster.command(&["namespace", "flush", "shop"]).succeeded();
        client.set_namespace("shop", Policy::Store, Some(2 << 30)).await.unwrap();
        restore(&["--namespace", "shop"]).succeeded();

        assert!(!cluster.report()["warnings"].to_string().contains("restore"));
        let namespaces = client.list_namespaces().await.unwrap();
        for (name, budget) in [("old.cache", 1 << 30), ("shop", 2 << 30)] {
            let restored = client.with_namespace(name);
            ledger.check(&restored).await;
            let seen = restored.bloom_filter("seen").may_contain_many(["ours", "theirs"]).await;
            assert_eq!(seen.unwrap(), [true, false]);
            assert_eq!(restored.get("other").await.unwrap(), None);
            let found = namespaces.iter().find(|namespace| namespace.name == name).unwrap();
            assert_eq!((found.policy, found.max_bytes), (Policy::Store, Some(budget)));
        }
        assert_eq!(client.get("other").await.unwrap().unwrap().value, "new");
    });
}

/// Restarts the nodes with a schedule that keeps two backups. Returns the flag for their key.
pub async fn schedule(cluster: &mut Cluster, s3: &S3, every: &str) -> String {
    let key = key_flag(cluster, "key");
    cluster.kill_all();
    for node in &mut cluster.nodes {
        let flags =
            ["--backup-to=s3://backups/daily", "--backup-keep=2", "--backup-every", every, &key];
        node.flags.extend(flags.map(String::from));
        node.variables.extend(s3.variables.clone());
    }
    cluster.start_stopped();
    key
}

/// Kills the next node that takes a backup, `after` it has begun. Returns that node.
pub async fn kill_midway(cluster: &mut Cluster, s3: &S3, after: Duration) -> usize {
    let count = |node: &crate::harness::Node, text| node.log().matches(text).count();
    loop {
        let before =
            Vec::from_iter(cluster.nodes.iter().map(|node| count(node, "taking a scheduled")));
        let has_begun =
            |&node: &usize| count(&cluster.nodes[node], "taking a scheduled") > before[node];
        let taker = until_some("a backup to begin", async || (0..3).find(has_begun)).await;
        tokio::time::sleep(after).await;
        cluster.nodes[taker].signal(Signal::STOP);
        if s3.uploads() == 1 {
            cluster.nodes[taker].kill();
            return taker;
        }
        cluster.nodes[taker].signal(Signal::CONT);
    }
}

pub fn latest(cluster: &Cluster) -> Option<String> {
    cluster.report()["backup"]["name"].as_str().map(|name| format!("daily/{name}"))
}

#[test]
#[ignore = "run `tests/faults healing`"]
fn scheduled_backups_outlive_the_node_that_takes_them() {
    run(async {
        let (s3, mut cluster) = tokio::join!(S3::start(), Cluster::start(Spec::standard(Fjall)));
        let mut ledger = Ledger::default();
        ledger.write(&cluster.client().await, 200, 64 << 10).await;
        let foreign = "daily/ringkeep-0000000000000001-20200101T000000Z.backup";
        s3.put(foreign, b"of another cluster");
        let key = schedule(&mut cluster, &s3, "3s").await;
        let first = until_some("a backup", async || latest(&cluster)).await;

        kill_midway(&mut cluster, &s3, Duration::ZERO).await;
        let before = latest(&cluster);
        until("another node to take over", async || latest(&cluster) > before).await;
        let names = until_some("the oldest to go, and the broken upload too", async || {
            let names = s3.names();
            (names.len() == 3 && !names.contains(&first) && s3.uploads() == 0).then_some(names)
        })
        .await;
        assert_eq!(names[0], foreign);

        cluster.kill_all();
        let mut new = Cluster::start(Spec::single(Fjall)).await;
        let newest = format!("s3://backups/{}", s3.names().pop().unwrap());
        // The schedule's own key must not make it count as used.
        schedule(&mut new, &s3, "1s").await;
        until("the new cluster to take one", async || latest(&new).is_some()).await;
        s3.command(&new, &["restore", &newest, &key]).succeeded();
        ledger.check(&new.client().await).await;

        drop(s3);
        until("status to warn", async || {
            new.report()["warnings"].to_string().contains("the last scheduled backup has failed")
        })
        .await;
    });
}
