//! Carries out a [`ReadProgress`] for one key: its calls, the near cache, the Bloom filter and the
//! counts.

use bytes::Bytes;
use ringkeep_proto::v1::{self, CacheEntry};
use ringkeep_routing::MAX_TIMEOUT;
use ringkeep_routing::cache_read::{ReadProgress, ReadStage};
use ringkeep_routing::clock::millis;
use tokio::time::{Instant, timeout_at};

use super::codec::{Codec, CodecError, decode};
use super::tickets::Ticket;
use super::{Cache, shown};
use crate::{Error, ErrorCode, Result};

pub struct CacheRead {
    pub key: Bytes,
    pub began: Instant,
    pub deadline: Instant,
    /// Whether "not found" is an answer.
    pub may_be_absent: bool,
    /// Set by a hit that should be loaded again, and that no one is loading.
    pub refresh_version: Option<u64>,
    progress: ReadProgress,
    /// Too old for a hit, but perhaps better than an error. With when it was read.
    stale: Option<(CacheEntry, Instant)>,
    /// The counts and the filter see a read once.
    is_counted: bool,
    is_filtered: bool,
    has_waited: bool,
    /// The last lookup found an entry, which a load would replace.
    has_old_entry: bool,
}

/// What is left for the caller to do.
pub enum Turn<T> {
    Found(Option<T>),
    Load(Ticket),
    LoadUnstored { is_outage: bool },
}

