//! `import redis:// --verify`: reads each key from both sides with the same commands, and compares.

use std::collections::BTreeMap;
use std::fmt;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::time::Duration;

use bytes::Bytes;
use futures_util::future::OptionFuture;
use futures_util::{StreamExt, TryStreamExt, stream};
use redis::{Cmd, Value, cmd, pipe};
use ringkeep_client::Client;
use ringkeep_proto::v1::CollectionKind::{SortedSet, Stream};
use serde::Serialize;

use super::source::{Primaries, SCANNED_KEYS, Server, Source};
use crate::args::Read;
use crate::failure::{Exit, Failure, Result};
use crate::keys::Pages;
use crate::output::{Output, counted, printable};
use crate::transfer::commands::Commands;
use crate::transfer::now_us;
use crate::transfer::part::{Part, StreamPart, Text};
use crate::transfer::part_reader::{Ask, PartReader};

/// A TTL starts again when its key is copied, so deadlines this close count as equal. So do a key or a
/// field that has gone, and one that has no longer than this to live.
const SLACK: Duration = Duration::from_secs(5);
const KEYS_AT_ONCE: usize = 256;
const STRING_PAGE_BYTES: usize = 256 << 10;
const PAGE_BYTES: usize = 1 << 20;
const MAX_PAGE_ITEMS: usize = 1_000;
const MAX_NAMED_KEYS: usize = 20;

/// All that a key holds, in a size that grows only with the number of its elements.
#[derive(Default)]
struct Print {
    /// As `TYPE` gives it.
    kind: String,
    deadline_ms: Option<u64>,
    /// Each element's hash, and its deadline if it has one.
    elements: BTreeMap<u64, Option<u64>>,
}

#[derive(Default, Serialize)]
pub struct Verdict {
    compared: u64,
    different: u64,
    /// The first of them, each with how it differs.
    keys: BTreeMap<String, &'static str>,
}

/// Pages through the namespace's keys that Redis lacks.
pub struct Strays<'a>(Pages<'a>);

/// Of a reply to `PTTL`.
fn deadline_of(ttl_ms: i64) -> Option<u64> {
    (ttl_ms != -1).then(|| now_us() / 1_000 + ttl_ms.max(0) as u64)
}

fn is_about_to_go(deadline_ms: Option<u64>) -> bool {
    deadline_ms.is_some_and(|at_ms| at_ms <= now_us() / 1_000 + SLACK.as_millis() as u64)
}

fn are_close(a: Option<u64>, b: Option<u64>) -> bool {
    a == b || a.zip(b).is_some_and(|(a, b)| a.abs_diff(b) <= SLACK.as_millis() as u64)
}

/// How many items to ask for after a page with these.
fn next_page_items(asked: usize, items: &[Text]) -> usize {
    let bytes = items.iter().map(|item| item.0.len()).sum::<usize>();
    (asked * PAGE_BYTES / bytes.max(1)).clamp(1, MAX_PAGE_ITEMS.min(16 * asked))
}

impl Print {
    fn add(&mut self, element: impl Hash, deadline_ms: Option<u64>) {
        let mut hasher = DefaultHasher::new();
        element.hash(&mut hasher);
        self.elements.insert(hasher.finish(), deadline_ms);
    }

    async fn of(server: &mut impl Ask, key: &[u8], has_field_ttls: bool) -> Result<Self> {
        let kind: String = server.ask_if_there(&Cmd::key_type(key)).await?.unwrap_or_default();
        let ttl_ms = server.ask_if_there(&Cmd::pttl(key)).await?.unwrap_or(0);
        let mut print =
            Self { kind: kind.clone(), deadline_ms: deadline_of(ttl_ms), ..Self::default() };
        match &kind[..] {
            "string" => print.read_string(server, key).await?,
            "list" => print.read_list(server, key).await?,
            "set" | "hash" => print.scan(server, key, has_field_ttls).await?,
            "zset" | "stream" => {
                let mut reader =
                    PartReader::new(key, if kind == "zset" { SortedSet } else { Stream });
                while let Some(part) = reader.next(server).await? {
                    print.add_part(part);
                }
            }
            _ => {}
        }
        Ok(print)
    }

    async fn read_string(&mut self, server: &mut impl Ask, key: &[u8]) -> Result<()> {
        for first in (0..).step_by(STRING_PAGE_BYTES) {
            let get = cmd("GETRANGE").arg((key, first, first + STRING_PAGE_BYTES - 1)).clone();
            let page: Text = server.ask_if_there(&get).await?.unwrap_or_default();
            // Redis keeps a HyperLogLog's count in its header, where a mere read changes it.
            match page.0.split_at_checked(16).filter(|_| first == 0 && page.0.starts_with(b"HYLL"))
            {
                Some((header, registers)) => self.add((&header[..8], registers), None),
                None => self.add((first, &page), None),
            }
            if page.0.len() < STRING_PAGE_BYTES {
                break;
            }
        }
        Ok(())
    }

