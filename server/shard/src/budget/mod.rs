//! Keeps namespaces within their budgets, and shards within their disks.
//!
//! A budget is for the whole cluster, but a shard must decide alone. So each shard counts its
//! namespaces' bytes, and has a *share* of each budget in its log ([`namespaces`]). Past its share
//! a store refuses writes, and a cache gives up keys ([`eviction`]), which are chosen by how often
//! they were read ([`sketch`]). [`shortage`] judges writes while a disk is short of room.
//!
//! Every replica must refuse the same writes and evict the same keys. What only the leader knows,
//! such as reads and the free space on disks, therefore takes effect only through an entry of the
//! log.

pub mod eviction;
pub mod namespaces;
pub mod shortage;
pub mod sketch;
