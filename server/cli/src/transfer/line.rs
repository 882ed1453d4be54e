//! A record as JSON. UTF-8 goes in `key` and `value`, other bytes in `key_base64` and
//! `value_base64`.

use std::time::Duration;

use base64::prelude::*;
use bytes::Bytes;
use ringkeep_client::{Kind, Record};
use ringkeep_proto::v1::{Operation, PutRequest, put_request::Expiry};
use serde::{Deserialize, Serialize};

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

/// A record that has come in, and is within the limits.
#[derive(Debug, PartialEq)]
pub struct Entry {
    pub key: Bytes,
    pub value: Bytes,
    pub ttl: Option<Duration>,
}

/// An unknown field is refused: a misspelled `ttl_ms` would make a key that never expires.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Fields {
    key: Option<String>,
    key_base64: Option<String>,
    value: Option<String>,
    value_base64: Option<String>,
    ttl_ms: Option<serde_json::Number>,
}

impl Entry {
    pub fn parse(text: &str) -> Parsed<Self> {
        // Serde would also fill the fields from an array, by position.
        if !text.trim_start().starts_with('{') {
            return Err(format!("this is not a JSON object; {EXAMPLE}"));
        }
        let fields: Fields = serde_json::from_str(text).map_err(|error| explain(&error))?;
        let key = bytes("key", fields.key, fields.key_base64)?;
        let value = bytes("value", fields.value, fields.value_base64)?;
        let ttl_ms = fields.ttl_ms.map(|number| {
            // Tools that have only floats write 1000.0. One too large saturates, and is refused.
            let whole = number.as_f64().filter(|ms| ms.fract() == 0.0 && *ms >= 0.0);
            let refuse = || format!("ttl_ms is {number}; give a positive whole number, or none");
            whole.map(|ms| ms as u64).ok_or_else(refuse)
        });
        let ttl_ms = ttl_ms.transpose()?;
        let expiry = ttl_ms.map(Expiry::TtlMs);
        let put =
            PutRequest { key: key.clone(), value: value.clone(), expiry, ..Default::default() };
        Operation::from(put).validate().map_err(|error| error.message)?;
        Ok(Self { key, value, ttl: ttl_ms.map(Duration::from_millis) })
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
    const MAX_CHARS: usize = 200;
    let (message, column) = (error.to_string(), error.column());
    let cause = message.rsplit_once(" at line ").map_or(&*message, |(cause, _)| cause);
    let cause = crate::output::printable(cause.chars().take(MAX_CHARS).collect::<String>());
    let remedy = if error.is_data() {
        "a record has a key and a value, which are strings, and may have a number ttl_ms"
    } else {
        EXAMPLE
    };
    format!("{cause}, at column {column}; {remedy}")
}
