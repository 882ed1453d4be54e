//! Losing one node of three pauses writes, and callers see nothing else of it.

use std::time::Duration;

use ringkeep_client::DEFAULT_TIMEOUT;
use ringkeep_storage::EngineKind::Fjall;
use rustix::process::Signal;
use tokio::time::sleep;

use crate::harness::{Cluster, Counters, Route, Spec, run, settings};

/// Longer than either target, so that a pause which begins late is seen too.
const OUTAGE: Duration = Duration::from_secs(4);

#[test]
#[ignore = "measures time; run `tests/faults failover`"]
fn longest_pause_in_writes() {
    let mut misses = Vec::new();
    for engine in settings::engines(&[Fjall]) {
        run(async {
            let mut cluster = Cluster::start(Spec::standard(engine)).await;
            println!("{engine}: the longest pause in writes on any shard");
            for (name, signal, target) in [
                ("kill -9", Signal::KILL, Duration::from_millis(1_500)),
                ("SIGSTOP", Signal::STOP, Duration::from_secs(3)),
            ] {
                for victim in 0..3 {
                    let (library, unary, calls) = measure(&mut cluster, victim, signal).await;
                    let line = format!(
                        "{name} of node {victim}: library {library:.2?}, forwarded {unary:.2?} \
                         (target {target:?}); {calls} increments, none failed or doubled"
                    );
                    println!("  {line}");
                    misses.extend((library.max(unary) >= target).then_some(line));
                }
            }
            cluster.assert_identical().await;
        });
    }
    assert!(misses.is_empty(), "over the target: {misses:#?}");
}

/// The pause through the library and through a surviving node, and the increments made.
async fn measure(
    cluster: &mut Cluster,
    victim: usize,
    signal: Signal,
) -> (Duration, Duration, i64) {
    cluster.settle_leaders().await;
    let keys = |route| cluster.key_per_shard(&format!("{route}/{victim}/{}/", signal.as_raw()));
    let library = Route::Library(cluster.client().await.with_timeout(DEFAULT_TIMEOUT));
    let unary = Route::Unary(cluster.nodes[(victim + 1) % 3].channel());
    let library = Counters::start(library, keys("library")).await;
    let unary = Counters::start(unary, keys("unary")).await;
    sleep(Duration::from_secs(1)).await;

    cluster.nodes[victim].signal(signal);
    sleep(OUTAGE).await;
    let (library, unary) = tokio::join!(library.stop(), unary.stop());
    if signal == Signal::STOP {
        cluster.nodes[victim].signal(Signal::CONT);
    } else {
        cluster.nodes[victim].exit().await;
        cluster.nodes[victim].start();
    }
    (library.longest_pause, unary.longest_pause, library.increments + unary.increments)
}
