//! The write-behind layer: one replica's changes in memory, in front of the cache and the engine.
//!
//! A read looks at the open layer, the frozen layers from newest to oldest, the cache, and then
//! the engine. A frozen layer is dropped only after the engine and the cache have its contents, so
//! it hides every key that a checkpoint is changing, and reads need no engine snapshot.

use std::iter::Peekable;
use std::sync::Arc;

use bytes::Bytes;

use crate::layer::{Change, Layer};
use crate::{Cache, Generation, KeyFilter, Result};

/// So short a value is mostly an index's, which only a range reads.
const MAX_INDEX_VALUE_BYTES: usize = 3;

pub struct Store {
    open: Layer,
    frozen: Frozen,
    filter: Option<KeyFilter>,
    /// While a scan makes a new filter: the keys that it may miss.
    unscanned: Option<KeyFilter>,
}

/// Makes a new filter of a store's keys, on any thread, while the store goes on.
pub struct KeyScan {
    frozen: Frozen,
    filter: KeyFilter,
}

/// A store's contents as of one [`Store::freeze`]. They stay so until a later freeze is written.
#[derive(Clone)]
pub struct Frozen {
    /// Oldest first.
    layers: Vec<Arc<Layer>>,
    generation: Generation,
    cache: Arc<Cache>,
}

impl Store {
    pub fn new(generation: Generation, cache: Arc<Cache>) -> Self {
        Self {
            open: Layer::new(cache.hasher()),
            frozen: Frozen { layers: Vec::new(), generation, cache },
            filter: None,
            unscanned: None,
        }
    }

    /// The key's value or absence, if that is known without the disk.
    pub fn get_resident(&self, key: &[u8]) -> Option<Option<Bytes>> {
        if self.filter.as_ref().is_some_and(|filter| !filter.may_have(key)) {
            return Some(None);
        }
        match self.layers().find_map(|layer| layer.get(key)) {
            Some(change) => Some(change.value.clone()),
            None => self.frozen.cache.get(&self.frozen.generation.engine_key(key)),
        }
    }

    /// Caches a value, but not an absence: most of those are met just before a key's first write.
    pub fn get(&self, key: &[u8]) -> Result<Option<Bytes>> {
        self.get_caching(key, false)
    }

    /// Caches an absence too, since a reader may well ask again.
    pub fn get_for_reader(&self, key: &[u8]) -> Result<Option<Bytes>> {
        self.get_caching(key, true)
    }

    fn get_caching(&self, key: &[u8], keeps_absence: bool) -> Result<Option<Bytes>> {
        if let Some(known) = self.get_resident(key) {
            return Ok(known);
        }
        let Frozen { generation, cache, .. } = &self.frozen;
        let key = generation.engine_key(key);
        let value = generation.engine().get(&key)?;
        if keeps_absence || value.is_some() {
            cache.insert(&key, value.clone());
        }
        Ok(value)
    }

    /// Caches what the key is known to hold now, without asking the engine.
    pub fn warm(&self, key: &[u8], value: Option<Bytes>) {
        if self.get_resident(key).is_none() {
            self.frozen.cache.insert(&self.frozen.generation.engine_key(key), value);
        }
    }

    /// Leaves the cache as it is.
    pub fn get_uncached(&self, key: &[u8]) -> Result<Option<Bytes>> {
        let generation = &self.frozen.generation;
        self.get_resident(key)
            .map_or_else(|| generation.engine().get(&generation.engine_key(key)), Ok)
    }

    /// From `from` up to but excluding `to`. Reads the disk, and leaves the cache alone.
    pub fn range(&self, from: &[u8], to: &[u8]) -> Merged<'_> {
        Merged::new(self.layers(), &self.frozen.generation, from, to)
    }

    /// Sets or, with `None`, deletes. `is_new` promises that the key is absent now, so that a
    /// delete before the next freeze cancels out.
    pub fn set(&mut self, key: Bytes, value: Option<Bytes>, is_new: bool) {
        if value.is_some() {
            self.filter
                .iter_mut()
                .chain(&mut self.unscanned)
                .for_each(|filter| filter.insert(&key));
        }
        self.open.set(&key, value, is_new);
    }

    pub fn wants_key_scan(&self) -> bool {
        self.unscanned.is_none() && self.filter.as_ref().is_none_or(KeyFilter::is_full)
    }

    /// Its result is for [`Self::end_key_scan`].
    pub fn start_key_scan(&mut self, filter_bytes: usize) -> KeyScan {
        let empty = || KeyFilter::new(filter_bytes, self.frozen.cache.hasher());
        let (filter, mut unscanned) = (empty(), empty());
        self.open.changes().for_each(|(key, _)| unscanned.insert(key));
        self.unscanned = Some(unscanned);
        KeyScan { frozen: self.frozen.clone(), filter }
    }

    pub fn end_key_scan(&mut self, scanned: Option<KeyFilter>) {
        self.filter = scanned.zip(self.unscanned.take()).map(|(mut filter, unscanned)| {
            filter.merge(&unscanned);
            filter
        });
    }

    pub fn freeze(&mut self) -> Frozen {
        let open = std::mem::replace(&mut self.open, Layer::new(self.frozen.cache.hasher()));
        self.frozen.layers.push(Arc::new(open));
        self.frozen.clone()
    }

    /// Drops the layers of a freeze that has been [written](Frozen::write).
    pub fn release(&mut self, written: &Frozen) {
        self.frozen.layers.retain(|own| !written.layers.iter().any(|l| Arc::ptr_eq(l, own)));
    }

    /// The memory held by changes that no checkpoint has released.
    pub fn dirty_bytes(&self) -> usize {
        self.layers().map(|layer| layer.bytes).sum()
    }

    pub fn generation(&self) -> u64 {
        self.frozen.generation()
    }

    /// Newest first.
    fn layers(&self) -> impl Iterator<Item = &Layer> {
        std::iter::once(&self.open).chain(self.frozen.newest_first())
    }
}

