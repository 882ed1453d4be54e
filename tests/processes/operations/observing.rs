//! What a cluster says of itself: to probes, to Prometheus, in its logs and on its dashboard.

use std::fs;
use std::process::Command;

use prost::Message;
use ringkeep_client::Client;
use ringkeep_proto::{follower, v1::FollowerStatus};
use ringkeep_storage::EngineKind::Fjall;

use super::deployed;
use crate::harness::{Cluster, Spec, http_get, output_of, run, until, until_some};

const MARKUP: &str = "<script>document.title='run'</script><img src=x>";

async fn get(cluster: &Cluster, node: usize, path: &str) -> (u16, String) {
    http_get(&cluster.nodes[node].dialer, &cluster.nodes[node].http_address(), path).await
}

/// Reads one key so often that it must be sampled, and misses once for every three hits.
async fn heat(client: &Client, key: &str) {
    client.put(key, "value").await.unwrap();
    for n in 0..2_000 {
        client.get(if n % 4 == 0 { format!("absent{n}") } else { key.into() }).await.unwrap();
    }
}

/// As `ringkeep follow` would.
async fn report_as_follower(client: &Client) {
    let status = FollowerStatus { last_gap: MARKUP.into(), ..Default::default() };
    let client = client.with_namespace(follower::NAMESPACE);
    let put = client.put(format!("{}shop", follower::STATUS_PREFIX), status.encode_to_vec());
    put.ttl(follower::STATUS_TTL).await.unwrap();
}

#[test]
fn probes_metrics_logs_and_status_follow_the_clusters_health() {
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
            for line in cluster.nodes[node].log().lines().skip(1) {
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
#[ignore = "needs promtool; run `tests/faults tools`"]
fn with_tools_prometheus_takes_the_metrics_and_the_alerts() {
    run(async {
        let cluster = Cluster::start(Spec::single(Fjall)).await;
        let client = cluster.client().await;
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

        let alerts = fs::read_to_string(deployed("alerts.yml")).unwrap();
        let words = alerts.split(|c: char| !c.is_ascii_alphanumeric() && c != '_');
        for name in words.filter(|word| word.starts_with("ringkeep_")) {
            let is_it = |line: &str| line.split([' ', '{']).next() == Some(name);
            assert!(metrics.lines().any(is_it), "an alert uses {name}, which no node has");
        }
    });
}

/// The page once its script has run.
fn render(cluster: &Cluster) -> String {
    let mut chromium = Command::new("chromium");
    chromium.args([
        "--headless",
        "--disable-gpu",
        "--disable-quic",
        "--no-first-run",
        "--disable-sync",
    ]);
    chromium.args(["--disable-background-networking", "--disable-component-update"]);
    chromium.args([
        "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
        "--virtual-time-budget=1000",
    ]);
    chromium.args(rustix::process::geteuid().is_root().then_some("--no-sandbox"));
    chromium.arg(format!("--user-data-dir={}", cluster.path("browser")));
    chromium.args(["--dump-dom", &format!("http://{}/", cluster.nodes[0].http_address())]);
    output_of(&mut chromium).succeeded().stdout
}

#[test]
#[ignore = "needs Chromium; run `tests/faults tools`"]
fn with_tools_the_dashboard_shows_the_cluster_and_keeps_names_as_text() {
    run(async {
        let mut cluster = Cluster::start(Spec::small(Fjall)).await;
        let client = cluster.client().await;
        let _held = client.lock(MARKUP).await.unwrap();
        report_as_follower(&client).await;
        let as_text = MARKUP.replace('<', "&lt;").replace('>', "&gt;");
        let page = until_some("the lock, the hot key and the follower to show", async || {
            heat(&client, MARKUP).await;
            Some(render(&cluster)).filter(|page| {
                page.matches(&as_text).count() >= 3 && page.contains("badge healthy")
            })
        })
        .await;
        assert!(page.contains("<title>Ringkeep</title>") && !page.contains("<img"), "{page}");
        assert_eq!((page.matches("<script").count(), page.matches("<circle").count()), (1, 4));
        assert!(page.contains("75.0%") && !page.contains("=\"http"), "{page}");
        assert!(cluster.addresses().iter().all(|address| page.contains(address)));

        let dead = cluster.nodes[2].address.clone();
        cluster.nodes[2].kill();
        until("the trouble to show", async || {
            let page = render(&cluster);
            page.contains("badge degraded") && page.contains(&format!("Start {dead}"))
        })
        .await;
    });
}
