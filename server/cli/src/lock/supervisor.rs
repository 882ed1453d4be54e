//! The process between `lock` and its command. It passes on signals and the exit status, and stops
//! the command and all its descendants when `lock` says so, or is gone.
//!
//! `lock` talks to it only by signals, so that the command inherits no descriptor of ours. One that
//! comes before the supervisor listens kills it, and then no command has been started.

use std::ffi::OsString;
use std::io;
use std::os::unix::process::{CommandExt, ExitStatusExt, parent_id};
use std::path::Path;
use std::process::Command;
use std::time::{Duration, Instant};

use ringkeep_proto::lease::margin;
use rustix::io::Errno;
use rustix::process::{Pid, Signal, WaitOptions, WaitStatus, kill_process, setsid, wait};
use tokio::process::Child;
use tokio::signal::unix::{SignalKind, signal};
use tokio::time::sleep;

use super::descendants;
use super::signals::Signals;
use crate::args::{Lock, Supervise};
use crate::failure::{Exit, Failure, Result};
use crate::output::{Output, printable};

const TOKEN_VARIABLE: &str = "RINGKEEP_FENCING_TOKEN";
/// Tells the supervisor to stop the command.
const STOP: Signal = Signal::ALARM;
const MAX_GRACE: Duration = Duration::from_secs(10);
/// How often the supervisor looks for its parent, at the least.
const MAX_PARENT_CHECK_INTERVAL: Duration = Duration::from_millis(100);
const EXIT_CHECK_INTERVAL: Duration = Duration::from_millis(2);
/// Only a process of another user, or one that is stuck in the kernel, outlasts this.
const MAX_KILL_TIME: Duration = Duration::from_secs(5);

/// The supervisor, as `lock` sees it.
pub(super) struct Supervisor(Child);

impl Supervisor {
    pub fn start(args: &Lock, token: u64, out: Output) -> Result<Self> {
        // A loss is known a margin before the next grant. The rest of it is for SIGKILL.
        let grace = (margin(args.ttl) / 2).min(MAX_GRACE);
        let started = supervise(&args.command, Some(grace), out).and_then(|command| {
            tokio::process::Command::from(command).env(TOKEN_VARIABLE, token.to_string()).spawn()
        });
        started.map(Self).map_err(cannot_start)
    }

    pub fn pass_on(&self, signal: Signal) {
        if let Some(pid) = self.0.id().and_then(|id| Pid::from_raw(id as i32)) {
            let _ = kill_process(pid, signal);
        }
    }

    pub async fn wait(&mut self) -> Result<Exit> {
        let status = self.0.wait().await;
        let status =
            status.map_err(|e| Failure::other(format!("lost track of the command: {e}")))?;
        match (status.code(), status.signal()) {
            (Some(code), _) => Ok(Exit::Command(code as u8)),
            (_, Some(signal)) if signal != Signal::KILL.as_raw() => Ok(Exit::by_signal(signal)),
            _ => Err(Failure::other(
                "the command's supervisor was killed; what the command started may still run",
            )),
        }
    }

    pub async fn stop(mut self) -> Result<Exit> {
        self.pass_on(STOP);
        self.wait().await
    }
}

/// This program again, as a child that [`run`]s.
fn supervise(command: &[OsString], grace: Option<Duration>, out: Output) -> io::Result<Command> {
    // The link still works if an upgrade has replaced the file while we waited for the lock.
    let link = Path::new("/proc/self/exe");
    let mut child =
        Command::new(if link.exists() { link.into() } else { std::env::current_exe()? });
    child.arg0("ringkeep").arg("supervise").arg(format!("--parent={}", std::process::id()));
    child.args(grace.map(|grace| format!("--grace={}ms", grace.as_millis())));
    child.args(out.json.then_some("--json")).arg("--").args(command);
    Ok(child)
}

fn cannot_start(error: io::Error) -> Failure {
    Failure::other(format!("cannot start a process for the command: {error}"))
}

