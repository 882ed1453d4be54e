//! A stream, with its groups, as one [`Tree`]. A stored format.
//!
//! | Key | Value |
//! |---|---|
//! | `0` | [`Summary`] |
//! | `1` name | that [`Group`] |
//! | `2` group, name | that [`Consumer`] |
//! | `3` group, id | that entry's [`Delivery`], while it is pending |
//! | `4` group, consumer, id | empty: the same, by consumer |
//! | `5` id | that entry's fields and values, packed |
//!
//! Groups and consumers are numbered, and numbers in keys are big-endian. The tree's ranks count what
//! is in any range, so no length is stored.

use std::ops::{Range, RangeInclusive};

use bytes::Bytes;
use prost::Message;
use ringkeep_proto::collection::{pack, unpack};
use ringkeep_proto::v1::CollectionKind;

use super::id::Id;
use crate::call::{Answer, Stop, quote};
use crate::draft::{Draft, Key};
use crate::reply::Reply;
use crate::tree::{Tree, malformed};

const SUMMARY_KEY: &[u8] = &[0];
const GROUPS: u8 = 1;
const CONSUMERS: u8 = 2;
const PENDING: u8 = 3;
const OWNED: u8 = 4;
const ENTRIES: u8 = 5;
pub const ALL_IDS: RangeInclusive<Id> = Id::MIN..=Id::MAX;

#[derive(Clone, PartialEq, Message)]
pub struct Summary {
    #[prost(bytes = "vec", tag = "1")]
    last_id: Vec<u8>,
    #[prost(fixed64, tag = "2")]
    pub entries_added: u64,
    #[prost(bytes = "vec", tag = "3")]
    max_deleted_id: Vec<u8>,
    /// Of the latest group or consumer.
    #[prost(uint32, tag = "4")]
    last_number: u32,
}

#[derive(Clone, PartialEq, Message)]
pub struct Group {
    #[prost(uint32, tag = "1")]
    number: u32,
    #[prost(bytes = "vec", tag = "2")]
    last_id: Vec<u8>,
    /// Of all that were ever added, up to its last id. Unset if that is not known.
    #[prost(fixed64, optional, tag = "3")]
    pub entries_read: Option<u64>,
}

#[derive(Clone, PartialEq, Message)]
pub struct Consumer {
    #[prost(uint32, tag = "1")]
    number: u32,
    /// When it last asked for entries, and when it last got some.
    #[prost(fixed64, tag = "2")]
    pub seen_ms: u64,
    #[prost(fixed64, optional, tag = "3")]
    pub active_ms: Option<u64>,
}

#[derive(Clone, PartialEq, Message)]
pub struct Delivery {
    #[prost(bytes = "bytes", tag = "1")]
    pub consumer: Bytes,
    #[prost(uint32, tag = "2")]
    consumer_number: u32,
    #[prost(uint64, tag = "3")]
    pub at_ms: u64,
    #[prost(uint64, tag = "4")]
    pub count: u64,
}

/// An id, and its packed fields and values.
pub type Entry = (Id, Bytes);

/// Its changes reach the draft only when it is saved.
pub struct Stream {
    tree: Tree,
    pub summary: Summary,
    /// `None` if the key is absent.
    stored_summary: Option<Summary>,
}

/// What begins the keys of one range: a tag, and the numbers of a group and of its consumer.
struct Prefix(Vec<u8>);

impl Prefix {
    fn new(tag: u8, numbers: &[u32]) -> Self {
        Self(
            [tag]
                .into_iter()
                .chain(numbers.iter().flat_map(|number| number.to_be_bytes()))
                .collect(),
        )
    }

    fn key(&self, rest: &[u8]) -> Vec<u8> {
        [&self.0, rest].concat()
    }

    /// A key after all that have it.
    fn end(&self) -> Vec<u8> {
        let mut end = self.0.clone();
        while end.pop_if(|byte| *byte == u8::MAX).is_some() {}
        end.last_mut().into_iter().for_each(|last| *last += 1);
        end
    }
}

fn decode<M: Message + Default>(value: Bytes) -> Answer<M> {
    M::decode(value).map_err(|_| malformed())
}

pub fn show_entry((id, packed): Entry) -> Reply {
    let parts = unpack(&packed).flat_map(|(field, value)| [field, value]);
    Reply::Array(vec![id.into(), Reply::bulks(parts.map(|part| packed.slice_ref(part)))])
}

