//! Many callers miss one key at once. However many processes run this, in any language, one loads.

use std::env;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use ringkeep_client::Client;
use serde::{Deserialize, Serialize};
use tokio::task::JoinSet;

#[derive(Serialize, Deserialize)]
struct Report {
    by: String,
}

#[tokio::main]
async fn main() -> Result<()> {
    let arguments: Vec<_> = env::args().skip(1).collect();
    let [key, callers, millis] = &arguments[..] else {
        bail!("usage: stampede KEY CALLERS MS_PER_LOAD")
    };
    let effort = Duration::from_millis(millis.parse().context("MS_PER_LOAD must be a number")?);
    let endpoints = env::var("RINGKEEP_ENDPOINTS").unwrap_or("127.0.0.1:7400".into());
    let (cache, mut readers) =
        (Client::connect(endpoints.split(',')).await?.cache(), JoinSet::new());

    for _ in 0..callers.parse::<u32>().context("CALLERS must be a number")? {
        let (cache, key) = (cache.clone(), key.clone());
        let load = async move || {
            println!("loading");
            tokio::time::sleep(effort).await;
            anyhow::Ok(Report { by: "rust".into() })
        };
        readers.spawn(async move { cache.get_or_compute(key, load).await });
    }
    for report in readers.join_all().await {
        println!("loaded by {}", report.map_err(|error| error.merge())?.by);
    }
    Ok(())
}
