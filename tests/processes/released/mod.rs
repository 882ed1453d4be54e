//! What each release stored must open in this one, and its .proto files must still hold.
//! `tests/released` has a directory for each; CONTRIBUTING.md says when to add one.

pub mod contents;
mod contract;

use std::collections::BTreeSet;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use prost::Message;
use ringkeep_node::core::Config;
use ringkeep_storage::{DataDir, EngineKind, Generation};

use crate::harness::{Cluster, MIB, Spec, output_of, run, run_side_by_side, until};

const BACKUP: &str = "backup";
const DESCRIPTORS: &str = "descriptors.binpb";

fn root() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../../tests/released")
}

fn releases() -> Vec<PathBuf> {
    let all = Vec::from_iter(fs::read_dir(root()).unwrap().map(|entry| entry.unwrap().path()));
    assert!(!all.is_empty());
    all
}

fn has_level_2(release: &Path) -> bool {
    !release.ends_with("0.1.0")
}

/// A frozen directory names its node's address, so each engine has one that nothing else uses.
fn spec(engine: EngineKind) -> Spec {
    let address = match engine {
        EngineKind::Fjall => "127.82.75.1:17400",
        EngineKind::Sled => "127.82.75.2:17400",
    };
    Spec { address: Some(address), ..Spec::single(engine) }
}

fn tar(action: &str, release: &Path, engine: EngineKind, dir: &Path) {
    let mut tar = Command::new("tar");
    tar.args([action, "--gzip", "--sparse", "--owner=0", "--group=0", "--no-same-owner", "--file"]);
    output_of(tar.arg(release.join(format!("{engine}.tar.gz"))).arg("-C").arg(dir).arg("."))
        .succeeded();
}

/// Both engines at once, since each mostly waits for the frozen leases to end.
#[test]
fn every_released_directory_opens_whole() {
    run_side_by_side([EngineKind::Fjall, EngineKind::Sled], open_every_directory);
}

async fn open_every_directory(engine: EngineKind) {
    for release in releases() {
        let mut cluster = Cluster::unstarted(spec(engine)).await;
        fs::create_dir(&cluster.nodes[0].dir).unwrap();
        tar("--extract", &release, engine, &cluster.nodes[0].dir);
        cluster.start_stopped();
        contents::check_lasting(&cluster).await;
        if has_level_2(&release) {
            contents::check_level_2(&cluster);
        }
        contents::check_passing(&cluster).await;
        // This start reads what this release has made of it.
        cluster.restart(true).await;
        contents::check_user(&cluster).await;
    }
}

#[test]
fn every_released_backup_restores_whole() {
    for release in releases() {
        run(async {
            let address = Some("127.82.75.3:17400");
            let mut cluster =
                Cluster::start(Spec { secure: true, address, ..spec(EngineKind::Fjall) }).await;
            cluster.command(&["restore", release.join(BACKUP).to_str().unwrap()]).succeeded();
            contents::check_user(&cluster).await;
            cluster.restart(false).await;
            contents::check_lasting(&cluster).await;
            if has_level_2(&release) {
                contents::check_level_2(&cluster);
            }
        });
    }
}

#[test]
#[ignore = "writes to tests/released; see CONTRIBUTING.md"]
fn freeze_this_version() {
    let release = root().join(env!("CARGO_PKG_VERSION"));
    fs::create_dir(&release).expect("a frozen version never changes");
    fs::write(release.join(DESCRIPTORS), contract::current().encode_to_vec()).unwrap();
    for engine in [EngineKind::Sled, EngineKind::Fjall] {
        run(async {
            let mut cluster = Cluster::start(Spec { secure: true, ..spec(engine) }).await;
            contents::write_user(&cluster).await;
            cluster.restart(false).await;
            contents::write_lasting(&cluster).await;
            contents::write_level_2(&cluster);
            let backup = cluster.path(BACKUP);
            let held = contents::write_passing(&cluster).await;
            let (node, before) = (&cluster.nodes[0], cluster.nodes[0].counter("checkpoints").await);
            until("a checkpoint", async || node.counter("checkpoints").await > before).await;
            contents::write_last(&cluster).await;
            // Frozen while it runs, as a crash would leave it.
            cluster.kill_all();
            drop(held);
            tar("--create", &release, engine, &cluster.nodes[0].dir);
            assert_holds_every_kind(&cluster.nodes[0].dir, engine);

            cluster.start_stopped();
            contents::check_passing(&cluster).await;
            cluster.command(&["backup", &backup]).succeeded();
            fs::copy(backup, release.join(BACKUP)).unwrap();
        });
    }
}

/// The kinds are the first bytes of a shard's keys, in `server/shard/src/format/layout.rs`.
fn assert_holds_every_kind(dir: &Path, engine: EngineKind) {
    // The mark of a deleted collection lasts only until the next sweep.
    let wanted = BTreeSet::from_iter((0..=18).filter(|&kind| kind != 14));
    let dir = DataDir::open(dir, engine, 16 * MIB, Config::SEGMENT_BYTES).unwrap();
    let generations = dir.engine.range(&1u64.to_be_bytes(), Generation::END_KEY);
    let found = BTreeSet::from_iter(generations.map(|pair| pair.unwrap().0[size_of::<u64>()]));
    assert_eq!(Vec::from_iter(wanted.difference(&found)), [&0; 0]);
}
