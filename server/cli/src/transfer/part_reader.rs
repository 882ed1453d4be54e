//! Reads a sorted set, a stream or a large string in [`Part`]s, from Redis or from the cluster. One that
//! changes meanwhile is not read as of one moment.

use std::collections::{HashMap, VecDeque};

use redis::{Cmd, FromRedisValue, RedisResult, Value, cmd};
use ringkeep_proto::v1::CollectionKind;

use super::part::{BitmapPart, Group, Part, Pending, StreamPart, Summary, Text};
use crate::failure::{Failure, Result};

/// A page's items are scaled to take about so many bytes.
const PAGE_BYTES: usize = 256 << 10;
const MAX_PAGE_ITEMS: usize = 1_000;
/// As many of the largest items fit a reply.
const FIRST_PAGE_ITEMS: usize = 4;

/// A server of Redis commands.
pub trait Ask {
    /// `None` if the key has gone, or has another type by now.
    async fn ask_if_there<T: FromRedisValue>(&mut self, command: &Cmd) -> Result<Option<T>>;
}

pub fn unless_gone<T: FromRedisValue>(reply: Value) -> RedisResult<Option<T>> {
    match reply.extract_error() {
        Err(error) if matches!(error.code(), Some("WRONGTYPE" | "NOGROUP")) => Ok(None),
        Err(error) if error.detail() == Some("no such key") => Ok(None),
        reply => redis::from_owned_redis_value(reply?).map(Some),
    }
}

pub struct PartReader {
    key: Vec<u8>,
    page_items: usize,
    rest: Rest,
}

enum Rest {
    /// From a cursor, which misses no member that stays, whatever becomes of its score.
    Members(u64),
    Bytes(u64),
    Stream,
    /// From an id up to the last, and then these parts.
    Entries(String, String, VecDeque<StreamPart>),
    Groups(VecDeque<StreamPart>),
    Nothing,
}

/// One of `XINFO`'s maps. Older servers lack some fields.
struct Info(HashMap<String, Value>);

impl Info {
    fn get<T: FromRedisValue>(&self, name: &str) -> Result<T> {
        T::from_redis_value(self.0.get(name).unwrap_or(&Value::Nil))
            .map_err(|_| Failure::other(format!("the reply to XINFO has no {name}")))
    }
}

/// The least id that is higher. Older servers take no open range.
fn id_after(id: &str) -> Option<String> {
    let (ms, sequence) = id.split_once('-')?;
    let next = (ms.parse::<u128>().ok()? << 64 | sequence.parse::<u128>().ok()?).checked_add(1)?;
    Some(format!("{}-{}", next >> 64, next as u64))
}

impl PartReader {
    pub fn new(key: &[u8], kind: CollectionKind) -> Self {
        use CollectionKind::*;
        let rest = match kind {
            SortedSet => Rest::Members(0),
            Stream => Rest::Stream,
            Bitmap => Rest::Bytes(0),
            Unspecified | Hash | Set | List | Filter => {
                unreachable!("its elements are read as they are")
            }
        };
        Self { key: key.into(), page_items: FIRST_PAGE_ITEMS, rest }
    }

    pub async fn next(&mut self, server: &mut impl Ask) -> Result<Option<Part>> {
        loop {
            let part = match std::mem::replace(&mut self.rest, Rest::Nothing) {
                Rest::Nothing => return Ok(None),
                Rest::Members(cursor) => self.members(server, cursor).await?,
                Rest::Bytes(offset) => self.bytes(server, offset).await?,
                Rest::Stream => self.start_stream(server).await?,
                Rest::Entries(from, last, tail) => self.entries(server, from, last, tail).await?,
                Rest::Groups(mut tail) => tail.pop_front().map(|part| {
                    self.rest = Rest::Groups(tail);
                    Part::Stream(part)
                }),
            };
            if let Some(part) = part {
                let fitting = self.page_items * PAGE_BYTES / part.size().max(1);
                self.page_items = fitting.clamp(1, MAX_PAGE_ITEMS.min(16 * self.page_items));
                return Ok(Some(part));
            }
        }
    }

    /// All of a stream but its entries.
    pub async fn groups_of(key: &[u8], server: &mut impl Ask) -> Result<VecDeque<StreamPart>> {
        let mut reader = Self::new(key, CollectionKind::Stream);
        reader.start_stream(server).await?;
        Ok(if let Rest::Entries(.., tail) = reader.rest { tail } else { VecDeque::new() })
    }

