//! Which leases a leader ends: those whose timers ran out, and those that went with a connection.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use ringkeep_shard::{Expiry, ShardEvent};

use super::Replica;
use crate::core::ConnectionId;
use crate::core::env::Env;

/// How long a new leader waits for the renewals that the election held up.
const ELECTION_GRACE: Duration = Duration::from_secs(1);
const MAX_EXPIRIES_PER_ENTRY: usize = 4_096;

/// The leases that end on disconnect, as far as this leader has seen them used.
#[derive(Default)]
pub struct Bindings {
    connections: BTreeMap<u64, ConnectionId>,
    disconnected: BTreeSet<u64>,
}

impl Replica {
    pub(super) fn hear(&mut self, event: ShardEvent, env: &Env) {
        match event {
            ShardEvent::Started(id, timer) => self.timers.start(id, timer, env.now.mono),
            ShardEvent::Stopped(id) => {
                self.timers.stop(id);
                if let Some(lead) = self.lead.as_mut().filter(|_| id.1 == 0) {
                    lead.bindings.connections.remove(&id.0);
                    lead.bindings.disconnected.remove(&id.0);
                }
            }
            ShardEvent::Lease(_)
            | ShardEvent::Lock(_)
            | ShardEvent::Ticket(_)
            | ShardEvent::Unpinned => {}
        }
    }

    pub fn lease_timers(&self) -> usize {
        self.timers.count()
    }

    pub(super) fn bind_lease(&mut self, lease_id: u64, user_id: u64, connection: ConnectionId) {
        let timer = self.timers.get((lease_id, 0));
        if timer
            .is_some_and(|timer| timer.end_on_disconnect && [0, timer.user_id].contains(&user_id))
            && let Some(lead) = &mut self.lead
        {
            lead.bindings.connections.insert(lease_id, connection);
            lead.bindings.disconnected.remove(&lease_id);
        }
    }

    pub fn connection_closed(&mut self, closed: ConnectionId) {
        if let Some(Bindings { connections, disconnected }) =
            self.lead.as_mut().map(|lead| &mut lead.bindings)
        {
            let bound = connections.extract_if(.., |_, connection| *connection == closed);
            disconnected.extend(bound.map(|(lease_id, _)| lease_id));
        }
    }

    pub(super) fn due_expiries(&self, time_us: u64, env: &Env) -> Vec<Expiry> {
        let (Some(lead), now) = (&self.lead, env.now.mono) else { return Vec::new() };
        let past_grace = now >= lead.since + ELECTION_GRACE;
        // A lone replica's cluster time jumps with its wall clock when it restarts. At level 1, a
        // peer's release may not tell of steps.
        let trusts_time = !self.is_sole_voter() && env.feature_level >= 2;
        let by_cluster_time =
            (self.timers.ended_by_cluster_time(time_us, env.clock.steady_from_us()))
                .take_while(|_| trusts_time)
                .filter(|&(_, started_at)| self.has_majority_agreed_since(started_at, env));
        let due: BTreeSet<_> = (lead.bindings.disconnected.iter().map(|&lease_id| (lease_id, 0)))
            .chain(self.timers.ended_by_own_clock(now).take_while(|_| past_grace))
            .chain(by_cluster_time.map(|(id, _)| id))
            .take(MAX_EXPIRIES_PER_ENTRY)
            .collect();
        due.into_iter().filter_map(|id| self.timers.expiry(id)).collect()
    }
}
