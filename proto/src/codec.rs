//! The gRPC codec: prost's, with a bound on the fields in one message.
//!
//! An empty call is 2 bytes on the wire and hundreds in memory, so a message of an allowed size
//! could take gigabytes to decode before any limit on its contents is checked.

use std::marker::PhantomData;

use bytes::{Buf, Bytes};
use prost::Message;
use tonic::Status;
use tonic::codec::{Codec, DecodeBuf, Decoder};
use tonic_prost::ProstEncoder;

use crate::v1::{Error, ErrorCode};

/// Reads from one message; a field takes two or three. Any message of 1 MiB fits, and so does the
/// largest transaction or a full batch of single-key calls.
const MAX_READS: usize = 3 << 19;
/// A node may send the effects of a Redis command on a million keys.
const MAX_NODE_READS: usize = 16 * MAX_READS;
const MAX_UNMETERED_BYTES: usize = 1 << 20;

pub struct BoundedCodec<T, U>(PhantomData<(T, U)>);

impl<T, U> Default for BoundedCodec<T, U> {
    fn default() -> Self {
        Self(PhantomData)
    }
}

impl<T: Message + 'static, U: Message + Default + 'static> Codec for BoundedCodec<T, U> {
    type Encode = T;
    type Decode = U;
    type Encoder = ProstEncoder<T>;
    type Decoder = Self;

    fn encoder(&mut self) -> ProstEncoder<T> {
        ProstEncoder::new(Default::default())
    }

    fn decoder(&mut self) -> Self {
        Self::default()
    }
}

impl<T, U: Message + Default> Decoder for BoundedCodec<T, U> {
    type Item = U;
    type Error = Status;

    fn decode(&mut self, buffer: &mut DecodeBuf<'_>) -> Result<Option<U>, Status> {
        decode(buffer.copy_to_bytes(buffer.remaining())).map(Some)
    }
}

fn decode<U: Message + Default>(bytes: Bytes) -> Result<U, Status> {
    decode_within(bytes, MAX_READS)
}

pub fn decode_from_node<U: Message + Default>(bytes: Bytes) -> Result<U, Status> {
    decode_within(bytes, MAX_NODE_READS)
}

fn decode_within<U: Message + Default>(bytes: Bytes, max_reads: usize) -> Result<U, Status> {
    let undecodable = |error: prost::DecodeError| Status::internal(error.to_string());
    if bytes.len() <= MAX_UNMETERED_BYTES {
        return U::decode(bytes).map_err(undecodable);
    }
    let mut metered = Metered { bytes, reads: 0, max_reads };
    let decoded = U::decode(&mut metered);
    if metered.reads > max_reads {
        let fields = max_reads / MAX_READS * 500;
        let message =
            format!("the message is past the limit of about {fields},000 fields; split it");
        return Err(Error::new(ErrorCode::LimitExceeded, message).into());
    }
    decoded.map_err(undecodable)
}

/// Seems to end once it has been read from too often.
struct Metered {
    bytes: Bytes,
    reads: usize,
    max_reads: usize,
}

impl Buf for Metered {
    #[inline]
    fn remaining(&self) -> usize {
        if self.reads > self.max_reads { 0 } else { self.bytes.len() }
    }

    #[inline]
    fn chunk(&self) -> &[u8] {
        &self.bytes[..self.remaining()]
    }

    #[inline]
    fn advance(&mut self, count: usize) {
        self.reads += 1;
        self.bytes.advance(count);
    }

    // prost checks `remaining` once before a run of these, so they must not end early.
    fn get_u8(&mut self) -> u8 {
        self.bytes.get_u8()
    }

    #[inline]
    fn copy_to_bytes(&mut self, count: usize) -> Bytes {
        self.bytes.copy_to_bytes(count)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::v1::{BatchRequest, PutRequest, TxnRequest};

    #[test]
    fn millions_of_empty_calls_are_refused_and_the_largest_transaction_is_not() {
        let flood = [0x0A, 0].repeat(30_000_000);
        let refusal = decode::<BatchRequest>(flood.into()).unwrap_err();
        assert!(refusal.message().contains("fields; split it"), "{refusal}");

        let put = PutRequest { key: "k".into(), value: "v".into(), ..Default::default() };
        let txn = TxnRequest { success: vec![put.into(); 10_000], ..Default::default() };
        assert_eq!(decode::<TxnRequest>(txn.encode_to_vec().into()).unwrap(), txn);
    }
}
