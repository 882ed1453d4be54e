//! Gets what a pass lacked. A key that has changed since an earlier fetch is a conflict.

use std::collections::BTreeMap;
use std::time::Instant;

use bytes::Bytes;
use ringkeep_proto::collection::{CURSORS, cursor_of};
use ringkeep_proto::limits::{MAX_ELEMENTS, MAX_REQUEST_BYTES, MAX_UNIT_ITEMS};
use ringkeep_proto::v1::{self, Error, ErrorCode, Operation, Outcome, outcome::Kind};
use ringkeep_routing::commit::conflict;

use super::{Draft, Expiry, Head, Key, Known, OVERHEAD_BYTES, Reads, Wanted};
use crate::call::Answer;

/// Gets what a command lacks while that waits.
pub trait Source {
    fn fetch(&mut self, wants: Wants) -> Result<Fetched, Error>;

    /// Whether a fetch waits for other nodes.
    fn is_remote(&self) -> bool;
}

pub struct Wants {
    /// The keys with each of these.
    pub prefixes: Vec<Key>,
    pub reads: Vec<Operation>,
}

/// In the order of the [`Wants`].
#[derive(Default)]
pub struct Fetched {
    pub lists: Vec<Vec<Bytes>>,
    pub outcomes: Vec<Outcome>,
    /// The outcomes are of one moment.
    pub is_atomic: bool,
}

/// What the draft needs in order to take in the answers to some [`Wants`].
pub struct Questions {
    prefixes: Vec<Key>,
    reads: Vec<(Key, Asked)>,
    key_count: usize,
}

/// What a read asked for, beyond the key's head.
enum Asked {
    Head,
    Value,
    Names,
    Page { cursor: u64 },
}

impl Draft {
    /// For commands that only get these strings. It knows no version or TTL, so it must not commit.
    pub(crate) fn of_strings(strings: impl Iterator<Item = (Key, Option<Bytes>)>) -> Self {
        let mut draft = Self::new(0);
        for (key, value) in strings {
            let head = value.is_some().then(Head::default);
            draft.reads.known.insert(key, Known { head, value, ..Known::default() });
        }
        draft
    }

    pub fn has_wants(&self) -> bool {
        !self.pass.wanted.is_empty() || !self.pass.wanted_lists.is_empty()
    }

    pub fn fetches(&self) -> u32 {
        self.reads.fetches
    }

    pub fn fetch_from(&mut self, source: &mut dyn Source) -> Answer<()> {
        let began = source.is_remote().then(Instant::now);
        let (questions, wants) = self.take_wants();
        self.absorb(questions, source.fetch(wants)?)?;
        self.waited += began.map(|began| began.elapsed()).unwrap_or_default();
        self.afford(1)
    }

    pub fn take_wants(&mut self) -> (Questions, Wants) {
        let prefixes = Vec::from_iter(std::mem::take(&mut self.pass.wanted_lists));
        let wanted = std::mem::take(&mut self.pass.wanted);
        let key_count = wanted.len();
        let (asked, reads) = reads_for(wanted);
        (
            Questions { prefixes: prefixes.clone(), reads: asked, key_count },
            Wants { prefixes, reads },
        )
    }

    pub fn absorb(&mut self, questions: Questions, fetched: Fetched) -> Result<(), Error> {
        let reads = &mut self.reads;
        reads.fetches += 1;
        for (prefix, names) in questions.prefixes.into_iter().zip(fetched.lists) {
            reads.bytes += names.iter().map(|name| OVERHEAD_BYTES + name.len()).sum::<usize>();
            reads.listed.insert(prefix, names);
        }
        for ((key, asked), outcome) in questions.reads.into_iter().zip(fetched.outcomes) {
            reads.absorb(key, asked, outcome)?;
        }
        reads.is_snapshot = fetched.is_atomic
            && reads.known.len() == questions.key_count
            && reads.listed.is_empty();
        if reads.bytes > MAX_REQUEST_BYTES || reads.known.len() > MAX_UNIT_ITEMS {
            let message = "the command reads more than the limit of a million keys or 64 MiB; ask for less at once";
            return Err(Error::new(ErrorCode::LimitExceeded, message));
        }
        Ok(())
    }

