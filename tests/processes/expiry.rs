//! Many keys expire in one second: none is seen late, other traffic flows, and the space returns.

use std::time::{Duration, Instant};

use futures_util::{StreamExt, stream};
use ringkeep_client::Client;
use ringkeep_storage::EngineKind::{self, Fjall};

use crate::harness::{Cluster, Counters, MIB, Route, Spec, Tally, noise, run, settings, until};

const CALLS_IN_FLIGHT: usize = 1_024;
/// Deadlines are aimed at this much of the second. The rest is for the puts' own latency.
const SPREAD: Duration = Duration::from_millis(500);
const SAMPLED_KEYS: usize = 1_000;

struct Scale {
    keys: usize,
    /// From the first put to the first deadline.
    lead: Duration,
    /// What cluster time may lose against our clock, as when a leader changes.
    clock_margin: Duration,
}

struct Figures {
    /// Every deadline lay within this span.
    window: Duration,
    elections: u64,
    traffic: Tally,
}

#[test]
fn many_keys_expire_at_once() {
    let (lead, clock_margin) = (Duration::from_secs(1), Duration::from_secs(1));
    run(async {
        expire(Fjall, Scale { keys: 20_000, lead, clock_margin }).await;
    });
}

#[test]
#[ignore = "measures time; run `tests/faults scenarios`"]
fn at_full_size() {
    for engine in settings::engines(&[Fjall]) {
        run(async {
            let lead = settings::duration(Duration::from_secs(45));
            let scale = Scale { keys: 500_000, lead, clock_margin: Duration::from_millis(50) };
            let Figures { window, elections, traffic } = expire(engine, scale).await;
            assert!(
                window <= Duration::from_secs(1),
                "loading was too slow; give a longer DURATION"
            );
            assert_eq!(elections, 0, "there were elections");
            assert!(traffic.longest_pause < Duration::from_secs(1), "other traffic stalled");
        });
    }
}

async fn expire(engine: EngineKind, Scale { keys, lead, clock_margin }: Scale) -> Figures {
    let mut cluster = Cluster::start(Spec::standard(engine)).await;
    cluster.settle_leaders().await;
    let (client, terms) = (cluster.client().await, cluster.sum_of_terms().await);
    let first_deadline = Instant::now() + lead;
    let last_deadline = load(&client, keys, first_deadline).await;
    let bytes_before = stored(&cluster).await.1;

    let counters = cluster.key_per_shard("counter/");
    let kept_keys = 3 * counters.len() as u64;
    let traffic = Counters::start(Route::Library(cluster.client().await), counters).await;
    tokio::time::sleep_until((last_deadline + clock_margin).into()).await;
    let sample = (0..keys).step_by(keys / SAMPLED_KEYS).map(key);
    assert!(client.get_many(sample).await.unwrap().iter().all(Option::is_none), "a get saw one");
    let seen = client.scan("brief/").omit_values().items().into_vec().await.unwrap();
    assert_eq!(seen.len(), 0, "a scan saw expired keys");

    until("the sweep to end on every replica", async || stored(&cluster).await.0 == kept_keys)
        .await;
    let (swept_after, bytes_after) = (last_deadline.elapsed(), stored(&cluster).await.1);
    assert!(bytes_after < kept_keys * 100, "{bytes_after} bytes are still counted");
    let (traffic, elections) = (traffic.stop().await, cluster.sum_of_terms().await - terms);
    cluster.assert_identical().await;

    let window = last_deadline - first_deadline;
    println!(
        "{engine}: {keys} keys expired within {window:.2?} and were swept {swept_after:.1?} later \
         ({} MiB to {bytes_after} bytes on all replicas); {elections} elections; {} other writes, \
         longest pause {:.0?}",
        bytes_before / MIB,
        traffic.increments,
        traffic.longest_pause
    );
    Figures { window, elections, traffic }
}

fn key(number: usize) -> String {
    format!("brief/{number}")
}

/// Writes keys that expire from `first_deadline` on, and returns when the last has surely done so.
async fn load(client: &Client, keys: usize, first_deadline: Instant) -> Instant {
    let value = noise(0, 100);
    let put = async |number: usize| {
        let deadline = first_deadline + SPREAD.mul_f64(1.0 - number as f64 / keys as f64);
        let ttl = deadline.saturating_duration_since(Instant::now()) + Duration::from_millis(1);
        client.put(key(number), value.clone()).ttl(ttl).await.unwrap();
        Instant::now() + ttl
    };
    let deadlines = stream::iter(0..keys).map(put).buffer_unordered(CALLS_IN_FLIGHT);
    deadlines.fold(first_deadline, async |last, deadline| last.max(deadline)).await
}

/// The keys and bytes on all shards' replicas together.
async fn stored(cluster: &Cluster) -> (u64, u64) {
    let replicas = cluster.replicas().await.into_iter().map(|(_, replica)| replica);
    let of_shards = replicas.filter(|replica| replica.group < cluster.map.shard_count());
    of_shards.fold((0, 0), |(keys, bytes), replica| (keys + replica.keys, bytes + replica.bytes))
}
