//! The commands that concern a connection, a node or the whole cluster. [`crate::table`] lists them.

pub mod cluster;
pub mod connection;
pub mod filters;
pub mod functions;
pub mod keyspace;
pub mod locks;
pub mod multi;
pub mod pubsub;
pub mod scripts;
pub mod server;
pub mod tickets;
