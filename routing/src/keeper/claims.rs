//! A request's way from its first call to its release.

use std::time::Duration;

use bytes::Bytes;
use ringkeep_proto::lease::margin;
use ringkeep_proto::v1::{self, Error, ErrorCode, Outcome};

use super::leases::Lease;
use super::{
    CALL_TIMEOUT, Event, Grant, GrantRequest, Id, LeaseKeeper, LeaseKey, Loss, Purpose, Timer,
    set_timer,
};
use crate::router::as_refusal;

/// However short its wait, a request has this long for its first answer.
const MIN_ANSWER_TIME: Duration = Duration::from_secs(2);

pub(super) struct Claim {
    request: GrantRequest,
    /// What the shard knows it by.
    claim_id: u64,
    state: State,
    /// A call for it is at the router.
    in_flight: bool,
    /// The shard may have it.
    placed: bool,
    /// Until the shard first queues it: when it fails.
    answer_by: Option<Duration>,
    wait_until: Option<Duration>,
    due_at: Option<Duration>,
}

#[derive(Clone, Copy, PartialEq)]
enum State {
    /// The shard has yet to say, in this epoch, where it stands.
    Asking,
    Queued,
    Held,
    /// Its holder has been told, and has a moment to stop before it is released.
    Lost,
}

#[derive(Debug)]
pub(super) struct Release {
    key: LeaseKey,
    lease_id: u64,
    claim_id: u64,
    told: Option<Id>,
}

impl Claim {
    pub fn patience(&self, now: Duration) -> Duration {
        self.answer_by.map_or(CALL_TIMEOUT, |by| by.saturating_sub(now))
    }

    fn waits(&self) -> bool {
        self.request.lock.as_ref().is_some_and(|lock| lock.wait != Some(Duration::ZERO))
    }
}

fn owner_of(request: &GrantRequest) -> Option<(String, Bytes, Bytes)> {
    let lock = request.lock.as_ref().filter(|lock| !lock.terms.owner.is_empty())?;
    Some((lock.namespace.clone(), request.key.clone(), lock.terms.owner.clone()))
}

impl LeaseKeeper {
    pub fn acquire(&mut self, now: Duration, id: Id, mut request: GrantRequest) {
        self.run_timers(now);
        if let Some(owner) = owner_of(&request) {
            let (lease, claims) = self.owners.entry(owner).or_insert((request.lease, 0));
            // It would share that lease, and so could lose the lock unawares without having asked.
            if lease.end_on_disconnect && !request.lease.end_on_disconnect {
                let message = "this owner holds or awaits the lock with `end_on_disconnect`, so a \
                               re-entry would end on disconnect too; set it on both, or on neither";
                return self.output.events.push((id, Event::Failed(Error::invalid(message))));
            }
            (request.lease, *claims) = (*lease, *claims + 1);
        }
        let wait = request.lock.as_ref().and_then(|lock| lock.wait).filter(|wait| !wait.is_zero());
        let answer_time =
            wait.map_or(request.timeout, |w| w.max(MIN_ANSWER_TIME).min(request.timeout));
        let (key, claim_id, answer_by) =
            (request.lease, self.number(), now.saturating_add(answer_time));
        let lease = self.leases.entry(key).or_insert_with(|| Lease::new(request.key.clone()));
        lease.claims.insert(claim_id, id);
        let claim = Claim {
            request,
            claim_id,
            state: State::Asking,
            in_flight: false,
            placed: false,
            answer_by: Some(answer_by),
            wait_until: wait.map(|wait| now.saturating_add(wait)),
            due_at: None,
        };
        self.claims.insert(id, claim);
        // A little late, so that the call which fails can say why.
        self.enter(id, State::Asking, Some(answer_by.saturating_add(Duration::from_millis(200))));
    }

    /// Gives up a request in any state. With `tell`, a `Released` event follows.
    pub fn release(&mut self, now: Duration, id: Id, tell: bool) {
        self.run_timers(now);
        self.give_up(id, tell.then_some(id));
    }

    fn give_up(&mut self, id: Id, told: Option<Id>) {
        match self.forget(id) {
            Some(claim) if claim.request.lock.is_none() => self.revoke(claim.request.lease, told),
            Some(claim) => self.withdraw(&claim, told),
            None => self.tell_released(told, &Outcome::default()),
        }
    }

    /// Takes a claim off the shard. One whose call is in flight is seen to when that ends.
    fn withdraw(&mut self, claim: &Claim, told: Option<Id>) {
        let (key, claim_id) = (claim.request.lease, claim.claim_id);
        match self.leases.get(&key).and_then(|lease| lease.id).filter(|_| claim.placed) {
            Some(lease_id) => self.releases.push_back(Release { key, lease_id, claim_id, told }),
            None => self.tell_released(told, &Outcome::default()),
        }
    }

