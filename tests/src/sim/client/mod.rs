//! Client processes: the shipped router, lease keeper and watch polls, joined as the client's
//! driver joins them, under callers and an application that draw their work from the features.

mod application;
mod links;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use ringkeep_node::core::ConnectionId;
use ringkeep_proto::slot::shard_of;
use ringkeep_proto::v1::{
    ClusterMap, CutRequest, CutStep, Error, ErrorCode, Operation, Outcome, ReplyBatch,
    operation::Kind,
};
use ringkeep_routing::keeper::{self, Call, Id, LeaseKeeper};
use ringkeep_routing::router::{Router, Submission};
use ringkeep_routing::watch::polls::{self, Batch, WatchPolls};

pub use self::application::{Clock, Command, Phase, Scene, Seen};
use super::{Event, Sim, ms};
use crate::history::{self, describe_operation, describe_outcome};

const DEFAULT_TIMEOUT: Duration = Duration::from_secs(10);
/// A client that asks to be woken at once this often in a row is spinning.
const MAX_INSTANT_WAKES: u32 = 100;

pub struct Client {
    router: Router<u64>,
    keeper: LeaseKeeper,
    polls: WatchPolls,
    clock: Clock,
    /// How many routers this client has had. Replies to an earlier one are dropped.
    life: u64,
    /// By node id.
    links: BTreeMap<u64, ConnectionId>,
    links_opened: u64,
    /// By its own clock.
    wake_at: Option<Duration>,
    instant_wakes: u32,
    pending: BTreeMap<u64, Pending>,
    pub phase: Phase,
    pub paused_until: Duration,
    /// Like the command line, it starts afresh for each call, knowing no leader.
    one_shot: bool,
    /// The outcomes of the calls that a script made.
    pub outcomes: Vec<Outcome>,
    /// What its requests and watches were told, the former with the real time. Kept for scripts.
    pub events: Vec<(Id, Duration, keeper::Event)>,
    pub batches: Vec<(Id, Result<Batch, Error>)>,
}

struct Pending {
    operation: Operation,
    called: Duration,
    caller: Caller,
}

enum Caller {
    Script,
    /// One of the client's callers, with a call from this feature.
    Feature(usize),
    /// An ambush, with a call from this feature.
    Ambush(usize),
    Application,
    /// The application, with the number that it gave the call.
    Asker(u64),
    LeaseKeeper(keeper::CallTag),
    WatchPolls(polls::CallTag),
}

pub enum ClientEvent {
    NextCall,
    AmbushCall { feature: usize, operation: Operation },
    Act,
    Wake(Duration),
    Replies { life: u64, node_id: u64, batch: ReplyBatch },
    Lost { life: u64, node_id: u64, never_sent: Vec<u64> },
    Map(Arc<ClusterMap>),
}

impl Client {
    /// No one waits for a call. The lease keeper and the watch polls may.
    pub fn is_idle(&self) -> bool {
        self.pending
            .values()
            .all(|p| matches!(p.caller, Caller::LeaseKeeper(_) | Caller::WatchPolls(_)))
    }
}

impl Sim {
    pub(super) fn add_client(&mut self, callers: usize, one_shot: bool) -> usize {
        let drift_ppm = if self.rng.bool() { self.plan.drift_ppm } else { -self.plan.drift_ppm };
        self.clients.push(Client {
            router: Router::new(self.first_map.clone(), self.rng.u64(..)),
            keeper: LeaseKeeper::default(),
            polls: WatchPolls::default(),
            clock: Clock { drift_ppm },
            life: 1,
            links: BTreeMap::new(),
            links_opened: 0,
            wake_at: None,
            instant_wakes: 0,
            pending: BTreeMap::new(),
            phase: Phase::Working,
            paused_until: Duration::ZERO,
            one_shot,
            outcomes: Vec::new(),
            events: Vec::new(),
            batches: Vec::new(),
        });
        let index = self.clients.len() - 1;
        (0..callers).for_each(|_| self.think(index));
        index
    }

