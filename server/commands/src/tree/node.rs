//! One node of a tree, which is searched and changed as the bytes that are stored.
//!
//! Those are its level, 0 for a leaf, and then packed keys and values in order. An inner node's value is
//! a child's id and count, as varints. Its key is a *separator*: no key of that child is less, and every
//! key of the child before is. The first child's is not used.

use std::ops::Range;

use bytes::Bytes;
use prost::encoding::{decode_varint, encode_varint};
use ringkeep_proto::collection::{pack, unpack, unpack_first};

/// A change rewrites a node on each level, and a search goes through one.
const MAX_BYTES: usize = if cfg!(test) { 100 } else { 2 << 10 };
/// No tree that fits a disk is higher.
const MAX_LEVEL: u8 = 64;

#[derive(Clone)]
pub struct Node(Bytes);

pub struct Child<'a> {
    pub separator: &'a [u8],
    pub id: u64,
    /// Of the items below it.
    pub count: u64,
    /// Of its entry, in the node's bytes.
    pub span: Range<usize>,
}

pub fn pack_child(entries: &mut Vec<u8>, separator: &[u8], id: u64, count: u64) {
    let mut value = Vec::with_capacity(8);
    [id, count].into_iter().for_each(|number| encode_varint(number, &mut value));
    pack(entries, separator, &value);
}

impl Node {
    pub fn empty() -> Self {
        Self(Bytes::from_static(&[0]))
    }

    pub fn of(level: u8, entries: &[u8]) -> Self {
        Self([&[level], entries].concat().into())
    }

    pub fn parse(bytes: Bytes) -> Option<Self> {
        (*bytes.first()? <= MAX_LEVEL).then_some(Self(bytes))
    }

    pub fn bytes(&self) -> &Bytes {
        &self.0
    }

    /// `part` is of this node's bytes.
    pub fn share(&self, part: &[u8]) -> Bytes {
        self.0.slice_ref(part)
    }

    pub fn level(&self) -> u8 {
        self.0[0]
    }

    pub fn is_leaf(&self) -> bool {
        self.level() == 0
    }

    pub fn is_empty(&self) -> bool {
        self.0.len() == 1
    }

    pub fn items(&self) -> impl Iterator<Item = (&[u8], &[u8])> {
        unpack(&self.0[1..])
    }

    /// Each with where it is.
    fn entries(&self) -> impl Iterator<Item = (Range<usize>, &[u8], &[u8])> {
        let mut rest = &self.0[1..];
        std::iter::from_fn(move || {
            let start = self.0.len() - rest.len();
            let (key, value) = unpack_first(&mut rest)?;
            Some((start..self.0.len() - rest.len(), key, value))
        })
    }

    pub fn children(&self) -> impl Iterator<Item = Child<'_>> {
        self.entries().map_while(|(span, separator, mut value)| {
            let (id, count) = (decode_varint(&mut value).ok()?, decode_varint(&mut value).ok()?);
            Some(Child { separator, id, count, span })
        })
    }

    /// Of the items in it or below it.
    pub fn count(&self) -> u64 {
        match self.is_leaf() {
            true => self.items().count() as u64,
            false => self.children().fold(0, |sum, child| sum.saturating_add(child.count)),
        }
    }

    pub fn only_child(&self) -> Option<u64> {
        let mut children = self.children().take_while(|_| !self.is_leaf());
        children.next().filter(|_| children.next().is_none()).map(|child| child.id)
    }

    /// The child that a key belongs in, and how many items those before it have.
    pub fn child_for(&self, key: &[u8]) -> Option<(Child<'_>, u64)> {
        let mut children = self.children();
        let first = (children.next()?, 0u64);
        let later = children.take_while(|child| child.separator <= key);
        Some(later.fold(first, |(last, before), child| (child, before.saturating_add(last.count))))
    }

    /// In a leaf: how many keys are less, where this one is or would go, and its value.
    pub fn find(&self, key: &[u8]) -> (u64, Range<usize>, Option<Bytes>) {
        let mut before = 0;
        for (span, own, value) in self.entries() {
            match own.cmp(key) {
                std::cmp::Ordering::Less => before += 1,
                std::cmp::Ordering::Equal => return (before, span, Some(self.share(value))),
                std::cmp::Ordering::Greater => return (before, span.start..span.start, None),
            }
        }
        (before, self.0.len()..self.0.len(), None)
    }

    pub fn spliced(&self, span: Range<usize>, entries: &[u8]) -> Self {
        Self([&self.0[..span.start], entries, &self.0[span.end..]].concat().into())
    }

    /// A leaf with a key set, or removed.
    pub fn with(&self, key: &[u8], value: Option<&[u8]>) -> Self {
        let mut entry = Vec::new();
        value.inspect(|value| pack(&mut entry, key, value));
        self.spliced(self.find(key).1, &entry)
    }

    /// A leaf without the items at these places.
    pub fn without(&self, places: Range<u64>) -> Self {
        let [from, to] = [places.start, places.end].map(|at| {
            self.entries().nth(at as usize).map_or(self.0.len(), |(span, ..)| span.start)
        });
        self.spliced(from..to, &[])
    }

    /// Its halves and their separator, if it is too large. An inner half keeps two children.
    pub fn split(&self) -> Option<(Self, Bytes, Self)> {
        if self.0.len() <= MAX_BYTES {
            return None;
        }
        let entries: Vec<_> = self.entries().collect();
        let least = if self.is_leaf() { 1 } else { 2 };
        let places = least..=entries.len().checked_sub(least)?;
        let at = places.min_by_key(|&at| entries[at].0.start.abs_diff(self.0.len() / 2))?;
        let ((_, last, _), (span, first, _)) = (&entries[at - 1], &entries[at]);
        let common = last.iter().zip(*first).take_while(|(a, b)| a == b).count();
        let separator = if self.is_leaf() { &first[..first.len().min(common + 1)] } else { first };
        let [left, right] = [&self.0[1..span.start], &self.0[span.start..]];
        Some((Self::of(self.level(), left), self.share(separator), Self::of(self.level(), right)))
    }
}
