//! This node's subscribers, and the messages on their way to them.

use std::collections::BTreeSet;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use bytes::Bytes;
use foldhash::HashMap;
use ringkeep_node::wire::Publication;
use ringkeep_node::{Caller, Host};
use ringkeep_proto::v1::Level;
use tokio::sync::mpsc;

use crate::Shared;
use ringkeep_commands::glob::Glob;
use ringkeep_commands::reply::Reply;

/// A subscriber with more than this waiting for it is closed, as it is by Redis.
const MAX_QUEUED_BYTES: usize = 32 << 20;
/// What a subscription counts for in the budget, beyond its name.
const SUBSCRIPTION_BYTES: usize = 256;

#[derive(Clone, Copy, PartialEq)]
pub enum By {
    Channel,
    Pattern,
    /// A channel of `SPUBLISH`. Any node serves any, so these differ only in their names.
    Shard,
}

/// By name, and then by connection.
type Table = HashMap<Bytes, HashMap<u64, Arc<Inbox>>>;

#[derive(Default)]
pub struct Hub(Mutex<[Table; 3]>);

struct Inbox {
    caller: Mutex<Caller>,
    /// `None` ends the connection.
    sender: mpsc::UnboundedSender<Option<Reply>>,
    queued_bytes: AtomicUsize,
}

/// One connection's subscriptions, which end with this.
pub struct Subscriber {
    shared: Arc<Shared>,
    id: u64,
    inbox: Arc<Inbox>,
    messages: mpsc::UnboundedReceiver<Option<Reply>>,
    names: [BTreeSet<Bytes>; 3],
    held_bytes: usize,
}

impl Hub {
    fn tables(&self) -> MutexGuard<'_, [Table; 3]> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Visits each subscription to a channel, with its pattern if it has one.
    fn each(
        &self,
        channel: &Bytes,
        is_sharded: bool,
        mut visit: impl FnMut(Option<&Bytes>, &Inbox) -> bool,
    ) -> u64 {
        let [channels, patterns, sharded] = &*self.tables();
        let direct = if is_sharded { sharded } else { channels }.get(channel);
        let direct = direct.map(|inboxes| (None, inboxes));
        let patterns = patterns.iter().take_while(|_| !is_sharded);
        let matching = patterns.filter(|(pattern, _)| Glob(Bytes::clone(pattern)).matches(channel));
        let all =
            direct.into_iter().chain(matching.map(|(pattern, inboxes)| (Some(pattern), inboxes)));
        all.map(|(pattern, inboxes)| {
            inboxes.values().filter(|inbox| visit(pattern, inbox)).count() as u64
        })
        .sum()
    }

    pub fn deliver(&self, host: &Host, publication: &Publication) -> u64 {
        // Copied, so that a message which waits keeps no larger buffer alive.
        let [channel, payload] =
            [&publication.channel, &publication.payload].map(|b| Bytes::copy_from_slice(b));
        self.each(&channel, publication.is_sharded, |pattern, inbox| {
            let mut message = match pattern {
                None if publication.is_sharded => vec!["smessage".into()],
                None => vec!["message".into()],
                Some(pattern) => vec!["pmessage".into(), pattern.clone().into()],
            };
            message.extend([channel.clone().into(), payload.clone().into()]);
            host.permit(&inbox.caller(), Level::Read, &publication.namespace).is_ok()
                && inbox.send(Reply::Push(message))
        })
    }

    pub fn receivers(&self, channel: &Bytes, is_sharded: bool) -> u64 {
        self.each(channel, is_sharded, |_, _| true)
    }

    /// Those that have subscribers, and match.
    pub fn names(&self, by: By, pattern: &Glob) -> Vec<Bytes> {
        self.tables()[by as usize].keys().filter(|name| pattern.matches(name)).cloned().collect()
    }

    pub fn subscribers(&self, by: By, name: &Bytes) -> usize {
        self.tables()[by as usize].get(name).map_or(0, HashMap::len)
    }
}

impl Inbox {
    fn caller(&self) -> MutexGuard<'_, Caller> {
        self.caller.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn send(&self, message: Reply) -> bool {
        if self.queued_bytes.load(Relaxed) > MAX_QUEUED_BYTES {
            return false;
        }
        let bytes = message.size();
        let fits = self.queued_bytes.fetch_add(bytes, Relaxed) + bytes <= MAX_QUEUED_BYTES;
        self.sender.send(fits.then_some(message)).is_ok() && fits
    }
}

impl Subscriber {
    pub fn new(shared: Arc<Shared>, id: u64, caller: Caller) -> Self {
        let (sender, messages) = mpsc::unbounded_channel();
        let inbox = Arc::new(Inbox { caller: caller.into(), sender, queued_bytes: 0.into() });
        Self { shared, id, inbox, messages, names: Default::default(), held_bytes: 0 }
    }

    /// The same user has logged in again, perhaps with a new password.
    pub fn renew(&self, caller: Caller) {
        *self.inbox.caller() = caller;
    }

    pub fn count(&self) -> usize {
        self.names.iter().map(BTreeSet::len).sum()
    }

    /// As a confirmation gives it, which counts sharded channels apart.
    pub fn count_like(&self, by: By) -> usize {
        let sharded = self.names[By::Shard as usize].len();
        if by == By::Shard { sharded } else { self.count() - sharded }
    }

    pub fn held_bytes(&self) -> usize {
        self.held_bytes
    }

    pub fn names(&self, by: By) -> Vec<Bytes> {
        self.names[by as usize].iter().cloned().collect()
    }

    pub fn add(&mut self, by: By, name: &[u8]) {
        let name = Bytes::copy_from_slice(name);
        if self.names[by as usize].insert(name.clone()) {
            self.held_bytes += SUBSCRIPTION_BYTES + name.len();
            self.shared.hub.tables()[by as usize]
                .entry(name)
                .or_default()
                .insert(self.id, self.inbox.clone());
        }
    }

    pub fn remove(&mut self, by: By, name: &Bytes) {
        let table = &mut self.shared.hub.tables()[by as usize];
        if let Some(inboxes) = table.get_mut(name).filter(|_| self.names[by as usize].remove(name))
        {
            self.held_bytes -= SUBSCRIPTION_BYTES + name.len();
            inboxes.remove(&self.id);
            if inboxes.is_empty() {
                table.remove(name);
            }
        }
    }

    /// The messages that have come, which must not follow the reply to an unsubscribe.
    pub fn take_messages(&mut self) -> Vec<Reply> {
        std::iter::from_fn(|| self.messages.try_recv().ok().and_then(|next| self.taken(next)))
            .collect()
    }

    pub async fn next_message(&mut self) -> Option<Reply> {
        let next = self.messages.recv().await?;
        self.taken(next)
    }

    fn taken(&self, next: Option<Reply>) -> Option<Reply> {
        match &next {
            Some(message) => _ = self.inbox.queued_bytes.fetch_sub(message.size(), Relaxed),
            // It stays closed.
            None => _ = self.inbox.sender.send(None),
        }
        next
    }
}

impl Drop for Subscriber {
    fn drop(&mut self) {
        for by in [By::Channel, By::Pattern, By::Shard] {
            self.names(by).iter().for_each(|name| self.remove(by, name));
        }
    }
}
