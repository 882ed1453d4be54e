//! `Locks`, `Leases` and `Watches`.

use std::time::Duration;

use ringkeep_proto::v1::acquire_request::Lease;
use ringkeep_proto::v1::{leases_client::LeasesClient, locks_client::LocksClient, *};
use ringkeep_proto::v1::{put_request::Expiry, watches_client::WatchesClient};
use tonic::{Code, transport::Channel};

use crate::{get, kv, ok, put, refused, start};

const HOUR_MS: u64 = 3_600_000;

fn acquire(name: &'static str, wait_ms: u64) -> AcquireRequest {
    let lease = Some(Lease::TtlMs(HOUR_MS));
    AcquireRequest { name: name.into(), lease, wait_ms, ..Default::default() }
}

async fn await_waiters(mut locks: LocksClient<Channel>, count: u32) {
    let describe = DescribeLockRequest { name: "door".into(), ..Default::default() };
    for _ in 0..5_000 {
        if ok(locks.describe(describe.clone()).await).lock.unwrap().waiter_count == count {
            return;
        }
        tokio::time::sleep(Duration::from_millis(10)).await;
    }
    panic!("the lock never had {count} waiters");
}

#[tokio::test]
async fn a_lock_is_held_with_three_calls_through_any_nodes() {
    let (_cluster, channels) = start(3).await;
    let locks = |node: usize| LocksClient::new(channels[node].clone());
    let mut leases = LeasesClient::new(channels[1].clone());
    let first = ok(locks(0).acquire(acquire("door", 0)).await);
    let AcquireResponse { lease_id, claim_id, .. } = first;
    assert_eq!(ok(leases.renew(RenewLeaseRequest { lease_id }).await).valid_ms, first.valid_ms);
    for wait_ms in [0, 20] {
        assert!(!ok(locks(1).acquire(acquire("door", wait_ms)).await).acquired);
    }
    let wait = async || ok(locks(1).acquire(acquire("door", u64::MAX)).await);
    tokio::select! {
        granted = wait() => panic!("{granted:?}"),
        () = await_waiters(locks(2), 1) => {}
    }
    await_waiters(locks(2), 0).await;

    let failed = Code::FailedPrecondition;
    let release = async {
        await_waiters(locks(2), 1).await;
        let stranger = ReleaseRequest { lease_id, claim_id: claim_id + 1 };
        refused(locks(2).release(stranger).await, failed, ErrorCode::NotHolder);
        ok(locks(2).release(ReleaseRequest { lease_id, claim_id }).await);
    };
    let (second, ()) = tokio::join!(wait(), release);
    assert!(second.acquired && second.token > first.token);
    refused(leases.renew(RenewLeaseRequest { lease_id }).await, failed, ErrorCode::LeaseEnded);

    for lease in
        [None, Some(Lease::TtlMs(0)), Some(Lease::LeaseId(0)), Some(Lease::LeaseId(lease_id))]
    {
        let answer = locks(0).acquire(AcquireRequest { lease, ..acquire("gate", 0) }).await;
        refused(answer, Code::InvalidArgument, ErrorCode::InvalidArgument);
    }
}

#[tokio::test]
async fn locks_are_listed_in_pages_across_shards() {
    let (_cluster, channels) = start(1).await;
    let mut locks = LocksClient::new(channels[0].clone());
    let names: Vec<_> = (10..50).map(|n| format!("lock{n}")).collect();
    for name in &names {
        ok(locks.acquire(AcquireRequest { name: name.clone().into(), ..acquire("", 0) }).await);
    }
    let (mut listed, mut next) = (Vec::new(), Some(Default::default()));
    while let Some(start_name) = next {
        let page =
            ok(locks.list(ListLocksRequest { start_name, limit: 7, ..Default::default() }).await);
        assert!(page.locks.len() <= 7);
        listed.extend(page.locks.into_iter().map(|lock| lock.name));
        next = page.next_name;
    }
    assert_eq!(listed, names);
}

#[tokio::test]
async fn a_watch_lists_and_then_sees_an_ephemeral_key_go_through_another_node() {
    let (_cluster, channels) = start(3).await;
    let mut leases = LeasesClient::new(channels[0].clone());
    let grant = GrantLeaseRequest { key: "k".into(), ttl_ms: HOUR_MS, ..Default::default() };
    let lease_id = ok(leases.grant(grant).await).lease_id;
    let expiry = Some(Expiry::LeaseId(lease_id));
    ok(kv(&channels[1]).put(PutRequest { expiry, ..put("k", "v") }).await);

    let watch = async |node: usize, request| {
        ok(WatchesClient::new(channels[node].clone()).watch(request).await)
    };
    let filter = Some(Filter { prefix: true, ..Default::default() });
    let request = WatchRequest { filter, list_first: true, ..Default::default() };
    let listed = watch(1, request.clone()).await.message().await.unwrap().unwrap();
    assert_eq!(listed.changes[0].value, "v");

    ok(leases.revoke(RevokeLeaseRequest { lease_id }).await);
    assert_eq!(ok(kv(&channels[2]).get(get("k")).await).record, None);
    let resume = WatchRequest { cursor: listed.cursor, list_first: false, ..request };
    let mut resumed = watch(2, resume).await;
    let change = loop {
        if let Some(change) = resumed.message().await.unwrap().unwrap().changes.pop() {
            break change;
        }
    };
    assert_eq!((change.kind(), &change.key[..]), (ChangeKind::Expire, &b"k"[..]));
    let idle = resumed.message().await.unwrap().unwrap();
    assert!(idle.changes.is_empty() && !idle.cursor.is_empty());
}
