//! Every command of the port: those that run on a draft, from `ringkeep_commands`, and the port's own.
//! It drives dispatch, rights, `COMMAND` and the manual's list.

mod rows;

use std::borrow::Cow;
use std::sync::{Arc, LazyLock};

use bytes::Bytes;
use foldhash::HashMap;
use futures_util::future::BoxFuture;
use ringkeep_commands::draft::Namespace;
use ringkeep_commands::table::{self, Command, Named};

use crate::call::{Answer, Call, Origin, error, quote};
use crate::connection::Wait;
use crate::context::ClientContext;

type OnSession = fn(&mut ClientContext, &Call) -> Answer;
type OnSessionLater = fn(&mut ClientContext, Call) -> BoxFuture<'_, Answer>;
pub type Waiting = fn(&ClientContext, Call, Wait) -> BoxFuture<'static, Answer>;
type OnCall = fn(Call) -> BoxFuture<'static, Answer>;
pub type Selects = fn(&[u8], &Namespace) -> Answer<Namespace>;

#[derive(Clone, Copy)]
pub struct Row {
    /// Its place in the table.
    pub number: usize,
    pub family: &'static str,
    pub command: Command,
    /// Outside `MULTI` and scripts.
    pub run: Run,
    pub in_multi: InMulti,
    /// How it runs in `RK.BATCH`, if it may.
    pub in_batch: Option<OnCall>,
    /// It reads or writes what shards store, so it can stall, and must keep its place among writes.
    pub needs_shards: bool,
    /// A lock depends on it, so it ends any wait that is ahead of it on its connection.
    pub ends_waits: bool,
    pub needs_login: bool,
    /// A RESP2 connection that has subscribed may still send it.
    pub is_for_listeners: bool,
    /// It changes the connection's namespace to the one that this finds, given its database 0.
    pub selects: Option<Selects>,
    /// Its arguments may hold a password.
    pub has_secrets: bool,
}

impl Row {
    /// The arguments as others may see them.
    pub fn without_secrets<'a>(&self, args: &'a [Bytes]) -> Cow<'a, [Bytes]> {
        match self.has_secrets && args.len() > 1 {
            true => vec![args[0].clone(), "(redacted)".into()].into(),
            false => args.into(),
        }
    }
}

#[derive(Clone, Copy)]
pub enum Run {
    Draft,
    Now(OnSession),
    Later(OnSessionLater),
    /// It may wait for other clients.
    Waiting(Waiting),
    /// A wait may depend on it, so it runs ahead of its turn if only waits are before it.
    Passing(OnCall),
}

/// What becomes of a command after `MULTI`.
#[derive(Clone, Copy, PartialEq)]
pub enum InMulti {
    /// It is part of the transaction.
    Within,
    /// It runs once that has committed.
    After,
    /// It runs at once.
    Control,
    /// It is refused.
    Solo,
}

/// By family, and then by name.
pub fn all() -> &'static [Row] {
    static ALL: LazyLock<Vec<Row>> = LazyLock::new(rows::all);
    &ALL
}

pub fn find(name: &[u8]) -> Option<&'static Row> {
    static BY_NAME: LazyLock<HashMap<&[u8], &Row>> = LazyLock::new(|| {
        let rows = all().iter();
        #[cfg(test)]
        let rows = rows.chain(crate::tests::faulty_rows());
        rows.map(|row| (row.command.name.as_bytes(), row)).collect()
    });
    table::look_up(&BY_NAME, name).copied()
}

/// Every request passes this, and gets no further without its right.
pub fn call(args: Vec<Bytes>, origin: Arc<Origin>) -> Answer<Call> {
    let row = find(&args[0]).ok_or_else(|| {
        error(format_args!(
            "unknown command '{}'; COMMAND LIST names those that Ringkeep has",
            quote(&args[0])
        ))
    })?;
    let (mut command, namespace) = (&row.command, origin.namespace.clone());
    let permit = || if row.needs_login { origin.permit(command.level, &namespace) } else { Ok(()) };
    let checked = command.check(&args).and_then(|()| permit());
    checked.inspect_err(|_| origin.shared.stats.count_rejected(row))?;
    let script = match command.run {
        table::Run::Script(Named::Sha1) => origin.shared.scripts.get(&args[1]),
        table::Run::Script(Named::Source) => {
            origin.shared.scripts.insert(&args[1]);
            Some(args[1].clone())
        }
        table::Run::Script(Named::Function) => {
            let found = origin.shared.functions.find(&args[1], command);
            found.map(|(code, own)| {
                command = own;
                code
            })
        }
        table::Run::Draft(_) | table::Run::Port => None,
    };
    let (connection, classes) = (Some(origin.clone() as _), origin.shared.notifications.classes());
    let bare =
        ringkeep_commands::call::Call { command, args, namespace, script, connection, classes };
    Ok(Call { row, bare, origin, patience: None })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_manual_lists_every_command() {
        let line = |rows: &[Row]| {
            let names = rows.iter().map(|row| format!("`{}`", row.command.name.to_uppercase()));
            format!("| {} | {} |\n", rows[0].family, Vec::from_iter(names).join(" "))
        };
        let lines = all().chunk_by(|a, b| a.family == b.family).map(line);
        let table = format!("| Family | Commands |\n|---|---|\n{}\n", String::from_iter(lines));
        let manual = std::fs::read_to_string("../../docs/redis.md").unwrap();
        assert!(manual.contains(&table), "docs/redis.md should have:\n{table}");
        for row in all() {
            assert!(
                find(row.command.name.as_bytes()).is_some_and(|found| std::ptr::eq(found, row))
            );
        }
    }
}
