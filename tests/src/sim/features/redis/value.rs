//! Replies as a client reads them, whether a leader or its own node has spelled them.

use bytes::BytesMut;
use ringkeep_commands::reply::Reply;

#[derive(Debug, PartialEq)]
pub enum Value {
    Nil,
    /// A status, a string or an integer.
    Text(String),
    Error(String),
    Array(Vec<Value>),
}

impl Value {
    pub fn of(reply: &Reply) -> Self {
        let mut bytes = BytesMut::new();
        reply.encode(&mut bytes, false);
        Self::parse(&mut String::from_utf8_lossy(&bytes).split("\r\n"))
    }

    /// No string of the workload has a line break.
    fn parse<'a>(lines: &mut impl Iterator<Item = &'a str>) -> Self {
        let (marker, rest) = lines.next().expect("a whole reply").split_at(1);
        match (marker, rest.parse::<usize>()) {
            ("$" | "*", Err(_)) => Self::Nil,
            ("$", _) => Self::Text(lines.next().expect("a whole reply").into()),
            ("*", Ok(count)) => Self::Array((0..count).map(|_| Self::parse(lines)).collect()),
            ("-", _) => Self::Error(rest.into()),
            _ => Self::Text(rest.into()),
        }
    }

    pub fn number(&self) -> usize {
        let number = if let Self::Text(text) = self { text.parse().ok() } else { None };
        number.unwrap_or_else(|| panic!("the reply {self:?} is no number"))
    }
}
