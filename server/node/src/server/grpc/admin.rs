//! The `Cluster` and `Admin` services.

use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};
use std::time::{Duration, Instant};

use ringkeep_proto::v1::{admin_server::Admin, cluster_server::Cluster, *};
use ringkeep_proto::{FEATURE_LEVEL, HexId};
use ringkeep_routing::dial::Dialer;
use tokio::sync::{Semaphore, mpsc};
use tokio_stream::wrappers::ReceiverStream;
use tonic::{Request, Response, Status};

use crate::core::{Edit, Introduction, TICK};
use crate::server::Options;
use crate::server::auth::audit::Actor;
use crate::server::auth::tls::Certificates;
use crate::server::driver::Handle;
use crate::server::forwarder::Answer;
use crate::server::peer::broadcast::Broadcast;
use crate::server::peer::edits;

/// Shorter than the idle timeouts that proxies come with.
const DESCRIBE_WAIT: Duration = Duration::from_secs(20);
/// Each has a shard's worth of spool on the disk, and a thread that reads it.
const MAX_EXPORTS: usize = 4;

pub struct AdminService {
    node: Handle,
    dialer: Dialer,
    member: Member,
    pub options: Options,
    /// How many damaged directories it keeps.
    pub set_aside: AtomicU32,
    pub resp_address: String,
    resp_cluster_port: u16,
    certificates: Option<Arc<Certificates>>,
    started_at: Instant,
    exports: Arc<Semaphore>,
    broadcast: Arc<Broadcast>,
}

impl AdminService {
    pub fn new(
        node: Handle,
        dialer: Dialer,
        member: Member,
        (options, set_aside): (Options, u32),
        (resp_address, resp_cluster_port): (String, u16),
        certificates: Option<Arc<Certificates>>,
        broadcast: Arc<Broadcast>,
    ) -> Self {
        let exports = Arc::new(Semaphore::new(MAX_EXPORTS));
        Self {
            node,
            dialer,
            member,
            options,
            set_aside: set_aside.into(),
            resp_address,
            resp_cluster_port,
            certificates,
            started_at: Instant::now(),
            exports,
            broadcast,
        }
    }

    pub async fn report(&self, with_traffic: bool) -> Result<StatusResponse, Error> {
        let from_core = self.node.visit(move |core, now| {
            let time_us = core.cluster_time_us();
            Ok(StatusResponse {
                cluster_id: core.map().map_or(0, |map| map.cluster_id),
                map_version: core.map().map_or(0, |map| map.version),
                cluster_time_us: time_us.unwrap_or(0),
                wall_clock_offset_ms: time_us
                    .map_or(0, |t| now.wall_us.wrapping_sub(t) as i64 / 1_000),
                replicas: core.replicas().collect(),
                counters: core.counters().iter().map(|(&name, &n)| (name.into(), n)).collect(),
                stopping: core.is_stopping(),
                engine_stalled: core.is_engine_stalled(),
                disk: Some(core.disk_status()),
                held_feature_level: Some(core.offered_level())
                    .filter(|&level| level < FEATURE_LEVEL)
                    .unwrap_or(0),
                traffic: with_traffic.then(|| core.traffic(now)),
                ..Default::default()
            })
        });
        let mut from_core = from_core.await?;
        if let Some((traffic, port)) = from_core.traffic.as_mut().zip(self.broadcast.receiver.get())
        {
            traffic.redis_commands = port.command_stats();
        }
        Ok(StatusResponse {
            node_id: self.member.node_id,
            version: env!("CARGO_PKG_VERSION").into(),
            feature_level: FEATURE_LEVEL,
            engine: self.options.engine.to_string(),
            set_aside: self.set_aside.load(Relaxed),
            resp_address: self.resp_address.clone(),
            resp_cluster_port: self.resp_cluster_port.into(),
            certificate_expires_at_s: self
                .certificates
                .as_ref()
                .map_or(0, |c| c.expiry().first_s()),
            uptime_ms: self.started_at.elapsed().as_millis() as u64,
            ..from_core
        })
    }

    pub async fn introduce(&self) -> Result<Introduction, Error> {
        let from_core = self.node.visit(|core, now| Ok(core.introduce(now))).await?;
        let (set_aside, founding) = (self.set_aside.load(Relaxed), self.options.founding());
        Ok(Introduction { node: self.member.clone(), set_aside, founding, ..from_core })
    }

