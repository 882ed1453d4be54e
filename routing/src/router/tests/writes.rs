//! Write ids, order, and the line between a refusal and an unknown outcome.

use super::*;
use crate::router::MAX_SEQUENCE_SPAN;

fn ids(sent: &[Sent]) -> Vec<(u64, u64, u64)> {
    sent.iter().map(Sent::write_id).map(|id| (id.sequence, id.floor, id.predecessor)).collect()
}

#[test]
fn only_a_write_that_may_have_arrived_is_unknown() {
    let mut b = Bench::new();
    let (arrived, unsent, read) = (b.submit(put(1)), b.submit(put(1)), b.submit(get()));
    let sent = b.take();
    b.router.connection_lost(b.now, 1, &[sent[1].call.id], "reset");
    b.run(ms(10_100), |_| Some(not_leader(0)));
    assert_eq!(b.error_of(arrived).code(), ErrorCode::OutcomeUnknown);
    assert_eq!(b.error_of(unsent).code(), ErrorCode::Unavailable);
    assert_eq!(b.error_of(read).code(), ErrorCode::Unavailable);
}

#[test]
fn unclear_replies_are_retried_and_count_as_ambiguous() {
    let newer_code = Error { code: 999, ..Default::default() }.into();
    for unclear in [error(ErrorCode::OutcomeUnknown), newer_code, Outcome::default()] {
        let mut b = Bench::new();
        let (write, read) = (b.submit(put(1)), b.submit(get()));
        b.take().iter().for_each(|sent| b.reply(sent, unclear.clone()));
        b.run(ms(10_100), |_| Some(error(ErrorCode::Busy)));
        assert_eq!(b.error_of(write).code(), ErrorCode::OutcomeUnknown);
        assert_eq!(b.error_of(read).code(), ErrorCode::Busy);
    }
}

#[test]
fn a_final_code_is_definite_even_after_a_lost_reply() {
    let mut b = Bench::new();
    let call = b.submit(put(1));
    b.take_one();
    b.router.connection_lost(b.now, 1, &[], "reset");
    b.run(ms(100), |sent| Some(if sent.is_probe() { ok() } else { error(ErrorCode::Overflow) }));
    assert_eq!(b.error_of(call).code(), ErrorCode::Overflow);
}

#[test]
fn a_call_past_its_deadline_is_not_sent() {
    let mut b = Bench::new();
    b.timeout = ms(0);
    let call = b.submit(put(1));
    assert_eq!(b.take(), []);
    assert_eq!(b.error_of(call).code(), ErrorCode::Busy);
}

#[test]
fn sequences_and_floors_are_per_shard_and_their_span_is_bounded() {
    let mut b = Bench::new();
    for _ in 0..MAX_SEQUENCE_SPAN + 2 {
        b.submit(put(1));
    }
    let sent = b.take();
    assert_eq!(sent.len() as u64, MAX_SEQUENCE_SPAN);
    sent[2..].iter().for_each(|sent| b.reply(sent, ok()));
    b.submit_with(put(1), |call| call.shard = 1);
    assert_eq!(ids(&b.take()), [(1, 1, 0)]);
    b.reply(&sent[0], ok());
    assert_eq!(ids(&b.take()), [(MAX_SEQUENCE_SPAN + 1, 2, 0)]);
}

#[test]
fn writes_wait_for_a_cluster_time_from_this_cluster() {
    let mut b = Bench::without_clock(1);
    b.submit(put(1));
    let probes = b.take();
    assert!(probes.iter().all(Sent::is_probe));
    for (sent, cluster_time_us, outcome) in
        [(&probes[0], 0, ok()), (&probes[1], 5, error(ErrorCode::WrongNode))]
    {
        let replies = vec![Reply { id: sent.call.id, outcome: Some(outcome) }];
        b.router.receive(b.now, sent.node, ReplyBatch { cluster_time_us, replies });
    }
    assert_eq!(real(b.take()), []);
    b.reply(&probes[2], not_leader(1));
    assert_eq!(b.take_one().write_id().expires_at_us, EPOCH_US + 15_000_000);
}

#[test]
fn expiry_moves_only_while_no_attempt_is_ambiguous() {
    let mut b = Bench::new();
    b.timeout = ms(600_000);
    let call = b.submit(put(1));
    let first = b.take_one();
    assert_eq!(first.write_id().expires_at_us, EPOCH_US + 55_000_000);
    b.now += ms(500);
    b.reply(&first, not_leader(2));
    let second = b.take_one();
    assert_eq!(second.write_id().expires_at_us, EPOCH_US + 55_500_000);
    b.reply(&second, error(ErrorCode::OutcomeUnknown));

    // A stale id is hopeless once it has expired. Before that it is only too far ahead.
    let stale = |s: &Sent| Some(if s.is_probe() { ok() } else { error(ErrorCode::StaleWriteId) });
    let retries = real(b.run(ms(54_900), stale));
    assert!(retries.len() > 1 && retries.iter().all(|sent| sent.write_id() == second.write_id()));
    assert!(b.finished.is_empty());
    b.run(ms(200), stale);
    assert_eq!(b.error_of(call).code(), ErrorCode::OutcomeUnknown);
}

#[test]
fn ordered_writes_name_what_is_pending_and_retry_in_order() {
    let mut b = Bench::new();
    for batch in [Some(7), None, Some(7), Some(8), Some(7)] {
        b.submit_with(put(1), |call| call.ordered_in = batch);
    }
    let sent = b.take();
    assert_eq!(ids(&sent), [(1, 1, 0), (2, 1, 0), (3, 1, 1), (4, 1, 0), (5, 1, 3)]);
    b.reply(&sent[2], error(ErrorCode::LimitExceeded));
    [4, 3, 1, 0].into_iter().for_each(|index| b.reply(&sent[index], not_leader(2)));
    assert_eq!(ids(&b.take()), [(1, 1, 0), (2, 1, 0), (4, 1, 0), (5, 1, 1)]);
}

#[test]
fn a_write_that_came_too_early_waits_for_its_predecessor() {
    let mut b = Bench::new();
    for _ in 0..2 {
        b.submit_with(put(1), |call| call.ordered_in = Some(1));
    }
    let sent = b.take();
    b.reply(&sent[1], error(ErrorCode::OutOfOrder));
    assert_eq!(b.run(ms(900), |_| None), []);
    b.reply(&sent[0], error(ErrorCode::Busy));
    assert_eq!(ids(&b.run(ms(10), |_| None)), [(1, 1, 0), (2, 1, 1)]);
}

#[test]
fn a_callers_id_goes_unchanged_and_its_refusals_come_back() {
    let id = WriteId { client: 9, sequence: 5, floor: 3, expires_at_us: 8, predecessor: 4 };
    for code in [ErrorCode::StaleWriteId, ErrorCode::OutOfOrder] {
        for (first, expected) in
            [(ErrorCode::Busy, code), (ErrorCode::OutcomeUnknown, ErrorCode::OutcomeUnknown)]
        {
            let mut b = Bench::without_clock(1);
            let call = b.submit_with(put(1), |call| call.write_id = Some(id));
            let sent = b.take_one();
            b.reply(&sent, error(first));
            let again =
                real(b.run(ms(100), |s| Some(if s.is_probe() { ok() } else { error(code) })));
            assert_eq!((sent.write_id(), again[0].write_id()), (id, id));
            assert_eq!(b.error_of(call).code(), expected);
        }
    }
}
