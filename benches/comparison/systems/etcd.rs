//! etcd, through one gRPC channel straight to its leader. The messages here are the few fields of
//! its `etcdserverpb` and `v3lockpb` APIs that the comparison needs.

use std::ffi::OsString;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Result, bail};
use bytes::Bytes;
use futures_util::future::BoxFuture;
use prost::Message;
use tonic::codegen::http::uri::PathAndQuery;
use tonic::transport::{Channel, Endpoint};
use tonic::{Request, async_trait};
use tonic_prost::ProstCodec;

use super::{ChangeBoth, Contender, Store, System, Use};
use crate::Options;
use crate::cluster::Member;

/// The largest that etcd recommends. Its default of 2 GiB is too small for the large case.
const QUOTA_BYTES: u64 = 8 << 30;
/// These two are far beyond what the load needs, so that the client never holds etcd back.
const WINDOW_BYTES: u32 = 64 << 20;
const QUEUED_CALLS: usize = 8_192;
/// A member that is starting accepts connections before it answers.
const STATUS_TIMEOUT: Duration = Duration::from_secs(1);
/// Outlasts any measurement, so etcd is spared the renewals.
const LEASE_TTL_SECONDS: i64 = 7_200;

#[derive(Message)]
struct PutRequest {
    #[prost(bytes = "bytes", tag = "1")]
    key: Bytes,
    #[prost(bytes = "bytes", tag = "2")]
    value: Bytes,
}

/// Linearizable, since `serializable` is left unset.
#[derive(Message)]
struct RangeRequest {
    #[prost(bytes = "bytes", tag = "1")]
    key: Bytes,
}

#[derive(Message)]
struct RangeResponse {
    #[prost(message, repeated, tag = "2")]
    kvs: Vec<KeyValue>,
}

#[derive(Message)]
struct KeyValue {
    #[prost(int64, tag = "3")]
    mod_revision: i64,
    #[prost(bytes = "bytes", tag = "5")]
    value: Bytes,
}

#[derive(Message)]
struct TxnRequest {
    #[prost(message, repeated, tag = "1")]
    compare: Vec<Compare>,
    #[prost(message, repeated, tag = "2")]
    success: Vec<RequestOp>,
}

/// For equality, since `result` is left unset.
#[derive(Message)]
struct Compare {
    #[prost(int32, tag = "2")]
    target: i32,
    #[prost(bytes = "bytes", tag = "3")]
    key: Bytes,
    #[prost(int64, tag = "6")]
    mod_revision: i64,
}

const TARGET_MOD_REVISION: i32 = 2;

#[derive(Message)]
struct RequestOp {
    #[prost(message, optional, tag = "1")]
    range: Option<RangeRequest>,
    #[prost(message, optional, tag = "2")]
    put: Option<PutRequest>,
}

#[derive(Message)]
struct TxnResponse {
    #[prost(bool, tag = "2")]
    succeeded: bool,
    #[prost(message, repeated, tag = "3")]
    responses: Vec<ResponseOp>,
}

#[derive(Message)]
struct ResponseOp {
    #[prost(message, optional, tag = "1")]
    range: Option<RangeResponse>,
}

#[derive(Message)]
struct StatusResponse {
    #[prost(message, optional, tag = "1")]
    header: Option<ResponseHeader>,
    #[prost(uint64, tag = "4")]
    leader: u64,
}

#[derive(Message)]
struct ResponseHeader {
    #[prost(uint64, tag = "2")]
    member_id: u64,
}

#[derive(Message)]
struct LeaseGrantRequest {
    #[prost(int64, tag = "1")]
    ttl: i64,
}

#[derive(Message)]
struct LeaseGrantResponse {
    #[prost(int64, tag = "2")]
    id: i64,
}

#[derive(Clone, Message)]
struct LockRequest {
    #[prost(bytes = "bytes", tag = "1")]
    name: Bytes,
    #[prost(int64, tag = "2")]
    lease: i64,
}

#[derive(Message)]
struct LockResponse {
    #[prost(bytes = "bytes", tag = "2")]
    key: Bytes,
}

#[derive(Message)]
struct UnlockRequest {
    #[prost(bytes = "bytes", tag = "1")]
    key: Bytes,
}

pub struct Etcd;

