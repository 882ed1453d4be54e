//! How a shard's state is laid out in its table. This is a stored format.
//!
//! | Key | Value |
//! |---|---|
//! | `0` | [`Summary`] |
//! | `1` client | that client's part of the retry table |
//! | `2` namespace `0` key | [`Record`] |
//! | `3` deadline, record's key | the expiry index: empty, or from level 2 the size of the record's value, as a varint |
//! | `4` lease | that lease, as in `locks/leases.rs` |
//! | `5` lease, claim | that claim on a lock, as in `locks/mod.rs` |
//! | `6` lease, record's key | the index of ephemeral keys, likewise |
//! | `7` position | the changes after that position, as in `watch/history.rs` |
//! | `8` namespace `0` tag's length, tag, key | empty: the index of tags |
//! | `9` ticket | that fill ticket, as in `cache/tickets.rs` |
//! | `10` number | that hold or repeat, as in `cache/invalidations.rs` |
//! | `11` namespace `0` name | that Bloom filter, as in `cache/bloom.rs` |
//! | `12` build, page | that page of a filter's bits |
//! | `13` collection, cursor, name | that element's value, or a field's deadline as in `collections/field_expiry.rs` |
//! | `14` number | the next element to sweep of a deleted collection, as in `collections/dead_collections.rs` |
//! | `15` cut, key | what that key held at the cut, as in `backup/cut.rs` |
//! | `16` user, attempt | that prepared transaction, as in `txn/attempts.rs` |
//! | `17` user, attempt | its decision, likewise |
//! | `18` deadline, record's key | empty: the index of hashes whose fields expire |
//!
//! Numbers in keys are big-endian, so that they sort.

use std::collections::BTreeMap;

use bytes::{Buf, BufMut, Bytes};
use prost::Message;
use ringkeep_proto::{FEATURE_LEVEL, namespace_or_default, v1};

use crate::backup::cut::Cut;
use crate::budget::namespaces::{Budget, Size};
use crate::cache::tags::Tags;
use crate::txn::pins::Waiter;
use crate::{Fault, Table};

pub const SUMMARY_KEY: &[u8] = &[0];
pub const CLIENTS: u8 = 1;
pub const RECORDS: u8 = 2;
pub const DEADLINES: u8 = 3;
pub const LEASES: u8 = 4;
pub const CLAIMS: u8 = 5;
pub const LEASE_KEYS: u8 = 6;
pub const HISTORY: u8 = 7;
pub const TAGS: u8 = 8;
pub const TICKETS: u8 = 9;
pub const INVALIDATIONS: u8 = 10;
pub const BLOOMS: u8 = 11;
pub const BLOOM_PAGES: u8 = 12;
pub const ELEMENTS: u8 = 13;
pub const DEAD_COLLECTIONS: u8 = 14;
pub const COPIES: u8 = 15;
pub const PREPARED: u8 = 16;
pub const DECISIONS: u8 = 17;
pub const FIELD_DEADLINES: u8 = 18;

/// A record whose value is plain bytes.
const KIND_BYTES: u8 = 1;
/// The same, with a lease in place of the deadline.
const KIND_EPHEMERAL: u8 = 2;
/// Filled into a cache. Before its value come a byte for "not found", its stale period (u64), the
/// length of its tags (u16), and those.
const KIND_CACHED: u8 = 3;
/// A collection. A [`Header`] stands in place of its value.
const KIND_COLLECTION: u8 = 4;
const HEADER_BYTES: usize = 17;
const CACHED_BYTES: usize = 11;

