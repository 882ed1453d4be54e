//! The command line's grammar and help. Scripts depend on every spelling here.

use std::ffi::OsString;
use std::path::PathBuf;
use std::time::Duration;

use clap::{Args, Parser, Subcommand};
use ringkeep_node::EngineKind;
use tracing::level_filters::LevelFilter;

use crate::parse::{self, Endpoints};

const AFTER_HELP: &str = "\
New here? Run `ringkeep dev`, then `ringkeep put greeting hello` in another terminal.

A setting such as --data-dir may also come from RINGKEEP_DATA_DIR, or from data_dir in the
--config file. A flag beats the environment, which beats the file.

Exit status: 0 done; 1 not found or condition failed; 2 wrong usage; 3 anything else.";

/// A sharded, replicated key-value store
#[derive(Parser)]
#[command(name = "ringkeep", version, after_help = AFTER_HELP)]
pub struct Cli {
    #[command(subcommand)]
    pub command: Command,
    #[command(flatten)]
    pub common: Common,
}

#[derive(Args)]
#[command(next_help_heading = "Common options")]
pub struct Common {
    /// Nodes to ask; any one member is enough [default: 127.0.0.1:7400]
    #[arg(long, global = true, value_name = "HOST:PORT,...", value_parser = parse::endpoints)]
    pub endpoints: Option<Endpoints>,
    /// The namespace of the keys [default: default]
    #[arg(long, short, global = true, value_name = "NAME", value_parser = parse::namespace)]
    pub namespace: Option<String>,
    /// How long a request may take, with its retries [default: 10s]
    #[arg(long, global = true, value_name = "DURATION", value_parser = parse::duration)]
    pub timeout: Option<Duration>,
    /// Print results, and errors, as JSON
    #[arg(long, global = true)]
    pub json: bool,
    /// A TOML file of settings
    #[arg(long, global = true, value_name = "FILE")]
    pub config: Option<PathBuf>,
}

#[derive(Subcommand)]
pub enum Command {
    /// Run a local cluster until Ctrl-C; it resumes from its directory
    Dev(Dev),
    /// Run one node
    Serve(Serve),
    /// Form and inspect a cluster
    #[command(subcommand)]
    Cluster(Cluster),
    #[command(flatten)]
    Key(KeyCommand),
    /// Write the records of a JSON Lines file, after checking all of them
    Import {
        /// Lines such as {"key": "k", "value": "v", "ttl_ms": 1000}; - is standard input
        file: PathBuf,
    },
    /// Save a namespace's records as JSON Lines
    Export {
        /// Replaced only once the export is complete; - is standard output
        file: PathBuf,
        /// Only the keys that start with this
        #[arg(long, default_value = "", hide_default_value = true)]
        prefix: OsString,
        #[command(flatten)]
        read: Read,
    },
    /// Measure puts and gets in a temporary namespace
    Bench(Bench),
    /// Print a shell's completion script
    Completions { shell: clap_complete::Shell },
}

#[derive(Subcommand)]
pub enum KeyCommand {
    /// Write a key
    Put(Put),
    /// Print a key's value
    Get(Get),
    /// Delete a key, or all keys with a prefix
    #[command(visible_alias = "delete")]
    Del(Del),
    /// Add to a counter, and print its new value
    Incr(Incr),
    /// Print, set or remove a key's time to live
    Ttl(Ttl),
    /// List keys in byte order, one a line
    Scan(Scan),
}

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

#[derive(Args)]
pub struct Key {
    /// The key; put -- before one that starts with a hyphen
    pub key: OsString,
    /// KEY is in base64, for bytes that a shell cannot pass
    #[arg(long)]
    pub key_base64: bool,
}

#[derive(Args)]
#[group(id = "condition", multiple = false)]
pub struct Condition {
    /// Only if the key has this version, as `get --json` shows it
    #[arg(long, value_name = "VERSION")]
    pub if_version: Option<u64>,
    /// Only if the key has this value
    #[arg(long, value_name = "VALUE", allow_negative_numbers = true)]
    pub if_value: Option<OsString>,
}

#[derive(Args)]
pub struct Read {
    /// Read from any replica: works without a quorum, but may be stale
    #[arg(long)]
    pub local: bool,
}

