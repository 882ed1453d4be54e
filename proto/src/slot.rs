//! Key to slot by Redis Cluster's rule, and slot to shard.

use std::ops::Range;

pub const SLOTS: u32 = 16_384;

static CRC16: crc::Crc<u16, crc::Table<16>> =
    crc::Crc::<u16, crc::Table<16>>::new(&crc::CRC_16_XMODEM);

/// What stands between a key's first `{` and the next `}`, if that is not empty.
fn hash_tag(key: &[u8]) -> Option<&[u8]> {
    let rest = &key[key.iter().position(|&b| b == b'{')? + 1..];
    Some(&rest[..rest.iter().position(|&b| b == b'}')?]).filter(|tag| !tag.is_empty())
}

pub fn slot_of(key: &[u8]) -> u32 {
    u32::from(CRC16.checksum(hash_tag(key).unwrap_or(key))) % SLOTS
}

pub fn shard_of(key: &[u8], shards: u32) -> u32 {
    slot_of(key) * shards / SLOTS
}

/// The shards that can hold keys with this prefix: only one, if it contains a whole hash tag.
pub fn shards_of_prefix(prefix: &[u8], shards: u32) -> Range<u32> {
    if hash_tag(prefix).is_none() {
        return 0..shards;
    }
    let shard = shard_of(prefix, shards);
    shard..shard + 1
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn slots_match_redis_cluster() {
        assert_eq!(slot_of(b"123456789"), 0x31C3);
        assert_eq!(slot_of(b"foo"), 12182);
        assert_eq!(slot_of(b""), 0);
        assert_eq!(slot_of(b"a{foo}b{bar}"), slot_of(b"foo"));
        assert_eq!(slot_of(b"foo{{bar}}zap"), slot_of(b"{bar"));
        assert_eq!(hash_tag(b"foo{}{bar}"), None);
        assert_eq!(hash_tag(b"}foo{"), None);
    }

    #[test]
    fn only_a_whole_tag_narrows_a_prefix() {
        assert_eq!(shards_of_prefix(b"user:{foo", 16), 0..16);
        assert_eq!(shards_of_prefix(b"user:{foo}", 16), 11..12);
    }
}
