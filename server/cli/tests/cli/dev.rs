//! `dev`: starting, stopping, resuming, and its nodes' lives.

use std::fs;
use std::net::{TcpListener, TcpStream};
use std::process::Command;

use rustix::process::Signal;
use tempfile::TempDir;

use crate::harness::*;

struct Dev {
    dir: TempDir,
    port: u16,
}

impl Dev {
    fn new() -> Self {
        Self { dir: TempDir::new().unwrap(), port: free_ports() }
    }

    /// Relies on the directory for the port.
    fn resume(&self, flags: &str) -> Command {
        assert!(self.dir.path().join("ringkeep-dev/dev.toml").exists());
        let mut command = ringkeep(&format!("dev {flags}"));
        command.current_dir(&self.dir);
        command
    }

    fn command(&self, flags: &str) -> Command {
        let mut command = ringkeep(&format!("dev --port {} {flags}", self.port));
        command.current_dir(&self.dir);
        command
    }

    fn client(&self, line: &str) -> String {
        ringkeep(&format!("{line} --timeout 60s --endpoints 127.0.0.1:{}", self.port)).run().ok()
    }

    fn is_gone(&self) -> bool {
        (self.port..self.port + 3).all(|port| TcpStream::connect(("127.0.0.1", port)).is_err())
    }
}

#[test]
fn it_stops_on_ctrl_c_and_resumes_as_it_was_made() {
    let dev = Dev::new();
    let first = Running::start(&mut dev.command("--nodes 2 --engine sled --shards 2"));
    assert!(first.line().contains("is ready: 2 nodes, 2 shards, 1 replica"));
    while !first.line().contains("put greeting hello") {}
    dev.client("put greeting hello");
    dev.resume("").run().fails(3, "another `ringkeep dev`");
    assert_eq!(first.stop(Signal::INT), Some(0));
    assert!(dev.is_gone());

    dev.resume("--engine fjall").run().fails(3, "--engine sled");
    dev.resume("--nodes 3").run().fails(3, "--nodes 2");
    let second = Running::start(dev.resume("--json").env("RINGKEEP_ADVERTISE", "127.0.0.1:1"));
    assert_eq!(second.json()["created"], false);
    assert_eq!(dev.client("get greeting"), "hello\n");
    assert_eq!(second.stop(Signal::TERM), Some(0));
}

#[test]
fn it_outlives_a_node_and_no_node_outlives_it() {
    let dev = Dev::new();
    let first = Running::start(&mut dev.command("--shards 4 --json"));
    signal(first.json()["nodes"][2]["pid"].as_u64().unwrap(), Signal::KILL);
    let stopped = first.json();
    assert_eq!(stopped["node"], 2);
    dev.client("put k v");
    let restart = format!("exec {} --log-level error", stopped["restart"].as_str().unwrap());
    let restart = restart.replacen("--log-level info", "", 1);
    let by_hand = listening(Command::new("sh").args(["-c", &restart]));
    eventually("it is healthy", || dev.client("cluster status").contains("is healthy"));
    drop(by_hand);

    assert_eq!(first.stop(Signal::KILL), None);
    let second = Running::start(&mut dev.resume("--json"));
    assert_eq!(second.json()["event"], "ready");
    assert_eq!(dev.client("get k"), "v\n");
    assert_eq!(second.stop(Signal::KILL), None);
    eventually("the nodes have stopped", || dev.is_gone());
}

#[test]
fn it_resumes_without_a_node_that_was_removed() {
    let dev = Dev::new();
    let [removed, kept] = [dev.port, dev.port + 1].map(|port| format!("127.0.0.1:{port}"));
    let client =
        |line: &str| ringkeep(&format!("{line} --timeout 60s --endpoints {kept}")).run().ok();
    let first = Running::start(&mut dev.command("--nodes 2 --shards 2 --json"));
    assert_eq!(first.json()["event"], "ready");
    client("put k v");
    client(&format!("cluster remove {removed}"));
    assert_eq!(first.stop(Signal::TERM), Some(0));

    let second = Running::merged(&mut dev.resume(""));
    let mut text = String::new();
    while !text.contains("Ctrl-C") {
        text += &format!("{}\n", second.line());
    }
    let (notes, ready) = text.split_once("is ready").unwrap();
    assert!(notes.contains(&format!("Node 0 ({removed}) was removed")), "{text}");
    assert!(!notes.contains("that you added") && !ready.contains(&removed), "{text}");
    assert!(ready.contains(&format!("redis://127.0.0.1:{}", dev.port + 101)), "{text}");
    assert!(TcpStream::connect(&removed).is_err());
    assert_eq!(client("get k"), "v\n");
    assert_eq!(second.stop(Signal::TERM), Some(0));
}

#[test]
fn a_refusal_leaves_nothing_behind() {
    let dev = Dev::new();
    dev.command("--nodes 2 --replicas 3").run().fails(2, "3 replicas need 3 nodes");
    let taken = TcpListener::bind(("127.0.0.1", dev.port + 1)).unwrap();
    dev.command("").run().fails(3, &taken.local_addr().unwrap().to_string());
    assert_eq!(fs::read_dir(&dev.dir).unwrap().count(), 0);
}

#[test]
fn a_nodes_start_up_error_is_relayed() {
    let dev = Dev::new();
    let data = dev.dir.path().join("ringkeep-dev/node-1");
    let _holder = listening(&mut serve(&data, &free_address()));
    let ran = dev.command("").run();
    assert!(ran.stderr.contains("node 1 ("), "{}", ran.stderr);
    ran.fails(3, "in use");
    assert!(dev.is_gone());
}

#[test]
fn its_directory_and_logs_are_private_but_a_shared_directory_is_left_alone() {
    let dev = Dev::new();
    let dir = dev.dir.path().join("ringkeep-dev");
    let log = dir.join("node-0.log");
    let modes_after_a_run = || {
        let running = Running::start(&mut dev.command("--nodes 1 --shards 1 --json"));
        assert_eq!(running.json()["event"], "ready");
        assert_eq!(running.stop(Signal::TERM), Some(0));
        let modes = [&dir, &log].map(mode_for_others);
        set_mode(&dir, 0o755);
        set_mode(&log, 0o644);
        modes
    };
    assert_eq!(modes_after_a_run(), [0, 0]);
    assert_eq!(modes_after_a_run(), [0, 0]);
    fs::write(dir.join("notes.txt"), "").unwrap();
    assert_eq!(modes_after_a_run(), [0o055, 0]);
}
