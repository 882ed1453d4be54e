//! The commands on keys.

use std::ffi::OsString;
use std::time::Duration;

use bytes::Bytes;
use clap::builder::{OsStringValueParser, TypedValueParser};
use clap::{Args, Subcommand};

use super::Caution;
use crate::parse;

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
pub struct Fencing {
    /// Only while lock NAME is held with TOKEN
    #[arg(long, value_name = "NAME=TOKEN")]
    #[arg(value_parser = OsStringValueParser::new().try_map(parse::fence))]
    pub fence: Option<(Bytes, u64)>,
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
    #[command(flatten)]
    pub fencing: Fencing,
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
    #[arg(long, conflicts_with_all = ["condition", "previous", "fence"])]
    pub prefix: bool,
    /// Delete every key in the namespace
    #[arg(long, conflicts_with_all = ["key", "prefix", "condition", "previous", "fence"])]
    pub all: bool,
    #[command(flatten)]
    pub condition: Condition,
    /// Print the value that the key had
    #[arg(long)]
    pub previous: bool,
    #[command(flatten)]
    pub fencing: Fencing,
    #[command(flatten)]
    pub caution: Caution,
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
    #[command(flatten)]
    pub fencing: Fencing,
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
    #[command(flatten)]
    pub fencing: Fencing,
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

#[derive(Args)]
pub struct Watch {
    /// Only the keys that start with this
    #[arg(default_value = "", hide_default_value = true)]
    pub prefix: OsString,
    /// PREFIX is one whole key
    #[arg(long, requires = "prefix")]
    pub key: bool,
    /// PREFIX is in base64, for bytes that a shell cannot pass
    #[arg(long)]
    pub key_base64: bool,
    /// First print a put for each key that is there, and go on from exactly that state
    #[arg(long)]
    pub list: bool,
    /// Go on after the line of `watch --json` that had this cursor
    #[arg(long, conflicts_with = "list", value_parser = parse::cursor)]
    pub cursor: Option<Bytes>,
    /// Stop after this many changes, not counting the list
    #[arg(long, value_name = "COUNT", value_parser = clap::value_parser!(u64).range(1..))]
    pub limit: Option<u64>,
}