impl<C: Send + Sync + 'static> Cache<C> {
    pub(super) fn new_read(&self, key: Bytes, may_be_absent: bool) -> CacheRead {
        let began = Instant::now();
        CacheRead {
            key,
            began,
            deadline: began + self.options.timeout.min(MAX_TIMEOUT),
            may_be_absent,
            refresh_version: None,
            progress: ReadProgress::default(),
            stale: None,
            is_counted: false,
            is_filtered: false,
            has_waited: false,
            has_old_entry: false,
        }
    }

    /// Goes on until it is the caller's turn, or with `None` until a step that it `pauses` before.
    pub(super) async fn advance<T>(
        &self,
        cache_read: &mut CacheRead,
        pauses: fn(ReadStage) -> bool,
    ) -> Result<Option<Turn<T>>>
    where
        C: Codec<T>,
    {
        loop {
            let turn = match cache_read.progress.stage {
                ReadStage::Load { ticket } => Ok(Some(Turn::Load(Ticket::keep(
                    self,
                    cache_read.key.clone(),
                    ticket,
                    cache_read.has_old_entry,
                )))),
                ReadStage::Hit | ReadStage::LoadUnstored => {
                    Ok(Some(Turn::LoadUnstored { is_outage: false }))
                }
                stage if pauses(stage) => return Ok(None),
                ReadStage::Look => match self.look_near(cache_read) {
                    Some(found) => Ok(Some(Turn::Found(found))),
                    None => self.look(cache_read).await,
                },
                // Boxed, so that a hit carries neither in its future.
                ReadStage::Wait { .. } => {
                    if !std::mem::replace(&mut cache_read.has_waited, true) {
                        self.shared.counters.waits.add();
                    }
                    let waited =
                        Box::pin(timeout_at(cache_read.deadline, self.look(cache_read))).await;
                    waited.map_err(|_| self.timed_out("another caller's load"))?
                }
                ReadStage::Take { .. } => Box::pin(self.take(cache_read)).await,
            };
            match turn {
                Ok(None) => {}
                Ok(turn) => return Ok(turn),
                Err(error) if error.code().is_final() => return Err(error.into()),
                Err(_) => {
                    self.count(cache_read, false);
                    self.shared.counters.fallbacks.add();
                    let copy = (self.shared.near.as_ref())
                        .and_then(|near| near.get_unconfirmed(&cache_read.key))
                        .filter(|entry| self.can_answer(cache_read, entry));
                    cache_read.stale =
                        cache_read.stale.take().or(copy.map(|entry| (entry, Instant::now())));
                    return Ok(Some(Turn::LoadUnstored { is_outage: true }));
                }
            }
        }
    }

    pub(super) fn look_near<T>(&self, cache_read: &mut CacheRead) -> Option<Option<T>>
    where
        C: Codec<T>,
    {
        let entry = self.shared.near.as_ref()?.get(&cache_read.key)?;
        let is_wanted = self.can_answer(cache_read, &entry) && !self.options.wants_refresh(&entry);
        let found = decode(&*self.codec, &entry).ok().filter(|_| is_wanted)?;
        if !cache_read.is_counted {
            self.shared.counters.near_hits.add();
        }
        self.count(cache_read, true);
        Some(found)
    }

    fn can_answer(&self, cache_read: &CacheRead, entry: &CacheEntry) -> bool {
        (cache_read.may_be_absent || !entry.not_found) && entry.has_tags(&self.options.tags)
    }

    fn request(&self, cache_read: &CacheRead) -> v1::Operation {
        let (namespace, ttl_ms) =
            (self.shared.client.wire_namespace(), millis(self.shared.ticket_ttl));
        cache_read
            .progress
            .request(namespace, cache_read.key.clone(), &self.options.tags, ttl_ms)
            .unwrap_or_default()
    }

    async fn look<T>(&self, cache_read: &mut CacheRead) -> Result<Option<Turn<T>>, v1::Error>
    where
        C: Codec<T>,
    {
        let stamp = self.shared.near.as_ref().map(|near| (near, near.stamp(&cache_read.key)));
        let response: v1::LookupResponse = self.call(self.request(cache_read)).await?;
        cache_read.has_old_entry = response.entry.is_some();
        let entry = response.entry.as_ref().filter(|entry| self.can_answer(cache_read, entry));
        let usable =
            entry.filter(|entry| entry.is_within(millis(self.options.stale_while_revalidate)));
        let found = usable.and_then(|entry| self.decode(&cache_read.key, entry));
        cache_read.progress.looked_up(&response, found.is_some());
        self.count(cache_read, found.is_some());
        let (Some(entry), Some(found)) = (usable, found) else {
            cache_read.stale = entry.map(|entry| (entry.clone(), Instant::now()));
            return Ok(None);
        };
        if self.options.wants_refresh(entry) {
            cache_read.refresh_version = response.is_free_to_load().then_some(entry.version);
            if !entry.is_within(0) {
                self.shared.counters.stale_served.add();
            }
        } else if let Some((near, stamp)) = stamp {
            near.insert(&cache_read.key, entry, stamp);
        }
        Ok(Some(Turn::Found(found)))
    }

    async fn take<T>(&self, cache_read: &mut CacheRead) -> Result<Option<Turn<T>>, v1::Error> {
        self.options.validate()?;
        if let Some(filter) = self.options.filter.as_ref().filter(|_| cache_read.may_be_absent)
            && !std::mem::replace(&mut cache_read.is_filtered, true)
        {
            if !filter.is_of(&self.shared.client) {
                return Err(v1::Error::invalid(
                    "the cache's Bloom filter is in another cluster; make both from one client",
                ));
            }
            match self
                .call::<v1::TestBloomResponse>(filter.test_request(vec![cache_read.key.clone()]))
                .await
            {
                Ok(tested)
                    if tested.absent == [true]
                        && !self.readers().may_lack(&filter.full_name(), &cache_read.key) =>
                {
                    self.shared.counters.filtered.add();
                    return Ok(Some(Turn::Found(None)));
                }
                Err(error) if error.code().is_final() => return Err(error),
                // A filter that cannot be reached guards nothing.
                Ok(_) | Err(_) => {}
            }
        }
        let response = self.call(self.request(cache_read)).await?;
        cache_read.progress.took(&response);
        Ok(None)
    }

    /// The ticket for loading again what has `replace_version`, unless another caller is first.
    pub(super) async fn take_to_refresh(
        &self,
        key: &Bytes,
        replace_version: u64,
    ) -> Result<Option<Ticket>, v1::Error> {
        self.options.validate()?;
        let mut cache_read = self.new_read(key.clone(), true);
        cache_read.progress = ReadProgress::replacing(replace_version);
        let v1::TakeTicketResponse { ticket, .. } = self.call(self.request(&cache_read)).await?;
        Ok((ticket != 0).then(|| Ticket::keep(self, cache_read.key, ticket, replace_version != 0)))
    }

    pub(super) fn decode<T>(&self, key: &[u8], entry: &CacheEntry) -> Option<Option<T>>
    where
        C: Codec<T>,
    {
        let warn = |error: &CodecError| {
            self.shared.counters.undecodable.add();
            tracing::warn!(
                key = %shown(key),
                error = ?error.to_string(),
                "a cached value is not a {}, so it counts as a miss",
                std::any::type_name::<T>()
            );
        };
        decode(&*self.codec, entry).inspect_err(warn).ok()
    }

    /// What may be served in place of an error.
    pub(super) fn stale_value<T>(&self, cache_read: &CacheRead) -> Option<T>
    where
        C: Codec<T>,
    {
        let (entry, read_at) =
            cache_read.stale.as_ref().filter(|_| !self.options.stale_if_error.is_zero())?;
        let fresh_ms = entry
            .fresh_ms
            .map(|fresh_ms| fresh_ms.saturating_sub_unsigned(millis(read_at.elapsed())));
        let is_usable =
            CacheEntry { fresh_ms, ..entry.clone() }.is_within(millis(self.options.stale_if_error));
        let value = decode(&*self.codec, entry).ok().flatten().filter(|_| is_usable)?;
        self.shared.counters.stale_served.add();
        Some(value)
    }

    fn count(&self, cache_read: &mut CacheRead, is_hit: bool) {
        if !std::mem::replace(&mut cache_read.is_counted, true) {
            let counters = &self.shared.counters;
            if is_hit { &counters.hits } else { &counters.misses }.add();
        }
    }

    pub(super) fn timed_out(&self, what: &str) -> Error {
        let message = format!(
            "timed out after {:?}, waiting for {what}; make the loader faster, or see `Cache::with_timeout`",
            self.options.timeout
        );
        Error::new(ErrorCode::TimedOut, message)
    }
}
