//! One node: its address and directory, which last, and its process, which comes and goes.
//!
//! No process outlives its test. A drop kills it; if the test itself is killed, the node sees its
//! standard input end, and the kernel wakes a frozen one because its process group is orphaned.

use std::fs::{self, File};
use std::io::{self, BufRead, BufReader, Write};
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::sync::{Arc, mpsc};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use ringkeep_proto::v1::{StatusRequest, StatusResponse, admin_client::AdminClient};
use ringkeep_routing::dial::Dialer;
use ringkeep_routing::tls::Tls;
use ringkeep_storage::EngineKind;
use rustix::process::{Pid, Resource, Rlimit, Signal, getrlimit, kill_process, prlimit};
use tokio::net::TcpSocket;
use tonic::transport::Channel;

use super::network::Network;
use super::{BINARY, PATIENCE, Spec, reserve, reserve_port, until_some};

const STATUS_TIMEOUT: Duration = Duration::from_secs(10);

pub struct Node {
    /// Where peers and clients reach it: at its proxy, if it has one.
    pub address: String,
    pub dir: PathBuf,
    pub engine: EngineKind,
    /// What it starts next.
    pub binary: String,
    index: usize,
    /// Beyond those that every node has.
    pub flags: Vec<String>,
    pub variables: Vec<(&'static str, String)>,
    /// With the administrator's certificate, if the node checks its callers.
    pub dialer: Dialer,
    network: Arc<Network>,
    port: TcpSocket,
    http_port: TcpSocket,
    resp_port: TcpSocket,
    log: PathBuf,
    process: Option<Process>,
}

struct Process {
    child: Child,
    /// Copies standard error to the log, which a full disk of the node's then cannot cut short.
    logger: JoinHandle<()>,
    log_offset: usize,
}

/// How a process ended by itself, and all that it logged.
#[derive(Debug)]
pub struct Exit {
    code: Option<i32>,
    signal: Option<i32>,
    log: String,
}

impl Exit {
    #[track_caller]
    pub fn assert_disk_full(&self) {
        // fjall does not pass on why a write on one of its own threads failed.
        self.assert_says(match self.log.contains("an earlier write or compaction failed") {
            true => "check the disk and its free space, then restart the node",
            false => "the disk is full: free some space and restart the node",
        });
    }

    #[track_caller]
    pub fn assert_damaged(&self) {
        self.assert_says("stored data is damaged");
    }

    #[track_caller]
    pub fn assert_says(&self, message: &str) {
        let Self { code, log, .. } = self;
        let clear = *code == Some(3) && log.contains(message) && !log.contains("panicked");
        assert!(clear, "expected status 3 and {message:?}, got {code:?} and:\n{log}");
    }
}

impl Node {
    pub(super) async fn new(index: usize, spec: &Spec, root: &Path, network: Arc<Network>) -> Self {
        let port = spec.address.map_or_else(reserve_port, reserve);
        let listen = port.local_addr().unwrap();
        let address = if spec.proxied { network.proxy(index, listen).await } else { listen };
        let memory = spec.memory.iter().flat_map(|memory| ["--memory", memory]);
        let mut flags: Vec<_> =
            memory.chain(spec.flags.iter().copied()).map(String::from).collect();
        if spec.secure {
            let dir = root.join("certs/node-localhost");
            flags.extend(["--tls-dir".into(), dir.display().to_string()]);
        }
        let tls = spec.secure.then(|| Tls::from_dir(root.join("certs/admin")).unwrap());
        Self {
            address: address.to_string(),
            dir: root.join(format!("node-{index}")),
            engine: spec.engines[index % spec.engines.len()],
            binary: BINARY.into(),
            index,
            flags,
            variables: Vec::new(),
            dialer: Dialer::default().with_tls(tls),
            network,
            port,
            http_port: reserve_port(),
            resp_port: reserve_port(),
            log: root.join(format!("node-{index}.log")),
            process: None,
        }
    }

