//! The one task that owns the core: it feeds it whatever has arrived, and hands out the effects.
//! It never waits for anything but input, so no disk or peer can hold up a heartbeat.

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::time::{Duration, SystemTime};

use prometheus_client::metrics::histogram::{Histogram, exponential_buckets};
use ringkeep_proto::internal::UnitResponse;
use ringkeep_proto::v1::{self, CallBatch, ClusterMap, ErrorCode, Outcome};
use ringkeep_routing::dial::Dialer;
use ringkeep_storage::{DirLock, Log, Migration};
use tokio::sync::mpsc::error::TrySendError;
use tokio::sync::{mpsc, oneshot, watch};
use tokio::task::JoinHandle;
use tokio::time::Instant;

use super::disk::Workers;
use super::grpc::connection::Outbox;
use super::host::HandedOver;
use super::peer::frames::FrameDialer;
use super::peer::transport::Transport;
use crate::Error;
use crate::core::{ConnectionId, Core, Done, Meta, Now, SpanningUnit, Storage, TICK};
use crate::wire::PeerBatch;

/// Senders wait beyond this, which pushes back on their sockets.
const MAX_QUEUED_INPUTS: usize = 1_024;

pub fn now() -> Now {
    let wall = SystemTime::now().duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default();
    Now { mono: ringkeep_routing::clock::monotonic(), wall_us: wall.as_micros() as u64 }
}

type Visit = Box<dyn FnOnce(&mut Core, Now) -> Result<(), Error> + Send>;

pub enum Input {
    Opened(ConnectionId, Outbox),
    Calls(ConnectionId, CallBatch),
    Closed(ConnectionId),
    Peer(Box<PeerBatch>),
    HungUp(u64),
    Synced(u64),
    Done(Box<Done>),
    UnitEnded(Box<(SpanningUnit, Outcome)>),
    Failed(Error),
    Visit(Visit),
}

pub struct Parts {
    pub node_id: u64,
    pub core: Core,
    pub log: Log,
    pub storage: Storage,
    pub lock: DirLock,
    pub migration: Option<Migration>,
    pub cores: usize,
}

/// Cluster time less monotonic time, wrapping. Until the first is known, the wall clock stands in.
type TimeOffset = Arc<AtomicU64>;

/// Whether the cluster's feature level is at least 2. Below it, a peer may speak only gRPC.
#[derive(Clone)]
pub struct FramesAllowed(watch::Receiver<bool>);

impl FramesAllowed {
    pub fn now(&self) -> bool {
        *self.0.borrow()
    }

    pub async fn wait(&self) {
        if !self.now() && self.0.clone().wait_for(|&allowed| allowed).await.is_err() {
            std::future::pending().await
        }
    }
}

/// How the services reach the driver.
#[derive(Clone)]
pub struct Handle {
    pub id: u64,
    /// How long the log's writes take, each with its sync.
    pub sync_seconds: Histogram,
    inputs: mpsc::Sender<Input>,
    meta: watch::Receiver<Option<Meta>>,
    is_member: Arc<AtomicBool>,
    frames_allowed: FramesAllowed,
    closing: watch::Sender<bool>,
    time_offset_us: TimeOffset,
}

impl Handle {
    pub async fn send(&self, input: Input) -> Result<(), v1::Error> {
        self.inputs.send(input).await.map_err(|_| v1::Error::stopping())
    }

    /// For an input that may be lost.
    pub fn try_send(&self, input: Input) {
        let _ = self.inputs.try_send(input);
    }

    /// For an input that must arrive, from code that cannot wait.
    pub fn send_soon(&self, input: Input) {
        if let Err(TrySendError::Full(input)) = self.inputs.try_send(input)
            && let Ok(runtime) = tokio::runtime::Handle::try_current()
        {
            let inputs = self.inputs.clone();
            runtime.spawn(async move { inputs.send(input).await.is_ok() });
        }
    }

