//! Granting, renewing and revoking leases, and noticing that one has lapsed.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use bytes::Bytes;
use ringkeep_proto::v1::{self, Error, ErrorCode};

use super::claims::Release;
use super::{
    CALL_TIMEOUT, Id, LeaseKeeper, LeaseKey, Purpose, RENEWALS_PER_TTL, RETRY_PAUSE, Timer,
    set_timer,
};

/// How long the locks' lease is kept once it holds nothing, in case another lock follows.
const LINGER: Duration = Duration::from_secs(5);

#[derive(Default)]
pub(super) struct Lease {
    /// A key on its shard.
    key: Bytes,
    /// `None` until it is granted, and again once the shard has ended it.
    pub id: Option<u64>,
    granting: bool,
    pub epoch: u64,
    /// `None` while it is not valid.
    valid_until: Option<Duration>,
    /// What guards see of that. It is set only at the poll after a renewal, once they have been
    /// told which claims the renewal did not cover.
    pub published: Arc<AtomicU64>,
    unpublished: bool,
    renew_at: Duration,
    /// No grant, claim, poll or release goes out before then.
    pub retry_at: Duration,
    wake_at: Option<Duration>,
    idle_since: Option<Duration>,
    pub last_error: Option<Error>,
    /// By the number that the shard knows each by.
    pub claims: BTreeMap<u64, Id>,
    /// Claims and releases that wait for the lease to be valid, or for `retry_at`.
    pub unsent: BTreeSet<Id>,
    pub unsent_releases: Vec<Release>,
    pub queued: usize,
    pub polling: bool,
    /// Every grant up to this revision has been seen.
    pub grants_seen: u64,
}

impl Lease {
    pub fn new(key: Bytes) -> Self {
        Self { key, ..Self::default() }
    }

    pub fn valid_id(&self) -> Option<u64> {
        self.id.filter(|_| self.valid_until.is_some())
    }
}

impl LeaseKey {
    pub(super) fn ttl(self) -> Duration {
        Duration::from_millis(self.ttl_ms)
    }
}

impl LeaseKeeper {
    /// Revokes every lease, whatever it holds.
    pub fn close(&mut self) {
        while let Some((&key, _)) = self.leases.first_key_value() {
            self.revoke(key, None);
        }
    }

    pub(super) fn lease_due(&mut self, now: Duration, key: LeaseKey) {
        let Some(lease) = self.leases.get_mut(&key) else { return };
        lease.wake_at = None;
        self.touched.insert(key);
        if lease.valid_until.is_some_and(|until| until <= now) {
            self.lapse(now, key);
        }
    }

    fn lapse(&mut self, now: Duration, key: LeaseKey) {
        let epoch = self.number();
        let Some(lease) = self.leases.get_mut(&key) else { return };
        (lease.epoch, lease.valid_until, lease.polling) = (epoch, None, false);
        std::mem::take(&mut lease.published).store(0, Ordering::SeqCst);
        self.touched.insert(key);
        for id in lease.claims.values().copied().collect::<Vec<_>>() {
            self.claim_lapsed(now, id);
        }
    }

    /// Takes a call's failure. It may be that the shard has ended the lease.
    pub(super) fn call_failed(&mut self, now: Duration, key: LeaseKey, error: Error) {
        let Some(lease) = self.leases.get_mut(&key) else { return };
        self.touched.insert(key);
        if error.code() == ErrorCode::LeaseEnded {
            lease.id = None;
            return self.lapse(now, key);
        }
        (lease.retry_at, lease.last_error) = (now + RETRY_PAUSE, Some(error));
    }

    pub(super) fn tend_lease(&mut self, now: Duration, key: LeaseKey) {
        let Some(lease) = self.leases.get_mut(&key) else { return };
        lease.idle_since = lease.claims.is_empty().then(|| lease.idle_since.unwrap_or(now));
        let linger = if key.group == 0 && lease.id.is_some() { LINGER } else { Duration::ZERO };
        let revoke_at = lease.idle_since.map(|since| since + linger);
        if revoke_at.is_some_and(|at| at <= now) && !lease.granting {
            return self.revoke(key, None);
        }
        let (may_retry, mut calls) = (now >= lease.retry_at, Vec::new());
        match lease.id {
            None if may_retry && !lease.granting => {
                lease.granting = true;
                let request = v1::GrantLeaseRequest {
                    key: lease.key.clone(),
                    ttl_ms: key.ttl_ms,
                    label: self.label.clone(),
                    end_on_disconnect: key.end_on_disconnect,
                    for_one_claim: false,
                };
                let first = lease.claims.values().next().and_then(|id| self.claims.get(id));
                let timeout = first.map(|claim| claim.patience(now)).filter(|left| !left.is_zero());
                let timeout = timeout.unwrap_or(CALL_TIMEOUT);
                calls.push((Purpose::Grant { key, sent_at: now }, request.into(), timeout));
            }
            // Whether or not the last one was answered: a later one is worth more.
            Some(lease_id) if now >= lease.renew_at => {
                lease.renew_at = now + key.ttl() / RENEWALS_PER_TTL;
                let purpose = Purpose::Renew { key, lease_id, sent_at: now };
                let timeout = key.ttl().clamp(Duration::from_secs(2), CALL_TIMEOUT);
                calls.push((purpose, v1::RenewLeaseRequest { lease_id }.into(), timeout));
            }
            _ => {}
        }
        if may_retry {
            self.releases.extend(lease.unsent_releases.drain(..));
        }
        if let Some(lease_id) = lease.valid_id().filter(|_| may_retry) {
            self.sendable.extend(std::mem::take(&mut lease.unsent));
            if lease.queued > 0 && !std::mem::replace(&mut lease.polling, true) {
                let request =
                    v1::AwaitGrantsRequest { lease_id, after_revision: lease.grants_seen };
                let purpose = Purpose::AwaitGrants { key, epoch: lease.epoch };
                calls.push((purpose, request.into(), CALL_TIMEOUT));
            }
        }
        let is_told = self.output.events.iter().all(|(_, e)| !matches!(e, super::Event::Lost(_)));
        if is_told && std::mem::take(&mut lease.unpublished) {
            lease.publish();
        }
        let times = [lease.id.map(|_| lease.renew_at), Some(lease.retry_at), revoke_at];
        let times = times.into_iter().flatten().filter(|&at| at > now).chain(lease.valid_until);
        let wake_at = if lease.unpublished { Some(now) } else { times.min() };
        set_timer(&mut self.timers, Timer::Lease(key), &mut lease.wake_at, wake_at);
        for (purpose, operation, timeout) in calls {
            self.call(purpose, operation, key.shard, timeout);
        }
    }

