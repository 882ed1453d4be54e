//! Pieces of what only Redis commands can build: how a file holds each, and the commands for it.

use base64::prelude::*;
use redis::{Cmd, cmd};
use serde::{Deserialize, Serialize};

/// In JSON it is a string, or `{"base64": "…"}` if it is not UTF-8.
#[derive(Clone, Debug, Default, PartialEq, Hash, Serialize, Deserialize)]
#[serde(into = "Spelled", try_from = "Spelled")]
pub struct Text(pub Vec<u8>);

#[derive(Serialize, Deserialize)]
#[serde(untagged, expecting = r#"expected a string, or {"base64": "..."}"#)]
enum Spelled {
    Plain(String),
    Binary { base64: String },
}

#[derive(Clone, Debug, PartialEq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Part {
    /// Members and their scores.
    Zset(Vec<(Text, Text)>),
    Stream(StreamPart),
    Bitmap(BitmapPart),
    /// Fields, their values, and their TTLs in milliseconds.
    ExpiringHash(Vec<(Text, Text, Option<u64>)>),
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct BitmapPart {
    pub offset: u64,
    pub bytes: Text,
}

/// Its fields take effect in this order.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct StreamPart {
    /// Each id with its fields and values in turn.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub entries: Vec<(String, Vec<Text>)>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub summary: Option<Summary>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub groups: Vec<Group>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub pending: Vec<Pending>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Summary {
    pub last_id: String,
    pub entries_added: Option<u64>,
    pub max_deleted_id: Option<String>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Group {
    pub name: Text,
    pub last_id: String,
    pub entries_read: Option<u64>,
    #[serde(default)]
    pub consumers: Vec<Text>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Pending {
    pub group: Text,
    pub id: String,
    pub consumer: Text,
    pub idle_ms: u64,
    pub deliveries: u64,
}

impl From<Text> for Spelled {
    fn from(Text(bytes): Text) -> Self {
        let binary = |bytes: &[u8]| Self::Binary { base64: BASE64_STANDARD.encode(bytes) };
        String::from_utf8(bytes).map_or_else(|error| binary(error.as_bytes()), Self::Plain)
    }
}

impl TryFrom<Spelled> for Text {
    type Error = &'static str;

    fn try_from(spelled: Spelled) -> Result<Self, Self::Error> {
        match spelled {
            Spelled::Plain(text) => Ok(Self(text.into())),
            Spelled::Binary { base64 } => BASE64_STANDARD
                .decode(base64)
                .map(Self)
                .map_err(|_| "that is not base64; use the standard alphabet, with padding"),
        }
    }
}

impl redis::FromRedisValue for Text {
    fn from_redis_value(value: &redis::Value) -> redis::RedisResult<Self> {
        Vec::from_redis_value(value).map(Self)
    }
}

impl redis::ToRedisArgs for Text {
    fn write_redis_args<W: redis::RedisWrite + ?Sized>(&self, out: &mut W) {
        out.write_arg(&self.0);
    }
}

impl Part {
    /// As `TYPE` gives it.
    pub fn type_name(&self) -> &'static str {
        match self {
            Self::Zset(_) => "zset",
            Self::Stream(_) => "stream",
            Self::Bitmap(_) => "string",
            Self::ExpiringHash(_) => "hash",
        }
    }

    /// About that of its data.
    pub fn size(&self) -> usize {
        let of = |texts: &[&Text]| texts.iter().map(|text| 8 + text.0.len()).sum::<usize>();
        match self {
            Self::Zset(all) => all.iter().map(|(member, score)| of(&[member, score])).sum(),
            Self::ExpiringHash(all) => all.iter().map(|(name, value, _)| of(&[name, value])).sum(),
            Self::Bitmap(part) => of(&[&part.bytes]),
            Self::Stream(StreamPart { entries, pending, .. }) => {
                let texts = entries.iter().flat_map(|(_, texts)| texts);
                of(&Vec::from_iter(texts.chain(pending.iter().map(|one| &one.consumer))))
            }
        }
    }

    /// Why no command could stand for it, if that is so.
    pub fn fault(&self) -> Option<&'static str> {
        match self {
            Self::Zset(all) if all.is_empty() => Some("the zset is empty, which no key can be"),
            Self::ExpiringHash(all) if all.is_empty() => {
                Some("the hash is empty, which no key can be")
            }
            Self::Stream(part) if part.entries.iter().any(|(_, texts)| texts.len() < 2) => {
                Some("an entry of the stream needs a field and a value")
            }
            _ => None,
        }
    }

    /// Whether it must be left out if its key has expired meanwhile.
    pub fn needs_key(&self, is_first: bool) -> bool {
        !is_first && !matches!(self, Self::ExpiringHash(_))
    }

    /// The first part replaces the key, and the others add to it.
    pub fn commands(&self, key: &[u8], is_first: bool, ttl_ms: Option<u64>) -> Vec<Cmd> {
        let on_key = |name| cmd(name).arg(key).clone();
        let mut all = Vec::from_iter(is_first.then(|| on_key("DEL")));
        match self {
            Self::Zset(members) => {
                let pairs = Vec::from_iter(members.iter().map(|(member, score)| (score, member)));
                all.push(on_key("ZADD").arg(pairs).clone());
            }
            Self::Bitmap(BitmapPart { offset, bytes }) => {
                // A string gets pages, and so may be long, only when a bit of it is set.
                let last_bit =
                    offset.saturating_add(bytes.0.len() as u64).saturating_mul(8).checked_sub(1);
                all.extend(last_bit.map(|bit| on_key("SETBIT").arg((bit, 0)).clone()));
                all.push(on_key("SETRANGE").arg(offset).arg(bytes).clone());
            }
            Self::ExpiringHash(fields) => all.extend(fields.iter().map(|(name, value, ttl_ms)| {
                let ttl = ttl_ms.map(|ms| ("PX", ms));
                on_key("HSETEX").arg(ttl).arg(("FIELDS", 1, name, value)).clone()
            })),
            Self::Stream(part) => part.add_commands(key, is_first, &mut all),
        }
        all.extend(
            ttl_ms
                .filter(|_| !self.needs_key(is_first))
                .map(|ms| on_key("PEXPIRE").arg(ms).clone()),
        );
        all
    }
}

