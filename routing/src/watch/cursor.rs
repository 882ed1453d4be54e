//! Cursors: a format byte, a [`Cursor`], and a checksum. Callers keep them, so the format is fixed.

use bytes::Bytes;
use prost::Message;
use ringkeep_proto::v1::{Error, ErrorCode, Filter};
use ringkeep_proto::{checksum, namespace_or_default};

const FORMAT: u8 = 1;

#[derive(Message)]
struct Cursor {
    #[prost(fixed64, tag = "1")]
    cluster_id: u64,
    /// A checksum of the filter, which may be long.
    #[prost(fixed32, tag = "2")]
    filter: u32,
    /// On each of the filter's shards.
    #[prost(uint64, repeated, tag = "3")]
    positions: Vec<u64>,
}

fn checksum_of(filter: &Filter) -> u32 {
    let namespace = namespace_or_default(&filter.namespace).as_bytes();
    crc32fast::hash(&[namespace, &[u8::from(filter.prefix)], &filter.key].concat())
}

pub(super) fn encode(cluster_id: u64, filter: &Filter, positions: &[u64]) -> Bytes {
    let cursor = Cursor { cluster_id, filter: checksum_of(filter), positions: positions.to_vec() };
    checksum::append([&[FORMAT][..], &cursor.encode_to_vec()].concat()).into()
}

pub(super) fn decode(
    cluster_id: u64,
    filter: &Filter,
    shards: usize,
    bytes: &[u8],
) -> Result<Vec<u64>, Error> {
    let refuse = |why| Err(Error::invalid(format!("the cursor {why}; watch without one")));
    match checksum::strip(bytes).and_then(|body| Cursor::decode(body.strip_prefix(&[FORMAT])?).ok())
    {
        None => refuse("is damaged, or is from a newer release"),
        Some(cursor) if cursor.cluster_id != cluster_id => Err(Error::new(
            ErrorCode::Resync,
            "resync: the cursor is from another cluster; list the keys, and watch from there",
        )),
        Some(cursor)
            if cursor.filter != checksum_of(filter) || cursor.positions.len() != shards =>
        {
            refuse("is for another namespace, key or prefix")
        }
        Some(cursor) => Ok(cursor.positions),
    }
}
