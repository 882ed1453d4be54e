//! Transactions across shards. "a", "b" and "c" are on three.

use std::sync::atomic::{AtomicU32, Ordering::Relaxed};

use futures_util::future::try_join_all;
use ringkeep_client::{Condition, Error, ErrorCode, Get, Increment, Outcome, Put, Record, Result};
use ringkeep_proto::v1;

use super::{HOUR, code, start};

fn number(record: Option<Record>) -> i64 {
    record.map_or(0, |record| str::from_utf8(&record.value).unwrap().parse().unwrap())
}

#[tokio::test]
async fn either_branch_runs_whole_or_not_at_all() -> Result<()> {
    let (_cluster, client) = start().await;
    let claim = || {
        (client.txn().when("a", Condition::Absent).when("b", Condition::Absent))
            .then(Put::new("a", "text"))
            .then(Increment::new("b", 5))
            .otherwise(Increment::new("c", 1))
            .otherwise(Get::new("b"))
    };
    let first = claim().await?;
    assert!(
        matches!(&first.outcomes[1], Ok(Outcome::Increment(sum)) if sum.version == client.get("b").await?.unwrap().version)
    );
    let again = claim().await?;
    assert!(first.succeeded && !again.succeeded);
    assert!(matches!(&again.outcomes[1], Ok(Outcome::Get(Some(b))) if b.value == "5"));

    for keys in [["a", "b", "c"], ["c", "b", "a"]] {
        let broken =
            keys.into_iter().fold(client.txn(), |txn, key| txn.then(Increment::new(key, 1)));
        assert_eq!(code(broken.await), Some(ErrorCode::NotAnInteger));
    }
    assert_eq!([number(client.get("b").await?), number(client.get("c").await?)], [5, 1]);
    Ok(())
}

#[tokio::test]
async fn closures_on_hot_keys_all_commit_and_readers_see_one_moment() -> Result<()> {
    let (_cluster, client) = start().await;
    let transfer = async |n: usize| {
        let (from, to) = (["a", "b", "c"][n % 3], ["b", "c", "a"][n % 3]);
        let own = client.clone();
        // Spawned, to show that the future is `Send`.
        let moved = tokio::spawn(async move {
            own.transact(|txn| async move {
                txn.put(from, (number(txn.get(from).await?) - n as i64).to_string());
                txn.put(to, (number(txn.get(to).await?) + n as i64).to_string()).ttl(HOUR);
                txn.put("count", (number(txn.get("count").await?) + 1).to_string()).keep_ttl();
                Ok::<_, Error>(())
            })
            .await
        });
        let read =
            ["a", "b", "c"].into_iter().fold(client.txn(), |txn, key| txn.then(Get::new(key)));
        let balance =
            |outcome| if let Ok(Outcome::Get(record)) = outcome { number(record) } else { 1 };
        let audit: i64 = read.await?.outcomes.into_iter().map(balance).sum();
        moved.await.unwrap().map(|()| audit)
    };
    assert_eq!(try_join_all((0..30).map(transfer)).await?, [0; 30]);
    assert_eq!(number(client.get("count").await?), 30);
    Ok(())
}

#[tokio::test]
async fn a_scan_guards_its_range_and_an_error_from_a_stale_read_is_not_returned() -> Result<()> {
    let (_cluster, client) = start().await;
    let (client, runs) = (&client, &AtomicU32::new(0));
    client.put("seat:1", "").await?;
    let counted = client.transact(|txn| async move {
        txn.put("seat:2", "");
        let seats = txn.scan("seat:").await?.len();
        match runs.fetch_add(1, Relaxed) {
            0 => _ = client.put("seat:3", "").await?,
            1 => return client.delete("seat:1").await.and(client.ttl("absent").await).map(|_| 0),
            _ => {}
        }
        Ok(seats)
    });
    assert_eq!((counted.await?, runs.load(Relaxed)), (2, 3));

    let failed = client.transact(|txn| async move {
        txn.delete("seat:2");
        client.ttl("absent").await
    });
    assert_eq!(code(failed.await), Some(ErrorCode::NotFound));
    assert!(client.get("seat:2").await?.is_some());
    Ok(())
}

#[tokio::test]
async fn a_key_that_comes_after_a_scan_is_a_conflict_even_if_the_run_then_reads_it() -> Result<()> {
    let (_cluster, client) = start().await;
    let client = &client;
    for (prefix, key) in [("get:", "get:1"), ("scan:", "scan:1")] {
        let seen = client.transact(|txn| async move {
            let first = txn.scan(prefix).await?.len();
            if first == 0 {
                client.put(key, "").await?;
            }
            let second = match prefix {
                "get:" => usize::from(txn.get(key).await?.is_some()),
                _ => txn.scan(prefix).await?.len(),
            };
            Ok::<_, Error>((first, second))
        });
        assert_eq!(seen.await?, (1, 1), "{prefix}");
    }
    Ok(())
}

#[tokio::test]
async fn the_nodes_settle_what_a_dead_client_left() -> Result<()> {
    let (_cluster, client) = start().await;
    let shard = |key: &str| ringkeep_proto::slot::shard_of(key.as_bytes(), 16);
    for (attempt, key) in [(1, "b"), (2, "c")] {
        let put = v1::PutRequest { key: key.into(), value: "1".into(), ..Default::default() };
        let part = Some(v1::TxnRequest { success: vec![put.into()], ..Default::default() });
        let ttl_ms = if attempt == 1 { 3_000 } else { 100 };
        let prepare =
            v1::PrepareRequest { attempt, primary: shard("a"), part, ttl_ms, ..Default::default() };
        let _: v1::PrepareResponse = client.wire().call_shard(shard(key), prepare.into()).await?;
        if attempt == 1 {
            let (participants, success_room) = (vec![shard(key)], Some(1_000));
            let decide = v1::DecideRequest {
                attempt,
                participants,
                guards_hold: true,
                success_room,
                ..Default::default()
            };
            let _: v1::DecideResponse = client.wire().call_shard(shard("a"), decide.into()).await?;
        }
    }
    assert_eq!([number(client.get("b").await?), client.increment("c", 7).await?.value], [1, 7]);
    Ok(())
}
