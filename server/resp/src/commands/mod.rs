//! The commands that concern a connection, a node or the whole cluster. [`crate::table`] lists them.

pub mod batch;
pub mod client;
pub mod cluster;
pub mod command;
pub mod config;
pub mod connection;
pub mod filters;
pub mod functions;
pub mod info;
pub mod keyspace;
pub mod locks;
pub mod monitor;
pub mod multi;
pub mod pubsub;
pub mod replication;
pub mod scripts;
pub mod sentinel;
pub mod slowlog;
pub mod tickets;
