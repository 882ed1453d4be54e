//! Lines up the units that read a key in order to write it, and that no one leader can run. Run apart,
//! they would conflict. Here all that wait run back to back on one draft, and commit as one transaction.
//!
//! A job that waits behind a stalled turn is stalled too, and leaves when its patience is over.

use std::collections::VecDeque;
use std::collections::hash_map::Entry;
use std::pin::pin;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use foldhash::HashMap;
use ringkeep_routing::commit::Shards;
use ringkeep_routing::panics::Panicked;
use ringkeep_routing::router::Patience;
use tokio::runtime::Handle;
use tokio::sync::oneshot;
use tokio::time::timeout;

use crate::Shared;
use crate::connection::{STALL_POLL, behind_stall};
use crate::units::{ThisNode, across_shards};
use ringkeep_commands::Unit;
use ringkeep_commands::dispatch::Ran;
use ringkeep_commands::draft::Key;

/// A turn takes no more jobs once it has this many commands.
const MAX_TURN_COMMANDS: usize = 256;

/// A connection has one at a time, which bounds the lanes.
struct Job {
    units: Vec<Unit>,
    patience: Patience,
    done: oneshot::Sender<Ran>,
}

/// A key is here while some job on it runs.
#[derive(Default)]
pub struct Lanes(Mutex<HashMap<Key, VecDeque<Job>>>);

impl Lanes {
    fn lock(&self) -> MutexGuard<'_, HashMap<Key, VecDeque<Job>>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Closes the lane if none waits.
    fn next_turn(&self, key: &Key, last_turn: &Patience) -> Vec<Job> {
        // The next is likely to stall too, and each job then needs its own patience.
        let most = if last_turn.has_given_up() { 1 } else { MAX_TURN_COMMANDS };
        let (mut lanes, mut turn, mut commands) = (self.lock(), Vec::new(), 0);
        while commands < most
            && let Some(job) = lanes.get_mut(key).and_then(VecDeque::pop_front)
        {
            commands += job.units.iter().map(|unit| unit.calls().len()).sum::<usize>();
            turn.push(job);
        }
        if turn.is_empty() {
            lanes.remove(key);
        }
        turn
    }
}

/// The first turn of a lane. It passes the lane on however it ends.
struct FirstTurn<'a> {
    shared: &'a Arc<Shared>,
    key: &'a Key,
    patience: &'a Patience,
}

impl Drop for FirstTurn<'_> {
    fn drop(&mut self) {
        let turn = self.shared.lanes.next_turn(self.key, self.patience);
        if !turn.is_empty()
            && let Ok(runtime) = Handle::try_current()
        {
            runtime.spawn(drain(self.shared.clone(), self.key.clone(), turn));
        }
    }
}

/// Runs at least the first unit.
pub async fn submit(shared: &Arc<Shared>, key: Key, units: Vec<Unit>, patience: Patience) -> Ran {
    let count = units.len();
    let queued = match shared.lanes.lock().entry(key.clone()) {
        Entry::Vacant(lane) => {
            lane.insert(VecDeque::new());
            Err(units)
        }
        Entry::Occupied(mut lane) => {
            let (done, ran) = oneshot::channel();
            lane.get_mut().push_back(Job { units, patience: patience.clone(), done });
            Ok(ran)
        }
    };
    match queued {
        Ok(ran) => ran.await.unwrap_or_else(|_| Ran::failed(count, Panicked.unknown())),
        Err(units) => {
            let _turn = FirstTurn { shared, key: &key, patience: &patience };
            take_turn(shared, &key, units, &patience).await
        }
    }
}

async fn take_turn(shared: &Shared, key: &Key, units: Vec<Unit>, patience: &Patience) -> Ran {
    let node = match ThisNode::new(shared, patience) {
        Ok(node) => node,
        Err(error) => return Ran::failed(units.len(), error),
    };
    let mut running = pin!(across_shards(&node, units));
    loop {
        let ended = timeout(STALL_POLL, &mut running).await;
        if patience.has_stalled() {
            refuse_impatient(shared, key);
        }
        if let Ok(ran) = ended {
            return ran;
        }
    }
}

fn refuse_impatient(shared: &Shared, key: &Key) {
    let Ok(now) = shared.host.client().map(Shards::now) else { return };
    let mut lanes = shared.lanes.lock();
    let Some(lane) = lanes.get_mut(key) else { return };
    for job in std::mem::take(lane) {
        if job.patience.is_over(now) {
            job.patience.note_given_up();
            let _ = job.done.send(Ran::failed(job.units.len(), behind_stall()));
        } else {
            job.patience.note_stall_ahead();
            lane.push_back(job);
        }
    }
}

async fn drain(shared: Arc<Shared>, key: Key, mut turn: Vec<Job>) {
    while !turn.is_empty() {
        let patience = match &turn[..] {
            [only] => only.patience.clone(),
            all => Patience::shortest_of(all.iter().map(|job| &job.patience)),
        };
        let counts: Vec<_> = turn.iter().map(|job| job.units.len()).collect();
        let units = turn.iter_mut().flat_map(|job| std::mem::take(&mut job.units)).collect();
        let Ran { replies, rest, .. } = take_turn(&shared, &key, units, &patience).await;
        let (mut replies, mut rest) = (replies.into_iter(), rest.into_iter());
        let mut waiting = Vec::new();
        for (job, count) in turn.into_iter().zip(counts) {
            let replies: Vec<_> = replies.by_ref().take(count).collect();
            let units = rest.by_ref().take(count - replies.len()).collect();
            if replies.is_empty() {
                waiting.push(Job { units, ..job });
            } else {
                job.patience.learn_from(&patience);
                let _ = job.done.send(Ran { replies, rest: units, ..Ran::default() });
            }
        }
        turn = if waiting.is_empty() { shared.lanes.next_turn(&key, &patience) } else { waiting };
    }
}