    #[track_caller]
    pub fn start(&mut self) {
        if let Err(Exit { code, log, .. }) = self.try_start() {
            panic!("node {} did not start; its status is {code:?}:\n{log}", self.index);
        }
    }

    /// Returns once the node listens, or has refused to.
    pub fn try_start(&mut self) -> Result<(), Exit> {
        assert!(self.process.is_none(), "node {} is running already", self.index);
        let mut log = File::options().create(true).append(true).open(&self.log).unwrap();
        writeln!(log, "--- start").unwrap();
        let log_offset = log.metadata().unwrap().len() as usize;

        let mut pids = self.network.pids.lock().unwrap();
        let mut child = self.command().spawn().unwrap();
        pids.insert(self.index, child.id());
        drop(pids);

        let (stdout, mut stderr) = (child.stdout.take().unwrap(), child.stderr.take().unwrap());
        let logger = thread::spawn(move || drop(io::copy(&mut stderr, &mut log)));
        self.process = Some(Process { child, logger, log_offset });
        let (announce, announced) = mpsc::channel();
        thread::spawn(move || announce.send(BufReader::new(stdout).lines().next().is_some()));
        let listens = announced.recv_timeout(PATIENCE).expect("a node neither listens nor exits");
        if listens { Ok(()) } else { Err(self.reap()) }
    }

