//! A [`Disk`] in memory that keeps what readers see apart from what is durable.
//!
//! It is as harsh as the contract allows: writes tear at any byte, and any subset of the unsynced
//! writes and directory changes may survive a power cut. Only a rename is atomic.

use std::{
    collections::BTreeMap,
    io,
    sync::{Arc, Mutex},
};

use fastrand::Rng;

use super::{
    Fault, Power, lock,
    power::{Device, Failure},
};
use crate::{Disk, DiskFile, Error, Result, Volume};

#[derive(Default)]
struct Content {
    visible: Vec<u8>,
    durable: Vec<u8>,
    unsynced: Vec<(usize, Vec<u8>)>,
}

fn write_into(bytes: &mut Vec<u8>, offset: usize, data: &[u8]) {
    if !data.is_empty() {
        let end = offset + data.len();
        bytes.resize(bytes.len().max(end), 0);
        bytes[offset..end].copy_from_slice(data);
    }
}

impl Content {
    fn write(&mut self, offset: usize, data: &[u8]) {
        write_into(&mut self.visible, offset, data);
        self.unsynced.push((offset, data.to_vec()));
    }

    fn sync(&mut self) {
        for (offset, data) in self.unsynced.drain(..) {
            write_into(&mut self.durable, offset, &data);
        }
    }

    /// Makes some of the unsynced writes durable and forgets the rest.
    fn sync_partly(&mut self, rng: &mut Rng) {
        if self.unsynced.is_empty() {
            return;
        }
        match rng.u8(..6) {
            0 => self.unsynced.clear(),
            1 => {}
            2 => {
                self.unsynced.truncate(rng.usize(1..=self.unsynced.len()));
                if let Some((_, last)) = self.unsynced.last_mut() {
                    last.truncate(rng.usize(..=last.len()));
                }
            }
            3 => {
                rng.shuffle(&mut self.unsynced);
                self.unsynced.retain(|_| rng.bool());
            }
            _ => {
                for (offset, data) in self.unsynced.drain(..) {
                    let piece_bytes = rng.usize(data.len() / 8..=data.len()).max(1);
                    for (index, piece) in data.chunks(piece_bytes).enumerate() {
                        if rng.u8(..3) > 0 {
                            write_into(&mut self.durable, offset + index * piece_bytes, piece);
                        }
                    }
                }
            }
        }
        self.sync();
    }

    fn drop_page_cache(&mut self) {
        self.visible.clone_from(&self.durable);
    }
}

type Inode = Arc<Mutex<Content>>;
type Names = BTreeMap<String, Inode>;

/// One atomic change of a directory. A rename has both parts.
struct Change {
    unlink: Option<String>,
    link: Option<(String, Inode)>,
}

impl Change {
    fn apply(&self, names: &mut Names) {
        if let Some(name) = &self.unlink {
            names.remove(name);
        }
        names.extend(self.link.clone());
    }
}

#[derive(Default)]
struct Directory {
    visible: Names,
    durable: Names,
    unsynced: Vec<Change>,
}

impl Directory {
    fn change(&mut self, unlink: Option<&str>, link: Option<(&str, Inode)>) {
        let link = link.map(|(name, inode)| (name.to_owned(), inode));
        let change = Change { unlink: unlink.map(str::to_owned), link };
        change.apply(&mut self.visible);
        self.unsynced.push(change);
    }
}

pub struct SimDisk {
    power: Arc<Power>,
    directory: Mutex<Directory>,
}

impl SimDisk {
    pub fn new(power: &Arc<Power>) -> Arc<Self> {
        let disk = Arc::new(Self { power: power.clone(), directory: Mutex::default() });
        power.attach(Arc::<Self>::downgrade(&disk));
        disk
    }

    /// Each file's name and length, whatever the state of the power.
    pub fn files(&self) -> Vec<(String, u64)> {
        let names = &lock(&self.directory).visible;
        names.iter().map(|(name, inode)| (name.clone(), lock(inode).visible.len() as u64)).collect()
    }

    /// Damages one stored byte. Returns whether the file has such a byte.
    pub fn flip_byte(&self, name: &str, offset: u64) -> bool {
        let Ok(inode) = self.find(name) else { return false };
        let mask = self.power.fork_rng().u8(1..);
        let content = &mut *lock(&inode);
        for bytes in [&mut content.visible, &mut content.durable] {
            if let Some(byte) = bytes.get_mut(offset as usize) {
                *byte ^= mask;
            }
        }
        offset < content.visible.len() as u64
    }

    /// Damages a file by cutting it to `len` bytes. Returns whether it was longer.
    pub fn truncate(&self, name: &str, len: u64) -> bool {
        let Ok(inode) = self.find(name) else { return false };
        let (content, len) = (&mut *lock(&inode), len as usize);
        let was_longer = content.visible.len() > len;
        content.visible.truncate(len);
        content.durable.truncate(len);
        for (offset, data) in &mut content.unsynced {
            data.truncate(len.saturating_sub(*offset));
        }
        was_longer
    }

