//! The namespaces and locks on the dashboard, from whichever shards answer.
//!
//! Locks can be listed only for one namespace on one shard at a time, which is called a *part*
//! here. Each shard first names the namespaces that it has, so only those parts are searched. If
//! they are still too many for one overview, successive overviews take them in turn.

use std::collections::{BTreeMap, BTreeSet};

use futures_util::future::join_all;
use ringkeep_cluster::activity::key_as_text;
use ringkeep_proto::v1::{self, ListLocksResponse, NamespaceSettings, ReadUsageResponse};
use ringkeep_proto::{CACHE_NAMESPACE, DEFAULT_NAMESPACE};
use ringkeep_routing::WireClient;
use serde_json::{Value, json};

const MAX_LOCKS: usize = 100;
/// An overview searches this many parts in turn, and as many again that are likely to have locks.
const PARTS_PER_TURN: usize = 2_048;
/// Of one part, when there are many.
const MIN_LOCKS_PER_PART: usize = 8;

/// A namespace and a shard.
type Part = (String, u32);

/// What one overview leaves for the next.
#[derive(Default)]
pub struct LockSearch {
    had_locks: BTreeSet<Part>,
    /// Where the next turn begins.
    next: usize,
}

impl LockSearch {
    /// Picks from all parts, each with its number of keys. One that has none is probably listed
    /// for its locks.
    fn choose(&mut self, parts: BTreeMap<Part, u64>) -> Vec<Part> {
        let (mut chosen, mut others) = (Vec::new(), Vec::new());
        for (part, keys) in parts {
            let is_likely = keys == 0 && chosen.len() < PARTS_PER_TURN;
            if is_likely || self.had_locks.contains(&part) { &mut chosen } else { &mut others }
                .push(part);
        }
        let start = self.next.checked_rem(others.len()).unwrap_or(0);
        others.rotate_left(start);
        others.truncate(PARTS_PER_TURN);
        self.next = start + others.len();
        chosen.extend(others);
        chosen.sort();
        chosen
    }
}

pub async fn gather(client: &WireClient, shards: u32, search: &mut LockSearch) -> Value {
    let read = |shard| {
        client.call_shard::<ReadUsageResponse>(shard, v1::ReadUsageRequest::default().into())
    };
    let (mut usages, mut parts, mut silent) = (Vec::new(), BTreeMap::new(), BTreeSet::new());
    for (shard, report) in (0..).zip(join_all((0..shards).map(read)).await) {
        let Ok(report) = report else {
            silent.insert(shard);
            continue;
        };
        for usage in report.namespaces {
            let namespace = usage.namespace.unwrap_or_default();
            parts.insert((namespace.name.clone(), shard), namespace.keys);
            usages.push((usage.version, namespace));
        }
    }
    let is_usage_whole = silent.is_empty();
    // Any one shard knows all settings. Without one, not even those of `default` are known.
    let namespaces =
        if silent.len() < shards as usize { show_namespaces(usages) } else { Vec::new() };

    let all_parts = parts.len();
    let chosen = search.choose(parts);
    let limit = (2 * PARTS_PER_TURN / chosen.len().max(1)).clamp(MIN_LOCKS_PER_PART, MAX_LOCKS);
    let list = |(namespace, shard): &Part| {
        let (namespace, limit) = (namespace.clone(), limit as u32);
        let request = v1::ListLocksRequest { namespace, limit, ..Default::default() };
        client.call_shard::<ListLocksResponse>(*shard, request.into())
    };
    let (mut locks, mut more_locks) = (Vec::new(), false);
    for (part, page) in chosen.iter().zip(join_all(chosen.iter().map(list)).await) {
        match page {
            Ok(page) => {
                more_locks |= page.next_name.is_some();
                locks.extend(page.locks.into_iter().map(|lock| (part, lock)));
            }
            Err(_) => _ = silent.insert(part.1),
        }
    }
    locks.sort_by(|(a, one), (b, other)| (&a.0, &one.name).cmp(&(&b.0, &other.name)));
    more_locks |= locks.len() > MAX_LOCKS;
    locks.truncate(MAX_LOCKS);
    search.had_locks = locks.iter().map(|&(part, _)| part.clone()).collect();

    json!({
        "namespaces": namespaces,
        "is_usage_whole": is_usage_whole,
        "locks": Vec::from_iter(locks.iter().map(|((namespace, _), lock)| show_lock(namespace, lock))),
        "more_locks": more_locks,
        "searched_in_turns": chosen.len() < all_parts,
        "silent_shards": silent.len(),
    })
}

/// Adds up the shards' parts, each of which comes with the version of its settings.
fn show_namespaces(mut usages: Vec<(u64, v1::Namespace)>) -> Vec<Value> {
    let initial = |name: &str| (name.to_owned(), (NamespaceSettings::initial(name), 0, 0));
    let mut all = BTreeMap::from([DEFAULT_NAMESPACE, CACHE_NAMESPACE].map(initial));
    usages.sort_by_key(|&(version, _)| version);
    for (_, part) in usages {
        let (settings, keys, bytes) = all.entry(part.name).or_default();
        *settings = part.settings.unwrap_or_default();
        *keys += part.keys;
        *bytes += part.bytes;
    }
    let show = |(name, (settings, keys, bytes)): (String, (NamespaceSettings, u64, u64))| {
        json!({
            "name": name,
            "policy": if settings.policy() == v1::Policy::Cache { "cache" } else { "store" },
            "max_bytes": settings.max_bytes,
            "keys": keys,
            "bytes": bytes,
        })
    };
    all.into_iter().map(show).collect()
}

/// A broken holder stays in the lock's list until it lets go, but holds nothing.
fn show_lock(namespace: &str, lock: &v1::Lock) -> Value {
    let broken = lock.holders.iter().filter(|holder| holder.broken).count() as u32;
    let first = lock.holders.iter().min_by_key(|holder| holder.broken).cloned().unwrap_or_default();
    json!({
        "namespace": namespace,
        "name": key_as_text(namespace, &lock.name),
        "holder": first.label,
        "age_ms": first.age_ms,
        // Only the first holders are listed. If those are all broken, so was the whole lock.
        "holders": if first.broken { 0 } else { lock.holder_count - broken },
        "waiters": lock.waiter_count,
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_part_gets_its_turn_and_one_with_locks_is_never_skipped() {
        let part = |n: u32| (format!("n{:04}", n / 16), n % 16);
        let parts = BTreeMap::from_iter((0..5_000).map(|n| (part(n), u64::from(n != 4_000))));
        let mut search = LockSearch { had_locks: [part(4_999)].into(), next: 0 };
        let mut searched = BTreeSet::new();
        for _ in 0..3 {
            let chosen = search.choose(parts.clone());
            assert_eq!(chosen.len(), PARTS_PER_TURN + 2);
            assert!(chosen.contains(&part(4_000)) && chosen.contains(&part(4_999)));
            searched.extend(chosen);
        }
        assert_eq!(searched.len(), parts.len());
        assert_eq!(search.choose(BTreeMap::new()), []);
    }
}
