//! Leases and locks: who holds each lock, who waits for it, and what ends when a client goes
//! silent.
//!
//! A client keeps a *lease* alive by renewing it ([`leases`]). A *claim* is a holder's share of a
//! lock or a waiter's place in its queue, and belongs to a lease. Only claims are stored; the rest
//! of this file is indexes over them. An exclusive lock, a read-write lock and a semaphore are one
//! thing: a capacity, of which each holder takes some weight. [`coordination`] says what each
//! operation on them means. All of it is in memory, so none waits for the disk.
//!
//! The holders' weights never exceed the capacity. The queue is strictly first come, so nothing
//! starves. A grant's fencing token is a revision, so tokens only rise. The shard ends no lease by
//! itself: its node times them, and the leader logs each expiry.

pub mod coordination;
pub mod leases;

use std::collections::{BTreeMap, BTreeSet};

use bytes::Bytes;
use prost::Message;
use ringkeep_proto::v1::{ClaimRequest, ClaimResponse, Error, ErrorCode, Grant, Terms};

use crate::format::layout::{CLAIMS, Summary, lock_key};
use crate::format::rows::{ROW_OVERHEAD_BYTES, Rows};
use crate::{Fault, Limits, ShardEvent, Table};

/// A lease's id, and the number that its client gave the claim.
pub type ClaimId = (u64, u64);

/// The capacity of a lock that is not a semaphore. A shared holder takes 1.
const LOCK_CAPACITY: u32 = u32::MAX;

/// A stored format.
#[derive(Clone, PartialEq, Message)]
pub struct Claim {
    #[prost(bytes = "bytes", tag = "1")]
    pub lock_key: Bytes,
    #[prost(message, required, tag = "2")]
    pub terms: Terms,
    /// The revision at which it joined the queue, or 0 if it never had to.
    #[prost(uint64, tag = "3")]
    queued_revision: u64,
    /// 0 while it waits. Claims that re-enter a hold share its token and its weight.
    #[prost(uint64, tag = "4")]
    pub token: u64,
    #[prost(uint32, tag = "5")]
    weight: u32,
    #[prost(uint64, tag = "6")]
    granted_revision: u64,
    #[prost(uint64, tag = "7")]
    pub granted_at_us: u64,
    #[prost(uint64, optional, tag = "8")]
    pub broken_at_us: Option<u64>,
}

impl Claim {
    fn charge(&self) -> usize {
        ROW_OVERHEAD_BYTES + self.lock_key.len() + self.terms.owner.len() + self.terms.value.len()
    }

    fn response(&self) -> ClaimResponse {
        match self.broken_at_us {
            Some(_) => ClaimResponse::default(),
            None => ClaimResponse { token: self.token, queued_revision: self.queued_revision },
        }
    }
}

#[derive(Clone, Copy)]
pub struct Lock {
    /// Stands for its key in the indexes. It differs between replicas, and reaches no output.
    number: u64,
    pub size: u32,
    taken: u64,
    pub holders: u32,
    pub waiters: u32,
}

#[derive(Default)]
pub struct Locks {
    claims: Rows<CLAIMS, ClaimId, Claim>,
    locks: BTreeMap<Bytes, Lock>,
    last_number: u64,
    /// By lock and token.
    holding: BTreeSet<(u64, u64, ClaimId)>,
    /// By lock and the revision at which each joined its queue.
    waiting: BTreeMap<(u64, u64), ClaimId>,
    /// The unbroken claims that were granted from a queue, by lease and the grant's revision.
    grants: BTreeMap<(u64, u64), ClaimId>,
    broken: BTreeSet<ClaimId>,
    /// The unbroken holders that name an owner, by lock, lease, owner, token and claim.
    owned: BTreeSet<(u64, u64, Bytes, u64, u64)>,
    /// How many prepared transactions are fenced by each lock and token.
    pins: BTreeMap<(Bytes, u64), u32>,
    charged_bytes: usize,
}

impl Locks {
    pub fn open(table: &impl Table) -> Result<Self, Fault> {
        let claims: Rows<CLAIMS, ClaimId, Claim> = Rows::open(table)?;
        let mut locks = Self::default();
        claims.range(..).for_each(|(id, claim)| locks.index(id, claim));
        let (waiters, holders) = (locks.waiting.len(), locks.holding.len());
        if waiters + holders != claims.len() {
            return Err(Fault::Malformed("two claims have one place in a lock's queue"));
        }
        Ok(Self { claims, ..locks })
    }

