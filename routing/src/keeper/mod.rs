//! Every decision about a client's leases and locks, as a synchronous state machine.
//!
//! Like the router, the [`LeaseKeeper`] does no I/O and reads no clock. Feed it requests and
//! outcomes, then call [`LeaseKeeper::poll`] and do what the [`Output`] says.
//!
//! Locks with the same TTL share one lease on each shard, so renewals grow with shards and not with
//! locks. A lease is *valid* until its TTL, less a margin, after its last acknowledged renewal was
//! sent. If that moment passes, the lease *lapses*: all that it holds is lost for good, and an
//! *epoch* ends. A grant counts only if the call that brought it was made in the present epoch.
//! Within one, the shard cannot have ended the lease, nor have removed a broken claim without a
//! renewal having said so.

mod claims;
mod leases;
mod owned;

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use bytes::Bytes;
use ringkeep_proto::v1::{Error, Operation, Outcome, Terms};

use self::claims::{Claim, Release};
use self::leases::Lease;
pub use self::owned::{Alarm, OwnedGrant};

/// For calls that no caller times.
const CALL_TIMEOUT: Duration = crate::DEFAULT_TIMEOUT;
/// After a call has failed. The router has already retried it for as long as it could.
pub const RETRY_PAUSE: Duration = Duration::from_millis(50);
/// A lease survives two lost renewals, or an outage of about two thirds of its TTL.
pub const RENEWALS_PER_TTL: u32 = 4;
/// Claims and releases at the router. Others wait here, so that renewals always get through.
const MAX_WRITES_IN_FLIGHT: usize = 4_096;

/// The caller's number for one request. Never used twice.
pub type Id = u64;

/// Requests with equal keys share a lease.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct LeaseKey {
    /// 0 for the leases of locks. Those of any other group are lost together.
    pub group: u64,
    pub shard: u32,
    pub ttl_ms: u64,
    pub end_on_disconnect: bool,
}

/// What a caller wants to hold. Already validated.
#[derive(Clone, Debug)]
pub struct GrantRequest {
    pub lease: LeaseKey,
    /// A key on the lease's shard. With `lock`, the lock's name.
    pub key: Bytes,
    /// `None` for only the lease, whose id is then the token.
    pub lock: Option<LockRequest>,
    /// How long the shard may take to give a first answer.
    pub timeout: Duration,
}

#[derive(Clone, Debug)]
pub struct LockRequest {
    pub namespace: String,
    pub terms: Terms,
    /// `None` for as long as it takes.
    pub wait: Option<Duration>,
    pub max_hold: Option<Duration>,
}

/// A request gets `Granted`, `NotAcquired` or `Failed`, and after `Granted` perhaps `Lost`. Once
/// [released](LeaseKeeper::release) it gets only `Released`.
#[derive(Clone, Debug)]
pub enum Event {
    Granted(Grant),
    NotAcquired,
    Failed(Error),
    Lost(Loss),
    /// After an error, the lease keeper goes on trying.
    Released(Option<Error>),
}

/// Why a lock or a lease is no longer held.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Loss {
    /// It could not be renewed in time, or the cluster has ended its lease.
    Expired,
    /// Someone broke the lock.
    Broken,
    /// The lock was held for its `max_hold`.
    HeldTooLong,
}

#[derive(Clone, Debug)]
pub struct Grant {
    pub token: u64,
    /// In microseconds. It stops moving when its epoch ends.
    valid_until: Arc<AtomicU64>,
    hold_until: Duration,
}

impl Grant {
    /// Needs no poll, so it is right even in a process that has just been resumed. Any `Lost`
    /// event must be taken into account as well, and read after this.
    pub fn loss_by(&self, now: Duration) -> Option<Loss> {
        if now >= Duration::from_micros(self.valid_until.load(Ordering::SeqCst)) {
            return Some(Loss::Expired);
        }
        (now >= self.hold_until).then_some(Loss::HeldTooLong)
    }
}

/// Goes back to [`LeaseKeeper::finish`] with the call's outcome.
#[derive(Debug)]
pub struct CallTag(Purpose);

#[derive(Debug)]
enum Purpose {
    Grant { key: LeaseKey, sent_at: Duration },
    Renew { key: LeaseKey, lease_id: u64, sent_at: Duration },
    Revoke { told: Option<Id> },
    Claim { key: LeaseKey, lease_id: u64, epoch: u64, claim_id: u64 },
    AwaitGrants { key: LeaseKey, epoch: u64 },
    Release(Release),
}

