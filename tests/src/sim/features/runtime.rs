//! Runs the shipped futures of transactions and Redis commands on simulated clients. They are polled
//! whenever a client's application acts, and die with it.

use std::cell::RefCell;
use std::collections::{BTreeMap, BTreeSet};
use std::future::poll_fn;
use std::pin::Pin;
use std::rc::Rc;
use std::task::{Context, Poll, Waker};
use std::time::Duration;

use fastrand::Rng;
use ringkeep_node::core::Core;
use ringkeep_proto::v1::{Operation, Outcome};
use ringkeep_routing::commit::{self, Finish, Shards};

use crate::sim::client::{Command, Scene, Seen};

/// Of all nodes together, with no task or transaction left.
const QUIET_TICKS: u32 = 100;

pub type Task = Pin<Box<dyn Future<Output = ()>>>;

/// One feature's, for all clients.
pub struct Runtimes {
    shards: u32,
    rng: Rng,
    by_client: BTreeMap<usize, Runtime>,
    /// The shards with transactions to settle.
    overdue: BTreeSet<u32>,
    quiet_ticks: u32,
}

pub struct Runtime {
    pub process: Process,
    pub tasks: Vec<Task>,
    finishing: Vec<Task>,
    /// The node's part, which a client plays here.
    settler: Option<Task>,
}

/// One life of one client.
#[derive(Clone)]
pub struct Process {
    state: Rc<RefCell<State>>,
    /// The calls that this handle and its clones last made at once.
    last_round: Rc<RefCell<Vec<(u32, Operation)>>>,
}

#[derive(Default)]
struct State {
    shards: u32,
    rng: Rng,
    now: Duration,
    last_call: u64,
    unsent: Vec<Command>,
    /// By number, until their tasks take the outcomes.
    calls: BTreeMap<u64, Option<Outcome>>,
    finished: BTreeMap<u32, Vec<u64>>,
    unstarted: Vec<Finish>,
    paths: Vec<&'static str>,
}

impl Runtimes {
    pub fn new(shards: u32, rng: Rng) -> Self {
        Self { shards, rng, by_client: BTreeMap::new(), overdue: BTreeSet::new(), quiet_ticks: 0 }
    }

    /// That of the client that acts.
    pub fn of(&mut self, scene: &Scene) -> &mut Runtime {
        let new = || Runtime::new(self.shards, self.rng.fork());
        let runtime = self.by_client.entry(scene.client).or_insert_with(new);
        if runtime.settler.is_none()
            && let Some(shard) = self.overdue.pop_first()
        {
            runtime.settler = Some(Box::pin(runtime.process.clone().settle(shard)));
        }
        runtime
    }

    pub fn observe(&mut self, scene: &Scene, seen: Seen) {
        match (seen, self.by_client.get(&scene.client)) {
            (Seen::Exit, _) => drop(self.by_client.remove(&scene.client)),
            (Seen::Answer(number, outcome), Some(runtime)) => {
                let calls = &mut runtime.process.state.borrow_mut().calls;
                calls.entry(number).and_modify(|slot| *slot = Some(outcome.clone()));
            }
            _ => {}
        }
    }

    pub fn node_ticked(&mut self, core: &Core) {
        self.overdue.extend(core.shards_to_settle(core.cluster_time_us().unwrap_or(0)));
        let is_idle = self.all_rest() && core.shards_to_settle(u64::MAX).is_empty();
        self.quiet_ticks = if is_idle { self.quiet_ticks + 1 } else { 0 };
    }

    /// Whether nothing that the tasks began can still take effect.
    pub fn is_quiet(&self) -> bool {
        self.all_rest() && self.quiet_ticks >= QUIET_TICKS
    }

    fn all_rest(&self) -> bool {
        self.by_client.values().all(|runtime| runtime.tasks.is_empty())
    }
}

impl Runtime {
    fn new(shards: u32, mut rng: Rng) -> Self {
        // Two features' runtimes on one client must not share a number.
        let last_call = rng.u64(..) >> 1;
        let state = Rc::new(State { shards, rng, last_call, ..Default::default() }.into());
        let process = Process { state, last_round: Rc::default() };
        Self { process, tasks: Vec::new(), finishing: Vec::new(), settler: None }
    }

    pub fn act(&mut self, scene: &mut Scene, commands: &mut Vec<Command>) {
        self.process.state.borrow_mut().now = scene.now;
        let goes_on = |task: &mut Task| {
            task.as_mut().poll(&mut Context::from_waker(Waker::noop())).is_pending()
        };
        self.tasks.retain_mut(goes_on);
        for finish in std::mem::take(&mut self.process.state.borrow_mut().unstarted) {
            let process = self.process.clone();
            self.finishing.push(Box::pin(async move { finish.run(&process).await }));
        }
        self.finishing.retain_mut(goes_on);
        self.settler.take_if(|task| !goes_on(task));
        let mut state = self.process.state.borrow_mut();
        commands.append(&mut state.unsent);
        state.paths.drain(..).for_each(|path| scene.count(path));
    }
}

impl Process {
    /// A handle whose last round is its own.
    pub fn for_task(&self) -> Self {
        Self { state: self.state.clone(), last_round: Rc::default() }
    }

    pub fn take_last_round(&self) -> Vec<(u32, Operation)> {
        self.last_round.take()
    }

    pub fn below(&self, end: usize) -> usize {
        self.random() as usize % end
    }

    pub fn count_path(&self, path: &'static str) {
        self.state.borrow_mut().paths.push(path);
    }

    async fn settle(self, shard: u32) {
        if commit::settle(&self, shard).await.is_ok_and(|ended| ended > 0) {
            self.count_path("transactions_settled");
        }
    }
}

impl Shards for Process {
    fn count(&self) -> u32 {
        self.state.borrow().shards
    }

    fn now(&self) -> Duration {
        self.state.borrow().now
    }

    fn random(&self) -> u64 {
        self.state.borrow_mut().rng.u64(..)
    }

    async fn sleep(&self, span: Duration) {
        let until = self.now() + span;
        poll_fn(|_| if self.now() >= until { Poll::Ready(()) } else { Poll::Pending }).await;
    }

    async fn call_all(&self, calls: Vec<(u32, Operation)>, deadline: Duration) -> Vec<Outcome> {
        self.last_round.replace(calls.clone());
        let start = |(shard, operation): (u32, Operation)| {
            let state = &mut *self.state.borrow_mut();
            state.last_call += 1;
            state.calls.insert(state.last_call, None);
            let (number, timeout) = (state.last_call, deadline.saturating_sub(state.now));
            state.unsent.push(Command::Ask { number, shard, operation, timeout });
            state.last_call
        };
        let mut outcomes = Vec::new();
        for number in calls.into_iter().map(start).collect::<Vec<_>>() {
            let take = || self.state.borrow_mut().calls.get_mut(&number)?.take();
            outcomes.push(poll_fn(|_| take().map_or(Poll::Pending, Poll::Ready)).await);
            self.state.borrow_mut().calls.remove(&number);
        }
        outcomes
    }

    fn finish_later(&self, finish: Finish) {
        self.state.borrow_mut().unstarted.push(finish);
    }

    fn note_finished(&self, primary: u32, attempt: u64) {
        self.state.borrow_mut().finished.entry(primary).or_default().push(attempt);
    }

    fn take_finished(&self, primary: u32) -> Vec<u64> {
        self.state.borrow_mut().finished.remove(&primary).unwrap_or_default()
    }
}
