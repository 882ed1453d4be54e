//! What each operation on leases and locks means. All of it is in memory, so none waits for the
//! disk, and an operation that is refused has changed nothing.

use bytes::Bytes;
use prost::Message;
use ringkeep_proto::lease;
use ringkeep_proto::limits::DEFAULT_PAGE_ITEMS;
use ringkeep_proto::v1::{self, Error, ErrorCode, Outcome, operation::Kind};

use super::leases::{self, Leases};
use super::{Claim, ClaimId, Lock, Locks};
use crate::cache::invalidations::Invalidations;
use crate::cache::tickets::Tickets;
use crate::format::layout::{Summary, lock_key};
use crate::txn::attempts::Attempts;
use crate::{Expiry, Fault, Limits, ShardEvent, Table, Timer, TimerId};

const MAX_GRANTS: usize = 1_000;
const MAX_SHOWN_HOLDERS: usize = 100;
/// A page of locks ends with the one that takes it past this.
const MAX_PAGE_BYTES: usize = 256 << 10;
/// Of a name in an error, which the retry table keeps.
const MAX_QUOTED_BYTES: usize = 64;

#[derive(Default)]
pub struct Coordination {
    pub leases: Leases,
    pub locks: Locks,
    pub tickets: Tickets,
    pub invalidations: Invalidations,
    pub attempts: Attempts,
    pub events: Vec<ShardEvent>,
}

impl Coordination {
    pub fn open(table: &impl Table) -> Result<Self, Fault> {
        let (mut locks, attempts) = (Locks::open(table)?, Attempts::open(table)?);
        for fence in attempts.all_prepared().flat_map(|prepared| &prepared.fences) {
            locks.pin(lock_key(&fence.namespace, &fence.name), fence.token);
        }
        Ok(Self {
            leases: Leases::open(table)?,
            locks,
            attempts,
            tickets: Tickets::open(table)?,
            invalidations: Invalidations::open(table)?,
            events: Vec::new(),
        })
    }

    pub fn save(&mut self, table: &mut impl Table) {
        self.leases.save(table);
        self.locks.save(table);
        self.tickets.save(table);
        self.invalidations.save(table);
        self.attempts.save(table);
    }

    /// `None` if the write is not about leases or locks.
    pub fn write(
        &mut self,
        operation: &v1::Operation,
        summary: &mut Summary,
        shard: u32,
        limits: &Limits,
    ) -> Option<Outcome> {
        if let Err(denied) = self.check_user(operation) {
            return Some(denied.into());
        }
        let result = match operation.kind.as_ref()? {
            Kind::GrantLease(request) => {
                self.grant(request, operation.user_id, summary, shard, limits)
            }
            Kind::RenewLease(request) => self.renew(request.lease_id, summary.time_us),
            Kind::RevokeLease(request) => self.live(request.lease_id).map(|()| {
                self.end(&[request.lease_id], Vec::new(), summary);
                v1::RevokeLeaseResponse {}.into()
            }),
            Kind::Claim(request) => self.live(request.lease_id).and_then(|()| {
                self.locks.claim(request, summary, limits, &mut self.events).map(Into::into)
            }),
            Kind::Release(request) => self.release((request.lease_id, request.claim_id), summary),
            Kind::BreakLock(request) => Ok(self.break_lock(request, summary.time_us).into()),
            _ => return None,
        };
        Some(result.unwrap_or_else(Into::into))
    }

    /// Lease ids can be guessed, so a user may name only the leases that it took.
    pub fn check_user(&self, operation: &v1::Operation) -> Result<(), Error> {
        let named = operation.with_nested().filter_map(v1::Operation::lease_id);
        let mut owners = named.filter_map(|lease_id| Some(self.leases.live(lease_id)?.user_id));
        match operation.user_id != 0 && owners.any(|owner| owner != operation.user_id) {
            true => Err(Error::new(ErrorCode::PermissionDenied, "the lease is another user's")),
            false => Ok(()),
        }
    }

    fn live(&self, lease_id: u64) -> Result<(), Error> {
        self.leases.live(lease_id).map(drop).ok_or_else(leases::ended)
    }

    fn grant(
        &mut self,
        request: &v1::GrantLeaseRequest,
        user_id: u64,
        summary: &mut Summary,
        shard: u32,
        limits: &Limits,
    ) -> Result<Outcome, Error> {
        if self.leases.len() >= limits.leases as usize {
            let message = format!(
                "the shard has {} leases, which is the limit; hold many locks or keys on one",
                limits.leases
            );
            return Err(Error::new(ErrorCode::LimitExceeded, message));
        }
        let lease_id = lease::id(summary.take_revision(), shard);
        let timer = self.leases.grant(lease_id, request, user_id, summary.time_us);
        self.events.push(ShardEvent::Started((lease_id, 0), timer));
        Ok(v1::GrantLeaseResponse { lease_id, valid_ms: lease::valid_ms(timer.ttl_ms) }.into())
    }

