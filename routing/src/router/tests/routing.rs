//! Where calls go, how often, and what a timeout says.

use ringkeep_proto::slot::shard_of;

use super::*;
use crate::router::shard::Shard;
use crate::router::{MAX_CALLS_PER_BATCH, MAX_PENDING_CALLS};

#[test]
fn a_hint_is_followed_at_once_and_remembered() {
    let mut b = Bench::new();
    let call = b.submit(get());
    assert_eq!(nodes(&b.run(ms(0), led_by(3))), [1, 3]);
    assert!(b.succeeded(call));
    b.submit(get());
    assert_eq!(nodes(&b.run(ms(500), led_by(3))), [3]);
    assert_eq!(b.wake_at, None, "an idle router needs no timer");
}

#[test]
fn batches_are_bounded_in_calls_and_bytes() {
    let mut b = Bench::new();
    for operation in vec![get(); MAX_CALLS_PER_BATCH + 1].into_iter().chain([put(2 << 20), get()]) {
        b.submit(operation);
    }
    let sizes: Vec<_> = b.router.poll(b.now).batches.iter().map(|b| b.calls.len()).collect();
    assert_eq!(sizes, [MAX_CALLS_PER_BATCH, 1, 1, 1]);
}

#[test]
fn too_many_calls_and_unknown_shards_are_refused() {
    let mut b = Bench::new();
    let lost = b.submit_with(get(), |call| call.shard = 2);
    let last = (0..MAX_PENDING_CALLS).map(|_| b.submit(get())).last().unwrap();
    let extra = b.submit(get());
    assert_eq!(b.error_of(lost).code(), ErrorCode::InvalidArgument);
    assert_eq!(b.error_of(extra).code(), ErrorCode::Busy);
    let sent = b.take().pop().unwrap();
    b.reply(&sent, ok());
    assert!(b.succeeded(last));
}

#[test]
fn a_late_reply_never_answers_the_next_call() {
    let mut b = Bench::new();
    b.submit(get());
    let first = b.take_one();
    b.reply(&first, ok());
    let second = b.submit(get());
    b.take_one();
    b.reply(&first, ok());
    b.reply(&first, not_leader(2));
    assert_eq!(b.take(), []);
    assert!(!b.finished.contains_key(&second));
}

#[test]
fn hints_at_a_dead_node_cause_no_hot_loop() {
    let mut b = Bench::new();
    let call = b.submit(put(1));
    let sent = b.take_one();
    b.router.connection_lost(b.now, 1, &[sent.call.id], "refused");
    let sent = b.run(ms(1_000), led_without(1, 1));
    assert!(sent.iter().all(Sent::is_probe));
    assert!((20..100).contains(&sent.len()), "{}", sent.len());
    b.run(ms(60), led_without(2, 1));
    assert!(b.succeeded(call), "the new leader is found within one backoff");
}

#[test]
fn hints_in_a_circle_and_endless_refusals_are_paced() {
    let circle = |sent: &Sent| Some(not_leader(sent.node % 3 + 1));
    let only_probes = |sent: &Sent| Some(if sent.is_probe() { ok() } else { not_leader(0) });
    let stale = |_: &Sent| Some(error(ErrorCode::StaleWriteId));
    let unordered = |_: &Sent| Some(error(ErrorCode::OutOfOrder));
    for nodes in [&circle as &dyn Fn(&Sent) -> _, &only_probes, &stale, &unordered] {
        let mut b = Bench::new();
        let call = b.submit(put(1));
        assert!(b.run(ms(1_000), nodes).len() < 150);
        b.run(ms(9_100), nodes);
        assert_eq!(b.error_of(call).code(), ErrorCode::Unavailable);
    }
}

#[test]
fn a_busy_node_is_asked_seldom() {
    let mut b = Bench::new();
    let call = b.submit(put(1));
    assert!(b.run(ms(10_100), |_| Some(error(ErrorCode::Busy))).len() < 50);
    let error = b.error_of(call);
    assert_eq!(error.code(), ErrorCode::Busy);
    assert!(error.message.contains("n1:7400 is busy"), "{error}");
}

#[test]
fn a_busy_write_that_holds_later_outcomes_on_the_shard_is_repeated_soon() {
    let mut b = Bench::new();
    let _ = (b.submit(put(1)), b.submit(put(1)));
    let answer = |sent: &Sent| {
        Some(if sent.write_id().sequence == 1 { error(ErrorCode::Busy) } else { ok() })
    };
    assert!(b.run(ms(3_000), answer).len() > 50);
}

#[test]
fn a_frozen_leader_is_left_after_a_second_for_all_shards() {
    let mut b = Bench::new();
    let call = b.submit(put(1));
    let sent = real(b.run(ms(1_200), led_without(2, 1)));
    assert_eq!(nodes(&sent), [1, 2]);
    assert_eq!(sent[0].write_id(), sent[1].write_id());
    assert!(b.succeeded(call));

    b.submit_with(put(1), |call| call.shard = 1);
    assert_eq!(nodes(&real(b.run(ms(0), led_without(3, 1)))), [3]);
    b.run(ms(4_000), led_without(2, 1));
    assert_eq!(b.dropped, [1]);
}

