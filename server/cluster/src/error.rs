//! Why a table cannot be planned, or a map cannot be used.

use ringkeep_proto::HexId;
use ringkeep_proto::limits::{MAX_SHARDS, MAX_WEIGHT};

use crate::{MAX_MEMBERS, MAX_ZONE_BYTES, name_groups};

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    #[error("a cluster cannot have {0} shards; choose from 1 to {MAX_SHARDS}")]
    ShardCount(usize),
    #[error("a shard cannot have {0} replicas; choose 1, 3 or 5")]
    Replication(u32),
    #[error(
        "{replication} replicas need {replication} nodes, not {nodes}; \
         add nodes, or ask for fewer replicas"
    )]
    TooFewNodes { nodes: usize, replication: u32 },
    #[error("a cluster cannot have {0} nodes; use at most {MAX_MEMBERS}")]
    TooManyNodes(usize),
    #[error(
        "node {} is listed twice; list each node once, and never copy a data directory",
        HexId(*.0)
    )]
    DuplicateNode(u64),
    #[error("two nodes advertise {0}; give each an address of its own")]
    DuplicateAddress(String),
    /// Holds only the start of the text, which may be of any length.
    #[error("{0:?} is not a node's address; write HOST:PORT, such as 10.0.0.1:7400 or [::1]:7400")]
    Address(String),
    #[error("a zone's name must have at most {MAX_ZONE_BYTES} bytes and no control characters")]
    Zone,
    #[error("a node cannot have weight {0}; choose from 1 to {MAX_WEIGHT}")]
    Weight(u32),
    #[error("node {} is not a member; see `ringkeep cluster status`", HexId(*.0))]
    NotAMember(u64),
    #[error(
        "that node is the member at {0}; start it at that address, or remove that member first"
    )]
    KnownElsewhere(String),
    #[error(
        "{} would have no running majority; start the nodes that are down, or replace them first",
        name_groups(.0)
    )]
    WouldLoseQuorum(Vec<u32>),
    #[error(
        "{} cannot move without a running majority; start the nodes that are down or, if they are \
         lost for good, see `ringkeep cluster recover --help`",
        name_groups(.0)
    )]
    NoQuorum(Vec<u32>),
    #[error("replicas would move to {0}, which is down; start it, or remove or replace it first")]
    DestinationDown(String),
    #[error("the cluster map is malformed: {0}")]
    Malformed(&'static str),
    #[error("the cluster map is malformed: group {group} {problem}")]
    MalformedGroup { group: u32, problem: &'static str },
}
