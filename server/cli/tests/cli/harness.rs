//! Runs `ringkeep`. Whatever a test starts ends with it, and no command uses the default endpoint.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::TcpListener;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::process::{Child, Command, Output, Stdio};
use std::sync::atomic::{AtomicU16, Ordering};
use std::sync::mpsc::{self, Receiver, RecvTimeoutError};
use std::thread;
use std::time::{Duration, Instant};

use rustix::process::{Pid, Signal, kill_process};
use serde_json::Value;
use tempfile::TempDir;

pub const PATIENCE: Duration = Duration::from_secs(120);

/// Splits `line` at spaces.
pub fn ringkeep(line: &str) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_ringkeep"));
    command.env_clear().args(line.split_whitespace()).stdin(Stdio::null());
    command
}

pub struct Ran {
    pub code: Option<i32>,
    pub stdout: Vec<u8>,
    pub stderr: String,
}

pub trait Run {
    fn run(&mut self) -> Ran;
    fn feed(&mut self, input: &[u8]) -> Ran;
}

impl Run for Command {
    fn run(&mut self) -> Ran {
        self.output().unwrap().into()
    }

    fn feed(&mut self, input: &[u8]) -> Ran {
        let piped = self.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
        let mut child = piped.spawn().unwrap();
        // A command may refuse its input before the end.
        let _ = child.stdin.take().unwrap().write_all(input);
        child.wait_with_output().unwrap().into()
    }
}

impl From<Output> for Ran {
    fn from(Output { status, stdout, stderr }: Output) -> Self {
        Self { code: status.code(), stdout, stderr: String::from_utf8(stderr).unwrap() }
    }
}

impl Ran {
    /// Standard output, of a command that must have ended with `code`.
    #[track_caller]
    pub fn exits(self, code: i32) -> String {
        let stdout = String::from_utf8_lossy(&self.stdout).into_owned();
        assert_eq!(self.code, Some(code), "{stdout}{}", self.stderr);
        stdout
    }

    #[track_caller]
    pub fn ok(self) -> String {
        self.exits(0)
    }

    #[track_caller]
    pub fn json(self, code: i32) -> Value {
        serde_json::from_str(&self.exits(code)).unwrap()
    }

    #[track_caller]
    pub fn fails(self, code: i32, says: &str) {
        assert!(self.stderr.contains(says), "expected {says:?} in: {}", self.stderr);
        assert_eq!(self.exits(code), "");
    }

    /// The error of a command that was run with `--json`.
    #[track_caller]
    pub fn error(self, code: i32) -> Value {
        assert_eq!(self.code, Some(code), "{}", self.stderr);
        serde_json::from_str::<Value>(&self.stderr).unwrap()["error"].take()
    }
}

#[track_caller]
pub fn eventually(what: &str, mut holds: impl FnMut() -> bool) {
    let began = Instant::now();
    while !holds() {
        assert!(began.elapsed() < PATIENCE, "gave up waiting until {what}");
        thread::sleep(Duration::from_millis(50));
    }
}

/// The first of three free ports, with three more 100 and 200 above for `dev`'s Redis and HTTP. They
/// lie below the range that systems hand out, so they stay free while a node restarts, and a fourth
/// is held to keep other runs of these tests off them.
pub fn free_ports() -> u16 {
    static NEXT: AtomicU16 = AtomicU16::new(0);
    loop {
        let block = (std::process::id() % 500) as u16 + NEXT.fetch_add(1, Ordering::Relaxed);
        let first = 12_000 + block / 25 * 300 + block % 25 * 4;
        let bind = |port| TcpListener::bind(("127.0.0.1", port));
        if let Ok(claim) = bind(first + 3) {
            std::mem::forget(claim);
            if (first..first + 3)
                .all(|port| [port, port + 100, port + 200].into_iter().all(|at| bind(at).is_ok()))
            {
                return first;
            }
        }
    }
}

pub fn free_address() -> String {
    format!("127.0.0.1:{}", free_ports())
}

/// What a file's group and everyone else may do with it.
pub fn mode_for_others(path: impl AsRef<Path>) -> u32 {
    std::fs::metadata(path).unwrap().permissions().mode() & 0o077
}

pub fn set_mode(path: impl AsRef<Path>, mode: u32) {
    std::fs::set_permissions(path, std::fs::Permissions::from_mode(mode)).unwrap();
}

pub fn signal(pid: u64, signal: Signal) {
    kill_process(Pid::from_raw(pid as i32).unwrap(), signal).unwrap();
}

/// A long-running command, which is killed when dropped.
pub struct Running {
    child: Child,
    lines: Receiver<String>,
}

impl Running {
    pub fn start(command: &mut Command) -> Self {
        let mut child = command.stdout(Stdio::piped()).spawn().unwrap();
        let stdout = child.stdout.take().unwrap();
        Self::reading(child, stdout)
    }

    /// Its lines are those of standard output and standard error.
    pub fn merged(command: &mut Command) -> Self {
        let (reader, writer) = std::io::pipe().unwrap();
        let child = command.stdout(writer.try_clone().unwrap()).stderr(writer).spawn().unwrap();
        command.stdout(Stdio::null()).stderr(Stdio::null());
        Self::reading(child, reader)
    }

    pub fn reading(child: Child, output: impl Read + Send + 'static) -> Self {
        let (sender, lines) = mpsc::sync_channel(64);
        let mut printed = BufReader::new(output).lines().map_while(Result::ok);
        thread::spawn(move || printed.try_for_each(|line| sender.send(line)));
        Self { child, lines }
    }

