//! Updates and invalidations that race with loaders, the near cache, and the Bloom filter.

use std::time::{Duration, Instant};

use anyhow::{Result, anyhow};
use futures_util::future::{FutureExt, join_all, try_join_all};
use ringkeep_client::{Cache, ErrorCode, UpdateError};

use crate::cache::{cache_of, paused_reader, read, until};
use crate::{HOUR, PATIENCE, code, eventually, start};

const WAYS: [&str; 6] = ["key", "prefix", "tag", "all", "update", "set"];

async fn invalidate(cache: &Cache, way: &str, key: &str) -> Result<()> {
    match way {
        "key" => cache.invalidate(key).await?,
        "prefix" => cache.invalidate_prefix(&key[..3]).await?,
        "tag" => cache.invalidate_tag("t").await?,
        "all" => cache.invalidate_all().await?,
        "update" => cache.update([key], || async { anyhow::Ok(()) }).await?,
        _ => cache.set(key, &2).await?,
    }
    Ok(())
}

#[tokio::test]
async fn a_load_that_began_before_an_invalidation_is_never_stored_or_shared() -> Result<()> {
    let (cluster, _) = start().await;
    let (untagged, writer) = (cache_of(&cluster).await, cache_of(&cluster).await);
    let cache = untagged.with_tags(["t", "u"]);
    for (refused, way) in (1..).zip(WAYS) {
        read(&untagged, "untouched", Some(1)).await;
        let (resume, first) = paused_reader(&cache, way).await;
        invalidate(&writer, way, way).await?;
        assert_eq!(read(&cache, way, Some(2)).await, Some(2), "{way}");
        resume.send(Ok(1)).unwrap();
        assert_eq!((first.await??, cache.stats().fills_refused), (Some(1), refused), "{way}");
        assert_eq!(cache.get(way).await?, Some(2), "{way}");
        assert_eq!(untagged.get::<u64>("untouched").await?.is_some(), way != "all", "{way}");
    }
    assert_eq!(code(cache.invalidate_prefix("").await), Some(ErrorCode::InvalidArgument));
    Ok(())
}

#[tokio::test]
async fn a_tag_reaches_whatever_its_reader_was_given() -> Result<()> {
    let (cluster, _) = start().await;
    let untagged = cache_of(&cluster).await;
    let tagged = untagged.with_tags(["t"]);
    untagged.set("set", &1).await?;
    read(&untagged.with_tags(["other"]), "loaded", Some(1)).await;
    for key in ["set", "loaded"] {
        assert_eq!(tagged.get::<u64>(key).await?, None, "{key}");
        assert_eq!(read(&tagged, key, Some(2)).await, Some(2), "{key}");
        assert_eq!(read(&untagged, key, Some(0)).await, Some(2), "{key}");
        untagged.invalidate_tag("t").await?;
        assert_eq!(read(&tagged, key, Some(3)).await, Some(3), "{key}");
    }
    Ok(())
}

#[tokio::test]
async fn nothing_is_cached_while_a_row_is_written_and_a_dead_writer_leaves_nothing_stale()
-> Result<()> {
    let (cluster, client) = start().await;
    let cache = cache_of(&cluster).await;
    read(&cache, "k", Some(1)).await;
    let write = || async {
        let loader = || until(|| cache.stats().misses == 51).map(|()| anyhow::Ok(Some(1)));
        let before_commit = try_join_all((0..50).map(|_| cache.get_or_load("k", loader))).await?;
        anyhow::Ok((before_commit, read(&cache, "k", Some(2)).await))
    };
    assert_eq!(cache.update(["k", "other"], write).await?, (vec![Some(1); 50], Some(2)));
    assert_eq!((cache.get::<u64>("k").await?, cache.stats().loads), (None, 3));

    assert_eq!(cache.update_and_fill("k", || async { anyhow::Ok(3) }).await?, 3);
    assert_eq!(cache.get("k").await?, Some(3));
    let overlapped =
        || async { cache.update_and_fill("k", || async { anyhow::Ok(5) }).await.map(|_| 4) };
    cache.update_and_fill("k", overlapped).await?;
    assert_eq!(cache.get::<u64>("k").await?, None);

    let failed = cache.update(["k"], || async { Err::<(), _>(anyhow!("deadlock")) }).await;
    assert!(matches!(failed, Err(UpdateError::Write(_))), "{failed:?}");
    let refused =
        cache.update(["k", &"k".repeat(9_000)], || async { Err::<(), _>(anyhow!("it ran")) }).await;
    assert!(matches!(refused, Err(UpdateError::NotStarted(_))), "{refused:?}");

    // It commits 2 and is never heard from again.
    let writer = Cache::builder(&client).hold_ttl(Duration::from_millis(500)).build().await?;
    read(&cache, "d", Some(1)).await;
    let (committed, has_committed) = tokio::sync::oneshot::channel();
    let write = || async {
        committed.send(()).unwrap();
        std::future::pending::<Result<()>>().await
    };
    tokio::select! {
        _ = writer.update(["d"], write) => unreachable!(),
        _ = has_committed => {}
    }
    eventually(async || {
        assert_eq!(read(&cache, "d", Some(2)).await, Some(2));
        Ok(cache.get("d").await? == Some(2))
    })
    .await?;

    // What a lagging replica gave is deleted by the cluster, though the client has gone.
    cache_of(&cluster).await.with_repeat_after(Duration::from_secs(1)).invalidate("lag").await?;
    let mut row = 0;
    eventually(async || {
        row += 1;
        Ok(read(&cache, "lag", Some(row)).await > Some(1))
    })
    .await?;
    Ok(())
}

