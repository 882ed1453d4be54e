//! The table of the commands that run on a draft. It says what each needs and does, so that no other
//! code chooses by a command's name. The port adds those that concern a connection or a node.

mod rows;

use std::iter::{Chain, StepBy};
use std::ops::Range;
use std::sync::LazyLock;

use bytes::Bytes;
use foldhash::HashMap;
use ringkeep_proto::v1::Level;

use crate::call::{Answer, Call, Stop, error, integer, quote, wrong_arity};
use crate::dispatch::waiters::Blocking;
use crate::draft::Draft;
use crate::events::Announces;

const MAX_NAME_BYTES: usize = 24;

pub type OnDraft = fn(&mut Draft, &Call) -> Answer;
pub type Blocks = fn(&Call) -> Answer<Option<Blocking>>;

#[derive(Clone, Copy)]
pub struct Command {
    pub name: &'static str,
    /// A negative one is a least.
    pub arity: i32,
    /// The right that it needs in the connection's namespace.
    pub level: Level,
    pub keys: Keys,
    pub run: Run,
    pub syntax: &'static str,
    /// Whether, with these arguments, it only gets strings or only overwrites them. A shard does that
    /// by itself, so nothing is gained by running it there. A wrong guess costs only speed.
    pub is_plain: fn(&[Bytes]) -> bool,
    /// It needs the right to write, and a read-only script may call it all the same.
    pub writes_no_key: bool,
    /// What it waits for when its reply would be nil, outside `MULTI` and scripts.
    pub blocks: Option<Blocks>,
    /// Its keyspace events. Most have one, which is their name.
    pub announces: Announces,
    /// Each with its arity. Empty if the command checks its own.
    pub subcommands: &'static [(&'static str, i32)],
}

#[derive(Clone, Copy)]
pub enum Keys {
    None,
    /// -1 stands for the last argument.
    Range {
        first: usize,
        last: i64,
        step: usize,
    },
    /// They follow their count, which is this argument.
    Counted {
        at: usize,
        step: usize,
    },
    /// The first argument is one too, and the others follow their count.
    TargetAndCounted,
    /// They are the first half of what follows `STREAMS`.
    Streams,
}

#[derive(Clone, Copy)]
pub enum Run {
    Draft(OnDraft),
    Script(Named),
    /// Only the port can run it.
    Port,
}

/// What the first argument of a command that runs Lua is.
#[derive(Clone, Copy, PartialEq)]
pub enum Named {
    Source,
    Sha1,
    Function,
}

/// Each with its family.
pub fn all() -> impl Iterator<Item = (&'static str, &'static Command)> {
    rows::FAMILIES
        .iter()
        .flat_map(|&(family, commands)| commands.iter().map(move |command| (family, command)))
}

/// Looks a command's name up in any case, in a table of lowercase names.
pub fn look_up<'a, T>(table: &'a HashMap<&'static [u8], T>, name: &[u8]) -> Option<&'a T> {
    let mut buffer = [0; MAX_NAME_BYTES];
    let lowered = buffer.get_mut(..name.len())?;
    lowered.copy_from_slice(name);
    lowered.make_ascii_lowercase();
    table.get(&*lowered)
}

pub fn find(name: &[u8]) -> Option<&'static Command> {
    static BY_NAME: LazyLock<HashMap<&[u8], &Command>> = LazyLock::new(|| {
        let commands = all().map(|(_, command)| command);
        #[cfg(test)]
        let commands = commands.chain([&crate::tests::FAULTY]);
        commands.map(|command| (command.name.as_bytes(), command)).collect()
    });
    look_up(&BY_NAME, name).copied()
}

impl Keys {
    pub const ONE: Self = Self::Range { first: 1, last: 1, step: 1 };
    pub const ALL: Self = Self::Range { first: 1, last: -1, step: 1 };
}

impl Command {
    pub const fn new(
        level: Level,
        name: &'static str,
        arity: i32,
        keys: Keys,
        run: Run,
        syntax: &'static str,
    ) -> Self {
        Self {
            name,
            arity,
            level,
            keys,
            run,
            syntax,
            is_plain: |_| false,
            writes_no_key: false,
            blocks: None,
            announces: Announces::Edit(name),
            subcommands: &[],
        }
    }

    pub const fn with_subcommands(self, subcommands: &'static [(&'static str, i32)]) -> Self {
        Self { subcommands, ..self }
    }

    pub fn takes(&self, count: usize) -> bool {
        fits(self.arity, count)
    }

    /// What is wrong here spoils a `MULTI` as it is queued.
    pub fn check(&self, args: &[Bytes]) -> Answer<()> {
        if !self.takes(args.len()) {
            return Err(wrong_arity(self.name));
        }
        let is_meant = |&(name, arity): &(&str, i32)| {
            args[1].eq_ignore_ascii_case(name.as_bytes()) && fits(arity, args.len())
        };
        match self.subcommands.is_empty() || self.subcommands.iter().any(is_meant) {
            true => Ok(()),
            false => Err(self.unknown_subcommand(&args[1])),
        }
    }

    pub fn unknown_subcommand(&self, given: &[u8]) -> Stop {
        let (name, given, syntax) = (self.name.to_uppercase(), quote(given), self.syntax);
        error(format_args!(
            "unknown subcommand or wrong number of arguments for '{given}'. Ringkeep has {name} {syntax}"
        ))
    }

    /// Where the keys are among arguments that it takes.
    pub fn keys(&self, args: &[Bytes]) -> Chain<Range<usize>, StepBy<Range<usize>>> {
        let counted = |at: usize, step: usize| {
            let count = integer(&args[at]).unwrap_or(0).clamp(0, args.len() as i64) as usize;
            at + 1..args.len().min(at + 1 + count * step)
        };
        let (target, others, step) = match self.keys {
            Keys::None => (0..0, 0..0, 1),
            Keys::Range { first, last, step } => {
                let last = if last < 0 { args.len() as i64 + last } else { last };
                (0..0, first..args.len().min(last as usize + 1), step)
            }
            Keys::Counted { at, step } => (0..0, counted(at, step), step),
            Keys::TargetAndCounted => (1..2, counted(2, 1), 1),
            Keys::Streams => (0..0, crate::families::streams::read::keys(args), 1),
        };
        target.chain(others.step_by(step))
    }
}

fn fits(arity: i32, count: usize) -> bool {
    let least = arity.unsigned_abs() as usize;
    count == least || (arity < 0 && count > least)
}
