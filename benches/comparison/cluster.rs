//! A system's processes. They die, and their data goes, when the [`Cluster`] is dropped.

use std::fs::{self, File};
use std::net::{SocketAddr, TcpListener};
use std::path::PathBuf;
use std::process::{Child, Command, Stdio};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use tempfile::TempDir;
use tokio::time::{Instant, sleep, timeout_at};

use crate::Options;
use crate::systems::{CacheAside, Store, System};

const MEMBERS: usize = 3;
/// Long enough for a slow recovery of the large case.
const START_TIMEOUT: Duration = Duration::from_secs(600);
const RETRY_INTERVAL: Duration = Duration::from_millis(20);
const LOG_TAIL_LINES: usize = 10;

pub struct Member {
    pub name: String,
    pub data_dir: PathBuf,
    pub client_address: SocketAddr,
    /// For a system's own traffic, or for its Redis clients.
    pub peer_address: SocketAddr,
    /// For systems that vote on a third.
    #[cfg_attr(not(feature = "zookeeper"), expect(dead_code))]
    pub election_address: SocketAddr,
}

pub struct Cluster {
    system: &'static dyn System,
    members: Vec<Member>,
    // Before `dir`, so that the processes are gone when it is removed.
    processes: Vec<Process>,
    dir: TempDir,
}

struct Process(Child);

impl Drop for Process {
    fn drop(&mut self) {
        // These fail only if the process is gone already.
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}

/// A command with no settings from our environment, which is killed if this process is.
pub fn command(arguments: &[std::ffi::OsString]) -> Command {
    let mut command = Command::new("setpriv");
    command.args(["--pdeathsig", "KILL", "--"]).args(arguments).stdin(Stdio::null());
    command.env_clear().envs(std::env::var_os("PATH").map(|path| ("PATH", path)));
    command
}

impl Cluster {
    pub async fn launch(system: &'static dyn System, options: &Options) -> Result<Self> {
        let dir = TempDir::with_prefix_in("compare-", &options.dir)?;
        // All are held at once, so that they differ.
        let ports = (0..3 * MEMBERS).map(|_| TcpListener::bind("127.0.0.1:0"));
        let ports = ports.collect::<Result<Vec<_>, _>>()?;
        let mut members = Vec::new();
        for (index, own) in ports.chunks(3).enumerate() {
            let name = format!("n{index}");
            members.push(Member {
                data_dir: dir.path().join(&name),
                name,
                client_address: own[0].local_addr()?,
                peer_address: own[1].local_addr()?,
                election_address: own[2].local_addr()?,
            });
        }
        drop(ports);

        let mut cluster = Self { system, members, processes: Vec::new(), dir };
        cluster.start(options)?;
        let formed = system.form(&cluster.members, options).await;
        cluster.check_running()?;
        formed.map(|()| cluster)
    }

    pub fn system(&self) -> &'static dyn System {
        self.system
    }

    pub fn members(&self) -> &[Member] {
        &self.members
    }

    /// Starts every member on the data that it has.
    pub fn start(&mut self, options: &Options) -> Result<()> {
        self.processes =
            self.members.iter().map(|member| self.spawn(member, options)).collect::<Result<_>>()?;
        Ok(())
    }

    fn spawn(&self, member: &Member, options: &Options) -> Result<Process> {
        let log = File::options().create(true).append(true).open(self.log_of(member))?;
        let mut command = command(&self.system.arguments(member, &self.members, options)?);
        let child = command.stdout(log.try_clone()?).stderr(log).spawn();
        Ok(Process(child.context("cannot run setpriv; install util-linux")?))
    }

    /// `kill -9` of one member, which starts again after `downtime`.
    pub async fn crash(
        &mut self,
        index: usize,
        downtime: Duration,
        options: &Options,
    ) -> Result<()> {
        self.processes[index].0.kill()?;
        sleep(downtime).await;
        self.processes[index] = self.spawn(&self.members[index], options)?;
        Ok(())
    }

    pub fn addresses(&self) -> Vec<SocketAddr> {
        self.members.iter().map(|member| member.client_address).collect()
    }

    pub async fn cache(&self) -> Result<Arc<dyn CacheAside>> {
        self.system.cache(&self.addresses()).await
    }

