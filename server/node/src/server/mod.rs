//! Runs the core on real sockets, disks and clocks.

mod admin;
mod budgets;
mod cache;
mod connection;
mod coordination;
mod disk;
mod driver;
mod forwarder;
mod kv;
mod local;
mod options;
mod transport;

use std::sync::Arc;

use ringkeep_proto::HexId;
use ringkeep_proto::limits::MAX_MESSAGE_BYTES;
use ringkeep_proto::v1::{
    Member, admin_server::AdminServer, blooms_server::BloomsServer, cache_server::CacheServer,
    cluster_server::ClusterServer, kv_server::KvServer, leases_server::LeasesServer,
    locks_server::LocksServer, namespaces_server::NamespacesServer, watches_server::WatchesServer,
};
use ringkeep_storage::{Cache, DataDir};
use tokio::net::TcpListener;
use tokio::task::JoinHandle;
use tonic::transport::server::TcpIncoming;
use tonic_health::ServingStatus;

use self::admin::AdminService;
use self::cache::CacheService;
use self::coordination::CoordinationService;
use self::driver::{Handle, now};
use self::forwarder::Forwarder;
use self::kv::KvService;
pub use self::local::LocalCluster;
pub use self::options::{MIN_MEMORY_BYTES, Options};
use self::transport::PeerService;
use crate::Error;
use crate::core::{Config, Core, Storage};
use crate::wire::peer_server::PeerServer;

/// With more cores than this, applying entries on other threads pays for the hand-over.
const MAX_CORES_FOR_INLINE_APPLY: usize = 3;

/// Unary calls and streams. A client holds back any more.
const MAX_CALLS_PER_CONNECTION: u32 = 1_024;

/// A running node. Dropping it stops the node without waiting.
pub struct Server {
    member: Member,
    node: Handle,
    stop: tokio::sync::oneshot::Sender<()>,
    driver: JoinHandle<Result<(), Error>>,
}

impl Server {
    /// Opens the data directory, recovers, and starts to serve on the current runtime.
    pub async fn start(options: Options) -> Result<Self, Error> {
        options.validate()?;
        // The port comes first, so that a start which fails on it leaves no directory behind.
        let refused = |cause| Error::Listen { address: options.listen.clone(), cause };
        let listener = TcpListener::bind(&options.listen).await.map_err(refused)?;
        let address = options.address(listener.local_addr().map_err(refused)?)?;

        let recovering = options.clone();
        let (member, parts) = tokio::task::spawn_blocking(move || open(&recovering, address))
            .await
            .map_err(|error| Error::Internal(error.to_string()))??;
        let (stop, stopped) = tokio::sync::oneshot::channel();
        let (node, driver) = driver::spawn(parts, stopped)?;
        let admin = AdminService::new(node.clone(), member.clone(), options.engine);
        serve(listener, node.clone(), admin).await?;
        Ok(Self { member, node, stop, driver })
    }

    pub fn member(&self) -> Member {
        self.member.clone()
    }

    /// `None` until the node is a member of a cluster.
    pub fn cluster_id(&self) -> Option<u64> {
        self.node.map().map(|map| map.cluster_id)
    }

    /// Serves until `shutdown` completes, or until a failure forces the node to stop.
    pub async fn run(mut self, shutdown: impl Future<Output = ()>) -> Result<(), Error> {
        let ended = tokio::select! {
            ended = &mut self.driver => ended,
            () = shutdown => {
                drop(self.stop);
                self.driver.await
            }
        };
        ended.map_err(|error| Error::Internal(error.to_string()))?
    }
}

