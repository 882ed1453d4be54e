//! Moves units of load (replicas, or leaderships) from the fullest nodes to the emptiest.
//!
//! This is a minimum-cost flow. It minimizes first the sum of load² / weight, which is
//! Sainte-Laguë apportionment, and then the number of units that are away from home. A single move
//! cannot always get there: the fullest node may hold nothing that the emptiest can take. So each
//! step shifts one unit of load along the cheapest chain of moves, which keeps the assignment the
//! cheapest one for its loads. It ends when no chain improves either measure.

use std::collections::VecDeque;

/// What a move can add to the number of units away from home.
const COSTS: [i32; 3] = [-1, 0, 1];

/// Balances `assigned`, which lists the nodes that each group is on.
///
/// `homes` lists where each group was before, and `assigned` must start with as many at home as the
/// rules permit. `allows(group, its nodes, from, to)` gives those rules. They must be a matroid's
/// exchanges, as limits per zone are, so that a shortest chain is legal as a whole.
pub fn balance(
    assigned: &mut [Vec<usize>],
    homes: &[Vec<usize>],
    weights: &[u32],
    allows: impl Fn(usize, &[usize], usize, usize) -> bool,
) {
    let nodes = weights.len();
    let (loads, moves) = (vec![0; nodes], vec![[0; COSTS.len()]; nodes * nodes]);
    let mut assignment = Assignment { assigned, homes, weights, allows, loads, moves };
    (0..homes.len()).for_each(|group| assignment.tally(group, 1));
    while let Some(chain) = assignment.best_chain() {
        for (group, from, to) in chain {
            assignment.tally(group, -1);
            assignment.assigned[group]
                .iter_mut()
                .filter(|node| **node == from)
                .for_each(|n| *n = to);
            assignment.tally(group, 1);
        }
    }
}

struct Assignment<'a, F> {
    assigned: &'a mut [Vec<usize>],
    homes: &'a [Vec<usize>],
    weights: &'a [u32],
    allows: F,
    loads: Vec<i64>,
    /// At `from * nodes + to`: how many groups could make that move, at each of `COSTS`.
    moves: Vec<[i16; COSTS.len()]>,
}

/// The best known chain that ends at some node. Less is better.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Reach {
    /// What taking a unit from the chain's first node adds to the imbalance.
    imbalance: i64,
    cost: i32,
    length: u32,
}

impl<F: Fn(usize, &[usize], usize, usize) -> bool> Assignment<'_, F> {
    /// The cost of moving a group's unit on `from`, if it may go to `to`.
    fn cost(&self, group: usize, from: usize, to: usize) -> Option<i32> {
        let assigned = &self.assigned[group];
        let at_home = |node| i32::from(self.homes[group].contains(&node));
        (!assigned.contains(&to) && (self.allows)(group, assigned, from, to))
            .then(|| at_home(from) - at_home(to))
    }

    /// Adds a group to `loads` and `moves`, or with -1 takes it out.
    fn tally(&mut self, group: usize, sign: i16) {
        let nodes = self.loads.len();
        for &from in &self.assigned[group] {
            self.loads[from] += i64::from(sign);
            for to in 0..nodes {
                if let Some(cost) = self.cost(group, from, to) {
                    self.moves[from * nodes + to][(cost - COSTS[0]) as usize] += sign;
                }
            }
        }
    }

    /// What a node's `nth` unit adds to the imbalance, scaled so that rounding merges no values.
    fn strain(&self, node: usize, nth: i64) -> i64 {
        ((2 * nth - 1) << 32) / i64::from(self.weights[node])
    }

    /// The moves, as (group, from, to), of the chain that improves the assignment most.
    fn best_chain(&self) -> Option<Vec<(usize, usize, usize)>> {
        // Bellman-Ford from every node at once. No cycle has a negative cost, because the
        // assignment is the cheapest for its loads.
        let nodes = self.loads.len();
        let start = |n| Reach { imbalance: -self.strain(n, self.loads[n]), cost: 0, length: 0 };
        let mut best: Vec<_> = (0..nodes).map(start).collect();
        let mut previous = vec![None; nodes];
        let mut queue: VecDeque<_> = (0..nodes).collect();
        queue.make_contiguous().sort_by_key(|&node| best[node]);
        let mut queued = vec![true; nodes];
        while let Some(from) = queue.pop_front() {
            queued[from] = false;
            let Reach { imbalance, cost, length } = best[from];
            for (to, counts) in self.moves[from * nodes..][..nodes].iter().enumerate() {
                let Some(cheapest) = counts.iter().position(|&count| count > 0) else { continue };
                let reach = Reach { imbalance, cost: cost + COSTS[cheapest], length: length + 1 };
                if reach < best[to] {
                    (best[to], previous[to]) = (reach, Some(from));
                    if !std::mem::replace(&mut queued[to], true) {
                        queue.push_back(to);
                    }
                }
            }
        }

        let change =
            |n: usize| (best[n].imbalance + self.strain(n, self.loads[n] + 1), best[n].cost);
        let mut to = (0..nodes).min_by_key(|&n| change(n)).filter(|&n| change(n) < (0, 0))?;
        let mut chain = Vec::new();
        while let Some(from) = previous[to] {
            chain.push((self.best_group(from, to), from, to));
            to = from;
        }
        Some(chain)
    }

    /// Of the groups that make this move most cheaply, the least disturbed.
    fn best_group(&self, from: usize, to: usize) -> usize {
        let candidates =
            self.assigned.iter().enumerate().filter(|(_, assigned)| assigned.contains(&from));
        let ranked = candidates.filter_map(|(group, assigned)| {
            let away = assigned.iter().filter(|node| !self.homes[group].contains(node)).count();
            Some((self.cost(group, from, to)?, away, group))
        });
        ranked.min().expect("`moves` counts only moves that some group can make").2
    }
}
