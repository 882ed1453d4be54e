//! Copies of a shard's whole state, as files: for a replica that is too far behind the log, and for
//! a backup.
//!
//! A transfer can take minutes, and a shard takes no checkpoint while its state is scanned. So the
//! state is first written to a *spool* file at the disk's pace, and sent from there at the
//! receiver's. [`spool`] is the file of a snapshot, and [`export`] that of a backup.
//! `replica/snapshot_out.rs` and `replica/snapshot_in.rs` are the two ends of a snapshot's
//! transfer.
//!
//! Every chunk has a checksum, and none depends on the engine that it came from. A spool is never
//! synced, so nothing may rely on one after a restart.

pub mod export;
pub mod salvage;
pub mod spool;
