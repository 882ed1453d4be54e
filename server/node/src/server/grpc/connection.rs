//! One client's batching stream. A client that stops reading costs bounded memory: its calls stop
//! being read, and large replies to it are shed.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering::Relaxed};

use futures_util::{StreamExt, stream::BoxStream};
use prost::Message;
use ringkeep_proto::limits::MAX_BATCH_CALLS;
use ringkeep_proto::v1::{CallBatch, Error, ErrorCode, Reply, ReplyBatch, outcome::Kind};
use ringkeep_routing::panics::contain_async;
use tokio::sync::{Semaphore, mpsc};
use tokio_stream::wrappers::UnboundedReceiverStream;
use tonic::{Status, Streaming};

use crate::core::ConnectionId;
use crate::server::auth::gate::Caller;
use crate::server::driver::{Handle, Input};

/// Calls of one stream whose replies have not left yet.
const MAX_OPEN_CALLS: u32 = 2 * MAX_BATCH_CALLS as u32;
/// Replies that wait to leave, across all streams. Past this, a stream that has any gets no large one.
const MAX_QUEUED_REPLY_BYTES: usize = 64 << 20;
const LARGE_REPLY_BYTES: usize = 512;
const MAX_REPLY_BATCH_BYTES: usize = 1 << 20;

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

type Outgoing = Result<(ReplyBatch, Charge), Status>;

/// The driver's end of a stream.
#[derive(Clone)]
pub struct Outbox {
    queue: mpsc::UnboundedSender<Outgoing>,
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
                if shed && reply.encoded_len() > LARGE_REPLY_BYTES {
                    reply.outcome = Some(shed_error(reply).into());
                }
                (calls, bytes) = (calls + 1, bytes + reply.encoded_len());
            }
            let rest = replies.split_off(calls);
            let batch =
                ReplyBatch { cluster_time_us, replies: std::mem::replace(&mut replies, rest) };
            self.budget.queued_bytes.fetch_add(bytes, Relaxed);
            self.budget.all.queued_bytes.fetch_add(bytes, Relaxed);
            let _ =
                self.queue.send(Ok((batch, Charge { budget: self.budget.clone(), calls, bytes })));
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
    pub async fn open(
        self: &Arc<Self>,
        node: Handle,
        caller: Caller,
        calls: Streaming<CallBatch>,
    ) -> Result<BoxStream<'static, Result<ReplyBatch, Status>>, Status> {
        let id = self.last_id.fetch_add(1, Relaxed) + 1;
        let budget = Arc::new(Budget {
            all: self.clone(),
            calls: Semaphore::new(MAX_OPEN_CALLS as usize),
            queued_bytes: AtomicUsize::new(0),
        });
        let (queue, outgoing) = mpsc::unbounded_channel::<Outgoing>();
        let outbox = Outbox { queue: queue.clone(), budget };
        node.send(Input::Opened(id, outbox.clone())).await?;
        tokio::spawn(async move {
            tokio::select! {
                biased;
                read = contain_async(read_calls(id, &node, &caller, calls, &outbox)) => {
                    if let Err(status) = read.unwrap_or_else(|bug| Err(bug.unknown().into())) {
                        let _ = queue.send(Err(status));
                    }
                }
                () = queue.closed() => {}
                () = node.stopped() => {}
            }
            let _ = node.send(Input::Closed(id)).await;
        });
        Ok(UnboundedReceiverStream::new(outgoing).map(|next| next.map(|(batch, _)| batch)).boxed())
    }
}

/// Returns when the client has no more calls and every reply has left.
async fn read_calls(
    id: ConnectionId,
    node: &Handle,
    caller: &Caller,
    mut calls: Streaming<CallBatch>,
    outbox: &Outbox,
) -> Result<(), Status> {
    let budget = &outbox.budget;
    let take = async |count| budget.calls.acquire_many(count).await.expect("never closed").forget();
    while let Some(mut batch) = calls.message().await? {
        if batch.calls.len() > MAX_BATCH_CALLS {
            let message =
                format!("a batch has more than the limit of {MAX_BATCH_CALLS} calls; split it");
            return Err(Error::new(ErrorCode::LimitExceeded, message).into());
        }
        take(batch.calls.len() as u32).await;
        let (meta, mut denied) = (node.meta(), Vec::new());
        batch.calls.retain_mut(|call| {
            let verdict =
                call.operation.as_mut().map(|operation| caller.adopt(meta.as_ref(), operation));
            let Some(Err(denial)) = verdict else { return true };
            denied.push(Reply { id: call.id, outcome: Some(denial.into()) });
            false
        });
        outbox.send(denied, 0);
        node.send(Input::Calls(id, batch)).await?;
    }
    take(MAX_OPEN_CALLS).await;
    Ok(())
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
