//! Locks, elections and leases. What depends on timing and faults is in the simulator.

use std::future::pending;
use std::sync::Mutex;
use std::time::Duration;

use futures_util::future::{FutureExt, try_join_all};
use ringkeep_client::{Client, ErrorCode, Fence, Loss, Put, Result};
use ringkeep_proto::limits::MAX_LABEL_BYTES;

use crate::{HOUR, PATIENCE, code, eventually, start};

async fn await_waiters(client: &Client, name: &str, count: u32) -> Result<()> {
    eventually(async || Ok(client.describe_lock(name).await?.unwrap().waiter_count == count)).await
}

#[tokio::test]
async fn waiters_are_served_in_order_and_one_that_gives_up_leaves_nothing() -> Result<()> {
    let (_cluster, client) = start().await;
    let lock = || client.lock("door").ttl(HOUR);
    let first = lock().await?;
    assert!(lock().try_acquire().await?.is_none());
    let brief = lock().wait(Duration::from_millis(20)).await;
    assert!(matches!(code(brief), Some(ErrorCode::NotAcquired | ErrorCode::Unavailable)));
    assert!(lock().into_future().now_or_never().is_none());

    let served = Mutex::new(vec![(0, first.token())]);
    let waiter = async |place| {
        let mut waiting = lock().into_future();
        await_waiters(&client, "door", place - 1).await?;
        assert!((&mut waiting).now_or_never().is_none());
        await_waiters(&client, "door", place).await.map(|()| (place, waiting))
    };
    let waiters = [waiter(1).await?, waiter(2).await?, waiter(3).await?];
    drop(first);
    try_join_all(waiters.map(async |(place, waiting)| {
        let guard = waiting.await?;
        served.lock().unwrap().push((place, guard.token()));
        guard.release().await
    }))
    .await?;
    let served = served.into_inner().unwrap();
    assert!(served.len() == 4 && served.is_sorted_by(|a, b| a.0 < b.0 && a.1 < b.1), "{served:?}");
    assert_eq!(client.list_locks("").await?, []);
    Ok(())
}

#[tokio::test]
async fn a_lock_is_shared_only_on_the_terms_that_say_so() -> Result<()> {
    let (_cluster, client) = start().await;
    let outer = client.lock("a").ttl(HOUR).owner("job").await?;
    let inner = client.lock("a").owner("job").await?;
    assert_eq!(outer.token(), inner.token());
    outer.release().await?;
    assert!(client.lock("a").owner("other").try_acquire().await?.is_none());
    assert!(client.with_namespace("other").lock("a").try_acquire().await?.is_some());

    let _readers = [client.read_lock("b").ttl(HOUR).await?, client.read_lock("b").ttl(HOUR).await?];
    assert!(client.write_lock("b").try_acquire().await?.is_none());

    let _two = client.semaphore("c", 3).ttl(HOUR).permits(2).await?;
    assert!(client.semaphore("c", 3).permits(2).try_acquire().await?.is_none());
    assert_eq!(code(client.semaphore("c", 4).await), Some(ErrorCode::SizeMismatch));

    let locks = client.list_locks("").await?;
    let shown = locks.iter().map(|lock| (&lock.name[..], lock.holder_count, lock.size));
    assert!(shown.eq([(&b"a"[..], 1, None), (b"b", 2, None), (b"c", 1, Some(3))]), "{locks:?}");
    assert!(locks[0].holders[0].label.ends_with(&format!("/{}", std::process::id())));
    Ok(())
}

#[tokio::test]
async fn bad_terms_are_refused() {
    let (_cluster, client) = start().await;
    let (invalid, past) = (ErrorCode::InvalidArgument, ErrorCode::LimitExceeded);
    for (acquire, wanted) in [
        (client.lock("a").ttl(Duration::ZERO), invalid),
        (client.lock("a").ttl(Duration::MAX), past),
        (client.lock("a").max_hold(Duration::ZERO), invalid),
        (client.lock("a").owner(""), invalid),
        (client.lock("a").owner(vec![0; MAX_LABEL_BYTES + 1]), past),
        (client.lock("a").permits(1), invalid),
        (client.semaphore("a", 0), invalid),
        (client.semaphore("a", 2).permits(3), invalid),
    ] {
        assert_eq!(code(acquire.clone().await), Some(wanted), "{acquire:?}");
    }
    assert_eq!(code(client.lease(Duration::ZERO).await), Some(invalid));
    let endless = client.with_timeout(Duration::MAX);
    endless.lock("a").wait(Duration::MAX).max_hold(Duration::MAX).await.map(drop).unwrap();
}