    fn command(&self) -> Command {
        // With SIGXFSZ ignored, a write past the file size limit fails as on a full disk.
        let mut command = Command::new("/bin/sh");
        command.args(["-c", r#"trap '' XFSZ; exec "$0" "$@""#, &self.binary]).env_clear();
        command.args(["serve", "--exit-with-stdin", "--data-dir"]).arg(&self.dir);
        command.args(["--listen", &self.listen_address(), "--http-listen", &self.http_address()]);
        command.args(["--advertise", &self.address, "--engine", &self.engine.to_string()]);
        command.args(["--resp-listen", &self.resp_address()]).args(&self.flags);
        // So that any test can be run with the threads of a larger machine.
        command.envs(std::env::vars().filter(|(name, _)| name == "RINGKEEP_CORES"));
        command.envs(self.variables.clone());
        command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
        command.process_group(0);
        command
    }

    /// `kill -9`, of a node that must have been running.
    #[track_caller]
    pub fn kill(&mut self) {
        self.assert_alive();
        self.signal(Signal::KILL);
        self.reap();
    }

    /// SIGTERM, after which it must end well.
    pub async fn terminate(&mut self) {
        self.signal(Signal::TERM);
        let exit = self.exit().await;
        assert_eq!(exit.code, Some(0), "{exit:?}");
    }

    /// Gives it another address for its next start, with no proxy. Returns the old one's port.
    pub fn relocate(&mut self, to: TcpSocket) -> TcpSocket {
        self.address = to.local_addr().unwrap().to_string();
        std::mem::replace(&mut self.port, to)
    }

    /// Behind its proxy, if it has one.
    pub fn listen_address(&self) -> String {
        self.port.local_addr().unwrap().to_string()
    }

    pub fn resp_address(&self) -> String {
        self.resp_port.local_addr().unwrap().to_string()
    }

    pub fn http_address(&self) -> String {
        self.http_port.local_addr().unwrap().to_string()
    }

    /// Kills the node if it is running. Returns its exit if it got there first.
    pub fn stop(&mut self) -> Option<Exit> {
        self.process.as_mut()?.child.kill().unwrap();
        Some(self.reap()).filter(|exit| exit.signal != Some(Signal::KILL.as_raw()))
    }

    pub fn signal(&self, signal: Signal) {
        kill_process(self.pid(), signal).unwrap();
    }

    /// Until the next start, no byte can be written to any file past `file_bytes`.
    pub fn fill_disk(&self, file_bytes: u64) {
        let limit = Rlimit { current: Some(file_bytes), ..getrlimit(Resource::Fsize) };
        prlimit(Some(self.pid()), Resource::Fsize, limit).unwrap();
    }

    pub fn is_started(&self) -> bool {
        self.process.is_some()
    }

    /// How the process ended, if it has.
    pub fn try_exit(&mut self) -> Option<Exit> {
        self.process.as_mut()?.child.try_wait().unwrap().map(|_| self.reap())
    }

    pub async fn exit(&mut self) -> Exit {
        until_some(&format!("node {} to exit", self.index), async || self.try_exit()).await
    }

    #[track_caller]
    pub fn assert_alive(&mut self) {
        if let Some(Exit { code, log, .. }) = self.try_exit() {
            panic!("node {} stopped by itself, with status {code:?}:\n{log}", self.index);
        }
    }

    pub(super) fn reap(&mut self) -> Exit {
        let Process { mut child, logger, log_offset } = self.process.take().unwrap();
        self.network.pids.lock().unwrap().remove(&self.index);
        // `wait` would close it first, and so ask the node to stop.
        let _stdin = child.stdin.take();
        let status = child.wait().unwrap();
        logger.join().unwrap();
        let log = fs::read(&self.log).unwrap();
        let log = String::from_utf8_lossy(&log[log_offset..]).into_owned();
        Exit { code: status.code(), signal: status.signal(), log }
    }

    fn pid(&self) -> Pid {
        Pid::from_child(&self.process.as_ref().expect("the node is not running").child)
    }

    /// All that its processes have logged.
    pub fn log(&self) -> String {
        String::from_utf8_lossy(&fs::read(&self.log).unwrap_or_default()).into_owned()
    }

    pub fn resident_bytes(&self) -> u64 {
        memory_bytes(self.pid(), "VmRSS:").expect("the node has exited")
    }

    /// Of all its threads, in the kernel too.
    pub fn cpu_time(&self) -> Duration {
        let stat =
            fs::read_to_string(format!("/proc/{}/stat", self.pid().as_raw_nonzero())).unwrap();
        let fields = stat.rsplit_once(')').unwrap().1.split_whitespace();
        // utime and stime, in hundredths of a second.
        Duration::from_millis(fields.skip(11).take(2).map(|n| 10 * n.parse::<u64>().unwrap()).sum())
    }

    pub fn peak_resident_bytes(&self) -> u64 {
        memory_bytes(self.pid(), "VmHWM:").expect("the node has exited")
    }

    /// A connection that goes around the proxy, so that no network fault touches it.
    pub fn channel(&self) -> Channel {
        self.dialer.endpoint(&self.listen_address()).unwrap().connect_lazy()
    }

    pub async fn try_status(&self) -> Option<StatusResponse> {
        let mut admin = AdminClient::new(self.channel());
        let status =
            tokio::time::timeout(STATUS_TIMEOUT, admin.status(StatusRequest::default())).await;
        Some(status.ok()?.ok()?.into_inner())
    }

    pub async fn status(&self) -> StatusResponse {
        until_some(&format!("node {}'s status", self.index), async || self.try_status().await).await
    }

    /// Events of one name since the node last started.
    pub async fn counter(&self, name: &str) -> u64 {
        self.status().await.counters.get(name).copied().unwrap_or(0)
    }
}

pub(super) fn memory_bytes(pid: Pid, field: &str) -> Option<u64> {
    let status = fs::read_to_string(format!("/proc/{}/status", pid.as_raw_nonzero())).ok()?;
    let mut words = status.split_whitespace().skip_while(|&word| word != field);
    Some(words.nth(1)?.parse::<u64>().unwrap() << 10)
}

impl Drop for Node {
    fn drop(&mut self) {
        if let Some(mut process) = self.process.take() {
            let _ = process.child.kill();
            let _ = process.child.wait();
        }
    }
}
