//! One command with its arguments, and the ways in which it can end early.

use std::borrow::Cow;
use std::sync::Arc;

use bytes::Bytes;
use ringkeep_proto::v1::{Error, ErrorCode, Level};

use crate::dispatch::waiters::Blocking;
use crate::draft::{Key, Namespace};
use crate::events::Classes;
use crate::reply::Reply;
use crate::table::{self, Command};

/// Of a client's text in an error.
const MAX_QUOTED_BYTES: usize = 128;

/// What only the node that has the client's connection can answer.
pub trait Connection: Send + Sync {
    /// Refuses a right that the client lacks.
    fn permit(&self, level: Level, namespace: &str) -> Answer<()>;

    /// How many of that node's connections would get a message on the channel.
    fn receivers(&self, channel: &Bytes, is_sharded: bool) -> u64;

    /// The namespace that is its database 0.
    fn home(&self) -> Namespace;

    /// Notes who has asked for these namespaces to be emptied.
    fn audit_flush(&self, namespaces: &[Namespace]);
}

/// Its client has the right that the command needs in the namespace.
#[derive(Clone)]
pub struct Call {
    pub command: &'static Command,
    /// The first is the command's name. There are as many as its arity needs.
    pub args: Vec<Bytes>,
    pub namespace: Namespace,
    /// The script that it runs, or the library of its function, if the port has found that.
    pub script: Option<Bytes>,
    /// `None` on a leader, which declines a unit that needs it.
    pub connection: Option<Arc<dyn Connection>>,
    /// The keyspace notifications that were on when it arrived.
    pub classes: Classes,
}

#[derive(Debug)]
pub enum Stop {
    /// The command has changed nothing, and this is its error. Others go on.
    Refused(String),
    /// The draft has noted what it must fetch. The command has changed nothing, and is run again.
    Miss,
    /// The work is too long for the draft's pace, and is all done again elsewhere.
    TooLong,
    /// The whole transaction fails.
    Failed(Error),
}

pub type Answer<T = Reply> = Result<T, Stop>;

impl From<Error> for Stop {
    fn from(error: Error) -> Self {
        Self::Failed(error)
    }
}

impl From<Stop> for Reply {
    fn from(stop: Stop) -> Self {
        match stop {
            Stop::Refused(text) => Self::Error(text),
            Stop::Failed(error) => error.into(),
            Stop::Miss | Stop::TooLong => unreachable!("such a command is run again"),
        }
    }
}

pub fn error(text: impl std::fmt::Display) -> Stop {
    Stop::Refused(format!("ERR {text}"))
}

pub fn syntax_error() -> Stop {
    error("syntax error")
}

/// Clients match the first words, to fall back on an older form.
pub fn unknown_option(option: &[u8]) -> Stop {
    error(format_args!("syntax error at '{}'", quote(option)))
}

pub fn wrong_arity(name: &str) -> Stop {
    error(format_args!("wrong number of arguments for '{name}' command"))
}

pub fn past_limit(message: &str) -> Stop {
    Error::new(ErrorCode::LimitExceeded, message).into()
}

pub fn quote(text: &[u8]) -> Cow<'_, str> {
    String::from_utf8_lossy(&text[..text.len().min(MAX_QUOTED_BYTES)])
}

/// As Redis reads one: plain decimal, with no plus sign, leading zero or space.
pub fn integer(text: &[u8]) -> Option<i64> {
    let is_plain = matches!(text, [b'0'] | [b'1'..=b'9', ..] | [b'-', b'1'..=b'9', ..]);
    str::from_utf8(text).ok().filter(|_| is_plain)?.parse().ok()
}

pub fn parse_integer(text: &[u8]) -> Answer<i64> {
    integer(text).ok_or_else(|| error("value is not an integer or out of range"))
}

/// An integer of at least `least`, or else this message.
pub fn at_least(least: i64, text: &[u8], message: &str) -> Answer<u64> {
    integer(text).filter(|&number| number >= least).map(|n| n as u64).ok_or_else(|| error(message))
}

pub fn number(what: &str, text: &[u8]) -> Answer<u64> {
    at_least(0, text, &format!("the {what} is not a whole number"))
}

/// An integer that can be negated.
pub fn symmetric(text: &[u8]) -> Answer<i64> {
    Some(parse_integer(text)?).filter(|&number| number != i64::MIN).ok_or_else(|| {
        error(format_args!(
            "value is out of range, value must between {} and {}",
            -i64::MAX,
            i64::MAX
        ))
    })
}

/// A word in capitals, to match on. One that is too long for any option is cut.
pub fn word(text: &[u8]) -> Vec<u8> {
    text[..text.len().min(32)].to_ascii_uppercase()
}

/// Goes on after a miss, so that one fetch gets what all of them lack.
pub fn every<T>(answers: impl Iterator<Item = Answer<T>>) -> Answer<Vec<T>> {
    let (mut all, mut has_missed) = (Vec::new(), false);
    for answer in answers {
        match answer {
            Ok(value) => all.push(value),
            Err(Stop::Miss) => has_missed = true,
            Err(Stop::Refused(_)) if has_missed => {}
            Err(stop) => return Err(stop),
        }
    }
    if has_missed { Err(Stop::Miss) } else { Ok(all) }
}

impl Call {
    /// Of a command in this crate's table. It checks no right, and finds no script.
    pub fn new(
        args: Vec<Bytes>,
        namespace: Namespace,
        connection: Option<Arc<dyn Connection>>,
    ) -> Answer<Self> {
        let name = args.first().map_or(&[][..], |name| name);
        let command = table::find(name).ok_or_else(|| {
            error(format_args!("unknown command '{}', or one not allowed from script", quote(name)))
        })?;
        command.check(&args)?;
        Ok(Self { command, args, namespace, script: None, connection, classes: Classes::default() })
    }

    pub fn key(&self, at: usize) -> Key {
        Key { namespace: self.namespace.clone(), name: self.args[at].clone() }
    }

    pub fn integer(&self, at: usize) -> Answer<i64> {
        parse_integer(&self.args[at])
    }

    pub fn namespace(&self) -> String {
        self.namespace.to_string()
    }

    /// `None` if it does not block, or if its arguments are wrong, which running it will tell.
    pub fn blocking(&self) -> Option<Blocking> {
        (self.command.blocks?)(self).ok().flatten()
    }

    pub(crate) fn is_plain(&self) -> bool {
        (self.command.is_plain)(&self.args)
            && !self.classes.need_presence(self.command.level == Level::Write)
    }

    pub(crate) fn connection(&self) -> Answer<&dyn Connection> {
        let absent = || Error::invalid("the command needs the client's connection").into();
        self.connection.as_deref().ok_or_else(absent)
    }

    /// For a right beyond the command's own.
    pub(crate) fn permit(&self, level: Level, namespace: &str) -> Answer<()> {
        match level <= self.command.level && *namespace == *self.namespace {
            true => Ok(()),
            false => self.connection()?.permit(level, namespace),
        }
    }

    pub fn wrong_arity(&self) -> Stop {
        wrong_arity(self.command.name)
    }

    /// The error for a subcommand that is unknown, or has the wrong arguments.
    pub fn unknown_subcommand(&self) -> Stop {
        self.command.unknown_subcommand(&self.args[1])
    }
}
