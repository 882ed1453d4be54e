//! An ordered map inside one collection: a B+ tree whose nodes are the collection's elements. Sorted
//! sets and streams are built on it.
//!
//! An inner node has a count for each child, so a rank costs one node a level. Nodes are read by name
//! and never by range, so memory answers for them, and no read walks over old deletions. A small tree is
//! one element, which its shard packs into the key's record.
//!
//! Nodes split when they grow, and go when they are empty. They are never merged, which would need reads
//! of their neighbours. Changes reach the draft only when the tree is saved, so any call here may miss.
//!
//! This is a stored format. The root is the element with the empty name: the last node id in 8 bytes,
//! and then a [`Node`]. Any other node's name is a zero byte and its id. Names that begin with another
//! byte are the caller's.

mod node;
#[cfg(test)]
mod tests;

use std::collections::BTreeMap;
use std::ops::Range;

use bytes::{Buf, Bytes};
use ringkeep_proto::v1::{Collection, CollectionKind, Element};

use self::node::{Child, Node};
use crate::call::{Answer, Stop, error};
use crate::draft::{Draft, Key};

/// Keys and their values.
pub type Items = Vec<(Bytes, Bytes)>;

pub struct Tree {
    key: Key,
    /// Its length counts the elements as they are now.
    collection: Collection,
    root: Node,
    last_id: u64,
    /// Nodes with higher ids are not stored yet.
    last_stored_id: u64,
    /// `None` for one that has gone.
    changed: BTreeMap<u64, Option<Node>>,
    is_changed: bool,
}

fn name_of(id: u64) -> Bytes {
    let digits = id.to_be_bytes();
    [&[0], &digits[id.leading_zeros() as usize / 8..]].concat().into()
}

/// Only a gRPC client that writes elements by itself can cause this.
pub fn malformed() -> Stop {
    error("the key's pages do not fit together; delete it")
}

impl Tree {
    /// It is empty if the key is absent.
    pub fn load(draft: &mut Draft, key: Key, kind: CollectionKind) -> Answer<Self> {
        let stored = draft.element(&key, kind, &Bytes::new())?;
        let collection = draft.collection(&key, kind)?;
        let Some(mut stored) = stored else {
            return if collection.length == 0 {
                Ok(Self::new(key, kind))
            } else {
                Err(malformed())
            };
        };
        let last_id = stored.try_get_u64_le().map_err(|_| malformed())?;
        let root = Node::parse(stored).ok_or_else(malformed)?;
        Ok(Self { collection, root, last_id, last_stored_id: last_id, ..Self::new(key, kind) })
    }

    /// For a key that is absent, or that is deleted before this is saved.
    pub fn new(key: Key, kind: CollectionKind) -> Self {
        let collection = Collection { kind: kind.into(), length: 1, ..Default::default() };
        let (root, changed) = (Node::empty(), BTreeMap::new());
        Self { key, collection, root, last_id: 0, last_stored_id: 0, changed, is_changed: false }
    }

    pub fn key(&self) -> &Key {
        &self.key
    }

    pub fn len(&self) -> u64 {
        self.root.count()
    }

    /// With those of the caller.
    pub fn element_count(&self) -> u64 {
        self.collection.length
    }

    /// All items, if the root has them.
    pub fn only_leaf(&self) -> Option<impl Iterator<Item = (&[u8], &[u8])>> {
        self.root.is_leaf().then(|| self.root.items())
    }

    fn nodes(&self, draft: &mut Draft, ids: &[u64], level: u8) -> Answer<Vec<Node>> {
        let unchanged = ids.iter().filter(|id| !self.changed.contains_key(id));
        let names: Vec<_> = unchanged.map(|&id| name_of(id)).collect();
        let stored = match names.is_empty() {
            true => Vec::new(),
            false => draft.elements(&self.key, self.collection.kind(), &names)?,
        };
        let mut stored = stored.into_iter().map(|bytes| Node::parse(bytes?));
        let node = |id| self.changed.get(id).cloned().unwrap_or_else(|| stored.next()?);
        let nodes = ids.iter().map(node).map(|node| node.filter(|node| node.level() == level));
        nodes.collect::<Option<_>>().ok_or_else(malformed)
    }

