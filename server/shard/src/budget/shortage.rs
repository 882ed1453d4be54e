//! What a write meets when a disk is short of room.
//!
//! The leader notes the shortage in the entry, and each replica then judges the write by what it
//! really adds. So deletes, and changes that add nothing, go on, and a refusal is as final as any
//! other: a repeat of a write that was applied earlier still gets its first outcome.

use prost::{Enumeration, Message};
use ringkeep_proto::v1::{Error, ErrorCode};

/// What happens to a write that adds data. Each is stricter than the one before.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Enumeration)]
#[repr(i32)]
pub enum Growth {
    Allowed = 0,
    /// Eviction, a sweep or compaction is making room.
    Delayed = 1,
    Refused = 2,
}

/// A stored format.
#[derive(Clone, PartialEq, Message)]
pub struct Shortage {
    /// Of the node whose disk it is.
    #[prost(string, tag = "1")]
    pub address: String,
    #[prost(enumeration = "Growth", tag = "2")]
    pub for_stores: i32,
    #[prost(enumeration = "Growth", tag = "3")]
    pub for_caches: i32,
}

impl Shortage {
    /// Whether a store, or a cache, may grow.
    pub fn admit(&self, is_cache: bool) -> Result<(), Error> {
        let address = &self.address;
        match if is_cache { self.for_caches() } else { self.for_stores() } {
            Growth::Allowed => Ok(()),
            Growth::Delayed => {
                let message =
                    format!("the disk of {address} is short of room, and some is being freed");
                Err(Error::new(ErrorCode::Busy, message))
            }
            Growth::Refused => {
                let message = format!(
                    "the disk of {address} is full, so writes that add data are refused; delete \
                     keys, free space on it, or add nodes"
                );
                Err(Error::new(ErrorCode::NamespaceFull, message))
            }
        }
    }
}