    #[track_caller]
    pub fn line(&self) -> String {
        self.lines.recv_timeout(PATIENCE).expect("the command printed no more")
    }

    #[track_caller]
    pub fn json(&self) -> Value {
        serde_json::from_str(&self.line()).unwrap()
    }

    /// The remaining lines, once every process that could print one has ended.
    #[track_caller]
    pub fn rest(&self) -> Vec<String> {
        let mut rest = Vec::new();
        loop {
            match self.lines.recv_timeout(PATIENCE) {
                Ok(line) => rest.push(line),
                Err(RecvTimeoutError::Disconnected) => return rest,
                Err(RecvTimeoutError::Timeout) => panic!("it still runs, after {rest:?}"),
            }
        }
    }

    pub fn pid(&self) -> u64 {
        self.child.id().into()
    }

    pub fn type_in(&mut self, text: &str) {
        self.child.stdin.as_mut().unwrap().write_all(text.as_bytes()).unwrap();
    }

    /// Returns the exit status.
    pub fn stop(mut self, with: Signal) -> Option<i32> {
        signal(self.pid(), with);
        self.wait()
    }

    pub fn wait(&mut self) -> Option<i32> {
        eventually("it has stopped", || self.child.try_wait().unwrap().is_some());
        self.child.wait().unwrap().code()
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}

pub fn serve(dir: &Path, address: &str) -> Command {
    let mut command = ringkeep(&format!("serve --log-level error --listen {address} --data-dir"));
    command.arg(dir);
    command
}

/// Waits until the node listens.
pub fn listening(command: &mut Command) -> Running {
    let node = Running::start(command);
    assert!(node.line().contains("listening"));
    node
}

pub struct Cluster {
    pub nodes: Vec<Option<Running>>,
    pub addresses: Vec<String>,
    pub dir: TempDir,
    /// For every client command.
    flags: &'static str,
}

impl Cluster {
    /// Nodes that are not a cluster yet.
    pub fn unformed(count: usize) -> Self {
        let addresses = (0..count).map(|_| free_address()).collect();
        let nodes = (0..count).map(|_| None).collect();
        let mut cluster = Self { nodes, addresses, dir: TempDir::new().unwrap(), flags: "" };
        (0..count).for_each(|node| cluster.restart(node));
        cluster
    }

    /// Every node holds every shard.
    pub fn new(count: usize) -> Self {
        let cluster = Self::unformed(count);
        cluster.init(&format!("--shards 4 --replicas {count}")).run().ok();
        cluster
    }

    /// One node with TLS, whose certificates are in `c`. Commands run as the administrator.
    pub fn secure() -> Self {
        let (dir, address) = (TempDir::new().unwrap(), free_address());
        ringkeep("certs c localhost").current_dir(&dir).run().ok();
        let mut serve = serve(Path::new("0"), &address);
        let node = listening(serve.args(["--tls-dir", "c/node-localhost"]).current_dir(&dir));
        let init = format!("cluster init {address} --replicas 1 --shards 1");
        let flags = "--tls-dir c/admin";
        let cluster = Self { nodes: vec![Some(node)], addresses: vec![address], dir, flags };
        cluster.run(&init).ok();
        cluster
    }

    pub fn serve(&self, node: usize) -> Command {
        serve(&self.dir.path().join(node.to_string()), &self.addresses[node])
    }

    pub fn restart(&mut self, node: usize) {
        self.nodes[node] = None;
        self.nodes[node] = Some(listening(&mut self.serve(node)));
    }

    pub fn init(&self, flags: &str) -> Command {
        ringkeep(&format!("cluster init {} {flags}", self.addresses.join(" ")))
    }

    fn with_flags(&self, line: &str) -> String {
        format!("--endpoints {} {} {line}", self.addresses.join(","), self.flags)
    }

    /// A client command, which runs in the cluster's directory.
    pub fn command(&self, line: &str) -> Command {
        let mut command = ringkeep(&self.with_flags(line));
        command.env("RINGKEEP_TIMEOUT", "60s").current_dir(&self.dir);
        command
    }

    pub fn run(&self, line: &str) -> Ran {
        self.command(line).run()
    }

    /// Runs a client command on a terminal, where `typed` is typed. All that the terminal shows is the
    /// standard output of the result.
    pub fn on_a_terminal(&self, line: &str, typed: &str) -> Ran {
        let binary = env!("CARGO_BIN_EXE_ringkeep");
        let line = format!("'{binary}' --timeout 60s {}", self.with_flags(line));
        let mut script = Command::new("script");
        script.env_clear().current_dir(&self.dir).args(["-qec", &line, "/dev/null"]);
        script.feed(typed.as_bytes())
    }

    /// `lock` with `flags`, of a shell script.
    pub fn lock(&self, flags: &str, script: &str) -> Command {
        let mut command = self.command(&format!("lock {flags} -- sh -c"));
        command.arg(script);
        command
    }

    /// A `lock` whose command prints its token, and ends when a line is typed in.
    pub fn contend(&self, flags: &str) -> Running {
        let script = "echo $RINGKEEP_FENCING_TOKEN; read line";
        Running::merged(self.lock(flags, script).stdin(Stdio::piped()))
    }

    /// Waits until the lock is held, and returns the token too.
    pub fn hold(&self, flags: &str) -> (Running, u64) {
        let holder = self.contend(flags);
        let line = holder.line();
        (holder, line.parse().expect(&line))
    }

    /// Of a lock that is held.
    pub fn waiters(&self, name: &str) -> u64 {
        self.run(&format!("locks list {name} --json")).json(0)["waiter_count"].as_u64().unwrap()
    }
}
