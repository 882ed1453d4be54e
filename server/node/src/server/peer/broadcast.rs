//! Carries a published message to every node, at most once. A peer that has failed is left out
//! until it answers again, so it holds up no later message.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError};
use std::time::Duration;

use futures_util::future::join_all;
use ringkeep_proto::v1::{Error, Member};
use ringkeep_routing::dial::Dialer;
use tokio::time::{sleep, timeout};
use tonic::transport::Channel;

use crate::server::driver::Handle;
use crate::wire::peer_client::PeerClient;
use crate::wire::{Publication, PublishRequest};

const CALL_TIMEOUT: Duration = Duration::from_secs(1);
const PROBE_INTERVAL: Duration = Duration::from_millis(200);

/// Hands a message to this node's subscribers, and says how many there were.
pub type Receiver = Box<dyn Fn(&Publication) -> u64 + Send + Sync>;

pub struct Broadcast {
    node: Handle,
    dialer: Dialer,
    pub receiver: OnceLock<Receiver>,
    /// By node id. `None` while it is probed.
    peers: Mutex<BTreeMap<u64, Option<Channel>>>,
}

impl Broadcast {
    pub fn new(node: Handle, dialer: Dialer) -> Arc<Self> {
        Arc::new(Self { node, dialer, receiver: OnceLock::new(), peers: Mutex::default() })
    }

    pub fn receive(&self, publication: &Publication) -> u64 {
        self.receiver.get().map_or(0, |receiver| receiver(publication))
    }

    /// Returns how many subscribers are known to have been sent it.
    pub async fn publish(self: &Arc<Self>, publication: Publication) -> Result<u64, Error> {
        let map = self.node.member_of()?.map;
        self.peers().retain(|&node_id, _| map.member(node_id).is_some());
        let here = self.receive(&publication);
        let request = PublishRequest { cluster_id: map.cluster_id, publication: Some(publication) };
        let others = map.members.iter().filter(|member| member.node_id != self.node.id);
        let sent = join_all(others.map(|member| self.send(member, request.clone()))).await;
        Ok(sent.into_iter().flatten().fold(here, u64::saturating_add))
    }

    async fn send(self: &Arc<Self>, member: &Member, request: PublishRequest) -> Option<u64> {
        let channel =
            self.peers().entry(member.node_id).or_insert_with(|| self.dial(member)).clone()?;
        let receivers = call(channel, request).await;
        if receivers.is_none() && self.peers().insert(member.node_id, None).flatten().is_some() {
            tokio::spawn(self.clone().probe(member.clone()));
        }
        receivers
    }

    async fn probe(self: Arc<Self>, member: Member) {
        let node_id = member.node_id;
        let is_member = move |core: &mut crate::core::Core, _| {
            Ok(core.map().map(|map| (map.cluster_id, map.member(node_id).is_some())))
        };
        while let Ok(Some((cluster_id, true))) = self.node.visit(is_member).await {
            if let Some(channel) = self.dial(&member)
                && call(channel.clone(), PublishRequest { cluster_id, publication: None })
                    .await
                    .is_some()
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

async fn call(channel: Channel, request: PublishRequest) -> Option<u64> {
    let answer = timeout(CALL_TIMEOUT, PeerClient::new(channel).publish(request)).await;
    Some(answer.ok()?.ok()?.into_inner().receivers)
}
