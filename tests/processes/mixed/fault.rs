//! The faults. Each is undone before it returns.

use std::time::Duration;

use rustix::process::Signal;
use tokio::time::sleep;

use crate::harness::files::{self, Harm};
use crate::harness::{Cluster, Link, Source};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Fault {
    Kill,
    KillAll,
    Freeze,
    /// A node is cut off from its peers, and clients still reach it.
    Isolate,
    /// A node is heard and does not hear, or the reverse.
    OneWay,
    /// Two nodes lose each other, and the third has both.
    CutPair,
    /// Clients' calls reach a node, and its replies wait.
    HoldReplies,
    FullDisk,
    FlipByte,
    Truncate,
}

impl Fault {
    pub const ALL: [Self; 10] = [
        Self::Kill,
        Self::KillAll,
        Self::Freeze,
        Self::Isolate,
        Self::OneWay,
        Self::CutPair,
        Self::HoldReplies,
        Self::FullDisk,
        Self::FlipByte,
        Self::Truncate,
    ];

    pub async fn inflict(self, cluster: &mut Cluster, hold: Duration, mut rng: fastrand::Rng) {
        let victim = rng.usize(..cluster.nodes.len());
        let peer = rng.choice(cluster.others(victim).collect::<Vec<_>>()).unwrap();
        match self {
            Self::Kill => cluster.nodes[victim].kill(),
            Self::KillAll => cluster.kill_all(),
            Self::Freeze => cluster.nodes[victim].signal(Signal::STOP),
            Self::Isolate => cluster.isolate(victim),
            Self::OneWay if rng.bool() => cluster.set_inbound(victim, Link::Cut),
            Self::OneWay => {
                let cut = |other| cluster.network.set(Source::Node(victim), other, Link::Cut);
                cluster.others(victim).for_each(cut);
            }
            Self::CutPair => cluster.network.set_between(victim, peer, Link::Cut),
            Self::HoldReplies => cluster.network.set(Source::Clients, victim, Link::RepliesHeld),
            Self::FullDisk => {
                cluster.nodes[victim].fill_disk(rng.u64(..2 << 20));
                cluster.nodes[victim].exit().await.assert_disk_full();
            }
            Self::FlipByte => return damage(cluster, victim, Harm::FlipByte, hold, rng).await,
            Self::Truncate => return damage(cluster, victim, Harm::Truncate, hold, rng).await,
        }
        sleep(hold).await;
        if self == Self::Freeze {
            cluster.nodes[victim].signal(Signal::CONT);
        }
        cluster.network.heal();
        cluster.assert_alive();
        cluster.start_stopped();
    }
}

/// Starts a node on a damaged copy of its directory, where clients reach it. Its peers do not, so
/// it promises them nothing, and may then go back to the directory that it had.
async fn damage(
    cluster: &mut Cluster,
    victim: usize,
    harm: Harm,
    hold: Duration,
    mut rng: fastrand::Rng,
) {
    cluster.nodes[victim].kill();
    cluster.isolate(victim);
    let damaged = cluster.scratch("damaged");
    let node = &mut cluster.nodes[victim];
    files::copy(&node.dir, &damaged);
    files::damage(&damaged.join(if rng.bool() { "log" } else { "engine" }), harm, &mut rng);
    let sound = std::mem::replace(&mut node.dir, damaged);
    node.flags.push("--self-repair=false".into());
    let refusal = node.try_start().err();
    node.flags.pop();
    if refusal.is_none() {
        sleep(hold).await;
    }
    if let Some(exit) = refusal.or_else(|| node.stop()) {
        exit.assert_damaged();
    }
    node.dir = sound;
    cluster.network.heal();
    cluster.start_stopped();
}
