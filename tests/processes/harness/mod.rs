//! Starts clusters of the real binary on loopback, and does harm to them.

mod background;
mod cluster;
mod counters;
pub mod files;
mod ledger;
mod network;
mod node;
pub mod settings;
mod socket_owner;

use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

pub use background::Background;
pub use cluster::{Cluster, Spec};
pub use counters::{Counters, Route, Tally};
pub use ledger::{Ledger, Writers, noise};
pub use network::{Link, Source};
pub use node::{Exit, Node};

pub const BINARY: &str = env!("CARGO_BIN_EXE_ringkeep");
/// How long anything that must happen may take. Only a failing test waits this long.
pub const PATIENCE: Duration = Duration::from_secs(120);
const POLL_INTERVAL: Duration = Duration::from_millis(25);
pub const MIB: u64 = 1 << 20;

/// Runs a test on this thread, which it may block: proxies and clients have threads of their own.
pub fn run(test: impl Future<Output = ()>) {
    let mut runtime = tokio::runtime::Builder::new_multi_thread();
    runtime.worker_threads(2).enable_all().build().unwrap().block_on(test);
}

/// Repeats `attempt` until it gives a value.
pub async fn until_some<T>(what: &str, mut attempt: impl AsyncFnMut() -> Option<T>) -> T {
    let began = Instant::now();
    loop {
        if let Some(value) = attempt().await {
            return value;
        }
        assert!(began.elapsed() < PATIENCE, "gave up waiting for {what}");
        tokio::time::sleep(POLL_INTERVAL).await;
    }
}

pub async fn until(what: &str, mut holds: impl AsyncFnMut() -> bool) {
    until_some(what, async || holds().await.then_some(())).await;
}

#[derive(Debug)]
pub struct Output {
    pub code: Option<i32>,
    pub stdout: String,
    pub stderr: String,
}

impl Output {
    pub fn json(&self) -> serde_json::Value {
        serde_json::from_str(&self.stdout).unwrap_or_else(|error| panic!("{error}: {self:?}"))
    }
}

/// Runs a client command to its end.
pub fn ringkeep(args: &[&str]) -> Output {
    let output = Command::new(BINARY).env_clear().args(args).stdin(Stdio::null()).output().unwrap();
    let text = |bytes: &[u8]| String::from_utf8_lossy(bytes).into_owned();
    Output {
        code: output.status.code(),
        stdout: text(&output.stdout),
        stderr: text(&output.stderr),
    }
}
