//! The list of the log's segments, which makes a missing or truncated one evident.
//!
//! It is replaced atomically. A segment is durable at its full size before it is listed, and is
//! unlisted before its file is reused.

use bytes::{Buf, BufMut};

use super::frame::Framing;
use crate::{Disk, Error, Result};

pub(super) const MANIFEST: &str = "manifest";
const NEW_MANIFEST: &str = "manifest.new";
const MAGIC: &[u8; 8] = b"RKEEPLOG";
/// Covers the manifest and the frames of the segments that it lists.
const FORMAT: u32 = 1;
const SEGMENT_ENTRY_BYTES: usize = 20;

#[derive(Clone, Copy)]
pub(super) struct Segment {
    pub number: u64,
    pub first_frame: u64,
    pub size_bytes: usize,
}

pub(super) fn segment_name(number: u64) -> String {
    format!("{number:016}.seg")
}

pub(super) fn segment_number(name: &str) -> Option<u64> {
    let number = name.strip_suffix(".seg")?.parse().ok()?;
    (segment_name(number) == name).then_some(number)
}

pub(super) struct Manifest {
    pub salt: u64,
    /// Oldest first and never empty. All but the last are closed: fully synced, and holding every
    /// frame below their successor's first.
    pub segments: Vec<Segment>,
}

impl Manifest {
    pub fn active(&self) -> Segment {
        self.segments[self.segments.len() - 1]
    }

    pub fn framing(&self, segment: u64) -> Framing {
        Framing { salt: self.salt, segment }
    }

    pub fn store(&self, disk: &dyn Disk) -> Result<()> {
        let mut bytes = MAGIC.to_vec();
        bytes.put_u32_le(FORMAT);
        bytes.put_u64_le(self.salt);
        for segment in &self.segments {
            bytes.put_u64_le(segment.number);
            bytes.put_u64_le(segment.first_frame);
            bytes.put_u32_le(segment.size_bytes as u32);
        }
        bytes.put_u32_le(crc32fast::hash(&bytes));
        let staged = disk.create(NEW_MANIFEST)?;
        staged.write_at(0, &bytes)?;
        staged.sync()?;
        disk.rename(NEW_MANIFEST, MANIFEST)?;
        disk.sync_dir()
    }

    pub fn load(disk: &dyn Disk) -> Result<Self> {
        let path = disk.path_of(MANIFEST);
        let damaged = || Error::damaged(&path, "the list of log segments is corrupt");
        let bytes = disk.open(MANIFEST)?.read_all()?;
        let (body, crc) = bytes.split_last_chunk().ok_or_else(damaged)?;
        if crc32fast::hash(body) != u32::from_le_bytes(*crc) {
            return Err(damaged());
        }
        let mut input = body.strip_prefix(MAGIC).ok_or_else(damaged)?;
        let found = input.try_get_u32_le().map_err(|_| damaged())?;
        if found > FORMAT {
            return Err(Error::NewerFormat { path, found, supported: FORMAT });
        }
        let salt = input.try_get_u64_le().map_err(|_| damaged())?;
        if input.is_empty() || input.len() % SEGMENT_ENTRY_BYTES != 0 {
            return Err(damaged());
        }
        let segments = input.chunks(SEGMENT_ENTRY_BYTES).map(|mut entry| Segment {
            number: entry.get_u64_le(),
            first_frame: entry.get_u64_le(),
            size_bytes: entry.get_u32_le() as usize,
        });
        Ok(Self { salt, segments: segments.collect() })
    }
}
