//! Accepts connections for every port, and bounds them.
//!
//! A connection starts *unadmitted*. There are few of those, each for a short time. Its first
//! call that passes the gate admits it: a peer's or an operator's always, and a client's while
//! there is room. A client keeps its place until its connection ends, which TCP's keepalive sees to
//! if its host has vanished.

use std::collections::BTreeMap;
use std::io::{self, IoSlice};
use std::net::SocketAddr;
use std::pin::Pin;
use std::sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError};
use std::task::{Context, Poll};
use std::time::{Duration, Instant};

use ringkeep_proto::v1::{Error, ErrorCode};
use ringkeep_routing::dial::Connection;
use ringkeep_routing::frames::{Io, PREFACE};
use socket2::{SockRef, TcpKeepalive};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, ReadBuf};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::{OnceCell, OwnedSemaphorePermit, Semaphore, SemaphorePermit, mpsc, oneshot};
use tokio_stream::wrappers::ReceiverStream;
use tonic::transport::server::Connected;

use super::auth::gate::Caller;
use super::auth::tls::{Bearer, Certificates};

const MAX_UNADMITTED: usize = 512;
/// Of one connection: those whose password is being checked, and those that need none.
const MAX_REQUESTS_AT_GATE: usize = 32;
const UNADMITTED_LIFE: Duration = Duration::from_secs(10);
/// When there are too many, those older than this make room, so idle ones cannot shut others out.
const CROWDED_UNADMITTED_LIFE: Duration = Duration::from_secs(1);
const SWEEP_INTERVAL: Duration = Duration::from_millis(200);

/// A host is probed after this much silence, and given up once it has missed all the probes.
const KEEPALIVE_IDLE: Duration = Duration::from_secs(60);
const KEEPALIVE_INTERVAL: Duration = Duration::from_secs(10);
const KEEPALIVE_PROBES: u32 = 6;

pub struct Listener {
    pub certificates: Option<Arc<Certificates>>,
    max_clients: usize,
    clients: Arc<Semaphore>,
    unadmitted: Mutex<Unadmitted>,
    /// The admitted connections of users, by number, each with what closes it.
    logins: Mutex<BTreeMap<u64, (LastCaller, oneshot::Sender<()>)>>,
}

/// A connection may log in again, and a proxy's carries many users' calls.
type LastCaller = Arc<Mutex<Option<Caller>>>;

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

#[derive(Default)]
struct Unadmitted {
    last_number: u64,
    /// Each with its arrival, and what closes it.
    waiting: BTreeMap<u64, (Instant, oneshot::Sender<()>)>,
}

/// One connection, as its requests see it.
pub struct InboundConnection {
    listener: Arc<Listener>,
    number: u64,
    pub bearer: Option<Bearer>,
    /// The client's, and this node's. The system may not know them once the client has gone.
    pub addresses: Option<(SocketAddr, SocketAddr)>,
    admitted: OnceLock<Option<OwnedSemaphorePermit>>,
    last_caller: LastCaller,
    at_gate: Semaphore,
    pub password_turn: tokio::sync::Mutex<()>,
    /// The member that its requests are passed on to.
    pub relay: OnceCell<(u64, Connection)>,
}

impl InboundConnection {
    pub fn wait_at_gate(&self) -> Result<SemaphorePermit<'_>, Error> {
        let message = "too many requests of this connection wait to be let in; try again";
        self.at_gate.try_acquire().map_err(|_| Error::new(ErrorCode::Busy, message))
    }

    pub fn admit(&self, caller: &Caller, is_exempt: bool) -> Result<(), Error> {
        *lock(&self.last_caller) = Some(caller.clone());
        if self.admitted.get().is_none() {
            let place =
                (!is_exempt).then(|| self.listener.clients.clone().try_acquire_owned()).transpose();
            let place = place.map_err(|_| {
                let message = format!(
                    "this node has {} client connections, which is its --max-connections",
                    self.listener.max_clients
                );
                Error::new(ErrorCode::Busy, message)
            })?;
            self.admitted.get_or_init(|| place);
            let waiting = self.listener.unadmitted().waiting.remove(&self.number);
            if let (Some((_, close)), Caller::User(_)) = (waiting, caller) {
                lock(&self.listener.logins).insert(self.number, (self.last_caller.clone(), close));
            }
        }
        Ok(())
    }
}

