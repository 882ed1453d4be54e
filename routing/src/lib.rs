//! How a call reaches the shards of a Ringkeep cluster. The Rust client, the node, the Redis port
//! and the simulator share this crate, so routing, retries and the commit protocol exist once. **It
//! is not a stable API:** applications use `ringkeep-client`.
//!
//! A [`WireClient`] takes the messages of `ringkeep.v1`, and hands them to a driver task, which
//! owns the connections. The driver decides nothing. [`router`] chooses where each call goes and
//! when it is tried again, [`keeper`] renews leases and acquires locks, and [`watch::polls`] polls
//! for changes. [`commit`] runs a transaction across shards as a series of such calls, and
//! [`cache_read`] orders the calls of a read through the cache.
//!
//! Those five do no I/O and read no clock of their own. The same inputs must give the same outputs,
//! because the simulator runs them unchanged. And an error must tell the truth about a write: it is
//! a refusal only if no attempt took effect or still can, and otherwise `OutcomeUnknown`.

pub mod balance;
pub mod cache_read;
pub mod clock;
pub mod commit;
pub mod dial;
mod driver;
pub mod frames;
pub mod keeper;
pub mod panics;
pub mod router;
pub mod tls;
pub mod watch;
mod wire;
pub mod work;

pub use balance::Balance;
pub use driver::MAX_TIMEOUT;
pub use driver::maps::{Sources, map_of};
pub use driver::own_node::{OwnCore, OwnNode, ReplySink};
pub use wire::{DEFAULT_TIMEOUT, WireClient, partly_done};

/// Nothing that is done under one of this crate's locks leaves its data half changed.
fn lock<T>(mutex: &std::sync::Mutex<T>) -> std::sync::MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(std::sync::PoisonError::into_inner)
}