    async fn members(&mut self, server: &mut impl Ask, cursor: u64) -> Result<Option<Part>> {
        let scan = cmd("ZSCAN").arg((&self.key, cursor, "COUNT", self.page_items)).clone();
        let (next, members): (u64, Vec<(Text, Text)>) =
            server.ask_if_there(&scan).await?.unwrap_or_default();
        if next != 0 {
            self.rest = Rest::Members(next);
        }
        Ok((!members.is_empty()).then_some(Part::Zset(members)))
    }

    async fn bytes(&mut self, server: &mut impl Ask, offset: u64) -> Result<Option<Part>> {
        let end = offset + PAGE_BYTES as u64;
        let get = cmd("GETRANGE").arg((&self.key, offset, end - 1)).clone();
        let mut bytes: Text = server.ask_if_there(&get).await?.unwrap_or_default();
        if bytes.0.len() == PAGE_BYTES {
            self.rest = Rest::Bytes(end);
        }
        // Zeros need no writing, but the last byte gives the length.
        let Some(last) = bytes.0.len().checked_sub(1) else { return Ok(None) };
        let zeros = bytes.0.iter().position(|&byte| byte != 0).unwrap_or(last);
        bytes.0.drain(..zeros);
        Ok(Some(Part::Bitmap(BitmapPart { offset: offset + zeros as u64, bytes })))
    }

    /// Groups come first, so that an entry which is delivered meanwhile is delivered again, not lost.
    async fn start_stream(&mut self, server: &mut impl Ask) -> Result<Option<Part>> {
        let info = |what| cmd("XINFO").arg((what, &self.key)).clone();
        let (mut groups, mut tail) = (Vec::new(), VecDeque::new());
        let found: Option<Vec<_>> = server.ask_if_there(&info("GROUPS")).await?;
        for group in found.into_iter().flatten().map(Info) {
            let name: Text = group.get("name")?;
            let all: Option<Vec<_>> = server.ask_if_there(info("CONSUMERS").arg(&name)).await?;
            let consumers = all.into_iter().flatten().map(|one| Info(one).get("name"));
            let consumers = consumers.collect::<Result<_>>()?;
            tail.extend(self.pending(server, &name).await?);
            let (last_id, entries_read) =
                (group.get("last-delivered-id")?, group.get("entries-read")?);
            groups.push(Group { name, last_id, entries_read, consumers });
        }
        let Some(stream) = server.ask_if_there(&info("STREAM")).await?.map(Info) else {
            return Ok(None);
        };
        let last_id: String = stream.get("last-generated-id")?;
        let summary = Some(Summary {
            last_id: last_id.clone(),
            entries_added: stream.get("entries-added")?,
            max_deleted_id: stream.get("max-deleted-entry-id")?,
        });
        tail.push_front(StreamPart { summary, groups, ..StreamPart::default() });
        self.rest = Rest::Entries("-".into(), last_id, tail);
        Ok(None)
    }

    async fn pending(&self, server: &mut impl Ask, group: &Text) -> Result<Vec<StreamPart>> {
        let (mut parts, mut from) = (Vec::new(), Some("-".to_owned()));
        while let Some(start) = from {
            let list = cmd("XPENDING").arg((&self.key, group, start, "+", MAX_PAGE_ITEMS)).clone();
            let page: Vec<(String, Text, u64, u64)> =
                server.ask_if_there(&list).await?.unwrap_or_default();
            from = page.last().and_then(|(id, ..)| id_after(id));
            let one = |(id, consumer, idle_ms, deliveries)| Pending {
                group: group.clone(),
                id,
                consumer,
                idle_ms,
                deliveries,
            };
            let pending: Vec<_> = page.into_iter().map(one).collect();
            parts.extend(
                (!pending.is_empty()).then(|| StreamPart { pending, ..Default::default() }),
            );
        }
        Ok(parts)
    }

    async fn entries(
        &mut self,
        server: &mut impl Ask,
        from: String,
        last: String,
        tail: VecDeque<StreamPart>,
    ) -> Result<Option<Part>> {
        let range = cmd("XRANGE").arg((&self.key, from, &last, "COUNT", self.page_items)).clone();
        let entries: Vec<(String, Vec<Text>)> =
            server.ask_if_there(&range).await?.unwrap_or_default();
        self.rest = match entries.get(self.page_items - 1).and_then(|(id, _)| id_after(id)) {
            Some(next) => Rest::Entries(next, last, tail),
            None => Rest::Groups(tail),
        };
        Ok((!entries.is_empty())
            .then(|| Part::Stream(StreamPart { entries, ..Default::default() })))
    }
}
