//! When a replica campaigns, steps down or hands over, and what changes when it leads.

use std::time::Duration;

use raft::{INVALID_ID, StateRole};
use ringkeep_proto::v1::{Error, ErrorCode};

use super::leases::Bindings;
use super::reads::Reads;
use super::roster::Condition;
use super::throttle::Laggards;
use super::units::Units;
use super::writes::Writes;
use super::{PEER_PATIENCE, Peer, Replica};
use crate::core::config::{ELECTION_TICKS, TICK, VOTE_PAUSE};
use crate::core::env::Env;

/// A longer silence from a peer ends its steady spell.
pub const STEADY_GAP: Duration = Duration::from_millis(500);
/// The preferred replica gets the lead back once it has been steady for this long, and is close.
const HANDOVER_AFTER: Duration = Duration::from_secs(2);
/// The wait between handovers doubles up to this, so that a preferred replica which cannot keep
/// the lead does not keep the shard in elections. It starts over after a calm spell.
const MAX_HANDOVER_WAIT: Duration = Duration::from_secs(600);
const HANDOVER_CALM: Duration = Duration::from_secs(20);

/// Outlives a term, since a failed successor gives the lead back in a new one.
#[derive(Default)]
pub struct Handovers {
    next_at: Duration,
    wait: Duration,
}

impl Handovers {
    fn begin(&mut self, now: Duration) {
        let wait = if now > self.next_at + HANDOVER_CALM { Duration::ZERO } else { 2 * self.wait };
        self.wait = wait.clamp(HANDOVER_AFTER, MAX_HANDOVER_WAIT);
        self.next_at = now + self.wait;
    }
}

#[derive(Default)]
pub struct Election {
    /// Counted in ticks, so that a process which was paused first hears what it has missed.
    ticks_left: usize,
    /// Votes cast since a leader was last heard.
    ballots: u32,
    /// Until then, a leader may be reading alone on the strength of our answer.
    paused_until: Duration,
}

/// What exists only while this replica leads, for one term.
pub struct Lead {
    term: u64,
    pub since: Duration,
    /// The replica that was last asked to take over.
    successor: u64,
    /// The last entry that changed the roster or the map. One change runs at a time.
    pub config_change_index: u64,
    pub reads: Reads,
    pub writes: Writes,
    pub units: Units,
    pub bindings: Bindings,
    pub laggards: Laggards,
}

impl Election {
    /// A new group has had no leader, and its preferred one goes first.
    pub fn first(rank: usize) -> Self {
        Self { ticks_left: rank * ELECTION_TICKS, ..Self::default() }
    }

    pub fn is_paused(&self, now: Duration) -> bool {
        now < self.paused_until
    }
}

impl Replica {
    pub(super) fn heard_leader(&mut self, env: &mut Env) {
        if !self.is_sole_voter() {
            // Staggered by rank, which makes split votes rare.
            let stagger = 2 * self.election_rank(env) + env.rng.usize(..2);
            let ticks_left = ELECTION_TICKS + env.strain.extra_election_ticks() + stagger;
            self.election =
                Election { ticks_left, ballots: 0, paused_until: env.now.mono + VOTE_PAUSE };
        }
    }

    /// A replica whose engine has stalled campaigns after all the others.
    fn election_rank(&self, env: &Env) -> usize {
        if env.health.engine_stalled { self.peers.len() + 1 } else { self.rank }
    }

    /// A leader that has closed its connection is most likely dead, so the silence need last only as
    /// long as its read lease may. If it lives, its next heartbeat undoes this.
    pub fn peer_hung_up(&mut self, node_id: u64, env: &mut Env) {
        if self.lead.is_some() || self.node_of(self.raw.raft.leader_id) != node_id {
            return;
        }
        env.count("leaders_hung_up");
        let pause = self.election.paused_until.saturating_sub(env.now.mono);
        let ticks_left =
            pause.as_micros().div_ceil(TICK.as_micros()) as usize + self.election_rank(env);
        self.election.ticks_left = self.election.ticks_left.min(ticks_left.saturating_sub(1));
        // Or Raft would ignore candidates for longer than our own pause does.
        self.raw.raft.election_elapsed = ELECTION_TICKS;
    }

    /// Gives the election time to finish; more each time, in case disks or links are slow.
    pub(super) fn voted(&mut self, env: &mut Env) {
        self.election.ticks_left = env.rng.usize(6..12) << self.election.ballots.min(3);
        self.election.ballots += 1;
    }

    pub(super) fn tick_election(&mut self, env: &mut Env) {
        if self.lead.is_some() {
            if self.is_fit_to_lead(env) {
                let must_go = env.stopping || env.health.engine_stalled;
                return if must_go { self.step_aside(env) } else { self.hand_back(env) };
            }
            tracing::warn!(
                group = self.group,
                slow_disk = env.log_buffer.is_stalled(env.now.mono),
                "stepping down: the log is not syncing, or cluster time is not confirmed"
            );
            env.count("step_downs");
            let term = self.raw.raft.term;
            self.raw.raft.become_follower(term, INVALID_ID);
        } else if self.election.ticks_left > 0 {
            self.election.ticks_left -= 1;
        } else if !self.election.is_paused(env.now.mono)
            && self.unsynced.is_empty()
            && !self.raw.has_ready()
            && !env.stopping
            && self.is_fit_to_lead(env)
        {
            // A pre-vote disturbs no one, so it can be repeated soon.
            self.election.ticks_left = env.rng.usize(2..6);
            // It fails only for a message kind that is not local.
            let _ = self.raw.campaign();
        }
        self.notice_role(env);
    }

