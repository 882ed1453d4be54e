//! Every operation of the public API, against a real cluster.

mod attributes;
#[cfg(feature = "tower-sessions")]
mod axum_login;
mod cache;
mod invalidation;
mod locks;
mod namespaces;
#[cfg(feature = "tower-sessions")]
mod sessions;
mod transactions;
mod watches;

use std::time::Duration;

use futures_util::future::try_join_all;
use ringkeep_client::{
    Client, Condition, Delete, ErrorCode, Get, Increment, Operation, Outcome, Put, Result, SetTtl,
};
use ringkeep_node::LocalCluster;

const HOUR: Duration = Duration::from_secs(3_600);
const PATIENCE: Duration = Duration::from_secs(50);

async fn start() -> (LocalCluster, Client) {
    let cluster = LocalCluster::start(3).await.unwrap();
    let builder = Client::builder().timeout(PATIENCE).connect_timeout(PATIENCE);
    let client = builder.connect(cluster.endpoints()).await.unwrap();
    (cluster, client)
}

fn code<T>(result: Result<T>) -> Option<ErrorCode> {
    result.err().map(|error| error.code())
}

async fn eventually(mut holds: impl AsyncFnMut() -> Result<bool>) -> Result<()> {
    let deadline = tokio::time::Instant::now() + PATIENCE;
    while !holds().await? {
        assert!(tokio::time::Instant::now() < deadline, "it never came to hold");
        tokio::time::sleep(Duration::from_millis(10)).await;
    }
    Ok(())
}

#[tokio::test]
async fn keys_are_written_read_and_deleted_in_their_namespace() -> Result<()> {
    let (_cluster, client) = start().await;
    assert_eq!(client.wire().cluster_map().members.len(), 3);
    let (key, other) = (b"\x00\xff", client.with_namespace("other"));
    let first = client.put(key, "one").await?;
    let second = client.put(key, [0, 159]).return_previous().await?;
    assert!(second.version > first.version);
    assert_eq!(second.previous.unwrap().value, "one");

    let record = client.get(key).await?.unwrap();
    assert_eq!((&record.value[..], record.version), (&[0, 159][..], second.version));
    assert_eq!(client.get(key).omit_value().await?.unwrap().value, "");
    assert_eq!(other.get(key).await?, None);
    assert_eq!(other.get(key).namespace("default").await?.as_ref(), Some(&record));
    eventually(async || Ok(client.get(key).local().await?.as_ref() == Some(&record))).await?;

    let gone = client.delete(key).return_previous().await?;
    assert_eq!((gone.deleted, gone.previous), (true, Some(record)));
    assert!(!client.delete(key).await?.deleted);
    Ok(())
}

#[tokio::test]
async fn a_failed_condition_is_a_refusal() -> Result<()> {
    let (_cluster, client) = start().await;
    let failed = Some(ErrorCode::ConditionFailed);
    assert_eq!(code(client.put("k", "v").if_present().await), failed);
    assert_eq!(code(client.delete("k").if_version(5).await), failed);
    assert_eq!(code(client.set_ttl("k", HOUR).if_value("v").await), failed);
    assert!(!client.delete("k").when(Condition::Absent).await?.deleted);

    let version = client.put("k", "v").if_absent().await?.version;
    let error = client.put("k", "w").if_absent().return_previous().await.unwrap_err();
    assert!(error.is_refused() && error.is_condition_failed());
    assert_eq!(error.current().unwrap().value, "v");
    client.put("k", "w").if_version(version).await?;
    assert_eq!(code(client.put("k", "x").if_version(version).await), failed);
    assert_eq!(code(client.remove_ttl("k").if_version(version).await), failed);
    assert_eq!(code(client.delete("k").if_value("v").await), failed);
    assert!(client.delete("k").if_value("w").await?.deleted);
    Ok(())
}

#[tokio::test]
async fn ttls_are_set_kept_read_and_removed() -> Result<()> {
    let (_cluster, client) = start().await;
    assert_eq!(code(client.ttl("k").await), Some(ErrorCode::NotFound));
    assert_eq!(code(client.set_ttl("k", HOUR).await), Some(ErrorCode::NotFound));
    client.put("k", "v").ttl(HOUR).await?;
    client.put("k", "w").keep_ttl().await?;
    assert!((HOUR / 2..=HOUR * 2).contains(&client.ttl("k").await?.unwrap()));
    client.remove_ttl("k").await?;
    assert_eq!(client.ttl("k").await?, None);
    client.set_ttl("k", Duration::from_nanos(1)).await?;
    eventually(async || Ok(client.get("k").await?.is_none())).await
}

