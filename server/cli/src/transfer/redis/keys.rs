//! Copies one server's keys. Each is read as it is at that moment, so the whole is no snapshot.

use std::collections::{BTreeMap, HashMap, HashSet, VecDeque};

use bytes::Bytes;
use futures_util::future::try_join_all;
use indicatif::ProgressBar;
use redis::{Cmd, Value, cmd, pipe};
use ringkeep_proto::limits::MAX_VALUE_BYTES;
use ringkeep_proto::v1::CollectionKind::{self, Bitmap, Hash, List, Set, SortedSet, Stream};

use super::source::Server;
use crate::failure::Result;
use crate::transfer::elements::Piece;
use crate::transfer::entry::{Content, Entry, Item, pieces};
use crate::transfer::part::{Part, StreamPart};
use crate::transfer::part_reader::PartReader;
use crate::transfer::writer::Writer;

/// Keys that come in parts take several calls each, so this many are begun at once, up to this size.
const KEYS_BEGUN_TOGETHER: usize = 64;
const BEGUN_BYTES: usize = 64 << 10;
const MAX_PAGE_ITEMS: u64 = 500;
/// A list's pages go by index, so they fit together only if it does not shift. Most need just one.
const MAX_LIST_PAGE_ITEMS: u64 = 100_000;
/// What an item takes here beyond its bytes.
const ITEM_OVERHEAD_BYTES: u64 = 64;
/// Of the values and pages that are asked for at once. A page's size is Redis's estimate.
const ASKED_BYTES: usize = 8 << 20;
/// For a user who may not ask for that estimate.
const GUESSED_ITEM_BYTES: u64 = 4 << 10;
pub const TOO_LARGE: &str = "too large";

#[derive(Default)]
pub struct Tally {
    /// By kind.
    pub copied: BTreeMap<String, u64>,
    /// Each key with the reason, until a later copy of it succeeds.
    pub skipped: HashMap<Bytes, String>,
    pub bytes: u64,
    /// Each with whether it had groups.
    pub streams: HashMap<Bytes, bool>,
}

pub struct Copier {
    /// Unset in a dry run.
    writer: Option<Writer>,
    pub bar: ProgressBar,
    pub tally: Tally,
    /// While changed keys are copied: those that have not been written.
    unwritten: HashSet<Bytes>,
    /// The cluster, and not Redis, was the cause of an error.
    pub has_failed_to_write: bool,
}

/// A key that comes in parts, with the first of them.
struct Begun {
    absent: Entry,
    kind: CollectionKind,
    reader: PartReader,
    parts: VecDeque<Part>,
}

/// `None` if the key has gone.
async fn begin(mut server: Server, key: Bytes, kind: CollectionKind) -> Result<Option<Begun>> {
    let Some(ttl_ms) = ttl_of(server.ask(&Cmd::pttl(&key[..])).await?) else { return Ok(None) };
    let (mut reader, mut parts) = (PartReader::new(&key, kind), VecDeque::new());
    while parts.iter().map(Part::size).sum::<usize>() < BEGUN_BYTES
        && let Some(part) = reader.next(&mut server).await?
    {
        parts.push_back(part);
    }
    Ok(Some(Begun { absent: Entry { key, content: Content::Absent, ttl_ms }, kind, reader, parts }))
}

/// How a collection is read.
#[derive(Clone, Copy)]
struct Paging {
    kind: CollectionKind,
    items: u64,
}

/// A key, and its paging unless it is a string.
type Wanted = (Bytes, Option<Paging>);

/// For a list, the cursor is an index.
fn read(key: &[u8], paging: Option<Paging>, cursor: u64) -> Cmd {
    let Some(Paging { kind, items }) = paging else { return Cmd::get(key) };
    let mut command = cmd(match kind {
        List => "LRANGE",
        Hash => "HSCAN",
        _ => "SSCAN",
    });
    match kind {
        List => command.arg(key).arg(cursor).arg(cursor + items - 1),
        _ => command.arg(key).arg(cursor).arg("COUNT").arg(items),
    };
    command
}

