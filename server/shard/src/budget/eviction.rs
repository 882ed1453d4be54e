//! Which keys a cache gives up. The leader chooses them from reads that only it has seen, and logs
//! its choice, so hits write nothing and every replica evicts alike.
//!
//! A hand goes round a namespace's records, and takes those that rank in the lowest quarter of its
//! last round: by how often they were read, and then by age. A scan's keys are read once, so they
//! displace only each other. Memory does not grow with the cache beyond the sketch's bound.

use std::collections::BTreeMap;

use bytes::Bytes;
use prost::Message;
use ringkeep_proto::namespace_or_default;
use ringkeep_proto::v1::Operation;

use super::sketch::Sketch;
use crate::format::layout::{Life, Record, namespace_of, prefix_end, record_key};
use crate::kv::records::Footprint;
use crate::kv::sweep::{self, MAX_PASS_BYTES};
use crate::{Fault, Shard, Size, Table};

const LOWEST_PART: f64 = 0.25;
const MAX_SAMPLES: usize = 512;
/// Bounds on one pass over one namespace, during which the shard's other work waits.
const MAX_EXAMINED_KEYS: usize = 8_192;
const MAX_CHOSEN_BYTES: usize = 256 << 10;
const MAX_ROUNDS: usize = 3;

/// Does nothing if the record has changed since it was chosen. A stored format.
#[derive(Clone, PartialEq, Message)]
pub struct Eviction {
    #[prost(bytes = "bytes", tag = "1")]
    pub(crate) record_key: Bytes,
    #[prost(uint64, tag = "2")]
    pub(crate) version: u64,
}

/// Reads, and then the version.
type Rank = (u8, u64);

/// Not part of the replicated state.
#[derive(Default)]
pub struct Evictor {
    sketch: Sketch,
    hands: BTreeMap<String, Hand>,
    turn: usize,
    /// A disk has made a cache evict, so reads count in caches without a budget too.
    is_disk_bound: bool,
}

#[derive(Default)]
struct Hand {
    next_key: Bytes,
    /// Evenly spaced ranks of this round: one in every 2 to the power of `sparseness`.
    samples: Vec<Rank>,
    sparseness: u32,
    examined: u64,
    /// Those of the last round, sorted.
    ranks: Vec<Rank>,
    /// The namespace's size when a whole round found only ephemeral keys.
    stuck_at_bytes: Option<u64>,
}

impl Shard {
    /// Whether any namespace was given settings.
    pub fn has_budgets(&self) -> bool {
        !self.summary.budgets.is_empty()
    }

    /// Whether a cache is over its share of its budget.
    pub fn must_evict(&self) -> bool {
        self.summary.budgets.keys().any(|name| self.summary.excess_bytes(name, None) > 0)
    }

    /// Of each cache that has keys.
    pub fn cache_sizes(&self) -> impl Iterator<Item = Size> {
        let sizes = self.summary.sizes.iter();
        sizes.filter(|(name, _)| self.summary.is_cache(name)).map(|(_, &size)| size)
    }

    pub(crate) fn evict(
        &mut self,
        table: &mut impl Table,
        evictions: &[Eviction],
        disk_limit_bytes: Option<u64>,
    ) -> Result<(), Fault> {
        for Eviction { record_key, version } in evictions {
            // The namespace may have become a store since the choice was made.
            if self.summary.excess_bytes(namespace_of(record_key), disk_limit_bytes) > 0
                && !self.coordination.attempts.pins.has_any((record_key, false))
                && let Some(record) = Record::load(table, record_key)?
                && record.version == *version
                && !matches!(record.life, Life::Lease(_))
            {
                let dead = vec![(record_key.clone(), Footprint::of(&record))];
                sweep::expire(
                    &mut self.summary,
                    &mut self.history,
                    table,
                    dead,
                    sweep::Death::Evicted,
                );
            }
        }
        Ok(())
    }
}

impl Evictor {
    /// Notes a read that has been answered.
    pub fn note(&mut self, shard: &Shard, read: &Operation) {
        if shard.has_budgets() || self.is_disk_bound {
            for touch in read.touches().filter(|touch| !touch.is_prefix) {
                self.note_key(shard, namespace_or_default(touch.namespace), touch.key);
            }
        }
    }

