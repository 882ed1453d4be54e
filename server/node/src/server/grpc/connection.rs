//! One client's batches of calls, whether they come by gRPC, by frames or through memory. A client
//! that stops reading costs bounded memory: its calls stop being read, and large replies are shed.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering::Relaxed};
use std::time::{Duration, Instant};

use futures_util::{StreamExt, stream::BoxStream};
use prost::Message;
use ringkeep_proto::limits::MAX_BATCH_CALLS;
use ringkeep_proto::v1::{CallBatch, Error, ErrorCode, Reply, ReplyBatch, outcome::Kind};
use ringkeep_routing::panics::contain_async;
use ringkeep_routing::{ReplySink, frames};
use tokio::sync::{Semaphore, mpsc};
use tokio_stream::wrappers::UnboundedReceiverStream;
use tonic::{Status, Streaming};

use crate::core::ConnectionId;
use crate::server::auth::audit::{Actor, event_of};
use crate::server::auth::gate::Caller;
use crate::server::driver::{Handle, Input};

/// Calls of one stream whose replies have not left yet.
const MAX_OPEN_CALLS: u32 = 2 * MAX_BATCH_CALLS as u32;
/// Replies that wait to leave, across all streams. Past this, a stream that has any gets no large one.
const MAX_QUEUED_REPLY_BYTES: usize = 64 << 20;
const LARGE_REPLY_BYTES: usize = 512;
const MAX_REPLY_BATCH_BYTES: usize = 1 << 20;
/// A flush arrives as a call for each shard, and gets one line in the audit log.
const ONE_REQUEST_SPAN: Duration = Duration::from_secs(1);

/// All of a node's streams.
#[derive(Default)]
pub struct Connections {
    last_id: AtomicU64,
    queued_bytes: AtomicUsize,
}

struct Budget {
    all: Arc<Connections>,
    calls: Semaphore,
    queued_bytes: AtomicUsize,
}

/// What a batch of replies takes of the budget, until it leaves or is dropped.
struct Charge {
    budget: Arc<Budget>,
    calls: usize,
    bytes: usize,
}

impl Drop for Charge {
    fn drop(&mut self) {
        self.budget.calls.add_permits(self.calls);
        self.budget.queued_bytes.fetch_sub(self.bytes, Relaxed);
        self.budget.all.queued_bytes.fetch_sub(self.bytes, Relaxed);
    }
}

pub struct ChargedReplies {
    batch: ReplyBatch,
    _charge: Charge,
}

impl frames::Payload for ChargedReplies {
    fn message(&self) -> &impl Message {
        &self.batch
    }
}

/// Where a connection's replies go.
#[derive(Clone)]
pub enum Sink {
    Grpc(mpsc::UnboundedSender<Result<ChargedReplies, Status>>),
    Frames(Arc<frames::Outbox<ChargedReplies>>),
    Memory(ReplySink),
}

/// The driver's end of a connection.
#[derive(Clone)]
pub struct Outbox {
    sink: Sink,
    budget: Arc<Budget>,
}

impl Outbox {
    pub fn send(&self, mut replies: Vec<Reply>, cluster_time_us: u64) {
        while !replies.is_empty() {
            let shed = self.budget.queued_bytes.load(Relaxed) > 0
                && self.budget.all.queued_bytes.load(Relaxed) > MAX_QUEUED_REPLY_BYTES;
            let (mut calls, mut bytes) = (0, 0);
            while let Some(reply) = replies.get_mut(calls).filter(|_| bytes < MAX_REPLY_BATCH_BYTES)
            {
                let mut reply_bytes = reply.encoded_len();
                if shed && reply_bytes > LARGE_REPLY_BYTES {
                    reply.outcome = Some(shed_error(reply).into());
                    reply_bytes = reply.encoded_len();
                }
                (calls, bytes) = (calls + 1, bytes + reply_bytes);
            }
            let rest = replies.split_off(calls);
            let batch =
                ReplyBatch { cluster_time_us, replies: std::mem::replace(&mut replies, rest) };
            self.budget.queued_bytes.fetch_add(bytes, Relaxed);
            self.budget.all.queued_bytes.fetch_add(bytes, Relaxed);
            let charge = Charge { budget: self.budget.clone(), calls, bytes };
            match &self.sink {
                Sink::Grpc(queue) => {
                    drop(queue.send(Ok(ChargedReplies { batch, _charge: charge })))
                }
                Sink::Frames(outbox) => {
                    outbox.push(ChargedReplies { batch, _charge: charge }, bytes)
                }
                Sink::Memory(client) => client.send(batch, charge),
            }
        }
        if let Sink::Frames(outbox) = &self.sink {
            outbox.flush();
        }
    }
}

/// A read or a denial has changed nothing. A write has happened, and its retry gets the stored outcome.
fn shed_error(reply: &Reply) -> Error {
    let kind = reply.outcome.as_ref().and_then(|outcome| outcome.kind.as_ref());
    let is_read = matches!(
        kind,
        Some(
            Kind::Get(_)
                | Kind::ScanShard(_)
                | Kind::GetElements(_)
                | Kind::GetMany(_)
                | Kind::AwaitKeys(_)
                | Kind::Peek(_)
                | Kind::AwaitGrants(_)
                | Kind::DescribeLock(_)
                | Kind::ListLocks(_)
                | Kind::ReadChanges(_)
                | Kind::Lookup(_)
                | Kind::TestBloom(_)
                | Kind::ListOverdue(_)
                | Kind::ReadUsage(_)
        )
    );
    let is_denial = matches!(kind, Some(Kind::Error(error)) if error.code().is_denial());
    let code = if is_read || is_denial { ErrorCode::Busy } else { ErrorCode::OutcomeUnknown };
    Error::new(code, "too many replies wait to be read; ask for fewer large values at once")
}

