//! The bytes that a shard logs and stores, which later releases must still read.
//!
//! [`command`] is what a log entry holds, and [`layout`] lists the keys and records of the table.
//! [`rows`] stores the messages that live in memory between two saves, and [`refusals`] is how the
//! retry table keeps an error.
//!
//! Replicas on different releases must store the same bytes, since `cluster verify` compares them.
//! So tags and field numbers are never changed or reused, and anything new waits for a feature
//! level. Bytes that cannot be decoded give a `Fault`, never a panic.

pub mod command;
pub mod layout;
pub mod refusals;
pub mod rows;
