//! The ordered key-value stores that hold checkpoints.
//!
//! Each is a [`Backend`] under one checking layer, which checksums every record, hides the
//! bookkeeping keys and turns a backend's panic into an error. An engine may come back from damage
//! as a whole older than it was; only the log can tell that.

mod fjall;
mod pace;
pub(crate) mod record;
mod sled;

use std::{
    fmt, io,
    panic::{AssertUnwindSafe, catch_unwind},
    path::Path,
    str::FromStr,
    sync::Arc,
};

use bytes::Bytes;

use self::{fjall::Fjall, sled::Sled};
use crate::{Error, Result};

/// The longest key that every engine takes.
pub const MAX_ENGINE_KEY_BYTES: usize = u16::MAX as usize;
/// Keys from here on are the engines' own.
const BOOKKEEPING: &[u8] = b"\xFF";

pub(crate) type Records<'a> = Box<dyn Iterator<Item = Result<(Bytes, Bytes)>> + 'a>;

/// Keys have 1 to [`MAX_ENGINE_KEY_BYTES`] bytes and do not start with 0xFF.
pub trait Engine: Send + Sync {
    fn get(&self, key: &[u8]) -> Result<Option<Bytes>>;

    /// The records with `from <= key < to`, in order. It is not a snapshot: writes made meanwhile
    /// may or may not show. It ends after its first error.
    fn range(
        &self,
        from: &[u8],
        to: &[u8],
    ) -> Box<dyn Iterator<Item = Result<(Bytes, Bytes)>> + '_>;

    /// Puts and deletes (`None`) distinct keys. A crash keeps a prefix of the batches, each whole,
    /// though a concurrent reader may see a part of one. On sled a batch blocks all reads while it
    /// is applied, so keep batches to a few hundred keys where possible.
    fn write(&self, batch: &[(Bytes, Option<Bytes>)]) -> Result<()>;

    /// Makes every written batch durable.
    fn sync(&self) -> Result<()>;

    fn space(&self) -> &dyn Space;

    /// Compacts, if that is worth it or the engine's files must fit in `disk_bytes`. Returns
    /// whether there is more to do at once. It must not run beside a write.
    fn reclaim(&self, disk_bytes: u64) -> Result<bool>;

    /// Looks for damage in a part of its files, past its own cache. Successive turns cover all
    /// that it can check so.
    fn scrub(&self, _turn: u64) -> Result<()> {
        Ok(())
    }

    /// From now on its files may take a form that older releases cannot read.
    fn allow_latest_format(&self) {}
}

/// How an engine uses the disk. Only `file_bytes` waits for it.
pub trait Space {
    /// What its files take.
    fn file_bytes(&self) -> Result<u64>;

    /// About what its records take, without garbage and journals. Deletes count at once.
    fn data_bytes(&self) -> u64;

    /// About how much of `data_bytes` this many records make, whose keys and values have `bytes`.
    fn estimate(&self, records: u64, bytes: u64) -> u64;

    /// The most `data_bytes` with which it can go on writing and compacting within `disk_bytes`.
    fn capacity(&self, disk_bytes: u64) -> u64;

    /// The free space without which it gives no garbage back, while it holds `data_bytes`.
    fn compaction_bytes(&self, data_bytes: u64) -> u64;
}

/// The most data that fits in `room_bytes` with a quarter as much garbage, and with a second copy of
/// as much as one compaction rewrites.
fn capacity_within(room_bytes: u64, max_copy_bytes: u64) -> u64 {
    (room_bytes / 9 * 4).max(room_bytes.saturating_sub(max_copy_bytes) / 5 * 4)
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum EngineKind {
    #[default]
    Fjall,
    Sled,
}

impl fmt::Display for EngineKind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Fjall => "fjall",
            Self::Sled => "sled",
        })
    }
}

#[derive(Debug, thiserror::Error)]
#[error("unknown engine {0:?}; choose fjall or sled")]
pub struct UnknownEngine(String);

impl FromStr for EngineKind {
    type Err = UnknownEngine;

    fn from_str(name: &str) -> std::result::Result<Self, UnknownEngine> {
        match name {
            "fjall" => Ok(Self::Fjall),
            "sled" => Ok(Self::Sled),
            _ => Err(UnknownEngine(name.to_owned())),
        }
    }
}

/// Whether an engine is expected to exist. An existing one that turns out empty is damaged.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Opening {
    New,
    Existing,
}

/// Opens an engine, verifies what it recovered and syncs that. The caller locks the directory.
pub(crate) fn open(
    kind: EngineKind,
    dir: &Path,
    memory_bytes: u64,
    opening: Opening,
) -> Result<Arc<dyn Engine>> {
    let path = dir.display().to_string();
    if opening == Opening::Existing && !dir.try_exists().map_err(|e| io_error("open", &path, e))? {
        return Err(Error::damaged(path, "the engine's directory is missing"));
    }
    let engine = catch_panic(&path, || -> Result<Arc<dyn Engine>> {
        Ok(match kind {
            EngineKind::Fjall => Arc::new(Checked(Fjall::open(dir, memory_bytes, opening)?)),
            EngineKind::Sled => Arc::new(Checked(Sled::open(dir, memory_bytes, opening)?)),
        })
    })?;
    engine.sync()?;
    Ok(engine)
}

