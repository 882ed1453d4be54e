//! What a cluster says of itself: to probes, to Prometheus, in its logs and in `cluster top`.

use std::fs;
use std::process::Command;

use futures_util::future::{join_all, try_join_all};
use prost::Message;
use ringkeep_client::{Client, Policy};
use ringkeep_proto::follower;
use ringkeep_proto::v1::{FollowerStatus, StatusRequest, Traffic, admin_client::AdminClient};
use ringkeep_storage::EngineKind::Fjall;

use super::deployed;
use serde_json::json;

use crate::harness::{Cluster, Spec, http_get, output_of, run, until, until_some};

pub const MARKUP: &str = "<script>document.title='run'</script><img src=x>";

pub async fn get(cluster: &Cluster, node: usize, path: &str) -> (u16, String) {
    http_get(&cluster.nodes[node].dialer, &cluster.nodes[node].http_address(), path).await
}

async fn traffic(cluster: &Cluster, node: usize) -> Traffic {
    let mut admin = AdminClient::new(cluster.nodes[node].channel());
    admin.status(StatusRequest { with_traffic: true }).await.unwrap().into_inner().traffic.unwrap()
}

/// Reads one key so often that it must be sampled, and misses once for every three hits.
pub async fn heat(client: &Client, key: &str) {
    client.put(key, "value").await.unwrap();
    for n in 0..2_000 {
        client.get(if n % 4 == 0 { format!("absent{n}") } else { key.into() }).await.unwrap();
    }
}

/// As `ringkeep follow` would.
pub async fn report_as_follower(client: &Client) {
    let status = FollowerStatus { last_gap: MARKUP.into(), ..Default::default() };
    let client = client.with_namespace(follower::NAMESPACE);
    let put = client.put(format!("{}shop", follower::STATUS_PREFIX), status.encode_to_vec());
    put.ttl(follower::STATUS_TTL).await.unwrap();
}

#[test]
fn probes_metrics_and_status_follow_the_clusters_health_and_logs_are_json() {
    run(async {
        let flags = &["--log-format", "json", "--slow-after", "1ms"];
        let mut cluster = Cluster::start(Spec { flags, ..Spec::small(Fjall) }).await;
        cluster.settle_leaders().await;
        let client = cluster.client().await;
        client.put("large", vec![1; 8 << 20]).await.unwrap();
        let top = cluster.command(&["cluster", "top", "--json"]).json();
        assert!(top["slow_operations"].to_string().contains("large"), "{top}");
        heat(&client, "hot\n").await;
        assert_eq!(
            cluster.command(&["cluster", "top", "--json"]).json()["hot_keys"][0]["key"],
            "hot\n"
        );

        let mut hits = 0;
        for node in 0..3 {
            assert_eq!(get(&cluster, node, "/readyz").await.0, 200);
            let series = r#"ringkeep_reads_total{namespace="default",result="hit"} "#;
            let (_, metrics) = get(&cluster, node, "/metrics").await;
            hits += metrics
                .lines()
                .find_map(|line| line.strip_prefix(series)?.parse().ok())
                .unwrap_or(0);
            let log = cluster.nodes[node].log();
            assert!(log.lines().count() > 1, "{log}");
            for line in log.lines().skip(1) {
                assert!(
                    serde_json::from_str::<serde_json::Value>(line).unwrap()["level"].is_string()
                );
            }
        }
        assert!(hits >= 1_500, "{hits}");
        until("one failure to be tolerable", async || cluster.report()["tolerates"]["nodes"] == 1)
            .await;

        cluster.nodes[1].kill();
        cluster.nodes[2].kill();
        until("the last node to be unready", async || get(&cluster, 0, "/readyz").await.0 == 503)
            .await;
        assert_eq!(get(&cluster, 0, "/livez").await.0, 200);
        until("the metrics to show the loss", async || {
            get(&cluster, 0, "/metrics").await.1.contains("ringkeep_members_down 2")
        })
        .await;
    });
}

#[test]
fn session_ids_show_nowhere_unasked() {
    const ID: &str = "n3qxh1zt0dkc7vwyb2lmr8upae5gj4sf";
    run(async {
        // A write waits for the disk, so some are slow.
        let spec = Spec { flags: &["--slow-after", "1ms"], ..Spec::single(Fjall) };
        let cluster = Cluster::start(spec).await;
        let client = cluster.client().await;
        let _held = client.lock(format!("session:{ID}:lock")).await.unwrap();
        for (namespace, key) in [
            ("sessions", format!("ended:{{{ID}}}")),
            ("default", format!(":1:django.contrib.sessions.cache{ID}")),
            ("default", format!("sess:{ID}")),
        ] {
            let client = client.with_namespace(namespace);
            client.put(&key, vec![1; 4 << 20]).await.unwrap();
            client.put(&key, "").await.unwrap();
            try_join_all((0..1_000).map(|_| client.get(&key).into_future())).await.unwrap();
        }
        let top = cluster.command(&["cluster", "top"]).succeeded().stdout;
        let (hot, slow) = top.split_once("Slow operations").unwrap();
        assert!(hot.contains("sess:…#") && slow.contains("…#"), "{top}");
        let overview = until_some("the lock to show", async || {
            let (_, overview) = get(&cluster, 0, "/dashboard/overview.json").await;
            Some(overview).filter(|overview| overview.contains("\"session:…#"))
        })
        .await;
        let reported = format!("{:?}", traffic(&cluster, 0).await);
        let (_, metrics) = get(&cluster, 0, "/metrics").await;
        for text in [top, overview, reported, metrics, cluster.nodes[0].log()] {
            assert!(!text.contains(&ID[..8]), "{text}");
        }
    });
}

