//! The *driver*, which is the task behind a client. It feeds the [`Router`] with calls, replies and time, and carries
//! out what the router decides. It also runs the [`Background`] work for leases and watches.
//!
//! Calls batch without any delay: whatever has queued up when the task runs goes out together.
//!
//! `handle` is the callers' side, `link` is the way to one node, `own_node` is what a node lends to its own client, `maps` keeps
//! the cluster map fresh, and `background` joins the lease keeper and the watch polls to their
//! callers. The task never waits for a node, the calls in flight are bounded, and every call gets
//! exactly one outcome, even if the task stops.

pub mod background;
mod handle;
mod link;
pub mod maps;
pub mod own_node;

use std::collections::btree_map::Entry;
use std::collections::{BTreeMap, BTreeSet};
use std::hash::{BuildHasher, RandomState};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use ringkeep_proto::limits::MAX_REQUEST_BYTES;
use ringkeep_proto::v1::{CallBatch, ClusterMap, Outcome, ReplyBatch};
use tokio::runtime::{self, RuntimeFlavor};
use tokio::sync::{Semaphore, broadcast, mpsc, oneshot, watch};
use tokio::task::JoinSet;
use tokio::time::{self, Instant};

use self::background::{Background, CallTag, Command};
pub(crate) use self::handle::Handle;
use self::handle::Inbox;
use self::link::{Ending, Link};
use self::maps::Sources;
use self::own_node::{OwnReplies, ReplySink};
use crate::Balance;
use crate::router::{Finding, Output, Router, Submission};
use crate::wire::gather::OutcomeSlot;

/// The bytes of all calls in flight. Past it, callers wait.
pub(crate) const MAX_BYTES_IN_FLIGHT: usize = MAX_REQUEST_BYTES;
const MAX_CALLS_IN_FLIGHT: usize = 16_384;
/// Reply batches and other events that wait for the driver.
const MAX_QUEUED_EVENTS: usize = 8;
/// Stands in for longer timeouts, which clocks cannot add.
pub const MAX_TIMEOUT: Duration = Duration::from_secs(365 * 24 * 3_600);

/// Where an outcome goes.
pub(crate) enum Recipient {
    Caller(oneshot::Sender<Outcome>),
    Gather(OutcomeSlot),
}

impl Recipient {
    fn deliver(self, outcome: Outcome) {
        match self {
            // The caller may have stopped waiting.
            Self::Caller(sender) => drop(sender.send(outcome)),
            Self::Gather(slot) => slot.fill(outcome),
        }
    }
}

enum Token {
    /// `cost` returns to the budget when the call ends, whether or not anyone still waits for it.
    Caller {
        recipient: Recipient,
        cost: u32,
    },
    Background(Box<CallTag>),
}

/// Reports from the driver's helper tasks. `link` tells a node's connections apart.
pub(crate) enum Event {
    Replies { node: u64, batch: ReplyBatch },
    Closed { node: u64, link: u64, ending: Ending },
    Map { map: ClusterMap, cluster_time_us: u64 },
}

/// What each driver of a client starts with.
#[derive(Clone)]
pub(crate) struct Setup {
    pub map: ClusterMap,
    /// 0 if it is not known.
    pub cluster_time_us: u64,
    /// A client without seeds is given each new map.
    pub sources: Sources,
    pub label: String,
    pub balance: Balance,
}

/// What the drivers of a client have in common.
#[derive(Clone)]
struct Common {
    epoch: Instant,
    budget: Arc<Semaphore>,
    /// Each with the number of the driver that made it.
    findings: broadcast::Sender<(usize, Finding)>,
}

struct Driver {
    number: usize,
    router: Router<Token>,
    background: Background,
    epoch: Instant,
    budget: Arc<Semaphore>,
    findings: broadcast::Sender<(usize, Finding)>,
    /// They wake no task, since they matter only once it has calls.
    heard_findings: broadcast::Receiver<(usize, Finding)>,
    has_stalled_calls: Arc<AtomicBool>,
    published_map: watch::Sender<ClusterMap>,
    sources: Sources,
    events: mpsc::Sender<Event>,
    own_replies: mpsc::UnboundedSender<OwnReplies>,
    links: BTreeMap<u64, Link>,
    links_opened: u64,
    /// Nodes that had no room for the last link. The next goes through any member.
    full_nodes: BTreeSet<u64>,
    refreshes: JoinSet<()>,
    _follower: JoinSet<()>,
}