    pub(super) fn forget(&mut self, id: Id) -> Option<Claim> {
        self.enter(id, State::Lost, None);
        let claim = self.claims.remove(&id)?;
        if let Some(lease) = self.leases.get_mut(&claim.request.lease) {
            lease.claims.remove(&claim.claim_id);
        }
        if let Some(owner) = owner_of(&claim.request)
            && let Some((_, claims)) = self.owners.get_mut(&owner)
        {
            *claims -= 1;
            if *claims == 0 {
                self.owners.remove(&owner);
            }
        }
        Some(claim)
    }

    /// The one place where a claim's state changes.
    fn enter(&mut self, id: Id, state: State, due_at: Option<Duration>) {
        let Some(claim) = self.claims.get_mut(&id) else { return };
        let Some(lease) = self.leases.get_mut(&claim.request.lease) else { return };
        lease.queued += usize::from(state == State::Queued);
        lease.queued -= usize::from(claim.state == State::Queued);
        match state {
            State::Asking => lease.unsent.insert(id),
            _ => lease.unsent.remove(&id),
        };
        claim.state = state;
        set_timer(&mut self.timers, Timer::Claim(id), &mut claim.due_at, due_at);
        self.touched.insert(claim.request.lease);
    }

    fn ask_again(&mut self, id: Id) {
        self.enter(id, State::Asking, self.claims.get(&id).and_then(|claim| claim.due_at));
    }

    fn end(&mut self, id: Id, event: Event) {
        self.output.events.push((id, event));
        self.give_up(id, None);
    }

    /// Nothing is left behind, so the outcome is never unknown.
    pub(super) fn fail(&mut self, id: Id, error: Error) {
        self.end(id, Event::Failed(as_refusal(error)));
    }

    pub(super) fn claim_due(&mut self, now: Duration, id: Id) {
        let Some(claim) = self.claims.get_mut(&id) else { return };
        claim.due_at = None;
        match claim.state {
            State::Held => self.lose(now, id, Loss::HeldTooLong),
            State::Lost => self.give_up(id, None),
            _ if claim.answer_by.is_none() => self.end(id, Event::NotAcquired),
            _ => {
                let known =
                    self.leases.get(&claim.request.lease).and_then(|l| l.last_error.clone());
                let message = "timed out: the shard did not answer, or too slowly for the lease's \
                               TTL; see `ringkeep cluster status`, or use a longer TTL";
                self.fail(id, known.unwrap_or_else(|| Error::new(ErrorCode::Unavailable, message)));
            }
        }
    }

    pub(super) fn send_claim(&mut self, now: Duration, id: Id) {
        let Some(claim) = self.claims.get_mut(&id) else { return };
        let key = claim.request.lease;
        let Some(lease) = self.leases.get_mut(&key) else { return };
        if claim.state != State::Asking || claim.in_flight {
            return;
        }
        let Some(lease_id) = lease.valid_id() else {
            lease.unsent.insert(id);
            return;
        };
        let Some(lock) = &claim.request.lock else { return self.hold(now, id, lease_id) };
        let (claim_id, epoch, timeout) = (claim.claim_id, lease.epoch, claim.patience(now));
        if timeout.is_zero() {
            return;
        }
        let request = v1::ClaimRequest {
            namespace: lock.namespace.clone(),
            name: claim.request.key.clone(),
            lease_id,
            claim_id,
            terms: Some(lock.terms.clone()),
            wait: claim.waits(),
        };
        claim.in_flight = true;
        self.writes_in_flight += 1;
        let purpose = Purpose::Claim { key, lease_id, epoch, claim_id };
        self.call(purpose, request.into(), key.shard, timeout);
    }

    pub(super) fn claimed(
        &mut self,
        now: Duration,
        key: LeaseKey,
        (lease_id, claim_id): (u64, u64),
        epoch: u64,
        result: Result<v1::ClaimResponse, Error>,
    ) {
        let placed = match &result {
            Ok(response) => *response != v1::ClaimResponse::default(),
            Err(error) => error.code().is_ambiguous(),
        };
        let Some(lease) = self.leases.get(&key) else { return };
        let (is_live, is_current) = (lease.id == Some(lease_id), lease.epoch == epoch);
        let found =
            lease.claims.get(&claim_id).and_then(|&id| Some((id, self.claims.get_mut(&id)?)));
        let Some((id, claim)) = found else {
            self.releases.extend(placed.then_some(Release { key, lease_id, claim_id, told: None }));
            return;
        };
        claim.in_flight = false;
        claim.placed |= placed;
        if claim.state != State::Asking {
            return;
        }
        match result {
            Err(error) if error.code().is_final() && error.code() != ErrorCode::LeaseEnded => {
                self.fail(id, error);
            }
            Err(error) if is_live => {
                self.ask_again(id);
                self.call_failed(now, key, error);
            }
            Ok(response) if is_current && response.token != 0 => self.hold(now, id, response.token),
            Ok(_) if is_current && placed => {
                claim.answer_by = None;
                let wait_until = claim.wait_until;
                self.enter(id, State::Queued, wait_until);
            }
            Ok(_) if !placed && !claim.waits() => self.end(id, Event::NotAcquired),
            Ok(_) if is_current => self.claim_broken(now, id),
            _ => self.ask_again(id),
        }
    }

