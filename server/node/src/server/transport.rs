//! Carries batches between nodes, on one gRPC stream for each peer and lane. Raft tolerates loss,
//! so what a link cannot take is dropped, and the sender never waits.

use std::collections::HashMap;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use futures_util::StreamExt;
use prost::Message;
use ringkeep_proto::limits::MAX_MESSAGE_BYTES;
use ringkeep_proto::v1::Member;
use tokio::sync::mpsc;
use tokio::task::JoinHandle;
use tokio_stream::wrappers::UnboundedReceiverStream;
use tonic::{Request, Response, Status, Streaming};

use super::driver::{Handle, Input};
use crate::core::Lane;
use crate::wire::{PeerBatch, SendResponse, peer_client::PeerClient, peer_server::Peer};

/// The largest entry or snapshot chunk, with what may share its batch.
pub const MAX_BATCH_BYTES: usize = 2 * MAX_MESSAGE_BYTES;
/// A larger batch is split, a message to each part.
const SPLIT_BYTES: usize = 4 << 20;
const MAX_QUEUED_BULK_BYTES: usize = 32 << 20;
const MAX_QUEUED_CONTROL_BYTES: usize = 256 << 10;
/// A queued batch's memory beyond its encoding.
const BATCH_OVERHEAD_BYTES: usize = 1 << 10;
const RECONNECT_AFTER: Duration = Duration::from_millis(50);
/// A silent connection is replaced, since TCP's own backoff can outlast a partition by minutes.
const KEEPALIVE_INTERVAL: Duration = Duration::from_secs(1);
const CONTROL_KEEPALIVE_TIMEOUT: Duration = Duration::from_secs(3);
const BULK_KEEPALIVE_TIMEOUT: Duration = Duration::from_secs(15);

#[derive(Default)]
pub struct Transport {
    links: HashMap<(u64, Lane), Link>,
}

struct Link {
    queue: mpsc::UnboundedSender<(PeerBatch, usize)>,
    queued_bytes: Arc<AtomicUsize>,
    task: JoinHandle<()>,
    opened_at: Instant,
    /// The last failure that was logged. It outlives the connection, so that it is logged once.
    failure: Arc<Mutex<String>>,
}

impl Drop for Link {
    fn drop(&mut self) {
        self.task.abort();
    }
}

impl Transport {
    pub fn send(&mut self, peer: &Member, lane: Lane, mut batch: PeerBatch) {
        let entry = self.links.entry((peer.node_id, lane));
        let link = entry.or_insert_with(|| Link::open(peer, lane, Arc::default()));
        if link.task.is_finished() && link.opened_at.elapsed() >= RECONNECT_AFTER {
            *link = Link::open(peer, lane, link.failure.clone());
        }
        let bytes = batch.encoded_len();
        if bytes <= SPLIT_BYTES {
            return link.push(lane, batch, bytes);
        }
        let (raft, pulled) = (std::mem::take(&mut batch.raft), std::mem::take(&mut batch.pulled));
        let pulled = pulled.into_iter().map(|one| PeerBatch { pulled: vec![one], ..batch.clone() });
        for part in
            pulled.chain(raft.into_iter().map(|one| PeerBatch { raft: vec![one], ..batch.clone() }))
        {
            let bytes = part.encoded_len();
            link.push(lane, part, bytes);
        }
    }
}

impl Link {
    fn open(peer: &Member, lane: Lane, failure: Arc<Mutex<String>>) -> Self {
        let (queue, queued) = mpsc::unbounded_channel();
        let queued_bytes = Arc::new(AtomicUsize::new(0));
        let counter = queued_bytes.clone();
        let batches = UnboundedReceiverStream::new(queued).map(move |(batch, bytes)| {
            counter.fetch_sub(bytes, Relaxed);
            batch
        });
        let (address, logged, opened_at) = (peer.address.clone(), failure.clone(), Instant::now());
        let task = tokio::spawn(async move {
            let timeout = match lane {
                Lane::Control => CONTROL_KEEPALIVE_TIMEOUT,
                Lane::Bulk => BULK_KEEPALIVE_TIMEOUT,
            };
            let ended = async {
                let endpoint = ringkeep_client::endpoint(&address).map_err(|e| e.to_string())?;
                let endpoint = endpoint
                    .http2_keep_alive_interval(KEEPALIVE_INTERVAL)
                    .keep_alive_timeout(timeout);
                let channel = endpoint.connect().await.map_err(|_| "it accepts no connection")?;
                PeerClient::new(channel).send(batches).await.map_err(|s| s.message().to_owned())
            };
            let Err(cause) = ended.await else { return };
            let mut logged = logged.lock().expect("no panic while it is held");
            let was_up = opened_at.elapsed() > 2 * CONTROL_KEEPALIVE_TIMEOUT;
            if lane == Lane::Control && (was_up || *logged != cause) {
                tracing::warn!(peer = address, ?cause, "cannot reach a peer");
                *logged = cause;
            }
        });
        Self { queue, queued_bytes, task, opened_at, failure }
    }

    fn push(&self, lane: Lane, batch: PeerBatch, bytes: usize) {
        let limit = match lane {
            Lane::Control => MAX_QUEUED_CONTROL_BYTES,
            Lane::Bulk => MAX_QUEUED_BULK_BYTES,
        };
        if self.queued_bytes.load(Relaxed) < limit {
            self.queued_bytes.fetch_add(bytes + BATCH_OVERHEAD_BYTES, Relaxed);
            let _ = self.queue.send((batch, bytes + BATCH_OVERHEAD_BYTES));
        }
    }
}

pub struct PeerService(pub Handle);

#[tonic::async_trait]
impl Peer for PeerService {
    async fn send(
        &self,
        request: Request<Streaming<PeerBatch>>,
    ) -> Result<Response<SendResponse>, Status> {
        let (node, mut batches) = (&self.0, request.into_inner());
        let receive = async {
            let mut checked = false;
            while let Some(batch) = batches.message().await? {
                // The core checks every batch. This tells a mistaken peer why it is ignored.
                if !std::mem::replace(&mut checked, true) {
                    let (cluster_id, node_id) = (batch.cluster_id, batch.to_node_id);
                    node.visit(move |core, _| Ok(core.check_identity(cluster_id, node_id)))
                        .await??;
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
}
