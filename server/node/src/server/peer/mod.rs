//! What nodes say to each other. This file is the `Peer` service, which receives it.
//!
//! [`transport`] sends the core's batches, on two connections to each peer, so that heartbeats and
//! votes never wait behind entries or snapshots. [`edits`] carries a change of the map or the users
//! to the meta group's leader, [`broadcast`] carries published messages, and [`survey`] asks all
//! members for their status. [`frames`] opens and accepts the connections that do without gRPC.
//!
//! The core must never wait for a peer: what a link cannot take is dropped, and Raft sends it
//! again. Every batch names the cluster and the node that it is for, so one that reaches another
//! node at the same address is ignored.

pub mod broadcast;
pub mod edits;
pub mod frames;
pub mod survey;
pub mod transport;

use std::sync::Arc;

use ringkeep_proto::v1::{Error, ErrorCode};
use tonic::{Request, Response, Status, Streaming};

use self::broadcast::Broadcast;
use super::driver::{Handle, Input};
use super::forwarder::Answer;
use super::grpc::admin::AdminService;
use crate::core::Edit;
use crate::wire::{
    AskRequest, AskResponse, EditRequest, EditResponse, IntroduceRequest, IntroduceResponse,
    PeerBatch, PublishRequest, PublishResponse, SendResponse, peer_server::Peer,
};

/// Passes one connection's batches to the core. Dropping it, as a broken connection does, tells
/// the core if that was a peer's control connection.
struct Receiving<'a> {
    node: &'a Handle,
    is_checked: bool,
    /// Only a control connection carries pings.
    pinged_by: Option<u64>,
}

impl<'a> Receiving<'a> {
    fn new(node: &'a Handle) -> Self {
        Self { node, is_checked: false, pinged_by: None }
    }

    async fn take(&mut self, batch: PeerBatch) -> Result<(), Error> {
        // An empty batch says that the peer goes on with frames, so it is not hanging up.
        if batch.from_node_id == 0 && batch == PeerBatch::default() && self.is_checked {
            self.pinged_by = None;
            return Ok(());
        }
        // The core checks every batch. This tells a mistaken peer why it is ignored.
        if !std::mem::replace(&mut self.is_checked, true) {
            let (cluster_id, node_id) = (batch.cluster_id, batch.to_node_id);
            self.node.visit(move |core, _| Ok(core.check_peer(cluster_id, node_id))).await??;
        }
        if batch.ping.is_some() {
            self.pinged_by.get_or_insert(batch.from_node_id);
        }
        self.node.send(Input::Peer(Box::new(batch))).await
    }
}

impl Drop for Receiving<'_> {
    fn drop(&mut self) {
        if let Some(peer) = self.pinged_by {
            self.node.try_send(Input::HungUp(peer));
        }
    }
}

pub struct PeerService {
    pub node: Handle,
    pub broadcast: Arc<Broadcast>,
    pub admin: Arc<AdminService>,
}

impl PeerService {
    fn check_cluster(&self, cluster_id: u64) -> Result<(), Error> {
        match self.node.member_of()?.map.cluster_id == cluster_id {
            true => Ok(()),
            false => Err(Error::new(ErrorCode::WrongNode, "this node is of another cluster")),
        }
    }
}

#[tonic::async_trait]
impl Peer for PeerService {
    async fn send(&self, request: Request<Streaming<PeerBatch>>) -> Answer<SendResponse> {
        let (node, mut batches) = (&self.node, request.into_inner());
        let receive = async {
            let mut receiving = Receiving::new(node);
            while let Some(batch) = batches.message().await? {
                receiving.take(batch).await?;
            }
            Ok(Response::new(SendResponse {}))
        };
        tokio::select! {
            biased;
            received = receive => received,
            () = node.stopped() => Err(Status::unavailable("it is stopping")),
        }
    }

    async fn publish(&self, request: Request<PublishRequest>) -> Answer<PublishResponse> {
        let PublishRequest { cluster_id, publication } = request.into_inner();
        self.check_cluster(cluster_id)?;
        let receivers = publication.map_or(0, |publication| self.broadcast.receive(&publication));
        Ok(Response::new(PublishResponse { receivers }))
    }

    async fn ask(&self, request: Request<AskRequest>) -> Answer<AskResponse> {
        let AskRequest { cluster_id, question } = request.into_inner();
        self.check_cluster(cluster_id)?;
        Ok(Response::new(AskResponse { answer: self.broadcast.answer(&question).await }))
    }

    async fn introduce(&self, _: Request<IntroduceRequest>) -> Answer<IntroduceResponse> {
        let introduction = self.admin.introduce().await?.to_bytes();
        Ok(Response::new(IntroduceResponse { introduction }))
    }

    async fn edit(&self, request: Request<EditRequest>) -> Answer<EditResponse> {
        let EditRequest { cluster_id, to_node_id, edit } = request.into_inner();
        self.node.visit(move |core, _| Ok(core.check_identity(cluster_id, to_node_id))).await??;
        let edit =
            Edit::from_bytes(&edit).ok_or_else(|| Error::invalid("the edit cannot be decoded"))?;
        Ok(Response::new(EditResponse {
            meta: edits::edit_here(&self.node, edit).await?.to_bytes(),
        }))
    }
}
