//! A key on its way into the cluster, or a piece of one.

use bytes::Bytes;
use ringkeep_proto::v1::{self, CollectionKind, Operation, condition::Test, put_request::Expiry};

/// A piece ends before the item that would take it past one of these.
const PIECE_ITEMS: usize = 1_000;
const PIECE_BYTES: usize = 256 << 10;

#[derive(Clone, Debug, PartialEq)]
pub struct Entry {
    pub key: Bytes,
    pub content: Content,
    /// Of a collection, only the first piece's counts.
    pub ttl_ms: Option<u64>,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Content {
    String(Bytes),
    /// The first piece replaces the key, and the others add to it.
    Piece {
        kind: CollectionKind,
        items: Vec<Item>,
        items_before: u64,
    },
    Absent,
}

/// A hash's field and its value, a set's member and nothing, or nothing and a list's item.
pub type Item = (Bytes, Bytes);

fn size_of_item((name, value): &Item) -> usize {
    16 + name.len() + value.len()
}

/// None is empty.
pub fn pieces(items: Vec<Item>) -> Vec<Vec<Item>> {
    let (mut pieces, mut bytes) = (Vec::<Vec<Item>>::new(), 0);
    for item in items {
        bytes += size_of_item(&item);
        match pieces.last_mut() {
            Some(piece) if piece.len() < PIECE_ITEMS && bytes <= PIECE_BYTES => piece.push(item),
            _ => {
                bytes = size_of_item(&item);
                pieces.push(vec![item]);
            }
        }
    }
    pieces
}

impl Entry {
    pub fn size(&self) -> usize {
        self.key.len()
            + match &self.content {
                Content::String(value) => value.len(),
                Content::Piece { items, .. } => items.iter().map(size_of_item).sum(),
                Content::Absent => 0,
            }
    }

    pub fn check_limits(&self) -> Result<(), v1::Error> {
        self.clone().into_write("").validate()
    }

    pub fn into_write(self, namespace: &str) -> Operation {
        let (namespace, key, ttl_ms) = (|| namespace.to_owned(), || self.key.clone(), self.ttl_ms);
        let delete = || {
            v1::DeleteRequest { namespace: namespace(), key: key(), ..Default::default() }.into()
        };
        let (kind, items, items_before) = match self.content {
            Content::String(value) => {
                let expiry = ttl_ms.map(Expiry::TtlMs);
                return v1::PutRequest {
                    namespace: namespace(),
                    key: key(),
                    value,
                    expiry,
                    ..Default::default()
                }
                .into();
            }
            Content::Absent => return delete(),
            Content::Piece { kind, items, items_before } => (kind, items, items_before),
        };
        let run = (kind == CollectionKind::List).then_some(v1::Run {
            space: 0,
            first: 0,
            length: items_before + items.len() as u64,
        });
        let element = |(index, (name, value))| v1::Element {
            name: run.map_or(name, |run| run.name(index)),
            value: Some(value),
        };
        let (elements, runs) =
            ((items_before..).zip(items).map(element).collect(), run.into_iter().collect());
        let put = v1::PutElementsRequest {
            namespace: namespace(),
            key: key(),
            kind: kind.into(),
            elements,
            runs,
            fence: None,
        };
        let mut txn = v1::TxnRequest::default();
        if items_before == 0 {
            let expire = v1::SetTtlRequest {
                namespace: namespace(),
                key: key(),
                ttl_ms,
                ..Default::default()
            };
            txn.success
                .extend([delete(), put.into()].into_iter().chain(ttl_ms.map(|_| expire.into())));
        } else {
            // If the first piece has expired, this one must not stay for ever.
            let condition = Some(v1::Condition { test: Some(Test::Present(true)) });
            txn.guards.push(v1::Guard { namespace: namespace(), key: key(), condition });
            txn.success.push(put.into());
        }
        txn.into()
    }
}
