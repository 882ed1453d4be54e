//! A unary call goes through the router that clients use, to whichever node leads its shard, this
//! one included. So routing and retries exist once.

use std::sync::{Arc, OnceLock};

use prost::Message;
use ringkeep_proto::NeedsLevel;
use ringkeep_proto::limits::MAX_MESSAGE_BYTES;
use ringkeep_proto::rights::Guarded;
use ringkeep_proto::v1::{ClusterMap, Error, ErrorCode, Operation, Outcome};
use ringkeep_routing::WireClient;
use ringkeep_routing::dial::Dialer;
use tokio::sync::{Semaphore, SemaphorePermit};
use tonic::{Request, Response, Status};

use super::auth::audit::{Actor, event_of};
use super::auth::gate::Caller;
use super::driver::Handle;
use super::grpc::connection::Connections;
use super::own_node::ThisNode;
use super::peer::frames::FrameDialer;

pub type Answer<T> = Result<Response<T>, Status>;

/// The requests of unary calls that are being forwarded. One more is refused as busy.
const MAX_FORWARDED_BYTES: usize = 2 * MAX_MESSAGE_BYTES;
/// A forwarded call's memory beyond its request.
const CALL_OVERHEAD_BYTES: usize = 8 << 10;

/// Each router has its own connections, and batches only its own calls. So there are few.
const CORES_PER_ROUTER: usize = 2;
const MAX_ROUTERS: usize = 4;

pub struct Forwarder {
    forwarded_bytes: Semaphore,
    node: Handle,
    dialer: Dialer,
    connections: Arc<Connections>,
    client: OnceLock<WireClient>,
    routers: usize,
}

/// A request that its caller may make, and the client to make it with.
pub struct Admitted<'a, R> {
    pub client: WireClient,
    pub request: R,
    pub room: SemaphorePermit<'a>,
}

impl Forwarder {
    pub fn start(node: Handle, dialer: Dialer, frames: FrameDialer, cores: usize) -> Arc<Self> {
        let connections = Arc::<Connections>::default();
        let this_node = ThisNode { node: node.clone(), connections: connections.clone(), frames };
        let dialer = dialer.inside(Arc::new(this_node));
        let forwarded_bytes = Semaphore::new(MAX_FORWARDED_BYTES);
        let routers = (cores / CORES_PER_ROUTER).clamp(1, MAX_ROUTERS);
        let client = OnceLock::new();
        let forwarder =
            Arc::new(Self { forwarded_bytes, node, dialer, connections, client, routers });
        let this = forwarder.clone();
        tokio::spawn(async move {
            let mut version = 0;
            while let Ok(meta) = this.node.newer_than(version).await {
                version = meta.map.version;
                this.client_of(&meta.map).offer_map(ClusterMap::clone(&meta.map)).await;
            }
        });
        forwarder
    }

    pub fn node(&self) -> &Handle {
        &self.node
    }

    /// All connections to the core, the own client's among them.
    pub fn connections(&self) -> &Arc<Connections> {
        &self.connections
    }

    /// For the node's own work, which needs no rights.
    pub fn own_client(&self) -> Result<&WireClient, Error> {
        match self.client.get() {
            Some(client) if self.node.is_member() => Ok(client),
            _ => Ok(self.client_of(&self.node.member_of()?.map)),
        }
    }

    fn client_of(&self, map: &ClusterMap) -> &WireClient {
        self.client.get_or_init(|| {
            WireClient::with_routers(map.clone(), self.dialer.clone(), self.routers)
        })
    }

    pub fn is_idle(&self) -> bool {
        self.forwarded_bytes.available_permits() == MAX_FORWARDED_BYTES
    }

    /// Keeps the forwarder from being idle, so that a node which stops waits a moment.
    pub fn begin_work(&self) -> Option<SemaphorePermit<'_>> {
        self.forwarded_bytes.try_acquire().ok()
    }

    pub fn admit<R: Guarded + Message>(
        &self,
        request: Request<R>,
    ) -> Result<Admitted<'_, R>, Error> {
        let (caller, request, client) =
            (Caller::of(&request)?, request.into_inner(), self.own_client()?);
        if let Caller::User(_) = caller {
            caller.permit(self.node.meta().as_ref(), &request)?;
        }
        let bytes = request.encoded_len() + CALL_OVERHEAD_BYTES;
        let room = self.forwarded_bytes.try_acquire_many(bytes as u32).map_err(|_| {
            Error::new(ErrorCode::Busy, "the node is forwarding too many calls; send fewer at once")
        })?;
        Ok(Admitted { client: client.on_behalf_of(caller.user_id()), request, room })
    }

    /// The same, for a request that the audit log has.
    pub fn admit_audited<R>(&self, request: Request<R>) -> Result<Admitted<'_, R>, Error>
    where
        R: Guarded + Message + Clone + Into<Operation>,
    {
        let (actor, admitted) = (Actor::of(&request), self.admit(request)?);
        if let Some((event, subject)) = event_of(&admitted.request.clone().into()) {
            actor.audit(event, subject);
        }
        Ok(admitted)
    }

    /// The leader checks too, but one of an older release would drop what it does not know.
    pub fn check_level(&self, operation: &Operation) -> Result<(), Error> {
        operation.check_level(self.node.feature_level())
    }

    pub async fn forward<T>(&self, request: Request<impl Into<Operation>>) -> Answer<T>
    where
        T: TryFrom<Outcome, Error = Error>,
    {
        let call = self.admit(request.map(Into::<Operation>::into))?;
        self.check_level(&call.request)?;
        Ok(Response::new(call.client.forward(call.request).await.try_into()?))
    }
}