fn open(options: &Options, address: String) -> Result<(Member, driver::Parts), Error> {
    let memory = options.memory_bytes;
    let dir =
        DataDir::open(&options.data_dir, options.engine, memory / 100 * 35, Config::SEGMENT_BYTES)?;
    let random = || getrandom::u64().map_err(|error| Error::Internal(error.to_string()));
    let cores = std::thread::available_parallelism().map_or(1, usize::from);
    let config = Config {
        strict_reads: options.strict_reads,
        always_lend: cores > MAX_CORES_FOR_INLINE_APPLY,
        ..Config::new(dir.node_id, random()?, memory)
    };
    let storage =
        Storage { engine: dir.engine, cache: Cache::new(memory / 4, random()?), spool: dir.spool };
    let (core, wal) = Core::open(config, storage.clone(), dir.log, now())?;

    let member = Member {
        node_id: dir.node_id,
        address,
        zone: options.zone.clone(),
        weight: options.weight,
    };
    if let Some(map) = core.map() {
        options.check_membership(&member, map)?;
        tracing::info!(cluster = %HexId(map.cluster_id), "recovered {} replicas", core.replicas().count());
    }
    Ok((member, driver::Parts { core, wal, storage, lock: dir.lock }))
}

/// Serves every gRPC service until the driver stops.
async fn serve(listener: TcpListener, node: Handle, admin: AdminService) -> Result<(), Error> {
    let (reporter, health) = tonic_health::server::health_reporter();
    let report = async move |status| {
        reporter.set_service_status("", status).await;
        for service in ["Kv", "Locks", "Leases", "Watches", "Cache", "Blooms", "Namespaces"] {
            reporter.set_service_status(format!("ringkeep.v1.{service}"), status).await;
        }
    };
    report(if node.map().is_some() { ServingStatus::Serving } else { ServingStatus::NotServing })
        .await;
    let joining = node.clone();
    tokio::spawn(async move {
        if joining.joined().await.is_ok() {
            report(ServingStatus::Serving).await;
        }
    });

    let reflection = || {
        tonic_reflection::server::Builder::configure()
            .register_encoded_file_descriptor_set(ringkeep_proto::DESCRIPTORS)
            .register_encoded_file_descriptor_set(tonic_health::pb::FILE_DESCRIPTOR_SET)
    };
    let broken = |error: tonic_reflection::server::Error| Error::Internal(error.to_string());
    let (admin, forwarder) = (Arc::new(admin), Arc::new(Forwarder::new(node.clone())));
    let coordination = Arc::new(CoordinationService::new(forwarder.clone()));
    let cache = Arc::new(CacheService(forwarder.clone()));
    tokio::spawn(budgets::divide(forwarder.clone()));
    let router = tonic::transport::Server::builder()
        .max_concurrent_streams(MAX_CALLS_PER_CONNECTION)
        .add_service(
            KvServer::new(KvService::new(forwarder)).max_decoding_message_size(MAX_MESSAGE_BYTES),
        )
        .add_service(
            PeerServer::new(PeerService(node.clone()))
                .max_decoding_message_size(transport::MAX_BATCH_BYTES),
        )
        .add_service(LocksServer::from_arc(coordination.clone()))
        .add_service(LeasesServer::from_arc(coordination.clone()))
        .add_service(WatchesServer::from_arc(coordination))
        .add_service(
            CacheServer::from_arc(cache.clone()).max_decoding_message_size(MAX_MESSAGE_BYTES),
        )
        .add_service(
            BloomsServer::from_arc(cache.clone()).max_decoding_message_size(MAX_MESSAGE_BYTES),
        )
        .add_service(NamespacesServer::from_arc(cache))
        .add_service(ClusterServer::from_arc(admin.clone()))
        .add_service(AdminServer::from_arc(admin))
        .add_service(health)
        .add_service(reflection().build_v1().map_err(broken)?)
        .add_service(reflection().build_v1alpha().map_err(broken)?);
    let incoming = TcpIncoming::from(listener).with_nodelay(Some(true));
    tokio::spawn(async move {
        if let Err(error) = router.serve_with_incoming_shutdown(incoming, node.stopped()).await {
            tracing::error!("the gRPC server has stopped: {error}");
        }
    });
    Ok(())
}
