//! A sorted set: a [`Tree`] whose keys are a score and a member. A stored format.
//!
//! One that has outgrown a single leaf also has an element for each member, which gives its score. That
//! is named by a byte of 1 and the member, or, if the member is long, by a byte of 2 and its SHA-256. The
//! member then follows the score in the value.

use std::collections::BTreeMap;
use std::ops::Range;

use bytes::Bytes;
use ring::digest::{SHA256, digest};
use ringkeep_proto::v1::{CollectionKind, Element};

use crate::call::Answer;
use crate::draft::{Draft, Key};
use crate::tree::{Tree, malformed};

const KIND: CollectionKind = CollectionKind::SortedSet;
const MAX_NAMING_BYTES: usize = 128;

/// A member and its score.
pub type Scored = (Bytes, f64);

/// Its changes reach the draft only when it is saved.
pub struct SortedSet {
    tree: Tree,
    /// As it was loaded.
    has_index: bool,
    /// Each member's score then, and now.
    changed: BTreeMap<Bytes, [Option<f64>; 2]>,
}

/// Bytes that sort as the scores do. The next number up is less than any higher score's.
pub fn order_of(score: f64) -> u64 {
    let bits = (score + 0.0).to_bits();
    if bits >> 63 == 0 { bits | 1 << 63 } else { !bits }
}

fn key_of(score: f64, member: &[u8]) -> Vec<u8> {
    [&order_of(score).to_be_bytes(), member].concat()
}

/// Of a tree's key, or of an element's value.
fn score_in(bytes: &[u8]) -> Answer<f64> {
    let order = u64::from_be_bytes(*bytes.first_chunk().ok_or_else(malformed)?);
    Ok(f64::from_bits(if order >> 63 == 1 { order ^ 1 << 63 } else { !order }))
}

fn name_of(member: &[u8]) -> Bytes {
    match member.len() <= MAX_NAMING_BYTES {
        true => [&[1], member].concat().into(),
        false => [&[2], digest(&SHA256, member).as_ref()].concat().into(),
    }
}

fn element_of(member: &[u8], score: Option<f64>) -> Element {
    let suffix = if member.len() <= MAX_NAMING_BYTES { &[] } else { member };
    Element::new(name_of(member), score.map(|score| key_of(score, suffix).into()))
}

impl SortedSet {
    pub fn load(draft: &mut Draft, key: Key) -> Answer<Self> {
        let tree = Tree::load(draft, key, KIND)?;
        let has_index = tree.only_leaf().is_none();
        Ok(Self { tree, has_index, changed: BTreeMap::new() })
    }

    /// Makes the key a set of just these distinct members, with no TTL.
    pub fn replace(draft: &mut Draft, key: Key, mut all: Vec<Scored>) -> Answer<()> {
        draft.afford(all.len())?;
        sort(&mut all);
        let mut set =
            Self { tree: Tree::new(key.clone(), KIND), has_index: false, changed: BTreeMap::new() };
        all.iter()
            .try_for_each(|(member, score)| set.tree.insert(draft, &key_of(*score, member), &[]))?;
        let own = set.index_changes(draft)?;
        draft.delete(key);
        set.save_with(draft, own);
        Ok(())
    }

    pub fn len(&self) -> u64 {
        self.tree.len()
    }

    /// How many members sort before these bytes.
    pub fn rank_of(&self, draft: &mut Draft, order: u64, member: &[u8]) -> Answer<u64> {
        self.tree.rank(draft, &[&order.to_be_bytes(), member].concat())
    }

    /// As they were when it was loaded, so this comes before any change.
    pub fn scores(&self, draft: &mut Draft, members: &[Bytes]) -> Answer<Vec<Option<f64>>> {
        if self.has_index {
            let names: Vec<_> = members.iter().map(|member| name_of(member)).collect();
            let stored = draft.elements(self.tree.key(), KIND, &names)?;
            return stored.iter().map(|value| value.as_deref().map(score_in).transpose()).collect();
        }
        let score = |member: &Bytes| {
            let mut keys = self.tree.only_leaf().into_iter().flatten().map(|(key, _)| key);
            keys.find(|key| key.get(8..) == Some(member)).map(score_in).transpose()
        };
        members.iter().map(score).collect()
    }

    pub fn score(&self, draft: &mut Draft, member: &Bytes) -> Answer<Option<f64>> {
        Ok(self.scores(draft, std::slice::from_ref(member))?.pop().flatten())
    }

    pub fn members(&self, draft: &mut Draft, ranks: Range<u64>) -> Answer<Vec<Scored>> {
        let scored = |(key, _): (Bytes, _)| score_in(&key).map(|score| (key.slice(8..), score));
        self.tree.items(draft, ranks)?.into_iter().map(scored).collect()
    }

