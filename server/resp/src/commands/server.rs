//! What the node says of itself.

use std::time::Duration;

use futures_util::future::BoxFuture;
use ringkeep_proto::limits::MAX_VALUE_BYTES;
use ringkeep_proto::namespace_or_default;
use ringkeep_proto::v1::Level;

use super::cluster::long_id;
use crate::call::{Answer, Call, error, word};
use crate::session::Session;
use crate::table;
use ringkeep_commands::families::keyspace::{DATABASES, namespace_of};
use ringkeep_commands::families::others::versions;
use ringkeep_commands::glob::Glob;
use ringkeep_commands::reply::Reply;
use ringkeep_commands::table::{Command, Keys};

/// Clients ask for `INFO` as they connect, so it does without the counts rather than wait for a shard.
const COUNT_TIMEOUT: Duration = Duration::from_millis(300);

pub fn info(_: &mut Session, call: Call) -> BoxFuture<'_, Answer> {
    Box::pin(async move {
        let asked: Vec<_> = call.args[1..].iter().map(|section| word(section)).collect();
        let is_asked = |section: &str| {
            let names =
                [&word(section.as_bytes())[..], b"ALL", b"DEFAULT", b"EVERYTHING"].map(Vec::from);
            asked.is_empty() || asked.iter().any(|name| names.contains(name))
        };
        let shared = &call.origin.shared;
        let (clients, max_clients) = shared.host.occupancy();
        let server = format!(
            "{}run_id:{}\nuptime_in_seconds:{}\n",
            versions(),
            long_id(shared.host.node_id()),
            shared.started_at.elapsed().as_secs(),
        );
        let sections = [
            ("Server", server),
            ("Clients", format!("connected_clients:{clients}\nmaxclients:{max_clients}\n")),
            ("Persistence", "loading:0\n".into()),
            ("Replication", "role:master\nconnected_slaves:0\n".into()),
            ("Cluster", "cluster_enabled:0\n".into()),
            (
                "Keyspace",
                if is_asked("Keyspace") {
                    keyspace(&call).await.unwrap_or_default()
                } else {
                    String::new()
                },
            ),
        ];
        let shown = sections
            .iter()
            .filter(|(name, _)| is_asked(name))
            .map(|(name, lines)| format!("# {name}\n{lines}"));
        Ok(Reply::Text(shown.collect::<Vec<_>>().join("\n").replace('\n', "\r\n")))
    })
}

async fn keyspace(call: &Call) -> Answer<String> {
    let all =
        call.client()?.with_timeout(COUNT_TIMEOUT).forward_list_namespaces().await?.namespaces;
    let line = |number| {
        let namespace = Some(namespace_of(number))
            .filter(|name| call.origin.permit(Level::Read, name).is_ok())?;
        let own =
            all.iter().find(|own| own.name == namespace_or_default(&namespace) && own.keys > 0)?;
        Some(format!("db{number}:keys={}\n", own.keys))
    };
    Ok((0..DATABASES).filter_map(line).collect())
}

pub fn config(_: &mut Session, call: &Call) -> Answer {
    let (b"GET", patterns @ [_, ..]) = (&word(&call.args[1])[..], &call.args[2..]) else {
        return Err(call.unknown_subcommand());
    };
    let patterns =
        patterns.iter().map(|p| Glob::new(&p.to_ascii_lowercase())).collect::<Answer<Vec<_>>>()?;
    let settings = [
        ("appendonly", "yes".into()),
        ("appendfsync", "always".into()),
        ("save", String::new()),
        ("databases", DATABASES.to_string()),
        ("maxclients", call.origin.shared.host.occupancy().1.to_string()),
        ("notify-keyspace-events", String::new()),
        ("proto-max-bulk-len", MAX_VALUE_BYTES.to_string()),
        ("timeout", "0".into()),
    ];
    let matching = settings
        .into_iter()
        .filter(|(name, _)| patterns.iter().any(|p| p.matches(name.as_bytes())));
    Ok(Reply::map(matching.map(|(name, value)| (name, value.into()))))
}

pub fn command(_: &mut Session, call: &Call) -> Answer {
    let (subcommand, names) =
        (call.args.get(1).map(|name| word(name)), call.args.get(2..).unwrap_or_default());
    let named: Vec<_> = match names {
        [] => table::all().iter().map(|row| Some(&row.command)).collect(),
        names => names.iter().map(|name| table::find(name).map(|row| &row.command)).collect(),
    };
    Ok(match (subcommand.as_deref(), names) {
        (None | Some(b"INFO"), _) => {
            Reply::bulks(named.into_iter().map(|command| command.map(describe)))
        }
        (Some(b"COUNT"), []) => named.len().into(),
        (Some(b"LIST"), []) => {
            Reply::bulks(named.into_iter().flatten().map(|command| command.name))
        }
        (Some(b"DOCS"), _) => {
            Reply::map(named.into_iter().flatten().map(|command| (command.name, document(command))))
        }
        (Some(b"GETKEYS"), [_, ..]) => {
            let command = named[0].ok_or_else(|| error("Invalid command specified"))?;
            if !command.takes(names.len()) {
                return Err(error("Invalid number of arguments specified for command"));
            }
            let keys: Vec<_> = command.keys(names).map(|at| names[at].clone()).collect();
            if keys.is_empty() && matches!(command.keys, Keys::None) {
                return Err(error("The command has no key arguments"));
            }
            Reply::bulks(keys)
        }
        _ => return Err(call.unknown_subcommand()),
    })
}

fn describe(command: &Command) -> Reply {
    let (flag, category) = match command.level {
        Level::None => (None, "@connection"),
        Level::Read => (Some("readonly"), "@read"),
        Level::Write | Level::Admin => (Some("write"), "@write"),
    };
    let (first, last, step, movable) = match command.keys {
        Keys::None => (0, 0, 0, None),
        Keys::Range { first, last, step } => (first as i64, last, step as i64, None),
        Keys::Counted { .. } | Keys::Streams => (0, 0, 0, Some("movablekeys")),
        Keys::TargetAndCounted => (1, 1, 1, Some("movablekeys")),
    };
    let words = |all: &[Option<&'static str>]| {
        Reply::Set(all.iter().flatten().map(|word| Reply::status(word)).collect())
    };
    let mut fields =
        vec![command.name.into(), i64::from(command.arity).into(), words(&[flag, movable])];
    fields.extend([first, last, step].map(Reply::Integer));
    fields.extend([words(&[Some(category)]), words(&[]), words(&[]), words(&[])]);
    Reply::Array(fields)
}

/// What an interactive client shows as one types.
fn document(command: &Command) -> Reply {
    let family = table::find(command.name.as_bytes()).map_or("", |row| row.family);
    let syntax = Reply::map([("name", command.syntax.into()), ("type", "string".into())]);
    Reply::map([
        ("summary", format!("{family}. See docs/redis.md.").into()),
        ("since", "1.0.0".into()),
        ("group", family.to_lowercase().into()),
        ("arguments", Reply::bulks((!command.syntax.is_empty()).then_some(syntax))),
    ])
}
