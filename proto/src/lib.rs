//! Ringkeep's gRPC contract, and the rules that clients and nodes must apply alike: which shard a
//! key is on, what a valid request is, and what each error says about a write.

pub mod bloom;
mod cache;
pub mod checksum;
mod codec;
pub mod collection;
mod error;
pub mod follower;
pub mod lease;
mod level;
pub mod limits;
mod map;
mod operation;
mod redact;
pub mod rights;
pub mod schedule;
pub mod slot;
mod touches;
mod validate;

#[doc(hidden)]
pub use codec::BoundedCodec;
pub use codec::decode_from_node;
pub use error::ERROR_TRAILER;
pub use level::{FEATURE_LEVEL, NeedsLevel, is_default};
pub use map::{HexId, META_GROUP};
pub use operation::{
    CACHE_NAMESPACE, DEFAULT_NAMESPACE, KeyRef, PROBE_NAMESPACE, namespace_or_default,
};
pub use redact::redact;
pub use touches::Touch;

/// The messages and services of `ringkeep/v1/*.proto`.
pub mod v1 {
    tonic::include_proto!("ringkeep.v1");
}

/// What only nodes send to each other. It is not a stable API.
pub mod internal {
    tonic::include_proto!("ringkeep.internal");
}

/// The encoded `FileDescriptorSet` of [`v1`], for gRPC reflection.
pub const DESCRIPTORS: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/descriptors.bin"));
