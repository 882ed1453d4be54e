//! The router against a model shard, on a network that loses, delays and reorders.

use super::*;

/// A shard's retry table, as the contract describes it, and the writes that it applied.
#[derive(Default)]
struct Model {
    floor: u64,
    expiries: BTreeMap<u64, u64>,
    applied: Vec<usize>,
}

impl Model {
    fn apply(&mut self, sent: &Sent, now_us: u64) -> Outcome {
        let Some(id) = sent.call.write_id else { return ok() };
        id.validate().unwrap();
        self.floor = self.floor.max(id.floor);
        self.expiries.retain(|&sequence, &mut at| sequence >= self.floor && at > now_us);
        if self.expiries.contains_key(&id.sequence) {
            return ok();
        }
        let life_us = id.expires_at_us.saturating_sub(now_us);
        if id.sequence < self.floor || !(1..=60_000_000).contains(&life_us) {
            return error(ErrorCode::StaleWriteId);
        }
        if id.predecessor >= self.floor.max(1) && !self.expiries.contains_key(&id.predecessor) {
            return error(ErrorCode::OutOfOrder);
        }
        self.expiries.insert(id.sequence, id.expires_at_us);
        // A write's value is as long as its token.
        let Some(operation::Kind::Put(put)) = &sent.call.operation.as_ref().unwrap().kind else {
            panic!("only puts are written");
        };
        self.applied.push(put.value.len());
        ok()
    }
}

const BATCH: usize = 4;
const CALM_FROM_MS: u64 = 100_000;

/// Runs batches of ordered writes through faults and then calm.
fn simulate(seed: u64) -> (Bench, Model, Vec<Sent>) {
    let mut rng = fastrand::Rng::with_seed(seed);
    let (mut b, mut model, mut trace) = (Bench::without_clock(seed), Model::default(), Vec::new());
    let mut network = BTreeMap::<(Duration, u64), (Sent, Option<Outcome>)>::new();
    let (mut leader, loss) = (1, [0.02, 0.3, 0.7][seed as usize % 3]);
    for tick in (0..CALM_FROM_MS + 60_000).step_by(20) {
        b.now = ms(tick);
        let stormy = tick < CALM_FROM_MS;
        if (stormy && rng.u32(..100) == 0) || tick == CALM_FROM_MS + 20_000 {
            b.timeout = ms(if stormy { [300, 3_000, 58_000][rng.usize(..3)] } else { 1_000 });
            for _ in 0..BATCH {
                let batch = Some((b.submitted / BATCH) as u64);
                b.submit_with(put(b.submitted), |call| call.ordered_in = batch);
            }
        }
        match rng.u32(..300) {
            _ if !stormy => leader = leader.max(1),
            0..3 => leader = rng.u64(0..=3),
            3 => b.router.connection_lost(b.now, rng.u64(1..=3), &[], "reset"),
            _ => {}
        }
        let mut packets: Vec<_> = b.take().into_iter().map(|sent| (sent, None)).collect();
        trace.extend(packets.iter().map(|(sent, _)| sent.clone()));
        while let Some(due) = network.first_entry().filter(|first| first.key().0 <= b.now) {
            match due.remove() {
                (sent, Some(outcome)) => b.reply(&sent, outcome),
                (sent, None) => {
                    let outcome = match rng.u32(..20) {
                        _ if sent.node != leader => not_leader(leader),
                        0 if stormy => error(ErrorCode::Busy),
                        1 if stormy => {
                            model.apply(&sent, b.cluster_time_us());
                            error(ErrorCode::OutcomeUnknown)
                        }
                        _ => model.apply(&sent, b.cluster_time_us()),
                    };
                    packets.extend(vec![(sent, Some(outcome)); rng.usize(1..=2)]);
                }
            }
        }
        for packet in packets {
            let most_ms = if stormy { [30, 30, 30, 4_000][rng.usize(..4)] } else { 1 };
            if !stormy || rng.f64() >= loss {
                network.insert((b.now + ms(rng.u64(..most_ms)), rng.u64(..)), packet);
            }
        }
    }
    (b, model, trace)
}

#[test]
fn writes_apply_once_in_order_and_as_reported() {
    let mut seen = BTreeMap::new();
    for seed in 0..60 {
        let (b, model, _) = simulate(seed);
        assert_eq!(b.finished.len(), b.submitted, "seed {seed}");
        assert_eq!(b.wake_at, None, "seed {seed}");
        for (token, outcome) in &b.finished {
            let times = model.applied.iter().filter(|&applied| applied == token).count();
            let code = outcome.error().map(Error::code);
            let allowed = match code {
                None => 1..=1,
                Some(ErrorCode::OutcomeUnknown) => 0..=1,
                Some(ErrorCode::Unavailable | ErrorCode::Busy) => 0..=0,
                Some(other) => panic!("seed {seed}: {other:?}"),
            };
            assert!(allowed.contains(&times), "seed {seed}: {code:?}, applied {times} times");
            *seen.entry((code, times)).or_insert(0) += 1;
        }
        let mut by_batch = model.applied.clone();
        by_batch.sort_by_key(|token| token / BATCH);
        assert!(by_batch.is_sorted(), "seed {seed}: a batch was applied out of order");
        assert_eq!(b.finished[&(b.submitted - 1)], ok(), "seed {seed}: no recovery in the calm");
    }
    assert_eq!(seen.len(), 5, "some kind of ending was never reached: {seen:?}");
}

#[test]
fn a_seed_replays_exactly() {
    assert!(simulate(4).2 == simulate(4).2);
    assert!(simulate(4).2 != simulate(7).2);
}
