//! How often each key was read of late, whether or not it is cached: the count-min sketch of
//! "TinyLFU" (Einziger, Friedman and Manes, 2017).

use std::hash::BuildHasher;

use foldhash::quality::FixedState;

const COUNTERS_PER_KEY: usize = 32;
const MIN_COUNTERS: usize = 1 << 12;
const MAX_COUNTERS: usize = 4 << 20;
const MAX_COUNT: u8 = 15;

#[derive(Default)]
pub struct Sketch {
    /// Their number is a power of two.
    counters: Vec<u8>,
    additions: usize,
}

impl Sketch {
    /// Counts a read in a cache of `keys`. Returns whether it then halved all counts, to forget.
    pub fn add(&mut self, key: (&str, &[u8]), keys: u64) -> bool {
        let wanted =
            (keys as usize).saturating_mul(COUNTERS_PER_KEY).clamp(MIN_COUNTERS, MAX_COUNTERS);
        if self.counters.is_empty() {
            self.counters.resize(MIN_COUNTERS, 0);
        }
        while self.counters.len() < wanted {
            // A key's places in the doubled table are its old ones, or their copies.
            self.counters.extend_from_within(..);
        }
        let places = self.places(key);
        let count = self.least(places);
        if count == MAX_COUNT {
            return false;
        }
        places
            .into_iter()
            .for_each(|place| self.counters[place] = self.counters[place].max(count + 1));
        self.additions += 1;
        let is_due = self.additions >= self.counters.len() / 4;
        if is_due {
            self.counters.iter_mut().for_each(|counter| *counter /= 2);
            self.additions = 0;
        }
        is_due
    }

    pub fn count(&self, key: (&str, &[u8])) -> u8 {
        if self.counters.is_empty() { 0 } else { self.least(self.places(key)) }
    }

    fn least(&self, places: [usize; 4]) -> u8 {
        places.into_iter().fold(MAX_COUNT, |least, place| least.min(self.counters[place]))
    }

    fn places(&self, key: (&str, &[u8])) -> [usize; 4] {
        let hash = FixedState::default().hash_one(key);
        let (first, step) = (hash as u32 as usize, (hash >> 32) as usize | 1);
        [0, 1, 2, 3].map(|n| first.wrapping_add(step.wrapping_mul(n)) & (self.counters.len() - 1))
    }
}
