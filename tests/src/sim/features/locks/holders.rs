//! Promise 5, in real time: while an application may count on a lock, no one else is granted it,
//! and while it may count on a lease, the lease and its keys last.
//!
//! An application counts on a grant until it releases it, dies, hears of a loss, or would learn of
//! one from [`Grant::loss_by`]. That holds for a paused one too. With `end_on_disconnect` it may
//! count on nothing, and only the checks of [`Grants`] apply.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::time::Duration;

use bytes::Bytes;
use ringkeep_proto::v1::{self, ClaimRequest, ErrorCode, operation, outcome};
use ringkeep_routing::keeper::{Event, Grant, GrantRequest, Id, Loss};

use super::grants::{self, Grants};
use crate::history;
use crate::sim::Checked;
use crate::sim::client::{Clock, Command, Scene, Seen};

#[derive(Default)]
pub struct Holders {
    /// The requests that are awaited or held.
    requests: BTreeMap<Id, Requested>,
    /// By lease and claim id, each with the revision at which it is known to have queued.
    claims: HashMap<(u64, u64), (ClaimRequest, Option<u64>)>,
    locks: BTreeMap<Bytes, Grants>,
    /// Each ephemeral key's lease, and when it was known to be written.
    ephemeral: HashMap<Bytes, (u64, Duration)>,
    /// When each lease was first known to have ended.
    ended: HashMap<u64, Duration>,
}

struct Requested {
    client: usize,
    clock: Clock,
    request: GrantRequest,
    made_at: Duration,
    /// The lock's highest token before the request was made.
    floor: u64,
    lease_id: u64,
    grant: Option<Grant>,
}

impl Requested {
    /// The token, unless its holder can know that it is lost.
    fn held(&self, now: Duration) -> Option<u64> {
        let grant = self.grant.as_ref()?;
        grant.loss_by(self.clock.read(now)).is_none().then_some(grant.token)
    }
}

fn number(text: &[u8]) -> u64 {
    str::from_utf8(text).ok().and_then(|text| text.parse().ok()).expect("the workload wrote it")
}

impl Holders {
    pub fn observe(&mut self, scene: &mut Scene, seen: Seen) -> Checked {
        match seen {
            Seen::Command(Command::Acquire(id, request)) => {
                let requested = Requested {
                    client: scene.client,
                    clock: scene.clock,
                    request: request.clone(),
                    made_at: scene.now,
                    floor: self.locks.get(&request.key).map_or(0, Grants::highest_token),
                    lease_id: 0,
                    grant: None,
                };
                self.requests.insert(*id, requested);
            }
            Seen::Command(Command::Release(id)) => {
                let cancelled =
                    self.requests.remove(id).filter(|requested| requested.grant.is_none());
                cancelled.inspect(|_| scene.count("acquires_cancelled"));
            }
            Seen::Exit => {
                let client = scene.client;
                let gone = self.requests.extract_if(.., |_, requested| requested.client == client);
                gone.filter(|(_, w)| w.grant.is_some()).for_each(|_| scene.count("holders_died"));
            }
            Seen::Call(v1::Operation { kind: Some(operation::Kind::Claim(claim)), .. }) => {
                self.claims.insert((claim.lease_id, claim.claim_id), (claim.clone(), None));
                let id = claim.terms.as_ref().map_or(0, |terms| number(&terms.value));
                self.requests.entry(id).and_modify(|requested| requested.lease_id = claim.lease_id);
            }
            Seen::Event(id, event) => return self.told(scene, id, event),
            Seen::Outcome(call) => return self.answered(scene, call),
            _ => {}
        }
        Ok(())
    }

    pub fn finish(&self) -> Checked {
        self.locks.iter().try_for_each(|(name, grants)| {
            grants.check().map_err(|violation| format!("lock {name:?}: {violation}"))
        })
    }

    fn told(&mut self, scene: &mut Scene, id: Id, event: &Event) -> Checked {
        // A release may overtake an answer.
        let Some(requested) = self.requests.get_mut(&id) else { return Ok(()) };
        let lock = requested.request.lock.as_ref();
        let waited = requested.clock.read(scene.now) - requested.clock.read(requested.made_at);
        let path = match (event, &requested.grant) {
            (Event::Granted(grant), None) => return self.granted(scene, id, grant),
            (Event::NotAcquired, None)
                if lock.and_then(|l| l.wait).is_some_and(|w| w <= waited) =>
            {
                "waits_ran_out"
            }
            (Event::Failed(error), None) if !error.code().is_ambiguous() => "acquires_failed",
            (Event::Lost(Loss::Expired), Some(_)) => "leases_lapsed",
            (Event::Lost(Loss::Broken), Some(_)) => "claims_broken",
            (Event::Lost(Loss::HeldTooLong), Some(_))
                if lock.is_some_and(|l| l.max_hold.is_some()) =>
            {
                "holds_too_long"
            }
            _ => {
                return Err(format!(
                    "request {id} must not be told {event:?}: {:?}",
                    requested.request
                ));
            }
        };
        scene.count(path);
        self.requests.remove(&id);
        Ok(())
    }

    fn granted(&mut self, scene: &mut Scene, id: Id, grant: &Grant) -> Checked {
        let requested = self.requests.get_mut(&id).expect("the caller found it");
        requested.grant = Some(grant.clone());
        let (token, name) = (grant.token, requested.request.key.clone());
        let Some(lock) = &requested.request.lock else {
            requested.lease_id = token;
            return Ok(());
        };
        if token <= requested.floor && lock.terms.owner.is_empty() {
            return Err(format!("request {id} got token {token}, after token {}", requested.floor));
        }
        // Its news may come late, after that of later grants.
        let tokens: Vec<u64> = self.locks[&name].tokens_from(token).collect();
        tokens.into_iter().try_for_each(|token| self.check_room(scene, &name, token))
    }

