//! Reading through the cache: who loads, who waits, and what a failing loader does to the others.

use std::collections::HashMap;
use std::fmt::Debug;
use std::future::{pending, ready};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};
use std::time::Duration;

use anyhow::{Result, anyhow};
use bytes::Bytes;
use futures_util::future::{join_all, try_join_all};
use ringkeep_client::{Cache, Client, Codec, CodecError, Encoder, ErrorCode, LoadError, Raw};
use ringkeep_node::LocalCluster;
use serde::Serialize;
use serde::de::DeserializeOwned;
use tokio::sync::{Notify, oneshot};
use tokio::task::JoinHandle;

use crate::{HOUR, PATIENCE, code, eventually, start};

/// As another process would have it. A slow machine never makes it give up on the cluster.
pub async fn cache_of(cluster: &LocalCluster) -> Cache {
    let client = Client::builder()
        .timeout(PATIENCE)
        .connect_timeout(PATIENCE)
        .connect(cluster.endpoints())
        .await
        .unwrap();
    let cache = Cache::builder(&client)
        .cluster_timeout(PATIENCE)
        .ticket_ttl(PATIENCE)
        .build()
        .await
        .unwrap();
    cache.with_timeout(2 * PATIENCE).with_not_found_ttl(HOUR)
}

/// Reads a key whose row is now `row`.
pub async fn read(cache: &Cache, key: &str, row: Option<u64>) -> Option<u64> {
    cache.get_or_load(key, || async { anyhow::Ok(row) }).await.unwrap()
}

/// A reader whose loader has begun, and returns what it is sent.
pub async fn paused_reader(
    cache: &Cache,
    key: &str,
) -> (oneshot::Sender<Result<u64>>, JoinHandle<Result<Option<u64>, LoadError<anyhow::Error>>>) {
    let ((resume, resumed), (began, has_begun)) =
        (oneshot::channel::<Result<u64>>(), oneshot::channel());
    let (cache, key) = (cache.clone(), key.to_owned());
    let loader = || async {
        began.send(()).unwrap();
        resumed.await.expect("this loader panics").map(Some)
    };
    let reader = tokio::spawn(async move { cache.get_or_load(key, loader).await });
    has_begun.await.unwrap();
    (resume, reader)
}

pub async fn until(mut holds: impl FnMut() -> bool) {
    eventually(async || Ok(holds())).await.unwrap();
}

/// Fifty callers in three clients, once all of them wait for another's load.
async fn waiters(caches: &[Cache; 3], key: &str) -> Vec<JoinHandle<Option<u64>>> {
    let waits = || caches.iter().map(|cache| cache.stats().waits).sum::<u64>();
    let before = waits();
    let spawn = |cache: &Cache| {
        let (cache, key) = (cache.clone(), key.to_owned());
        tokio::spawn(async move { read(&cache, &key, Some(2)).await })
    };
    let tasks = caches.iter().cycle().take(50).map(spawn).collect();
    until(|| waits() == before + 50).await;
    tasks
}

#[tokio::test]
async fn one_caller_loads_and_when_it_errs_panics_hangs_is_dropped_or_dies_one_other_does()
-> Result<()> {
    let (cluster, _) = start().await;
    let caches = [cache_of(&cluster).await, cache_of(&cluster).await, cache_of(&cluster).await];
    let (first, loads) =
        (cache_of(&cluster).await, || caches.iter().map(|cache| cache.stats().loads).sum::<u64>());
    for fate in ["returns", "errs", "panics", "is dropped"] {
        let (before, (resume, reader)) = (loads(), paused_reader(&first, fate).await);
        let waiting = waiters(&caches, fate).await;
        // Others' keys do not wait for this one.
        join_all((0..100).map(async |n| read(&first, &format!("{fate}{n}"), None).await)).await;
        match fate {
            "returns" => resume.send(Ok(1)).unwrap(),
            "errs" => resume.send(Err(anyhow!("the database is down"))).unwrap(),
            "panics" => drop(resume),
            _ => reader.abort(),
        }
        match (fate, reader.await) {
            ("returns", Ok(Ok(Some(1)))) | ("panics" | "is dropped", Err(_)) => {}
            ("errs", Ok(Err(LoadError::Loader(error)))) => {
                assert_eq!(error.to_string(), "the database is down")
            }
            other => panic!("{other:?}"),
        }
        let (value, more) = if fate == "returns" { (1, 0) } else { (2, 1) };
        assert_eq!(
            (try_join_all(waiting).await?, loads()),
            (vec![Some(value); 50], before + more),
            "{fate}"
        );
    }

    let (_resume, reader) = paused_reader(&first, "hangs").await;
    let hurried = first.with_timeout(Duration::from_millis(300));
    for key in ["hangs", "hangs too"] {
        let result = hurried.get_or_load(key, pending::<Result<Option<u64>>>).await;
        assert!(
            matches!(&result, Err(LoadError::Cache(error)) if error.code() == ErrorCode::TimedOut),
            "{result:?}"
        );
    }
    assert_eq!(read(&caches[0], "hangs too", Some(2)).await, Some(2));
    reader.abort();

    // A runtime that is never run again is a process that was killed.
    let endpoints = cluster.endpoints();
    let die = move || {
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
        runtime.block_on(async {
            let client =
                Client::builder().connect_timeout(PATIENCE).connect(endpoints).await.unwrap();
            let cache = Cache::builder(&client)
                .cluster_timeout(PATIENCE)
                .ticket_ttl(Duration::from_secs(1));
            std::mem::forget(paused_reader(&cache.build().await.unwrap(), "dies").await);
        });
    };
    tokio::task::spawn_blocking(die).await?;
    let (before, found) = (
        loads(),
        join_all(caches.iter().cycle().take(50).map(|cache| read(cache, "dies", Some(2)))).await,
    );
    assert_eq!((found, loads()), (vec![Some(2); 50], before + 1));
    Ok(())
}

