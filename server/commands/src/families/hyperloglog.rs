//! HyperLogLogs, as strings in Redis's own format, so that they can be copied either way.
//!
//! One has 16 bytes of header, and then 16,384 registers: six bits each, or *sparse*, as runs. The
//! estimate is from Ertl, "New cardinality estimation algorithms for HyperLogLog sketches" (2017).

use bytes::Bytes;

use crate::call::{Answer, Call, Stop, every};
use crate::draft::{Draft, Key};
use crate::reply::OK;

const INDEX_BITS: u32 = 14;
const REGISTERS: usize = 1 << INDEX_BITS;
const RANK_BITS: usize = 64 - INDEX_BITS as usize;
const HEADER_BYTES: usize = 16;
const DENSE_BYTES: usize = HEADER_BYTES + REGISTERS * 6 / 8;
const MAX_SPARSE_BYTES: usize = 3_000;
const MAX_SPARSE_RANK: u8 = 32;
/// In the header's last byte. The count before it is out of date.
const STALE: u8 = 0x80;
const SEED: u64 = 0xadc8_3b19;

struct Sketch {
    registers: Vec<u8>,
    is_dense: bool,
}

/// MurmurHash64A, which the format fixes.
fn hash(bytes: &[u8]) -> u64 {
    const FACTOR: u64 = 0xc6a4_a793_5bd1_e995;
    let mix = |value: u64| (value ^ value >> 47).wrapping_mul(FACTOR);
    let (words, tail) = bytes.as_chunks();
    let mut state = SEED ^ (bytes.len() as u64).wrapping_mul(FACTOR);
    for word in words {
        state = (state ^ mix(u64::from_le_bytes(*word).wrapping_mul(FACTOR))).wrapping_mul(FACTOR);
    }
    if !tail.is_empty() {
        let word = tail.iter().rev().fold(0, |word, &byte| word << 8 | u64::from(byte));
        state = (state ^ word).wrapping_mul(FACTOR);
    }
    let state = mix(state);
    state ^ state >> 47
}

impl Sketch {
    fn empty() -> Self {
        Self { registers: vec![0; REGISTERS], is_dense: false }
    }

    fn load(draft: &mut Draft, key: &Key) -> Answer<Option<Self>> {
        draft.afford_bytes(REGISTERS / 4)?;
        draft.string(key)?.map(|value| Self::parse(&value)).transpose()
    }

    fn parse(value: &[u8]) -> Answer<Self> {
        let mut registers = Vec::with_capacity(REGISTERS);
        match value.split_at_checked(HEADER_BYTES) {
            Some(([b'H', b'Y', b'L', b'L', 0, ..], body)) if value.len() == DENSE_BYTES => {
                for &[a, b, c] in body.as_chunks().0 {
                    let bits = u32::from_le_bytes([a, b, c, 0]);
                    registers.extend([0, 6, 12, 18].map(|shift| (bits >> shift & 63) as u8));
                }
                return Ok(Self { registers, is_dense: true });
            }
            Some(([b'H', b'Y', b'L', b'L', 1, ..], body)) => {
                let mut codes = body.iter().map(|&code| usize::from(code));
                while let Some(code) = codes.next().filter(|_| registers.len() <= REGISTERS) {
                    let (length, rank) = match code >> 6 {
                        0 => (code + 1, 0),
                        1 => (
                            ((code & 63) << 8 | codes.next().unwrap_or(usize::from(u16::MAX))) + 1,
                            0,
                        ),
                        _ => ((code & 3) + 1, (code >> 2 & 31) as u8 + 1),
                    };
                    registers.resize(registers.len() + length, rank);
                }
            }
            _ => {
                return Err(Stop::Refused(
                    "WRONGTYPE Key is not a valid HyperLogLog string value.".into(),
                ));
            }
        }
        match registers.len() {
            REGISTERS => Ok(Self { registers, is_dense: false }),
            _ => Err(Stop::Refused("INVALIDOBJ Corrupted HLL object detected".into())),
        }
    }

    /// Returns whether a register has risen.
    fn add(&mut self, item: &[u8]) -> bool {
        let hash = hash(item);
        let rank = (hash >> INDEX_BITS | 1 << RANK_BITS).trailing_zeros() as u8 + 1;
        let register = &mut self.registers[hash as usize % REGISTERS];
        let has_risen = rank > *register;
        *register = rank.max(*register);
        has_risen
    }

    fn merge(mut self, other: Self) -> Self {
        self.registers
            .iter_mut()
            .zip(other.registers)
            .for_each(|(own, other)| *own = other.max(*own));
        Self { is_dense: self.is_dense || other.is_dense, ..self }
    }

