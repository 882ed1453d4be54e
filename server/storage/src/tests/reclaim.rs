//! Engines give space back, and lose nothing while they do.

use super::*;
use crate::{
    DataDir,
    EngineKind::{self, Fjall, Sled},
};

const DISK_BYTES: u64 = 400 << 20;

fn open(path: &Path, kind: EngineKind) -> DataDir {
    let mut data = DataDir::open(path, kind, 16 << 20, 4096).unwrap();
    data.migration.take().into_iter().for_each(|migration| migration.run().unwrap());
    data
}

fn key(number: usize) -> Bytes {
    format!("key{number:06}").into()
}

/// Writes 24 MB, and deletes all but a twentieth.
fn make_garbage(engine: &dyn Engine, model: &mut Model, value_bytes: usize) -> u64 {
    let (mut rng, numbers) = (Rng::with_seed(1), Vec::from_iter(0..24_000_000 / value_bytes));
    for chunk in numbers.chunks(500) {
        let puts = chunk.iter().map(|&n| (key(n), Some(random_bytes(&mut rng, value_bytes))));
        write_both(engine, model, puts.collect());
    }
    engine.sync().unwrap();
    let data_bytes = engine.space().data_bytes();
    for chunk in numbers.chunks(500) {
        let deletes = chunk.iter().filter(|&n| n % 20 != 0).map(|&n| (key(n), None));
        write_both(engine, model, deletes.collect());
    }
    data_bytes
}

#[test]
fn deleted_records_give_their_space_back() {
    for (kind, value_bytes) in [(Fjall, 2_000), (Sled, 2_000), (Sled, 100_000)] {
        let (dir, mut model) = (tempfile::tempdir().unwrap(), Model::new());
        let data = open(dir.path(), kind);
        let full_bytes = make_garbage(&*data.engine, &mut model, value_bytes);
        while data.engine.reclaim(DISK_BYTES).unwrap() {}
        assert!(data.engine.space().data_bytes() < full_bytes / 10, "{kind}");
        // fjall's journal goes only once it has 64 MB.
        let mut files = read_tree(&dir.path().join("engine"));
        files.retain(|name, _| name.extension().is_none_or(|extension| extension != "jnl"));
        let bytes: usize = files.values().map(Vec::len).sum();
        assert!(bytes < 8_000_000, "{kind} has {bytes} bytes");
        assert!(contents(&*data.engine).unwrap() == model);
        data.engine.sync().unwrap();
        drop(data);
        assert!(contents(&*open(dir.path(), kind).engine).unwrap() == model);
    }
}

/// fjall may write such a table out in full again, and then needs the room.
#[test]
fn data_that_fjall_has_compressed_counts_in_full() {
    let dir = tempfile::tempdir().unwrap();
    let data = open(dir.path(), Fjall);
    let value = Some(Bytes::from(vec![7; 10_000]));
    for _ in 0..4 {
        data.engine.write(&Vec::from_iter((0..500).map(|n| (key(n), value.clone())))).unwrap();
    }
    while data.engine.reclaim(DISK_BYTES).unwrap() {}
    let tables = read_tree(&dir.path().join("engine/keyspaces"));
    assert!(tables.values().map(Vec::len).sum::<usize>() < 1_000_000, "they are compressed");
    let bytes = data.engine.space().data_bytes();
    assert!((5_000_000..5_100_000).contains(&bytes), "{bytes}");
    data.engine.sync().unwrap();
    drop(data);
    assert!(open(dir.path(), Fjall).engine.space().data_bytes() >= bytes * 9 / 10);
}

#[test]
fn after_a_start_overwritten_records_do_not_keep_fjall_full() {
    let (dir, small_disk_bytes) = (tempfile::tempdir().unwrap(), 128 << 20);
    let data = open(dir.path(), Fjall);
    let value = Some(random_bytes(&mut Rng::with_seed(3), 10_000));
    for _ in 0..3 {
        data.engine.write(&Vec::from_iter((0..500).map(|n| (key(n), value.clone())))).unwrap();
    }
    data.engine.sync().unwrap();
    drop(data);
    let data = open(dir.path(), Fjall);
    assert!(data.engine.space().data_bytes() > data.engine.space().capacity(small_disk_bytes));
    while data.engine.reclaim(small_disk_bytes).unwrap() {}
    let bytes = data.engine.space().data_bytes();
    assert!((5_000_000..5_100_000).contains(&bytes), "{bytes}");
}

#[test]
fn a_crash_at_any_step_of_sleds_rewrite_loses_nothing() {
    let (dir, mut model, mut rng) = (tempfile::tempdir().unwrap(), Model::new(), Rng::with_seed(2));
    let data = open(dir.path(), Sled);
    let engine = &*data.engine;
    make_garbage(engine, &mut model, 400);
    let mut steps = 0;
    while engine.reclaim(DISK_BYTES).unwrap() {
        // Changes on both sides of what is copied, to small records and to those in files.
        let changes = (0..30).map(|_| {
            let bytes = [0, 100, 10_000][rng.usize(..3)];
            (key(rng.usize(..60) * 1_000), (bytes > 0).then(|| random_bytes(&mut rng, bytes)))
        });
        write_both(engine, &mut model, BTreeMap::from_iter(changes).into_iter().collect());
        engine.sync().unwrap();
        let crashed = write_tree(&read_tree(dir.path()));
        assert!(contents(&*open(crashed.path(), Sled).engine).unwrap() == model, "step {steps}");
        steps += 1;
    }
    assert!(steps >= 2 && contents(engine).unwrap() == model, "{steps}");
}

#[test]
fn sled_reports_a_large_value_that_is_missing_or_changed() {
    let dir = tempfile::tempdir().unwrap();
    let data = open(dir.path(), Sled);
    data.engine.write(&[(key(0), Some(vec![7; 10_000].into()))]).unwrap();
    data.engine.sync().unwrap();
    drop(data);
    let (whole, name) = (read_tree(dir.path()), Path::new("engine/values/0"));
    let (mut missing, mut changed) = (whole.clone(), whole);
    missing.remove(name).unwrap();
    changed.get_mut(name).unwrap()[5] ^= 1;
    for files in [missing, changed] {
        let dir = write_tree(&files);
        let opened = DataDir::open(dir.path(), Sled, 16 << 20, 4096);
        let error = opened.and_then(|data| contents(&*data.engine)).unwrap_err();
        assert!(matches!(error, crate::Error::Damaged(_)), "{error}");
    }
}
