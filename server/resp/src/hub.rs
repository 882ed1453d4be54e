//! This node's subscribers.

use std::collections::BTreeSet;
use std::sync::{Arc, Mutex, MutexGuard};

use bytes::Bytes;
use foldhash::HashMap;
use ringkeep_commands::glob::Glob;
use ringkeep_commands::reply::Reply;
use ringkeep_node::Host;
use ringkeep_node::wire::Publication;
use ringkeep_proto::v1::Level;

use crate::changes::Interest;
use crate::clients::Client;
use crate::{Shared, lock};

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
type Table = HashMap<Bytes, HashMap<u64, Arc<Client>>>;

#[derive(Default)]
pub struct Hub(Mutex<[Table; 3]>);

/// One connection's subscriptions, which end with this.
pub struct Subscriber {
    shared: Arc<Shared>,
    pub client: Arc<Client>,
    names: [BTreeSet<Bytes>; 3],
    held_bytes: usize,
    /// Once it has subscribed to what may be keyspace notifications.
    pub interest: Option<Interest>,
}

impl Hub {
    fn tables(&self) -> MutexGuard<'_, [Table; 3]> {
        lock(&self.0)
    }

    /// Visits each subscription to a channel, with its pattern if it has one.
    fn each(
        &self,
        channel: &Bytes,
        is_sharded: bool,
        mut visit: impl FnMut(Option<&Bytes>, &Client) -> bool,
    ) -> u64 {
        let [channels, patterns, sharded] = &*self.tables();
        let direct = if is_sharded { sharded } else { channels }.get(channel);
        let direct = direct.map(|clients| (None, clients));
        let patterns = patterns.iter().take_while(|_| !is_sharded);
        let matching = patterns.filter(|(pattern, _)| Glob(Bytes::clone(pattern)).matches(channel));
        let all =
            direct.into_iter().chain(matching.map(|(pattern, clients)| (Some(pattern), clients)));
        all.map(|(pattern, clients)| {
            clients.values().filter(|client| visit(pattern, client)).count() as u64
        })
        .sum()
    }

    pub fn deliver(&self, host: &Host, publication: &Publication) -> u64 {
        let Publication { namespace, channel, payload, is_sharded } = publication;
        self.send((channel, payload), *is_sharded, |client| {
            client.may(host, Level::Read, namespace)
        })
    }

    /// Sends a message to those of this node's subscribers that it `is_for`.
    pub fn send(
        &self,
        (channel, payload): (&Bytes, &Bytes),
        is_sharded: bool,
        is_for: impl Fn(&Client) -> bool,
    ) -> u64 {
        let mut copies = None;
        self.each(channel, is_sharded, |pattern, client| {
            let mut message = match pattern {
                None if is_sharded => vec!["smessage".into()],
                None => vec!["message".into()],
                Some(pattern) => vec!["pmessage".into(), pattern.clone().into()],
            };
            // So that a message which waits keeps no larger buffer alive.
            let copy = || [channel, payload].map(|bytes| Bytes::copy_from_slice(bytes));
            message.extend(copies.get_or_insert_with(copy).clone().map(Reply::from));
            is_for(client) && client.send(Reply::Push(message))
        })
    }

    pub fn receivers(&self, channel: &Bytes, is_sharded: bool) -> u64 {
        self.each(channel, is_sharded, |_, _| true)
    }

    /// Those that have subscribers, and match.
    pub fn names(&self, by: By, pattern: &Glob) -> Vec<Bytes> {
        self.tables()[by as usize].keys().filter(|name| pattern.matches(name)).cloned().collect()
    }

    /// Of the names that have subscribers, for each [`By`].
    pub fn counts(&self) -> [usize; 3] {
        self.tables().each_ref().map(Table::len)
    }

    pub fn subscribers(&self, by: By, name: &Bytes) -> usize {
        self.tables()[by as usize].get(name).map_or(0, HashMap::len)
    }
}

impl Subscriber {
    pub fn new(shared: Arc<Shared>, client: Arc<Client>) -> Self {
        Self { shared, client, names: Default::default(), held_bytes: 0, interest: None }
    }

    pub fn counts(&self) -> [usize; 3] {
        self.names.each_ref().map(BTreeSet::len)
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
                .insert(self.client.id, self.client.clone());
        }
    }

    pub fn remove(&mut self, by: By, name: &Bytes) {
        let table = &mut self.shared.hub.tables()[by as usize];
        if let Some(clients) = table.get_mut(name).filter(|_| self.names[by as usize].remove(name))
        {
            self.held_bytes -= SUBSCRIPTION_BYTES + name.len();
            clients.remove(&self.client.id);
            if clients.is_empty() {
                table.remove(name);
            }
        }
        self.interest.take_if(|_| self.names.iter().all(BTreeSet::is_empty));
    }
}

impl Drop for Subscriber {
    fn drop(&mut self) {
        for by in [By::Channel, By::Pattern, By::Shard] {
            self.names(by).iter().for_each(|name| self.remove(by, name));
        }
    }
}
