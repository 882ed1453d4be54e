//! A node's settings, and whether they fit its data directory.

use std::net::SocketAddr;
use std::path::PathBuf;
use std::time::Duration;

use ringkeep_cluster::{DEFAULT_REPLICAS, DEFAULT_SHARDS};
use ringkeep_proto::HexId;
use ringkeep_proto::v1::{ClusterMap, Member};
use ringkeep_storage::EngineKind;
use tokio::net::TcpListener;

use crate::Error;
use crate::core::{Config, Founding};

pub const MIN_MEMORY_BYTES: u64 = 16 << 20;
pub const DEFAULT_MEMORY_BYTES: u64 = 256 << 20;

/// The machine's, or fewer if a container's limit or an affinity says so.
pub fn available_cores() -> usize {
    std::thread::available_parallelism().map_or(1, usize::from)
}

#[derive(Clone, Debug)]
pub struct Options {
    pub data_dir: PathBuf,
    /// `HOST:PORT`. Port 0 takes any free one.
    pub listen: String,
    /// How clients and peers reach the node, if not at `listen`.
    pub advertise: Option<String>,
    /// The nodes with which it forms a cluster if all are empty, and among which it looks for its
    /// cluster otherwise.
    pub peers: Vec<String>,
    /// Of a cluster that it forms.
    pub shards: u32,
    pub replicas: u32,
    /// Under [`serve`](crate::serve), a damaged node has itself replaced.
    pub self_repair: bool,
    /// Look for damage in the background.
    pub scrub: bool,
    pub engine: EngineKind,
    /// The budget for the log in memory, the write-behind layer, the read cache and the engine.
    pub memory_bytes: u64,
    /// How many cores it arranges its threads for.
    pub cores: usize,
    pub zone: String,
    pub weight: u32,
    /// Confirm every linearizable read with a majority, rather than trust clock rates.
    pub strict_reads: bool,
    /// Refuse a data directory of any other cluster.
    pub cluster_id: Option<u64>,
    /// Where to serve the dashboard, metrics and health checks.
    pub http_listen: Option<String>,
    /// Where to accept Redis clients. See [`Server::take_resp_port`](super::Server::take_resp_port).
    pub resp_listen: Option<String>,
    /// How cluster clients reach that port, if not where it listens. For all interfaces, that is
    /// on the advertised host.
    pub resp_advertise: Option<String>,
    /// A second port on the same host, for cluster clients alone.
    pub resp_cluster_port: Option<u16>,
    /// Holds `ca.pem`, `cert.pem` and `key.pem`. With it, every port uses TLS and checks its callers.
    pub tls_dir: Option<PathBuf>,
    /// Listen beyond loopback even without TLS.
    pub insecure: bool,
    /// Of clients, on all ports together.
    pub max_connections: usize,
    /// The most that the node takes in of replicas that move or catch up by snapshot.
    pub move_bytes_per_second: u64,
    /// A call that takes this long is remembered and logged.
    pub slow_after: Duration,
    /// Keeps the cluster's feature level from rising above this, so that nodes can still go back to
    /// an older release.
    pub held_feature_level: Option<u32>,
}

impl Options {
    /// With the defaults for all else.
    pub fn new(data_dir: PathBuf, listen: String) -> Self {
        let Config { move_bytes_per_second, slow_after, .. } = Config::new(0, 0, 0);
        Self {
            data_dir,
            listen,
            advertise: None,
            peers: Vec::new(),
            shards: DEFAULT_SHARDS,
            replicas: DEFAULT_REPLICAS,
            self_repair: true,
            scrub: true,
            engine: EngineKind::default(),
            memory_bytes: DEFAULT_MEMORY_BYTES,
            cores: available_cores(),
            zone: String::new(),
            weight: 1,
            strict_reads: false,
            cluster_id: None,
            http_listen: None,
            resp_listen: None,
            resp_advertise: None,
            resp_cluster_port: None,
            tls_dir: None,
            insecure: false,
            max_connections: 10_000,
            move_bytes_per_second,
            slow_after,
            held_feature_level: None,
        }
    }

    pub(super) async fn bind_if_set(
        &self,
        address: Option<String>,
    ) -> Result<Option<(TcpListener, SocketAddr)>, Error> {
        match address {
            Some(address) => self.bind(&address).await.map(Some),
            None => Ok(None),
        }
    }

