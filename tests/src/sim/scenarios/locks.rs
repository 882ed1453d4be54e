//! Locks and leases through pauses, lost messages and changes of leader. Client 0 looks on.

use std::time::Duration;

use ringkeep_proto::v1::*;
use ringkeep_routing::keeper::{Event, Grant, Id, LeaseKey, LockRequest, Loss};

use super::{LONG, response, stage};
use crate::sim::client::Command;
use crate::sim::features::locks::{fenced_put, lock_request};
use crate::sim::network::End;
use crate::sim::{Checked, Sim, ms};

const LOCK: &str = "lock";
const TTL_MS: u64 = 3_000;
const TTL: Duration = Duration::from_millis(TTL_MS);
pub(super) const LEASE: LeaseKey =
    LeaseKey { group: 0, shard: 0, ttl_ms: TTL_MS, end_on_disconnect: false };

/// A request, and the client that made it.
#[derive(Clone, Copy)]
pub(super) struct Requester {
    pub client: usize,
    id: Id,
}

impl Sim {
    fn request_lock(
        &mut self,
        client: usize,
        name: &'static str,
        lease: LeaseKey,
        adjust: impl FnOnce(&mut LockRequest),
    ) -> Requester {
        self.scheduled += 1;
        let id = self.scheduled;
        self.command(client, [Command::Acquire(id, lock_request(id, name.into(), lease, adjust))]);
        Requester { client, id }
    }

    /// A new client that holds the lock.
    pub(super) fn holder(&mut self, lease: LeaseKey) -> Checked<(Requester, Grant)> {
        let client = self.add_client(0, false);
        let holder = self.request_lock(client, LOCK, lease, |_| ());
        Ok((holder, self.await_grant(holder)?.1))
    }

    /// A new client at the back of the lock's queue.
    fn waiter(&mut self) -> Checked<Requester> {
        let (client, before) = (self.add_client(0, false), self.waiters());
        let waiter = self.request_lock(client, LOCK, LEASE, |_| ());
        self.run_until("it has queued", LONG, |sim| sim.waiters() > before)?;
        Ok(waiter)
    }

    /// A new client whose lease another lock keeps renewed.
    fn live_client(&mut self) -> Checked<Requester> {
        let client = self.add_client(0, false);
        let other = self.request_lock(client, "other", LEASE, |_| ());
        self.await_grant(other).map(|_| other)
    }

    fn release(&mut self, requester: Requester) {
        self.command(requester.client, [Command::Release(requester.id)]);
    }

    fn told<T>(&self, to: Requester, pick: impl Fn(&Event) -> Option<T>) -> Option<(Duration, T)> {
        let mut events = self.clients[to.client].events.iter().filter(|(id, ..)| *id == to.id);
        events.find_map(|(_, at, event)| Some((*at, pick(event)?)))
    }

    fn grant(&self, to: Requester) -> Option<(Duration, Grant)> {
        self.told(to, |event| if let Event::Granted(g) = event { Some(g.clone()) } else { None })
    }

    fn loss(&self, to: Requester) -> Option<(Duration, Loss)> {
        self.told(to, |event| if let Event::Lost(loss) = event { Some(*loss) } else { None })
    }

    fn await_grant(&mut self, to: Requester) -> Checked<(Duration, Grant)> {
        self.run_until("the lock is granted", LONG, |sim| sim.grant(to).is_some())?;
        Ok(self.grant(to).expect("it has come"))
    }

    pub(super) fn lock(&mut self) -> Option<Lock> {
        let outcome = self.call(DescribeLockRequest { name: LOCK.into(), ..Default::default() });
        outcome.and_then(response::<DescribeLockResponse>).expect("the shard answers").lock
    }

    fn waiters(&mut self) -> u32 {
        self.lock().map_or(0, |lock| lock.waiter_count)
    }

    fn assert_kept(&mut self, holder: Requester, grant: &Grant) {
        assert_eq!((self.loss(holder), grant.loss_by(self.now)), (None, None));
        assert_eq!(self.lock().map(|lock| lock.holders[0].token), Some(grant.token));
    }
}

#[test]
fn a_waiter_that_is_frozen_past_its_lease_gets_no_usable_grant() {
    // An early release grants the lock to the frozen one, and the news waits for it to thaw.
    for release_after in [ms(0), TTL + ms(500)] {
        stage(
            |_| (),
            |sim| {
                let (holder, _) = sim.holder(LEASE)?;
                let (frozen, next) = (sim.waiter()?, sim.waiter()?);
                sim.clients[frozen.client].paused_until = sim.now + 2 * TTL;
                sim.run_for(release_after)?;
                sim.release(holder);
                let (granted_at, grant) = sim.await_grant(next)?;
                assert!(granted_at < sim.clients[frozen.client].paused_until);

                sim.run_for(3 * TTL)?;
                assert!(sim.grant(frozen).is_none());
                sim.assert_kept(next, &grant);
                sim.release(next);
                assert!(sim.await_grant(frozen)?.1.token > grant.token);
                Ok(())
            },
        );
    }
}

