//! Divides each namespace's budget among the shards, since keys need not be spread evenly.
//!
//! A store's shares never add up to more than its budget: room is given only once it has been seen
//! to be taken from others. A cache's shares are a common level, down to which the fullest evict.

use std::collections::BTreeMap;

use ringkeep_proto::v1::{
    NamespaceSettings, Operation, Policy, ReadUsageResponse, SetNamespaceRequest, SetShareRequest,
    Usage,
};

/// A cache that is within its budget has its level moved only by more than this part of it.
const LEVEL_TOLERANCE: u64 = 32;

#[derive(Default)]
pub struct Budgets {
    /// The latest from each shard.
    reports: BTreeMap<u32, ReadUsageResponse>,
    /// How many asks each namespace had on each shard in the last round. All usage that is read
    /// after that is later than those asks, and so can deny them.
    earlier_asks: BTreeMap<(String, u32), u64>,
}

/// What a round has decided.
#[derive(Debug, Default)]
pub struct Round {
    pub writes: Vec<(u32, Operation)>,
    /// Writers wait, or usage has changed.
    pub is_busy: bool,
}

struct Part {
    shard: u32,
    used: u64,
    share: u64,
    wanted: u64,
}

impl Budgets {
    /// Takes a report from each shard, or `None` from one that did not answer in this round.
    pub fn plan(&mut self, reports: Vec<Option<ReadUsageResponse>>) -> Round {
        let (shards, mut round) = (reports.len(), Round::default());
        let answered: Vec<bool> = reports.iter().map(Option::is_some).collect();
        for (shard, report) in
            (0..).zip(reports).filter_map(|(shard, report)| Some((shard, report?)))
        {
            round.is_busy |= self.reports.get(&shard) != Some(&report);
            self.reports.insert(shard, report);
        }
        let mut by_name: BTreeMap<&str, BTreeMap<u32, &Usage>> = BTreeMap::new();
        for (&shard, report) in &self.reports {
            for usage in &report.namespaces {
                let name = usage.namespace.as_ref().map_or("", |namespace| &namespace.name);
                by_name.entry(name).or_default().insert(shard, usage);
            }
        }
        let mut asks = BTreeMap::new();
        for (name, usages) in by_name {
            let Some(latest) = usages.values().max_by_key(|usage| usage.version) else { continue };
            let (version, settings) =
                (latest.version, latest.namespace.as_ref().and_then(|n| n.settings));
            let is_behind =
                |shard: &u32| usages.get(shard).is_none_or(|usage| usage.version < version);
            let behind: Vec<u32> = self.reports.keys().copied().filter(is_behind).collect();
            let settle = SetNamespaceRequest { namespace: name.into(), settings, version };
            round.writes.extend(behind.iter().map(|&shard| (shard, settle.clone().into())));
            let NamespaceSettings { max_bytes, .. } = settings.unwrap_or_default();
            if max_bytes == 0 {
                continue;
            }
            let parts: Vec<Part> =
                usages.iter().map(|(&shard, usage)| Part::of(shard, usage)).collect();
            // A shard that was never heard from is taken to hold its even part.
            let budget = max_bytes - max_bytes / shards as u64 * (shards - parts.len()) as u64;
            let shares = match settings.unwrap_or_default().policy() {
                Policy::Cache => level_cache(budget, &parts),
                // One that answers is about to catch up, and may then show more usage.
                Policy::Store if behind.iter().any(|&shard| answered[shard as usize]) => continue,
                Policy::Store => divide_store(budget, &parts),
            };
            // A shard that sweeps is freeing room, and one that did not answer may have done so.
            let may_deny =
                !answered.contains(&false) && !usages.values().any(|usage| usage.sweeping);
            for (part, (share_bytes, is_short)) in parts.iter().zip(shares) {
                let place = (name.to_owned(), part.shard);
                let earlier = self.earlier_asks.get(&place).filter(|_| is_short && may_deny);
                let denied_asks = earlier.copied().unwrap_or(0);
                asks.insert(place, usages[&part.shard].asks);
                round.is_busy |= part.wanted > 0;
                if share_bytes != part.share || denied_asks > 0 {
                    let request = SetShareRequest {
                        namespace: name.into(),
                        version,
                        share_bytes,
                        denied_asks,
                    };
                    round.writes.push((part.shard, request.into()));
                }
            }
        }
        self.earlier_asks = asks;
        round.writes.retain(|&(shard, _)| answered[shard as usize]);
        round
    }
}

