//! How the elements of a collection are named and ordered. Both are stored formats.

use std::hash::Hasher;

use bytes::Bytes;
use siphasher::sip::SipHasher13;

use crate::v1::{CollectionKind, Run};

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
        }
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
    fn names_and_cursors_are_stable() {
        assert_eq!(cursor_of(b""), 0xd1fb_a762_150c_532c % CURSORS);
        let run = Run { space: 1, first: -2, length: 3 };
        assert_eq!(run.name(1)[..], [[0, 0, 0, 1], [0xFF; 4], [0xFF; 4]].concat());
    }
}
