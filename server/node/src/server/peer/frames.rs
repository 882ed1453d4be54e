//! Opens and accepts the connections that carry [frames](ringkeep_routing::frames) between nodes.

use std::sync::Arc;
use std::time::Duration;

use ringkeep_proto::limits::MAX_MESSAGE_BYTES;
use ringkeep_proto::v1::{Error, ErrorCode};
use ringkeep_routing::frames::{
    self, Io, Keepalive, LONG_SILENCE, Outbox, PREFACE, Payload, Purpose, Reader, Writer,
};
use ringkeep_routing::panics::contain_async;
use tokio::io::AsyncReadExt;
use tokio::net::TcpStream;
use tokio::sync::mpsc;
use tokio::task::JoinSet;
use tokio::time::timeout;

use super::Receiving;
use super::transport::MAX_BATCH_BYTES;
use crate::server::Services;
use crate::server::auth::gate::Caller;
use crate::server::auth::tls::Certificates;
use crate::server::driver::Handle;
use crate::server::grpc::connection::Sink;
use crate::server::listener::Socket;

/// A peer that takes the connection and then hangs would never end a handshake.
const CONNECT_TIMEOUT: Duration = Duration::from_secs(3);
/// For the replies that are queued when a connection ends.
const DRAIN_TIMEOUT: Duration = Duration::from_secs(1);

#[derive(Clone)]
pub struct FrameDialer(pub Option<Arc<Certificates>>);

impl FrameDialer {
    pub async fn dial(&self, address: &str, purpose: Purpose) -> Result<(Reader, Writer), Error> {
        let unavailable = |cause: String| Error::new(ErrorCode::Unavailable, cause);
        let opening = async {
            let io = self.connect(address).await.map_err(|error| unavailable(error.to_string()))?;
            frames::open(io, purpose, MAX_MESSAGE_BYTES).await
        };
        let opened = timeout(CONNECT_TIMEOUT, opening).await;
        let opened = opened.unwrap_or_else(|_| Err(unavailable("it does not answer".into())));
        opened.map_err(|error| ringkeep_routing::dial::explain(error.message))
    }

    async fn connect(&self, address: &str) -> std::io::Result<Box<dyn Io>> {
        let tcp = TcpStream::connect(address).await?;
        tcp.set_nodelay(true)?;
        Ok(match &self.0 {
            Some(certificates) => Box::new(certificates.connect(tcp).await?),
            None => Box::new(tcp),
        })
    }
}

/// Serves the connections that begin like frames. Ends once the port is closed and they are over.
pub async fn serve(services: Services, mut sockets: mpsc::Receiver<Socket>) {
    let mut connections = JoinSet::new();
    loop {
        tokio::select! {
            Some(socket) = sockets.recv() => {
                connections.spawn(contain_async(accept(services.clone(), socket)));
            }
            Some(_) = connections.join_next() => {}
            else => return,
        }
    }
}

async fn accept(services: Services, mut socket: Socket) {
    // Until it is admitted, the listener limits how long this may take.
    let mut greeting = [0; PREFACE.len() + 1];
    let node = &services.node;
    tokio::select! {
        read = socket.read_exact(&mut greeting) => if read.is_err() { return },
        () = node.stopped() => return,
    }
    let Some(purpose) = Purpose::of(&greeting) else {
        let error = Error::invalid("this node does not know such a connection; upgrade it");
        return frames::refuse(socket, &error).await;
    };
    let inbound = socket.inbound();
    if let Err(error) = services.gate.admit_node(&inbound).await {
        return frames::refuse(socket, &error).await;
    }
    match purpose {
        Purpose::Raft => {
            let (mut reader, writer) = frames::split(Box::new(socket), MAX_BATCH_BYTES);
            let receive = async {
                let mut receiving = Receiving::new(node);
                while let Some(batch) = reader.message().await? {
                    receiving.take(batch).await?;
                }
                Ok(())
            };
            if let Err(error) = exchange(node, receive, &Outbox::<()>::default(), &writer).await {
                reader.end(&error).await;
            }
        }
        Purpose::Calls => {
            let (mut reader, writer) = frames::split(Box::new(socket), MAX_MESSAGE_BYTES);
            let replies = Arc::new(Outbox::default());
            let receive = async {
                let (connections, sink) =
                    (services.forwarder.connections(), Sink::Frames(replies.clone()));
                let connection = connections.connect(node.clone(), Caller::Node, sink).await?;
                while let Some(batch) = reader.message().await? {
                    connection.submit(batch).await?;
                }
                Ok(())
            };
            if let Err(error) = exchange(node, receive, &replies, &writer).await {
                reader.end(&error).await;
            }
        }
    }
}

/// Runs both directions until either ends. An error is one to tell the other node.
async fn exchange<T: Payload>(
    node: &Handle,
    receive: impl Future<Output = Result<(), Error>>,
    outbox: &Outbox<T>,
    writer: &Writer,
) -> Result<(), Error> {
    let keepalive = Keepalive { has_dialed: false, max_silence: LONG_SILENCE };
    let ended = tokio::select! {
        biased;
        _ = outbox.write_to(writer, keepalive) => Ok(()),
        received = receive => received,
        () = node.stopped() => Err(Error::new(ErrorCode::Unavailable, "it is stopping")),
    };
    if ended.is_err() {
        let _ = timeout(DRAIN_TIMEOUT, outbox.drain_to(writer)).await;
    }
    outbox.close();
    ended
}