/// A panic drops the guard, which is the release that the longest delays make.
#[test]
fn an_acquire_that_is_cancelled_at_any_moment_leaves_nothing_behind() {
    for (is_held, reply_is_lost) in [(false, false), (true, false), (false, true), (true, true)] {
        stage(
            |_| (),
            |sim| {
                let other = sim.live_client()?;
                let mut grants = 0;
                for delay_us in (0..3_000).step_by(150) {
                    let rival = is_held.then(|| sim.request_lock(0, LOCK, LEASE, |_| ()));
                    rival.map(|rival| sim.await_grant(rival)).transpose()?;
                    if reply_is_lost {
                        sim.cut(End::Host(sim.shard_leader()), End::Client(other.client), ms(5));
                    }
                    let cancelled = sim.request_lock(other.client, LOCK, LEASE, |_| ());
                    rival.inspect(|&rival| sim.release(rival));
                    sim.run_for(Duration::from_micros(delay_us))?;
                    grants += usize::from(sim.grant(cancelled).is_some());
                    sim.release(cancelled);
                    sim.run_for(ms(10))?;
                    sim.run_until("the lock is free", TTL, |sim| sim.lock().is_none())?;
                }
                assert!(
                    reply_is_lost || (1..20).contains(&grants),
                    "some held it, and some did not"
                );
                assert_eq!(sim.loss(other), None);
                sim.release(other);
                sim.run_until("no lease is left", LONG, |sim| {
                    sim.hosts.iter().filter_map(|host| host.core()).all(|c| c.lease_timers() == 0)
                })
            },
        );
    }
}

#[test]
fn five_waiters_keep_their_order_through_a_long_hold_and_a_failover() {
    stage(
        |_| (),
        |sim| {
            let (mut holder, mut grant) = sim.holder(LEASE)?;
            let waiters = (0..5).map(|_| sim.waiter()).collect::<Checked<Vec<_>>>()?;
            sim.run_for(10 * TTL)?;
            sim.kill(sim.shard_leader());
            for (place, &waiter) in waiters.iter().enumerate() {
                sim.assert_kept(holder, &grant);
                assert!(waiters[place..].iter().all(|&later| sim.grant(later).is_none()));
                sim.release(holder);
                (holder, grant) = (waiter, sim.await_grant(waiter)?.1);
            }
            Ok(())
        },
    );
}

#[test]
fn an_acquire_whose_reply_is_lost_needs_one_release() {
    for leader_dies in [false, true] {
        stage(
            |_| (),
            |sim| {
                let (other, leader) = (sim.live_client()?, sim.shard_leader());
                sim.cut(End::Host(leader), End::Client(other.client), ms(100));
                // Reentrant, so that a retry which counted twice would hold it twice.
                let holder =
                    sim.request_lock(other.client, LOCK, LEASE, |w| w.terms.owner = "me".into());
                sim.run_for(ms(20))?;
                let token = sim.lock().expect("the claim has committed").holders[0].token;
                assert!(sim.grant(holder).is_none());
                if leader_dies {
                    sim.kill(leader);
                }
                assert_eq!(sim.await_grant(holder)?.1.token, token);
                sim.release(holder);
                sim.run_for(ms(20))?;
                assert_eq!((sim.lock(), sim.loss(other)), (None, None));
                Ok(())
            },
        );
    }
}

#[test]
fn a_holder_that_is_cut_off_learns_of_its_loss_first_and_is_fenced() {
    stage(
        |plan| plan.drift_ppm = 1_000,
        |sim| {
            let (holder, grant) = sim.holder(LEASE)?;
            let next = sim.waiter()?;
            let write = fenced_put(&LOCK.into(), grant.token);
            response::<PutResponse>(sim.call(write.clone())?)?;
            sim.isolate_client(holder.client, 2 * TTL);
            let (granted_at, _) = sim.await_grant(next)?;
            assert!(matches!(sim.loss(holder), Some((at, Loss::Expired)) if at < granted_at));

            sim.release(next);
            sim.run_for(3 * TTL)?;
            assert_eq!((sim.lock(), grant.loss_by(sim.now)), (None, Some(Loss::Expired)));
            sim.submit(holder.client, write, LONG, None);
            let code = sim.await_outcome(holder.client)?.error().map(Error::code);
            assert_eq!(code, Some(ErrorCode::StaleToken));
            Ok(())
        },
    );
}

