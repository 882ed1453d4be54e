//! Commands that read or write other systems.

use std::ffi::OsString;
use std::path::PathBuf;

use clap::Args;
use tracing::level_filters::LevelFilter;

use super::{Caution, Read};
use crate::parse;

#[derive(Args)]
pub struct Follow {
    /// Names the database, and what each table's changes invalidate; see docs/following.md
    #[arg(value_name = "RULES.toml")]
    pub rules: PathBuf,
    /// Only test the rules, and the database's settings and rights; exits 1 if it finds a problem
    #[arg(long)]
    pub check: bool,
    /// off, error, warn, info, debug or trace [default: info]
    #[arg(long, value_name = "LEVEL", value_parser = parse::log_level)]
    pub log_level: Option<LevelFilter>,
    /// text or json [default: text]
    #[arg(long, value_name = "FORMAT", value_parser = parse::log_format)]
    pub log_format: Option<parse::LogFormat>,
}

#[derive(Args)]
pub struct Import {
    /// A file of lines such as {"key": "k", "value": "v", "ttl_ms": 1000}, or - for standard input;
    /// or redis://[USER:PASSWORD@]HOST:PORT/DB, with rediss:// for TLS
    #[arg(value_name = "FILE|URL")]
    pub source: PathBuf,
    #[command(flatten)]
    pub caution: Caution,
    /// Keep the namespace equal to Redis while that is written to; Ctrl-C drains the last changes
    #[arg(long, conflicts_with = "dry_run")]
    pub follow: bool,
    /// Compare both sides key by key, and exit 1 on a difference; alone, it copies nothing
    #[arg(long, conflicts_with = "dry_run")]
    pub verify: bool,
    #[command(flatten)]
    pub redis: RedisAccess,
}

#[derive(Args)]
pub struct Export {
    /// A file, which is replaced only once the export is complete, or - for standard output; or
    /// redis://[USER:PASSWORD@]HOST:PORT/DB, with rediss:// for TLS
    #[arg(value_name = "FILE|URL")]
    pub file: PathBuf,
    /// Only the keys that start with this
    #[arg(long, default_value = "", hide_default_value = true)]
    pub prefix: OsString,
    #[command(flatten)]
    pub read: Read,
    #[command(flatten)]
    pub caution: Caution,
    #[command(flatten)]
    pub redis: RedisAccess,
}

#[derive(Args)]
pub struct RedisAccess {
    /// A file that holds the password of the URL
    #[arg(long, value_name = "FILE")]
    pub redis_password_file: Option<PathBuf>,
    /// The authority of a rediss:// server's certificate [default: this system's]
    #[arg(long, value_name = "FILE")]
    pub redis_ca: Option<PathBuf>,
}
