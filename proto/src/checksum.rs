//! Bytes with their CRC-32, for what is passed on or kept apart from the log's own checksums. The
//! stored formats fix whether it comes before or after them.

use bytes::Bytes;
use prost::Message;

pub const BYTES: usize = 4;

pub fn of(body: &[u8]) -> [u8; BYTES] {
    crc32fast::hash(body).to_le_bytes()
}

/// The checksum, and then the message.
pub fn encode(message: &impl Message) -> Bytes {
    encode_with(message, of).into()
}

/// For a format that derives its checksum from the usual one.
pub fn encode_with(message: &impl Message, checksum: impl FnOnce(&[u8]) -> [u8; BYTES]) -> Vec<u8> {
    let mut data = Vec::with_capacity(BYTES + message.encoded_len());
    data.extend([0; BYTES]);
    message.encode_raw(&mut data);
    let checksum = checksum(&data[BYTES..]);
    data[..BYTES].copy_from_slice(&checksum);
    data
}

pub fn is_intact(data: &[u8]) -> bool {
    data.split_first_chunk().is_some_and(|(checksum, body)| *checksum == of(body))
}

pub fn decode<M: Message + Default>(data: &Bytes) -> Option<M> {
    M::decode(is_intact(data).then(|| data.slice(BYTES..))?).ok()
}

/// The body, and then the checksum.
pub fn append(mut body: Vec<u8>) -> Vec<u8> {
    body.extend(of(&body));
    body
}

/// The body of what [`append`] made, unless it is damaged.
pub fn strip(data: &[u8]) -> Option<&[u8]> {
    let (body, checksum) = data.split_last_chunk()?;
    (*checksum == of(body)).then_some(body)
}