#[tokio::test]
async fn values_are_typed_and_what_cannot_be_cached_or_decoded_is_still_returned() -> Result<()> {
    let (cluster, client) = start().await;
    let (cache, raw) = (cache_of(&cluster).await, client.with_namespace("cache"));
    assert_eq!([read(&cache, "k", Some(1)).await, read(&cache, "k", Some(2)).await], [Some(1); 2]);
    let record = raw.get("k").await?.unwrap();
    assert!(record.value == "1" && record.ttl.is_some_and(|ttl| ttl <= Duration::from_secs(300)));

    assert_eq!([read(&cache, "none", None).await, read(&cache, "none", Some(2)).await], [None; 2]);
    assert_eq!(raw.get("none").await?, None);
    raw.delete("none").await?;
    assert_eq!(read(&cache, "none", Some(2)).await, Some(2));
    let stats = cache.stats();
    assert_eq!((stats.hits, stats.misses, stats.loads, stats.waits), (2, 3, 3, 0));

    let text = cache.get_or_compute("k", || async { anyhow::Ok("now text".to_owned()) }).await?;
    assert_eq!((cache.get("k").await?, cache.stats().undecodable), (Some(text), 1));
    let huge = "x".repeat(9 << 20);
    let readers =
        (0..8).map(|_| cache.get_or_compute("huge", || async { anyhow::Ok(huge.clone()) }));
    assert!(try_join_all(readers).await?.iter().all(|found| *found == huge));
    let not_json = HashMap::from([((1, 2), 3)]);
    assert_eq!(
        cache.get_or_compute("pairs", || async { anyhow::Ok(not_json.clone()) }).await?,
        not_json
    );
    assert_eq!((raw.get("huge").await?, raw.get("pairs").await?), (None, None));

    let long = "k".repeat(9_000);
    for (cache, key) in [
        (cache.clone(), &*long),
        (cache.with_ttl(Duration::ZERO), "a"),
        (cache.with_jitter(f64::NAN), "a"),
        (cache.with_tags([""]), "a"),
    ] {
        let result = cache.get_or_load(key, pending::<Result<Option<u64>>>).await;
        assert!(
            matches!(&result, Err(LoadError::Cache(error)) if error.code() != ErrorCode::TimedOut),
            "{result:?}"
        );
    }
    assert_eq!(
        code(Cache::builder(&client).hold_ttl(Duration::ZERO).build().await),
        Some(ErrorCode::InvalidArgument)
    );

    assert_eq!(
        [client.cache().namespace(), client.with_namespace("shop").cache().namespace()],
        ["cache", "shop.cache"]
    );

    let long_lived = cache.with_ttl(100 * HOUR).with_jitter(0.5);
    let mut hours = Vec::new();
    for key in (0..20).map(|n| format!("jitter{n}")) {
        read(&long_lived, &key, Some(1)).await;
        hours.push(raw.ttl(key).await?.unwrap().as_secs() / 3_600);
    }
    hours.sort_unstable();
    assert!(hours[0] >= 49 && hours[19] <= 100 && hours[19] - hours[0] > 5, "{hours:?}");
    Ok(())
}

