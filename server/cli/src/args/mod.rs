//! The command line's grammar and help. Scripts depend on every spelling here.

mod integrations;
mod keys;
mod locks;
mod namespaces;
mod nodes;
mod security;

use std::path::PathBuf;
use std::time::Duration;

use clap::{Args, Parser, Subcommand};

pub use self::integrations::*;
pub use self::keys::*;
pub use self::locks::*;
pub use self::namespaces::*;
pub use self::nodes::*;
pub use self::security::*;
use crate::parse::{self, Endpoints};

const AFTER_HELP: &str = "\
New here? Run `ringkeep dev`, then `ringkeep put greeting hello` in another terminal.

A setting such as --data-dir may also come from RINGKEEP_DATA_DIR, or from data_dir in the
--config file. A flag beats the environment, which beats the file.

Exit status: 0 done; 1 not found, condition failed or lock not obtained; 2 wrong usage;
3 anything else.";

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
    /// The namespace of the keys and locks [default: default]
    #[arg(long, short, global = true, value_name = "NAME", value_parser = parse::namespace)]
    pub namespace: Option<String>,
    /// How long a request may take, with its retries [default: 10s]
    #[arg(long, global = true, value_name = "DURATION", value_parser = parse::duration)]
    pub timeout: Option<Duration>,
    /// Use TLS, with this directory from `ringkeep certs`; a node then also checks its callers
    #[arg(long, global = true, value_name = "DIR")]
    pub tls_dir: Option<PathBuf>,
    /// Act as this user, with the password in --password-file or RINGKEEP_PASSWORD
    #[arg(long, global = true, value_name = "NAME")]
    pub user: Option<String>,
    /// A file that holds the user's password
    #[arg(long, global = true, value_name = "FILE")]
    pub password_file: Option<PathBuf>,
    /// Connect only to the endpoints, when the nodes' own addresses cannot be reached
    #[arg(long, global = true, value_name = "BOOL", num_args = 0..=1, require_equals = true)]
    #[arg(default_missing_value = "true", value_parser = parse::boolean)]
    pub via_proxy: Option<bool>,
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
    Serve(Box<Serve>),
    /// Form, inspect, change and mend a cluster
    #[command(subcommand)]
    Cluster(Cluster),
    #[command(flatten)]
    Key(KeyCommand),
    /// Print each change of the keys with a prefix, until Ctrl-C
    Watch(Watch),
    /// Run a command while holding a lock, as flock(1) does on one machine
    ///
    /// COMMAND finds its fencing token in RINGKEEP_FENCING_TOKEN. If the lock is lost, COMMAND
    /// and the processes that it started are stopped.
    ///
    /// Exits with COMMAND's status; with 1 if the lock was not obtained, and 3 if it was lost.
    Lock(Lock),
    /// List the locks that are held, or break one
    Locks {
        #[command(subcommand)]
        command: Option<Locks>,
    },
    /// List namespaces, give one a budget, or empty it
    #[command(subcommand)]
    Namespace(Namespaces),
    /// A part of `lock`, which starts it
    #[command(hide = true)]
    Supervise(Supervise),
    /// Invalidate the cache whenever MySQL, MariaDB or PostgreSQL changes, until Ctrl-C
    ///
    /// Run several copies: one leads, and the others stand by.
    Follow(Follow),
    /// Write the records of a JSON Lines file, or copy a live Redis or Valkey; safe to repeat
    Import(Import),
    /// Save a namespace's records as JSON Lines, or copy them into a Redis or Valkey
    Export(Export),
    /// Save the whole cluster, while it serves
    ///
    /// It keeps keys with their deadlines, Bloom filters, namespace settings and users. It leaves
    /// out locks, ephemeral keys and what caches have loaded.
    Backup {
        /// A file, s3://BUCKET/NAME, or - for standard output; replaced only once it is complete
        file: PathBuf,
        #[command(flatten)]
        encryption: Encryption,
        /// Only check that FILE is an intact backup; needs no cluster
        #[arg(long)]
        check: bool,
    },
    /// Load a backup into an empty cluster of any shape; safe to repeat if interrupted
    ///
    /// With --namespace, it loads only that one, into a cluster that may be in use.
    Restore {
        /// A file, s3://BUCKET/NAME or -; it is checked in full before anything is written
        file: PathBuf,
        /// Give the one namespace this name
        #[arg(long = "as", value_name = "OTHER", value_parser = parse::namespace)]
        new_name: Option<String>,
        #[command(flatten)]
        encryption: Encryption,
        #[command(flatten)]
        caution: Caution,
    },
    /// Make the certificates for TLS, or renew them
    Certs(Certs),
    /// List users, give them rights, or delete one
    #[command(subcommand)]
    User(Users),
    /// Measure puts and gets in a temporary namespace
    Bench(Bench),
    /// Print a shell's completion script
    Completions { shell: clap_complete::Shell },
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
