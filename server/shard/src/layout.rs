//! How a shard's state is laid out in its table. This is a stored format.
//!
//! | Key | Value |
//! |---|---|
//! | `0` | [`Summary`] |
//! | `1` client | that client's part of the retry table |
//! | `2` namespace `0` key | [`Record`] |
//! | `3` deadline, record's key | empty: the expiry index |
//!
//! Numbers in keys are big-endian, so that they sort.

use bytes::{Buf, BufMut, Bytes};
use prost::Message;
use ringkeep_proto::DEFAULT_NAMESPACE;

use crate::Fault;

pub const FORMAT_VERSION: u32 = 1;

pub const SUMMARY_KEY: &[u8] = &[0];
pub const CLIENTS: u8 = 1;
const RECORDS: u8 = 2;
pub const DEADLINES: u8 = 3;

/// A record whose value is plain bytes.
const KIND_BYTES: u8 = 1;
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
}

/// Stored as a kind byte, the version, the deadline (0 for none), and the value.
#[derive(Clone, Debug, PartialEq)]
pub struct Record {
    pub version: u64,
    pub deadline_us: Option<u64>,
    pub value: Bytes,
}

impl Record {
    /// Copies the value, so that a stored record never keeps a network buffer alive.
    pub fn to_bytes(&self) -> Bytes {
        let mut bytes = Vec::with_capacity(HEADER_BYTES + self.value.len());
        bytes.put_u8(KIND_BYTES);
        bytes.put_u64_le(self.version);
        bytes.put_u64_le(self.deadline_us.unwrap_or(0));
        bytes.put_slice(&self.value);
        bytes.into()
    }

    pub fn parse(mut bytes: Bytes) -> Result<Self, Fault> {
        if bytes.len() < HEADER_BYTES || bytes.get_u8() != KIND_BYTES {
            return Err(Fault::Malformed("a record has a short header or an unknown kind"));
        }
        let version = bytes.get_u64_le();
        let deadline_us = Some(bytes.get_u64_le()).filter(|&deadline| deadline != 0);
        Ok(Self { version, deadline_us, value: bytes })
    }
}

pub fn record_key(namespace: &str, key: &[u8]) -> Vec<u8> {
    let namespace = if namespace.is_empty() { DEFAULT_NAMESPACE } else { namespace };
    [&[RECORDS], namespace.as_bytes(), &[0], key].concat()
}

/// The length of the user's key within a record's key.
pub fn user_key_len(record_key: &[u8]) -> usize {
    record_key.iter().position(|&byte| byte == 0).map_or(0, |end| record_key.len() - end - 1)
}

pub fn deadline_key(deadline_us: u64, record_key: &[u8]) -> Bytes {
    [&[DEADLINES][..], &deadline_us.to_be_bytes(), record_key].concat().into()
}

pub fn client_key(client: u64) -> Bytes {
    [&[CLIENTS][..], &client.to_be_bytes()].concat().into()
}

/// Splits a deadline key or a client key into its number and the rest.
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
