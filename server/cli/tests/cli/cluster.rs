//! `cluster init`, `status` and `verify`, and clients of a cluster that is not whole.

use std::process::Command;
use std::{fs, thread};

use crate::harness::*;

#[test]
fn inits_wait_for_the_nodes_and_agree() {
    let mut cluster = Cluster::unformed(3);
    cluster.nodes[2] = None;
    let inits = [(); 3].map(|()| {
        let mut init = cluster.init("--shards 4 --json");
        thread::spawn(move || init.run().json(0))
    });
    cluster.restart(2);
    let results = inits.map(|init| init.join().unwrap());
    assert_eq!(results.iter().filter(|result| result["created"] == true).count(), 1);
    cluster.run("put k v").ok();

    let again = cluster.init("--json").run().json(0);
    assert!(results.iter().all(|result| result["cluster_id"] == again["cluster_id"]));
    assert_eq!((&again["created"], &again["shards"]), (&false.into(), &4.into()));
    cluster.init("--shards 8").run().fails(3, "--shards 4");
    cluster.init("--replicas 1").run().fails(3, "--replicas 3");
    assert_eq!(cluster.run("get k").ok(), "v\n");
}

#[test]
fn strangers_are_refused_by_init_and_skipped_by_clients() {
    let (ours, theirs, new) = (Cluster::new(1), Cluster::new(1), Cluster::unformed(1));
    let [ours, theirs, new] = [&ours, &theirs, &new].map(|cluster| &cluster.addresses[0]);
    ringkeep("cluster init").args([ours, theirs]).run().fails(3, "different clusters");
    ringkeep("cluster init").args([ours, new]).run().fails(3, "new node");
    let alias = new.replace("127.0.0.1", "localhost");
    ringkeep("cluster init --replicas 1").args([new, &alias]).run().fails(2, "the same node");
    ringkeep("get k --endpoints").arg(new).run().fails(3, "cluster init");
    for line in ["put k v", "cluster status"] {
        ringkeep(&format!("{line} --timeout 60s --endpoints {},{new},{ours}", free_address()))
            .run()
            .ok();
    }
}

#[test]
fn status_and_verify_follow_a_cluster_from_health_to_no_quorum() {
    let mut cluster = Cluster::new(3);
    cluster.run("put k v").ok();
    eventually("it is healthy", || cluster.run("cluster status --check").code == Some(0));
    let status = cluster.run("cluster status --json").json(0);
    assert_eq!((&status["keys"], status["shards"].as_array().unwrap().len()), (&1.into(), 4));
    assert!(status["nodes"][2]["counters"].is_object());
    assert_eq!(cluster.run("cluster verify --json").json(0)["verdict"], "identical");

    cluster.nodes[0] = None;
    let down = format!("{} is down", cluster.addresses[0]);
    eventually("it is degraded", || {
        let text = cluster.run("cluster status --check").exits(1);
        text.contains("DEGRADED") && text.contains(&down)
    });
    let unverified = format!("{} was not compared", cluster.addresses[0]);
    assert!(cluster.run("cluster verify").exits(3).contains(&unverified));
    cluster.run("put k w").ok();

    fs::remove_dir_all(cluster.dir.path().join("0")).unwrap();
    cluster.restart(0);
    cluster.init("").run().fails(3, "a wiped node is a new node");
    assert!(cluster.run("cluster status").ok().contains("other_node"));

    cluster.nodes[1] = None;
    eventually("it is unavailable", || {
        cluster.run("cluster status --json").json(0)["shards"]
            .as_array()
            .is_some_and(|shards| shards.iter().all(|shard| shard["health"] == "unavailable"))
    });
    assert!(cluster.run("cluster status").ok().contains("no quorum"));
    assert_eq!(cluster.run("get k --timeout 1s --json").error(3)["kind"], "refused");
    let kind = cluster.run("put k x --timeout 1s --json").error(3)["kind"].take();
    assert!(kind == "refused" || kind == "outcome_unknown", "{kind}");
    assert!(["v\n", "w\n"].contains(&&*cluster.run("get k --local").ok()));
}

#[test]
fn a_person_sees_the_plan_and_is_asked_wherever_the_output_goes() {
    let cluster = Cluster::new(1);
    let on_a_terminal = |answer: &[u8]| {
        let (binary, address) = (env!("CARGO_BIN_EXE_ringkeep"), &cluster.addresses[0]);
        let line =
            format!("'{binary}' cluster set --rebuild-after 1h --endpoints {address} 2>/dev/null");
        Command::new("script").env_clear().args(["-qec", &line, "/dev/null"]).feed(answer)
    };
    let rebuild_after = || cluster.run("cluster status --json").json(0)["rebuild_after_ms"].clone();
    let shown = on_a_terminal(b"n\n").exits(3);
    assert!(shown.contains("Plan:") && shown.contains("[y/N]"), "{shown}");
    assert_eq!(rebuild_after(), 600_000);
    on_a_terminal(b"y\n").ok();
    assert_eq!(rebuild_after(), 3_600_000);
}
