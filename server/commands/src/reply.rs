//! Replies, and how each protocol spells them.

use bytes::{BufMut, Bytes, BytesMut};
use ringkeep_proto::v1::{Error, ErrorCode};

#[derive(Clone, Debug, PartialEq)]
pub enum Reply {
    Status(Bytes),
    /// It begins with a word in capitals.
    Error(String),
    Integer(i64),
    Bulk(Bytes),
    Nil,
    /// What RESP2 has in place of an array that is absent.
    NilArray,
    Array(Vec<Reply>),
    Set(Vec<Reply>),
    /// Keys and values in turn.
    Map(Vec<Reply>),
    /// The same, which RESP3 has as an array of pairs.
    Pairs(Vec<Reply>),
    /// The same, which RESP2 has as an array of pairs.
    Keyed(Vec<Reply>),
    Push(Vec<Reply>),
    /// Several replies to one command.
    Each(Vec<Reply>),
    Text(String),
    Double(f64),
    /// A double that is spelled in its own way.
    Decimal(String),
    Boolean(bool),
    /// A reply that a leader has already spelled in the connection's protocol.
    Encoded(Bytes),
}

pub const OK: Reply = Reply::status("OK");

impl Reply {
    pub const fn status(text: &'static str) -> Self {
        Self::Status(Bytes::from_static(text.as_bytes()))
    }

    pub fn bulks(all: impl IntoIterator<Item = impl Into<Self>>) -> Self {
        Self::Array(all.into_iter().map(Into::into).collect())
    }

    pub fn map<'a>(entries: impl IntoIterator<Item = (&'a str, Self)>) -> Self {
        Self::Map(entries.into_iter().flat_map(|(key, value)| [key.into(), value]).collect())
    }

    /// Whether it says that there is nothing, in either protocol.
    pub fn is_nil(&self) -> bool {
        match self {
            Self::Encoded(bytes) => matches!(&bytes[..], b"_\r\n" | b"$-1\r\n" | b"*-1\r\n"),
            other => matches!(other, Self::Nil | Self::NilArray),
        }
    }

    /// The word in capitals, if it is an error.
    pub fn error_code(&self) -> Option<&[u8]> {
        let text = match self {
            Self::Encoded(bytes) => bytes.strip_prefix(b"-")?,
            Self::Error(text) => text.as_bytes(),
            _ => return None,
        };
        text.split(|&byte| byte == b' ').next()
    }

    /// About what it takes in memory, and more than on the wire.
    pub fn size(&self) -> usize {
        self.size_with(size_of::<Self>())
    }

    /// Its strings' bytes, and so many for each of its parts.
    pub fn size_with(&self, overhead: usize) -> usize {
        overhead
            + match self {
                Self::Status(bytes) | Self::Bulk(bytes) | Self::Encoded(bytes) => bytes.len(),
                Self::Error(text) | Self::Text(text) | Self::Decimal(text) => text.len(),
                Self::Array(all)
                | Self::Set(all)
                | Self::Map(all)
                | Self::Pairs(all)
                | Self::Keyed(all)
                | Self::Push(all)
                | Self::Each(all) => all.iter().map(|part| part.size_with(overhead)).sum(),
                Self::Integer(_)
                | Self::Nil
                | Self::NilArray
                | Self::Double(_)
                | Self::Boolean(_) => 0,
            }
    }

    pub fn encode(&self, out: &mut BytesMut, is_resp3: bool) {
        let mut aggregate = |marker, length: usize, all: &[Self]| {
            number(out, marker, length as i64);
            all.iter().for_each(|reply| reply.encode(out, is_resp3));
        };
        match self {
            Self::Set(all) if is_resp3 => aggregate(b'~', all.len(), all),
            Self::Map(all) | Self::Keyed(all) if is_resp3 => aggregate(b'%', all.len() / 2, all),
            Self::Push(all) if is_resp3 => aggregate(b'>', all.len(), all),
            Self::Pairs(all) if is_resp3 => pairs(out, all, is_resp3),
            Self::Keyed(all) => pairs(out, all, is_resp3),
            Self::Array(all)
            | Self::Set(all)
            | Self::Map(all)
            | Self::Pairs(all)
            | Self::Push(all) => {
                aggregate(b'*', all.len(), all);
            }
            Self::Each(all) => all.iter().for_each(|reply| reply.encode(out, is_resp3)),
            Self::Encoded(bytes) => out.put_slice(bytes),
            Self::Status(text) => line(out, b'+', text),
            Self::Error(text) => line(out, b'-', text.as_bytes()),
            Self::Integer(value) => number(out, b':', *value),
            Self::Bulk(bytes) => bulk(out, b'$', bytes),
            Self::Nil | Self::NilArray if is_resp3 => out.put_slice(b"_\r\n"),
            Self::Nil => out.put_slice(b"$-1\r\n"),
            Self::NilArray => out.put_slice(b"*-1\r\n"),
            Self::Text(text) if is_resp3 => bulk(out, b'=', format!("txt:{text}").as_bytes()),
            Self::Text(text) => bulk(out, b'$', text.as_bytes()),
            Self::Boolean(truth) if is_resp3 => line(out, b'#', if *truth { b"t" } else { b"f" }),
            Self::Boolean(truth) => number(out, b':', (*truth).into()),
            Self::Decimal(text) if is_resp3 => line(out, b',', text.as_bytes()),
            Self::Decimal(text) => bulk(out, b'$', text.as_bytes()),
            Self::Double(value) if is_resp3 => {
                line(out, b',', crate::float::shortest(*value).as_bytes())
            }
            Self::Double(value) => bulk(out, b'$', crate::float::shortest(*value).as_bytes()),
        }
    }
}

