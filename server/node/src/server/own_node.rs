//! How the node's own client reaches shards: this node's through memory, and others by frames.

use std::sync::Arc;

use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use ringkeep_proto::v1::{CallBatch, Error};
use ringkeep_routing::frames::{Purpose, Reader, Writer};
use ringkeep_routing::{OwnCore, OwnNode, ReplySink};

use super::auth::gate::Caller;
use super::driver::Handle;
use super::grpc::connection::{Connection, Connections, Sink};
use super::peer::frames::FrameDialer;

pub struct ThisNode {
    pub node: Handle,
    pub connections: Arc<Connections>,
    pub frames: FrameDialer,
}

impl OwnNode for ThisNode {
    fn id(&self) -> u64 {
        self.node.id
    }

    fn connect(&self, replies: ReplySink) -> BoxFuture<'_, Result<Arc<dyn OwnCore>, Error>> {
        let connecting =
            self.connections.connect(self.node.clone(), Caller::Node, Sink::Memory(replies));
        async move { Ok(Arc::new(connecting.await?) as Arc<dyn OwnCore>) }.boxed()
    }

    fn frames_allowed(&self) -> BoxFuture<'_, ()> {
        self.node.frames_allowed().boxed()
    }

    fn dial<'a>(&'a self, address: &'a str) -> BoxFuture<'a, Result<(Reader, Writer), Error>> {
        self.frames.dial(address, Purpose::Calls).boxed()
    }
}

impl OwnCore for Connection {
    fn try_send(&self, batch: CallBatch) -> Result<(), CallBatch> {
        self.try_submit(batch)
    }

    fn send(&self, batch: CallBatch) -> BoxFuture<'_, Result<(), Error>> {
        self.submit(batch).boxed()
    }

    fn stopped(&self) -> BoxFuture<'_, Error> {
        self.node().stopped().map(|()| Error::stopping()).boxed()
    }
}
