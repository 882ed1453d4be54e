//! What a shard tells its node besides outcomes: which timers to run, and whom to wake.
//!
//! The state machine ends no lease by itself. Each node times them on its own monotonic clock, and
//! the leader logs an [`Expiry`], which does nothing if a renewal got into the log first.

use bytes::Bytes;
use prost::Message;

/// A lease and 0, or a lease and one of its broken claims.
pub type TimerId = (u64, u64);

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Timer {
    pub ttl_ms: u64,
    /// The log's time when it was started.
    pub started_at_us: u64,
    /// How often it has been started again.
    pub renewals: u64,
    pub end_on_disconnect: bool,
    pub user_id: u64,
}

#[derive(Clone, Debug, PartialEq)]
pub enum ShardEvent {
    /// A timer has started, or started again.
    Started(TimerId, Timer),
    Stopped(TimerId),
    /// This lease has been granted a lock that it waited for, or has ended.
    Lease(u64),
    /// The holders of the lock with this [key](crate::lock_key) have changed.
    Lock(Bytes),
    /// The ticket of the record with this [key](crate::record_key) has ended.
    Ticket(Bytes),
    /// A transaction has let go of its pins.
    Unpinned,
}

/// A timer has run out. A stored format.
#[derive(Clone, Copy, PartialEq, Message)]
pub struct Expiry {
    #[prost(uint64, tag = "1")]
    pub lease_id: u64,
    #[prost(uint64, tag = "2")]
    pub claim_id: u64,
    /// As in the timer.
    #[prost(uint64, tag = "3")]
    pub renewals: u64,
}