    /// Starts a call. Its outcome goes to `feature`, or else to the client's `outcomes`.
    pub(super) fn submit(
        &mut self,
        index: usize,
        operation: Operation,
        timeout: Duration,
        feature: Option<usize>,
    ) {
        self.route(index, operation, timeout, feature.map_or(Caller::Script, Caller::Feature));
        self.step(index);
    }

    /// Ends a backup's cut on every shard. The outcomes go to the client's `outcomes`.
    pub(super) fn end_cut(&mut self, index: usize, cut: u64, timeout: Duration) {
        for shard in 0..self.map.shard_count() {
            let operation = CutRequest { cut, step: CutStep::End.into(), pause_ms: 0 }.into();
            let call = Call { tag: Caller::Script, operation, shard, timeout };
            self.start_call(index, call, |caller| caller);
        }
        self.step(index);
    }

    fn route(&mut self, index: usize, operation: Operation, timeout: Duration, tag: Caller) {
        let shards = self.map.shard_count();
        let shard = match &operation.kind {
            Some(Kind::ScanShard(scan)) => shard_of(&scan.prefix, shards),
            Some(Kind::DeletePrefix(delete)) => shard_of(&delete.prefix, shards),
            _ => operation.shard(shards).expect("the operation has one shard").unwrap_or(0),
        };
        self.start_call(index, Call { tag, operation, shard, timeout }, |caller| caller);
    }

    fn start_call<T>(&mut self, index: usize, call: Call<T>, caller: fn(T) -> Caller) {
        let Call { tag, operation, shard, timeout } = call;
        self.note(|| format!("client {index} calls {}", describe_operation(&operation)));
        self.show(index, Seen::Call(&operation));
        self.scheduled += 1;
        let (client, token) = (&mut self.clients[index], self.scheduled);
        let now = client.clock.read(self.now);
        client.router.submit(now, Submission::new(operation.clone(), shard, now + timeout), token);
        let pending = Pending { operation, called: self.now, caller: caller(tag) };
        client.pending.insert(token, pending);
    }

    /// The process dies with its calls in flight, and another takes its place.
    pub(super) fn restart_client(&mut self, index: usize) {
        self.show(index, Seen::Exit);
        self.linked_nodes(index).into_iter().for_each(|node_id| self.close_link(index, node_id));
        for pending in std::mem::take(&mut self.clients[index].pending).into_values() {
            let is_read = pending.operation.read_consistency().is_some();
            let code = if is_read { ErrorCode::Unavailable } else { ErrorCode::OutcomeUnknown };
            self.finish(index, pending, Error::new(code, "the client died").into());
        }
        let client = &mut self.clients[index];
        client.router = Router::new(self.first_map.clone(), self.rng.u64(..));
        (client.keeper, client.polls) = Default::default();
        (client.life, client.wake_at) = (client.life + 1, None);
        client.paused_until = Duration::ZERO;
    }

    /// The application ends, and the driver stays to revoke its leases.
    pub(super) fn close_client(&mut self, index: usize) {
        self.show(index, Seen::Exit);
        self.clients[index].phase = Phase::Closed;
        self.step(index);
    }

    pub(super) fn client_event(&mut self, index: usize, event: ClientEvent) {
        let client = &mut self.clients[index];
        if self.now < client.paused_until {
            let left = client.paused_until - self.now;
            let late = self.between(left, left + ms(1));
            return self.after(late, Event::Client(index, event));
        }
        let now = client.clock.read(self.now);
        match event {
            ClientEvent::NextCall if client.phase == Phase::Working => {
                return self.next_call(index);
            }
            ClientEvent::AmbushCall { feature, operation } if client.phase == Phase::Working => {
                self.route(index, operation, ms(1_000), Caller::Ambush(feature));
            }
            ClientEvent::Act => return self.act(index),
            ClientEvent::Wake(at) if client.wake_at == Some(at) => client.wake_at = None,
            ClientEvent::Replies { life, node_id, batch } if life == client.life => {
                client.router.receive(now, node_id, batch);
            }
            ClientEvent::Lost { life, node_id, never_sent } if life == client.life => {
                client.router.connection_lost(now, node_id, &never_sent, "it is down");
                self.close_link(index, node_id);
            }
            ClientEvent::Map(map) if map.version > client.router.map().version => {
                client.router.set_map(now, ClusterMap::clone(&map), 0);
            }
            _ => return,
        }
        self.step(index);
    }

