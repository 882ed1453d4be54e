//! Starts clusters of the real binary on loopback, and does harm to them.

mod background;
mod cluster;
mod counters;
pub mod files;
mod http;
mod ledger;
mod load;
mod network;
mod node;
pub mod settings;
mod socket_owner;
mod volume;

use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use ringkeep_storage::EngineKind;
use tokio::net::TcpSocket;

pub use background::Background;
pub use cluster::{Cluster, Spec};
pub use counters::{Counters, Route, Tally};
pub use http::http_get;
pub use ledger::{Ledger, Writers, noise};
pub use load::Load;
pub use network::{Link, Source};
pub use node::{Exit, Node};
pub use volume::Volume;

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

/// Runs `test` on all of `engines` at once. A thread has its engine's name, which a panic shows.
pub fn run_side_by_side(
    engines: impl IntoIterator<Item = EngineKind>,
    test: impl AsyncFn(EngineKind) + Sync,
) {
    std::thread::scope(|scope| {
        for engine in engines {
            let (named, test) = (std::thread::Builder::new().name(engine.to_string()), &test);
            named.spawn_scoped(scope, move || run(test(engine))).unwrap();
        }
    });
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
    #[track_caller]
    pub fn succeeded(self) -> Self {
        assert_eq!(self.code, Some(0), "{self:?}");
        self
    }

    #[track_caller]
    pub fn assert_failed(&self, code: i32, message: &str) {
        assert!(self.code == Some(code) && self.stderr.contains(message), "{self:?}");
    }

    pub fn json(&self) -> serde_json::Value {
        serde_json::from_str(&self.stdout).unwrap_or_else(|error| panic!("{error}: {self:?}"))
    }
}

/// Runs a client command to its end.
pub fn ringkeep(args: &[&str]) -> Output {
    output_of(Command::new(BINARY).env_clear().args(args))
}

pub fn output_of(command: &mut Command) -> Output {
    let output = command.stdin(Stdio::null()).output();
    let output = output.unwrap_or_else(|error| panic!("{:?}: {error}", command.get_program()));
    let text = |bytes: &[u8]| String::from_utf8_lossy(bytes).into_owned();
    Output {
        code: output.status.code(),
        stdout: text(&output.stdout),
        stderr: text(&output.stderr),
    }
}

/// Bound and never listening. Another process can bind the same port, and nobody is given it by
/// chance.
pub fn reserve_port() -> TcpSocket {
    reserve("127.0.0.1:0")
}

fn reserve(address: &str) -> TcpSocket {
    let port = TcpSocket::new_v4().unwrap();
    port.set_reuseaddr(true).unwrap();
    port.bind(address.parse().unwrap()).unwrap();
    port
}
