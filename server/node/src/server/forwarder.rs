//! A unary call goes through the client library's router, to whichever node leads its shard, this
//! one included. So routing and retries exist once.

use std::sync::OnceLock;

use prost::Message;
use ringkeep_client::Client;
use ringkeep_proto::limits::MAX_MESSAGE_BYTES;
use ringkeep_proto::v1::{ClusterMap, Error, ErrorCode, Operation, Outcome};
use tokio::sync::{Semaphore, SemaphorePermit};
use tonic::{Request, Response, Status};

use super::driver::Handle;

pub type Answer<T> = Result<Response<T>, Status>;

/// The requests of unary calls that are being forwarded. One more is refused as busy.
const MAX_FORWARDED_BYTES: usize = 2 * MAX_MESSAGE_BYTES;
/// A forwarded call's memory beyond its request.
const CALL_OVERHEAD_BYTES: usize = 8 << 10;

pub struct Forwarder {
    forwarded_bytes: Semaphore,
    node: Handle,
    client: OnceLock<Client>,
}

impl Forwarder {
    pub fn new(node: Handle) -> Self {
        Self { forwarded_bytes: Semaphore::new(MAX_FORWARDED_BYTES), node, client: OnceLock::new() }
    }

    pub fn node(&self) -> &Handle {
        &self.node
    }

    pub fn client(&self) -> Result<&Client, Error> {
        let map = self.node.map().ok_or_else(|| {
            let message =
                "this node is in no cluster yet; run `ringkeep cluster init`, or use a member";
            Error::new(ErrorCode::Unavailable, message)
        })?;
        Ok(self.client.get_or_init(|| Client::from_map(ClusterMap::clone(&map))))
    }

    pub fn admit(&self, request: &impl Message) -> Result<SemaphorePermit<'_>, Error> {
        let bytes = request.encoded_len() + CALL_OVERHEAD_BYTES;
        self.forwarded_bytes.try_acquire_many(bytes as u32).map_err(|_| {
            Error::new(ErrorCode::Busy, "the node is forwarding too many calls; send fewer at once")
        })
    }

    pub async fn forward<T>(&self, request: Request<impl Into<Operation> + Message>) -> Answer<T>
    where
        T: TryFrom<Outcome, Error = Error>,
    {
        let _admitted = self.admit(request.get_ref())?;
        let outcome = self.client()?.forward(request.into_inner().into()).await;
        Ok(Response::new(outcome.try_into()?))
    }
}
