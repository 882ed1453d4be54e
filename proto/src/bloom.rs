//! How large a Bloom filter is. Replicas work this out for themselves, so it uses only arithmetic
//! that is exact on every machine, and no logarithm.

/// All of an item's bits are on one page, so a test is one read.
pub const PAGE_BYTES: usize = 4_096;

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Shape {
    pub pages: u64,
    /// Bits set for each item.
    pub hashes: u32,
}

impl Shape {
    /// A filter with half of its bits set errs at 2^-hashes, and takes 1 / ln 2 bits for each hash.
    /// The hashes are rounded up, and the bits too, since some pages get more than their share.
    pub fn of(capacity: u64, error_rate: f64) -> Self {
        let hashes = (1..32).find(|&n| error_rate * f64::from(1u32 << n) >= 1.0).unwrap_or(32);
        let bits = capacity.saturating_mul(u64::from(hashes) * 146) / 100;
        Self { pages: bits.div_ceil(8 * PAGE_BYTES as u64).max(1), hashes }
    }
}
