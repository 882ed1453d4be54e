//! Tests of the core's parts. `FUZZ_SCALE=100` runs the seeded ones a hundred times as long.

mod cluster;
mod decoders;
mod inputs;
mod time;

use fastrand::Rng;

const START_US: u64 = 1_800_000_000_000_000;

fn seeds(count: u64) -> std::ops::Range<u64> {
    let scale = std::env::var("FUZZ_SCALE").map_or(Ok(1), |text| text.parse());
    0..count * scale.expect("FUZZ_SCALE is a whole number")
}

/// A number close to `near`, or at the edge of some range.
fn boundary(rng: &mut Rng, near: u64) -> u64 {
    let edges = [near, near, near, near, 0, 1 << 32, 1 << 53, 1 << 56, 1 << 63];
    edges[rng.usize(..edges.len())].wrapping_add_signed(rng.i64(-2..=2))
}

/// Flips, inserts, cuts or overwrites a few bytes.
fn mutate(rng: &mut Rng, bytes: &[u8]) -> Vec<u8> {
    let mut bytes = bytes.to_vec();
    let at = rng.usize(..=bytes.len());
    let end = bytes.len().min(at + rng.usize(1..10));
    match rng.u8(..6) {
        0 => bytes.truncate(at),
        1 => bytes.insert(at, rng.u8(..)),
        2 => bytes[at..end].fill([0, 0xFF][rng.usize(..2)]),
        _ => bytes[at..end].iter_mut().take(1).for_each(|byte| *byte ^= 1 << rng.u8(..8)),
    }
    bytes
}

/// Puts a valid checksum before `body`, as entries and chunks have.
fn checksummed(body: &[u8]) -> Vec<u8> {
    [&crc32fast::hash(body).to_le_bytes(), body].concat()
}
