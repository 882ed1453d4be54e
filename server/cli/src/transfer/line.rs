//! A record as JSON. UTF-8 goes in `key`, `value`, `hash`, `set` and `list`, and other bytes in the
//! same fields with `_base64`. The other kinds are [`Part`]s.

use std::collections::BTreeMap;

use base64::prelude::*;
use bytes::Bytes;
use ringkeep_client::{Kind, Record};
use ringkeep_proto::v1::CollectionKind;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::entry::{Content, Entry, Item};
use super::part::{BitmapPart, Part, StreamPart, Text};
use crate::output::set_bytes;
use crate::parse::Parsed;

const EXAMPLE: &str = r#"write one object a line, such as {"key": "k", "value": "v"}"#;

/// A record on its way out.
#[derive(Serialize)]
pub struct Line<'a> {
    #[serde(skip_serializing_if = "Option::is_none")]
    key: Option<&'a str>,
    #[serde(skip_serializing_if = "Option::is_none")]
    key_base64: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    value: Option<&'a str>,
    #[serde(skip_serializing_if = "Option::is_none")]
    value_base64: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    ttl_ms: Option<u128>,
    #[serde(skip_serializing_if = "Option::is_none")]
    version: Option<u64>,
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    ephemeral: bool,
    /// Unset for a string.
    #[serde(skip_serializing_if = "Option::is_none")]
    kind: Option<String>,
}

impl<'a> Line<'a> {
    /// As commands show it, with its version.
    pub fn shown(key: Option<&'a [u8]>, record: &'a Record, with_value: bool) -> Self {
        let split = |bytes: Option<&'a [u8]>| match bytes.map(str::from_utf8) {
            Some(Ok(text)) => (Some(text), None),
            _ => (None, bytes.map(|bytes| BASE64_STANDARD.encode(bytes))),
        };
        let (key, key_base64) = split(key);
        let kind = (record.kind != Kind::String).then(|| record.kind.to_string());
        let (value, value_base64) = split((with_value && kind.is_none()).then_some(&record.value));
        let ttl_ms = record.ttl.map(|ttl| ttl.as_millis());
        let (version, ephemeral) = (Some(record.version), record.ephemeral);
        Self { key, key_base64, value, value_base64, ttl_ms, version, ephemeral, kind }
    }

    /// As a file holds it. A version or a lease means nothing in another cluster.
    pub fn exported(key: &'a [u8], record: &'a Record) -> Self {
        Self { version: None, ephemeral: false, ..Self::shown(Some(key), record, true) }
    }
}

fn start_of_piece(key: &[u8], ttl_ms: Option<u64>, is_first: bool) -> Value {
    let mut line = match (is_first, ttl_ms) {
        (false, _) => json!({ "continued": true }),
        (true, Some(ttl_ms)) => json!({ "ttl_ms": ttl_ms }),
        (true, None) => json!({}),
    };
    set_bytes(&mut line, "key", key);
    line
}

pub fn of_part(key: &[u8], part: &Part, ttl_ms: Option<u64>, is_first: bool) -> impl Serialize {
    #[derive(Serialize)]
    struct Both<'a> {
        #[serde(flatten)]
        start: Value,
        #[serde(flatten)]
        part: &'a Part,
    }
    Both { start: start_of_piece(key, ttl_ms, is_first), part }
}

/// A piece of a collection, as a file holds it.
pub fn of_piece(
    key: &[u8],
    kind: CollectionKind,
    items: &[Item],
    ttl_ms: Option<u64>,
    is_first: bool,
) -> Value {
    let is_text = kind != CollectionKind::Filter
        && items
            .iter()
            .all(|(name, value)| str::from_utf8(name).and(str::from_utf8(value)).is_ok());
    let spell = |bytes: &Bytes| {
        if is_text { String::from_utf8_lossy(bytes).into() } else { BASE64_STANDARD.encode(bytes) }
    };
    let mut line = start_of_piece(key, ttl_ms, is_first);
    line[format!("{}{}", kind.word(), if is_text { "" } else { "_base64" })] = match kind {
        CollectionKind::Hash | CollectionKind::Filter => {
            items.iter().map(|(name, value)| (spell(name), spell(value))).collect()
        }
        CollectionKind::List => items.iter().map(|(_, value)| spell(value)).collect(),
        _ => items.iter().map(|(name, _)| spell(name)).collect(),
    };
    line
}

/// An unknown field is refused: a misspelled `ttl_ms` would make a key that never expires.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Fields {
    key: Option<String>,
    key_base64: Option<String>,
    value: Option<String>,
    value_base64: Option<String>,
    hash: Option<BTreeMap<String, String>>,
    hash_base64: Option<BTreeMap<String, String>>,
    set: Option<Vec<String>>,
    set_base64: Option<Vec<String>>,
    list: Option<Vec<String>>,
    list_base64: Option<Vec<String>>,
    bloomfltr_base64: Option<BTreeMap<String, String>>,
    zset: Option<Vec<(Text, Text)>>,
    stream: Option<StreamPart>,
    bitmap: Option<BitmapPart>,
    expiring_hash: Option<Vec<(Text, Text, Option<u64>)>>,
    #[serde(default)]
    continued: bool,
    ttl_ms: Option<serde_json::Number>,
}

/// The collection on the last line.
pub struct Open {
    key: Bytes,
    type_name: &'static str,
    items: u64,
    ttl_ms: Option<u64>,
}

const SEVERAL: &str =
    "there is more than one of value, hash, set, list and the other kinds; keep one";