    /// After a conflict. Returns the keys that had been read.
    pub fn forget_reads(&mut self) -> Vec<Key> {
        std::mem::take(&mut self.reads).known.into_keys().collect()
    }
}

/// Every key gets a read. Names that do not fit one request are wanted again by the next pass.
fn reads_for(wanted: BTreeMap<Key, Wanted>) -> (Vec<(Key, Asked)>, Vec<Operation>) {
    let mut reads = (Vec::with_capacity(wanted.len()), Vec::with_capacity(wanted.len()));
    let mut names_left = MAX_ELEMENTS / 2;
    for (key, Wanted { value, names, pages }) in wanted {
        let (namespace, before) = (|| key.namespace.to_string(), reads.0.len());
        let elements = || v1::GetElementsRequest {
            namespace: namespace(),
            key: key.name.clone(),
            ..Default::default()
        };
        let names: Vec<Bytes> = names.into_iter().take(names_left).collect();
        names_left -= names.len();
        if !names.is_empty() {
            let by_name = v1::GetElementsRequest { names, ..elements() };
            reads.extend([((key.clone(), Asked::Names), by_name.into())]);
        }
        for (cursor, limit) in pages {
            let page = v1::GetElementsRequest { cursor, limit: limit.max(1), ..elements() };
            reads.extend([((key.clone(), Asked::Page { cursor }), page.into())]);
        }
        if value || reads.0.len() == before {
            let get = v1::GetRequest {
                namespace: namespace(),
                key: key.name.clone(),
                omit_value: !value,
                consistency: 0,
            };
            reads.extend([((key, if value { Asked::Value } else { Asked::Head }), get.into())]);
        }
    }
    reads
}

impl Reads {
    fn absorb(&mut self, key: Key, asked: Asked, outcome: Outcome) -> Result<(), Error> {
        let v1::GetElementsResponse { record, elements, next_cursor } = match outcome.kind {
            Some(Kind::Get(got)) => {
                v1::GetElementsResponse { record: got.record, ..Default::default() }
            }
            _ => outcome.try_into()?,
        };
        let v1::Record {
            value,
            version,
            ttl_ms,
            ephemeral,
            deadline_us,
            mut collection,
            cache_info,
        } = record.unwrap_or_default();
        let packed = collection.as_mut().map(|collection| std::mem::take(&mut collection.packed));
        let packed = packed.filter(|packed| !packed.is_empty());
        self.bytes += packed.as_ref().map_or(0, Bytes::len);
        self.bytes += OVERHEAD_BYTES + key.name.len() + value.len();
        let known = self.known.entry(key).or_insert_with(|| {
            let expiry = ttl_ms.map(|left_ms| Expiry { deadline_us, left_ms, is_relative: false });
            let collection = collection.map(|collection| *collection);
            let head = Head { collection, expiry, cache_info, is_ephemeral: ephemeral };
            Known { version, head: (version != 0).then_some(head), packed, ..Default::default() }
        });
        if known.version != version {
            return Err(conflict());
        }
        if known.packed.is_some() {
            return Ok(());
        }
        for v1::Element { name, value, deadline_us, .. } in elements {
            known.deadlines.extend((deadline_us != 0).then(|| (name.clone(), deadline_us)));
            self.bytes += OVERHEAD_BYTES + name.len() + value.as_ref().map_or(0, Bytes::len);
            known.elements.insert((cursor_of(&name), name), value);
        }
        match asked {
            Asked::Head | Asked::Names => {}
            Asked::Value => known.value = Some(value),
            Asked::Page { cursor } => {
                known.pages.push(cursor..if next_cursor == 0 { CURSORS } else { next_cursor });
                known.pages.sort_by_key(|page| page.start);
                known.pages.dedup_by(|later, kept| {
                    let touches = later.start <= kept.end;
                    kept.end = if touches { kept.end.max(later.end) } else { kept.end };
                    touches
                });
            }
        }
        Ok(())
    }
}
