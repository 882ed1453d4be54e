//! An [`Engine`] in memory that can undo its recent batches.

use std::{
    collections::{BTreeMap, VecDeque},
    ops::Bound,
    sync::{Arc, Mutex},
};

use bytes::Bytes;
use fastrand::Rng;

use super::{
    Fault, Power, lock,
    power::{Device, Failure},
};
use crate::{
    Engine, Result, Space,
    engine::{Backend, Checked, Records},
};

const PATH: &str = "memory engine";
/// How many syncs `roll_back` can undo.
const MAX_UNDOABLE_SYNCS: usize = 8;

/// The records that one batch replaced.
type Undo = Vec<(Bytes, Option<Bytes>)>;

#[derive(Default)]
struct State {
    records: BTreeMap<Bytes, Bytes>,
    data_bytes: u64,
    /// Of replaced records, which keep their space until it is reclaimed.
    garbage_bytes: u64,
    unsynced: Vec<Undo>,
    /// The batches of each recent sync, oldest first.
    synced: VecDeque<Vec<Undo>>,
}

fn bytes_of(key: &[u8], record: &Option<Bytes>) -> u64 {
    record.as_ref().map_or(0, |record| key.len() + record.len()) as u64
}

impl State {
    fn apply(&mut self, batch: Vec<(Bytes, Option<Bytes>)>) -> Undo {
        let replace = |(key, record): (Bytes, Option<Bytes>)| {
            self.data_bytes += bytes_of(&key, &record);
            let old = match record {
                Some(record) => self.records.insert(key.clone(), record),
                None => self.records.remove(&key),
            };
            self.data_bytes -= bytes_of(&key, &old);
            self.garbage_bytes += bytes_of(&key, &old);
            (key, old)
        };
        batch.into_iter().map(replace).collect()
    }

    fn undo(&mut self, batches: Vec<Undo>) {
        for batch in batches.into_iter().rev() {
            // A record that comes back has kept its space, as garbage.
            let kept_bytes = batch.iter().map(|(key, old)| bytes_of(key, old)).sum();
            self.garbage_bytes = self.garbage_bytes.saturating_sub(kept_bytes);
            self.apply(batch);
        }
    }

    fn keep_unsynced(&mut self, batches: usize) {
        let lost = self.unsynced.split_off(batches);
        self.undo(lost);
    }

    fn sync(&mut self) {
        if !self.unsynced.is_empty() {
            self.synced.push_back(std::mem::take(&mut self.unsynced));
        }
        if self.synced.len() > MAX_UNDOABLE_SYNCS {
            self.synced.pop_front();
        }
    }

    fn sync_partly(&mut self, rng: &mut Rng) {
        self.keep_unsynced(rng.usize(..=self.unsynced.len()));
        self.sync();
    }
}

struct Memory {
    power: Arc<Power>,
    state: Mutex<State>,
}

/// Unlike a real engine it is not reopened after a crash, so call `sync` where opening would.
pub struct MemoryEngine(Checked<Memory>);

impl MemoryEngine {
    pub fn new(power: &Arc<Power>) -> Arc<Self> {
        let memory = Memory { power: power.clone(), state: Mutex::default() };
        let engine = Arc::new(Self(Checked(memory)));
        power.attach(Arc::<Self>::downgrade(&engine));
        engine
    }

    /// Damages one byte of a random record. Returns whether there was a record.
    pub fn flip_byte(&self) -> bool {
        let mut rng = self.memory().power.fork_rng();
        let records = &mut lock(&self.memory().state).records;
        let index = rng.usize(..records.len().max(1));
        let Some(record) = records.values_mut().nth(index) else { return false };
        let mut bytes = record.to_vec();
        bytes[rng.usize(..record.len())] ^= rng.u8(1..);
        *record = bytes.into();
        true
    }

    /// Silently goes back to one of the last few synced states before the newest. Returns whether
    /// there was one; if not, nothing changes.
    pub fn roll_back(&self) -> bool {
        let mut rng = self.memory().power.fork_rng();
        let state = &mut *lock(&self.memory().state);
        if state.synced.is_empty() {
            return false;
        }
        state.keep_unsynced(0);
        let lost = state.synced.split_off(rng.usize(..state.synced.len()));
        state.undo(lost.into_iter().flatten().collect());
        true
    }

