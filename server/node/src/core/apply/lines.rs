//! Whose turn it is, among the Redis clients that are blocked on a shard's keys.
//!
//! Each node keeps its own clients in order, and polls with the first of each *line*. When a key
//! changes, only the node whose client came first is told. It keeps the turn until a later poll of its
//! says otherwise, so one element wakes one client.
//!
//! Nothing here is replicated. A new leader learns it all again from the polls, which bring each
//! client's time of arrival. What a node has said lapses if it stops polling.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use bytes::Bytes;
use ringkeep_proto::internal::{AwaitKeysRequest, AwaitKeysResponse, Line};
use ringkeep_shard::record_key;

use crate::core::config::PARK_PERIOD;

/// A poll is answered within one period, and the next follows at once.
const LIFE: Duration = PARK_PERIOD.saturating_mul(2);

/// A record's key, and the line's name.
type LineId = (Vec<u8>, Bytes);

#[derive(Default)]
pub struct Lines {
    pollers: BTreeMap<u64, Poller>,
    /// The time of arrival of each poller's first client.
    firsts: BTreeMap<LineId, BTreeSet<(u64, u64)>>,
    swept_at: Duration,
}

struct Poller {
    sequence: u64,
    heard_at: Duration,
    places: Vec<(LineId, u64)>,
}

fn id_of(line: &Line) -> LineId {
    // Copied, so that it keeps no message alive.
    (record_key(&line.namespace, &line.key), Bytes::copy_from_slice(&line.name))
}

impl Lines {
    /// `None` for a poll that is not new. Otherwise, whether its poller has given up a place, so that
    /// it may be another's turn.
    pub fn note(&mut self, request: &AwaitKeysRequest, now: Duration) -> Option<bool> {
        if now >= self.swept_at + PARK_PERIOD / 2 {
            self.swept_at = now;
            let lapsed = self.pollers.iter().filter(|(_, poller)| now > poller.heard_at + LIFE);
            Vec::from_iter(lapsed.map(|(&id, _)| id))
                .into_iter()
                .for_each(|id| drop(self.remove(id)));
        }
        if self.pollers.get(&request.poller).is_some_and(|known| known.sequence >= request.sequence)
        {
            return None;
        }
        let old = self.remove(request.poller);
        let ordered = request.lines.iter().filter(|line| line.arrived_at_us != 0);
        let places: Vec<_> = ordered.map(|line| (id_of(line), line.arrived_at_us)).collect();
        for (id, arrived_at_us) in &places {
            self.firsts.entry(id.clone()).or_default().insert((*arrived_at_us, request.poller));
        }
        let is_given_up = |(id, arrived_at_us): &(LineId, u64)| {
            self.firsts.get(id).is_some_and(|all| !all.contains(&(*arrived_at_us, request.poller)))
        };
        let has_given_up = old.iter().any(is_given_up);
        self.pollers
            .insert(request.poller, Poller { sequence: request.sequence, heard_at: now, places });
        Some(has_given_up)
    }

    /// Whether a later poll has replaced this one.
    pub fn is_replaced(&self, request: &AwaitKeysRequest) -> bool {
        self.pollers.get(&request.poller).is_some_and(|known| known.sequence > request.sequence)
    }

    /// Leaves of the changed keys those for which it is the poller's turn.
    pub fn keep_turns(&self, request: &AwaitKeysRequest, changed: &mut AwaitKeysResponse) {
        changed.versions.retain(|&at, _| {
            let line = &request.lines[at as usize];
            let first = || self.firsts.get(&id_of(line)).and_then(BTreeSet::first);
            line.arrived_at_us == 0 || first().is_none_or(|&(_, poller)| poller == request.poller)
        });
    }

    fn remove(&mut self, poller: u64) -> Vec<(LineId, u64)> {
        let places = self.pollers.remove(&poller).map(|known| known.places).unwrap_or_default();
        for (id, arrived_at_us) in &places {
            let all = self.firsts.get_mut(id);
            if all.is_some_and(|all| all.remove(&(*arrived_at_us, poller)) && all.is_empty()) {
                self.firsts.remove(id);
            }
        }
        places
    }
}
