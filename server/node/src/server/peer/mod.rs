//! What nodes say to each other. This file is the `Peer` service, which receives it.
//!
//! [`transport`] sends the core's batches, on two streams to each peer, so that heartbeats and
//! votes never wait behind entries or snapshots. [`edits`] carries a change of the map or the users
//! to the meta group's leader, [`broadcast`] carries published messages, and [`survey`] asks all
//! members for their status.
//!
//! The core must never wait for a peer: what a link cannot take is dropped, and Raft sends it
//! again. Every batch names the cluster and the node that it is for, so one that reaches another
//! node at the same address is ignored.

pub mod broadcast;
pub mod edits;
pub mod survey;
pub mod transport;

use std::sync::Arc;

use ringkeep_proto::v1::{Error, ErrorCode};
use tonic::{Request, Response, Status, Streaming};

use self::broadcast::Broadcast;
use super::driver::{Handle, Input};
use super::forwarder::Answer;
use crate::core::Edit;
use crate::wire::{
    EditRequest, EditResponse, PeerBatch, PublishRequest, PublishResponse, SendResponse,
    peer_server::Peer,
};

/// Tells the core that a peer's control stream has ended. A broken connection drops its handler.
struct HangUp<'a>(&'a Handle, u64);

impl Drop for HangUp<'_> {
    fn drop(&mut self) {
        self.0.try_send(Input::HungUp(self.1));
    }
}

pub struct PeerService {
    pub node: Handle,
    pub broadcast: Arc<Broadcast>,
}

#[tonic::async_trait]
impl Peer for PeerService {
    async fn send(&self, request: Request<Streaming<PeerBatch>>) -> Answer<SendResponse> {
        let (node, mut batches) = (&self.node, request.into_inner());
        let receive = async {
            let (mut checked, mut hang_up) = (false, None);
            while let Some(batch) = batches.message().await? {
                // The core checks every batch. This tells a mistaken peer why it is ignored.
                if !std::mem::replace(&mut checked, true) {
                    let (cluster_id, node_id) = (batch.cluster_id, batch.to_node_id);
                    node.visit(move |core, _| Ok(core.check_peer(cluster_id, node_id))).await??;
                }
                if batch.ping.is_some() {
                    hang_up.get_or_insert_with(|| HangUp(node, batch.from_node_id));
                }
                node.send(Input::Peer(Box::new(batch))).await?;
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
        if self.node.member_of()?.map.cluster_id != cluster_id {
            return Err(Error::new(ErrorCode::WrongNode, "this node is of another cluster").into());
        }
        let receivers = publication.map_or(0, |publication| self.broadcast.receive(&publication));
        Ok(Response::new(PublishResponse { receivers }))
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
