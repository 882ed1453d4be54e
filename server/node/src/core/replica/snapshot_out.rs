//! A leader's side of a snapshot: it spools its state to a file, offers it, and serves pulls until
//! no peer needs it.

use std::time::Duration;

use raft::{ProgressState, SnapshotStatus};

use super::{PEER_PATIENCE, Replica};
use crate::core::config::MAX_SPOOLS;
use crate::core::env::Env;
use crate::core::jobs::Work;
use crate::core::machine::Unsaved;
use crate::core::{Job, Lane};
use crate::wire::{Kind, Offer, Pull, Pulled, RaftMessage};

const OFFER_INTERVAL: Duration = Duration::from_millis(500);
/// The wait after a spool could not be written, as on a full disk.
const SPOOL_RETRY: Duration = Duration::from_secs(2);

#[derive(Default)]
pub struct Outgoing {
    spool: Option<Offer>,
    /// The spool's job is running. `spool` is `None` if it is no longer wanted.
    spooling: bool,
    /// When to offer again or, with no spool, when one may be started.
    next_at: Duration,
    /// The nodes that a chunk is being read for: one at a time each.
    reading_for: Vec<u64>,
}

impl Outgoing {
    pub fn is_spooling(&self) -> bool {
        self.spooling
    }

    /// The entry after which a peer that takes the snapshot needs the log.
    pub fn index(&self) -> Option<u64> {
        Some(self.spool.as_ref()?.checkpoint.as_ref()?.index)
    }
}

impl Replica {
    pub(super) fn wants_spool(&self, env: &Env) -> bool {
        let out = &self.outgoing;
        self.log().snapshot_wanted.get()
            && self.lead.is_some()
            && out.spool.is_none()
            && !out.spooling
            && env.now.mono >= out.next_at
            && env.spools < MAX_SPOOLS
    }

    pub(super) fn start_spool(&mut self, unsaved: Unsaved, env: &mut Env) {
        let (snapshot_id, chunk_bytes) = (env.rng.u64(..), env.config.chunk_bytes);
        tracing::info!(
            group = self.group,
            "spooling a snapshot for a replica that is new or fell behind"
        );
        self.outgoing.spool =
            Some(Offer { snapshot_id, checkpoint: Some(unsaved.checkpoint.clone()) });
        self.outgoing.spooling = true;
        env.spools += 1;
        env.effects.jobs.push(Job(Work::Spool { unsaved, snapshot_id, chunk_bytes }));
    }

    pub(super) fn spooled(&mut self, snapshot_id: u64, written: bool, env: &mut Env) {
        self.outgoing.spooling = false;
        self.log().snapshot_wanted.set(false);
        if written && self.outgoing.spool.is_some() {
            self.raw.mut_store().offer = self.outgoing.spool.clone();
            self.outgoing.next_at = env.now.mono + OFFER_INTERVAL;
            self.raw.raft.bcast_append();
            env.count("snapshots_spooled");
        } else {
            (self.outgoing.spool, self.outgoing.next_at) = (None, env.now.mono + SPOOL_RETRY);
            remove(snapshot_id, env);
        }
    }

    pub(super) fn tick_outgoing(&mut self, env: &mut Env) {
        if self.log().offer.is_none() {
            return;
        }
        let now = env.now.mono;
        let due = now >= self.outgoing.next_at;
        let mut needed = false;
        for to in self.snapshot_takers() {
            let mut peers = self.peers.iter();
            if !peers.any(|p| p.seat.replica_id == to && p.heard_within(PEER_PATIENCE, now)) {
                self.raw.report_snapshot(to, SnapshotStatus::Failure);
                continue;
            }
            needed = true;
            if due {
                let (from, term, kind) =
                    (self.raw.raft.id, self.raw.raft.term, Kind::Snapshot.into());
                self.send(
                    RaftMessage { group: self.group, kind, from, to, term, ..Default::default() },
                    env,
                );
            }
        }
        if !needed {
            self.drop_spool(env);
        } else if due {
            self.outgoing.next_at = now + OFFER_INTERVAL;
        }
    }

    /// A snapshot is of no use once the entries that follow it are gone.
    pub(super) fn drop_outdated_spool(&mut self, env: &mut Env) {
        if self.outgoing.index().is_some_and(|index| index < self.log().base_index()) {
            tracing::warn!(
                group = self.group,
                "writes outran a snapshot; more --memory would help"
            );
            env.count("snapshots_outrun");
            self.drop_spool(env);
        }
    }

    pub(super) fn drop_spool(&mut self, env: &mut Env) {
        for replica_id in self.snapshot_takers() {
            self.raw.report_snapshot(replica_id, SnapshotStatus::Failure);
        }
        self.outgoing.spool = None;
        self.log().snapshot_wanted.set(false);
        if let Some(offer) = self.raw.mut_store().offer.take() {
            remove(offer.snapshot_id, env);
        }
    }

    fn snapshot_takers(&self) -> Vec<u64> {
        let progress = |id| self.raw.raft.prs().get(id).map(|progress| progress.state);
        let ids = self.peers.iter().map(|peer| peer.seat.replica_id);
        ids.filter(|&id| progress(id) == Some(ProgressState::Snapshot)).collect()
    }

    fn offers(&self, pull: &Pull) -> bool {
        self.log().offer.as_ref().is_some_and(|offer| offer.snapshot_id == pull.snapshot_id)
    }

    pub fn serve_pull(&mut self, to_node_id: u64, pull: Pull, env: &mut Env) {
        if self.offers(&pull) && !self.outgoing.reading_for.contains(&to_node_id) {
            self.outgoing.reading_for.push(to_node_id);
            env.effects.jobs.push(Job(Work::ReadChunk { to_node_id, pull }));
        }
    }

    pub(super) fn chunk_read(&mut self, to_node_id: u64, pulled: Pulled, env: &mut Env) {
        self.outgoing.reading_for.retain(|&node_id| node_id != to_node_id);
        if !pulled.pull.is_some_and(|pull| self.offers(&pull)) {
            return;
        }
        if pulled.data.is_empty() {
            tracing::error!(group = self.group, "a spooled snapshot is unreadable; starting over");
            return self.drop_spool(env);
        }
        env.batch_to(to_node_id, Lane::Bulk).pulled.push(pulled);
    }
}

fn remove(snapshot_id: u64, env: &mut Env) {
    env.spools -= 1;
    env.effects.jobs.push(Job(Work::RemoveSpool { snapshot_id }));
}
