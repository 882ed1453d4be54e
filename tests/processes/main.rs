//! Faults on real processes: the shipped binary, real sockets and real files.
//!
//! The default tests assert nothing about speed or elections, so a loaded machine only makes them
//! slower. The ignored ones measure, and hold the results to their targets; `tests/faults` runs
//! them. All need Linux, for `/proc` and `prlimit`, and none needs root.
#![cfg(target_os = "linux")]

/// Makes a test for each engine of an `async fn(EngineKind)`.
macro_rules! on_each_engine {
    ($test:ident) => {
        mod $test {
            #[test]
            fn fjall() {
                crate::harness::run(super::$test(ringkeep_storage::EngineKind::Fjall));
            }

            #[test]
            fn sled() {
                crate::harness::run(super::$test(ringkeep_storage::EngineKind::Sled));
            }
        }
    };
}

mod cache;
mod cancellation;
mod connections;
mod damage;
mod durability;
mod expiry;
mod failover;
mod following;
mod full_disk;
mod harness;
mod healing;
mod locks;
mod membership;
mod mixed;
mod operations;
mod overload;
mod redis;
mod released;
mod slow_link;
mod small_disks;
mod space;
mod steady;
mod upgrade;
mod watches;