/// Each collection, with the bytes of its first page.
async fn size_pages(
    server: &mut Server,
    collections: Vec<(Bytes, CollectionKind)>,
) -> Result<Vec<(Wanted, usize)>> {
    let mut sizing = pipe();
    for (key, kind) in &collections {
        let length = match kind {
            List => "LLEN",
            Hash => "HLEN",
            _ => "SCARD",
        };
        sizing
            .cmd(length)
            .arg(&key[..])
            .cmd("MEMORY")
            .arg("USAGE")
            .arg(&key[..])
            .arg("SAMPLES")
            .arg(32);
    }
    let replies = server.ask_all(&sizing).await?;
    let number =
        |reply: &Value| if let Value::Int(n @ 1..) = *reply { Some(n as u64) } else { None };
    let sized =
        collections.into_iter().zip(replies.as_chunks().0).map(|((key, kind), [length, usage])| {
            let length = number(length).unwrap_or(1);
            let item_bytes = number(usage)
                .map_or(GUESSED_ITEM_BYTES, |usage| usage.div_ceil(length))
                + ITEM_OVERHEAD_BYTES;
            let most = if kind == List { MAX_LIST_PAGE_ITEMS } else { MAX_PAGE_ITEMS };
            let items = (ASKED_BYTES as u64 / item_bytes).clamp(1, most);
            ((key, Some(Paging { kind, items })), (items.min(length) * item_bytes) as usize)
        });
    Ok(sized.collect())
}

/// The key has been replaced since its kind was asked. It is left to the next copy, as a new key is.
fn has_other_kind(reply: &Value) -> bool {
    matches!(reply, Value::ServerError(error) if error.code() == "WRONGTYPE")
}

/// Of a reply to `PTTL` or `HPTTL`: `None` if it has gone.
fn ttl_of(reply: i64) -> Option<Option<u64>> {
    match reply {
        -1 => Some(None),
        ..=0 => None,
        ms => Some(Some(ms as u64)),
    }
}

/// The items, and the next cursor or 0.
fn page(
    server: &Server,
    Paging { kind, items }: Paging,
    cursor: u64,
    reply: Value,
) -> Result<(Vec<Item>, u64)> {
    let (next, all): (u64, Vec<Value>) = match kind {
        _ if has_other_kind(&reply) => (0, Vec::new()),
        List => server
            .parse(reply)
            .map(|all: Vec<_>| (if all.len() as u64 == items { cursor + items } else { 0 }, all))?,
        _ => server.parse(reply)?,
    };
    let all = all
        .into_iter()
        .map(|one| server.parse::<Vec<u8>>(one).map(Bytes::from))
        .collect::<Result<Vec<_>>>()?;
    let items = match kind {
        Hash => {
            all.as_chunks().0.iter().map(|[name, value]| (name.clone(), value.clone())).collect()
        }
        List => all.into_iter().map(|item| (Bytes::new(), item)).collect(),
        _ => all.into_iter().map(|member| (member, Bytes::new())).collect(),
    };
    Ok((items, next))
}

impl Copier {
    pub fn new(writer: Option<Writer>, bar: ProgressBar) -> Self {
        let (tally, unwritten) = Default::default();
        Self { writer, bar, tally, unwritten, has_failed_to_write: false }
    }

    pub async fn copy(&mut self, server: &mut Server) -> Result<()> {
        let (checks_fields, mut cursor) = (server.has_expiring_fields().await?, 0);
        loop {
            let keys;
            (cursor, keys) = server.scan(cursor).await?;
            self.bar.inc(keys.len() as u64);
            self.copy_page(server, keys, checks_fields).await?;
            // After every page, since a replica may lose its primary and be emptied at any time.
            server.check_fitness().await?;
            if cursor == 0 {
                return self.flush().await;
            }
        }
    }

    /// Copies these keys, and deletes those of them that are gone or cannot be copied.
    pub async fn copy_changed(&mut self, server: &mut Server, keys: Vec<Vec<u8>>) -> Result<()> {
        self.unwritten = keys.iter().cloned().map(Bytes::from).collect();
        self.tally.skipped.retain(|key, _| !self.unwritten.contains(key));
        let checks_fields = server.has_expiring_fields().await?;
        self.copy_page(server, keys, checks_fields).await?;
        // One that has been emptied would pass for one whose keys were deleted.
        server.check_fitness().await?;
        for key in std::mem::take(&mut self.unwritten) {
            self.delete(key).await?;
        }
        Ok(())
    }