#[test]
fn calls_too_short_to_wait_for_suspicion_still_build_it() {
    let mut b = Bench::new();
    b.timeout = ms(200);
    let calls = (0..7).map(|_| (b.submit(get()), b.run(ms(210), led_without(2, 1))).0);
    let last = calls.last().unwrap();
    assert!(b.succeeded(last));
}

#[test]
fn a_large_value_on_a_slow_link_is_sent_once() {
    let mut b = Bench::new();
    b.timeout = ms(50_000);
    let call = b.submit(put(8 << 20));
    let upload = b.take_one();
    assert_eq!(real(b.run(ms(40_000), led_without(1, 1))).len(), 0);
    assert_eq!(b.dropped, [0u64; 0]);
    b.reply(&upload, ok());
    assert!(b.succeeded(call));
}

#[test]
fn a_long_download_is_not_silence() {
    let mut b = Bench::new();
    b.submit(get());
    b.take_one();
    for _ in 0..18 {
        assert_eq!(b.run(ms(500), |_| None), []);
        b.router.receiving(b.now, 1);
    }
}

#[test]
fn a_node_that_works_through_a_long_queue_is_sent_nothing_twice() {
    let mut b = Bench::new();
    let calls: Vec<_> = (0..6).map(|_| b.submit(put(1))).collect();
    for sent in b.take() {
        assert_eq!(real(b.run(ms(1_500), led_without(1, 1))), []);
        b.reply(&sent, ok());
    }
    assert!(calls.into_iter().all(|call| b.succeeded(call)));
}

#[test]
fn a_single_lost_call_is_sent_again() {
    let mut b = Bench::new();
    let call = b.submit(put(1));
    let lost = b.take_one();
    let again = real(b.run(ms(2_200), led_by(1)));
    assert_eq!(again.len(), 1);
    assert_eq!(again[0].write_id(), lost.write_id());
    assert_ne!(again[0].call.id, lost.call.id);
    assert!(b.succeeded(call));
}

#[test]
fn local_reads_use_any_replica_and_need_no_leader() {
    let mut b = Bench::new();
    let calls: Vec<_> = (0..30).map(|_| b.submit(local_get())).collect();
    let sent = b.run(ms(1_500), |sent| match sent.node {
        1 => None,
        2 => Some(error(ErrorCode::Unavailable)),
        _ => Some(if sent.is_probe() { not_leader(0) } else { ok() }),
    });
    assert!((1..=3).all(|node| nodes(&sent[..30]).contains(&node)));
    assert!(calls.into_iter().all(|call| b.succeeded(call)));
}

#[test]
fn a_hint_beyond_the_map_refreshes_it() {
    let mut b = Bench::new();
    let call = b.submit(get());
    b.run(ms(0), led_by(4));
    assert_eq!(b.refreshes, 1);
    let mut moved = ClusterMap { version: 2, ..map() };
    moved.members[0].node_id = 4;
    moved.shards[0].replicas[0].node_id = 4;
    b.router.set_map(b.now, ClusterMap { cluster_id: 5, ..moved.clone() }, 1);
    assert_eq!(b.router.map(), &map(), "another cluster's map is ignored");
    b.router.set_map(b.now, moved, 0);
    b.router.set_map(b.now, map(), 0);
    assert_eq!(nodes(&b.run(ms(0), led_by(4))), [4]);
    assert!(b.succeeded(call));
    assert_eq!(b.dropped, [1]);
}

#[test]
fn timeouts_name_their_cause() {
    let cause = |nodes: &dyn Fn(&Sent) -> Option<Outcome>| {
        let mut b = Bench::new();
        let call = b.submit(get());
        b.run(ms(9_990), nodes);
        assert!(b.finished.is_empty());
        b.run(ms(20), nodes);
        assert_eq!(b.error_of(call).code(), ErrorCode::Unavailable);
        b.error_of(call).message
    };
    let silent = cause(&|_| None);
    assert!(silent.contains("no reachable node") && silent.contains("n3:7400"), "{silent}");
    let minority = cause(&|sent| (sent.node == 2).then(|| not_leader(0)));
    assert!(minority.contains("shard 0 has no leader") && minority.contains("majority"));
    assert!(cause(&|_| Some(error(ErrorCode::WrongNode))).contains("another cluster"));
}

#[test]
fn probes_are_valid_reads_of_their_shard() {
    for (shard, shards) in [(0, 1), (15, 16), (0, 1_024), (517, 1_000), (1_023, 1_024)] {
        let probe = Shard::new().probe(shard, shards);
        probe.validate().unwrap();
        assert_eq!(shard_of(probe.key().unwrap().1, shards), shard);
    }
}
