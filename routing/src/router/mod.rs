//! Every routing and retry decision, as a synchronous state machine.
//!
//! The [`Router`] does no I/O and reads no clock, and the same seed and inputs give the same
//! outputs. Feed it events, then call [`Router::poll`] and do what the [`Output`] says. Times are
//! offsets on one monotonic clock.
//!
//! - Every submitted call finishes exactly once, at the latest just after its deadline.
//!   One with [`Patience`] finishes sooner if its shard has no quorum.
//! - All attempts of a write carry one write id, so it takes effect at most once. It finishes with
//!   a refusal only if no attempt took effect or still can.
//! - A call has at most one unanswered attempt at each node, so a slow node is not sent it again.
//! - While a shard's leader is unknown, its calls wait and tiny reads (*probes*) go to the replicas.
//!   Searching therefore neither repeats large values nor makes a write's outcome unknown.
//!
//! The network may lose, delay and reorder anything, and duplicate replies. Like TCP, it must not
//! deliver a call twice: a node's refusal is taken as that attempt's last word.

mod call;
mod dispatch;
mod explain;
mod findings;
mod node;
mod patience;
mod replies;
mod shard;
mod stalls;
#[cfg(test)]
mod tests;
mod timers;

use std::collections::{BTreeMap, BTreeSet};
use std::mem;
use std::time::Duration;

use ringkeep_proto::limits::MAX_SHARDS;
use ringkeep_proto::v1::{CallBatch, ClusterMap, Error, ErrorCode, Operation, Outcome, WriteId};
use slab::Slab;

use call::{Call, Kind};
pub(crate) use explain::as_refusal;
pub use findings::Finding;
use node::{ClusterClock, Node};
pub use patience::{PATIENCE, Patience, UnknownWrite};
use shard::Shard;
pub use stalls::MIN_STALL;

use crate::Balance;

/// Unfinished calls. One more is refused as busy.
pub const MAX_PENDING_CALLS: usize = 1 << 16;
/// How far a write's sequence may run ahead of the floor, which bounds the outcomes that a shard
/// keeps for one client.
pub const MAX_SEQUENCE_SPAN: u64 = 4_096;
/// Calls in one `CallBatch`.
pub const MAX_CALLS_PER_BATCH: usize = 1_024;
/// Operation bytes in one `CallBatch`. A larger operation travels alone.
pub const MAX_BYTES_PER_BATCH: usize = 1 << 20;
/// The least time between two requests for a new map.
const REFRESH_INTERVAL: Duration = Duration::from_secs(1);

/// A call for [`Router::submit`].
#[derive(Clone, Debug)]
pub struct Submission {
    /// Already validated.
    pub operation: Operation,
    pub shard: u32,
    pub deadline: Duration,
    /// The caller's own id for a write, sent unchanged. Without one the router supplies it.
    pub write_id: Option<WriteId>,
    /// Writes with the same number take effect on each shard in the order submitted. They must
    /// share a deadline. Ignored for reads, and with `write_id`.
    pub ordered_in: Option<u64>,
    pub patience: Option<Patience>,
}

impl Submission {
    pub fn new(operation: Operation, shard: u32, deadline: Duration) -> Self {
        Self { operation, shard, deadline, write_id: None, ordered_in: None, patience: None }
    }
}

/// What to do after [`Router::poll`], in the order of the fields.
#[derive(Debug)]
pub struct Output<T> {
    /// Nodes whose connection to close. The router already counts these as lost.
    pub drop_connections: Vec<u64>,
    /// Each goes to its `node_id`, on a new connection if there is none.
    pub batches: Vec<CallBatch>,
    /// Tokens from [`Router::submit`], with their outcomes. An error is a final code,
    /// `Unavailable`, `Busy` or `OutcomeUnknown` (writes only), or, for a caller's own write id,
    /// `StaleWriteId` or `OutOfOrder`.
    pub finished: Vec<(T, Outcome)>,
    /// Those of their operations that are [slow to free](Operation::is_slow_to_free).
    pub garbage: Vec<Operation>,
    /// For [`Router::learn`], on the other routers of the same client.
    pub findings: Vec<Finding>,
    /// Ask the members for their map, and pass each answer to [`Router::set_map`].
    pub refresh_map: bool,
    /// When to poll again if nothing else happens. Always in the future.
    pub wake_at: Option<Duration>,
}