impl Drop for InboundConnection {
    fn drop(&mut self) {
        self.listener.unadmitted().waiting.remove(&self.number);
        lock(&self.listener.logins).remove(&self.number);
    }
}

impl Listener {
    pub fn new(certificates: Option<Arc<Certificates>>, max_clients: usize) -> Arc<Self> {
        let clients = Arc::new(Semaphore::new(max_clients));
        let (unadmitted, logins) = Default::default();
        Arc::new(Self { certificates, max_clients, clients, unadmitted, logins })
    }

    /// The clients' connections, and the most that there may be.
    pub fn occupancy(&self) -> (usize, usize) {
        (self.max_clients - self.clients.available_permits(), self.max_clients)
    }

    /// A node that would turn a new client away should not be sent any.
    pub fn readiness(&self) -> Result<(), &'static str> {
        match self.clients.available_permits() {
            0 => Err("it has as many client connections as --max-connections allows"),
            _ => Ok(()),
        }
    }

    /// Closes the users' connections whose last caller is `unwanted`.
    pub fn close_logins(&self, unwanted: impl Fn(&Caller) -> bool) {
        let mut logins = lock(&self.logins);
        let ended =
            logins.extract_if(.., |_, (last, _)| lock(last).as_ref().is_some_and(&unwanted));
        ended.for_each(|(_, (_, close))| _ = close.send(()));
    }

    fn unadmitted(&self) -> MutexGuard<'_, Unadmitted> {
        lock(&self.unadmitted)
    }

    /// Closes the unadmitted connections whose time is up. Returns whether there is room for
    /// another.
    fn sweep(&self) -> bool {
        let waiting = &mut self.unadmitted().waiting;
        loop {
            let is_crowded = waiting.len() >= MAX_UNADMITTED;
            let life = if is_crowded { CROWDED_UNADMITTED_LIFE } else { UNADMITTED_LIFE };
            match waiting.first_entry().filter(|oldest| oldest.get().0.elapsed() >= life) {
                Some(oldest) => _ = oldest.remove().1.send(()),
                None => return !is_crowded,
            }
        }
    }

    /// Accepts until `closing` completes, which also closes the port. Connections that begin like
    /// frames go to `framed`, if the port takes those.
    pub fn open(
        self: Arc<Self>,
        listener: TcpListener,
        framed: Option<mpsc::Sender<Socket>>,
        closing: impl Future<Output = ()> + Send + 'static,
    ) -> ReceiverStream<io::Result<Socket>> {
        let (accepted, sockets) = mpsc::channel(MAX_UNADMITTED);
        let accept = async move {
            loop {
                let has_room = self.sweep();
                tokio::select! {
                    next = listener.accept(), if has_room => match next {
                        Ok((tcp, _)) => self.greet(tcp, accepted.clone(), framed.clone()),
                        Err(error) => {
                            tracing::warn!("cannot accept a connection: {error}");
                            tokio::time::sleep(SWEEP_INTERVAL).await;
                        }
                    },
                    () = tokio::time::sleep(if has_room { SWEEP_INTERVAL } else { SWEEP_INTERVAL / 20 }) => {}
                }
            }
        };
        tokio::spawn(async {
            tokio::select! { () = closing => {}, () = accept => {} }
        });
        ReceiverStream::new(sockets)
    }

    fn greet(
        self: &Arc<Self>,
        tcp: TcpStream,
        accepted: mpsc::Sender<io::Result<Socket>>,
        framed: Option<mpsc::Sender<Socket>>,
    ) {
        let (expel, mut expelled) = oneshot::channel();
        let mut unadmitted = self.unadmitted();
        unadmitted.last_number += 1;
        let number = unadmitted.last_number;
        unadmitted.waiting.insert(number, (Instant::now(), expel));
        drop(unadmitted);

        let mut inbound = InboundConnection {
            listener: self.clone(),
            number,
            bearer: None,
            addresses: tcp.peer_addr().ok().zip(tcp.local_addr().ok()),
            admitted: OnceLock::new(),
            last_caller: LastCaller::default(),
            at_gate: Semaphore::new(MAX_REQUESTS_AT_GATE),
            password_turn: Default::default(),
            relay: OnceCell::new(),
        };
        let acceptor = self.certificates.as_ref().map(|certificates| certificates.acceptor());
        let handshake = async move {
            tcp.set_nodelay(true)?;
            keep_alive(&tcp)?;
            let Some(acceptor) = acceptor else { return Ok((Box::new(tcp) as Box<dyn Io>, None)) };
            let tls = acceptor.accept(tcp).await?;
            let bearer =
                tls.get_ref().1.peer_certificates().and_then(|chain| Bearer::of(chain.first()?));
            io::Result::Ok((Box::new(tls), bearer))
        };
        tokio::spawn(async move {
            let shaken =
                tokio::select! { shaken = handshake => shaken, _ = &mut expelled => return };
            match shaken {
                Ok((io, bearer)) => {
                    inbound.bearer = bearer;
                    let (inbound, expelled) = (Arc::new(inbound), Some(expelled));
                    let socket = Socket { io, inbound, expelled, peeked: None };
                    hand_on(socket, accepted, framed).await;
                }
                Err(error) => tracing::debug!("a TLS handshake failed: {error}"),
            }
        });
    }
}