pub fn no_group(key: &Key, group: &[u8]) -> Stop {
    Stop::Refused(format!(
        "NOGROUP No such key '{}' or consumer group '{}'",
        quote(&key.name),
        quote(group)
    ))
}

impl Summary {
    pub fn last_id(&self) -> Id {
        Id::ending(&self.last_id)
    }

    pub fn set_last_id(&mut self, id: Id) {
        self.last_id = id.to_bytes().into();
    }

    pub fn max_deleted_id(&self) -> Id {
        Id::ending(&self.max_deleted_id)
    }

    pub fn set_max_deleted_id(&mut self, id: Id) {
        self.max_deleted_id = id.to_bytes().into();
    }

    fn take_number(&mut self) -> u32 {
        self.last_number = self.last_number.wrapping_add(1);
        self.last_number
    }
}

impl Group {
    pub fn last_id(&self) -> Id {
        Id::ending(&self.last_id)
    }

    pub fn set_last_id(&mut self, id: Id) {
        self.last_id = id.to_bytes().into();
    }

    fn pending(&self, of: Option<&Consumer>) -> Prefix {
        match of {
            None => Prefix::new(PENDING, &[self.number]),
            Some(consumer) => Prefix::new(OWNED, &[self.number, consumer.number]),
        }
    }
}

impl Delivery {
    pub fn to(name: &Bytes, consumer: &Consumer, at_ms: u64, count: u64) -> Self {
        Self { consumer: name.clone(), consumer_number: consumer.number, at_ms, count }
    }
}

impl Stream {
    pub fn load(draft: &mut Draft, key: Key) -> Answer<Self> {
        let tree = Tree::load(draft, key, CollectionKind::Stream)?;
        let stored_summary: Option<Summary> =
            tree.get(draft, SUMMARY_KEY)?.map(decode).transpose()?;
        Ok(Self { tree, summary: stored_summary.clone().unwrap_or_default(), stored_summary })
    }

    pub fn key(&self) -> &Key {
        self.tree.key()
    }

    pub fn exists(&self) -> bool {
        self.stored_summary.is_some()
    }

    pub fn page_count(&self) -> u64 {
        self.tree.element_count()
    }

    /// It creates a key that is absent.
    pub fn save(mut self, draft: &mut Draft) -> Answer<()> {
        if self.stored_summary.as_ref() != Some(&self.summary) {
            self.tree.insert(draft, SUMMARY_KEY, &self.summary.encode_to_vec())?;
        }
        self.tree.save(draft, Vec::new(), 0);
        Ok(())
    }

    fn ranks_of_ids(
        &self,
        draft: &mut Draft,
        prefix: &Prefix,
        ids: RangeInclusive<Id>,
    ) -> Answer<Range<u64>> {
        let to =
            ids.end().next().map_or_else(|| prefix.end(), |after| prefix.key(&after.to_bytes()));
        self.tree.ranks(draft, &prefix.key(&ids.start().to_bytes()), &to)
    }

    fn ranks_of(&self, draft: &mut Draft, prefix: &Prefix) -> Answer<Range<u64>> {
        self.tree.ranks(draft, &prefix.0, &prefix.end())
    }

    /// Each with the rest of its key.
    fn all_of<M: Message + Default>(
        &self,
        draft: &mut Draft,
        prefix: &Prefix,
    ) -> Answer<Vec<(Bytes, M)>> {
        let ranks = self.ranks_of(draft, prefix)?;
        let one = |(key, value): (Bytes, _)| {
            Ok((key.slice(prefix.0.len().min(key.len())..), decode(value)?))
        };
        self.tree.items(draft, ranks)?.into_iter().map(one).collect()
    }

    fn remove_all(&mut self, draft: &mut Draft, prefix: &Prefix) -> Answer<()> {
        let ranks = self.ranks_of(draft, prefix)?;
        self.tree.remove_ranks(draft, ranks)
    }

    fn prefetch(&self, draft: &mut Draft, prefix: &Prefix, ids: &[Id]) -> Answer<()> {
        self.tree.prefetch(draft, ids.iter().map(|id| prefix.key(&id.to_bytes())).collect())
    }

    /// The ranks of the entries with these ids, for [`Self::entries`] and [`Self::remove_entries`].
    pub fn locate(&self, draft: &mut Draft, ids: RangeInclusive<Id>) -> Answer<Range<u64>> {
        self.ranks_of_ids(draft, &Prefix::new(ENTRIES, &[]), ids)
    }