    pub fn all(&self, draft: &mut Draft) -> Answer<Vec<Scored>> {
        self.members(draft, 0..self.len())
    }

    /// Some members from a cursor on, and the next cursor or 0.
    pub fn page(&self, draft: &mut Draft, cursor: u64, count: usize) -> Answer<(Vec<Scored>, u64)> {
        if !self.has_index {
            return Ok((self.all(draft)?, 0));
        }
        let (page, next) = draft.page(self.tree.key(), KIND, cursor, count)?;
        let mut found = Vec::new();
        for (name, value) in page {
            match name.first() {
                Some(1) => found.push((name.slice(1..), score_in(&value)?)),
                Some(2) => found.push(score_in(&value).map(|score| (value.slice(8..), score))?),
                _ => {}
            }
        }
        if next == 0 && cursor == 0 {
            sort(&mut found);
        }
        Ok((found, next))
    }

    /// Moves each member from its old score to its new one, in order. `None` stands for no member.
    pub fn change(
        &mut self,
        draft: &mut Draft,
        moves: Vec<(Bytes, [Option<f64>; 2])>,
    ) -> Answer<()> {
        let keys = moves
            .iter()
            .flat_map(|(member, scores)| scores.iter().flatten().map(|&s| key_of(s, member)));
        self.tree.prefetch(draft, keys.collect())?;
        for (member, [old, new]) in moves {
            old.iter().try_for_each(|&old| self.tree.remove(draft, &key_of(old, &member)))?;
            new.iter().try_for_each(|&new| self.tree.insert(draft, &key_of(new, &member), &[]))?;
            self.changed.entry(member).or_insert([old, None])[1] = new;
        }
        Ok(())
    }

    /// Removes these members, which are those with these ranks, and saves.
    pub fn take(mut self, draft: &mut Draft, ranks: Range<u64>, members: &[Scored]) -> Answer<()> {
        self.tree.remove_ranks(draft, ranks)?;
        self.changed
            .extend(members.iter().map(|(member, score)| (member.clone(), [Some(*score), None])));
        self.save(draft)
    }

    /// Removes members and saves, at the cost of those or of the others, whichever are fewer.
    pub fn remove_ranks(self, draft: &mut Draft, ranks: Range<u64>) -> Answer<()> {
        if 2 * (ranks.end - ranks.start) <= self.len() {
            let members = self.members(draft, ranks.clone())?;
            return self.take(draft, ranks, &members);
        }
        let [before, after] =
            [0..ranks.start, ranks.end..self.len()].map(|kept| self.members(draft, kept));
        let (kept, key) = ([before?, after?].concat(), self.tree.key());
        let expiry = draft.head(key)?.and_then(|head| head.expiry).filter(|_| !kept.is_empty());
        Self::replace(draft, key.clone(), kept)?;
        expiry.inspect(|&expiry| draft.expire(key, Some(expiry)));
        Ok(())
    }

    pub fn save(self, draft: &mut Draft) -> Answer<()> {
        let own = self.index_changes(draft)?;
        self.save_with(draft, own);
        Ok(())
    }

    /// Each with what it adds to the collection's length.
    fn index_changes(&self, draft: &mut Draft) -> Answer<Vec<(Element, i64)>> {
        let change = |member: &[u8], [old, new]: [Option<f64>; 2]| {
            (element_of(member, new), i64::from(new.is_some()) - i64::from(old.is_some()))
        };
        let changed = self.changed.iter().filter(|(_, [old, new])| old != new);
        Ok(match (self.has_index, self.tree.only_leaf().is_none()) {
            (false, false) => Vec::new(),
            (true, true) => changed.map(|(member, &scores)| change(member, scores)).collect(),
            (false, true) => {
                self.all(draft)?.iter().map(|(m, s)| change(m, [None, Some(*s)])).collect()
            }
            (true, false) => {
                let mut indexed: BTreeMap<_, _> =
                    self.all(draft)?.into_iter().map(|(m, s)| (m, Some(s))).collect();
                indexed
                    .extend(self.changed.iter().map(|(member, [old, _])| (member.clone(), *old)));
                let indexed = indexed.into_iter().filter(|(_, old)| old.is_some());
                indexed.map(|(member, old)| change(&member, [old, None])).collect()
            }
        })
    }

    fn save_with(self, draft: &mut Draft, own: Vec<(Element, i64)>) {
        let growth = own.iter().map(|(_, growth)| growth).sum();
        self.tree.save(draft, own.into_iter().map(|(element, _)| element).collect(), growth);
    }
}

/// By score, and then by member.
pub fn sort(all: &mut [Scored]) {
    all.sort_unstable_by(|a, b| (order_of(a.1), &a.0).cmp(&(order_of(b.1), &b.0)));
}
