//! A Bloom filter that grows by *layers*, each larger and stricter than the last, so that their error
//! rates add up to the filter's (Almeida and others, "Scalable Bloom Filters", 2007).
//!
//! A stored format. The element with the empty name is the [`Shape`]. Each other is a page of a layer,
//! named by their numbers in 1 and 4 bytes. An item's bits in a layer are on one page, and are drawn
//! from its SHA-256. A page with no bit set is not stored.

use std::collections::BTreeMap;
use std::f64::consts::LN_2;

use bytes::Bytes;
use prost::Message;
use ring::digest::{SHA256, digest};
use ringkeep_proto::limits::MAX_BLOOM_BYTES;
use ringkeep_proto::v1::{Collection, CollectionKind, Element};

use crate::call::{Answer, error};
use crate::draft::{Draft, Key};
use crate::tree::malformed;

const KIND: CollectionKind = CollectionKind::Filter;
const PAGE_BYTES: u64 = 4 << 10;
const MAX_LAYERS: usize = 64;
/// Pages fill unevenly, which takes this much more room.
const SLACK: f64 = 1.05;

#[derive(Clone, PartialEq, Message)]
pub struct Shape {
    #[prost(double, tag = "1")]
    pub error_rate: f64,
    /// Of the first layer.
    #[prost(uint64, tag = "2")]
    pub capacity: u64,
    /// How many times as many items each next layer holds, or 0 if there is none.
    #[prost(uint64, tag = "3")]
    pub expansion: u64,
    #[prost(fixed64, tag = "4")]
    pub items: u64,
    #[prost(message, repeated, tag = "5")]
    pub layers: Vec<Layer>,
}

#[derive(Clone, Copy, PartialEq, Message)]
pub struct Layer {
    #[prost(uint64, tag = "1")]
    capacity: u64,
    #[prost(uint32, tag = "2")]
    pages: u32,
    #[prost(uint32, tag = "3")]
    page_bytes: u32,
    #[prost(uint32, tag = "4")]
    hashes: u32,
}

/// Its changes reach the draft only when it is saved.
pub struct Filter {
    key: Key,
    pub shape: Shape,
    collection: Collection,
    changed: BTreeMap<Bytes, Vec<u8>>,
}

impl Layer {
    /// The name of the item's page, and its bits there.
    fn bits(self, number: usize, item: &[u8]) -> (Bytes, impl Iterator<Item = usize> + use<>) {
        let digest = digest(&SHA256, item);
        let [page, start, ..] = digest.as_ref().as_chunks().0 else {
            unreachable!("it has 32 bytes")
        };
        let page = (u64::from_le_bytes(*page) % u64::from(self.pages)) as u32;
        let mut state = u64::from_le_bytes(*start).wrapping_add(number as u64);
        let bit = move |_| {
            state = (state ^ state >> 31).wrapping_mul(0x9e37_79b9_7f4a_7c15).wrapping_add(1);
            (((state >> 32) * 8 * u64::from(self.page_bytes)) >> 32) as usize
        };
        ([&[number as u8][..], &page.to_be_bytes()].concat().into(), (0..self.hashes).map(bit))
    }

    fn is_sound(&self) -> bool {
        self.pages > 0 && (1..=PAGE_BYTES).contains(&self.page_bytes.into()) && self.hashes < 2_048
    }
}

impl Shape {
    pub fn total_capacity(&self) -> u64 {
        self.layers.iter().fold(0, |sum, layer| sum.saturating_add(layer.capacity))
    }

    pub fn bytes(&self) -> u64 {
        self.layers.iter().map(|layer| u64::from(layer.pages) * u64::from(layer.page_bytes)).sum()
    }

    fn add_layer(&mut self) -> Answer<()> {
        let capacity = match self.layers.last() {
            None => self.capacity,
            Some(_) if self.expansion == 0 => return Err(error("non scaling filter is full")),
            Some(last) => last.capacity.saturating_mul(self.expansion),
        };
        let halvings = self.layers.len() as f64 + f64::from(self.expansion > 0);
        let hashes = halvings - self.error_rate.log2();
        let bytes = ((capacity as f64 * hashes / LN_2 * SLACK / 8.0) as u64).max(8);
        if self.layers.len() >= MAX_LAYERS || bytes > MAX_BLOOM_BYTES.saturating_sub(self.bytes()) {
            return Err(error("the filter would pass the limit of 256 MiB or 64 layers"));
        }
        let pages = bytes.div_ceil(PAGE_BYTES);
        let (page_bytes, hashes) = (bytes.div_ceil(pages) as u32, hashes.ceil() as u32);
        self.layers.push(Layer { capacity, pages: pages as u32, page_bytes, hashes });
        Ok(())
    }
}