    async fn read_list(&mut self, server: &mut impl Ask, key: &[u8]) -> Result<()> {
        let (mut first, mut count) = (0, 4);
        loop {
            let range = cmd("LRANGE").arg((key, first, first + count - 1)).clone();
            let page: Vec<Text> = server.ask_if_there(&range).await?.unwrap_or_default();
            (first..).zip(&page).for_each(|item| self.add(item, None));
            if page.len() < count {
                return Ok(());
            }
            (first, count) = (first + count, next_page_items(count, &page));
        }
    }

    async fn scan(
        &mut self,
        server: &mut impl Ask,
        key: &[u8],
        has_field_ttls: bool,
    ) -> Result<()> {
        let (name, width) = if self.kind == "hash" { ("HSCAN", 2) } else { ("SSCAN", 1) };
        let (mut cursor, mut count) = (0u64, 16);
        loop {
            let page: Vec<Text>;
            let scan = cmd(name).arg((key, cursor, "COUNT", count)).clone();
            (cursor, page) = server.ask_if_there(&scan).await?.unwrap_or_default();
            let mut ttls = Vec::new();
            if has_field_ttls && width == 2 && !page.is_empty() {
                let names = Vec::from_iter(page.iter().step_by(2));
                let ask = cmd("HPTTL").arg((key, "FIELDS", names.len(), names)).clone();
                ttls = server.ask_if_there(&ask).await?.unwrap_or_default();
            }
            for (at, element) in page.chunks(width).enumerate() {
                self.add(element, ttls.get(at).copied().and_then(deadline_of));
            }
            if cursor == 0 {
                return Ok(());
            }
            count = next_page_items(count, &page);
        }
    }

    /// Leaves out idle times, and the counts that older servers lack.
    fn add_part(&mut self, part: Part) {
        match part {
            Part::Zset(members) => members.into_iter().for_each(|(member, score)| {
                // Releases spell a number differently.
                let score = String::from_utf8_lossy(&score.0).parse::<f64>().ok();
                self.add((member, score.map(|score| (score + 0.0).to_bits())), None);
            }),
            Part::Stream(StreamPart { entries, summary, groups, pending }) => {
                entries.into_iter().for_each(|entry| self.add(entry, None));
                summary.into_iter().for_each(|summary| self.add(summary.last_id, None));
                for mut group in groups {
                    group.consumers.sort_by(|a, b| a.0.cmp(&b.0));
                    self.add((group.name, group.last_id, group.consumers), None);
                }
                for one in pending {
                    self.add((one.group, one.id, one.consumer, one.deliveries), None);
                }
            }
            Part::Bitmap(_) | Part::ExpiringHash(_) => unreachable!("no such key is read in parts"),
        }
    }

    /// `self` is the key in Redis.
    fn difference(&self, ours: &Self) -> Option<&'static str> {
        let lasts = |print: &Self| {
            let mut all = print.elements.values();
            !is_about_to_go(print.deadline_ms)
                && (print.elements.is_empty() || !all.all(|&at_ms| is_about_to_go(at_ms)))
        };
        let covers = |a: &Self, b: &Self| {
            a.elements.iter().all(|(hash, &at_ms)| match b.elements.get(hash) {
                Some(&other_ms) => are_close(at_ms, other_ms),
                None => is_about_to_go(at_ms),
            })
        };
        match (&self.kind[..], &ours.kind[..]) {
            _ if !lasts(self) && !lasts(ours) => None,
            ("none", _) => Some("only in Ringkeep"),
            (_, "none") => Some("only in Redis"),
            (theirs, own) if theirs != own => Some("of another type"),
            _ if self.elements.is_empty() => Some("of a type that cannot be compared"),
            _ if !covers(self, ours) || !covers(ours, self) => Some("has other contents"),
            _ if !are_close(self.deadline_ms, ours.deadline_ms) => Some("has another TTL"),
            _ => None,
        }
    }
}

/// Those of the keys that differ, and how.
pub async fn some(
    primaries: &Primaries,
    client: &Client,
    keys: Vec<Bytes>,
) -> Result<Vec<(Bytes, &'static str)>> {
    let mut has_field_ttls = false;
    for mut server in primaries.servers.iter().cloned() {
        has_field_ttls |= server.has_expiring_fields().await?;
    }
    let compare = async |key: Bytes| {
        if key.len() > ringkeep_proto::limits::MAX_KEY_BYTES {
            return Ok(Some((key, "only in Redis")));
        }
        let (mut theirs, mut ours) = (primaries.server_of(&key), Commands(client));
        let (theirs, ours) = tokio::try_join!(
            Print::of(&mut theirs, &key, has_field_ttls),
            Print::of(&mut ours, &key, true)
        )?;
        Ok::<_, Failure>(theirs.difference(&ours).map(|how| (key, how)))
    };
    let all: Vec<_> =
        stream::iter(keys).map(compare).buffer_unordered(KEYS_AT_ONCE).try_collect().await?;
    Ok(all.into_iter().flatten().collect())
}

