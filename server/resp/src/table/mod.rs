//! The one table of commands. It drives dispatch, rights, `COMMAND` and the manual's list.

mod rows;

use std::iter::StepBy;
use std::ops::Range;
use std::sync::{Arc, LazyLock};

use bytes::Bytes;
use foldhash::HashMap;
use futures_util::future::BoxFuture;
use ringkeep_proto::v1::Level;

use crate::call::{Answer, Call, Origin, error, integer, quote, wrong_arity};
use crate::connection::Wait;
use crate::draft::Draft;
use crate::session::Session;

const MAX_NAME_BYTES: usize = 16;

type OnDraft = fn(&mut Draft, &Call) -> Answer;
type OnSession = fn(&mut Session, &Call) -> Answer;
type OnSessionLater = fn(&mut Session, Call) -> BoxFuture<'_, Answer>;
pub type Waiting = fn(&Session, Call, Wait) -> BoxFuture<'static, Answer>;
type Passing = fn(Call) -> BoxFuture<'static, Answer>;

pub struct Command {
    pub name: &'static str,
    pub arity: i32,
    /// The right that it needs in the connection's namespace.
    pub level: Level,
    pub keys: Keys,
    pub run: Run,
    pub syntax: &'static str,
    pub place: Place,
    /// It can take long even on little input, so it runs on a thread of its own.
    pub is_slow: bool,
    /// It reads or writes what shards store, so it can stall, and must keep its place among writes.
    pub needs_shards: bool,
    /// A lock depends on it, so it ends any wait that is ahead of it on its connection.
    pub ends_waits: bool,
}

#[derive(Clone, Copy)]
pub enum Keys {
    None,
    /// From the first argument on. -1 stands for the last.
    Range {
        last: i64,
        step: usize,
    },
    /// They follow their count, which is this argument.
    Counted {
        at: usize,
        step: usize,
    },
}

/// Of two functions, the second is for `MULTI` and scripts.
#[derive(Clone, Copy)]
pub enum Run {
    Draft(OnDraft),
    Now(OnSession),
    Later(OnSessionLater),
    NowOrDraft(OnSession, OnDraft),
    LaterOrDraft(OnSessionLater, OnDraft),
    /// It may wait for other clients.
    Waiting(Waiting),
    /// A wait may depend on it, so it runs ahead of its turn if only waits are before it.
    Passing(Passing),
}

/// What becomes of a command after `MULTI`.
#[derive(Clone, Copy, PartialEq)]
pub enum Place {
    /// It is part of the transaction.
    Within,
    /// It runs once that has committed.
    After,
    /// It runs at once.
    Control,
    /// It is refused.
    Solo,
}

/// Each with its family.
pub fn all() -> impl Iterator<Item = (&'static str, &'static Command)> {
    rows::FAMILIES
        .iter()
        .flat_map(|&(family, commands)| commands.iter().map(move |command| (family, command)))
}

pub fn find(name: &[u8]) -> Option<&'static Command> {
    static BY_NAME: LazyLock<HashMap<&[u8], &Command>> =
        LazyLock::new(|| all().map(|(_, command)| (command.name.as_bytes(), command)).collect());
    let mut buffer = [0; MAX_NAME_BYTES];
    let lowered = buffer.get_mut(..name.len())?;
    lowered.copy_from_slice(name);
    lowered.make_ascii_lowercase();
    let found = BY_NAME.get(&*lowered).copied();
    #[cfg(test)]
    let found = found.or_else(|| crate::tests::faulty_command(lowered));
    found
}

/// Every command passes this, those in scripts too, and gets no further without its right.
pub fn call(args: Vec<Bytes>, origin: Arc<Origin>) -> Answer<Call> {
    let command = find(&args[0]).ok_or_else(|| {
        error(format_args!(
            "unknown command '{}'; COMMAND LIST names those that Ringkeep has",
            quote(&args[0])
        ))
    })?;
    if !command.takes(args.len()) {
        return Err(wrong_arity(command.name));
    }
    if !matches!(command.name, "auth" | "hello" | "quit" | "reset") {
        origin.permit(command.level, &origin.namespace)?;
    }
    Ok(Call { command, args, origin, patience: None })
}

impl Command {
    pub fn takes(&self, count: usize) -> bool {
        let least = self.arity.unsigned_abs() as usize;
        count == least || (self.arity < 0 && count > least)
    }

    /// Where the keys are among arguments that it takes.
    pub fn keys(&self, args: &[Bytes]) -> StepBy<Range<usize>> {
        match self.keys {
            Keys::None => (0..0).step_by(1),
            Keys::Range { last, step } => {
                (1..usize::try_from(last).map_or(args.len(), |last| last + 1)).step_by(step)
            }
            Keys::Counted { at, step } => {
                let count = integer(&args[at]).unwrap_or(0).clamp(0, args.len() as i64) as usize;
                (at + 1..args.len().min(at + 1 + count * step)).step_by(step)
            }
        }
    }

    pub fn on_draft(&self) -> Option<OnDraft> {
        match self.run {
            Run::Draft(run) | Run::NowOrDraft(_, run) | Run::LaterOrDraft(_, run) => Some(run),
            Run::Now(_) | Run::Later(_) | Run::Waiting(_) | Run::Passing(_) => None,
        }
    }

    /// A wrong guess costs only speed.
    pub fn reads_to_write(&self, args: &[Bytes]) -> bool {
        match (self.name, args) {
            ("set", [_, _, _]) | ("setex" | "psetex" | "mset", _) => false,
            ("set", [_, _, _, option, _]) => {
                !matches!(option.first(), Some(b'E' | b'e' | b'P' | b'p'))
            }
            _ => self.level == Level::Write,
        }
    }

    pub fn is_for_listeners(&self) -> bool {
        self.name.ends_with("subscribe") || matches!(self.name, "ping" | "quit" | "reset")
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_manual_lists_every_command() {
        let row = |&(family, commands): &(&str, &[Command])| {
            let names: Vec<_> = commands
                .iter()
                .map(|command| format!("`{}`", command.name.to_uppercase()))
                .collect();
            format!("| {family} | {} |\n", names.join(" "))
        };
        let table = format!(
            "| Family | Commands |\n|---|---|\n{}\n",
            String::from_iter(rows::FAMILIES.iter().map(row))
        );
        let manual = std::fs::read_to_string("../../docs/redis.md").unwrap();
        assert!(manual.contains(&table), "docs/redis.md should have:\n{table}");
        assert!(all().all(|(_, command)| {
            find(command.name.as_bytes()).is_some_and(|found| std::ptr::eq(found, command))
        }));
    }
}