    fn renew(&mut self, lease_id: u64, now_us: u64) -> Result<Outcome, Error> {
        let broken_claim_ids: Vec<_> = self.locks.broken_of(lease_id).map(|id| id.1).collect();
        if !broken_claim_ids.is_empty() && self.is_for_one_claim(lease_id) {
            let message = "the lock was broken, so its lease cannot be renewed; stop its work";
            return Err(Error::new(ErrorCode::LeaseEnded, message));
        }
        let timer = self.leases.renew(lease_id, now_us).ok_or_else(leases::ended)?;
        self.events.push(ShardEvent::Started((lease_id, 0), timer));
        Ok(v1::RenewLeaseResponse { valid_ms: lease::valid_ms(timer.ttl_ms), broken_claim_ids }
            .into())
    }

    fn is_for_one_claim(&self, lease_id: u64) -> bool {
        self.leases.live(lease_id).is_some_and(|lease| lease.for_one_claim)
    }

    fn release(&mut self, id: ClaimId, summary: &mut Summary) -> Result<Outcome, Error> {
        if self.locks.get(id).is_none() {
            let message = "this claim neither holds nor awaits a lock: it was released, its \
                           lease has ended, or it is someone else's; only a holder can release";
            return Err(Error::new(ErrorCode::NotHolder, message));
        }
        self.end(&[], vec![id], summary);
        Ok(v1::ReleaseResponse {}.into())
    }

    /// A broken claim gets a timer that nothing renews. Its holder's last renewal came earlier, so
    /// the holder has given up by the time that it runs out.
    fn break_lock(&mut self, request: &v1::BreakLockRequest, now_us: u64) -> v1::BreakLockResponse {
        let key = lock_key(&request.namespace, &request.name);
        let holders = self.locks.lock(&key).into_iter().flat_map(|lock| self.locks.holders(lock));
        let named = holders.filter(|(_, claim)| [0, claim.token].contains(&request.token));
        let mut named: Vec<_> = named.map(|(id, c)| (id, c.token, c.broken_at_us)).collect();
        for &(id, ..) in named.iter().filter(|(.., broken_at_us)| broken_at_us.is_none()) {
            self.locks.mark_broken(id, now_us);
            self.events.extend(self.timer(id).map(|timer| ShardEvent::Started(id, timer)));
        }
        self.events.push(ShardEvent::Lock(key));
        named.dedup_by_key(|&mut (_, token, _)| token);
        v1::BreakLockResponse { holders: named.len() as u32 }
    }

    /// Running it again changes nothing.
    pub fn expire(&mut self, expiries: &[Expiry], summary: &mut Summary) {
        let (mut leases, mut claims) = (Vec::new(), Vec::new());
        for &Expiry { lease_id, claim_id, renewals } in expiries {
            match self.timer((lease_id, claim_id)).filter(|timer| timer.renewals == renewals) {
                Some(_) if claim_id == 0 => leases.push(lease_id),
                Some(_) => claims.push((lease_id, claim_id)),
                None => {}
            }
        }
        self.end(&leases, claims, summary);
    }

    fn end(&mut self, lease_ids: &[u64], mut claims: Vec<ClaimId>, summary: &mut Summary) {
        let single: Vec<_> =
            claims.iter().map(|id| id.0).filter(|&l| self.is_for_one_claim(l)).collect();
        claims.extend(lease_ids.iter().flat_map(|&lease_id| self.locks.of_lease(lease_id)));
        self.locks.release(&claims, summary, &mut self.events);
        let emptied = single.into_iter().filter(|&id| self.locks.of_lease(id).next().is_none());
        for lease_id in lease_ids.iter().copied().chain(emptied) {
            self.leases.end(lease_id);
            self.events.extend([ShardEvent::Stopped((lease_id, 0)), ShardEvent::Lease(lease_id)]);
        }
    }

    fn timer(&self, id: TimerId) -> Option<Timer> {
        let of_lease = self.leases.live(id.0)?.timer();
        if id.1 == 0 {
            return Some(of_lease);
        }
        let started_at_us = self.locks.get(id)?.broken_at_us?;
        // Its start tells it from an earlier claim with the same id.
        Some(Timer { started_at_us, renewals: started_at_us, end_on_disconnect: false, ..of_lease })
    }

