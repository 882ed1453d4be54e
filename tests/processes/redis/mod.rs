//! The Redis port. The tests that need Valkey or Python's clients are `tests/faults tools`.

mod abuse;
mod at_scale;
mod blocking;
mod collections;
mod commands;
mod contention;
mod differential;
mod heavy;
mod import;
mod queues;
mod shared_connection;
mod stalls;
mod stock_clients;
mod valkey;
mod wire;

use ringkeep_storage::EngineKind::Fjall;

pub use self::wire::{Value, Wire};
use crate::harness::{Cluster, Spec};

async fn start() -> Cluster {
    Cluster::start(Spec::standard(Fjall)).await
}

fn connect(cluster: &Cluster, node: usize) -> Wire {
    Wire::connect(&cluster.nodes[node % cluster.nodes.len()].resp_address())
}
