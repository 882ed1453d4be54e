//! The frames of one segment: how they are written, and how a segment is read back.
//!
//! A header is valid only in its own log, segment and place. Its marker holds a secret of the log,
//! so neither a recycled segment's old frames nor a user's bytes can pass for one.

use std::ops::Range;

use bytes::{Buf, BufMut};

pub(super) const HEADER_BYTES: usize = 32;
/// Frames start at multiples of this, which lets a search find them without trusting lengths.
const ALIGNMENT_BYTES: usize = 8;
/// The length field of a seal.
const SEAL: u32 = u32::MAX;

/// The room that a frame takes in its segment.
pub(super) fn frame_bytes(payload_bytes: usize) -> usize {
    HEADER_BYTES + payload_bytes.next_multiple_of(ALIGNMENT_BYTES)
}

struct Header {
    frame: u64,
    synced_offset: usize,
    length: u32,
    payload_crc: u32,
}

/// What a segment holds.
pub(super) struct Scan {
    /// Where the payloads of the unbroken run of frames lie.
    pub payloads: Vec<Range<usize>>,
    /// Where that run ends.
    pub end_offset: usize,
    /// The highest offset that any header, in the run or after it, says was synced.
    pub synced_offset: usize,
    /// No payload follows the run's last seal.
    pub sealed: bool,
    /// A valid header lies at or after `end_offset`.
    pub torn: bool,
}

/// Encodes and decodes the frames of one segment.
#[derive(Clone, Copy)]
pub(super) struct Framing {
    pub salt: u64,
    pub segment: u64,
}

impl Framing {
    fn marker(self) -> u64 {
        self.salt ^ self.segment
    }

    fn header_crc(self, offset: usize, fields: &[u8]) -> u32 {
        let mut covered = [0; 16 + HEADER_BYTES - 4];
        let mut out = &mut covered[..];
        out.put_u64_le(self.segment);
        out.put_u64_le(offset as u64);
        out.put_slice(fields);
        crc32fast::hash(&covered)
    }

    /// The header of a frame at `offset`. No payload makes it a seal.
    pub fn encode_header(
        self,
        offset: usize,
        frame: u64,
        synced_offset: usize,
        payload: Option<&[u8]>,
    ) -> [u8; HEADER_BYTES] {
        let mut header = [0; HEADER_BYTES];
        let mut out = &mut header[..];
        out.put_u64_le(self.marker());
        out.put_u64_le(frame);
        out.put_u32_le(synced_offset as u32);
        out.put_u32_le(payload.map_or(SEAL, |payload| payload.len() as u32));
        out.put_u32_le(payload.map_or(0, crc32fast::hash));
        let (fields, crc) = header.split_at_mut(HEADER_BYTES - 4);
        crc.copy_from_slice(&self.header_crc(offset, fields).to_le_bytes());
        header
    }

    fn decode_header(self, segment: &[u8], offset: usize) -> Option<Header> {
        let bytes = segment.get(offset..offset + HEADER_BYTES)?;
        let mut input = bytes;
        if input.get_u64_le() != self.marker() {
            return None;
        }
        let header = Header {
            frame: input.get_u64_le(),
            synced_offset: input.get_u32_le() as usize,
            length: input.get_u32_le(),
            payload_crc: input.get_u32_le(),
        };
        (input.get_u32_le() == self.header_crc(offset, &bytes[..HEADER_BYTES - 4]))
            .then_some(header)
    }

    /// Whether anything was ever appended to this segment.
    pub fn is_started(self, segment: &[u8]) -> bool {
        self.decode_header(segment, 0).is_some()
    }

    /// Follows the frames from `first_frame` until one is bad, then searches the rest for headers.
    pub fn scan(self, segment: &[u8], first_frame: u64) -> Scan {
        let mut scan =
            Scan { payloads: vec![], end_offset: 0, synced_offset: 0, sealed: true, torn: false };
        while let Some(header) = self.decode_header(segment, scan.end_offset) {
            if header.frame != first_frame + scan.payloads.len() as u64 {
                break;
            }
            if header.length == SEAL {
                scan.end_offset += HEADER_BYTES;
            } else {
                let start = scan.end_offset + HEADER_BYTES;
                let payload = start..start + header.length as usize;
                if segment.get(payload.clone()).map(crc32fast::hash) != Some(header.payload_crc) {
                    break;
                }
                scan.end_offset += frame_bytes(payload.len());
                scan.payloads.push(payload);
            }
            scan.sealed = header.length == SEAL;
            scan.synced_offset = scan.synced_offset.max(header.synced_offset);
        }
        for offset in (scan.end_offset..segment.len()).step_by(ALIGNMENT_BYTES) {
            if let Some(header) = self.decode_header(segment, offset) {
                scan.torn = true;
                scan.synced_offset = scan.synced_offset.max(header.synced_offset);
            }
        }
        scan
    }
}
