//! A caller that gives up must cost no other caller its reply or its connection.

use std::time::Duration;

use futures_util::future::join_all;
use ringkeep_proto::v1::{self, kv_client::KvClient, watches_client::WatchesClient};
use ringkeep_storage::EngineKind::Fjall;
use rustix::process::Signal;
use tokio::time::timeout;

use crate::harness::{Cluster, Link, Source, Spec, run, until};

const KEYS: usize = 2_000;

#[test]
fn each_read_gets_its_own_value_when_half_are_cancelled() {
    run(async {
        let cluster = Cluster::start(Spec::small(Fjall)).await;
        let client = cluster.client().await;
        let pair = |n: usize| (format!("key {n}"), format!("value {n}"));
        client.put_many((0..KEYS).map(pair)).await.unwrap();
        let read = |n: usize| {
            let client = client.clone();
            (n, tokio::spawn(async move { client.get(pair(n).0).await }))
        };
        let network = &cluster.network;
        let held = || (0..3).map(|node| network.held_replies(Source::Clients, node)).sum::<u64>();

        let mut rng = fastrand::Rng::with_seed(1);
        // The longest delay makes the client give up on nodes and ask again elsewhere.
        for delay_ms in [0, 1, 10, 100, 1_500] {
            let held_before = held();
            cluster.set_client_links(Link::RepliesHeld);
            let mut reads: Vec<_> = (0..KEYS / 2).map(read).collect();
            until("a reply to be held", async || held() > held_before).await;

            rng.shuffle(&mut reads);
            for (_, task) in reads.split_off(KEYS / 4) {
                task.abort();
                assert!(task.await.is_err_and(|e| e.is_cancelled()), "a reply was not delayed");
            }
            // These take the cancelled ones' places while their replies are still to come.
            reads.extend((KEYS / 2..KEYS).map(read));
            tokio::time::sleep(Duration::from_millis(delay_ms)).await;
            network.heal();
            for (n, task) in reads {
                assert_eq!(task.await.unwrap().unwrap().unwrap().value, pair(n).1);
            }
        }
    });
}

#[test]
fn a_stream_outlives_the_calls_that_time_out_while_its_node_is_paused() {
    run(async {
        let cluster = Cluster::start(Spec::single(Fjall)).await;
        let (node, channel) = (&cluster.nodes[0], cluster.nodes[0].channel());
        let filter = Some(v1::Filter { prefix: true, ..Default::default() });
        let request = v1::WatchRequest { filter, ..Default::default() };
        let watch = WatchesClient::new(channel.clone()).watch(request).await;
        let mut watch = watch.unwrap().into_inner();

        node.signal(Signal::STOP);
        let mut timed_out = 0;
        for _ in 0..10 {
            let call = async |_| {
                let mut kv = KvClient::new(channel.clone());
                timeout(Duration::from_millis(100), kv.get(v1::GetRequest::default())).await
            };
            let results = join_all((0..500).map(call)).await;
            timed_out += results.iter().filter(|result| result.is_err()).count();
        }
        node.signal(Signal::CONT);
        // A signal takes a moment, so the first calls may be answered.
        assert!(timed_out >= 500, "only {timed_out} calls timed out");

        cluster.client().await.put("key", "value").await.unwrap();
        while watch.message().await.unwrap().unwrap().changes.is_empty() {}
    });
}