    pub async fn delete(&mut self, key: Bytes) -> Result<()> {
        self.tally.streams.remove(&key);
        let absent = Entry { key, content: Content::Absent, ttl_ms: None };
        // A key that is too long was never copied.
        if absent.check().is_ok() { self.write(absent).await } else { Ok(()) }
    }

    pub async fn flush(&mut self) -> Result<()> {
        let Some(writer) = &mut self.writer else { return Ok(()) };
        writer.flush().await.inspect_err(|_| self.has_failed_to_write = true)
    }

    async fn copy_page(
        &mut self,
        server: &mut Server,
        keys: Vec<Vec<u8>>,
        checks_fields: bool,
    ) -> Result<()> {
        let (mut wanted, mut bytes) = (Vec::new(), 0);
        for (next, more) in self.size_keys(server, keys).await? {
            wanted.push(next);
            bytes += more;
            if bytes >= ASKED_BYTES {
                self.copy_keys(server, std::mem::take(&mut wanted), checks_fields).await?;
                bytes = 0;
            }
        }
        self.copy_keys(server, wanted, checks_fields).await
    }

    /// The keys that can be read together, each with the bytes of its first read. It copies those that
    /// come in parts.
    async fn size_keys(
        &mut self,
        server: &mut Server,
        keys: Vec<Vec<u8>>,
    ) -> Result<Vec<(Wanted, usize)>> {
        let mut sizing = pipe();
        keys.iter().for_each(|key| _ = sizing.cmd("TYPE").arg(key).cmd("STRLEN").arg(key));
        let mut replies = server.ask_all(&sizing).await?.into_iter();
        let (mut sized, mut collections, mut in_parts) = (Vec::new(), Vec::new(), Vec::new());
        for key in keys {
            let (kind, length) = replies.next().zip(replies.next()).ok_or_else(|| server.odd())?;
            let length = if let Value::Int(length) = length { length as usize } else { 0 };
            let kind = server.parse::<String>(kind)?;
            match [Hash, Set, List, SortedSet, Stream]
                .into_iter()
                .find(|known| known.word() == kind)
            {
                Some(kind) if kind.is_paged() => in_parts.push((key, kind)),
                Some(kind) => collections.push((key.into(), kind)),
                None if kind == "none" => {}
                None if kind != "string" => self.skip(key.into(), &kind),
                None if length > MAX_VALUE_BYTES => in_parts.push((key, Bitmap)),
                None => sized.push(((key.into(), None), length)),
            }
        }
        for some in in_parts.chunks(KEYS_BEGUN_TOGETHER) {
            let begin =
                |(key, kind): &(Vec<u8>, _)| begin(server.clone(), key.clone().into(), *kind);
            for begun in try_join_all(some.iter().map(begin)).await?.into_iter().flatten() {
                self.copy_parts(server, begun).await?;
            }
        }
        sized.extend(size_pages(server, collections).await?);
        Ok(sized)
    }

    async fn copy_keys(
        &mut self,
        server: &mut Server,
        wanted: Vec<Wanted>,
        checks_fields: bool,
    ) -> Result<()> {
        let mut reading = pipe();
        wanted.iter().for_each(|(key, paging)| {
            _ = reading.add_command(read(key, *paging, 0)).cmd("PTTL").arg(&key[..])
        });
        let mut replies = server.ask_all(&reading).await?.into_iter();
        for (key, paging) in wanted {
            let (reply, ttl) = replies.next().zip(replies.next()).ok_or_else(|| server.odd())?;
            let Some(ttl_ms) = ttl_of(server.parse(ttl)?) else { continue };
            let entry = Entry { key, content: Content::Absent, ttl_ms };
            match paging {
                Some(paging) => {
                    self.copy_collection(server, entry, paging, reply, checks_fields).await?
                }
                None if reply == Value::Nil || has_other_kind(&reply) => {}
                None => {
                    let entry = Entry {
                        content: Content::String(server.parse::<Vec<u8>>(reply)?.into()),
                        ..entry
                    };
                    if entry.check().is_err() {
                        self.skip(entry.key, TOO_LARGE);
                        continue;
                    }
                    self.count("string", entry.size());
                    self.write(entry).await?;
                }
            }
        }
        Ok(())
    }

