//! The gRPC services as a generated client sees them, on real nodes.

mod coordination;

use std::time::Duration;

use bytes::Bytes;
use ringkeep_node::{LocalCluster, wire};
use ringkeep_proto::v1::{admin_client::AdminClient, cluster_client::ClusterClient, *};
use ringkeep_proto::{ERROR_TRAILER, limits::*, v1::kv_client::KvClient};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio_stream::{iter, once};
use tonic::{Code, Response, Status, transport::Channel};
use tonic_health::pb::{HealthCheckRequest, health_client::HealthClient};
use tonic_reflection::pb::v1 as reflection;

async fn start(nodes: usize) -> (LocalCluster, Vec<Channel>) {
    let cluster = LocalCluster::start(nodes).await.unwrap();
    let connect = |address: &String| {
        ringkeep_routing::dial::Dialer::default().endpoint(address).unwrap().connect_lazy()
    };
    let channels = cluster.endpoints().iter().map(connect).collect();
    (cluster, channels)
}

fn kv(channel: &Channel) -> KvClient<Channel> {
    KvClient::new(channel.clone()).max_decoding_message_size(MAX_MESSAGE_BYTES)
}

fn put(key: &'static str, value: impl Into<Bytes>) -> PutRequest {
    PutRequest { key: key.into(), value: value.into(), ..Default::default() }
}

fn get(key: &'static str) -> GetRequest {
    GetRequest { key: key.into(), ..Default::default() }
}

fn add(key: &'static str, delta: i64) -> IncrementRequest {
    IncrementRequest { key: key.into(), delta, ..Default::default() }
}

#[track_caller]
fn ok<T>(answer: Result<Response<T>, Status>) -> T {
    answer.unwrap().into_inner()
}

#[track_caller]
fn refused<T>(answer: Result<T, Status>, status: Code, code: ErrorCode) {
    let Err(found) = answer else { panic!("the call succeeded") };
    let trailer = found.metadata().get(ERROR_TRAILER).map(|value| value.to_str().unwrap());
    assert_eq!((found.code(), trailer), (status, Some(code.as_str_name())), "{found}");
}

