//! A client command that runs beside the test, and is killed when dropped.

use std::path::Path;
use std::process::Stdio;
use std::time::Duration;

use rustix::process::{Pid, Signal, kill_process};
use tokio::io::{AsyncBufReadExt, BufReader, Lines};
use tokio::net::unix::pipe::Receiver;
use tokio::process::{Child, Command};
use tokio::time::timeout;

use super::{BINARY, PATIENCE};

pub struct Background {
    child: Child,
    /// Of standard output and standard error.
    lines: Lines<BufReader<Receiver>>,
}

impl Background {
    /// It runs in `dir`, with the endpoints in its environment.
    pub fn start(endpoints: &str, dir: &Path, args: &[&str]) -> Self {
        let (reader, writer) = std::io::pipe().unwrap();
        let mut command = Command::new(BINARY);
        command.args(args).env_clear().env("RINGKEEP_ENDPOINTS", endpoints);
        command.stdin(Stdio::null()).stdout(writer.try_clone().unwrap()).stderr(writer);
        let child = command.current_dir(dir).kill_on_drop(true).spawn().unwrap();
        Self {
            child,
            lines: BufReader::new(Receiver::from_owned_fd(reader.into()).unwrap()).lines(),
        }
    }

    pub fn signal(&self, signal: Signal) {
        kill_process(self.pid(), signal).unwrap();
    }

    fn pid(&self) -> Pid {
        Pid::from_raw(self.child.id().unwrap() as i32).unwrap()
    }

    /// `None` once it has ended.
    pub fn peak_resident_bytes(&self) -> Option<u64> {
        super::node::memory_bytes(self.pid(), "VmHWM:")
    }

    pub async fn line(&mut self) -> String {
        self.line_within(PATIENCE).await
    }

    pub async fn line_within(&mut self, patience: Duration) -> String {
        self.next_line(patience).await.expect("the command printed no more")
    }

    async fn next_line(&mut self, patience: Duration) -> Option<String> {
        timeout(patience, self.lines.next_line()).await.expect("the command is silent").unwrap()
    }

    /// Its status and the rest of its output, once it and all that it started have ended.
    pub async fn finish(mut self) -> (Option<i32>, String) {
        let mut rest = String::new();
        while let Some(line) = self.next_line(PATIENCE).await {
            rest += &(line + "\n");
        }
        (self.child.wait().await.unwrap().code(), rest)
    }
}