    pub fn timers(&self) -> impl Iterator<Item = (TimerId, Timer)> {
        let of_lease = |(id, _)| [(id, 0)].into_iter().chain(self.locks.broken_of(id));
        self.leases.all_live().flat_map(of_lease).filter_map(|id| Some((id, self.timer(id)?)))
    }

    pub fn check_fence(&self, fence: &v1::Fence) -> Result<(), Error> {
        if self.locks.is_held(&lock_key(&fence.namespace, &fence.name), fence.token) {
            return Ok(());
        }
        let message = format!(
            "the lock \"{}\" is not held with token {}, so the write was refused; stop the work \
             that it guarded, and acquire it again",
            fence.name[..fence.name.len().min(MAX_QUOTED_BYTES)].escape_ascii(),
            fence.token
        );
        Err(Error::new(ErrorCode::StaleToken, message))
    }

    pub fn pin_fence(&mut self, fence: &v1::Fence) {
        self.locks.pin(lock_key(&fence.namespace, &fence.name), fence.token);
    }

    pub fn unpin_fence(&mut self, fence: &v1::Fence, summary: &mut Summary) {
        let key = lock_key(&fence.namespace, &fence.name);
        self.locks.unpin(key, fence.token, summary, &mut self.events);
    }

    pub fn await_grants(&self, request: &v1::AwaitGrantsRequest) -> Result<Vec<v1::Grant>, Error> {
        self.live(request.lease_id)?;
        let grants = self.locks.grants_after(request.lease_id, request.after_revision);
        Ok(grants.take(MAX_GRANTS).collect())
    }

    pub fn describe(&self, request: &v1::DescribeLockRequest, now_us: u64) -> Option<v1::Lock> {
        let lock = self.locks.lock(&lock_key(&request.namespace, &request.name))?;
        (lock.holders > 0).then(|| self.show(request.name.clone(), lock, now_us))
    }

    pub fn list(&self, request: &v1::ListLocksRequest, now_us: u64) -> v1::ListLocksResponse {
        let prefix = lock_key(&request.namespace, &request.prefix);
        let from = lock_key(&request.namespace, (&request.start_name).max(&request.prefix));
        let limit = if request.limit == 0 { DEFAULT_PAGE_ITEMS } else { request.limit };
        let (mut page, mut bytes) = (v1::ListLocksResponse::default(), 0);
        let under = self.locks.locks_from(from).take_while(|(key, _)| key.starts_with(&prefix));
        for (key, lock) in under.filter(|(_, lock)| lock.holders > 0) {
            let name = key.slice(prefix.len() - request.prefix.len()..);
            if page.locks.len() >= limit as usize || bytes >= MAX_PAGE_BYTES {
                page.next_name = Some(name);
                break;
            }
            let shown = self.show(name, lock, now_us);
            bytes += shown.encoded_len();
            page.locks.push(shown);
        }
        page
    }

    /// The namespaces in which a lock is held, in order.
    pub fn namespaces(&self) -> impl Iterator<Item = &str> {
        let first_from = |from: Bytes| {
            let (key, _) = self.locks.locks_from(from).next()?;
            str::from_utf8(key.split(|&byte| byte == 0).next()?).ok()
        };
        let after = move |name: &&str| first_from([name.as_bytes(), &[1]].concat().into());
        std::iter::successors(first_from(Bytes::new()), after)
    }

    fn show(&self, name: Bytes, lock: &Lock, now_us: u64) -> v1::Lock {
        let mut holders: Vec<v1::Holder> = Vec::new();
        for (id, claim) in self.locks.holders(lock) {
            let is_full = holders.len() >= MAX_SHOWN_HOLDERS;
            match holders.last_mut().filter(|last| last.token == claim.token) {
                Some(last) => last.hold_count += 1,
                None if is_full => break,
                None => holders.push(self.show_holder(id, claim, now_us)),
            }
        }
        let (holder_count, waiter_count) = (lock.holders, lock.waiters);
        v1::Lock { name, size: lock.size, holders, holder_count, waiter_count }
    }

    fn show_holder(&self, id: ClaimId, claim: &Claim, now_us: u64) -> v1::Holder {
        let lease = self.leases.live(id.0);
        v1::Holder {
            token: claim.token,
            terms: Some(claim.terms.clone()),
            label: lease.map(|lease| lease.label.clone()).unwrap_or_default(),
            ttl_ms: lease.map_or(0, |lease| lease.ttl_ms),
            age_ms: now_us.saturating_sub(claim.granted_at_us) / 1_000,
            hold_count: 1,
            broken: claim.broken_at_us.is_some(),
        }
    }
}
