//! A client that floods a node, or stops reading, is slowed or told "busy". It costs the node
//! bounded memory, and other clients are served.

use std::ops::Range;
use std::time::Duration;

use futures_util::stream;
use ringkeep_proto::v1::{self, ErrorCode, kv_client::KvClient};
use ringkeep_storage::EngineKind::Fjall;
use tokio::sync::mpsc;
use tokio::time::timeout;
use tonic::Streaming;

use crate::harness::{Cluster, Link, MIB, PATIENCE, Spec, noise, run, until};

/// Each test offers, or asks for, at least twice this much.
const MAX_RESIDENT_BYTES: u64 = 256 * MIB;
/// A stream that takes nothing for this long is pushing back.
const STALL: Duration = Duration::from_secs(1);

/// A batching stream to shard 0's leader, without the client library's good manners.
struct RawStream {
    node: usize,
    batches: mpsc::Sender<v1::CallBatch>,
    replies: Streaming<v1::ReplyBatch>,
    header: v1::CallBatch,
    sent_calls: u64,
}

impl RawStream {
    async fn open(cluster: &mut Cluster) -> Self {
        let node = cluster.leaders().await[&0].0;
        let (batches, mut queued) = mpsc::channel(1);
        let mut kv = KvClient::new(cluster.nodes[node].channel());
        let opened = kv.stream(stream::poll_fn(move |context| queued.poll_recv(context))).await;
        let (cluster_id, node_id) = (cluster.map.cluster_id, cluster.node_id(node));
        let header = v1::CallBatch { cluster_id, node_id, calls: Vec::new() };
        Self { node, batches, replies: opened.unwrap().into_inner(), header, sent_calls: 0 }
    }

    /// Sends the calls with the next `count` ids. False if the stream has stalled.
    async fn send(&mut self, count: u64, call: impl Fn(u64) -> v1::Call) -> bool {
        let ids: Range<u64> = self.sent_calls..self.sent_calls + count;
        let calls = ids.map(|id| v1::Call { id, ..call(id) }).collect();
        let sending = self.batches.send(v1::CallBatch { calls, ..self.header.clone() });
        let sent = timeout(STALL, sending).await.map(Result::unwrap).is_ok();
        self.sent_calls += if sent { count } else { 0 };
        sent
    }

    /// Reads the one reply that each call must get, and returns their outcomes by id.
    async fn finish(mut self) -> Vec<v1::Outcome> {
        drop(self.batches);
        let mut outcomes = vec![None; self.sent_calls as usize];
        while let Some(batch) = timeout(PATIENCE, self.replies.message()).await.unwrap().unwrap() {
            for reply in batch.replies {
                assert!(outcomes[reply.id as usize].replace(reply.outcome.unwrap()).is_none());
            }
        }
        outcomes.into_iter().map(|outcome| outcome.expect("a call got no reply")).collect()
    }
}

fn get(key: &'static str) -> v1::Call {
    let get = v1::GetRequest { key: key.into(), ..Default::default() };
    v1::Call { operation: Some(get.into()), ..Default::default() }
}

fn is_busy(outcome: &v1::Outcome) -> bool {
    outcome.error().is_some_and(|error| error.code() == ErrorCode::Busy)
}

fn assert_bounded(cluster: &Cluster, node: usize) {
    let peak = cluster.nodes[node].peak_resident_bytes();
    assert!(peak < MAX_RESIDENT_BYTES, "the node grew to {} MiB", peak / MIB);
}

#[test]
fn a_client_that_stops_reading_is_pushed_back() {
    run(async {
        let spec = Spec { engines: vec![Fjall], shards: 1, replicas: 1, ..Spec::small(Fjall) };
        let mut cluster = Cluster::start(spec).await;
        let client = cluster.client().await;
        for (key, value) in [("small", noise(1, 100)), ("large", noise(2, 64 << 10))] {
            client.put(key, value.clone()).await.unwrap();
            let mut deaf = RawStream::open(&mut cluster).await;
            while deaf.send(1_000, |_| get(key)).await {
                assert!(deaf.sent_calls < 5_000_000, "the node never stopped reading");
                assert_bounded(&cluster, 0);
            }
            assert_eq!(client.get(key).await.unwrap().unwrap().value, value);
            client.put("other", "value").await.unwrap();
            assert_bounded(&cluster, 0);

            for outcome in deaf.finish().await {
                match v1::GetResponse::try_from(outcome) {
                    Ok(got) => assert!(got.record.unwrap().value == value),
                    Err(e) => assert!(matches!(e.code(), ErrorCode::Busy | ErrorCode::NotLeader)),
                }
            }
            assert_bounded(&cluster, 0);
        }
    });
}

#[test]
fn a_flood_of_writes_is_told_busy() {
    run(async {
        let mut cluster = Cluster::start(Spec { shards: 1, ..Spec::small(Fjall) }).await;
        let (client, value) = (cluster.client().await, noise(1, 256 << 10));
        let mut round = 0;
        // A round whose leader is deposed early may see other refusals only.
        until("a write to be refused as busy", async || {
            round += 1;
            let mut flood = RawStream::open(&mut cluster).await;
            let leader = flood.node;
            // The leader cannot commit as fast as it is offered writes.
            for follower in cluster.others(leader) {
                cluster.set_inbound(follower, Link::Slow { bytes_per_s: MIB });
            }
            let expires_at_us = cluster.nodes[leader].status().await.cluster_time_us + 50_000_000;
            let key = |id: u64| format!("{round}/{id}");
            let put = |id: u64| {
                let (key, value) = (key(id).into(), value.clone());
                let put = v1::PutRequest { key, value, ..Default::default() };
                let (client, sequence) = (round, id + 1);
                let id = v1::WriteId { client, sequence, floor: 1, expires_at_us, predecessor: 0 };
                v1::Call { write_id: Some(id), operation: Some(put.into()), ..Default::default() }
            };
            let calls = 2 * MAX_RESIDENT_BYTES / value.len() as u64;
            while flood.sent_calls < calls && flood.send(4, put).await {}
            cluster.network.heal();
            let outcomes = flood.finish().await;
            assert_bounded(&cluster, leader);

            for (id, outcome) in (0..).zip(&outcomes) {
                if outcome.error().is_none_or(|error| !error.code().is_ambiguous()) {
                    let stored = client.get(key(id)).omit_value().await.unwrap();
                    assert_eq!(stored.is_some(), outcome.error().is_none(), "{outcome:?}");
                }
            }
            outcomes.iter().any(is_busy)
        })
        .await;
        client.put("after", "the flood").await.unwrap();
        cluster.assert_identical().await;
    });
}
