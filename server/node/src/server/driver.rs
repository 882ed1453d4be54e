//! The one task that owns the core: it feeds it whatever has arrived, and hands out the effects.
//! It never waits for anything but input, so no disk or peer can hold up a heartbeat.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use ringkeep_proto::v1::{self, CallBatch, ClusterMap, ErrorCode};
use ringkeep_storage::{DirLock, Wal};
use tokio::sync::{mpsc, oneshot, watch};
use tokio::task::JoinHandle;
use tokio::time::Instant;

use super::connection::Outbox;
use super::disk::Workers;
use super::transport::Transport;
use crate::Error;
use crate::core::{ConnectionId, Core, Done, Now, Storage, TICK};
use crate::wire::PeerBatch;

/// Senders wait beyond this, which pushes back on their sockets.
const MAX_QUEUED_INPUTS: usize = 1_024;

pub fn now() -> Now {
    let wall = SystemTime::now().duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default();
    Now { mono: ringkeep_client::monotonic(), wall_us: wall.as_micros() as u64 }
}

type Visit = Box<dyn FnOnce(&mut Core, Now) -> Result<(), Error> + Send>;

pub enum Input {
    Opened(ConnectionId, Outbox),
    Calls(ConnectionId, CallBatch),
    Closed(ConnectionId),
    Peer(Box<PeerBatch>),
    Synced(u64),
    Done(Box<Done>),
    Failed(Error),
    Visit(Visit),
}

pub struct Parts {
    pub core: Core,
    pub wal: Wal,
    pub storage: Storage,
    pub lock: DirLock,
}

/// How the services reach the driver.
#[derive(Clone)]
pub struct Handle {
    inputs: mpsc::Sender<Input>,
    map: watch::Receiver<Option<Arc<ClusterMap>>>,
}

pub fn stopping() -> v1::Error {
    v1::Error::new(ErrorCode::Unavailable, "this node is stopping; use another")
}

impl Handle {
    pub async fn send(&self, input: Input) -> Result<(), v1::Error> {
        self.inputs.send(input).await.map_err(|_| stopping())
    }

    /// Runs `visit` on the driver's task. An error from it stops the node.
    pub async fn visit<T: Send + 'static>(
        &self,
        visit: impl FnOnce(&mut Core, Now) -> Result<T, Error> + Send + 'static,
    ) -> Result<T, v1::Error> {
        let (reply, answer) = oneshot::channel();
        let visit =
            move |core: &mut Core, now| visit(core, now).map(|value| drop(reply.send(value)));
        self.send(Input::Visit(Box::new(visit))).await?;
        answer.await.map_err(|_| stopping())
    }

    pub fn map(&self) -> Option<Arc<ClusterMap>> {
        self.map.borrow().clone()
    }

    /// Waits until the node's membership is durable.
    pub async fn joined(&self) -> Result<Arc<ClusterMap>, v1::Error> {
        let mut map = self.map.clone();
        let joined = map.wait_for(Option::is_some).await;
        joined.ok().and_then(|map| map.clone()).ok_or_else(stopping)
    }

    pub async fn stopped(&self) {
        self.inputs.closed().await;
    }
}

struct Driver {
    core: Core,
    workers: Workers,
    transport: Transport,
    connections: HashMap<ConnectionId, Outbox>,
    map: watch::Sender<Option<Arc<ClusterMap>>>,
}

/// The task ends when `stop` fires or is dropped, or with the error that stopped the node.
pub fn spawn(
    parts: Parts,
    stop: oneshot::Receiver<()>,
) -> Result<(Handle, JoinHandle<Result<(), Error>>), Error> {
    let Parts { core, wal, storage, lock } = parts;
    let (sender, mut inputs) = mpsc::channel(MAX_QUEUED_INPUTS);
    let (map, map_receiver) = watch::channel(core.map().cloned());
    let workers = Workers::start(wal, storage, lock, sender.clone())?;
    let mut driver =
        Driver { core, workers, transport: Transport::default(), connections: HashMap::new(), map };
    let task = tokio::spawn(async move {
        let result = tokio::select! {
            failure = driver.run(&mut inputs) => failure,
            _ = stop => Ok(()),
        };
        let workers = { driver }.workers;
        drop(inputs);
        workers.stop().await;
        result
    });
    Ok((Handle { inputs: sender, map: map_receiver }, task))
}

impl Driver {
    async fn run(&mut self, inputs: &mut mpsc::Receiver<Input>) -> Result<(), Error> {
        let mut batch = Vec::new();
        let mut tick = std::pin::pin!(tokio::time::sleep(Duration::ZERO));
        loop {
            tokio::select! {
                biased;
                _ = inputs.recv_many(&mut batch, MAX_QUEUED_INPUTS) => {}
                () = &mut tick => {}
            }
            // Read after the inputs arrived, as a lease requires.
            let now = now();
            for input in batch.drain(..) {
                self.take(input, now)?;
            }
            let instant = Instant::now();
            if instant >= tick.deadline() {
                tick.as_mut().reset(instant + TICK);
                self.core.tick(now);
            }
            self.flush(now)?;
        }
    }

    fn take(&mut self, input: Input, now: Now) -> Result<(), Error> {
        match input {
            Input::Opened(id, outbox) => drop(self.connections.insert(id, outbox)),
            Input::Calls(id, batch) => self.core.calls(id, batch, now),
            Input::Closed(id) => {
                self.connections.remove(&id);
                self.core.connection_closed(id);
            }
            Input::Peer(batch) => self.core.peer_batch(*batch, now),
            Input::Synced(frame) => self.core.log_synced(frame),
            Input::Done(done) => self.core.job_done(*done, now),
            Input::Failed(error) => return Err(error),
            Input::Visit(visit) => visit(&mut self.core, now)?,
        }
        Ok(())
    }

    fn flush(&mut self, now: Now) -> Result<(), Error> {
        let effects = self.core.flush(now)?;
        if let Some(map) = self.core.map() {
            if self.map.borrow().is_none() {
                self.map.send_replace(Some(map.clone()));
            }
            for ((node_id, lane), batch) in effects.messages {
                if let Some(member) = map.member(node_id) {
                    self.transport.send(member, lane, batch);
                }
            }
        }
        let cluster_time_us = self.core.cluster_time_us().unwrap_or(0);
        for (id, replies) in effects.replies {
            if let Some(outbox) = self.connections.get(&id) {
                outbox.send(replies, cluster_time_us);
            }
        }
        effects.log.into_iter().for_each(|write| self.workers.write(write));
        effects.jobs.into_iter().for_each(|job| self.workers.run(job));
        Ok(())
    }
}