    /// `kill -9` of every member, with no time for one to notice another's end.
    pub fn kill(&mut self) -> Result<()> {
        self.processes.iter_mut().try_for_each(|process| process.0.kill())?;
        self.processes.clear();
        Ok(())
    }

    /// A client, as soon as the system answers a read.
    pub async fn connect(&mut self) -> Result<Arc<dyn Store>> {
        let deadline = Instant::now() + START_TIMEOUT;
        loop {
            self.check_running()?;
            let attempt = async {
                let store = self.system.connect(&self.members).await?;
                store.get("ready".into()).await.map(|_| store)
            };
            match timeout_at(deadline, attempt).await.context("the cluster does not answer")? {
                Ok(store) => return Ok(store),
                Err(error) if Instant::now() >= deadline => return Err(error),
                Err(_) => sleep(RETRY_INTERVAL).await,
            }
        }
    }

    pub async fn connect_many(&mut self, count: usize) -> Result<Vec<Arc<dyn Store>>> {
        let mut stores = Vec::new();
        while stores.len() < count {
            stores.push(self.connect().await?);
        }
        Ok(stores)
    }

    /// Fails, with the end of its log, if a member has exited.
    pub fn check_running(&mut self) -> Result<()> {
        for index in 0..self.processes.len() {
            if let Some(status) = self.processes[index].0.try_wait()? {
                let member = &self.members[index];
                let log = fs::read(self.log_of(member))?;
                let log = String::from_utf8_lossy(&log);
                let lines: Vec<_> = log.lines().collect();
                let tail = lines[lines.len().saturating_sub(LOG_TAIL_LINES)..].join("\n");
                bail!("{} ended with {status}:\n{tail}", member.name);
            }
        }
        Ok(())
    }

    /// Each member's user and system CPU time so far, in seconds.
    pub fn cpu_seconds(&self) -> Result<Vec<f64>> {
        self.read_proc("stat", |stat| {
            // utime and stime are fields 14 and 15. Field 2 is a name, which may hold anything.
            let mut fields = stat.rsplit_once(')')?.1.split_whitespace().skip(11);
            let ticks = fields.next()?.parse::<f64>().ok()? + fields.next()?.parse::<f64>().ok()?;
            Some(ticks / rustix::param::clock_ticks_per_second() as f64)
        })
    }

    /// What all members have passed to `write` and its kin so far, for files and sockets alike.
    pub fn written_bytes(&self) -> Result<f64> {
        let written = self.read_proc("io", |io| {
            io.lines().find_map(|line| line.strip_prefix("wchar:"))?.trim().parse().ok()
        })?;
        Ok(written.into_iter().sum())
    }

    /// The most that any member has had resident since it started.
    pub fn peak_resident_mib(&self) -> Result<f64> {
        self.most_mib("VmHWM:")
    }

    pub fn resident_mib(&self) -> Result<f64> {
        self.most_mib("VmRSS:")
    }

    fn most_mib(&self, field: &str) -> Result<f64> {
        let sizes = self.read_proc("status", |status| {
            let kib = status.lines().find_map(|line| line.strip_prefix(field))?;
            Some(kib.split_whitespace().next()?.parse::<f64>().ok()? / 1024.0)
        })?;
        Ok(sizes.into_iter().fold(0.0, f64::max))
    }

    /// Of the largest data directory.
    pub fn disk_mib(&self) -> Result<f64> {
        // Its status is not checked, since it fails for a file that has just been removed.
        let du = Command::new("du")
            .arg("-sm")
            .args(self.members.iter().map(|member| &member.data_dir))
            .output()?;
        let sizes = String::from_utf8_lossy(&du.stdout);
        let sizes = sizes.lines().filter_map(|line| line.split('\t').next()?.parse().ok());
        sizes.reduce(f64::max).context("du gave no size")
    }

    fn read_proc(&self, file: &str, parse: impl Fn(&str) -> Option<f64>) -> Result<Vec<f64>> {
        let read = |process: &Process| {
            let path = format!("/proc/{}/{file}", process.0.id());
            parse(&fs::read_to_string(&path)?).with_context(|| format!("cannot parse {path}"))
        };
        self.processes.iter().map(read).collect()
    }

    fn log_of(&self, member: &Member) -> PathBuf {
        self.dir.path().join(format!("{}.log", member.name))
    }
}
