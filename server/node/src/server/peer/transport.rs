//! Carries batches to other nodes, on one connection for each peer and traffic class: frames, or a
//! gRPC stream until those are allowed. Raft tolerates loss, so what a link cannot take is dropped,
//! and the sender never waits.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};
use std::task::{Poll, ready};
use std::time::{Duration, Instant};

use futures_util::{TryFutureExt, stream};
use prost::Message;
use ringkeep_proto::limits::MAX_MESSAGE_BYTES;
use ringkeep_routing::dial::{Dialer, root_cause};
use ringkeep_routing::frames::{Keepalive, Outbox, Payload, Purpose};
use tokio::task::JoinHandle;

use super::frames::FrameDialer;
use crate::core::TrafficClass;
use crate::server::driver::FramesAllowed;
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

impl Payload for PeerBatch {
    fn message(&self) -> &impl Message {
        self
    }
}

#[derive(Clone)]
struct Dialers {
    grpc: Dialer,
    frames: FrameDialer,
    frames_allowed: FramesAllowed,
}

pub struct Transport {
    dialers: Dialers,
    swept_at: Instant,
    links: HashMap<(u64, TrafficClass), Link>,
}

struct Link {
    address: String,
    outbox: Arc<Outbox<PeerBatch>>,
    task: JoinHandle<()>,
    opened_at: Instant,
    is_used: bool,
    /// The last failure that was logged. It outlives the connection, so that it is logged once.
    failure: Arc<Mutex<String>>,
}

impl Drop for Link {
    fn drop(&mut self) {
        self.task.abort();
        self.outbox.close();
    }
}

impl Transport {
    pub fn new(grpc: Dialer, frames: FrameDialer, frames_allowed: FramesAllowed) -> Self {
        let dialers = Dialers { grpc, frames, frames_allowed };
        Self { dialers, swept_at: Instant::now(), links: HashMap::new() }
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
        let open = |failure| Link::open(self.dialers.clone(), address.into(), class, failure);
        let link = self.links.entry((node_id, class)).or_insert_with(|| open(Arc::default()));
        let has_ended = link.task.is_finished() && link.opened_at.elapsed() >= RECONNECT_AFTER;
        if has_ended || link.address != address {
            *link = open(link.failure.clone());
        }
        link.is_used = true;
        let bytes = batch.encoded_len();
        if bytes <= SPLIT_BYTES {
            link.push(class, batch, bytes);
            return link.outbox.flush();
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
        link.outbox.flush();
    }
}

impl Link {
    fn open(
        dialers: Dialers,
        address: String,
        class: TrafficClass,
        failure: Arc<Mutex<String>>,
    ) -> Self {
        let outbox = Arc::new(Outbox::default());
        let batches = outbox.clone();
        let (logged, opened_at) = (failure.clone(), Instant::now());
        let own_address = address.clone();
        let task = tokio::spawn(async move {
            let timeout = match class {
                TrafficClass::Control => CONTROL_KEEPALIVE_TIMEOUT,
                TrafficClass::Bulk => BULK_KEEPALIVE_TIMEOUT,
            };
            let frames = send_frames(&dialers, &address, timeout, &batches);
            let ended = if dialers.frames_allowed.now() {
                frames.await
            } else {
                // The stream carries on until frames are connected, and then ends without an error.
                let grpc = send_grpc(&dialers.grpc, &address, timeout, batches.clone());
                tokio::try_join!(grpc, frames).map(drop)
            };
            batches.close();
            let Err(cause) = ended else { return };
            let mut logged = logged.lock().expect("no panic while it is held");
            let was_up = opened_at.elapsed() > 2 * CONTROL_KEEPALIVE_TIMEOUT;
            if class == TrafficClass::Control && (was_up || *logged != cause) {
                tracing::warn!(peer = address, ?cause, "cannot reach a peer");
                *logged = cause;
            }
        });
        Self { address: own_address, outbox, task, opened_at, is_used: true, failure }
    }

    fn push(&self, class: TrafficClass, batch: PeerBatch, bytes: usize) {
        let limit = match class {
            TrafficClass::Control => MAX_QUEUED_CONTROL_BYTES,
            TrafficClass::Bulk => MAX_QUEUED_BULK_BYTES,
        };
        if self.outbox.bytes() < limit {
            self.outbox.push(batch, bytes + BATCH_OVERHEAD_BYTES);
        }
    }
}

const CLOSED: &str = "it closed the connection";

/// Waits until frames are allowed, and takes the outbox over once it is connected.
async fn send_frames(
    dialers: &Dialers,
    address: &str,
    timeout: Duration,
    batches: &Outbox<PeerBatch>,
) -> Result<(), String> {
    dialers.frames_allowed.wait().await;
    let dialing = dialers.frames.dial(address, Purpose::Raft);
    let (mut reader, writer) = dialing.map_err(|error| error.message).await?;
    let keepalive = Keepalive { has_dialed: true, max_silence: KEEPALIVE_INTERVAL + timeout };
    tokio::select! {
        biased;
        // The peer sends only keepalives, and the error for which it ends the connection.
        ended = reader.message::<()>() => Err(ended.map_or_else(|e| e.message, |_| CLOSED.into())),
        error = batches.write_to(&writer, keepalive) => Err(error.message),
    }
}

/// Succeeds only if frames have taken over.
async fn send_grpc(
    dialer: &Dialer,
    address: &str,
    timeout: Duration,
    outbox: Arc<Outbox<PeerBatch>>,
) -> Result<(), String> {
    let endpoint = dialer.endpoint(address).map_err(|e| e.to_string())?;
    let endpoint =
        endpoint.http2_keep_alive_interval(KEEPALIVE_INTERVAL).keep_alive_timeout(timeout);
    // A peer that takes the connection and then hangs would never end a TLS handshake.
    let connected = tokio::time::timeout(CONTROL_KEEPALIVE_TIMEOUT, endpoint.connect()).await;
    let channel = connected.map_err(|_| "it does not answer")?.map_err(|e| root_cause(&e))?;
    let (source, mut has_sent) = (outbox.clone(), false);
    let batches = stream::poll_fn(move |context| {
        let batch = ready!(source.poll_pop(context));
        let follows_a_batch = std::mem::replace(&mut has_sent, batch.is_some());
        // An empty last batch keeps the peer from taking the stream's end for this node's death.
        Poll::Ready(
            batch.or_else(|| (follows_a_batch && source.is_framed()).then(PeerBatch::default)),
        )
    });
    let sent = PeerClient::new(channel).send(batches).await;
    sent.map_err(|status| status.message().to_owned())?;
    if outbox.is_framed() { Ok(()) } else { Err(CLOSED.into()) }
}