impl<T> Default for Output<T> {
    fn default() -> Self {
        Self {
            drop_connections: Vec::new(),
            batches: Vec::new(),
            finished: Vec::new(),
            garbage: Vec::new(),
            findings: Vec::new(),
            refresh_map: false,
            wake_at: None,
        }
    }
}

/// Draws call ids. They rise, and their low bits say whom a reply is for, so no table is needed.
#[derive(Default)]
struct Ids {
    drawn: u64,
}

/// What a call id belongs to.
enum Owner {
    Probe { shard: usize },
    Call { slot: usize },
}

impl Ids {
    const OWNER_BITS: u32 = (MAX_PENDING_CALLS + MAX_SHARDS as usize).ilog2() + 1;

    /// A number above every id drawn so far, and below every later one.
    fn mark(&mut self) -> u64 {
        self.drawn += 1;
        self.drawn << Self::OWNER_BITS
    }

    fn draw(&mut self, owner: Owner) -> u64 {
        let index = match owner {
            Owner::Probe { shard } => shard,
            Owner::Call { slot } => MAX_SHARDS as usize + slot,
        };
        self.mark() | index as u64
    }

    fn owner(id: u64) -> Owner {
        let index = (id & ((1 << Self::OWNER_BITS) - 1)) as usize;
        match index.checked_sub(MAX_SHARDS as usize) {
            Some(slot) => Owner::Call { slot },
            None => Owner::Probe { shard: index },
        }
    }
}

/// Routes calls to one cluster. `T` is the caller's token for a call.
pub struct Router<T> {
    map: ClusterMap,
    client_id: u64,
    balance: Balance,
    rng: fastrand::Rng,
    ids: Ids,
    /// The cluster time that any node told last.
    clock: Option<ClusterClock>,
    nodes: BTreeMap<u64, Node>,
    shards: Vec<Shard>,
    /// The shards that may have queued calls.
    active: BTreeSet<usize>,
    calls: Slab<Call<T>>,
    check_at: Option<Duration>,
    has_stalled_calls: bool,
    /// Until then the nodes may still be saving a write of very many keys, which slows all their shards.
    working_until: Duration,
    next_refresh_at: Duration,
    output: Output<T>,
}

impl<T> Router<T> {
    /// A router for `map`'s cluster. The seed decides the client id in write ids, so no two
    /// routers may share one.
    pub fn new(map: ClusterMap, seed: u64) -> Self {
        let mut rng = fastrand::Rng::with_seed(seed);
        let mut router = Self {
            client_id: rng.u64(1..),
            balance: Balance::Random,
            rng,
            ids: Ids::default(),
            clock: None,
            nodes: BTreeMap::new(),
            shards: map.shards.iter().take(MAX_SHARDS as usize).map(|_| Shard::new()).collect(),
            active: BTreeSet::new(),
            calls: Slab::new(),
            check_at: None,
            has_stalled_calls: false,
            working_until: Duration::ZERO,
            next_refresh_at: Duration::ZERO,
            output: Output::default(),
            map: ClusterMap::default(),
        };
        router.install(Duration::ZERO, map);
        router
    }

    /// Sets how local reads choose their replica.
    pub fn balanced(self, balance: Balance) -> Self {
        Self { balance, ..self }
    }

    pub fn map(&self) -> &ClusterMap {
        &self.map
    }

    /// How many calls have not finished.
    pub fn pending(&self) -> usize {
        self.calls.len()
    }

    /// Takes a node's map, if it is a newer one of this cluster, and its cluster time, unless 0.
    pub fn set_map(&mut self, now: Duration, map: ClusterMap, cluster_time_us: u64) {
        if map.cluster_id != self.map.cluster_id || map.shards.len() != self.map.shards.len() {
            return;
        }
        self.clock = ClusterClock::new(now, cluster_time_us).or(self.clock);
        if map.version > self.map.version {
            self.install(now, map);
        }
    }

