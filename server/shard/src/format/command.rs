//! What a log entry holds. This is a stored format: tags are never changed or reused.

use bytes::{Buf, Bytes};
use prost::Message;
use ringkeep_proto::v1::{Operation, WriteId};
use ringkeep_proto::{FEATURE_LEVEL, checksum, levels};

use crate::{Eviction, Expiry, Fault, Shortage};

#[derive(Clone, PartialEq, Message)]
pub struct Command {
    /// The leader's cluster time. A command may carry nothing else.
    #[prost(fixed64, tag = "1")]
    pub time_us: u64,
    /// Validated by the leader.
    #[prost(message, repeated, tag = "2")]
    pub writes: Vec<Write>,
    /// Set whenever there are writes.
    #[prost(message, optional, tag = "3")]
    pub limits: Option<Limits>,
    /// After the writes, look at up to this many keys that may be dead.
    #[prost(uint32, tag = "4")]
    pub sweep_keys: u32,
    /// Every replica hashes its state as it is after this command.
    #[prost(bool, tag = "5")]
    pub digest: bool,
    /// After the writes, end these leases and broken claims.
    #[prost(message, repeated, tag = "6")]
    pub expiries: Vec<Expiry>,
    /// The shard's number, which goes into lease ids. Set whenever there are writes.
    #[prost(uint32, tag = "7")]
    pub shard: u32,
    /// After the writes, evict these for as long as their cache is over its share.
    #[prost(message, repeated, tag = "8")]
    pub evictions: Vec<Eviction>,
    /// The feature level whose rules apply from this entry on. Level 1 is left out, as 0.
    #[prost(uint32, tag = "9")]
    pub feature_level: u32,
    /// Set while the disk of one of the shard's nodes is short of room.
    #[prost(message, optional, tag = "10")]
    pub shortage: Option<Shortage>,
    /// With evictions: the most that the disks let one cache keep on this shard.
    #[prost(uint64, optional, tag = "11")]
    pub cache_limit_bytes: Option<u64>,
    /// Every replica hashes a slice of its state as it is after this command, from this key on.
    #[prost(bytes = "bytes", optional, tag = "12")]
    pub scrub_from: Option<Bytes>,
    /// About how long that slice is.
    #[prost(uint32, tag = "13")]
    pub scrub_bytes: u32,
}

levels! {
    message Command { time_us writes limits sweep_keys digest expiries shard evictions }
        feature_level: 2 shortage: 2 cache_limit_bytes: 2 scrub_from: 2 scrub_bytes: 2;
    message Write { id operation } unit: 2;
    message Limits {
        retry_entries retry_bytes tombstones eager_delete_keys history_bytes leases claim_bytes
        lock_waiters fill_bytes transaction_bytes
    };
    message Expiry { lease_id claim_id renewals };
    message Eviction { record_key version };
}

/// All of a command that a release can read whatever its level.
#[derive(Message)]
struct Stamp {
    #[prost(uint32, tag = "9")]
    feature_level: u32,
}

#[derive(Clone, PartialEq, Message)]
pub struct Write {
    #[prost(message, optional, tag = "1")]
    pub id: Option<WriteId>,
    #[prost(message, optional, tag = "2")]
    pub operation: Option<Operation>,
    /// Set if the operation is a transaction with the effects of Redis commands.
    #[prost(message, optional, tag = "3")]
    pub unit: Option<UnitEffects>,
}

/// See `txn/units.rs`.
#[derive(Clone, PartialEq, Message)]
pub struct UnitEffects {
    /// The outcome, if the effects hold.
    #[prost(bytes = "bytes", tag = "1")]
    pub reply: Bytes,
    /// So many writes just before this one, in the same entry, must all be effects that held.
    #[prost(uint32, tag = "2")]
    pub follows: u32,
}

/// Bounds that decide whether a write is refused, so the leader's must hold on every replica.
#[derive(Clone, Copy, PartialEq, Message)]
pub struct Limits {
    /// Clients and outcomes in the retry table.
    #[prost(uint32, tag = "1")]
    pub retry_entries: u32,
    /// Bytes of outcomes in the retry table. Only a write with a large outcome waits for room, so
    /// one large previous value does not hold up the others.
    #[prost(uint32, tag = "2")]
    pub retry_bytes: u32,
    /// Deletes by prefix or tag that are still being swept.
    #[prost(uint32, tag = "3")]
    pub tombstones: u32,
    /// Keys that a prefix delete removes at once. Only a larger one leaves a tombstone.
    #[prost(uint32, tag = "4")]
    pub eager_delete_keys: u32,
    /// Bytes of past changes that are kept for watches.
    #[prost(uint32, tag = "5")]
    pub history_bytes: u32,
    #[prost(uint32, tag = "6")]
    pub leases: u32,
    /// What all holders and waiters of locks may be charged.
    #[prost(uint32, tag = "7")]
    pub claim_bytes: u32,
    /// Of one lock.
    #[prost(uint32, tag = "8")]
    pub lock_waiters: u32,
    /// What all tickets may be charged; and so may all holds and repeats.
    #[prost(uint32, tag = "9")]
    pub fill_bytes: u32,
    /// What all prepared transactions may be charged, but for the last; and so may all decisions.
    #[prost(uint32, tag = "10")]
    pub transaction_bytes: u32,
}

impl Limits {
    pub const STANDARD: Self = Self {
        retry_entries: 65_536,
        retry_bytes: 16 << 20,
        tombstones: 64,
        eager_delete_keys: 128,
        history_bytes: 1 << 20,
        leases: 65_536,
        claim_bytes: 56 << 20,
        lock_waiters: 10_000,
        fill_bytes: 16 << 20,
        transaction_bytes: 16 << 20,
    };
}

/// Release 0.1.0 would skip the level as an unknown field, and apply the entry by its own rules. So
/// above level 1 the checksum is inverted, and that release drops the message that brings the entry.
fn entry_checksum(body: &[u8], feature_level: u32) -> [u8; checksum::BYTES] {
    checksum::of(body).map(|byte| if feature_level > 1 { !byte } else { byte })
}

impl Command {
    /// The data of a log entry: a checksum, which goes with it from the leader to every state
    /// machine, and then the command.
    pub fn to_entry(&self) -> Vec<u8> {
        checksum::encode_with(self, |body| entry_checksum(body, self.feature_level))
    }

    /// The feature level of an entry that is [intact](Self::is_intact).
    pub fn level_of(data: &[u8]) -> u32 {
        let stamp = Stamp::decode(data.get(checksum::BYTES..).unwrap_or_default());
        stamp.map_or(1, |stamp| stamp.feature_level.max(1))
    }

    /// Whether `data` is as a leader made it. Raft's own entries are empty.
    pub fn is_intact(data: &[u8]) -> bool {
        match data.split_first_chunk() {
            Some((stored, body)) => *stored == entry_checksum(body, Self::level_of(data)),
            None => data.is_empty(),
        }
    }

    pub fn from_entry(mut data: Bytes) -> Result<Self, Fault> {
        if !Self::is_intact(&data) {
            return Err(Fault::Malformed("a log entry fails its checksum"));
        }
        let level = Self::level_of(&data);
        if level > FEATURE_LEVEL {
            return Err(Fault::NewerLevel(level));
        }
        data.advance(data.len().min(checksum::BYTES));
        Self::decode(data).map_err(|_| Fault::Malformed("a log entry cannot be decoded"))
    }
}