    pub fn claim_counts(&self) -> (usize, usize) {
        (self.holding.len(), self.waiting.len())
    }

    pub fn save(&mut self, table: &mut impl Table) {
        self.claims.save(table);
    }

    /// Grants the lock, queues for it, or does neither. The lease is live.
    pub fn claim(
        &mut self,
        request: &ClaimRequest,
        summary: &mut Summary,
        limits: &Limits,
        events: &mut Vec<ShardEvent>,
    ) -> Result<ClaimResponse, Error> {
        let id = (request.lease_id, request.claim_id);
        let lock_key = lock_key(&request.namespace, &request.name);
        match self.claims.get(id) {
            Some(claim) if claim.lock_key == lock_key => return Ok(claim.response()),
            Some(_) => return Err(Error::invalid("the claim id is in use for another lock")),
            None => {}
        }
        let terms = request.terms.clone().unwrap_or_default();
        // Copied, so that a claim never keeps a log entry alive.
        let [owner, value] = [&terms.owner, &terms.value].map(|b| Bytes::copy_from_slice(b));
        let weight = match (terms.size, terms.shared) {
            (0, false) => LOCK_CAPACITY,
            _ => terms.permits.max(1),
        };
        let terms = Terms { owner, value, ..terms };
        let mut claim = Claim { lock_key, terms, weight, ..Default::default() };

        let lock = self.locks.get(&claim.lock_key).copied();
        if let Some(lock) = lock.filter(|lock| lock.size != claim.terms.size) {
            return Err(size_mismatch(lock.size, claim.terms.size));
        }
        let hold = lock.and_then(|lock| self.hold_of_owner(&lock, id, &claim));
        if hold.is_some_and(|(_, weight)| weight < claim.weight) {
            let message = "this owner holds the lock shared, so it would wait for itself for ever; \
                           release it before taking it exclusively";
            return Err(Error::invalid(message));
        }
        let is_free = lock.is_none_or(|lock| lock.waiters == 0 && fits(&lock, &claim));
        if hold.is_none() && is_free && self.awaits_fenced_write(&claim.lock_key) {
            return Err(crate::txn::pins::pinned());
        }
        let must_wait = hold.is_none() && !is_free;
        if must_wait && !request.wait {
            return Ok(ClaimResponse::default());
        }
        if must_wait && lock.is_some_and(|lock| lock.waiters >= limits.lock_waiters) {
            let message = format!(
                "the lock has {} waiters, which is the limit; try later, or split the work \
                 among more locks",
                limits.lock_waiters
            );
            return Err(Error::new(ErrorCode::QueueFull, message));
        }
        if self.charged_bytes + claim.charge() > limits.claim_bytes as usize {
            let message = "the shard has as many lock holders and waiters as it can keep; \
                           release some, or spread the names over more {hash tags}";
            return Err(Error::new(ErrorCode::LimitExceeded, message));
        }

        if must_wait {
            claim.queued_revision = summary.take_revision();
        } else {
            grant(&mut claim, hold, summary);
            events.push(ShardEvent::Lock(claim.lock_key.clone()));
        }
        let response = claim.response();
        self.insert(id, claim);
        Ok(response)
    }

    /// Removes claims, and only then passes their locks on, so that none goes to one of them.
    pub fn release(
        &mut self,
        ids: &[ClaimId],
        summary: &mut Summary,
        events: &mut Vec<ShardEvent>,
    ) {
        let removed: Vec<_> = ids.iter().filter_map(|&id| Some((id, self.remove(id)?))).collect();
        for (id, claim) in removed {
            if claim.broken_at_us.is_some() {
                events.push(ShardEvent::Stopped(id));
            }
            let granted = self.pass_on(&claim.lock_key, summary, events);
            if granted || claim.token != 0 {
                events.push(ShardEvent::Lock(claim.lock_key));
            }
        }
    }

