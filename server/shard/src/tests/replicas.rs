//! Random logs on two replicas. One answers as the model does. The other is restarted and kept
//! waiting for its disk, and must end with the same bytes.

use std::cell::{Cell, RefCell};
use std::collections::{BTreeMap, BTreeSet};

use bytes::Bytes;
use fastrand::Rng;
use ringkeep_proto::limits::{MAX_VALUE_BYTES, MAX_WRITE_ID_LIFE_US};
use ringkeep_proto::v1::{operation::Kind, *};

use super::model::Model;
use super::random::{LIMITS, Workload};
use super::{Map, Replica, seeds};
use crate::format::layout::CLIENTS;
use crate::format::refusals;
use crate::{Command, Evictor, Fault, Limits, Pairs, Table, Write};

/// Refuses reads at random, as far as [`Table`] allows.
struct SlowTable<'a> {
    map: &'a mut Map,
    rng: RefCell<Rng>,
    has_scanned: Cell<bool>,
}

impl SlowTable<'_> {
    fn wait(&self) -> Result<(), Fault> {
        let blocks = !self.has_scanned.get() && self.rng.borrow_mut().u8(..5) == 0;
        if blocks { Err(Fault::WouldBlock) } else { Ok(()) }
    }
}

impl Table for SlowTable<'_> {
    fn get(&self, key: &[u8]) -> Result<Option<Bytes>, Fault> {
        self.wait()?;
        Table::get(self.map, key)
    }

    fn range(&self, from: &[u8], to: &[u8]) -> Result<Pairs<'_>, Fault> {
        self.wait()?;
        self.has_scanned.set(true);
        Table::range(self.map, from, to)
    }

    fn put(&mut self, key: Bytes, value: Bytes) {
        self.map.insert(key, value);
    }

    fn put_new(&mut self, key: Bytes, value: Bytes) {
        assert_eq!(self.map.insert(key, value), None, "the key was promised to be absent");
    }

    fn delete(&mut self, key: Bytes) {
        self.map.remove(&key);
    }
}

#[derive(Default)]
struct Run {
    model: Model,
    plain: Replica,
    interrupted: Replica,
    /// By client and sequence. Unlike the retry table, it never forgets.
    first_outcomes: BTreeMap<(u64, u64), Outcome>,
    floors: BTreeMap<u64, u64>,
    reached: BTreeSet<&'static str>,
}

impl Run {
    fn apply(&mut self, command: &Command, rng: &mut Rng) -> Vec<Outcome> {
        let outcomes = self.plain.apply(command);
        assert_eq!(outcomes.len(), command.writes.len());
        self.model.advance(command.time_us);
        for (write, outcome) in command.writes.iter().zip(&outcomes) {
            let path = self.check_write(write, outcome);
            self.reached.insert(path);
        }
        assert!(self.plain.shard.summary.tombstones.len() <= LIMITS.tombstones as usize);

        self.apply_interrupted(command, &outcomes, rng);
        outcomes
    }

    fn apply_interrupted(&mut self, command: &Command, outcomes: &[Outcome], rng: &mut Rng) {
        let (Replica { shard, table, .. }, mut resumed) = (&mut self.interrupted, Vec::new());
        loop {
            let (rng, has_scanned) = (rng.fork().into(), false.into());
            match shard.apply(
                &mut SlowTable { map: table, rng, has_scanned },
                command,
                &mut resumed,
            ) {
                Err(Fault::WouldBlock) => self.reached.insert("blocked"),
                result => break result.unwrap(),
            };
        }
        assert_eq!(resumed, outcomes);
    }

    /// Returns the path that the write took.
    fn check_write(&mut self, write: &Write, outcome: &Outcome) -> &'static str {
        let (id, operation) = (write.id.unwrap(), write.operation.as_ref().unwrap());
        let floor = self.floors.entry(id.client).or_default();
        *floor = id.floor.max(*floor);
        let (floor, now_us) = (*floor, self.model.time_us);
        let timely = (now_us + 1..=now_us + MAX_WRITE_ID_LIFE_US).contains(&id.expires_at_us);
        let first = |sequence| self.first_outcomes.get(&(id.client, sequence));
        let code = outcome.error().map(Error::code);

