//! How a shard's state is laid out in its table. This is a stored format.
//!
//! | Key | Value |
//! |---|---|
//! | `0` | [`Summary`] |
//! | `1` client | that client's part of the retry table |
//! | `2` namespace `0` key | [`Record`] |
//! | `3` deadline, record's key | empty: the expiry index |
//! | `4` lease | that lease, as in `leases.rs` |
//! | `5` lease, claim | that claim on a lock, as in `locks.rs` |
//! | `6` lease, record's key | empty: the index of ephemeral keys |
//! | `7` position | the changes after that position, as in `history.rs` |
//!
//! Numbers in keys are big-endian, so that they sort.

use bytes::{Buf, BufMut, Bytes};
use prost::Message;
use ringkeep_proto::namespace_or_default;

use crate::Fault;

pub const FORMAT_VERSION: u32 = 1;

pub const SUMMARY_KEY: &[u8] = &[0];
pub const CLIENTS: u8 = 1;
const RECORDS: u8 = 2;
pub const DEADLINES: u8 = 3;
pub const LEASES: u8 = 4;
pub const CLAIMS: u8 = 5;
pub const LEASE_KEYS: u8 = 6;
pub const HISTORY: u8 = 7;

/// A record whose value is plain bytes.
const KIND_BYTES: u8 = 1;
/// The same, with a lease in place of the deadline.
const KIND_EPHEMERAL: u8 = 2;
const HEADER_BYTES: usize = 17;

#[derive(Clone, PartialEq, Message)]
pub struct Summary {
    #[prost(uint32, tag = "1")]
    pub format_version: u32,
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
}

/// A prefix delete that is not swept yet. Records under `prefix` older than `revision` are dead.
#[derive(Clone, PartialEq, Message)]
pub struct Tombstone {
    #[prost(bytes = "bytes", tag = "1")]
    pub prefix: Bytes,
    #[prost(uint64, tag = "2")]
    pub revision: u64,
    /// Where its sweep goes on.
    #[prost(bytes = "bytes", tag = "3")]
    pub next_key: Bytes,
}

impl Summary {
    pub fn parse(bytes: Bytes) -> Result<Self, Fault> {
        match Self::decode(bytes) {
            Ok(summary) if summary.format_version == FORMAT_VERSION => Ok(summary),
            Ok(summary) if summary.format_version > FORMAT_VERSION => {
                Err(Fault::NewerFormat(summary.format_version))
            }
            _ => Err(Fault::Malformed("a shard's summary cannot be decoded")),
        }
    }

    pub fn next_revision(&self) -> u64 {
        self.revision.saturating_add(1).max(self.time_us)
    }

    pub fn take_revision(&mut self) -> u64 {
        self.revision = self.next_revision();
        self.revision
    }

    /// Whether a prefix delete has killed this record.
    pub fn has_deleted(&self, key: &[u8], version: u64) -> bool {
        self.tombstones.iter().any(|t| version < t.revision && key.starts_with(&t.prefix))
    }
}

/// Stored as a kind byte, the version, the deadline (0 for none) or lease, and the value.
#[derive(Clone, Debug, PartialEq)]
pub struct Record {
    pub version: u64,
    pub life: Life,
    pub value: Bytes,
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
    /// Copies the value, so that a stored record never keeps a network buffer alive.
    pub fn to_bytes(&self) -> Bytes {
        let mut bytes = Vec::with_capacity(HEADER_BYTES + self.value.len());
        let (kind, life) = match self.life {
            Life::Endless => (KIND_BYTES, 0),
            Life::Until { deadline_us } => (KIND_BYTES, deadline_us),
            Life::Lease(id) => (KIND_EPHEMERAL, id),
        };
        bytes.put_u8(kind);
        bytes.put_u64_le(self.version);
        bytes.put_u64_le(life);
        bytes.put_slice(&self.value);
        bytes.into()
    }

    pub fn parse(mut bytes: Bytes) -> Result<Self, Fault> {
        if bytes.len() < HEADER_BYTES {
            return Err(Fault::Malformed("a record has a short header"));
        }
        let (kind, version) = (bytes.get_u8(), bytes.get_u64_le());
        let life = match (kind, bytes.get_u64_le()) {
            (KIND_BYTES, 0) => Life::Endless,
            (KIND_BYTES, deadline_us) => Life::Until { deadline_us },
            (KIND_EPHEMERAL, id) => Life::Lease(id),
            _ => return Err(Fault::Malformed("a record is of an unknown kind")),
        };
        Ok(Self { version, life, value: bytes })
    }
}

/// Whether replicas at one index must agree on this key. One that restarted may have less history.
pub fn is_alike_on_replicas(key: &[u8]) -> bool {
    key.first() != Some(&HISTORY)
}

pub fn record_key(namespace: &str, key: &[u8]) -> Vec<u8> {
    [&[RECORDS], namespace_or_default(namespace).as_bytes(), &[0], key].concat()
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
