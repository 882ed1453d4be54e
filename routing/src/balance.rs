//! Choosing among targets: a shard's replicas, or an application's instances.

use std::hash::{Hash, Hasher};

use hashring::HashRing;

/// On the ring, for each unit of weight.
const VIRTUAL_NODES: u32 = 128;
/// A greater weight counts as this on the ring, which bounds its size.
const MAX_RING_WEIGHT: u32 = 100;

/// How requests are spread. Every policy skips the targets that are failing.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Balance {
    /// Each in turn.
    RoundRobin,
    /// Each in proportion to its weight, interleaved.
    WeightedRoundRobin,
    /// The one with the fewest unfinished requests from this client.
    LeastConnections,
    /// The one with the fewest for its weight.
    WeightedLeastConnections,
    /// Any, with equal chance.
    Random,
    /// By a consistent-hash ring, with weights. Every client sends a source to the same target, and
    /// a target that comes or goes moves only its own share of the sources.
    SourceHash,
}

pub struct Balancer<K> {
    policy: Balance,
    targets: Vec<Target<K>>,
    /// Where the next search starts, so that equals take turns.
    turn: usize,
    /// Of the targets that were usable when it was built.
    ring: Option<(Vec<usize>, HashRing<Point>)>,
}

struct Target<K> {
    key: K,
    weight: u32,
    /// What it is owed in weighted round robin.
    credit: i64,
}

/// Hashes alike on every platform.
struct Point {
    bytes: Vec<u8>,
    target: usize,
}

impl Hash for Point {
    fn hash<H: Hasher>(&self, state: &mut H) {
        state.write(&self.bytes);
    }
}

impl<K: AsRef<[u8]>> Balancer<K> {
    pub fn new(policy: Balance, targets: impl IntoIterator<Item = (K, u32)>) -> Self {
        let target = |(key, weight): (K, u32)| Target { key, weight: weight.max(1), credit: 0 };
        Self { policy, targets: targets.into_iter().map(target).collect(), turn: 0, ring: None }
    }

    /// `load` gives a target's unfinished requests, or `None` if it is failing.
    pub fn pick(
        &mut self,
        source: &[u8],
        rng: &mut fastrand::Rng,
        load: impl Fn(&K) -> Option<usize>,
    ) -> Option<&K> {
        let count = self.targets.len();
        let in_turn = (self.turn..count).chain(0..self.turn);
        let usable: smallvec::SmallVec<[(usize, usize); 8]> =
            in_turn.filter_map(|at| Some((at, load(&self.targets[at].key)?))).collect();
        let &(first, _) = usable.first()?;
        let weight = |at: usize| u64::from(self.targets[at].weight);
        let chosen = match self.policy {
            Balance::RoundRobin => first,
            Balance::Random => usable[rng.usize(..usable.len())].0,
            Balance::LeastConnections => usable.iter().min_by_key(|(_, load)| load)?.0,
            Balance::WeightedLeastConnections => {
                let strain = |a: &(usize, usize), b: &(usize, usize)| a.1 as u64 * weight(b.0);
                let least = usable.iter().min_by(|a, b| strain(a, b).cmp(&strain(b, a)))?;
                // Idle targets all tie, and should still be used by their weights.
                let tied =
                    usable.iter().filter(|other| strain(other, least) == strain(least, other));
                self.by_credit(&tied.map(|&(at, _)| at).collect::<Vec<_>>())?
            }
            Balance::WeightedRoundRobin => {
                self.by_credit(&usable.iter().map(|&(at, _)| at).collect::<Vec<_>>())?
            }
            Balance::SourceHash => {
                self.on_ring(usable.iter().map(|&(at, _)| at).collect(), source)?
            }
        };
        self.turn = (chosen + 1) % count;
        Some(&self.targets[chosen].key)
    }

    /// Each earns its weight, and the richest pays for all: smooth weighted round robin.
    fn by_credit(&mut self, among: &[usize]) -> Option<usize> {
        let mut total = 0;
        for &at in among {
            let target = &mut self.targets[at];
            target.credit += i64::from(target.weight);
            total += i64::from(target.weight);
        }
        let richest = among.iter().copied().max_by_key(|&at| self.targets[at].credit)?;
        self.targets[richest].credit -= total;
        Some(richest)
    }

    fn on_ring(&mut self, mut usable: Vec<usize>, source: &[u8]) -> Option<usize> {
        usable.sort_unstable();
        self.ring.take_if(|(built_for, _)| *built_for != usable);
        let (_, ring) = self.ring.get_or_insert_with(|| {
            let points = usable.iter().flat_map(|&target| {
                let Target { key, weight, .. } = &self.targets[target];
                (0..VIRTUAL_NODES * weight.min(&MAX_RING_WEIGHT)).map(move |n| Point {
                    bytes: [key.as_ref(), &n.to_le_bytes()].concat(),
                    target,
                })
            });
            let mut ring = HashRing::new();
            ring.batch_add(points.collect());
            (usable, ring)
        });
        ring.get(&Point { bytes: source.to_vec(), target: 0 }).map(|point| point.target)
    }
}

#[cfg(test)]
mod tests {
    use super::Balance::*;
    use super::*;

    fn balancer(policy: Balance) -> Balancer<&'static str> {
        Balancer::new(policy, [("a", 1), ("b", 2), ("c", 3)])
    }

    fn picks(policy: Balance, count: u32, load: impl Fn(&&str) -> Option<usize>) -> String {
        let (mut balancer, mut rng) = (balancer(policy), fastrand::Rng::with_seed(1));
        (0..count)
            .filter_map(|n| balancer.pick(&n.to_le_bytes(), &mut rng, &load).copied())
            .collect()
    }

    #[test]
    fn each_policy_keeps_its_order_and_skips_a_failing_target() {
        let idle = |_: &&str| Some(0);
        assert_eq!(picks(RoundRobin, 6, idle), "abcabc");
        assert_eq!(picks(LeastConnections, 6, idle), "abcabc");
        for policy in [WeightedRoundRobin, WeightedLeastConnections] {
            let twelve = picks(policy, 12, idle);
            assert_eq!(["a", "b", "c"].map(|key| twelve.matches(key).count()), [2, 4, 6]);
            assert!(!twelve.contains("ccc"), "{twelve}");
        }
        let busy = |key: &&str| Some(if *key == "a" { 2 } else { 5 });
        assert_eq!(picks(LeastConnections, 2, busy), "aa");
        assert_eq!(picks(WeightedLeastConnections, 2, busy), "cc");

        for policy in [
            RoundRobin,
            WeightedRoundRobin,
            LeastConnections,
            WeightedLeastConnections,
            Random,
            SourceHash,
        ] {
            let without_c = picks(policy, 100, |key| (*key != "c").then_some(0));
            assert!(without_c.len() == 100 && without_c.contains('a') && !without_c.contains('c'));
            assert_eq!(picks(policy, 3, |_| None), "");
        }
    }

    #[test]
    fn a_source_moves_only_when_its_own_target_fails() {
        let all = picks(SourceHash, 6_000, |_| Some(0));
        let without_b = picks(SourceHash, 6_000, |key| (*key != "b").then_some(0));
        assert!(without_b.len() == 6_000 && !without_b.contains('b'));
        assert!(all.chars().zip(without_b.chars()).all(|(was, is)| was == is || was == 'b'));
        for (key, share) in [("a", 1_000), ("b", 2_000), ("c", 3_000)] {
            assert!(all.matches(key).count().abs_diff(share) < 250, "{key}");
        }
    }
}
