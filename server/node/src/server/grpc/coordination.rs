//! The `Locks`, `Leases` and `Watches` services.

use std::sync::Arc;

use futures_util::{StreamExt, TryStreamExt, stream::BoxStream};
use prost::Message;
use ringkeep_proto::limits::MAX_REQUEST_BYTES;
use ringkeep_proto::v1::{leases_server::Leases, locks_server::Locks, watches_server::Watches, *};
use ringkeep_routing::DEFAULT_TIMEOUT;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tonic::{Request, Response, Status};

use crate::server::auth::gate::Caller;
use crate::server::forwarder::{Admitted, Answer, Forwarder};

/// Watches and waiting acquires. They last, so they have a budget apart from other calls.
const MAX_LASTING_CALLS: usize = 16_384;

/// The lists of watches that are being made or sent.
const MAX_LIST_BYTES: usize = 3 * MAX_REQUEST_BYTES;
/// One that is being made may hold this much of keys, and as much of changes.
const LISTING_BYTES: u32 = 2 * MAX_REQUEST_BYTES as u32;

pub struct CoordinationService {
    forwarder: Arc<Forwarder>,
    lasting: Arc<Semaphore>,
    list_bytes: Arc<Semaphore>,
}

impl CoordinationService {
    pub fn new(forwarder: Arc<Forwarder>) -> Self {
        let [lasting, list_bytes] =
            [MAX_LASTING_CALLS, MAX_LIST_BYTES].map(|size| Arc::new(Semaphore::new(size)));
        Self { forwarder, lasting, list_bytes }
    }

    async fn admit_list(&self) -> Result<OwnedSemaphorePermit, Error> {
        let room = self.list_bytes.clone().acquire_many_owned(LISTING_BYTES);
        tokio::time::timeout(DEFAULT_TIMEOUT, room).await.ok().and_then(Result::ok).ok_or_else(
            || {
                let message =
                    "the node is busy with other watches' lists; try again, or use another";
                Error::new(ErrorCode::Busy, message)
            },
        )
    }

    fn admit_lasting(&self) -> Result<OwnedSemaphorePermit, Error> {
        self.lasting.clone().try_acquire_owned().map_err(|_| {
            let message = format!(
                "this node serves {MAX_LASTING_CALLS} watches and acquires, which is the limit; \
                 use another node"
            );
            Error::new(ErrorCode::Busy, message)
        })
    }
}

#[tonic::async_trait]
impl Locks for CoordinationService {
    async fn acquire(&self, request: Request<AcquireRequest>) -> Answer<AcquireResponse> {
        let caller = Caller::of(&request)?;
        let Admitted { client, request, room } = self.forwarder.admit(request)?;
        drop(room);
        let _admitted = self.admit_lasting()?;
        let (node, wanted) = (self.forwarder.node(), request.clone());
        // A wait can outlast its user's right, or the node.
        let ended = async {
            let mut meta = node.member_of()?;
            loop {
                caller.permit(Some(&meta), &wanted)?;
                meta = node.newer_than(meta.map.version).await?;
            }
        };
        tokio::select! {
            refused = ended => refused,
            acquired = client.forward_acquire(request) => {
                Ok(Response::new(acquired?))
            }
            () = node.stopped() => Err(ringkeep_proto::v1::Error::stopping().into()),
        }
    }

    async fn release(&self, request: Request<ReleaseRequest>) -> Answer<ReleaseResponse> {
        self.forwarder.forward(request).await
    }

    async fn r#break(&self, request: Request<BreakLockRequest>) -> Answer<BreakLockResponse> {
        let call = self.forwarder.admit_audited(request.map(Operation::from))?;
        Ok(Response::new(call.client.forward(call.request).await.try_into()?))
    }

    async fn describe(
        &self,
        request: Request<DescribeLockRequest>,
    ) -> Answer<DescribeLockResponse> {
        self.forwarder.forward(request).await
    }

    async fn list(&self, request: Request<ListLocksRequest>) -> Answer<ListLocksResponse> {
        let call = self.forwarder.admit(request)?;
        Ok(Response::new(call.client.forward_list_locks(call.request).await?))
    }
}

#[tonic::async_trait]
impl Leases for CoordinationService {
    async fn grant(&self, request: Request<GrantLeaseRequest>) -> Answer<GrantLeaseResponse> {
        if request.get_ref().end_on_disconnect {
            let message = "end_on_disconnect needs Kv.Stream; leave it out, and use a short TTL";
            return Err(Error::invalid(message).into());
        }
        self.forwarder.forward(request).await
    }

    async fn renew(&self, request: Request<RenewLeaseRequest>) -> Answer<RenewLeaseResponse> {
        self.forwarder.forward(request).await
    }

    async fn revoke(&self, request: Request<RevokeLeaseRequest>) -> Answer<RevokeLeaseResponse> {
        self.forwarder.forward(request).await
    }
}

#[tonic::async_trait]
impl Watches for CoordinationService {
    type WatchStream = BoxStream<'static, Result<WatchResponse, Status>>;

    async fn watch(&self, request: Request<WatchRequest>) -> Answer<Self::WatchStream> {
        let caller = Caller::of(&request)?;
        let Admitted { client, request, room } = self.forwarder.admit(request)?;
        drop(room);
        let (admitted, node) = (self.admit_lasting()?, self.forwarder.node().clone());
        let (filter, gate_node) = (request.filter.clone().unwrap_or_default(), node.clone());
        let mut room = match request.list_first {
            true => Some(self.admit_list().await?),
            false => None,
        };
        let (first, rest) = client.forward_watch(request).await?;
        // A watch can outlast its user's right.
        let rest =
            rest.map(move |next| caller.permit(Some(&gate_node.member_of()?), &filter).and(next));
        // Each part of the list keeps its room until it is sent.
        let charged = first.into_iter().map(|part| {
            let bytes = part.encoded_len() + part.changes.len() * size_of::<Change>();
            (part, room.as_mut().and_then(|room| room.split(bytes.min(room.num_permits()))))
        });
        let first = futures_util::stream::iter(charged.collect::<Vec<_>>());
        let responses = first.map(|(part, _room)| Ok(part)).chain(rest);
        let stopped = async move {
            node.stopped().await;
            drop(admitted);
        };
        // Only the node's stop ends the responses without an error.
        let last = futures_util::stream::iter([Err(ringkeep_proto::v1::Error::stopping())]);
        Ok(Response::new(responses.take_until(stopped).chain(last).map_err(Status::from).boxed()))
    }
}
