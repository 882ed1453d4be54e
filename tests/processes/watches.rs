//! `ringkeep watch` while the leader that serves it is lost.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use futures_util::future::try_join_all;
use ringkeep_storage::EngineKind::Fjall;
use serde_json::Value;

use crate::harness::{Cluster, Spec, run};

/// The changes that the watch must print of each shard, in each stage.
const CHANGES: usize = 20;

#[test]
fn a_watch_has_no_gap_and_no_repeat_when_a_leader_is_cut_off_or_killed() {
    run(async {
        let mut cluster = Cluster::start(Spec::small(Fjall)).await;
        let (client, keys) = (cluster.client().await, cluster.key_per_shard("n/"));
        let mut watch = cluster.spawn(&["watch", "n/", "--json", "--timeout", "2m"]);
        assert!(watch.line().await.contains("watching"));

        // Each shard counts by itself, so a gap or a repeat shows in the values.
        let stop = Arc::new(AtomicBool::new(false));
        let writers = keys.iter().cloned().map(|key| {
            let (client, stop) = (client.clone(), stop.clone());
            tokio::spawn(async move {
                while !stop.load(Relaxed) {
                    client.increment(key.clone(), 1).await.unwrap();
                    tokio::time::sleep(Duration::from_millis(2)).await;
                }
            })
        });
        let writers: Vec<_> = writers.collect();
        let mut seen = vec![0; keys.len()];
        let mut follow = async |more: usize| {
            let mut goals = Vec::new();
            for key in &keys {
                let count = client.get(key.clone()).await.unwrap();
                let count =
                    count.map(|count| str::from_utf8(&count.value).unwrap().parse().unwrap());
                goals.push(count.unwrap_or(0) + more);
            }
            while seen.iter().zip(&goals).any(|(seen, goal)| seen < goal) {
                let change: Value = serde_json::from_str(&watch.line().await).unwrap();
                let shard = keys.iter().position(|key| change["key"] == **key);
                let seen = &mut seen[shard.unwrap_or_else(|| panic!("{change}"))];
                *seen += 1;
                assert_eq!(change["value"], seen.to_string(), "{change}");
            }
        };
        follow(CHANGES).await;

        let leader = cluster.leaders().await[&0].0;
        cluster.isolate(leader);
        follow(CHANGES).await;
        cluster.network.heal();
        cluster.converge().await;

        let leader = cluster.leaders().await[&0].0;
        cluster.nodes[leader].kill();
        follow(CHANGES).await;

        stop.store(true, Relaxed);
        try_join_all(writers).await.unwrap();
        follow(0).await;
    });
}
