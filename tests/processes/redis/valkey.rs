//! A real Valkey, which is killed when dropped.

use std::net::TcpStream;
use std::process::Stdio;

use tempfile::TempDir;
use tokio::net::TcpSocket;
use tokio::process::{Child, Command};

use crate::harness::{reserve_port, until};

pub struct Valkey {
    pub address: String,
    pub other_port: u16,
    _child: Child,
    _dir: TempDir,
    _ports: [TcpSocket; 2],
}

impl Valkey {
    /// In the flags, `{port}` and `{other}` stand for its two ports.
    pub async fn start(flags: &str) -> Self {
        Self::configured("", flags).await
    }

    /// As [`Self::start`], with the text of its configuration file.
    pub async fn configured(config: &str, flags: &str) -> Self {
        let (ports, dir) = ([reserve_port(), reserve_port()], TempDir::new().unwrap());
        let [port, other_port] = [0, 1].map(|n| ports[n].local_addr().unwrap().port());
        let flags =
            flags.replace("{port}", &port.to_string()).replace("{other}", &other_port.to_string());
        std::fs::write(dir.path().join("conf"), config).unwrap();
        let mut server = Command::new("valkey-server");
        server.args(["conf", "--bind", "127.0.0.1", "--save", ""]).args(flags.split_whitespace());
        let child = server.current_dir(&dir).stdout(Stdio::null()).kill_on_drop(true).spawn();
        let (child, address) = (child.expect("valkey-server on PATH"), format!("127.0.0.1:{port}"));
        until("Valkey listens", async || TcpStream::connect(&address).is_ok()).await;
        Self { address, other_port, _child: child, _dir: dir, _ports: ports }
    }
}