    /// Grants the lock to as many from the head of its queue as fit.
    fn pass_on(
        &mut self,
        key: &Bytes,
        summary: &mut Summary,
        events: &mut Vec<ShardEvent>,
    ) -> bool {
        let mut granted = false;
        while let Some(lock) = self.locks.get(key).filter(|_| !self.awaits_fenced_write(key))
            && let Some((_, &id)) = self.waiting.range(span(lock.number)).next()
            && let Some(first) = self.claims.get(id)
        {
            let hold = self.hold_of_owner(lock, id, first).filter(|&(_, w)| w >= first.weight);
            if hold.is_none() && !fits(lock, first) {
                break;
            }
            let Some(mut claim) = self.remove(id) else { break };
            grant(&mut claim, hold, summary);
            self.insert(id, claim);
            events.push(ShardEvent::Lease(id.0));
            granted = true;
        }
        granted
    }

    /// Whether a write that an earlier holder fenced may still commit. No grant may come before it.
    fn awaits_fenced_write(&self, key: &Bytes) -> bool {
        !self.pins.is_empty()
            && (self.pins.range((key.clone(), 0)..=(key.clone(), u64::MAX)))
                .any(|((_, token), _)| !self.is_held(key, *token))
    }

    pub fn awaits_any_fenced_write(&self) -> bool {
        self.pins.keys().any(|(key, token)| !self.is_held(key, *token))
    }

    pub fn pin(&mut self, key: Bytes, token: u64) {
        *self.pins.entry((key, token)).or_default() += 1;
    }

    pub fn unpin(
        &mut self,
        key: Bytes,
        token: u64,
        summary: &mut Summary,
        events: &mut Vec<ShardEvent>,
    ) {
        let pin = (key, token);
        match self.pins.get_mut(&pin).filter(|count| **count > 1) {
            Some(count) => *count -= 1,
            None => drop(self.pins.remove(&pin)),
        }
        if self.pass_on(&pin.0, summary, events) {
            events.push(ShardEvent::Lock(pin.0));
        }
    }

    /// Marks a holder's claim as broken. It keeps its weight until it is released.
    pub fn mark_broken(&mut self, id: ClaimId, now_us: u64) {
        if let Some(claim) = self.remove(id) {
            self.insert(id, Claim { broken_at_us: Some(now_us), ..claim });
        }
    }

    /// The token and weight of the unbroken hold that `claim` would re-enter.
    fn hold_of_owner(&self, lock: &Lock, id: ClaimId, claim: &Claim) -> Option<(u64, u32)> {
        let owner = Some(&claim.terms.owner).filter(|owner| !owner.is_empty())?;
        let first = self.owned.range((lock.number, id.0, owner.clone(), 0, 0)..).next();
        let own = first.filter(|own| (own.0, own.1, &own.2) == (lock.number, id.0, owner))?;
        let held = self.claims.get((id.0, own.4))?;
        Some((held.token, held.weight))
    }

    pub fn get(&self, id: ClaimId) -> Option<&Claim> {
        self.claims.get(id)
    }

    pub fn lock(&self, key: &[u8]) -> Option<&Lock> {
        self.locks.get(key)
    }

    pub fn locks_from(&self, key: Bytes) -> impl Iterator<Item = (&Bytes, &Lock)> {
        self.locks.range(key..)
    }