    pub fn len(&self, draft: &mut Draft) -> Answer<u64> {
        Ok(self.tree.len().saturating_sub(self.tree.rank(draft, &[ENTRIES])?))
    }

    pub fn entries(&self, draft: &mut Draft, ranks: Range<u64>) -> Answer<Vec<Entry>> {
        Ok(self
            .tree
            .items(draft, ranks)?
            .into_iter()
            .map(|(key, packed)| (Id::ending(&key), packed))
            .collect())
    }

    /// At most `count`.
    pub fn first_entries(
        &self,
        draft: &mut Draft,
        ids: RangeInclusive<Id>,
        count: u64,
    ) -> Answer<Vec<Entry>> {
        let Range { start, end } = self.locate(draft, ids)?;
        self.entries(draft, start..end.min(start.saturating_add(count)))
    }

    pub fn first_id(&self, draft: &mut Draft) -> Answer<Option<Id>> {
        Ok(self.first_entries(draft, ALL_IDS, 1)?.pop().map(|(id, _)| id))
    }

    pub fn last_entry(&self, draft: &mut Draft) -> Answer<Option<Entry>> {
        let Range { start, end } = self.locate(draft, ALL_IDS)?;
        Ok(self.entries(draft, start.max(end.saturating_sub(1))..end)?.pop())
    }

    pub fn entries_by_id(&self, draft: &mut Draft, ids: &[Id]) -> Answer<Vec<Option<Bytes>>> {
        let prefix = Prefix::new(ENTRIES, &[]);
        self.prefetch(draft, &prefix, ids)?;
        ids.iter().map(|id| self.tree.get(draft, &prefix.key(&id.to_bytes()))).collect()
    }

    /// `parts` are fields and values in turn.
    pub fn append(&mut self, draft: &mut Draft, id: Id, parts: &[Bytes]) -> Answer<()> {
        let mut packed = Vec::new();
        parts.as_chunks().0.iter().for_each(|[field, value]| pack(&mut packed, field, value));
        self.summary.set_last_id(id);
        self.summary.entries_added = self.summary.entries_added.saturating_add(1);
        self.tree.insert(draft, &Prefix::new(ENTRIES, &[]).key(&id.to_bytes()), &packed)
    }

    pub fn remove_entries(&mut self, draft: &mut Draft, ranks: Range<u64>) -> Answer<()> {
        self.tree.remove_ranks(draft, ranks)
    }

    pub fn groups(&self, draft: &mut Draft) -> Answer<Vec<(Bytes, Group)>> {
        self.all_of(draft, &Prefix::new(GROUPS, &[]))
    }

    pub fn group(&self, draft: &mut Draft, name: &[u8]) -> Answer<Option<Group>> {
        self.tree.get(draft, &Prefix::new(GROUPS, &[]).key(name))?.map(decode).transpose()
    }

    pub fn new_group(&mut self) -> Group {
        Group { number: self.summary.take_number(), ..Group::default() }
    }

    pub fn put_group(&mut self, draft: &mut Draft, name: &[u8], group: &Group) -> Answer<()> {
        self.tree.insert(draft, &Prefix::new(GROUPS, &[]).key(name), &group.encode_to_vec())
    }

    pub fn remove_group(&mut self, draft: &mut Draft, name: &[u8], group: &Group) -> Answer<()> {
        for tag in [CONSUMERS, PENDING, OWNED] {
            self.remove_all(draft, &Prefix::new(tag, &[group.number]))?;
        }
        self.tree.remove(draft, &Prefix::new(GROUPS, &[]).key(name))
    }

    pub fn consumers(&self, draft: &mut Draft, group: &Group) -> Answer<Vec<(Bytes, Consumer)>> {
        self.all_of(draft, &Prefix::new(CONSUMERS, &[group.number]))
    }

    pub fn consumer(
        &self,
        draft: &mut Draft,
        group: &Group,
        name: &[u8],
    ) -> Answer<Option<Consumer>> {
        self.tree
            .get(draft, &Prefix::new(CONSUMERS, &[group.number]).key(name))?
            .map(decode)
            .transpose()
    }

    pub fn new_consumer(&mut self, draft: &mut Draft) -> Consumer {
        draft.announce(self.key(), "xgroup-createconsumer");
        Consumer { number: self.summary.take_number(), seen_ms: draft.now_ms(), active_ms: None }
    }

