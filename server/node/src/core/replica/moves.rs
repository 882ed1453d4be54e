//! Keeps Raft's configuration at the latest roster in the log, and moves the group when it leads.

use std::time::Duration;

use bytes::Bytes;
use raft::eraftpb::{ConfChangeSingle, ConfChangeType, ConfChangeV2};
use raft::{INVALID_ID, ProgressState};
use ringkeep_cluster::successor_of;
use ringkeep_proto::checksum;
use ringkeep_proto::v1::{ClusterMap, Error, ErrorCode};

use super::roster::{Condition, MoveAction};
use super::{Peer, Replica};
use crate::core::env::{Env, Usage};
use crate::wire::{Checkpoint, ConfigChange, Entry, FinishedMove, ReplicaRef, Roster};

/// Groups that one node, as their leader, brings a new replica up to date in at once.
const MAX_CATCH_UPS: usize = 2;
/// It starts them this far apart, or small shards would move in a burst that halves the write rate.
/// With many shards, each is a smaller part, and the gaps for all of them add up to the second span.
const CATCH_UP_GAP: Duration = Duration::from_millis(350);
const CATCH_UP_GAPS: Duration = Duration::from_secs(6);
/// A replica this close to the end of the log can vote or lead without holding writes up.
const MAX_LAG_ENTRIES: u64 = 64;

/// A roster, and the entry that brought it.
pub struct Logged {
    index: u64,
    term: u64,
    pub roster: Roster,
}

impl Logged {
    pub fn at(checkpoint: &Checkpoint) -> Self {
        let Checkpoint { index, term, .. } = *checkpoint;
        Self { index, term, roster: checkpoint.roster.clone().unwrap_or_default() }
    }

    /// Those among `entries`, which follow the entry at `index`.
    pub fn among<'a>(index: u64, entries: impl IntoIterator<Item = &'a Entry>) -> Vec<Self> {
        let logged = |(index, entry): (u64, &Entry)| {
            let roster = checksum::decode::<ConfigChange>(&entry.config_change)?.roster?;
            Some(Self { index, term: entry.term, roster }).filter(|l| l.roster.is_well_formed())
        };
        (index + 1..).zip(entries).filter_map(logged).collect()
    }
}

impl Replica {
    fn latest(&self) -> &Logged {
        self.rosters.last().expect("the committed roster is never dropped")
    }

    pub(super) fn roster(&self) -> &Roster {
        &self.latest().roster
    }

    pub fn applied_roster(&self) -> Option<&Roster> {
        let applied = self.rosters.iter().rfind(|logged| logged.index <= self.applier.seen.index);
        applied.map(|logged| &logged.roster)
    }

    pub(super) fn is_voter(&self) -> bool {
        self.roster().has_voter(self.id())
    }

    pub(super) fn is_sole_voter(&self) -> bool {
        self.is_voter() && self.roster().voters.len() == 1
    }

    /// Follows an append, which may have brought some of `offered`, or replaced earlier ones.
    pub(super) fn follow_rosters(&mut self, offered: Vec<Logged>, env: &mut Env) {
        if offered.is_empty() && self.rosters.len() == 1 {
            return;
        }
        let (log, base_index) = (&self.raw.raft.raft_log, self.raw.store().base_index());
        let is_logged = |logged: &Logged| log.match_term(logged.index, logged.term);
        let kept =
            self.rosters.iter().skip(1).take_while(|l| l.index <= base_index || is_logged(l));
        self.rosters.truncate(1 + kept.count());
        let last_index = self.latest().index;
        self.rosters.extend(offered.into_iter().filter(|l| l.index > last_index && is_logged(l)));
        let committed =
            self.rosters.iter().skip(1).take_while(|l| l.index <= log.committed).count();
        self.rosters.drain(..committed);
        self.configure_raft();
        self.meet_peers(env);
    }

    /// The library takes one change at a time, and voters first, since it must always have one.
    fn configure_raft(&mut self) {
        let wanted = self.roster().conf_state(self.id());
        let current = self.raw.raft.prs().conf().to_conf_state();
        let lacking = |ids: &[u64], among: &[u64], change_type| {
            let ids = ids.iter().filter(|id| !among.contains(id));
            ids.map(|&node_id| ConfChangeSingle { change_type, node_id, ..Default::default() })
                .collect::<Vec<_>>()
        };
        let [all_wanted, mut all_current] =
            [&wanted, &current].map(|c| [&c.voters[..], &c.learners].concat());
        all_current.sort_unstable();
        let changes = [
            lacking(&wanted.voters, &current.voters, ConfChangeType::AddNode),
            lacking(&wanted.learners, &current.learners, ConfChangeType::AddLearnerNode),
            lacking(&all_current, &all_wanted, ConfChangeType::RemoveNode),
        ];
        for change in changes.concat() {
            let change = ConfChangeV2 { changes: vec![change].into(), ..Default::default() };
            self.raw.apply_conf_change(&change).expect("one change, which leaves a voter");
        }
    }

    /// It talks to the replicas that its roster or the map names: either may be the newer.
    pub fn meet_peers(&mut self, env: &mut Env) {
        let placed = env.map.placement(self.group).into_iter().flat_map(|at| at.all());
        let mut replicas: Vec<ReplicaRef> = placed.map(ReplicaRef::from).collect();
        self.rank =
            replicas.iter().position(|replica| replica.replica_id == self.id()).unwrap_or(0);
        let unplaced: Vec<_> =
            self.roster().replicas().filter(|s| !replicas.contains(s)).copied().collect();
        replicas.extend(unplaced);
        replicas.retain(|replica| replica.node_id != env.config.node_id);
        let mut known = std::mem::take(&mut self.peers);
        let peer = |replica| {
            let known = known.extract_if(.., |peer| peer.replica == replica).next();
            known.unwrap_or(Peer {
                replica,
                heard_at: None,
                steady_since: env.now.mono,
                large_append: None,
            })
        };
        self.peers = replicas.into_iter().map(peer).collect();
    }

