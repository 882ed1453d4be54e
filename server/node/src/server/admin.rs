//! The `Cluster` and `Admin` services.

use std::time::Instant;

use ringkeep_proto::HexId;
use ringkeep_proto::v1::{admin_server::Admin, cluster_server::Cluster, *};
use ringkeep_storage::EngineKind;
use tonic::{Request, Response, Status};

use super::driver::Handle;

type Answer<T> = Result<Response<T>, Status>;

pub struct AdminService {
    node: Handle,
    member: Member,
    engine: EngineKind,
    started_at: Instant,
}

impl AdminService {
    pub fn new(node: Handle, member: Member, engine: EngineKind) -> Self {
        Self { node, member, engine, started_at: Instant::now() }
    }

    fn check_map(&self, map: &ClusterMap) -> Result<(), Error> {
        ringkeep_cluster::validate(map).map_err(|error| Error::invalid(error.to_string()))?;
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
    async fn describe(&self, _: Request<DescribeRequest>) -> Answer<DescribeResponse> {
        let cluster_time_us = self.node.visit(|core, _| Ok(core.cluster_time_us())).await?;
        Ok(Response::new(DescribeResponse {
            node: Some(self.member.clone()),
            map: self.node.map().as_deref().cloned(),
            cluster_time_us: cluster_time_us.unwrap_or(0),
        }))
    }
}

#[tonic::async_trait]
impl Admin for AdminService {
    async fn bootstrap(&self, request: Request<BootstrapRequest>) -> Answer<BootstrapResponse> {
        if self.node.map().is_none() {
            let map = request.into_inner().map.unwrap_or_default();
            self.check_map(&map)?;
            self.node.visit(|core, now| core.bootstrap(map, now)).await?;
        }
        let map = self.node.joined().await?;
        Ok(Response::new(BootstrapResponse { map: Some(ClusterMap::clone(&map)) }))
    }

    async fn status(&self, _: Request<StatusRequest>) -> Answer<StatusResponse> {
        let from_core = self.node.visit(|core, now| {
            let time_us = core.cluster_time_us();
            Ok(StatusResponse {
                cluster_id: core.map().map_or(0, |map| map.cluster_id),
                cluster_time_us: time_us.unwrap_or(0),
                wall_clock_offset_ms: time_us
                    .map_or(0, |t| now.wall_us.wrapping_sub(t) as i64 / 1_000),
                replicas: core.replicas().collect(),
                counters: core.counters().iter().map(|(&name, &n)| (name.into(), n)).collect(),
                ..Default::default()
            })
        });
        Ok(Response::new(StatusResponse {
            node_id: self.member.node_id,
            version: env!("CARGO_PKG_VERSION").into(),
            engine: self.engine.to_string(),
            uptime_ms: self.started_at.elapsed().as_millis() as u64,
            ..from_core.await?
        }))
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