    fn next_call(&mut self, index: usize) {
        let one_shot = self.clients[index].one_shot;
        if one_shot {
            self.restart_client(index);
        }
        // Impatient calls end unknown, and keep a caller from sitting out a fault.
        let impatient = one_shot || self.chance(10);
        let timeout = if impatient { self.between(ms(100), ms(1_000)) } else { DEFAULT_TIMEOUT };
        let mut order: Vec<usize> = (0..self.features.len()).collect();
        self.rng.shuffle(&mut order);
        if let Some((feature, operation)) =
            order.into_iter().find_map(|i| Some((i, self.features[i].next_call()?)))
        {
            self.submit(index, operation, timeout, Some(feature));
        }
    }

    fn think(&mut self, index: usize) {
        // About 150 calls a second in all, however many callers there are.
        let callers = (self.plan.clients * self.plan.callers_per_client) as u64;
        let pause =
            if self.chance(30) { Duration::ZERO } else { self.between(ms(0), ms(16 * callers)) };
        self.after(pause + Duration::from_micros(1), Event::Client(index, ClientEvent::NextCall));
    }

    /// The driver's step: polls the lease keeper and the watch polls, then the router, until
    /// neither has anything for the other.
    fn step(&mut self, index: usize) {
        let now = self.clients[index].clock.read(self.now);
        let wake_at = loop {
            let background_at = self.poll_background(index, now);
            let output = self.clients[index].router.poll(now);
            for node_id in output.drop_connections {
                self.close_link(index, node_id);
            }
            output.batches.into_iter().for_each(|batch| self.send_calls(index, batch));
            if output.refresh_map {
                self.ask_for_maps(index);
            }
            let mut must_poll_again = false;
            for (token, outcome) in output.finished {
                let pending = self.clients[index].pending.remove(&token).expect("it ends once");
                must_poll_again |=
                    matches!(pending.caller, Caller::LeaseKeeper(_) | Caller::WatchPolls(_));
                self.finish(index, pending, outcome);
            }
            if !must_poll_again {
                break output.wake_at.into_iter().chain(background_at).min();
            }
        };
        let client = &mut self.clients[index];
        let Some(at) = wake_at.filter(|&at| client.wake_at.is_none_or(|set| at < set)) else {
            return;
        };
        client.wake_at = Some(at);
        client.instant_wakes = if at <= now { client.instant_wakes + 1 } else { 0 };
        if client.instant_wakes > MAX_INSTANT_WAKES {
            self.violation.get_or_insert(format!("client {index} spins"));
        }
        let delay = client.clock.real_span(at.saturating_sub(now));
        self.after(delay, Event::Client(index, ClientEvent::Wake(at)));
    }

    fn finish(&mut self, index: usize, pending: Pending, outcome: Outcome) {
        let Pending { operation, called, caller } = pending;
        self.note(|| {
            let (operation, outcome) = (describe_operation(&operation), describe_outcome(&outcome));
            format!("client {index} ends {operation}: {outcome}")
        });
        let call = history::Event { client: index, operation, outcome, called, returned: self.now };
        self.show(index, Seen::Outcome(&call));
        let client = &mut self.clients[index];
        let now = client.clock.read(self.now);
        match caller {
            Caller::Script => client.outcomes.push(call.outcome),
            Caller::Application => {}
            Caller::Asker(number) => self.show(index, Seen::Answer(number, &call.outcome)),
            Caller::Ambush(feature) => self.features[feature].call_ended(call),
            Caller::LeaseKeeper(tag) => client.keeper.finish(now, tag, call.outcome),
            Caller::WatchPolls(tag) => client.polls.finish(now, tag, call.outcome),
            Caller::Feature(feature) => {
                self.count(match call.outcome.error().map(|error| error.code().is_ambiguous()) {
                    None => "calls_acknowledged",
                    Some(true) => "calls_unknown",
                    Some(false) => "calls_refused",
                });
                self.features[feature].call_ended(call);
                self.think(index);
            }
        }
    }
}