    pub(super) fn condition(&self, replica: &ReplicaRef, env: &Env) -> Condition {
        let (raft, now) = (&self.raw.raft, env.now.mono);
        let is_heard =
            self.peers.iter().any(|peer| peer.replica == *replica && peer.is_steady(now));
        let has_successor = || env.map.member(successor_of(replica.node_id)).is_some();
        match raft.prs().get(replica.replica_id) {
            _ if replica.replica_id == raft.id => Condition::CaughtUp,
            _ if !is_heard && has_successor() => Condition::Damaged,
            None if env.peers.is_down(replica.node_id, now) => Condition::Down,
            Some(_) if !is_heard => Condition::Down,
            // After a snapshot, Raft goes on probing until there is another entry to send.
            Some(progress)
                if progress.state != ProgressState::Snapshot
                    && progress.matched >= self.latest().index
                    && progress.matched + MAX_LAG_ENTRIES >= raft.raft_log.last_index()
                    && env.clock.agrees_with(replica.node_id, now) =>
            {
                Condition::CaughtUp
            }
            _ => Condition::Behind,
        }
    }

    /// Whether this leader is bringing a learner up to date.
    pub fn has_lagging_learner(&self, env: &Env) -> bool {
        let is_learning = |replica: &ReplicaRef| {
            !env.peers.is_down(replica.node_id, env.now.mono)
                && self.condition(replica, env) < Condition::CaughtUp
        };
        self.lead.is_some() && self.roster().learners.iter().any(is_learning)
    }

    /// Leads with a majority at hand, and has applied every configuration change so far.
    pub fn may_change_config(&self, env: &Env) -> bool {
        let voters = &self.roster().voters;
        let heard = voters.iter().filter(|replica| self.condition(replica, env) > Condition::Down);
        self.is_caught_up_leader()
            && self.raw.raft.lead_transferee.is_none()
            && self
                .lead
                .as_ref()
                .is_some_and(|lead| self.applier.seen.index >= lead.config_change_index)
            && 2 * heard.count() > voters.len()
    }

    pub fn propose_meta(&mut self, meta: Bytes) {
        self.propose_config_change(&ConfigChange { roster: None, meta });
    }

    fn propose_config_change(&mut self, config_change: &ConfigChange) -> u64 {
        let context = checksum::encode(config_change).to_vec();
        self.raw.propose(context, Vec::new()).expect("a leader that is not handing over");
        let index = self.raw.raft.raft_log.last_index();
        self.lead.iter_mut().for_each(|lead| lead.config_change_index = index);
        index
    }

    pub(super) fn tick_move(&mut self, env: &mut Env) {
        let map = env.map.clone();
        let Some(placement) = map.placement(self.group).filter(|placement| {
            placement.move_version >= self.roster().version.max(1) && self.may_change_config(env)
        }) else {
            return;
        };
        let may_add_learner = env.catch_ups < MAX_CATCH_UPS && env.now.mono >= env.next_catch_up_at;
        let condition = |replica: &ReplicaRef| self.condition(replica, env);
        match self.roster().step_toward(placement, self.id(), may_add_learner, condition) {
            MoveAction::Wait => {}
            MoveAction::HandOver => self.step_aside(env),
            MoveAction::Log(roster) => {
                let (voters, learners) = (roster.voters.len(), roster.learners.len());
                tracing::debug!(group = self.group, voters, learners, "changing the roster");
                env.count("rosters_logged");
                if learners > self.roster().learners.len() {
                    env.catch_ups += 1;
                    env.next_catch_up_at =
                        env.now.mono + CATCH_UP_GAP.min(CATCH_UP_GAPS / map.shard_count());
                }
                let index = self.propose_config_change(&ConfigChange {
                    roster: Some(roster.clone()),
                    meta: Bytes::new(),
                });
                // The append that the library has just queued must not reach who is removed.
                let is_kept = |id| roster.replicas().any(|replica| replica.replica_id == id);
                self.raw.raft.msgs.retain(|message| is_kept(message.to));
                self.follow_rosters(vec![Logged { index, term: self.raw.raft.term, roster }], env);
            }
        }
    }

    pub fn finished_move(&self, map: &ClusterMap) -> Option<FinishedMove> {
        let placement = map.placement(self.group).filter(|at| at.move_version != 0)?;
        let is_committed =
            self.lead.is_some() && self.latest().index <= self.raw.raft.raft_log.committed;
        (is_committed && self.roster().fulfils(placement))
            .then_some(FinishedMove { group: self.group, move_version: placement.move_version })
    }

    /// The map has dropped this replica. From now on it only takes its jobs back.
    pub fn retire(&mut self, env: &mut Env) {
        let term = self.raw.raft.term;
        self.raw.raft.become_follower(term, INVALID_ID);
        self.notice_role(env);
        self.abandon_incoming(env);
        self.abandon_export(env);
    }

    pub fn bury(mut self, env: &mut Env) {
        tracing::info!(group = self.group, "deleting a replica that has moved away");
        env.count("replicas_removed");
        let moved = Error::new(ErrorCode::NotLeader, "the shard has moved away from this node");
        self.applier.abandon(&moved, env);
        env.usage.update(self.usage, Usage::default());
        let replaced = self.unsynced.drain(..).filter_map(|unsynced| unsynced.replaced_generation);
        replaced.chain([self.generation]).for_each(|old| env.remove_generation(old));
    }
}
