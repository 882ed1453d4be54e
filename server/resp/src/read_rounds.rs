//! Gathers the pipelines of `GET`s that arrive in one turn of the runtime, to be read in one round.

use std::collections::VecDeque;
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::{Duration, Instant};

use ringkeep_commands::dispatch::together::{Strings, Values, read_together};
use ringkeep_routing::panics::contain_async;
use ringkeep_routing::router::Patience;
use tokio::sync::oneshot;

use crate::Shared;
use crate::units::ThisNode;

const MAX_ROUND_KEYS: usize = 4_096;
/// After a round that served no one, as with large values or strict reads, none is tried for so long.
const REST: Duration = Duration::from_millis(20);

#[derive(Default)]
pub struct ReadRounds(Mutex<Gathered>);

#[derive(Default)]
struct Gathered {
    /// Each has a task that will take it, the oldest first.
    rounds: VecDeque<Round>,
    failed_at: Option<Instant>,
}

#[derive(Default)]
struct Round {
    readers: Vec<Strings>,
    answers: Vec<Option<oneshot::Sender<Option<Values>>>>,
    keys: usize,
}

impl ReadRounds {
    fn lock(&self) -> MutexGuard<'_, Gathered> {
        crate::lock(&self.0)
    }
}

/// `None` if the strings must be read the ordinary way.
pub async fn join(shared: &Arc<Shared>, strings: Strings) -> Option<Values> {
    let (answer, answered) = oneshot::channel();
    {
        let mut gathered = shared.read_rounds.lock();
        gathered.failed_at.take_if(|at| at.elapsed() >= REST);
        if gathered.failed_at.is_some() {
            return None;
        }
        if gathered.rounds.back().is_none_or(|round| round.keys >= MAX_ROUND_KEYS) {
            gathered.rounds.push_back(Round::default());
            // It runs after the tasks of the other connections that are ready.
            tokio::spawn(contain_async(run_round(shared.clone())));
        }
        let round = gathered.rounds.back_mut()?;
        round.keys += strings.key_count();
        round.readers.push(strings);
        round.answers.push(Some(answer));
    }
    answered.await.ok().flatten()
}

async fn run_round(shared: Arc<Shared>) {
    let Some(Round { readers, mut answers, .. }) = shared.read_rounds.lock().rounds.pop_front()
    else {
        return;
    };
    let Ok(node) = ThisNode::new(&shared, &Patience::endless()) else { return };
    let mut has_served = false;
    let answer = |reader: usize, values: Option<Values>| {
        has_served |= values.is_some();
        if let Some(answer) = answers[reader].take() {
            let _ = answer.send(values);
        }
    };
    read_together(&node, readers, answer).await;
    if !has_served {
        shared.read_rounds.lock().failed_at = Some(Instant::now());
    }
}
