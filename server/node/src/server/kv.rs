//! The `Kv` service. A unary call goes through the client library's router, to whichever node
//! leads its shard, this one included. So routing and retries exist once.

use std::sync::{Arc, OnceLock};

use futures_util::stream::BoxStream;
use prost::Message;
use ringkeep_client::Client;
use ringkeep_proto::limits::MAX_MESSAGE_BYTES;
use ringkeep_proto::v1::{kv_server::Kv, *};
use tokio::sync::{Semaphore, SemaphorePermit};
use tonic::{Request, Response, Status, Streaming};

use super::connection::Connections;
use super::driver::Handle;

type Answer<T> = Result<Response<T>, Status>;

/// The requests of unary calls that are being forwarded. One more is refused as busy.
const MAX_FORWARDED_BYTES: usize = 2 * MAX_MESSAGE_BYTES;
/// A forwarded call's memory beyond its request.
const CALL_OVERHEAD_BYTES: usize = 8 << 10;

pub struct KvService {
    forwarded_bytes: Semaphore,
    node: Handle,
    forwarder: OnceLock<Client>,
    connections: Arc<Connections>,
}

impl KvService {
    pub fn new(node: Handle) -> Self {
        Self {
            forwarded_bytes: Semaphore::new(MAX_FORWARDED_BYTES),
            node,
            forwarder: OnceLock::new(),
            connections: Arc::default(),
        }
    }

    fn forwarder(&self) -> Result<&Client, Error> {
        let map = self.node.map().ok_or_else(|| {
            let message =
                "this node is in no cluster yet; run `ringkeep cluster init`, or use a member";
            Error::new(ErrorCode::Unavailable, message)
        })?;
        Ok(self.forwarder.get_or_init(|| Client::from_map(ClusterMap::clone(&map))))
    }

    fn admit(&self, request: &impl Message) -> Result<SemaphorePermit<'_>, Error> {
        let bytes = request.encoded_len() + CALL_OVERHEAD_BYTES;
        self.forwarded_bytes.try_acquire_many(bytes as u32).map_err(|_| {
            Error::new(ErrorCode::Busy, "the node is forwarding too many calls; send fewer at once")
        })
    }

    async fn forward<T>(&self, request: Request<impl Into<Operation> + Message>) -> Answer<T>
    where
        T: TryFrom<Outcome, Error = Error>,
    {
        let _admitted = self.admit(request.get_ref())?;
        let outcome = self.forwarder()?.forward(request.into_inner().into()).await;
        Ok(Response::new(outcome.try_into()?))
    }
}

#[tonic::async_trait]
impl Kv for KvService {
    async fn get(&self, request: Request<GetRequest>) -> Answer<GetResponse> {
        self.forward(request).await
    }

    async fn put(&self, request: Request<PutRequest>) -> Answer<PutResponse> {
        self.forward(request).await
    }

    async fn delete(&self, request: Request<DeleteRequest>) -> Answer<DeleteResponse> {
        self.forward(request).await
    }

    async fn increment(&self, request: Request<IncrementRequest>) -> Answer<IncrementResponse> {
        self.forward(request).await
    }

    async fn set_ttl(&self, request: Request<SetTtlRequest>) -> Answer<SetTtlResponse> {
        self.forward(request).await
    }

    async fn txn(&self, request: Request<TxnRequest>) -> Answer<TxnResponse> {
        self.forward(request).await
    }

    async fn batch(&self, request: Request<BatchRequest>) -> Answer<BatchResponse> {
        let _admitted = self.admit(request.get_ref())?;
        Ok(Response::new(self.forwarder()?.forward_batch(request.into_inner()).await?))
    }

    async fn scan(&self, request: Request<ScanRequest>) -> Answer<ScanResponse> {
        let _admitted = self.admit(request.get_ref())?;
        Ok(Response::new(self.forwarder()?.forward_scan(request.into_inner()).await?))
    }

    async fn delete_prefix(
        &self,
        request: Request<DeletePrefixRequest>,
    ) -> Answer<DeletePrefixResponse> {
        let _admitted = self.admit(request.get_ref())?;
        self.forwarder()?.forward_delete_prefix(request.into_inner()).await?;
        Ok(Response::new(DeletePrefixResponse {}))
    }

    type StreamStream = BoxStream<'static, Result<ReplyBatch, Status>>;

    async fn stream(&self, request: Request<Streaming<CallBatch>>) -> Answer<Self::StreamStream> {
        self.connections.open(self.node.clone(), request.into_inner()).await.map(Response::new)
    }
}
