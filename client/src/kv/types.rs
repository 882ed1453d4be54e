//! What calls take and return.

use std::time::Duration;

use bytes::Bytes;
use ringkeep_proto::v1::{self, condition::Test};

use crate::Result;

/// Anything that can be a key or a value. Owned data is moved, and borrowed data is copied.
pub trait IntoBytes {
    /// The bytes to store.
    fn into_bytes(self) -> Bytes;
}

impl<T: AsRef<[u8]> + ?Sized> IntoBytes for &T {
    fn into_bytes(self) -> Bytes {
        Bytes::copy_from_slice(self.as_ref())
    }
}

impl<const N: usize> IntoBytes for [u8; N] {
    fn into_bytes(self) -> Bytes {
        Bytes::copy_from_slice(&self)
    }
}

impl IntoBytes for Bytes {
    fn into_bytes(self) -> Bytes {
        self
    }
}

impl IntoBytes for Vec<u8> {
    fn into_bytes(self) -> Bytes {
        self.into()
    }
}

impl IntoBytes for String {
    fn into_bytes(self) -> Bytes {
        self.into()
    }
}

/// What a key holds.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Record {
    /// Empty if the read left values out.
    pub value: Bytes,
    /// Rises with every change of the key, even across a delete. It is 0 only for a
    /// [`Transaction`](crate::Transaction)'s own write.
    pub version: u64,
    /// Time left to live, or `None` if the key does not expire.
    pub ttl: Option<Duration>,
    /// The key goes when a [`Lease`](crate::Lease) ends.
    pub ephemeral: bool,
    /// Only a string has a value here.
    pub kind: Kind,
}

/// What kind of value a key holds. Collections are made through the Redis port.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Kind {
    /// Plain bytes.
    String,
    /// Fields with values.
    Hash,
    /// Distinct members.
    Set,
    /// Items in an order.
    List,
    /// Members in the order of their scores.
    SortedSet,
    /// Entries in the order of their ids.
    Stream,
    /// A string of over 4 KiB whose bits have been set.
    Bitmap,
    /// A Bloom filter of the Redis port.
    Filter,
    /// One that is newer than this release.
    Unknown,
}

impl std::fmt::Display for Kind {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self {
            Self::SortedSet => f.write_str("zset"),
            _ => f.write_str(&format!("{self:?}").to_lowercase()),
        }
    }
}

impl Record {
    pub(crate) fn from_wire(record: v1::Record) -> Self {
        let ttl = record.ttl_ms.map(Duration::from_millis);
        let kind = match record.collection.map(|collection| collection.kind()) {
            None => Kind::String,
            Some(v1::CollectionKind::Hash) => Kind::Hash,
            Some(v1::CollectionKind::Set) => Kind::Set,
            Some(v1::CollectionKind::List) => Kind::List,
            Some(v1::CollectionKind::SortedSet) => Kind::SortedSet,
            Some(v1::CollectionKind::Stream) => Kind::Stream,
            Some(v1::CollectionKind::Bitmap) => Kind::Bitmap,
            Some(v1::CollectionKind::Filter) => Kind::Filter,
            Some(v1::CollectionKind::Unspecified) => Kind::Unknown,
        };
        let v1::Record { value, version, ephemeral, .. } = record;
        Self { value, version, ttl, ephemeral, kind }
    }
}

/// A test of one key's current state. An expired key is absent.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Condition {
    /// The key does not exist.
    Absent,
    /// The key exists.
    Present,
    /// The key has this version. 0 stands for an absent key.
    Version(u64),
    /// The key exists with this value.
    Value(Bytes),
}

impl Condition {
    /// [`Condition::Value`], from any kind of bytes.
    pub fn value(value: impl IntoBytes) -> Self {
        Self::Value(value.into_bytes())
    }

    pub(crate) fn into_wire(self) -> v1::Condition {
        let test = match self {
            Self::Absent => Test::Present(false),
            Self::Present => Test::Present(true),
            Self::Version(version) => Test::Version(version),
            Self::Value(value) => Test::Value(value),
        };
        v1::Condition { test: Some(test) }
    }
}

/// A put that took effect.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct PutResult {
    /// The key's new version.
    pub version: u64,
    /// The record that was replaced, if there was one and it was asked for.
    pub previous: Option<Record>,
}

/// A delete after which the key is absent.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct DeleteResult {
    /// False if the key was absent already.
    pub deleted: bool,
    /// The record that was deleted, if there was one and it was asked for.
    pub previous: Option<Record>,
}

/// A counter after an increment.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct IncrementResult {
    /// The new count.
    pub value: i64,
    /// The key's new version.
    pub version: u64,
}

/// A key whose TTL was set or removed.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct SetTtlResult {
    /// The key's new version.
    pub version: u64,
}

/// The result of one operation in a batch or a transaction.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Outcome {
    /// `None` if the key is absent.
    Get(Option<Record>),
    /// Of a [`Put`](crate::Put).
    Put(PutResult),
    /// Of a [`Delete`](crate::Delete).
    Delete(DeleteResult),
    /// Of an [`Increment`](crate::Increment).
    Increment(IncrementResult),
    /// Of a [`SetTtl`](crate::SetTtl).
    SetTtl(SetTtlResult),
}

/// A transaction that ran one of its branches.
#[derive(Clone, Debug)]
#[non_exhaustive]
#[must_use = "the guards may have failed; check `succeeded`"]
pub struct TxnResult {
    /// Whether every guard held.
    pub succeeded: bool,
    /// One for each operation of the branch that ran. An error here is `ConditionFailed`,
    /// `NotFound` or a get's `WrongKind`: that operation was skipped, and the others took effect.
    pub outcomes: Vec<Result<Outcome>>,
}

/// A key that a scan found.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Item {
    /// The whole key, with the prefix.
    pub key: Bytes,
    /// What it holds.
    pub record: Record,
}

/// One page of a scan.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Page {
    /// In byte order. A page may be short, or empty, and still not be the last.
    pub items: Vec<Item>,
    /// For [`Scan::page_token`](crate::Scan::page_token). `None` on the last page.
    pub next_page_token: Option<Bytes>,
}
