//! This node's connections as others see them, and the messages on their way to each.

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::Instant;

use bytes::Bytes;
use ringkeep_commands::draft::Namespace;
use ringkeep_commands::reply::Reply;
use ringkeep_node::{Caller, Host};
use ringkeep_proto::v1::Level;
use tokio::sync::{mpsc, oneshot};

use crate::{Shared, lock};

/// A connection with more than this waiting for it is closed, as it is by Redis.
const MAX_QUEUED_BYTES: usize = 32 << 20;

pub struct Clients {
    all: Mutex<BTreeMap<u64, Arc<Client>>>,
    last_id: AtomicU64,
}

pub struct Client {
    pub id: u64,
    /// The client's, and this node's.
    pub addresses: Option<(SocketAddr, SocketAddr)>,
    pub opened_at: Instant,
    state: Mutex<State>,
    /// `None` ends the connection.
    sender: mpsc::UnboundedSender<Option<Reply>>,
    queued_bytes: AtomicUsize,
    is_closed: AtomicBool,
}

/// As of the connection's last command.
#[derive(Default)]
pub struct State {
    pub caller: Option<Caller>,
    pub user: String,
    pub home: Namespace,
    pub namespace: Namespace,
    pub name: Bytes,
    pub library: [Bytes; 2],
    pub is_resp3: bool,
    /// To channels, to patterns, and to sharded channels.
    pub subscriptions: [usize; 3],
    /// Commands queued, in `MULTI`.
    pub queued: Option<usize>,
    pub watched: usize,
    pub is_tracking: bool,
    pub is_monitor: bool,
    pub last_command: Option<(&'static str, Instant)>,
    /// While it is blocked. It takes whether to answer with an error.
    pub unblock: Option<oneshot::Sender<bool>>,
}

/// The connection's own end. The client is listed for as long as this lives.
pub struct Mailbox {
    shared: Arc<Shared>,
    pub client: Arc<Client>,
    messages: mpsc::UnboundedReceiver<Option<Reply>>,
}

impl Default for Clients {
    /// Ids begin at a random place, so that one from another node or an earlier run names no one here.
    /// They stay within JavaScript's integers.
    fn default() -> Self {
        Self { all: Mutex::default(), last_id: (fastrand::u64(..1 << 20) << 32).into() }
    }
}

impl Clients {
    pub fn get(&self, id: u64) -> Option<Arc<Client>> {
        lock(&self.all).get(&id).cloned()
    }

    pub fn all(&self) -> Vec<Arc<Client>> {
        lock(&self.all).values().cloned().collect()
    }
}

impl Client {
    pub fn state(&self) -> MutexGuard<'_, State> {
        lock(&self.state)
    }

    pub fn address(&self) -> String {
        self.addresses.map(|(own, _)| own.to_string()).unwrap_or_default()
    }

    /// Decides by its user's rights as they are now.
    pub fn may(&self, host: &Host, level: Level, namespace: &str) -> bool {
        self.state().caller.as_ref().is_some_and(|c| host.permit(c, level, namespace).is_ok())
    }

    pub fn queued_bytes(&self) -> usize {
        self.queued_bytes.load(Relaxed)
    }

    /// Returns false if the connection has ended, or is so far behind that it now ends.
    pub fn send(&self, message: Reply) -> bool {
        let bytes = message.size();
        if self.queued_bytes.fetch_add(bytes, Relaxed) + bytes > MAX_QUEUED_BYTES {
            self.close();
        }
        !self.is_closed() && self.sender.send(Some(message)).is_ok()
    }

    /// A command that runs may finish first, and a wait is cut short.
    pub fn close(&self) {
        if !self.is_closed.swap(true, Relaxed) {
            let _ = self.sender.send(None);
        }
    }

    pub fn is_closed(&self) -> bool {
        self.is_closed.load(Relaxed)
    }
}

impl Mailbox {
    pub fn open(shared: Arc<Shared>, addresses: Option<(SocketAddr, SocketAddr)>) -> Self {
        let (sender, messages) = mpsc::unbounded_channel();
        let client = Arc::new(Client {
            id: shared.clients.last_id.fetch_add(1, Relaxed) + 1,
            addresses,
            opened_at: Instant::now(),
            state: Mutex::default(),
            sender,
            queued_bytes: 0.into(),
            is_closed: false.into(),
        });
        lock(&shared.clients.all).insert(client.id, client.clone());
        Self { shared, client, messages }
    }

    /// Those that have come.
    pub fn take_messages(&mut self) -> Vec<Reply> {
        std::iter::from_fn(|| self.messages.try_recv().ok().and_then(|next| self.taken(next)))
            .collect()
    }

    /// `None` if the connection must end.
    pub async fn next_message(&mut self) -> Option<Reply> {
        let next = self.messages.recv().await?;
        self.taken(next)
    }

    fn taken(&self, next: Option<Reply>) -> Option<Reply> {
        match &next {
            Some(message) => _ = self.client.queued_bytes.fetch_sub(message.size(), Relaxed),
            // It stays closed.
            None => _ = self.client.sender.send(None),
        }
        next
    }
}

impl Drop for Mailbox {
    fn drop(&mut self) {
        self.client.close();
        lock(&self.shared.clients.all).remove(&self.client.id);
    }
}
