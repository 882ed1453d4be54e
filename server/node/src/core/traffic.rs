//! Counts the users' calls that a node answers: how many and how fast, hits, hot keys and slow ones.

use std::collections::{BTreeMap, VecDeque};
use std::time::Duration;

use bytes::Bytes;
use ringkeep_cluster::activity::MAX_SHOWN_KEY_BYTES;
use ringkeep_commands::leader::Forwarded;
use ringkeep_proto::v1::{self, ErrorCode, Operation, Outcome, operation, outcome};
use ringkeep_proto::{KeyRef, PROBE_NAMESPACE, follower, namespace_or_default, redact, schedule};

use super::Now;

const BUCKET_BOUNDS_US: [u64; 14] = [
    100, 250, 500, 1_000, 2_500, 5_000, 10_000, 25_000, 50_000, 100_000, 250_000, 500_000,
    1_000_000, 5_000_000,
];
/// Reads in any more are counted under [`OTHER_NAMESPACES`], which no namespace can be called.
const MAX_NAMESPACES: usize = 256;
const OTHER_NAMESPACES: &str = "(other)";
const MAX_SLOW_OPERATIONS: usize = 32;
const SLOW_LOG_INTERVAL: Duration = Duration::from_secs(1);
/// Where Ringkeep keeps its own keys.
const OWN_NAMESPACES: [&str; 7] = [
    PROBE_NAMESPACE,
    follower::NAMESPACE,
    schedule::NAMESPACE,
    "_cursors",
    "_functions",
    "_redis",
    "_restore",
];

/// One use of a key in this many counts toward the hot keys.
const SAMPLE_PERIOD: u64 = 32;
const TRACKED_KEYS: usize = 64;
const SHOWN_KEYS: usize = 16;
const HOT_WINDOW: Duration = Duration::from_secs(10);

pub struct Traffic {
    slow_after: Duration,
    operations: Vec<(&'static str, v1::OperationStats)>,
    errors: BTreeMap<ErrorCode, u64>,
    reads: BTreeMap<String, v1::Reads>,
    slow: VecDeque<v1::SlowOperation>,
    slow_logged_at: Option<Duration>,
    rng: fastrand::Rng,
    /// The window that fills, and the one before it.
    windows: [Window; 2],
}

/// The Space-Saving algorithm (Metwally et al., 2005): a new key takes the place of the coldest.
#[derive(Default)]
struct Window {
    since: Duration,
    keys: Vec<Counted>,
}

struct Counted {
    hash: u32,
    namespace: String,
    key: Bytes,
    samples: u64,
    /// The part of `samples` that was the replaced key's.
    inherited: u64,
}

impl Traffic {
    pub fn new(slow_after: Duration, now: Duration) -> Self {
        Self {
            slow_after,
            operations: Vec::new(),
            errors: BTreeMap::new(),
            reads: BTreeMap::new(),
            slow: VecDeque::new(),
            slow_logged_at: None,
            rng: fastrand::Rng::with_seed(0),
            windows: [(); 2].map(|()| Window { since: now, keys: Vec::new() }),
        }
    }

    pub fn count_error(&mut self, code: ErrorCode) {
        *self.errors.entry(code).or_default() += 1;
    }

