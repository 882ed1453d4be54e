//! The commands on locks.

use std::ffi::OsString;
use std::time::Duration;

use bytes::Bytes;
use clap::builder::{OsStringValueParser, TypedValueParser};
use clap::{Args, Subcommand};

use super::Caution;
use crate::parse;

#[derive(Args)]
pub struct Lock {
    /// The lock; it does not clash with a key of the same name
    #[arg(value_parser = OsStringValueParser::new().try_map(parse::lock_name))]
    pub name: Bytes,
    /// Give up after this long; 0 only tries [default: wait for ever]
    #[arg(long, value_name = "DURATION", value_parser = parse::wait)]
    pub wait: Option<Duration>,
    /// The same as --wait 0
    #[arg(long, conflicts_with = "wait")]
    pub no_wait: bool,
    /// How long others wait if this holder dies; it does not limit the hold
    #[arg(long, value_name = "DURATION", default_value = "10s", value_parser = parse::lease_ttl)]
    pub ttl: Duration,
    /// Stop COMMAND and give the lock up after holding it for this long
    #[arg(long, value_name = "DURATION", value_parser = parse::duration)]
    pub max_hold: Option<Duration>,
    /// Hold the lock together with others who say --shared
    #[arg(long, conflicts_with_all = ["semaphore", "permits"])]
    pub shared: bool,
    /// NAME is a semaphore with this many permits; all its users must agree
    #[arg(long, value_name = "SIZE", value_parser = parse::permits)]
    pub semaphore: Option<u32>,
    /// How many of the semaphore's permits to take [default: 1]
    #[arg(long, value_name = "COUNT", requires = "semaphore", value_parser = parse::permits)]
    pub permits: Option<u32>,
    /// The program and its arguments, which no shell reads
    #[arg(last = true, required = true)]
    pub command: Vec<OsString>,
}

#[derive(Subcommand)]
pub enum Locks {
    /// Show each lock's holders and how many wait for it; the default
    List {
        /// Only the locks whose names start with this
        #[arg(default_value = "", hide_default_value = true)]
        prefix: OsString,
    },
    /// Take a lock from its holders
    ///
    /// Their fenced writes are refused at once. The lock passes on when they let go, or at the
    /// latest after their TTL. Exits with status 1 if no one held it.
    Break {
        /// The lock
        #[arg(value_parser = OsStringValueParser::new().try_map(parse::lock_name))]
        name: Bytes,
        /// Only from the holder with this fencing token
        #[arg(long, value_parser = parse::token)]
        token: Option<u64>,
        #[command(flatten)]
        caution: Caution,
    },
}

#[derive(Args)]
pub struct Supervise {
    /// The process that COMMAND must not outlive, which started this one
    #[arg(long, value_name = "PID")]
    pub parent: u32,
    /// The time from SIGTERM to SIGKILL. Without it, this process becomes COMMAND
    #[arg(long, value_name = "DURATION", value_parser = parse::duration)]
    pub grace: Option<Duration>,
    #[arg(last = true, required = true)]
    pub command: Vec<OsString>,
}
