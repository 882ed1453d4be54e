//! Leases on five nodes whose times have parted by a minute, as in a partition of many hours.

use std::time::Duration;

use ringkeep_routing::keeper::LeaseKey;

use super::locks::LEASE;
use super::{LONG, stage};
use crate::sim::network::End;
use crate::sim::{Checked, Sim, ms};

const TTL_MS: u64 = 20_000;
const MINUTE_US: i64 = 60_000_000;

impl Sim {
    /// The shard's leader, its two followers, and the two nodes that have no replica of it.
    fn five_roles(&self) -> [usize; 5] {
        let has_replica = |host: usize| {
            self.hosts[host].core().is_some_and(|core| core.replicas().any(|r| r.group == 0))
        };
        let mut hosts = [0, 1, 2, 3, 4];
        hosts.sort_by_key(|&host| (host != self.shard_leader(), !has_replica(host)));
        hosts
    }

    fn separate(&mut self, some: &[usize], others: &[usize]) {
        for (&one, &other) in some.iter().flat_map(|one| others.iter().map(move |o| (one, o))) {
            self.cut(End::Host(one), End::Host(other), LONG);
            self.cut(End::Host(other), End::Host(one), LONG);
        }
    }

    /// Has a client take the lock and die. Returns the earliest that its lease may end.
    fn abandon_lock(&mut self) -> Checked<Duration> {
        let due = self.now + ms(TTL_MS);
        let (holder, _) = self.holder(LeaseKey { ttl_ms: TTL_MS, ..LEASE })?;
        self.restart_client(holder.client);
        Ok(due)
    }

    fn kill_for(&mut self, host: usize, downtime: Duration) {
        self.kill(host);
        self.restart_after(host, downtime);
    }

    fn expect_lock_held_until(&mut self, due: Duration) -> Checked {
        while self.lock().is_some() {
            assert!(self.now < due + ms(8_000), "the lease lives on");
            self.run_for(ms(100))?;
        }
        assert!(self.now >= due, "it ended {:?} early", due - self.now);
        Ok(())
    }
}

/// The leader dies, and its follower rejoins: running, by a restart, or by a restart that all the nodes
/// follow with another.
#[test]
fn a_lease_from_a_side_that_fell_behind_lasts_its_ttl() {
    for (restarts, is_level_1) in (0..3).flat_map(|count| [(count, false), (count, true)]) {
        stage(
            |plan| (plan.nodes, plan.upgrade_at) = (5, is_level_1.then_some(10 * LONG)),
            |sim| {
                let [leader, follower, ahead @ ..] = sim.five_roles();
                sim.separate(&[leader, follower], &ahead);
                sim.run_for(ms(100))?;
                ahead.iter().for_each(|&host| sim.hosts[host].gained_us = MINUTE_US);
                sim.run_for(ms(3_000))?;

                let due = sim.abandon_lock()?;
                sim.kill_for(leader, 4 * LONG);
                if restarts > 0 {
                    sim.kill_for(follower, ms(100));
                }
                sim.network.heal();
                if restarts > 1 {
                    sim.run_for(ms(3_000))?;
                    ahead.iter().chain([&follower]).for_each(|&host| sim.kill_for(host, ms(100)));
                }
                sim.expect_lock_held_until(due)
            },
        );
    }
}

#[test]
fn a_leader_that_is_ahead_ends_no_lease_on_an_old_sample_of_a_peer_that_has_stepped_back() {
    stage(
        |plan| plan.nodes = 5,
        |sim| {
            let [leader, stays_ahead, steps_back, rest @ ..] = sim.five_roles();
            let ahead = [stays_ahead, steps_back];
            // Long enough for the two to sample each other, and too short for an election.
            sim.separate(&ahead, &[leader, rest[0], rest[1]]);
            ahead.iter().for_each(|&host| sim.hosts[host].gained_us = MINUTE_US);
            sim.run_for(ms(600))?;
            sim.network.heal();
            sim.separate(&[stays_ahead], &[leader, steps_back, rest[0], rest[1]]);
            sim.run_for(ms(5_000))?;
            sim.run_until("it leads again", LONG, |sim| sim.leader(0) == Some(leader))?;

            // Only the one that is ahead gets the grant, so it must be the next leader.
            sim.network.heal();
            sim.separate(&[stays_ahead], &[steps_back, rest[0], rest[1]]);
            sim.run_for(ms(500))?;
            sim.separate(&[leader], &[steps_back]);
            let due = sim.abandon_lock()?;
            sim.kill_for(leader, 4 * LONG);
            sim.run_for(ms(1_000))?;
            sim.network.heal();
            sim.expect_lock_held_until(due)
        },
    );
}
