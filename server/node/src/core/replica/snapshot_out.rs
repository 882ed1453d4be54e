//! A leader's side of a snapshot: it spools its state to a file, offers it, and serves pulls until
//! no peer needs it.

use std::time::Duration;

use raft::{ProgressState, SnapshotStatus};

use super::throttle::Throttle;
use super::{PEER_PATIENCE, Replica};
use crate::core::TrafficClass;
use crate::core::apply::state::Unsaved;
use crate::core::config::MAX_SPOOLS;
use crate::core::env::Env;
use crate::core::jobs::Work;
use crate::core::snapshot::spool;
use crate::wire::{Kind, Offer, Pull, Pulled, RaftMessage};

const OFFER_INTERVAL: Duration = Duration::from_millis(500);
/// The wait after a spool could not be written, as on a full disk.
const SPOOL_RETRY: Duration = Duration::from_secs(2);
/// A spool is given up when its changes are this many times its state and the log in memory
/// together. Writes are slowed long before, so its taker has then stopped.
const MAX_SPOOL_GROWTH: u64 = 8;
/// A slow link must carry a chunk before its pull is repeated.
const MAX_CHANGES_CHUNK_BYTES: usize = 1 << 20;

#[derive(Default)]
pub struct Outgoing {
    spool: Option<Offer>,
    /// Once it is written.
    end: Option<spool::End>,
    max_bytes: u64,
    /// Nothing more is added, so it lasts only as long as the entries that follow it.
    is_closed: bool,
    is_being_extended: bool,
    /// Where the first state ends, and its entry. While the log reaches back there, it is enough.
    first: Option<(u64, u64)>,
    /// The earliest entry at which a taker was told that the spool ends.
    taken_to: Option<u64>,
    /// The spool's job is running. `spool` is `None` if it is no longer wanted.
    spooling: bool,
    /// When to offer again or, with no spool, when one may be started.
    next_at: Duration,
    /// The nodes that a chunk is being read for: one at a time each.
    reading_for: Vec<u64>,
    pub throttle: Throttle,
}

impl Outgoing {
    pub fn is_spooling(&self) -> bool {
        self.spooling
    }

    /// Where the changes of a checkpoint that is frozen now must go.
    pub fn extend(&mut self) -> Option<spool::End> {
        let end = self.end.filter(|_| !self.is_closed);
        self.is_being_extended = end.is_some();
        end
    }

    /// The entries after which the peers that take the snapshot need the log.
    pub fn needed(&self) -> impl Iterator<Item = u64> + use<> {
        [self.index(), self.taken_to, self.first.map(|(_, index)| index)].into_iter().flatten()
    }

