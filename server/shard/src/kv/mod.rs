//! Plain keys: reads, writes, conditions, scans and expiry.
//!
//! An operation runs as a `Step` ([`operations`]), which reads the table through a view of which
//! records are alive ([`records`]) and only collects what it would change ([`changes`]). The
//! changes are committed together, under one revision, or kept for a transaction that is prepared.
//! So an operation that fails halfway, or has to wait for the disk, leaves nothing behind. [`scan`]
//! reads a page of a prefix.
//!
//! A record is invisible from the moment that it dies: by its deadline, with its lease, or under
//! the tombstone of a bulk delete. [`sweep`] reclaims its space later, a bounded number at a time,
//! and must change no answer. Every change of a record goes through [`records`], which keeps the
//! indexes and the counts in step with it.

pub mod changes;
pub mod get_many;
pub mod operations;
pub mod records;
pub mod scan;
pub mod sweep;