#[tokio::test]
async fn concurrent_increments_each_count_once() -> Result<()> {
    let (_cluster, client) = start().await;
    let calls = (0..500).map(|_| client.increment("n", 1).initial_ttl(HOUR).into_future());
    let mut counts: Vec<_> = try_join_all(calls).await?.iter().map(|n| n.value).collect();
    counts.sort_unstable();
    assert_eq!(counts, (1..=500).collect::<Vec<_>>());
    assert!(client.ttl("n").await?.is_some());
    assert_eq!(code(client.increment("n", i64::MAX).await), Some(ErrorCode::Overflow));
    client.put("n", "many").await?;
    assert_eq!(code(client.increment("n", 1).await), Some(ErrorCode::NotAnInteger));
    Ok(())
}

#[tokio::test]
async fn batches_keep_their_order_and_report_each_result() -> Result<()> {
    let (_cluster, client) = start().await;
    client.put_many((0..6_000).map(|n| (format!("k{}", n % 2), n.to_string()))).await?;
    let found = client.get_many(["k1", "none", "k0"]).await?;
    let values: Vec<_> = found.into_iter().map(|record| record.map(|r| r.value)).collect();
    assert_eq!(values, [Some("5999".into()), None, Some("5998".into())]);

    let mixed: [Operation; 4] = [
        Put::new("k0", "x").if_absent().into(),
        Increment::new("k0", 2).into(),
        SetTtl::new("none", HOUR).into(),
        Get::new("none").into(),
    ];
    let results = client.batch(mixed).await?;
    assert!(matches!(&results[1], Ok(Outcome::Increment(count)) if count.value == 6_000));
    let codes: Vec<_> = results.into_iter().map(code).collect();
    assert_eq!(codes, [Some(ErrorCode::ConditionFailed), None, Some(ErrorCode::NotFound), None]);
    assert_eq!(client.delete_many(["k0", "k1", "none"]).await?, 2);
    Ok(())
}

#[tokio::test]
async fn scans_and_prefix_deletes_span_the_shards() -> Result<()> {
    let (_cluster, client) = start().await;
    let keys: Vec<_> = (0..300).map(|n| format!("a/{n:03}")).collect();
    let other = client.with_namespace("other");
    client.put_many(keys.iter().map(|key| (key, key))).await?;
    client.put("b", "").await?;
    other.put("a/1", "").await?;

    let items = client.scan("a/").page_size(7).items().into_vec().await?;
    assert!(items.iter().map(|item| &item.key).eq(&keys));
    assert!(items.iter().all(|item| item.key == item.record.value));
    let first = client.scan("a/").page_size(10).omit_values().await?;
    assert_eq!(first.items[0].record.value, "");
    let token = first.next_page_token.unwrap();
    let second = client.scan("a/").page_token(&token).await?;
    assert_eq!(second.items[0].key, keys[first.items.len()]);
    assert_eq!(code(other.scan("a/").page_token(token).await), Some(ErrorCode::InvalidArgument));

    client.delete_prefix("a/").await?;
    assert_eq!(client.scan("").items().into_vec().await?.len(), 1);
    client.clear_namespace().await?;
    eventually(async || Ok(client.scan("").local().items().try_next().await?.is_none())).await?;
    assert!(other.get("a/1").await?.is_some());
    Ok(())
}

#[tokio::test]
async fn a_transaction_runs_one_branch_atomically() -> Result<()> {
    let (_cluster, client) = start().await;
    let claim = || {
        (client.txn().when("{t}owner", Condition::Absent))
            .then(Put::new("{t}owner", "me"))
            .then(Increment::new("{t}claims", 1))
            .otherwise(Get::new("{t}owner"))
    };
    assert!(claim().await?.succeeded);
    let again = claim().await?;
    assert!(!again.succeeded);
    assert!(matches!(&again.outcomes[..], [Ok(Outcome::Get(Some(owner)))] if owner.value == "me"));

    let broken = client.txn().then(Delete::new("{t}claims")).then(Increment::new("{t}owner", 1));
    assert_eq!(code(broken.await), Some(ErrorCode::NotAnInteger));
    assert_eq!(client.get("{t}claims").await?.unwrap().value, "1");
    Ok(())
}

#[tokio::test]
async fn the_largest_value_works_and_bad_input_changes_nothing() -> Result<()> {
    let (_cluster, client) = start().await;
    let (past, invalid) = (Some(ErrorCode::LimitExceeded), Some(ErrorCode::InvalidArgument));
    client.put("large", vec![7; 8 << 20]).await?;
    let too_large = [("small", vec![]), ("large", vec![0; (8 << 20) + 1])];
    assert_eq!(code(client.put_many(too_large).await), past);
    assert_eq!(code(client.put("k", "").ttl(Duration::MAX).await), past);
    assert_eq!(code(client.put("k", "").ttl(Duration::ZERO).await), invalid);
    assert_eq!(code(client.with_namespace("a b").put("k", "").await), invalid);
    assert_eq!(code(client.delete_prefix("").await), invalid);

    let items = client.with_timeout(Duration::MAX).scan("").items().into_vec().await?;
    assert!(matches!(&items[..], [only] if only.record.value == vec![7; 8 << 20]));
    Ok(())
}
