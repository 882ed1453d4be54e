//! What each command means, by family. [`crate::table`] lists them.

pub mod cluster;
pub mod connection;
pub mod expiry;
pub mod filters;
pub mod hashes;
pub mod keys;
pub mod keyspace;
pub mod lcs;
mod list;
pub mod lists;
pub mod locks;
pub mod multi;
pub mod pubsub;
pub mod server;
pub mod sets;
pub mod strings;
pub mod tickets;
mod unordered;