    pub(super) fn is_fit_to_lead(&self, env: &Env) -> bool {
        let now = env.now.mono;
        self.is_voter()
            && env.cluster_time_us().is_some()
            && self.has_majority_agreed_since(Duration::ZERO, env)
            && (self.is_sole_voter() || !env.log_buffer.is_stalled(now))
            // Campaigning reads the unapplied entries, which a snapshot being synced has replaced.
            && self.raw.raft.raft_log.applied >= self.log().base_index()
    }

    /// Whether a majority agrees with this node's time, by samples that are no older than `since`.
    pub(super) fn has_majority_agreed_since(&self, since: Duration, env: &Env) -> bool {
        let voters = &self.roster().voters;
        let agreeing = voters.iter().filter(|voter| {
            env.clock.agrees_with(voter.node_id, env.now.mono)
                && env.clock.has_sampled_since(voter.node_id, since)
        });
        2 * (agreeing.count() + 1) > voters.len()
    }

    /// Keeps leaders spread as the placement planned, by returning the lead to its first replica.
    fn hand_back(&mut self, env: &mut Env) {
        let now = env.now.mono;
        let is_due = self.rank > 0
            && now >= self.handovers.next_at
            && self.leads_since().is_some_and(|since| now >= since + HANDOVER_AFTER);
        let preferred = self.peers.first().filter(|peer| {
            is_due && now >= peer.steady_since + HANDOVER_AFTER && self.can_succeed(peer, env)
        });
        if let Some(successor) = preferred.map(|peer| peer.replica.replica_id) {
            self.hand_over(successor, env);
        }
    }

    /// Hands the lead to the best replica that can take it now, since this one must go.
    pub(super) fn step_aside(&mut self, env: &mut Env) {
        let placed = env.map.placement(self.group).map_or(0, |placement| placement.replicas.len());
        // Among replicas that all leave, the lead would only go round.
        let choices = if env.stopping { self.peers.len() } else { placed };
        let is_due = self.raw.raft.lead_transferee.is_none()
            && (env.stopping || env.now.mono >= self.handovers.next_at);
        let best =
            self.peers.iter().take(choices).find(|peer| is_due && self.can_succeed(peer, env));
        if let Some(successor) = best.map(|peer| peer.replica.replica_id) {
            self.hand_over(successor, env);
        }
    }

    fn can_succeed(&self, peer: &Peer, env: &Env) -> bool {
        self.is_heir(peer, env)
            && self.condition(&peer.replica, env) == Condition::CaughtUp
            && env.health_of(peer.replica.node_id).is_none_or(|health| !health.engine_stalled)
    }

    fn is_heir(&self, peer: &Peer, env: &Env) -> bool {
        self.roster().has_voter(peer.replica.replica_id)
            && !env.peers.is_stopping(peer.replica.node_id)
    }

    pub fn could_hand_over(&self, env: &Env) -> bool {
        let is_there = |peer: &Peer| peer.heard_within(PEER_PATIENCE / 3, env.now.mono);
        self.lead.is_some()
            && self.peers.iter().any(|peer| self.is_heir(peer, env) && is_there(peer))
    }

    fn hand_over(&mut self, successor: u64, env: &mut Env) {
        let Some(lead) = &mut self.lead else { return };
        self.handovers.begin(env.now.mono);
        lead.successor = successor;
        // The successor's votes ignore the pause, whenever in this term they come.
        lead.reads.give_up_lease();
        self.raw.transfer_leader(successor);
        env.count("handovers");
    }

    pub fn leads_since(&self) -> Option<Duration> {
        self.lead.as_ref().map(|lead| lead.since)
    }

    /// Brings [`Self::lead`] in line with Raft. Follows everything that can change the role.
    pub(super) fn notice_role(&mut self, env: &mut Env) {
        let raft = &self.raw.raft;
        let leading_term = (raft.state == StateRole::Leader).then_some(raft.term);
        if leading_term == self.lead.as_ref().map(|lead| lead.term) {
            return;
        }
        if let Some(lead) = self.lead.take() {
            tracing::info!(group = self.group, term = lead.term, "no longer leading");
            let mut refusal = self.not_leader();
            if refusal.leader_node_id == 0 {
                refusal.leader_node_id = self.node_of(lead.successor);
            }
            lead.reads.abandon(&refusal, env);
            lead.writes.abandon(&refusal, env);
            lead.units.abandon(&refusal, env);
            self.drop_spool(env);
            self.election.ticks_left = ELECTION_TICKS + 2 * self.rank;
        }
        if let Some(term) = leading_term {
            tracing::info!(group = self.group, term, "leading");
            env.count("elections_won");
            self.lead = Some(Lead {
                laggards: Laggards::default(),
                term,
                since: env.now.mono,
                successor: INVALID_ID,
                config_change_index: 0,
                reads: Reads::new(!env.config.strict_reads),
                writes: Writes::default(),
                units: Units::default(),
                bindings: Bindings::default(),
            });
        }
    }

    /// Leads, and has applied all that earlier leaders committed.
    pub fn is_caught_up_leader(&self) -> bool {
        self.lead.as_ref().is_some_and(|lead| lead.term == self.applier.seen.term)
    }

    pub(super) fn not_leader(&self) -> Error {
        Error {
            leader_node_id: self.node_of(self.raw.raft.leader_id),
            ..Error::new(ErrorCode::NotLeader, "this node does not lead the shard")
        }
    }
}
