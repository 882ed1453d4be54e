//! `#[cached]` and `#[locked]` on functions and methods.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};

use anyhow::{Result, bail};
use futures_util::future::try_join_all;
use ringkeep_client::{Cache, Client, ErrorCode, cached, locked};

use crate::cache::cache_of;
use crate::{HOUR, code, start};

struct Shop {
    name: &'static str,
    client: Client,
    cache: Arc<Cache>,
    loads: AtomicU64,
}

struct User {
    id: u64,
}

impl Shop {
    #[cached(cache = self.cache, key = "{{{self.name}}}:price:{id}", ttl = "2h", tags = ["shop:{self.name}", "all"])]
    async fn price(&self, id: u64) -> Result<Option<u64>> {
        self.loads.fetch_add(1, SeqCst);
        match id {
            0 => return Ok(None),
            13 => bail!("unlucky"),
            _ => {}
        }
        Ok(Some(format!("{id}0").parse()?))
    }

    #[locked(client = self.client, name = "{{stock}}:{id}", ttl = HOUR, fence = fence)]
    async fn sell(&self, id: u64) -> Result<u64> {
        let record = self.client.get("{stock}").await?;
        let sold = record.map_or(0, |record| record.value.len()) + 1;
        self.client.put("{stock}", vec![0; sold]).fence(fence).await?;
        Ok(id + sold as u64)
    }
}

#[cached(cache = cache, key = "greeting:{user.id}:{first}")]
async fn greeting(cache: &Cache, user: User, mut first: String) -> Result<String> {
    first.push('!');
    Ok(format!("{first} {}", user.id))
}

#[locked(client = client, name = "job", wait = "0s")]
async fn job(client: &Client) -> ringkeep_client::Result<()> {
    Ok(())
}

#[tokio::test]
async fn the_attributes_cache_by_their_key_and_exclude_by_their_name() -> Result<()> {
    let (cluster, client) = start().await;
    let cache = cache_of(&cluster).await;
    let shop = Arc::new(Shop {
        name: "s",
        client: client.clone(),
        cache: cache.clone().into(),
        loads: 0.into(),
    });
    for _ in 0..2 {
        assert_eq!((shop.price(7).await?, shop.price(0).await?), (Some(70), None));
        assert_eq!(shop.price(13).await.unwrap_err().to_string(), "unlucky");
    }
    assert_eq!(shop.loads.load(SeqCst), 4);
    assert!(client.with_namespace("cache").ttl("{s}:price:7").await? > Some(HOUR));
    cache.invalidate_tag("shop:s").await?;
    assert_eq!(cache.get::<u64>("{s}:price:7").await?, None);
    assert_eq!(greeting(&cache, User { id: 1 }, "hi".into()).await?, "hi! 1");
    assert_eq!(cache.get("greeting:1:hi").await?, Some("hi! 1".to_owned()));

    let sell = |shop: Arc<Shop>| tokio::spawn(async move { shop.sell(0).await.unwrap() });
    let mut sold = try_join_all((0..10).map(|_| sell(shop.clone()))).await?;
    sold.sort_unstable();
    assert_eq!(sold, Vec::from_iter(1..=10));
    job(&client).await?;
    let _held = client.lock("job").ttl(HOUR).await?;
    assert_eq!(code(job(&client).await), Some(ErrorCode::NotAcquired));
    Ok(())
}

#[cached(cache = cache, key = "ratios:{divisor}")]
async fn ratios(cache: &Cache, divisor: u8) -> Result<Vec<Option<f64>>> {
    Ok(vec![Some(1.0 / f64::from(divisor))])
}

#[cached(cache = cache, key = "{{{team}}}:{number}:{name}")]
async fn member(
    cache: &Cache,
    team: &str,
    number: u8,
    name: String,
) -> Result<(String, u8, String)> {
    Ok((team.into(), number, name))
}

#[cached(cache = cache, key = "{host}:{port}")]
async fn address(cache: &Cache, host: &str, port: u16) -> Result<u16> {
    Ok(port)
}

#[tokio::test]
async fn a_cached_function_returns_what_its_body_would_for_the_same_arguments() -> Result<()> {
    let (cluster, _) = start().await;
    let cache = cache_of(&cluster).await;
    for _ in 0..2 {
        assert_eq!(ratios(&cache, 0).await?, [Some(f64::INFINITY)]);
        for (team, number, name) in [("a}:1:b", 2, "c"), ("a", 1, "b}:2:c")] {
            assert_eq!(
                member(&cache, team, number, name.into()).await?,
                (team.into(), number, name.into())
            );
        }
    }
    // Keys that can be read in only one way keep their names, and are cached.
    address(&cache, "::1", 80).await?;
    assert_eq!(cache.get("::1:80").await?, Some(80));
    assert_eq!(cache.get("{a}:1:b}:2:c").await?, Some(("a".to_owned(), 1, "b}:2:c".to_owned())));
    Ok(())
}
