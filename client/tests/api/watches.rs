//! Watches, their cursors, and "list, then watch".

use std::collections::BTreeMap;
use std::time::Duration;

use futures_util::future::try_join_all;
use ringkeep_client::{ChangeKind::*, ErrorCode, Result};

use crate::{code, start};

#[tokio::test]
async fn every_kind_of_change_arrives_in_order_and_resumes_from_any_cursor() -> Result<()> {
    let (_cluster, client) = start().await;
    let (mut watch, mut one) = (client.watch_prefix("{t}").await?, client.watch("{t}b").await?);
    client.put("{t}a", "1").await?;
    client.with_namespace("other").put("{t}a", "unseen").await?;
    client.delete("{t}a").await?;
    client.put("{t}b", "2").ttl(Duration::from_millis(1)).await?;
    let mut seen = Vec::new();
    for step in 0..5 {
        if step == 4 {
            client.delete_prefix("{").await?;
        }
        seen.push((watch.cursor(), watch.next().await?));
    }
    let kinds = seen.iter().map(|(_, change)| change.kind);
    assert!(kinds.eq([Put, Delete, Put, Expire, DeletePrefix]), "{seen:?}");
    assert!(seen[4].1.affects("{t}c") && !seen[4].1.affects("{u}c"));
    assert_eq!(one.next().await?, seen[2].1);
    for (cursor, change) in &seen {
        assert_eq!(client.watch_prefix("{t}").after(cursor).await?.next().await?, *change);
    }

    let (cursor, invalid) = (watch.cursor(), Some(ErrorCode::InvalidArgument));
    assert_eq!(code(client.watch("{t}").after(&cursor).await), invalid);
    assert_eq!(code(client.watch_prefix("{t}").after(&cursor[1..]).await), invalid);
    assert_eq!(code(client.watch_prefix("{t}").after(&cursor).list_first().await), invalid);
    Ok(())
}

#[tokio::test]
async fn a_list_and_its_watch_leave_no_gap_while_keys_change() -> Result<()> {
    const ROUNDS: i64 = 100;
    let (_cluster, client) = start().await;
    let count = async |n| {
        for _ in 0..ROUNDS {
            client.increment(format!("k{n}"), 1).await?;
        }
        Ok(())
    };
    let number = |value: Option<bytes::Bytes>| str::from_utf8(&value.unwrap()).unwrap().parse();
    let follow = async {
        let (present, mut watch) = client.watch_prefix("k").list_first().await?;
        let present = present.into_iter().map(|put| (put.key, number(put.value).unwrap()));
        let mut counters: BTreeMap<_, i64> = present.collect();
        while counters.values().sum::<i64>() < 20 * ROUNDS {
            let put = watch.next().await?;
            let counter = counters.entry(put.key).or_default();
            *counter += 1;
            assert_eq!(number(put.value), Ok(*counter));
        }
        Ok(())
    };
    tokio::try_join!(try_join_all((0..20).map(count)), follow).map(drop)
}

#[tokio::test]
async fn a_reader_that_stops_is_told_to_resync_and_a_quiet_watch_is_not() -> Result<()> {
    let (_cluster, client) = start().await;
    let (mut stopped, mut quiet) = (client.watch("{t}hot").await?, client.watch("{t}cold").await?);
    let start = stopped.cursor();
    let mut versions = Vec::new();
    for _ in 0..600 {
        versions.push(client.put("{t}hot", vec![0; 4 << 10]).await?.version);
    }
    let mut versions = versions.into_iter();
    let error = loop {
        match stopped.next().await {
            Ok(change) => assert_eq!(Some(change.revision), versions.next()),
            Err(error) => break error,
        }
    };
    assert_eq!((error.code(), code(stopped.next().await)), (ErrorCode::Resync, Some(error.code())));
    assert_eq!(code(client.watch("{t}hot").after(start).await), Some(ErrorCode::Resync));

    let large = vec![7; 1 << 20];
    client.put("{t}cold", &large).await?;
    assert_eq!(quiet.next().await?.value.unwrap(), large);
    Ok(())
}