#[derive(Clone, PartialEq, Message)]
pub struct Summary {
    /// The highest of any entry so far. It decides the rules, and is the version of this format.
    #[prost(uint32, tag = "1")]
    pub feature_level: u32,
    #[prost(uint64, tag = "2")]
    pub time_us: u64,
    #[prost(uint64, tag = "3")]
    pub revision: u64,
    #[prost(uint64, tag = "4")]
    pub keys: u64,
    #[prost(uint64, tag = "5")]
    pub bytes: u64,
    /// No deadline in the index is earlier. Unset only if the index is empty.
    #[prost(uint64, optional, tag = "6")]
    pub next_deadline_us: Option<u64>,
    #[prost(message, repeated, tag = "7")]
    pub tombstones: Vec<Tombstone>,
    /// From the latest command that had limits.
    #[prost(uint32, tag = "8")]
    pub history_bytes: u32,
    /// Of the latest change, as of the last save.
    #[prost(uint64, tag = "9")]
    pub position: u64,
    /// Of the namespaces that have keys.
    #[prost(btree_map = "string, message", tag = "10")]
    pub sizes: BTreeMap<String, Size>,
    /// Of those that were given settings.
    #[prost(btree_map = "string, message", tag = "11")]
    pub budgets: BTreeMap<String, Budget>,
    /// Builds of Bloom filters whose pages await the sweep.
    #[prost(uint64, repeated, tag = "12")]
    pub dead_builds: Vec<u64>,
    /// When an item was last added to any filter, or to none.
    #[prost(uint64, tag = "13")]
    pub bloom_added_at_us: u64,
    /// The id of the latest collection.
    #[prost(uint64, tag = "14")]
    pub last_collection: u64,
    #[prost(bool, tag = "15")]
    pub has_dead_collections: bool,
    /// Writes that wait for pins, in the order that they came.
    #[prost(message, repeated, tag = "16")]
    pub waiters: Vec<Waiter>,
    #[prost(message, optional, tag = "17")]
    pub cut: Option<Cut>,
    /// Of cuts that have ended.
    #[prost(bool, tag = "18")]
    pub has_dead_copies: bool,
    // From level 2, sweeps go on from these three. An engine keeps deleted keys for a while, so a
    // sweep that started at the head of its range would walk over all that it has done.
    /// No deleted collection has a lower number.
    #[prost(uint64, tag = "19")]
    pub next_dead_collection: u64,
    #[prost(bytes = "bytes", tag = "20")]
    pub next_dead_copy: Bytes,
    /// Of the first of `dead_builds`.
    #[prost(bytes = "bytes", tag = "21")]
    pub next_dead_page: Bytes,
    /// As `next_deadline_us`, for hashes' fields.
    #[prost(uint64, optional, tag = "22")]
    pub next_field_deadline_us: Option<u64>,
    // These three count from level 2.
    /// Of the namespaces that have keys with a TTL.
    #[prost(btree_map = "string, uint64", tag = "23")]
    pub expiring_keys: BTreeMap<String, u64>,
    #[prost(uint64, tag = "24")]
    pub expired_keys: u64,
    #[prost(uint64, tag = "25")]
    pub evicted_keys: u64,
}

/// A bulk delete that is not swept yet. Records under `prefix` older than `revision` are dead.
#[derive(Clone, PartialEq, Message)]
pub struct Tombstone {
    #[prost(bytes = "bytes", tag = "1")]
    pub prefix: Bytes,
    #[prost(uint64, tag = "2")]
    pub revision: u64,
    /// Where its sweep goes on.
    #[prost(bytes = "bytes", tag = "3")]
    pub next_key: Bytes,
    /// If not empty, it kills only the records with this tag, and its sweep goes by their index.
    #[prost(bytes = "bytes", tag = "4")]
    pub tag: Bytes,
}

impl Tombstone {
    /// Whether it kills a record of this age under `key`, if that has the tag.
    fn reaches(&self, key: &[u8], version: u64) -> bool {
        version < self.revision && key.starts_with(&self.prefix)
    }
}

impl Summary {
    pub fn parse(bytes: Bytes) -> Result<Self, Fault> {
        match Self::decode(bytes) {
            Ok(summary) if summary.feature_level > FEATURE_LEVEL => {
                Err(Fault::NewerLevel(summary.feature_level))
            }
            Ok(summary) if summary.feature_level > 0 => Ok(summary),
            _ => Err(Fault::Malformed("a shard's summary cannot be decoded")),
        }
    }

    /// Entries of level 1 must store exactly what release 0.1.0 stores: old logs hold them, and old
    /// replicas apply them beside new ones. Every rule that differs asks this.
    pub fn is_level_1(&self) -> bool {
        self.feature_level == 1
    }

    pub fn next_revision(&self) -> u64 {
        self.revision.saturating_add(1).max(self.time_us)
    }

    pub fn take_revision(&mut self) -> u64 {
        self.revision = self.next_revision();
        self.revision
    }

    pub fn take_collection_id(&mut self) -> u64 {
        self.last_collection = self.last_collection.saturating_add(1);
        self.last_collection
    }

    /// Whether a prefix delete has killed this record.
    pub fn has_deleted(&self, key: &[u8], version: u64) -> bool {
        self.tombstones.iter().any(|t| t.tag.is_empty() && t.reaches(key, version))
    }

