//! The write-behind layer and generations, as part of every engine's conformance suite.

use super::engine::{Open, in_memory, on_disk, on_every_engine};
use super::*;
use crate::{Cache, EngineKind, Frozen, Generation, KeyScan, Store};

/// A few entries, so that hits, misses and evictions are all common.
const CACHE_BYTES: u64 = 8 << 10;

on_every_engine!(
    stores_match_a_model_at_every_stage_of_a_checkpoint,
    a_scan_of_a_frozen_state_is_unmoved_by_its_checkpoint,
    a_generation_is_removed_in_steps_and_alone,
);

fn scan(frozen: &Frozen) -> Model {
    let pairs: Vec<_> = frozen.all().map(Result::unwrap).collect();
    assert!(pairs.is_sorted_by(|a, b| a.0 < b.0));
    pairs.into_iter().collect()
}

/// A store, and what it should hold at each stage.
struct Modelled {
    store: Store,
    model: Model,
    /// Freezes that may still be scanned, oldest first.
    freezes: Vec<(Frozen, Model)>,
    unreleased: Option<Frozen>,
    scan: Option<KeyScan>,
    /// The engine's header and contents.
    written: (Bytes, Model),
}

impl Modelled {
    fn step(&mut self, rng: &mut Rng) {
        match rng.u8(..20) {
            0 | 1 => self.freezes.push((self.store.freeze(), self.model.clone())),
            2 if !self.freezes.is_empty() => {
                // The freezes before it were only for scans.
                self.freezes.drain(..rng.usize(..self.freezes.len()));
                let (frozen, model) = self.freezes[0].clone();
                self.written = (random_bytes(rng, 8), model);
                frozen.write(self.written.0.clone()).unwrap();
                self.unreleased = Some(frozen);
            }
            3 => self.unreleased.take().iter().for_each(|frozen| self.store.release(frozen)),
            // The smaller filter is too small, which leaves the store without one.
            4 if rng.u8(..3) == 0 => match self.scan.take() {
                Some(scan) => self.store.end_key_scan(scan.run()),
                None => self.scan = Some(self.store.start_key_scan([8, 1_024][rng.usize(..2)])),
            },
            _ => {
                let (key, len) = (short_key(rng), [0, 10, 100, 3_000][rng.usize(..4)]);
                let value = (rng.u8(..3) > 0).then(|| random_bytes(rng, len));
                let old = match value.clone() {
                    Some(value) => self.model.insert(key.clone(), value),
                    None => self.model.remove(&key),
                };
                self.store.set(key, value, old.is_none() && rng.bool());
            }
        }
    }

    /// Returns whether the point read needed the engine.
    fn check(&self, rng: &mut Rng) -> bool {
        let (from, to) = (short_key(rng), short_key(rng));
        let (resident, wanted) = (self.store.get_resident(&from), self.model.get(&from).cloned());
        assert!(resident.as_ref().is_none_or(|resident| *resident == wanted));
        assert_eq!(self.store.get(&from).unwrap(), wanted);
        let found: Vec<_> = self.store.range(&from, &to).map(Result::unwrap).collect();
        let wanted = self.model.clone().into_iter().filter(|(key, _)| from <= key && *key < to);
        assert_eq!(found, wanted.collect::<Vec<_>>());
        if let Some((frozen, model)) = rng.choice(&self.freezes) {
            assert_eq!(scan(frozen), *model);
        }
        resident.is_none()
    }
}

fn short_key(rng: &mut Rng) -> Bytes {
    random_key(rng).iter().copied().take(rng.usize(..=3)).collect()
}

