//! The driver, links and discovery over real sockets, against a scripted node.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::time::{Duration, Instant};

use base64::prelude::*;
use bytes::Bytes;
use futures_util::future::join_all;
use futures_util::stream::BoxStream;
use futures_util::{FutureExt, StreamExt};
use prost::Message;
use ringkeep_proto::limits::{MAX_MESSAGE_BYTES, MAX_REQUEST_BYTES, MAX_VALUE_BYTES};
use ringkeep_proto::v1::cluster_server::{Cluster, ClusterServer};
use ringkeep_proto::v1::kv_server::{Kv, KvServer};
use ringkeep_proto::v1::{self, operation::Kind, *};
use ringkeep_routing::WireClient;
use tokio::net::{TcpListener, TcpSocket};
use tonic::transport::{Server, server::TcpIncoming};
use tonic::{Request, Response, Status, Streaming};

use crate::{Client, ErrorCode as Code};

/// The only member of its cluster, or of none if the cluster id is 0. A key's value is the key,
/// except that `large` has the largest value. It never answers for `ignored`, and it refuses to
/// delete a prefix on shard 1.
#[derive(Clone)]
struct Node {
    map: ClusterMap,
    large: Bytes,
    batches: Arc<AtomicUsize>,
    /// Each open stream holds a clone.
    streams: Arc<()>,
}

impl Node {
    async fn start(cluster_id: u64) -> (Self, String) {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let address = listener.local_addr().unwrap().to_string();
        let map = ClusterMap {
            cluster_id,
            version: 1,
            members: vec![Member { node_id: 1, address: address.clone(), ..Default::default() }],
            shards: vec![
                Placement {
                    replicas: vec![Replica { replica_id: 1, node_id: 1 }],
                    ..Default::default()
                };
                2
            ],
            ..Default::default()
        };
        let large = vec![0; MAX_VALUE_BYTES].into();
        let node = Self { map, large, batches: Arc::default(), streams: Arc::default() };
        let server = Server::builder()
            .add_service(ClusterServer::new(node.clone()))
            .add_service(KvServer::new(node.clone()).max_decoding_message_size(MAX_MESSAGE_BYTES));
        let incoming = TcpIncoming::from(listener).with_nodelay(Some(true));
        tokio::spawn(server.serve_with_incoming(incoming));
        (node, address)
    }

    fn answer(&self, call: Call) -> Option<Reply> {
        let record = |key: Bytes| {
            let value = if key == "large" { self.large.clone() } else { key };
            Some(Record { value, version: 1, ttl_ms: None, ephemeral: false, ..Default::default() })
        };
        let operation = call.operation?;
        if operation.key().is_some_and(|(_, key)| key == "ignored") {
            return None;
        }
        let outcome = match operation.kind? {
            Kind::Get(get) => GetResponse { record: record(get.key) }.into(),
            Kind::Put(put) => {
                PutResponse { applied: true, version: 2, previous: record(put.key) }.into()
            }
            Kind::DeletePrefix(_) if call.shard == 0 => DeletePrefixResponse {}.into(),
            _ => Error::invalid("refused").into(),
        };
        Some(Reply { id: call.id, outcome: Some(outcome) })
    }
}

type Answer<T> = Result<Response<T>, Status>;

#[tonic::async_trait]
impl Cluster for Node {
    async fn describe(&self, _: Request<DescribeRequest>) -> Answer<DescribeResponse> {
        let map = Some(self.map.clone()).filter(|map| map.cluster_id != 0);
        Ok(Response::new(DescribeResponse {
            node: None,
            map,
            cluster_time_us: 1,
            feature_level: 1,
        }))
    }
}

macro_rules! only_the_stream {
    ($($name:ident $request:ident $response:ident,)*) => {
        #[tonic::async_trait]
        impl Kv for Node {
            type StreamStream = BoxStream<'static, Result<ReplyBatch, Status>>;

            async fn stream(
                &self,
                request: Request<Streaming<CallBatch>>,
            ) -> Answer<Self::StreamStream> {
                Ok(Response::new(self.clone().replies(request.into_inner())))
            }

            $(async fn $name(&self, _: Request<$request>) -> Answer<$response> {
                Err(Status::unimplemented("the client uses only the stream"))
            })*
        }
    };
}

