//! Simulated storage with faults. The same seed and calls give the same results.
//!
//! A node's disks and engine share one [`Power`] and outlive its process. To crash the node, arm a
//! fault, run until it trips, drop the node, call [`Power::restore`] and open everything again.

mod disk;
mod engine;
mod power;

pub use self::{
    disk::SimDisk,
    engine::MemoryEngine,
    power::{Fault, Power},
};

/// A panic has failed the simulation already, so a poisoned lock is of no further interest.
fn lock<T>(mutex: &std::sync::Mutex<T>) -> std::sync::MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(std::sync::PoisonError::into_inner)
}