#[tokio::test]
async fn a_near_cache_hears_of_each_kind_of_invalidation_and_sees_its_own_at_once() -> Result<()> {
    let (cluster, client) = start().await;
    let builder =
        Cache::builder(&client).cluster_timeout(PATIENCE).near_cache(1 << 20).max_staleness(HOUR);
    let (near, writer) = (builder.build().await?.with_tags(["t"]), cache_of(&cluster).await);
    let copy = async |key: &str| {
        let hits = near.stats().near_hits;
        eventually(async || {
            Ok(read(&near, key, Some(1)).await == Some(1) && near.stats().near_hits > hits)
        })
        .await
    };
    for way in WAYS {
        let (theirs, own) = (format!("theirs-{way}"), format!("own-{way}"));
        copy(&theirs).await?;
        invalidate(&writer, way, &theirs).await?;
        eventually(async || Ok(read(&near, &theirs, Some(2)).await == Some(2))).await?;
        copy(&own).await?;
        invalidate(&near, way, &own).await?;
        assert_eq!(read(&near, &own, Some(2)).await, Some(2), "{way}");
    }
    // So many on one shard that the tag leaves a tombstone.
    join_all((0..300).map(async |n| read(&near, &format!("{{one}}{n}"), Some(1)).await)).await;
    copy("{one}99").await?;
    writer.invalidate_tag("t").await?;
    assert_eq!(writer.get::<u64>("{one}99").await?, None);
    eventually(async || Ok(read(&near, "{one}99", Some(2)).await == Some(2))).await?;
    Ok(())
}

#[tokio::test]
async fn a_filter_spares_the_loader_and_never_hides_a_row() -> Result<()> {
    let (cluster, client) = start().await;
    let filter = client.bloom_filter("ids").longest_write(Duration::ZERO);
    let cache = cache_of(&cluster).await.with_bloom_filter(filter.clone());
    assert_eq!((read(&cache, "unbuilt", Some(1)).await, filter.info().await?), (Some(1), None));

    let members = || (0..2_500).map(|id| format!("id{id}"));
    for round in 0..2 {
        let build = filter.rebuild(10_000, 0.0001).await?;
        cache.update([format!("new{round}")], || async { anyhow::Ok(()) }).await?;
        assert!(filter.may_contain_many(members()).await?.into_iter().all(|may| may));
        build.add_many(members()).await?;
        build.finish().await?;
        assert_eq!(read(&cache, &format!("new{round}"), Some(1)).await, Some(1));
    }
    assert!(!filter.may_contain("new0").await?);
    assert_eq!(filter.info().await?.map(|info| (info.capacity, info.items)), Some((10_000, 2_501)));
    assert_eq!(
        [read(&cache, "id7", Some(1)).await, read(&cache, "absent", Some(1)).await],
        [Some(1), None]
    );
    until(|| cache.stats().filtered == 1).await;
    cache.invalidate("absent").await?;
    assert_eq!(read(&cache, "absent", Some(1)).await, Some(1));

    let overtaken = filter.rebuild(10, 0.5).await?;
    assert!(filter.delete().await?);
    assert_eq!(code(overtaken.finish().await), Some(ErrorCode::StaleToken));
    assert_eq!(read(&cache, "deleted", Some(1)).await, Some(1));
    for (capacity, error_rate) in [(0, 0.01), (10, 1.0), (10, f64::NAN)] {
        assert_eq!(
            code(filter.rebuild(capacity, error_rate).await),
            Some(ErrorCode::InvalidArgument)
        );
    }
    assert_eq!(code(filter.rebuild(u64::MAX, 0.01).await), Some(ErrorCode::LimitExceeded));
    Ok(())
}

#[tokio::test]
async fn a_row_that_is_written_through_one_clone_passes_the_filter_of_another() -> Result<()> {
    let (_cluster, client) = start().await;
    let build = async || Cache::builder(&client).cluster_timeout(PATIENCE).build().await;
    let filters =
        ["ids", "other ids"].map(|name| client.bloom_filter(name).longest_write(Duration::ZERO));
    for filter in &filters {
        filter.rebuild(1_000, 0.0001).await?.finish().await?;
    }
    let plain = build().await?.with_timeout(2 * PATIENCE);
    invalidate(&plain, "update", "before the clone").await?;
    let [filtered, sibling] = filters.clone().map(|filter| plain.with_bloom_filter(filter));
    assert_eq!(read(&filtered, "before the clone", Some(2)).await, Some(2));

    let _misnamed = plain.with_bloom_filter(client.with_namespace("a b").bloom_filter("ids"));
    for (number, writer) in [plain, sibling, build().await?].iter().enumerate() {
        for way in ["key", "update", "set"] {
            let key = &format!("{way} {number}");
            assert_eq!(read(&filtered, key, Some(1)).await, None);
            invalidate(writer, way, key).await?;
            assert_eq!(read(&filtered, key, Some(2)).await, Some(2), "{key}");
            assert!(filters[0].may_contain(key).await?, "other processes must find {key} too");
        }
    }
    Ok(())
}

#[tokio::test]
async fn a_clone_that_reads_a_lagging_replica_has_the_deletes_of_the_others_repeated() -> Result<()>
{
    let (cluster, _) = start().await;
    let plain = cache_of(&cluster).await.with_ttl(HOUR);
    let lagging = plain.with_repeat_after(Duration::from_millis(500));
    // The first comes before the clone has loaded anything.
    for way in ["key", "update", "prefix"] {
        let caught_up_at = Instant::now() + Duration::from_millis(300);
        invalidate(&plain, way, way).await?;
        let replica = || async { anyhow::Ok(Some(Instant::now() >= caught_up_at)) };
        eventually(async || Ok(lagging.get_or_load(way, replica).await.unwrap() == Some(true)))
            .await?;
    }
    Ok(())
}
