//! What a seed draws: the cluster's shape, its faults, and limits so small that snapshots, purges
//! and full tables are everyday events.

use std::time::Duration;

use fastrand::Rng;
use ringkeep_node::core::Config;
use ringkeep_shard::Limits;

use super::ms;
use super::nemesis::{ClientFault, Fault};

#[derive(Clone, Debug)]
pub struct Plan {
    pub seed: u64,
    pub nodes: usize,
    /// Further hosts, which start in no cluster.
    pub spare_nodes: usize,
    /// An operator changes the members, weights and replicas while the faults go on.
    pub has_operator: bool,
    pub rebuild_after_ms: u64,
    pub replication: u32,
    pub shards: u32,
    /// Each node's, but for its id and seed.
    pub config: Config,
    pub cache_bytes: u64,
    pub latency: Duration,
    pub sync_time: Duration,
    /// Drift of up to this, either way, on each node's and client's monotonic clock.
    pub drift_ppm: i64,
    /// The one node whose wall clock may be wrong, and by how much it is at first.
    pub wrong_wall: Option<(usize, i64)>,
    pub keys: usize,
    pub clients: usize,
    pub callers_per_client: usize,
    /// The most locks and leases that a client wants at once.
    pub lock_requests_per_client: usize,
    pub lease_ttls_ms: [u64; 2],
    pub watches_per_client: usize,
    pub cache_tasks_per_client: usize,
    pub has_budgets: bool,
    pub transactions_per_client: usize,
    pub redis_connections_per_client: usize,
    /// Of each node, if it is so small that a workload fills it.
    pub disk_bytes: Option<u64>,
    /// The cluster starts at feature level 1, and node 0 holds it there until then.
    pub upgrade_at: Option<Duration>,
    pub faults: Vec<Fault>,
    pub client_faults: Vec<ClientFault>,
    pub fault_interval: Duration,
    pub faulty_time: Duration,
}

pub const HOUR_US: i64 = 3_600_000_000;

fn pick<T: Clone>(rng: &mut Rng, choices: &[T]) -> T {
    choices[rng.usize(..choices.len())].clone()
}

impl Plan {
    /// Three nodes and one shard with the shipped settings, and nothing amiss.
    pub fn calm(seed: u64) -> Self {
        Self {
            seed,
            nodes: 3,
            spare_nodes: 0,
            has_operator: false,
            rebuild_after_ms: 0,
            replication: 3,
            shards: 1,
            config: Config {
                segment_bytes: 64 << 10,
                scrub_interval: None,
                ..Config::new(0, 0, 256 << 20)
            },
            cache_bytes: 64 << 20,
            latency: Duration::from_micros(200),
            sync_time: Duration::from_micros(300),
            drift_ppm: 0,
            wrong_wall: None,
            keys: 30,
            clients: 0,
            callers_per_client: 0,
            lock_requests_per_client: 0,
            lease_ttls_ms: [10_000; 2],
            watches_per_client: 0,
            cache_tasks_per_client: 0,
            has_budgets: false,
            transactions_per_client: 0,
            redis_connections_per_client: 0,
            disk_bytes: None,
            upgrade_at: None,
            faults: Vec::new(),
            client_faults: Vec::new(),
            fault_interval: ms(1_000),
            faulty_time: Duration::ZERO,
        }
    }

