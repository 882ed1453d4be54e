//! Random writes beside cached readers, while the follower, a node and the database are killed.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use ringkeep_client::Cache;
use rustix::process::Signal;
use tokio::task::JoinSet;

use super::database::Sql;
use super::{Product, Rig, says};
use crate::harness::until;

/// Rows below this are written, and as many above it are left alone.
const WRITTEN: u32 = 200;

async fn price(sql: &mut Sql, id: u32) -> Result<Option<String>, String> {
    sql.try_ask(&format!("SELECT price FROM items WHERE id = {id}")).await
}

fn write(rng: &mut fastrand::Rng) -> Vec<String> {
    let [id, other] = [(); 2].map(|()| rng.u32(..WRITTEN));
    let update = format!("UPDATE items SET price = {} WHERE id IN ({id}, {other})", rng.u16(..));
    match rng.u8(..8) {
        0 => vec![format!("DELETE FROM items WHERE id = {id}")],
        1 | 2 => vec![format!("INSERT INTO items VALUES ({id}, {other})")],
        3 => vec![format!("UPDATE items SET id = {other} WHERE id = {id}")],
        4 => vec![
            "BEGIN".into(),
            format!("DELETE FROM items WHERE id = {}", WRITTEN + id),
            "ROLLBACK".into(),
        ],
        _ => vec![update],
    }
}

/// Readers are slow between their read and their fill.
async fn work(product: Product, port: u16, cache: Option<Cache>, writes: Arc<AtomicU64>) {
    let mut rng = fastrand::Rng::new();
    loop {
        tokio::time::sleep(Duration::from_millis(20)).await;
        let Some(mut sql) = Sql::connect(product, port, "shop").await else { continue };
        while sql.try_ask("SELECT 1").await.is_ok() {
            let (id, delay) = (rng.u32(..WRITTEN), Duration::from_millis(rng.u64(..4)));
            tokio::time::sleep(delay).await;
            let Some(cache) = &cache else {
                for statement in write(&mut rng) {
                    writes.fetch_add(sql.try_ask(&statement).await.is_ok().into(), Relaxed);
                }
                continue;
            };
            let load = async { tokio::join!(price(&mut sql, id), tokio::time::sleep(delay)).0 };
            let _ = cache.get_or_load(format!("item:{id}"), || load).await;
        }
    }
}

on_each_product!(no_value_is_stale_once_the_follower_has_caught_up);
async fn no_value_is_stale_once_the_follower_has_caught_up(product: Product) {
    let rows = Vec::from_iter((0..2 * WRITTEN).map(|id| format!("({id}, 0)"))).join(", ");
    let schema = format!(
        "CREATE TABLE items (id INT PRIMARY KEY, price INT); INSERT INTO items VALUES {rows}"
    );
    let mut rig =
        Rig::new(product, &schema, "[[rule]]\ntable = 'items'\nkeys = ['item:{id}']").await;
    let mut leader = rig.follow().await;
    let forever = Duration::from_secs(3_600);
    let cache = rig.cluster.client().await.cache().with_ttl(forever).with_not_found_ttl(forever);
    let untouched = Vec::from_iter((WRITTEN..2 * WRITTEN).map(|id| format!("item:{id}"))).join(" ");
    rig.cache(&untouched).await;

    let (writes, mut compared) = (Arc::new(AtomicU64::new(0)), 0);
    for fault in ["kill the follower", "pause the follower", "kill a node", "kill the database"] {
        let mut standby = rig.spawn();
        says(&mut standby, "standing by").await;
        let worker =
            |n| work(product, rig.database.port, (n > 1).then(|| cache.clone()), writes.clone());
        let mut workers: JoinSet<_> = (0..6).map(worker).collect();
        let more_writes = async |count| {
            let goal = writes.load(Relaxed) + count;
            until("more writes", async || writes.load(Relaxed) >= goal).await;
        };
        more_writes(300).await;
        match fault {
            "kill a node" => rig.cluster.nodes[0].kill(),
            "kill the database" => rig.sql = rig.database.restart().await,
            _ => leader.signal(if fault.starts_with("kill") { Signal::KILL } else { Signal::STOP }),
        }
        // They end soon, so that later writes do not heal what the fault has left.
        more_writes(50).await;
        workers.shutdown().await;
        // A crash of the database is a gap.
        if fault != "kill the database" {
            rig.assert_cached(fault, &untouched).await;
        }
        if fault.ends_with("follower") {
            std::mem::swap(&mut leader, &mut standby);
        }
        if fault.starts_with("pause") {
            standby.signal(Signal::CONT);
            says(&mut standby, "standing by").await;
        }
        // A write whose caller was stopped may have committed since.
        rig.catch_up().await;
        for id in 0..WRITTEN {
            let cached = cache
                .get_or_load::<String, _, _>(format!("item:{id}"), || {
                    std::future::ready(Err("a miss"))
                })
                .await;
            if let Ok(cached) = cached {
                assert_eq!(
                    cached,
                    price(&mut rig.sql, id).await.unwrap(),
                    "item {id} after: {fault}"
                );
                compared += 1;
            }
        }
        rig.cluster.start_stopped();
    }
    println!("{product:?}: {writes:?} statements, and {compared} cached values equal their rows");
    assert!(compared > 50);
}