only_the_stream! {
    get GetRequest GetResponse,
    put PutRequest PutResponse,
    delete DeleteRequest DeleteResponse,
    increment IncrementRequest IncrementResponse,
    set_ttl SetTtlRequest SetTtlResponse,
    txn TxnRequest TxnResponse,
    batch BatchRequest BatchResponse,
    scan ScanRequest ScanResponse,
    delete_prefix DeletePrefixRequest DeletePrefixResponse,
}

impl Node {
    fn replies(self, calls: Streaming<CallBatch>) -> <Self as Kv>::StreamStream {
        let replies = calls.flat_map(move |batch| {
            self.batches.fetch_add(1, SeqCst);
            let calls = batch.map(|batch| batch.calls).unwrap_or_default();
            let replies: Vec<_> = calls.into_iter().filter_map(|call| self.answer(call)).collect();
            futures_util::stream::iter(replies)
        });
        replies.map(|reply| Ok(ReplyBatch { cluster_time_us: 1, replies: vec![reply] })).boxed()
    }
}

const PATIENT: Duration = Duration::from_secs(120);

async fn connected() -> (Node, Client) {
    let (node, address) = Node::start(1).await;
    let builder = Client::builder().timeout(PATIENT).connect_timeout(PATIENT);
    (node, builder.connect([address]).await.unwrap())
}

/// A port of ours that refuses connections for as long as the socket lives.
fn dead_port() -> (TcpSocket, String) {
    let socket = TcpSocket::new_v4().unwrap();
    socket.bind("127.0.0.1:0".parse().unwrap()).unwrap();
    let address = socket.local_addr().unwrap().to_string();
    (socket, address)
}

#[tokio::test]
async fn connect_skips_endpoints_that_do_not_serve() {
    let frozen_listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let frozen = frozen_listener.local_addr().unwrap().to_string();
    let ((_socket, dead), (_, new), (_, member)) =
        (dead_port(), Node::start(0).await, Node::start(5).await);
    let builder = Client::builder().connect_timeout(PATIENT);
    let client = builder.clone().connect([&frozen, &dead, &new, &member]).await.unwrap();
    assert_eq!(client.wire().cluster_map().cluster_id, 5);

    let error = builder.clone().connect([&dead, &new]).await.unwrap_err();
    assert_eq!(error.code(), Code::Unavailable);
    assert!(error.to_string().contains(&dead) && error.to_string().contains("not a member"));
    let error = builder.clone().cluster_id(6).connect([&member]).await.unwrap_err();
    assert_eq!(error.code(), Code::WrongCluster);
    let hasty = builder.connect_timeout(Duration::from_millis(50));
    assert_eq!(hasty.connect([&frozen]).await.unwrap_err().code(), Code::Unavailable);
}

#[tokio::test]
async fn endpoints_of_two_clusters_are_reported() {
    let endpoints = [Node::start(1).await.1, Node::start(2).await.1];
    // A stall can make the second answer too late to count, but not every time.
    for _ in 0..20 {
        if let Err(error) = Client::builder().connect_timeout(PATIENT).connect(&endpoints).await {
            return assert_eq!(error.code(), Code::WrongCluster);
        }
    }
    panic!("the disagreement went unnoticed");
}

#[tokio::test]
async fn concurrent_calls_share_batches_and_survive_cancelled_neighbours() {
    let (node, client) = connected().await;
    // More than may be in flight, so the budget of cancelled calls must come back.
    let calls = (0..40_000).map(async |n| {
        let get = client.get(n.to_string()).into_future();
        if n % 2 == 0 {
            assert!(get.now_or_never().is_none());
        } else {
            assert_eq!(get.await.unwrap().unwrap().value, n.to_string());
        }
    });
    join_all(calls).await;
    assert!(node.batches.load(SeqCst) < 4_000);
}