    pub fn count(
        &mut self,
        shard: u32,
        call: &Operation,
        outcome: &Outcome,
        took: Duration,
        now: Now,
    ) {
        let (namespace, key) =
            subjects(call).next().map_or(("", &[][..]), |(n, key)| (namespace_or_default(n), key));
        let Some(kind) = call.kind.as_ref().filter(|kind| !may_wait(kind)) else { return };
        let is_get = matches!(kind, operation::Kind::GetMany(many) if many.keys.len() == 1);
        let name = if is_get { "Get" } else { kind.name() };
        let took_us = took.as_micros() as u64;
        let stats = self.stats_of(name);
        stats.total_us += took_us;
        stats.buckets[BUCKET_BOUNDS_US.iter().take_while(|&&bound| took_us > bound).count()] += 1;
        match &outcome.kind {
            Some(outcome::Kind::Get(got)) => self.count_read(namespace, got.record.is_some()),
            Some(outcome::Kind::Lookup(got)) => self.count_read(namespace, got.entry.is_some()),
            Some(outcome::Kind::GetMany(many)) => {
                let answered = many.found.iter().filter(|found| found.is_read);
                answered.for_each(|found| self.count_read(namespace, found.value.is_some()));
            }
            Some(outcome::Kind::Peek(v1::PeekResponse { vote: Some(vote), .. })) => {
                for (read, found) in call.with_nested().skip(1).zip(&vote.success) {
                    if let (Some((name, _)), Some(outcome::Kind::Get(got))) =
                        (read.key(), &found.kind)
                    {
                        self.count_read(namespace_or_default(name), got.record.is_some());
                    }
                }
            }
            _ => {}
        }
        for (namespace, key) in subjects(call) {
            if self.rng.u64(..).is_multiple_of(SAMPLE_PERIOD) {
                let namespace = namespace_or_default(namespace);
                self.windows[0].count(namespace, &redact(namespace, key, MAX_SHOWN_KEY_BYTES));
            }
        }
        if took < self.slow_after {
            return;
        }
        if self.slow_logged_at.is_none_or(|at| now.mono >= at + SLOW_LOG_INTERVAL) {
            self.slow_logged_at = Some(now.mono);
            // Not the key: a session's key is a secret.
            tracing::warn!(
                operation = name,
                shard,
                namespace,
                took_ms = took_us / 1_000,
                "a slow operation"
            );
        }
        self.slow.truncate(MAX_SLOW_OPERATIONS - 1);
        self.slow.push_front(v1::SlowOperation {
            name: match kind {
                operation::Kind::Unit(unit) => Forwarded::decode(unit).name().to_uppercase(),
                _ => name.into(),
            },
            shard,
            namespace: namespace.into(),
            key: redact(namespace, key, MAX_SHOWN_KEY_BYTES).into_owned().into(),
            took_us,
            ended_at_us: now.wall_us,
        });
    }

    fn stats_of(&mut self, name: &'static str) -> &mut v1::OperationStats {
        let at = self.operations.iter().position(|(own, _)| *own == name).unwrap_or_else(|| {
            let buckets = vec![0; BUCKET_BOUNDS_US.len() + 1];
            self.operations
                .push((name, v1::OperationStats { name: name.into(), total_us: 0, buckets }));
            self.operations.len() - 1
        });
        &mut self.operations[at].1
    }

    fn count_read(&mut self, namespace: &str, is_hit: bool) {
        let has_room = self.reads.len() < MAX_NAMESPACES;
        let reads = match self.reads.get_mut(namespace) {
            Some(reads) => reads,
            None => self
                .reads
                .entry(if has_room { namespace } else { OTHER_NAMESPACES }.into())
                .or_default(),
        };
        *(if is_hit { &mut reads.hits } else { &mut reads.misses }) += 1;
    }

    pub fn tick(&mut self, now: Duration) {
        if now >= self.windows[0].since + HOT_WINDOW {
            self.windows.swap(0, 1);
            self.windows[0] = Window { since: now, keys: Vec::new() };
        }
    }

    pub fn report(&self, now: Duration) -> v1::Traffic {
        let mut samples: BTreeMap<_, u64> = BTreeMap::new();
        for counted in self.windows.iter().flat_map(|window| &window.keys) {
            *samples.entry((&counted.namespace, &counted.key)).or_default() +=
                counted.samples - counted.inherited;
        }
        let span_ms = (now.saturating_sub(self.windows[1].since).as_millis() as u64).max(1_000);
        // One sample says nothing of a rate.
        let hot = samples.into_iter().filter(|&(_, samples)| samples > 1).map(
            |((namespace, key), samples)| {
                let calls_per_second = samples * SAMPLE_PERIOD * 1_000 / span_ms;
                v1::HotKey { namespace: namespace.clone(), key: key.clone(), calls_per_second }
            },
        );
        let mut hot_keys: Vec<_> = hot.collect();
        hot_keys.sort_by_key(|hot| std::cmp::Reverse(hot.calls_per_second));
        hot_keys.truncate(SHOWN_KEYS);
        v1::Traffic {
            bucket_bounds_us: BUCKET_BOUNDS_US.into(),
            operations: self.operations.iter().map(|(_, stats)| stats.clone()).collect(),
            errors: self.errors.iter().map(|(code, &n)| (code.as_str_name().into(), n)).collect(),
            reads: self.reads.clone(),
            hot_keys,
            slow_operations: self.slow.iter().cloned().collect(),
            redis_commands: Vec::new(),
        }
    }
}

impl Window {
    fn count(&mut self, namespace: &str, key: &[u8]) {
        let hash = crc32fast::hash(key);
        let is_same = |c: &&mut Counted| c.hash == hash && c.key == key && c.namespace == namespace;
        if let Some(known) = self.keys.iter_mut().find(is_same) {
            known.samples += 1;
            return;
        }
        let full = 0..if self.keys.len() >= TRACKED_KEYS { TRACKED_KEYS } else { 0 };
        let coldest = full.min_by_key(|&at| self.keys[at].samples);
        let inherited = coldest.map_or(0, |at| self.keys.swap_remove(at).samples);
        let (namespace, key) = (namespace.into(), Bytes::copy_from_slice(key));
        self.keys.push(Counted { hash, namespace, key, samples: inherited + 1, inherited });
    }
}

/// The keys, or the lock or filter, that a call is about.
fn subjects(call: &Operation) -> impl Iterator<Item = KeyRef<'_>> {
    call.with_nested().filter_map(Operation::key).chain(call.subject()).chain(call.many_keys())
}

