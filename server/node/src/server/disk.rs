//! The threads that wait for the disk: one for the log, one for writes to the engine, a few for
//! lent shard states, and the runtime's blocking pool for scans and spools, which can take minutes.
//! Their queues are bounded by the core, which counts what it has handed out.

use std::sync::mpsc::{Receiver, RecvTimeoutError, Sender, channel};
use std::sync::{Arc, Mutex};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use prometheus_client::metrics::histogram::Histogram;
use ringkeep_storage::{DirLock, Log, Migration};
use tokio::sync::mpsc;

use super::driver::Input;
use crate::Error;
use crate::core::{Job, LogWrite, Storage, write_log};

/// A log that is idle for this long is sealed, so that damage to its end cannot pass for a crash.
const SEAL_AFTER: Duration = Duration::from_millis(20);
/// Leaving an engine in the middle of a write is no worse than a crash.
const STOP_TIMEOUT: Duration = Duration::from_secs(5);
/// Few, because each thread that allocates records keeps partly used pages of its own.
const SHARD_THREADS_PER_CORE: usize = 2;
const MAX_SHARD_THREADS: usize = 16;

pub struct Workers {
    shared: Arc<Shared>,
    log: Sender<LogWrite>,
    engine: Sender<Job>,
    shards: Sender<Job>,
    threads: Vec<JoinHandle<()>>,
}

struct Shared {
    storage: Storage,
    inputs: mpsc::Sender<Input>,
    /// Last, so that it is released after the engine has closed.
    _lock: DirLock,
}

impl Shared {
    /// Returns whether to go on: nothing may be written after a failure.
    fn report(&self, result: Result<Input, Error>) -> bool {
        let succeeded = result.is_ok();
        self.inputs.blocking_send(result.unwrap_or_else(Input::Failed)).is_ok() && succeeded
    }

    fn run(&self, job: Job) -> bool {
        self.report(job.run(&self.storage).map(|done| Input::Done(Box::new(done))))
    }
}

impl Workers {
    pub fn start(
        log: Log,
        storage: Storage,
        lock: DirLock,
        inputs: mpsc::Sender<Input>,
        sync_seconds: Histogram,
        cores: usize,
    ) -> Result<Self, Error> {
        let shared = Arc::new(Shared { storage, inputs, _lock: lock });
        let ((to_log, writes), (engine, jobs)) = (channel(), channel::<Job>());
        let (for_log, for_engine) = (shared.clone(), shared.clone());
        let mut threads = vec![
            spawn("log", move || {
                if let Err(error) = keep_log(log, &writes, &for_log, &sync_seconds) {
                    for_log.report(Err(error));
                }
            })?,
            spawn("engine", move || while jobs.recv().is_ok_and(|job| for_engine.run(job)) {})?,
        ];
        let (shards, loans) = channel::<Job>();
        let loans = Arc::new(Mutex::new(loans));
        for _ in 0..(cores * SHARD_THREADS_PER_CORE).min(MAX_SHARD_THREADS) {
            let (loans, shared) = (loans.clone(), shared.clone());
            let next = move || loans.lock().ok()?.recv().ok();
            threads
                .push(spawn("shard", move || while next().is_some_and(|job| shared.run(job)) {})?);
        }
        Ok(Self { shared, log: to_log, engine, shards, threads })
    }

    // A thread that takes no more work has reported why, so failed sends need no handling.

    pub fn write(&self, write: LogWrite) {
        let _ = self.log.send(write);
    }

    pub fn run(&self, job: Job) {
        if job.writes_engine() {
            let _ = self.engine.send(job);
        } else if job.runs_shard() {
            let _ = self.shards.send(job);
        } else {
            let shared = self.shared.clone();
            tokio::task::spawn_blocking(move || shared.run(job));
        }
    }

    pub fn migrate(&self, migration: Migration) {
        let shared = self.shared.clone();
        tokio::task::spawn_blocking(move || match migration.run() {
            Ok(()) => tracing::info!("the data directory has this release's format"),
            Err(error) => _ = shared.report(Err(error.into())),
        });
    }

    /// Waits for the log to be sealed, and for the engine's current write, unless one hangs.
    pub async fn stop(self) {
        let Self { shared, log, engine, shards, threads } = self;
        drop((log, engine, shards));
        let join = move || {
            threads.into_iter().for_each(|thread| drop(thread.join()));
            drop(shared);
        };
        let _ = tokio::time::timeout(STOP_TIMEOUT, tokio::task::spawn_blocking(join)).await;
    }
}

fn spawn(name: &str, body: impl FnOnce() + Send + 'static) -> Result<JoinHandle<()>, Error> {
    let thread = thread::Builder::new().name(name.into()).spawn(body);
    thread.map_err(|error| Error::Internal(format!("cannot start the {name} thread: {error}")))
}

/// Syncs at once, with whatever has queued up during the last sync.
fn keep_log(
    mut log: Log,
    writes: &Receiver<LogWrite>,
    shared: &Shared,
    sync_seconds: &Histogram,
) -> Result<(), Error> {
    loop {
        let first = match writes.recv_timeout(SEAL_AFTER) {
            Ok(write) => write,
            Err(RecvTimeoutError::Timeout | RecvTimeoutError::Disconnected) => {
                log.seal()?;
                let Ok(write) = writes.recv() else { return Ok(()) };
                write
            }
        };
        let batch: Vec<LogWrite> = [first].into_iter().chain(writes.try_iter()).collect();
        let (began, synced) = (Instant::now(), write_log(&mut log, batch)?);
        let took = began.elapsed();
        shared.report(Ok(Input::Synced(synced)));
        sync_seconds.observe(took.as_secs_f64());
    }
}
