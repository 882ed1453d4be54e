//! Turns bytes into frames, and messages into bytes.
//!
//! Each frame gets an allocation of exactly its size, and its keys and values are slices of that.
//! So a value that is kept holds on to its own frame, and never to a connection's buffer. The
//! allocation grows only as bytes arrive; tokio-util's codec reserves whatever a header announces.

use bytes::Bytes;
use prost::Message;
use ringkeep_proto::v1::{Error, ErrorCode};

use super::broken;
use crate::dial::error_of;

const HEADER_BYTES: usize = 5;
const MAX_ERROR_BYTES: usize = 64 << 10;

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Kind {
    Message = 0,
    /// Empty.
    Keepalive = 1,
    /// The error that ends the connection.
    End = 2,
}

pub(super) struct Frame {
    pub kind: Kind,
    /// With the header.
    bytes: Bytes,
}

impl Frame {
    pub fn decode<M: Message + Default + 'static>(self) -> Result<M, Error> {
        ringkeep_proto::decode_from_node(self.bytes.slice(HEADER_BYTES..))
            .map_err(|status| error_of(&status))
    }
}

/// Appends a frame. A length that does not fit the header is one that every reader refuses.
pub(super) fn encode(kind: Kind, message: &impl Message, output: &mut Vec<u8>) {
    output.extend([kind as u8, 0, 0, 0, 0]);
    let body_at = output.len();
    // Unlike `encode`, this does not walk the message for its length first.
    message.encode_raw(output);
    let length = u32::try_from(output.len() - body_at).unwrap_or(u32::MAX);
    output[body_at - 4..body_at].copy_from_slice(&length.to_be_bytes());
}

pub(super) struct Parser {
    max_message_bytes: usize,
    header: [u8; HEADER_BYTES],
    header_bytes: usize,
    /// What has arrived of the frame, once its header is whole.
    frame: Vec<u8>,
}

impl Parser {
    pub fn new(max_message_bytes: usize) -> Self {
        Self { max_message_bytes, header: [0; HEADER_BYTES], header_bytes: 0, frame: Vec::new() }
    }

    /// Of the frame that has partly arrived.
    pub fn kind(&self) -> Option<Kind> {
        let kinds = [Kind::Message, Kind::Keepalive, Kind::End];
        kinds.into_iter().find(|&kind| self.header_bytes > 0 && self.header[0] == kind as u8)
    }

    #[cfg(test)]
    pub fn allocated_bytes(&self) -> usize {
        self.frame.capacity()
    }

    /// Consumes `input` up to the end of the next frame, or else all of it.
    pub fn feed(&mut self, input: &mut &[u8]) -> Result<Option<Frame>, Error> {
        let part = take(input, HEADER_BYTES - self.header_bytes);
        self.header[self.header_bytes..][..part.len()].copy_from_slice(part);
        self.header_bytes += part.len();
        if self.header_bytes < HEADER_BYTES {
            return Ok(None);
        }
        let (kind, length) = self.checked_header()?;
        let total = HEADER_BYTES + length;
        let arrived = self.frame.len().max(HEADER_BYTES);
        let part = take(input, total - arrived);
        let needed = arrived + part.len();
        if needed > self.frame.capacity() {
            let capacity = needed.max(2 * self.frame.len()).min(total);
            self.frame.reserve_exact(capacity - self.frame.len());
        }
        if self.frame.is_empty() {
            self.frame.extend_from_slice(&self.header);
        }
        self.frame.extend_from_slice(part);
        if needed < total {
            return Ok(None);
        }
        self.header_bytes = 0;
        Ok(Some(Frame { kind, bytes: std::mem::take(&mut self.frame).into() }))
    }

    fn checked_header(&self) -> Result<(Kind, usize), Error> {
        let kind = self.kind().ok_or_else(|| {
            broken("it sent what is no frame; is this a node's gRPC port, and does it need TLS?")
        })?;
        let [_, length @ ..] = self.header;
        let length = u32::from_be_bytes(length) as usize;
        let limit = match kind {
            Kind::Message => self.max_message_bytes,
            Kind::Keepalive => 0,
            Kind::End => MAX_ERROR_BYTES,
        };
        if length > limit {
            let message = format!("a frame of {length} bytes is past the limit of {limit}");
            return Err(Error::new(ErrorCode::LimitExceeded, message));
        }
        Ok((kind, length))
    }
}

fn take<'a>(input: &mut &'a [u8], at_most: usize) -> &'a [u8] {
    let (part, rest) = input.split_at(at_most.min(input.len()));
    *input = rest;
    part
}
