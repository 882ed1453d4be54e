//! Reads a log back and tells a torn tail from damage. Nothing here writes.

use bytes::Bytes;

use super::{
    frame::{HEADER_BYTES, Scan},
    manifest::{MANIFEST, Manifest, Segment, segment_name, segment_number},
};
use crate::{Disk, Error, Result};

pub(super) struct Recovered {
    pub manifest: Manifest,
    /// What the newest segment holds.
    pub tail: Scan,
    /// The newest segment's frames from `tail.synced_offset` on, which may not be durable.
    pub unsynced: Bytes,
    /// Segment files that the manifest does not list.
    pub unlisted: Vec<u64>,
}

pub(super) fn recover(
    disk: &dyn Disk,
    replay: &mut dyn FnMut(u64, Bytes) -> Result<()>,
) -> Result<Recovered> {
    let names = disk.list()?;
    if !names.iter().any(|name| name == MANIFEST) {
        return Err(Error::damaged(disk.path_of(MANIFEST), "the list of log segments is missing"));
    }
    let manifest = Manifest::load(disk)?;
    let unlisted = check_files(disk, &manifest, &names)?;

    for pair in manifest.segments.windows(2) {
        replay_segment(disk, &manifest, pair[0], Some(pair[1].first_frame), replay)?;
    }
    let (tail, bytes) = replay_segment(disk, &manifest, manifest.active(), None, replay)?;
    let unsynced = bytes.slice(tail.synced_offset..tail.end_offset);
    Ok(Recovered { manifest, tail, unsynced, unlisted })
}

/// Checks one segment of a log that is in use. `turn` goes round them.
pub(super) fn scrub(disk: &dyn Disk, turn: u64) -> Result<()> {
    let segments = Manifest::load(disk)?.segments;
    let number = segments[turn as usize % segments.len()].number;
    let check = || {
        let manifest = Manifest::load(disk)?;
        let mut rest = manifest.segments.iter().skip_while(|segment| segment.number != number);
        let Some(&segment) = rest.next() else { return Ok(()) };
        let end_frame = rest.next().map(|next| next.first_frame);
        replay_segment(disk, &manifest, segment, end_frame, &mut |_, _| Ok(())).map(drop)
    };
    // A read that the writer overtakes, or a segment that is recycled, looks like damage. Neither
    // does so twice in one place.
    let Err(first) = check() else { return Ok(()) };
    check()
        .or_else(|again| if again.to_string() == first.to_string() { Err(again) } else { Ok(()) })
}

/// Checks that the files are those listed, and returns the segments that are left over.
fn check_files(disk: &dyn Disk, manifest: &Manifest, names: &[String]) -> Result<Vec<u64>> {
    let mut numbers: Vec<u64> = names.iter().filter_map(|name| segment_number(name)).collect();
    numbers.sort_unstable();
    for segment in &manifest.segments {
        if numbers.binary_search(&segment.number).is_err() {
            let path = disk.path_of(&segment_name(segment.number));
            return Err(Error::damaged(path, "the log segment is missing"));
        }
    }
    let listed = manifest.segments[0].number..=manifest.active().number;
    numbers.retain(|number| !listed.contains(number));
    for &number in numbers.iter().filter(|&number| number > listed.end()) {
        // An interrupted roll leaves such a file, but never with a frame in it.
        let file = disk.open(&segment_name(number))?;
        let mut start = vec![0; file.len()?.min(HEADER_BYTES as u64) as usize];
        file.read_at(0, &mut start)?;
        if manifest.framing(number).is_started(&start) {
            let what = "the list of log segments is older than the segments";
            return Err(Error::damaged(disk.path_of(MANIFEST), what));
        }
    }
    Ok(numbers)
}

/// Replays one segment. A closed one must reach `end_frame`, its successor's first.
fn replay_segment(
    disk: &dyn Disk,
    manifest: &Manifest,
    segment: Segment,
    end_frame: Option<u64>,
    replay: &mut dyn FnMut(u64, Bytes) -> Result<()>,
) -> Result<(Scan, Bytes)> {
    let name = segment_name(segment.number);
    let file = disk.open(&name)?;
    let (found, size) = (file.len()?, segment.size_bytes);
    if found < size as u64 {
        let what = format!("the log segment was truncated from {size} to {found} bytes");
        return Err(Error::damaged(disk.path_of(&name), what));
    }
    let mut bytes = vec![0; size];
    file.read_at(0, &mut bytes)?;
    let bytes = Bytes::from(bytes);

    let scan = manifest.framing(segment.number).scan(&bytes, segment.first_frame);
    let next_frame = segment.first_frame + scan.payloads.len() as u64;
    let frames = segment.first_frame..end_frame.unwrap_or(next_frame);
    if next_frame < frames.end || (end_frame.is_none() && scan.synced_offset > scan.end_offset) {
        let what = format!("the synced log frame at offset {} is corrupt", scan.end_offset);
        return Err(Error::damaged(disk.path_of(&name), what));
    }
    for (frame, range) in frames.zip(&scan.payloads) {
        // A small payload is copied, so that keeping it does not keep the whole segment.
        let payload = if range.len() > size / 2 {
            bytes.slice(range.clone())
        } else {
            Bytes::copy_from_slice(&bytes[range.clone()])
        };
        replay(frame, payload)?;
    }
    Ok((scan, bytes))
}
