//! Which messages from peers reach Raft.

use super::{Logged, Replica};
use crate::core::env::Env;
use crate::core::log::memlog::bytes_of;
use crate::wire::{Kind, RaftMessage};

/// Marks a vote that the leader asked for by handing over.
const TRANSFER_CONTEXT: &[u8] = raft::CAMPAIGN_TRANSFER;

impl Replica {
    pub fn receive(&mut self, from_node_id: u64, mut message: RaftMessage, env: &mut Env) {
        let now = env.now.mono;
        let sound =
            message.to == self.raw.raft.id && message.is_well_formed() && self.fits_log(&message);
        let mut peers = self.peers.iter_mut();
        let sender = peers
            .find(|p| (p.replica.replica_id, p.replica.node_id) == (message.from, from_node_id));
        let Some(peer) = sender.filter(|_| sound) else {
            return env.count("malformed_messages");
        };
        if !peer.is_steady(now) {
            peer.steady_since = now;
        }
        peer.heard_at = Some(now);
        // It has refused an append that went out after the large one, so that one is lost.
        if message.kind() == Kind::AppendResponse && message.reject {
            peer.large_append.take_if(|(index, _)| *index < message.index);
        }
        if message.is_from_leader() && message.term >= self.raw.raft.term {
            self.heard_leader(env);
        }

        let stalled = env.log_buffer.is_stalled(now);
        let admitted = match message.kind() {
            Kind::Vote if message.context == TRANSFER_CONTEXT => !stalled,
            Kind::PreVote | Kind::Vote => !stalled && !self.election.is_paused(now),
            Kind::TimeoutNow => !env.stopping && self.is_fit_to_lead(env),
            Kind::Append => {
                !stalled && (message.entries.is_empty() || self.make_room(&mut message, env))
            }
            Kind::Snapshot => return self.consider_offer(message, env),
            _ => true,
        };
        if admitted {
            self.step(message, env);
        }
    }

    pub(super) fn step(&mut self, message: RaftMessage, env: &mut Env) {
        let from = message.from;
        let raft = &self.raw.raft;
        let ballot = (raft.term, raft.vote);
        let rosters = (message.kind() == Kind::Append)
            .then(|| Logged::among(message.index, &message.entries));
        // It fails only for local kinds, and for the answers of replicas that are not in the roster.
        let _ = self.raw.step(message.into_raft());
        if let Some(rosters) = rosters.filter(|_| self.raw.raft.state == raft::StateRole::Follower)
        {
            self.follow_rosters(rosters, env);
        }
        if (self.raw.raft.term, self.raw.raft.vote) != ballot && self.raw.raft.vote != 0 {
            self.voted(env);
        }
        // A late rejection can move `next_idx` back to what is matched already (tikv/raft-rs#557).
        if let Some(progress) = self.raw.raft.mut_prs().get_mut(from) {
            progress.next_idx = progress.next_idx.max(progress.matched + 1);
        }
        self.notice_role(env);
    }

    /// False for a message that names an entry which we should have, and do not.
    fn fits_log(&self, message: &RaftMessage) -> bool {
        let raft = &self.raw.raft;
        let last_index = raft.raft_log.last_index();
        match message.kind() {
            Kind::Heartbeat if message.term >= raft.term => message.commit <= last_index,
            Kind::AppendResponse if message.term == raft.term => message.index <= last_index,
            _ => true,
        }
    }

    /// A follower whose disk cannot keep up drops entries, and the leader sends them again. It
    /// does so only while waiting will free memory, since a commit may need those very entries.
    fn make_room(&mut self, append: &mut RaftMessage, env: &mut Env) -> bool {
        // A node that was paused finds all that it has missed in one turn.
        let (backlog, taken) = (env.backlog_bytes(), env.appended_bytes);
        let room = (backlog * 3 / 2)
            .saturating_sub(env.usage.unsaved + taken)
            .min(backlog.saturating_sub(env.log_buffer.unsynced_bytes() + taken));
        // Groups come in a fixed order, so the first could take all the room for good. One that holds
        // less than its share therefore gets that much of an append in each turn.
        let share = backlog / 2 / (env.map.shard_count() as usize + 1);
        let is_starved = self.usage.unsaved < share
            && self.usage.uncommitted < share
            && !std::mem::replace(&mut self.has_taken_append, true);
        let allowed = if is_starved { room.max(share).max(1) } else { room };
        if allowed == 0 {
            env.count("appends_dropped");
            return false;
        }
        // On a small disk, one whole append could take more than the log has in reserve.
        let mut bytes = 0;
        append.entries.retain(|entry| {
            let is_within = bytes < allowed;
            bytes += if is_within { bytes_of(entry) } else { 0 };
            is_within
        });
        env.appended_bytes += bytes;
        true
    }
}
