//! What every reader of a cache makes of an entry.

use bytes::Bytes;

use crate::v1::CacheEntry;

impl CacheEntry {
    /// Whether invalidating any of these tags would reach the entry. A reader with tags takes no
    /// other. It is assumed of an entry from a node that does not say.
    pub fn has_tags(&self, tags: &[Bytes]) -> bool {
        self.tags.as_ref().is_none_or(|own| tags.iter().all(|tag| own.tags.contains(tag)))
    }
}
