//! A damaged node is replaced with no command, but only while the others can spare it.

use std::fs;
use std::path::{Path, PathBuf};

use ringkeep_storage::{EngineKind, SetAside};

use super::{await_health, await_log};
use crate::damage::{forge_value, stopped_with_data};
use crate::harness::files::{self, Harm};
use crate::harness::{Cluster, Counters, Ledger, Route, Spec, run, run_side_by_side, until};

const ENGINES: [EngineKind; 2] = [EngineKind::Fjall, EngineKind::Sled];

#[derive(Clone, Copy, Debug)]
pub enum Blow {
    /// While it runs.
    Log,
    /// While it is stopped, since sled does not read again what it has in memory.
    Engine,
    Identity,
    /// While it runs.
    Wipe,
}

/// Flips many bytes, since one may be in a part that is no longer used.
fn flip_in(dir: &Path) {
    let mut rng = fastrand::Rng::with_seed(1);
    (0..20).for_each(|_| drop(files::damage(dir, Harm::FlipByte, &mut rng)));
}

/// Returns once the first node has been replaced, with no error for callers through the second.
pub async fn strike(cluster: &mut Cluster, blow: Blow) {
    let (old_id, dir) = (cluster.node_id(0), cluster.nodes[0].dir.clone());
    let keys = cluster.key_per_shard(&format!("{blow:?}"));
    let counters = Counters::start(Route::Unary(cluster.nodes[1].channel()), keys).await;
    // So that the limit on repairs is not reached.
    SetAside::list(&dir).unwrap().iter().for_each(|old| old.delete().unwrap());
    match blow {
        Blow::Log => flip_in(&dir.join("log")),
        // The node may be making a file, so a directory may stay.
        Blow::Wipe => files::list(&dir).iter().for_each(|file| drop(fs::remove_file(file))),
        Blow::Engine | Blow::Identity => {
            cluster.nodes[0].kill();
            match blow {
                Blow::Engine => flip_in(&dir.join("engine")),
                _ => fs::write(dir.join("identity"), "?").unwrap(),
            }
            cluster.nodes[0].start();
        }
    }
    until("a new node at its address", async || {
        cluster.assert_alive();
        cluster.nodes[0].try_status().await.is_some_and(|status| status.node_id != old_id)
    })
    .await;
    await_health(cluster).await;
    cluster.assert_identical().await;
    counters.stop().await;
    assert_eq!(SetAside::list(&dir).unwrap().len(), 1);
}

#[test]
#[ignore = "run `tests/faults healing`"]
fn each_kind_of_damage_is_mended_under_load() {
    run_side_by_side(ENGINES, async |engine| {
        let (mut cluster, ledger) = stopped_with_data(engine, &[]).await;
        cluster.start_stopped();
        await_health(&mut cluster).await;
        for blow in [Blow::Engine, Blow::Log, Blow::Identity, Blow::Wipe] {
            strike(&mut cluster, blow).await;
        }
        ledger.check(&cluster.client().await).await;
        assert!(cluster.report()["warnings"].to_string().contains("mended itself"));
    });
}

#[test]
#[ignore = "run `tests/faults healing`"]
fn the_scrub_finds_a_wrong_value_and_a_table_that_no_one_reads() {
    run(async {
        let (mut cluster, ledger) = stopped_with_data(EngineKind::Fjall, &[]).await;
        forge_value(&cluster, EngineKind::Fjall, &ledger.acknowledged()[0].0);
        cluster.start_stopped();
        await_log(&cluster.nodes[0], "differs from most of its replicas").await;
        await_log(&cluster.nodes[0], "joining as a new member").await;
        await_health(&mut cluster).await;

        let is_table = |file: &PathBuf| file.parent().unwrap().ends_with("keyspaces/1/tables");
        let table = files::list(&cluster.nodes[1].dir).into_iter().find(is_table).unwrap();
        files::damage(table.parent().unwrap(), Harm::FlipByte, &mut fastrand::Rng::with_seed(1));
        await_log(&cluster.nodes[1], "joining as a new member").await;
        await_health(&mut cluster).await;
        cluster.assert_identical().await;
        ledger.check(&cluster.client().await).await;
    });
}

#[test]
#[ignore = "run `tests/faults healing`"]
fn damage_to_a_majority_stops_the_nodes_and_touches_nothing() {
    run_side_by_side(ENGINES, async |engine| {
        let (mut cluster, ledger) = stopped_with_data(engine, &[]).await;
        let damaged = if engine == EngineKind::Fjall { 2 } else { 3 };
        let copy = cluster.scratch("copy");
        files::copy(&cluster.nodes[2].dir, &copy);
        let logs = || cluster.nodes[..damaged].iter().map(|node| node.dir.join("log"));
        logs().for_each(|log| fs::write(log.join("manifest"), "?").unwrap());
        let contents = |cluster: &Cluster| {
            let all = cluster.nodes[..damaged].iter().flat_map(|n| files::list(&n.dir.join("log")));
            Vec::from_iter(all.map(|file| (fs::read(&file).unwrap(), file)))
        };
        let before = contents(&cluster);
        let starts = |nodes: &mut [crate::harness::Node]| {
            std::thread::scope(|scope| {
                let starts =
                    Vec::from_iter(nodes.iter_mut().map(|n| scope.spawn(|| n.try_start())));
                Vec::from_iter(starts.into_iter().map(|start| start.join().unwrap()))
            })
        };
        for start in starts(&mut cluster.nodes).into_iter().take(damaged) {
            start.unwrap_err().assert_says("see `ringkeep cluster recover --help`");
        }
        assert!(contents(&cluster) == before);
        assert!(cluster.nodes.iter().all(|node| SetAside::list(&node.dir).unwrap().is_empty()));

        cluster.kill_all();
        let file = cluster.path("salvage");
        let dirs =
            [&cluster.nodes[0].dir, &copy].map(|dir| format!("--from-dir={}", dir.display()));
        let recovered =
            cluster.command(&["cluster", "recover", &file, &dirs[0], &dirs[1]]).succeeded();
        assert!(recovered.stderr.contains("is left out"), "{recovered:?}");
        let new = Cluster::start(Spec::single(engine)).await;
        new.command(&["restore", &file]).succeeded();
        ledger.check(&new.client().await).await;
    });
}

#[test]
#[ignore = "run `tests/faults healing`"]
fn a_newer_format_is_not_taken_for_damage() {
    run(async {
        let mut cluster = Cluster::start(Spec::small(EngineKind::Fjall)).await;
        Ledger::default().write(&cluster.client().await, 10, 10).await;
        cluster.nodes[0].kill();
        fs::write(cluster.nodes[0].dir.join("identity"), "format = 99\n").unwrap();
        cluster.nodes[0].try_start().unwrap_err().assert_says("upgrade this node");
        assert!(SetAside::list(&cluster.nodes[0].dir).unwrap().is_empty());
        assert_eq!(cluster.client().await.wire().cluster_map(), cluster.map);
    });
}
