//! The typed API for keys: single operations, batches, scans and transactions.
//!
//! Each builder makes a request of `ringkeep.v1`, sends it through the client's `WireClient`, and
//! turns the response into one of the [`types`]. [`operations`] has the builders for one key,
//! `many` runs many of them at once, and [`scan`] lists a prefix. A transaction is either guards
//! with two branches ([`txn`]), or a closure that is run again on a conflict ([`transaction`]).
//!
//! Routing and retries belong to `ringkeep-routing`, and are not repeated here. A condition that
//! does not hold must reach the caller as an error, so that `?` never passes over it.

mod many;
pub mod operations;
pub mod scan;
pub mod transaction;
pub mod txn;
pub mod types;