impl Part {
    fn of(shard: u32, usage: &Usage) -> Self {
        let used = usage.namespace.as_ref().map_or(0, |namespace| namespace.bytes);
        Self { shard, used, share: usage.share_bytes, wanted: usage.wanted_bytes }
    }
}

fn sum(values: impl Iterator<Item = u64>) -> u64 {
    values.fold(0, u64::saturating_add)
}

/// Each shard's share, and whether that is all there is for it though it wants more.
fn divide_store(budget: u64, parts: &[Part]) -> Vec<(u64, bool)> {
    let mut spare = budget.saturating_sub(sum(parts.iter().map(|part| part.used)));
    let mut unreserved =
        budget.saturating_sub(sum(parts.iter().map(|part| part.share.max(part.used))));
    // Those that want come first, and of them the modest.
    let mut order: Vec<usize> = (0..parts.len()).collect();
    order.sort_by_key(|&i| (parts[i].wanted == 0, parts[i].wanted));
    let mut given = vec![0; parts.len()];
    for &i in &order {
        given[i] = parts[i].wanted.min(spare);
        spare -= given[i];
    }
    let (count, wanting) =
        (parts.len() as u64, parts.iter().filter(|part| part.wanted > 0).count() as u64);
    let is_low = |(part, given): (&Part, &u64)| {
        part.share.max(part.used) < part.used + given + spare / 4 / count
    };
    let is_even = !parts.iter().zip(&given).any(is_low)
        && sum(parts.iter().map(|part| part.share.saturating_sub(part.used)))
            <= spare + sum(given.iter().copied());

    let mut shares = vec![(0, false); parts.len()];
    for i in order {
        let Part { used, share, wanted, .. } = parts[i];
        let extra = match (wanting, wanted) {
            (0, _) => spare / count,
            (_, 0) => spare / 2 / count,
            _ => spare / 2 / count + spare / 2 / wanting,
        };
        let reserved = share.max(used);
        let next = if is_even {
            share
        } else {
            (used + given[i] + extra).min(reserved.saturating_add(unreserved))
        };
        unreserved -= next.saturating_sub(reserved);
        // It has had its share for a round, so what still waits has found it too small.
        shares[i] = (next, given[i] < wanted && reserved >= used + given[i]);
    }
    shares
}

/// The size down to which the largest of `sizes` must come for all to fit in `budget`.
pub fn common_level(budget: u64, mut sizes: Vec<u64>) -> u64 {
    sizes.sort_unstable();
    let (mut level, mut left) = (budget, budget);
    for (smaller, &size) in sizes.iter().enumerate() {
        level = left / (sizes.len() - smaller) as u64;
        if size >= level {
            break;
        }
        left -= size;
    }
    level
}

