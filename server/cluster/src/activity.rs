//! The traffic of all members together. Its fields are JSON for `cluster top` and the dashboard.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use ringkeep_proto::redact;
use ringkeep_proto::v1::ClusterMap;
use serde::Serialize;

use crate::{Survey, address_of};

const MAX_SHOWN: usize = 16;
/// Of a key in a node's report.
pub const MAX_SHOWN_KEY_BYTES: usize = 256;

/// Counts run from each node's start. Keys are shown as text, with other bytes as escapes.
#[derive(Default, Serialize)]
pub struct Activity {
    /// By address.
    pub calls_by_node: BTreeMap<String, u64>,
    pub calls_by_operation: BTreeMap<String, u64>,
    pub bucket_bounds_us: Vec<u64>,
    /// Calls in each bucket alone, and then those that took longer.
    pub buckets: Vec<u64>,
    pub errors: BTreeMap<String, u64>,
    /// By namespace.
    pub reads: BTreeMap<String, Reads>,
    pub hot_keys: Vec<HotKey>,
    pub slow_operations: Vec<SlowOperation>,
    /// By name.
    pub redis_commands: BTreeMap<String, RedisCommand>,
}

#[derive(Default, Serialize)]
pub struct RedisCommand {
    pub calls: u64,
    pub total_us: u64,
    pub errors: u64,
}

#[derive(Default, Serialize)]
pub struct Reads {
    pub hits: u64,
    pub misses: u64,
}

#[derive(Serialize)]
pub struct HotKey {
    pub namespace: String,
    pub key: String,
    pub calls_per_second: u64,
}

#[derive(Serialize)]
pub struct SlowOperation {
    pub operation: String,
    pub address: String,
    pub shard: u32,
    pub namespace: String,
    pub key: String,
    pub took_us: u64,
    pub ended_at_us: u64,
}

/// Without any session id, which a node of release 0.1.0 leaves in its report.
pub fn key_as_text(namespace: &str, key: &[u8]) -> String {
    redact(namespace, key, usize::MAX)
        .utf8_chunks()
        .map(|part| format!("{}{}", part.valid(), part.invalid().escape_ascii()))
        .collect()
}

impl Activity {
    /// The survey must have asked for traffic.
    pub fn of(map: &ClusterMap, survey: &Survey) -> Self {
        let (mut all, mut hot) = (Self::default(), BTreeMap::<_, u64>::new());
        for (status, traffic) in survey.statuses().filter_map(|s| Some((s, s.traffic.as_ref()?))) {
            let address = address_of(map, status.node_id);
            all.bucket_bounds_us.clone_from(&traffic.bucket_bounds_us);
            all.buckets.resize(traffic.bucket_bounds_us.len() + 1, 0);
            let node_calls = all.calls_by_node.entry(address.into()).or_default();
            for stats in &traffic.operations {
                let calls: u64 = stats.buckets.iter().sum();
                *node_calls += calls;
                *all.calls_by_operation.entry(stats.name.clone()).or_default() += calls;
                all.buckets.iter_mut().zip(&stats.buckets).for_each(|(sum, count)| *sum += count);
            }
            for (code, count) in &traffic.errors {
                *all.errors.entry(code.clone()).or_default() += count;
            }
            for (namespace, reads) in &traffic.reads {
                let sum = all.reads.entry(namespace.clone()).or_default();
                (sum.hits, sum.misses) = (sum.hits + reads.hits, sum.misses + reads.misses);
            }
            for stats in &traffic.redis_commands {
                let sum = all.redis_commands.entry(stats.name.clone()).or_default();
                sum.calls += stats.calls;
                sum.total_us += stats.total_us;
                sum.errors += stats.failed + stats.rejected;
            }
            for key in &traffic.hot_keys {
                let shown = key_as_text(&key.namespace, &key.key);
                *hot.entry((&key.namespace, shown)).or_default() += key.calls_per_second;
            }
            all.slow_operations.extend(traffic.slow_operations.iter().map(|slow| SlowOperation {
                operation: slow.name.clone(),
                address: address.into(),
                shard: slow.shard,
                namespace: slow.namespace.clone(),
                key: key_as_text(&slow.namespace, &slow.key),
                took_us: slow.took_us,
                ended_at_us: slow.ended_at_us,
            }));
        }
        all.hot_keys.extend(hot.into_iter().map(|((namespace, key), calls_per_second)| HotKey {
            namespace: namespace.clone(),
            key,
            calls_per_second,
        }));
        all.hot_keys.sort_by_key(|key| Reverse(key.calls_per_second));
        all.hot_keys.truncate(MAX_SHOWN);
        all.slow_operations.sort_by_key(|slow| Reverse(slow.ended_at_us));
        all.slow_operations.truncate(MAX_SHOWN);
        all
    }
}

#[cfg(test)]
mod tests {
    use ringkeep_proto::v1;

    use super::*;
    use crate::fixtures::{map, survey};

    #[test]
    fn a_session_id_is_hidden_whether_or_not_its_node_has_done_so() {
        let (namespace, raw) = ("default", b"sess:N3qXh1Zt0dKc7VwYb2LmR8uPaE5gJ4sF");
        let survey = survey(|node_id, answer| {
            let key = if node_id == 1 { raw.into() } else { redact(namespace, raw, 256) }.to_vec();
            let hot =
                v1::HotKey { namespace: namespace.into(), key: key.into(), calls_per_second: 10 };
            let slow = v1::SlowOperation { key: hot.key.clone(), ..Default::default() };
            answer.as_mut().unwrap().traffic = Some(v1::Traffic {
                hot_keys: vec![hot],
                slow_operations: vec![slow],
                ..Default::default()
            });
        });
        let Activity { hot_keys, slow_operations, .. } = Activity::of(&map(), &survey);
        let [hot] = &hot_keys[..] else { panic!("{} hot keys", hot_keys.len()) };
        assert!(hot.key.starts_with("sess:…#") && hot.calls_per_second == 30, "{}", hot.key);
        assert!(slow_operations.len() == 3 && slow_operations.iter().all(|s| s.key == hot.key));
    }
}