#[tokio::test]
async fn every_unary_call_works_through_every_node() {
    let (_cluster, channels) = start(3).await;
    for (client, channel) in (1..).zip(&channels) {
        let mut kv = kv(channel);
        let version = ok(kv.put(put("k/a", "text")).await).version;
        let record = Record {
            value: "text".into(),
            version,
            ttl_ms: None,
            ephemeral: false,
            ..Default::default()
        };
        assert_eq!(ok(kv.get(get("k/a")).await).record, Some(record));
        let ttl =
            SetTtlRequest { key: "k/a".into(), ttl_ms: Some(MAX_TTL_MS), ..Default::default() };
        assert!(ok(kv.set_ttl(ttl).await).applied);
        assert_eq!(ok(kv.increment(add("k/n", i64::MAX)).await).value, i64::MAX);
        let txn = |success| TxnRequest { success, ..Default::default() };
        assert!(
            ok(kv.txn(txn(vec![put("k/{t}1", "").into(), put("k/{t}2", "").into()])).await)
                .succeeded
        );
        let delete = DeleteRequest { key: "k/{t}2".into(), ..Default::default() };
        assert!(ok(kv.delete(delete).await).deleted);

        let invalid = Code::InvalidArgument;
        refused(kv.increment(add("k/n", 1)).await, Code::OutOfRange, ErrorCode::Overflow);
        refused(
            kv.increment(add("k/a", 1)).await,
            Code::FailedPrecondition,
            ErrorCode::NotAnInteger,
        );
        let across = txn(vec![add("foo", 2).into(), add("bar", 3).into(), get("foo").into()]);
        assert_eq!(ok(kv.txn(across).await).outcomes.len(), 3);
        refused(
            kv.delete_prefix(DeletePrefixRequest::default()).await,
            invalid,
            ErrorCode::InvalidArgument,
        );
        let forged = ScanRequest { page_token: "forged".into(), ..Default::default() };
        refused(kv.scan(forged).await, invalid, ErrorCode::InvalidArgument);

        let scan = ScanRequest { prefix: "k/".into(), ..Default::default() };
        let items = ok(kv.scan(scan.clone()).await).items;
        assert_eq!(
            Vec::from_iter(items.into_iter().map(|item| item.key)),
            ["k/a", "k/n", "k/{t}1"]
        );
        ok(kv
            .delete_prefix(DeletePrefixRequest { prefix: "k/".into(), ..Default::default() })
            .await);
        assert_eq!(ok(kv.scan(scan).await).items, []);

        // One write id through every node takes effect once. Each call fails by itself.
        let about =
            ok(ClusterClient::new(channel.clone()).describe(DescribeRequest::default()).await);
        let expires_at_us = about.cluster_time_us + 55_000_000;
        let call = |sequence, expires_at_us| Call {
            write_id: Some(WriteId { client, sequence, expires_at_us, ..Default::default() }),
            operation: Some(add("once", 1).into()),
            ..Default::default()
        };
        for channel in &channels {
            let calls = vec![call(1, expires_at_us), Call::default(), call(2, 1)];
            let outcomes = ok(self::kv(channel).batch(BatchRequest { calls }).await).outcomes;
            assert_eq!(
                IncrementResponse::try_from(outcomes[0].clone()).unwrap().value,
                client as i64
            );
            let codes = outcomes[1..].iter().map(|outcome| outcome.error().unwrap().code());
            assert_eq!(
                Vec::from_iter(codes),
                [ErrorCode::InvalidArgument, ErrorCode::StaleWriteId]
            );
        }

        let mut admin = AdminClient::new(channel.clone());
        assert_eq!(
            ok(admin.status(StatusRequest::default()).await).node_id,
            about.node.unwrap().node_id
        );
        assert_eq!(ok(admin.bootstrap(BootstrapRequest::default()).await).map, about.map);
        let digest = admin.start_digest(StartDigestRequest { group: 999 }).await;
        refused(digest, Code::Unavailable, ErrorCode::NotLeader);
    }
}

#[tokio::test]
async fn each_size_limit_is_allowed_and_one_more_byte_is_not() {
    let (_cluster, channels) = start(1).await;
    let (mut kv, bytes) = (kv(&channels[0]), Bytes::from(vec![7; MAX_VALUE_BYTES + 1]));
    let (invalid, past) = (Code::InvalidArgument, ErrorCode::LimitExceeded);
    ok(kv.put(put("k", bytes.slice(1..))).await);
    refused(kv.put(put("k", bytes.clone())).await, invalid, past);
    assert!(ok(kv.get(get("k")).await).record.unwrap().value == bytes[1..]);

    let txn = |last_bytes: usize| {
        let mut success = vec![put("k", bytes.slice(1..)).into(); 7];
        success.push(put("k", bytes.slice(..last_bytes)).into());
        TxnRequest { success, ..Default::default() }
    };
    let excess = prost::Message::encoded_len(&txn(MAX_VALUE_BYTES)) - MAX_REQUEST_BYTES;
    let fits = MAX_VALUE_BYTES - excess;
    refused(kv.txn(txn(fits + 1)).await, invalid, past);
    ok(kv.txn(txn(fits)).await);
    assert_eq!(ok(kv.get(get("k")).await).record.unwrap().value.len(), fits);
    let calls = vec![Call::default(); MAX_BATCH_CALLS + 1];
    refused(kv.batch(BatchRequest { calls }).await, invalid, past);
}