#[test]
fn only_users_calls_are_counted() {
    run(async {
        let spec = Spec { flags: &["--slow-after", "1ms"], ..Spec::small(Fjall) };
        let mut cluster = Cluster::start(spec).await;
        let client = cluster.client().await;
        // From here on, a node divides the budget.
        client.set_namespace("default", Policy::Cache, Some(1 << 20)).await.unwrap();
        cluster.settle_leaders().await;
        let counted = async || {
            let all = join_all((0..3).map(|node| traffic(&cluster, node))).await;
            Vec::from_iter(
                all.into_iter().map(|t| (t.operations, t.errors, t.reads, t.slow_operations)),
            )
        };
        let before = counted().await;

        report_as_follower(&client).await;
        for node in 0..3 {
            for path in ["/dashboard/overview.json", "/metrics", "/readyz"] {
                assert_eq!(get(&cluster, node, path).await.0, 200);
            }
        }
        for line in [&["cluster", "status"], &["cluster", "top"], &["backup", &cluster.path("b")]] {
            cluster.command(line).succeeded();
        }
        assert_eq!(counted().await, before);
        client.get("key").await.unwrap();
        assert_ne!(counted().await, before);
    });
}

#[test]
#[ignore = "needs promtool; run `tests/faults tools`"]
fn with_tools_prometheus_takes_the_metrics_and_the_alerts() {
    run(async {
        // Only a node with a certificate has every metric.
        let mut cluster = Cluster::unstarted(Spec { secure: true, ..Spec::single(Fjall) }).await;
        let schedule = ["--backup-every=1s".into(), format!("--backup-to={}", cluster.path(""))];
        cluster.nodes[0].flags.extend(schedule);
        cluster.init().await;
        let client = cluster.client().await;
        client.set_namespace("default", Policy::Store, Some(1 << 30)).await.unwrap();
        until("a backup", async || cluster.report()["backup"].is_object()).await;
        heat(&client, "key").await;
        client.increment("key", 1).await.unwrap_err();
        report_as_follower(&client).await;
        let (_, metrics) = get(&cluster, 0, "/metrics").await;
        // Backfilling is the one command that parses OpenMetrics, and it wants times.
        let stamp =
            |line: &str| format!("{line}{}\n", if line.starts_with('#') { "" } else { " 1" });
        fs::write(cluster.scratch("metrics"), metrics.lines().map(stamp).collect::<String>())
            .unwrap();
        let promtool = |args: &[&str]| output_of(Command::new("promtool").args(args)).succeeded();
        promtool(&[
            "tsdb",
            "create-blocks-from",
            "openmetrics",
            &cluster.path("metrics"),
            &cluster.path("tsdb"),
        ]);
        promtool(&["test", "rules", &deployed("alerts.test.yml")]);

        let [alerts, dashboard] =
            ["alerts.yml", "grafana.json"].map(|name| fs::read_to_string(deployed(name)).unwrap());
        let panels =
            serde_json::from_str::<serde_json::Value>(&dashboard).unwrap()["panels"].take();
        let queries =
            panels.as_array().unwrap().iter().flat_map(|p| p["targets"].as_array().unwrap());
        let rule = |query: &serde_json::Value| json!({ "record": "r", "expr": query["expr"].as_str().unwrap().replace("$__rate_interval", "1m") });
        let rules =
            json!({ "groups": [{ "name": "g", "rules": Vec::from_iter(queries.map(rule)) }] });
        fs::write(cluster.scratch("rules"), rules.to_string()).unwrap();
        promtool(&["check", "rules", "--lint=none", &cluster.path("rules")]);

        // No Redis client has called, so that one has only its description.
        let (used, metrics) = (
            alerts + &dashboard,
            metrics.replace("# TYPE ringkeep_redis_commands ", "ringkeep_redis_commands_total "),
        );
        let words = used.split(|c: char| !c.is_ascii_alphanumeric() && c != '_');
        for name in words.filter(|word| word.starts_with("ringkeep_")) {
            let is_it = |line: &str| line.split([' ', '{']).next() == Some(name);
            assert!(
                metrics.lines().any(is_it),
                "an alert or a panel uses {name}, which no node has"
            );
        }
    });
}
