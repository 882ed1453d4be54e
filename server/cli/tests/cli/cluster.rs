//! `cluster init`, `status` and `verify`, and clients of a cluster that is not whole.

use std::{fs, thread};

use serde_json::json;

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
fn a_recovery_reads_nodes_at_new_addresses_and_fails_without_a_shard() {
    let mut old = Cluster::unformed(3);
    old.init("--shards 6 --replicas 1").run().ok();
    let keys =
        String::from_iter((100..200).map(|n| format!("{{\"key\":\"{n}\",\"value\":\"v\"}}\n")));
    old.command("import -").feed(keys.as_bytes()).ok();
    old.nodes.fill_with(|| None);
    for node in 0..3 {
        let advertised = std::mem::replace(&mut old.addresses[node], free_address());
        old.nodes[node] = Some(listening(old.serve(node).args(["--advertise", &advertised])));
    }
    let recovered = old.run("cluster recover whole --json").json(0);
    assert_eq!((&recovered["keys"], &recovered["plan"]["lost"]), (&json!(100), &json!([])));
    let (new, file) = (Cluster::new(1), old.dir.path().join("whole"));
    new.command("restore").arg(&file).run().ok();
    assert_eq!(new.run("export -").ok(), keys);

    old.nodes[2] = None;
    let saved = fs::read(&file).unwrap();
    let refused = old.run("cluster recover whole");
    assert!(
        !refused.stderr.contains("lost") && refused.stderr.contains(&old.addresses[2]),
        "{}",
        refused.stderr
    );
    refused.fails(3, "--partial");
    assert!(fs::read(&file).unwrap() == saved);
    let plan = old.run("cluster recover whole --dry-run --json").json(3)["plan"].take();
    assert_eq!((plan["unreached"].as_array().unwrap().len(), &plan["lost"]), (2, &json!([])));
    let partial = old.run("cluster recover part --partial --json").json(0);
    assert!(matches!(partial["keys"].as_u64(), Some(1..100)), "{partial}");
    assert!(old.run("backup --check part").ok().contains("ALL keys there are left out"));

    old.addresses[2].clone_from(&new.addresses[0]);
    old.run("cluster recover whole").fails(2, "different clusters");
}

#[test]
fn a_person_sees_the_plan_and_is_asked_wherever_the_output_goes() {
    let cluster = Cluster::new(1);
    let on_a_terminal =
        |answer| cluster.on_a_terminal("cluster set --rebuild-after 1h 2>/dev/null", answer);
    let rebuild_after = || cluster.run("cluster status --json").json(0)["rebuild_after_ms"].clone();
    let shown = on_a_terminal("n\n").exits(3);
    assert!(shown.contains("Plan:") && shown.contains("[y/N]"), "{shown}");
    assert_eq!(rebuild_after(), 600_000);
    on_a_terminal("y\n").ok();
    assert_eq!(rebuild_after(), 3_600_000);
}