/// On a port that takes frames, the first byte decides who serves the connection.
async fn hand_on(
    mut socket: Socket,
    accepted: mpsc::Sender<io::Result<Socket>>,
    framed: Option<mpsc::Sender<Socket>>,
) {
    if let Some(framed) = framed {
        let first =
            tokio::select! { first = socket.read_u8() => first, () = accepted.closed() => return };
        let Ok(first) = first else { return };
        socket.peeked = Some(first);
        if first == PREFACE[0] {
            let _ = framed.send(socket).await;
            return;
        }
    }
    let _ = accepted.send(Ok(socket)).await;
}

fn keep_alive(tcp: &TcpStream) -> io::Result<()> {
    let socket = SockRef::from(tcp);
    // No probe goes out while a reply is unacknowledged, and by default that is resent for 15 minutes.
    #[cfg(target_os = "linux")]
    socket.set_tcp_user_timeout(Some(KEEPALIVE_IDLE + KEEPALIVE_INTERVAL * KEEPALIVE_PROBES))?;
    let probes = TcpKeepalive::new().with_time(KEEPALIVE_IDLE).with_interval(KEEPALIVE_INTERVAL);
    socket.set_tcp_keepalive(&probes.with_retries(KEEPALIVE_PROBES))
}

pub struct Socket {
    io: Box<dyn Io>,
    inbound: Arc<InboundConnection>,
    /// While the listener may close it.
    expelled: Option<oneshot::Receiver<()>>,
    /// The first byte, which the listener has read and the next read returns.
    peeked: Option<u8>,
}

impl Socket {
    pub fn inbound(&self) -> Arc<InboundConnection> {
        self.inbound.clone()
    }

    fn io(&mut self, context: &mut Context<'_>) -> io::Result<Pin<&mut dyn Io>> {
        if let Some(Poll::Ready(verdict)) =
            self.expelled.as_mut().map(|e| Pin::new(e).poll(context))
        {
            self.expelled = None;
            if verdict.is_ok() {
                self.io = Box::new(tokio::io::empty());
                return Err(io::ErrorKind::TimedOut.into());
            }
        }
        Ok(Pin::new(&mut *self.io))
    }
}

impl Connected for Socket {
    type ConnectInfo = Arc<InboundConnection>;

    fn connect_info(&self) -> Arc<InboundConnection> {
        self.inbound()
    }
}

type Polled<T> = Poll<io::Result<T>>;

impl AsyncRead for Socket {
    fn poll_read(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Polled<()> {
        if let Some(first) = self.peeked.take_if(|_| buffer.remaining() > 0) {
            buffer.put_slice(&[first]);
            return Poll::Ready(Ok(()));
        }
        self.io(context)?.poll_read(context, buffer)
    }
}

impl AsyncWrite for Socket {
    fn poll_write(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        data: &[u8],
    ) -> Polled<usize> {
        self.io(context)?.poll_write(context, data)
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        data: &[IoSlice<'_>],
    ) -> Polled<usize> {
        self.io(context)?.poll_write_vectored(context, data)
    }

    fn is_write_vectored(&self) -> bool {
        self.io.is_write_vectored()
    }

    fn poll_flush(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Polled<()> {
        self.io(context)?.poll_flush(context)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Polled<()> {
        self.io(context)?.poll_shutdown(context)
    }
}
