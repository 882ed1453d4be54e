//! The follower's speed and memory. `tests/faults integrations` runs this.

use std::time::{Duration, Instant};

use super::{Product, Rig};
use crate::harness::MIB;

const ROWS: usize = 1_000_000;
const PACED_ROWS: usize = 10_000;
const WRITERS: usize = 8;

on_each_product!(it_keeps_up);
async fn it_keeps_up(product: Product) {
    let digits = Vec::from_iter((0..1_000).map(|n| format!("({n})"))).join(", ");
    let schema = format!(
        "CREATE TABLE items (id INT PRIMARY KEY, price INT, name VARCHAR(40)); CREATE TABLE digits (n INT); INSERT INTO digits VALUES {digits}; \
         INSERT INTO items SELECT a.n * 1000 + b.n, 0, 'a product of ordinary name' FROM digits a, digits b ORDER BY 1"
    );
    let mut rig =
        Rig::new(product, &schema, "[[rule]]\ntable = 'items'\nkeys = ['item:{id}']").await;
    let (follower, puts) = (rig.follow().await, rig.cluster.bench_puts());

    let p99 = latency(&rig).await;

    // Every tenth key is cached.
    for first in (0..ROWS).step_by(50_000) {
        rig.cached
            .put_many((first..first + 50_000).step_by(10).map(|id| (format!("item:{id}"), "")))
            .await
            .unwrap();
    }
    rig.sql.run("UPDATE items SET price = price + 1").await;
    let committed = Instant::now();
    rig.catch_up().await;
    let (took, peak) =
        (committed.elapsed().as_secs_f64(), follower.peak_resident_bytes().unwrap() / MIB);
    let ratio = took / (ROWS as f64 / puts);
    println!(
        "{product:?}: a million rows followed in {took:.1} s, {ratio:.2} times a million puts at {puts:.0} a second, in {peak} MiB"
    );
    assert!(rig.cached.scan("item:").items().into_vec().await.unwrap().is_empty());
    assert!(p99 < Duration::from_millis(50) && ratio < 2.0 && peak < 200);
}

/// Each row is a commit of its own, one a millisecond. The time runs from before the statement is
/// sent until a watch has seen its key go, so it overstates.
async fn latency(rig: &Rig) -> Duration {
    rig.cached.put_many((0..PACED_ROWS).map(|id| (format!("item:{id}"), ""))).await.unwrap();
    let (mut watch, mut writers) = (rig.cached.watch_prefix("item:").await.unwrap(), Vec::new());
    let start = Instant::now() + Duration::from_millis(500);
    for first in 0..WRITERS {
        let mut sql = rig.database.connect().await;
        writers.push(tokio::spawn(async move {
            let mut sent = Vec::new();
            for id in (first..PACED_ROWS).step_by(WRITERS) {
                tokio::time::sleep_until((start + Duration::from_millis(id as u64)).into()).await;
                sent.push((format!("item:{id}"), Instant::now()));
                sql.run(&format!("UPDATE items SET price = 1 WHERE id = {id}")).await;
            }
            sent
        }));
    }
    let mut seen = std::collections::HashMap::new();
    while seen.len() < PACED_ROWS {
        seen.insert(watch.next().await.unwrap().key, Instant::now());
    }
    let (rate, mut spans) = (PACED_ROWS as f64 / start.elapsed().as_secs_f64(), Vec::new());
    for writer in writers {
        spans.extend(
            writer.await.unwrap().into_iter().map(|(key, sent)| seen[key.as_bytes()] - sent),
        );
    }
    spans.sort();
    let [p50, p99] = [50, 99].map(|percent| spans[PACED_ROWS * percent / 100]);
    println!("{:?}: at {rate:.0} rows a second, p50 {p50:.1?} and p99 {p99:.1?}", rig.product);
    assert!(rate > 950.0);
    p99
}
