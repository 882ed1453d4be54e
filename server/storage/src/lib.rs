//! Ringkeep's write-ahead log, engines and write-behind layer.
//!
//! The [`Log`] is the source of durability and an [`Engine`] holds checkpoints; a [`DataDir`] keeps
//! both for one node. Damage is reported as [`Error::Damaged`], never served. The [`sim`] module
//! has the same interfaces in memory, with faults. `docs/storage.md` gives the formats.

mod cache;
mod data_dir;
mod disk;
mod engine;
mod error;
mod generation;
mod identity;
mod key_filter;
mod layer;
mod log;
mod members;
mod set_aside;
pub mod sim;
mod store;
#[cfg(test)]
mod tests;

pub use cache::Cache;
pub use data_dir::{DataDir, DirLock, Migration};
pub use disk::{Disk, DiskFile, RealDisk, Volume};
pub use engine::{Engine, EngineKind, MAX_ENGINE_KEY_BYTES, Space, UnknownEngine, panic_is_caught};
pub use error::{Error, Result};
pub use generation::Generation;
pub use key_filter::KeyFilter;
pub use log::{Log, LogStats, MAX_PAYLOAD_BYTES};
pub use members::LastKnown;
pub use set_aside::SetAside;
pub use store::{Frozen, KeyScan, Merged, Store};

/// A key in a table in memory. A short one lies in its slot, which spares each lookup a cache miss.
type Key = smallvec::SmallVec<[u8; 36]>;
