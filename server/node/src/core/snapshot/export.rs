//! A shard's part of a backup, as a spool. It is written at the disk's pace and sent at the
//! caller's, so a slow caller holds no checkpoint up.

use std::sync::Arc;

use bytes::Bytes;
use prost::Message;
use ringkeep_proto::checksum;
use ringkeep_proto::v1::{self, BackupEntry, ErrorCode, ExportShardRequest, ExportShardResponse};
use ringkeep_shard::Command;
use ringkeep_storage::{Cache, Disk};

use super::spool;
use crate::Error;
use crate::core::apply::state::{Unsaved, open_shard};
use crate::core::apply::table::StoreTable;
use crate::core::{Core, no_replica};
use crate::wire::Pull;

const CHUNK_BYTES: usize = 1 << 20;
/// Of small entries, which would otherwise pass the bound on a message's fields.
const CHUNK_ENTRIES: usize = 10_000;
const CACHE_BYTES: u64 = 1 << 20;

/// Applies `entries` to a copy of the state first. Returns the number of chunks.
pub fn write(
    room @ (disk, _): (&dyn Disk, u64),
    (id, cut): (u64, u64),
    unsaved: &Unsaved,
    entries: Vec<Bytes>,
) -> Result<Result<u64, v1::Error>, Error> {
    let mut store = unsaved.state.fork(Cache::new(CACHE_BYTES, id));
    let mut table = StoreTable::new(&mut store, true);
    let mut shard = open_shard(&table, unsaved.checkpoint.index)?;
    for entry in entries {
        shard.apply(&mut table, &Command::from_entry(entry)?, &mut Vec::new())?;
    }

    let refusal =
        |error| v1::Error::new(ErrorCode::Busy, format!("the shard cannot be spooled: {error}"));
    let file = match disk.create(&spool::file_name(id)) {
        Ok(file) => file,
        Err(error) => return Ok(Err(refusal(error))),
    };
    let (revision, time_us) = (shard.revision(), shard.time_us());
    let mut chunk = ExportShardResponse { entries: Vec::new(), revision, time_us };
    let (mut offset, mut bytes, mut chunks, mut written) = (0, 0, 1, Ok(()));
    let exported = shard.export(&table, cut, |kind| {
        let entry = BackupEntry { kind: Some(kind) };
        bytes += entry.encoded_len();
        chunk.entries.push(entry);
        if bytes >= CHUNK_BYTES || chunk.entries.len() >= CHUNK_ENTRIES {
            written = spool::append(room, &*file, &mut offset, &chunk);
            chunk.entries.clear();
            (bytes, chunks) = (0, chunks + 1);
        }
        written.is_ok()
    })?;
    let written = written.and_then(|()| spool::append(room, &*file, &mut offset, &chunk));
    Ok(exported.and(written.map(|()| chunks).map_err(refusal)))
}

/// An export's spool, which is removed with this. Its methods wait for the disk.
pub struct Exported {
    disk: Arc<dyn Disk>,
    pull: Pull,
    chunks_left: Result<u64, v1::Error>,
}

impl Exported {
    pub(super) fn new(disk: Arc<dyn Disk>, id: u64, chunks: Result<u64, v1::Error>) -> Self {
        Self { disk, pull: Pull { snapshot_id: id, ..Pull::default() }, chunks_left: chunks }
    }
}

impl Iterator for Exported {
    type Item = Result<ExportShardResponse, v1::Error>;

    fn next(&mut self) -> Option<Self::Item> {
        match std::mem::replace(&mut self.chunks_left, Ok(0)) {
            Ok(0) => return None,
            Ok(left) => self.chunks_left = Ok(left - 1),
            Err(error) => return Some(Err(error)),
        }
        let data = spool::read(&*self.disk, &self.pull).unwrap_or_default();
        self.pull.offset = spool::next_offset(self.pull.offset, &data);
        let damaged = || v1::Error::new(ErrorCode::Unavailable, "the shard's spool is unreadable");
        Some(checksum::decode(&data).ok_or_else(damaged))
    }
}

impl Drop for Exported {
    fn drop(&mut self) {
        // There may be no file, and the next start clears the directory anyway.
        let _ = self.disk.remove(&spool::file_name(self.pull.snapshot_id));
    }
}

impl Core {
    /// Returns an id for [`Self::take_export`], which must be asked until it answers.
    pub fn start_export(&mut self, request: ExportShardRequest) -> Result<u64, v1::Error> {
        let (shard, id) = (request.shard, self.env.rng.u64(..));
        self.touched.insert(shard);
        let replica = self.replicas.get_mut(&shard).ok_or_else(no_replica)?;
        replica.start_export(id, request, &mut self.env)?;
        Ok(id)
    }

    pub fn take_export(&mut self, id: u64) -> Option<Exported> {
        let chunks = self.env.exports.remove(&id)?;
        Some(Exported::new(self.env.storage.spool.clone(), id, chunks))
    }
}
