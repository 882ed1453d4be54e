//! The commands that run nodes and clusters.

use std::path::PathBuf;
use std::time::Duration;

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
    /// Show the hot keys and the latest slow operations
    Top,
    #[command(flatten)]
    Change(Change),
    /// Wait until the cluster is healthy and no replica is moving
    ///
    /// It waits without end, unless --timeout is given.
    Wait,
    /// When a majority is lost for good: save what survives, to restore into a new cluster
    ///
    /// Start every node that still has its data first, or give their directories in --from-dir.
    /// It takes each shard from the replica whose log goes furthest, says what may be
    /// missing, and changes nothing on the nodes. It fails if it finds no replica of some shard.
    Recover(Recover),
    /// Compare every shard's replicas by hash, while the cluster serves
    ///
    /// Exits with status 1 if replicas differ, and 3 if some could not be compared. --timeout
    /// is how long one shard may take, and defaults to 5m.
    Verify,
}

#[derive(Args)]
pub struct Recover {
    /// The backup to write
    pub file: PathBuf,
    /// Read the data directories of stopped nodes, and ask no running one
    #[arg(long, value_name = "DIR")]
    pub from_dir: Vec<PathBuf>,
    #[command(flatten)]
    pub encryption: Encryption,
    /// Give up the shards of which no replica is found, and save the others
    #[arg(long)]
    pub partial: bool,
    #[command(flatten)]
    pub caution: Caution,
}

#[derive(Args)]
pub struct Encryption {
    /// Backups are encrypted with the key in this file: one line of 32 random characters or more
    #[arg(long, value_name = "FILE")]
    pub backup_key_file: Option<PathBuf>,
}

#[derive(Args)]
#[command(next_help_heading = "Scheduled backups")]
pub struct Backups {
    /// Take backups into this directory, or s3://BUCKET/FOLDER; give all nodes the same
    #[arg(long, value_name = "FOLDER")]
    pub backup_to: Option<PathBuf>,
    /// How often [default: 6h]
    #[arg(long, value_name = "DURATION", value_parser = parse::backup_every)]
    pub backup_every: Option<Duration>,
    /// How many to keep [default: 28]
    #[arg(long, value_name = "COUNT", value_parser = parse::backup_keep)]
    pub backup_keep: Option<u32>,
    #[command(flatten)]
    pub encryption: Encryption,
}

#[derive(Subcommand)]
pub enum Change {
    /// Add running nodes, and return once their share of the data has moved; safe to repeat
    ///
    /// A node at the address of a dead member replaces that member.
    Add {
        /// Nodes that were started with empty data directories
        #[arg(required = true, value_name = "ADDR", value_delimiter = ',', value_parser = parse::address)]
        addresses: Vec<String>,
        #[command(flatten)]
        options: ChangeOptions,
    },
    /// Remove nodes, running or dead, and return once their data has moved; safe to repeat
    Remove {
        /// Each one's address or id
        #[arg(required = true, value_name = "ADDR", value_delimiter = ',', value_parser = parse::node)]
        nodes: Vec<String>,
        #[command(flatten)]
        options: ChangeOptions,
    },
    /// Change weights, the number of replicas, or when a dead node is rebuilt
    Set {
        #[command(flatten)]
        settings: ClusterSettings,
        #[command(flatten)]
        options: ChangeOptions,
    },
}

#[derive(Args)]
#[group(required = true, multiple = true)]
pub struct ClusterSettings {
    /// A node's share of the replicas, from 1 to 1000
    #[arg(long, value_name = "ADDR=WEIGHT", value_delimiter = ',', value_parser = parse::node_weight)]
    pub weight: Vec<(String, u32)>,
    /// Copies of each shard: 1, 3 or 5
    #[arg(long, value_name = "COUNT", value_parser = parse::replicas)]
    pub replicas: Option<u32>,
    /// How long a node may be down before its replicas are rebuilt elsewhere, or never; 10m at first
    #[arg(long, value_name = "DURATION", value_parser = parse::rebuild_after)]
    pub rebuild_after: Option<Duration>,
}

#[derive(Args, Clone, Copy)]
pub struct ChangeOptions {
    #[command(flatten)]
    pub caution: Caution,
    /// Return once the change is committed; otherwise it waits, for --timeout if that is given
    #[arg(long)]
    pub no_wait: bool,
}