    fn note_key(&mut self, shard: &Shard, name: &str, key: &[u8]) {
        let has_budget = shard.summary.budgets.get(name).is_some_and(|budget| budget.evicts());
        if (has_budget || (self.is_disk_bound && shard.summary.is_cache(name)))
            && self.sketch.add((name, key), shard.summary.size_of(name).keys)
        {
            for hand in self.hands.values_mut() {
                hand.samples.iter_mut().chain(&mut hand.ranks).for_each(|(reads, _)| *reads /= 2);
                hand.ranks.sort_unstable();
            }
        }
    }

    /// Chooses for one of the caches that are over their shares, or over what the disks allow one.
    /// It may take several calls to choose any.
    pub fn choose(
        &mut self,
        shard: &Shard,
        table: &impl Table,
        disk_limit_bytes: Option<u64>,
    ) -> Result<Vec<Eviction>, Fault> {
        table.await_disk()?;
        self.is_disk_bound |= disk_limit_bytes.is_some();
        let summary = &shard.summary;
        let excess_of = |name: &str| summary.excess_bytes(name, disk_limit_bytes);
        let over: Vec<_> = summary.sizes.keys().filter(|name| excess_of(name) > 0).collect();
        self.turn = self.turn.wrapping_add(1);
        let Some(&name) = over.get(self.turn % over.len().max(1)) else { return Ok(Vec::new()) };
        let (excess, used) = (excess_of(name), summary.size_of(name).bytes);
        let hand = self.hands.entry(name.clone()).or_default();
        let (start, part) = (record_key(name, &[]), LOWEST_PART.max(excess as f64 / used as f64));
        let mut chosen = BTreeMap::new();
        let (mut freed, mut examined, mut read_bytes, mut chosen_bytes) = (0, 0, 0, 0);

        for _ in 0..MAX_ROUNDS {
            if hand.stuck_at_bytes == Some(used) {
                break;
            }
            let highest = hand.rank_at(part);
            let from = std::mem::take(&mut hand.next_key).max(start.clone().into());
            for pair in table.range(&from, &prefix_end(&start))? {
                let (key, stored) = pair?;
                let is_spent = examined >= MAX_EXAMINED_KEYS
                    || read_bytes >= MAX_PASS_BYTES
                    || chosen_bytes >= MAX_CHOSEN_BYTES;
                if freed >= excess || is_spent {
                    hand.pause_at(&key);
                    return Ok(into_evictions(chosen));
                }
                (examined, read_bytes) = (examined + 1, read_bytes + stored.len());
                let record = Record::parse(stored)?;
                if matches!(record.life, Life::Lease(_)) || chosen.contains_key(&key) {
                    continue;
                }
                let rank = (self.sketch.count((name, &key[start.len()..])), record.version);
                hand.sample(rank);
                if Some(rank) <= highest {
                    freed += Footprint::of(&record).bytes(&key);
                    chosen_bytes += key.len();
                    chosen.insert(Bytes::copy_from_slice(&key), record.version);
                }
            }
            hand.end_round((hand.ranks.is_empty() && chosen.is_empty()).then_some(used));
        }
        Ok(into_evictions(chosen))
    }
}

fn into_evictions(chosen: BTreeMap<Bytes, u64>) -> Vec<Eviction> {
    chosen.into_iter().map(|(record_key, version)| Eviction { record_key, version }).collect()
}

impl Hand {
    /// `None` until it has seen some records.
    fn rank_at(&self, part: f64) -> Option<Rank> {
        self.ranks.get((self.ranks.len() as f64 * part) as usize).or(self.ranks.last()).copied()
    }

    fn sample(&mut self, rank: Rank) {
        if self.examined.trailing_zeros() >= self.sparseness {
            self.samples.push(rank);
        }
        self.examined += 1;
        if self.samples.len() == MAX_SAMPLES {
            self.samples = self.samples.iter().step_by(2).copied().collect();
            self.sparseness += 1;
        }
    }

    fn pause_at(&mut self, key: &[u8]) {
        self.next_key = Bytes::copy_from_slice(key);
        // A large cache cannot wait for a whole first round.
        if self.ranks.is_empty() {
            self.ranks.clone_from(&self.samples);
            self.ranks.sort_unstable();
        }
    }

    fn end_round(&mut self, fruitless_at_bytes: Option<u64>) {
        let mut ranks = std::mem::take(&mut self.samples);
        ranks.sort_unstable();
        let stuck_at_bytes = fruitless_at_bytes.filter(|_| ranks.is_empty());
        *self = Self { ranks, stuck_at_bytes, ..Self::default() };
    }
}