    pub fn put_consumer(
        &mut self,
        draft: &mut Draft,
        group: &Group,
        name: &[u8],
        consumer: &Consumer,
    ) -> Answer<()> {
        self.tree.insert(
            draft,
            &Prefix::new(CONSUMERS, &[group.number]).key(name),
            &consumer.encode_to_vec(),
        )
    }

    /// Returns how many entries were pending for it.
    pub fn remove_consumer(
        &mut self,
        draft: &mut Draft,
        group: &Group,
        name: &[u8],
    ) -> Answer<usize> {
        let Some(consumer) = self.consumer(draft, group, name)? else { return Ok(0) };
        let pending = self.pending(draft, group, Some(&consumer), ALL_IDS, u64::MAX)?;
        for (id, _) in &pending {
            self.tree.remove(draft, &group.pending(None).key(&id.to_bytes()))?;
        }
        self.remove_all(draft, &group.pending(Some(&consumer)))?;
        self.tree.remove(draft, &Prefix::new(CONSUMERS, &[group.number]).key(name))?;
        Ok(pending.len())
    }

    pub fn pending_count(
        &self,
        draft: &mut Draft,
        group: &Group,
        of: Option<&Consumer>,
    ) -> Answer<u64> {
        self.ranks_of(draft, &group.pending(of)).map(|ranks| ranks.end - ranks.start)
    }

    pub fn last_pending_id(&self, draft: &mut Draft, group: &Group) -> Answer<Option<Id>> {
        let Range { start, end } = self.ranks_of(draft, &group.pending(None))?;
        Ok(self.entries(draft, start.max(end.saturating_sub(1))..end)?.pop().map(|(id, _)| id))
    }

    /// At most `count`, of the group or of one of its consumers.
    pub fn pending(
        &self,
        draft: &mut Draft,
        group: &Group,
        of: Option<&Consumer>,
        ids: RangeInclusive<Id>,
        count: u64,
    ) -> Answer<Vec<(Id, Delivery)>> {
        let Range { start, end } = self.ranks_of_ids(draft, &group.pending(of), ids)?;
        let found = self.entries(draft, start..end.min(start.saturating_add(count)))?;
        if of.is_none() {
            return found.into_iter().map(|(id, value)| Ok((id, decode(value)?))).collect();
        }
        let ids: Vec<_> = found.into_iter().map(|(id, _)| id).collect();
        let deliveries = self.deliveries(draft, group, &ids)?;
        ids.into_iter()
            .zip(deliveries)
            .map(|(id, found)| Ok((id, found.ok_or_else(malformed)?)))
            .collect()
    }

    /// It also reads what changing them needs.
    pub fn deliveries(
        &self,
        draft: &mut Draft,
        group: &Group,
        ids: &[Id],
    ) -> Answer<Vec<Option<Delivery>>> {
        let prefix = group.pending(None);
        self.prefetch(draft, &prefix, ids)?;
        let get =
            |id: &Id| self.tree.get(draft, &prefix.key(&id.to_bytes()))?.map(decode).transpose();
        let all: Vec<Option<Delivery>> = ids.iter().map(get).collect::<Answer<_>>()?;
        let owned = ids
            .iter()
            .zip(&all)
            .filter_map(|(&id, found)| Some(owned_key(group, found.as_ref()?, id)));
        self.tree.prefetch(draft, owned.collect())?;
        Ok(all)
    }

    /// With `None`, the entry is pending no longer. Returns whether it was.
    pub fn set_delivery(
        &mut self,
        draft: &mut Draft,
        group: &Group,
        id: Id,
        new: Option<&Delivery>,
    ) -> Answer<bool> {
        let key = group.pending(None).key(&id.to_bytes());
        let old: Option<Delivery> = self.tree.get(draft, &key)?.map(decode).transpose()?;
        old.iter().try_for_each(|old| self.tree.remove(draft, &owned_key(group, old, id)))?;
        match new {
            Some(new) => {
                self.tree.insert(draft, &owned_key(group, new, id), &[])?;
                self.tree.insert(draft, &key, &new.encode_to_vec())?;
            }
            None if old.is_some() => self.tree.remove(draft, &key)?,
            None => {}
        }
        Ok(old.is_some())
    }
}

fn owned_key(group: &Group, delivery: &Delivery, id: Id) -> Vec<u8> {
    Prefix::new(OWNED, &[group.number, delivery.consumer_number]).key(&id.to_bytes())
}
