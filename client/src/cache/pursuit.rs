//! Carries out a [`Seek`] for one key: its calls, the near cache, the Bloom filter and the counts.

use std::time::Duration;

use bytes::Bytes;
use ringkeep_proto::v1::{self, CacheEntry};
use serde::de::DeserializeOwned;
use tokio::time::{Instant, timeout_at};

use super::Cache;
use super::claim::Ticket;
use super::codec::decode;
use super::options::is_within;
use super::seek::{Seek, Step};
use crate::clock::millis;
use crate::driver::MAX_TIMEOUT;
use crate::{Error, ErrorCode, Result};

pub struct Pursuit {
    pub key: Bytes,
    pub began: Instant,
    pub deadline: Instant,
    /// Whether "not found" is an answer.
    pub may_be_absent: bool,
    /// Set by a hit that should be loaded again, and that no one is loading.
    pub refresh_version: Option<u64>,
    seek: Seek,
    /// Too old for a hit, but perhaps better than an error. With when it was read.
    stale: Option<(CacheEntry, Instant)>,
    /// The counts and the filter see a pursuit once.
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

impl Cache {
    pub(super) fn pursuit(&self, key: Bytes, may_be_absent: bool) -> Pursuit {
        let began = Instant::now();
        Pursuit {
            key,
            began,
            deadline: began + self.options.timeout.min(MAX_TIMEOUT),
            may_be_absent,
            refresh_version: None,
            seek: Seek::default(),
            stale: None,
            is_counted: false,
            is_filtered: false,
            has_waited: false,
            has_old_entry: false,
        }
    }

    /// Goes on until it is the caller's turn, or with `None` until a step that it `pauses` before.
    pub(super) async fn pursue<T: DeserializeOwned>(
        &self,
        pursuit: &mut Pursuit,
        pauses: fn(Step) -> bool,
    ) -> Result<Option<Turn<T>>> {
        loop {
            let turn = match pursuit.seek.step {
                Step::Load { ticket } => Ok(Some(Turn::Load(Ticket::keep(
                    self,
                    pursuit.key.clone(),
                    ticket,
                    pursuit.has_old_entry,
                )))),
                Step::Hit | Step::LoadUnstored => Ok(Some(Turn::LoadUnstored { is_outage: false })),
                step if pauses(step) => return Ok(None),
                Step::Look => match self.look_near(pursuit) {
                    Some(found) => Ok(Some(Turn::Found(found))),
                    None => self.look(pursuit).await,
                },
                // Boxed, so that a hit carries neither in its future.
                Step::Wait { .. } => {
                    if !std::mem::replace(&mut pursuit.has_waited, true) {
                        self.shared.counters.waits.add();
                    }
                    let waited = Box::pin(timeout_at(pursuit.deadline, self.look(pursuit))).await;
                    waited.map_err(|_| self.timed_out("another caller's load"))?
                }
                Step::Take { .. } => Box::pin(self.take(pursuit)).await,
            };
            match turn {
                Ok(None) => {}
                Ok(turn) => return Ok(turn),
                Err(error) if error.code().is_final() => return Err(error.into()),
                Err(_) => {
                    self.count(pursuit, false);
                    self.shared.counters.fallbacks.add();
                    let copy = (self.shared.near.as_ref())
                        .and_then(|near| near.get_unconfirmed(&pursuit.key))
                        .filter(|entry| self.can_answer(pursuit, entry));
                    pursuit.stale =
                        pursuit.stale.take().or(copy.map(|entry| (entry, Instant::now())));
                    return Ok(Some(Turn::LoadUnstored { is_outage: true }));
                }
            }
        }
    }

    pub(super) fn look_near<T: DeserializeOwned>(
        &self,
        pursuit: &mut Pursuit,
    ) -> Option<Option<T>> {
        let entry = self.shared.near.as_ref()?.get(&pursuit.key)?;
        let is_wanted = self.can_answer(pursuit, &entry) && !self.options.wants_refresh(&entry);
        let found = decode(&entry).ok().filter(|_| is_wanted)?;
        if !pursuit.is_counted {
            self.shared.counters.near_hits.add();
        }
        self.count(pursuit, true);
        Some(found)
    }

    fn can_answer(&self, pursuit: &Pursuit, entry: &CacheEntry) -> bool {
        (pursuit.may_be_absent || !entry.not_found) && entry.has_tags(&self.options.tags)
    }

    fn request(&self, pursuit: &Pursuit) -> v1::Operation {
        let (namespace, ttl_ms) =
            (self.shared.client.wire_namespace(), millis(self.shared.ticket_ttl));
        pursuit
            .seek
            .request(namespace, pursuit.key.clone(), &self.options.tags, ttl_ms)
            .unwrap_or_default()
    }

