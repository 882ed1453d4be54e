//! The switch that fails, and cuts the power to, all of one node's simulated storage.

use std::{
    io,
    sync::{Arc, Mutex, Weak},
};

use fastrand::Rng;

use super::lock;
use crate::{Error, Result, Volume};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fault {
    /// What was not synced is dropped, torn or reordered, by `restore` at the latest.
    PowerCut,
    /// The process dies. What it wrote stays readable, and stays unsynced.
    Crash,
    /// A sync that fails this way may drop what it should have synced.
    IoError,
    DiskFull,
}

/// Something that loses unsynced state with the power.
pub(super) trait Device: Send + Sync {
    fn cut(&self, rng: &mut Rng);
    fn used_bytes(&self) -> u64;
}

pub struct Power {
    state: Mutex<State>,
}

struct State {
    rng: Rng,
    /// The fault, and how many mutating calls succeed before it.
    armed: Option<(u64, Fault)>,
    tripped: Option<Fault>,
    mutating_calls: u64,
    devices: Vec<Weak<dyn Device>>,
    disk_bytes: u64,
}

/// Why a mutating call fails.
pub(super) struct Failure {
    pub fault: Fault,
    /// This call tripped the fault, so it may have done a part of its work.
    pub first: bool,
}

impl Power {
    pub fn new(seed: u64) -> Arc<Self> {
        let rng = Rng::with_seed(seed);
        let (devices, disk_bytes) = (Vec::new(), Volume::UNLIMITED.total_bytes);
        let state =
            State { rng, armed: None, tripped: None, mutating_calls: 0, devices, disk_bytes };
        Arc::new(Self { state: Mutex::new(state) })
    }

    /// Lets that many more mutating calls succeed. The next fails, perhaps half done, and so does
    /// every call after it, reads included.
    pub fn fail_after(&self, mutating_calls: u64, fault: Fault) {
        lock(&self.state).armed = Some((mutating_calls, fault));
    }

    /// Sets how much the devices have to share. Writes past that succeed: the caller judges them.
    pub fn set_disk_bytes(&self, disk_bytes: u64) {
        lock(&self.state).disk_bytes = disk_bytes;
    }

    pub fn used_bytes(&self) -> u64 {
        let devices = lock(&self.state).devices.clone();
        devices.iter().filter_map(Weak::upgrade).map(|device| device.used_bytes()).sum()
    }

    pub fn volume(&self) -> Volume {
        let total_bytes = lock(&self.state).disk_bytes;
        Volume { total_bytes, free_bytes: total_bytes.saturating_sub(self.used_bytes()) }
    }

    pub fn tripped(&self) -> bool {
        lock(&self.state).tripped.is_some()
    }

    /// How many mutating calls have succeeded.
    pub fn mutating_calls(&self) -> u64 {
        lock(&self.state).mutating_calls
    }

    /// Drops, tears or reorders whatever is unsynced. What is left is durable.
    pub fn cut(&self) {
        let mut rng = self.fork_rng();
        let devices = lock(&self.state).devices.clone();
        devices.iter().filter_map(Weak::upgrade).for_each(|device| device.cut(&mut rng));
    }

    /// Clears the fault, tripped or only armed.
    pub fn restore(&self) {
        let tripped = {
            let mut state = lock(&self.state);
            state.armed = None;
            state.tripped.take()
        };
        if tripped == Some(Fault::PowerCut) {
            self.cut();
        }
    }

    pub(super) fn attach(&self, device: Weak<dyn Device>) {
        let devices = &mut lock(&self.state).devices;
        devices.retain(|device| device.strong_count() > 0);
        devices.push(device);
    }

    pub(super) fn fork_rng(&self) -> Rng {
        lock(&self.state).rng.fork()
    }

    pub(super) fn check_read(&self, path: &str) -> Result<()> {
        lock(&self.state).tripped.map_or(Ok(()), |fault| Err(fault.error("read", path)))
    }

    /// Counts a mutating call, and says whether it fails.
    pub(super) fn next_failure(&self) -> Option<Failure> {
        let state = &mut *lock(&self.state);
        if let Some(fault) = state.tripped {
            return Some(Failure { fault, first: false });
        }
        match &mut state.armed {
            Some((0, fault)) => {
                state.tripped = Some(*fault);
                return Some(Failure { fault: *fault, first: true });
            }
            Some((calls, _)) => *calls -= 1,
            None => {}
        }
        state.mutating_calls += 1;
        None
    }

    /// Runs an atomic change. One that trips a fault may or may not have happened.
    pub(super) fn mutate<T>(
        &self,
        action: &'static str,
        path: &str,
        change: impl FnOnce() -> Result<T>,
    ) -> Result<T> {
        let Some(failure) = self.next_failure() else { return change() };
        if failure.first && self.fork_rng().bool() {
            change()?;
        }
        Err(failure.fault.error(action, path))
    }
}

impl Fault {
    pub(super) fn error(self, action: &'static str, path: &str) -> Error {
        let cause = match self {
            Self::PowerCut => io::Error::other("simulated power cut"),
            Self::Crash => io::Error::other("simulated crash"),
            Self::IoError => io::Error::other("simulated I/O error"),
            Self::DiskFull => io::ErrorKind::StorageFull.into(),
        };
        Error::io(action, path, cause)
    }
}
