//! The keys as one transaction sees them: what it has fetched, and over that what it has written.
//!
//! A read of something unknown notes that, and stops the command with [`Stop::Miss`]. So a command
//! does all its reads before its first write.

mod commit;
mod elements;
mod events;
mod fetch;

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use ringkeep_proto::limits::MAX_REQUEST_BYTES;
use ringkeep_proto::v1::{CacheInfo, Collection, CollectionKind, Fence};

pub use self::elements::{MAX_ORDERED_ELEMENTS, Page};
pub use self::fetch::{Fetched, Source, Wants};
use crate::call::{Answer, Stop, past_limit};
use crate::events::Changed;
use crate::families::bitmap::Bitmap;

/// What a brief pass may read and compute, and how many arguments and elements it may handle. Each
/// takes about a millisecond.
pub const MAX_BRIEF_BYTES: usize = 256 << 10;
const MAX_BRIEF_ITEMS: usize = 4_096;
const MAX_BRIEF_FACTOR: usize = 8;
/// What a key or an element counts for in the limits, beyond its bytes.
const OVERHEAD_BYTES: usize = 8;

/// The default is the empty name.
pub type Namespace = Arc<str>;

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Key {
    pub namespace: Namespace,
    pub name: Bytes,
}

/// How much one pass may do.
#[derive(Clone, Copy, PartialEq)]
pub enum Pace {
    /// So little that Raft may wait for it.
    Brief,
    /// All that the limits of a command allow.
    Long,
}

pub struct Publication {
    pub namespace: String,
    pub channel: Bytes,
    pub payload: Bytes,
    pub is_sharded: bool,
}

/// All of a key that is present, but for its value or elements.
#[derive(Clone, Default)]
pub struct Head {
    /// Unset for a string.
    pub collection: Option<Collection>,
    pub expiry: Option<Expiry>,
    /// It stays with a value that is changed, renamed or copied, so that its tags still reach it.
    pub cache_info: Option<Box<CacheInfo>>,
    pub is_ephemeral: bool,
}

#[derive(Clone, Copy)]
pub struct Expiry {
    pub deadline_us: u64,
    pub left_ms: u64,
    /// It counts from the commit.
    pub is_relative: bool,
}

/// An element's cursor and name.
type Position = (u64, Bytes);
/// `None` stands for an element that is absent.
type Elements = BTreeMap<Position, Option<Bytes>>;

#[derive(Default)]
struct Known {
    /// 0 if it is absent.
    version: u64,
    head: Option<Head>,
    value: Option<Bytes>,
    /// All elements of a small collection, in their order.
    packed: Option<Bytes>,
    elements: Elements,
    /// Of those known fields that expire.
    deadlines: BTreeMap<Bytes, u64>,
    /// The cursors whose elements are all known, in order.
    pages: Vec<Range<u64>>,
}

struct WrittenElement {
    /// `None` removes.
    value: Option<Bytes>,
    deadline_us: u64,
    /// Rises with each element that is added, since a small collection keeps their order.
    number: usize,
    /// It was removed first, and so has lost its place in that order.
    is_moved: bool,
}

#[derive(Default)]
struct Written {
    /// `None` deletes.
    head: Option<Head>,
    value: Option<Bytes>,
    elements: BTreeMap<Position, WrittenElement>,
    last_element_number: usize,
    /// Nothing of what the key held before shows through.
    is_fresh: bool,
    has_new_expiry: bool,
    bytes: usize,
    /// The unit that made it fresh.
    unit: usize,
    key_events: Option<String>,
}

#[derive(Default)]
struct Wanted {
    value: bool,
    names: BTreeSet<Bytes>,
    /// How many elements from each cursor.
    pages: BTreeMap<u64, u32>,
}

/// What has been read. It lasts until a conflict.
#[derive(Default)]
struct Reads {
    known: BTreeMap<Key, Known>,
    /// The keys with each prefix.
    listed: BTreeMap<Key, Vec<Bytes>>,
    fetches: u32,
    bytes: usize,
    /// The last fetch was of one instant, and saw every known key.
    is_snapshot: bool,
}

/// What a pass has done.
#[derive(Default)]
struct Pass {
    written: BTreeMap<Key, Written>,
    /// What is in `written` came after.
    cleared: BTreeSet<Namespace>,
    fences: Vec<Fence>,
    publications: Vec<Publication>,
    wanted: BTreeMap<Key, Wanted>,
    wanted_lists: BTreeSet<Key>,
    bytes: usize,
    /// What counts toward the bounds of a brief pass.
    computed_bytes: usize,
    items: usize,
    writes: usize,
    commands: u64,
    unit: usize,
    hides_a_write: bool,
    /// By the command that runs, if it has events.
    changed: Option<BTreeMap<Key, Changed>>,
}

pub struct Draft {
    seed: u64,
    reads: Reads,
    pass: Pass,
    pub pace: Pace,
    /// A brief pass may do this many times the usual work.
    brief_factor: usize,
    /// Cluster time, which stands still for the commands.
    pub now_us: u64,
    /// How long its passes on a thread have waited for fetches.
    pub waited: Duration,
}

