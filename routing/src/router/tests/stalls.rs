//! Callers whose patience ends before their calls' deadlines.

use super::*;
use crate::router::{Patience, UnknownWrite};

fn submit(b: &mut Bench, operation: Operation, patience: &Patience) -> usize {
    b.submit_with(operation, |call| call.patience = Some(patience.clone()))
}

fn leaderless(_: &Sent) -> Option<Outcome> {
    Some(not_leader(0))
}

/// Answers probes, and nothing else.
fn slow_leader(sent: &Sent) -> Option<Outcome> {
    led_by(1)(sent).filter(|_| sent.is_probe())
}

#[test]
fn a_stalled_call_ends_with_the_patience_and_is_unknown_only_if_it_was_sent() {
    let (mut b, patience) = (Bench::new(), Patience::until(ms(3_000)));
    let (sent, patient) = (submit(&mut b, put(1), &patience), b.submit(put(1)));
    let expires_at_us = b.take()[0].write_id().expires_at_us;
    assert_eq!(expires_at_us, EPOCH_US + 3_000_000);
    b.run(ms(2_000), |_| None);
    let unsent = submit(&mut b, put(1), &patience);
    b.run(ms(900), |_| None);
    assert!(b.finished.is_empty() && patience.has_stalled() && !patience.has_given_up());

    b.run(ms(200), |_| None);
    assert_eq!(b.error_of(sent).code(), ErrorCode::OutcomeUnknown);
    assert_eq!(b.error_of(unsent).code(), ErrorCode::Unavailable);
    assert!(patience.has_given_up() && !b.finished.contains_key(&patient));
    assert_eq!(patience.take_unknown_writes(), [UnknownWrite { shard: 0, expires_at_us }]);
}

#[test]
fn a_slow_call_outlasts_the_patience_unless_it_is_a_small_write_that_does_not_commit() {
    let (mut b, patience) = (Bench::new(), Patience::until(ms(1_000)));
    let [small, large, read] =
        [put(1), put(8 << 20), get()].map(|op| submit(&mut b, op, &patience));
    // Replies that are on their way show that the leader is up.
    let wait = |b: &mut Bench, tenths| {
        for _ in 0..tenths {
            b.run(ms(100), slow_leader);
            b.router.receiving(b.now, 1);
        }
    };
    wait(&mut b, 29);
    assert!(b.finished.is_empty());
    wait(&mut b, 30);
    assert_eq!(b.error_of(small).code(), ErrorCode::OutcomeUnknown);
    assert!(!b.finished.contains_key(&large) && !b.finished.contains_key(&read));

    patience.note_stall_ahead();
    wait(&mut b, 2);
    assert_eq!(b.error_of(large).code(), ErrorCode::OutcomeUnknown);
}

#[test]
fn a_caller_that_leaves_loses_only_its_stalled_calls() {
    let (mut b, gone) = (Bench::new(), Patience::endless());
    gone.note_caller_left();
    let healthy = submit(&mut b, put(1), &gone);
    b.run(ms(100), led_by(2));
    assert!(b.succeeded(healthy));

    let leaving = Patience::endless();
    let stalled = submit(&mut b, put(1), &leaving);
    b.run(ms(1_010), leaderless);
    leaving.note_caller_left();
    // The shard is back before the router next looks at the time.
    let other = b.submit(get());
    let sent = real(b.run(ms(200), led_by(1)));
    assert!(b.succeeded(other) && sent.iter().all(|sent| sent.call.write_id.is_none()));
    assert_eq!(b.error_of(stalled).code(), ErrorCode::Unavailable);
}

#[test]
fn calls_that_follow_a_stalled_one_end_at_once() {
    let (mut b, over) = (Bench::new(), Patience::until(ms(0)));
    let first = submit(&mut b, get(), &over);
    b.run(ms(250), leaderless);
    assert_eq!(b.error_of(first).code(), ErrorCode::Unavailable);
    let second = submit(&mut b, get(), &over);
    b.run(ms(10), leaderless);
    assert_eq!(b.error_of(second).code(), ErrorCode::Unavailable);
}

#[test]
fn a_shard_that_has_just_taken_very_many_elements_may_be_silent_for_a_while() {
    let mut b = Bench::new();
    let elements = vec![Default::default(); 200_000];
    let large = ringkeep_proto::v1::PutElementsRequest { elements, ..Default::default() };
    let large = b.submit(large.into());
    b.run(ms(100), led_by(1));
    assert!(b.succeeded(large));

    let mut other = Bench::new();
    b.findings.iter().for_each(|&finding| other.router.learn(finding));
    for mut b in [b, other] {
        let read = submit(&mut b, get(), &Patience::until(ms(1_000)));
        b.run(ms(4_000), |_| None);
        b.run(ms(1_000), led_by(1));
        assert!(b.succeeded(read));
    }
}

#[test]
fn a_node_that_one_router_found_silent_holds_up_no_other() {
    let mut first = Bench::new();
    first.submit(get());
    first.run(ms(1_200), led_without(2, 1));
    assert_eq!(first.findings, [Finding::Silent(1)]);

    // It may be back by the time that the other has a call.
    for (leader, frozen) in [(2, 1), (1, 0)] {
        let mut other = Bench::new();
        other.router.learn(first.findings[0]);
        let write = other.submit(put(1));
        assert_eq!(nodes(&real(other.run(ms(10), led_without(leader, frozen)))), [leader]);
        assert!(other.succeeded(write));
    }
}