impl KeyScan {
    pub fn generation(&self) -> u64 {
        self.frozen.generation()
    }

    /// `None` if there are too many keys. So it is after a failed read, which whoever needs that record
    /// will meet too.
    pub fn run(self) -> Option<KeyFilter> {
        let Self { frozen: Frozen { layers, generation, .. }, mut filter } = self;
        // These come first, since a checkpoint may move a key to where the scan has already been.
        for layer in layers {
            let present = layer.changes().filter(|(_, change)| change.value.is_some());
            present.for_each(|(key, _)| filter.insert(key));
        }
        for pair in generation.range(&[], Generation::END_KEY) {
            filter.insert(&pair.ok().filter(|_| !filter.is_crowded())?.0);
        }
        Some(filter)
    }
}

impl Frozen {
    /// Every key and value.
    pub fn all(&self) -> Merged<'_> {
        self.all_from(&[])
    }

    pub fn all_from(&self, key: &[u8]) -> Merged<'_> {
        Merged::new(self.newest_first(), &self.generation, key, Generation::END_KEY)
    }

    /// A store for reading on from here, whose own changes go nowhere. It has its own `cache`,
    /// since the shared one follows the engine.
    pub fn fork(&self, cache: Arc<Cache>) -> Store {
        let open = Layer::new(cache.hasher());
        Store { open, frozen: Self { cache, ..self.clone() }, filter: None, unscanned: None }
    }

    pub fn generation(&self) -> u64 {
        self.generation.number()
    }

    /// Each changed key's latest value, in order.
    pub fn changes(&self) -> impl Iterator<Item = (&[u8], &Option<Bytes>)> {
        self.latest().into_iter().map(|(key, change)| (key, &change.value))
    }

    fn latest(&self) -> Vec<(&[u8], &Change)> {
        let mut latest = Vec::from_iter(self.newest_first().flat_map(Layer::changes));
        // Stable, so that the newest is kept.
        latest.sort_by_key(|&(key, _)| key);
        latest.dedup_by_key(|&mut (key, _)| key);
        latest
    }

    /// Writes the changes and `header` in one atomic batch. Does not sync.
    pub fn write(&self, header: Bytes) -> Result<()> {
        let latest = self.latest();
        let changes = latest.iter().map(|&(key, change)| (key, change.value.clone()));
        let has_spare_room = self.cache.has_spare_room();
        for ((key, value), (_, change)) in
            self.generation.write(changes, header)?.into_iter().zip(&latest)
        {
            // Many new or deleted keys are never read, and would only push out those that are.
            match value {
                Some(ref new) if has_spare_room && new.len() > MAX_INDEX_VALUE_BYTES => {
                    self.cache.insert(&key, value)
                }
                _ if change.is_new => self.cache.remove(&key),
                Some(_) => self.cache.insert(&key, value),
                None => self.cache.note_deleted(&key),
            }
        }
        Ok(())
    }

    fn newest_first(&self) -> impl Iterator<Item = &Layer> {
        self.layers.iter().rev().map(Arc::as_ref)
    }
}

type Source<'a> = Peekable<Box<dyn Iterator<Item = Result<(Bytes, Option<Bytes>)>> + 'a>>;

/// Keys and values in order, from layers over an engine.
pub struct Merged<'a> {
    /// Newest first.
    sources: Vec<Source<'a>>,
}

impl<'a> Merged<'a> {
    fn new(
        layers: impl Iterator<Item = &'a Layer>,
        generation: &'a Generation,
        from: &[u8],
        to: &[u8],
    ) -> Self {
        let mut sources: Vec<Box<dyn Iterator<Item = _>>> = Vec::new();
        for layer in layers {
            sources.push(Box::new(layer.range(from, to).map(Ok)));
        }
        let stored = generation.range(from, to);
        sources.push(Box::new(stored.map(|pair| pair.map(|(key, value)| (key, Some(value))))));
        Self { sources: sources.into_iter().map(Iterator::peekable).collect() }
    }
}

impl Iterator for Merged<'_> {
    type Item = Result<(Bytes, Bytes)>;

    fn next(&mut self) -> Option<Self::Item> {
        loop {
            // An error sorts first, and of equal keys the newest does.
            let heads = self.sources.iter_mut().enumerate().filter_map(|(i, source)| {
                Some((source.peek()?.as_ref().ok().map(|(key, _)| key), i))
            });
            let (_, first) = heads.min()?;
            let (key, value) = match self.sources[first].next()? {
                Ok(pair) => pair,
                Err(error) => return Some(Err(error)),
            };
            for older in &mut self.sources[first + 1..] {
                older.next_if(|pair| matches!(pair, Ok((hidden, _)) if *hidden == key));
            }
            if let Some(value) = value {
                return Some(Ok((key, value)));
            }
        }
    }
}
