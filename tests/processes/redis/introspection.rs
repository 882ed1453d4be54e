//! What Redis's own tools see: `INFO`, `SLOWLOG`, `MONITOR`, `CLIENT` and their like.

use std::process::Stdio;

use ringkeep_routing::dial::Dialer;
use ringkeep_storage::EngineKind::Fjall;
use tokio::io::{AsyncBufReadExt, BufReader};
use tokio::process::Command;

use super::wire::Wire;
use super::{cli, connect, start, valkey_program};
use crate::harness::{Cluster, Spec, http_get, output_of, reserve_port, run, until, until_some};
use crate::operations::User;

const THOUSAND_KEYS: &str = "for n = 1, 999 do redis.call('set', n, n) end \
    for n = 1, 100 do redis.call('expire', n, 9000) end \
    for n = 1, 2000 do redis.call('rpush', 'list', ('x'):rep(100)) end";
const SLOW_SCRIPT: &str = "for n = 1, 2e7 do end";

#[track_caller]
fn assert_has(text: &str, parts: &[&str]) {
    parts.iter().for_each(|part| assert!(text.contains(part), "no {part:?} in {text}"));
}

#[test]
fn info_counts_what_has_happened() {
    run(async {
        let cluster = start().await;
        connect(&cluster, 1).call(&["EVAL", THOUSAND_KEYS, "0"]);
        let mut wire = connect(&cluster, 0);
        wire.expect("GET 1 => 1\nGET none => nil\nGET list => -WRONGTYPE...\nGET => -ERR wrong...");
        wire.expect("SELECT 3 => +OK\nSET brief 1 PX 1 => +OK\nSET kept 1 => +OK");
        let info = until_some("the expiry, and every shard's count", async || {
            Some(wire.say("INFO everything").text())
                .filter(|info| info.contains("expired_keys:1\r"))
        });
        assert_has(
            &info.await,
            &[
                "db0:keys=1000,expires=100\r",
                "db3:keys=1,expires=0\r",
                "connected_clients:1\r",
                "keyspace_hits:1\r",
                "keyspace_misses:1\r",
                "cmdstat_get:calls=3,",
                "rejected_calls=1,failed_calls=1\r",
                "errorstat_WRONGTYPE:count=1\r",
                "maxmemory_policy:noeviction\r",
            ],
        );
        let memory = wire.say("INFO memory").text();
        let used = memory.lines().find_map(|line| line.strip_prefix("used_memory:")).unwrap();
        let share = used.parse::<f64>().unwrap() / cluster.nodes[0].resident_bytes() as f64;
        assert!((0.5..2.0).contains(&share) && !memory.contains("# Server"), "{memory}");

        wire.expect("SELECT 0 => +OK\nMEMORY USAGE none => nil");
        assert!((200_000..400_000).contains(&wire.say("MEMORY USAGE list SAMPLES 0").number()));
        assert!((2..200).contains(&wire.say("MEMORY USAGE 7").number()));
        let (_, metrics) =
            http_get(&Dialer::default(), &cluster.nodes[0].http_address(), "/metrics").await;
        assert_has(&metrics, &[r#"ringkeep_redis_commands_total{command="get"} 3"#]);
        assert_has(&wire.say("CONFIG SET maxmemory 1gb").text(), &["ringkeep namespace set"]);
    });
}

#[test]
fn wait_counts_the_replicas_that_have_the_writes() {
    run(async {
        let mut cluster = start().await;
        let mut wire = connect(&cluster, 0);
        wire.expect("SET k v => +OK\nWAIT 1 0 => :1\nWAIT 2 0 => :2\nWAITAOF 1 2 0 => [:1 :2]");
        cluster.nodes[2].kill();
        until("a write", async || wire.say("SET k w").marker == b'+').await;
        wire.expect("WAIT 2 100 => :1\nWAIT 1 -1 => -ERR timeout is negative");
    });
}

#[test]
fn slow_commands_are_logged_and_all_can_be_monitored() {
    run(async {
        let cluster = Cluster::start(Spec::single(Fjall)).await;
        let [mut wire, mut monitor] = [0, 0].map(|n| connect(&cluster, n));
        wire.expect("CLIENT SETNAME app => +OK\nSLOWLOG RESET => +OK");
        wire.call(&["EVAL", SLOW_SCRIPT, "0"]);
        let entry = wire.say("SLOWLOG GET 1").items.remove(0).items;
        assert_eq!(format!("{:?} {:?}", entry[3], entry[5]), format!("[EVAL {SLOW_SCRIPT} 0] app"));
        assert!(entry[2].number() >= 10_000);

        monitor.expect("MONITOR => +OK");
        wire.expect("SET k \"a\\r\\n\\xff\" => +OK");
        wire.say("AUTH ada secret");
        wire.say("HELLO 2 AUTH ada secret");
        wire.say("CONFIG SET requirepass secret");
        wire.say("PING");
        assert!(monitor.read().text().ends_with(r#"] "SET" "k" "a\r\n\xff""#));
        let mut line = String::new();
        while !line.contains("PING") {
            line = monitor.read().text();
            assert!(!line.contains("secret"), "{line}");
        }
    });
}

#[test]
fn clients_of_every_node_are_listed_unblocked_and_killed() {
    run(async {
        let cluster = start().await;
        let [mut operator, mut worker] = [0, 1].map(|n| connect(&cluster, n));
        let id = worker.say("CLIENT ID").number();
        worker.expect("CLIENT SETNAME worker => +OK");
        for (reason, reply) in [("", "nils"), ("ERROR", "-UNBLOCKED")] {
            worker.post("BLPOP jobs 0");
            let list = format!("CLIENT LIST ID {id}");
            until("it blocks", async || operator.say(&list).text().contains("flags=b")).await;
            assert_has(&operator.say(&list).text(), &["name=worker", "cmd=blpop"]);
            operator.expect(&format!("CLIENT UNBLOCK {id} {reason} => :1"));
            assert!(worker.replies(1)[0].starts_with(reply));
        }
        operator.expect(&format!("CLIENT UNBLOCK {id} => :0\nRPUSH jobs 1 => :1\nLLEN jobs => :1"));
        worker.post("CLIENT REPLY OFF\nINCR n\nCLIENT REPLY ON\nCLIENT REPLY SKIP\nINCR n\nINCR n");
        assert_eq!(worker.replies(2), ["+OK", ":3"]);
        assert_eq!(operator.say("CLIENT LIST").text().lines().count(), 2);
        operator
            .expect("CLIENT KILL TYPE normal => :1\nCLIENT KILL 1.2.3.4:5 => -ERR No such client");
        assert!(worker.ends());
    });
}

#[test]
fn a_login_alone_reaches_any_namespace() {
    run(async {
        let cluster = Cluster::start(Spec::single(Fjall)).await;
        let mut wire = connect(&cluster, 0);
        wire.expect("AUTH default~cache any => +OK\nSELECT 0 => +OK\nSET k v => +OK");
        let client = cluster.client().await;
        assert!(client.with_namespace("cache").get("k").await.unwrap().is_some());
        assert!(client.get("k").await.unwrap().is_none());
    });
}

#[test]
#[ignore = "needs Valkey; run `tests/faults tools`"]
fn with_tools_a_user_sees_only_its_own_namespaces_and_connections() {
    run(async {
        let cluster = Cluster::start(Spec { secure: true, ..Spec::single(Fjall) }).await;
        let shop = User::set(&cluster, "shop", "write:shop").await;
        let other = User::set(&cluster, "other", "write:default").await;
        cluster.command(&["user", "set", "shop", "--default-namespace", "shop"]).succeeded();
        let ca = cluster.path("certs/client/ca.pem");
        let tls = ["--tls", "--cacert", &ca, "--no-auth-warning"];
        let [shop, other] = [("shop", &shop), ("other", &other)]
            .map(|(name, user)| [&tls[..], &["--user", name, "--pass", &user.password]].concat());
        let say = |login: &[&str], command: &[&str]| {
            let output = cli(&cluster, &[login, command].concat());
            output.stdout + &output.stderr
        };
        until("its own namespace", async || say(&shop, &["SET", "k", "v"]).contains("OK")).await;
        assert_eq!(
            cluster.command(&["get", "k", "--namespace", "shop"]).succeeded().stdout.trim(),
            "v"
        );
        say(&shop, &["EVAL", SLOW_SCRIPT, "0", "private"]);
        assert_has(&say(&shop, &["SLOWLOG", "GET", "-1"]), &["private"]);
        assert_has(&say(&shop, &["INFO", "keyspace"]), &["db0:keys=1,"]);

        let mut subscribing = valkey_program("valkey-cli", &cluster.nodes[0].resp_address());
        subscribing.args(&shop).args(["SUBSCRIBE", "news"]).stdout(Stdio::null());
        let _subscriber = Command::from(subscribing).kill_on_drop(true).spawn().unwrap();
        until("it is listed", async || say(&shop, &["CLIENT", "LIST"]).contains("sub=1")).await;
        for command in [&["SLOWLOG", "GET", "-1"][..], &["INFO", "keyspace"], &["CLIENT", "LIST"]] {
            let seen = say(&other, command);
            assert!(
                ["private", "db0", "shop", other[7]].iter().all(|w| !seen.contains(w)),
                "{seen}"
            );
        }
        assert_eq!(say(&other, &["CLIENT", "KILL", "USER", "shop"]).trim(), "0");
        for command in [
            "MONITOR",
            "SLOWLOG RESET",
            "CONFIG SET notify-keyspace-events KEA",
            "SENTINEL MONITOR m",
        ] {
            assert_has(&say(&other, &Vec::from_iter(command.split(' '))), &["NOPERM"]);
        }
    });
}

#[test]
#[ignore = "needs Valkey and redis_exporter; run `tests/faults tools`"]
fn with_tools_the_exporter_and_the_command_line_show_true_figures() {
    run(async {
        let (cluster, port) = (start().await, reserve_port());
        let (address, listen) =
            (cluster.nodes[0].resp_address(), port.local_addr().unwrap().to_string());
        Wire::connect(&address).call(&["EVAL", THOUSAND_KEYS, "0"]);
        let largest = cli(&cluster, &["--memkeys"]).succeeded();
        assert_has(&largest.stdout, &["Sampled 1000 keys", "list found '\"list\"' has 2"]);
        assert_eq!(largest.stderr, "");

        let mut stat = Command::new("stdbuf");
        stat.args([
            "-oL",
            "valkey-cli",
            "-u",
            &format!("redis://{address}"),
            "--stat",
            "-i",
            "0.1",
        ]);
        let mut stat = stat.stdout(Stdio::piped()).kill_on_drop(true).spawn().unwrap();
        let mut lines = BufReader::new(stat.stdout.take().unwrap()).lines();
        let row =
            async || lines.next_line().await.unwrap().filter(|line| line.starts_with("1000 "));
        let row = until_some("a row with every key", row).await;
        assert!(!row.contains('-') && row.contains('M'), "{row}");

        let mut exporter = Command::new("prometheus-redis-exporter");
        exporter.args(["-redis.addr", &address, "-web.listen-address", &listen]);
        let mut exporter = exporter.stderr(Stdio::piped()).kill_on_drop(true).spawn().unwrap();
        until("it listens", async || std::net::TcpStream::connect(&listen).is_ok()).await;
        let scrape = async || {
            let mut curl = std::process::Command::new("curl");
            let metrics =
                output_of(curl.args(["--noproxy", "*", &format!("http://{listen}/metrics")]));
            Some(metrics.stdout).filter(|text| text.contains("keys{db=\"db0\"} 1000\n"))
        };
        assert_has(
            &until_some("a scrape with every key", scrape).await,
            &[
                "redis_up 1\n",
                "redis_db_keys_expiring{db=\"db0\"} 100\n",
                "redis_commands_total{cmd=\"eval\"} 1\n",
                "redis_exporter_last_scrape_error{err=\"\"} 0\n",
                "redis_memory_used_bytes ",
            ],
        );
        exporter.start_kill().unwrap();
        let log = String::from_utf8(exporter.wait_with_output().await.unwrap().stderr).unwrap();
        assert!(!log.contains("level=error"), "{log}");
    });
}