impl Connections {
    pub async fn connect(
        self: &Arc<Self>,
        node: Handle,
        caller: Caller,
        sink: Sink,
    ) -> Result<Connection, Error> {
        let id = self.last_id.fetch_add(1, Relaxed) + 1;
        let budget = Arc::new(Budget {
            all: self.clone(),
            calls: Semaphore::new(MAX_OPEN_CALLS as usize),
            queued_bytes: AtomicUsize::new(0),
        });
        let outbox = Outbox { sink, budget };
        node.send(Input::Opened(id, outbox.clone())).await?;
        Ok(Connection { id, node, caller, outbox })
    }

    /// Serves a `Kv.Stream`.
    pub async fn open(
        self: &Arc<Self>,
        node: Handle,
        (caller, actor): (Caller, Actor),
        calls: Streaming<CallBatch>,
    ) -> Result<BoxStream<'static, Result<ReplyBatch, Status>>, Status> {
        let (queue, outgoing) = mpsc::unbounded_channel();
        let connection = self.connect(node, caller, Sink::Grpc(queue.clone())).await?;
        tokio::spawn(async move {
            tokio::select! {
                biased;
                read = contain_async(connection.read_calls(calls, actor)) => {
                    if let Err(status) = read.unwrap_or_else(|bug| Err(bug.unknown().into())) {
                        let _ = queue.send(Err(status));
                    }
                }
                () = queue.closed() => {}
                () = connection.node.stopped() => {}
            }
        });
        let outgoing = UnboundedReceiverStream::new(outgoing);
        Ok(outgoing.map(|next| next.map(|replies| replies.batch)).boxed())
    }
}

/// The client's end of a connection. Dropping it tells the core that the client has gone.
pub struct Connection {
    id: ConnectionId,
    node: Handle,
    caller: Caller,
    outbox: Outbox,
}

impl Drop for Connection {
    fn drop(&mut self) {
        self.node.send_soon(Input::Closed(self.id));
    }
}

impl Connection {
    pub fn node(&self) -> &Handle {
        &self.node
    }

    /// Waits while the connection has too many open calls, or the core too many inputs.
    pub async fn submit(&self, mut batch: CallBatch) -> Result<(), Error> {
        if batch.calls.len() > MAX_BATCH_CALLS {
            let message =
                format!("a batch has more than the limit of {MAX_BATCH_CALLS} calls; split it");
            return Err(Error::new(ErrorCode::LimitExceeded, message));
        }
        self.take_room(batch.calls.len() as u32).await;
        self.answer_denied(&mut batch);
        self.node.send(Input::Calls(self.id, batch)).await
    }

    /// Gives the batch back where [`Self::submit`] would wait or fail.
    pub fn try_submit(&self, mut batch: CallBatch) -> Result<(), CallBatch> {
        if batch.calls.len() > MAX_BATCH_CALLS {
            return Err(batch);
        }
        let room = self.outbox.budget.calls.try_acquire_many(batch.calls.len() as u32);
        let (Ok(room), Some(input)) = (room, self.node.try_reserve()) else { return Err(batch) };
        room.forget();
        self.answer_denied(&mut batch);
        input.send(Input::Calls(self.id, batch));
        Ok(())
    }

    async fn take_room(&self, calls: u32) {
        self.outbox.budget.calls.acquire_many(calls).await.expect("never closed").forget();
    }

    /// Takes the calls that the caller has no right to out of the batch.
    fn answer_denied(&self, batch: &mut CallBatch) {
        // A node has every right, and speaks for its users.
        if matches!(self.caller, Caller::Node) {
            return;
        }
        let (meta, mut denied) = (self.node.meta(), Vec::new());
        batch.calls.retain_mut(|call| {
            let operation = call.operation.as_mut();
            let verdict = operation.map(|operation| self.caller.adopt(meta.as_ref(), operation));
            let Some(Err(denial)) = verdict else { return true };
            denied.push(Reply { id: call.id, outcome: Some(denial.into()) });
            false
        });
        self.outbox.send(denied, 0);
    }

    /// Returns when the client has no more calls and every reply has left.
    async fn read_calls(
        &self,
        mut calls: Streaming<CallBatch>,
        actor: Actor,
    ) -> Result<(), Status> {
        let mut audited: Option<(_, Instant)> = None;
        while let Some(batch) = calls.message().await? {
            for operation in batch.calls.iter().flat_map(|call| &call.operation) {
                for event in operation.with_nested().filter_map(event_of) {
                    let is_repeat = (audited.as_ref()).is_some_and(|(last, at)| {
                        *last == event && at.elapsed() < ONE_REQUEST_SPAN
                    });
                    if !is_repeat
                        && self.caller.permit(self.node.meta().as_ref(), operation).is_ok()
                    {
                        actor.audit(event.0, &event.1);
                        audited = Some((event, Instant::now()));
                    }
                }
            }
            self.submit(batch).await?;
        }
        self.take_room(MAX_OPEN_CALLS).await;
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use ringkeep_proto::v1::Outcome;

    use super::*;

    #[test]
    fn only_a_write_whose_reply_is_shed_has_an_unknown_outcome() {
        for (kind, code) in [
            (Kind::Get(Default::default()), ErrorCode::Busy),
            (Kind::Lookup(Default::default()), ErrorCode::Busy),
            (Kind::TestBloom(Default::default()), ErrorCode::Busy),
            (Kind::Put(Default::default()), ErrorCode::OutcomeUnknown),
        ] {
            let reply = Reply { id: 1, outcome: Some(Outcome { kind: Some(kind) }) };
            assert_eq!(shed_error(&reply).code(), code, "{reply:?}");
        }
    }
}