    async fn copy_parts(&mut self, server: &mut Server, begun: Begun) -> Result<()> {
        let (Begun { absent, kind, mut reader, mut parts }, mut bytes) = (begun, None);
        while let Some(part) = match parts.pop_front() {
            None => reader.next(server).await?,
            known => known,
        } {
            if let Part::Stream(StreamPart { summary: Some(_), groups, .. }) = &part {
                self.tally.streams.insert(absent.key.clone(), !groups.is_empty());
            }
            let content = Content::Part { part, is_first: bytes.is_none() };
            let entry = Entry { content, ..absent.clone() };
            if entry.check().is_err() {
                return self.give_up(absent, bytes.is_some()).await;
            }
            *bytes.get_or_insert(0) += entry.size();
            self.write(entry).await?;
        }
        bytes.inspect(|&bytes| self.count(kind.word(), bytes));
        Ok(())
    }

    /// Half a collection is worse than none.
    async fn give_up(&mut self, absent: Entry, has_begun: bool) -> Result<()> {
        self.skip(absent.key.clone(), TOO_LARGE);
        if has_begun { self.write(absent).await } else { Ok(()) }
    }

    /// `absent` deletes the key.
    async fn copy_collection(
        &mut self,
        server: &mut Server,
        absent: Entry,
        paging @ Paging { kind, .. }: Paging,
        mut reply: Value,
        checks_fields: bool,
    ) -> Result<()> {
        let (mut cursor, mut items_before, mut bytes) = (0, 0, 0);
        loop {
            let items;
            (items, cursor) = page(server, paging, cursor, reply)?;
            let last_item = items.last().map(|(_, value)| Value::BulkString(value.to_vec()));
            for items in pieces(items) {
                let (count, mut ttls) = (items.len() as u64, Vec::new());
                if checks_fields && kind == Hash {
                    let names = Vec::from_iter(items.iter().map(|(name, _)| &name[..]));
                    let replies: Vec<i64> = server
                        .ask(cmd("HPTTL").arg(&absent.key[..]).arg("FIELDS").arg(count).arg(names))
                        .await?;
                    // One that has just gone goes at once here too.
                    ttls.extend(replies.into_iter().map(|ms| ttl_of(ms).unwrap_or(Some(1))));
                }
                let content = match Piece::with_ttls(kind, items, ttls) {
                    Piece::Items(kind, items) => Content::Piece { kind, items, items_before },
                    Piece::Part(part) => Content::Part { part, is_first: items_before == 0 },
                };
                let entry = Entry { content, ..absent.clone() };
                if entry.check().is_err() {
                    return self.give_up(absent, items_before > 0).await;
                }
                (items_before, bytes) = (items_before + count, bytes + entry.size());
                self.write(entry).await?;
            }
            if cursor == 0 {
                break;
            }
            let mut reading = pipe();
            reading.add_command(read(&absent.key, Some(paging), cursor));
            if kind == List {
                reading.cmd("LINDEX").arg(&absent.key[..]).arg(cursor - 1);
            }
            let mut replies = server.ask_all(&reading).await?.into_iter();
            reply = replies.next().ok_or_else(|| server.odd())?;
            // Unless the last page still ends where it did, this one loses or repeats items.
            if kind == List && replies.next() != last_item {
                self.skip(absent.key.clone(), "list that shifted");
                return self.write(absent).await;
            }
        }
        if items_before > 0 {
            self.count(kind.word(), bytes);
        }
        Ok(())
    }

    async fn write(&mut self, entry: Entry) -> Result<()> {
        self.unwritten.remove(&entry.key);
        let Some(writer) = &mut self.writer else { return Ok(()) };
        writer.push(entry).await.inspect_err(|_| self.has_failed_to_write = true)
    }

    fn count(&mut self, kind: &str, bytes: usize) {
        *self.tally.copied.entry(kind.into()).or_default() += 1;
        self.tally.bytes += bytes as u64;
    }

    fn skip(&mut self, key: Bytes, reason: &str) {
        self.tally.skipped.insert(key, reason.into());
    }
}

impl Tally {
    pub fn skipped_by_reason(&self) -> BTreeMap<String, u64> {
        let mut counts = BTreeMap::new();
        self.skipped.values().for_each(|reason| *counts.entry(reason.clone()).or_default() += 1);
        counts
    }
}
