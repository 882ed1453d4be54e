//! `CONFIG`: Valkey's names for what holds here, and what to use in place of the others.

use futures_util::future::BoxFuture;
use ringkeep_commands::families::keyspace::DATABASES;
use ringkeep_commands::glob::Glob;
use ringkeep_commands::reply::{OK, Reply};
use ringkeep_proto::limits::MAX_VALUE_BYTES;

use super::slowlog;
use crate::call::{Answer, Call, error, quote, word};
use crate::context::ClientContext;
use crate::notifications::{self, SETTING};

/// By how a setting's name starts. The first that fits counts.
const INSTEAD: [(&[&str], &str); 9] = [
    (
        &["maxmemory"],
        "give a namespace a budget, with `ringkeep namespace set NAME --policy cache --max-bytes SIZE`",
    ),
    (
        &["save", "append", "aof-", "rdb", "dir", "dbfilename"],
        "every write is on a majority's disks before its reply; for a copy, use `ringkeep backup`",
    ),
    (
        &["requirepass", "master", "primary", "acl"],
        "start the nodes with --tls-dir, and use `ringkeep user set`",
    ),
    (&["tls-"], "start the nodes with --tls-dir"),
    (&["maxclients"], "start the node with --max-connections"),
    (
        &["repl", "slave", "min-replicas", "min-slaves", "cluster-"],
        "shards are replicated by themselves; see `ringkeep cluster --help`",
    ),
    (
        &["slowlog-", "latency-", "commandlog-"],
        "SLOWLOG keeps the last 128 commands of over 10 ms; the metrics and `ringkeep cluster top` have more",
    ),
    (&["loglevel", "logfile"], "start the node with --log-level"),
    (&["port", "bind"], "start the node with --resp-listen"),
];

fn refuse(name: &[u8]) -> Answer<()> {
    let name = quote(name).to_lowercase();
    let found =
        INSTEAD.iter().find(|(starts, _)| starts.iter().any(|start| name.starts_with(start)));
    let instead = found.map_or(
        "it has no such setting, and `ringkeep serve --help` lists those that it has",
        |f| f.1,
    );
    Err(error(format_args!(
        "CONFIG SET failed (possibly related to argument '{name}') - in Ringkeep, {instead}"
    )))
}

pub fn config(_: &mut ClientContext, call: Call) -> BoxFuture<'_, Answer> {
    Box::pin(async move {
        match (&word(&call.args[1])[..], &call.args[2..]) {
            (b"GET", patterns @ [_, ..]) => get(&call, patterns),
            (b"SET", pairs @ [.., value]) if pairs.len().is_multiple_of(2) => {
                let mut names = pairs.iter().step_by(2);
                let other = names.find(|name| !name.eq_ignore_ascii_case(SETTING.as_bytes()));
                other.map_or(Ok(()), |name| refuse(name))?;
                notifications::set(&call, value).await.map(|()| OK)
            }
            _ => Err(call.unknown_subcommand()),
        }
    })
}

fn get(call: &Call, patterns: &[bytes::Bytes]) -> Answer {
    let patterns =
        patterns.iter().map(|p| Glob::new(&p.to_ascii_lowercase())).collect::<Answer<Vec<_>>>()?;
    let shared = &call.origin.shared;
    let settings = [
        ("appendonly", "yes".into()),
        ("appendfsync", "always".into()),
        ("save", String::new()),
        ("databases", DATABASES.to_string()),
        ("maxclients", shared.host.occupancy().1.to_string()),
        (SETTING, shared.notifications.classes().to_string()),
        ("proto-max-bulk-len", MAX_VALUE_BYTES.to_string()),
        ("slowlog-log-slower-than", slowlog::SLOWER_THAN.as_micros().to_string()),
        ("slowlog-max-len", slowlog::MAX_ENTRIES.to_string()),
        ("timeout", "0".into()),
    ];
    let matching = settings
        .into_iter()
        .filter(|(name, _)| patterns.iter().any(|p| p.matches(name.as_bytes())));
    Ok(Reply::map(matching.map(|(name, value)| (name, value.into()))))
}
