//! Snapshots as files. A spool is a run of chunks, each behind its length and CRC-32. It holds
//! only keys and values, so replicas on different engines can exchange one. It is never synced:
//! a restart discards it.

use bytes::Bytes;
use prost::Message;
use ringkeep_proto::limits::MAX_MESSAGE_BYTES;
use ringkeep_storage::{Disk, DiskFile, Generation, MAX_ENGINE_KEY_BYTES, Sealed};

use super::checksum;
use crate::wire::{Chunk, Pair, Pull};

const FORMAT_VERSION: u32 = 1;
const LENGTH_BYTES: usize = 4;

type Result<T> = ringkeep_storage::Result<T>;

pub fn file_name(snapshot_id: u64) -> String {
    format!("{snapshot_id:016x}.snapshot")
}

/// The outer error is the engine's, and fatal. The inner one is the spool's, and is not.
pub fn write(
    disk: &dyn Disk,
    snapshot_id: u64,
    state: &Sealed,
    chunk_bytes: usize,
) -> Result<Result<()>> {
    let file = match disk.create(&file_name(snapshot_id)) {
        Ok(file) => file,
        Err(error) => return Ok(Err(error)),
    };
    let mut pairs = state.all().peekable();
    let mut offset = 0;
    loop {
        let mut chunk =
            Chunk { format_version: FORMAT_VERSION, snapshot_id, offset, ..Chunk::default() };
        let mut bytes = 0;
        while let Some(pair) = pairs.next_if(|_| bytes < chunk_bytes) {
            let (key, value) = pair?;
            bytes += key.len() + value.len();
            chunk.pairs.push(Pair { key, value });
        }
        chunk.last = pairs.peek().is_none();
        let written = append(&*file, &mut offset, &chunk);
        if written.is_err() || chunk.last {
            return Ok(written);
        }
    }
}

pub fn append(file: &dyn DiskFile, offset: &mut u64, chunk: &impl Message) -> Result<()> {
    let data = checksum::seal(chunk);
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
    let chunk: Chunk = checksum::open(&data)?;
    let fits =
        |pair: &Pair| *pair.key < *Generation::END_KEY && pair.key.len() < MAX_ENGINE_KEY_BYTES / 2;
    let sound = chunk.format_version == FORMAT_VERSION
        && (chunk.snapshot_id, chunk.offset) == (pull.snapshot_id, pull.offset)
        && chunk.pairs.is_sorted_by(|a, b| a.key < b.key)
        && chunk.pairs.iter().all(fits);
    sound.then_some(chunk)
}

pub fn next_offset(offset: u64, data: &[u8]) -> u64 {
    offset + (LENGTH_BYTES + data.len()) as u64
}
