//! One conformance suite for the three engines, and the record format that they share.

use std::sync::Arc;

use bytes::Bytes;
use fastrand::Rng;

use super::*;
use crate::{
    EngineKind, Error, MAX_ENGINE_KEY_BYTES,
    engine::{self, Opening, record},
    sim::{MemoryEngine, Power},
};

/// Small enough that fjall flushes and compacts.
const MEMORY_BYTES: u64 = 4 << 20;

/// Opens the same engine again each time, as after a power cut.
pub(super) type Open = Box<dyn FnMut() -> Arc<dyn Engine>>;

pub(super) fn on_disk(kind: EngineKind) -> Open {
    let (dir, mut opening) = (tempfile::tempdir().unwrap(), Opening::New);
    Box::new(move || {
        let opening = std::mem::replace(&mut opening, Opening::Existing);
        engine::open(kind, dir.path(), MEMORY_BYTES, opening).unwrap()
    })
}

pub(super) fn in_memory() -> Open {
    let power = Power::new(1);
    let engine = MemoryEngine::new(&power);
    Box::new(move || {
        power.cut();
        engine.clone()
    })
}

macro_rules! on_every_engine {
    ($($case:ident),* $(,)?) => {$(
        mod $case {
            use super::*;
            #[test]
            fn fjall() { $case(on_disk(EngineKind::Fjall)) }
            #[test]
            fn sled() { $case(on_disk(EngineKind::Sled)) }
            #[test]
            fn memory() { $case(in_memory()) }
        }
    )*};
}

pub(super) use on_every_engine;

on_every_engine!(
    matches_a_model_across_restarts,
    handles_extreme_keys_and_values,
    holds_more_than_its_memory,
    scans_while_others_write,
);

fn matches_a_model_across_restarts(mut open: Open) {
    let (mut rng, mut model) = (Rng::with_seed(1), Model::new());
    for _ in 0..4 {
        let engine = open();
        assert_eq!(contents(&*engine).unwrap(), model);
        for _ in 0..100 {
            write_both(&*engine, &mut model, random_batch(&mut rng));
            let (from, to) = (random_key(&mut rng), random_key(&mut rng));
            assert_eq!(engine.get(&from).unwrap().as_ref(), model.get(&from));
            let found: Vec<_> = engine.range(&from, &to).map(Result::unwrap).collect();
            let wanted = model.clone().into_iter().filter(|(key, _)| from <= key && *key < to);
            assert_eq!(found, wanted.collect::<Vec<_>>());
        }
        engine.sync().unwrap();
    }
}

fn handles_extreme_keys_and_values(mut open: Open) {
    let (engine, mut model) = (open(), Model::new());
    let too_long = Bytes::from(vec![b'k'; MAX_ENGINE_KEY_BYTES + 1]);
    let large = random_bytes(&mut Rng::with_seed(1), 9 << 20);
    let batch = vec![(too_long.slice(1..), Some(large)), put("empty", ""), ("never".into(), None)];
    write_both(&*engine, &mut model, batch);
    engine.write(&[]).unwrap();
    for key in [Bytes::new(), too_long.clone(), b"\xFFdigest"[..].into(), b"\xFForigin"[..].into()]
    {
        let refused = engine.write(&[put("not", "written"), (key.clone(), None)]);
        assert!(matches!(refused, Err(Error::Invalid(_))));
        assert_eq!(engine.get(&key).unwrap(), None);
    }
    assert_eq!(engine.range(b"", &too_long).count(), 2);
    assert_eq!(engine.range(&too_long, b"z").count(), 0);
    assert_eq!(engine.range(&too_long, &[&too_long[..], b"k"].concat()).count(), 0);
    assert_eq!(engine.range(b"empty", b"empty").count(), 0);
    engine.sync().unwrap();
    drop(engine);
    assert!(contents(&*open()).unwrap() == model);
}

fn holds_more_than_its_memory(mut open: Open) {
    let (engine, mut model, mut rng) = (open(), Model::new(), Rng::with_seed(2));
    for _ in 0..100 {
        let keys = (0..200).map(|_| Bytes::from(format!("key{}", rng.u32(..15_000))));
        let keys: std::collections::BTreeSet<_> = keys.collect();
        let batch = keys.into_iter().map(|key| {
            assert_eq!(engine.get(&key).unwrap().as_ref(), model.get(&key));
            (key, Some(random_bytes(&mut rng, 500)))
        });
        let batch = batch.collect();
        write_both(&*engine, &mut model, batch);
    }
    engine.sync().unwrap();
    drop(engine);
    assert!(contents(&*open()).unwrap() == model);
}

fn scans_while_others_write(mut open: Open) {
    let engine = open();
    let key = |n: u32| Bytes::from(format!("{n:04}"));
    let steady: Batch = (0..200).map(|n| (key(n * 3), Some("steady".into()))).collect();
    engine.write(&steady).unwrap();
    std::thread::scope(|scope| {
        for writer in 1..=2 {
            let engine = &engine;
            scope.spawn(move || {
                (0..200).for_each(|n| {
                    engine.write(&[(key(n * 3 + writer), Some("new".into()))]).unwrap()
                })
            });
        }
        for _ in 0..20 {
            let found: Vec<_> = engine.range(b"0", b"9").map(Result::unwrap).collect();
            assert!(found.is_sorted_by(|a, b| a.0 < b.0));
            assert_eq!(found.iter().filter(|(_, value)| value == "steady").count(), 200);
        }
    });
    engine.sync().unwrap();
    drop(engine);
    assert_eq!(contents(&*open()).unwrap().len(), 600);
}

#[test]
fn a_mutated_or_misplaced_record_never_decodes() {
    let mut rng = Rng::with_seed(3);
    for _ in 0..20_000 {
        let len = rng.usize(..40);
        let (key, value) = (random_key(&mut rng), random_bytes(&mut rng, len));
        let stored = record::encode(&key, &value);
        let (mut other_key, mut other) = (key.to_vec(), stored.to_vec());
        match rng.u8(..4) {
            0 => mutate(&mut rng, &mut other_key),
            1 => other_key.push(other.remove(0)),
            _ => mutate(&mut rng, &mut other),
        }
        let intact = other_key == key && other == stored;
        match record::decode("test", &other_key, &other.into()) {
            Ok(found) => assert!(intact && found == value),
            Err(error) => assert!(!intact && matches!(error, Error::Damaged(_))),
        }
    }
}

#[test]
fn the_record_format_is_stable() {
    assert_eq!(record::encode(b"key", b"value"), b"value\x01\x60\xf1\x27\xd5"[..]);
}

#[test]
fn engine_names_round_trip() {
    for kind in [EngineKind::Fjall, EngineKind::Sled] {
        assert_eq!(kind.to_string().parse::<EngineKind>().unwrap(), kind);
    }
    assert!("rocks".parse::<EngineKind>().unwrap_err().to_string().contains("fjall or sled"));
}
