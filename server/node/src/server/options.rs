//! A node's settings, and whether they fit its data directory.

use std::net::SocketAddr;
use std::path::PathBuf;

use ringkeep_proto::HexId;
use ringkeep_proto::v1::{ClusterMap, Member};
use ringkeep_storage::EngineKind;

use crate::Error;

pub const MIN_MEMORY_BYTES: u64 = 16 << 20;

#[derive(Clone, Debug)]
pub struct Options {
    pub data_dir: PathBuf,
    /// `HOST:PORT`. Port 0 takes any free one.
    pub listen: String,
    /// How clients and peers reach the node, if not at `listen`.
    pub advertise: Option<String>,
    pub engine: EngineKind,
    /// The budget for the log in memory, the write-behind layer, the read cache and the engine.
    pub memory_bytes: u64,
    pub zone: String,
    pub weight: u32,
    /// Confirm every linearizable read with a majority, rather than trust clock rates.
    pub strict_reads: bool,
    /// Refuse a data directory of any other cluster.
    pub cluster_id: Option<u64>,
}

impl Options {
    pub(super) fn validate(&self) -> Result<(), Error> {
        if self.memory_bytes < MIN_MEMORY_BYTES {
            return Err(Error::Settings(format!(
                "a memory budget of {} bytes is too small; give --memory 16MiB or more",
                self.memory_bytes
            )));
        }
        Ok(())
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
        let member = Member { node_id: 1, address, zone: self.zone.clone(), weight: self.weight };
        ringkeep_cluster::validate_member(&member).map_err(|e| Error::Settings(e.to_string()))?;
        Ok(member.address)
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
        let known = map.member(node.node_id).ok_or_else(|| {
            Error::damaged(format!("{dir:?} holds the log of another node than its identity names"))
        })?;
        if known.address != node.address {
            return Err(Error::Settings(format!(
                "data directory {dir:?} belongs to the node at {} in cluster {cluster}, and this \
                 node would be at {}; start it at its own address, or choose another directory",
                known.address, node.address
            )));
        }
        if known != node {
            tracing::warn!(
                zone = ?known.zone,
                weight = known.weight,
                "the cluster keeps the zone and weight that this node joined with"
            );
        }
        Ok(())
    }
}