#[derive(Args)]
pub struct Put {
    #[command(flatten)]
    pub key: Key,
    /// The value
    #[arg(required_unless_present = "stdin", allow_negative_numbers = true)]
    pub value: Option<OsString>,
    /// Take the value, byte for byte, from standard input
    #[arg(long, conflicts_with = "value")]
    pub stdin: bool,
    /// Expire the key after this long, such as 30s or 12h
    #[arg(long, value_name = "DURATION", value_parser = parse::duration)]
    pub ttl: Option<Duration>,
    /// Keep the key's deadline, which a put otherwise removes
    #[arg(long, conflicts_with = "ttl")]
    pub keep_ttl: bool,
    /// Only if the key is absent
    #[arg(long, conflicts_with_all = ["condition", "if_present"])]
    pub if_absent: bool,
    /// Only if the key is present
    #[arg(long, conflicts_with = "condition")]
    pub if_present: bool,
    #[command(flatten)]
    pub condition: Condition,
    /// Print the value that the key had
    #[arg(long)]
    pub previous: bool,
}

#[derive(Args)]
pub struct Get {
    #[command(flatten)]
    pub key: Key,
    /// Print exactly the value's bytes, with no newline after them
    #[arg(long, conflicts_with = "json")]
    pub raw: bool,
    #[command(flatten)]
    pub read: Read,
}

#[derive(Args)]
pub struct Del {
    /// The key, or with --prefix the start of the keys
    #[arg(required_unless_present = "all")]
    pub key: Option<OsString>,
    /// KEY is in base64, for bytes that a shell cannot pass
    #[arg(long)]
    pub key_base64: bool,
    /// Delete every key that starts with KEY
    #[arg(long, conflicts_with_all = ["condition", "previous"])]
    pub prefix: bool,
    /// Delete every key in the namespace
    #[arg(long, conflicts_with_all = ["key", "prefix", "condition", "previous"])]
    pub all: bool,
    #[command(flatten)]
    pub condition: Condition,
    /// Print the value that the key had
    #[arg(long)]
    pub previous: bool,
}

#[derive(Args)]
pub struct Incr {
    #[command(flatten)]
    pub key: Key,
    /// What to add; may be negative. An absent key counts as 0
    #[arg(default_value = "1", allow_negative_numbers = true, value_parser = parse::delta)]
    pub by: i64,
    /// The key's time to live, if this creates it
    #[arg(long, value_name = "DURATION", value_parser = parse::duration)]
    pub ttl: Option<Duration>,
}

#[derive(Args)]
pub struct Ttl {
    #[command(flatten)]
    pub key: Key,
    /// Expire the key after this long, such as 30s or 12h
    #[arg(value_parser = parse::duration)]
    pub duration: Option<Duration>,
    /// Keep the key for good
    #[arg(long, conflicts_with = "duration")]
    pub remove: bool,
}

#[derive(Args)]
pub struct Scan {
    /// Only the keys that start with this
    #[arg(default_value = "", hide_default_value = true)]
    pub prefix: OsString,
    /// Print each value too, after a tab
    #[arg(long)]
    pub values: bool,
    /// Stop after this many keys
    #[arg(long, value_name = "COUNT", value_parser = clap::value_parser!(u64).range(1..))]
    pub limit: Option<u64>,
    #[command(flatten)]
    pub read: Read,
}

#[derive(Args, Clone, Copy)]
pub struct Bench {
    /// How many calls are in flight at once
    #[arg(long, value_name = "COUNT", default_value = "256")]
    #[arg(value_parser = clap::value_parser!(u32).range(1..=65_536))]
    pub concurrency: u32,
    /// How long to put, and then how long to get
    #[arg(long, default_value = "5s", value_parser = parse::duration)]
    pub duration: Duration,
    /// How many distinct keys to use
    #[arg(long, value_name = "COUNT", default_value = "10000")]
    #[arg(value_parser = clap::value_parser!(u64).range(1..))]
    pub keys: u64,
    /// The size of each value, such as 100 or 4KiB
    #[arg(long, value_name = "SIZE", default_value = "100", value_parser = parse::value_size)]
    pub value_size: usize,
}
