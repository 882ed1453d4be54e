//! Numbered databases, and commands on all the keys of one.
//!
//! In `MULTI` or a script, one that lists keys guards its whole range, and so has a transaction's
//! limits. By itself it has none: the port then pages through keys that may be changing.

use bytes::Bytes;
use ringkeep_proto::limits::MAX_PAGE_ITEMS;
use ringkeep_proto::v1::{CollectionKind, Level};

use crate::call::{
    Answer, Call, error, every, integer, parse_integer, quote, syntax_error, unknown_option, word,
};
use crate::draft::{Draft, Key, Namespace};
use crate::glob::Glob;
use crate::reply::{OK, Reply};

pub const DATABASES: i64 = 16;
/// `COUNT` is only a hint, and each page costs a call to every shard.
pub const MIN_PAGE: usize = 256;

/// `home` is the connection's database 0.
pub fn namespace_of(database: i64, home: &Namespace) -> Namespace {
    if database == 0 { home.clone() } else { format!("db{database}").into() }
}

pub fn number_of(namespace: &Namespace, home: &Namespace) -> Option<i64> {
    let number = namespace.strip_prefix("db").and_then(|digits| integer(digits.as_bytes()));
    if namespace == home { Some(0) } else { number.filter(|n| (1..DATABASES).contains(n)) }
}

pub fn database(text: &[u8], home: &Namespace) -> Answer<Namespace> {
    let number = Some(parse_integer(text)?).filter(|number| (0..DATABASES).contains(number));
    number.map(|n| namespace_of(n, home)).ok_or_else(|| error("DB index is out of range"))
}

/// The arguments of `SCAN` and its like.
pub struct Scan {
    pub cursor: u64,
    pattern: Option<Glob>,
    pub count: usize,
    kind: Option<Vec<u8>>,
    pub omits_values: bool,
}

impl Scan {
    pub fn cursor(text: &[u8]) -> Answer<u64> {
        str::from_utf8(text)
            .ok()
            .and_then(|text| text.parse().ok())
            .ok_or_else(|| error("invalid cursor"))
    }

    /// Of a scan of one collection, or with `None` of the keys.
    pub fn parse(call: &Call, of: Option<CollectionKind>) -> Answer<Self> {
        let at = if of.is_some() { 2 } else { 1 };
        let cursor = Self::cursor(&call.args[at])?;
        let mut scan =
            Self { cursor, pattern: None, count: MIN_PAGE, kind: None, omits_values: false };
        let mut args = call.args[at + 1..].iter();
        while let Some(option) = args.next() {
            let mut value = || args.next().ok_or_else(syntax_error);
            match &word(option)[..] {
                b"MATCH" => scan.pattern = Some(Glob::new(value()?)?),
                b"COUNT" => {
                    let count = Some(parse_integer(value()?)?)
                        .filter(|&n| n > 0)
                        .ok_or_else(syntax_error)?;
                    scan.count = (count as usize).clamp(MIN_PAGE, MAX_PAGE_ITEMS as usize);
                }
                b"TYPE" if of.is_none() => {
                    let kind = value()?.to_ascii_lowercase();
                    if !["string", "hash", "set", "list", "zset", "stream"]
                        .map(str::as_bytes)
                        .contains(&&kind[..])
                    {
                        return Err(error(format_args!("unknown type name '{}'", quote(&kind))));
                    }
                    scan.kind = Some(kind);
                }
                b"NOVALUES" if of == Some(CollectionKind::Hash) => scan.omits_values = true,
                b"NOSCORES" if of == Some(CollectionKind::SortedSet) => scan.omits_values = true,
                _ => return Err(unknown_option(option)),
            }
        }
        Ok(scan)
    }

    pub fn matches(&self, name: &[u8]) -> bool {
        self.pattern.as_ref().is_none_or(|pattern| pattern.matches(name))
    }

    pub fn takes(&self, kind: &str) -> bool {
        self.kind.as_ref().is_none_or(|wanted| wanted == kind.as_bytes())
    }

    pub fn prefix(&self) -> Bytes {
        self.pattern.as_ref().map(Glob::prefix).unwrap_or_default()
    }

    pub fn reply(next: u64, found: impl IntoIterator<Item = Bytes>) -> Reply {
        Reply::Array(vec![next.to_string().into(), Reply::bulks(found)])
    }
}

fn list(
    draft: &mut Draft,
    call: &Call,
    prefix: Bytes,
) -> Answer<impl Iterator<Item = Bytes> + use<>> {
    Ok(draft.list(&Key { namespace: call.namespace.clone(), name: prefix })?.into_iter())
}

/// The first page has them all.
pub(crate) fn scan(draft: &mut Draft, call: &Call) -> Answer {
    let scan = Scan::parse(call, None)?;
    if scan.cursor != 0 {
        return Err(error("invalid cursor; in MULTI or a script, SCAN starts at 0"));
    }
    let names = list(draft, call, scan.prefix())?;
    let of_kind = |name: Bytes| {
        let key = Key { namespace: call.namespace.clone(), name };
        let is_taken = scan.kind.is_none()
            || draft.head(&key)?.is_some_and(|head| scan.takes(head.type_name()));
        Ok(is_taken.then_some(key.name))
    };
    Ok(Scan::reply(
        0,
        every(names.filter(|name| scan.matches(name)).map(of_kind))?.into_iter().flatten(),
    ))
}

pub(crate) fn keys(draft: &mut Draft, call: &Call) -> Answer {
    let pattern = Glob::new(&call.args[1])?;
    Ok(Reply::bulks(list(draft, call, pattern.prefix())?.filter(|name| pattern.matches(name))))
}

pub(crate) fn randomkey(draft: &mut Draft, call: &Call) -> Answer {
    let names: Vec<_> = list(draft, call, Bytes::new())?.collect();
    Ok(draft.rng().choice(names).into())
}

pub(crate) fn dbsize(draft: &mut Draft, call: &Call) -> Answer {
    Ok(list(draft, call, Bytes::new())?.count().into())
}

pub fn check_flush_mode(options: &[Bytes]) -> Answer<()> {
    match options {
        [] => Ok(()),
        [mode] if matches!(&word(mode)[..], b"SYNC" | b"ASYNC") => Ok(()),
        [.., last] => Err(unknown_option(last)),
    }
}

pub(crate) fn flushdb(draft: &mut Draft, call: &Call) -> Answer {
    flush(draft, call, Vec::new())
}

pub(crate) fn flushall(draft: &mut Draft, call: &Call) -> Answer {
    let home = call.connection()?.home();
    flush(draft, call, (0..DATABASES).map(|number| namespace_of(number, &home)).collect())
}

/// Empties the connection's namespace, and these.
fn flush(draft: &mut Draft, call: &Call, mut namespaces: Vec<Namespace>) -> Answer {
    check_flush_mode(&call.args[1..])?;
    namespaces.push(call.namespace.clone());
    namespaces.iter().try_for_each(|namespace| call.permit(Level::Write, namespace))?;
    call.connection.iter().for_each(|connection| connection.audit_flush(&namespaces));
    namespaces.into_iter().for_each(|namespace| draft.clear(namespace));
    Ok(OK)
}