    fn check_map(&self, map: &ClusterMap) -> Result<(), Error> {
        if self.set_aside.load(Relaxed) > 0 {
            return Err(Error::invalid(format!(
                "{} has data set aside, so it forms no new cluster; first move the set-aside \
                 directories out of its data directory",
                self.member.address
            )));
        }
        ringkeep_cluster::validate(map).map_err(|error| Error::invalid(error.to_string()))?;
        if map.feature_level > FEATURE_LEVEL {
            return Err(Error::invalid("the map is of a newer release than this node runs"));
        }
        let Member { node_id, address, .. } = &self.member;
        if map.member(*node_id).is_none_or(|member| member.address != *address) {
            let message = format!("the map does not have node {} at {address}", HexId(*node_id));
            return Err(Error::new(ErrorCode::WrongNode, message));
        }
        Ok(())
    }
}

#[tonic::async_trait]
impl Cluster for AdminService {
    async fn describe(&self, request: Request<DescribeRequest>) -> Answer<DescribeResponse> {
        let after_version = request.into_inner().after_version;
        if after_version > 0 {
            tokio::select! {
                _ = tokio::time::timeout(DESCRIBE_WAIT, self.node.newer_than(after_version)) => {}
                () = self.node.closing() => {}
            }
        }
        let (cluster_time_us, feature_level) =
            self.node.visit(|core, _| Ok((core.cluster_time_us(), core.offered_level()))).await?;
        Ok(Response::new(DescribeResponse {
            node: Some(self.member.clone()),
            map: self.node.map().as_deref().cloned(),
            cluster_time_us: cluster_time_us.unwrap_or(0),
            feature_level,
        }))
    }
}

#[tonic::async_trait]
impl Admin for AdminService {
    async fn bootstrap(&self, request: Request<BootstrapRequest>) -> Answer<BootstrapResponse> {
        if self.node.map().is_none() {
            let (actor, map) = (Actor::of(&request), request.into_inner().map.unwrap_or_default());
            self.check_map(&map)?;
            actor.audit("form_cluster", HexId(map.cluster_id));
            self.node.visit(|core, now| core.bootstrap(map, now)).await?;
        }
        let map = self.node.newer_than(0).await?.map;
        Ok(Response::new(BootstrapResponse { map: Some(ClusterMap::clone(&map)) }))
    }

    async fn status(&self, request: Request<StatusRequest>) -> Answer<StatusResponse> {
        Ok(Response::new(self.report(request.into_inner().with_traffic).await?))
    }

    async fn change(&self, request: Request<ChangeRequest>) -> Answer<ChangeResponse> {
        let (actor, request) = (Actor::of(&request), request.into_inner());
        if request.add.len() > ringkeep_cluster::MAX_MEMBERS {
            let refusal = ringkeep_cluster::Error::TooManyNodes(request.add.len());
            return Err(Error::invalid(refusal.to_string()).into());
        }
        let is_dry_run = request.dry_run;
        if !is_dry_run {
            actor.audit_change(&request);
        }
        let meta = edits::edit(&self.node, &self.dialer, Edit::Change(request)).await?;
        if !is_dry_run {
            self.node.catch_up_with(&meta).await;
        }
        Ok(Response::new(ChangeResponse { map: Some(ClusterMap::clone(&meta.map)) }))
    }

    type ExportShardStream = ReceiverStream<Result<ExportShardResponse, Status>>;

    async fn export_shard(
        &self,
        request: Request<ExportShardRequest>,
    ) -> Answer<Self::ExportShardStream> {
        let request = request.into_inner();
        let busy = |_| Error::new(ErrorCode::Busy, "this node is sending other backups");
        let place = self.exports.clone().try_acquire_owned().map_err(busy)?;
        let (node, (sender, chunks)) = (self.node.clone(), mpsc::channel(1));
        // On a task of its own, so that the spool is removed even if the caller has gone.
        tokio::spawn(async move {
            let spooled = async {
                let id = node.visit(move |core, _| Ok(core.start_export(request))).await??;
                loop {
                    tokio::time::sleep(TICK / 10).await;
                    if let Some(exported) =
                        node.visit(move |core, _| Ok(core.take_export(id))).await?
                    {
                        return Ok::<_, Error>(exported);
                    }
                }
            };
            let spooled = spooled.await;
            tokio::task::spawn_blocking(move || {
                let _place = place;
                let send = |chunk: Result<_, Error>| {
                    sender.blocking_send(chunk.map_err(Status::from)).is_ok()
                };
                match spooled {
                    Ok(mut exported) => exported.all(send),
                    Err(error) => send(Err(error)),
                }
            });
        });
        Ok(Response::new(ReceiverStream::new(chunks)))
    }

    async fn start_digest(
        &self,
        request: Request<StartDigestRequest>,
    ) -> Answer<StartDigestResponse> {
        let group = request.into_inner().group;
        let index = self.node.visit(move |core, _| Ok(core.start_digest(group))).await?;
        let not_leader =
            || Error::new(ErrorCode::NotLeader, format!("this node does not lead group {group}"));
        Ok(Response::new(StartDigestResponse { index: index.ok_or_else(not_leader)? }))
    }
}
