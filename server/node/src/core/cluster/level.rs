//! Which feature level a node is at, and which one a peer's message needs.
//!
//! A node's level is the highest that its map, its log or a snapshot has shown it. Entries can bring
//! that before the map does. Each frame of the log has the level as its format version, so a node
//! can go back to an older release exactly as long as it has stored nothing of a newer one.

use ringkeep_proto::{NeedsLevel, levels};
use ringkeep_shard::{Command, Fault};

use crate::Error;
use crate::core::env::Env;
use crate::wire::*;

impl Env {
    /// Notes that the cluster has reached `level`. The node must stop if its release lacks that.
    pub fn reach_level(&mut self, level: u32) -> Result<(), Error> {
        if level > self.config.feature_level {
            return Err(Fault::NewerLevel(level).into());
        }
        self.feature_level = self.feature_level.max(level);
        Ok(())
    }

    /// The level that this node agrees to.
    pub fn offered_level(&self) -> u32 {
        let held = self.config.held_feature_level.unwrap_or(u32::MAX);
        self.config.feature_level.min(held).max(self.feature_level)
    }
}

impl NeedsLevel for Entry {
    fn level(&self) -> u32 {
        // A map names its own level, which a node checks as it takes the map up.
        let Self { term: _, config_change: _, data } = self;
        Command::level_of(data)
    }
}

impl NeedsLevel for Hello {
    fn level(&self) -> u32 {
        let Self {
            address: _,
            map_version: _,
            release: _,
            feature_level: _,
            stopping: _,
            health: _,
        } = self;
        // `health` is only advice, and a release that drops it acts as it always did.
        1
    }
}

impl NeedsLevel for Pong {
    fn level(&self) -> u32 {
        let Self {
            ping,
            running: _,
            time_us: _,
            wall_us: _,
            logged_us: _,
            committed_us: _,
            stepped_to_us: _,
        } = self;
        // A release that drops `stepped_to_us` acts as it always did. Samples must have it already
        // when the level rises.
        ping.as_ref().map_or(1, Ping::level)
    }
}

levels! {
    enum Kind {
        1: Unspecified | Append | AppendResponse | Heartbeat | HeartbeatResponse | PreVote
            | PreVoteResponse | Vote | VoteResponse | TimeoutNow | Snapshot;
    }
}

levels! {
    message PeerBatch {
        cluster_id from_node_id to_node_id raft pulls pulled ping pong hello meta finished_moves
    } hints: 2 scrubbed: 2;
    message RaftMessage {
        group kind: Kind from to term index log_term entries commit commit_term reject reject_hint
        context offer
    };
    message Offer { snapshot_id checkpoint };
    message Checkpoint { index term roster meta };
    message Roster { voters learners version };
    message ReplicaRef { replica_id node_id };
    message Pull { group snapshot_id offset };
    message Pulled { pull data last };
    message FinishedMove { group move_version };
    message Ping { run_id sent_at_us };
}
