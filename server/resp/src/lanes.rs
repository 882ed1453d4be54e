//! Lines up the commands that read a key in order to write it. Run apart, they would conflict. Here
//! all that wait run back to back on one draft, and commit as one transaction.

use std::collections::VecDeque;
use std::collections::hash_map::Entry;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use foldhash::HashMap;
use tokio::sync::oneshot;

use crate::Shared;
use crate::draft::Key;
use crate::engine::{Ran, Unit, contested_key, execute};

/// A turn takes no more jobs once it has this many commands.
const MAX_TURN_COMMANDS: usize = 256;

/// A connection has one at a time, which bounds the lanes.
struct Job {
    units: Vec<Unit>,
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
    fn next_turn(&self, key: &Key) -> Vec<Job> {
        let (mut lanes, mut turn, mut commands) = (self.lock(), Vec::new(), 0);
        while commands < MAX_TURN_COMMANDS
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

/// Runs at least the first unit. The future must not be dropped.
pub async fn submit(shared: &Arc<Shared>, units: Vec<Unit>) -> Ran {
    let Some(key) = contested_key(&units) else { return execute(shared, units).await };
    let queued = match shared.lanes.lock().entry(key.clone()) {
        Entry::Vacant(lane) => {
            lane.insert(VecDeque::new());
            Err(units)
        }
        Entry::Occupied(mut lane) => {
            let (done, ran) = oneshot::channel();
            lane.get_mut().push_back(Job { units, done });
            Ok(ran)
        }
    };
    let ran = match queued {
        Ok(ran) => return ran.await.unwrap_or_default(),
        Err(units) => execute(shared, units).await,
    };
    let turn = shared.lanes.next_turn(&key);
    if !turn.is_empty() {
        tokio::spawn(drain(shared.clone(), key, turn));
    }
    ran
}

async fn drain(shared: Arc<Shared>, key: Key, mut turn: Vec<Job>) {
    while !turn.is_empty() {
        let counts: Vec<_> = turn.iter().map(|job| job.units.len()).collect();
        let units = turn.iter_mut().flat_map(|job| std::mem::take(&mut job.units)).collect();
        let Ran { replies, rest } = execute(&shared, units).await;
        let (mut replies, mut rest) = (replies.into_iter(), rest.into_iter());
        let mut waiting = Vec::new();
        for (Job { done, .. }, count) in turn.into_iter().zip(counts) {
            let replies: Vec<_> = replies.by_ref().take(count).collect();
            let units = rest.by_ref().take(count - replies.len()).collect();
            match replies.is_empty() {
                true => waiting.push(Job { units, done }),
                false => drop(done.send(Ran { replies, rest: units })),
            }
        }
        turn = if waiting.is_empty() { shared.lanes.next_turn(&key) } else { waiting };
    }
}
