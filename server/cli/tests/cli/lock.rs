//! What `lock` does with its command: streams, statuses, signals, and stopping it.
#![cfg(target_os = "linux")]

use std::ffi::OsStr;
use std::fs;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Command, Stdio};

use rustix::process::{Pid, Signal, kill_process_group};

use crate::harness::*;

/// Goes on for ten minutes, so that a failed test leaves nothing for good. Traps run between naps.
const IDLE: &str = "for nap in $(seq 12000); do sleep 0.05; done";
/// Prints three process ids: an orphan in a session of its own, a child, and the shell. All ignore
/// SIGTERM but the shell, which reports it and goes on.
const STUBBORN: &str = "trap '' TERM; (setsid sleep 600 & echo $!); sleep 600 & echo $!; \
                        trap 'echo term' TERM; echo $$; wait; wait";

fn is_running(pid: &str) -> bool {
    Path::new("/proc").join(pid).exists()
}

/// `lock` with `flags`, of `script`, as a line that `starter` runs in a shell.
fn through(cluster: &Cluster, starter: &[&str], flags: &str, script: &str) -> Running {
    let mut command = Command::new(starter[0]);
    command.args(&starter[1..]).arg(format!("exec \"$BINARY\" lock {flags} sh -c \"$SCRIPT\""));
    command.env_clear().env("BINARY", env!("CARGO_BIN_EXE_ringkeep")).env("SCRIPT", script);
    command.env("RINGKEEP_ENDPOINTS", &cluster.addresses[0]).env("RINGKEEP_TIMEOUT", "60s");
    Running::merged(command.current_dir(&cluster.dir).stdin(Stdio::piped()))
}

#[test]
fn the_command_keeps_its_arguments_streams_and_status() {
    let cluster = Cluster::new(1);
    // Each run also shows that the one before has released the lock.
    let lock = |script| cluster.lock("job --no-wait --ttl 1h", script);
    let ran = lock("cat; echo err >&2; exit 42").feed(b"in");
    assert_eq!((ran.code, &*ran.stdout, &*ran.stderr), (Some(42), &b"in"[..], "err\n"));
    lock("kill -KILL $$").run().exits(128 + 9);

    let mut printf = cluster.command("lock job --no-wait --ttl 1h -- printf %s|");
    printf.args(["$HOME; *", "", "--json", "--"]).arg(OsStr::from_bytes(b"\xff"));
    assert_eq!(printf.run().stdout, b"$HOME; *||--json|--|\xff|");

    fs::write(cluster.dir.path().join("text"), "").unwrap();
    cluster.run("lock job --no-wait --ttl 1h -- ./text").fails(126, "executable");
    cluster.run("lock job --no-wait --ttl 1h -- ./absent").fails(127, "./absent");
    assert_eq!(cluster.run("lock job --json -- ./absent").error(127)["code"], "cannot_run");

    let token = || lock("printf $RINGKEEP_FENCING_TOKEN").run().ok().parse::<u64>().unwrap();
    assert!(token() < token());
}

#[test]
fn signals_reach_the_command() {
    let cluster = Cluster::new(1);
    let traps = "for name in INT TERM HUP QUIT USR1; do trap \"echo $name\" $name; done";
    let script = format!("{traps}; trap 'exit 7' USR2; echo ready; {IDLE}");
    // SIGHUP is passed on only if it was not ignored, whatever runs these tests.
    let holder = through(&cluster, &["env", "--default-signal=HUP", "sh", "-c"], "job --", &script);
    assert_eq!(holder.line(), "ready");
    let signals = [Signal::INT, Signal::TERM, Signal::HUP, Signal::QUIT, Signal::USR1];
    for (sent, name) in signals.into_iter().zip(["INT", "TERM", "HUP", "QUIT", "USR1"]) {
        signal(holder.pid(), sent);
        assert_eq!(holder.line(), name);
    }
    assert_eq!(holder.stop(Signal::USR2), Some(7));

    let holder = through(&cluster, &["nohup", "sh", "-c"], "job --", "echo $$; exec sleep 600");
    signal(holder.line().parse().unwrap(), Signal::HUP);
    signal(holder.pid(), Signal::HUP);
    assert_eq!(holder.stop(Signal::TERM), Some(128 + 15));
}

