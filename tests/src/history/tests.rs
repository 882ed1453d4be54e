//! The checker must reject each kind of wrong history, and accept its nearest right one.

use ringkeep_proto::v1::{put_request::Expiry, *};

use super::*;
use crate::workload::key;

/// Calls that follow each other, each starting at the given second.
fn legal(calls: &[(u64, &(Operation, Outcome))]) -> bool {
    let mut history = History::default();
    for &(second, (operation, outcome)) in calls {
        let called = Duration::from_secs(second);
        let (operation, outcome) = (operation.clone(), outcome.clone());
        history.push(Event {
            client: 0,
            operation,
            outcome,
            called,
            returned: called + Duration::from_millis(1),
        });
    }
    history.check().is_ok()
}

fn put(value: i64, version: u64, ttl_ms: Option<u64>) -> (Operation, Outcome) {
    let (value, expiry) = (value.to_string().into(), ttl_ms.map(Expiry::TtlMs));
    let request = PutRequest { key: key(0, 0), value, expiry, ..Default::default() };
    (request.into(), PutResponse { applied: true, version, previous: None }.into())
}

fn get(found: Option<(i64, u64, Option<u64>)>, consistency: Consistency) -> (Operation, Outcome) {
    let record = found.map(|(value, version, ttl_ms)| Record {
        value: value.to_string().into(),
        version,
        ttl_ms,
        ephemeral: false,
        ..Default::default()
    });
    let request =
        GetRequest { key: key(0, 0), consistency: consistency.into(), ..Default::default() };
    (request.into(), GetResponse { record }.into())
}

fn sees(value: i64, version: u64) -> (Operation, Outcome) {
    get(Some((value, version, None)), Consistency::Linearizable)
}

fn add_one(code: ErrorCode) -> (Operation, Outcome) {
    let request = IncrementRequest { key: key(0, 0), delta: 1, ..Default::default() };
    (request.into(), Error::new(code, "").into())
}

#[test]
fn stale_reads_and_falling_versions_are_illegal() {
    let (first, second) = (put(1, 10, None), put(2, 20, None));
    assert!(legal(&[(0, &first), (1, &second), (2, &sees(2, 20))]));
    assert!(!legal(&[(0, &first), (1, &second), (2, &sees(1, 10))]));
    assert!(!legal(&[(0, &second), (1, &first)]));
}

#[test]
fn an_unknown_write_happens_at_most_once_and_a_refused_one_never() {
    let (start, unknown) = (put(1, 10, None), add_one(ErrorCode::OutcomeUnknown));
    assert!(legal(&[(0, &start), (1, &unknown), (2, &sees(1, 10)), (9, &sees(2, 20))]));
    assert!(!legal(&[(0, &start), (1, &unknown), (2, &sees(3, 20))]));
    assert!(!legal(&[(0, &start), (1, &unknown), (2, &sees(2, 20)), (3, &sees(1, 10))]));
    assert!(!legal(&[(0, &start), (1, &add_one(ErrorCode::Busy)), (2, &sees(2, 20))]));
}

#[test]
fn many_unknown_writes_that_never_happened_are_decided() {
    let (start, unchanged) = (put(0, 10, None), sees(0, 10));
    let unknown = Vec::from_iter((0..40).map(|bit| {
        let request = IncrementRequest { key: key(0, 0), delta: 1 << bit, ..Default::default() };
        (request.into(), Error::new(ErrorCode::OutcomeUnknown, "").into())
    }));
    let mut calls = vec![(0, &start)];
    for (second, write) in (1..).step_by(2).zip(&unknown) {
        calls.extend([(second, write), (second + 1, &unchanged)]);
    }
    assert!(legal(&calls));
}

#[test]
fn a_key_lives_for_its_ttl_and_stays_expired() {
    let start = put(1, 10, Some(10_000));
    let [alive, alive_locally] =
        [Consistency::Linearizable, Consistency::Local].map(|c| get(Some((1, 10, Some(5))), c));
    let gone = get(None, Consistency::Linearizable);
    assert!(legal(&[(0, &start), (8, &alive), (10, &alive_locally), (11, &gone)]));
    assert!(!legal(&[(0, &start), (8, &gone)]), "early");
    assert!(!legal(&[(0, &start), (12, &alive)]), "late");
    assert!(!legal(&[(0, &start), (12, &alive_locally)]), "late on a replica");
    assert!(!legal(&[(0, &start), (9, &gone), (10, &alive)]), "back from the dead");
}
