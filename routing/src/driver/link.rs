//! The way to one node: a `Kv.Stream`, or for a node's own client, frames or memory. A link never
//! reconnects: it reports its end, and can then say which calls surely never left it.

use std::future::poll_fn;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::sync::{Arc, OnceLock};
use std::task::{Poll, ready};

use futures_util::{FutureExt, stream};
use http_body_util::BodyExt;
use prost::Message;
use ringkeep_proto::limits::MAX_MESSAGE_BYTES;
use ringkeep_proto::v1::{self, CallBatch, ErrorCode, Member, kv_client::KvClient};
use tokio::sync::{mpsc, oneshot};
use tokio::task::JoinHandle;
use tonic::{body::Body, codegen::http};
use tower::ServiceExt;

use super::own_node::{OwnCore, OwnNode, ReplySink};
use super::{Event, MAX_BYTES_IN_FLIGHT};
use crate::dial::{Dialer, status_cause};
use crate::frames::{Keepalive, LONG_SILENCE, Outbox};

/// What may wait for the transport. Only calls that have timed out can push a link past it.
const MAX_QUEUED_BYTES: usize = 2 * MAX_BYTES_IN_FLIGHT;
/// About what a call occupies besides its keys and values.
const CALL_OVERHEAD_BYTES: usize = 512;

pub(crate) struct Link {
    pub number: u64,
    shared: Arc<Shared>,
    task: JoinHandle<()>,
}

/// Why a link has ended.
pub(crate) struct Ending {
    pub reason: String,
    /// The node has no room for another client.
    pub is_full: bool,
}

impl Ending {
    fn because(reason: String) -> Self {
        Self { reason, is_full: false }
    }

    fn of(status: tonic::Status) -> Self {
        let is_full = v1::Error::from_status(&status).is_some_and(|e| e.code() == ErrorCode::Busy);
        Self { reason: status_cause(&status), is_full }
    }
}

impl From<v1::Error> for Ending {
    fn from(error: v1::Error) -> Self {
        Self::because(error.message)
    }
}

#[derive(Default)]
struct Shared {
    outbox: Outbox<CallBatch>,
    /// Bytes have arrived since the driver last looked.
    active: Arc<AtomicBool>,
    /// Only on a link to the node that this client runs in.
    core: OnceLock<Arc<dyn OwnCore>>,
    /// The batches that were queued and have not reached `core`. No other may overtake them.
    backlog: AtomicUsize,
}

impl Link {
    pub fn open(
        dialer: Dialer,
        member: &Member,
        number: u64,
        events: mpsc::Sender<Event>,
        replies: ReplySink,
    ) -> Self {
        let shared = Arc::new(Shared::default());
        let (node, address, for_task) = (member.node_id, member.address.clone(), shared.clone());
        let task = tokio::spawn(async move {
            let (to, shared) = ((node, address.as_str()), &for_task);
            let ended = match dialer.own_node.as_deref() {
                Some(own) if own.id() == node => run_in_memory(own, shared, replies).await,
                Some(own) if own.frames_allowed().now_or_never().is_some() => {
                    run_frames(own, to, shared, &events).await
                }
                // Once frames take over the stream stays open, so that the calls on it get their
                // replies.
                Some(own) => tokio::select! {
                    ended = run_grpc(&dialer, to, shared.clone(), &events) => ended,
                    ended = run_frames(own, to, shared, &events) => ended,
                },
                None => run_grpc(&dialer, to, shared.clone(), &events).await,
            };
            let ending =
                ended.err().unwrap_or_else(|| Ending::because("it closed the connection".into()));
            let _ = events.send(Event::Closed { node, link: number, ending }).await;
        });
        Self { number, shared, task }
    }

    /// The batch may wait for [`Self::flush`].
    pub fn send(&self, mut batch: CallBatch) {
        let Shared { outbox, core, backlog, .. } = &*self.shared;
        if let Some(core) = core.get().filter(|_| backlog.load(Ordering::Acquire) == 0) {
            let Err(refused) = core.try_send(batch) else { return };
            batch = refused;
        }
        backlog.fetch_add(1, Ordering::Relaxed);
        let bytes = batch.encoded_len() + batch.calls.len() * CALL_OVERHEAD_BYTES;
        outbox.push(batch, bytes);
    }

