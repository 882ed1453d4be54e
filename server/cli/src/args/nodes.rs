//! The commands that run nodes and clusters.

use std::path::PathBuf;

use clap::{Args, Subcommand};
use ringkeep_node::EngineKind;
use tracing::level_filters::LevelFilter;

use crate::parse;

#[derive(Subcommand)]
pub enum Cluster {
    /// Form a cluster from running nodes; safe to repeat
    ///
    /// Waits for the nodes, and returns once every shard has a leader. --timeout covers the
    /// whole command, and defaults to 1m.
    Init {
        /// Every node of the cluster
        #[arg(required = true, value_name = "ADDR", value_delimiter = ',', value_parser = parse::address)]
        addresses: Vec<String>,
        #[command(flatten)]
        shape: Shape,
    },
    /// Show whether the cluster is healthy, and what each node holds
    Status {
        /// Exit with status 1 unless the cluster is healthy
        #[arg(long)]
        check: bool,
    },
    /// Compare every shard's replicas by hash, while the cluster serves
    ///
    /// Exits with status 1 if replicas differ, and 3 if some could not be compared. --timeout
    /// is how long one shard may take, and defaults to 5m.
    Verify,
}

#[derive(Args, Clone, Copy, Default)]
pub struct Shape {
    /// How many shards the keys are split into, from 1 to 1024; fixed for good [default: 16]
    #[arg(long, value_name = "COUNT", value_parser = parse::shards)]
    pub shards: Option<u32>,
    /// Copies of each shard: 1, 3 or 5 [default: 3]
    #[arg(long, value_name = "COUNT", value_parser = parse::replicas)]
    pub replicas: Option<u32>,
}

/// What `dev` passes on to its nodes.
#[derive(Args)]
pub struct Tuning {
    /// The storage engine, fjall or sled; fixed when the directory is made [default: fjall]
    #[arg(long, value_parser = parse::engine)]
    pub engine: Option<EngineKind>,
    /// A node's memory for caches and buffers [default: 256MiB]
    #[arg(long, value_name = "SIZE", value_parser = parse::memory)]
    pub memory: Option<u64>,
    /// Confirm every read with a majority, rather than trust clock rates
    #[arg(long, value_name = "BOOL", num_args = 0..=1, require_equals = true)]
    #[arg(default_missing_value = "true", value_parser = parse::boolean)]
    pub strict_reads: Option<bool>,
    /// off, error, warn, info, debug or trace [default: info]
    #[arg(long, value_name = "LEVEL", value_parser = parse::log_level)]
    pub log_level: Option<LevelFilter>,
}

#[derive(Args)]
pub struct Dev {
    /// How many nodes to run; fewer than 3 keep one copy of each shard [default: 3]
    #[arg(long, value_name = "COUNT", value_parser = clap::value_parser!(u16).range(1..=100))]
    pub nodes: Option<u16>,
    /// Where the data and the logs go
    #[arg(long, default_value = "ringkeep-dev")]
    pub dir: PathBuf,
    /// Node i listens on 127.0.0.1 at this port plus i [default: 7400]
    #[arg(long, value_parser = clap::value_parser!(u16).range(1..))]
    pub port: Option<u16>,
    #[command(flatten)]
    pub shape: Shape,
    #[command(flatten)]
    pub tuning: Tuning,
}

#[derive(Args)]
pub struct Serve {
    /// Where this node keeps its data; made if missing [required]
    #[arg(long, value_name = "DIR")]
    pub data_dir: Option<PathBuf>,
    /// Where to accept gRPC from clients and peers [required]
    #[arg(long, value_name = "HOST:PORT", value_parser = parse::listen)]
    pub listen: Option<String>,
    /// Where others reach this node [default: the --listen address]
    #[arg(long, value_name = "HOST:PORT", value_parser = parse::address)]
    pub advertise: Option<String>,
    /// This node's failure domain; a shard's replicas go to different zones
    #[arg(long, value_parser = parse::zone)]
    pub zone: Option<String>,
    /// This node's share of the shards, relative to the others, up to 1000 [default: 1]
    #[arg(long, value_parser = parse::weight)]
    pub weight: Option<u32>,
    /// Refuse a data directory of any other cluster
    #[arg(long, value_name = "ID", value_parser = parse::cluster_id)]
    pub cluster_id: Option<u64>,
    #[command(flatten)]
    pub tuning: Tuning,
    /// Stop when standard input closes, as it does however the parent process ends
    #[arg(long, hide = true)]
    pub exit_with_stdin: bool,
}
