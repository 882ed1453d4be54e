//! A generation is one replica's range of the engine. Installing a snapshot fills a new one and
//! then switches to it, so a half-received snapshot is never visible.
//!
//! An engine key is the generation's number, in 8 big-endian bytes, and then the replica's key.
//! Number 0 is the register: it has a header for every generation that holds any key.

use std::sync::Arc;

use bytes::{Buf, Bytes};

use crate::{Engine, Error, Key, Result};

const NUMBER_BYTES: usize = 8;
const REGISTER: [u8; NUMBER_BYTES] = [0; NUMBER_BYTES];
/// One step of a removal, so that checkpoints get their turn.
const REMOVE_STEP_KEYS: usize = 4_096;
const REMOVE_STEP_BYTES: usize = 16 << 20;

type Batch = Vec<(Bytes, Option<Bytes>)>;

#[derive(Clone)]
pub struct Generation {
    number: u64,
    engine: Arc<dyn Engine>,
}

impl Generation {
    /// Every key of a replica sorts below this.
    pub const END_KEY: &[u8] = &[0xFF];

    pub fn new(engine: Arc<dyn Engine>, number: u64) -> Self {
        assert!(number > 0, "generation 0 is the register");
        Self { number, engine }
    }

    /// The number and header of every generation in the engine.
    pub fn list(engine: &dyn Engine) -> Result<Vec<(u64, Bytes)>> {
        let parse = |(mut key, header): (Bytes, Bytes)| {
            let number = key.try_get_u128().ok().filter(|&number| number > 0);
            let malformed = || Error::Damaged("the engine's register has a malformed key".into());
            Ok((number.ok_or_else(malformed)? as u64, header))
        };
        engine.range(&REGISTER, &1u64.to_be_bytes()).map(|pair| parse(pair?)).collect()
    }

    pub fn number(&self) -> u64 {
        self.number
    }

    /// Writes `changes` and `header` atomically, and returns the changes under their engine keys.
    pub fn write<'a>(
        &self,
        changes: impl Iterator<Item = (&'a [u8], Option<Bytes>)>,
        header: Bytes,
    ) -> Result<Batch> {
        let mut batch: Batch = changes.map(|(key, value)| (self.shared_key(key), value)).collect();
        batch.push((self.register_key(), Some(header)));
        self.engine.write(&batch)?;
        batch.pop();
        Ok(batch)
    }

    /// Deletes some keys, and the header with the last of them. Returns whether all are gone;
    /// if not, the next step starts at the updated `from`.
    pub fn remove_step(&self, from: &mut Bytes) -> Result<bool> {
        let (mut batch, mut bytes, mut next) = (Batch::new(), 0, None);
        for pair in self.range(from, Self::END_KEY) {
            let (key, value) = pair?;
            if batch.len() >= REMOVE_STEP_KEYS || bytes >= REMOVE_STEP_BYTES {
                next = Some(key);
                break;
            }
            bytes += value.len();
            batch.push((self.shared_key(&key), None));
        }
        let finished = next.is_none();
        match next {
            Some(next) => *from = next,
            None => batch.push((self.register_key(), None)),
        }
        self.engine.write(&batch)?;
        Ok(finished)
    }

    pub(crate) fn range<'a>(
        &'a self,
        from: &[u8],
        to: &[u8],
    ) -> impl Iterator<Item = Result<(Bytes, Bytes)>> + use<'a> {
        let pairs = self.engine.range(&self.engine_key(from), &self.engine_key(to));
        pairs.map(|pair| pair.map(|(key, value)| (key.slice(NUMBER_BYTES..), value)))
    }

    pub(crate) fn engine(&self) -> &dyn Engine {
        &*self.engine
    }

    pub(crate) fn engine_key(&self, key: &[u8]) -> Key {
        let mut engine_key = Key::from_slice(&self.number.to_be_bytes());
        engine_key.extend_from_slice(key);
        engine_key
    }

    fn shared_key(&self, key: &[u8]) -> Bytes {
        Bytes::copy_from_slice(&self.engine_key(key))
    }

    fn register_key(&self) -> Bytes {
        [REGISTER, self.number.to_be_bytes()].concat().into()
    }
}