    /// Earlier grants that are still counted on were held when `token` was granted.
    fn check_room(&self, scene: &mut Scene, name: &Bytes, token: u64) -> Checked {
        let holders = self.requests.values().filter(|requested| {
            requested.request.key == name && !requested.request.lease.end_on_disconnect
        });
        let earlier: BTreeSet<u64> = holders
            .filter_map(|requested| requested.held(scene.now))
            .filter(|&t| t < token)
            .collect();
        if !self.locks[name].fit(earlier.iter().copied().chain([token])) {
            return Err(format!(
                "lock {name:?} was granted with token {token}, and the holders of {earlier:?} \
                 have not learned of a loss"
            ));
        }
        if !earlier.is_empty() {
            scene.count("locks_shared");
        }
        Ok(())
    }

    fn answered(&mut self, scene: &mut Scene, call: &history::Event) -> Checked {
        use {operation::Kind as Asked, outcome::Kind as Got};
        let (Some(asked), Some(got)) = (&call.operation.kind, &call.outcome.kind) else {
            return Ok(());
        };
        match (asked, got) {
            (Asked::Claim(claim), Got::Claim(response)) => {
                let queued = Some(response.queued_revision).filter(|&revision| revision != 0);
                self.claims.insert((claim.lease_id, claim.claim_id), (claim.clone(), queued));
                if response.token != 0 {
                    // With an owner, the token may be that of an earlier grant.
                    let is_own = claim.terms.as_ref().is_some_and(|terms| terms.owner.is_empty());
                    let turn = is_own.then_some((queued.unwrap_or(response.token), response.token));
                    self.shard_granted(scene, claim, response.token, turn)?;
                }
            }
            (Asked::AwaitGrants(request), Got::AwaitGrants(response)) => {
                for grant in &response.grants {
                    scene.count("grants_from_a_queue");
                    let (claim, queued) = self.claims[&(request.lease_id, grant.claim_id)].clone();
                    let turn = queued.filter(|&at| at < grant.revision).zip(Some(grant.revision));
                    self.shard_granted(scene, &claim, grant.token, turn)?;
                }
            }
            (_, Got::DescribeLock(v1::DescribeLockResponse { lock: Some(lock) })) => {
                let terms = || lock.holders.iter().filter_map(|holder| holder.terms.as_ref());
                let taken: u32 = terms().map(grants::weight).sum();
                if terms().next().is_none_or(|terms| taken > grants::capacity(terms)) {
                    return Err(format!("a lock has too many holders, or only waiters: {lock:?}"));
                }
            }
            (Asked::Put(put), Got::Put(done)) => {
                if let Some(fence) = &put.fence {
                    scene.count("fenced_writes_applied");
                    let grants = self.locks.entry(fence.name.clone()).or_default();
                    grants.written(fence.token, done.version);
                    done.previous.iter().for_each(|r| grants.written(number(&r.value), r.version));
                }
                if let Some(lease_id) = call.operation.lease_id() {
                    self.ephemeral.entry(put.key.clone()).or_insert((lease_id, scene.now));
                }
            }
            (Asked::Get(get), Got::Get(found)) => {
                let Some(&(lease_id, written_at)) = self.ephemeral.get(&get.key) else {
                    return Ok(());
                };
                let had_ended = self.ended.get(&lease_id).is_some_and(|&at| at < call.called);
                if found.record.is_some() && had_ended {
                    return Err(format!("an ephemeral key has outlived its lease: {call}"));
                }
                if found.record.is_none() && written_at < call.called {
                    scene.count("ephemeral_keys_gone");
                    return self.lease_ended(scene, lease_id);
                }
            }
            (Asked::RevokeLease(revoke), Got::RevokeLease(_)) => {
                return self.lease_ended(scene, revoke.lease_id);
            }
            (_, Got::Error(error)) => match (asked, error.code(), call.operation.lease_id()) {
                (_, ErrorCode::LeaseEnded, Some(id)) => return self.lease_ended(scene, id),
                (_, ErrorCode::StaleToken, _) => scene.count("fenced_writes_refused"),
                (_, ErrorCode::QueueFull, _) => scene.count("queues_full"),
                (Asked::Claim(_), ErrorCode::LimitExceeded, _) => scene.count("claims_over_limit"),
                (Asked::GrantLease(_), ErrorCode::LimitExceeded, _) => {
                    scene.count("leases_over_limit")
                }
                _ => {}
            },
            _ => {}
        }
        Ok(())
    }

    /// `turn` has the revisions of the claim's arrival and of its grant, if both are known.
    fn shard_granted(
        &mut self,
        scene: &mut Scene,
        claim: &ClaimRequest,
        token: u64,
        turn: Option<(u64, u64)>,
    ) -> Checked {
        let grants = self.locks.entry(claim.name.clone()).or_default();
        if grants.granted(claim, token)? {
            scene.count("locks_reentered");
        }
        turn.inspect(|&(arrived, granted)| grants.took_turn(arrived, granted));
        self.check_room(scene, &claim.name, token)
    }

    fn lease_ended(&mut self, scene: &mut Scene, lease_id: u64) -> Checked {
        self.ended.entry(lease_id).or_insert(scene.now);
        let now = scene.now;
        match self.requests.iter().find(|(_, w)| w.lease_id == lease_id && w.held(now).is_some()) {
            None => {}
            Some((_, requested)) if requested.request.lease.end_on_disconnect => {
                scene.count("leases_ended_on_disconnect");
            }
            Some((id, _)) => {
                return Err(format!("lease {lease_id} has ended while request {id} counts on it"));
            }
        }
        Ok(())
    }
}
