//! When a shard's leases and broken claims run out, by this node's clocks.
//!
//! Every replica starts a timer when it applies a grant or renewal, which is after the client sent
//! it. So any of them may end the lease a TTL later, and an election does not restart the count.
//! A restart would, so cluster time sets a second, later end that all replicas share.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use ringkeep_shard::{Expiry, Timer, TimerId};

use crate::core::cluster::clock::{MAX_SKEW_US, MAX_UNNOTED_STEP_US};
use crate::core::log::buffer::OFFSET_TOLERANCE_US;

/// Cluster time gains at most this on real time: 0.5%.
const CLUSTER_US_PER_MS: u64 = 1_005;
/// The leader that starts a timer and the one that ends it each agree with some one node, which may
/// have restarted in between.
const MAX_LEADERS_APART_US: u64 =
    (2 * MAX_SKEW_US + MAX_UNNOTED_STEP_US) as u64 + OFFSET_TOLERANCE_US;

#[derive(Default)]
pub struct Timers {
    running: BTreeMap<TimerId, (Timer, Duration)>,
    by_own_clock: BTreeSet<(Duration, TimerId)>,
    by_cluster_time: BTreeSet<(u64, TimerId)>,
}

fn latest_end_us(timer: &Timer) -> u64 {
    let life_us = timer.ttl_ms.saturating_mul(CLUSTER_US_PER_MS);
    timer.started_at_us.saturating_add(life_us).saturating_add(MAX_LEADERS_APART_US)
}

impl Timers {
    pub fn of(timers: impl Iterator<Item = (TimerId, Timer)>, now: Duration) -> Self {
        let mut all = Self::default();
        timers.for_each(|(id, timer)| all.start(id, timer, now));
        all
    }

    pub fn start(&mut self, id: TimerId, timer: Timer, now: Duration) {
        self.stop(id);
        let ends_at = now + Duration::from_millis(timer.ttl_ms);
        self.running.insert(id, (timer, ends_at));
        self.by_own_clock.insert((ends_at, id));
        self.by_cluster_time.insert((latest_end_us(&timer), id));
    }

    pub fn stop(&mut self, id: TimerId) {
        if let Some((timer, ends_at)) = self.running.remove(&id) {
            self.by_own_clock.remove(&(ends_at, id));
            self.by_cluster_time.remove(&(latest_end_us(&timer), id));
        }
    }

    pub fn count(&self) -> usize {
        self.running.len()
    }

    pub fn get(&self, id: TimerId) -> Option<&Timer> {
        self.running.get(&id).map(|(timer, _)| timer)
    }

    pub fn ended_by_own_clock(&self, now: Duration) -> impl Iterator<Item = TimerId> {
        self.by_own_clock.iter().take_while(move |(at, _)| *at <= now).map(|&(_, id)| id)
    }

    /// Time that was stepped over has not passed, so no timer counts from before `steady_from_us`. Each
    /// comes with when this replica started it.
    pub fn ended_by_cluster_time(
        &self,
        time_us: u64,
        steady_from_us: u64,
    ) -> impl Iterator<Item = (TimerId, Duration)> {
        let due = self.by_cluster_time.iter().take_while(move |(at, _)| *at <= time_us);
        due.filter_map(move |&(_, id)| {
            let (timer, ends_at) = self.running[&id];
            let started_at_us = timer.started_at_us.max(steady_from_us);
            (latest_end_us(&Timer { started_at_us, ..timer }) <= time_us)
                .then(|| (id, ends_at - Duration::from_millis(timer.ttl_ms)))
        })
    }

    pub fn expiry(&self, id: TimerId) -> Option<Expiry> {
        Some(Expiry { lease_id: id.0, claim_id: id.1, renewals: self.get(id)?.renewals })
    }
}

#[test]
fn a_step_of_cluster_time_ends_no_timer_before_its_ttl_has_passed_since() {
    let timer = Timer {
        ttl_ms: 5_000,
        started_at_us: 1,
        renewals: 0,
        end_on_disconnect: false,
        user_id: 0,
    };
    let timers = Timers::of([((1, 0), timer)].into_iter(), Duration::ZERO);
    let has_ended = |second: u64, steady_from: u64| {
        timers.ended_by_cluster_time(second * 1_000_000, steady_from * 1_000_000).next().is_some()
    };
    assert_eq!([has_ended(5, 0), has_ended(7, 0)], [false, true]);
    assert_eq!([has_ended(60, 60), has_ended(65, 60), has_ended(67, 60)], [false, false, true]);
}