    fn child(&self, draft: &mut Draft, parent: &Node, id: u64) -> Answer<Node> {
        self.nodes(draft, &[id], parent.level() - 1)?.pop().ok_or_else(malformed)
    }

    /// Reads the ways to all these keys a level at a time, where each alone would miss.
    pub fn prefetch(&self, draft: &mut Draft, mut keys: Vec<Vec<u8>>) -> Answer<()> {
        if keys.len() < 2 || self.root.is_leaf() {
            return Ok(());
        }
        keys.sort_unstable();
        let mut frontier = vec![(self.root.clone(), &keys[..])];
        for level in (0..self.root.level()).rev() {
            let (mut ids, mut shares) = (Vec::new(), Vec::new());
            for (node, keys) in frontier {
                let child_of = |key: &[u8]| node.child_for(key).map(|(child, _)| child.id);
                for share in keys.chunk_by(|a, b| child_of(a) == child_of(b)) {
                    ids.push(child_of(&share[0]).ok_or_else(malformed)?);
                    shares.push(share);
                }
            }
            frontier = self.nodes(draft, &ids, level)?.into_iter().zip(shares).collect();
        }
        Ok(())
    }

    /// How many keys are less than this one, and its value.
    pub fn find(&self, draft: &mut Draft, key: &[u8]) -> Answer<(u64, Option<Bytes>)> {
        let (mut node, mut rank) = (self.root.clone(), 0u64);
        while !node.is_leaf() {
            let (child, before) = node.child_for(key).ok_or_else(malformed)?;
            rank = rank.saturating_add(before);
            node = self.child(draft, &node, child.id)?;
        }
        let (before, _, value) = node.find(key);
        Ok((rank.saturating_add(before), value))
    }

    pub fn rank(&self, draft: &mut Draft, key: &[u8]) -> Answer<u64> {
        Ok(self.find(draft, key)?.0)
    }

    pub fn get(&self, draft: &mut Draft, key: &[u8]) -> Answer<Option<Bytes>> {
        Ok(self.find(draft, key)?.1)
    }

    /// The ranks of the keys from `from` up to but excluding `to`.
    pub fn ranks(&self, draft: &mut Draft, from: &[u8], to: &[u8]) -> Answer<Range<u64>> {
        let [from, to] = [from, to].map(|key| self.rank(draft, key));
        let from = from?;
        Ok(from..to?.max(from))
    }

    pub fn items(&self, draft: &mut Draft, ranks: Range<u64>) -> Answer<Items> {
        let ranks = ranks.start..ranks.end.min(self.len());
        if ranks.is_empty() {
            return Ok(Items::new());
        }
        draft.afford((ranks.end - ranks.start) as usize)?;
        // Neighbours, and the rank at which the first begins.
        let (mut nodes, mut first) = (vec![self.root.clone()], 0);
        for level in (0..self.root.level()).rev() {
            let (mut ids, mut next): (_, u64) = (Vec::new(), first);
            for Child { id, count, .. } in nodes.iter().flat_map(Node::children) {
                let start = next;
                next = next.saturating_add(count);
                if next <= ranks.start {
                    first = next;
                } else if start < ranks.end {
                    ids.push(id);
                }
            }
            nodes = self.nodes(draft, &ids, level)?;
        }
        let all = nodes.iter().flat_map(|node| node.items().map(move |item| (node, item)));
        let wanted =
            all.skip((ranks.start - first) as usize).take((ranks.end - ranks.start) as usize);
        Ok(wanted.map(|(node, (key, value))| (node.share(key), node.share(value))).collect())
    }

    pub fn insert(&mut self, draft: &mut Draft, key: &[u8], value: &[u8]) -> Answer<()> {
        let root = self.edit(draft, &self.root.clone(), key, Some(value))?;
        self.set_root(draft, root)
    }

    pub fn remove(&mut self, draft: &mut Draft, key: &[u8]) -> Answer<()> {
        let root = self.edit(draft, &self.root.clone(), key, None)?;
        self.set_root(draft, root)
    }

    /// It reads no leaf but those at the range's ends.
    pub fn remove_ranks(&mut self, draft: &mut Draft, ranks: Range<u64>) -> Answer<()> {
        if ranks.is_empty() {
            return Ok(());
        }
        let root = self.cut(draft, &self.root.clone(), ranks)?;
        self.set_root(draft, root)
    }

