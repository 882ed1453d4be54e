//! Valkey's command line, and the Python libraries of `tests/clients`.

use std::io::{BufRead, BufReader, Write};
use std::process::{Command, Stdio};
use std::time::Duration;

use ringkeep_storage::EngineKind::Fjall;
use tokio::time::sleep;

use super::stalls::{pause_majority, resume};
use super::{cli, client_program, connect, start};
use crate::harness::{Cluster, Spec, output_of, run};
use crate::operations::User;

fn python(script: &str, cluster: &Cluster) -> Command {
    let mut command = client_program(script);
    command.args(cluster.nodes.iter().map(|node| node.resp_address()));
    command
}

#[test]
#[ignore = "needs Python's clients; run `tests/faults tools`"]
fn with_tools_libraries_and_the_command_line_work_unchanged() {
    run(async {
        let cluster = start().await;
        output_of(&mut python("libraries.py", &cluster)).succeeded();
        connect(&cluster, 0).expect("FLUSHALL => +OK\nRPUSH l a b c => :3\nEVAL \"for i = 1, 999 do redis.call('set', i, i) end\" 0 => nil");
        assert_eq!(cli(&cluster, &["--scan"]).succeeded().stdout.lines().count(), 1_000);
        let biggest = cli(&cluster, &["--bigkeys"]).succeeded().stdout;
        assert!(
            biggest.contains("Sampled 1000 keys") && biggest.contains("has 3 items"),
            "{biggest}"
        );
    });
}

#[test]
#[ignore = "needs Python's clients; run `tests/faults tools`"]
fn with_tools_lock_recipes_never_have_two_holders_while_nodes_are_killed() {
    run(async {
        let mut cluster = start().await;
        let mut recipes =
            python("lock_recipes.py", &cluster).stdin(Stdio::piped()).spawn().unwrap();
        for node in [0, 1, 2, 0, 1, 2] {
            sleep(Duration::from_secs(2)).await;
            cluster.nodes[node].kill();
            sleep(Duration::from_secs(2)).await;
            cluster.nodes[node].start();
        }
        // This closes its input, which ends it.
        assert!(recipes.wait().unwrap().success());
    });
}

#[test]
#[ignore = "needs Python's clients; run `tests/faults tools`"]
fn with_tools_redis_py_sends_nothing_twice_while_a_majority_is_paused() {
    run(async {
        let cluster = start().await;
        let mut command = python("paused_majority.py", &cluster);
        let mut script = command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
        let mut lines = BufReader::new(script.stdout.take().unwrap()).lines();
        assert_eq!(lines.next().unwrap().unwrap(), "connected");
        pause_majority(&cluster).await;
        writeln!(script.stdin.as_ref().unwrap(), "paused").unwrap();
        sleep(Duration::from_secs(7)).await;
        resume(&cluster);
        lines.for_each(|line| println!("{}", line.unwrap()));
        assert!(script.wait().unwrap().success());
    });
}

#[test]
#[ignore = "needs Valkey; run `tests/faults tools`"]
fn with_tools_the_port_has_tls_and_users_with_their_rights() {
    run(async {
        let cluster = Cluster::start(Spec { secure: true, ..Spec::single(Fjall) }).await;
        let (reader, ca) = (
            User::set(&cluster, "reader", "read:default").await,
            cluster.path("certs/client/ca.pem"),
        );
        let writer = User::set(&cluster, "default", "write:default").await;
        let says = |login: &[&str], command: &[&str], expected: &str| {
            let output = cli(
                &cluster,
                &[&["--tls", "--cacert", &ca, "--no-auth-warning"], login, command].concat(),
            );
            assert!(
                format!("{}{}", output.stderr, output.stdout).contains(expected),
                "{command:?}: {output:?}"
            );
        };
        let (reader, writer) =
            (["--user", "reader", "--pass", &reader.password], ["-3", "-a", &writer.password]);
        says(&[], &["PING"], "NOAUTH");
        says(&[], &["HELLO", "3"], "NOAUTH");
        says(&[], &["AUTH", "reader", "wrong password"], "WRONGPASS");
        says(&writer, &["SET", "a", "kept"], "OK");
        says(&writer, &["-n", "1", "GET", "a"], "NOPERM");
        says(&writer, &["COPY", "a", "a", "DB", "1"], "NOPERM");
        says(&writer, &["FLUSHALL"], "NOPERM");
        says(&reader, &["EVAL_RO", "return redis.call('del', 'a')", "0"], "NOPERM");
        // Whatever the node itself calls a write is closed to the reader.
        for command in writing_commands(&cluster, &ca, &reader) {
            says(&reader, &command.iter().map(String::as_str).collect::<Vec<_>>(), "NOPERM");
        }
        says(&reader, &["GET", "a"], "kept");
    });
}

/// Each command that writes, with as many arguments as it needs.
fn writing_commands(cluster: &Cluster, ca: &str, login: &[&str]) -> Vec<Vec<String>> {
    let all =
        cli(cluster, &[&["--tls", "--cacert", ca, "--json"], login, &["COMMAND"]].concat()).json();
    let writes = all.as_array().unwrap().iter().filter(|command| command[2][0] == "write");
    let call = |command: &serde_json::Value| {
        let mut args = vec!["a".to_owned(); command[1].as_i64().unwrap().unsigned_abs() as usize];
        args[0] = command[0].as_str().unwrap().into();
        if args[0] == "xgroup" {
            args.splice(1..1, ["destroy", "a"].map(String::from));
        }
        args
    };
    let calls: Vec<_> = writes.map(call).collect();
    assert!(calls.len() > 60);
    calls
}