    /// Binds a port, unless that would open the cluster to anyone who can reach it.
    pub(super) async fn bind(&self, address: &str) -> Result<(TcpListener, SocketAddr), Error> {
        let refused = |cause| Error::Listen { address: address.into(), cause };
        let listener = TcpListener::bind(address).await.map_err(refused)?;
        let bound = listener.local_addr().map_err(refused)?;
        if !bound.ip().to_canonical().is_loopback() && self.tls_dir.is_none() && !self.insecure {
            return Err(Error::Settings(format!(
                "anyone who can reach {address} could use the cluster; give --tls-dir a directory \
                 from `ringkeep certs`, or --insecure on a network that you trust"
            )));
        }
        Ok((listener, bound))
    }

    pub(super) fn validate(&self) -> Result<(), Error> {
        if self.memory_bytes < MIN_MEMORY_BYTES {
            return Err(Error::Settings(format!(
                "a memory budget of {} bytes is too small; give --memory 16MiB or more",
                self.memory_bytes
            )));
        }
        if self.move_bytes_per_second == 0 || !(1..=1 << 20).contains(&self.max_connections) {
            return Err(Error::Settings(
                "--move-rate must be above 0, and --max-connections from 1 to 1048576".into(),
            ));
        }
        Ok(())
    }

    pub(super) fn founding(&self) -> Founding {
        let mut peers = Vec::from_iter(self.peers.iter().map(|peer| peer.to_ascii_lowercase()));
        peers.sort();
        peers.dedup();
        Founding { peers, shards: self.shards, replicas: self.replicas }
    }

    /// The address to advertise, for a listener that is bound to `bound`.
    pub(super) fn address(&self, bound: SocketAddr) -> Result<String, Error> {
        let address = match (&self.advertise, self.listen.rsplit_once(':')) {
            (Some(advertise), _) => advertise.clone(),
            (None, Some((host, _))) if !bound.ip().is_unspecified() => {
                format!("{host}:{}", bound.port())
            }
            (None, _) => {
                return Err(Error::Settings(format!(
                    "peers cannot connect to {:?}; add --advertise HOST:PORT with an address \
                     that they can reach",
                    self.listen
                )));
            }
        };
        let member =
            Member { node_id: 1, address, zone: self.zone.clone(), weight: self.weight, state: 0 };
        ringkeep_cluster::validate_member(&member).map_err(|e| Error::Settings(e.to_string()))?;
        Ok(member.address)
    }

    /// Where to accept cluster clients, beside a Redis port that is bound to `bound`. On loopback any
    /// port will do, since no firewall or proxy stands in the way.
    pub(super) fn resp_cluster_listen(&self, bound: SocketAddr) -> Option<String> {
        let is_direct = bound.ip().is_loopback() && self.resp_advertise.is_none();
        let port = self.resp_cluster_port.or(is_direct.then_some(0))?;
        Some(SocketAddr::new(bound.ip(), port).to_string())
    }

    /// What to advertise for the Redis port, of a node at `address`.
    pub(super) fn resp_address(&self, address: &str, bound: SocketAddr) -> String {
        let host = address.rsplit_once(':').map_or(address, |(host, _)| host);
        self.resp_advertise.clone().unwrap_or_else(|| match bound.ip().is_unspecified() {
            true => format!("{host}:{}", bound.port()),
            false => bound.to_string(),
        })
    }

    pub(super) fn check_membership(&self, node: &Member, map: &ClusterMap) -> Result<(), Error> {
        let (dir, cluster) = (&self.data_dir, HexId(map.cluster_id));
        if let Some(wanted) = self.cluster_id.filter(|&wanted| wanted != map.cluster_id) {
            return Err(Error::Settings(format!(
                "data directory {dir:?} belongs to cluster {cluster}, not {}; choose this \
                 node's own directory, or an empty one",
                HexId(wanted)
            )));
        }
        if self.held_feature_level.is_some_and(|held| held < map.feature_level) {
            let level = map.feature_level;
            tracing::warn!(level, "--feature-level has no effect: the cluster is above it already");
        }
        let Some(known) = map.member(node.node_id) else {
            tracing::warn!(%cluster, "this node was removed; stop it, and delete its data directory");
            return Ok(());
        };
        if known.address != node.address && map.feature_level < 2 {
            return Err(Error::Settings(format!(
                "data directory {dir:?} belongs to the node at {} in cluster {cluster}, and this \
                 node would be at {}; an address can change only once the upgrade is finished",
                known.address, node.address
            )));
        }
        if (&known.zone, known.weight) != (&node.zone, node.weight) {
            tracing::warn!(
                zone = ?known.zone,
                weight = known.weight,
                "--zone and --weight count only when a node joins; the cluster has these"
            );
        }
        Ok(())
    }
}