    fn find(&self, name: &str) -> Result<Inode> {
        let inode = lock(&self.directory).visible.get(name).cloned();
        inode.ok_or_else(|| Error::io("open", name, io::ErrorKind::NotFound.into()))
    }

    fn handle(&self, name: &str, inode: Inode) -> Box<dyn DiskFile> {
        Box::new(SimFile { power: self.power.clone(), name: name.to_owned(), inode })
    }
}

impl Device for SimDisk {
    fn used_bytes(&self) -> u64 {
        lock(&self.directory).visible.values().map(|inode| lock(inode).visible.len() as u64).sum()
    }

    fn cut(&self, rng: &mut Rng) {
        let directory = &mut *lock(&self.directory);
        for change in directory.unsynced.drain(..).filter(|_| rng.bool()) {
            change.apply(&mut directory.durable);
        }
        directory.visible.clone_from(&directory.durable);
        for inode in directory.durable.values() {
            let mut content = lock(inode);
            content.sync_partly(rng);
            content.drop_page_cache();
        }
    }
}

impl Disk for SimDisk {
    fn list(&self) -> Result<Vec<String>> {
        self.power.check_read(".")?;
        Ok(lock(&self.directory).visible.keys().cloned().collect())
    }

    fn create(&self, name: &str) -> Result<Box<dyn DiskFile>> {
        self.power.mutate("create", name, || {
            let inode = Inode::default();
            lock(&self.directory).change(None, Some((name, inode.clone())));
            Ok(self.handle(name, inode))
        })
    }

    fn open(&self, name: &str) -> Result<Box<dyn DiskFile>> {
        self.power.check_read(name)?;
        Ok(self.handle(name, self.find(name)?))
    }

    fn rename(&self, from: &str, to: &str) -> Result<()> {
        self.power.mutate("rename", from, || {
            let inode = self.find(from)?;
            lock(&self.directory).change(Some(from), Some((to, inode)));
            Ok(())
        })
    }

    fn remove(&self, name: &str) -> Result<()> {
        self.power.mutate("remove", name, || {
            self.find(name)?;
            lock(&self.directory).change(Some(name), None);
            Ok(())
        })
    }

    fn sync_dir(&self) -> Result<()> {
        self.power.mutate("sync", ".", || {
            let directory = &mut *lock(&self.directory);
            directory.unsynced.drain(..).for_each(|change| change.apply(&mut directory.durable));
            Ok(())
        })
    }

    fn path_of(&self, name: &str) -> String {
        name.to_owned()
    }

    fn random_u64(&self) -> Result<u64> {
        Ok(self.power.fork_rng().u64(..))
    }

    fn volume(&self) -> Result<Volume> {
        Ok(self.power.volume())
    }

    fn file_bytes(&self) -> Result<u64> {
        Ok(self.used_bytes())
    }
}

struct SimFile {
    power: Arc<Power>,
    name: String,
    inode: Inode,
}

impl DiskFile for SimFile {
    fn read_at(&self, offset: u64, buffer: &mut [u8]) -> Result<()> {
        self.power.check_read(&self.name)?;
        let content = lock(&self.inode);
        let rest = content.visible.get(offset as usize..).unwrap_or_default();
        let past_end = || Error::io("read", &self.name, io::ErrorKind::UnexpectedEof.into());
        buffer.copy_from_slice(rest.get(..buffer.len()).ok_or_else(past_end)?);
        Ok(())
    }

    fn write_at(&self, offset: u64, data: &[u8]) -> Result<()> {
        let Some(Failure { fault, first }) = self.power.next_failure() else {
            lock(&self.inode).write(offset as usize, data);
            return Ok(());
        };
        if first {
            let written = self.power.fork_rng().usize(..=data.len());
            lock(&self.inode).write(offset as usize, &data[..written]);
        }
        Err(fault.error("write", &self.name))
    }

    fn len(&self) -> Result<u64> {
        self.power.check_read(&self.name)?;
        Ok(lock(&self.inode).visible.len() as u64)
    }

    fn sync(&self) -> Result<()> {
        let Some(Failure { fault, first }) = self.power.next_failure() else {
            lock(&self.inode).sync();
            return Ok(());
        };
        if first && fault == Fault::IoError {
            // As on Linux, the dropped writes may stay readable though no later sync stores them.
            let mut rng = self.power.fork_rng();
            let mut content = lock(&self.inode);
            content.sync_partly(&mut rng);
            if rng.bool() {
                content.drop_page_cache();
            }
        }
        Err(fault.error("sync", &self.name))
    }
}