    fn to_bytes(&self) -> Bytes {
        let mut bytes = [&b"HYLL"[..], &[1], &[0; 10], &[STALE]].concat();
        let is_sparse =
            !self.is_dense && self.registers.iter().all(|&rank| rank <= MAX_SPARSE_RANK);
        for run in self.registers.chunk_by(|a, b| a == b).take_while(|_| is_sparse) {
            match (run[0], run.len() - 1) {
                (0, more @ ..64) => bytes.push(more as u8),
                (0, more) => bytes.extend((0x4000 | more as u16).to_be_bytes()),
                (rank, _) => bytes.extend(
                    run.chunks(4).map(|part| 0x80 | (rank - 1) << 2 | (part.len() as u8 - 1)),
                ),
            }
        }
        if !is_sparse || bytes.len() > MAX_SPARSE_BYTES {
            bytes.truncate(HEADER_BYTES);
            bytes[4] = 0;
            for four in self.registers.chunks(4) {
                let bits = four.iter().rev().fold(0u32, |bits, &rank| bits << 6 | u32::from(rank));
                bytes.extend(&bits.to_le_bytes()[..3]);
            }
        }
        bytes.into()
    }

    fn count(&self) -> u64 {
        let mut histogram = [0.0; 64];
        self.registers.iter().for_each(|&rank| histogram[usize::from(rank)] += 1.0);
        let all = REGISTERS as f64;
        let start = all * tau((all - histogram[RANK_BITS + 1]) / all);
        let sum =
            histogram[1..=RANK_BITS].iter().rev().fold(start, |sum, count| (sum + count) / 2.0);
        (all * all / (2.0 * std::f64::consts::LN_2) / (sum + all * sigma(histogram[0] / all)))
            .round() as u64
    }
}

/// The paper's correction for registers that are still 0.
fn sigma(mut x: f64) -> f64 {
    let (mut weight, mut sum) = (1.0, if x == 1.0 { f64::INFINITY } else { x });
    loop {
        x *= x;
        let before = sum;
        sum += x * weight;
        weight *= 2.0;
        if sum == before {
            return sum;
        }
    }
}

/// And for those that are full.
fn tau(mut x: f64) -> f64 {
    let (mut weight, mut sum) = (1.0, if x == 0.0 { return 0.0 } else { 1.0 - x });
    loop {
        (x, weight) = (x.sqrt(), weight / 2.0);
        let before = sum;
        sum -= (1.0 - x).powi(2) * weight;
        if sum == before {
            return sum / 3.0;
        }
    }
}

pub fn pfadd(draft: &mut Draft, call: &Call) -> Answer {
    let stored = Sketch::load(draft, &call.key(1))?;
    let is_new = stored.is_none();
    let mut sketch = stored.unwrap_or_else(Sketch::empty);
    let is_changed =
        call.args[2..].iter().fold(is_new, |is_changed, item| sketch.add(item) || is_changed);
    if is_changed {
        draft.update(&call.key(1), sketch.to_bytes());
    }
    Ok(is_changed.into())
}

/// Of all the command's keys.
fn union(draft: &mut Draft, call: &Call) -> Answer<Sketch> {
    let keys = (1..call.args.len()).map(|at| call.key(at));
    keys.clone().for_each(|key| draft.ask_for(&key));
    every(keys.clone().map(|key| draft.head(&key)))?;
    keys.into_iter().try_fold(Sketch::empty(), |all, key| {
        Ok(Sketch::load(draft, &key)?.into_iter().fold(all, Sketch::merge))
    })
}

pub fn pfcount(draft: &mut Draft, call: &Call) -> Answer {
    Ok(union(draft, call)?.count().into())
}

pub fn pfmerge(draft: &mut Draft, call: &Call) -> Answer {
    let merged = union(draft, call)?.to_bytes();
    draft.update(&call.key(1), merged);
    Ok(OK)
}

#[test]
fn fuzzed_sketches_are_refused_or_read_back_the_same() {
    for seed in crate::seeds(300) {
        let (mut rng, mut sketch) = (fastrand::Rng::with_seed(seed), Sketch::empty());
        (0..rng.u32(..1 << (seed % 14))).for_each(|n| _ = sketch.add(&n.to_le_bytes()));
        let mut bytes = sketch.to_bytes().to_vec();
        assert_eq!(Sketch::parse(&bytes).unwrap().registers, sketch.registers);
        let at = rng.usize(..bytes.len());
        bytes[at] = rng.u8(..);
        if let Ok(odd) = Sketch::parse(&bytes) {
            assert_eq!(Sketch::parse(&odd.to_bytes()).unwrap().count(), odd.count());
        }
    }
}
