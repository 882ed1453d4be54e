//! A Bloom filter of a store's keys, so that memory can say that a key is absent.
//!
//! Every write of a new key reads it first, on every replica. Without this, each such read would go
//! to the engine on another thread. The filter has every key that the store has, and others too: those
//! that were deleted, and one in fifty by chance. It is made anew by a scan once it is full.

use std::hash::BuildHasher;

use foldhash::fast::FixedState;

const BITS_PER_KEY: usize = 10;

pub struct KeyFilter {
    /// A key's bits are in one word, so a test costs one cache miss.
    words: Vec<u64>,
    hasher: FixedState,
    keys: usize,
}

impl KeyFilter {
    pub(crate) fn new(bytes: usize, hasher: FixedState) -> Self {
        Self { words: vec![0; bytes.div_ceil(8).max(1)], hasher, keys: 0 }
    }

    /// How many keys a filter of this size is good for.
    pub fn capacity_of(bytes: usize) -> usize {
        bytes * 8 / BITS_PER_KEY
    }

    fn capacity(&self) -> usize {
        Self::capacity_of(self.words.len() * 8)
    }

    fn bits_of(&self, key: &[u8]) -> (usize, u64) {
        let hash = self.hasher.hash_one(key);
        let word = ((hash >> 32) * self.words.len() as u64) >> 32;
        (
            word as usize,
            [0, 6, 12, 18].into_iter().fold(0, |bits, at| bits | 1 << (hash >> at & 63)),
        )
    }

    pub(crate) fn may_have(&self, key: &[u8]) -> bool {
        let (word, bits) = self.bits_of(key);
        self.words[word] & bits == bits
    }

    pub(crate) fn insert(&mut self, key: &[u8]) {
        let (word, bits) = self.bits_of(key);
        self.keys += usize::from(self.words[word] & bits != bits);
        self.words[word] |= bits;
    }

    /// Both were made alike.
    pub(crate) fn merge(&mut self, other: &Self) {
        self.words.iter_mut().zip(&other.words).for_each(|(own, other)| *own |= other);
        self.keys += other.keys;
    }

    pub(crate) fn is_full(&self) -> bool {
        self.keys > self.capacity()
    }

    /// Another scan would be due before this one had paid for itself.
    pub(crate) fn is_crowded(&self) -> bool {
        self.keys > self.capacity() / 4 * 3
    }
}
