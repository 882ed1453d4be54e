//! The cache within the process, and the task that tells it of each shard's changes.

mod copies;

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use bytes::Bytes;
use ringkeep_proto::v1::{self, CacheEntry, invalidate_request::Target};
use ringkeep_routing::clock::monotonic;
use ringkeep_routing::keeper::RETRY_PAUSE;
use ringkeep_routing::watch::polls::POLL_TIMEOUT;
use tokio::task::JoinSet;

use self::copies::{Copies, Stamp};
use crate::Client;

pub struct NearCache {
    copies: Arc<Mutex<Copies>>,
    /// Dropping it stops them.
    _followers: JoinSet<()>,
}

fn lock(copies: &Mutex<Copies>) -> MutexGuard<'_, Copies> {
    copies.lock().unwrap_or_else(PoisonError::into_inner)
}

impl NearCache {
    pub fn start(client: &Client, max_bytes: u64, max_staleness: Duration) -> Self {
        let copies =
            Arc::new(Mutex::new(Copies::new(client.wire.shard_count(), max_bytes, max_staleness)));
        let follow = |shard| follow(client.with_timeout(POLL_TIMEOUT), shard, copies.clone());
        Self { _followers: (0..client.wire.shard_count()).map(follow).collect(), copies }
    }

    pub fn get(&self, key: &[u8]) -> Option<CacheEntry> {
        lock(&self.copies).get(key, monotonic())
    }

    pub fn get_unconfirmed(&self, key: &[u8]) -> Option<CacheEntry> {
        lock(&self.copies).get_unconfirmed(key, monotonic()).map(|(entry, _)| entry)
    }

    pub fn stamp(&self, key: &[u8]) -> Stamp {
        lock(&self.copies).stamp(key, monotonic())
    }

    pub fn insert(&self, key: &Bytes, entry: &CacheEntry, stamp: Stamp) {
        lock(&self.copies).insert(key, entry, stamp);
    }

    pub fn forget(&self, target: &Target) {
        lock(&self.copies).forget(target);
    }
}

async fn follow(client: Client, shard: u32, copies: Arc<Mutex<Copies>>) {
    let filter = v1::Filter { namespace: client.wire_namespace(), key: Bytes::new(), prefix: true };
    while client.wire.is_running() {
        let (after_position, sent_at) = (lock(&copies).position(shard), monotonic());
        let request = v1::ReadChangesRequest {
            filters: vec![filter.clone()],
            after_position,
            for_near_cache: true,
        };
        match client.wire.call_shard(shard, request.into()).await {
            Ok(response) => lock(&copies).hear(shard, &response, sent_at),
            Err(_) => tokio::time::sleep(RETRY_PAUSE).await,
        }
    }
}