fn stores_match_a_model_at_every_stage_of_a_checkpoint(mut open: Open) {
    let mut rng = Rng::with_seed(1);
    // Neighbours, which share the engine and the cache.
    let numbers = [255, 256];
    let mut durable: [(Bytes, Model); 2] = Default::default();
    for restart in 0..4 {
        let (engine, cache) = (open(), Cache::new(CACHE_BYTES, restart));
        if restart > 0 {
            let headers = numbers.into_iter().zip(durable.clone().map(|(header, _)| header));
            assert_eq!(Generation::list(&*engine).unwrap(), headers.collect::<Vec<_>>());
        }
        let mut stores = [0, 1].map(|i| Modelled {
            store: Store::new(Generation::new(engine.clone(), numbers[i]), cache.clone()),
            model: durable[i].1.clone(),
            freezes: Vec::new(),
            unreleased: None,
            scan: None,
            written: durable[i].clone(),
        });
        let mut from_engine = 0;
        for _ in 0..1_500 {
            stores[rng.usize(..2)].step(&mut rng);
            from_engine += u32::from(stores[rng.usize(..2)].check(&mut rng));
        }
        assert!((100..1_400).contains(&from_engine), "{from_engine} reads needed the engine");

        // One store stops cleanly, and the other loses what it has not written.
        let Modelled { store, model, written, .. } = &mut stores[restart as usize % 2];
        let frozen = store.freeze();
        frozen.write("last".into()).unwrap();
        assert!(store.dirty_bytes() > 0);
        store.release(&frozen);
        assert_eq!(store.dirty_bytes(), 0);
        *written = ("last".into(), model.clone());
        engine.sync().unwrap();
        durable = stores.map(|store| store.written);
    }
}

fn a_scan_of_a_frozen_state_is_unmoved_by_its_checkpoint(mut open: Open) {
    let mut store = Store::new(Generation::new(open(), 1), Cache::new(CACHE_BYTES, 0));
    let (mut rng, mut model) = (Rng::with_seed(2), Model::new());
    for _ in 0..50 {
        for (key, value) in random_batch(&mut rng) {
            model.remove(&key);
            model.extend(value.clone().map(|value| (key.clone(), value)));
            store.set(key, value, false);
        }
        let frozen = store.freeze();
        let mut pairs = frozen.all().map(Result::unwrap);
        let mut found: Vec<_> = pairs.by_ref().take(rng.usize(..=model.len())).collect();
        frozen.write(Bytes::new()).unwrap();
        store.release(&frozen);
        store.set("later".into(), Some("unseen".into()), true);
        found.extend(pairs);
        assert_eq!(found, Vec::from_iter(model.clone()));

        // A new key that is deleted before the next freeze leaves nothing to write.
        store.set("later".into(), None, false);
        assert_eq!(store.dirty_bytes(), 0);
    }
}

fn a_generation_is_removed_in_steps_and_alone(mut open: Open) {
    let engine = open();
    let fill = |number, keys: u32| {
        let keys: Vec<_> = (0..keys).map(u32::to_be_bytes).collect();
        let generation = Generation::new(engine.clone(), number);
        generation.write(keys.iter().map(|key| (&key[..], Some("v".into()))), "h".into()).unwrap();
        generation
    };
    fill(1, 3);
    fill(3, 3);
    let neighbours = contents(&*engine).unwrap();
    assert!(!fill(2, 9_000).remove_step(&mut Bytes::new()).unwrap());
    engine.sync().unwrap();
    drop(engine);

    // A half-removed generation is still listed, so a restart finishes the job.
    let engine = open();
    let numbers = Generation::list(&*engine).unwrap().into_iter().map(|(number, _)| number);
    assert_eq!(Vec::from_iter(numbers), [1, 2, 3]);
    let (generation, mut from) = (Generation::new(engine.clone(), 2), Bytes::new());
    assert_eq!([(); 2].map(|()| generation.remove_step(&mut from).unwrap()), [false, true]);
    assert_eq!(contents(&*engine).unwrap(), neighbours);
}

#[test]
fn memory_knows_nearly_every_absent_key_once_the_keys_are_scanned() {
    let engine = crate::sim::MemoryEngine::new(&crate::sim::Power::new(0));
    let mut store = Store::new(Generation::new(engine, 1), Cache::new(0, 0));
    let key = |number: u32| Bytes::from(number.to_string());
    (0..5_000).for_each(|number| store.set(key(number), Some(Bytes::new()), true));
    let frozen = store.freeze();
    frozen.write(Bytes::new()).unwrap();
    store.release(&frozen);
    let scanned = store.start_key_scan(10_000).run();
    store.end_key_scan(scanned);
    let known = |number| store.get_resident(&key(number)) == Some(None);
    assert!(!(0..5_000).any(known));
    assert!((5_000..15_000).filter(|&number| known(number)).count() > 9_800);
}
