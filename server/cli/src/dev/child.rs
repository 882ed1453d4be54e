//! One of `dev`'s nodes: a `serve` process that stops when our end of its standard input closes,
//! which happens however `dev` ends.

use std::ffi::OsString;
use std::fs::File;
use std::io::{self, BufRead, Seek, SeekFrom};
use std::path::{Path, PathBuf};
use std::process::Stdio;

use tokio::io::{AsyncBufReadExt, BufReader};
use tokio::process::{self, ChildStdin, Command};

use super::layout::Ports;
use crate::failure::{Failure, Result};
use crate::serve::{ORPHAN_GRACE, Tuned};
use crate::settings::VARIABLE_PREFIX;

/// How much of the end of a log is searched for the error that stopped its node.
const MAX_LOG_TAIL_BYTES: u64 = 16 << 10;

pub struct Child {
    pub number: usize,
    pub address: String,
    pub resp_address: String,
    pub http_address: String,
    pub pid: u32,
    pub log: PathBuf,
    /// The program and its arguments, as someone would run it by hand.
    command: Vec<OsString>,
    /// Where this run's part of the log begins.
    log_start: u64,
    process: process::Child,
    lifeline: Option<ChildStdin>,
}

pub fn log_path(dir: &Path, number: usize) -> PathBuf {
    dir.join(format!("node-{number}.log"))
}

impl Child {
    /// `dir` is absolute, and `log` is the node's log file, open for appending.
    pub fn spawn(
        dir: &Path,
        number: usize,
        Ports { grpc: address, resp: resp_address, http: http_address }: Ports,
        log: File,
        engine: &str,
        tuned: Tuned,
    ) -> io::Result<Self> {
        let data_dir = dir.join(format!("node-{number}"));
        let Tuned { memory_bytes, strict_reads, log_level, .. } = tuned;
        let flags = format!(
            "--listen {address} --resp-listen {resp_address} --http-listen {http_address} \
             --engine {engine} --memory {}KiB \
             --strict-reads={strict_reads} --log-level {log_level}",
            memory_bytes >> 10
        );
        let program = std::env::current_exe()?;
        let mut command =
            vec![program.into(), "serve".into(), "--data-dir".into(), data_dir.into()];
        command.extend(flags.split(' ').map(OsString::from));

        let log_start = log.metadata()?.len();
        // A setting meant for a lone node, such as an address to advertise, must not reach all.
        let inherited = std::env::vars_os()
            .filter(|(name, _)| !name.as_encoded_bytes().starts_with(VARIABLE_PREFIX.as_bytes()));
        let mut process = Command::new(&command[0])
            .args(&command[1..])
            .arg("--exit-with-stdin")
            .env_clear()
            .envs(inherited)
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .stderr(log)
            .spawn()?;
        let (pid, lifeline) = (process.id().unwrap_or_default(), process.stdin.take());
        let log = log_path(dir, number);
        Ok(Self {
            number,
            address,
            resp_address,
            http_address,
            pid,
            log,
            command,
            log_start,
            process,
            lifeline,
        })
    }

    /// Waits for the line that the node prints once it listens.
    pub async fn listening(&mut self) -> Result<()> {
        if let Some(stdout) = &mut self.process.stdout
            && let Ok(1..) = BufReader::new(stdout).read_line(&mut String::new()).await
        {
            return Ok(());
        }
        Err(Failure::other(self.ended().await))
    }

    /// Waits for the process to end, and says why it did.
    pub async fn ended(&mut self) -> String {
        let status = self.process.wait().await.map_or_else(|e| e.to_string(), |s| s.to_string());
        let Self { number, address, log, .. } = &*self;
        let why = self.last_error().ok().flatten().unwrap_or(status);
        format!("node {number} ({address}) stopped: {why}\nIts log is {}", log.display())
    }

    fn last_error(&self) -> io::Result<Option<String>> {
        let mut log = File::open(&self.log)?;
        let tail = log.metadata()?.len().saturating_sub(MAX_LOG_TAIL_BYTES);
        log.seek(SeekFrom::Start(tail.max(self.log_start)))?;
        let mut error: Option<String> = None;
        for line in io::BufReader::new(log).split(b'\n') {
            let line = String::from_utf8_lossy(&line?).into_owned();
            match (line.strip_prefix("error: "), &mut error) {
                (Some(first), _) => error = Some(first.into()),
                (None, Some(error)) => *error += &format!("\n{line}"),
                (None, None) => {}
            }
        }
        Ok(error)
    }

    pub fn restart_command(&self) -> String {
        let quote = |word: &OsString| {
            let word = word.to_string_lossy();
            let plain = word.chars().all(|c| c.is_ascii_alphanumeric() || "/-_.:=".contains(c));
            if plain { word.into_owned() } else { format!("'{}'", word.replace('\'', r"'\''")) }
        };
        self.command.iter().map(quote).collect::<Vec<_>>().join(" ")
    }

    pub async fn stop(&mut self) {
        self.lifeline = None;
        // Only a frozen node outlasts its own grace.
        if tokio::time::timeout(ORPHAN_GRACE, self.process.wait()).await.is_err() {
            let _ = self.process.kill().await;
        }
    }
}