/// Those of the server's streams whose groups differ. Each comes with whether its copy has any.
pub async fn regrouped(
    server: &mut Server,
    client: &Client,
    streams: &[(&Bytes, bool)],
) -> Result<Vec<Bytes>> {
    let mut with_groups = Vec::new();
    for page in streams.chunks(SCANNED_KEYS) {
        let mut asking = pipe();
        page.iter().for_each(|(key, _)| _ = asking.cmd("XINFO").arg(("GROUPS", &key[..])));
        for (&(key, had_any), reply) in page.iter().zip(server.ask_all(&asking).await?) {
            let has_any = matches!(reply, Value::Array(groups) if !groups.is_empty());
            with_groups.extend((had_any || has_any).then(|| key.clone()));
        }
    }
    let compare = async |key: Bytes| {
        let (mut theirs, mut ours) = (server.clone(), Commands(client));
        let (theirs, ours) = tokio::try_join!(
            PartReader::groups_of(&key, &mut theirs),
            PartReader::groups_of(&key, &mut ours)
        )?;
        let [theirs, ours] = [theirs, ours].map(|parts| {
            let mut print = Print::default();
            parts.into_iter().for_each(|part| print.add_part(Part::Stream(part)));
            print.elements
        });
        Ok::<_, Failure>((theirs != ours).then_some(key))
    };
    let all: Vec<_> =
        stream::iter(with_groups).map(compare).buffer_unordered(KEYS_AT_ONCE).try_collect().await?;
    Ok(all.into_iter().flatten().collect())
}

pub async fn all(source: &Source, client: &Client, out: Output) -> Result<Verdict> {
    let (mut primaries, mut verdict) = (source.connect_all().await?, Verdict::default());
    let bar = out.progress("Comparing keys", Some(primaries.count_keys().await?));
    for mut server in primaries.servers.clone() {
        let mut cursor = Some(0);
        while let Some((next, keys)) =
            OptionFuture::from(cursor.map(|at| server.scan(at))).await.transpose()?
        {
            cursor = Some(next).filter(|&next| next != 0);
            verdict.compared += keys.len() as u64;
            verdict
                .add(some(&primaries, client, keys.into_iter().map(Bytes::from).collect()).await?);
            bar.set_position(verdict.compared);
        }
    }
    let mut strays = Strays::new(client);
    while let Some(page) = strays.next(&mut primaries).await? {
        verdict.add(some(&primaries, client, page).await?);
    }
    source.check_unchanged(&mut primaries).await.map(|()| verdict)
}

impl<'a> Strays<'a> {
    pub fn new(client: &'a Client) -> Self {
        Self(Pages::new(client, Bytes::new(), &Read { local: false }, false))
    }

    /// A page may be empty. It leaves out ephemeral keys, which are a live client's.
    pub async fn next(&mut self, primaries: &mut Primaries) -> Result<Option<Vec<Bytes>>> {
        let Some(items) = self.0.next().await? else { return Ok(None) };
        let (mut by_server, mut strays) = (vec![Vec::new(); primaries.servers.len()], Vec::new());
        for item in items.into_iter().filter(|item| !item.record.ephemeral) {
            by_server[primaries.place_of(&item.key)].push(item.key);
        }
        for (server, keys) in primaries.servers.iter_mut().zip(by_server) {
            let mut asking = pipe();
            keys.iter().for_each(|key| _ = asking.exists(&key[..]));
            let replies = server.ask_all(&asking).await?;
            // One that has been emptied would pass for one whose keys were deleted.
            server.check_fitness().await?;
            for (key, reply) in keys.into_iter().zip(replies) {
                strays.extend((!server.parse::<bool>(reply)?).then_some(key));
            }
        }
        Ok(Some(strays))
    }
}

impl Verdict {
    fn add(&mut self, differences: Vec<(Bytes, &'static str)>) {
        self.different += differences.len() as u64;
        let named = differences.into_iter().take(MAX_NAMED_KEYS - self.keys.len());
        self.keys.extend(named.map(|(key, how)| (printable(&key[..key.len().min(128)]), how)));
    }

    pub fn exit(&self, out: Output) -> Exit {
        if self.different > 0 {
            let message = "the two sides differ. If either was written to meanwhile, stop that and \
                           compare again";
            out.error(&Failure { code: "different", ..Failure::other(message) });
        }
        Exit::done_if(self.different == 0)
    }
}

impl fmt::Display for Verdict {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Compared {}: ", counted(self.compared, "key"))?;
        match self.different {
            0 => write!(f, "no difference."),
            count => write!(f, "{}, such as:", counted(count, "difference")),
        }?;
        self.keys.iter().try_for_each(|(key, how)| write!(f, "\n  \"{key}\": {how}"))
    }
}
