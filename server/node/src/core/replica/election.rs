//! When a replica campaigns, steps down or hands over, and what changes when it leads.

use std::time::Duration;

use raft::{INVALID_ID, ProgressState, StateRole};
use ringkeep_proto::v1::{Error, ErrorCode};

use super::Replica;
use super::leases::Bindings;
use super::reads::Reads;
use super::writes::Writes;
use crate::core::config::{ELECTION_TICKS, VOTE_PAUSE};
use crate::core::env::Env;

/// A longer silence from a peer ends its steady spell.
pub const STEADY_GAP: Duration = Duration::from_millis(500);
/// The preferred replica gets the lead back once it has been steady for this long, and is close.
const HANDOVER_AFTER: Duration = Duration::from_secs(2);
const HANDOVER_MAX_LAG_ENTRIES: u64 = 64;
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
    pub reads: Reads,
    pub writes: Writes,
    pub bindings: Bindings,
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
    pub(super) fn rank(&self) -> usize {
        self.voters.iter().position(|voter| voter.replica_id == self.raw.raft.id).unwrap_or(0)
    }

    pub(super) fn heard_leader(&mut self, env: &mut Env) {
        if !self.peers.is_empty() {
            // Staggered by rank, which makes split votes rare.
            let ticks_left = ELECTION_TICKS + 2 * self.rank() + env.rng.usize(..2);
            self.election =
                Election { ticks_left, ballots: 0, paused_until: env.now.mono + VOTE_PAUSE };
        }
    }

    /// Gives the election time to finish; more each time, in case disks or links are slow.
    pub(super) fn voted(&mut self, env: &mut Env) {
        self.election.ticks_left = env.rng.usize(6..12) << self.election.ballots.min(3);
        self.election.ballots += 1;
    }

    pub(super) fn tick_election(&mut self, env: &mut Env) {
        if self.lead.is_some() {
            if self.is_fit_to_lead(env) {
                return self.hand_back(env);
            }
            tracing::warn!(
                group = self.group,
                slow_disk = env.journal.is_stalled(env.now.mono),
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
        let agreeing = self.peers.iter().filter(|p| env.clock.agrees_with(p.voter.node_id, now));
        env.cluster_time_us().is_some()
            && 2 * (agreeing.count() + 1) > self.voters.len()
            && (self.peers.is_empty() || !env.journal.is_stalled(now))
            // Campaigning reads the unapplied entries, which a snapshot being synced has replaced.
            && self.raw.raft.raft_log.applied >= self.log().base_index()
    }

    /// Keeps leaders spread as the placement planned, by returning the lead to its first replica.
    fn hand_back(&mut self, env: &mut Env) {
        let (now, preferred) = (env.now.mono, self.voters[0]);
        let Some(peer) = self.peers.iter().find(|peer| peer.voter == preferred) else { return };
        let raft = &self.raw.raft;
        let is_close = raft.prs().get(preferred.replica_id).is_some_and(|progress| {
            progress.state == ProgressState::Replicate
                && progress.matched + HANDOVER_MAX_LAG_ENTRIES >= raft.raft_log.last_index()
        });
        let Some(lead) = self.lead.as_mut().filter(|lead| now >= lead.since + HANDOVER_AFTER)
        else {
            return;
        };
        if is_close
            && now >= self.handovers.next_at
            && peer.heard_within(STEADY_GAP, now)
            && now >= peer.steady_since + HANDOVER_AFTER
            && env.clock.agrees_with(preferred.node_id, now)
        {
            self.handovers.begin(now);
            lead.successor = preferred.replica_id;
            // The successor's votes ignore the pause, whenever in this term they come.
            lead.reads.give_up_lease();
            self.raw.transfer_leader(preferred.replica_id);
            env.count("handovers");
        }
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
            self.drop_spool(env);
            self.election.ticks_left = ELECTION_TICKS + 2 * self.rank();
        }
        if let Some(term) = leading_term {
            tracing::info!(group = self.group, term, "leading");
            env.count("elections_won");
            self.lead = Some(Lead {
                term,
                since: env.now.mono,
                successor: INVALID_ID,
                reads: Reads::new(!env.config.strict_reads),
                writes: Writes::default(),
                bindings: Bindings::default(),
            });
        }
    }

    /// Leads, and has applied all that earlier leaders committed.
    pub(super) fn is_caught_up_leader(&self) -> bool {
        self.lead.as_ref().is_some_and(|lead| lead.term == self.applier.seen.term)
    }

    pub(super) fn not_leader(&self) -> Error {
        Error {
            leader_node_id: self.node_of(self.raw.raft.leader_id),
            ..Error::new(ErrorCode::NotLeader, "this node does not lead the shard")
        }
    }
}
