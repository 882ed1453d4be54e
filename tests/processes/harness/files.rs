//! Copies and damages the files of a stopped node.

use std::fs::{self, File};
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::{Path, PathBuf};

/// Every file below `dir`, in order.
pub fn list(dir: &Path) -> Vec<PathBuf> {
    let entries = fs::read_dir(dir).into_iter().flatten().flatten().map(|entry| entry.path());
    let mut files: Vec<_> =
        entries.flat_map(|path| if path.is_dir() { list(&path) } else { vec![path] }).collect();
    files.sort();
    files
}

/// What the files below `dir` take of their disk.
pub fn bytes(dir: &Path) -> u64 {
    list(dir).iter().flat_map(fs::metadata).map(|metadata| metadata.blocks() * 512).sum()
}

/// Makes `to` a copy of `from`, whatever it held.
pub fn copy(from: &Path, to: &Path) {
    if to.exists() {
        fs::remove_dir_all(to).unwrap();
    }
    // `cp` keeps the holes in files that an engine has only sized.
    let copied = std::process::Command::new("cp").arg("-R").args([from, to]).status().unwrap();
    assert!(copied.success());
}

#[derive(Clone, Copy, Debug)]
pub enum Harm {
    FlipByte,
    Truncate,
}

/// Harms one file below `dir`, and says how. Files are often padded with zeros, so the place is
/// drawn from the bytes that are not zero, which makes larger files the likelier.
pub fn damage(dir: &Path, harm: Harm, rng: &mut fastrand::Rng) -> String {
    let used = |bytes: &[u8]| bytes.iter().filter(|&&byte| byte != 0).count();
    let files: Vec<_> = list(dir).into_iter().map(|f| (used(&fs::read(&f).unwrap()), f)).collect();
    let mut nth = rng.usize(..files.iter().map(|(used, _)| used).sum::<usize>());
    for (used, path) in files {
        if nth >= used {
            nth -= used;
            continue;
        }
        let bytes = fs::read(&path).unwrap();
        let (offset, byte) = (0..).zip(bytes).filter(|&(_, byte)| byte != 0).nth(nth).unwrap();
        let file = File::options().write(true).open(&path).unwrap();
        match harm {
            Harm::FlipByte => file.write_all_at(&[byte ^ rng.u8(1..)], offset).unwrap(),
            Harm::Truncate => file.set_len(offset).unwrap(),
        }
        return format!("{harm:?} at {offset} in {path:?}");
    }
    unreachable!("the place is in some file")
}
