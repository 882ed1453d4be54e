//! The port for Redis clients: RESP2 and RESP3, with Valkey's replies.
//!
//! This crate has the sockets: it parses requests, keeps each connection's state and order, and
//! bounds what connections may hold. What a command on keys means is in `ringkeep_commands`, which
//! [`units`] hands them to. The [`commands`] here concern a connection, a node or the whole cluster.
//!
//! `docs/redis.md` is the manual.

mod blocked;
mod budget;
mod call;
mod commands;
mod connection;
mod hub;
mod lanes;
mod pauses;
mod questions;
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

use futures_util::{StreamExt, stream};
use ringkeep_commands::draft::Publication;
use ringkeep_node::{Host, Port, wire};
use ringkeep_proto::v1::{Error, ErrorCode};
use ringkeep_routing::commit::ReadMemory;
use ringkeep_routing::panics::contain_async;
use tokio::sync::Semaphore;

/// Threads that run scripts and other long commands. More wait their turn.
const MAX_THREADS: usize = 16;

/// What all of a node's connections share.
struct Shared {
    host: Host,
    started_at: Instant,
    last_connection_id: AtomicU64,
    blocked: blocked::Blocked,
    budget: budget::Budget,
    lanes: lanes::Lanes,
    read_rounds: read_rounds::ReadRounds,
    write_rounds: write_rounds::WriteRounds,
    pauses: pauses::Pauses,
    threads: Semaphore,
    /// One runs at a time, which bounds their memory.
    huge_units: Semaphore,
    read_memory: ReadMemory,
    scripts: commands::scripts::Scripts,
    functions: commands::functions::Functions,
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
        Publication { namespace, channel, payload, is_sharded }: Publication,
    ) -> Result<u64, Error> {
        // An older node would hand it to the subscribers of the plain channel.
        if is_sharded && self.host.feature_level() < 2 {
            let message = "SPUBLISH needs feature level 2; finish the upgrade first, as `ringkeep cluster status` says";
            return Err(Error::new(ErrorCode::UpgradeUnfinished, message));
        }
        self.host.publish(wire::Publication { namespace, channel, payload, is_sharded }).await
    }
}

/// Serves until the node closes its ports.
pub async fn serve(Port { connections, cluster_connections, mut units, host }: Port) {
    let shared = Arc::new(Shared {
        host,
        started_at: Instant::now(),
        last_connection_id: 0.into(),
        blocked: Default::default(),
        budget: Default::default(),
        lanes: Default::default(),
        read_rounds: Default::default(),
        write_rounds: Default::default(),
        pauses: pauses::Pauses::new(Instant::now()),
        threads: Semaphore::new(MAX_THREADS),
        huge_units: Semaphore::new(1),
        read_memory: ReadMemory::default(),
        scripts: Default::default(),
        functions: Default::default(),
        hub: Default::default(),
        topology: Default::default(),
    });
    shared.host.receive_with(Box::new(questions::Answering(Arc::downgrade(&shared))));
    let accept = async {
        let second = stream::iter(cluster_connections).flatten().map(|socket| (socket, true));
        let mut all = stream::select(connections.map(|socket| (socket, false)), second);
        while let Some((Ok(socket), is_on_cluster_port)) = all.next().await {
            // A panic outside any command, as in the parser, ends its connection.
            tokio::spawn(contain_async(connection::serve(
                shared.clone(),
                socket,
                is_on_cluster_port,
            )));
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
