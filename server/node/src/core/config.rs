//! The core's timing, which all nodes share, and its bounds, which are each node's own.

use std::time::Duration;

use ringkeep_shard::Limits;

/// How often [`super::Core::tick`] is called. Missed ticks are never made up.
pub const TICK: Duration = Duration::from_millis(50);
pub const HEARTBEAT_TICKS: usize = 2;
/// The shortest silence after which a follower campaigns, and the period of a leader's check
/// that it still hears a majority.
pub const ELECTION_TICKS: usize = 14;

/// How long a leader reads alone, from when it sent a round that a majority answered.
pub const READ_LEASE: Duration = Duration::from_millis(250);
/// How long a replica helps elect no one after it hears a leader, or starts. The excess over
/// [`READ_LEASE`] is the margin for clocks that run at different rates. No failover is shorter.
///
/// Releases run side by side in an upgrade, so the lease may never grow, nor the pause shrink,
/// without a feature level.
pub const VOTE_PAUSE: Duration = Duration::from_millis(300);
/// A node whose log has not synced for this long stops leading. Heavy writing earns it longer.
pub const MAX_SYNC_WAIT: Duration = Duration::from_millis(1_000);

/// How often reads that wait for a change are answered anyway. A client takes a node that is silent
/// for twice as long to be gone.
pub const PARK_PERIOD: Duration = Duration::from_millis(500);

/// Calls that the node holds without having answered them.
pub const MAX_PENDING_CALLS: usize = 65_536;
/// Renewals and other priority writes have this much more room, so that overload costs no one a
/// lock.
pub const MAX_PENDING_PRIORITY_WRITES: usize = 16_384;
/// A purge restates the backlog in one frame, which may be a few times this, and at most 1 GiB.
const MAX_BACKLOG_BYTES: usize = 192 << 20;
/// Snapshots that a node has on its disk for other replicas at once.
pub const MAX_SPOOLS: usize = 4;
/// The most past changes that one shard keeps.
const MAX_HISTORY_BYTES: usize = 64 << 20;

#[derive(Clone, Debug)]
pub struct Config {
    pub node_id: u64,
    /// Where it runs. If this is empty, that is where the map has it.
    pub address: String,
    /// Seeds election timeouts and snapshot ids. Must differ between runs.
    pub seed: u64,
    pub strict_reads: bool,
    /// Run all applies as jobs, not only those that need the disk: with spare cores,
    /// that takes them off the core's thread.
    pub always_lend: bool,
    /// Entries in memory. A replica that falls further behind gets a snapshot.
    pub log_bytes: usize,
    /// Applied changes that await a checkpoint. Applying pauses at this size, or sooner on a small disk.
    pub dirty_bytes: usize,
    /// The log on disk is purged each time that it has grown by this much.
    pub purge_bytes: usize,
    pub segment_bytes: u64,
    /// Writes join an entry, and entries a message, until it has this size.
    pub entry_bytes: usize,
    pub chunk_bytes: usize,
    /// Dead keys swept each tick across all shards, while there are few writes.
    pub sweep_keys: u32,
    /// The longest time between two rounds of checkpoints, while anything changes.
    pub checkpoint_interval: Duration,
    /// A round of checkpoints is not split into steps with less than this to write.
    pub checkpoint_step_bytes: usize,
    /// Past changes that all shards together keep for watches.
    pub history_bytes: usize,
    /// The filters of keys, of all shards together.
    pub key_filter_bytes: usize,
    /// Snapshots are pulled no faster than this, all together.
    pub move_bytes_per_second: u64,
    /// The least time between two steps of the scrub, if there is one.
    pub scrub_interval: Option<Duration>,
    /// How much of a shard one step compares.
    pub scrub_bytes: u32,
    /// Its driver has it replaced when it is damaged, so it does not run again once that has begun.
    pub self_repair: bool,
    /// A call that takes this long is remembered and logged.
    pub slow_after: Duration,
    /// The release's. An input, so that an upgrade can be tested.
    pub feature_level: u32,
    /// Keeps the cluster's level from rising above this, so that nodes can still go back.
    pub held_feature_level: Option<u32>,
    /// Its `history_bytes` is ignored: [`Self::limits_for`] puts a shard's share there.
    pub limits: Limits,
}

impl Config {
    /// Takes 40% of `memory_bytes`, a sixteenth for watches and half as much for filters. The caches and the engine have 60%.
    pub fn new(node_id: u64, seed: u64, memory_bytes: u64) -> Self {
        let memory = memory_bytes as usize;
        Self {
            node_id,
            address: String::new(),
            seed,
            strict_reads: false,
            always_lend: false,
            log_bytes: memory / 5,
            dirty_bytes: memory / 5,
            purge_bytes: (memory / 16).min(64 << 20),
            segment_bytes: Self::SEGMENT_BYTES,
            entry_bytes: 512 << 10,
            chunk_bytes: 1 << 20,
            sweep_keys: 2_048,
            checkpoint_interval: Duration::from_secs(10),
            checkpoint_step_bytes: 128 << 10,
            history_bytes: memory / 16,
            key_filter_bytes: memory / 32,
            move_bytes_per_second: 64 << 20,
            scrub_interval: Some(Duration::from_secs(3)),
            scrub_bytes: 2 << 20,
            self_repair: true,
            slow_after: Duration::from_millis(250),
            feature_level: ringkeep_proto::FEATURE_LEVEL,
            held_feature_level: None,
            limits: Limits::STANDARD,
        }
    }

    /// The share of entries that no checkpoint has yet, where the disk is large enough.
    pub fn backlog_bytes(&self) -> usize {
        self.log_bytes.min(MAX_BACKLOG_BYTES)
    }

    pub fn limits_for(&self, shards: u32) -> Limits {
        let history_bytes = (self.history_bytes / shards as usize).min(MAX_HISTORY_BYTES) as u32;
        Limits { history_bytes, ..self.limits }
    }

    /// The log holds a few segments beyond its frames, which counts on a small disk.
    pub fn segment_bytes_for(usable_bytes: u64) -> u64 {
        (usable_bytes / 64).clamp(1 << 20, Self::SEGMENT_BYTES).next_power_of_two()
    }

    pub const SEGMENT_BYTES: u64 = 8 << 20;
}
