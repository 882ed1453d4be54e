//! What the meta group's leader does for the cluster: it commits operators' edits, ends the moves
//! that groups have finished, notes new addresses, empties members that stay down, and raises the
//! feature level.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use ringkeep_proto::META_GROUP;
use ringkeep_proto::v1::{ClusterMap, Error, ErrorCode, MemberState};

use crate::core::jobs::Work;
use crate::core::replica::Replica;
use crate::core::{Core, Meta, TrafficClass};
use crate::wire::FinishedMove;

/// Every new map goes to every node, so moves that end close together share one.
const ROUND_INTERVAL: Duration = Duration::from_millis(200);
const REBUILD_INTERVAL: Duration = Duration::from_secs(1);
/// A leader that was itself cut off must hear its peers before it judges them. And a member that
/// was away must be up for this long before it gets replicas again.
const STEADY_SPELL: Duration = Duration::from_secs(3);

#[derive(Default)]
pub struct Rebalancer {
    /// By group: the latest move that it has finished.
    finished: BTreeMap<u32, u64>,
    next_round_at: Duration,
    /// `None` while a job plans one.
    next_rebuild_at: Option<Duration>,
}

impl Rebalancer {
    pub fn new() -> Self {
        Self { next_rebuild_at: Some(Duration::ZERO), ..Self::default() }
    }

    pub fn hear(&mut self, moves: &[FinishedMove], map: &ClusterMap) {
        for done in moves {
            if map.placement(done.group).is_some_and(|at| at.move_version == done.move_version) {
                self.finished.insert(done.group, done.move_version);
            }
        }
    }
}

impl Core {
    pub(in crate::core) fn leads_meta(&self) -> bool {
        self.replicas.get(&META_GROUP).is_some_and(Replica::is_caught_up_leader)
    }

    /// On the meta group's leader: the latest version, and the members that are down.
    pub fn meta_to_edit(&self) -> Result<(Meta, BTreeSet<u64>), Error> {
        match self.replicas.get(&META_GROUP).filter(|_| self.leads_meta()) {
            Some(replica) if replica.may_change_config(&self.env) => {
                Ok((self.env.meta(), self.env.peers.down(self.env.now.mono)))
            }
            Some(_) => Err(Error::new(ErrorCode::Busy, "the meta group is committing a change")),
            None => Err(Error::new(ErrorCode::NotLeader, "this node does not lead the meta group")),
        }
    }

    /// Returns false unless `next` follows the latest version, and this node can propose it now.
    pub fn propose_meta(&mut self, next: &Meta) -> bool {
        let follows = self.meta_to_edit().is_ok() && next.map.version == self.env.map.version + 1;
        if follows {
            self.with_replica(META_GROUP, |replica, _| replica.propose_meta(next.to_bytes()));
        }
        follows
    }

    pub(in crate::core) fn tick_rebalancer(&mut self) {
        let (now, map) = (self.env.now.mono, self.env.map.clone());
        if now < self.rebalancer.next_round_at {
            return;
        }
        self.rebalancer.next_round_at = now + ROUND_INTERVAL;
        self.report_moves(&map);
        if self.meta_to_edit().is_err() {
            return;
        }
        let feature_level =
            self.env.peers.levels_offered(now).fold(self.env.offered_level(), u32::min);
        let finished = std::mem::take(&mut self.rebalancer.finished);
        if let Some(next) =
            (!finished.is_empty()).then(|| ringkeep_cluster::settle(&map, &finished)).flatten()
        {
            self.propose_map(next, "moves_settled");
        } else if let Some(next) = self.relocated_map() {
            self.propose_map(next, "relocations_logged");
        } else if feature_level > map.feature_level && !self.env.stopping {
            let next =
                ClusterMap { version: map.version + 1, feature_level, ..ClusterMap::clone(&map) };
            self.propose_map(next, "feature_levels_raised");
        } else if self.rebalancer.next_rebuild_at.is_some_and(|at| now >= at) {
            self.plan_rebuild();
        }
    }

    fn report_moves(&mut self, map: &ClusterMap) {
        let finished: Vec<_> =
            self.replicas.values().filter_map(|r| r.finished_move(map)).collect();
        for replica in map.meta.iter().flat_map(|meta| meta.all()).filter(|_| !finished.is_empty())
        {
            if replica.node_id == self.env.config.node_id {
                self.rebalancer.hear(&finished, map);
            } else {
                self.env.batch_to(replica.node_id, TrafficClass::Control).finished_moves =
                    finished.clone();
            }
        }
    }

    fn plan_rebuild(&mut self) {
        let (now, env) = (self.env.now.mono, &mut self.env);
        let is_steady =
            self.replicas[&META_GROUP].leads_since().is_some_and(|at| now >= at + STEADY_SPELL);
        let mut overdue = match env.map.rebuild_after_ms {
            1.. if is_steady => {
                env.peers.down_for(Duration::from_millis(env.map.rebuild_after_ms), now)
            }
            _ => BTreeSet::new(),
        };
        let mut returned = env.peers.up_for(STEADY_SPELL, now);
        returned.insert(env.config.node_id);
        let is =
            |state, id: &u64| env.map.member(*id).is_some_and(|member| member.state() == state);
        overdue.retain(|id| is(MemberState::Active, id));
        returned.retain(|id| is(MemberState::Away, id));
        if !overdue.is_empty() || !returned.is_empty() {
            self.rebalancer.next_rebuild_at = None;
            let (map, down) = (env.map.clone(), env.peers.down(now));
            env.start_job(Work::PlanRebuild { map, overdue, returned, down });
        }
    }

    pub(in crate::core) fn rebuild_planned(&mut self, next: Option<ClusterMap>) {
        self.rebalancer.next_rebuild_at = Some(self.env.now.mono + REBUILD_INTERVAL);
        next.into_iter().for_each(|next| self.propose_map(next, "rebuilds_planned"));
    }

    fn propose_map(&mut self, next: ClusterMap, event: &'static str) {
        if self.propose_meta(&self.env.meta().with_map(next)) {
            self.env.count(event);
        }
    }
}