#[async_trait]
impl System for Etcd {
    fn name(&self) -> &'static str {
        "etcd"
    }

    fn uses(&self) -> &'static [Use] {
        &[Use::Keys, Use::Volume, Use::Failover, Use::Locks, Use::Transactions]
    }

    fn arguments(&self, member: &Member, all: &[Member], _: &Options) -> Result<Vec<OsString>> {
        let peers: Vec<_> =
            all.iter().map(|peer| format!("{}=http://{}", peer.name, peer.peer_address)).collect();
        let Member { name, data_dir, client_address, peer_address, .. } = member;
        let flags = [
            format!("--name={name}"),
            format!("--initial-cluster={}", peers.join(",")),
            format!("--listen-peer-urls=http://{peer_address}"),
            format!("--initial-advertise-peer-urls=http://{peer_address}"),
            format!("--listen-client-urls=http://{client_address}"),
            format!("--advertise-client-urls=http://{client_address}"),
            format!("--quota-backend-bytes={QUOTA_BYTES}"),
        ];
        let mut arguments = vec!["etcd".into(), "--data-dir".into(), data_dir.into()];
        arguments.extend(flags.map(OsString::from));
        Ok(arguments)
    }

    async fn connect(&self, members: &[Member]) -> Result<Arc<dyn Store>> {
        Ok(Arc::new(find_leader(members).await?.1))
    }

    /// A follower forwards writes.
    async fn leader_and_bystander(
        &self,
        members: &[Member],
        _: usize,
    ) -> Result<(usize, Arc<dyn Store>)> {
        let (leader, _) = find_leader(members).await?;
        Ok((leader, Arc::new(Client::open(&members[(leader + 1) % members.len()]).await?)))
    }
}

async fn find_leader(members: &[Member]) -> Result<(usize, Client)> {
    for (index, member) in members.iter().enumerate() {
        let client = Client::open(member).await?;
        let status = client.call("/etcdserverpb.Maintenance/Status", ());
        let status: StatusResponse = tokio::time::timeout(STATUS_TIMEOUT, status).await??;
        if status.header.is_some_and(|header| header.member_id == status.leader) {
            return Ok((index, client));
        }
    }
    bail!("etcd has no leader")
}

#[derive(Clone)]
struct Client(Channel);

impl Client {
    async fn open(member: &Member) -> Result<Self> {
        let endpoint = Endpoint::from_shared(format!("http://{}", member.client_address))?
            .tcp_nodelay(true)
            .initial_stream_window_size(WINDOW_BYTES)
            .initial_connection_window_size(WINDOW_BYTES)
            .buffer_size(QUEUED_CALLS);
        Ok(Self(endpoint.connect().await?))
    }

    async fn call<Response: Message + Default + 'static>(
        &self,
        path: &'static str,
        request: impl Message + 'static,
    ) -> Result<Response> {
        let mut grpc = tonic::client::Grpc::new(self.0.clone());
        grpc.ready().await?;
        let path = PathAndQuery::from_static(path);
        Ok(grpc.unary(Request::new(request), path, ProstCodec::default()).await?.into_inner())
    }
}

#[async_trait]
impl Store for Client {
    async fn put(&self, key: Bytes, value: Bytes) -> Result<()> {
        self.call("/etcdserverpb.KV/Put", PutRequest { key, value }).await
    }

    async fn get(&self, key: Bytes) -> Result<Option<Bytes>> {
        let mut range: RangeResponse =
            self.call("/etcdserverpb.KV/Range", RangeRequest { key }).await?;
        Ok(range.kvs.pop().map(|found| found.value))
    }

    async fn change_both(&self, keys: [Bytes; 2], change: ChangeBoth) -> Result<()> {
        let txn = |compare, success| {
            self.call::<TxnResponse>("/etcdserverpb.KV/Txn", TxnRequest { compare, success })
        };
        loop {
            let reads =
                keys.clone().map(|key| RequestOp { range: Some(RangeRequest { key }), put: None });
            let read = txn(Vec::new(), reads.into()).await?.responses.into_iter();
            let found: Vec<_> = read.filter_map(|response| response.range?.kvs.pop()).collect();
            let Ok(found) = <[KeyValue; 2]>::try_from(found) else { bail!("a key is absent") };
            let compares = keys.clone().into_iter().zip(&found).map(|(key, found)| Compare {
                target: TARGET_MOD_REVISION,
                key,
                mod_revision: found.mod_revision,
            });
            let compares = compares.collect();
            let pairs = keys.clone().into_iter().zip(change(found.map(|found| found.value))?);
            let puts = pairs.map(|(key, value)| RequestOp {
                range: None,
                put: Some(PutRequest { key, value }),
            });
            if txn(compares, puts.collect()).await?.succeeded {
                return Ok(());
            }
        }
    }

    async fn contender(&self, name: &str) -> Result<Box<dyn Contender>> {
        // etcd takes all calls on one lease for one holder, so each caller needs its own.
        let grant = LeaseGrantRequest { ttl: LEASE_TTL_SECONDS };
        let lease: LeaseGrantResponse = self.call("/etcdserverpb.Lease/LeaseGrant", grant).await?;
        let request = LockRequest { name: name.to_owned().into(), lease: lease.id };
        Ok(Box::new(Lock { client: self.clone(), request }))
    }
}

/// etcd's Lock service, which runs its standard recipe inside the server.
struct Lock {
    client: Client,
    request: LockRequest,
}

#[async_trait]
impl Contender for Lock {
    async fn with_lock(&self, work: BoxFuture<'_, Result<()>>) -> Result<()> {
        let LockResponse { key } =
            self.client.call("/v3lockpb.Lock/Lock", self.request.clone()).await?;
        work.await?;
        self.client.call("/v3lockpb.Lock/Unlock", UnlockRequest { key }).await
    }
}
