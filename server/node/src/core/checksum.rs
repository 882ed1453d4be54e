//! A message behind its CRC-32, for what is passed on or kept apart from the log's own checksums.

use bytes::Bytes;
use prost::Message;

const CHECKSUM_BYTES: usize = 4;

pub fn encode(message: &impl Message) -> Bytes {
    let body = message.encode_to_vec();
    [&crc32fast::hash(&body).to_le_bytes(), &body[..]].concat().into()
}

pub fn is_intact(data: &[u8]) -> bool {
    data.split_first_chunk::<CHECKSUM_BYTES>()
        .is_some_and(|(checksum, body)| *checksum == crc32fast::hash(body).to_le_bytes())
}

pub fn decode<M: Message + Default>(data: &Bytes) -> Option<M> {
    M::decode(is_intact(data).then(|| data.slice(CHECKSUM_BYTES..))?).ok()
}