pub fn wrong_type() -> Stop {
    Stop::Refused("WRONGTYPE Operation against a key holding the wrong kind of value".into())
}

impl Head {
    /// `None` for a plain string.
    pub fn kind(&self) -> Option<CollectionKind> {
        self.collection.as_ref().map(Collection::kind)
    }

    pub fn type_name(&self) -> &'static str {
        self.kind().map_or("string", CollectionKind::word)
    }
}

impl Draft {
    pub fn new(seed: u64) -> Self {
        let (reads, pass, waited) = Default::default();
        Self { seed, reads, pass, pace: Pace::Brief, brief_factor: 1, now_us: 0, waited }
    }

    /// Lets a brief pass do more, since it is for so many connections or scripts.
    pub fn allow_for(&mut self, count: usize) {
        self.brief_factor = count.clamp(self.brief_factor, MAX_BRIEF_FACTOR);
    }

    /// Comes before any work that grows with a number that the client or the data chose.
    pub fn afford(&mut self, items: usize) -> Answer<()> {
        self.pass.items = self.pass.items.saturating_add(items);
        let is_brief = self.pass.items <= MAX_BRIEF_ITEMS * self.brief_factor
            && self.reads.bytes + self.pass.computed_bytes <= MAX_BRIEF_BYTES * self.brief_factor;
        if is_brief || self.pace == Pace::Long { Ok(()) } else { Err(Stop::TooLong) }
    }

    /// The same, for work that goes through so many bytes.
    pub fn afford_bytes(&mut self, bytes: usize) -> Answer<()> {
        self.afford(bytes / (MAX_BRIEF_BYTES / MAX_BRIEF_ITEMS))
    }

    /// What this pass has spent of [`MAX_BRIEF_BYTES`].
    pub fn work_bytes(&self) -> usize {
        self.pass.items.min(MAX_BRIEF_ITEMS * self.brief_factor)
            * (MAX_BRIEF_BYTES / MAX_BRIEF_ITEMS)
            + self.pass.computed_bytes
    }

    /// Forgets the pass so far.
    pub fn rewind(&mut self) {
        self.pass = Pass::default();
    }

    /// How many changes this pass has made.
    pub fn writes(&self) -> usize {
        self.pass.writes
    }

    pub fn start_unit(&mut self, unit: usize) {
        self.pass.unit = unit;
    }

    /// The one at which the last pass ended.
    pub fn unit(&self) -> usize {
        self.pass.unit
    }

    /// Whether a unit has deleted what an earlier one wrote. Committed together, they could leave
    /// no trace for a watch or a `WATCH`.
    pub fn hides_a_write(&self) -> bool {
        self.pass.hides_a_write
    }

    pub fn end_command(&mut self) -> Answer<()> {
        self.pass.commands += 1;
        self.afford(0)?;
        match self.pass.bytes <= MAX_REQUEST_BYTES {
            true => Ok(()),
            false => Err(past_limit("the writes are past the limit of 64 MiB; make fewer at once")),
        }
    }

    /// It is the same each time that a command is run again, or its wants would never be met.
    pub fn rng(&self) -> fastrand::Rng {
        fastrand::Rng::with_seed(self.seed ^ self.pass.commands).fork()
    }

    fn want(&mut self, key: &Key) -> &mut Wanted {
        self.pass.wanted.entry(key.clone()).or_default()
    }

    pub fn now_ms(&self) -> u64 {
        self.now_us / 1_000
    }

    /// Has the next fetch get the key, with its value if it is a plain string.
    pub fn ask_for(&mut self, key: &Key) {
        let _ = self.plain_string(key);
    }

    /// The key's head, or `None` if that is not known.
    fn look(&self, key: &Key) -> Option<Option<&Head>> {
        match self.pass.written.get(key) {
            Some(written) => Some(written.head.as_ref()),
            None if self.pass.cleared.contains(&key.namespace) => Some(None),
            None => self.reads.known.get(key).map(|known| known.head.as_ref()),
        }
    }

    /// `None` if the key is absent.
    pub fn head(&mut self, key: &Key) -> Answer<Option<Head>> {
        let head = self.look(key).map(|head| head.cloned());
        head.ok_or_else(|| {
            self.want(key);
            Stop::Miss
        })
    }

    /// 0 if the key is absent, and one that no key has if this draft has written it.
    pub fn version(&mut self, key: &Key) -> Answer<u64> {
        Ok(match self.head(key)? {
            None => 0,
            Some(_) if self.pass.written.contains_key(key) => u64::MAX,
            Some(_) => self.reads.known.get(key).map_or(0, |known| known.version),
        })
    }

    pub fn string(&mut self, key: &Key) -> Answer<Option<Bytes>> {
        match self.look(key).flatten().and_then(Head::kind) {
            Some(CollectionKind::Bitmap) => Bitmap::load(self, key.clone())?.whole(self).map(Some),
            _ => self.plain_string(key),
        }
    }

