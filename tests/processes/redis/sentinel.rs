//! Stock clients follow a dead, frozen or draining node to a live one. Each program of `tests/clients`
//! writes until its input closes, and prints its longest pause and how many acknowledged writes are gone.

use std::io::{BufRead, BufReader, Lines};
use std::process::{Child, ChildStdout, Stdio};
use std::time::Duration;

use rustix::process::Signal;
use serde_json::Value;
use tokio::time::sleep;

use super::valkey::Valkey;
use super::wire::Wire;
use super::{client_program, connect, start};
use crate::harness::{Cluster, run, until, until_some};

const CLIENTS: [(&str, &str); 4] = [
    ("sentinel_writer.py", "redis-py"),
    ("sentinel_writer.py", "celery"),
    ("sentinel_writer.cjs", "ioredis"),
    ("sentinel_writer.cjs", "node-redis"),
];

#[derive(Clone, Copy, Debug, PartialEq)]
enum Fault {
    Kill,
    Freeze,
    Drain,
}

fn master_of(wire: &mut Wire) -> Option<String> {
    match &wire.say("SENTINEL GET-MASTER-ADDR-BY-NAME any-name").items[..] {
        [host, port] => Some(format!("{}:{}", host.text(), port.text())),
        _ => None,
    }
}

/// The node that all of `nodes` name.
async fn agreed_master(cluster: &Cluster, nodes: &[usize]) -> usize {
    until_some("the nodes to agree on one of them", async || {
        let mut answers =
            Vec::from_iter(nodes.iter().map(|&n| master_of(&mut connect(cluster, n))));
        answers.dedup();
        nodes.iter().copied().find(|&n| answers == [Some(cluster.nodes[n].resp_address())])
    })
    .await
}

async fn strike(cluster: &mut Cluster, node: usize, fault: Fault) {
    match fault {
        Fault::Kill => cluster.nodes[node].kill(),
        Fault::Freeze => cluster.nodes[node].signal(Signal::STOP),
        Fault::Drain => cluster.nodes[node].terminate().await,
    }
}

async fn mend(cluster: &mut Cluster, node: usize) {
    cluster.nodes[node].stop();
    cluster.nodes[node].start();
    cluster.converge().await;
}

#[test]
fn nodes_agree_on_a_master_and_announce_its_successor() {
    run(async {
        let mut cluster = start().await;
        for fault in [Fault::Kill, Fault::Freeze, Fault::Drain] {
            let old = agreed_master(&cluster, &[0, 1, 2]).await;
            let (others, old_address) =
                (Vec::from_iter(cluster.others(old)), cluster.nodes[old].resp_address());
            let mut listener = connect(&cluster, others[0]);
            listener.expect("ROLE => [master :0 []]\nSENTINEL REPLICAS any-name => []");
            listener.expect("SUBSCRIBE +switch-master => [subscribe +switch-master :1]");
            strike(&mut cluster, old, fault).await;
            let switch = listener.read().items[2].text();
            let from = format!("any-name {} ", old_address.replace(':', " "));
            let to = switch.strip_prefix(&from).expect(&switch).replace(' ', ":");
            assert!(others.iter().any(|&n| cluster.nodes[n].resp_address() == to), "{switch}");
            agreed_master(&cluster, &others).await;
            mend(&mut cluster, old).await;
        }
        connect(&cluster, 0).expect("SENTINEL MONITOR shop => +OK");
        assert!(
            format!("{:?}", connect(&cluster, 1).say("SENTINEL MASTERS")).contains("name shop")
        );
    });
}

struct Writer(Child, Lines<BufReader<ChildStdout>>);

impl Drop for Writer {
    fn drop(&mut self) {
        let _ = self.0.kill().and(self.0.wait());
    }
}

/// Runs every client across `fault`.
async fn write_through(sentinels: &[String], fault: impl Future<Output = ()>) -> [Value; 4] {
    let mut writers = CLIENTS.map(|(file, client)| {
        let mut program = client_program(file);
        program.arg(client).args(sentinels).stdin(Stdio::piped()).stdout(Stdio::piped());
        let mut child = program.spawn().unwrap();
        let lines = BufReader::new(child.stdout.take().unwrap()).lines();
        Writer(child, lines)
    });
    writers.iter_mut().for_each(|w| assert_eq!(w.1.next().unwrap().unwrap(), "writing"));
    sleep(Duration::from_secs(1)).await;
    fault.await;
    sleep(Duration::from_secs(1)).await;
    writers.iter_mut().for_each(|writer| drop(writer.0.stdin.take()));
    writers.map(|mut writer| serde_json::from_str(&writer.1.next().unwrap().unwrap()).unwrap())
}

/// Returns the longest pause after a kill, in seconds.
async fn on_ringkeep(faults: &[Fault]) -> f64 {
    let (mut cluster, mut longest) = (start().await, 0f64);
    for &fault in faults {
        let master = agreed_master(&cluster, &[0, 1, 2]).await;
        // The worst order: the first that they ask is the one that fails.
        let sentinels = [0, 1, 2].map(|n| cluster.nodes[(master + n) % 3].resp_address());
        let results = write_through(&sentinels, strike(&mut cluster, master, fault)).await;
        for ((_, client), result) in CLIENTS.iter().zip(results) {
            println!("Ringkeep, {fault:?}, {client}: {result}");
            assert_eq!(result["lost"], 0);
            let pause = result["longest_pause_s"].as_f64().unwrap();
            longest = longest.max(if fault == Fault::Kill { pause } else { 0.0 });
        }
        mend(&mut cluster, master).await;
    }
    longest
}

/// Its Sentinels wait a second for a master, where their default is 30.
async fn on_valkey() {
    let flags = "--port {port} --appendonly yes --appendfsync always --repl-diskless-sync-delay 0";
    let (master, mut others, mut sentinels) = (Valkey::start(flags).await, Vec::new(), Vec::new());
    let at = master.address.replace(':', " ");
    for _ in 0..2 {
        others.push(Valkey::start(&format!("{flags} --replicaof {at}")).await);
    }
    Wire::connect(&master.address).expect("SET k v => +OK\nWAIT 2 0 => :2");
    let config = format!(
        "sentinel monitor mymaster {at} 2\nsentinel down-after-milliseconds mymaster 1000\n"
    );
    for _ in 0..3 {
        sentinels.push(Valkey::configured(&config, "--port {port} --sentinel").await);
    }
    for mut wire in sentinels.iter().map(|one| Wire::connect(&one.address)) {
        let is_whole = |info: String| info.contains("slaves=2,sentinels=3");
        until("the Sentinels meet", async || is_whole(wire.say("INFO").text())).await;
    }
    let addresses = Vec::from_iter(sentinels.iter().map(|one| one.address.clone()));
    let results = write_through(&addresses, async { drop(master) }).await;
    CLIENTS
        .iter()
        .zip(results)
        .for_each(|((_, client), result)| println!("Valkey, Kill, {client}: {result}"));
}

#[test]
#[ignore = "needs the Redis clients; run `tests/faults tools`"]
fn with_tools_stock_clients_write_on_after_their_node_is_killed() {
    run(async { _ = on_ringkeep(&[Fault::Kill]).await });
}

#[test]
#[ignore = "measures; run `tests/faults sentinel`"]
fn at_full_size_stock_clients_write_again_within_three_seconds_of_a_kill() {
    run(async {
        let longest = on_ringkeep(&[Fault::Kill, Fault::Freeze, Fault::Drain].repeat(3)).await;
        for _ in 0..3 {
            on_valkey().await;
        }
        assert!(longest < 3.0, "{longest} s");
    });
}
