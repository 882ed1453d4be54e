//! Walks every RPC, every operation of the stream and every HTTP route, as every kind of caller.
//! The lists come from the descriptors and the router, so a new one fails here until it has a need.

use std::collections::BTreeSet;

use futures_util::stream;
use prost::Message;
use prost::encoding::{WireType, encode_key};
use prost_types::FileDescriptorSet;
use ringkeep_proto::v1::{self, kv_client::KvClient, operation::Kind};
use ringkeep_routing::dial::Dialer;
use ringkeep_routing::tls::Tls;
use ringkeep_storage::EngineKind::Fjall;
use tonic_prost::ProstCodec;

use self::Need::*;
use super::{User, anonymous};
use crate::harness::{Cluster, Spec, http_get, run};

/// Each includes those before it, but for the rights on one namespace and on all.
#[derive(Clone, Copy, Debug, PartialEq, PartialOrd)]
enum Need {
    Nothing,
    AnyUser,
    /// A right to write in any namespace.
    Lease,
    Read,
    Write,
    Admin,
    Metrics,
    ReadAll,
    AdminAll,
    Node,
}

const RPCS: &[(Need, &str)] = &[
    (AnyUser, "Cluster/Describe"),
    (Lease, "Leases/Grant Leases/Renew Leases/Revoke Locks/Release"),
    (Read, "Kv/Get Kv/Scan Locks/Describe Locks/List Watches/Watch Cache/Lookup Blooms/Test"),
    (
        Write,
        "Kv/Put Kv/Delete Kv/Increment Kv/SetTtl Kv/Txn Kv/Batch Kv/DeletePrefix Locks/Acquire",
    ),
    (
        Write,
        "Cache/TakeTicket Cache/Fill Cache/Extend Cache/Hold Cache/ReleaseHold Cache/Invalidate",
    ),
    (Write, "Blooms/StartBuild Blooms/Add Blooms/FinishBuild Blooms/Delete Blooms/Vouch"),
    (Admin, "Locks/Break Namespaces/Set"),
    (ReadAll, "Namespaces/List Admin/Status"),
    (AdminAll, "Admin/Bootstrap Admin/StartDigest Admin/Change Admin/ExportShard"),
    (AdminAll, "Users/Put Users/Delete Users/List"),
    // Its operations are walked below.
    (AnyUser, "Kv/Stream"),
];

const OTHER_RPCS: &[(Need, &str)] = &[
    (Nothing, "/grpc.health.v1.Health/Check"),
    (AnyUser, "/grpc.health.v1.Health/Watch"),
    (AnyUser, "/grpc.reflection.v1.ServerReflection/ServerReflectionInfo"),
    (AnyUser, "/grpc.reflection.v1alpha.ServerReflection/ServerReflectionInfo"),
    (Node, "/ringkeep.internal.v1.Peer/Send"),
    (Node, "/ringkeep.internal.v1.Peer/Edit"),
    (Node, "/ringkeep.internal.v1.Peer/Publish"),
    (AdminAll, "/not.yet.Invented/Call"),
];

const OPERATIONS: &[(Need, &str)] = &[
    (Lease, "grant_lease renew_lease revoke_lease release await_grants"),
    (Read, "get scan_shard describe_lock list_locks read_changes lookup test_bloom"),
    (Write, "put delete increment set_ttl txn delete_prefix claim"),
    (Write, "take_ticket fill extend hold release_hold invalidate"),
    (
        Write,
        "start_bloom_build add_to_bloom finish_bloom_build delete_bloom load_bloom vouch_for_bloom",
    ),
    (Admin, "break_lock set_namespace"),
    // An attempt is known only to the user who made it.
    (AnyUser, "check_fence finish forget"),
    (Read, "get_elements peek"),
    (Write, "put_elements prepare decide"),
    (ReadAll, "read_usage"),
    (AdminAll, "set_share raise_revision inquire list_overdue cut"),
];

fn need_of(table: &[(Need, &str)], name: &str) -> Need {
    let row = table.iter().find(|(_, names)| names.split(' ').any(|listed| listed == name));
    row.unwrap_or_else(|| panic!("say what {name} needs")).0
}

struct Caller {
    name: &'static str,
    dialer: Dialer,
    meets: fn(Need) -> bool,
}

async fn callers(cluster: &Cluster) -> Vec<Caller> {
    let user = async |name, rights, meets| Caller {
        name,
        dialer: User::set(cluster, name, rights).await.dialer,
        meets,
    };
    let bearer =
        |dir| Dialer::default().with_tls(Some(Tls::from_dir(cluster.scratch(dir)).unwrap()));
    let guess = anonymous(cluster).with_user("root", "not the password");
    vec![
        user("nobody", "none:default", (|need| need <= AnyUser) as fn(Need) -> bool).await,
        user("neighbour", "admin:other*", |need| need <= Lease).await,
        user("reader", "read:default", |need| need <= AnyUser || need == Read).await,
        user("writer", "write:default", |need| need <= Write).await,
        user("owner", "admin:default", |need| need <= Admin).await,
        user("monitor", "read:*", |need| {
            matches!(need, Nothing | AnyUser | Read | Metrics | ReadAll)
        })
        .await,
        user("scraper", "read:_metrics", |need| need <= AnyUser || need == Metrics).await,
        user("root", "admin:*", |need| need < Node).await,
        Caller {
            name: "no credentials",
            dialer: anonymous(cluster),
            meets: |need| need == Nothing,
        },
        Caller { name: "a wrong password", dialer: guess, meets: |need| need == Nothing },
        Caller { name: "administrator", dialer: bearer("certs/admin"), meets: |need| need < Node },
        Caller { name: "node", dialer: bearer("certs/node-localhost"), meets: |_| true },
    ]
}