    pub(super) fn heard_grants(
        &mut self,
        now: Duration,
        key: LeaseKey,
        epoch: u64,
        result: Result<v1::AwaitGrantsResponse, Error>,
    ) {
        let Some(lease) = self.leases.get_mut(&key).filter(|l| l.epoch == epoch) else { return };
        lease.polling = false;
        self.touched.insert(key);
        let grants = match result {
            Ok(response) => response.grants,
            Err(error) => return self.call_failed(now, key, error),
        };
        lease.grants_seen = grants.last().map_or(lease.grants_seen, |grant| grant.revision);
        let known = grants.iter().filter_map(|g| Some((*lease.claims.get(&g.claim_id)?, g.token)));
        for (id, token) in known.collect::<Vec<_>>() {
            // The grant may have overtaken the reply to its claim.
            if matches!(self.claims[&id].state, State::Asking | State::Queued) {
                self.hold(now, id, token);
            }
        }
    }

    fn hold(&mut self, now: Duration, id: Id, token: u64) {
        let Some(claim) = self.claims.get_mut(&id) else { return };
        claim.placed = true;
        let max_hold = claim.request.lock.as_ref().and_then(|lock| lock.max_hold);
        let due_at = max_hold.and_then(|span| now.checked_add(span));
        let valid_until = self.leases[&claim.request.lease].published.clone();
        let grant = Grant { token, valid_until, hold_until: due_at.unwrap_or(Duration::MAX) };
        self.output.events.push((id, Event::Granted(grant)));
        self.enter(id, State::Held, due_at);
    }

    /// A waiter keeps its place if the shard still has the lease.
    pub(super) fn claim_lapsed(&mut self, now: Duration, id: Id) {
        match self.claims.get(&id).map(|claim| claim.state) {
            Some(State::Held) => self.lose(now, id, Loss::Expired),
            Some(State::Asking | State::Queued) => self.ask_again(id),
            Some(State::Lost) | None => {}
        }
    }

    /// One that was broken before its caller heard of the grant queues again, as a new claim.
    pub(super) fn claim_broken(&mut self, now: Duration, id: Id) {
        match self.claims.get(&id).map(|claim| claim.state) {
            Some(State::Held) => return self.lose(now, id, Loss::Broken),
            Some(State::Asking | State::Queued) => {}
            Some(State::Lost) | None => return,
        }
        let new_id = self.number();
        let Some(mut claim) = self.claims.remove(&id) else { return };
        claim.placed = true;
        self.withdraw(&claim, None);
        if let Some(lease) = self.leases.get_mut(&claim.request.lease) {
            lease.claims.remove(&claim.claim_id);
            lease.claims.insert(new_id, id);
        }
        self.claims
            .insert(id, Claim { claim_id: new_id, in_flight: false, placed: false, ..claim });
        self.ask_again(id);
    }

    fn lose(&mut self, now: Duration, id: Id, loss: Loss) {
        let Some(key) = self.claims.get(&id).map(|claim| claim.request.lease) else { return };
        if key.group == 0 {
            self.output.events.push((id, Event::Lost(loss)));
            return self.enter(id, State::Lost, Some(now + margin(key.ttl())));
        }
        let first = LeaseKey { shard: 0, ttl_ms: 0, end_on_disconnect: false, ..key };
        let group = self.leases.range(first..).take_while(|(other, _)| other.group == key.group);
        for id in group.flat_map(|(_, lease)| lease.claims.values().copied()).collect::<Vec<_>>() {
            let event = match self.claims.get(&id).map(|claim| claim.state) {
                None => continue,
                Some(State::Held) => Event::Lost(loss),
                _ => Event::Failed(Error::new(ErrorCode::LeaseEnded, "the lease was lost")),
            };
            self.end(id, event);
        }
    }

    /// Once its lease is no longer renewed, a claim goes by itself.
    pub(super) fn send_release(&mut self, release: Release) {
        let Release { key, lease_id, claim_id, told } = release;
        if self.leases.get(&key).is_none_or(|lease| lease.id != Some(lease_id)) {
            return self.tell_released(told, &Outcome::default());
        }
        self.writes_in_flight += 1;
        let request = v1::ReleaseRequest { lease_id, claim_id };
        self.call(Purpose::Release(release), request.into(), key.shard, CALL_TIMEOUT);
    }

    pub(super) fn released(&mut self, now: Duration, release: Release, outcome: &Outcome) {
        self.tell_released(release.told, outcome);
        let key = release.key;
        if let Some(error) = outcome.error().filter(|error| !error.code().is_final())
            && let Some(lease) = self.leases.get_mut(&key)
        {
            lease.unsent_releases.push(Release { told: None, ..release });
            self.call_failed(now, key, error.clone());
        }
    }

    /// A final refusal means that there was nothing left to release.
    pub(super) fn tell_released(&mut self, told: Option<Id>, outcome: &Outcome) {
        let error = outcome.error().filter(|error| !error.code().is_final());
        self.output.events.extend(told.map(|id| (id, Event::Released(error.cloned()))));
    }
}
