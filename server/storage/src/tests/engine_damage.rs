//! Damaged engine files give an error or a whole earlier state, never a wrong value.

use std::{
    path::Path,
    sync::Arc,
    time::{Duration, Instant},
};

use super::*;
use crate::{
    EngineKind::{self, Fjall, Sled},
    Error,
    engine::{self, Opening},
};

/// A quarter of it is a fjall memtable.
const MEMORY_BYTES: u64 = 4 << 20;

fn open(kind: EngineKind, dir: &Path, opening: Opening) -> Result<Arc<dyn Engine>> {
    engine::open(kind, dir, MEMORY_BYTES, opening)
}

/// An engine's files, and its contents at first and after each batch.
fn history(kind: EngineKind, batches: usize, filler_bytes: usize) -> (Files, Vec<Model>) {
    let (dir, mut rng) = (tempfile::tempdir().unwrap(), Rng::with_seed(1));
    let (mut model, mut states) = (Model::new(), vec![Model::new()]);
    for opening in [Opening::New, Opening::Existing] {
        let engine = open(kind, dir.path(), opening).unwrap();
        for _ in 0..batches / 2 {
            let mut batch = random_batch(&mut rng);
            let filler = random_bytes(&mut rng, filler_bytes);
            batch.push((format!("filler{}", states.len()).into(), Some(filler)));
            write_both(&*engine, &mut model, batch);
            engine.sync().unwrap();
            states.push(model.clone());
        }
        // Closing fjall abandons a flush that has not begun.
        let tables = dir.path().join("keyspaces/1/tables");
        let deadline = Instant::now() + Duration::from_secs(120);
        while kind == Fjall
            && filler_bytes * (states.len() - 1) > MEMORY_BYTES as usize / 4
            && fs::read_dir(&tables).unwrap().next().is_none()
        {
            assert!(Instant::now() < deadline, "no table was flushed");
            std::thread::sleep(Duration::from_millis(5));
        }
    }
    if kind == Sled {
        // sled's threads may go on writing for a while; they hold this lock until they are done.
        fs::File::open(dir.path().join("db")).unwrap().lock().unwrap();
    }
    (read_tree(dir.path()), states)
}

/// How many batches a copy of `files` opens with, or `None` if it is reported as damaged.
fn batches_kept(kind: EngineKind, files: &Files, states: &[Model]) -> Option<usize> {
    let dir = write_tree(files);
    let found = open(kind, dir.path(), Opening::Existing).and_then(|engine| {
        let found = contents(&*engine)?;
        for key in states.last().unwrap().keys() {
            assert!(engine.get(key)?.as_ref() == found.get(key), "a get and a scan disagree");
        }
        Ok(found)
    });
    match found {
        Ok(found) => Some(states.iter().position(|state| *state == found).expect("a wrong state")),
        Err(Error::Damaged(_)) => None,
        Err(other) => panic!("damage was reported as: {other}"),
    }
}

fn check_random_damage(kind: EngineKind, filler_bytes: usize) {
    let (files, states) = history(kind, 30, filler_bytes);
    assert_eq!(batches_kept(kind, &files, &states), Some(30));
    let (mut rng, mut reported) = (Rng::with_seed(2), 0);
    for (name, bytes) in files.iter().filter(|(_, bytes)| !bytes.is_empty()) {
        let used = bytes.iter().rposition(|&byte| byte != 0).unwrap_or(0);
        for case in 0..if used > 10_000 { 16 } else { 4 } {
            let (mut damaged, at) = (files.clone(), rng.usize(..=used));
            println!("{name:?}, case {case}, offset {at}");
            match case {
                0 => drop(damaged.remove(name)),
                _ if case % 4 == 1 => damaged.get_mut(name).unwrap().truncate(at),
                _ => damaged.get_mut(name).unwrap()[at] ^= rng.u8(1..),
            }
            reported += usize::from(batches_kept(kind, &damaged, &states).is_none());
        }
    }
    assert!(reported > 0);
}

#[test]
fn damaged_fjall_files_never_give_a_wrong_value() {
    // Enough to flush a table.
    check_random_damage(Fjall, 40_000);
}

