//! Lines up the units that span shards, by the key that they read in order to write it. All that wait
//! in a lane run in its next [turn](ringkeep_commands::dispatch::turn).
//!
//! Most come from the core, as the leader of that key's shard. A connection's own come here only if no
//! leader could run them. A job that would wait long leaves, so that a stalled turn holds up no one.

use std::collections::VecDeque;
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::Duration;

use foldhash::HashMap;
use ringkeep_commands::dispatch::Node;
use ringkeep_commands::dispatch::turn::{Job, Turned, take_turn};
use ringkeep_commands::draft::Key;
use ringkeep_node::core::SpanningUnit;
use ringkeep_proto::internal::UnitResponse;
use ringkeep_proto::slot::shard_of;
use ringkeep_proto::v1::Outcome;
use ringkeep_routing::commit::Shards;
use ringkeep_routing::panics::{Panicked, contain_async};
use ringkeep_routing::router::{PATIENCE, Patience};
use tokio::sync::oneshot;
use tokio::time::timeout;

use crate::Shared;
use crate::units::ThisNode;

/// A turn takes no more jobs once it has this many commands.
const MAX_TURN_COMMANDS: usize = 256;
pub const MAX_WAIT: Duration = Duration::from_millis(500);

/// A connection has one at a time, which bounds the lanes.
struct Waiting {
    job: Job,
    patience: Patience,
    done: oneshot::Sender<Turned>,
}

/// A key is here while a task takes its turns.
#[derive(Default)]
pub struct Lanes(Mutex<HashMap<Key, VecDeque<Waiting>>>);

impl Lanes {
    fn lock(&self) -> MutexGuard<'_, HashMap<Key, VecDeque<Waiting>>> {
        crate::lock(&self.0)
    }

    /// Closes the lane if none waits.
    fn next_turn(&self, key: &Key) -> Option<Vec<Waiting>> {
        let (mut lanes, mut turn, mut commands) = (self.lock(), Vec::new(), 0);
        while commands < MAX_TURN_COMMANDS
            && let Some(waiting) = lanes.get_mut(key).and_then(VecDeque::pop_front)
        {
            commands += waiting.job.units.iter().map(|unit| unit.calls().len()).sum::<usize>();
            turn.push(waiting);
        }
        if turn.is_empty() {
            lanes.remove(key);
        }
        (!turn.is_empty()).then_some(turn)
    }

    /// `None` if the job's turn has begun.
    fn leave(&self, key: &Key, patience: &Patience) -> Option<Job> {
        let mut lanes = self.lock();
        let lane = lanes.get_mut(key)?;
        let at = lane.iter().position(|waiting| waiting.patience.is_same(patience))?;
        Some(lane.remove(at)?.job)
    }
}

/// `None` if its turn has panicked.
pub async fn submit(
    shared: &Arc<Shared>,
    key: Key,
    job: Job,
    patience: &Patience,
) -> Option<Turned> {
    let (done, mut turned) = oneshot::channel();
    let open = || {
        tokio::spawn(take_turns(shared.clone(), key.clone()));
        VecDeque::new()
    };
    let waiting = Waiting { job, patience: patience.clone(), done };
    shared.lanes.lock().entry(key.clone()).or_insert_with(open).push_back(waiting);
    if let Ok(turned) = timeout(MAX_WAIT, &mut turned).await {
        return turned.ok();
    }
    match shared.lanes.leave(&key, patience) {
        Some(job) => Some(job.leave()),
        None => turned.await.ok(),
    }
}

pub async fn run_forwarded(shared: &Arc<Shared>, unit: SpanningUnit) -> Outcome {
    let SpanningUnit { id, request, .. } = unit;
    let (Ok(client), Some(job)) = (shared.host.client(), Job::forwarded(id, &request)) else {
        return UnitResponse::default().into();
    };
    let key = Key { namespace: request.namespace.into(), name: request.key };
    match submit(shared, key, job, &Patience::until(client.now() + PATIENCE)).await {
        Some(Turned::Outcome(outcome)) => outcome,
        _ => Panicked.unknown().into(),
    }
}

async fn take_turns(shared: Arc<Shared>, key: Key) {
    while let Some(turn) = shared.lanes.next_turn(&key) {
        let patience = Patience::shortest_of(turn.iter().map(|waiting| &waiting.patience));
        let Ok(node) = ThisNode::new(&shared, &patience) else {
            turn.into_iter().for_each(|waiting| _ = waiting.done.send(waiting.job.leave()));
            continue;
        };
        let (jobs, mut callers): (Vec<_>, VecDeque<_>) =
            turn.into_iter().map(|Waiting { job, patience, done }| (job, (patience, done))).unzip();
        let answer = |turned: Turned| {
            let (own, done) = callers.pop_front().expect("each job has one answer");
            if !matches!(turned, Turned::Alone(_)) {
                own.learn_from(&patience);
            }
            let _ = done.send(turned);
        };
        let primary = shard_of(&key.name, node.shards().count());
        let _ = contain_async(take_turn(&node, primary, jobs, answer)).await;
    }
}