impl Fields {
    fn take_part(&mut self) -> Parsed<Option<Part>> {
        let all = [
            self.zset.take().map(Part::Zset),
            self.stream.take().map(Part::Stream),
            self.bitmap.take().map(Part::Bitmap),
            self.expiring_hash.take().map(Part::ExpiringHash),
        ];
        let mut given = all.into_iter().flatten();
        let Some(part) = given.next() else { return Ok(None) };
        let has_value = self.value.is_some() || self.value_base64.is_some();
        match given.next().is_some() || has_value || self.take_collection()?.is_some() {
            true => Err(SEVERAL.into()),
            false => Ok(Some(part)),
        }
    }

    fn take_collection(&mut self) -> Parsed<Option<(CollectionKind, Vec<Item>)>> {
        let pairs = |hash: BTreeMap<_, _>| Vec::from_iter(hash);
        let members = |set: Vec<_>| set.into_iter().map(|member| (member, String::new())).collect();
        let items = |list: Vec<_>| list.into_iter().map(|item| (String::new(), item)).collect();
        let all = [
            (CollectionKind::Hash, false, self.hash.take().map(pairs)),
            (CollectionKind::Hash, true, self.hash_base64.take().map(pairs)),
            (CollectionKind::Filter, true, self.bloomfltr_base64.take().map(pairs)),
            (CollectionKind::Set, false, self.set.take().map(members)),
            (CollectionKind::Set, true, self.set_base64.take().map(members)),
            (CollectionKind::List, false, self.list.take().map(items)),
            (CollectionKind::List, true, self.list_base64.take().map(items)),
        ];
        let mut given =
            all.into_iter().filter_map(|(kind, is_base64, items)| Some((kind, is_base64, items?)));
        let Some((kind, is_base64, items)) = given.next() else { return Ok(None) };
        if given.next().is_some() || self.value.is_some() || self.value_base64.is_some() {
            return Err(SEVERAL.into());
        }
        if items.is_empty() {
            return Err(format!(
                "the {} is empty, which no key can be; leave the line out",
                kind.word()
            ));
        }
        let read = |text| {
            if is_base64 { bytes(kind.word(), None, Some(text)) } else { Ok(Bytes::from(text)) }
        };
        let items = items.into_iter().map(|(name, value)| Ok((read(name)?, read(value)?)));
        Ok(Some((kind, items.collect::<Parsed<_>>()?)))
    }
}

impl Entry {
    /// It is within the limits.
    pub fn parse(text: &str, open: &mut Option<Open>) -> Parsed<Self> {
        // Serde would also fill the fields from an array, by position.
        if !text.trim_start().starts_with('{') {
            return Err(format!("this is not a JSON object; {EXAMPLE}"));
        }
        let mut fields: Fields = serde_json::from_str(text).map_err(|error| explain(&error))?;
        let (part, collection) = (fields.take_part()?, fields.take_collection()?);
        let key = bytes("key", fields.key, fields.key_base64)?;
        let type_name = collection.as_ref().map(|(kind, _)| kind.word());
        let type_name = type_name.or(part.as_ref().map(Part::type_name));
        let is_open = |last: &Open| last.key == key && type_name == Some(last.type_name);
        let (items_before, first_ttl_ms) = match open.take().filter(is_open) {
            _ if !fields.continued => (0, None),
            Some(last) if fields.ttl_ms.is_none() => (last.items, last.ttl_ms),
            _ => return Err(
                "a continued line must have no ttl_ms, and follow one with the same key and kind"
                    .into(),
            ),
        };
        let count = collection.as_ref().map_or(1, |(_, items)| items.len() as u64);
        let content = match (collection, part) {
            (Some((kind, items)), _) => Content::Piece { kind, items, items_before },
            (_, Some(part)) => Content::Part { part, is_first: !fields.continued },
            _ => Content::String(bytes("value", fields.value, fields.value_base64)?),
        };
        let ttl_ms = fields.ttl_ms.map(|number| {
            // Tools that have only floats write 1000.0. One too large saturates, and is refused.
            let whole = number.as_f64().filter(|ms| ms.fract() == 0.0 && *ms >= 0.0);
            let refuse = || format!("ttl_ms is {number}; give a positive whole number, or none");
            whole.map(|ms| ms as u64).ok_or_else(refuse)
        });
        let (ttl_ms, items) = (ttl_ms.transpose()?.or(first_ttl_ms), items_before + count);
        *open = type_name.map(|type_name| Open { key: key.clone(), type_name, items, ttl_ms });
        let entry = Self { key, content, ttl_ms };
        entry.check().map(|()| entry)
    }
}

fn bytes(name: &str, text: Option<String>, base64: Option<String>) -> Parsed<Bytes> {
    match (text, base64) {
        (Some(text), None) => Ok(text.into()),
        (None, Some(base64)) => BASE64_STANDARD.decode(base64).map(Bytes::from).map_err(|_| {
            format!("{name}_base64 is not base64; use the standard alphabet, with padding")
        }),
        (None, None) => Err(format!("there is no {name}; give \"{name}\" or \"{name}_base64\"")),
        (Some(_), Some(_)) => Err(format!("there is both {name} and {name}_base64; keep one")),
    }
}

/// Serde's message, kept short, and without its line number, which is always 1.
fn explain(error: &serde_json::Error) -> String {
    const MAX_CHARS: usize = 240;
    let (message, column) = (error.to_string(), error.column());
    let cause = message.rsplit_once(" at line ").map_or(&*message, |(cause, _)| cause);
    let cause = crate::output::printable(cause.chars().take(MAX_CHARS).collect::<String>());
    let remedy = if error.is_data() {
        "a record has a key; a value, hash, set, list or another kind, all of strings; and may have a number ttl_ms"
    } else {
        EXAMPLE
    };
    format!("{cause}, at column {column}; {remedy}")
}
