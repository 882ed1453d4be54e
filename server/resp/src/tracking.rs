//! `CLIENT TRACKING`: who may have cached which keys, and the invalidations for them.
//!
//! A key is noted before it is read, and a connection sends no message between that and the reply. So
//! an invalidation that forgets a key reaches its client after the value that it is about.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Bound;
use std::sync::{Arc, Mutex};

use bytes::Bytes;
use foldhash::HashMap;
use ringkeep_commands::draft::{Key, Namespace};
use ringkeep_commands::reply::Reply;
use ringkeep_commands::table::Run;
use ringkeep_node::Host;
use ringkeep_proto::limits::MAX_KEY_BYTES;
use ringkeep_proto::v1::{ChangeKind, Level, ShardChange};

use crate::call::{Answer, Call, namespace_named};
use crate::changes::{Interest, Purpose};
use crate::clients::Client;
use crate::{Shared, lock};

const CHANNEL: &str = "__redis__:invalidate";
/// Past this, keys are invalidated to make room.
const MAX_TABLE_BYTES: usize = 64 << 20;
const KEY_OVERHEAD_BYTES: usize = 96;

#[derive(Default)]
pub struct Tracking(Mutex<Table>);

#[derive(Default)]
struct Table {
    /// Who has read each key, in order. Those whose connections have ended go with the key.
    readers: BTreeMap<Key, Vec<u64>>,
    bytes: usize,
    recipients: HashMap<u64, Recipient>,
    /// The namespaces and prefixes of those in broadcast mode.
    broadcasts: BTreeMap<u64, (BTreeSet<Namespace>, Vec<Bytes>)>,
}

struct Recipient {
    client: Arc<Client>,
    redirect: Option<Arc<Client>>,
}

/// Keys for each connection, or `None` for a flush.
type Stale = BTreeMap<u64, Option<Vec<Bytes>>>;

#[derive(Clone, Default)]
pub struct Options {
    pub redirect: Option<Arc<Client>>,
    /// In broadcast mode.
    pub prefixes: Option<Vec<Bytes>>,
    /// `Some(true)` for `OPTIN`, and `Some(false)` for `OPTOUT`.
    pub opts_in: Option<bool>,
    pub has_no_loop: bool,
}

/// One connection's tracking, which ends with this.
pub struct Tracker {
    shared: Arc<Shared>,
    id: u64,
    pub options: Options,
    interest: Interest,
    /// Whether `CLIENT CACHING` holds for the next command, and for the one or the `MULTI` under way.
    pub has_opted: [bool; 2],
    /// By commands that have not been answered.
    written: Vec<Key>,
}

fn bytes_of(key: &Key, readers: usize) -> usize {
    KEY_OVERHEAD_BYTES + key.name.len() + readers * size_of::<u64>()
}

fn add(stale: &mut Stale, id: u64, name: &Bytes) {
    // Copied, so that a message which waits keeps no larger buffer alive.
    let keys = stale.entry(id).or_insert(Some(Vec::new()));
    keys.iter_mut().for_each(|keys| keys.push(Bytes::copy_from_slice(name)));
}

impl Tracking {
    /// How many keys there are, and how many readers of them.
    pub fn size(&self) -> (usize, usize) {
        let table = lock(&self.0);
        (table.readers.len(), table.readers.values().map(Vec::len).sum())
    }

    pub fn flush_all(&self) {
        let mut table = lock(&self.0);
        let readers = std::mem::take(&mut table.readers).into_values().flatten();
        let stale = readers.chain(table.broadcasts.keys().copied()).map(|id| (id, None)).collect();
        table.bytes = 0;
        table.send(stale);
    }

