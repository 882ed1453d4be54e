//! Runs the core on real sockets, disks and clocks.

mod auth;
mod budgets;
mod disk;
mod driver;
mod forwarder;
mod grpc;
mod healing;
mod host;
mod http;
mod listener;
mod local;
mod options;
mod own_node;
mod panics;
mod peer;
mod settler;

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::BoxFuture;
use ringkeep_proto::HexId;
use ringkeep_proto::v1::{ClusterMap, Member};
use ringkeep_routing::dial::Dialer;
use ringkeep_storage::{Cache, DataDir, EngineKind, SetAside};
use tokio::net::TcpListener;
use tokio::task::JoinHandle;
use tokio::time::{sleep, timeout};

pub use self::auth::audit::Actor;
pub use self::auth::gate::Caller;
use self::auth::gate::Gate;
pub use self::auth::tls::ADMINISTRATOR_NAME;
use self::auth::tls::Certificates;
use self::driver::{Handle, now};
use self::forwarder::Forwarder;
use self::grpc::admin::AdminService;
pub use self::healing::repair::serve;
use self::healing::{joining, locating, repair};
pub use self::host::{Host, Port};
pub use self::http::paths as http_paths;
use self::listener::Listener;
pub use self::listener::{InboundConnection, Socket};
pub use self::local::LocalCluster;
pub use self::options::{DEFAULT_MEMORY_BYTES, MIN_MEMORY_BYTES, Options, available_cores};
use self::peer::broadcast::Broadcast;
pub use self::peer::broadcast::Receiver;
use self::peer::frames::FrameDialer;
pub use self::peer::survey::survey;
use crate::Error;
use crate::core::{Config, Core, Storage, TICK};

/// With more cores than this, applying entries on other threads pays for the hand-over.
const MAX_CORES_FOR_INLINE_APPLY: usize = 3;
/// A batch keeps every reader out of sled, and it writes about this much in a second or two.
const MAX_SLED_DIRTY_BYTES: usize = 12 << 20;

/// Unary calls and streams. A client holds back any more.
const MAX_CALLS_PER_CONNECTION: u32 = 1_024;
/// Calls that were cancelled before the node read them, as when it was paused. One more ends their
/// connection, which bounds the memory that a flood of cancellations can take.
const MAX_CANCELLED_CALLS_PER_CONNECTION: usize = 8 * MAX_CALLS_PER_CONNECTION as usize;
/// h2 also ends a connection that has more than one small unread message for each 512 bytes of this.
const CONNECTION_WINDOW_BYTES: u32 = 512 * MAX_CANCELLED_CALLS_PER_CONNECTION as u32;
/// So that a host which vanished frees its clients' places.
const KEEPALIVE_INTERVAL: Duration = Duration::from_secs(60);

// The longest that each step of a stop takes.
const HANDOVER_TIMEOUT: Duration = Duration::from_secs(3);
const FORWARDING_TIMEOUT: Duration = Duration::from_secs(1);
const FAREWELL_TIMEOUT: Duration = Duration::from_millis(100);

/// A running node. Dropping it stops the node without waiting.
pub struct Server {
    member: Member,
    http_address: Option<SocketAddr>,
    resp_port: Option<(Port, SocketAddr)>,
    node: Handle,
    forwarder: Arc<Forwarder>,
    stop: tokio::sync::oneshot::Sender<()>,
    driver: JoinHandle<Result<(), Error>>,
    grpc: JoinHandle<()>,
}

/// What the ports share.
#[derive(Clone)]
struct Services {
    node: Handle,
    dialer: Dialer,
    listener: Arc<Listener>,
    gate: Arc<Gate>,
    admin: Arc<AdminService>,
    forwarder: Arc<Forwarder>,
    broadcast: Arc<Broadcast>,
}