    fn memory(&self) -> &Memory {
        &self.0.0
    }
}

impl Device for MemoryEngine {
    fn used_bytes(&self) -> u64 {
        let state = lock(&self.memory().state);
        state.data_bytes + state.garbage_bytes
    }

    fn cut(&self, rng: &mut Rng) {
        lock(&self.memory().state).sync_partly(rng);
    }
}

impl Engine for MemoryEngine {
    fn get(&self, key: &[u8]) -> Result<Option<Bytes>> {
        self.0.get(key)
    }

    fn range(&self, from: &[u8], to: &[u8]) -> Records<'_> {
        self.0.range(from, to)
    }

    fn write(&self, batch: &[(Bytes, Option<Bytes>)]) -> Result<()> {
        self.0.write(batch)
    }

    fn sync(&self) -> Result<()> {
        self.0.sync()
    }

    fn space(&self) -> &dyn Space {
        self.0.space()
    }

    fn reclaim(&self, disk_bytes: u64) -> Result<bool> {
        self.0.reclaim(disk_bytes)
    }
}

impl Space for Memory {
    fn file_bytes(&self) -> Result<u64> {
        let state = lock(&self.state);
        Ok(state.data_bytes + state.garbage_bytes)
    }

    fn data_bytes(&self) -> u64 {
        lock(&self.state).data_bytes
    }

    fn estimate(&self, _: u64, bytes: u64) -> u64 {
        bytes
    }

    fn capacity(&self, disk_bytes: u64) -> u64 {
        disk_bytes / 2
    }

    fn compaction_bytes(&self, _: u64) -> u64 {
        0
    }
}

impl Backend for Memory {
    fn path(&self) -> &str {
        PATH
    }

    fn get(&self, key: &[u8]) -> Result<Option<Bytes>> {
        self.power.check_read(PATH)?;
        Ok(lock(&self.state).records.get(key).cloned())
    }

    fn range(&self, from: &[u8], to: &[u8]) -> Records<'_> {
        let mut from = Bound::Included(Bytes::copy_from_slice(from));
        let to = to.to_vec();
        // Each step looks afresh, so that a caller who assumes a snapshot is found out.
        Box::new(std::iter::from_fn(move || {
            if let Err(error) = self.power.check_read(PATH) {
                return Some(Err(error));
            }
            let state = lock(&self.state);
            let bounds = (from.as_ref().map(|key| &key[..]), Bound::Excluded(&to[..]));
            let (key, record) = state.records.range::<[u8], _>(bounds).next()?;
            from = Bound::Excluded(key.clone());
            Some(Ok((key.clone(), record.clone())))
        }))
    }

    fn write(&self, records: Vec<(Bytes, Option<Bytes>)>) -> Result<()> {
        self.power.mutate("write", PATH, || {
            let mut state = lock(&self.state);
            let undo = state.apply(records);
            state.unsynced.push(undo);
            Ok(())
        })
    }

    fn sync(&self) -> Result<()> {
        let Some(Failure { fault, first }) = self.power.next_failure() else {
            lock(&self.state).sync();
            return Ok(());
        };
        if first && fault == Fault::IoError {
            lock(&self.state).sync_partly(&mut self.power.fork_rng());
        }
        Err(fault.error("sync", PATH))
    }

    fn reclaim(&self, _: u64) -> Result<bool> {
        let mut state = lock(&self.state);
        // As in a real compaction, a record whose space is given back is gone for good.
        if state.unsynced.iter().flatten().any(|(_, old)| old.is_some()) {
            state.sync();
        }
        state.garbage_bytes = 0;
        Ok(false)
    }
}

#[test]
fn losing_unsynced_deletes_takes_no_more_space() {
    for reclaims in [false, true] {
        let (engine, key) = (MemoryEngine::new(&Power::new(0)), Bytes::from("key"));
        engine.write(&[(key.clone(), Some(vec![0; 100].into()))]).unwrap();
        engine.sync().unwrap();
        engine.write(&[(key.clone(), None)]).unwrap();
        if reclaims {
            engine.reclaim(0).unwrap();
        }
        let before = engine.space().file_bytes().unwrap();
        lock(&engine.memory().state).keep_unsynced(0);
        assert_eq!(engine.space().file_bytes().unwrap(), before);
        assert_eq!(engine.get(&key).unwrap().is_none(), reclaims);
    }
}