#[tokio::test]
async fn a_write_that_never_left_is_refused_and_an_unanswered_one_is_unknown() {
    let (node, client) = connected().await;
    client.get("warm").await.unwrap();
    let error = client.with_timeout(Duration::from_secs(2)).put("ignored", "").await.unwrap_err();
    assert!(error.is_outcome_unknown(), "{error}");

    let ((_socket, dead), mut map) = (dead_port(), node.map);
    map.members[0].address = dead.clone();
    let client = Client::new(WireClient::spawn(
        map,
        1,
        Default::default(),
        String::new(),
        crate::Balance::Random,
    ));
    let error = client.with_timeout(Duration::from_secs(2)).put("key", "").await.unwrap_err();
    assert!(error.is_refused() && error.to_string().contains(&dead), "{error}");
}

#[tokio::test]
async fn callers_wait_while_the_budget_is_spent() {
    let (node, client) = connected().await;
    for _ in 0..8 {
        let put = client.put("ignored", node.large.slice(100..));
        assert!(put.into_future().now_or_never().is_none());
    }
    let (began, timeout) = (Instant::now(), Duration::from_millis(20));
    let error = client.with_timeout(timeout).put("key", "").await.unwrap_err();
    assert_eq!(error.code(), Code::Busy);
    assert!(began.elapsed() >= timeout, "it was refused without waiting for room");
}

#[tokio::test]
async fn the_stream_ends_with_the_last_clone() {
    let (node, client) = connected().await;
    let (idle, clone) = (Arc::strong_count(&node.streams), client.clone());
    drop(client);
    clone.get("key").await.unwrap();
    assert!(Arc::strong_count(&node.streams) > idle);
    drop(clone);
    let closed = async {
        while Arc::strong_count(&node.streams) > idle {
            tokio::time::sleep(Duration::from_millis(5)).await;
        }
    };
    tokio::time::timeout(PATIENT, closed).await.unwrap();
}

#[tokio::test]
async fn a_forwarded_batch_stays_within_the_response_limit() {
    let client =
        WireClient::from_map(Node::start(1).await.0.map, Default::default()).with_timeout(PATIENT);
    let get = v1::Operation::from(GetRequest { key: "large".into(), ..Default::default() });
    let put = |key: &'static str| PutRequest { key: key.into(), ..Default::default() }.into();
    // Learns the cluster time, so that the writes below do not wait for a probe.
    assert_eq!(client.forward(put("small")).await.error(), None);
    let operations =
        vec![get; 9].into_iter().chain([put("large"), put("small"), Default::default()]);
    let calls = operations.map(|op| Call { operation: Some(op), ..Default::default() }).collect();
    let response = client.forward_batch(BatchRequest { calls }).await.unwrap();
    assert!(response.encoded_len() <= MAX_REQUEST_BYTES);
    let codes: Vec<_> = response.outcomes.iter().map(|o| o.error().map(Error::code)).collect();
    let (past, unknown) = (Some(ErrorCode::LimitExceeded), Some(ErrorCode::OutcomeUnknown));
    assert_eq!(codes[..7], [None; 7]);
    assert_eq!(codes[7..], [past, past, unknown, None, Some(ErrorCode::InvalidArgument)]);
}

#[tokio::test]
async fn a_prefix_delete_that_is_partly_done_is_unknown() {
    let (_node, client) = connected().await;
    assert!(client.delete_prefix("any").await.unwrap_err().is_outcome_unknown());
    assert!(client.delete_prefix("{foo}").await.unwrap_err().is_refused());
    client.delete_prefix("{bar}").await.unwrap();
}

#[test]
fn a_builder_does_not_show_its_password() {
    let builder = Client::builder().user("app", "hunter2hunter2");
    let (shown, encoded) = (format!("{builder:?}"), BASE64_STANDARD.encode("app:hunter2hunter2"));
    assert!(!shown.contains("hunter2") && !shown.contains(&encoded), "{shown}");
}
