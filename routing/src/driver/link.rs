//! One `Kv.Stream` to one node. A link never reconnects: it reports its end, and can then say which
//! calls surely never left this process.

use std::collections::VecDeque;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::task::{Poll, Waker};

use futures_util::stream;
use http_body_util::BodyExt;
use prost::Message;
use ringkeep_proto::limits::MAX_MESSAGE_BYTES;
use ringkeep_proto::v1::{self, CallBatch, ErrorCode, Member, kv_client::KvClient};
use tokio::sync::mpsc;
use tokio::task::JoinHandle;
use tonic::{body::Body, codegen::http};
use tower::ServiceExt;

use super::{Event, MAX_BYTES_IN_FLIGHT};
use crate::dial::{Dialer, status_cause};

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

#[derive(Default)]
struct Shared {
    outbox: Mutex<Outbox>,
    /// Bytes have arrived since the driver last looked.
    active: AtomicBool,
}

#[derive(Default)]
struct Outbox {
    batches: VecDeque<(CallBatch, usize)>,
    bytes: usize,
    transport: Option<Waker>,
    closed: bool,
}

impl Link {
    pub fn open(dialer: Dialer, member: &Member, number: u64, events: mpsc::Sender<Event>) -> Self {
        let shared = Arc::new(Shared::default());
        let (node, address, for_task) = (member.node_id, member.address.clone(), shared.clone());
        let task = tokio::spawn(async move {
            let ended = run(&dialer, node, &address, for_task, &events).await;
            let ending =
                ended.err().unwrap_or_else(|| Ending::because("it closed the connection".into()));
            let _ = events.send(Event::Closed { node, link: number, ending }).await;
        });
        Self { number, shared, task }
    }

    pub fn send(&self, batch: CallBatch) {
        let bytes = batch.encoded_len() + batch.calls.len() * CALL_OVERHEAD_BYTES;
        let mut outbox = self.shared.outbox();
        outbox.bytes += bytes;
        outbox.batches.push_back((batch, bytes));
        if let Some(transport) = outbox.transport.take() {
            transport.wake();
        }
    }

    pub fn is_overfull(&self) -> bool {
        self.shared.outbox().bytes > MAX_QUEUED_BYTES
    }

    pub fn take_activity(&self) -> bool {
        self.shared.active.swap(false, Ordering::Relaxed)
    }

    /// Returns the ids of the calls that the transport never took.
    pub fn close(self) -> Vec<u64> {
        let unsent = std::mem::take(&mut self.shared.outbox().batches);
        unsent.iter().flat_map(|(batch, _)| &batch.calls).map(|call| call.id).collect()
    }
}

impl Drop for Link {
    fn drop(&mut self) {
        self.task.abort();
        // The transport has a task of its own, which lives until the request stream ends.
        let mut outbox = self.shared.outbox();
        outbox.closed = true;
        outbox.batches.clear();
        if let Some(transport) = outbox.transport.take() {
            transport.wake();
        }
    }
}

impl Shared {
    fn outbox(&self) -> MutexGuard<'_, Outbox> {
        self.outbox.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn poll_batch(&self, waker: &Waker) -> Poll<Option<CallBatch>> {
        let mut outbox = self.outbox();
        if let Some((batch, bytes)) = outbox.batches.pop_front() {
            outbox.bytes -= bytes;
            Poll::Ready(Some(batch))
        } else if outbox.closed {
            Poll::Ready(None)
        } else {
            outbox.transport = Some(waker.clone());
            Poll::Pending
        }
    }
}

async fn run(
    dialer: &Dialer,
    node: u64,
    address: &str,
    shared: Arc<Shared>,
    events: &mpsc::Sender<Event>,
) -> Result<(), Ending> {
    let connected = dialer.connect(address, Some(node)).await;
    let channel = connected.map_err(|error| Ending::because(error.message))?;
    // Watches frames rather than messages, since one large reply can take many seconds.
    let watched = shared.clone();
    let channel = channel.map_response(move |response: http::Response<Body>| {
        response.map(|body| {
            body.map_frame(move |frame| {
                watched.active.store(true, Ordering::Relaxed);
                frame
            })
        })
    });
    let mut kv = KvClient::new(channel)
        .max_decoding_message_size(MAX_MESSAGE_BYTES)
        .max_encoding_message_size(MAX_MESSAGE_BYTES);
    let batches = stream::poll_fn(move |context| shared.poll_batch(context.waker()));
    let mut replies = kv.stream(batches).await.map_err(Ending::of)?.into_inner();
    while let Some(batch) = replies.message().await.map_err(Ending::of)? {
        if events.send(Event::Replies { node, batch }).await.is_err() {
            break;
        }
    }
    Ok(())
}
