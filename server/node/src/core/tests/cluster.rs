//! Three cores on simulated storage and a perfect network.

use std::sync::Arc;
use std::time::Duration;

use ringkeep_proto::v1::*;
use ringkeep_storage::sim::{MemoryEngine, Power, SimDisk};
use ringkeep_storage::{Cache, Log};

use super::START_US;
use crate::core::{Config, Core, Now, Storage, TICK, write_log};
use crate::wire::{Frame, PeerBatch};

pub const CLUSTER_ID: u64 = 77;
pub const SHARDS: u32 = 3;
const SEGMENT_BYTES: u64 = 64 << 10;

pub struct Node {
    pub core: Core,
    log: Log,
    pub storage: Storage,
    /// All that it has logged and replied.
    pub frames: Vec<Frame>,
    pub replies: Vec<Reply>,
}

pub struct Cluster {
    /// Node ids start at 1.
    pub nodes: Vec<Node>,
    pub now: Now,
    /// What was sent in the last tick.
    pub sent: Vec<PeerBatch>,
    sequence: u64,
}

/// Small enough that checkpoints, purges and snapshots are common.
pub fn config(node_id: u64) -> Config {
    Config {
        segment_bytes: SEGMENT_BYTES,
        checkpoint_interval: Duration::from_millis(300),
        chunk_bytes: 64,
        purge_bytes: 8 << 10,
        // Forged entries make replicas differ, for which it would rightly stop one.
        scrub_interval: None,
        ..Config::new(node_id, node_id, 40 << 10)
    }
}

pub fn log_of(payloads: &[Vec<u8>]) -> Arc<SimDisk> {
    let disk = SimDisk::new(&Power::new(0));
    Log::create(disk.clone(), SEGMENT_BYTES).unwrap();
    let mut log = Log::open(disk.clone(), SEGMENT_BYTES, &mut |_, _| Ok(())).unwrap();
    payloads.iter().for_each(|payload| log.append(payload).unwrap());
    log.sync().unwrap();
    disk
}

pub fn later(now: Now) -> Now {
    Now { mono: now.mono + TICK, wall_us: now.wall_us + TICK.as_micros() as u64 }
}

impl Cluster {
    /// Every group has a leader, and every shard some writes.
    pub fn start() -> Self {
        let now = Now { mono: Duration::from_secs(100), wall_us: START_US };
        let address = |id| format!("127.0.0.1:{id}");
        let member =
            |id| Member { node_id: id, address: address(id), weight: 1, ..Default::default() };
        let members = (1..=3).map(member).collect();
        let map = ringkeep_cluster::bootstrap(CLUSTER_ID, members, SHARDS, 3).unwrap();
        let node = |id| {
            let power = Power::new(id);
            let (engine, spool) = (MemoryEngine::new(&power), SimDisk::new(&power));
            let storage = Storage { engine, cache: Cache::new(1 << 16, 0), spool };
            let (mut core, log) =
                Core::open(config(id), storage.clone(), log_of(&[]), now).unwrap();
            core.bootstrap(map.clone(), now).unwrap();
            Node { core, log, storage, frames: Vec::new(), replies: Vec::new() }
        };
        let mut cluster =
            Self { nodes: (1..=3).map(node).collect(), now, sent: vec![], sequence: 0 };
        for _ in 0..40 {
            cluster.write();
            cluster.tick();
        }
        let serving = cluster.nodes.iter().flat_map(|node| node.core.replicas());
        assert_eq!(serving.filter(|r| r.serving && r.keys > 0).count(), map.shards.len());
        cluster
    }

    /// A valid put.
    pub fn call(&mut self) -> Call {
        self.sequence += 1;
        let (sequence, expires_at_us) = (self.sequence, self.now.wall_us + 1_000_000);
        let id = WriteId { client: 9, sequence, floor: sequence, expires_at_us, predecessor: 0 };
        let key = (sequence % 20).to_string().into();
        let put = Operation::from(PutRequest { key, value: "v".into(), ..Default::default() });
        let shard = put.shard(SHARDS).unwrap().unwrap();
        Call { id: sequence, shard, write_id: Some(id), operation: Some(put) }
    }

    /// Offers a put to every node, of which the leader takes it.
    pub fn write(&mut self) {
        let call = self.call();
        (1..=3).for_each(|node_id| self.submit(node_id, vec![call.clone()]));
    }

    pub fn submit(&mut self, node_id: u64, calls: Vec<Call>) {
        let batch = CallBatch { cluster_id: CLUSTER_ID, node_id, calls };
        self.nodes[node_id as usize - 1].core.calls(1, batch, self.now);
    }

    pub fn deliver(&mut self, batch: PeerBatch) {
        // An odd roster may name a node that does not exist.
        if (1..=3).contains(&batch.to_node_id) {
            self.nodes[batch.to_node_id as usize - 1].core.peer_batch(batch, self.now);
        }
    }

    pub fn tick(&mut self) {
        self.now = later(self.now);
        self.nodes.iter_mut().for_each(|node| node.core.tick(self.now));
        self.sent.clear();
        for i in (0..3).cycle().take(24) {
            let Node { core, log, storage, frames, replies } = &mut self.nodes[i];
            let effects = core.flush(self.now).unwrap();
            if let Some(write) = effects.log {
                frames.push(write.frame.clone());
                core.log_synced(write_log(log, [write]).unwrap());
            }
            for job in effects.jobs {
                core.job_done(job.run(storage).unwrap(), self.now);
            }
            replies.extend(effects.replies.into_values().flatten());
            for batch in effects.messages.into_values() {
                self.sent.push(batch.clone());
                self.deliver(batch);
            }
        }
    }
}