/// An engine's raw storage: [`Engine`]'s contract, over encoded records and valid keys.
pub(crate) trait Backend: Space + Send + Sync {
    /// How messages refer to the engine.
    fn path(&self) -> &str;
    fn get(&self, key: &[u8]) -> Result<Option<Bytes>>;
    /// `from` is below `to`.
    fn range(&self, from: &[u8], to: &[u8]) -> Records<'_>;
    fn write(&self, records: Vec<(Bytes, Option<Bytes>)>) -> Result<()>;
    fn sync(&self) -> Result<()>;
    fn reclaim(&self, disk_bytes: u64) -> Result<bool>;
    fn scrub(&self, _turn: u64) -> Result<()> {
        Ok(())
    }
    fn allow_latest_format(&self) {}
}

pub(crate) struct Checked<B>(pub B);

impl<B: Backend> Engine for Checked<B> {
    fn get(&self, key: &[u8]) -> Result<Option<Bytes>> {
        if !is_valid_key(key) {
            return Ok(None);
        }
        let path = self.0.path();
        let found = catch_panic(path, || self.0.get(key))?;
        found.map(|found| record::decode(path, key, &found)).transpose()
    }

    fn range(&self, from: &[u8], to: &[u8]) -> Records<'_> {
        let (path, to) = (self.0.path(), to.min(BOOKKEEPING));
        if from >= to {
            return Box::new(std::iter::empty());
        }
        let mut records = match catch_panic(path, || Ok(self.0.range(from, to))) {
            Ok(records) => Some(records),
            Err(error) => return Box::new(std::iter::once(Err(error))),
        };
        Box::new(std::iter::from_fn(move || {
            let rest = records.as_mut()?;
            let next = catch_panic(path, || {
                let Some((key, found)) = rest.next().transpose()? else { return Ok(None) };
                Ok(Some((Bytes::copy_from_slice(&key), record::decode(path, &key, &found)?)))
            });
            if !matches!(next, Ok(Some(_))) {
                records = None;
            }
            next.transpose()
        }))
    }

    fn write(&self, batch: &[(Bytes, Option<Bytes>)]) -> Result<()> {
        if !batch.iter().all(|(key, _)| is_valid_key(key)) {
            return Err(Error::Invalid(format!(
                "an engine key must have 1 to {MAX_ENGINE_KEY_BYTES} bytes and not start with 0xFF"
            )));
        }
        if batch.is_empty() {
            return Ok(());
        }
        // A key is copied because it may be a slice of a large buffer, which the engine would keep.
        let records = batch.iter().map(|(key, value)| {
            (Bytes::copy_from_slice(key), value.as_ref().map(|value| record::encode(key, value)))
        });
        catch_panic(self.0.path(), || self.0.write(records.collect()))
    }

    fn sync(&self) -> Result<()> {
        catch_panic(self.0.path(), || self.0.sync())
    }

    fn space(&self) -> &dyn Space {
        &self.0
    }

    fn reclaim(&self, disk_bytes: u64) -> Result<bool> {
        catch_panic(self.0.path(), || self.0.reclaim(disk_bytes))
    }

    fn scrub(&self, turn: u64) -> Result<()> {
        self.0.scrub(turn)
    }

    fn allow_latest_format(&self) {
        self.0.allow_latest_format();
    }
}

fn is_valid_key(key: &[u8]) -> bool {
    (1..=MAX_ENGINE_KEY_BYTES).contains(&key.len()) && !key.starts_with(BOOKKEEPING)
}

thread_local! {
    static CATCHING: std::cell::Cell<bool> = const { std::cell::Cell::new(false) };
}

/// For a panic hook: whether a panic on this thread is about to be reported as damage.
pub fn panic_is_caught() -> bool {
    CATCHING.get()
}

/// Both engines panic on some kinds of damage.
fn catch_panic<T>(path: &str, call: impl FnOnce() -> Result<T>) -> Result<T> {
    let outer = CATCHING.replace(true);
    let result = catch_unwind(AssertUnwindSafe(call));
    CATCHING.set(outer);
    result.unwrap_or_else(|panic| {
        let text = panic.downcast_ref::<String>().map(String::as_str);
        let text = text.or(panic.downcast_ref::<&str>().copied()).unwrap_or("no reason given");
        Err(Error::damaged(path, format!("the engine failed on its files ({text:?})")))
    })
}

/// Tells an engine's short, missing or senseless file from a disk that refuses.
fn io_error(action: &'static str, path: &str, cause: io::Error) -> Error {
    use io::ErrorKind::*;
    match cause.kind() {
        UnexpectedEof | InvalidData | InvalidInput | NotFound | AlreadyExists => {
            Error::damaged(path, format!("an engine file is missing or corrupt ({cause})"))
        }
        _ => Error::io(action, path, cause),
    }
}
