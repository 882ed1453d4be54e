//! What a data directory keeps, and what it refuses.

use super::*;
use crate::{
    DataDir,
    EngineKind::{self, Fjall, Sled},
    Error, Log,
};

const SEGMENT_BYTES: u64 = 4096;

fn open(path: &Path, engine: EngineKind) -> Result<DataDir> {
    DataDir::open(path, engine, 4 << 20, SEGMENT_BYTES)
}

fn used_files() -> Files {
    let dir = tempfile::tempdir().unwrap();
    let data = open(dir.path(), Fjall).unwrap();
    data.spool.create("snapshot").unwrap();
    drop(data);
    // Opening again trims fjall's journal, which is made with 64 MiB of zeros.
    drop(engine_of(dir.path()));
    read_tree(dir.path())
}

fn engine_of(path: &Path) -> std::sync::Arc<dyn Engine> {
    crate::engine::open(Fjall, &path.join("engine"), 0, crate::engine::Opening::Existing).unwrap()
}

/// Why a directory of `files` is refused. It must be left as it was.
fn refusal(files: &Files, engine: EngineKind) -> Error {
    let dir = write_tree(files);
    let before = read_tree(dir.path());
    let error = open(dir.path(), engine).err().expect("a refusal");
    assert!(read_tree(dir.path()) == before, "changed, though refused with: {error}");
    error
}

#[test]
fn keeps_identity_log_and_engine_but_not_the_spool() {
    let mut ids = vec![];
    for kind in [Fjall, Sled] {
        let dir = tempfile::tempdir().unwrap();
        let path = dir.path().join("new/node");
        let data = open(&path, kind).unwrap();
        let mut log = Log::open(data.log.clone(), SEGMENT_BYTES, &mut |_, _| Ok(())).unwrap();
        log.append(b"frame").unwrap();
        data.engine.write(&[put("key", "value")]).unwrap();
        data.engine.sync().unwrap();
        data.spool.create("snapshot").unwrap();
        ids.push(data.node_id);
        drop((log, data));

        let data = open(&path, kind).unwrap();
        assert_eq!(Some(&data.node_id), ids.last());
        let log = Log::open(data.log.clone(), SEGMENT_BYTES, &mut |_, _| Ok(())).unwrap();
        assert_eq!(log.next_frame(), 2);
        assert_eq!(data.engine.get(b"key").unwrap().unwrap(), "value");
        assert!(data.spool.list().unwrap().is_empty());
    }
    assert!(ids[0] != ids[1] && !ids.contains(&0));
}

#[test]
fn refuses_a_directory_in_use() {
    let dir = tempfile::tempdir().unwrap();
    let first = open(dir.path(), Fjall).unwrap();
    first.spool.create("snapshot").unwrap();
    assert!(matches!(open(dir.path(), Fjall), Err(Error::InUse { .. })));
    assert_eq!(first.spool.list().unwrap(), ["snapshot"]);
    drop(first);
    open(dir.path(), Fjall).unwrap();
}

#[test]
fn refuses_another_engine_and_a_newer_format() {
    let mut files = used_files();
    assert!(refusal(&files, Sled).to_string().contains("--engine fjall"));
    files.insert("identity".into(), b"format = 3\nnovelty = true\n".to_vec());
    assert!(matches!(refusal(&files, Fjall), Error::NewerFormat { found: 3, .. }));
}

#[test]
fn refuses_what_is_not_ours() {
    for name in ["notes.txt", "log/syslog", ".hidden"] {
        let files = Files::from([(name.into(), b"precious".to_vec())]);
        assert!(matches!(refusal(&files, Fjall), Error::NotOurs { .. }));
    }
    let dir = write_tree(&Files::from([
        ("lost+found/1".into(), vec![]),
        ("lost+found/f".into(), vec![]),
    ]));
    open(dir.path(), Fjall).unwrap();
    assert!(matches!(open(&dir.path().join("lost+found/f"), Fjall), Err(Error::Io { .. })));
}

#[test]
fn refuses_a_missing_part_or_a_damaged_identity() {
    let files = used_files();
    for part in ["identity", "log", "engine"] {
        let mut rest = files.clone();
        rest.retain(|name, _| !name.starts_with(part));
        let message = refusal(&rest, Fjall).to_string();
        assert!(message.contains(part) && message.contains("is damaged"), "{message}");
    }
    let identity = &files[Path::new("identity")];
    for at in 0..identity.len() {
        let mut flipped = identity.clone();
        flipped[at] ^= 1;
        for damaged in [flipped, identity[..at].to_vec()] {
            let files =
                Files::from([("identity".into(), damaged), ("log/manifest".into(), vec![])]);
            let error = refusal(&files, Fjall);
            assert!(error.to_string().contains("identity file is corrupt"), "{error}");
        }
    }
}

#[test]
fn starts_over_after_an_interrupted_first_start() {
    let leavings = ["identity.new", "log/manifest", "engine/0.jnl"];
    let dir = write_tree(&leavings.map(|name| (name.into(), b"half".to_vec())).into());
    let data = open(dir.path(), Sled).unwrap();
    assert_eq!(Log::open(data.log, SEGMENT_BYTES, &mut |_, _| Ok(())).unwrap().next_frame(), 1);
}

#[test]
fn a_migration_that_a_crash_interrupted_is_made_again() {
    let mut files = used_files();
    files.insert("identity.next".into(), b"form".into());
    let dir = write_tree(&files);
    let mut data = open(dir.path(), Fjall).unwrap();
    let node_id = data.node_id;
    data.migration.take().unwrap().run().unwrap();
    drop(data);
    let data = open(dir.path(), Fjall).unwrap();
    assert!(data.migration.is_none() && data.node_id == node_id);
}

#[test]
fn a_directory_that_others_could_read_is_closed_to_them() {
    use std::os::unix::fs::PermissionsExt;
    let files = used_files();
    let dir = write_tree(&files);
    let paths = files.keys().map(|name| match name.ends_with("DIRECTORY") {
        true => dir.path().join(name.parent().unwrap()),
        false => dir.path().join(name),
    });
    let paths = Vec::from_iter(paths.chain([dir.path().into()]));
    for path in &paths {
        fs::set_permissions(path, fs::Permissions::from_mode(0o755)).unwrap();
    }
    drop(open(dir.path(), Fjall).unwrap());
    // Opening empties the spool.
    for path in paths.iter().filter(|path| !path.ends_with("snapshot")) {
        assert_eq!(fs::metadata(path).unwrap().permissions().mode() & 0o077, 0, "{path:?}");
    }
}
