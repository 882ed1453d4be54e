//! Applies a replica's committed entries and answers its reads, without making Raft wait for the
//! disk.
//!
//! A `ShardState` ([`state`]) is a shard with its store, and works through a queue of tasks. The
//! core runs it for as long as it needs only memory, and otherwise lends all of it to a job on
//! another thread. Reads that have nothing to tell yet wait in [`parked`], until an entry concerns
//! them. `replica/applying.rs` fills the queue and does the lending. On a leader, [`units`] runs
//! forwarded Redis commands as one more kind of task.
//!
//! A `ShardState` has one owner at a time, so it needs no lock. Entries are applied in the log's
//! order, and a task that stopped for the disk goes on where it stopped.

pub mod hints;
mod lines;
pub mod parked;
mod recency;
pub mod state;
pub mod table;
pub mod units;