impl Filter {
    pub fn load(draft: &mut Draft, key: Key) -> Answer<Option<Self>> {
        let stored = draft.element(&key, KIND, &Bytes::new())?;
        let collection = draft.collection(&key, KIND)?;
        if collection.length == 0 {
            return Ok(None);
        }
        let is_sound = |shape: &Shape| {
            shape.layers.len() <= MAX_LAYERS && shape.layers.iter().all(Layer::is_sound)
        };
        let shape = stored.and_then(|bytes| Shape::decode(bytes).ok()).filter(is_sound);
        let shape = shape.ok_or_else(malformed)?;
        Ok(Some(Self { key, shape, collection, changed: BTreeMap::new() }))
    }

    /// For a key that is absent.
    pub fn new(key: Key, mut shape: Shape) -> Answer<Self> {
        let collection = Collection { kind: KIND.into(), length: 1, ..Default::default() };
        shape.add_layer().map(|()| Self { key, shape, collection, changed: BTreeMap::new() })
    }

    /// Reads the pages of all these at once.
    pub fn prefetch(&self, draft: &mut Draft, items: &[Bytes]) -> Answer<()> {
        let layers = self.shape.layers.iter().enumerate();
        draft.afford(items.len().saturating_mul(layers.len()))?;
        let pages =
            layers.flat_map(|(at, layer)| items.iter().map(move |item| layer.bits(at, item).0));
        draft.elements(&self.key, KIND, &Vec::from_iter(pages)).map(drop)
    }

    pub fn may_have(&self, draft: &mut Draft, item: &[u8]) -> Answer<bool> {
        for (at, layer) in self.shape.layers.iter().enumerate() {
            let (name, mut bits) = layer.bits(at, item);
            let stored = draft.element(&self.key, KIND, &name)?.unwrap_or_default();
            let page = self.changed.get(&name).map_or(&stored[..], |page| page);
            if bits.all(|bit| page.get(bit / 8).is_some_and(|byte| byte >> (bit % 8) & 1 == 1)) {
                return Ok(true);
            }
        }
        Ok(false)
    }

    /// Returns whether it was new.
    pub fn add(&mut self, draft: &mut Draft, item: &[u8]) -> Answer<bool> {
        if self.may_have(draft, item)? {
            return Ok(false);
        }
        if self.shape.items >= self.shape.total_capacity() {
            self.shape.add_layer()?;
        }
        let (at, &layer) =
            self.shape.layers.iter().enumerate().next_back().ok_or_else(malformed)?;
        let (name, bits) = layer.bits(at, item);
        if !self.changed.contains_key(&name) {
            draft.afford_bytes(layer.page_bytes as usize)?;
            let stored = draft.element(&self.key, KIND, &name)?;
            self.collection.length += u64::from(stored.is_none());
            self.changed.insert(name.clone(), stored.unwrap_or_default().into());
        }
        let page = self.changed.entry(name).or_default();
        page.resize(layer.page_bytes as usize, 0);
        bits.for_each(|bit| page[bit / 8] |= 1 << (bit % 8));
        self.shape.items += 1;
        Ok(true)
    }

    pub fn save(self, draft: &mut Draft) {
        let all = self.changed.into_iter().chain([(Bytes::new(), self.shape.encode_to_vec())]);
        let elements = all.map(|(name, value)| Element::new(name, Some(value.into())));
        draft.put_elements(&self.key, self.collection, elements);
    }
}

#[test]
fn a_filter_that_has_grown_has_every_item_and_keeps_its_error_rate() {
    let (key, draft) = (Key { namespace: "".into(), name: "k".into() }, &mut Draft::new(0));
    draft.pace = crate::draft::Pace::Long;
    draft.delete(key.clone());
    let shape = Shape { error_rate: 0.01, capacity: 100, expansion: 2, ..Shape::default() };
    let mut filter = Filter::new(key.clone(), shape).unwrap();
    (0..20_000u32).for_each(|n| _ = filter.add(draft, &n.to_le_bytes()).unwrap());
    filter.save(draft);
    let filter = Filter::load(draft, key).unwrap().unwrap();
    let mut count = |range: std::ops::Range<u32>| {
        range.filter(|n| filter.may_have(draft, &n.to_le_bytes()).unwrap()).count()
    };
    assert_eq!((count(0..20_000), filter.shape.layers.len()), (20_000, 8));
    assert!(count(20_000..70_000) <= 500);
}
