//! What every reader of a cache makes of an entry.

use bytes::Bytes;

use crate::v1::{CacheEntry, LookupResponse};

impl CacheEntry {
    /// Whether invalidating any of these tags would reach the entry. A reader with tags takes no
    /// other. It is assumed of an entry from a node that does not say.
    pub fn has_tags(&self, tags: &[Bytes]) -> bool {
        self.tags.as_ref().is_none_or(|own| tags.iter().all(|tag| own.tags.contains(tag)))
    }

    /// Whether it is fresh, or has been stale for less than `grace_ms`.
    pub fn is_within(&self, grace_ms: u64) -> bool {
        self.fresh_ms.is_none_or(|fresh_ms| fresh_ms.saturating_add_unsigned(grace_ms) > 0)
    }

    /// Whether it is a value that is stale, or will be within `ahead_ms`.
    pub fn wants_refresh(&self, ahead_ms: u64) -> bool {
        let is_due = |fresh_ms: i64| fresh_ms.saturating_sub_unsigned(ahead_ms) <= 0;
        !self.not_found && self.fresh_ms.is_some_and(is_due)
    }
}

impl LookupResponse {
    /// No one has the key's ticket, and no update holds it.
    pub fn is_free_to_load(&self) -> bool {
        self.loading == 0 && !self.held
    }
}
