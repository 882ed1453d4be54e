//! Tests of the crate's interfaces, each over every implementation. The log's are beside it.

mod cache;
mod data_dir;
mod disk;
mod engine;
mod engine_damage;
mod reclaim;
mod sim;
mod store;

use std::{
    collections::BTreeMap,
    fs,
    path::{Path, PathBuf},
};

use bytes::Bytes;
use fastrand::Rng;

use crate::{Engine, Result};

type Batch = Vec<(Bytes, Option<Bytes>)>;
type Model = BTreeMap<Bytes, Bytes>;
type Files = BTreeMap<PathBuf, Vec<u8>>;

pub(crate) fn random_bytes(rng: &mut Rng, len: usize) -> Bytes {
    let mut bytes = vec![0; len];
    rng.fill(&mut bytes);
    bytes.into()
}

/// Flips, cuts, grows, zeroes or moves some bytes.
pub(crate) fn mutate(rng: &mut Rng, bytes: &mut Vec<u8>) {
    for _ in 0..rng.usize(1..4) {
        let at = rng.usize(..=bytes.len());
        let end = bytes.len().min(at + rng.usize(1..80));
        match rng.u8(..6) {
            0 => bytes.truncate(at),
            1 => bytes.insert(at, rng.u8(..)),
            2 => bytes[at..end].fill([0, 0xFF][rng.usize(..2)]),
            3 => {
                let to = rng.usize(..=bytes.len() - (end - at));
                bytes.copy_within(at..end, to);
            }
            _ => bytes.iter_mut().skip(at).take(1).for_each(|byte| *byte ^= rng.u8(1..)),
        }
    }
}

fn put(key: &'static str, value: &'static str) -> (Bytes, Option<Bytes>) {
    (key.into(), Some(value.into()))
}

fn random_key(rng: &mut Rng) -> Bytes {
    (0..rng.usize(1..=4)).map(|_| [0, 1, b'a', 0xFE][rng.usize(..4)]).collect()
}

fn random_batch(rng: &mut Rng) -> Batch {
    let changes = (0..rng.usize(1..20)).map(|_| {
        let len = rng.usize(..200);
        (random_key(rng), (rng.u8(..4) > 0).then(|| random_bytes(rng, len)))
    });
    changes.collect::<BTreeMap<_, _>>().into_iter().collect()
}

fn write_both(engine: &dyn Engine, model: &mut Model, batch: Batch) {
    engine.write(&batch).unwrap();
    for (key, value) in batch {
        match value {
            Some(value) => model.insert(key, value),
            None => model.remove(&key),
        };
    }
}

fn contents(engine: &dyn Engine) -> Result<Model> {
    engine.range(b"", b"\xFF\xFF").collect()
}

/// Every file under `dir`, by relative path. A directory is an empty entry that ends in `/DIRECTORY`.
fn read_tree(dir: &Path) -> Files {
    let mut files = Files::new();
    for entry in fs::read_dir(dir).unwrap().map(|entry| entry.unwrap()) {
        let name = PathBuf::from(entry.file_name());
        if entry.path().is_dir() {
            files.insert(name.join("DIRECTORY"), vec![]);
            let inside = read_tree(&entry.path());
            files.extend(inside.into_iter().map(|(path, bytes)| (name.join(path), bytes)));
        } else {
            files.insert(name, fs::read(entry.path()).unwrap());
        }
    }
    files
}

fn write_tree(files: &Files) -> tempfile::TempDir {
    let dir = tempfile::tempdir().unwrap();
    for (name, bytes) in files {
        let path = dir.path().join(name);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        if !name.ends_with("DIRECTORY") {
            fs::write(path, bytes).unwrap();
        }
    }
    dir
}
