//! Copies one server's keys. Each is read as it is at that moment, so the whole is no snapshot.

use std::collections::BTreeMap;

use bytes::Bytes;
use indicatif::ProgressBar;
use redis::{Cmd, Value, cmd, pipe};
use ringkeep_proto::limits::MAX_VALUE_BYTES;
use ringkeep_proto::v1::CollectionKind::{self, Bitmap, Hash, List, Set, SortedSet, Stream};

use super::source::Server;
use crate::failure::Result;
use crate::transfer::elements::Piece;
use crate::transfer::entry::{Content, Entry, Item, pieces};
use crate::transfer::part_reader::PartReader;
use crate::transfer::writer::Writer;

const SCANNED_KEYS: usize = 1_000;
const MAX_PAGE_ITEMS: u64 = 500;
/// A list's pages go by index, so they fit together only if it does not shift. Most need just one.
const MAX_LIST_PAGE_ITEMS: u64 = 100_000;
/// What an item takes here beyond its bytes.
const ITEM_OVERHEAD_BYTES: u64 = 64;
/// Of the values and pages that are asked for at once. A page's size is Redis's estimate.
const ASKED_BYTES: usize = 8 << 20;
/// For a user who may not ask for that estimate.
const GUESSED_ITEM_BYTES: u64 = 4 << 10;
const TOO_LARGE: &str = "too large";

#[derive(Default)]
pub struct Tally {
    /// By kind.
    pub copied: BTreeMap<String, u64>,
    pub skipped: BTreeMap<String, u64>,
    pub bytes: u64,
}

pub struct Copier {
    /// Unset in a dry run.
    pub writer: Option<Writer>,
    pub bar: ProgressBar,
    pub tally: Tally,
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
    pub async fn copy(&mut self, server: &mut Server) -> Result<()> {
        let (checks_fields, mut cursor) = (server.has_expiring_fields().await?, 0u64);
        loop {
            let keys: Vec<Vec<u8>>;
            (cursor, keys) =
                server.ask(cmd("SCAN").arg(cursor).arg("COUNT").arg(SCANNED_KEYS)).await?;
            self.bar.inc(keys.len() as u64);
            let (mut wanted, mut bytes) = (Vec::new(), 0);
            for (next, more) in self.size_keys(server, keys).await? {
                wanted.push(next);
                bytes += more;
                if bytes >= ASKED_BYTES {
                    self.copy_keys(server, std::mem::take(&mut wanted), checks_fields).await?;
                    bytes = 0;
                }
            }
            self.copy_keys(server, wanted, checks_fields).await?;
            // After every page, since a replica may lose its primary and be emptied at any time.
            server.check_fitness().await?;
            if cursor == 0 {
                break;
            }
        }
        if let Some(writer) = &mut self.writer { writer.flush().await } else { Ok(()) }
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
        let (mut sized, mut collections) = (Vec::new(), Vec::new());
        for key in keys {
            let (kind, length) = replies.next().zip(replies.next()).ok_or_else(|| server.odd())?;
            let length = if let Value::Int(length) = length { length as usize } else { 0 };
            let kind = server.parse::<String>(kind)?;
            match [Hash, Set, List, SortedSet, Stream]
                .into_iter()
                .find(|known| known.word() == kind)
            {
                Some(kind) if kind.is_paged() => self.copy_parts(server, key.into(), kind).await?,
                Some(kind) => collections.push((key.into(), kind)),
                None if kind == "none" => {}
                None if kind != "string" => self.skip(&kind),
                None if length > MAX_VALUE_BYTES => {
                    self.copy_parts(server, key.into(), Bitmap).await?
                }
                None => sized.push(((key.into(), None), length)),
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
                        self.skip(TOO_LARGE);
                        continue;
                    }
                    self.count("string", entry.size());
                    self.write(entry).await?;
                }
            }
        }
        Ok(())
    }

    async fn copy_parts(
        &mut self,
        server: &mut Server,
        key: Bytes,
        kind: CollectionKind,
    ) -> Result<()> {
        let Some(ttl_ms) = ttl_of(server.ask(&Cmd::pttl(&key[..])).await?) else { return Ok(()) };
        let (mut reader, mut bytes) = (PartReader::new(&key, kind), None);
        let absent = Entry { key, content: Content::Absent, ttl_ms };
        while let Some(part) = reader.next(server).await? {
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
        self.skip(TOO_LARGE);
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
                self.skip("list that shifted");
                return self.write(absent).await;
            }
        }
        if items_before > 0 {
            self.count(kind.word(), bytes);
        }
        Ok(())
    }

    async fn write(&mut self, entry: Entry) -> Result<()> {
        if let Some(writer) = &mut self.writer { writer.push(entry).await } else { Ok(()) }
    }

    fn count(&mut self, kind: &str, bytes: usize) {
        *self.tally.copied.entry(kind.into()).or_default() += 1;
        self.tally.bytes += bytes as u64;
    }

    fn skip(&mut self, kind: &str) {
        *self.tally.skipped.entry(kind.into()).or_default() += 1;
    }
}