    fn index(&self) -> Option<u64> {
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

    pub(super) fn start_spool(&mut self, mut unsaved: Unsaved, env: &mut Env) {
        let (snapshot_id, chunk_bytes) = (env.rng.u64(..), env.config.chunk_bytes);
        tracing::info!(
            group = self.group,
            "spooling a snapshot for a replica that is new or fell behind"
        );
        self.outgoing.spool =
            Some(Offer { snapshot_id, checkpoint: Some(unsaved.checkpoint.clone()) });
        self.outgoing.spooling = true;
        env.spools += 1;
        let min_free_bytes = env.space.free_beside_spools_bytes();
        unsaved.spool = Some(spool::End { snapshot_id, offset: 0, chunk_bytes, min_free_bytes });
        env.start_job(Work::Spool(unsaved));
    }

    pub(super) fn spooled(&mut self, snapshot_id: u64, end: Option<spool::End>, env: &mut Env) {
        self.outgoing.spooling = false;
        self.log().snapshot_wanted.set(false);
        if let Some(end) = end.filter(|_| self.outgoing.spool.is_some()) {
            // Changes must travel as fast as entries do, of which a whole window is in flight.
            let window_bytes = (env.backlog_bytes() / 4).max(env.config.entry_bytes);
            let chunk_bytes = end.chunk_bytes.max(window_bytes.min(MAX_CHANGES_CHUNK_BYTES));
            self.outgoing.end = Some(spool::End { chunk_bytes, ..end });
            self.outgoing.first = self.outgoing.index().map(|index| (end.offset, index));
            self.outgoing.max_bytes = MAX_SPOOL_GROWTH * (end.offset + env.config.log_bytes as u64);
            self.raw.mut_store().offer = self.outgoing.spool.clone();
            self.outgoing.next_at = env.now.mono + OFFER_INTERVAL;
            self.raw.raft.bcast_append();
            env.count("snapshots_spooled");
        } else {
            (self.outgoing.spool, self.outgoing.next_at) = (None, env.now.mono + SPOOL_RETRY);
            remove(snapshot_id, env);
        }
    }

    /// A checkpoint is written. If its changes are not in the spool, no later one's can be.
    pub(super) fn spool_extended(&mut self, saved: &Unsaved, env: &mut Env) {
        let out = &mut self.outgoing;
        let was_added = std::mem::take(&mut out.is_being_extended);
        let Some(offer) = out.spool.as_mut().filter(|_| was_added) else { return };
        match saved.spool {
            Some(end) if end.offset <= out.max_bytes => {
                (offer.checkpoint, out.end) = (Some(saved.checkpoint.clone()), Some(end));
                self.raw.mut_store().offer = out.spool.clone();
                env.count("snapshots_extended");
                let state_bytes = out.first.map_or(0, |(end, _)| end);
                let is_outrun =
                    end.offset - state_bytes > state_bytes + env.config.log_bytes as u64;
                if is_outrun {
                    out.throttle.turn_on(self.group, env);
                }
            }
            _ => out.is_closed = true,
        }
    }

    pub(super) fn tick_outgoing(&mut self, env: &mut Env) {
        if self.log().offer.is_none() {
            return;
        }
        let now = env.now.mono;
        // No leader limits what a replica here adds as it catches up, and only spools can make way.
        if env.space.is_short() {
            tracing::warn!(
                group = self.group,
                "the disk is short, so a snapshot on offer is given up"
            );
            self.drop_spool(env);
            self.outgoing.next_at = now + SPOOL_RETRY;
            return;
        }
        let due = now >= self.outgoing.next_at;
        let mut needed = false;
        for to in self.snapshot_takers() {
            let mut peers = self.peers.iter();
            let is_there =
                peers.any(|p| p.replica.replica_id == to && p.heard_within(PEER_PATIENCE, now));
            // It may have stopped at an earlier end than Raft waits for.
            let matched = self.raw.raft.prs().get(to).map_or(0, |progress| progress.matched);
            if !is_there || matched >= self.log().base_index() {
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
            tracing::warn!(group = self.group, "a snapshot was not taken in time; starting over");
            env.count("snapshots_outrun");
            let throttle = self.outgoing.throttle.after_setback(self.group, env);
            self.drop_spool(env);
            self.outgoing.throttle = throttle;
        }
    }

    pub(super) fn drop_spool(&mut self, env: &mut Env) {
        for replica_id in self.snapshot_takers() {
            self.raw.report_snapshot(replica_id, SnapshotStatus::Failure);
        }
        let Outgoing { spooling, next_at, reading_for, .. } = std::mem::take(&mut self.outgoing);
        self.outgoing = Outgoing { spooling, next_at, reading_for, ..Outgoing::default() };
        self.log().snapshot_wanted.set(false);
        if let Some(offer) = self.raw.mut_store().offer.take() {
            remove(offer.snapshot_id, env);
        }
    }

    fn snapshot_takers(&self) -> Vec<u64> {
        let progress = |id| self.raw.raft.prs().get(id).map(|progress| progress.state);
        let ids = self.peers.iter().map(|peer| peer.replica.replica_id);
        ids.filter(|&id| progress(id) == Some(ProgressState::Snapshot)).collect()
    }

    /// Nothing commits until some voter has taken a snapshot, for which it may have no room.
    pub(super) fn needs_taker_for_majority(&self, now: Duration) -> bool {
        let is_behind = |id| {
            let progress = self.raw.raft.prs().get(id);
            progress.is_some_and(|progress| progress.next_idx <= self.log().base_index())
        };
        let heard = self.peers.iter().filter(|peer| peer.heard_within(PEER_PATIENCE, now));
        let (behind, current): (Vec<_>, Vec<_>) = heard
            .map(|peer| peer.replica.replica_id)
            .filter(|&id| self.roster().has_voter(id))
            .partition(|&id| is_behind(id));
        let current = current.len() + usize::from(self.is_voter());
        !behind.is_empty() && 2 * current <= self.roster().voters.len()
    }

    fn offers(&self, pull: &Pull) -> bool {
        self.log().offer.as_ref().is_some_and(|offer| offer.snapshot_id == pull.snapshot_id)
    }

    pub fn serve_pull(&mut self, to_node_id: u64, pull: Pull, env: &mut Env) {
        if self.offers(&pull) && !self.outgoing.reading_for.contains(&to_node_id) {
            self.outgoing.reading_for.push(to_node_id);
            env.start_job(Work::ReadChunk { to_node_id, pull });
        }
    }

    pub(super) fn chunk_read(&mut self, to_node_id: u64, mut pulled: Pulled, env: &mut Env) {
        self.outgoing.reading_for.retain(|&node_id| node_id != to_node_id);
        let Some(pull) = pulled.pull.filter(|pull| self.offers(pull)) else { return };
        if pulled.data.is_empty() {
            tracing::error!(group = self.group, "a spooled snapshot is unreadable; starting over");
            return self.drop_spool(env);
        }
        let (out, next_offset) =
            (&mut self.outgoing, spool::next_offset(pull.offset, &pulled.data));
        out.throttle.note_pull(to_node_id, pull.offset..next_offset, env);
        let base = self.raw.store().base_index();
        // The log is cut at twice its share, and must last while the taker catches up.
        let first = out.first.filter(|_| env.usage.log < env.config.log_bytes * 3 / 2);
        let mut ends = first.into_iter().chain(out.end.map(|end| end.offset).zip(out.index()));
        if let Some((_, index)) = ends.find(|&(end, index)| end == next_offset && index >= base) {
            pulled.last = true;
            out.throttle.forget(to_node_id);
            out.taken_to =
                out.taken_to.filter(|&known| (base..index).contains(&known)).or(Some(index));
        }
        env.batch_to(to_node_id, TrafficClass::Bulk).pulled.push(pulled);
    }
}

fn remove(snapshot_id: u64, env: &mut Env) {
    env.spools -= 1;
    env.start_job(Work::RemoveSpool { snapshot_id });
}