#[derive(Args, Clone, Copy)]
pub struct Caution {
    /// Show the plan, and change nothing
    #[arg(long)]
    pub dry_run: bool,
    /// Do not ask for confirmation, which is asked for only on a terminal
    #[arg(long, short)]
    pub yes: bool,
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
    /// Node i listens on 127.0.0.1 at this port plus i, for Redis clients at 100 more, and for HTTP
    /// at 200 more [default: 7400]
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
    /// All first nodes, this one too. If all are empty they form a cluster; otherwise this node
    /// looks for its cluster among them
    #[arg(long, value_name = "HOST:PORT,...", value_parser = parse::endpoints)]
    pub peers: Option<parse::Endpoints>,
    #[command(flatten)]
    pub shape: Shape,
    /// On damage, set the files aside and rejoin as a new member, if the cluster can spare this
    /// one [default: true]
    #[arg(long, value_name = "BOOL", num_args = 0..=1, require_equals = true)]
    #[arg(default_missing_value = "true", value_parser = parse::boolean)]
    pub self_repair: Option<bool>,
    /// Look for damage in the background [default: true]
    #[arg(long, value_name = "BOOL", num_args = 0..=1, require_equals = true)]
    #[arg(default_missing_value = "true", value_parser = parse::boolean)]
    pub scrub: Option<bool>,
    /// How many cores to arrange the threads for [default: all that the process may use]
    #[arg(long, value_name = "COUNT", value_parser = parse::cores)]
    pub cores: Option<u32>,
    /// Where to accept Redis clients
    #[arg(long, value_name = "HOST:PORT", value_parser = parse::listen)]
    pub resp_listen: Option<String>,
    /// Where Redis cluster clients reach that port [default: where it listens]
    #[arg(long, value_name = "HOST:PORT", value_parser = parse::address)]
    pub resp_advertise: Option<String>,
    /// A second port on that host, without which cluster clients send this node little [default: any, on loopback]
    #[arg(long, value_name = "PORT", value_parser = parse::port)]
    pub resp_cluster_port: Option<u16>,
    /// Where to serve the dashboard, metrics and health checks
    #[arg(long, value_name = "HOST:PORT", value_parser = parse::listen)]
    pub http_listen: Option<String>,
    /// Listen beyond loopback without --tls-dir, open to anyone who can reach the node
    #[arg(long, value_name = "BOOL", num_args = 0..=1, require_equals = true)]
    #[arg(default_missing_value = "true", value_parser = parse::boolean)]
    pub insecure: Option<bool>,
    /// The most connections from clients, on all ports together [default: 10000]
    #[arg(long, value_name = "COUNT", value_parser = parse::connections)]
    pub max_connections: Option<u32>,
    /// The most to take in each second of replicas that move here [default: 64MiB]
    #[arg(long, value_name = "SIZE", value_parser = parse::move_rate)]
    pub move_rate: Option<u64>,
    /// A call that takes this long is logged, and shown by `cluster top` [default: 250ms]
    #[arg(long, value_name = "DURATION", value_parser = parse::duration)]
    pub slow_after: Option<Duration>,
    /// text, or json for one object a line [default: text]
    #[arg(long, value_name = "FORMAT", value_parser = parse::log_format)]
    pub log_format: Option<parse::LogFormat>,
    /// This node's failure domain; a shard's replicas go to different zones
    #[arg(long, value_parser = parse::zone)]
    pub zone: Option<String>,
    /// This node's share of the shards, relative to the others, up to 1000 [default: 1]
    #[arg(long, value_parser = parse::weight)]
    pub weight: Option<u32>,
    /// Keep the cluster's feature level from rising above this, so that an upgrade can be undone
    #[arg(long, value_name = "LEVEL", value_parser = parse::feature_level)]
    pub feature_level: Option<u32>,
    /// Refuse a data directory of any other cluster
    #[arg(long, value_name = "ID", value_parser = parse::cluster_id)]
    pub cluster_id: Option<u64>,
    #[command(flatten)]
    pub tuning: Tuning,
    /// Stop when standard input closes, as it does however the parent process ends
    #[arg(long, hide = true)]
    pub exit_with_stdin: bool,
    #[command(flatten)]
    pub backups: Backups,
}
