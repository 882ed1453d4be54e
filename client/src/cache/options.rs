//! The settings in which clones of a cache may differ, and what they make of an entry.

use std::time::Duration;

use bytes::Bytes;
use ringkeep_proto::limits::{MAX_TTL_MS, MAX_VALUE_BYTES};
use ringkeep_proto::v1::{CacheEntry, Error, NewEntry};
use ringkeep_routing::clock::millis;

use super::codec::CodecError;
use super::shown;
use crate::BloomFilter;

#[derive(Clone, Debug)]
pub struct Options {
    pub ttl: Duration,
    pub not_found_ttl: Duration,
    pub jitter: f64,
    pub tags: Vec<Bytes>,
    pub refresh_ahead: Duration,
    pub stale_while_revalidate: Duration,
    pub stale_if_error: Duration,
    pub timeout: Duration,
    pub repeat_after: Duration,
    pub filter: Option<BloomFilter>,
}

impl Default for Options {
    fn default() -> Self {
        Self {
            ttl: Duration::from_secs(300),
            not_found_ttl: Duration::from_secs(10),
            jitter: 0.1,
            tags: Vec::new(),
            refresh_ahead: Duration::ZERO,
            stale_while_revalidate: Duration::ZERO,
            stale_if_error: Duration::ZERO,
            timeout: Duration::from_secs(30),
            repeat_after: Duration::ZERO,
            filter: None,
        }
    }
}

impl Options {
    /// Refuses, before a loader runs, the settings under which nothing could be stored.
    pub fn validate(&self) -> Result<(), Error> {
        if self.ttl.is_zero() || millis(self.ttl).saturating_add(self.stale_ms()) > MAX_TTL_MS {
            return Err(Error::invalid(
                "a cache's TTL must be from 1 ms to 100 years, with its stale period",
            ));
        }
        if !(0.0..=1.0).contains(&self.jitter) {
            return Err(Error::invalid("a cache's jitter is a share from 0 to 1, such as 0.1"));
        }
        Ok(())
    }

    fn stale_ms(&self) -> u64 {
        millis(self.stale_while_revalidate.max(self.stale_if_error))
    }

    pub fn wants_refresh(&self, entry: &CacheEntry) -> bool {
        entry.wants_refresh(millis(self.refresh_ahead.min(self.ttl / 2)))
    }

    /// `None` for what is not to be stored.
    pub fn new_entry<T>(
        &self,
        key: &[u8],
        loaded: Option<&T>,
        encode: impl FnOnce(&T) -> Result<Bytes, CodecError>,
    ) -> Option<NewEntry> {
        let warn = |reason: &CodecError| {
            tracing::warn!(key = %shown(key), reason = ?reason.to_string(), "a value is not cached");
        };
        let (value, ttl, stale_ms) = match loaded {
            Some(value) => (encode(value).inspect_err(warn).ok()?, self.ttl, self.stale_ms()),
            None if self.not_found_ttl.is_zero() => return None,
            None => (Bytes::new(), self.not_found_ttl.min(self.ttl), 0),
        };
        if value.len() > MAX_VALUE_BYTES {
            tracing::warn!(key = %shown(key), bytes = value.len(), "a value is past the limit of 8 MiB, so it is not cached");
            return None;
        }
        let ttl_ms = millis(ttl.mul_f64(1.0 - self.jitter * fastrand::f64())).clamp(1, millis(ttl));
        Some(NewEntry { value, not_found: loaded.is_none(), ttl_ms, stale_ms })
    }
}