        if code == Some(ErrorCode::StaleWriteId) {
            assert!(!timely || id.sequence < floor, "{id:?} is not stale");
            return if timely { "below the floor" } else { "expired" };
        }
        if let Some(first) = first(id.sequence) {
            let stored = |outcome| refusals::stored(&self.plain.shard.summary, outcome);
            assert_eq!(stored(outcome), stored(first), "{id:?} is a repeat");
            return "repeat";
        }
        assert!(timely, "{id:?} is stale");
        match code {
            Some(ErrorCode::OutOfOrder) => {
                assert!(id.predecessor != 0 && id.predecessor >= id.floor);
                return "out of order";
            }
            Some(ErrorCode::Busy) if outcome.error().unwrap().message.contains("sweeping") => {
                assert!(matches!(operation.kind, Some(Kind::DeletePrefix(_))));
                return "too many tombstones";
            }
            Some(ErrorCode::Busy) => return "retry table full",
            _ => {}
        }
        assert!(id.predecessor < floor.max(1) || first(id.predecessor).is_some());
        let found = code.map_or_else(|| Ok(outcome.clone()), Err);
        assert_eq!(found, self.model.run(operation), "{operation:?}");
        self.first_outcomes.insert((id.client, id.sequence), outcome.clone());
        match (code, &operation.kind) {
            (None, _) => "applied",
            (_, Some(Kind::Txn(_))) => "rolled back",
            _ => "failed",
        }
    }

    /// Reads by a clock that may be behind the log or ahead of it.
    fn check_reads(&mut self, workload: &mut Workload) {
        let now_us = self.model.time_us + workload.rng.u64(..5_000) - 2_000;
        let mut later = self.model.clone();
        later.advance(now_us);
        let read =
            |operation| self.plain.shard.read(&self.plain.table, &operation, now_us).unwrap();

        let get = Operation::from(workload.get());
        let (by_log, by_clock) = (self.model.run(&get).unwrap(), later.run(&get).unwrap());
        let absent = GetResponse::default().into();
        let found = read(get);
        assert_eq!(found.ahead_of_log, by_clock == absent && by_log != absent);
        assert_eq!(found.outcome, by_clock);
        self.reached.extend(found.ahead_of_log.then_some("ahead of the log"));

        let mut scan = workload.scan();
        let (wanted, by_log) = (later.scan(&scan), self.model.scan(&scan));
        let (mut items, mut ahead_of_log) = (Vec::new(), false);
        loop {
            let found = read(scan.clone().into());
            let page = ScanShardResponse::try_from(found.outcome).unwrap();
            assert!(page.items.len() <= scan.limit as usize);
            ahead_of_log |= found.ahead_of_log;
            items.extend(page.items);
            let Some(next_key) = page.next_key else { break };
            assert!(next_key > scan.start_key);
            scan.start_key = next_key;
        }
        assert_eq!(items, wanted);
        assert_eq!(ahead_of_log, wanted.len() < by_log.len());
    }
}

#[test]
fn replicas_follow_the_model_however_they_are_interrupted() {
    let mut reached = BTreeSet::new();
    for seed in seeds(100) {
        println!("seed {seed}");
        let (mut workload, mut run) = (Workload::new(seed), Run::default());
        for _ in 0..300 {
            let outcomes = run.apply(&workload.command(), &mut workload.rng);
            let puts = outcomes.into_iter().flat_map(PutResponse::try_from);
            workload.versions.extend(puts.map(|put| put.version));
            run.check_reads(&mut workload);
            match workload.rng.u8(..30) {
                0..3 => run.interrupted.restart(),
                3..6 => _ = run.interrupted.save(),
                6 => assert_eq!(run.interrupted.save(), run.plain.save()),
                _ => {}
            }
        }

        // Sweeping whenever it is due leaves the live keys, and nothing else.
        for sweeps in 0.. {
            let Some(time_us) = run.plain.shard.sweep_due_us() else { break };
            assert!(sweeps < 1_000, "the sweep never ends");
            run.apply(&Command { time_us, sweep_keys: 1, ..Default::default() }, &mut workload.rng);
        }
        assert_eq!(run.interrupted.save(), run.plain.save());
        assert_eq!(run.plain.shard.keys(), run.model.keys.len() as u64);
        assert_eq!(run.plain.tagged(CLIENTS).count(), 0);
        reached.append(&mut run.reached);
    }
    assert_eq!(reached.len(), 11, "some path was never taken: {reached:?}");
}

#[test]
fn a_transaction_may_not_return_or_rewrite_more_than_a_request_holds() {
    let (mut replica, mut sequence) = (Replica::default(), 0);
    let mut run = |success: Vec<Operation>| {
        sequence += 1;
        let id = WriteId { client: 1, sequence, floor: sequence, expires_at_us: 9, predecessor: 0 };
        let operation = Some(TxnRequest { success, ..Default::default() }.into());
        let (writes, limits) =
            (vec![Write { id: Some(id), operation, unit: None }], Some(Limits::STANDARD));
        let outcomes = replica.apply(&Command { writes, limits, ..Default::default() });
        (outcomes[0].error().map(Error::code), replica.shard.summary.revision)
    };
    let put = PutRequest { value: vec![7; MAX_VALUE_BYTES].into(), ..Default::default() };
    assert_eq!(run(vec![put.into()]), (None, 1));
    assert_eq!(run(vec![GetRequest::default().into(); 7]), (None, 1));
    assert_eq!(run(vec![GetRequest::default().into(); 8]), (Some(ErrorCode::LimitExceeded), 1));
    assert_eq!(run(vec![SetTtlRequest::default().into(); 9]), (Some(ErrorCode::LimitExceeded), 1));
}

#[test]
fn caches_come_out_the_same_however_a_replica_is_interrupted() {
    let (mut stored, mut evicted) = (0, 0);
    for seed in seeds(100) {
        println!("seed {seed}");
        let (mut workload, mut run, mut evictor) =
            (Workload::new(seed), Run::default(), Evictor::default());
        for _ in 0..300 {
            let evictions = evictor.choose(&run.plain.shard, &run.plain.table, None).unwrap();
            evicted += evictions.len();
            let command = Command { evictions, ..workload.with_caches().command() };
            let outcomes = run.plain.apply(&command);
            run.apply_interrupted(&command, &outcomes, &mut workload.rng);
            outcomes.iter().for_each(|outcome| workload.observe(outcome));
            stored += outcomes
                .into_iter()
                .flat_map(FillResponse::try_from)
                .filter(|fill| fill.stored)
                .count();
            if workload.rng.u8(..10) == 0 {
                run.interrupted.restart();
            }
        }
        assert_eq!(run.interrupted.save(), run.plain.save());
    }
    assert!(stored > 100 && evicted > 100, "{stored} fills, {evicted} evictions");
}