    pub fn take_changes(&self, host: &Host, changes: &[ShardChange]) {
        let (mut table, mut stale) = (lock(&self.0), Stale::new());
        if table.recipients.is_empty() {
            return;
        }
        for run in changes.chunk_by(|a, b| a.namespace == b.namespace) {
            let Ok(namespace) = namespace_named(run[0].namespace.as_bytes()) else { continue };
            let changes = || run.iter().filter_map(|one| one.change.as_ref());
            let is_bulk =
                |kind| matches!(kind, ChangeKind::DeletePrefix | ChangeKind::InvalidateTag);
            for change in changes() {
                let key = Key { namespace: namespace.clone(), name: change.key.clone() };
                match is_bulk(change.kind()) {
                    true => table.forget_prefix(&key, &mut stale),
                    false => table.forget(&key, &mut stale),
                }
            }
            let broadcasts = table.broadcasts.iter();
            for (&id, (_, prefixes)) in broadcasts.filter(|(_, (own, _))| own.contains(&namespace))
            {
                // One that has lost its right learns of no key.
                let may_read = || table.recipients[&id].client.may(host, Level::Read, &namespace);
                let mut is_told = None;
                for change in changes() {
                    if is_bulk(change.kind()) {
                        stale.insert(id, None);
                    } else if prefixes.iter().any(|prefix| change.key.starts_with(prefix)) {
                        match *is_told.get_or_insert_with(may_read) {
                            true => add(&mut stale, id, &change.key),
                            false => _ = stale.insert(id, None),
                        }
                    }
                }
            }
        }
        table.send(stale);
    }
}

impl Table {
    fn note(&mut self, id: u64, key: Key) {
        let key = Key { name: Bytes::copy_from_slice(&key.name), ..key };
        let new_bytes = bytes_of(&key, 0);
        let readers = self.readers.entry(key).or_default();
        if let Err(at) = readers.binary_search(&id) {
            self.bytes += size_of::<u64>() + if readers.is_empty() { new_bytes } else { 0 };
            readers.insert(at, id);
        }
    }

    fn make_room(&mut self) {
        let mut stale = Stale::new();
        while self.bytes > MAX_TABLE_BYTES
            && let Some(key) = self.readers.keys().next().cloned()
        {
            self.forget(&key, &mut stale);
        }
        self.send(stale);
    }

    fn forget(&mut self, key: &Key, stale: &mut Stale) {
        if let Some(readers) = self.readers.remove(key) {
            self.bytes -= bytes_of(key, readers.len());
            readers.into_iter().for_each(|id| add(stale, id, &key.name));
        }
    }

    fn forget_prefix(&mut self, prefix: &Key, stale: &mut Stale) {
        let later = self.readers.range((Bound::Included(prefix), Bound::Unbounded));
        let is_under =
            |key: &&Key| key.namespace == prefix.namespace && key.name.starts_with(&prefix.name);
        let mut own = Stale::new();
        for key in Vec::from_iter(later.map(|(key, _)| key).take_while(is_under).cloned()) {
            self.forget(&key, if prefix.name.is_empty() { &mut own } else { stale });
        }
        stale.extend(own.into_keys().map(|id| (id, None)));
    }

    /// Returns whether the connection had read the key.
    fn forget_reader(&mut self, id: u64, key: &Key) -> bool {
        let Some(readers) = self.readers.get_mut(key) else { return false };
        let Ok(at) = readers.binary_search(&id) else { return false };
        readers.remove(at);
        self.bytes -= size_of::<u64>();
        if readers.is_empty() {
            self.forget(key, &mut Stale::new());
        }
        true
    }

    fn send(&self, stale: Stale) {
        for (id, keys) in stale {
            let keys = keys.map_or(Reply::Nil, Reply::bulks);
            self.recipients.get(&id).into_iter().for_each(|own| own.send(keys.clone()));
        }
    }
}

