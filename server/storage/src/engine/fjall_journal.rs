//! Cuts a torn batch from fjall's newest journal.
//!
//! A power cut can keep the end of an unsynced batch and lose a page in its middle. fjall then
//! refuses to open, although nothing synced was lost. Cutting the journal at that batch leaves a
//! prefix of the batches, as fjall does by itself for other tears. This reads fjall's format 3.

use std::{fs, path::Path};

use bytes::Buf;

use crate::{Result, disk::list_dir, error::IoContext};

const START: u8 = 1;
const ITEM: u8 = 2;
const END: u8 = 3;

pub(super) fn cut_torn_tail(dir: &Path) -> Result<()> {
    let names = list_dir(dir)?;
    let numbers = names.iter().filter_map(|name| name.strip_suffix(".jnl")?.parse::<u64>().ok());
    let Some(newest) = numbers.max() else { return Ok(()) };
    let path = dir.join(format!("{newest}.jnl"));
    let journal = fs::read(&path).context("read", &path)?;
    let mut rest = &journal[..];
    while let Some(after) = skip_batch(rest) {
        rest = after;
    }
    let file = fs::File::options().write(true).open(&path).context("open", &path)?;
    file.set_len((journal.len() - rest.len()) as u64).context("truncate", &path)?;
    file.sync_all().context("sync", &path)
}

/// What follows the first batch of `input`, if that batch is whole.
fn skip_batch(input: &[u8]) -> Option<&[u8]> {
    let mut input = input.strip_prefix(&[START])?;
    let count = input.try_get_u32_le().ok()?;
    let _sequence_number = input.try_get_u64_le().ok()?;
    let items = input;
    for _ in 0..count {
        // The value's type, its compression and its keyspace come before the lengths.
        input = input.strip_prefix(&[ITEM])?.get(1 + 1 + 8..)?;
        let key_bytes = usize::from(input.try_get_u16_le().ok()?);
        let _uncompressed_bytes = input.try_get_u32_le().ok()?;
        let value_bytes = input.try_get_u32_le().ok()? as usize;
        input = input.get(key_bytes + value_bytes..)?;
    }
    let checksum = xxhash_rust::xxh3::xxh3_64(&items[..items.len() - input.len()]);
    input.strip_prefix(&[END])?.strip_prefix(&checksum.to_le_bytes())?.strip_prefix(b"FJL\x03")
}
