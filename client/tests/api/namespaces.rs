//! Budgets, which hold over the whole cluster however the keys are spread.

use futures_util::future::join_all;
use ringkeep_client::{Client, ErrorCode, Policy, Result};

use crate::{HOUR, code, eventually, start};

const BUDGET: u64 = 100_000;

async fn used(client: &Client) -> Result<u64> {
    Ok(client
        .list_namespaces()
        .await?
        .iter()
        .find(|found| found.name == client.namespace())
        .map_or(0, |found| found.bytes))
}

/// Each takes 1,000 bytes.
async fn put(client: &Client, tag: &str, number: usize) -> Option<ErrorCode> {
    let key = format!("{tag}{number}");
    code(client.put(&key, vec![0; 1_000 - key.len()]).await)
}

#[tokio::test]
async fn a_store_takes_exactly_its_budget_and_finds_freed_room_at_once() -> Result<()> {
    let (_cluster, client) = start().await;
    for (name, tag) in [("spread", ""), ("skewed", "{one}")] {
        client.set_namespace(name, Policy::Store, Some(BUDGET)).await?;
        let client = client.with_namespace(name);
        assert_eq!(join_all((0..95).map(|number| put(&client, tag, number))).await, [None; 95]);
        for number in 95..101 {
            assert_eq!(
                put(&client, tag, number).await,
                (number == 100).then_some(ErrorCode::NamespaceFull)
            );
        }
        assert_eq!((used(&client).await?, put(&client, tag, 0).await), (BUDGET, None));
        let batch = (0..300).map(|number| (format!("batch{number}"), "v"));
        assert_eq!(code(client.put_many(batch).await), Some(ErrorCode::NamespaceFull));

        client.delete(format!("{tag}1")).await?;
        assert_eq!(put(&client, "elsewhere", 1).await, None);
        client.clear_namespace().await?;
        client.put("large", vec![0; 90_000]).await?;
    }
    Ok(())
}

#[tokio::test]
async fn a_cache_refuses_nothing_and_evicts_only_its_own_plain_keys() -> Result<()> {
    let (_cluster, store) = start().await;
    let client = store.with_namespace("cache");
    store.set_namespace("cache", Policy::Cache, Some(BUDGET)).await?;
    let (lease, lock, filter) =
        (client.lease(HOUR).await?, client.lock("0").ttl(HOUR).await?, client.bloom_filter("0"));
    lease.put("ephemeral", "here").await?;
    filter.rebuild(10, 0.01).await?.finish().await?;
    assert_eq!(put(&store, "", 0).await, None);

    for tag in ["", "{one}"] {
        assert_eq!(
            join_all((0..1_000).map(|number| put(&client, tag, number))).await,
            [None; 1_000]
        );
        eventually(async || Ok(used(&client).await? <= BUDGET)).await?;
        assert!(used(&client).await? > BUDGET / 2);
    }
    assert!(client.get("ephemeral").await?.is_some() && store.get("0").await?.is_some());
    assert!(filter.info().await?.is_some());
    lock.release().await
}
