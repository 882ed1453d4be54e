//! What a node lends to a port whose protocol is served from another crate.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use ringkeep_cluster::Survey;
use ringkeep_proto::rights::Needs;
use ringkeep_proto::v1::{ClusterMap, Error, Level, MemberState, Outcome, StatusRequest};
use ringkeep_routing::WireClient;
use tokio::sync::{SemaphorePermit, mpsc, oneshot};
use tokio_stream::wrappers::ReceiverStream;

use super::Services;
use super::auth::gate::Caller;
use super::listener::{InboundConnection, Socket};
use super::peer::broadcast::Receiver;
use crate::core::SpanningUnit;
use crate::wire::Publication;

const SURVEY_TIMEOUT: Duration = Duration::from_secs(1);

/// Commands that the core has left to the port, and where their outcome goes.
pub type HandedOver = (SpanningUnit, oneshot::Sender<Outcome>);

pub struct Port {
    /// Past their TLS handshakes. It ends when the node is closing.
    pub connections: ReceiverStream<io::Result<Socket>>,
    /// Those of the second port, if there is one.
    pub cluster_connections: Option<ReceiverStream<io::Result<Socket>>>,
    pub units: mpsc::UnboundedReceiver<HandedOver>,
    pub host: Host,
}

#[derive(Clone)]
pub struct Host(pub(super) Services);

impl Host {
    pub fn node_id(&self) -> u64 {
        self.0.node.id
    }

    pub fn checks_callers(&self) -> bool {
        self.0.gate.checks_callers
    }

    /// Identifies a connection by a user's name and password, or else by its certificate.
    pub async fn admit(
        &self,
        inbound: &InboundConnection,
        login: Option<(&str, &str)>,
    ) -> Result<Caller, Error> {
        self.0.gate.admit_any_user(inbound, login).await
    }

    /// Decides by the user's rights as they are now. `Level::None` needs only a valid login.
    pub fn permit(&self, caller: &Caller, level: Level, namespace: &str) -> Result<(), Error> {
        match caller {
            Caller::User(_) => caller.permit(self.0.node.meta().as_ref(), &Needs(level, namespace)),
            Caller::Node | Caller::Administrator => Ok(()),
        }
    }

    pub fn default_namespace(&self, caller: &Caller) -> String {
        caller.default_namespace(self.0.node.meta().as_ref())
    }

    /// What clients should dial to reach this node's Redis port.
    pub fn resp_address(&self) -> &str {
        &self.0.admin.resp_address
    }

    /// Whether new clients should come here: it is ready, and neither away nor leaving.
    pub async fn wants_clients(&self) -> bool {
        let is_active = |map: Arc<ClusterMap>| {
            map.member(self.node_id()).is_some_and(|own| own.state() == MemberState::Active)
        };
        self.0.node.map().is_some_and(is_active)
            && self.0.listener.readiness().is_ok()
            && self.0.node.visit(|core, _| Ok(core.readiness().is_ok())).await == Ok(true)
    }

    pub fn map(&self) -> Result<Arc<ClusterMap>, Error> {
        Ok(self.0.node.member_of()?.map)
    }

    /// It has every right, so [`Self::permit`] comes first.
    pub fn client(&self) -> Result<&WireClient, Error> {
        self.0.forwarder.own_client()
    }

    /// The cluster's, as far as this node knows.
    pub fn feature_level(&self) -> u32 {
        self.0.node.feature_level()
    }

    /// A node that stops waits a moment for the work that holds one of these.
    pub fn begin_work(&self) -> Option<SemaphorePermit<'_>> {
        self.0.forwarder.begin_work()
    }

    pub fn cluster_time_us(&self) -> u64 {
        self.0.node.cluster_time_us()
    }

    /// The clients' connections on all ports, and the most that there may be.
    pub fn occupancy(&self) -> (usize, usize) {
        self.0.listener.occupancy()
    }

    pub async fn survey(&self) -> Result<(Arc<ClusterMap>, Survey), Error> {
        let (map, request) = (self.map()?, StatusRequest::default());
        let survey = super::survey(&self.0.dialer, &map, request, SURVEY_TIMEOUT).await?;
        Ok((map, survey))
    }

    /// Only the first call counts.
    pub fn receive_with(&self, receiver: Box<dyn Receiver>) {
        let _ = self.0.broadcast.receiver.set(receiver);
    }

    pub async fn publish(&self, publication: Publication) -> Result<u64, Error> {
        self.0.broadcast.publish(publication).await
    }

    /// The answers of all nodes' Redis ports that can be reached, this one's first.
    pub async fn ask(&self, question: Vec<Bytes>) -> Result<Vec<Vec<Bytes>>, Error> {
        self.0.broadcast.ask(question).await
    }

    pub async fn closing(&self) {
        self.0.node.closing().await;
    }
}
