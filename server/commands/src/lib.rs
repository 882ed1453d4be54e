//! What each Redis command on keys means, and where it runs. It is not a stable API.
//!
//! A command is a plain function of a [`Draft`](draft::Draft): the keys as far as they have been
//! read, and over them what has been written. It is synchronous, and gets time and randomness from
//! the draft. So it is written once, and serves plain calls, `MULTI` and scripts, on a leader, on
//! the node that the client reached, and in the simulator.
//!
//! A [`Unit`] is a command, an `EXEC` or a script: what takes effect as one, and has one reply.
//! [`dispatch`] sends units whose keys are on one shard to its leader, which runs them with
//! [`leader`], and runs any others as a transaction across shards.
//!
//! What must hold:
//!
//! - The log gets a unit's effects, never the unit. A command can be corrected without changing
//!   what a log means.
//! - Effects come with a guard for all that was read, and apply only if those hold.
//! - No reply leaves, not even an error, until what was read is known to have held at one moment.
//! - Work at [`Pace::Brief`](draft::Pace::Brief) is bounded, so it may share a thread with Raft.

pub mod call;
pub mod dispatch;
pub mod draft;
pub mod events;
pub mod families;
pub mod float;
pub mod glob;
pub mod leader;
pub mod reply;
pub mod script;
pub mod table;
#[cfg(test)]
mod tests;
mod tree;
mod unit;
mod wire;

pub use self::unit::{Unit, Watched};

/// `FUZZ_SCALE=100` runs the seeded tests a hundred times as long.
#[cfg(test)]
fn seeds(count: u64) -> std::ops::Range<u64> {
    let scale = std::env::var("FUZZ_SCALE").map_or(Ok(1), |text| text.parse());
    0..count * scale.expect("FUZZ_SCALE is a whole number")
}
