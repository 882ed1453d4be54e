//! The simulated faults: a gentle simulator would make every test on it worthless.

use std::collections::BTreeSet;

use super::{contents, put};
use crate::{
    Disk, Engine, Error,
    sim::{Fault, MemoryEngine, Power, SimDisk},
};

/// What a power cut leaves of a synced file with two unsynced writes, and of unsynced names.
fn after_cut(seed: u64) -> (Vec<u8>, Vec<String>) {
    let power = Power::new(seed);
    let disk = SimDisk::new(&power);
    let file = disk.create("file").unwrap();
    file.write_at(0, b"kept....").unwrap();
    file.sync().unwrap();
    disk.sync_dir().unwrap();
    file.write_at(4, b"aa").unwrap();
    file.write_at(6, b"bb").unwrap();
    disk.create("x").unwrap();
    disk.create("y").unwrap();
    power.cut();
    (disk.open("file").unwrap().read_all().unwrap(), disk.list().unwrap())
}

#[test]
fn a_cut_drops_tears_and_reorders_only_what_was_unsynced() {
    let (files, listings): (BTreeSet<_>, BTreeSet<_>) = (0..200).map(after_cut).unzip();
    assert!(files.iter().all(|bytes| bytes.starts_with(b"kept")));
    for outcome in ["kept....", "keptaabb", "kepta...", "kept..bb"] {
        assert!(files.contains(outcome.as_bytes()), "never saw {outcome}");
    }
    assert_eq!(listings.len(), 4);
    assert!((0..50).all(|seed| after_cut(seed) == after_cut(seed)));
}

#[test]
fn a_fault_fails_every_call_until_restored() {
    let power = Power::new(1);
    let (disk, engine) = (SimDisk::new(&power), MemoryEngine::new(&power));
    power.fail_after(2, Fault::DiskFull);
    let file = disk.create("file").unwrap();
    engine.write(&[put("k", "v")]).unwrap();
    assert!(!power.tripped());
    let message = file.write_at(0, b"x").unwrap_err().to_string();
    assert!(message.contains("\"file\"") && message.contains("free some space and restart"));
    assert!(power.tripped() && disk.list().is_err() && engine.get(b"k").is_err());
    power.restore();
    assert_eq!(engine.get(b"k").unwrap().unwrap(), "v");
}

#[test]
fn a_failed_sync_can_leave_readable_bytes_that_never_become_durable() {
    let deceives = |seed| {
        let power = Power::new(seed);
        let disk = SimDisk::new(&power);
        let file = disk.create("file").unwrap();
        disk.sync_dir().unwrap();
        file.write_at(0, b"data").unwrap();
        power.fail_after(0, Fault::IoError);
        file.sync().unwrap_err();
        power.restore();
        file.sync().unwrap();
        let readable = file.read_all().unwrap() == b"data";
        power.cut();
        readable && file.read_all().unwrap() != b"data"
    };
    assert!((0..50).any(deceives));
}

#[test]
fn the_memory_engine_loses_only_a_suffix_of_whole_batches() {
    let survivors = |roll_back: bool| -> BTreeSet<_> {
        let survivor = |seed| {
            let power = Power::new(seed);
            let engine = MemoryEngine::new(&power);
            for value in ["1", "2", "3", "4", "5"] {
                engine.write(&[put("a", value), put("b", value)]).unwrap();
                if value <= "3" {
                    engine.sync().unwrap();
                }
            }
            if roll_back {
                assert!(engine.roll_back());
            }
            power.cut();
            assert_eq!(engine.get(b"a").unwrap(), engine.get(b"b").unwrap());
            engine.get(b"a").unwrap().unwrap_or_default()
        };
        (0..50).map(survivor).collect()
    };
    assert_eq!(Vec::from_iter(survivors(false)), ["3", "4", "5"]);
    assert_eq!(Vec::from_iter(survivors(true)), ["", "1", "2"]);
}

#[test]
fn a_flipped_record_is_damage() {
    for seed in 0..50 {
        let engine = MemoryEngine::new(&Power::new(seed));
        assert!(!engine.flip_byte());
        engine.write(&[put("key", "value")]).unwrap();
        assert!(engine.flip_byte());
        assert!(matches!(engine.get(b"key"), Err(Error::Damaged(_))));
        assert!(matches!(contents(&*engine), Err(Error::Damaged(_))));
    }
}
