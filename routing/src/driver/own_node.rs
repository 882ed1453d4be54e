//! What a node lends to its own client: a way to its core through memory, and frames to its peers.

use std::fmt;
use std::sync::Arc;

use futures_util::future::BoxFuture;
use ringkeep_proto::v1::{CallBatch, Error, ReplyBatch};
use tokio::sync::mpsc;

use crate::frames::{Reader, Writer};

pub trait OwnNode: Send + Sync {
    fn id(&self) -> u64;

    /// Opens a connection to the core. Dropping the result closes it.
    fn connect(&self, replies: ReplySink) -> BoxFuture<'_, Result<Arc<dyn OwnCore>, Error>>;

    /// Completes once every member is known to take frames; at once, if that is known already.
    fn frames_allowed(&self) -> BoxFuture<'_, ()>;

    /// Opens a connection for calls to another node.
    fn dial<'a>(&'a self, address: &'a str) -> BoxFuture<'a, Result<(Reader, Writer), Error>>;
}

impl fmt::Debug for dyn OwnNode {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("OwnNode").field(&self.id()).finish()
    }
}

/// A connection to the core in this process.
pub trait OwnCore: Send + Sync {
    /// Gives the batch back if the core has no room for it now.
    fn try_send(&self, batch: CallBatch) -> Result<(), CallBatch>;

    fn send(&self, batch: CallBatch) -> BoxFuture<'_, Result<(), Error>>;

    /// Completes when the core has stopped.
    fn stopped(&self) -> BoxFuture<'_, Error>;
}

pub(crate) struct OwnReplies {
    pub node: u64,
    pub batch: ReplyBatch,
    pub _charge: Box<dyn Send>,
}

/// Takes the core's replies straight to the client's task. It never waits, so the two tasks cannot
/// wait for each other. The connection's own bounds on open calls and reply bytes limit it.
#[derive(Clone)]
pub struct ReplySink {
    pub(crate) node: u64,
    pub(crate) queue: mpsc::UnboundedSender<OwnReplies>,
}

impl ReplySink {
    /// `charge` is dropped once the client has taken the batch.
    pub fn send(&self, batch: ReplyBatch, charge: impl Send + 'static) {
        let _ = self.queue.send(OwnReplies { node: self.node, batch, _charge: Box::new(charge) });
    }
}