    /// Room for one input, if there is any now.
    pub fn try_reserve(&self) -> Option<mpsc::Permit<'_, Input>> {
        self.inputs.try_reserve().ok()
    }

    /// The cluster's, as of the latest map.
    pub fn feature_level(&self) -> u32 {
        self.meta.borrow().as_ref().map_or(1, |meta| meta.map.feature_level.max(1))
    }

    /// Whether [`Self::member_of`] would succeed, without its lock and clones.
    pub fn is_member(&self) -> bool {
        self.is_member.load(Relaxed)
    }

    pub async fn frames_allowed(&self) {
        self.frames_allowed.wait().await;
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
        answer.await.map_err(|_| v1::Error::stopping())
    }

    /// `None` until it is durable that the node has joined a cluster.
    pub fn meta(&self) -> Option<Meta> {
        self.meta.borrow().clone()
    }

    pub fn cluster_time_us(&self) -> u64 {
        let mono_us = ringkeep_routing::clock::monotonic().as_micros() as u64;
        mono_us.wrapping_add(self.time_offset_us.load(Relaxed))
    }

    pub fn map(&self) -> Option<Arc<ClusterMap>> {
        self.meta().map(|meta| meta.map)
    }

    /// The map and users if this node is a member, and otherwise why it serves no one.
    pub fn member_of(&self) -> Result<Meta, v1::Error> {
        let cause = match self.meta() {
            Some(meta) if meta.map.member(self.id).is_some() => return Ok(meta),
            Some(_) => "this node was removed from its cluster; use a member",
            None => "this node is in no cluster yet; run `ringkeep cluster init`, or use a member",
        };
        Err(v1::Error::new(ErrorCode::Unavailable, cause))
    }

    pub async fn newer_than(&self, version: u64) -> Result<Meta, v1::Error> {
        let mut meta = self.meta.clone();
        let newer =
            meta.wait_for(|meta| meta.as_ref().is_some_and(|m| m.map.version > version)).await;
        newer.ok().and_then(|meta| meta.clone()).ok_or_else(v1::Error::stopping)
    }

    /// So that a caller who made an edit through this node sees it here next.
    pub async fn catch_up_with(&self, meta: &Meta) {
        let _ = tokio::time::timeout(Duration::from_secs(1), self.newer_than(meta.map.version - 1))
            .await;
    }

    /// Has the ports take no new calls.
    pub fn close(&self) {
        self.closing.send_replace(true);
    }

    pub async fn closing(&self) {
        let mut closing = self.closing.subscribe();
        tokio::select! { _ = closing.wait_for(|&closing| closing) => {}, () = self.stopped() => {} }
    }

    pub async fn stopped(&self) {
        self.inputs.closed().await;
    }
}

struct Driver {
    node_id: u64,
    core: Core,
    workers: Workers,
    /// Waits for the cluster's feature level, so that the node can go back until then.
    migration: Option<Migration>,
    transport: Transport,
    /// To the Redis port, and back from it.
    units: mpsc::UnboundedSender<HandedOver>,
    inputs: mpsc::Sender<Input>,
    connections: HashMap<ConnectionId, Outbox>,
    meta: watch::Sender<Option<Meta>>,
    published_version: u64,
    is_member: Arc<AtomicBool>,
    /// Taken when it has said yes, since a feature level never falls.
    allow_frames: Option<watch::Sender<bool>>,
    time_offset_us: TimeOffset,
}

