//! A job that runs once a second, however many instances there are. Start several, and kill the
//! one that prints: another takes over, and makes up the ticks that were missed.

use std::convert::Infallible;
use std::env;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use anyhow::Result;
use ringkeep_client::{Client, Fence, Increment, Put};
use tokio::time::sleep;

// The {hash tag} puts the lock and the keys on one shard, so a fenced write is one log entry.
const LOCK: &str = "{report}";
const NEXT_TICK: &str = "{report}:next-tick";
const RUNS: &str = "{report}:runs";
/// How long the others wait for an instance that has died.
const TTL: Duration = Duration::from_secs(3);

#[tokio::main]
async fn main() -> Result<()> {
    let endpoints = env::var("RINGKEEP_ENDPOINTS").unwrap_or("127.0.0.1:7400".into());
    let client = Client::connect(endpoints.split(',')).await?;
    loop {
        let Err(error) = take_a_turn(&client).await;
        eprintln!("standing by: {error}");
        sleep(Duration::from_secs(1)).await;
    }
}

/// Waits for the lock, and keeps the schedule until the lock is lost or a call fails.
async fn take_a_turn(client: &Client) -> Result<Infallible> {
    client.lock(LOCK).ttl(TTL).run(|fence| keep_schedule(client, fence)).await?
}

async fn keep_schedule(client: &Client, fence: Fence) -> Result<Infallible> {
    // A tick is a second of Unix time. Earlier holders are fenced off, so this read stays true.
    let mut tick = match client.get(NEXT_TICK).await? {
        Some(record) => str::from_utf8(&record.value)?.parse()?,
        None => SystemTime::now().duration_since(UNIX_EPOCH)?.as_secs(),
    };
    loop {
        let due = UNIX_EPOCH + Duration::from_secs(tick);
        sleep(due.duration_since(SystemTime::now()).unwrap_or_default()).await;

        // The job's effect and the step to the next tick are one write: no crash can part them.
        // It has no guards, so anything but an error means that it was applied.
        let _ = client
            .txn()
            .fence(&fence)
            .then(Increment::new(RUNS, 1))
            .then(Put::new(NEXT_TICK, (tick + 1).to_string()))
            .await?;
        println!("ran tick {tick}");
        tick += 1;
    }
}
