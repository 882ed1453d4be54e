//! Celery, RQ and BullMQ, unchanged. Their programs are in `tests/clients`, and each prints how many
//! jobs were acknowledged, and how many of those never ran.

use std::process::Stdio;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use serde_json::Value;
use tokio::io::copy_bidirectional;
use tokio::net::{TcpListener, TcpStream};
use tokio::time::sleep;

use super::valkey::Valkey;
use super::wire::Wire;
use super::{client_program, start};
use crate::harness::{run, until};

const PROGRAMS: [&str; 3] = ["bullmq_jobs.cjs", "celery_jobs.py", "rq_jobs.py"];
const MANY_JOBS: u64 = 20_000;
/// They arrive over this time, so that every kill meets some.
const SPAN: Duration = Duration::from_secs(40);

async fn run_jobs(file: &str, address: String, jobs: u64, span: Duration) -> Value {
    let mut command = client_program(file);
    command.args([address, jobs.to_string(), span.as_secs().to_string()]).stderr(Stdio::inherit());
    let output = tokio::process::Command::from(command).kill_on_drop(true).output().await.unwrap();
    assert!(output.status.success(), "{file}: {}", String::from_utf8_lossy(&output.stderr));
    serde_json::from_slice(&output.stdout).unwrap()
}

/// As a load balancer does, sends each new connection to the first server that takes it.
async fn balance(servers: Arc<Mutex<Vec<String>>>) -> String {
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let address = listener.local_addr().unwrap().to_string();
    tokio::spawn(async move {
        while let Ok((mut client, _)) = listener.accept().await {
            let servers = servers.lock().unwrap().clone();
            tokio::spawn(async move {
                for server in servers {
                    if let Ok(mut server) = TcpStream::connect(server).await {
                        client.set_nodelay(true).and(server.set_nodelay(true)).unwrap();
                        return drop(copy_bidirectional(&mut client, &mut server).await);
                    }
                }
            });
        }
    });
    address
}

#[test]
#[ignore = "needs the job queues; run `tests/faults tools`"]
fn with_tools_job_queues_run_every_job() {
    run(async {
        let cluster = start().await;
        for (node, program) in cluster.nodes.iter().zip(PROGRAMS) {
            let result = run_jobs(program, node.resp_address(), 50, Duration::ZERO).await;
            assert_eq!([&result["acknowledged"], &result["lost"]], [50, 0], "{program:?}");
        }
    });
}

#[derive(Clone, Copy, PartialEq, Debug)]
enum Victim {
    /// The node that the clients are connected to.
    Theirs,
    /// The three others, of four.
    Others,
}

async fn on_ringkeep(program: &str, victim: Victim) -> Value {
    let mut cluster = start().await;
    let mut addresses = Vec::from_iter(cluster.nodes.iter().map(|n| n.resp_address()));
    if victim == Victim::Others {
        let address = cluster.start_node().await;
        cluster.change(&["add", &address, "--yes"]).await;
        addresses = vec![cluster.nodes[3].resp_address()];
    }
    let servers = Arc::new(Mutex::new(addresses));
    let faults = async {
        for node in 0..3 {
            sleep(SPAN / 5).await;
            servers.lock().unwrap().rotate_left(1);
            cluster.nodes[node].kill();
            sleep(Duration::from_secs(2)).await;
            cluster.nodes[node].start();
        }
    };
    tokio::join!(run_jobs(program, balance(servers.clone()).await, MANY_JOBS, SPAN), faults).0
}

/// A replica is promoted at once, and a new one joins.
async fn on_valkey(program: &str) -> Value {
    let flags = "--port {port} --appendonly yes --appendfsync always --repl-diskless-sync-delay 0";
    let mut all = Vec::new();
    let fill_up = async |all: &mut Vec<Valkey>| {
        while all.len() < 3 {
            all.push(Valkey::start(flags).await);
        }
        let follow = format!("REPLICAOF {}", all[0].address.replace(':', " "));
        for mut replica in all[1..].iter().map(|one| Wire::connect(&one.address)) {
            replica.say(&follow);
            until("it follows", async || {
                replica.say("INFO replication").text().contains("status:up")
            })
            .await;
        }
    };
    fill_up(&mut all).await;
    let servers = Arc::new(Mutex::new(vec![all[0].address.clone()]));
    let faults = async {
        for _ in 0..3 {
            sleep(SPAN / 5).await;
            all.remove(0);
            Wire::connect(&all[0].address).expect("REPLICAOF NO ONE => +OK");
            *servers.lock().unwrap() = vec![all[0].address.clone()];
            fill_up(&mut all).await;
        }
    };
    tokio::join!(run_jobs(program, balance(servers.clone()).await, MANY_JOBS, SPAN), faults).0
}

#[test]
#[ignore = "takes minutes; run `tests/faults queues`"]
fn at_full_size_no_acknowledged_job_is_lost_while_each_node_is_killed() {
    run(async {
        let mut lost = 0;
        for &program in &PROGRAMS[..2] {
            for victim in [Victim::Others, Victim::Theirs] {
                let ours = on_ringkeep(program, victim).await;
                println!("{program} on Ringkeep, killing {victim:?}: {ours}");
                assert!(ours["acknowledged"].as_u64() > Some(MANY_JOBS * 9 / 10));
                lost += ours["lost"].as_u64().unwrap();
            }
            println!("{program} on Valkey: {}", on_valkey(program).await);
        }
        assert_eq!(lost, 0);
    });
}
