//! What each release stored must open in this one, and its .proto files must still hold.
//! `tests/released` has a directory for each; CONTRIBUTING.md says when to add one.

pub mod contents;
mod contract;

use std::collections::BTreeSet;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::thread;

use prost::Message;
use ringkeep_node::core::Config;
use ringkeep_storage::{DataDir, EngineKind, Generation};

use crate::harness::{Cluster, MIB, Spec, files, output_of, run, until};

const BACKUP: &str = "backup";
const DESCRIPTORS: &str = "descriptors.binpb";

struct Release {
    version: &'static str,
    feature_level: u32,
    /// A frozen directory names its node's address. So fjall's and sled's each have one that nothing
    /// else uses.
    addresses: [&'static str; 2],
}

/// The oldest first.
static RELEASES: [Release; 2] = [
    Release {
        version: "0.1.0",
        feature_level: 1,
        addresses: ["127.82.75.1:17400", "127.82.75.2:17400"],
    },
    Release {
        version: "0.2.0",
        feature_level: 2,
        addresses: ["127.82.76.1:17400", "127.82.76.2:17400"],
    },
];

impl Release {
    fn dir(&self) -> PathBuf {
        Path::new(env!("CARGO_MANIFEST_DIR")).join("../../tests/released").join(self.version)
    }

    fn spec(&self, engine: EngineKind) -> Spec {
        let address = self.addresses[usize::from(engine == EngineKind::Sled)];
        Spec { address: Some(address), ..Spec::single(engine) }
    }

    /// What its directories and its backup both have.
    async fn check_lasting(&self, cluster: &Cluster) {
        contents::check_lasting(cluster).await;
        if self.feature_level >= 2 {
            contents::check_level_2(cluster);
        }
    }
}

fn tar(action: &str, release: &Path, engine: EngineKind, dir: &Path) {
    let mut tar = Command::new("tar");
    tar.args([action, "--gzip", "--sparse", "--owner=0", "--group=0", "--no-same-owner", "--file"]);
    output_of(tar.arg(release.join(format!("{engine}.tar.gz"))).arg("-C").arg(dir).arg("."))
        .succeeded();
}

/// All at once, since each mostly waits for the frozen leases to end.
#[test]
fn every_released_directory_opens_whole() {
    thread::scope(|scope| {
        for release in &RELEASES {
            for engine in [EngineKind::Fjall, EngineKind::Sled] {
                scope.spawn(move || run(open_directory(release, engine)));
            }
        }
    });
}

async fn open_directory(release: &Release, engine: EngineKind) {
    let mut cluster = Cluster::unstarted(release.spec(engine)).await;
    fs::create_dir(&cluster.nodes[0].dir).unwrap();
    tar("--extract", &release.dir(), engine, &cluster.nodes[0].dir);
    cluster.start_stopped();
    release.check_lasting(&cluster).await;
    contents::check_passing(&cluster).await;
    // This start reads what this release has made of it.
    cluster.restart(true).await;
    contents::check_user(&cluster).await;
}

#[test]
fn every_released_backup_restores_whole() {
    for release in &RELEASES {
        run(async {
            let (address, backup) = (Some("127.82.75.3:17400"), release.dir().join(BACKUP));
            let spec = Spec { secure: true, address, ..Spec::single(EngineKind::Fjall) };
            let mut cluster = Cluster::start(spec).await;
            cluster.command(&["restore", backup.to_str().unwrap()]).succeeded();
            contents::check_user(&cluster).await;
            cluster.restart(false).await;
            release.check_lasting(&cluster).await;
        });
    }
}

#[test]
#[ignore = "writes to tests/released; see CONTRIBUTING.md"]
fn freeze_this_version() {
    let this = RELEASES.last().filter(|last| last.version == env!("CARGO_PKG_VERSION"));
    let this = this.expect("RELEASES ends with this version");
    let release = this.dir();
    fs::create_dir(&release).expect("a frozen version never changes");
    fs::write(release.join(DESCRIPTORS), contract::current().encode_to_vec()).unwrap();
    for engine in [EngineKind::Sled, EngineKind::Fjall] {
        run(async {
            let mut cluster = Cluster::start(Spec { secure: true, ..this.spec(engine) }).await;
            contents::write_user(&cluster).await;
            cluster.restart(false).await;
            contents::write_lasting(&cluster).await;
            contents::write_level_2(&cluster);
            if engine == EngineKind::Fjall {
                compact(&cluster).await;
            }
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

/// Makes enough garbage for a compaction. So little data would otherwise be in no table.
async fn compact(cluster: &Cluster) {
    let (client, engine) = (cluster.client().await, cluster.nodes[0].dir.join("engine"));
    let keys = ["garbage 1", "garbage 2", "garbage 3"];
    for key in keys {
        client.put(key, vec![0; 4 * MIB as usize]).await.unwrap();
    }
    until("a checkpoint", async || files::bytes(&engine) > 12 * MIB).await;
    for key in keys {
        client.delete(key).await.unwrap();
    }
    let tables = engine.join("keyspaces/1/tables");
    until("a compaction", async || (1..MIB).contains(&files::bytes(&tables))).await;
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