#[test]
fn one_failed_renewal_costs_no_lock() {
    // The first renewal is lost on its way. In the second case, so is every retry until it fails.
    for (ttl_ms, outage) in [(TTL_MS, ms(200)), (20_000, ms(10_500))] {
        stage(
            |_| (),
            |sim| {
                let (holder, grant) = sim.holder(LeaseKey { ttl_ms, ..LEASE })?;
                sim.run_for(ms(ttl_ms / 4 - 100))?;
                sim.isolate_client(holder.client, outage);
                sim.run_for(ms(3 * ttl_ms))?;
                sim.assert_kept(holder, &grant);
                Ok(())
            },
        );
    }
}

#[test]
fn a_new_leader_every_three_seconds_adds_at_most_one_grace_to_a_lease() {
    const GRACE: Duration = Duration::from_secs(1);
    for (restarts, first_change) in
        [false, true].into_iter().flat_map(|r| [0, 1_000, 2_000].map(|at| (r, ms(at))))
    {
        stage(
            |_| (),
            |sim| {
                let due = sim.now + ms(10_000);
                let (holder, _) = sim.holder(LeaseKey { ttl_ms: 10_000, ..LEASE })?;
                sim.restart_client(holder.client);
                let (mut change_at, mut leaderless) = (sim.now + first_change, Duration::ZERO);
                let timed =
                    |sim: &Sim, host: usize| sim.hosts[host].core().map(|c| c.lease_timers());
                while sim.leader(0).is_none_or(|leader| timed(sim, leader) == Some(1)) {
                    if sim.now >= change_at {
                        let leader = sim.shard_leader();
                        match restarts {
                            true => sim.kill(leader),
                            false => sim.hosts[leader].paused_until = sim.now + ms(1_200),
                        }
                        sim.restart_after(leader, ms(1_200));
                        change_at += ms(3_000);
                    }
                    // No lease can end during an election.
                    let leader = sim.leader(0).filter(|&l| sim.hosts[l].paused_until <= sim.now);
                    leaderless += if sim.now > due && leader.is_none() { ms(10) } else { ms(0) };
                    sim.run_for(ms(10))?;
                    assert!(sim.now < due + GRACE + leaderless + ms(200), "the lease lives on");
                }
                assert!(sim.now >= due, "it ended {:?} early", due - sim.now);
                assert_eq!(sim.lock(), None);
                Ok(())
            },
        );
    }
}

#[test]
fn a_leader_that_stalls_past_a_lease_does_not_end_it_on_waking() {
    for only_its_disk in [false, true] {
        stage(
            |_| (),
            |sim| {
                let (holder, grant) = sim.holder(LEASE)?;
                let waiter = sim.waiter()?;
                let (stalled, until) = (sim.shard_leader(), sim.now + 3 * TTL);
                match only_its_disk {
                    true => sim.hosts[stalled].stalled_disk_until = until,
                    false => sim.hosts[stalled].paused_until = until,
                }
                sim.run_for(2 * TTL)?;
                assert_ne!(sim.shard_leader(), stalled);
                sim.run_until("it leads again", LONG, |sim| sim.leader(0) == Some(stalled))?;
                sim.run_for(2 * TTL)?;
                sim.assert_kept(holder, &grant);
                assert_eq!((sim.waiters(), sim.grant(waiter).is_some()), (1, false));
                Ok(())
            },
        );
    }
}

#[test]
fn a_dead_holders_lock_passes_on_at_once_only_if_it_asked_for_that() {
    for end_on_disconnect in [false, true] {
        stage(
            |_| (),
            |sim| {
                let start = sim.now;
                let (holder, _) = sim.holder(LeaseKey { end_on_disconnect, ..LEASE })?;
                let next = sim.waiter()?;
                sim.restart_client(holder.client);
                let waited = sim.await_grant(next)?.0 - start;
                let least = if end_on_disconnect { ms(0) } else { TTL };
                assert!((least..least + ms(300)).contains(&waited), "{waited:?}");
                Ok(())
            },
        );
    }
}

#[test]
fn a_reentry_never_inherits_end_on_disconnect() {
    stage(
        |_| (),
        |sim| {
            let owned = |request: &mut LockRequest| request.terms.owner = "me".into();
            let first =
                sim.request_lock(0, LOCK, LeaseKey { end_on_disconnect: true, ..LEASE }, owned);
            sim.await_grant(first)?;
            let second = sim.request_lock(0, LOCK, LEASE, owned);
            sim.run_for(ms(100))?;
            let refusal =
                sim.told(second, |e| if let Event::Failed(e) = e { Some(e.code()) } else { None });
            assert_eq!(refusal.map(|(_, code)| code), Some(ErrorCode::InvalidArgument));
            assert_eq!(sim.lock().map(|lock| lock.holders[0].hold_count), Some(1));
            Ok(())
        },
    );
}