/// The task ends when `stop` fires or is dropped, or with the error that stopped the node.
pub fn spawn(
    parts: Parts,
    dialer: Dialer,
    frames: FrameDialer,
    units: mpsc::UnboundedSender<HandedOver>,
    stop: oneshot::Receiver<()>,
) -> Result<(Handle, JoinHandle<Result<(), Error>>), Error> {
    let Parts { node_id, core, log, storage, lock, migration, cores } = parts;
    let (sender, mut inputs) = mpsc::channel(MAX_QUEUED_INPUTS);
    let (meta, meta_receiver) = watch::channel(core.meta());
    let published_version = core.map().map_or(0, |map| map.version);
    let sync_seconds = Histogram::new(exponential_buckets(0.000_25, 2.0, 15));
    let workers = Workers::start(log, storage, lock, sender.clone(), sync_seconds.clone(), cores)?;
    let time_offset_us = TimeOffset::default();
    let is_member = core.map().is_some_and(|map| map.member(node_id).is_some());
    let is_member = Arc::new(AtomicBool::new(is_member));
    let (allow_frames, frames_allowed) = watch::channel(false);
    let frames_allowed = FramesAllowed(frames_allowed);
    let mut driver = Driver {
        node_id,
        is_member: is_member.clone(),
        allow_frames: Some(allow_frames),
        time_offset_us: time_offset_us.clone(),
        core,
        workers,
        migration,
        transport: Transport::new(dialer, frames, frames_allowed.clone()),
        units,
        inputs: sender.clone(),
        connections: HashMap::new(),
        meta,
        published_version,
    };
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
    Ok((
        Handle {
            id: node_id,
            sync_seconds,
            inputs: sender,
            meta: meta_receiver,
            is_member,
            frames_allowed,
            closing: Default::default(),
            time_offset_us,
        },
        task,
    ))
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
                self.transport.close_idle();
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
            Input::HungUp(node_id) => self.core.peer_hung_up(node_id, now),
            Input::Synced(frame) => self.core.log_synced(frame),
            Input::Done(done) => self.core.job_done(*done, now),
            Input::UnitEnded(ended) => self.core.unit_ended(ended.0, ended.1, now),
            Input::Failed(error) => return Err(error),
            Input::Visit(visit) => visit(&mut self.core, now)?,
        }
        Ok(())
    }

    fn flush(&mut self, now: Now) -> Result<(), Error> {
        let effects = self.core.flush(now)?;
        let map = self.core.map();
        if let Some(map) = map.filter(|map| map.version != self.published_version) {
            self.published_version = map.version;
            self.is_member.store(map.member(self.node_id).is_some(), Relaxed);
            self.meta.send_replace(self.core.meta());
        }
        if let Some(allow_frames) = self.allow_frames.take_if(|_| self.core.feature_level() > 1) {
            allow_frames.send_replace(true);
        }
        // The disk starts first, since sending writes to the sockets on this task.
        effects.log.into_iter().for_each(|write| self.workers.write(write));
        for ((node_id, class), batch) in effects.messages {
            let given = || effects.addresses.get(&node_id).map(String::as_str);
            if let Some(address) = self.core.address_of(node_id).or_else(given) {
                self.transport.send((node_id, address), class, batch);
            }
        }
        let cluster_time_us = self.core.cluster_time_us();
        let time_us = cluster_time_us.unwrap_or(now.wall_us);
        self.time_offset_us.store(time_us.wrapping_sub(now.mono.as_micros() as u64), Relaxed);
        for (id, replies) in effects.replies {
            if let Some(outbox) = self.connections.get(&id) {
                outbox.send(replies, cluster_time_us.unwrap_or(0));
            }
        }
        if let Some(migration) = self.migration.take_if(|_| self.core.feature_level() > 1) {
            self.workers.migrate(migration);
        }
        effects.jobs.into_iter().for_each(|job| self.workers.run(job));
        effects.units.into_iter().for_each(|unit| self.hand_over(unit));
        if !effects.garbage.is_empty() {
            tokio::task::spawn_blocking(move || drop(effects.garbage));
        }
        Ok(())
    }

    /// A node that has no Redis port declines.
    fn hand_over(&self, unit: SpanningUnit) {
        let (answer, answered) = oneshot::channel();
        if let Err(unsent) = self.units.send((unit.clone(), answer)) {
            let _ = unsent.0.1.send(UnitResponse::default().into());
        }
        let inputs = self.inputs.clone();
        tokio::spawn(async move {
            let lost = |_| v1::Error::new(ErrorCode::OutcomeUnknown, "the port has closed").into();
            let outcome = answered.await.unwrap_or_else(lost);
            inputs.send(Input::UnitEnded(Box::new((unit, outcome)))).await.is_ok()
        });
    }
}
