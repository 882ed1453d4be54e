//! The table of the commands that run on a draft. It says what each needs and does, so that no other
//! code chooses by a command's name. The port adds those that concern a connection or a node.

mod rows;

use std::iter::StepBy;
use std::ops::Range;
use std::sync::LazyLock;

use bytes::Bytes;
use foldhash::HashMap;
use ringkeep_proto::v1::Level;

use crate::call::{Answer, Call, integer};
use crate::draft::Draft;

const MAX_NAME_BYTES: usize = 16;

pub type OnDraft = fn(&mut Draft, &Call) -> Answer;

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

#[derive(Clone, Copy)]
pub enum Run {
    Draft(OnDraft),
    /// Its first argument is a script, or the SHA-1 of one.
    Script {
        is_by_sha: bool,
    },
    /// Only the port can run it.
    Port,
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
    pub const ONE: Self = Self::Range { last: 1, step: 1 };
    pub const ALL: Self = Self::Range { last: -1, step: 1 };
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
        Self { name, arity, level, keys, run, syntax, is_plain: |_| false, writes_no_key: false }
    }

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
}
