//! The stored form of a value: its bytes, a format version, and a checksum that covers the key too.

use bytes::{BufMut, Bytes};

use crate::{Error, Result};

const FORMAT: u8 = 1;
/// In place of the format, it marks a record that only says where the real one is.
const POINTER: u8 = 0;
const TRAILER_BYTES: usize = 5;
/// A shorter value is copied out, so that keeping it does not keep one of the engine's blocks.
const MIN_SHARED_VALUE_BYTES: usize = 16 << 10;

fn checksum(key: &[u8], value_and_format: &[u8]) -> u32 {
    // Starting from the key's length fixes where the key ends and the value begins.
    let mut hasher = crc32fast::Hasher::new_with_initial(key.len() as u32);
    hasher.update(key);
    hasher.update(value_and_format);
    hasher.finalize()
}

pub(crate) fn encode(key: &[u8], value: &[u8]) -> Bytes {
    encode_as(FORMAT, key, value)
}

pub(crate) fn encode_pointer(key: &[u8], pointer: &[u8]) -> Bytes {
    encode_as(POINTER, key, pointer)
}

/// What an intact pointer holds. `None` for any other record.
pub(crate) fn pointer_in<'a>(key: &[u8], record: &'a [u8]) -> Option<&'a [u8]> {
    let (body, crc) = record.split_last_chunk()?;
    body.strip_suffix(&[POINTER]).filter(|_| u32::from_le_bytes(*crc) == checksum(key, body))
}

/// The checksum that a record states, which is not verified.
pub(crate) fn stated_checksum(record: &[u8]) -> u32 {
    record.last_chunk().map_or(0, |crc| u32::from_le_bytes(*crc))
}

fn encode_as(format: u8, key: &[u8], value: &[u8]) -> Bytes {
    let mut record = Vec::with_capacity(value.len() + TRAILER_BYTES);
    record.put_slice(value);
    record.put_u8(format);
    record.put_u32_le(checksum(key, &record));
    record.into()
}

/// Returns the record's value and checksum. `path` names the engine in an error.
pub(crate) fn verify<'a>(path: &str, key: &[u8], record: &'a [u8]) -> Result<(&'a [u8], u32)> {
    if let Some((body, crc)) = record.split_last_chunk()
        && let Some((&format, value)) = body.split_last()
        && let crc = u32::from_le_bytes(*crc)
        && crc == checksum(key, body)
    {
        if format == FORMAT {
            return Ok((value, crc));
        }
        if format > FORMAT {
            let (found, supported) = (format.into(), FORMAT.into());
            return Err(Error::NewerFormat { path: path.to_owned(), found, supported });
        }
    }
    // The key stays out of the message, since it may hold a session's id.
    Err(Error::damaged(path, "a record fails its checksum"))
}

pub(crate) fn decode(path: &str, key: &[u8], record: &Bytes) -> Result<Bytes> {
    let (value, _) = verify(path, key, record)?;
    Ok(if value.len() < MIN_SHARED_VALUE_BYTES {
        Bytes::copy_from_slice(value)
    } else {
        record.slice_ref(value)
    })
}

/// Reads a bookkeeping record that holds one number.
pub(crate) fn decode_u64(path: &str, key: &[u8], record: &[u8]) -> Result<u64> {
    let number = verify(path, key, record)?.0.try_into().map(u64::from_le_bytes);
    number.map_err(|_| Error::damaged(path, "a bookkeeping record has the wrong length"))
}