pub async fn run(args: Supervise, out: Output) -> Result<Exit> {
    let Some(grace) = args.grace else { return become_command(&args, out) };
    let mut signals = Signals::listen()?;
    let mut stop = signal(SignalKind::from_raw(STOP.as_raw())).map_err(cannot_start)?;
    let mut child_ended = signal(SignalKind::child()).map_err(cannot_start)?;
    descendants::adopt_orphans();
    check_parent(&args)?;
    let child = supervise(&args.command, None, out).and_then(|mut command| command.spawn());
    let mut family =
        Family { command: Pid::from_child(&child.map_err(cannot_start)?), status: None };
    // What is sent to the process group must neither reach the command twice nor kill us.
    let _ = setsid();

    while family.status.is_none() && check_parent(&args).is_ok() {
        tokio::select! {
            biased;
            _ = stop.recv() => break,
            _ = child_ended.recv() => {
                family.reap();
            }
            received = signals.next() => {
                let _ = kill_process(family.command, received.signal);
            }
            () = sleep((grace / 4).min(MAX_PARENT_CHECK_INTERVAL)) => {}
        }
    }
    // A command that exits may mean to leave a daemon. One that a signal ends, as it does a shell,
    // leaves unfinished work.
    if let Some(code) = family.status.and_then(WaitStatus::exit_status) {
        return Ok(Exit::Command(code as u8));
    }
    let signal = family.status.and_then(WaitStatus::terminating_signal);
    family.stop(grace).await?;
    Ok(Exit::by_signal(signal.unwrap_or(Signal::TERM.as_raw())))
}

fn check_parent(args: &Supervise) -> Result<()> {
    let is_there = parent_id() == args.parent;
    if is_there { Ok(()) } else { Err(Failure::other("`ringkeep lock` has gone")) }
}

/// A step of its own, because only a process itself can ask to die with its parent. That covers a
/// `kill -9` of both `lock` and the supervisor.
fn become_command(args: &Supervise, out: Output) -> Result<Exit> {
    #[cfg(target_os = "linux")]
    let _ = rustix::process::set_parent_process_death_signal(Some(Signal::KILL));
    check_parent(args)?;
    let error = Command::new(&args.command[0]).args(&args.command[1..]).exec();
    let program = printable(args.command[0].as_encoded_bytes());
    let (status, remedy) = match error.kind() {
        io::ErrorKind::NotFound => (127, "check PATH, and use `sh -c` for a line of shell"),
        _ => (126, "check that it is an executable file"),
    };
    let message = format!("cannot run \"{program}\": {error}; {remedy}");
    out.error(&Failure::refused("cannot_run", message));
    Ok(Exit::Command(status))
}

/// The command and its descendants.
struct Family {
    command: Pid,
    /// How the command ended. From then on, its id may be another's.
    status: Option<WaitStatus>,
}

impl Family {
    /// Collects the children that have ended, and says whether any is left. Since orphans come to
    /// us, no child means no descendant.
    fn reap(&mut self) -> bool {
        loop {
            match wait(WaitOptions::NOHANG) {
                Ok(Some((pid, status))) if pid == self.command => self.status = Some(status),
                Ok(Some(_)) | Err(Errno::INTR) => {}
                Ok(None) => return true,
                Err(_) => return false,
            }
        }
    }

    fn signal(&self, signal: Signal) {
        let command = || Vec::from_iter(self.status.is_none().then_some(self.command));
        for pid in descendants::list().unwrap_or_else(command) {
            let _ = kill_process(pid, signal);
        }
    }

    async fn stop(&mut self, grace: Duration) -> Result<()> {
        let began = Instant::now();
        self.signal(Signal::TERM);
        while self.reap() {
            if began.elapsed() > grace + MAX_KILL_TIME {
                let message = "some of the command's processes cannot be killed, and still run";
                return Err(Failure::other(message));
            }
            // Each time, since a process may fork between being listed and being killed.
            if began.elapsed() >= grace {
                self.signal(Signal::KILL);
            }
            sleep(EXIT_CHECK_INTERVAL).await;
        }
        Ok(())
    }
}
