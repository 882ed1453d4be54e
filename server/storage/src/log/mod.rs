//! The write-ahead log: opaque payloads in checksummed frames, numbered from 1 across restarts.
//!
//! After a crash or power cut at any point, the log holds every synced frame and then some prefix
//! of the others, each whole. Each frame records how much of its segment was already synced, and a
//! seal does that for the last ones. A bad frame below such an offset is damage; a later one is a
//! torn tail, and is cut. Segments are written ahead of use and recycled, so that a sync changes
//! no file metadata. `docs/storage.md` gives the formats.

mod frame;
mod manifest;
mod recovery;
#[cfg(test)]
mod tests;

use std::{io, sync::Arc};

use bytes::Bytes;

use self::{
    frame::{HEADER_BYTES, frame_bytes},
    manifest::{MANIFEST, Manifest, Segment, segment_name, segment_number},
    recovery::Recovered,
};
use crate::{Disk, DiskFile, Error, Result};

pub const MAX_PAYLOAD_BYTES: usize = 1 << 30;
const MIN_SEGMENT_BYTES: u64 = 128;
const MAX_SEGMENT_BYTES: u64 = 1 << 30;
/// Released segments kept for reuse. Any more are removed.
const MAX_SPARE_SEGMENTS: usize = 8;
/// A new segment is filled with zeros in steps of this size.
const FILL_STEP_BYTES: usize = 64 << 10;

/// Counts since the log was opened.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct LogStats {
    /// Released segments that were put to use again.
    pub segments_recycled: u64,
    pub torn_tails_cut: u64,
}

/// An open log. Once a call has failed on the disk, all later ones fail too.
pub struct Log {
    disk: Arc<dyn Disk>,
    segment_bytes: usize,
    manifest: Manifest,
    /// The active segment. It always has room for a seal after its last payload.
    file: Box<dyn DiskFile>,
    end_offset: usize,
    synced_offset: usize,
    next_frame: u64,
    sealed: bool,
    failed: bool,
    spares: Vec<u64>,
    /// Joins a header and its payload for one write; never longer than `segment_bytes`.
    buffer: Vec<u8>,
    stats: LogStats,
}

impl Log {
    /// Makes an empty log, unless there is one. Safe to interrupt and to repeat.
    pub fn create(disk: Arc<dyn Disk>, segment_bytes: u64) -> Result<()> {
        let size_bytes = check_segment_bytes(segment_bytes)?;
        let names = disk.list()?;
        if names.iter().any(|name| name == MANIFEST) {
            return disk.sync_dir();
        }
        for name in names.iter().filter(|name| segment_number(name).is_some()) {
            // An interrupted attempt leaves only zeros. Anything else is a log that lost its list.
            if disk.open(name)?.read_all()?.iter().any(|&byte| byte != 0) {
                let what = "the list of log segments is missing";
                return Err(Error::damaged(disk.path_of(MANIFEST), what));
            }
        }
        let first = Segment { number: 1, first_frame: 1, size_bytes };
        create_segment(&*disk, first, size_bytes)?;
        disk.sync_dir()?;
        // The top bit keeps every marker from being zero.
        Manifest { salt: disk.random_u64()? | 1 << 63, segments: vec![first] }.store(&*disk)
    }

    /// Passes every retained frame to `replay` in order, makes them durable, and seals the log.
    /// If this fails, discard what was replayed. `segment_bytes` may differ from run to run.
    pub fn open(
        disk: Arc<dyn Disk>,
        segment_bytes: u64,
        replay: &mut dyn FnMut(u64, Bytes) -> Result<()>,
    ) -> Result<Self> {
        let segment_bytes = check_segment_bytes(segment_bytes)?;
        let Recovered { manifest, tail, unsynced, unlisted } = recovery::recover(&*disk, replay)?;
        // The manifest just read may itself be in the page cache alone.
        disk.sync_dir()?;
        let active = manifest.active();
        let mut log = Self {
            file: disk.open(&segment_name(active.number))?,
            disk,
            segment_bytes,
            manifest,
            end_offset: tail.end_offset,
            synced_offset: tail.synced_offset,
            next_frame: active.first_frame + tail.payloads.len() as u64,
            sealed: tail.sealed,
            failed: false,
            spares: Vec::new(),
            buffer: Vec::new(),
            stats: LogStats::default(),
        };
        if !unsynced.is_empty() {
            // A failed fsync leaves pages readable but marked clean, so syncing is not enough.
            log.file.write_at(tail.synced_offset as u64, &unsynced)?;
            log.sync()?;
        }
        for number in unlisted {
            if number < active.number {
                log.retire(number)?;
            } else {
                log.disk.remove(&segment_name(number))?;
            }
        }
        if tail.torn {
            // Closing the segment puts the stale frames beyond its end for good.
            log.roll(segment_bytes)?;
            log.stats.torn_tails_cut += 1;
        }
        log.seal()?;
        Ok(log)
    }

    /// Looks for damage in a part of a log, while another thread writes to it. Successive turns
    /// cover all of it.
    pub fn scrub(disk: &dyn Disk, turn: u64) -> Result<()> {
        recovery::scrub(disk, turn)
    }

    /// The number that the next appended frame gets.
    pub fn next_frame(&self) -> u64 {
        self.next_frame
    }