/// False for what the cluster does to run and to show itself: finding leaders, dividing budgets,
/// settling transactions, and listing things for the dashboard and the metrics.
///
/// Calls do not say who made them, so this goes by what they are. A user's own listing of locks or
/// namespaces is therefore left out too.
pub fn is_users(call: &Operation) -> bool {
    use operation::Kind::*;
    let namespace = match &call.kind {
        Some(ReadUsage(_) | SetShare(_) | ListLocks(_) | VouchForBloom(_)) => return false,
        Some(ListOverdue(_) | Inquire(_) | Finish(_) | Forget(_)) => return false,
        Some(Cut(_) | RaiseRevision(_) | AwaitKeys(_)) => return false,
        // Shard 0 takes the user's call, and the others get copies.
        Some(SetNamespace(set)) => return set.version == 0,
        Some(ScanShard(scan)) => &scan.namespace,
        _ => subjects(call).next().map_or("", |(namespace, _)| namespace),
    };
    !OWN_NAMESPACES.contains(&namespace)
}

/// Such a call's time says how long there was no change.
fn may_wait(kind: &operation::Kind) -> bool {
    match kind {
        operation::Kind::AwaitGrants(_) | operation::Kind::ReadChanges(_) => true,
        operation::Kind::DescribeLock(describe) => describe.wait_while_token.is_some(),
        operation::Kind::Lookup(lookup) => lookup.wait_while_loading != 0,
        _ => false,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_hot_key_stands_out_among_many_cold_ones_and_then_fades() {
        let mut traffic = Traffic::new(Duration::from_millis(100), Duration::ZERO);
        let at = |seconds| Now { mono: Duration::from_secs(seconds), wall_us: 0 };
        for n in 0..100_000u64 {
            let key = if n % 10 == 0 { "hot".into() } else { n.to_string().into() };
            let get = v1::GetRequest { key, ..Default::default() }.into();
            let found = v1::GetResponse { record: (n % 4 > 0).then(Default::default) }.into();
            traffic.count(
                3,
                &get,
                &found,
                Duration::from_millis(if n == 7 { 300 } else { 1 }),
                at(5),
            );
        }
        let report = traffic.report(at(5).mono);
        assert_eq!(report.hot_keys.len(), 1);
        assert!((1_600..2_400).contains(&report.hot_keys[0].calls_per_second), "{report:?}");
        assert_eq!(report.reads["default"], v1::Reads { hits: 75_000, misses: 25_000 });
        assert_eq!(
            (report.operations[0].buckets[3], report.operations[0].buckets[11]),
            (99_999, 1)
        );
        assert!(
            matches!(&report.slow_operations[..], [slow] if slow.key == "7" && slow.shard == 3)
        );

        [10, 20].into_iter().for_each(|seconds| traffic.tick(at(seconds).mono));
        assert_eq!(traffic.report(at(20).mono).hot_keys, []);
    }

    #[test]
    fn every_key_of_a_transaction_can_be_hot() {
        let mut traffic = Traffic::new(Duration::MAX, Duration::ZERO);
        let now = Now { mono: Duration::ZERO, wall_us: 0 };
        for n in 0..1_000 {
            let get = |key: String| v1::GetRequest { key: key.into(), ..Default::default() }.into();
            let success = vec![get(n.to_string()), get("hot".into())];
            let txn = v1::TxnRequest { success, ..Default::default() }.into();
            traffic.count(0, &txn, &Outcome::default(), Duration::ZERO, now);
        }
        assert!(matches!(&traffic.report(now.mono).hot_keys[..], [hot] if hot.key == "hot"));
    }
}
