//! Clients that know only a name, or can reach only a proxy.

use std::fs;
use std::process::Command;

use ringkeep_client::{Balance, Client};
use ringkeep_storage::EngineKind::Fjall;

use super::{User, deployed};
use crate::harness::{
    BINARY, Cluster, Counters, Ledger, Link, PATIENCE, Route, Spec, output_of, reserve_port,
    ringkeep, run, until, until_some,
};

/// Calls that each node's replicas have answered.
fn calls_by_node(cluster: &Cluster) -> Vec<u64> {
    let top = cluster.command(&["cluster", "top", "--json"]).json();
    cluster.addresses().iter().map(|&at| top["calls_by_node"][at].as_u64().unwrap_or(0)).collect()
}

#[test]
fn local_reads_follow_the_policy_and_skip_a_dead_replica() {
    run(async {
        let mut cluster = Cluster::start(Spec::small(Fjall)).await;
        cluster.settle_leaders().await;
        let mut busy_nodes = Vec::new();
        for policy in [Balance::RoundRobin, Balance::SourceHash] {
            let builder = Client::builder().timeout(PATIENCE).balance(policy);
            let client = builder.connect(cluster.addresses()).await.unwrap();
            let before = calls_by_node(&cluster);
            for _ in 0..1_500 {
                client.get("key").local().await.unwrap();
            }
            let after = calls_by_node(&cluster);
            busy_nodes
                .push((Vec::from_iter((0..3).filter(|&n| after[n] - before[n] > 400)), client));
        }
        assert_eq!((busy_nodes[0].0.len(), busy_nodes[1].0.len()), (3, 1));

        cluster.nodes[busy_nodes[1].0[0]].kill();
        for (_, client) in busy_nodes.iter().cycle().take(20) {
            client.get("key").local().await.unwrap();
        }
    });
}

#[test]
fn one_reachable_node_relays_to_the_others() {
    run(async {
        let cluster = Cluster::start(Spec { secure: true, ..Spec::small(Fjall) }).await;
        let user = User::set(&cluster, "app", "write:default").await;
        cluster.set_client_links(Link::Cut);
        let door = cluster.nodes[0].listen_address();
        let client = user.builder().via_proxy().connect([&door]).await.unwrap();
        for key in cluster.key_per_shard("key") {
            client.put(&key, "value").await.unwrap();
            // The relaying node's certificate lends the user nothing.
            let denied = client.with_namespace("other").put(&key, "value").await.unwrap_err();
            assert_eq!(denied.code(), ringkeep_client::ErrorCode::PermissionDenied);
        }
        let (admin, file) = (cluster.path("certs/admin"), cluster.path("backup"));
        let backup =
            ["backup", &file, "--json", "--via-proxy", "--endpoints", &door, "--tls-dir", &admin];
        assert_eq!(ringkeep(&backup).succeeded().json()["keys"], 4);
    });
}

#[test]
#[ignore = "needs HAProxy; run `tests/faults tools`"]
fn with_tools_haproxy_is_the_only_way_in_while_nodes_restart() {
    run(async {
        let mut cluster = Cluster::start(Spec { secure: true, ..Spec::small(Fjall) }).await;
        let user = User::set(&cluster, "app", "write:default").await;
        let ports = [reserve_port(), reserve_port()];
        let [front, redis_front] =
            ports.each_ref().map(|port| port.local_addr().unwrap().to_string());
        let mut config = fs::read_to_string(deployed("haproxy.cfg")).unwrap();
        config = config.replace("bind :7400", &format!("bind {front}"));
        config = config.replace("bind :7500", &format!("bind {redis_front}"));
        let ca = cluster.path("certs/client/ca.pem");
        config = config.replace("/etc/ringkeep/ca.pem", &ca);
        for (n, node) in (1..).zip(&cluster.nodes) {
            let http_port = node.http_address().replace("127.0.0.1:", "");
            let server = format!("{} port {http_port}", node.listen_address());
            config = config.replace(&format!("10.0.0.{n}:7400 port 7600"), &server);
            let server = format!("{} port {http_port}", node.resp_address());
            config = config.replace(&format!("10.0.0.{n}:7500 port 7600"), &server);
        }
        fs::write(cluster.scratch("haproxy.cfg"), config).unwrap();
        let mut haproxy = tokio::process::Command::new("haproxy");
        let _haproxy = haproxy
            .args(["-db", "-f", &cluster.path("haproxy.cfg")])
            .kill_on_drop(true)
            .spawn()
            .unwrap();
        cluster.set_client_links(Link::Cut);

        let connect = async || user.builder().via_proxy().connect([&front]).await.ok();
        let (client, mut ledger) =
            (until_some("the proxy to serve", connect).await, Ledger::default());
        let counters =
            Counters::start(Route::Library(client.clone()), cluster.key_per_shard("n")).await;
        let (lock, mut watch) = (client.lock("k").await.unwrap(), client.watch("k").await.unwrap());
        let admin = cluster.path("certs/admin");
        let status = [
            "cluster",
            "status",
            "--check",
            "--via-proxy",
            "--endpoints",
            &front,
            "--tls-dir",
            &admin,
        ];
        for node in 0..3 {
            match node {
                0 => cluster.nodes[node].kill(),
                _ => cluster.nodes[node].terminate().await,
            }
            ledger.write(&client, 100, 100).await;
            // One connection for each node that the proxy might choose.
            for _ in 0..3 {
                let url = format!("rediss://app:{}@{redis_front}", user.password);
                let mut set = Command::new("valkey-cli");
                set.args(["-u", &url, "--cacert", &ca, "SET", "by-redis", "v"]);
                assert_eq!(output_of(&mut set).succeeded().stdout, "OK\n");
            }
            cluster.nodes[node].start();
            until("health, as seen through the proxy", async || ringkeep(&status).code == Some(0))
                .await;
        }
        counters.stop().await;
        ledger.check(&client).await;
        client.put("k", "fenced").fence(&lock).await.unwrap();
        assert_eq!(watch.next().await.unwrap().value.unwrap(), "fenced");
    });
}

#[test]
#[ignore = "needs a mount namespace; run `tests/faults tools`"]
fn with_tools_one_name_stands_for_a_dead_a_frozen_and_a_live_address() {
    run(async {
        let cluster = Cluster::start(Spec::small(Fjall)).await;
        let port = cluster.nodes[0].address.replace("127.0.0.1:", "");
        let _frozen = std::net::TcpListener::bind(format!("127.0.0.3:{port}")).unwrap();
        let hosts = ["2", "3", "1"].map(|host| format!("127.0.0.{host} ringkeep.test\n")).concat();
        fs::write(cluster.scratch("hosts"), hosts).unwrap();
        let mut command = Command::new("unshare");
        command.args(["-rm", "sh", "-c", r#"mount --bind "$0" /etc/hosts && exec "$@""#]);
        command.args([&cluster.path("hosts"), BINARY, "put", "key", "value", "--endpoints"]);
        output_of(command.arg(format!("ringkeep.test:{port}"))).succeeded();
        assert!(cluster.client().await.get("key").await.unwrap().is_some());
    });
}