    async fn look<T: DeserializeOwned>(
        &self,
        pursuit: &mut Pursuit,
    ) -> Result<Option<Turn<T>>, v1::Error> {
        let stamp = self.shared.near.as_ref().map(|near| (near, near.stamp(&pursuit.key)));
        let response: v1::LookupResponse = self.call(self.request(pursuit)).await?;
        pursuit.has_old_entry = response.entry.is_some();
        let entry = response.entry.as_ref().filter(|entry| self.can_answer(pursuit, entry));
        let usable = entry.filter(|entry| is_within(entry, self.options.stale_while_revalidate));
        let found = usable.and_then(|entry| self.decode(&pursuit.key, entry));
        pursuit.seek.looked_up(&response, found.is_some());
        self.count(pursuit, found.is_some());
        let (Some(entry), Some(found)) = (usable, found) else {
            pursuit.stale = entry.map(|entry| (entry.clone(), Instant::now()));
            return Ok(None);
        };
        if self.options.wants_refresh(entry) {
            pursuit.refresh_version =
                (response.loading == 0 && !response.held).then_some(entry.version);
            if !is_within(entry, Duration::ZERO) {
                self.shared.counters.stale_served.add();
            }
        } else if let Some((near, stamp)) = stamp {
            near.insert(&pursuit.key, entry, stamp);
        }
        Ok(Some(Turn::Found(found)))
    }

    async fn take<T>(&self, pursuit: &mut Pursuit) -> Result<Option<Turn<T>>, v1::Error> {
        self.options.validate()?;
        if let Some(filter) = self.options.filter.as_ref().filter(|_| pursuit.may_be_absent)
            && !std::mem::replace(&mut pursuit.is_filtered, true)
        {
            if !filter.is_of(&self.shared.client) {
                return Err(v1::Error::invalid(
                    "the cache's Bloom filter is in another cluster; make both from one client",
                ));
            }
            match self
                .call::<v1::TestBloomResponse>(filter.test_request(vec![pursuit.key.clone()]))
                .await
            {
                Ok(tested)
                    if tested.absent == [true]
                        && !self.readers().may_lack(&filter.full_name(), &pursuit.key) =>
                {
                    self.shared.counters.filtered.add();
                    return Ok(Some(Turn::Found(None)));
                }
                Err(error) if error.code().is_final() => return Err(error),
                // A filter that cannot be reached guards nothing.
                Ok(_) | Err(_) => {}
            }
        }
        let response = self.call(self.request(pursuit)).await?;
        pursuit.seek.took(&response);
        Ok(None)
    }

    /// The ticket for loading again what has `replace_version`, unless another caller is first.
    pub(super) async fn take_to_refresh(
        &self,
        key: &Bytes,
        replace_version: u64,
    ) -> Result<Option<Ticket>, v1::Error> {
        self.options.validate()?;
        let mut pursuit = self.pursuit(key.clone(), true);
        pursuit.seek.step = Step::Take { replace_version };
        let v1::TakeTicketResponse { ticket, .. } = self.call(self.request(&pursuit)).await?;
        Ok((ticket != 0).then(|| Ticket::keep(self, pursuit.key, ticket, replace_version != 0)))
    }

    pub(super) fn decode<T: DeserializeOwned>(
        &self,
        key: &[u8],
        entry: &CacheEntry,
    ) -> Option<Option<T>> {
        let warn = |error: &serde_json::Error| {
            self.shared.counters.undecodable.add();
            tracing::warn!(
                key = %key.escape_ascii(),
                error = ?error.to_string(),
                "a cached value is not a {}, so it counts as a miss",
                std::any::type_name::<T>()
            );
        };
        decode(entry).inspect_err(warn).ok()
    }

    /// What may be served in place of an error.
    pub(super) fn stale_value<T: DeserializeOwned>(&self, pursuit: &Pursuit) -> Option<T> {
        let (entry, read_at) =
            pursuit.stale.as_ref().filter(|_| !self.options.stale_if_error.is_zero())?;
        let fresh_ms = entry
            .fresh_ms
            .map(|fresh_ms| fresh_ms.saturating_sub_unsigned(millis(read_at.elapsed())));
        let is_usable =
            is_within(&CacheEntry { fresh_ms, ..entry.clone() }, self.options.stale_if_error);
        let value = decode(entry).ok().flatten().filter(|_| is_usable)?;
        self.shared.counters.stale_served.add();
        Some(value)
    }

    fn count(&self, pursuit: &mut Pursuit, is_hit: bool) {
        if !std::mem::replace(&mut pursuit.is_counted, true) {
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
