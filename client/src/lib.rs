//! The Rust client for Ringkeep, a sharded and replicated key-value store.

#![warn(missing_docs)]

mod client;
mod connect;
mod driver;
mod error;
mod forward;
mod gather;
mod link;
mod many;
mod operations;
#[doc(hidden)]
pub mod router;
mod scan;
mod txn;
mod types;

pub use bytes::Bytes;
pub use ringkeep_proto::v1::ClusterMap;

pub use client::{Client, DEFAULT_TIMEOUT};
pub use connect::ClientBuilder;
#[doc(hidden)]
pub use connect::endpoint;
pub use error::{Error, ErrorCode, Result};
pub use operations::{Delete, Get, Increment, Operation, Put, SetTtl};
pub use scan::{Items, Scan};
pub use txn::Txn;
pub use types::{
    Condition, DeleteResult, IncrementResult, IntoBytes, Item, Outcome, Page, PutResult, Record,
    SetTtlResult, TxnResult,
};