    pub(super) fn granted(
        &mut self,
        now: Duration,
        key: LeaseKey,
        sent_at: Duration,
        result: Result<v1::GrantLeaseResponse, Error>,
    ) {
        let epoch = self.number();
        // One that nobody wants any more holds nothing, and ends by itself.
        let Some(lease) = self.leases.get_mut(&key).filter(|lease| lease.granting) else { return };
        lease.granting = false;
        self.touched.insert(key);
        match result {
            Ok(response) => {
                (lease.id, lease.epoch, lease.grants_seen) = (Some(response.lease_id), epoch, 0);
                lease.renew_at = sent_at + key.ttl() / RENEWALS_PER_TTL;
                self.extend(now, key, sent_at, response.valid_ms);
            }
            Err(error) if error.code().is_final() => {
                for id in lease.claims.values().copied().collect::<Vec<_>>() {
                    self.fail(id, error.clone());
                }
            }
            Err(error) => self.call_failed(now, key, error),
        }
    }

    pub(super) fn renewed(
        &mut self,
        now: Duration,
        key: LeaseKey,
        lease_id: u64,
        sent_at: Duration,
        result: Result<v1::RenewLeaseResponse, Error>,
    ) {
        let Some(lease) = self.leases.get_mut(&key).filter(|l| l.id == Some(lease_id)) else {
            return;
        };
        match result {
            Ok(response) => {
                let broken = response.broken_claim_ids.iter().filter_map(|n| lease.claims.get(n));
                for id in broken.copied().collect::<Vec<_>>() {
                    self.claim_broken(now, id);
                }
                self.extend(now, key, sent_at, response.valid_ms);
            }
            Err(error) => {
                lease.renew_at = lease.renew_at.min(now + RETRY_PAUSE);
                self.call_failed(now, key, error);
            }
        }
    }

    fn extend(&mut self, now: Duration, key: LeaseKey, sent_at: Duration, valid_ms: u64) {
        let Some(lease) = self.leases.get_mut(&key) else { return };
        let until = sent_at + Duration::from_millis(valid_ms.min(key.ttl_ms));
        self.touched.insert(key);
        if until <= now || lease.valid_until.is_some_and(|known| until <= known) {
            return;
        }
        let has_guards = lease.valid_until.replace(until).is_some();
        (lease.last_error, lease.unpublished) = (None, has_guards);
        if !has_guards {
            lease.publish();
        }
        let wake_at = lease.wake_at.map_or(until, |at| at.min(until));
        set_timer(&mut self.timers, Timer::Lease(key), &mut lease.wake_at, Some(wake_at));
    }

    /// Forgets the lease and its claims. If the call fails, the lease ends by its TTL.
    pub(super) fn revoke(&mut self, key: LeaseKey, told: Option<Id>) {
        while let Some(&id) = self.leases.get(&key).and_then(|l| l.claims.values().next()) {
            self.forget(id);
        }
        let Some(mut lease) = self.leases.remove(&key) else { return };
        set_timer(&mut self.timers, Timer::Lease(key), &mut lease.wake_at, None);
        lease.published.store(0, Ordering::SeqCst);
        self.releases.extend(lease.unsent_releases);
        let Some(lease_id) = lease.id else { return self.tell_released(told, &Default::default()) };
        self.revokes_in_flight += 1;
        let request = v1::RevokeLeaseRequest { lease_id };
        self.call(Purpose::Revoke { told }, request.into(), key.shard, CALL_TIMEOUT);
    }
}

impl Lease {
    fn publish(&self) {
        let until_us = self.valid_until.map_or(0, |until| until.as_micros() as u64);
        self.published.store(until_us, Ordering::SeqCst);
    }
}
