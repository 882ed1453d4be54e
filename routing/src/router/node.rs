//! What the router believes about one node.

use std::time::Duration;

/// Why a node gets only probes until it answers one.
#[derive(Clone, Debug, PartialEq)]
pub(super) enum Fault {
    /// It owes replies and sends nothing: frozen, cut off or very slow.
    Silent,
    Disconnected(String),
    /// Someone else answers at its address.
    WrongNode,
}

/// A reading of cluster time, carried forward on the local monotonic clock.
#[derive(Clone, Copy)]
pub(super) struct ClusterClock {
    read_at: Duration,
    time_us: u64,
}

impl ClusterClock {
    /// `None` for 0, which a node reports until it knows the time.
    pub fn new(read_at: Duration, time_us: u64) -> Option<Self> {
        (time_us != 0).then_some(Self { read_at, time_us })
    }

    pub fn time_us_at(self, at: Duration) -> u64 {
        self.time_us.saturating_add(at.saturating_sub(self.read_at).as_micros() as u64)
    }
}

#[derive(Default)]
pub(super) struct Node {
    pub fault: Option<Fault>,
    pub clock: Option<ClusterClock>,
    pub open_attempts: usize,
    /// Since when the node has owed a reply and sent nothing.
    pub silent_since: Option<Duration>,
    /// What it owed replies for when it was found silent. The bytes may still be on their way.
    pub owed_bytes: usize,
    /// The highest id that it has answered. An open attempt below it has been overtaken.
    pub newest_answered: u64,
    /// Paces reconnections across all shards.
    pub no_probe_before: Duration,
    pub probed_at: Duration,
    /// The position in the output of the batch being filled, and its bytes.
    pub filling: Option<(usize, usize)>,
}