    /// Returns what the node becomes.
    fn edit(
        &mut self,
        draft: &mut Draft,
        node: &Node,
        key: &[u8],
        value: Option<&[u8]>,
    ) -> Answer<Node> {
        if node.is_leaf() {
            return Ok(node.with(key, value));
        }
        let (child, _) = node.child_for(key).ok_or_else(malformed)?;
        let below = self.child(draft, node, child.id)?;
        let below = self.edit(draft, &below, key, value)?;
        Ok(node.spliced(child.span.clone(), &self.store(child.separator, child.id, below)))
    }

    /// `ranks` count from the node's first item.
    fn cut(&mut self, draft: &mut Draft, node: &Node, ranks: Range<u64>) -> Answer<Node> {
        if node.is_leaf() {
            return Ok(node.without(ranks));
        }
        let (mut kept, mut dropped, mut next) = (Vec::new(), Vec::new(), 0u64);
        for child in node.children() {
            let start = next;
            next = next.saturating_add(child.count);
            if next <= ranks.start || start >= ranks.end {
                node::pack_child(&mut kept, child.separator, child.id, child.count);
            } else if ranks.start <= start && next <= ranks.end {
                dropped.push(child.id);
            } else {
                let below = self.child(draft, node, child.id)?;
                let below =
                    self.cut(draft, &below, ranks.start.saturating_sub(start)..ranks.end - start)?;
                kept.extend(self.store(child.separator, child.id, below));
            }
        }
        for level in (0..node.level()).rev() {
            draft.afford(dropped.len())?;
            let inner = if level > 0 { self.nodes(draft, &dropped, level)? } else { Vec::new() };
            dropped.iter().for_each(|&id| self.drop_node(id));
            dropped = inner.iter().flat_map(Node::children).map(|child| child.id).collect();
        }
        Ok(Node::of(node.level(), &kept))
    }

    /// Returns the entries that stand for the node in its parent: none if it is empty, and several if it
    /// has been split.
    fn store(&mut self, separator: &[u8], id: u64, node: Node) -> Vec<u8> {
        let mut entries = Vec::new();
        if node.is_empty() {
            self.drop_node(id);
        } else if let Some((left, middle, right)) = node.split() {
            let right_id = self.new_id();
            entries =
                [self.store(separator, id, left), self.store(&middle, right_id, right)].concat();
        } else {
            node::pack_child(&mut entries, separator, id, node.count());
            self.changed.insert(id, Some(node));
        }
        entries
    }

    fn set_root(&mut self, draft: &mut Draft, mut root: Node) -> Answer<()> {
        while let Some(id) = root.only_child() {
            root = self.child(draft, &root, id)?;
            self.drop_node(id);
        }
        while root.split().is_some() {
            let (id, level) = (self.new_id(), root.level() + 1);
            root = Node::of(level, &self.store(&[], id, root));
        }
        (self.root, self.is_changed) = (if root.is_empty() { Node::empty() } else { root }, true);
        Ok(())
    }

    fn new_id(&mut self) -> u64 {
        self.collection.length += 1;
        self.last_id += 1;
        self.last_id
    }

    fn drop_node(&mut self, id: u64) {
        self.collection.length = self.collection.length.saturating_sub(1);
        match id <= self.last_stored_id {
            true => self.changed.insert(id, None),
            false => self.changed.remove(&id),
        };
    }

    /// Deletes the key if the tree is empty. `own` are the caller's elements, which add `growth` to the
    /// collection's length.
    pub fn save(mut self, draft: &mut Draft, own: Vec<Element>, growth: i64) {
        if !self.is_changed {
            return;
        }
        if self.root.is_empty() {
            return draft.delete(self.key);
        }
        let root = [&self.last_id.to_le_bytes(), &self.root.bytes()[..]].concat();
        let node = |(id, node): (u64, Option<Node>)| {
            Element::new(name_of(id), node.map(|n| n.bytes().clone()))
        };
        let nodes = self.changed.into_iter().map(node);
        let all =
            [Element::new(Bytes::new(), Some(root.into()))].into_iter().chain(nodes).chain(own);
        self.collection.length = self.collection.length.saturating_add_signed(growth);
        draft.put_elements(&self.key, self.collection, all);
    }
}