#[tokio::test]
async fn many_keys_take_one_load_and_wait_for_those_that_others_load() -> Result<()> {
    let (cluster, _) = start().await;
    let (cache, other) = (cache_of(&cluster).await, cache_of(&cluster).await);
    read(&cache, "n1", Some(100)).await;
    let (resume, _) = paused_reader(&other, "n2").await;
    let (mut calls, mut resume) = (Vec::new(), Some(resume));
    for _ in 0..2 {
        let loader = |ids: Vec<u64>| {
            calls.push(ids.clone());
            resume.take().map(|resume| resume.send(Ok(200)));
            async { anyhow::Ok(ids.into_iter().filter(|&id| id != 4).map(|id| (id, id))) }
        };
        let found =
            cache.get_or_load_many([1, 2, 3, 3, 4, 5], |id| format!("n{id}"), loader).await?;
        assert_eq!(found, HashMap::from([(1, 100), (2, 200), (3, 3), (5, 5)]));
    }
    assert_eq!(calls, [[3, 4, 5]]);
    Ok(())
}

#[tokio::test]
async fn a_stale_value_is_served_only_when_asked_for_and_never_after_an_invalidation() -> Result<()>
{
    let (cluster, _) = start().await;
    let plain = cache_of(&cluster).await;
    let expire = async |key| {
        read(&plain.with_ttl(Duration::from_millis(1)).with_stale_if_error(HOUR), key, Some(1))
            .await;
        eventually(async || Ok(plain.get::<u64>(key).await?.is_none())).await.unwrap();
    };
    let failing = async |cache: &Cache| {
        cache.get_or_load("e", || async { Err::<Option<u64>, _>(anyhow!("down")) }).await.ok()
    };
    expire("e").await;
    assert_eq!(
        (failing(&plain).await, failing(&plain.with_stale_if_error(HOUR)).await),
        (None, Some(Some(1)))
    );
    plain.invalidate("e").await?;
    assert_eq!(failing(&plain.with_stale_if_error(HOUR)).await, None);

    let revalidating = plain.with_stale_while_revalidate(HOUR);
    expire("w").await;
    let (resume, winner) = paused_reader(&revalidating, "w").await;
    assert_eq!(read(&revalidating, "w", Some(3)).await, Some(1));
    resume.send(Ok(2)).unwrap();
    assert_eq!((winner.await??, read(&plain, "w", None).await), (Some(2), Some(2)));

    expire("m").await;
    let rows =
        revalidating.get_or_load_many(["m"], |key| *key, |_| async { anyhow::Ok([("m", 2)]) });
    assert_eq!((rows.await?["m"], plain.get("m").await?), (2, Some(2)));

    // A refresh in the background is stored; but not if the row has changed under it.
    let ahead = plain.with_ttl(10 * HOUR).with_refresh_ahead(HOUR);
    for (key, is_invalidated, expected) in [("a", false, 2), ("b", true, 3)] {
        read(&plain, key, Some(1)).await;
        let (resume, refused) = (Arc::new(Notify::new()), plain.stats().fills_refused);
        let resumed = resume.clone();
        let loader = || async move {
            resumed.notified().await;
            anyhow::Ok(Some(2))
        };
        assert_eq!(ahead.get_or_refresh(key, loader).await?, Some(1));
        if is_invalidated {
            plain.invalidate(key).await?;
            assert_eq!(read(&plain, key, Some(3)).await, Some(3));
        }
        resume.notify_one();
        until(|| plain.stats().fills_refused == refused + u64::from(is_invalidated)).await;
        eventually(async || Ok(plain.get(key).await? == Some(expected))).await?;
    }
    Ok(())
}

#[tokio::test]
async fn one_instance_fills_on_a_schedule_and_another_takes_over() -> Result<()> {
    let (cluster, client) = start().await;
    let (cache, runs) =
        (cache_of(&cluster).await, Arc::new([AtomicU64::new(0), AtomicU64::new(0)]));
    let instance = |cache: Cache, number: usize| {
        let runs = runs.clone();
        let loader = move || {
            std::future::ready(anyhow::Ok(Some((number, runs[number].fetch_add(1, SeqCst)))))
        };
        tokio::spawn(
            async move { cache.keep_filled("top", Duration::from_millis(10), loader).await },
        )
    };
    let has_run = async |number, times| {
        Ok(cache
            .get::<(usize, u64)>("top")
            .await?
            .is_some_and(|(by, run)| by == number && run >= times))
    };
    // If it is stopped while it asks for a ticket, that passes on only when its TTL ends.
    let mortal =
        Cache::builder(&client).cluster_timeout(PATIENCE).ticket_ttl(Duration::from_secs(1));
    let first = instance(mortal.build().await?.with_timeout(2 * PATIENCE), 0);
    eventually(async || has_run(0, 1).await).await?;
    let second = instance(cache_of(&cluster).await, 1);
    eventually(async || has_run(0, 20).await).await?;
    assert_eq!(runs[1].load(SeqCst), 0);
    first.abort();
    eventually(async || has_run(1, 1).await).await?;
    second.abort();
    Ok(())
}

