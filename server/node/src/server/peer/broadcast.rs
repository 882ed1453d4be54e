//! Carries a published message, or a question of the Redis port, to every node, at most once. A peer
//! that has failed is left out until it answers again, so it holds up no later message.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError};
use std::time::Duration;

use bytes::Bytes;
use futures_util::future::{BoxFuture, OptionFuture, join_all};
use ringkeep_proto::limits::MAX_MESSAGE_BYTES;
use ringkeep_proto::v1::{ClusterMap, CommandStats, Error, Member};
use ringkeep_routing::dial::Dialer;
use tokio::time::{sleep, timeout};
use tonic::transport::Channel;
use tonic::{Code, Response, Status};

use crate::server::driver::Handle;
use crate::wire::peer_client::PeerClient;
use crate::wire::{AskRequest, Publication, PublishRequest};

const CALL_TIMEOUT: Duration = Duration::from_secs(1);
const PROBE_INTERVAL: Duration = Duration::from_millis(200);

/// A node's Redis port.
pub trait Receiver: Send + Sync {
    /// Hands a message to this node's subscribers, and says how many there were.
    fn deliver(&self, publication: &Publication) -> u64;

    fn answer(&self, question: &[Bytes]) -> BoxFuture<'static, Vec<Bytes>>;

    /// Of the commands that it has been sent.
    fn command_stats(&self) -> Vec<CommandStats>;
}

pub struct Broadcast {
    node: Handle,
    dialer: Dialer,
    pub receiver: OnceLock<Box<dyn Receiver>>,
    /// By node id. `None` while it is probed.
    peers: Mutex<BTreeMap<u64, Option<Channel>>>,
}

impl Broadcast {
    pub fn new(node: Handle, dialer: Dialer) -> Arc<Self> {
        Arc::new(Self { node, dialer, receiver: OnceLock::new(), peers: Mutex::default() })
    }

    pub fn receive(&self, publication: &Publication) -> u64 {
        self.receiver.get().map_or(0, |receiver| receiver.deliver(publication))
    }

    pub async fn answer(&self, question: &[Bytes]) -> Vec<Bytes> {
        let answer = self.receiver.get().map(|receiver| receiver.answer(question));
        OptionFuture::from(answer).await.unwrap_or_default()
    }

    /// Returns how many subscribers are known to have been sent it.
    pub async fn publish(self: &Arc<Self>, publication: Publication) -> Result<u64, Error> {
        let map = self.node.member_of()?.map;
        let here = self.receive(&publication);
        let request = PublishRequest { cluster_id: map.cluster_id, publication: Some(publication) };
        let publish = |mut peer: PeerClient<Channel>| {
            let request = request.clone();
            async move { peer.publish(request).await }
        };
        let sent = self.call_others(&map, publish).await;
        Ok(sent.iter().map(|response| response.receivers).fold(here, u64::saturating_add))
    }

    /// The answers of the nodes that can be reached, this one's first.
    pub async fn ask(self: &Arc<Self>, question: Vec<Bytes>) -> Result<Vec<Vec<Bytes>>, Error> {
        let map = self.node.member_of()?.map;
        let here = self.answer(&question).await;
        let request = AskRequest { cluster_id: map.cluster_id, question };
        let ask = |peer: PeerClient<Channel>| {
            let request = request.clone();
            async move { peer.max_decoding_message_size(MAX_MESSAGE_BYTES).ask(request).await }
        };
        let others = self.call_others(&map, ask).await.into_iter().map(|response| response.answer);
        Ok([here].into_iter().chain(others).collect())
    }

    async fn call_others<T, F: Future<Output = Result<Response<T>, Status>>>(
        self: &Arc<Self>,
        map: &ClusterMap,
        call: impl Fn(PeerClient<Channel>) -> F,
    ) -> Vec<T> {
        self.peers().retain(|&node_id, _| map.member(node_id).is_some());
        let mut calls = Vec::new();
        for member in map.members.iter().filter(|member| member.node_id != self.node.id) {
            let channel =
                self.peers().entry(member.node_id).or_insert_with(|| self.dial(member)).clone();
            calls.extend(
                channel.map(|channel| self.await_peer(member, call(PeerClient::new(channel)))),
            );
        }
        join_all(calls).await.into_iter().flatten().collect()
    }

    async fn await_peer<T>(
        self: &Arc<Self>,
        member: &Member,
        call: impl Future<Output = Result<Response<T>, Status>>,
    ) -> Option<T> {
        match timeout(CALL_TIMEOUT, call).await {
            Ok(Ok(response)) => return Some(response.into_inner()),
            // Its release is older.
            Ok(Err(status)) if status.code() == Code::Unimplemented => {}
            _ => {
                if self.peers().insert(member.node_id, None).flatten().is_some() {
                    tokio::spawn(self.clone().probe(member.clone()));
                }
            }
        }
        None
    }

    async fn probe(self: Arc<Self>, member: Member) {
        let node_id = member.node_id;
        let is_member = move |core: &mut crate::core::Core, _| {
            Ok(core.map().map(|map| (map.cluster_id, map.member(node_id).is_some())))
        };
        while let Ok(Some((cluster_id, true))) = self.node.visit(is_member).await {
            if let Some(channel) = self.dial(&member)
                && answers(channel.clone(), cluster_id).await
            {
                self.peers().insert(member.node_id, Some(channel));
                return;
            }
            sleep(PROBE_INTERVAL).await;
        }
    }

    fn dial(&self, member: &Member) -> Option<Channel> {
        Some(self.dialer.endpoint(&member.address).ok()?.connect_lazy())
    }

    fn peers(&self) -> MutexGuard<'_, BTreeMap<u64, Option<Channel>>> {
        self.peers.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

async fn answers(channel: Channel, cluster_id: u64) -> bool {
    let request = PublishRequest { cluster_id, publication: None };
    matches!(timeout(CALL_TIMEOUT, PeerClient::new(channel).publish(request)).await, Ok(Ok(_)))
}
