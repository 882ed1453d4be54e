//! The `Cache`, `Blooms` and `Namespaces` services.

use std::sync::Arc;

use ringkeep_proto::v1::{
    blooms_server::Blooms, cache_server::Cache, namespaces_server::Namespaces, *,
};
use tonic::{Request, Response};

use crate::server::forwarder::{Answer, Forwarder};

pub struct CacheService(pub Arc<Forwarder>);

#[tonic::async_trait]
impl Cache for CacheService {
    async fn lookup(&self, request: Request<LookupRequest>) -> Answer<LookupResponse> {
        self.0.forward(request).await
    }

    async fn take_ticket(&self, request: Request<TakeTicketRequest>) -> Answer<TakeTicketResponse> {
        self.0.forward(request).await
    }

    async fn fill(&self, request: Request<FillRequest>) -> Answer<FillResponse> {
        self.0.forward(request).await
    }

    async fn extend(&self, request: Request<ExtendRequest>) -> Answer<ExtendResponse> {
        self.0.forward(request).await
    }

    async fn hold(&self, request: Request<HoldRequest>) -> Answer<HoldResponse> {
        self.0.forward(request).await
    }

    async fn release_hold(
        &self,
        request: Request<ReleaseHoldRequest>,
    ) -> Answer<ReleaseHoldResponse> {
        self.0.forward(request).await
    }

    async fn invalidate(&self, request: Request<InvalidateRequest>) -> Answer<InvalidateResponse> {
        let call = self.0.admit(request)?;
        Ok(Response::new(call.client.forward_invalidate(call.request).await?))
    }
}

#[tonic::async_trait]
impl Blooms for CacheService {
    async fn start_build(
        &self,
        request: Request<StartBloomBuildRequest>,
    ) -> Answer<StartBloomBuildResponse> {
        self.0.forward(request).await
    }

    async fn add(&self, request: Request<AddToBloomRequest>) -> Answer<AddToBloomResponse> {
        self.0.forward(request).await
    }

    async fn finish_build(
        &self,
        request: Request<FinishBloomBuildRequest>,
    ) -> Answer<FinishBloomBuildResponse> {
        self.0.forward(request).await
    }

    async fn vouch(&self, request: Request<VouchForBloomRequest>) -> Answer<VouchForBloomResponse> {
        self.0.forward(request).await
    }

    async fn test(&self, request: Request<TestBloomRequest>) -> Answer<TestBloomResponse> {
        self.0.forward(request).await
    }

    async fn delete(&self, request: Request<DeleteBloomRequest>) -> Answer<DeleteBloomResponse> {
        self.0.forward(request).await
    }
}

#[tonic::async_trait]
impl Namespaces for CacheService {
    async fn set(&self, request: Request<SetNamespaceRequest>) -> Answer<SetNamespaceResponse> {
        let call = self.0.admit(request)?;
        Ok(Response::new(call.client.forward_set_namespace(call.request).await?))
    }

    async fn list(
        &self,
        request: Request<ListNamespacesRequest>,
    ) -> Answer<ListNamespacesResponse> {
        let call = self.0.admit(request)?;
        Ok(Response::new(call.client.forward_list_namespaces().await?))
    }
}