/// A call for the router.
#[derive(Debug)]
pub struct Call<T> {
    pub tag: T,
    pub operation: Operation,
    pub shard: u32,
    pub timeout: Duration,
}

#[derive(Debug, Default)]
pub struct Output {
    /// To be delivered before the calls are made, and before the next poll.
    pub events: Vec<(Id, Event)>,
    pub calls: Vec<Call<CallTag>>,
    /// When to poll again if nothing else happens.
    pub wake_at: Option<Duration>,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Timer {
    Lease(LeaseKey),
    Claim(Id),
}

#[derive(Default)]
pub struct LeaseKeeper {
    label: String,
    leases: BTreeMap<LeaseKey, Lease>,
    claims: BTreeMap<Id, Claim>,
    /// The lease of each owner's claims on a lock, and their number. Re-entry needs the same one.
    owners: BTreeMap<(String, Bytes, Bytes), (LeaseKey, usize)>,
    /// Claims and releases that wait for room among the writes in flight.
    sendable: VecDeque<Id>,
    releases: VecDeque<Release>,
    writes_in_flight: usize,
    revokes_in_flight: usize,
    /// The leases that may have something to do at the next poll.
    touched: BTreeSet<LeaseKey>,
    timers: BTreeSet<(Duration, Timer)>,
    /// Numbers claims and epochs.
    last_number: u64,
    output: Output,
}

impl LeaseKeeper {
    /// `label` tells people who holds this client's locks.
    pub fn new(label: String) -> Self {
        Self { label, ..Self::default() }
    }

    /// Whether it has no lease, and is not revoking one.
    pub fn is_idle(&self) -> bool {
        self.leases.is_empty() && self.revokes_in_flight == 0
    }

    /// Takes the outcome of a call from [`Output::calls`].
    pub fn finish(&mut self, now: Duration, tag: CallTag, outcome: Outcome) {
        self.run_timers(now);
        match tag.0 {
            Purpose::Grant { key, sent_at } => self.granted(now, key, sent_at, outcome.try_into()),
            Purpose::Renew { key, lease_id, sent_at } => {
                self.renewed(now, key, lease_id, sent_at, outcome.try_into());
            }
            Purpose::Revoke { told } => {
                self.revokes_in_flight -= 1;
                self.tell_released(told, &outcome);
            }
            Purpose::Claim { key, lease_id, epoch, claim_id } => {
                self.writes_in_flight -= 1;
                self.claimed(now, key, (lease_id, claim_id), epoch, outcome.try_into());
            }
            Purpose::AwaitGrants { key, epoch } => {
                self.heard_grants(now, key, epoch, outcome.try_into());
            }
            Purpose::Release(release) => {
                self.writes_in_flight -= 1;
                self.released(now, release, &outcome);
            }
        }
    }

    /// Runs the timers that are due, and hands over what there is to do.
    pub fn poll(&mut self, now: Duration) -> Output {
        self.run_timers(now);
        while let Some(key) = self.touched.pop_first() {
            self.tend_lease(now, key);
        }
        while self.writes_in_flight < MAX_WRITES_IN_FLIGHT {
            if let Some(release) = self.releases.pop_front() {
                self.send_release(release);
            } else if let Some(id) = self.sendable.pop_front() {
                self.send_claim(now, id);
            } else {
                break;
            }
        }
        self.output.wake_at = self.timers.first().map(|&(at, _)| at);
        std::mem::take(&mut self.output)
    }

    /// Comes first in every step, so that no outcome revives what has already lapsed.
    fn run_timers(&mut self, now: Duration) {
        while let Some(&(at, timer)) = self.timers.first().filter(|&&(at, _)| at <= now) {
            self.timers.remove(&(at, timer));
            match timer {
                Timer::Lease(key) => self.lease_due(now, key),
                Timer::Claim(id) => self.claim_due(now, id),
            }
        }
    }

    fn call(&mut self, purpose: Purpose, operation: Operation, shard: u32, timeout: Duration) {
        self.output.calls.push(Call { tag: CallTag(purpose), operation, shard, timeout });
    }

    fn number(&mut self) -> u64 {
        self.last_number += 1;
        self.last_number
    }
}

/// Moves `timer`, whose present time is kept in `slot`.
fn set_timer(
    timers: &mut BTreeSet<(Duration, Timer)>,
    timer: Timer,
    slot: &mut Option<Duration>,
    at: Option<Duration>,
) {
    if *slot != at {
        slot.inspect(|&old| _ = timers.remove(&(old, timer)));
        timers.extend(at.map(|at| (at, timer)));
        *slot = at;
    }
}
