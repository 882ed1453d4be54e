//! Runs the shipped coordinator's futures on a simulated client. They are polled whenever its
//! application acts, and die with it.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::future::poll_fn;
use std::pin::Pin;
use std::rc::Rc;
use std::task::{Context, Poll, Waker};
use std::time::Duration;

use fastrand::Rng;
use ringkeep_proto::v1::{Operation, Outcome};
use ringkeep_routing::commit::{Finish, Shards};

use crate::sim::client::{Command, Scene, Seen};

pub type Task = Pin<Box<dyn Future<Output = ()>>>;

/// One life of one client.
#[derive(Clone)]
pub struct Process(Rc<RefCell<State>>);

struct State {
    shards: u32,
    rng: Rng,
    now: Duration,
    last_call: u64,
    unsent: Vec<Command>,
    /// By number, each with when it was made.
    open: BTreeMap<u64, (Duration, Operation)>,
    outcomes: BTreeMap<u64, Outcome>,
    finished: BTreeMap<u32, Vec<u64>>,
    unstarted: Vec<Finish>,
}

pub struct Runtime {
    pub process: Process,
    pub tasks: Vec<Task>,
    finishing: Vec<Task>,
    /// The node's part, which a client plays here.
    pub settler: Option<Task>,
}

impl Runtime {
    pub fn new(shards: u32, rng: Rng) -> Self {
        let (now, last_call, unsent, open, outcomes, finished, unstarted) = Default::default();
        let state =
            State { shards, rng, now, last_call, unsent, open, outcomes, finished, unstarted };
        Self {
            process: Process(Rc::new(state.into())),
            tasks: Vec::new(),
            finishing: Vec::new(),
            settler: None,
        }
    }

    pub fn act(&mut self, scene: &Scene, commands: &mut Vec<Command>) {
        self.process.0.borrow_mut().now = scene.now;
        let goes_on = |task: &mut Task| {
            task.as_mut().poll(&mut Context::from_waker(Waker::noop())).is_pending()
        };
        self.tasks.retain_mut(goes_on);
        for finish in std::mem::take(&mut self.process.0.borrow_mut().unstarted) {
            let process = self.process.clone();
            self.finishing.push(Box::pin(async move { finish.run(&process).await }));
        }
        self.finishing.retain_mut(goes_on);
        self.settler.take_if(|task| !goes_on(task));
        commands.append(&mut self.process.0.borrow_mut().unsent);
    }

    pub fn observe(&mut self, seen: Seen) {
        let (Seen::Outcome(ended), mut state) = (seen, self.process.0.borrow_mut()) else { return };
        let mut open = state.open.iter();
        let own = open.find(|(_, (at, call))| *at == ended.called && *call == ended.operation);
        if let Some((&number, _)) = own {
            state.open.remove(&number);
            state.outcomes.insert(number, ended.outcome.clone());
        }
    }
}

impl Shards for Process {
    fn count(&self) -> u32 {
        self.0.borrow().shards
    }

    fn now(&self) -> Duration {
        self.0.borrow().now
    }

    fn random(&self) -> u64 {
        self.0.borrow_mut().rng.u64(..)
    }

    async fn sleep(&self, span: Duration) {
        let until = self.now() + span;
        poll_fn(|_| if self.now() >= until { Poll::Ready(()) } else { Poll::Pending }).await;
    }

    async fn call_all(&self, calls: Vec<(u32, Operation)>, deadline: Duration) -> Vec<Outcome> {
        let start = |(shard, operation): (u32, Operation)| {
            let state = &mut *self.0.borrow_mut();
            state.last_call += 1;
            state.open.insert(state.last_call, (state.now, operation.clone()));
            state.unsent.push(Command::CallWithin(
                deadline.saturating_sub(state.now),
                shard,
                operation,
            ));
            state.last_call
        };
        let mut outcomes = Vec::new();
        for number in calls.into_iter().map(start).collect::<Vec<_>>() {
            let take = || self.0.borrow_mut().outcomes.remove(&number);
            outcomes.push(poll_fn(|_| take().map_or(Poll::Pending, Poll::Ready)).await);
        }
        outcomes
    }

    fn finish_later(&self, finish: Finish) {
        self.0.borrow_mut().unstarted.push(finish);
    }

    fn note_finished(&self, primary: u32, attempt: u64) {
        self.0.borrow_mut().finished.entry(primary).or_default().push(attempt);
    }

    fn take_finished(&self, primary: u32) -> Vec<u64> {
        self.0.borrow_mut().finished.remove(&primary).unwrap_or_default()
    }
}