#[test]
fn what_the_command_started_is_stopped_only_if_a_signal_ended_it() {
    let cluster = Cluster::new(1);
    let holder = Running::start(&mut cluster.lock("job", "sleep 600 & echo $!; wait"));
    let child = holder.line();
    assert_eq!(holder.stop(Signal::TERM), Some(128 + 15));
    assert!(!is_running(&child));

    let daemon = "(until [ -e go ] || [ ! -e 0 ]; do sleep 0.05; done; echo alive) &";
    let mut holder = Running::start(&mut cluster.lock("job --no-wait", daemon));
    assert_eq!(holder.wait(), Some(0));
    fs::write(cluster.dir.path().join("go"), "").unwrap();
    assert_eq!(holder.rest(), ["alive"]);
}

#[test]
fn the_command_has_the_terminal() {
    let cluster = Cluster::new(1);
    let on_terminal =
        |flags, script: &str| through(&cluster, &["script", "/dev/null", "-qec"], flags, script);
    let mut holder = on_terminal("job --", "test -t 1 && read line </dev/tty && echo \"<$line>\"");
    holder.type_in("typed\n");
    assert_eq!(holder.rest(), ["typed", "<typed>"]);
    assert_eq!(holder.wait(), Some(0));

    // With `setsid`, as with `timeout`, the terminal's signal reaches only `lock`.
    for flags in ["job --no-wait --", "job --no-wait -- setsid"] {
        let mut holder = on_terminal(flags, "echo ready; exec sleep 600");
        assert_eq!(holder.line(), "ready");
        holder.type_in("\x03");
        assert_eq!(holder.wait(), Some(128 + 2), "{flags}");
    }
    cluster.run("lock job --no-wait -- true").ok();
}

#[test]
fn a_lost_lock_stops_every_process_before_the_next_holder_starts() {
    let cluster = Cluster::new(1);
    let mut holder = Running::merged(&mut cluster.lock("job --json", STUBBORN));
    let pids = [(); 3].map(|()| holder.line()).join(" ");
    let survivors = format!("for pid in {pids}; do test ! -e /proc/$pid || echo $pid; done");
    let mut next = Running::start(&mut cluster.lock("job", &survivors));
    eventually("the next one waits", || cluster.waiters("job") == 1);

    cluster.run("locks break job").ok();
    assert_eq!((next.rest(), next.wait()), (vec![], Some(0)));
    assert_eq!(holder.line(), "term");
    let error = holder.json()["error"].take();
    assert_eq!((&error["kind"], &error["code"]), (&"failed".into(), &"lock_lost".into()));
    assert_eq!(holder.wait(), Some(3));

    cluster.run("lock job --max-hold 100ms -- sleep 600").fails(3, "longest hold");
    cluster.run("lock job --no-wait -- true").ok();
}

#[test]
fn the_command_does_not_outlive_a_kill_of_lock() {
    let cluster = Cluster::new(1);
    for (name, whole_group) in [("alone", false), ("group", true)] {
        let holder = Running::merged(cluster.lock(name, STUBBORN).process_group(0));
        let pids = [(); 3].map(|()| holder.line());
        if whole_group {
            eventually("the supervisor has left the group", || {
                let stat = |pid: &str| fs::read_to_string(format!("/proc/{pid}/stat")).unwrap();
                let field = |pid: &str, n| stat(pid).split(' ').nth(n).unwrap().to_owned();
                field(&field(&pids[2], 3), 4) != holder.pid().to_string()
            });
            kill_process_group(Pid::from_raw(holder.pid() as i32).unwrap(), Signal::KILL).unwrap();
        } else {
            signal(holder.pid(), Signal::KILL);
        }
        holder.rest();
        assert!(!pids.iter().any(|pid| is_running(pid)), "{name}");
    }

    let mut holder = Running::merged(&mut cluster.lock("job", "echo $PPID; exec sleep 600"));
    signal(holder.line().parse().unwrap(), Signal::KILL);
    assert!(holder.rest().concat().contains("supervisor was killed"));
    assert_eq!(holder.wait(), Some(3));
}

#[test]
fn a_failed_release_is_only_a_warning() {
    let mut cluster = Cluster::new(1);
    // The short timeout also bounds the acquire, which a busy machine may miss.
    let mut attempts = (0..100).map(|n| cluster.contend(&format!("job{n} --ttl 1h --timeout 1s")));
    let mut holder = attempts.find(|holder| holder.line().parse::<u64>().is_ok()).unwrap();
    cluster.nodes[0] = None;
    holder.type_in("\n");
    assert!(holder.line().starts_with("warning: the lock may be held"));
    assert_eq!(holder.wait(), Some(0));
}
