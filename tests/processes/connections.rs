//! Clients that take all of a node's places, and hosts that vanish while they have one.

use std::fs;
use std::net::TcpStream;

use ringkeep_client::Client;
use ringkeep_proto::v1::{GetRequest, PutRequest, kv_client::KvClient};
use ringkeep_routing::dial::{Connection, Dialer};
use ringkeep_storage::EngineKind::Fjall;
use tonic::body::Body;
use tonic::codegen::http::Request;
use tower::ServiceExt;

use crate::harness::{Cluster, Node, PATIENCE, Spec, http_get, run, until, until_some};
use crate::operations::User;
use crate::redis::Wire;

const PLACES: usize = 8;

fn with_few_places(spec: Spec) -> Spec {
    Spec { flags: &["--max-connections", "8"], proxied: false, ..spec }
}

async fn is_ready(node: &Node) -> bool {
    http_get(&node.dialer, &node.http_address(), "/readyz").await.0 == 200
}

/// `None` if the node has no room for it.
async fn grpc_client(dialer: &Dialer, node: &Node) -> Option<Connection> {
    let connection = dialer.connect(&node.address, None).await.unwrap();
    match KvClient::new(connection.clone()).get(GetRequest::default()).await {
        Err(status) if status.message().contains("--max-connections") => None,
        _ => Some(connection),
    }
}

async fn http_client(dialer: &Dialer, node: &Node) -> Connection {
    let connection = dialer.connect(&node.http_address(), None).await.unwrap();
    let request = Request::get("/dashboard/style.css").body(Body::empty()).unwrap();
    assert_eq!(connection.clone().oneshot(request).await.unwrap().status(), 200);
    connection
}

/// The clients of `dialer` have filled node 0, which no peer has forwarded a call to yet.
async fn assert_only_new_clients_are_shut_out(cluster: &mut Cluster, dialer: &Dialer) {
    cluster.settle_leaders().await;
    let (full, other) = (&cluster.nodes[0], &cluster.nodes[1]);
    assert!(grpc_client(dialer, full).await.is_none());
    let (status, text) = http_get(dialer, &full.http_address(), "/readyz").await;
    assert!(status == 503 && text.contains("--max-connections"), "{status} {text}");
    until("the others to be ready", async || is_ready(other).await).await;

    let mut forwarded = KvClient::new(grpc_client(dialer, other).await.unwrap());
    let builder = Client::builder().timeout(PATIENCE).connect_timeout(PATIENCE);
    let routing = builder.dialer(dialer.clone()).connect([&other.address]).await.unwrap();
    for key in cluster.key_per_shard("key") {
        let put = PutRequest { key: key.clone().into(), value: "v".into(), ..Default::default() };
        forwarded.put(put).await.unwrap();
        assert_eq!(routing.get(key).await.unwrap().unwrap().value, "v");
    }

    cluster.command(&["cluster", "status", "--check"]).succeeded();
    cluster.command(&["namespace", "set", "shop", "--max-bytes", "1MiB"]).succeeded();
    assert_eq!(http_get(dialer, &full.http_address(), "/metrics").await.0, 200);
}

#[test]
fn idle_clients_that_fill_an_open_node_shut_out_no_peer_and_no_operator() {
    run(async {
        let mut cluster = Cluster::start(with_few_places(Spec::small(Fjall))).await;
        let (node, dialer) = (&cluster.nodes[0], Dialer::default());
        let others = [grpc_client(&dialer, node).await.unwrap(), http_client(&dialer, node).await];
        let mut idle = Vec::new();
        until("the node to be full", async || {
            let mut wire = Wire::connect(&node.resp_address());
            idle.extend((wire.say("PING").text() == "PONG").then_some(wire));
            idle.len() + others.len() == PLACES
        })
        .await;
        Wire::connect(&node.resp_address()).expect("PING => -ERR max number of clients reached...");

        assert_only_new_clients_are_shut_out(&mut cluster, &dialer).await;
        for key in cluster.key_per_shard("key") {
            idle[0].expect(&format!("GET {key} => v"));
        }
        idle.pop();
        until("the node to be ready", async || is_ready(&cluster.nodes[0]).await).await;
    });
}

#[test]
fn nor_do_those_that_fill_a_secured_node_and_a_deleted_user_gives_way() {
    run(async {
        let spec = with_few_places(Spec { secure: true, ..Spec::small(Fjall) });
        let mut cluster = Cluster::start(spec).await;
        let hog = User::set(&cluster, "hog", "read:*").await;
        let app = User::set(&cluster, "app", "write:*").await;
        let mut idle = vec![http_client(&hog.dialer, &cluster.nodes[0]).await];
        until("the node to be full", async || {
            idle.extend(grpc_client(&hog.dialer, &cluster.nodes[0]).await);
            idle.len() == PLACES
        })
        .await;
        // The header that marks an operator counts for nothing here.
        assert_only_new_clients_are_shut_out(&mut cluster, &app.dialer.clone().exempt()).await;

        cluster.command(&["user", "delete", "hog"]).succeeded();
        until_some("a place", async || grpc_client(&app.dialer, &cluster.nodes[0]).await).await;
    });
}

/// In how many seconds the kernel will probe the client, as the node's end of its connection says.
fn next_probe_s(client: &TcpStream) -> Option<u64> {
    const KEEPALIVE_TIMER: &str = "02:";
    const TICKS_PER_SECOND: u64 = 100;
    let [node, client] = [client.peer_addr(), client.local_addr()]
        .map(|address| format!(":{:04X}", address.unwrap().port()));
    fs::read_to_string("/proc/net/tcp").unwrap().lines().find_map(|row| {
        let fields: Vec<_> = row.split_whitespace().collect();
        let is_own = fields[1].ends_with(&node) && fields[2].ends_with(&client);
        let ticks = fields[5].strip_prefix(KEEPALIVE_TIMER).filter(|_| is_own)?;
        Some(u64::from_str_radix(ticks, 16).unwrap() / TICKS_PER_SECOND)
    })
}

#[test]
fn every_port_probes_a_silent_host_within_a_minute() {
    run(async {
        let cluster = Cluster::start(Spec::single(Fjall)).await;
        let node = &cluster.nodes[0];
        for address in [node.resp_address(), node.http_address(), node.listen_address()] {
            let client = TcpStream::connect(address).unwrap();
            assert!(until_some("a keepalive timer", async || next_probe_s(&client)).await <= 60);
        }
    });
}
