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
mod introspection;
mod library_commands;
mod moving;
mod notifications;
mod queues;
mod sentinel;
mod shared_connection;
mod stalls;
mod stock_clients;
mod tracking;
mod valkey;
pub mod wire;

use std::process::Command;

use ringkeep_storage::EngineKind::Fjall;

pub use self::wire::{Value, Wire};
use crate::harness::{Cluster, Output, Spec, output_of};

async fn start() -> Cluster {
    Cluster::start(Spec::standard(Fjall)).await
}

fn connect(cluster: &Cluster, node: usize) -> Wire {
    Wire::connect(&cluster.nodes[node % cluster.nodes.len()].resp_address())
}

/// A program of `tests/clients`.
fn client_program(file: &str) -> Command {
    let mut command = Command::new(if file.ends_with(".py") { "python3" } else { "node" });
    command.arg(format!("{}/../../tests/clients/{file}", env!("CARGO_MANIFEST_DIR")));
    command.env("PYTHONDONTWRITEBYTECODE", "1");
    command
}

/// One of Valkey's programs, pointed at a server.
fn valkey_program(name: &str, address: &str) -> Command {
    let (mut command, (host, port)) = (Command::new(name), address.split_once(':').unwrap());
    command.args(["-h", host, "-p", port]);
    command
}

fn cli(cluster: &Cluster, args: &[&str]) -> Output {
    output_of(valkey_program("valkey-cli", &cluster.nodes[0].resp_address()).args(args))
}