    /// Whether the invalidation of one of its tags has.
    pub fn has_invalidated(&self, key: &[u8], version: u64, tags: &Tags) -> bool {
        self.tombstones.iter().any(|t| t.reaches(key, version) && tags.contains(&t.tag))
    }
}

/// Stored as a kind byte, the version, the deadline (0 for none) or lease, and the value.
#[derive(Clone, Debug, PartialEq)]
pub struct Record {
    pub version: u64,
    pub life: Life,
    pub value: Bytes,
    pub cached: Option<Cached>,
    pub header: Option<Box<Header>>,
}

/// What a collection's record holds.
#[derive(Clone, PartialEq, Message)]
pub struct Header {
    #[prost(message, required, tag = "1")]
    pub collection: v1::Collection,
    /// Begins the keys of its elements. 0 until it is committed, and while it is packed.
    #[prost(uint64, tag = "2")]
    pub id: u64,
    /// Of its elements' names and values.
    #[prost(uint64, tag = "3")]
    pub bytes: u64,
    /// Elements that were removed under this id. Not counted at level 1, or for a list.
    #[prost(uint64, tag = "4")]
    pub removed: u64,
    /// All elements of a small collection. Empty if they have keys of their own.
    #[prost(bytes = "bytes", tag = "5")]
    pub packed: Bytes,
    /// No field expires earlier. 0 if none does.
    #[prost(uint64, tag = "6")]
    pub field_deadline_us: u64,
}

/// What a fill adds to a record.
#[derive(Clone, Debug, PartialEq)]
pub struct Cached {
    /// Only a lookup sees such a record.
    pub not_found: bool,
    /// It is stale for this long before its deadline.
    pub stale_ms: u64,
    pub tags: Tags,
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum Life {
    #[default]
    Endless,
    Until {
        deadline_us: u64,
    },
    Lease(u64),
}

impl Life {
    pub fn deadline_us(self) -> Option<u64> {
        if let Self::Until { deadline_us } = self { Some(deadline_us) } else { None }
    }

    /// The record's entry in the index by which it is swept.
    pub fn index_key(self, record_key: &[u8]) -> Option<Bytes> {
        match self {
            Self::Endless => None,
            Self::Until { deadline_us } => Some(numbered_key(DEADLINES, deadline_us, record_key)),
            Self::Lease(id) => Some(numbered_key(LEASE_KEYS, id, record_key)),
        }
    }
}

impl Record {
    /// What `table` holds under a record's key, alive or not.
    pub fn load(table: &impl Table, key: &[u8]) -> Result<Option<Self>, Fault> {
        table.get(key)?.map(Self::parse).transpose()
    }

    /// What it counts for in a budget, beside its key.
    pub fn value_bytes(&self) -> u64 {
        self.header.as_ref().map_or(self.value.len() as u64, |header| header.bytes)
    }

    pub fn field_deadline_us(&self) -> Option<u64> {
        self.header.as_ref().map(|header| header.field_deadline_us).filter(|&at_us| at_us != 0)
    }

    pub fn is_not_found(&self) -> bool {
        self.cached.as_ref().is_some_and(|cached| cached.not_found)
    }

    /// Copies the value, so that a stored record never keeps a network buffer alive.
    pub fn to_bytes(&self) -> Bytes {
        let extra = self.cached.as_ref().map_or(0, |cached| CACHED_BYTES + cached.tags.0.len());
        let body = self.header.as_ref().map_or(self.value.len(), |header| header.encoded_len());
        let mut bytes = Vec::with_capacity(HEADER_BYTES + extra + body);
        let (kind, life) = match (self.life, &self.cached) {
            (Life::Lease(id), _) => (KIND_EPHEMERAL, id),
            (life, _) if self.header.is_some() => {
                (KIND_COLLECTION, life.deadline_us().unwrap_or(0))
            }
            (life, None) => (KIND_BYTES, life.deadline_us().unwrap_or(0)),
            (life, Some(_)) => (KIND_CACHED, life.deadline_us().unwrap_or(0)),
        };
        bytes.put_u8(kind);
        bytes.put_u64_le(self.version);
        bytes.put_u64_le(life);
        if let (KIND_CACHED, Some(Cached { not_found, stale_ms, tags })) = (kind, &self.cached) {
            bytes.put_u8((*not_found).into());
            bytes.put_u64_le(*stale_ms);
            bytes.put_u16_le(tags.0.len() as u16);
            bytes.put_slice(&tags.0);
        }
        match &self.header {
            Some(header) => header.encode_raw(&mut bytes),
            None => bytes.put_slice(&self.value),
        }
        bytes.into()
    }

