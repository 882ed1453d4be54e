//! One command with its arguments, who sent it, and the ways in which it can end early.

use std::borrow::Cow;
use std::sync::Arc;

use bytes::Bytes;
use ringkeep_node::Caller;
use ringkeep_proto::v1::{Error, ErrorCode, Level, Operation, Outcome};
use ringkeep_routing::WireClient;
use ringkeep_routing::router::Patience;

use crate::Shared;
use crate::draft::{Key, Namespace};
use crate::reply::Reply;
use crate::table::Command;

/// Of a client's text in an error.
const MAX_QUOTED_BYTES: usize = 128;

/// A connection, as its commands see it.
#[derive(Clone)]
pub struct Origin {
    pub shared: Arc<Shared>,
    /// `None` until it has logged in.
    pub caller: Option<Caller>,
    pub namespace: Namespace,
}

pub struct Call {
    pub command: &'static Command,
    /// The first is the command's name. There are as many as its arity needs.
    pub args: Vec<Bytes>,
    pub origin: Arc<Origin>,
    /// Set when it runs by itself. Commands on a draft share their transaction's.
    pub patience: Option<Patience>,
}

#[derive(Debug)]
pub enum Stop {
    /// The command has changed nothing, and this is its error. Others go on.
    Refused(String),
    /// The draft has noted what it must fetch. The command has changed nothing, and is run again.
    Miss,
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
            Stop::Miss => unreachable!("only a draft misses, and the engine then runs it again"),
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

impl Origin {
    pub fn permit(&self, level: Level, namespace: &str) -> Answer<()> {
        let Some(caller) = &self.caller else {
            return Err(Stop::Refused("NOAUTH Authentication required.".into()));
        };
        self.shared.host.permit(caller, level, namespace).map_err(|denial| match denial.into() {
            Reply::Error(text) => Stop::Refused(text),
            _ => unreachable!("an error is an error reply"),
        })
    }
}

impl Call {
    pub fn key(&self, at: usize) -> Key {
        Key { namespace: self.origin.namespace.clone(), name: self.args[at].clone() }
    }

    pub fn integer(&self, at: usize) -> Answer<i64> {
        parse_integer(&self.args[at])
    }

    pub fn is(&self, name: &str) -> bool {
        self.command.name == name
    }

    pub fn namespace(&self) -> String {
        self.origin.namespace.to_string()
    }

    /// It acts for the connection's user, since a shard lets only that user act on a lease.
    pub fn client(&self) -> Answer<WireClient> {
        let user_id = self.origin.caller.as_ref().map_or(0, Caller::user_id);
        let client = self.origin.shared.host.client()?;
        Ok(client.on_behalf_of(user_id).with_patience(self.patience.clone()))
    }

    pub fn has_hung_up(&self) -> bool {
        self.patience.as_ref().is_some_and(Patience::caller_has_left)
    }

    /// Makes one operation by itself, outside any draft.
    pub async fn send<T: TryFrom<Outcome, Error = Error>>(
        &self,
        request: impl Into<Operation>,
    ) -> Answer<T> {
        Ok(self.client()?.forward(request.into()).await.try_into()?)
    }

    pub fn wrong_arity(&self) -> Stop {
        wrong_arity(self.command.name)
    }

    /// The error for a subcommand that is unknown, or has the wrong arguments.
    pub fn unknown_subcommand(&self) -> Stop {
        let Command { name, syntax, .. } = self.command;
        let (name, given) = (name.to_uppercase(), quote(&self.args[1]));
        error(format_args!(
            "unknown subcommand or wrong number of arguments for '{given}'. Ringkeep has {name} {syntax}"
        ))
    }
}
