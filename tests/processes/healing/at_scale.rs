//! How long a repair takes, what the scrub costs, and memory in a scheduled backup.

use std::time::{Duration, Instant};

use ringkeep_storage::EngineKind::{Fjall, Sled};
use tokio::time::sleep;

use super::backups::{kill_midway, latest, schedule};
use super::repair::{Blow, strike};
use super::s3::S3;
use crate::harness::{Cluster, Ledger, Load, Spec, run};
use crate::operations::at_scale::{fill, peaks, rate_for};

#[test]
#[ignore = "measures; run `tests/faults unattended`"]
fn a_node_with_100_000_keys_is_mended_within_a_minute() {
    for engine in [Fjall, Sled] {
        run(async {
            let (mut cluster, mut ledger) =
                (Cluster::start(Spec::standard(engine)).await, Ledger::default());
            let client = cluster.client().await;
            ledger.write(&client, 100_000, 100).await;
            for blow in [Blow::Log, Blow::Engine, Blow::Wipe] {
                let (began, load) = (Instant::now(), Load::start_with(8, &client, 50));
                strike(&mut cluster, blow).await;
                load.stop().await;
                println!("{engine}, {blow:?}: healthy and identical after {:.1?}", began.elapsed());
                assert!(began.elapsed() < Duration::from_secs(60));
            }
            ledger.check(&client).await;
        });
    }
}

/// The cluster that is not measured is frozen, or its scrub would take from the other.
#[test]
#[ignore = "measures; run `tests/faults unattended`"]
fn the_scrub_costs_under_a_twentieth() {
    const ROUNDS: usize = 7;
    use rustix::process::Signal;
    run(async {
        let mut clusters = Vec::new();
        for flags in [&["--scrub=false"][..], &[]] {
            let cluster = Cluster::start(Spec { flags, ..Spec::standard(Fjall) }).await;
            fill(&cluster, 500_000).await;
            cluster.nodes.iter().for_each(|node| node.signal(Signal::STOP));
            clusters.push(cluster);
        }
        let mut ratios = Vec::new();
        for _ in 0..ROUNDS {
            let mut rates = [0.0; 2];
            for (rate, cluster) in rates.iter_mut().zip(&mut clusters) {
                cluster.nodes.iter().for_each(|node| node.signal(Signal::CONT));
                cluster.leaders().await;
                let mut load = Load::start(&cluster.client().await, 50);
                rate_for(&mut load, Duration::from_secs(1)).await;
                *rate = rate_for(&mut load, Duration::from_secs(6)).await;
                load.stop().await;
                cluster.nodes.iter().for_each(|node| node.signal(Signal::STOP));
            }
            ratios.push(rates[1] / rates[0]);
        }
        ratios.sort_by(f64::total_cmp);
        clusters[1].nodes[0].signal(Signal::CONT);
        let slices = clusters[1].nodes[0].counter("slices_scrubbed").await;
        println!("calls with the scrub, to without: {ratios:.3?}; a node hashed {slices} slices");
        assert!(slices > 0 && ratios[ROUNDS / 2] > 0.95);
    });
}

#[test]
#[ignore = "measures; run `tests/faults unattended`"]
fn a_scheduled_backup_of_ten_million_keys_outlives_its_node_in_bounded_memory() {
    const KEYS: u64 = 10_000_000;
    /// Of the peak that writing the keys in the usual way reaches.
    const MAX_PERCENT: u64 = 120;
    run(async {
        let (s3, mut old) = tokio::join!(S3::start(), Cluster::start(Spec::standard(Fjall)));
        fill(&old, KEYS).await;
        let usual = peaks(&old);
        let key = schedule(&mut old, &s3, "5m").await;
        let killed = kill_midway(&mut old, &s3, Duration::from_secs(8)).await;
        old.nodes[killed].start();
        let began = Instant::now();
        while latest(&old).is_none() {
            assert!(began.elapsed() < Duration::from_secs(600), "no backup was taken");
            sleep(Duration::from_secs(1)).await;
        }
        let (name, in_backup) = (latest(&old).unwrap(), peaks(&old));
        println!(
            "the next backup was whole {:.0?} after the kill; peak MiB {in_backup:?}, and {usual:?} while writing",
            began.elapsed()
        );
        assert_eq!((s3.names(), s3.uploads()), (vec![name.clone()], 0));
        old.kill_all();

        let (new, began) = (
            Cluster::start(Spec { memory: None, shards: 16, ..Spec::single(Fjall) }).await,
            Instant::now(),
        );
        s3.command(&new, &["restore", &format!("s3://backups/{name}"), &key]).succeeded();
        println!("restored in {:.0?}", began.elapsed());
        assert_eq!(new.report()["keys"], KEYS);
        assert!(in_backup.iter().max().unwrap() * 100 <= usual.iter().max().unwrap() * MAX_PERCENT);
    });
}
