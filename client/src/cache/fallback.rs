//! Reads that the cluster cannot coordinate: noticing that a shard is unreachable, and sparing the
//! database meanwhile.

use std::collections::HashMap;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, Weak};
use std::time::Duration;

use bytes::Bytes;
use ringkeep_proto::v1::{self, CacheEntry, Error, ErrorCode, Operation, Outcome, operation::Kind};
use tokio::sync::Semaphore;
use tokio::time::Instant;

use super::codec::{Codec, decode};
use super::read::CacheRead;
use super::{Cache, Shared};

/// A node holds a waiting lookup for half a second.
const WAIT_ALLOWANCE: Duration = Duration::from_millis(600);
/// While one shard is unreachable, the others get this much less time to show that they are not.
const SUSPICION: u32 = 8;
const PROBE_PAUSE: Duration = Duration::from_millis(100);

tokio::task_local! {
    /// A loader may read through the cache itself, and must not wait for the room that it has.
    static IS_ADMITTED: ();
}

/// The last load of a key that no ticket covered, and when it began.
type Flight = tokio::sync::Mutex<Option<(Instant, CacheEntry)>>;

pub struct Fallback {
    /// By shard.
    is_down: Box<[AtomicBool]>,
    down: AtomicUsize,
    loads: Semaphore,
    flights: Mutex<HashMap<Bytes, Arc<Flight>>>,
}

/// One caller's part in a flight. The last to leave removes it.
struct FlightMember<'a> {
    fallback: &'a Fallback,
    key: &'a Bytes,
    flight: Option<Arc<Flight>>,
}

impl Drop for FlightMember<'_> {
    fn drop(&mut self) {
        let mut flights = self.fallback.flights();
        self.flight = None;
        if flights.get(self.key).is_some_and(|flight| Arc::strong_count(flight) == 1) {
            flights.remove(self.key);
        }
    }
}

impl Fallback {
    pub fn new(shards: u32, max_loads: u32) -> Self {
        Self {
            is_down: (0..shards).map(|_| AtomicBool::new(false)).collect(),
            down: AtomicUsize::new(0),
            loads: Semaphore::new((max_loads as usize).min(Semaphore::MAX_PERMITS)),
            flights: Mutex::default(),
        }
    }

    fn flights(&self) -> MutexGuard<'_, HashMap<Bytes, Arc<Flight>>> {
        self.flights.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Runs `load`; in an outage, once there is room for it.
    pub async fn capped<F: Future>(&self, is_outage: bool, load: F) -> F::Output {
        if !is_outage || IS_ADMITTED.try_with(|()| ()).is_ok() {
            return load.await;
        }
        let _room = self.loads.acquire().await;
        IS_ADMITTED.scope((), load).await
    }
}

impl<C: Send + Sync + 'static> Cache<C> {
    /// A call on the read path, which gives up soon, or at once if its shard is known to be down.
    pub(super) async fn call<R: TryFrom<Outcome, Error = Error>>(
        &self,
        operation: Operation,
    ) -> Result<R, Error> {
        let Shared { client, fallback, cluster_timeout, .. } = &*self.shared;
        let shard = client.wire.shard_of(&operation)?;
        if fallback.is_down[shard as usize].load(Relaxed) {
            let message = format!("shard {shard} is unreachable; see `ringkeep cluster status`");
            return Err(Error::new(ErrorCode::Unavailable, message));
        }
        // A hurried caller keeps half of its time for the loader, and proves no outage.
        let is_hurried = self.options.timeout / 2 < *cluster_timeout;
        let patience = if is_hurried { self.options.timeout / 2 } else { *cluster_timeout };
        let timeout = match &operation.kind {
            Some(Kind::Lookup(lookup)) if lookup.wait_while_loading != 0 => {
                cluster_timeout.saturating_add(WAIT_ALLOWANCE)
            }
            Some(Kind::Lookup(_)) if fallback.down.load(Relaxed) > 0 => {
                patience.min(*cluster_timeout / SUSPICION)
            }
            _ => patience,
        };
        let result = client.wire.with_timeout(timeout).call_shard(shard, operation).await;
        if let Err::<R, Error>(error) = &result
            && !error.code().is_final()
            && !is_hurried
            && !fallback.is_down[shard as usize].swap(true, Relaxed)
        {
            tracing::warn!(
                shard,
                "cache reads go to their loaders until the shard answers: {error}"
            );
            fallback.down.fetch_add(1, Relaxed);
            tokio::spawn(await_return(Arc::downgrade(&self.shared), shard));
        }
        result
    }

    /// Shares one load among the callers in this process whose calls began before it did.
    pub(super) async fn load_unstored<T, E>(
        &self,
        cache_read: &CacheRead,
        is_outage: bool,
        load: impl Future<Output = Result<Option<T>, E>>,
    ) -> Result<Option<T>, E>
    where
        C: Codec<T>,
    {
        let (fallback, key) = (&self.shared.fallback, &cache_read.key);
        // The key's flight may be waiting for this loader's room.
        if IS_ADMITTED.try_with(|()| ()).is_ok() {
            return load.await;
        }
        let mut member = FlightMember { fallback, key, flight: None };
        let flight =
            member.flight.insert(fallback.flights().entry(key.clone()).or_default().clone());
        let mut last = flight.lock().await;
        if let Some((began, entry)) = &*last
            && *began >= cache_read.began
            && (cache_read.may_be_absent || !entry.not_found)
            && let Ok(found) = decode(&*self.codec, entry)
        {
            self.shared.counters.waits.add();
            return Ok(found);
        }
        let timed = async { Ok((Instant::now(), load.await?)) };
        let (began, loaded) = fallback.capped(is_outage, timed).await?;
        let value = loaded
            .as_ref()
            .map_or(Some(Bytes::new()), |value| self.codec.encode_for_reading(value).ok());
        *last = value.map(|value| {
            (began, CacheEntry { value, not_found: loaded.is_none(), ..Default::default() })
        });
        Ok(loaded)
    }
}

async fn await_return(shared: Weak<Shared>, shard: u32) {
    while let Some(shared) = shared.upgrade() {
        let probe = v1::ReadChangesRequest::default().into();
        let client = shared.client.with_timeout(shared.cluster_timeout);
        if client.wire.call_shard::<v1::ReadChangesResponse>(shard, probe).await.is_ok() {
            tracing::info!(shard, "cache reads use the shard again");
            shared.fallback.down.fetch_sub(1, Relaxed);
            return shared.fallback.is_down[shard as usize].store(false, Relaxed);
        }
        tokio::time::sleep(PROBE_PAUSE).await;
    }
}
