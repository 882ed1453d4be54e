//! What each command means, by family. [`crate::table`] lists them.
//!
//! A command makes all its reads before its first write, since a read may stop it to be run again.

pub(crate) mod bitmap;
pub(crate) mod bits;
pub(crate) mod blocking;
pub(crate) mod expiry;
pub(crate) mod field_expiry;
pub mod filters;
pub(crate) mod geo;
pub(crate) mod hashes;
pub(crate) mod hyperloglog;
pub(crate) mod keys;
pub mod keyspace;
pub(crate) mod lcs;
pub(crate) mod list;
pub(crate) mod lists;
pub mod others;
pub(crate) mod sets;
pub(crate) mod sort;
pub(crate) mod sorted;
pub(crate) mod streams;
pub(crate) mod strings;
mod unordered;