    /// By token.
    pub fn holders<'a>(
        &'a self,
        lock: &Lock,
    ) -> impl Iterator<Item = (ClaimId, &'a Claim)> + use<'a> {
        self.holders_from(lock, 0)
    }

    fn holders_from<'a>(
        &'a self,
        lock: &Lock,
        token: u64,
    ) -> impl Iterator<Item = (ClaimId, &'a Claim)> + use<'a> {
        let ids = self.holding.range((lock.number, token, (0, 0))..(lock.number + 1, 0, (0, 0)));
        ids.filter_map(|&(_, _, id)| Some((id, self.claims.get(id)?)))
    }

    /// Whether the lock is held with this token, and that hold is not broken.
    pub fn is_held(&self, key: &[u8], token: u64) -> bool {
        let first = self.locks.get(key).and_then(|lock| self.holders_from(lock, token).next());
        first.is_some_and(|(_, claim)| claim.token == token && claim.broken_at_us.is_none())
    }

    pub fn of_lease(&self, lease_id: u64) -> impl Iterator<Item = ClaimId> {
        self.claims.range(span(lease_id)).map(|(id, _)| id)
    }

    pub fn broken_of(&self, lease_id: u64) -> impl Iterator<Item = ClaimId> {
        self.broken.range(span(lease_id)).copied()
    }

    pub fn grants_after(&self, lease_id: u64, revision: u64) -> impl Iterator<Item = Grant> {
        let grants = self.grants.range((lease_id, revision)..=(lease_id, u64::MAX));
        grants.filter(move |((_, at), _)| *at > revision).filter_map(|(&(_, revision), &id)| {
            Some(Grant { claim_id: id.1, token: self.claims.get(id)?.token, revision })
        })
    }

    fn insert(&mut self, id: ClaimId, claim: Claim) {
        self.index(id, &claim);
        self.claims.insert(id, claim);
    }

    fn index(&mut self, id: ClaimId, claim: &Claim) {
        self.charged_bytes += claim.charge();
        let lock = self.locks.entry(claim.lock_key.clone()).or_insert_with(|| {
            self.last_number += 1;
            let (number, size) = (self.last_number, claim.terms.size);
            Lock { number, size, taken: 0, holders: 0, waiters: 0 }
        });
        if claim.token == 0 {
            lock.waiters += 1;
            self.waiting.insert((lock.number, claim.queued_revision), id);
            return;
        }
        if !has_token(&self.holding, lock, claim.token) {
            lock.holders += 1;
            lock.taken += u64::from(claim.weight);
        }
        self.holding.insert((lock.number, claim.token, id));
        if claim.broken_at_us.is_some() {
            self.broken.insert(id);
            return;
        }
        if !claim.terms.owner.is_empty() {
            self.owned.insert((lock.number, id.0, claim.terms.owner.clone(), claim.token, id.1));
        }
        if claim.queued_revision != 0 {
            self.grants.insert((id.0, claim.granted_revision), id);
        }
    }

    fn remove(&mut self, id: ClaimId) -> Option<Claim> {
        let claim = self.claims.remove(id)?;
        self.charged_bytes -= claim.charge();
        let lock = self.locks.get_mut(&claim.lock_key)?;
        if claim.token == 0 {
            lock.waiters -= 1;
            self.waiting.remove(&(lock.number, claim.queued_revision));
        } else {
            self.holding.remove(&(lock.number, claim.token, id));
            self.broken.remove(&id);
            self.owned.remove(&(lock.number, id.0, claim.terms.owner.clone(), claim.token, id.1));
            self.grants.remove(&(id.0, claim.granted_revision));
            if !has_token(&self.holding, lock, claim.token) {
                lock.holders -= 1;
                lock.taken = lock.taken.saturating_sub(claim.weight.into());
            }
        }
        if lock.holders == 0 && lock.waiters == 0 {
            self.locks.remove(&claim.lock_key);
        }
        Some(claim)
    }
}

/// Every pair that starts with `first`.
fn span(first: u64) -> std::ops::RangeInclusive<(u64, u64)> {
    (first, 0)..=(first, u64::MAX)
}

fn has_token(holding: &BTreeSet<(u64, u64, ClaimId)>, lock: &Lock, token: u64) -> bool {
    let next = holding.range((lock.number, token, (0, 0))..).next();
    next.is_some_and(|&(number, found, _)| (number, found) == (lock.number, token))
}

fn fits(lock: &Lock, claim: &Claim) -> bool {
    let capacity = if lock.size == 0 { LOCK_CAPACITY } else { lock.size };
    lock.taken + u64::from(claim.weight) <= capacity.into()
}

fn grant(claim: &mut Claim, hold: Option<(u64, u32)>, summary: &mut Summary) {
    (claim.granted_revision, claim.granted_at_us) = (summary.take_revision(), summary.time_us);
    (claim.token, claim.weight) = hold.unwrap_or((claim.granted_revision, claim.weight));
}

fn size_mismatch(in_use: u32, wanted: u32) -> Error {
    let [in_use, wanted] = [in_use, wanted].map(|size| match size {
        0 => "a lock".to_owned(),
        _ => format!("a semaphore of size {size}"),
    });
    let message = format!(
        "the name is in use as {in_use}, and was opened as {wanted}; open it as the others do, \
         or choose another name"
    );
    Error::new(ErrorCode::SizeMismatch, message)
}
