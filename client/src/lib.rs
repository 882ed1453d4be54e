//! The Rust client for Ringkeep, a sharded and replicated key-value store.
//!
//! A [`Client`] finds each key's leader, batches concurrent calls, and retries through failovers so
//! that each write takes effect once. It is cheap to clone, and needs a Tokio runtime.
//!
//! ```
//! use std::time::Duration;
//! use ringkeep_client::{Client, Condition, Increment, Put};
//!
//! # #[tokio::main]
//! # async fn main() -> Result<(), Box<dyn std::error::Error>> {
//! # let cluster = ringkeep_node::LocalCluster::start(1).await?;
//! # let endpoints = cluster.endpoints();
//! // Any nodes of the cluster, such as ["127.0.0.1:7400"].
//! let client = Client::connect(endpoints).await?;
//!
//! client.put("user:{7}:name", "Ada").ttl(Duration::from_secs(3600)).await?;
//! let name = client.get("user:{7}:name").await?.expect("it was just written");
//! assert_eq!(name.value, "Ada");
//!
//! // A transaction may have any keys. It is quickest if they share a {hash tag}, and so a shard.
//! let rename = client
//!     .txn()
//!     .when("user:{7}:name", Condition::Version(name.version))
//!     .then(Put::new("user:{7}:name", "Grace").keep_ttl())
//!     .then(Increment::new("user:{7}:renames", 1))
//!     .await?;
//! assert!(rename.succeeded);
//!
//! let mut items = client.scan("user:").items();
//! while let Some(item) = items.try_next().await? {
//!     println!("{:?} = {:?}", item.key, item.record.value);
//! }
//! # assert_eq!(client.scan("user:").await?.items.len(), 2);
//! # Ok(())
//! # }
//! ```
//!
//! To read, decide and write as one transaction, see [`Client::transact`].
//! For coordination, see [`Client::lock`], [`Client::semaphore`], [`Client::election`],
//! [`Client::lease`] and [`Client::watch_prefix`]. To cache a database, see [`Cache`]. To
//! spread requests over an application's own instances, see [`Client::instances`].
//!
//! # Errors
//!
//! A write ends in one of three ways: a result, a refusal that changed nothing, or an unknown
//! outcome. A condition that does not hold is a refusal, so `?` never passes over it.
//!
//! ```
//! # #[tokio::main]
//! # async fn main() -> Result<(), Box<dyn std::error::Error>> {
//! # let cluster = ringkeep_node::LocalCluster::start(1).await?;
//! # let client = ringkeep_client::Client::connect(cluster.endpoints()).await?;
//! client.put("seat:12", "Ada").await?;
//!
//! let answer = match client.put("seat:12", "Grace").if_absent().await {
//!     Ok(_) => "booked",
//!     Err(error) if error.is_condition_failed() => "taken",
//!     Err(error) if error.is_outcome_unknown() => "perhaps booked",
//!     Err(_) => "not booked",
//! };
//! assert_eq!(answer, "taken");
//! # Ok(())
//! # }
//! ```

#![warn(missing_docs)]

pub mod cache;
mod client;
mod connect;
mod error;
mod instances;
mod kv;
mod lock;
pub mod macro_support;
mod namespaces;
#[cfg(feature = "tower-sessions")]
mod sessions;
#[cfg(test)]
mod tests;
mod tls;
mod watch;

pub use bytes::Bytes;
pub use ringkeep_macros::{cached, locked};
#[doc(inline)]
pub use ringkeep_routing::{Balance, DEFAULT_TIMEOUT, keeper::Loss};

pub use cache::bloom::{BloomBuild, BloomFilter, BloomInfo};
pub use cache::{Cache, Codec, CodecError, Encoder, Json, LoadError, Raw, UpdateError};
pub use client::Client;
pub use connect::ClientBuilder;
pub use error::{Error, ErrorCode, Result};
pub use instances::{Instances, Pick, Register, Registration};
pub use kv::operations::{Delete, Get, Increment, Operation, Put, SetTtl};
pub use kv::scan::{Items, Scan};
pub use kv::transaction::{Transaction, Written};
pub use kv::txn::Txn;
pub use kv::types::{
    Condition, DeleteResult, IncrementResult, IntoBytes, Item, Kind, Outcome, Page, PutResult,
    Record, SetTtlResult, TxnResult,
};
pub use lock::lease::{Lease, NewLease};
pub use lock::{Acquire, DEFAULT_LOCK_TTL, Election, Fence, Holder, LockGuard, LockInfo, Observer};
pub use namespaces::{NamespaceInfo, Policy};
#[cfg(feature = "tower-sessions")]
pub use sessions::Sessions;
pub use tls::Tls;
pub use watch::{Change, ChangeKind, NewWatch, Watch};

#[cfg(doctest)]
#[doc = include_str!("../../docs/client.md")]
struct ClientManual;

#[cfg(doctest)]
#[doc = include_str!("../../docs/locks.md")]
struct LocksManual;

#[cfg(doctest)]
#[doc = include_str!("../../docs/caching.md")]
struct CachingManual;

#[cfg(doctest)]
#[doc = include_str!("../../docs/balancing.md")]
struct BalancingManual;

#[cfg(doctest)]
#[doc = include_str!("../../docs/transactions.md")]
struct TransactionsManual;

#[cfg(all(doctest, feature = "tower-sessions"))]
#[doc = include_str!("../../docs/sessions.md")]
struct SessionsManual;