impl Driver {
    fn spawn(number: usize, setup: Setup, Common { epoch, budget, findings }: Common) -> Inbox {
        let Setup { map, cluster_time_us, sources, label, balance } = setup;
        // `RandomState` is keyed from the operating system's randomness.
        let seed = RandomState::new().hash_one(map.cluster_id);
        let mut router = Router::new(map.clone(), seed).balanced(balance);
        router.set_map(Duration::ZERO, map.clone(), cluster_time_us);
        let (published_map, map) = watch::channel(map);
        let (calls, call_queue) = mpsc::unbounded_channel();
        let (commands, command_queue) = mpsc::unbounded_channel();
        let (events, event_queue) = mpsc::channel(MAX_QUEUED_EVENTS);
        let (own_replies, own_reply_queue) = mpsc::unbounded_channel();
        let has_stalled_calls = Arc::<AtomicBool>::default();
        let mut follower = JoinSet::new();
        if !sources.seeds.is_empty() {
            follower.spawn(sources.clone().follow(map.clone(), events.clone()));
        }
        let driver = Self {
            number,
            router,
            background: Background::new(label),
            epoch,
            budget,
            heard_findings: findings.subscribe(),
            findings,
            has_stalled_calls: has_stalled_calls.clone(),
            published_map,
            sources,
            events: events.clone(),
            own_replies,
            links: BTreeMap::new(),
            links_opened: 0,
            full_nodes: BTreeSet::new(),
            refreshes: JoinSet::new(),
            _follower: follower,
        };
        tokio::spawn(driver.run(call_queue, command_queue, event_queue, own_reply_queue));
        Inbox { map, calls, commands, events, has_stalled_calls }
    }

    async fn run(
        mut self,
        mut call_queue: mpsc::UnboundedReceiver<(Submission, Token)>,
        mut command_queue: mpsc::UnboundedReceiver<Command>,
        mut event_queue: mpsc::Receiver<Event>,
        mut own_reply_queue: mpsc::UnboundedReceiver<OwnReplies>,
    ) {
        // On one thread, woken callers all run before this task does again.
        let must_yield =
            runtime::Handle::current().runtime_flavor() != RuntimeFlavor::CurrentThread;
        let mut own_replies = Vec::new();
        let (mut calls, mut commands, mut events) = (Vec::new(), Vec::new(), Vec::new());
        let mut timer = std::pin::pin!(time::sleep_until(self.epoch));
        let (mut wake_at, mut is_open) = (None, true);
        while is_open || !self.background.keeper.is_idle() {
            tokio::select! {
                count = call_queue.recv_many(&mut calls, MAX_CALLS_IN_FLIGHT), if is_open => {
                    is_open = count > 0;
                }
                count = command_queue.recv_many(&mut commands, MAX_CALLS_IN_FLIGHT), if is_open => {
                    is_open = count > 0;
                }
                _ = event_queue.recv_many(&mut events, MAX_QUEUED_EVENTS) => {}
                _ = own_reply_queue.recv_many(&mut own_replies, MAX_CALLS_IN_FLIGHT) => {}
                () = &mut timer, if wake_at.is_some() => wake_at = None,
            }
            let now = self.epoch.elapsed();
            // Replies that have arrived count before any deadline or suspicion does.
            while events.len() < MAX_QUEUED_EVENTS
                && let Ok(event) = event_queue.try_recv()
            {
                events.push(event);
            }
            own_replies.extend(std::iter::from_fn(|| own_reply_queue.try_recv().ok()));
            // Whatever woke the task, the calls that wait share this turn's batches.
            while calls.len() < MAX_CALLS_IN_FLIGHT
                && let Ok(call) = call_queue.try_recv()
            {
                calls.push(call);
            }
            self.learn_from_others();
            for replies in own_replies.drain(..) {
                self.router.receive(now, replies.node, replies.batch);
            }
            for (&node, link) in &self.links {
                if link.take_activity() {
                    self.router.receiving(now, node);
                }
            }
            events.drain(..).for_each(|event| self.handle(now, event));
            calls.drain(..).for_each(|(call, token)| self.router.submit(now, call, token));
            commands.drain(..).for_each(|command| self.background.command(command));
            if !is_open {
                self.background.keeper.close();
            }

            let (next, finished) = self.step(now);
            self.has_stalled_calls.store(self.router.has_stalled_calls(), Ordering::Relaxed);
            // An early wake-up is harmless, and cheaper than moving the timer each time.
            if let Some(next) = next.filter(|&next| wake_at.is_none_or(|set| next < set)) {
                timer.as_mut().reset(self.epoch + next);
                wake_at = Some(next);
            }
            if finished > 1 && must_yield {
                // Lets the woken callers queue their next calls, which then travel together.
                tokio::task::yield_now().await;
            }
        }
    }

