//! Carries batches to other nodes, on one gRPC stream for each peer and traffic class. Raft
//! tolerates loss, so what a link cannot take is dropped, and the sender never waits.

use std::collections::HashMap;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use futures_util::StreamExt;
use prost::Message;
use ringkeep_proto::limits::MAX_MESSAGE_BYTES;
use ringkeep_routing::dial::{Dialer, root_cause};
use tokio::sync::mpsc;
use tokio::task::JoinHandle;
use tokio_stream::wrappers::UnboundedReceiverStream;

use crate::core::TrafficClass;
use crate::wire::PeerBatch;
use crate::wire::peer_client::PeerClient;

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
/// A link that has carried nothing for this long is closed: its node may have left for good.
const IDLE_AFTER: Duration = Duration::from_secs(60);

pub struct Transport {
    dialer: Dialer,
    swept_at: Instant,
    links: HashMap<(u64, TrafficClass), Link>,
}

struct Link {
    queue: mpsc::UnboundedSender<(PeerBatch, usize)>,
    queued_bytes: Arc<AtomicUsize>,
    task: JoinHandle<()>,
    opened_at: Instant,
    is_used: bool,
    /// The last failure that was logged. It outlives the connection, so that it is logged once.
    failure: Arc<Mutex<String>>,
}

impl Drop for Link {
    fn drop(&mut self) {
        self.task.abort();
    }
}

impl Transport {
    pub fn new(dialer: Dialer) -> Self {
        Self { dialer, swept_at: Instant::now(), links: HashMap::new() }
    }

    pub fn close_idle(&mut self) {
        if self.swept_at.elapsed() >= IDLE_AFTER {
            self.swept_at = Instant::now();
            self.links.retain(|_, link| std::mem::take(&mut link.is_used));
        }
    }

    pub fn send(
        &mut self,
        (node_id, address): (u64, &str),
        class: TrafficClass,
        mut batch: PeerBatch,
    ) {
        let open = |failure| Link::open(self.dialer.clone(), address.into(), class, failure);
        let link = self.links.entry((node_id, class)).or_insert_with(|| open(Arc::default()));
        if link.task.is_finished() && link.opened_at.elapsed() >= RECONNECT_AFTER {
            *link = open(link.failure.clone());
        }
        link.is_used = true;
        let bytes = batch.encoded_len();
        if bytes <= SPLIT_BYTES {
            return link.push(class, batch, bytes);
        }
        let (raft, pulled) = (std::mem::take(&mut batch.raft), std::mem::take(&mut batch.pulled));
        let PeerBatch { cluster_id, from_node_id, to_node_id, .. } = batch;
        let empty = || PeerBatch { cluster_id, from_node_id, to_node_id, ..Default::default() };
        let pulled = pulled.into_iter().map(|one| PeerBatch { pulled: vec![one], ..empty() });
        let raft = raft.into_iter().map(|one| PeerBatch { raft: vec![one], ..empty() });
        for part in [batch].into_iter().chain(pulled).chain(raft) {
            let bytes = part.encoded_len();
            link.push(class, part, bytes);
        }
    }
}

impl Link {
    fn open(
        dialer: Dialer,
        address: String,
        class: TrafficClass,
        failure: Arc<Mutex<String>>,
    ) -> Self {
        let (queue, queued) = mpsc::unbounded_channel();
        let queued_bytes = Arc::new(AtomicUsize::new(0));
        let counter = queued_bytes.clone();
        let batches = UnboundedReceiverStream::new(queued).map(move |(batch, bytes)| {
            counter.fetch_sub(bytes, Relaxed);
            batch
        });
        let (logged, opened_at) = (failure.clone(), Instant::now());
        let task = tokio::spawn(async move {
            let timeout = match class {
                TrafficClass::Control => CONTROL_KEEPALIVE_TIMEOUT,
                TrafficClass::Bulk => BULK_KEEPALIVE_TIMEOUT,
            };
            let ended = async {
                let endpoint = dialer.endpoint(&address).map_err(|e| e.to_string())?;
                let endpoint = endpoint
                    .http2_keep_alive_interval(KEEPALIVE_INTERVAL)
                    .keep_alive_timeout(timeout);
                // A peer that takes the connection and then hangs would never end a TLS handshake.
                let connected =
                    tokio::time::timeout(CONTROL_KEEPALIVE_TIMEOUT, endpoint.connect()).await;
                let channel =
                    connected.map_err(|_| "it does not answer")?.map_err(|e| root_cause(&e))?;
                PeerClient::new(channel).send(batches).await.map_err(|s| s.message().to_owned())
            };
            let Err(cause) = ended.await else { return };
            let mut logged = logged.lock().expect("no panic while it is held");
            let was_up = opened_at.elapsed() > 2 * CONTROL_KEEPALIVE_TIMEOUT;
            if class == TrafficClass::Control && (was_up || *logged != cause) {
                tracing::warn!(peer = address, ?cause, "cannot reach a peer");
                *logged = cause;
            }
        });
        Self { queue, queued_bytes, task, opened_at, is_used: true, failure }
    }

    fn push(&self, class: TrafficClass, batch: PeerBatch, bytes: usize) {
        let limit = match class {
            TrafficClass::Control => MAX_QUEUED_CONTROL_BYTES,
            TrafficClass::Bulk => MAX_QUEUED_BULK_BYTES,
        };
        if self.queued_bytes.load(Relaxed) < limit {
            self.queued_bytes.fetch_add(bytes + BATCH_OVERHEAD_BYTES, Relaxed);
            let _ = self.queue.send((batch, bytes + BATCH_OVERHEAD_BYTES));
        }
    }
}
