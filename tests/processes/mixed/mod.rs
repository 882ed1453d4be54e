//! Concurrent clients under every kind of fault, with a checked history.
//!
//! A run is a series of epochs on one cluster. Each deals every fault once, in a seeded order, and
//! has a namespace and a history of its own. A seed repeats the faults and operations, not their timing.

mod callers;
mod fault;
mod redis;

use std::collections::BTreeMap;
use std::ops::Range;
use std::time::{Duration, Instant};

use ringkeep_storage::EngineKind::{self, Fjall, Sled};

use self::callers::Callers;
use self::fault::Fault;
use self::redis::RedisClients;
use crate::harness::{Cluster, Spec, run_side_by_side, settings};

on_each_engine!(one_epoch);
async fn one_epoch(engine: EngineKind) {
    suffer(engine, 1, Duration::ZERO, 100..1_200).await;
}

#[test]
#[ignore = "takes minutes; run `tests/faults mixed`"]
fn for_a_long_time() {
    let (seed, duration) = (settings::seed(), settings::duration(Duration::from_secs(20 * 60)));
    run_side_by_side(settings::engines(&[Fjall, Sled]), async |engine| {
        suffer(engine, seed, duration, 100..4_000).await;
    });
}

/// Runs whole epochs, at least one, until `duration` has passed. Each fault lasts `hold_ms`.
async fn suffer(engine: EngineKind, seed: u64, duration: Duration, hold_ms: Range<u64>) {
    println!("{engine}: mixed faults with FAULTS_SEED={seed}");
    let mut cluster = Cluster::unstarted(Spec { shards: 8, ..Spec::small(engine) }).await;
    // A node has other threads on a large machine than on a small one. Both get their faults.
    for (node, cores) in cluster.nodes.iter_mut().zip(["8", "2", "2"]) {
        node.flags.extend(["--cores".into(), cores.into()]);
    }
    cluster.init().await;
    let (began, mut rng) = (Instant::now(), fastrand::Rng::with_seed(seed));
    let (mut dealt, mut acknowledged) = (BTreeMap::<Fault, u32>::new(), 0);
    for epoch in 1.. {
        let callers = Callers::start(&cluster, &format!("epoch-{epoch}"), rng.u64(..)).await;
        let redis = RedisClients::start(&cluster, epoch, rng.u64(..));
        let mut faults = Fault::ALL;
        rng.shuffle(&mut faults);
        for fault in faults {
            // Not a full recovery: the next fault may meet elections and snapshots under way.
            callers.advance(rng.u64(20..400)).await;
            let hold = Duration::from_millis(rng.u64(hold_ms.clone()));
            fault.inflict(&mut cluster, hold, rng.fork()).await;
            *dealt.entry(fault).or_default() += 1;
        }
        let (history, unknown) = callers.stop().await;
        let verdict = redis.stop().await.and_then(|units| history.check().map(|()| units));
        let units = verdict.unwrap_or_else(|violation| {
            panic!("{engine}, seed {seed}, epoch {epoch} with {faults:?}: {violation}")
        });
        cluster.assert_identical().await;
        acknowledged += history.acknowledged();
        println!(
            "{engine}: {:>5.0?}, epoch {epoch}: {} acknowledged, {unknown} unknown, {units} through \
             the Redis port, no violation",
            began.elapsed(),
            history.acknowledged()
        );
        if began.elapsed() >= duration {
            break;
        }
    }
    let logged = |text| cluster.nodes.iter().map(|n| n.log().matches(text).count()).sum::<usize>();
    println!(
        "{engine}: {acknowledged} acknowledged operations in {:.0?}, no violation; {} terms, {} \
         snapshots installed, {} reports of damage\n{engine}: faults: {dealt:?}",
        began.elapsed(),
        cluster.sum_of_terms().await,
        logged("installed a snapshot"),
        logged("stored data is damaged")
    );
}
