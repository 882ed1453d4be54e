//! `COMMAND`: what the table says of each command.

use ringkeep_commands::reply::Reply;
use ringkeep_commands::table::{Command, Keys};
use ringkeep_proto::v1::Level;

use crate::call::{Answer, Call, error, word};
use crate::context::ClientContext;
use crate::table;

pub fn command(_: &mut ClientContext, call: &Call) -> Answer {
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
