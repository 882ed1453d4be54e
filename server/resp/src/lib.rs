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
mod changes;
mod clients;
mod commands;
mod connection;
mod context;
mod hub;
mod lanes;
mod notifications;
mod pauses;
mod questions;
mod read_rounds;
mod request;
mod stats;
mod table;
#[cfg(test)]
mod tests;
mod tracking;
mod units;
mod write_rounds;

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use futures_util::{StreamExt, stream};
use ringkeep_commands::draft::Publication;
use ringkeep_node::{Host, Port, wire};
use ringkeep_proto::v1::{Error, ErrorCode, GetRequest, GetResponse, Record};
use ringkeep_routing::commit::ReadMemory;
use ringkeep_routing::panics::contain_async;
use tokio::sync::Semaphore;

/// Where the ports keep what they must agree on.
const OWN_NAMESPACE: &str = "_redis";
/// Threads that run scripts and other long commands. More wait their turn.
const MAX_THREADS: usize = 16;

/// What all of a node's connections share.
struct Shared {
    host: Host,
    started_at: Instant,
    clients: clients::Clients,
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
    changes: changes::Changes,
    notifications: notifications::Notifications,
    tracking: tracking::Tracking,
    sentinel: commands::sentinel::Sentinel,
    stats: stats::Stats,
    slow_log: commands::slowlog::SlowLog,
    monitors: commands::monitor::Monitors,
}

/// Nothing that is done under one of the port's locks leaves its data half changed.
fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

impl Shared {
    fn needs_level_2(&self, what: &str) -> Result<(), Error> {
        if self.host.feature_level() >= 2 {
            return Ok(());
        }
        let message = format!(
            "{what} needs feature level 2; finish the upgrade first, as `ringkeep cluster status` says"
        );
        Err(Error::new(ErrorCode::UpgradeUnfinished, message))
    }

    /// A key of [`OWN_NAMESPACE`]. One that is absent is empty, with version 0.
    async fn read_own(&self, key: &'static str, timeout: Duration) -> Result<Record, Error> {
        let get =
            GetRequest { namespace: OWN_NAMESPACE.into(), key: key.into(), ..Default::default() };
        let outcome = self.host.client()?.with_timeout(timeout).forward(get.into()).await;
        Ok(GetResponse::try_from(outcome)?.record.unwrap_or_default())
    }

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
        if is_sharded {
            self.needs_level_2("SPUBLISH")?;
        }
        self.host.publish(wire::Publication { namespace, channel, payload, is_sharded }).await
    }
}

/// Whether the port has a command, and its subcommand if one is given. Both are in lower case.
pub fn has_command(name: &str, subcommand: Option<&str>) -> bool {
    let Some(row) = table::find(name.as_bytes()) else { return false };
    let mut words = row.command.syntax.split(|letter: char| " |[]".contains(letter));
    subcommand.is_none_or(|own| words.any(|word| word == own.to_uppercase()))
}

/// Serves on a task of its own, until the node closes its ports.
// Not async, so that the port is compiled in this crate, and as optimized as it.
pub fn spawn(port: Port) {
    tokio::spawn(serve(port));
}

async fn serve(Port { connections, cluster_connections, mut units, host }: Port) {
    let shared = Arc::new(Shared {
        host,
        started_at: Instant::now(),
        clients: Default::default(),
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
        changes: Default::default(),
        notifications: Default::default(),
        tracking: Default::default(),
        sentinel: Default::default(),
        stats: Default::default(),
        slow_log: Default::default(),
        monitors: Default::default(),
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
    tokio::select! {
        () = accept => {}
        () = run_forwarded => {}
        () = shared.pauses.keep_ticking() => {}
        () = shared.stats.keep_sampling() => {}
        () = changes::keep_following(&shared) => {}
        () = notifications::keep_refreshing(&shared) => {}
        () = commands::sentinel::keep_watching(&shared) => {}
    }
}

/// `FUZZ_SCALE=100` runs the seeded tests a hundred times as long.
#[cfg(test)]
fn seeds(count: u64) -> std::ops::Range<u64> {
    let scale = std::env::var("FUZZ_SCALE").map_or(Ok(1), |text| text.parse());
    0..count * scale.expect("FUZZ_SCALE is a whole number")
}
