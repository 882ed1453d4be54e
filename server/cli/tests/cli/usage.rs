//! Wrong usage, settings, and what `serve` refuses.

use std::fs;
use std::net::TcpListener;

use rustix::process::Signal;
use tempfile::TempDir;

use crate::harness::*;

#[test]
fn wrong_usage_has_status_2_and_a_remedy() {
    let nowhere = free_address();
    for (line, says) in [
        ("putt k v", "'put'"),
        ("put k", "<VALUE>"),
        ("put k v --tll 1s", "--ttl"),
        ("put k v --ttl 30", "a unit"),
        ("put k v --ttl 0s", "at least 1ms"),
        ("put k v --ttl 101years", "100 years"),
        ("put k v --ttl 99999999999999999999s", "100 years"),
        ("put k v --if-absent --if-version 1", "cannot be used with"),
        ("get k --namespace a/b", "not a namespace name"),
        ("get ! --key-base64", "not base64"),
        ("incr k 9223372036854775808", "9223372036854775807"),
        ("del --prefix", "<KEY>"),
        ("del k --all", "cannot be used with"),
        ("put k v --fence 7", "NAME=TOKEN"),
        ("incr k --fence job=", "RINGKEEP_FENCING_TOKEN"),
        ("del --prefix k --fence job=7", "cannot be used with"),
        ("ttl k --fence job=7", "for writes"),
        ("lock job", "<COMMAND>"),
        ("lock job true", "-- <COMMAND>"),
        ("lock job --ttl 0s -- true", "100ms to 24h"),
        ("lock job --ttl 25h -- true", "100ms to 24h"),
        ("lock job --wait 5 -- true", "a unit"),
        ("lock job --wait 5s --no-wait -- true", "cannot be used with"),
        ("lock job --max-hold 0s -- true", "at least 1ms"),
        ("lock job --semaphore 0 -- true", "from 1 to"),
        ("lock job --semaphore 2 --shared -- true", "cannot be used with"),
        ("lock job --permits 2 -- true", "--semaphore"),
        ("lock job --semaphore 2 --permits 3 -- true", "size of 2"),
        ("locks break", "<NAME>"),
        ("locks break job --token 0", "give a token"),
        ("watch --key", "<PREFIX>"),
        ("watch k --cursor !", "watch --json"),
        ("watch k --cursor AAAA --list", "cannot be used with"),
        ("watch k --limit 0", "--limit"),
        ("serve --listen 127.0.0.1:0", "RINGKEEP_DATA_DIR"),
        ("serve --engine rocks", "fjall or sled"),
        ("serve --memory 256", "with the unit"),
        ("serve --listen 7400", "HOST:PORT"),
        ("cluster init 127.0.0.1 --replicas 1", "HOST:PORT"),
        ("cluster init --replicas 2", "1, 3 or 5"),
        ("cluster init --shards 1025", "1 to 1024"),
    ] {
        let line = format!("--endpoints {nowhere} {line}");
        ringkeep(&line).run().fails(2, says);
        assert_eq!(ringkeep(&format!("--json {line}")).run().error(2)["kind"], "usage", "{line}");
    }
    ringkeep("del --prefix --endpoints").args([&nowhere, ""]).run().fails(2, "del --all");
    ringkeep("lock --endpoints").args([&nowhere, "", "--", "true"]).run().fails(2, "lock's name");
    ringkeep("cluster init").arg(&nowhere).run().fails(2, "3 replicas need 3 nodes");
    ringkeep("cluster init").args([&nowhere; 3]).run().fails(2, "listed twice");
}

#[test]
fn help_and_completions_need_no_cluster() {
    assert!(ringkeep("--help").run().ok().contains("Exit status"));
    assert!(ringkeep("--version").run().ok().contains(env!("CARGO_PKG_VERSION")));
    for shell in ["bash", "zsh", "fish"] {
        let script = ringkeep("completions").arg(shell).run().ok();
        assert!(script.contains("if-absent") && script.contains("endpoints"), "{shell}");
        assert!(!script.contains("supervise"), "{shell}");
    }
}

#[test]
fn no_reachable_node_is_a_refusal_that_names_the_endpoints() {
    let nowhere = free_address();
    let keys = ["get k", "put k v", "scan", "export -", "bench", "watch k"];
    let others = ["lock job -- echo ran", "locks", "cluster status", "cluster verify"];
    for line in keys.into_iter().chain(others) {
        let line = format!("--endpoints {nowhere} {line}");
        ringkeep(&line).run().fails(3, &nowhere);
        let error = ringkeep(&format!("--json {line}")).run().error(3);
        assert_eq!((&error["kind"], &error["code"]), (&"refused".into(), &"unavailable".into()));
    }
    ringkeep("cluster init --replicas 1 --timeout 300ms").arg(&nowhere).run().fails(3, &nowhere);
}

