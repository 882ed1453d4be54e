//! The port for Redis clients: RESP2 and RESP3, with Valkey's replies.
//!
//! This crate has the sockets: it parses requests, keeps each connection's state and order, and
//! bounds what connections may hold. What a command on keys means is in `ringkeep_commands`, which
//! [`units`] hands them to. The [`commands`] here concern a connection, a node or the whole cluster.
//!
//! `docs/redis.md` is the manual.

mod budget;
mod call;
mod commands;
mod connection;
mod hub;
mod lanes;
mod pauses;
mod read_rounds;
mod request;
mod session;
mod table;
#[cfg(test)]
mod tests;
mod units;
mod write_rounds;

use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::time::Instant;

use futures_util::StreamExt;
use ringkeep_commands::draft::Publication;
use ringkeep_node::{Host, Port, wire};
use ringkeep_proto::v1::Error;
use ringkeep_routing::panics::contain_async;
use tokio::sync::Semaphore;

/// Threads that run scripts and other long commands. More wait their turn.
const MAX_THREADS: usize = 16;
/// Of large values that reads are fetching. More wait their turn.
const MAX_READ_BYTES: usize = ringkeep_proto::limits::MAX_REQUEST_BYTES;

/// What all of a node's connections share.
struct Shared {
    host: Host,
    started_at: Instant,
    last_connection_id: AtomicU64,
    budget: budget::Budget,
    lanes: lanes::Lanes,
    read_rounds: read_rounds::ReadRounds,
    write_rounds: write_rounds::WriteRounds,
    pauses: pauses::Pauses,
    threads: Semaphore,
    read_memory: Arc<Semaphore>,
    scripts: commands::scripts::Scripts,
    hub: hub::Hub,
    topology: commands::cluster::Cached,
}

impl Shared {
    async fn on_thread<T: Send + 'static>(
        &self,
        work: impl FnOnce() -> T + Send + 'static,
    ) -> Result<T, Error> {
        let _turn = self.threads.acquire().await;
        tokio::task::spawn_blocking(work).await.map_err(|_| Error::stopping())
    }

    /// Returns how many connections it has reached, on all nodes.
    async fn publish(
        &self,
        Publication { namespace, channel, payload }: Publication,
    ) -> Result<u64, Error> {
        self.host.publish(wire::Publication { namespace, channel, payload }).await
    }
}

/// Serves until the node closes its ports.
pub async fn serve(Port { mut connections, mut units, host }: Port) {
    let shared = Arc::new(Shared {
        host,
        started_at: Instant::now(),
        last_connection_id: 0.into(),
        budget: Default::default(),
        lanes: Default::default(),
        read_rounds: Default::default(),
        write_rounds: Default::default(),
        pauses: pauses::Pauses::new(Instant::now()),
        threads: Semaphore::new(MAX_THREADS),
        read_memory: Semaphore::new(MAX_READ_BYTES).into(),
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
    let run_forwarded = async {
        while let Some((unit, answer)) = units.recv().await {
            let shared = shared.clone();
            tokio::spawn(
                async move { answer.send(lanes::run_forwarded(&shared, unit).await).is_ok() },
            );
        }
    };
    tokio::select! { () = accept => {}, () = run_forwarded => {}, () = shared.pauses.keep_ticking() => {} }
}

/// `FUZZ_SCALE=100` runs the seeded tests a hundred times as long.
#[cfg(test)]
fn seeds(count: u64) -> std::ops::Range<u64> {
    let scale = std::env::var("FUZZ_SCALE").map_or(Ok(1), |text| text.parse());
    0..count * scale.expect("FUZZ_SCALE is a whole number")
}
