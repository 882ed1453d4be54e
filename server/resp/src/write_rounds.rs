//! Gathers the pipelines that only overwrite strings, to be committed in one
//! [round](ringkeep_commands::dispatch::overwrites).

use std::sync::{Arc, Mutex, MutexGuard};

use ringkeep_commands::dispatch::overwrites::{Overwrites, TIMEOUT, Writers};
use ringkeep_proto::v1::Error;
use ringkeep_routing::commit::Shards;
use ringkeep_routing::panics::contain_async;
use ringkeep_routing::router::Patience;
use tokio::sync::oneshot;
use tokio::time::timeout;

use crate::Shared;
use crate::units::ThisNode;

#[derive(Default)]
pub struct WriteRounds(Mutex<Gathered>);

#[derive(Default)]
struct Gathered {
    writers: Writers<Writer>,
    /// A task is about to start a round.
    is_starting: bool,
}

struct Writer {
    patience: Patience,
    done: oneshot::Sender<Result<(), Error>>,
}

impl WriteRounds {
    fn lock(&self) -> MutexGuard<'_, Gathered> {
        crate::lock(&self.0)
    }
}

impl Gathered {
    fn start_if_due(&mut self, shared: &Arc<Shared>) {
        if self.writers.is_round_due() && !std::mem::replace(&mut self.is_starting, true) {
            // It runs after the tasks of the other connections that are ready.
            tokio::spawn(run_round(shared.clone()));
        }
    }
}

/// `None` if nothing is written, and the strings must go the ordinary way.
pub async fn join(
    shared: &Arc<Shared>,
    overwrites: Overwrites,
    patience: &Patience,
) -> Option<Result<(), Error>> {
    let (done, mut ended) = oneshot::channel();
    {
        let (now, mut gathered) = (shared.host.client().ok()?.now(), shared.write_rounds.lock());
        if !gathered.writers.join(overwrites, Writer { patience: patience.clone(), done }, now) {
            return None;
        }
        gathered.start_if_due(shared);
    }
    if let Ok(ended) = timeout(TIMEOUT, &mut ended).await {
        return ended.ok();
    }
    let has_left = shared.write_rounds.lock().writers.leave(|one| one.patience.is_same(patience));
    if has_left { None } else { ended.await.ok() }
}

async fn run_round(shared: Arc<Shared>) {
    let mut round = {
        let mut gathered = shared.write_rounds.lock();
        gathered.is_starting = false;
        let Some(round) = gathered.writers.start_round() else { return };
        gathered.start_if_due(&shared);
        round
    };
    let patience = Patience::shortest_of(round.writers.iter().map(|writer| &writer.patience));
    let commit = async { round.commit(&ThisNode::new(&shared, &patience)?).await };
    let ended = contain_async(commit).await.unwrap_or_else(|bug| Err(bug.unknown()));

    let mut gathered = shared.write_rounds.lock();
    let now = shared.host.client().map(Shards::now).unwrap_or_default();
    gathered.writers.end_round(&round, &ended, now);
    gathered.start_if_due(&shared);
    if ended.as_ref().err().is_none_or(|error| error.code().is_ambiguous()) {
        for writer in round.writers {
            writer.patience.learn_from(&patience);
            let _ = writer.done.send(ended.clone());
        }
    }
}
