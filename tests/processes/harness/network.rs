//! A TCP proxy in front of each node, which treats a connection by who opened it.
//!
//! A node sends only on connections that it opened, so cutting one link is a one-way partition. A
//! cut link is a black hole: nothing is reset, and what was sent arrives late if it heals in time.

use std::collections::HashMap;
use std::io;
use std::net::SocketAddr;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::tcp::{ReadHalf, WriteHalf};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::watch;
use tokio::time::{Instant, sleep_until};

use super::socket_owner::Socket;

/// Connections take turns on a slow link in pieces of this size.
const PIECE_BYTES: usize = 32 << 10;
/// How much idle time a slow link may make up for, since timers are coarse.
const MAX_CREDIT: Duration = Duration::from_millis(10);

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Source {
    Node(usize),
    /// The test itself, and the commands that it runs.
    Clients,
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum Link {
    #[default]
    Open,
    Cut,
    /// Requests pass, and their replies wait.
    RepliesHeld,
    /// All of the link's connections share this rate toward the node.
    Slow {
        bytes_per_s: u64,
    },
}

#[derive(Default)]
struct Wire {
    link: watch::Sender<Link>,
    busy_until: Mutex<Option<Instant>>,
    delivered_bytes: AtomicU64,
    held_replies: AtomicU64,
}

#[derive(Default)]
pub struct Network {
    wires: Mutex<HashMap<(Source, usize), Arc<Wire>>>,
    /// By node. Held across a spawn, so that no node connects before it is known.
    pub(super) pids: Mutex<HashMap<usize, u32>>,
}

impl Network {
    pub fn set(&self, from: Source, to: usize, link: Link) {
        self.wire(from, to).link.send_replace(link);
    }

    pub fn set_between(&self, a: usize, b: usize, link: Link) {
        self.set(Source::Node(a), b, link);
        self.set(Source::Node(b), a, link);
    }

    pub fn heal(&self) {
        for wire in self.wires.lock().unwrap().values() {
            wire.link.send_replace(Link::Open);
        }
    }

    pub fn delivered_bytes(&self, from: Source, to: usize) -> u64 {
        self.wire(from, to).delivered_bytes.load(Relaxed)
    }

    /// How often a reply of node `to` has had to wait.
    pub fn held_replies(&self, from: Source, to: usize) -> u64 {
        self.wire(from, to).held_replies.load(Relaxed)
    }

    fn wire(&self, from: Source, to: usize) -> Arc<Wire> {
        self.wires.lock().unwrap().entry((from, to)).or_default().clone()
    }

    /// Starts a proxy for node `to`, which lasts as long as the runtime, and returns its address.
    pub(super) async fn proxy(self: &Arc<Self>, to: usize, behind: SocketAddr) -> SocketAddr {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let (address, network) = (listener.local_addr().unwrap(), self.clone());
        tokio::spawn(async move {
            loop {
                if let Ok((caller, _)) = listener.accept().await {
                    tokio::spawn(network.clone().relay(caller, to, behind));
                }
            }
        });
        address
    }

    async fn relay(
        self: Arc<Self>,
        mut caller: TcpStream,
        to: usize,
        behind: SocketAddr,
    ) -> io::Result<()> {
        let mut node = TcpStream::connect(behind).await?;
        let ports = (caller.peer_addr()?.port(), caller.local_addr()?.port());
        let network = self.clone();
        let from = tokio::task::spawn_blocking(move || network.source(ports)).await?;
        let wire = self.wire(from.ok_or(io::ErrorKind::NotConnected)?, to);
        caller.set_nodelay(true)?;
        node.set_nodelay(true)?;
        let ((requests, to_caller), (replies, to_node)) = (caller.split(), node.split());
        tokio::select! {
            ended = wire.carry_requests(requests, to_node) => ended,
            ended = wire.carry_replies(replies, to_caller) => ended,
        }
    }

    fn source(&self, (from_port, to_port): (u16, u16)) -> Option<Source> {
        let socket = Socket::find(from_port, to_port)?;
        let pids = self.pids.lock().unwrap().clone();
        let owner = pids.into_iter().find(|&(_, pid)| socket.is_held_by(pid));
        Some(owner.map_or(Source::Clients, |(node, _)| Source::Node(node)))
    }
}

impl Wire {
    async fn carry_requests(
        &self,
        mut from: ReadHalf<'_>,
        mut to: WriteHalf<'_>,
    ) -> io::Result<()> {
        let (mut piece, mut link) = (vec![0; PIECE_BYTES], self.link.subscribe());
        loop {
            let read = from.read(&mut piece).await;
            let passable = *link.wait_for(|link| *link != Link::Cut).await.unwrap();
            let bytes @ 1.. = read? else { return Ok(()) };
            if let Link::Slow { bytes_per_s } = passable {
                let takes = Duration::from_secs_f64(bytes as f64 / bytes_per_s as f64);
                sleep_until(self.take_turn(takes)).await;
            }
            to.write_all(&piece[..bytes]).await?;
            self.delivered_bytes.fetch_add(bytes as u64, Relaxed);
        }
    }

    async fn carry_replies(&self, mut from: ReadHalf<'_>, mut to: WriteHalf<'_>) -> io::Result<()> {
        let (mut piece, mut link) = (vec![0; PIECE_BYTES], self.link.subscribe());
        loop {
            let read = from.read(&mut piece).await;
            if *link.borrow() == Link::RepliesHeld {
                self.held_replies.fetch_add(1, Relaxed);
            }
            link.wait_for(|link| !matches!(link, Link::Cut | Link::RepliesHeld)).await.unwrap();
            let bytes @ 1.. = read? else { return Ok(()) };
            to.write_all(&piece[..bytes]).await?;
        }
    }

    /// Books the link for `takes`, and returns when that ends.
    fn take_turn(&self, takes: Duration) -> Instant {
        let mut busy_until = self.busy_until.lock().unwrap();
        let earliest = Instant::now() - MAX_CREDIT;
        let starts = busy_until.map_or(earliest, |busy| busy.max(earliest));
        *busy_until.insert(starts + takes)
    }
}
