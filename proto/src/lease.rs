//! What clients and nodes must agree on about leases.

use std::time::Duration;

use crate::limits::MAX_SHARDS;

/// An id is a revision of the lease's shard, and then that shard, so that it routes itself.
pub fn id(revision: u64, shard: u32) -> u64 {
    revision.wrapping_mul(MAX_SHARDS.into()) | u64::from(shard)
}

pub fn shard_of(id: u64) -> u32 {
    (id % u64::from(MAX_SHARDS)) as u32
}

/// How much sooner than its shard a holder gives a lease up. It covers clocks that run at
/// different rates, and leaves the holder time to stop.
pub fn margin(ttl: Duration) -> Duration {
    ttl / 10
}

/// How long after sending a renewal its holder may count on a lease.
pub fn valid_ms(ttl_ms: u64) -> u64 {
    let ttl = Duration::from_millis(ttl_ms);
    (ttl - margin(ttl)).as_millis() as u64
}