#[tokio::test]
async fn health_and_reflection_answer() {
    use reflection::server_reflection_request::MessageRequest;
    use reflection::server_reflection_response::MessageResponse;
    let (_cluster, channels) = start(1).await;
    for service in ["", "ringkeep.v1.Kv"] {
        let check = HealthCheckRequest { service: service.into() };
        let mut reports = ok(HealthClient::new(channels[0].clone()).watch(check).await);
        while reports.message().await.unwrap().unwrap().status().as_str_name() != "SERVING" {}
    }
    let mut client =
        reflection::server_reflection_client::ServerReflectionClient::new(channels[0].clone());
    let message_request = Some(MessageRequest::ListServices(String::new()));
    let request = reflection::ServerReflectionRequest { message_request, ..Default::default() };
    let answer = ok(client.server_reflection_info(once(request)).await).message().await.unwrap();
    let Some(MessageResponse::ListServicesResponse(list)) = answer.unwrap().message_response else {
        panic!("the answer is not a list of services");
    };
    let own = list.service.iter().filter_map(|service| service.name.strip_prefix("ringkeep."));
    assert_eq!(
        std::collections::BTreeSet::from_iter(own),
        [
            "v1.Admin",
            "v1.Blooms",
            "v1.Cache",
            "v1.Namespaces",
            "v1.Cluster",
            "v1.Kv",
            "v1.Leases",
            "v1.Users",
            "v1.Locks",
            "v1.Watches"
        ]
        .into()
    );
}

#[tokio::test]
async fn a_node_still_serves_after_garbage() {
    let (cluster, channels) = start(3).await;
    let channel = &channels[0];
    ok(kv(channel).put(put("k", "before")).await);
    for preface in [&b""[..], b"GET / HTTP/1.1\r\n\r\n", b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n"] {
        let mut socket = tokio::net::TcpStream::connect(&cluster.endpoints()[0]).await.unwrap();
        socket.write_all(&[preface, &[0xFF; 200]].concat()).await.unwrap();
        let closed = tokio::time::timeout(Duration::from_secs(60), socket.read_to_end(&mut vec![]))
            .await
            .is_ok();
        assert!(closed);
    }

    // Field 1 as a number, which it is in none of these requests.
    for method in ["v1.Kv/Put", "v1.Kv/Batch", "v1.Admin/Bootstrap", "internal.v1.Peer/Send"] {
        let mut raw = tonic::client::Grpc::new(channel.clone());
        raw.ready().await.unwrap();
        let (path, codec) =
            (format!("/ringkeep.{method}"), tonic_prost::ProstCodec::<u64, ()>::default());
        let status = raw.unary(tonic::Request::new(7), path.parse().unwrap(), codec).await;
        assert!(status.unwrap_err().message().contains("decode"), "{method}");
    }

    let about = ok(ClusterClient::new(channel.clone()).describe(DescribeRequest::default()).await);
    let (map, node_id) = (about.map.unwrap(), about.node.unwrap().node_id);
    for (cluster_id, code) in
        [(0, ErrorCode::WrongNode), (map.cluster_id, ErrorCode::InvalidArgument)]
    {
        let batch = CallBatch { cluster_id, node_id, calls: vec![Call::default()] };
        let mut batch = ok(kv(channel).stream(once(batch)).await).message().await.unwrap().unwrap();
        assert_eq!(batch.replies.remove(0).outcome.unwrap().error().unwrap().code(), code);
    }
    let mut peer = wire::peer_client::PeerClient::new(channel.clone());
    let stranger = peer.send(once(wire::PeerBatch::default())).await;
    refused(stranger, Code::FailedPrecondition, ErrorCode::WrongNode);
    let message =
        |kind| wire::RaftMessage { kind, from: 1, to: 2, term: u64::MAX, ..Default::default() };
    let batch = |member: &Member| wire::PeerBatch {
        cluster_id: map.cluster_id,
        from_node_id: member.node_id,
        to_node_id: node_id,
        raft: (-1..12).map(message).collect(),
        pulled: vec![Default::default()],
        ..Default::default()
    };
    ok(peer.send(iter(Vec::from_iter(map.members.iter().map(batch)))).await);

    let status = ok(AdminClient::new(channel.clone()).status(StatusRequest::default()).await);
    assert_eq!(status.counters["malformed_messages"], 2 * 13);
    let after = PutRequest { return_previous: true, ..put("k", "after") };
    assert_eq!(ok(kv(channel).put(after).await).previous.unwrap().value, "before");
}
