//! What operations cost, measured. `tests/faults operations` runs these.

use std::time::{Duration, Instant};

use futures_util::{StreamExt, stream};
use ringkeep_client::DEFAULT_TIMEOUT;
use ringkeep_storage::EngineKind::Fjall;
use tokio::time::sleep;

use crate::harness::{Cluster, Counters, Ledger, Load, MIB, Route, Spec, noise, run};

const PERIOD: Duration = Duration::from_secs(3);

pub async fn rate_for(load: &mut Load, period: Duration) -> f64 {
    load.rate();
    sleep(period).await;
    load.rate()
}

pub async fn fill(cluster: &Cluster, keys: u64) {
    let client = cluster.client().await;
    let put = async |n| drop(client.put(format!("bulk/{n}"), noise(n, 100)).await.unwrap());
    stream::iter(0..keys).for_each_concurrent(2_048, put).await;
}

#[test]
#[ignore = "measures time; run `tests/faults operations`"]
fn three_to_six_to_three_under_full_load() {
    run(async {
        let mut cluster = Cluster::start(Spec::standard(Fjall)).await;
        let (client, mut ledger) = (cluster.client().await, Ledger::default());
        ledger.write(&client, 100_000, 100).await;
        let route = Route::Library(client.with_timeout(DEFAULT_TIMEOUT));
        let counters = Counters::start(route, cluster.key_per_shard("counter")).await;
        let (old, mut load) = (cluster.endpoints(), Load::start(&client, 0));
        rate_for(&mut load, PERIOD).await;
        let normal = rate_for(&mut load, 3 * PERIOD).await;
        println!("three nodes, {} callers: {normal:.0} puts/s", Load::CALLERS);

        let new =
            [cluster.start_node().await, cluster.start_node().await, cluster.start_node().await];
        let mut least = 1.0_f64;
        let mut note = |what: &str, rate: f64| {
            println!("  {what}: {rate:.0} puts/s, {:.2} of that", rate / normal);
            least = least.min(rate / normal);
        };
        for (command, nodes) in [("add", new.join(",")), ("remove", old)] {
            let (began, _) = (Instant::now(), load.rate());
            cluster.change(&[command, &nodes]).await;
            note(&format!("during `{command}`, which took {:.1?}", began.elapsed()), load.rate());
            note("after it", rate_for(&mut load, PERIOD).await);
        }
        cluster.nodes[..3].iter_mut().for_each(|node| node.kill());
        note("without the first three", rate_for(&mut load, PERIOD).await);
        load.stop().await;
        println!("  longest pause on any shard: {:.0?}", counters.stop().await.longest_pause);
        ledger.check(&client).await;
        cluster.assert_identical().await;
        assert!(least >= 0.5, "the rate fell below half");
    });
}

#[test]
#[ignore = "measures time; run `tests/faults operations`"]
fn the_cost_of_tls() {
    const ROUNDS: usize = 7;
    run(async {
        let mut plain = Cluster::start(Spec::standard(Fjall)).await;
        let mut secure = Cluster::start(Spec { secure: true, ..Spec::standard(Fjall) }).await;
        tokio::join!(plain.settle_leaders(), secure.settle_leaders());
        let user = super::User::set(&secure, "app", "write:default").await;
        let clients =
            [plain.client().await, user.builder().connect(secure.addresses()).await.unwrap()];
        let mut least = 1.0_f64;
        for (name, get_percent) in [("puts", 0), ("gets", 100)] {
            let mut rounds = Vec::new();
            for _ in 0..ROUNDS {
                let mut rates = [0.0; 2];
                for (rate, client) in rates.iter_mut().zip(&clients) {
                    let mut load = Load::start(client, get_percent);
                    *rate = rate_for(&mut load, PERIOD).await;
                    load.stop().await;
                }
                rounds.push((rates[1] / rates[0], rates));
            }
            rounds.sort_by(|a, b| a.0.total_cmp(&b.0));
            let ((ratio, rates), low, high) =
                (rounds[ROUNDS / 2], rounds[0].0, rounds[ROUNDS - 1].0);
            println!(
                "{name}/s without and with TLS: {rates:.0?}; median {ratio:.2}, from {low:.2} to {high:.2}"
            );
            least = least.min(ratio);
        }
        assert!(least > 0.8, "TLS costs a fifth or more");
    });
}

/// Prints what a command took, and returns the highest memory of it and of the nodes, in MiB.
async fn measure(cluster: &Cluster, args: &[&str]) -> u64 {
    let (began, mut own) = (Instant::now(), 0);
    let command = cluster.spawn(args);
    while let Some(peak) = command.peak_resident_bytes() {
        own = peak / MIB;
        sleep(Duration::from_millis(50)).await;
    }
    let (code, output) = command.finish().await;
    assert_eq!(code, Some(0), "{output}");
    let nodes = peaks(cluster);
    println!(
        "  {}: {:.0?}; the command {own} MiB, the nodes {nodes:?} MiB",
        args[..2].join(" "),
        began.elapsed()
    );
    nodes.into_iter().fold(own, u64::max)
}

pub fn peaks(cluster: &Cluster) -> Vec<u64> {
    cluster.nodes.iter().map(|node| node.peak_resident_bytes() / MIB).collect()
}

#[test]
#[ignore = "takes minutes; run `tests/faults operations`"]
fn memory_with_ten_million_keys() {
    const KEYS: u64 = 10_000_000;
    /// Of the peak that writing the keys in the usual way reaches.
    const MAX_PERCENT: u64 = 120;
    run(async {
        let (mut old, began) = (Cluster::start(Spec::standard(Fjall)).await, Instant::now());
        fill(&old, KEYS).await;
        let usual = peaks(&old);
        println!("{KEYS} keys written in {:.0?}; peak resident {usual:?} MiB", began.elapsed());

        let (file, fourth) = (old.path("backup"), old.start_node().await);
        let mut most = measure(&old, &["backup", &file]).await;
        most = most.max(measure(&old, &["cluster", "add", &fourth]).await);
        assert_eq!(old.report()["keys"], KEYS);
        old.kill_all();
        let new = Cluster::start(Spec::standard(Fjall)).await;
        most = most.max(measure(&new, &["restore", &file]).await);
        assert_eq!(new.report()["keys"], KEYS);
        assert!(most * 100 <= usual.iter().max().unwrap() * MAX_PERCENT);
    });
}