/// Sends one message, whatever the method's shape, and waits for the first answer.
async fn is_denied(
    dialer: &Dialer,
    address: &str,
    path: &str,
    message: impl Message + 'static,
) -> bool {
    let mut grpc = tonic::client::Grpc::new(dialer.connect(address, None).await.unwrap());
    grpc.ready().await.unwrap();
    let (request, codec) =
        (tonic::Request::new(stream::iter([message])), ProstCodec::<_, ()>::default());
    let answer = async {
        grpc.streaming(request, path.parse().unwrap(), codec).await?.get_mut().message().await
    };
    answer
        .await
        .is_err_and(|status| v1::Error::from_status(&status).is_some_and(|e| e.code().is_denial()))
}

fn a_put() -> v1::Operation {
    v1::PutRequest::default().into()
}

fn a_txn() -> v1::TxnRequest {
    v1::TxnRequest { failure: vec![a_put()], ..Default::default() }
}

/// The operation with this field number, on the default namespace.
fn operation(number: u32) -> v1::Operation {
    let mut bytes = Vec::new();
    encode_key(number, WireType::LengthDelimited, &mut bytes);
    bytes.push(0);
    let mut operation = v1::Operation::decode(&bytes[..]).unwrap();
    match operation.kind.as_mut().unwrap() {
        Kind::Txn(txn) => *txn = a_txn(),
        Kind::Prepare(prepare) => prepare.part = Some(a_txn()),
        Kind::Decide(decide) => decide.part = Some(a_txn()),
        Kind::Peek(peek) => {
            let success = vec![v1::GetRequest::default().into()];
            peek.part = Some(v1::TxnRequest { success, ..Default::default() });
        }
        Kind::ReadChanges(read) => read.filters.push(v1::Filter::default()),
        _ => {}
    }
    operation
}

#[test]
fn everything_is_open_to_those_with_the_right_and_closed_to_all_others() {
    let files = FileDescriptorSet::decode(ringkeep_proto::DESCRIPTORS).unwrap().file;
    let mut rpcs: Vec<_> = OTHER_RPCS.iter().map(|&(need, path)| (need, path.to_owned())).collect();
    for service in files.iter().flat_map(|file| &file.service) {
        for method in &service.method {
            let name = format!("{}/{}", service.name(), method.name());
            rpcs.push((need_of(RPCS, &name), format!("/ringkeep.v1.{name}")));
        }
    }
    let mut messages = files.iter().flat_map(|file| &file.message_type);
    let fields = &messages.find(|message| message.name() == "Operation").unwrap().field;
    let operations: Vec<_> = fields.iter().filter(|field| field.oneof_index.is_some()).collect();

    run(async {
        let cluster = Cluster::start(Spec { secure: true, ..Spec::single(Fjall) }).await;
        let (address, http) = (&cluster.nodes[0].address, cluster.nodes[0].http_address());
        let mut wrong = BTreeSet::new();
        for Caller { name, dialer, meets } in callers(&cluster).await {
            let mut judge = |what: &str, need, denied: bool| {
                if denied == meets(need) {
                    wrong.insert(format!("{what} as {name}: denied is {denied}"));
                }
            };
            for (need, path) in &rpcs {
                let calls = vec![v1::Call { operation: Some(a_put()), ..Default::default() }];
                let denied = match path.rsplit_once('.').unwrap().1 {
                    "Kv/Txn" => is_denied(&dialer, address, path, a_txn()).await,
                    "Kv/Batch" => {
                        is_denied(&dialer, address, path, v1::BatchRequest { calls }).await
                    }
                    _ => is_denied(&dialer, address, path, ()).await,
                };
                judge(path, *need, denied);
            }
            for path in ringkeep_node::http_paths() {
                let need = match path {
                    "/livez" | "/readyz" => Nothing,
                    "/metrics" => Metrics,
                    _ => ReadAll,
                };
                let (status, body) = http_get(&dialer, &http, path).await;
                assert!(matches!(status, 200 | 401 | 403), "{path} as {name}: {status} {body}");
                judge(path, need, status != 200);
            }
            for field in operations.iter().filter(|_| meets(AnyUser)) {
                let call = v1::Call {
                    operation: Some(operation(field.number() as u32)),
                    ..Default::default()
                };
                let (cluster_id, node_id) = (cluster.map.cluster_id, cluster.node_id(0));
                let batch = v1::CallBatch { cluster_id, node_id, calls: vec![call] };
                let mut kv = KvClient::new(dialer.connect(address, None).await.unwrap());
                let mut replies = kv.stream(stream::iter([batch])).await.unwrap().into_inner();
                let mut reply = None;
                while reply.is_none() {
                    reply = replies.message().await.unwrap().unwrap().replies.pop();
                }
                let outcome = reply.unwrap().outcome.unwrap();
                let denied = outcome.error().is_some_and(|error| error.code().is_denial());
                judge(field.name(), need_of(OPERATIONS, field.name()), denied);
            }
        }
        assert!(wrong.is_empty(), "{wrong:#?}");
    });
}
