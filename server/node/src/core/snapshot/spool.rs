//! Snapshots as files. A spool is a run of chunks, each behind its length and CRC-32. It holds
//! only keys and values, so replicas on different engines can exchange one. It is never synced:
//! a restart discards it.
//!
//! While it is on offer, each checkpoint adds its changes. So a transfer may take longer than the
//! log in memory lasts.

use bytes::Bytes;
use prost::Message;
use ringkeep_proto::limits::MAX_MESSAGE_BYTES;
use ringkeep_proto::{FEATURE_LEVEL, checksum};
use ringkeep_storage::{Disk, DiskFile, Generation, MAX_ENGINE_KEY_BYTES};

use crate::core::apply::state::Unsaved;
use crate::wire::{Chunk, Pair, Pull};

const LENGTH_BYTES: usize = 4;

type Result<T> = ringkeep_storage::Result<T>;

pub fn file_name(snapshot_id: u64) -> String {
    format!("{snapshot_id:016x}.snapshot")
}

/// Where chunks are added to a spool.
#[derive(Clone, Copy)]
pub struct End {
    pub snapshot_id: u64,
    pub offset: u64,
    pub chunk_bytes: usize,
    /// What it must leave free of the disk.
    pub min_free_bytes: u64,
}

/// Adds the whole state to a new spool, or its changes to one that has the state before. Returns
/// the new end, or `None` if the spool cannot be written. An error is the engine's, and fatal.
pub fn write(disk: &dyn Disk, end: End, unsaved: &Unsaved) -> Result<Option<End>> {
    let (name, Unsaved { state, .. }) = (file_name(end.snapshot_id), unsaved);
    let written = if end.offset == 0 {
        let pairs =
            state.all().map(|pair| pair.map(|(key, value)| Pair { key, value: Some(value) }));
        write_chunks(disk, disk.create(&name), end, pairs, unsaved)?
    } else {
        let pairs = state.changes().map(|(key, value)| {
            Ok(Pair { key: Bytes::copy_from_slice(key), value: value.clone() })
        });
        // It may have been removed meanwhile.
        let Ok(file) = disk.open(&name) else { return Ok(None) };
        write_chunks(disk, Ok(file), end, pairs, unsaved)?
    };
    Ok(written.inspect_err(|error| tracing::error!("a snapshot is put off: {error}")).ok())
}

fn write_chunks(
    disk: &dyn Disk,
    file: Result<Box<dyn DiskFile>>,
    mut end: End,
    pairs: impl Iterator<Item = Result<Pair>>,
    Unsaved { checkpoint, feature_level, .. }: &Unsaved,
) -> Result<Result<End>> {
    let (file, mut pairs) = match file {
        Ok(file) => (file, pairs.peekable()),
        Err(error) => return Ok(Err(error)),
    };
    loop {
        let End { snapshot_id, offset, chunk_bytes, min_free_bytes } = end;
        let mut chunk =
            Chunk { format_version: *feature_level, snapshot_id, offset, ..Chunk::default() };
        let mut bytes = 0;
        while let Some(pair) = pairs.next_if(|_| bytes < chunk_bytes).transpose()? {
            bytes += pair.key.len() + pair.value.as_ref().map_or(0, Bytes::len);
            chunk.pairs.push(pair);
        }
        chunk.checkpoint = pairs.peek().is_none().then(|| checkpoint.clone());
        let written = append((disk, min_free_bytes), &*file, &mut end.offset, &chunk);
        if written.is_err() || chunk.checkpoint.is_some() {
            return Ok(written.map(|()| end));
        }
    }
}

/// Fails rather than leave less than `min_free_bytes` of the disk.
pub fn append(
    (disk, min_free_bytes): (&dyn Disk, u64),
    file: &dyn DiskFile,
    offset: &mut u64,
    chunk: &impl Message,
) -> Result<()> {
    let data = checksum::encode(chunk);
    if disk.volume()?.free_bytes < min_free_bytes + data.len() as u64 {
        return Err(ringkeep_storage::Error::NoRoom { path: disk.path_of("") });
    }
    file.write_at(*offset, &[&(data.len() as u32).to_le_bytes(), &data[..]].concat())?;
    *offset = next_offset(*offset, &data);
    Ok(())
}

/// The checksummed chunk that `pull` names, if the file has it intact.
pub fn read(disk: &dyn Disk, pull: &Pull) -> Option<Bytes> {
    let file = disk.open(&file_name(pull.snapshot_id)).ok()?;
    let left = file.len().ok()?.checked_sub(pull.offset)?;
    let mut length = [0; LENGTH_BYTES];
    file.read_at(pull.offset, &mut length).ok()?;
    let length = u64::from(u32::from_le_bytes(length));
    let mut data =
        vec![0; (length < left.min(2 * MAX_MESSAGE_BYTES as u64)).then_some(length)? as usize];
    file.read_at(pull.offset + LENGTH_BYTES as u64, &mut data).ok()?;
    checksum::is_intact(&data).then(|| data.into())
}

/// Decodes `data` if it is the chunk that `pull` asked for, and is fit for the engine.
pub fn open(data: Bytes, pull: &Pull) -> Option<Chunk> {
    let chunk: Chunk = checksum::decode(&data)?;
    let fits =
        |pair: &Pair| *pair.key < *Generation::END_KEY && pair.key.len() < MAX_ENGINE_KEY_BYTES / 2;
    let sound = (1..=FEATURE_LEVEL).contains(&chunk.format_version)
        && (chunk.snapshot_id, chunk.offset) == (pull.snapshot_id, pull.offset)
        && chunk.pairs.is_sorted_by(|a, b| a.key < b.key)
        && chunk.pairs.iter().all(fits);
    sound.then_some(chunk)
}

pub fn next_offset(offset: u64, data: &[u8]) -> u64 {
    offset + (LENGTH_BYTES + data.len()) as u64
}