#[tokio::test]
async fn a_value_that_json_would_change_is_returned_and_never_cached() -> Result<()> {
    async fn check<T>(cache: &Cache, good: T, bad: T) -> Result<()>
    where
        T: Clone + Debug + Serialize + DeserializeOwned + Send + Sync + 'static,
    {
        let name = format!("{bad:?}");
        let one = |value: &T| ready(anyhow::Ok(value.clone()));
        let row = |value: &T| ready(anyhow::Ok(Some(value.clone())));
        let eager = cache.with_ttl(10 * HOUR).with_refresh_ahead(HOUR);
        for way in ["load", "compute", "many", "set", "update", "refresh", "ahead", "background"] {
            let key = &format!("{way} {name}");
            // These replace an entry, of which the near cache has a copy.
            if !["load", "compute", "many"].contains(&way) {
                cache.set(key, &good).await?;
                cache.get_or_compute(key, || one(&good)).await?;
            }
            match way {
                "load" => drop(cache.get_or_load(key, || row(&bad)).await?),
                "compute" => drop(cache.get_or_compute(key, || one(&bad)).await?),
                "many" => {
                    let rows = |_| ready(anyhow::Ok([(key, bad.clone())]));
                    cache.get_or_load_many([key], |key| *key, rows).await?;
                }
                "set" => cache.set(key, &bad).await?,
                "update" => drop(cache.update_and_fill(key, || one(&bad)).await?),
                "refresh" => assert!(cache.refresh(key, || row(&bad)).await?),
                "ahead" => drop(eager.get_or_load(key, || row(&bad)).await?),
                _ => {
                    let loaded = row(&bad);
                    eager.get_or_refresh(key, || loaded).await?;
                    eventually(async || Ok(cache.get::<T>(key).await?.is_none())).await?;
                    continue;
                }
            }
            for _ in 0..2 {
                let found = cache.get_or_compute(key, || one(&bad)).await?;
                assert_eq!(format!("{found:?}"), name, "{way}");
            }
        }

        // Callers share a load of a held key through the same JSON.
        let misses = cache.stats().misses;
        let load = || async {
            until(|| cache.stats().misses == misses + 5).await;
            one(&bad).await
        };
        let readers = || try_join_all((0..5).map(|_| cache.get_or_compute(&name, load)));
        let found = cache.update([&name], readers).await.unwrap();
        assert!(found.iter().all(|found| format!("{found:?}") == name), "{found:?}");
        Ok(())
    }

    let (_cluster, client) = start().await;
    let builder = Cache::builder(&client).cluster_timeout(PATIENCE).ticket_ttl(PATIENCE);
    let cache = builder.near_cache(1 << 20).build().await?.with_timeout(2 * PATIENCE);
    check(&cache, Some(1.0), Some(f64::INFINITY)).await?;
    check(&cache, vec![Some(1.0)], vec![Some(f32::NAN)]).await?;
    check(&cache, Some(Some(1)), Some(None)).await?;
    check(&cache, None, Some(())).await?;

    // A loader's own `Some` is not part of the JSON.
    cache.get_or_load("row", || ready(anyhow::Ok(Some(None::<u8>)))).await?;
    assert_eq!(cache.get("row").await?, Some(None::<u8>));
    Ok(())
}

#[tokio::test(flavor = "multi_thread")]
async fn values_are_stored_as_their_codec_has_them() -> Result<()> {
    struct Decimal;
    impl Encoder<u64> for Decimal {
        fn encode(&self, value: &u64) -> Result<Bytes, CodecError> {
            Ok(format!("#{value}").into())
        }
    }
    impl Codec<u64> for Decimal {
        fn decode(&self, bytes: &Bytes) -> Result<u64, CodecError> {
            Ok(str::from_utf8(bytes)?.trim_start_matches('#').parse()?)
        }
    }

    let cluster = LocalCluster::start(1).await?;
    let cache = cache_of(&cluster).await;
    let (raw, decimal) = (cache.with_codec(Raw), cache.with_codec(Decimal));
    raw.set("k", &Bytes::from_static(b"\xff")).await?;
    assert_eq!(raw.get("k").await?.unwrap(), &b"\xff"[..]);
    // What a codec cannot read is a miss.
    assert_eq!(decimal.get_or_compute("k", || ready(anyhow::Ok(7))).await?, 7);
    assert_eq!(decimal.get_or_compute("k", || ready(anyhow::Ok(8))).await?, 7);
    assert_eq!(raw.get("k").await?.unwrap(), "#7");
    Ok(())
}