    /// Adds a frame, which is durable after the next `sync`.
    pub fn append(&mut self, payload: &[u8]) -> Result<()> {
        if payload.len() > MAX_PAYLOAD_BYTES {
            return Err(Error::Invalid(format!(
                "a log frame of {} bytes is over the limit of {MAX_PAYLOAD_BYTES}",
                payload.len()
            )));
        }
        self.unless_failed(|log| {
            let with_seal_bytes = frame_bytes(payload.len()) + HEADER_BYTES;
            if log.end_offset + with_seal_bytes > log.manifest.active().size_bytes {
                log.roll(with_seal_bytes.max(log.segment_bytes))?;
            }
            log.write_frame(Some(payload))?;
            log.next_frame += 1;
            Ok(())
        })
    }

    /// Makes every appended frame durable.
    pub fn sync(&mut self) -> Result<()> {
        self.unless_failed(|log| {
            if log.synced_offset < log.end_offset {
                log.file.sync()?;
                log.synced_offset = log.end_offset;
            }
            Ok(())
        })
    }

    /// Syncs and records that it did, so that damage to the last frames cannot pass for a torn
    /// tail. Call it when idle; it is free if nothing was appended since.
    pub fn seal(&mut self) -> Result<()> {
        self.unless_failed(|log| {
            if !log.sealed {
                log.sync()?;
                log.write_frame(None)?;
            }
            log.sync()
        })
    }

    /// Gives up the closed segments that hold only frames below `frame`. Spares that were not needed
    /// since the last call go, but for one.
    pub fn release_before(&mut self, frame: u64) -> Result<()> {
        self.unless_failed(|log| {
            for unused in log.spares.split_off(log.spares.len().min(1)) {
                log.disk.remove(&segment_name(unused))?;
            }
            let count = log.manifest.segments[1..].partition_point(|s| s.first_frame <= frame);
            if count == 0 {
                return Ok(());
            }
            // What supersedes the released frames must be durable before they go.
            log.sync()?;
            let released: Vec<Segment> = log.manifest.segments.drain(..count).collect();
            log.manifest.store(&*log.disk)?;
            released.iter().try_for_each(|segment| log.retire(segment.number))
        })
    }

    pub fn stats(&self) -> LogStats {
        self.stats
    }

    /// A retried fsync can report success for data that was dropped, so nothing is retried.
    fn unless_failed(&mut self, step: impl FnOnce(&mut Self) -> Result<()>) -> Result<()> {
        if self.failed {
            let path = self.disk.path_of(&segment_name(self.manifest.active().number));
            return Err(Error::io("write", path, io::Error::other("an earlier write failed")));
        }
        step(self).inspect_err(|_| self.failed = true)
    }

    fn write_frame(&mut self, payload: Option<&[u8]>) -> Result<()> {
        let offset = self.end_offset;
        let framing = self.manifest.framing(self.manifest.active().number);
        let header = framing.encode_header(offset, self.next_frame, self.synced_offset, payload);
        let body = payload.unwrap_or_default();
        if frame_bytes(body.len()) <= self.segment_bytes {
            self.buffer.clear();
            self.buffer.extend_from_slice(&header);
            self.buffer.extend_from_slice(body);
            self.file.write_at(offset as u64, &self.buffer)?;
        } else {
            self.file.write_at(offset as u64, &header)?;
            self.file.write_at((offset + HEADER_BYTES) as u64, body)?;
        }
        self.end_offset += frame_bytes(body.len());
        self.sealed = payload.is_none();
        Ok(())
    }

    /// Closes the active segment and starts one of `size_bytes`.
    fn roll(&mut self, size_bytes: usize) -> Result<()> {
        self.sync()?;
        let number = self.manifest.active().number + 1;
        let segment = Segment { number, first_frame: self.next_frame, size_bytes };
        self.file = match self.spares.pop_if(|_| size_bytes == self.segment_bytes) {
            Some(spare) => {
                self.disk.rename(&segment_name(spare), &segment_name(number))?;
                self.stats.segments_recycled += 1;
                self.disk.open(&segment_name(number))?
            }
            None => create_segment(&*self.disk, segment, self.segment_bytes)?,
        };
        self.disk.sync_dir()?;
        self.manifest.segments.push(segment);
        self.manifest.store(&*self.disk)?;
        (self.end_offset, self.synced_offset, self.sealed) = (0, 0, true);
        Ok(())
    }

    /// Keeps a released segment as a spare, or removes it.
    fn retire(&mut self, number: u64) -> Result<()> {
        let name = segment_name(number);
        if self.spares.len() < MAX_SPARE_SEGMENTS
            && self.disk.open(&name)?.len()? == self.segment_bytes as u64
        {
            self.spares.push(number);
            return Ok(());
        }
        self.disk.remove(&name)
    }
}

fn check_segment_bytes(bytes: u64) -> Result<usize> {
    if (MIN_SEGMENT_BYTES..=MAX_SEGMENT_BYTES).contains(&bytes) {
        return Ok(bytes as usize);
    }
    Err(Error::Invalid(format!(
        "a log segment must have {MIN_SEGMENT_BYTES} to {MAX_SEGMENT_BYTES} bytes, not {bytes}"
    )))
}

/// Makes a segment's file at its full size. One larger than `usual_bytes` is for a single frame
/// that is about to fill it, so it is only given its length.
fn create_segment(
    disk: &dyn Disk,
    segment: Segment,
    usual_bytes: usize,
) -> Result<Box<dyn DiskFile>> {
    let file = disk.create(&segment_name(segment.number))?;
    let size = segment.size_bytes;
    let start = if size > usual_bytes { size - 1 } else { 0 };
    let zeros = vec![0; FILL_STEP_BYTES.min(size - start)];
    for offset in (start..size).step_by(FILL_STEP_BYTES) {
        file.write_at(offset as u64, &zeros[..zeros.len().min(size - offset)])?;
    }
    file.sync()?;
    Ok(file)
}
