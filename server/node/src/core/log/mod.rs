//! The core's side of the node's log, which makes all of its Raft groups durable with one sync.
//!
//! [`buffer`] gathers every group's new entries and votes into one *frame*, and knows which frames
//! are not synced yet. The log on disk is read only at a start, by [`recovery`]. After that Raft
//! reads each replica's entries from [`memlog`]. [`checkpoints`] has the shards' states written to
//! the engine, so that old frames can be purged.
//!
//! A replica must not count an entry or a vote as durable before its frame is synced. And a purge
//! must first restate, in a newer frame, all that no checkpoint covers.

pub mod buffer;
pub mod checkpoints;
pub mod memlog;
pub mod recovery;
