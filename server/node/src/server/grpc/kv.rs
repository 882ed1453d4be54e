//! The `Kv` service.

use std::sync::Arc;

use futures_util::stream::BoxStream;
use ringkeep_proto::v1::{kv_server::Kv, *};
use tonic::{Request, Response, Status, Streaming};

use crate::server::auth::audit::Actor;
use crate::server::auth::gate::Caller;
use crate::server::forwarder::{Answer, Forwarder};

pub struct KvService {
    forwarder: Arc<Forwarder>,
}

impl KvService {
    pub fn new(forwarder: Arc<Forwarder>) -> Self {
        Self { forwarder }
    }
}

#[tonic::async_trait]
impl Kv for KvService {
    async fn get(&self, request: Request<GetRequest>) -> Answer<GetResponse> {
        self.forwarder.forward(request).await
    }

    async fn put(&self, request: Request<PutRequest>) -> Answer<PutResponse> {
        self.forwarder.forward(request).await
    }

    async fn delete(&self, request: Request<DeleteRequest>) -> Answer<DeleteResponse> {
        self.forwarder.forward(request).await
    }

    async fn increment(&self, request: Request<IncrementRequest>) -> Answer<IncrementResponse> {
        self.forwarder.forward(request).await
    }

    async fn set_ttl(&self, request: Request<SetTtlRequest>) -> Answer<SetTtlResponse> {
        self.forwarder.forward(request).await
    }

    async fn txn(&self, request: Request<TxnRequest>) -> Answer<TxnResponse> {
        self.forwarder.forward(request).await
    }

    async fn batch(&self, request: Request<BatchRequest>) -> Answer<BatchResponse> {
        let call = self.forwarder.admit(request)?;
        let mut operations = call.request.calls.iter().flat_map(|call| &call.operation);
        operations.try_for_each(|operation| self.forwarder.check_level(operation))?;
        Ok(Response::new(call.client.forward_batch(call.request).await?))
    }

    async fn scan(&self, request: Request<ScanRequest>) -> Answer<ScanResponse> {
        let call = self.forwarder.admit(request)?;
        Ok(Response::new(call.client.forward_scan(call.request).await?))
    }

    async fn delete_prefix(
        &self,
        request: Request<DeletePrefixRequest>,
    ) -> Answer<DeletePrefixResponse> {
        let call = self.forwarder.admit_audited(request)?;
        call.client.forward_delete_prefix(call.request).await?;
        Ok(Response::new(DeletePrefixResponse {}))
    }

    type StreamStream = BoxStream<'static, Result<ReplyBatch, Status>>;

    async fn stream(&self, request: Request<Streaming<CallBatch>>) -> Answer<Self::StreamStream> {
        let caller = (Caller::of(&request)?, Actor::of(&request));
        self.forwarder
            .connections()
            .open(self.forwarder.node().clone(), caller, request.into_inner())
            .await
            .map(Response::new)
    }
}
