//! A Ringkeep node.
//!
//! [`core`] decides: it is synchronous, and takes time, messages and finished disk work as inputs.
//! [`Server`] does: it owns the sockets, threads and clocks, and carries out what the core asks.

pub mod core;
mod error;
mod server;

pub use error::Error;
pub use ringkeep_storage::{EngineKind, panic_is_caught};
#[doc(hidden)]
pub use server::{
    ADMINISTRATOR_NAME, Actor, Caller, Host, InboundConnection, Port, Receiver, Socket, http_paths,
    survey,
};
pub use server::{
    DEFAULT_MEMORY_BYTES, LocalCluster, MIN_MEMORY_BYTES, Options, Server, available_cores, serve,
};

/// The messages between nodes, and the node's stored formats.
pub mod wire {
    tonic::include_proto!("ringkeep.internal.v1");

    /// An encoded `FileDescriptorSet`.
    pub const DESCRIPTORS: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/descriptors.bin"));
}