impl StreamPart {
    fn add_commands(&self, key: &[u8], is_first: bool, all: &mut Vec<Cmd>) {
        let on_group = |how, name: &Text| cmd("XGROUP").arg((how, key, name)).clone();
        if is_first {
            // Nothing else makes an empty stream.
            all.push(on_group("CREATE", &Text::default()).arg((0, "MKSTREAM")).clone());
            all.push(on_group("DESTROY", &Text::default()));
        }
        all.extend(self.entries.iter().map(|entry| cmd("XADD").arg(key).arg(entry).clone()));
        if let Some(Summary { last_id, entries_added, max_deleted_id }) = &self.summary {
            let added = entries_added.map(|count| ("ENTRIESADDED", count));
            let deleted = max_deleted_id.as_ref().map(|id| ("MAXDELETEDID", id));
            all.push(cmd("XSETID").arg((key, last_id, added, deleted)).clone());
        }
        for Group { name, last_id, entries_read, consumers } in &self.groups {
            let read = entries_read.map(|count| ("ENTRIESREAD", count));
            all.push(on_group("CREATE", name).arg((last_id, read)).clone());
            all.extend(
                consumers.iter().map(|one| on_group("CREATECONSUMER", name).arg(one).clone()),
            );
        }
        for Pending { group, id, consumer, idle_ms, deliveries } in &self.pending {
            let options = ("IDLE", idle_ms, "RETRYCOUNT", deliveries, "FORCE", "JUSTID");
            all.push(cmd("XCLAIM").arg((key, group, consumer, 0, id)).arg(options).clone());
        }
    }
}