    /// A bitmap is of the wrong type here.
    pub fn plain_string(&mut self, key: &Key) -> Answer<Option<Bytes>> {
        let value = match self.look(key) {
            Some(None) => return Ok(None),
            Some(Some(head)) if head.collection.is_some() => return Err(wrong_type()),
            Some(Some(_)) => (self.pass.written.get(key).and_then(|written| written.value.clone()))
                .or_else(|| self.reads.known.get(key)?.value.clone()),
            None => None,
        };
        value.map(Some).ok_or_else(|| {
            self.want(key).value = true;
            Stop::Miss
        })
    }

    /// The names of the keys with a prefix, in byte order.
    pub fn list(&mut self, prefix: &Key) -> Answer<BTreeSet<Bytes>> {
        let mut names: BTreeSet<_> = match self.reads.listed.get(prefix) {
            _ if self.pass.cleared.contains(&prefix.namespace) => BTreeSet::new(),
            Some(names) => names.iter().cloned().collect(),
            None => {
                self.pass.wanted_lists.insert(prefix.clone());
                return Err(Stop::Miss);
            }
        };
        self.afford(names.len())?;
        let is_under =
            |key: &Key| key.namespace == prefix.namespace && key.name.starts_with(&prefix.name);
        for (key, written) in self.pass.written.range(prefix..).take_while(|(key, _)| is_under(key))
        {
            match written.head {
                Some(_) => names.insert(key.name.clone()),
                None => names.remove(&key.name),
            };
        }
        Ok(names)
    }

    /// Replaces whatever the key holds. It needs no read.
    pub fn replace(&mut self, key: Key, value: Bytes, expiry: Option<Expiry>) {
        self.replace_with_head(key, value, Head { expiry, ..Head::default() });
    }

    /// The same, with all of a string's head.
    pub fn replace_with_head(&mut self, key: Key, value: Bytes, head: Head) {
        let (head, bytes) = (Some(head), value.len());
        self.put(
            key,
            Written { head, value: Some(value), has_new_expiry: true, bytes, ..Default::default() },
        );
    }

    /// It needs no read. Even if the key is absent, it voids a fill ticket.
    pub fn delete(&mut self, key: Key) {
        self.put(key, Written { has_new_expiry: true, ..Default::default() });
    }

    fn put(&mut self, key: Key, mut written: Written) {
        if let Some(changed) = self.note_change(&key) {
            changed.has_new_ttl = written.head.as_ref().is_some_and(|head| head.expiry.is_some());
            written.key_events = self.pass.written.get_mut(&key).and_then(|w| w.key_events.take());
        }
        let bytes = written.bytes + key.name.len() + OVERHEAD_BYTES;
        let (unit, deletes) = (self.pass.unit, written.head.is_none());
        let old = self.pass.written.insert(key, Written { is_fresh: true, bytes, unit, ..written });
        self.pass.hides_a_write |= deletes
            && old
                .as_ref()
                .is_some_and(|old| old.is_fresh && old.head.is_some() && old.unit < unit);
        self.pass.bytes = self.pass.bytes + bytes - old.map_or(0, |old| old.bytes);
        self.pass.writes += 1;
    }

    /// Changes a key whose head has been read, and creates it if it is absent. `change` returns by
    /// how many bytes the change has grown.
    fn edit(&mut self, key: &Key, change: impl FnOnce(&mut Written, &mut Head) -> isize) {
        let head = self.look(key).expect("a command reads a key before it changes it").cloned();
        self.note_change(key);
        if head.is_none() {
            self.delete(key.clone());
        }
        let (written, mut head) =
            (self.pass.written.entry(key.clone()).or_default(), head.unwrap_or_default());
        let growth = change(written, &mut head);
        (written.head, written.bytes) = (Some(head), written.bytes.saturating_add_signed(growth));
        self.pass.bytes = self.pass.bytes.saturating_add_signed(growth);
        self.pass.writes += 1;
    }

    /// Makes the key a string, and keeps its TTL or lease.
    pub fn update(&mut self, key: &Key, value: Bytes) {
        self.pass.computed_bytes += value.len();
        self.edit(key, |written, head| {
            (head.collection, written.elements) = (None, BTreeMap::new());
            value.len() as isize - written.value.replace(value).map_or(0, |old| old.len() as isize)
        });
    }

    /// The key is present.
    pub fn expire(&mut self, key: &Key, expiry: Option<Expiry>) {
        self.edit(key, |written, head| {
            (head.expiry, written.has_new_expiry) = (expiry, true);
            0
        });
        self.note_change(key).into_iter().for_each(|own| own.has_new_ttl = expiry.is_some());
    }

    pub fn clear(&mut self, namespace: Namespace) {
        let gone = self.pass.written.extract_if(.., |key, _| key.namespace == namespace);
        self.pass.bytes -= gone.map(|(_, written)| written.bytes).sum::<usize>();
        self.pass.cleared.insert(namespace);
        self.pass.writes += 1;
    }

    pub fn fence(&mut self, fence: Fence) {
        self.pass.bytes += fence.name.len() + OVERHEAD_BYTES;
        self.pass.fences.push(fence);
    }

    /// It goes out after the commit.
    pub fn publish(&mut self, publication: Publication) {
        self.pass.bytes +=
            publication.channel.len() + publication.payload.len() + size_of::<Publication>();
        self.pass.publications.push(publication);
    }
}
