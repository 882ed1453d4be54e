//! A key on its way into the cluster, or a piece of one.

use bytes::Bytes;
use ringkeep_proto::limits::{MAX_DEADLINE_MS, MAX_TTL_MS};
use ringkeep_proto::v1::{self, CollectionKind, Operation, condition::Test, put_request::Expiry};

use super::commands::rehearse;
use super::part::Part;

/// A piece ends before the item that would take it past one of these.
const PIECE_ITEMS: usize = 1_000;
const PIECE_BYTES: usize = 256 << 10;

#[derive(Clone, Debug, PartialEq)]
pub struct Entry {
    pub key: Bytes,
    pub content: Content,
    /// Of a collection, only the first piece's counts. But a hash may go between two pieces, with its
    /// expiring fields, so each of its pieces can bring it back, and needs the TTL.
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
    /// The same, of what Redis commands must build.
    Part {
        part: Part,
        is_first: bool,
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

/// A TTL has a lower limit than a deadline.
pub fn expiry_of(ttl_ms: u64, now_us: u64) -> Expiry {
    match ttl_ms {
        ..=MAX_TTL_MS => Expiry::TtlMs(ttl_ms),
        _ => Expiry::DeadlineUs(now_us + ttl_ms * 1_000),
    }
}

pub fn set_expiry(namespace: String, key: Bytes, expiry: Option<Expiry>) -> Operation {
    let (ttl_ms, deadline_us) = match expiry {
        Some(Expiry::TtlMs(ms)) => (Some(ms), 0),
        Some(Expiry::DeadlineUs(at_us)) => (None, at_us),
        _ => (None, 0),
    };
    v1::SetTtlRequest { namespace, key, ttl_ms, deadline_us, ..Default::default() }.into()
}

impl Entry {
    pub fn size(&self) -> usize {
        self.key.len()
            + match &self.content {
                Content::String(value) => value.len(),
                Content::Piece { items, .. } => items.iter().map(size_of_item).sum(),
                Content::Part { part, .. } => part.size(),
                Content::Absent => 0,
            }
    }

    /// Says what would be refused.
    pub fn check(&self) -> Result<(), String> {
        if self.ttl_ms.is_some_and(|ms| !(1..=MAX_DEADLINE_MS).contains(&ms)) {
            return Err("a TTL must be at least 1 ms, and at most 100,000 years".into());
        }
        let Content::Part { part, is_first } = &self.content else {
            return self.clone().into_write("").validate().map_err(|error| error.message);
        };
        part.fault().map_or(Ok(()), Err)?;
        let errors = rehearse(&self.key, &part.commands(&self.key, true, None));
        // An earlier part has made the group.
        let is_fault = |error: &String| *is_first || !error.starts_with("NOGROUP");
        errors.into_iter().find(is_fault).map_or(Ok(()), Err)
    }

    /// It is no [`Content::Part`].
    pub fn into_write(self, namespace: &str) -> Operation {
        let (namespace, key) = (|| namespace.to_owned(), || self.key.clone());
        let expiry = self.ttl_ms.map(|ms| expiry_of(ms, super::now_us()));
        let delete = || {
            v1::DeleteRequest { namespace: namespace(), key: key(), ..Default::default() }.into()
        };
        let (kind, items, items_before) = match self.content {
            Content::String(value) => {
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
            Content::Part { .. } => unreachable!("commands write those"),
            Content::Piece { kind, items, items_before } => (kind, items, items_before),
        };
        let run = (kind == CollectionKind::List).then_some(v1::Run {
            space: 0,
            first: 0,
            length: items_before + items.len() as u64,
        });
        let element = |(index, (name, value))| {
            v1::Element::new(run.map_or(name, |run| run.name(index)), Some(value))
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
        if items_before == 0 || kind == CollectionKind::Hash {
            let expire = expiry.map(|_| set_expiry(namespace(), key(), expiry));
            txn.success.extend((items_before == 0).then(delete));
            txn.success.extend([put.into()].into_iter().chain(expire));
        } else {
            // If the first piece has expired, this one must not stay for ever.
            let condition = Some(v1::Condition { test: Some(Test::Present(true)) });
            txn.guards.push(v1::Guard { namespace: namespace(), key: key(), condition });
            txn.success.push(put.into());
        }
        txn.into()
    }
}
