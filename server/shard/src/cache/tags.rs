//! The tags of cache entries, and the index by which an invalidation finds their records.

use bytes::{BufMut, Bytes};

use crate::Table;
use crate::format::layout::{TAGS, user_key_len};

/// Distinct tags, each after a byte with its length. A stored format.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Tags(pub Bytes);

impl Tags {
    pub fn pack(tags: &[Bytes]) -> Self {
        let (mut sorted, mut packed) = (tags.to_vec(), Vec::new());
        sorted.sort_unstable();
        sorted.dedup();
        for tag in sorted {
            packed.put_u8(tag.len() as u8);
            packed.put_slice(&tag);
        }
        Self(packed.into())
    }

    pub fn iter(&self) -> impl Iterator<Item = &[u8]> {
        let mut rest = &self.0[..];
        std::iter::from_fn(move || {
            let length = usize::from(*rest.split_off_first()?);
            rest.split_off(..length)
        })
    }

    pub fn contains(&self, tag: &[u8]) -> bool {
        self.iter().any(|own| own == tag)
    }
}

/// For a record's key with an empty user's key, this is the prefix of all that have the tag.
pub fn index_key(record_key: &[u8], tag: &[u8]) -> Bytes {
    let (head, key) = record_key.split_at(record_key.len() - user_key_len(record_key));
    [&[TAGS], head.get(1..).unwrap_or_default(), &[tag.len() as u8], tag, key].concat().into()
}

pub fn reindex(table: &mut impl Table, record_key: &[u8], old: Option<&Tags>, new: Option<&Tags>) {
    if old != new {
        old.into_iter()
            .flat_map(Tags::iter)
            .for_each(|tag| table.delete(index_key(record_key, tag)));
        for tag in new.into_iter().flat_map(Tags::iter) {
            table.put_new(index_key(record_key, tag), Bytes::new());
        }
    }
}
