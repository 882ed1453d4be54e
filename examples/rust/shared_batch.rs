//! A batch whose parts are shared among workers. Start several with one batch name, and kill one:
//! the others take its part over, and exit when every part is done.

use std::env;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use ringkeep_client::{Client, ErrorCode};
use tokio::time::sleep;

const PARTS: u32 = 12;
/// How long a dead worker keeps its part.
const TTL: Duration = Duration::from_secs(3);
const RETRY_PAUSE: Duration = Duration::from_millis(250);

#[tokio::main]
async fn main() -> Result<()> {
    let arguments: Vec<_> = env::args().skip(1).collect();
    let [batch, millis] = &arguments[..] else { bail!("usage: shared_batch NAME MS_PER_PART") };
    let effort = Duration::from_millis(millis.parse().context("MS_PER_PART must be a number")?);
    let endpoints = env::var("RINGKEEP_ENDPOINTS").unwrap_or("127.0.0.1:7400".into());
    let client = Client::connect(endpoints.split(',')).await?;

    let mut left: Vec<_> = (0..PARTS).collect();
    while !left.is_empty() {
        for part in std::mem::take(&mut left) {
            match try_part(&client, batch, part, effort).await {
                Ok(true) => {}
                Ok(false) => left.push(part),
                Err(error) if is_lost(error.code()) => {
                    eprintln!("part {part}: {error}");
                    left.push(part);
                }
                Err(error) => return Err(error.into()),
            }
        }
        sleep(RETRY_PAUSE).await;
    }
    Ok(())
}

/// Does the part unless another worker has it. Returns whether it is now done.
async fn try_part(
    client: &Client,
    batch: &str,
    part: u32,
    effort: Duration,
) -> ringkeep_client::Result<bool> {
    // The {hash tag} puts a part's lock and result on one shard, where fencing is quickest.
    let name = format!("{{{batch}:{part}}}");
    let result_key = format!("{name}:result");
    let Some(guard) = client.lock(name).ttl(TTL).try_acquire().await? else { return Ok(false) };

    // Read under the lock, or the last holder could finish just after this.
    if client.get(&result_key).await?.is_none() {
        println!("started part {part}");
        let result = guard.run(work(part, effort)).await?;
        // The result marks the part done. The fence refuses it if the part has passed on.
        client.put(&result_key, result).fence(&guard).await?;
        println!("finished part {part}");
    }
    guard.release().await?;
    Ok(true)
}

/// Stands for real work. It may be cut short and begun again, so it only computes.
async fn work(part: u32, effort: Duration) -> String {
    sleep(effort).await;
    (part * part).to_string()
}

fn is_lost(code: ErrorCode) -> bool {
    matches!(code, ErrorCode::LockLost | ErrorCode::StaleToken)
}
