//! The dashboard. The tests that need Chromium are `tests/faults tools`.

use std::time::Duration;

use futures_util::future::try_join_all;
use ringkeep_storage::EngineKind::Fjall;
use rustix::process::Signal;
use serde_json::{Value, json};

use super::browser::Page;
use super::observing::{MARKUP, get, heat, report_as_follower};
use crate::harness::{Cluster, Spec, run, until, until_some};

const HOUR: Duration = Duration::from_secs(3_600);

fn open(cluster: &Cluster) -> Page {
    Page::open(&format!("http://{}/", cluster.nodes[0].http_address()), &cluster.scratch("browser"))
}

#[test]
fn a_lock_is_found_among_many_namespaces_and_a_broken_one_has_no_holder() {
    run(async {
        let cluster = Cluster::start(Spec { shards: 16, ..Spec::single(Fjall) }).await;
        let client = cluster.client().await;
        let keys = cluster.key_per_shard("k");
        let namespaces = Vec::from_iter((100..300).map(|n| client.with_namespace(format!("n{n}"))));
        let puts =
            namespaces.iter().flat_map(|own| keys.iter().map(|key| own.put(key, "").into_future()));
        try_join_all(puts).await.unwrap();
        let last = namespaces.last().unwrap();
        let _held =
            (last.lock("a").ttl(HOUR).await.unwrap(), last.lock("b").ttl(HOUR).await.unwrap());
        last.break_lock("b", None).await.unwrap();

        let locks = until_some("both locks to show", async || {
            let (_, overview) = get(&cluster, 0, "/dashboard/overview.json").await;
            let overview: Value = serde_json::from_str(&overview).unwrap();
            overview["contents"]["locks"].as_array().filter(|locks| locks.len() == 2).cloned()
        })
        .await;
        let holders =
            Value::from_iter(locks.iter().map(|lock| json!([lock["name"], lock["holders"]])));
        assert_eq!(holders, json!([["a", 1], ["b", 0]]));
    });
}

#[test]
#[ignore = "needs Chromium; run `tests/faults tools`"]
fn with_tools_the_dashboard_shows_the_cluster_and_keeps_names_as_text() {
    run(async {
        let mut cluster = Cluster::start(Spec::small(Fjall)).await;
        let (client, mut page) = (cluster.client().await, open(&cluster));
        page.shows("#locks", &["No lock is held."]).await;
        until("an idle cluster to show no calls", async || page.text("#rate") == "0").await;

        let _held = client.lock(MARKUP).ttl(HOUR).await.unwrap();
        report_as_follower(&client).await;
        until("the hot key to show", async || {
            heat(&client, MARKUP).await;
            page.text("#hot-keys").contains(MARKUP)
        })
        .await;
        page.shows("#locks", &[MARKUP]).await;
        page.shows("#followers", &[MARKUP]).await;
        page.shows("#namespaces", &["75.0%"]).await;
        page.shows("#nodes", &cluster.addresses()).await;
        page.shows("header", &["healthy", "It can lose any one node."]).await;
        let elements = "['script', 'img', 'circle', '[src^=http], [href^=http]']";
        let counts = format!("{elements}.map((one) => document.querySelectorAll(one).length)");
        assert_eq!(page.evaluate(&counts), json!([1, 0, 4, 0]));
        assert_eq!(page.evaluate("document.title"), "Ringkeep");

        client.break_lock(MARKUP, None).await.unwrap();
        page.shows("#locks", &["no one: broken"]).await;
        cluster.nodes[2].kill();
        page.shows("body", &["degraded", &format!("Start {}", cluster.nodes[2].address)]).await;
    });
}