fn level_cache(budget: u64, parts: &[Part]) -> Vec<(u64, bool)> {
    let sizes = || parts.iter().map(|part| part.used);
    let (level, is_over) = (common_level(budget, sizes().collect()), sum(sizes()) > budget);
    let share = |part: &Part| match part.share.abs_diff(level) > level / LEVEL_TOLERANCE
        || (is_over && part.used > level)
    {
        true => level,
        false => part.share,
    };
    parts.iter().map(|part| (share(part), false)).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parts(rng: &mut fastrand::Rng, most: u64) -> Vec<Part> {
        let mut size = |most| if rng.bool() { 0 } else { rng.u64(..most) };
        (0..16)
            .map(|shard| Part { shard, used: size(most), share: 0, wanted: size(most) * size(2) })
            .collect()
    }

    #[test]
    fn a_store_never_shares_out_more_than_its_budget_and_denies_only_when_that_is_all_given() {
        for seed in 0..2_000 {
            let rng = &mut fastrand::Rng::with_seed(seed);
            let mut parts = parts(rng, 1_000);
            let budget = sum(parts.iter().map(|part| part.used)) + rng.u64(..3_000);
            for round in 0..12 {
                let shares = divide_store(budget, &parts);
                // The worst order: every raise takes effect, and no cut.
                let reservations = parts
                    .iter()
                    .zip(&shares)
                    .map(|(part, new)| part.used.max(part.share).max(new.0));
                assert!(sum(reservations) <= budget, "seed {seed}");
                let needed = sum(parts.iter().map(|part| part.used + part.wanted));
                assert!(
                    needed > budget || shares.iter().all(|&(_, is_short)| !is_short),
                    "seed {seed}"
                );
                for (part, (share, is_short)) in parts.iter_mut().zip(shares) {
                    let is_served =
                        part.wanted == 0 || is_short || share >= part.used + part.wanted;
                    assert!(
                        round % 4 < 3 || (share == part.share && is_served),
                        "seed {seed} does not settle"
                    );
                    part.share = share;
                }
                if round % 4 == 3 {
                    let part = &mut parts[rng.usize(..16)];
                    (part.used, part.wanted) =
                        (rng.u64(..=part.share.max(part.used)), rng.u64(..2_000));
                }
            }
        }
    }

    #[test]
    fn a_shard_that_is_down_with_old_settings_keeps_no_other_from_its_share() {
        let report = |version| {
            let settings =
                Some(NamespaceSettings { policy: Policy::Store.into(), max_bytes: 1_000 });
            let namespace = Some(ringkeep_proto::v1::Namespace { settings, ..Default::default() });
            Some(ReadUsageResponse {
                namespaces: vec![Usage { namespace, version, ..Default::default() }],
                ..Default::default()
            })
        };
        let mut budgets = Budgets::default();
        let set = SetNamespaceRequest {
            settings: report(2).unwrap().namespaces[0].namespace.clone().unwrap().settings,
            version: 2,
            ..Default::default()
        };
        assert_eq!(budgets.plan(vec![report(2), report(1)]).writes, [(1, set.into())]);
        let share = SetShareRequest { version: 2, share_bytes: 500, ..Default::default() };
        assert_eq!(budgets.plan(vec![report(2), None]).writes, [(0, share.into())]);
    }

    #[test]
    fn no_write_is_denied_on_the_old_report_of_a_shard_that_may_have_freed_room() {
        let report = |bytes, wanted_bytes| {
            let settings =
                Some(NamespaceSettings { policy: Policy::Store.into(), max_bytes: 1_000 });
            let namespace =
                Some(ringkeep_proto::v1::Namespace { settings, bytes, ..Default::default() });
            let usage = Usage {
                namespace,
                version: 1,
                share_bytes: bytes,
                wanted_bytes,
                asks: u64::from(wanted_bytes > 0),
                ..Default::default()
            };
            Some(ReadUsageResponse { namespaces: vec![usage], ..Default::default() })
        };
        let mut budgets = Budgets::default();
        assert_eq!(budgets.plan(vec![report(0, 100), report(1_000, 0)]).writes, []);
        assert_eq!(budgets.plan(vec![report(0, 100), None]).writes, []);
        let denial = SetShareRequest { version: 1, denied_asks: 1, ..Default::default() };
        let round = budgets.plan(vec![report(0, 100), report(1_000, 0)]);
        assert_eq!(round.writes, [(0, denial.into())]);
    }

    #[test]
    fn a_cache_that_evicts_to_its_shares_fills_its_budget_however_skewed() {
        for seed in 0..2_000 {
            let rng = &mut fastrand::Rng::with_seed(seed);
            let (parts, budget) = (parts(rng, 100_000), rng.u64(1..1_000_000));
            let kept = sum(parts
                .iter()
                .zip(level_cache(budget, &parts))
                .map(|(part, new)| part.used.min(new.0)));
            let most = budget.min(sum(parts.iter().map(|part| part.used)));
            assert!(kept <= most && kept + 16 >= most, "seed {seed} keeps {kept} of {most}");
        }
    }
}
