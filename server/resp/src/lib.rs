//! The port for Redis clients: RESP2 and RESP3, with Valkey's replies.
//!
//! A command on keys is a plain function of a [`draft::Draft`], which fetches what it lacks and keeps
//! what it writes. The [`engine`] runs any run of commands (a pipeline, an `EXEC`, a script) on one
//! draft, and commits that as one transaction. So each command's meaning is written once, outside
//! the replicated state machine, and all of them are atomic on any keys.
//!
//! `docs/redis.md` is the manual.

mod budget;
mod call;
mod commands;
mod connection;
mod draft;
mod engine;
mod float;
mod glob;
mod hub;
mod lanes;
mod pauses;
mod reply;
mod request;
mod script;
mod session;
mod table;
#[cfg(test)]
mod tests;

use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::time::Instant;

use futures_util::StreamExt;
use ringkeep_node::{Host, Port};
use ringkeep_routing::panics::contain_async;
use tokio::sync::Semaphore;

/// Threads that run scripts and other long commands. More wait their turn.
const MAX_THREADS: usize = 16;

/// What all of a node's connections share.
struct Shared {
    host: Host,
    started_at: Instant,
    last_connection_id: AtomicU64,
    budget: budget::Budget,
    lanes: lanes::Lanes,
    pauses: pauses::Pauses,
    threads: Semaphore,
    scripts: script::Scripts,
    hub: hub::Hub,
    topology: commands::cluster::Cached,
}

/// Serves until the node closes its ports.
pub async fn serve(Port { mut connections, host }: Port) {
    let shared = Arc::new(Shared {
        host,
        started_at: Instant::now(),
        last_connection_id: 0.into(),
        budget: Default::default(),
        lanes: Default::default(),
        pauses: pauses::Pauses::new(Instant::now()),
        threads: Semaphore::new(MAX_THREADS),
        scripts: Default::default(),
        hub: Default::default(),
        topology: Default::default(),
    });
    let weak = Arc::downgrade(&shared);
    shared.host.receive_with(Box::new(move |publication| {
        weak.upgrade().map_or(0, |shared| shared.hub.deliver(&shared.host, publication))
    }));
    let accept = async {
        while let Some(Ok(socket)) = connections.next().await {
            // A panic outside any command, as in the parser, ends its connection.
            tokio::spawn(contain_async(connection::serve(shared.clone(), socket)));
        }
    };
    tokio::select! { () = accept => {}, () = shared.pauses.keep_ticking() => {} }
}

/// `FUZZ_SCALE=100` runs the seeded tests a hundred times as long.
#[cfg(test)]
fn seeds(count: u64) -> std::ops::Range<u64> {
    let scale = std::env::var("FUZZ_SCALE").map_or(Ok(1), |text| text.parse());
    0..count * scale.expect("FUZZ_SCALE is a whole number")
}