    fn learn_from_others(&mut self) {
        while !self.heard_findings.is_empty() {
            // An error only says that the oldest are gone.
            match self.heard_findings.try_recv() {
                Ok((from, finding)) if from != self.number => self.router.learn(finding),
                _ => {}
            }
        }
    }

    /// Returns when to step again, and how many calls have finished.
    fn step(&mut self, now: Duration) -> (Option<Duration>, usize) {
        let mut finished = 0;
        loop {
            let sleep = self.background.poll(|call| {
                let deadline = now + call.timeout.min(MAX_TIMEOUT);
                let submission = Submission::new(call.operation, call.shard, deadline);
                self.router.submit(now, submission, Token::Background(Box::new(call.tag)));
            });
            let output = self.router.poll(now);
            let wake_at = output.wake_at.into_iter().chain(sleep.map(|sleep| now + sleep)).min();
            let must_poll_again =
                output.finished.iter().any(|(token, _)| matches!(token, Token::Background(_)));
            finished += output.finished.len();
            self.perform(now, output);
            if !must_poll_again {
                return (wake_at, finished);
            }
        }
    }

    fn handle(&mut self, now: Duration, event: Event) {
        match event {
            Event::Replies { node, batch } => self.router.receive(now, node, batch),
            Event::Closed { node, link, ending } => {
                if self.links.get(&node).is_some_and(|open| open.number == link) {
                    self.full_nodes.extend(ending.is_full.then_some(node));
                    self.close(now, node, &ending.reason);
                }
            }
            Event::Map { map, cluster_time_us } => {
                self.router.set_map(now, map, cluster_time_us);
                if self.router.map().version != self.published_map.borrow().version {
                    self.published_map.send_replace(self.router.map().clone());
                }
            }
        }
    }

    fn perform(&mut self, now: Duration, output: Output<Token>) {
        for node in output.drop_connections {
            self.links.remove(&node);
        }
        if !output.batches.is_empty() {
            output.batches.into_iter().for_each(|batch| self.send(batch));
            self.links.values().for_each(Link::flush);
            // Only now, so that no batch of this output follows the router's notice of the loss.
            while let Some((&node, _)) = self.links.iter().find(|(_, link)| link.is_overfull()) {
                self.close(now, node, "it does not keep up");
            }
        }
        let mut freed = 0;
        for (token, outcome) in output.finished {
            match token {
                Token::Caller { recipient, cost } => {
                    freed += cost as usize;
                    recipient.deliver(outcome);
                }
                Token::Background(tag) => self.background.finish(*tag, outcome),
            }
        }
        self.budget.add_permits(freed);
        // In a node, this task may share its thread with Raft.
        if !output.garbage.is_empty() {
            tokio::task::spawn_blocking(move || drop(output.garbage));
        }
        for finding in output.findings {
            let _ = self.findings.send((self.number, finding));
        }
        if output.refresh_map {
            self.refresh();
        }
    }

    fn send(&mut self, batch: CallBatch) {
        let node = batch.node_id;
        let link = match self.links.entry(node) {
            Entry::Occupied(open) => open.into_mut(),
            Entry::Vacant(slot) => {
                let map = self.router.map();
                let Some(member) = map.member(node) else { return };
                let mut dialer = self.sources.dialer.clone();
                // A full node still takes what another member relays. The full one is among the
                // choices too, in case it is the first to have room again.
                if self.full_nodes.remove(&node)
                    && !dialer.is_proxied()
                    && let Some(relay) = fastrand::choice(&map.members)
                {
                    dialer = dialer.through(std::slice::from_ref(&relay.address));
                }
                self.links_opened += 1;
                let replies = ReplySink { node, queue: self.own_replies.clone() };
                let events = self.events.clone();
                slot.insert(Link::open(dialer, member, self.links_opened, events, replies))
            }
        };
        link.send(batch);
    }

    fn close(&mut self, now: Duration, node: u64, reason: &str) {
        if let Some(link) = self.links.remove(&node) {
            self.router.connection_lost(now, node, &link.close(), reason);
        }
    }

    /// Asks every known address for its map, unless the last round is still running.
    fn refresh(&mut self) {
        while self.refreshes.try_join_next().is_some() {}
        if self.refreshes.is_empty() {
            let map = self.router.map().clone();
            self.refreshes.spawn(self.sources.clone().refresh(map, self.events.clone()));
        }
    }
}