#[test]
#[ignore = "needs Chromium; run `tests/faults tools`"]
fn with_tools_the_dashboard_claims_nothing_once_its_node_is_paused_or_dead() {
    run(async {
        let mut cluster = Cluster::start(Spec::small(Fjall)).await;
        let mut page = open(&cluster);
        for signal in [Signal::STOP, Signal::KILL] {
            page.shows("header", &["healthy", "It can lose any one node."]).await;
            cluster.nodes[0].signal(signal);
            let notes =
                page.shows("#notes", &["s old", "ringkeep cluster status --endpoints"]).await;
            assert!(cluster.addresses().iter().all(|address| notes.contains(address)), "{notes}");
            let text = page.text("body");
            assert_eq!(page.text("#health"), "unknown");
            assert!(
                ["healthy", "can lose", "\tup\t"].iter().all(|claim| !text.contains(claim)),
                "{text}"
            );
            until("the age to grow", async || page.text("#notes") != notes).await;
            cluster.nodes[0].signal(Signal::CONT);
        }
        cluster.nodes[0].stop();
        cluster.nodes[0].start();
        page.shows("#health", &["healthy"]).await;
    });
}

#[test]
#[ignore = "needs Chromium; run `tests/faults tools`"]
fn with_tools_the_dashboard_shows_what_it_cannot_know_as_unknown() {
    run(async {
        let mut cluster =
            Cluster::start(Spec { replicas: 1, shards: 6, ..Spec::small(Fjall) }).await;
        let (client, mut page) = (cluster.client().await, open(&cluster));
        for key in cluster.key_per_shard("k") {
            client.put(key, "value").await.unwrap();
        }
        report_as_follower(&client).await;
        page.shows("#summary", &["7 keys"]).await;
        page.shows("#followers", &["following"]).await;

        cluster.nodes[2].kill();
        page.shows("#summary", &["key total unknown", "on 4 shards"]).await;
        let row =
            format!("{}\tdown\t–\tunknown\t2\tunknown\tunknown\tunknown", cluster.nodes[2].address);
        page.shows("#nodes", &[&row]).await;
        assert_eq!(page.text("#shards").matches("keys unknown").count(), 2);
        page.shows("#namespaces", &["default\tstore\t≥ 4"]).await;
        page.shows("#followers", &["shop\tunknown"]).await;
        let locks = page.shows("#locks", &["The locks on 2 shards are unknown."]).await;
        assert!(!locks.contains("No lock"), "{locks}");
    });
}

#[test]
#[ignore = "needs Chromium; run `tests/faults tools`"]
fn with_tools_the_dashboard_is_legible_on_a_phone_and_keeps_a_selection() {
    run(async {
        let cluster = Cluster::start(Spec::single(Fjall)).await;
        let (client, mut page) = (cluster.client().await, open(&cluster));
        let long = |end: &str| format!("{}{end}", "report_of_the_department_".repeat(6));
        let _other = client.lock(long("x")).await.unwrap();
        let chosen = client.lock(long("y")).await.unwrap();
        page.shows("#locks", &[&long("x"), &long("y")]).await;

        for width in [1_280, 1_120, 640, 360] {
            page.resize(width);
            let overflowing = "[...document.querySelectorAll('html, #locks, td')]
                .filter((one) => one.scrollWidth > one.clientWidth + 1).map((one) => one.outerHTML)";
            assert_eq!(page.evaluate(overflowing), json!([]), "at {width}");
            let label =
                "document.querySelector('#rate-chart .hint').getBoundingClientRect().height";
            assert!(page.evaluate(label).as_f64() >= Some(12.0), "at {width}");
        }

        let selected = "getSelection().toString()";
        page.evaluate(
            "getSelection().selectAllChildren(document.querySelector('#locks tr:nth-child(2) td:nth-child(2) span'))",
        );
        // A row comes before the selected one, and then that one's lock goes.
        let _first = client.lock("first").await.unwrap();
        page.shows("#locks", &["first"]).await;
        assert_eq!(page.evaluate(selected), long("y"));
        chosen.release().await.unwrap();
        page.shows("#locks .gone", &[&long("y")]).await;
        assert_eq!(page.evaluate(selected), long("y"));

        // A selected figure goes on changing.
        page.evaluate("{ const text = document.querySelector('#size').firstChild; getSelection().setBaseAndExtent(text, 0, text, text.length) }");
        client.put("key", "value").await.unwrap();
        let size = page.shows("#size", &["1 key."]).await;
        assert_eq!(page.evaluate(selected), size);
        assert!(!page.text("#locks").contains(&long("y")));
    });
}