#[test]
fn a_flag_beats_a_variable_which_beats_the_file() {
    let (dir, [file, variable, flag]) = (TempDir::new().unwrap(), [(); 3].map(|()| free_address()));
    let config = dir.path().join("ringkeep.toml");
    fs::write(&config, format!("\u{feff}# Settings\r\n\r\nendpoints = [\"{file}\"]\r\n")).unwrap();
    let mut get = ringkeep("get k");
    get.env("RINGKEEP_CONFIG", &config).run().fails(3, &file);
    get.env("RINGKEEP_ENDPOINTS", &variable).run().fails(3, &variable);
    get.args(["--endpoints", &flag]).run().fails(3, &flag);

    fs::write(&config, "timeuot = '1s'").unwrap();
    get.run().fails(2, "did you mean \"timeout\"");
    get.args(["--config", "absent.toml"]).current_dir(&dir).run().fails(2, "absent.toml");
    get.env("RINGKEEP_NAMESPCE", "a").run().fails(2, "did you mean RINGKEEP_NAMESPACE");
}

#[test]
fn serve_takes_its_settings_from_a_file_and_stops_on_a_signal() {
    let dir = TempDir::new().unwrap();
    let settings =
        "data_dir = 'data'\nlisten = '127.0.0.1:0'\nengine = 'sled'\nzone = 'a'\nweight = 2";
    fs::write(dir.path().join("node.toml"), settings).unwrap();
    let mut serve = ringkeep("serve --json --config node.toml --log-level error");
    let node = Running::start(serve.env("RINGKEEP_ZONE", "b").current_dir(&dir));
    let address = node.json()["address"].as_str().unwrap().to_owned();
    ringkeep("cluster status --endpoints").arg(&address).run().fails(3, "cluster init");
    ringkeep("cluster init --replicas 1 --shards 1").arg(&address).run().ok();
    let status = ringkeep("cluster status --json --timeout 60s --endpoints").arg(&address).run();
    let shown = status.json(0)["nodes"][0].take();
    assert_eq!(
        ["engine", "zone", "weight"].map(|f| shown[f].to_string()),
        ["\"sled\"", "\"b\"", "2"]
    );
    assert_eq!(node.stop(Signal::TERM), Some(0));
}

#[test]
fn serve_refuses_what_is_in_use_or_not_its_own() {
    let mut cluster = Cluster::new(1);
    cluster.run("put k v").ok();
    let (data, other) = (cluster.dir.path().join("0"), cluster.dir.path().join("other"));
    let taken = TcpListener::bind("127.0.0.1:0").unwrap();
    let taken = taken.local_addr().unwrap().to_string();
    serve(&other, &taken).run().fails(3, &taken);
    serve(&data, &free_address()).run().fails(3, "in use");

    assert_eq!(cluster.nodes[0].take().unwrap().stop(Signal::INT), Some(0));
    cluster.serve(0).args(["--engine", "sled"]).run().fails(3, "fjall");
    cluster.serve(0).args(["--cluster-id", "00000000000000ab"]).run().fails(3, "00000000000000ab");
    cluster.restart(0);
    assert_eq!(cluster.run("get k").ok(), "v\n");
}

#[test]
fn a_path_that_no_shell_has_expanded_is_refused_unless_it_exists() {
    let (dir, nowhere) = (TempDir::new().unwrap(), free_address());
    let command = |line: &str| {
        let mut command = ringkeep(&format!("{line} --endpoints {nowhere}"));
        command.current_dir(&dir);
        command
    };
    let serve = "serve --listen 127.0.0.1:0 --log-level error";
    for (path, cause) in [
        ("~/data", "home directory"),
        ("$HOME/data", "$VARIABLE"),
        ("data/${USER}", "$VARIABLE"),
        ("\"data\"", "quotes"),
        ("data\r", "white space"),
    ] {
        fs::write(dir.path().join("node.toml"), format!("data_dir = {path:?}")).unwrap();
        command(serve).args(["--config", "node.toml"]).run().fails(2, cause);
        command(serve).env("RINGKEEP_DATA_DIR", path).run().fails(2, cause);
        command(serve).args(["--data-dir", path]).run().fails(2, cause);
    }
    for line in [
        "dev --dir=~/x",
        "certs ~/x",
        "export ~/x",
        "import ~/x",
        "backup ~/x",
        "restore ~/x",
        "cluster recover ~/x",
        "follow ~/x",
        "get k --config=~/x",
        "get k --tls-dir=~/x",
        "get k --password-file=~/x",
        &format!("import redis://{nowhere} --redis-password-file=~/x"),
    ] {
        command(line).run().fails(2, "home directory");
    }
    for variable in ["RINGKEEP_CONFIG", "RINGKEEP_TLS_DIR", "RINGKEEP_PASSWORD_FILE"] {
        command("get k").env(variable, "~/x").run().fails(2, "home directory");
    }
    assert_eq!(fs::read_dir(&dir).unwrap().count(), 1);

    fs::create_dir_all(dir.path().join("~/data")).unwrap();
    listening(command(serve).arg("--data-dir=~/data"));
}