    fn install(&mut self, now: Duration, map: ClusterMap) {
        for old in mem::take(&mut self.map.members) {
            if map.member(old.node_id).is_none_or(|new| new.address != old.address) {
                self.drop_connection(now, old.node_id, "it has moved");
                self.nodes.remove(&old.node_id);
            }
        }
        for member in &map.members {
            self.nodes.entry(member.node_id).or_default();
        }
        for (shard, placement) in self.shards.iter_mut().zip(&map.shards) {
            let nodes = placement.all().map(|replica| replica.node_id);
            shard.balancer = None;
            shard.replicas = nodes.filter(|node| self.nodes.contains_key(node)).collect();
            if shard.leader.is_none_or(|leader| !shard.replicas.contains(&leader)) {
                shard.set_leader(shard.replicas.first().copied(), &mut self.ids);
            }
        }
        self.map = map;
    }

    /// Starts a call. Its outcome comes back with `token` in [`Output::finished`].
    pub fn submit(&mut self, now: Duration, submission: Submission, token: T) {
        let index = submission.shard as usize;
        let Some(shard) = self.shards.get_mut(index) else {
            let error = Error::invalid(format!("the cluster has no shard {index}"));
            return self.output.finished.push((token, error.into()));
        };
        if self.calls.len() >= MAX_PENDING_CALLS {
            let message = format!("{MAX_PENDING_CALLS} calls are in flight; send fewer at once");
            return self.output.finished.push((token, Error::new(ErrorCode::Busy, message).into()));
        }
        let slot = self.calls.vacant_key();
        let kind = Kind::of(&submission, |batch| shard.begin_write(batch, slot));
        let deadline = submission.deadline;
        let is_doomed = submission.patience.is_some() && shard.has_just_stalled(now);
        let check_after = if is_doomed { timers::MIN_CHECK_GAP } else { timers::CHECK_INTERVAL };
        self.calls.insert(Call::new(now, submission, kind, self.ids.mark(), token));
        self.enqueue(slot);
        self.check_by(deadline.min(now + check_after));
    }

    /// Runs the timers that are due, and hands over what there is to do.
    pub fn poll(&mut self, now: Duration) -> Output<T> {
        if self.check_at.is_some_and(|at| at <= now) {
            self.check_all(now);
        }
        self.output.wake_at = self.check_at;
        self.dispatch(now);
        self.output.wake_at = self.output.wake_at.into_iter().chain(self.check_at).min();
        mem::take(&mut self.output)
    }

    /// Has the next poll consider sending this call.
    fn enqueue(&mut self, slot: usize) {
        let call = &mut self.calls[slot];
        if !mem::replace(&mut call.queued, true) {
            let shard = &mut self.shards[call.shard];
            if shard.is_idle() {
                self.active.insert(call.shard);
            }
            shard.queue_for(&call.kind).push((call.serial, slot));
        }
    }

    fn finish(&mut self, slot: usize, outcome: Outcome) {
        let call = self.calls.remove(slot);
        for attempt in &call.attempts {
            if let Some(node) = self.nodes.get_mut(&attempt.node) {
                node.open_attempts -= 1;
            }
        }
        if let Kind::Write { sequence, ordered_in, .. } = call.kind {
            let shard = &mut self.shards[call.shard];
            shard.end_write(ordered_in, sequence);
            if outcome.error().is_some_and(|error| error.code().is_ambiguous()) {
                shard.last_unknown = shard.last_unknown.max(sequence);
                call.report_unknown();
            }
        }
        if call.operation.is_slow_to_free() {
            self.output.garbage.push(call.operation);
        }
        self.output.finished.push((call.token, outcome));
    }

    fn want_refresh(&mut self, now: Duration) {
        if now >= self.next_refresh_at {
            self.next_refresh_at = now + REFRESH_INTERVAL;
            self.output.refresh_map = true;
        }
    }

    fn is_usable(&self, node: u64) -> bool {
        self.nodes.get(&node).is_some_and(|node| node.fault.is_none())
    }
}