#[tokio::test]
async fn a_holder_that_loses_its_lock_is_stopped_and_fenced_off() -> Result<()> {
    let (_cluster, client) = start().await;
    let guard = client.lock("{a}").ttl(HOUR).await?;
    client.put("{a}1", "x").fence(&guard).await?;
    client.put("{b}1", "x").fence(&guard).await?;
    assert_eq!(client.break_lock("{a}", Some(guard.token() + 1)).await?, 0);
    assert_eq!(client.break_lock("{a}", None).await?, 1);
    let stale = Some(ErrorCode::StaleToken);
    assert_eq!(code(client.delete("{a}1").fence(&guard).await), stale);
    assert_eq!(code(client.delete("{b}1").fence(&guard).await), stale);
    assert_eq!(code(client.batch([Put::new("{b}1", "y").fence(&guard)]).await?.remove(0)), stale);
    assert_eq!(client.get("{b}1").await?.unwrap().value, "x");
    assert_eq!(code(client.txn().fence(&guard).then(Put::new("{a}1", "y")).await), stale);
    assert_eq!(client.get("{a}1").await?.unwrap().value, "x");

    let broken = |_: Fence| async {
        client.break_lock("b", None).await.unwrap();
        pending::<()>().await;
    };
    let run = client.lock("b").ttl(Duration::from_secs(4)).run(broken).await;
    assert_eq!(code(run), Some(ErrorCode::LockLost));

    let brief = Duration::from_millis(200);
    let blocking = |_| async move { std::thread::sleep(2 * brief) };
    assert_eq!(
        code(client.lock("d").max_hold(brief).run(blocking).await),
        Some(ErrorCode::LockLost)
    );

    let guard = client.lock("c").ttl(HOUR).max_hold(Duration::from_millis(10)).await?;
    assert_eq!((guard.lost().await, guard.is_held()), (Loss::HeldTooLong, false));
    assert_eq!(code(guard.release().await), Some(ErrorCode::LockLost));
    Ok(())
}

#[tokio::test]
async fn a_holder_that_panics_and_a_client_that_is_dropped_free_what_they_held() -> Result<()> {
    let (cluster, client) = start().await;
    let holder = client.clone();
    let panicked = tokio::spawn(async move {
        let _guard = holder.lock("a").ttl(HOUR).await.unwrap();
        std::panic::resume_unwind(Box::new(()));
    });
    assert!(panicked.await.is_err());
    client.lock("a").wait(PATIENCE).await.map(drop)?;

    let other = Client::builder().connect_timeout(PATIENCE).connect(cluster.endpoints()).await?;
    drop((other.lock("b").ttl(HOUR).await?, other));
    client.lock("b").wait(PATIENCE).await.map(drop)
}

#[tokio::test]
async fn an_observer_follows_the_leaders() -> Result<()> {
    let (_cluster, client) = start().await;
    let election = client.election("boss");
    let mut observer = election.observe();
    assert_eq!(observer.next().await?, None);
    let (first, seen) =
        tokio::try_join!(election.campaign("a").ttl(HOUR).into_future(), observer.next())?;
    assert_eq!(seen.unwrap().token, first.token());
    let resign = async {
        await_waiters(&client, "boss", 1).await?;
        first.release().await
    };
    let campaign = election.campaign("b").ttl(HOUR).into_future();
    let (_second, (), seen) = tokio::try_join!(campaign, resign, observer.next())?;
    assert_eq!(seen.unwrap().value, "b");
    Ok(())
}

#[tokio::test]
async fn ephemeral_keys_go_with_their_lease_or_its_connection() -> Result<()> {
    let (cluster, client) = start().await;
    let count = async |prefix| client.scan(prefix).await.map(|page| page.items.len());
    let lease = client.lease(HOUR).await?;
    try_join_all((0..40).map(|n| lease.put(format!("a{n}"), "").into_future())).await?;
    assert_eq!(code(lease.put("a0", "").ttl(HOUR).await), Some(ErrorCode::InvalidArgument));
    assert!(client.get("a0").await?.unwrap().ephemeral && lease.is_held());
    client.put("a0", "stays").await?;
    lease.revoke().await?;
    assert_eq!(count("a").await?, 1);

    // A runtime that is shut down revokes nothing, like a process that is killed.
    let endpoints = cluster.endpoints();
    let dying = async move {
        let client = Client::builder().connect_timeout(PATIENCE).connect(endpoints).await?;
        let leases = [client.lease(HOUR).await?, client.lease(HOUR).end_on_disconnect().await?];
        leases[0].put("b-kept", "").await?;
        leases[1].put("b-gone", "").await.map(|_| leases)
    };
    let runtime = || tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
    let leases = tokio::task::spawn_blocking(move || runtime().block_on(dying)).await.unwrap()?;
    assert_eq!(leases[0].lost().await, Loss::Expired);
    eventually(async || Ok(count("b-gone").await? == 0)).await?;
    assert_eq!(count("b-kept").await?, 1);
    Ok(())
}