impl Recipient {
    fn send(&self, keys: Reply) {
        let to = self.redirect.as_ref().unwrap_or(&self.client);
        let (is_resp3, is_subscribed) = {
            let state = to.state();
            (state.is_resp3, state.subscriptions != [0; 3])
        };
        let is_sent = match is_resp3 {
            true => to.send(Reply::Push(vec!["invalidate".into(), keys])),
            false => {
                is_subscribed && to.send(Reply::Push(vec!["message".into(), CHANNEL.into(), keys]))
            }
        };
        if !is_sent && self.redirect.is_some() {
            let is_resp3 = self.client.state().is_resp3;
            match is_resp3 {
                true => {
                    self.client
                        .send(Reply::Push(vec!["tracking-redir-broken".into(), to.id.into()]));
                }
                false => self.client.close(),
            }
        }
    }
}

impl Tracker {
    /// Returns once every later change of the namespace will be seen.
    pub async fn start(call: &Call, client: &Arc<Client>) -> Answer<Self> {
        let shared = call.origin.shared.clone();
        let mut interest = Interest::new(shared.clone(), Purpose::Tracking, client);
        interest.add(&call.namespace)?;
        shared.changes.until_placed().await;
        let (options, has_opted, written) = Default::default();
        Ok(Self { shared, id: client.id, options, interest, has_opted, written })
    }

    pub fn set_options(
        &mut self,
        call: &Call,
        client: &Arc<Client>,
        options: Options,
    ) -> Answer<()> {
        // A connection may only listen, for others that read any database.
        let mut wanted = Vec::new();
        if options.prefixes.is_some() {
            wanted.extend(call.origin.readable_databases());
        }
        wanted.push(call.namespace.clone());
        wanted.iter().try_for_each(|namespace| self.interest.add(namespace).map(drop))?;
        let mut table = lock(&self.shared.tracking.0);
        let recipient = Recipient { client: client.clone(), redirect: options.redirect.clone() };
        table.recipients.insert(self.id, recipient);
        if let Some(prefixes) = &options.prefixes {
            let (namespaces, own) = table.broadcasts.entry(self.id).or_default();
            namespaces.extend(wanted);
            own.clone_from(prefixes);
        }
        self.options = options;
        Ok(())
    }

    /// Comes before a command runs. It fails if the command's namespace cannot be followed.
    pub fn before(&mut self, call: &ringkeep_commands::call::Call) -> Answer<()> {
        let command = call.command;
        let is_new = command.level > Level::None && self.interest.add(&call.namespace)?;
        let keys = || {
            let all = command.keys(&call.args).map(|at| call.key(at));
            all.filter(|key| key.name.len() <= MAX_KEY_BYTES)
        };
        let mut table = lock(&self.shared.tracking.0);
        let reads = command.level == Level::Read || matches!(command.run, Run::Script(_));
        let is_wanted = self.options.opts_in.is_none_or(|opts_in| opts_in == self.has_opted[1]);
        match table.broadcasts.get_mut(&self.id) {
            Some((namespaces, _)) => namespaces.extend(is_new.then(|| call.namespace.clone())),
            None if reads && is_wanted => keys().for_each(|key| table.note(self.id, key)),
            None => {}
        }
        table.make_room();
        // A client reads its own writes, so their invalidations must come with their replies. A
        // blocking read lets messages pass while it waits, so its reply must not be kept.
        let writes = command.level == Level::Write && !self.options.has_no_loop;
        self.written.extend(keys().filter(|_| writes || command.blocks.is_some()));
        Ok(())
    }

    /// Comes once all commands so far are answered.
    pub fn after(&mut self) {
        let (mut table, mut stale) = (lock(&self.shared.tracking.0), Stale::new());
        for key in self.written.drain(..) {
            let is_cached = match &self.options.prefixes {
                Some(prefixes) => prefixes.iter().any(|prefix| key.name.starts_with(prefix)),
                None => table.forget_reader(self.id, &key),
            };
            if is_cached {
                add(&mut stale, self.id, &key.name);
            }
        }
        table.send(stale);
    }
}

impl Drop for Tracker {
    fn drop(&mut self) {
        let mut table = lock(&self.shared.tracking.0);
        table.recipients.remove(&self.id);
        table.broadcasts.remove(&self.id);
        if table.recipients.is_empty() {
            *table = Table::default();
        }
    }
}
