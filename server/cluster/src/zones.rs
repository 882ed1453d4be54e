//! Which sets of nodes spread a group over the zones as evenly as possible.
//!
//! Replicas are dealt to the zones a round at a time, skipping zones that have no node left. Only
//! the last round leaves a choice. Nodes without a zone count as one zone.

use std::collections::BTreeMap;

use ringkeep_proto::v1::Member;

pub struct Spread {
    replicas: usize,
    /// By node.
    zone: Vec<usize>,
    /// By zone: the replicas that it gets before the last round, and the most after it.
    least: Vec<usize>,
    most: Vec<usize>,
}

impl Spread {
    /// There must be at least `replicas` members.
    pub fn new(members: &[Member], replicas: usize) -> Self {
        let (mut numbers, mut zone) = (BTreeMap::new(), Vec::new());
        for member in members {
            let next = numbers.len();
            zone.push(*numbers.entry(&member.zone).or_insert(next));
        }
        let mut sizes = vec![0; numbers.len()];
        zone.iter().for_each(|&zone| sizes[zone] += 1);
        let after = |rounds: usize| sizes.iter().map(move |&size: &usize| size.min(rounds));
        let rounds = (1..replicas).find(|&n| after(n).sum::<usize>() >= replicas);
        let rounds = rounds.unwrap_or(replicas);
        Self { replicas, zone, least: after(rounds - 1).collect(), most: after(rounds).collect() }
    }

    fn count(&self, nodes: &[usize], zone: usize) -> usize {
        nodes.iter().filter(|&&node| self.zone[node] == zone).count()
    }

    /// Takes each candidate that an even spread still has room for, until the group is complete.
    pub fn choose(&self, candidates: impl Iterator<Item = usize>) -> Vec<usize> {
        let mut last_round = self.replicas - self.least.iter().sum::<usize>();
        let mut chosen = Vec::new();
        for node in candidates {
            let zone = self.zone[node];
            let count = self.count(&chosen, zone);
            if chosen.contains(&node) || count == self.most[zone] {
                continue;
            }
            if count == self.least[zone] {
                let Some(left) = last_round.checked_sub(1) else { continue };
                last_round = left;
            }
            chosen.push(node);
            if chosen.len() == self.replicas {
                break;
            }
        }
        chosen
    }

    /// Whether an evenly spread group stays so when its replica on `from` goes to `to`.
    pub fn allows_move(&self, nodes: &[usize], from: usize, to: usize) -> bool {
        let (from, to) = (self.zone[from], self.zone[to]);
        from == to
            || self.count(nodes, from) > self.least[from] && self.count(nodes, to) < self.most[to]
    }
}
