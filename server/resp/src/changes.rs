//! Follows the shards' changes, for [`tracking`](crate::tracking) and for
//! [`notifications`](crate::notifications). It runs only while a connection needs it.
//!
//! It holds a position on each shard, as a watch does, so a change of leader loses nothing. Whenever it
//! cannot vouch for a shard, it has tracking clients flush.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use futures_util::future::join_all;
use ringkeep_commands::draft::Namespace;
use ringkeep_proto::limits::MAX_FILTERS;
use ringkeep_proto::v1::{Filter, ReadChangesRequest, ReadChangesResponse};
use ringkeep_routing::WireClient;
use ringkeep_routing::commit::Shards;
use tokio::sync::watch;
use tokio::time::{sleep, timeout};

use crate::call::{Answer, error};
use crate::clients::Client;
use crate::{Shared, lock, notifications};

/// A leader answers a poll within half a second. This bounds how long a cached value can be stale.
const POLL_TIMEOUT: Duration = Duration::from_millis(1_500);
/// After a poll that brought changes, so that a busy shard's come many at a time.
const GATHER_FOR: Duration = Duration::from_millis(10);
const RETRY_PAUSE: Duration = Duration::from_millis(100);
/// For the first positions. Only a shard without a leader takes that long.
const START_TIMEOUT: Duration = Duration::from_secs(1);

#[derive(Default)]
pub struct Changes {
    interests: Mutex<Interests>,
    filters: watch::Sender<Vec<Filter>>,
    /// Of the shards, how many have a position, and how many there are.
    placed: watch::Sender<(u32, u32)>,
    /// Someone has stopped waiting for a shard's first position, and so may miss changes.
    has_hurried: AtomicBool,
}

#[derive(Default)]
struct Interests {
    /// How many connections want each namespace, for each [`Purpose`].
    counts: [BTreeMap<Namespace, usize>; 2],
    listeners: BTreeMap<u64, Arc<Client>>,
    /// Listeners count only while notifications are on.
    notifies: bool,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Purpose {
    Tracking,
    Notifications,
}

/// Keeps some namespaces followed for one connection.
pub struct Interest {
    shared: Arc<Shared>,
    purpose: Purpose,
    client_id: u64,
    namespaces: BTreeSet<Namespace>,
}

impl Changes {
    fn edit<T>(&self, edit: impl FnOnce(&mut Interests) -> T) -> T {
        let mut interests = lock(&self.interests);
        let result = edit(&mut interests);
        let [tracked, heard] = &interests.counts;
        let wanted = tracked.keys().chain(heard.keys().filter(|_| interests.notifies));
        let filter =
            |name: &Namespace| Filter { namespace: name.to_string(), prefix: true, key: "".into() };
        let new = Vec::from_iter(BTreeSet::from_iter(wanted).into_iter().map(filter));
        self.filters.send_if_modified(|old| std::mem::replace(old, new) != *old);
        result
    }

    pub fn set_notifies(&self, notifies: bool) {
        self.edit(|interests| interests.notifies = notifies);
    }

    /// The connections that may be subscribed to notifications.
    pub fn listeners(&self) -> Vec<Arc<Client>> {
        lock(&self.interests).listeners.values().cloned().collect()
    }

    /// Waits until every later change of the wanted namespaces will be seen, or gives up.
    pub async fn until_placed(&self) {
        self.until_placed_within(START_TIMEOUT).await;
    }

    pub async fn until_placed_within(&self, longest: Duration) {
        if !self.filters.borrow().is_empty() {
            let mut placed = self.placed.subscribe();
            let all = placed.wait_for(|&(placed, shards)| placed == shards && shards > 0);
            if timeout(longest, all).await.is_err() {
                self.has_hurried.store(true, Relaxed);
            }
        }
    }
}

impl Interest {
    pub fn new(shared: Arc<Shared>, purpose: Purpose, client: &Arc<Client>) -> Self {
        if purpose == Purpose::Notifications {
            lock(&shared.changes.interests).listeners.insert(client.id, client.clone());
        }
        Self { shared, purpose, client_id: client.id, namespaces: BTreeSet::new() }
    }

    /// Returns whether it is new.
    pub fn add(&mut self, namespace: &Namespace) -> Answer<bool> {
        if self.namespaces.contains(namespace) {
            return Ok(false);
        }
        self.shared.changes.edit(|Interests { counts, .. }| {
            let all: BTreeSet<_> = counts.iter().flat_map(BTreeMap::keys).collect();
            if all.len() >= MAX_FILTERS && !all.contains(namespace) {
                return Err(error("this node follows 256 namespaces, which is the limit"));
            }
            *counts[self.purpose as usize].entry(namespace.clone()).or_default() += 1;
            Ok(self.namespaces.insert(namespace.clone()))
        })
    }
}

impl Drop for Interest {
    fn drop(&mut self) {
        self.shared.changes.edit(|Interests { counts, listeners, .. }| {
            counts[self.purpose as usize].retain(|name, count| {
                *count -= usize::from(self.namespaces.contains(name));
                *count > 0
            });
            if self.purpose == Purpose::Notifications {
                listeners.remove(&self.client_id);
            }
        });
    }
}

/// It never ends.
pub async fn keep_following(shared: &Shared) {
    let mut filters = shared.changes.filters.subscribe();
    loop {
        let _ = filters.wait_for(|all| !all.is_empty()).await;
        let Ok(client) = shared.host.client().map(|own| own.with_timeout(POLL_TIMEOUT)) else {
            sleep(RETRY_PAUSE).await;
            continue;
        };
        shared.changes.placed.send_replace((0, client.count()));
        let all = join_all((0..client.count()).map(|shard| follow(shared, &client, shard)));
        tokio::select! { _ = all => {}, _ = filters.wait_for(Vec::is_empty) => {} }
        shared.changes.placed.send_replace((0, 0));
        shared.changes.has_hurried.store(false, Relaxed);
    }
}

async fn follow(shared: &Shared, client: &WireClient, shard: u32) {
    let (mut filters, mut after_position) = (shared.changes.filters.subscribe(), None);
    loop {
        let wanted = filters.borrow_and_update().clone();
        let request = ReadChangesRequest { filters: wanted, after_position, for_near_cache: true };
        let answer = tokio::select! {
            answer = client.call_shard::<ReadChangesResponse>(shard, request.into()) => answer,
            _ = filters.changed(), if after_position.is_some() => continue,
        };
        match (answer, after_position) {
            (Err(_), _) => {
                shared.tracking.flush_all();
                sleep(RETRY_PAUSE).await;
            }
            (Ok(response), None) => {
                shared.tracking.flush_all();
                after_position = Some(response.latest_position);
                if shared.changes.has_hurried.load(Relaxed) {
                    notifications::tell_of_gap(shared);
                }
                shared.changes.placed.send_modify(|(placed, _)| *placed += 1);
            }
            // It has passed over the changes of a namespace that is wanted by now.
            (Ok(_), _) if filters.has_changed().unwrap_or(false) => {}
            (Ok(response), Some(after))
                if response.position < response.dropped_position
                    || after > response.latest_position =>
            {
                shared.tracking.flush_all();
                notifications::tell_of_gap(shared);
                after_position = Some(response.latest_position);
            }
            (Ok(ReadChangesResponse { changes, position, latest_position, .. }), _) => {
                shared.tracking.take_changes(&shared.host, &changes);
                notifications::take_changes(shared, &changes);
                after_position = Some(position);
                if !changes.is_empty() && position == latest_position {
                    sleep(GATHER_FOR).await;
                }
            }
        }
    }
}