    pub fn flush(&self) {
        self.shared.outbox.flush();
    }

    pub fn is_overfull(&self) -> bool {
        self.shared.outbox.bytes() > MAX_QUEUED_BYTES
    }

    pub fn take_activity(&self) -> bool {
        self.shared.active.swap(false, Ordering::Relaxed)
    }

    /// Returns the ids of the calls that the transport never took.
    pub fn close(self) -> Vec<u64> {
        let unsent = self.shared.outbox.close();
        unsent.iter().flat_map(|batch| &batch.calls).map(|call| call.id).collect()
    }
}

impl Drop for Link {
    fn drop(&mut self) {
        self.task.abort();
        // gRPC has a task of its own, which lives until the request stream ends.
        self.shared.outbox.close();
    }
}

/// Passes on only the batches for which the core had no room. The others need no task.
async fn run_in_memory(
    own: &dyn OwnNode,
    shared: &Shared,
    replies: ReplySink,
) -> Result<(), Ending> {
    let core = own.connect(replies).await?;
    let core = shared.core.get_or_init(|| core);
    let pass_on = async {
        while let Some(batch) = poll_fn(|context| shared.outbox.poll_pop(context)).await {
            core.send(batch).await?;
            shared.backlog.fetch_sub(1, Ordering::Release);
        }
        Ok(())
    };
    tokio::select! {
        biased;
        error = core.stopped() => Err(error.into()),
        ended = pass_on => ended,
    }
}

/// Waits until frames are allowed, and takes the outbox over once it is connected.
async fn run_frames(
    own: &dyn OwnNode,
    (node, address): (u64, &str),
    shared: &Shared,
    events: &mpsc::Sender<Event>,
) -> Result<(), Ending> {
    own.frames_allowed().await;
    let (mut reader, writer) = own.dial(address).await?;
    reader.report_activity(shared.active.clone());
    let receive = async {
        while let Some(batch) = reader.message().await? {
            if events.send(Event::Replies { node, batch }).await.is_err() {
                break;
            }
        }
        Ok(())
    };
    // The router gives up on a silent node much sooner, by the calls that it owes.
    let keepalive = Keepalive { has_dialed: true, max_silence: LONG_SILENCE };
    tokio::select! {
        biased;
        ended = receive => ended,
        error = shared.outbox.write_to(&writer, keepalive) => Err(error.into()),
    }
}

async fn run_grpc(
    dialer: &Dialer,
    (node, address): (u64, &str),
    shared: Arc<Shared>,
    events: &mpsc::Sender<Event>,
) -> Result<(), Ending> {
    let channel = dialer.connect(address, Some(node)).await?;
    // Watches frames rather than messages, since one large reply can take many seconds.
    let watched = shared.active.clone();
    let channel = channel.map_response(move |response: http::Response<Body>| {
        response.map(|body| {
            body.map_frame(move |frame| {
                watched.store(true, Ordering::Relaxed);
                frame
            })
        })
    });
    let mut kv = KvClient::new(channel)
        .max_decoding_message_size(MAX_MESSAGE_BYTES)
        .max_encoding_message_size(MAX_MESSAGE_BYTES);
    // The request stream ends with this function, and not when frames take its batches over.
    let (_running, mut ended) = oneshot::channel::<()>();
    let batches = stream::poll_fn(move |context| match ready!(shared.outbox.poll_pop(context)) {
        None if !ended.is_terminated() => ended.poll_unpin(context).map(|_| None),
        batch => Poll::Ready(batch),
    });
    let mut replies = kv.stream(batches).await.map_err(Ending::of)?.into_inner();
    while let Some(batch) = replies.message().await.map_err(Ending::of)? {
        if events.send(Event::Replies { node, batch }).await.is_err() {
            break;
        }
    }
    Ok(())
}