fn pairs(out: &mut BytesMut, all: &[Reply], is_resp3: bool) {
    number(out, b'*', all.len() as i64 / 2);
    for pair in all.chunks(2) {
        number(out, b'*', 2);
        pair.iter().for_each(|reply| reply.encode(out, is_resp3));
    }
}

/// The text may quote a client, and a line break in it would pass for another reply.
fn line(out: &mut BytesMut, marker: u8, text: &[u8]) {
    out.put_u8(marker);
    out.extend(text.iter().map(|&byte| if matches!(byte, b'\r' | b'\n') { b' ' } else { byte }));
    out.put_slice(b"\r\n");
}

fn number(out: &mut BytesMut, marker: u8, value: i64) {
    out.put_u8(marker);
    out.put_slice(itoa::Buffer::new().format(value).as_bytes());
    out.put_slice(b"\r\n");
}

fn bulk(out: &mut BytesMut, marker: u8, bytes: &[u8]) {
    number(out, marker, bytes.len() as i64);
    out.reserve(bytes.len() + 2);
    out.put_slice(bytes);
    out.put_slice(b"\r\n");
}

impl From<Bytes> for Reply {
    fn from(bytes: Bytes) -> Self {
        Self::Bulk(bytes)
    }
}

impl From<f64> for Reply {
    fn from(number: f64) -> Self {
        Self::Double(number)
    }
}

impl From<String> for Reply {
    fn from(text: String) -> Self {
        Self::Bulk(text.into())
    }
}

impl From<&str> for Reply {
    fn from(text: &str) -> Self {
        text.to_owned().into()
    }
}

impl<T: Into<Reply>> From<Option<T>> for Reply {
    fn from(value: Option<T>) -> Self {
        value.map_or(Self::Nil, Into::into)
    }
}

macro_rules! integers {
    ($($type:ty),*) => {$(
        impl From<$type> for Reply {
            fn from(value: $type) -> Self {
                Self::Integer(value as i64)
            }
        }
    )*};
}

integers!(i64, u64, u32, usize, bool);

impl From<Error> for Reply {
    fn from(error: Error) -> Self {
        let prefix = match error.code() {
            ErrorCode::OutcomeUnknown | ErrorCode::Unspecified => "UNKNOWN",
            ErrorCode::Unavailable | ErrorCode::NotLeader | ErrorCode::WrongNode => "CLUSTERDOWN",
            ErrorCode::Busy | ErrorCode::Conflict | ErrorCode::Pinned => "TRYAGAIN",
            ErrorCode::NamespaceFull => "OOM",
            ErrorCode::Unauthenticated => "NOAUTH",
            ErrorCode::PermissionDenied => "NOPERM",
            ErrorCode::WrongKind => "WRONGTYPE",
            ErrorCode::StaleToken | ErrorCode::LeaseEnded | ErrorCode::NotHolder => "LOCKLOST",
            _ => "ERR",
        };
        Self::Error(format!("{prefix} {error}"))
    }
}
