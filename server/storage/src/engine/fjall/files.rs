//! The checks, the one repair and the one figure that fjall lacks. This reads fjall's format 3.

use std::{fs, io::Read, os::unix::fs::FileExt, path::Path};

use bytes::Buf;
use lsm_tree::table::{Block, DataBlock, block::Header};
use lsm_tree::{CompressionType, SeqNo, Table};

use crate::{Error, Result, disk::list_dir, error::IoContext};

// The tags of a journal's entries.
const START: u8 = 1;
const ITEM: u8 = 2;
const END: u8 = 3;
const TABLE_TRAILER_BYTES: usize = 38;

/// Finds the damage that fjall would act on unchecked. What is missing, fjall notices itself.
pub(super) fn check(dir: &Path) -> Result<()> {
    let list = |dir: &Path| if dir.is_dir() { list_dir(dir) } else { Ok(Vec::new()) };
    let keyspaces = dir.join("keyspaces");
    for tree in list(&keyspaces)?.iter().map(|name| keyspaces.join(name)) {
        check_table_list(&tree)?;
        let tables = tree.join("tables");
        list(&tables)?.iter().try_for_each(|name| check_section_count(&tables.join(name)))?;
    }
    Ok(())
}

/// fjall stores a checksum of its list of tables but never compares it, so damage there can drop
/// or reorder whole tables.
fn check_table_list(tree: &Path) -> Result<()> {
    let pointer = tree.join("current");
    if !pointer.exists() {
        return Ok(());
    }
    let bytes = fs::read(&pointer).context("read", &pointer)?;
    let mut input = &bytes[..];
    if let (Ok(version), Ok(checksum)) = (input.try_get_u64_le(), input.try_get_u128_le())
        && let list = tree.join(format!("v{version}"))
        && list.exists()
        && xxhash_rust::xxh3::xxh3_128(&fs::read(&list).context("read", &list)?) == checksum
    {
        return Ok(());
    }
    Err(Error::damaged(pointer.display(), "the engine's list of tables is missing or corrupt"))
}

/// fjall keeps a checksum of each whole table, but compares only those of the blocks that it reads.
pub(super) fn check_table(table: &Path, checksum: u128) -> Result<()> {
    let failed = |cause| super::io_error("read", &table.display().to_string(), cause);
    let mut file = fs::File::open(table).map_err(failed)?;
    let (mut hasher, mut buffer) = (xxhash_rust::xxh3::Xxh3Default::new(), vec![0; 256 << 10]);
    while let read @ 1.. = file.read(&mut buffer).map_err(failed)? {
        hasher.update(&buffer[..read]);
    }
    match hasher.digest128() == checksum {
        true => Ok(()),
        false => Err(Error::damaged(table.display(), "the engine's table is corrupt")),
    }
}

/// What `table` would take without compression.
pub(super) fn uncompressed_bytes(table: &Table) -> Result<u64> {
    if table.metadata.data_block_compression == CompressionType::None {
        return Ok(table.metadata.file_size);
    }
    let path = table.path.display().to_string();
    let file = fs::File::open(&*table.path).map_err(|e| super::io_error("read", &path, e))?;
    let block = Block::from_file(&file, table.regions.metadata, CompressionType::None)
        .map_err(|error| super::convert("read", &path, error.into()))?;
    let bytes = DataBlock::new(block)
        .point_read(b"user_data_size", SeqNo::MAX)
        .and_then(|item| (&item.value[..]).try_get_u64_le().ok())
        .ok_or_else(|| Error::damaged(&path, "the engine's table is corrupt"))?;
    Ok(bytes + table.metadata.data_block_count * Header::serialized_len() as u64)
}

/// fjall allocates by a table's count of sections before checking it, and a wild count aborts the
/// process. A table without such a count passes: a crash leaves unfinished ones.
fn check_section_count(table: &Path) -> Result<()> {
    /// Far above the dozen that a table has.
    const MAX_SECTIONS: u32 = 1 << 16;
    let file = fs::File::open(table).context("open", table)?;
    let len = file.metadata().context("inspect", table)?.len();
    let (mut trailer, mut contents) = ([0; TABLE_TRAILER_BYTES], [0; 8]);
    if let Some(offset) = len.checked_sub(TABLE_TRAILER_BYTES as u64)
        && file.read_exact_at(&mut trailer, offset).is_ok()
        && trailer.starts_with(b"SFA!")
        // The offset of the contents follows the magic, two versions and a checksum.
        && file.read_exact_at(&mut contents, (&trailer[4 + 2 + 16..]).get_u64_le()).is_ok()
        && let Some(mut count) = contents.strip_prefix(b"TOC!")
        && count.get_u32_le() > MAX_SECTIONS
    {
        return Err(Error::damaged(table.display(), "the engine's table is corrupt"));
    }
    Ok(())
}

/// Cuts the newest journal at its first bad batch, which leaves a prefix of the batches.
///
/// A power cut can keep the end of an unsynced batch and lose a page in its middle. fjall then
/// refuses to open, although nothing synced was lost.
pub(super) fn cut_torn_journal(dir: &Path) -> Result<()> {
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
