//! Damage is reported and never served, and `cluster verify` finds what checksums cannot.

use bytes::Bytes;
use futures_util::stream;
use ringkeep_proto::slot::shard_of;
use ringkeep_proto::v1::{self, kv_client::KvClient};
use ringkeep_storage::{DataDir, EngineKind, Generation};

use crate::harness::files::{self, Harm};
use crate::harness::{Cluster, Exit, Ledger, MIB, Spec, until, until_some};

const VICTIM: usize = 0;

on_each_engine!(damaged_files_are_refused_or_harmless);
async fn damaged_files_are_refused_or_harmless(engine: EngineKind) {
    let (mut cluster, ledger) = stopped_with_data(engine, &["--self-repair=false"]).await;
    let copies: Vec<_> = (0..3).map(|node| cluster.scratch(&format!("copy-{node}"))).collect();
    cluster.nodes.iter().zip(&copies).for_each(|(node, copy)| files::copy(&node.dir, copy));

    let (mut rng, mut refusals) = (fastrand::Rng::with_seed(1), 0);
    for part in ["log", "engine"] {
        for harm in [Harm::FlipByte, Harm::Truncate].repeat(2) {
            println!("{}", files::damage(&cluster.nodes[VICTIM].dir.join(part), harm, &mut rng));
            let exit = match cluster.nodes[VICTIM].try_start() {
                Err(exit) => Some(exit),
                Ok(()) => rejoin(&mut cluster, &ledger).await,
            };
            refusals += exit.inspect(Exit::assert_damaged).iter().count();
            // All that ran go back together: one alone would forget what it had promised.
            let ran: Vec<_> =
                (0..3).filter(|&n| n == VICTIM || cluster.nodes[n].is_started()).collect();
            cluster.kill_all();
            ran.into_iter().for_each(|node| files::copy(&copies[node], &cluster.nodes[node].dir));
        }
    }
    assert!(refusals > 0, "no damage was noticed");
}

/// Runs the cluster until the victim has shown that all it holds is right, or has stopped.
async fn rejoin(cluster: &mut Cluster, ledger: &Ledger) -> Option<Exit> {
    cluster.start_stopped();
    let expected = ledger.acknowledged();
    let exit = until_some("the damaged node to serve everything or stop", async || {
        if let Some(exit) = cluster.nodes[VICTIM].try_exit() {
            return Some(Some(exit));
        }
        if count_local_reads(cluster, &expected).await? < expected.len() {
            return None;
        }
        let verified = cluster.command(&["cluster", "verify"]);
        assert_ne!(verified.code, Some(1), "{verified:?}");
        (verified.code == Some(0)).then_some(None)
    })
    .await;
    ledger.check(&cluster.client().await).await;
    exit.or_else(|| cluster.nodes[VICTIM].stop())
}

/// Reads from the victim's own replicas, which may lag but not err. Returns how many keys it has.
async fn count_local_reads(cluster: &Cluster, expected: &[(String, Bytes)]) -> Option<usize> {
    let calls = (0..).zip(expected).map(|(id, (key, _))| {
        let (shard, key) =
            (shard_of(key.as_bytes(), cluster.map.shard_count()), key.clone().into());
        let consistency = v1::Consistency::Local.into();
        let get = v1::GetRequest { key, consistency, ..Default::default() };
        v1::Call { id, shard, write_id: None, operation: Some(get.into()) }
    });
    let (cluster_id, node_id) = (cluster.map.cluster_id, cluster.node_id(VICTIM));
    let batch = v1::CallBatch { cluster_id, node_id, calls: calls.collect() };
    let mut kv = KvClient::new(cluster.nodes[VICTIM].channel());
    let mut replies = kv.stream(stream::iter([batch])).await.ok()?.into_inner();
    let mut found = 0;
    while let Some(batch) = replies.message().await.ok()? {
        for reply in batch.replies {
            if let Ok(v1::GetResponse { record: Some(record) }) = reply.outcome?.try_into() {
                let (key, value) = &expected[reply.id as usize];
                assert!(record.value == value, "a damaged {key} was served");
                found += 1;
            }
        }
    }
    Some(found)
}

on_each_engine!(verify_names_the_replica_that_differs);
async fn verify_names_the_replica_that_differs(engine: EngineKind) {
    let (mut cluster, ledger) = stopped_with_data(engine, &["--scrub=false"]).await;
    let key = ledger.acknowledged().swap_remove(0).0;
    forge_value(&cluster, engine, &key);
    cluster.start_stopped();
    let shard = shard_of(key.as_bytes(), cluster.map.shard_count());
    let culprit = (u64::from(shard), cluster.nodes[VICTIM].address.clone());
    let named = until_some("`cluster verify` to compare every replica", async || {
        let verified = cluster.verify().await;
        assert_eq!(verified.code, Some(1), "{verified:?}");
        let (report, mut named) = (verified.json(), Vec::new());
        for group in report["groups"].as_array().unwrap() {
            for replica in group["replicas"].as_array().unwrap() {
                replica["hash"].as_str()?;
                if !replica["problem"].is_null() {
                    let address = replica["address"].as_str().unwrap().to_owned();
                    named.push((group["group"].as_u64().unwrap(), address));
                }
            }
        }
        Some(named)
    })
    .await;
    assert_eq!(named, [culprit]);
}

/// Changes a value in the first node's engine, with checksums that hold.
pub fn forge_value(cluster: &Cluster, engine: EngineKind, key: &str) {
    // The edit is made in a copy, whose locks this process may then keep for as long as it likes.
    let edited = cluster.scratch("edited");
    files::copy(&cluster.nodes[VICTIM].dir, &edited);
    let dir = DataDir::open(&edited, engine, 8 * MIB, 8 * MIB).unwrap();
    let (stored_key, value) = (dir.engine.range(&[0], Generation::END_KEY).map(Result::unwrap))
        .find(|(stored, _)| stored.ends_with(key.as_bytes()))
        .expect("a checkpoint holds the first key");
    let mut value = value.to_vec();
    *value.last_mut().unwrap() ^= 1;
    dir.engine.write(&[(stored_key, Some(value.into()))]).unwrap();
    dir.engine.sync().unwrap();
    drop(dir);
    files::copy(&edited, &cluster.nodes[VICTIM].dir);
}

/// A killed cluster whose first keys the victim has only in its engine, and its last in its log.
pub async fn stopped_with_data(
    engine: EngineKind,
    flags: &'static [&'static str],
) -> (Cluster, Ledger) {
    let mut cluster = Cluster::start(Spec { flags, ..Spec::small(engine) }).await;
    let (client, mut ledger) = (cluster.client().await, Ledger::default());
    ledger.write(&client, 100, 100).await;
    cluster.converge().await;
    let purges = cluster.nodes[VICTIM].counter("log_purges").await;
    until("the log to be purged", async || {
        ledger.write(&client, 64, 4 << 10).await;
        cluster.nodes[VICTIM].counter("log_purges").await >= purges + 3
    })
    .await;
    ledger.write(&client, 100, 100).await;
    cluster.converge().await;
    cluster.kill_all();
    (cluster, ledger)
}
