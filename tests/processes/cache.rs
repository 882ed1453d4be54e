//! The cache through a failover, and cut off from its cluster.

use std::convert::Infallible;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};
use std::time::{Duration, Instant};

use futures_util::future::join_all;
use ringkeep_client::{Cache, UpdateError, cache::Stats};
use ringkeep_storage::EngineKind::Fjall;

use crate::harness::{Cluster, Link, PATIENCE, Spec, run, until};

async fn read(cache: &Cache, key: &str, row: u64) -> u64 {
    cache.get_or_compute(key, || async { Ok::<_, Infallible>(row) }).await.unwrap()
}

#[test]
fn tickets_and_filters_outlast_a_failover_and_a_voided_ticket_stays_void() {
    run(async {
        let mut cluster = Cluster::start(Spec { shards: 1, ..Spec::small(Fjall) }).await;
        let client = cluster.client().await;
        let cache = Cache::builder(&client)
            .cluster_timeout(PATIENCE)
            .ticket_ttl(PATIENCE)
            .build()
            .await
            .unwrap();
        let (cache, filter) = (cache.with_timeout(2 * PATIENCE), client.bloom_filter("ids"));
        filter.rebuild(10, 0.001).await.unwrap().finish().await.unwrap();
        filter.add("member").await.unwrap();

        let resume = tokio::sync::watch::Sender::new(false);
        let paused = async |key: &str| {
            let loader =
                || async { resume.subscribe().wait_for(|resumed| *resumed).await.map(|_| 1) };
            cache.with_tags([key]).get_or_compute(key, loader).await.unwrap()
        };
        let meanwhile = async {
            until("the loaders have read the old rows", async || cache.stats().loads == 4).await;
            cache.invalidate("key").await.unwrap();
            let leader = cluster.leaders().await[&0].0;
            cluster.nodes[leader].kill();
            cache.invalidate_prefix("pre").await.unwrap();
            cache.invalidate_tag("tag").await.unwrap();
            assert_eq!(
                join_all(["key", "prefix", "tag"].map(|key| read(&cache, key, 2))).await,
                [2; 3]
            );
            assert_eq!(
                filter.may_contain_many(["member", "stranger"]).await.unwrap(),
                [true, false]
            );
            let resume = async {
                until("a reader waits", async || cache.stats().waits == 1).await;
                resume.send_replace(true);
            };
            assert_eq!(tokio::join!(read(&cache, "kept", 2), resume).0, 1);
        };
        tokio::join!(join_all(["key", "prefix", "tag", "kept"].map(paused)), meanwhile);
        assert_eq!(
            join_all(["key", "prefix", "tag"].map(|key| read(&cache, key, 3))).await,
            [2; 3]
        );
        assert_eq!((cache.stats().fills_refused, cache.stats().loads), (3, 7));
    });
}

#[test]
fn cut_off_a_near_cache_stops_within_its_bound_loads_are_capped_and_invalidations_fail() {
    const BOUND: Duration = Duration::from_millis(1_500);
    run(async {
        let cluster = Cluster::start(Spec::small(Fjall)).await;
        let client = cluster.client().await.with_timeout(Duration::from_millis(300));
        let builder =
            Cache::builder(&client).near_cache(1 << 20).max_staleness(BOUND).max_fallback_loads(3);
        let cache = builder.build().await.unwrap().with_timeout(PATIENCE);
        until("it has a copy", async || {
            read(&cache, "k", 1).await == 1 && cache.stats().near_hits > 0
        })
        .await;

        cluster.set_client_links(Link::Cut);
        // The row changes now. Whatever reply was on its way was asked for earlier.
        tokio::time::sleep_until((Instant::now() + BOUND).into()).await;
        let Stats { loads, misses, .. } = cache.stats();
        let loader = || async {
            until("all have missed", async || cache.stats().misses >= misses + 100).await;
            Ok::<_, Infallible>(2)
        };
        let found = join_all((0..100).map(|_| cache.get_or_compute("k", loader))).await;
        assert!(found.iter().all(|found| matches!(found, Ok(2))), "{found:?}");
        // A second, if the first began before the other callers had.
        assert!(cache.stats().loads <= loads + 2);

        let (cache, running, most) = (&cache, &AtomicU64::new(0), &AtomicU64::new(0));
        let slow = |number: u64| {
            cache.get_or_compute(format!("{{k}}{number}"), move || async move {
                most.fetch_max(running.fetch_add(1, SeqCst) + 1, SeqCst);
                tokio::time::sleep(Duration::from_millis(20)).await;
                // A loader that reads through the cache needs no more room.
                read(cache, "{k}inner", 0).await;
                Ok::<_, Infallible>(running.fetch_sub(1, SeqCst))
            })
        };
        assert!(join_all((0..20).map(slow)).await.iter().all(Result::is_ok));
        assert_eq!(most.load(SeqCst), 3);

        assert!(cache.invalidate("k").await.is_err() && cache.invalidate_tag("t").await.is_err());
        let update = cache.update(["other"], || async { Err::<(), _>("it ran") }).await;
        assert!(matches!(update, Err(UpdateError::NotStarted(_))), "{update:?}");

        cluster.network.heal();
        until("it caches again", async || {
            read(cache, "{k}back", 3).await == read(cache, "{k}back", 4).await
        })
        .await;
    });
}