#[test]
fn damaged_sled_files_never_give_a_wrong_value() {
    check_random_damage(Sled, 100);
}

#[test]
fn fjall_reports_damage_to_its_table_lists_and_section_counts() {
    let (files, states) = history(Fjall, 30, 40_000);
    let tree = Path::new("keyspaces/1");
    let version = u64::from_le_bytes(*files[&tree.join("current")].first_chunk().unwrap());
    let list = tree.join(format!("v{version}"));
    let mut places: Vec<_> = (0..files[&list].len()).step_by(7).map(|at| (&list, at)).collect();
    let is_table =
        |name: &Path| name.starts_with(tree.join("tables")) && !name.ends_with("DIRECTORY");
    let (table, bytes) = files.iter().find(|(name, _)| is_table(name)).unwrap();
    places.push((table, bytes.windows(4).rposition(|bytes| bytes == b"TOC!").unwrap() + 7));
    for (name, at) in places {
        let mut damaged = files.clone();
        damaged.get_mut(name).unwrap()[at] ^= 0x80;
        assert_eq!(batches_kept(Fjall, &damaged, &states), None, "{name:?} at {at}");
    }
}

/// Where each batch starts in a fjall journal, then where the last ends. The first is the origin.
fn batch_offsets(journal: &[u8]) -> Vec<usize> {
    let ends = (4..=journal.len()).filter(|&end| journal[..end].ends_with(b"FJL\x03"));
    std::iter::once(0).chain(ends).collect()
}

#[test]
fn fjall_reports_a_batch_lost_or_moved_in_the_middle() {
    let (files, states) = history(Fjall, 6, 10);
    let journal = &files[Path::new("0.jnl")];
    let offsets = batch_offsets(journal);
    for batch in 0..6 {
        // An older journal that lost its tail, followed by an intact one.
        let mut damaged = files.clone();
        damaged.insert("0.jnl".into(), journal[..offsets[batch]].to_vec());
        damaged.insert("1.jnl".into(), journal[offsets[batch + 1]..].to_vec());
        assert_eq!(batches_kept(Fjall, &damaged, &states), None, "lost batch {batch}");

        // A sequence number, which no checksum covers, puts the batch after all others.
        let mut damaged = files.clone();
        damaged.get_mut(Path::new("0.jnl")).unwrap()[offsets[batch] + 7] ^= 1;
        assert_eq!(batches_kept(Fjall, &damaged, &states), None, "moved batch {batch}");
    }
}

#[test]
fn fjall_keeps_the_batches_before_one_torn_in_its_middle() {
    let (mut files, states) = history(Fjall, 6, 10_000);
    let journal = files.get_mut(Path::new("0.jnl")).unwrap();
    let end_of_fifth = batch_offsets(journal)[6];
    journal[end_of_fifth - 6_000..][..4_096].fill(0);
    assert_eq!(batches_kept(Fjall, &files, &states), Some(4));
}

#[test]
fn sled_reports_a_lost_or_reverted_key() {
    let (files, states) = history(Sled, 2, 10);
    for older in [None, Some(engine::record::encode(b"filler1", b"older"))] {
        let dir = write_tree(&files);
        let db = sled::open(dir.path()).unwrap();
        assert!(db.fetch_and_update("filler1", |_| older.as_deref()).unwrap().is_some());
        db.flush().unwrap();
        drop(db);
        assert!(matches!(open(Sled, dir.path(), Opening::Existing), Err(Error::Damaged(_))));
    }
    assert_eq!(batches_kept(Sled, &files, &states), Some(2));
}

#[test]
fn sled_opens_after_a_kill_during_its_start() {
    let (mut files, states) = history(Sled, 2, 10);
    files.insert("snap.7FFFFFFFFFFFFFFF.generating".into(), b"half".to_vec());
    assert_eq!(batches_kept(Sled, &files, &states), Some(2));
}

#[test]
fn an_emptied_engine_is_damaged() {
    for kind in [Fjall, Sled] {
        assert_eq!(batches_kept(kind, &Files::new(), &[Model::new()]), None);
    }
}
