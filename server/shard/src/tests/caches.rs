//! What eviction keeps, and how often a filter errs.

use std::collections::{BTreeMap, HashMap};

use bytes::Bytes;
use fastrand::Rng;
use ringkeep_proto::v1::*;

use super::Replica;
use crate::{Command, Evictor, Limits, Write};

const KEYS: usize = 10_000;
const ROOM: usize = KEYS / 10;
const KEY_BYTES: usize = 8;

/// Without the tests' bookkeeping, which would read every record after each command.
#[derive(Default)]
struct Leader {
    replica: Replica,
    evictor: Evictor,
    sequence: u64,
}

impl Leader {
    fn apply(&mut self, command: Command) -> Vec<Outcome> {
        let (Replica { shard, table, .. }, mut outcomes) = (&mut self.replica, Vec::new());
        shard.apply(table, &command, &mut outcomes).unwrap();
        outcomes
    }

    fn write<T: TryFrom<Outcome, Error = Error>>(&mut self, operation: impl Into<Operation>) -> T {
        self.sequence += 1;
        let id = WriteId {
            client: 1,
            sequence: self.sequence,
            floor: self.sequence,
            expires_at_us: 9,
            predecessor: 0,
        };
        let writes = vec![Write { id: Some(id), operation: Some(operation.into()), unit: None }];
        let mut outcomes =
            self.apply(Command { writes, limits: Some(Limits::STANDARD), ..Default::default() });
        outcomes.remove(0).try_into().unwrap()
    }

    fn read<T: TryFrom<Outcome, Error = Error>>(&mut self, operation: impl Into<Operation>) -> T {
        let (Replica { shard, table, .. }, operation) = (&self.replica, operation.into());
        self.evictor.note(shard, &operation);
        shard.read(table, &operation, 0).unwrap().outcome.try_into().unwrap()
    }

    /// Reads a key through the cache, and returns whether that was a hit.
    fn visit(&mut self, number: usize) -> bool {
        let key = Bytes::from(format!("{number:0KEY_BYTES$}"));
        let found: GetResponse = self.read(GetRequest { key: key.clone(), ..Default::default() });
        if found.record.is_none() {
            self.write::<PutResponse>(PutRequest { key, ..Default::default() });
        }
        while self.replica.shard.must_evict() {
            let evictions =
                self.evictor.choose(&self.replica.shard, &self.replica.table, None).unwrap();
            self.apply(Command { evictions, ..Default::default() });
        }
        found.record.is_some()
    }
}

#[derive(Default)]
struct Lru {
    used_at: HashMap<usize, usize>,
    by_use: BTreeMap<usize, usize>,
}

impl Lru {
    fn visit(&mut self, number: usize, now: usize) -> bool {
        let before = self.used_at.insert(number, now).inspect(|at| _ = self.by_use.remove(at));
        self.by_use.insert(now, number);
        if self.by_use.len() > ROOM {
            self.used_at.remove(&self.by_use.pop_first().unwrap().1);
        }
        before.is_some()
    }
}

#[test]
fn a_cache_hits_more_often_than_exact_lru_with_scans_without_and_after_a_change_of_taste() {
    let weights = (1..=KEYS).scan(0.0, |sum, rank| {
        *sum += (rank as f64).powf(-0.99);
        Some(*sum)
    });
    let (weights, mut rng) = (weights.collect::<Vec<_>>(), Rng::with_seed(1));
    let (mut leader, mut lru) = (Leader::default(), Lru::default());
    let settings =
        NamespaceSettings { policy: Policy::Cache.into(), max_bytes: (ROOM * KEY_BYTES) as u64 };
    leader.write::<SetNamespaceResponse>(SetNamespaceRequest {
        settings: Some(settings),
        ..Default::default()
    });

    for (stage, (has_scans, first_key)) in
        [(false, 0), (true, 0), (false, 5 * KEYS)].into_iter().enumerate()
    {
        let mut hits = [0; 2];
        for step in 0..80_000 {
            let (now, draw) = (stage * 80_000 + step, rng.f64() * weights[KEYS - 1]);
            let is_scan = has_scans && step % 10_000 < 3_000;
            let number = if is_scan {
                100 * KEYS + now
            } else {
                first_key + weights.partition_point(|&sum| sum < draw)
            };
            for (hits, is_hit) in
                hits.iter_mut().zip([leader.visit(number), lru.visit(number, now)])
            {
                *hits += u32::from(is_hit && step >= 40_000);
            }
            assert!(leader.replica.shard.keys() <= ROOM as u64);
        }
        println!("stage {stage}: {hits:?}");
        assert!(hits[0] > hits[1], "stage {stage}: {hits:?}");
    }
}

#[test]
fn a_full_filter_errs_no_more_than_it_was_asked_to_and_never_on_a_member() {
    for (capacity, error_rate) in [(50_000, 0.01), (50_000, 0.125), (20_000, 0.001)] {
        let mut leader = Leader::default();
        let items =
            |from: u64| (from..from + 1_000).map(|id| Bytes::from(format!("id:{id}"))).collect();
        let StartBloomBuildResponse { build, .. } =
            leader.write(StartBloomBuildRequest { capacity, error_rate, ..Default::default() });
        for from in (0..capacity).step_by(1_000) {
            leader.write::<AddToBloomResponse>(AddToBloomRequest {
                items: items(from),
                build,
                ..Default::default()
            });
        }
        leader.write::<FinishBloomBuildResponse>(FinishBloomBuildRequest {
            build,
            ..Default::default()
        });
        let mut absent = |ids: std::ops::Range<u64>| -> usize {
            let tests = ids.step_by(1_000).map(|from| {
                leader.read::<TestBloomResponse>(TestBloomRequest {
                    items: items(from),
                    ..Default::default()
                })
            });
            tests.flat_map(|tested| tested.absent).filter(|&absent| absent).count()
        };
        assert_eq!(absent(0..capacity), 0);
        let passed = 100_000 - absent(capacity..capacity + 100_000);
        assert!(
            (error_rate / 4.0..error_rate * 1.1).contains(&(passed as f64 / 1e5)),
            "{passed} at {error_rate}"
        );

        leader.write::<DeleteBloomResponse>(DeleteBloomRequest::default());
        leader.apply(Command { sweep_keys: 1, ..Default::default() });
        assert_eq!(leader.replica.table.len(), 0, "its pages are left");
    }
}