impl Server {
    /// Opens the data directory, recovers, and starts to serve on the current runtime.
    // Boxed, so that the services are compiled in this crate, and not again in each that calls it.
    pub fn start(options: Options) -> BoxFuture<'static, Result<Self, Error>> {
        Box::pin(Self::open_and_serve(options))
    }

    async fn open_and_serve(options: Options) -> Result<Self, Error> {
        options.validate()?;
        // These come first, so that a start which fails on them leaves no directory behind.
        let certificates =
            options.tls_dir.as_deref().map(Certificates::load).transpose()?.map(Arc::new);
        let (listener, bound) = options.bind(&options.listen).await?;
        let address = options.address(bound)?;
        let http = options.bind_if_set(options.http_listen.clone()).await?;
        let resp = options.bind_if_set(options.resp_listen.clone()).await?;
        let resp_address = resp.as_ref().map(|&(_, bound)| options.resp_address(&address, bound));
        let resp_cluster_listen =
            resp.as_ref().and_then(|&(_, bound)| options.resp_cluster_listen(bound));
        let resp_cluster = options.bind_if_set(resp_cluster_listen).await?;
        let resp_cluster_port = resp_cluster.as_ref().map_or(0, |(_, bound)| bound.port());

        let recovering = options.clone();
        let (member, parts) = tokio::task::spawn_blocking(move || open(&recovering, address))
            .await
            .map_err(|error| Error::Internal(error.to_string()))??;
        let tls = certificates.as_ref().map(|certificates| certificates.client.clone());
        let dialer = Dialer::default().with_tls(tls).exempt();
        let has_moved = |map: &&Arc<ClusterMap>| {
            map.member(member.node_id).is_some_and(|known| known.address != member.address)
        };
        if let Some(map) = parts.core.map().filter(has_moved).cloned() {
            locating::check_is_original(&dialer, &member, &map, &options.peers).await?;
            tracing::info!(address = member.address, "this node has a new address");
        }
        let set_aside = SetAside::list(&options.data_dir)?.len() as u32;
        let (stop, stopped) = tokio::sync::oneshot::channel();
        let frames = FrameDialer(certificates.clone());
        let (to_port, units) = tokio::sync::mpsc::unbounded_channel();
        let (node, driver) =
            driver::spawn(parts, dialer.clone(), frames.clone(), to_port, stopped)?;
        let forwarder = Forwarder::start(node.clone(), dialer.clone(), frames, options.cores);
        tokio::spawn(budgets::divide(forwarder.clone()));
        tokio::spawn(settler::keep_settling(forwarder.clone()));
        if let Some(certificates) = certificates.clone() {
            let node = node.clone();
            tokio::spawn(async move {
                tokio::select! { () = certificates.keep_fresh(&node) => {}, () = node.stopped() => {} }
            });
        }
        let broadcast = Broadcast::new(node.clone(), dialer.clone());
        let services = Services {
            gate: Gate::new(node.clone(), certificates.is_some()),
            listener: Listener::new(certificates.clone(), options.max_connections),
            admin: Arc::new(AdminService::new(
                node.clone(),
                dialer.clone(),
                member.clone(),
                (options.clone(), set_aside),
                (resp_address.unwrap_or_default(), resp_cluster_port),
                certificates.clone(),
                broadcast.clone(),
            )),
            broadcast,
            forwarder: forwarder.clone(),
            node: node.clone(),
            dialer,
        };

        let grpc = services.serve(listener, grpc::routes(&services).await?, false);
        if !options.peers.is_empty() {
            tokio::spawn(joining::find_cluster(services.clone()));
        }
        tokio::spawn(locating::keep_in_touch(services.clone()));
        tokio::spawn(locating::keep_last_known(node.clone(), options.data_dir.clone()));
        tokio::spawn(repair::tidy(services.clone(), options.data_dir.clone()));
        let http_address = http.map(|(listener, bound)| {
            let is_for_this_machine = options.tls_dir.is_none() && !options.insecure;
            services.serve(listener, http::routes(&services, is_for_this_machine), true);
            bound
        });
        let resp_port = resp.map(|(listener, bound)| {
            let open = |tcp| services.listener.clone().open(tcp, None, services.closing());
            let (connections, cluster_connections) =
                (open(listener), resp_cluster.map(|(tcp, _)| open(tcp)));
            (Port { connections, cluster_connections, units, host: Host(services.clone()) }, bound)
        });
        Ok(Self { member, http_address, resp_port, node, forwarder, stop, driver, grpc })
    }

    pub fn member(&self) -> Member {
        self.member.clone()
    }

    pub fn http_address(&self) -> Option<SocketAddr> {
        self.http_address
    }

    /// The port for Redis clients and its address, for `ringkeep-resp` to serve.
    #[doc(hidden)]
    pub fn take_resp_port(&mut self) -> Option<(Port, SocketAddr)> {
        self.resp_port.take()
    }

    /// `None` until the node has joined a cluster.
    pub fn cluster_id(&self) -> Option<u64> {
        self.node.map().map(|map| map.cluster_id)
    }

    /// Serves until a failure forces the node to stop, or until `shutdown` completes. Then it first
    /// hands its shards over, and finishes the calls that it is forwarding.
    pub async fn run(self, shutdown: impl Future<Output = ()>) -> Result<(), Error> {
        let Self { node, forwarder, stop, mut driver, grpc, .. } = self;
        let wind_down = async {
            shutdown.await;
            if timeout(HANDOVER_TIMEOUT, hand_over(&node)).await.is_err() {
                tracing::warn!("stopping, though no replica was ready to take some shards over");
            }
            node.close();
            let finished = async {
                // Calls may be on their way while the clients hear that the port is closing.
                sleep(TICK).await;
                while !forwarder.is_idle() {
                    sleep(TICK / 10).await;
                }
            };
            let _ = timeout(FORWARDING_TIMEOUT, finished).await;
        };
        let ended = tokio::select! {
            ended = &mut driver => ended,
            () = wind_down => {
                drop(stop);
                tokio::join!(driver, timeout(FAREWELL_TIMEOUT, grpc)).0
            }
        };
        ended.map_err(|error| Error::Internal(error.to_string()))?
    }
}