    pub fn parse(mut bytes: Bytes) -> Result<Self, Fault> {
        let short = || Fault::Malformed("a record has a short header");
        if bytes.len() < HEADER_BYTES {
            return Err(short());
        }
        let (kind, version) = (bytes.get_u8(), bytes.get_u64_le());
        let life = match (kind, bytes.get_u64_le()) {
            (KIND_BYTES | KIND_CACHED | KIND_COLLECTION, 0) => Life::Endless,
            (KIND_BYTES | KIND_CACHED | KIND_COLLECTION, deadline_us) => {
                Life::Until { deadline_us }
            }
            (KIND_EPHEMERAL, id) => Life::Lease(id),
            _ => return Err(Fault::Malformed("a record is of an unknown kind")),
        };
        let cached = match kind {
            KIND_CACHED => Some(Cached::take(&mut bytes).ok_or_else(short)?),
            _ => None,
        };
        let header = (kind == KIND_COLLECTION).then(|| Header::decode(std::mem::take(&mut bytes)));
        let header =
            header.transpose().map_err(|_| Fault::Malformed("a collection is undecodable"))?;
        Ok(Self { version, life, value: bytes, cached, header: header.map(Box::new) })
    }
}

impl Cached {
    fn take(bytes: &mut Bytes) -> Option<Self> {
        let not_found = bytes.try_get_u8().ok().filter(|&flag| flag <= 1)? == 1;
        let stale_ms = bytes.try_get_u64_le().ok()?;
        let length = usize::from(bytes.try_get_u16_le().ok()?);
        let tags = Tags((length <= bytes.len()).then(|| bytes.split_to(length))?);
        Some(Self { not_found, stale_ms, tags })
    }
}

/// Whether replicas at one index must agree on this key. One that restarted may have less history.
pub fn is_alike_on_replicas(key: &[u8]) -> bool {
    key.first() != Some(&HISTORY)
}

pub fn record_key(namespace: &str, key: &[u8]) -> Vec<u8> {
    [&[RECORDS], namespace_or_default(namespace).as_bytes(), &[0], key].concat()
}

/// The namespace of a record's key, or "" if it has none.
pub fn namespace_of(record_key: &[u8]) -> &str {
    split_record_key(record_key).map_or("", |(name, _)| name)
}

/// The namespace and the user's key.
pub fn split_record_key(record_key: &[u8]) -> Result<(&str, &[u8]), Fault> {
    let (head, key) = record_key.split_at(record_key.len() - user_key_len(record_key));
    match head {
        [RECORDS, name @ .., 0] if let Ok(name) = str::from_utf8(name) => Ok((name, key)),
        _ => Err(Fault::Malformed("a record's key has no namespace")),
    }
}

/// Names a lock within its shard.
pub fn lock_key(namespace: &str, name: &[u8]) -> Bytes {
    [namespace_or_default(namespace).as_bytes(), &[0], name].concat().into()
}

/// The length of the user's key within a record's key.
pub fn user_key_len(record_key: &[u8]) -> usize {
    record_key.iter().position(|&byte| byte == 0).map_or(0, |end| record_key.len() - end - 1)
}

pub fn numbered_key(tag: u8, number: u64, rest: &[u8]) -> Bytes {
    [&[tag][..], &number.to_be_bytes(), rest].concat().into()
}

pub fn client_key(client: u64) -> Bytes {
    numbered_key(CLIENTS, client, &[])
}

/// Splits a [`numbered_key`] into its number and the rest.
pub fn split_numbered(mut key: Bytes) -> Result<(u64, Bytes), Fault> {
    let number = key.try_get_u8().and_then(|_| key.try_get_u64());
    Ok((number.map_err(|_| Fault::Malformed("an index key is too short"))?, key))
}

/// The first key after all that start with `prefix`, whose tag byte is never 0xFF.
pub fn prefix_end(prefix: &[u8]) -> Vec<u8> {
    let mut end = prefix.to_vec();
    while end.pop_if(|byte| *byte == 0xFF).is_some() {}
    if let Some(last) = end.last_mut() {
        *last += 1;
    }
    end
}