    pub fn random(seed: u64) -> Self {
        let rng = &mut Rng::with_seed(seed);
        let shapes =
            [(1, 1), (2, 1), (3, 3), (3, 3), (3, 3), (3, 3), (3, 3), (4, 3), (5, 3), (5, 5)];
        let (nodes, replication) = pick(rng, &shapes);
        let (cache_tasks_per_client, has_budgets) = (pick(rng, &[0, 0, 3]), rng.u8(..4) == 0);
        let transactions_per_client = pick(rng, &[0, 0, 0, 1, 3]);
        // Each workload brings its own writes in flight, which all need a place.
        let workloads = 1
            + u32::from(cache_tasks_per_client > 0)
            + u32::from(has_budgets)
            + transactions_per_client as u32;
        let config = Config {
            strict_reads: rng.u8(..8) == 0,
            always_lend: rng.u8(..4) == 0,
            log_bytes: pick(rng, &[6 << 10, 16 << 10, 1 << 20]),
            dirty_bytes: pick(rng, &[2 << 10, 8 << 10, 1 << 20]),
            purge_bytes: pick(rng, &[2 << 10, 8 << 10, 32 << 10]),
            segment_bytes: pick(rng, &[2 << 10, 8 << 10]),
            entry_bytes: pick(rng, &[64, 512, 64 << 10]),
            chunk_bytes: pick(rng, &[100, 1 << 10, 1 << 20]),
            sweep_keys: pick(rng, &[2, 2_048]),
            checkpoint_interval: pick(rng, &[ms(300), ms(10_000)]),
            checkpoint_step_bytes: 256,
            history_bytes: pick(rng, &[1 << 10, 4 << 10, 16 << 10]),
            move_bytes_per_second: pick(rng, &[20 << 10, 64 << 20]),
            limits: Limits {
                retry_entries: pick(rng, &[24 * workloads, 65_536, 65_536]),
                retry_bytes: pick(rng, &[300, 1 << 20]),
                tombstones: pick(rng, &[1, 64]),
                eager_delete_keys: pick(rng, &[0, 1, 128]),
                leases: pick(rng, &[5, 65_536, 65_536]),
                claim_bytes: pick(rng, &[1_500, 1 << 20, 1 << 20]),
                lock_waiters: pick(rng, &[2, 10_000, 10_000]),
                fill_bytes: pick(rng, &[1_000, 1 << 20, 1 << 20]),
                transaction_bytes: pick(rng, &[1_500, 1 << 20, 1 << 20]),
                ..Limits::STANDARD
            },
            ..Config::new(0, 0, 0)
        };
        // Leaving faults out at random finds more than always having all (swarm testing).
        let mut faults: Vec<Fault> = Fault::ALL.into_iter().filter(|_| rng.bool()).collect();
        faults.push(pick(rng, &[Fault::Crash, Fault::PowerCut, Fault::Pause]));
        // A median needs two right clocks to outvote a wrong one.
        let wrong_wall = (nodes >= 3 && rng.bool())
            .then(|| (rng.usize(..nodes), pick(rng, &[-HOUR_US, 0, HOUR_US])));
        let has_operator = rng.bool();
        let mut plan = Self {
            nodes,
            spare_nodes: if has_operator { rng.usize(1..=3) } else { 0 },
            has_operator,
            rebuild_after_ms: if has_operator { pick(rng, &[0, 2_000]) } else { 0 },
            replication,
            shards: pick(rng, &[1, 1, 2, 3, 5][if transactions_per_client > 0 { 2 } else { 0 }..]),
            config,
            cache_bytes: pick(rng, &[2 << 10, 1 << 20]),
            latency: Duration::from_micros(pick(rng, &[100, 1_000, 8_000])),
            sync_time: Duration::from_micros(pick(rng, &[100, 2_000, 10_000])),
            drift_ppm: pick(rng, &[0, 1_000]),
            wrong_wall,
            keys: pick(rng, &[24, 60]),
            clients: rng.usize(2..=4),
            callers_per_client: rng.usize(2..=4),
            lock_requests_per_client: pick(rng, &[0, 0, 2, 4, 4]),
            lease_ttls_ms: [pick(rng, &[100, 400, 1_000]), pick(rng, &[1_000, 3_000])],
            watches_per_client: pick(rng, &[0, 1, 1, 3]),
            cache_tasks_per_client,
            has_budgets,
            transactions_per_client,
            faults,
            client_faults: ClientFault::ALL.into_iter().filter(|_| rng.bool()).collect(),
            fault_interval: pick(rng, &[ms(600), ms(1_500), ms(3_000)]),
            faulty_time: ms(rng.u64(6_000..14_000)),
            ..Self::calm(seed)
        };
        // Drawn last, so that the seeds which have found bugs keep their shape.
        plan.faults
            .extend([Fault::FillDisk, Fault::StallEngine].into_iter().filter(|_| rng.u8(..3) == 0));
        plan.upgrade_at = (rng.u8(..4) == 0).then(|| ms(rng.u64(1_000..6_000)));
        // Chunks of a hundred bytes, or the slowest rates, would take minutes over a full disk.
        plan.disk_bytes = (rng.u8(..4) == 0 && plan.config.chunk_bytes > 100).then_some(600 << 10);
        if plan.disk_bytes.is_some() {
            let config = &mut plan.config;
            config.move_bytes_per_second = config.move_bytes_per_second.max(200 << 10);
            config.sweep_keys = config.sweep_keys.max(64);
            // The large writes would take all of a small retry table.
            config.limits.retry_entries = Limits::STANDARD.retry_entries;
            config.limits.retry_bytes = Limits::STANDARD.retry_bytes;
        }
        plan.redis_connections_per_client = pick(rng, &[0, 0, 0, 0, 0, 0, 3, 6]);
        if plan.redis_connections_per_client > 0 {
            plan.shards = plan.shards.max(2);
        }
        // The smallest are full at once, and the others are scanned again and again.
        plan.config.key_filter_bytes = pick(rng, &[64, 2 << 10, 64 << 10]);
        plan.config.limits.retry_entries += 12 * plan.redis_connections_per_client as u32;
        plan.faults
            .extend([Fault::Relocate, Fault::RelocateAll].into_iter().filter(|_| rng.u8(..4) == 0));
        plan.config.scrub_interval = pick(rng, &[None, Some(ms(300)), Some(ms(3_000))]);
        plan.config.scrub_bytes = pick(rng, &[300, 1 << 20]);
        plan
    }

    /// Whether a write may be refused for a disk.
    pub fn disks_may_fill(&self) -> bool {
        self.disk_bytes.is_some() || self.faults.contains(&Fault::FillDisk)
    }
}