async fn hand_over(node: &Handle) {
    let _ = node
        .visit(|core, _| {
            core.begin_stop();
            Ok(())
        })
        .await;
    while node.visit(|core, _| Ok(core.has_shards_to_hand_over())).await == Ok(true) {
        sleep(TICK / 5).await;
    }
}

impl Services {
    fn closing(&self) -> impl Future<Output = ()> + use<> {
        let node = self.node.clone();
        async move { node.closing().await }
    }

    /// Ends once the node is closing, and the port's calls are over.
    fn serve(&self, listener: TcpListener, routes: axum::Router, is_http: bool) -> JoinHandle<()> {
        let server = tonic::transport::Server::builder()
            .accept_http1(is_http)
            .max_concurrent_streams(MAX_CALLS_PER_CONNECTION)
            .http2_max_pending_accept_reset_streams(Some(MAX_CANCELLED_CALLS_PER_CONNECTION))
            .initial_connection_window_size(CONNECTION_WINDOW_BYTES)
            .http2_keepalive_interval(Some(KEEPALIVE_INTERVAL))
            .http2_keepalive_timeout(Some(KEEPALIVE_INTERVAL));
        let (framed, framed_sockets) = tokio::sync::mpsc::channel(1);
        let framed = (!is_http).then_some(framed);
        let incoming = self.listener.clone().open(listener, framed, self.closing());
        let frames = tokio::spawn(peer::frames::serve(self.clone(), framed_sockets));
        let closing = self.closing();
        tokio::spawn(async move {
            if let Err(error) = server.serve_with_incoming_shutdown(routes, incoming, closing).await
            {
                tracing::error!("a port has stopped serving: {error}");
            }
            let _ = frames.await;
        })
    }
}

fn open(options: &Options, address: String) -> Result<(Member, driver::Parts), Error> {
    let memory = options.memory_bytes;
    let dir =
        DataDir::open(&options.data_dir, options.engine, memory / 100 * 35, Config::SEGMENT_BYTES)?;
    let random = || getrandom::u64().map_err(|error| Error::Internal(error.to_string()));
    let own_bytes = dir.log.file_bytes()? + dir.engine.space().file_bytes()?;
    let mut config = Config {
        segment_bytes: Config::segment_bytes_for(dir.log.volume()?.free_bytes + own_bytes),
        strict_reads: options.strict_reads,
        always_lend: options.cores > MAX_CORES_FOR_INLINE_APPLY,
        move_bytes_per_second: options.move_bytes_per_second,
        slow_after: options.slow_after,
        held_feature_level: options.held_feature_level,
        address: address.clone(),
        self_repair: options.self_repair,
        ..Config::new(dir.node_id, random()?, memory)
    };
    config.scrub_interval = config.scrub_interval.filter(|_| options.scrub);
    if options.engine == EngineKind::Sled {
        config.dirty_bytes = config.dirty_bytes.min(MAX_SLED_DIRTY_BYTES);
    }
    let storage =
        Storage { engine: dir.engine, cache: Cache::new(memory / 4, random()?), spool: dir.spool };
    let (core, log) = Core::open(config, storage.clone(), dir.log, now())?;

    let member = Member {
        node_id: dir.node_id,
        address,
        zone: options.zone.clone(),
        weight: options.weight,
        state: 0,
    };
    if let Some(map) = core.map() {
        options.check_membership(&member, map)?;
        tracing::info!(cluster = %HexId(map.cluster_id), "recovered {} replicas", core.replicas().count());
    }
    Ok((
        member,
        driver::Parts {
            node_id: dir.node_id,
            core,
            log,
            storage,
            lock: dir.lock,
            migration: dir.migration,
            cores: options.cores,
        },
    ))
}
