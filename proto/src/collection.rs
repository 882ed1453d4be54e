//! How the elements of a collection are named, ordered and packed. All are stored formats.

use std::hash::Hasher;

use bytes::Bytes;
use prost::encoding::{decode_varint, encode_varint};
use siphasher::sip::SipHasher13;

use crate::internal::Splice;
use crate::v1::{CollectionKind, Element, Run};

/// Cursors are below this, so that every language's integers hold them.
pub const CURSORS: u64 = 1 << 48;

/// An element's place among the others. Being a hash, it lets a page start at a plain number, and
/// a random number pick a random element.
pub fn cursor_of(name: &[u8]) -> u64 {
    let mut hasher = SipHasher13::new();
    hasher.write(name);
    hasher.finish() % CURSORS
}

impl CollectionKind {
    /// As Redis's `TYPE` says it.
    pub fn word(self) -> &'static str {
        match self {
            Self::Unspecified => "unknown",
            Self::Hash => "hash",
            Self::Set => "set",
            Self::List => "list",
            Self::SortedSet => "zset",
            Self::Stream => "stream",
            Self::Bitmap => "string",
            Self::Filter => "bloomfltr",
        }
    }

    /// Whether its elements are pages, which mean something only to the Redis port's commands.
    pub fn is_paged(self) -> bool {
        match self {
            Self::Unspecified | Self::Hash | Self::Set | Self::List => false,
            Self::SortedSet | Self::Stream | Self::Bitmap | Self::Filter => true,
        }
    }
}

/// Adds a name and a value, each behind its length.
pub fn pack(packed: &mut Vec<u8>, name: &[u8], value: &[u8]) {
    for part in [name, value] {
        encode_varint(part.len() as u64, packed);
        packed.extend_from_slice(part);
    }
}

/// Takes the first name and value off what [`pack`] has made.
#[inline]
pub fn unpack_first<'a>(packed: &mut &'a [u8]) -> Option<(&'a [u8], &'a [u8])> {
    let mut part = || {
        let length = decode_varint(packed).ok()?;
        packed.split_off(..usize::try_from(length).ok()?)
    };
    Some((part()?, part()?))
}

pub fn unpack(mut packed: &[u8]) -> impl Iterator<Item = (&[u8], &[u8])> + Clone {
    std::iter::from_fn(move || unpack_first(&mut packed))
}

impl Element {
    /// `None` stands for one that is absent, or is to be removed.
    pub fn new(name: Bytes, value: Option<Bytes>) -> Self {
        Self { name, value, deadline_us: 0, splice: None }
    }
}

impl Splice {
    /// The splice that makes `new` of `old`, and the bytes that it needs.
    pub fn between(old: &[u8], new: &Bytes) -> (Self, Bytes) {
        let head = old.iter().zip(new).take_while(|(a, b)| a == b).count();
        let tails = old[head..].iter().rev().zip(new[head..].iter().rev());
        let tail = tails.take_while(|(a, b)| a == b).count();
        (
            Self { head_bytes: head as u32, tail_bytes: tail as u32 },
            new.slice(head..new.len() - tail),
        )
    }

    /// `None` if `old` is too short.
    pub fn apply(self, old: &[u8], middle: &[u8]) -> Option<Bytes> {
        let (head, rest) = old.split_at_checked(self.head_bytes as usize)?;
        let tail = &rest[rest.len().checked_sub(self.tail_bytes as usize)?..];
        Some([head, middle, tail].concat().into())
    }
}

impl Run {
    /// The name of the element at `index` in this run.
    pub fn name(&self, index: u64) -> Bytes {
        let number = self.first.wrapping_add_unsigned(index);
        [&self.space.to_be_bytes()[..], &number.to_be_bytes()].concat().into()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_splice_makes_the_new_value_and_carries_only_what_differs() {
        for (old, new, middle) in
            [("abcd", "abXcd", "X"), ("aaaa", "aa", ""), ("", "ab", "ab"), ("abc", "xbz", "xbz")]
        {
            let (splice, carried) = Splice::between(old.as_bytes(), &new.into());
            assert_eq!(carried, middle);
            assert_eq!(splice.apply(old.as_bytes(), &carried).unwrap(), new);
        }
        assert_eq!(Splice { head_bytes: 2, tail_bytes: 2 }.apply(b"abc", b""), None);
    }

    #[test]
    fn names_and_cursors_are_stable() {
        assert_eq!(cursor_of(b""), 0xd1fb_a762_150c_532c % CURSORS);
        let run = Run { space: 1, first: -2, length: 3 };
        assert_eq!(run.name(1)[..], [[0, 0, 0, 1], [0xFF; 4], [0xFF; 4]].concat());
    }
}
