//! A backup comes back whole in a cluster of another shape, or not at all.

use std::fs;
use std::time::Duration;

use ringkeep_client::{ErrorCode, Policy};
use ringkeep_storage::EngineKind::{Fjall, Sled};

use super::User;
use crate::harness::{Cluster, Ledger, Link, Node, Spec, Writers, ringkeep, run, until};

const HOUR: Duration = Duration::from_secs(3_600);

#[test]
fn a_restore_keeps_what_was_stored_and_outbids_every_token() {
    run(async {
        let old = Cluster::start(Spec { secure: true, ..Spec::small(Fjall) }).await;
        let (client, mut ledger) = (old.client().await, Ledger::default());
        ledger.write(&client, 3_000, 100).await;
        ledger.write(&client, 1, 8 << 20).await;
        client.with_namespace("other").put(b"\0\xff", "").ttl(HOUR).await.unwrap();
        client.set_namespace("prices", Policy::Cache, Some(1 << 30)).await.unwrap();
        client.with_namespace("prices").put("tea", "an old price").await.unwrap();
        let build = client.bloom_filter("seen").rebuild(100_000, 0.001).await.unwrap();
        build.add_many((0..1_000).map(|n| n.to_string())).await.unwrap();
        build.finish().await.unwrap();
        let lease = client.lease(HOUR).await.unwrap();
        lease.put("ephemeral", "v").await.unwrap();
        let user = User::set(&old, "app", "read:default").await;
        let (held, cursor) =
            (client.lock("lock").await.unwrap(), client.watch("k").await.unwrap().cursor());

        let (file, beside) = (old.path("backup"), Ledger::default());
        let writers = Writers::start(&beside, &client.with_namespace("busy"), 100);
        writers.advance(10).await;
        old.command(&["backup", &file]).succeeded();
        writers.stop().await;
        held.release().await.unwrap();
        let later_token = client.lock("lock").await.unwrap().token();

        let new = Cluster::start(Spec { shards: 7, secure: true, ..Spec::single(Sled) }).await;
        let client = new.client().await;
        let (whole, damaged) = (fs::read(&file).unwrap(), new.path("damaged"));
        let mut flipped = whole.clone();
        flipped[whole.len() * 9 / 10] ^= 1;
        for bytes in [&flipped[..], &whole[..whole.len() - 1], &whole[..whole.len() / 2], b""] {
            fs::write(&damaged, bytes).unwrap();
            new.command(&["restore", &damaged]).assert_failed(3, "cannot use the backup");
            ringkeep(&["backup", "--check", &damaged]).assert_failed(3, "cannot use the backup");
        }
        new.command(&["restore", &file, "--dry-run"]).succeeded();
        assert!(
            client.list_namespaces().await.unwrap().iter().all(|namespace| namespace.keys == 0)
        );

        // What an interrupted restore leaves: its marker, and some of the keys.
        let checksum = whole[whole.len() - 32..].to_vec();
        client.with_namespace("_restore").put("unfinished", checksum).await.unwrap();
        client.put("ledger/0", "to be written again").await.unwrap();
        assert_eq!(new.report()["health"], "degraded");
        new.command(&["backup", &damaged]).assert_failed(3, "a restore is unfinished");
        new.command(&["restore", &file]).succeeded();
        new.command(&["restore", &file]).assert_failed(3, "not empty");
        ledger
            .check(
                &user
                    .builder()
                    .tls(super::anonymous(&new).tls.unwrap().into())
                    .connect(new.addresses())
                    .await
                    .unwrap(),
            )
            .await;
        let ttl = client.with_namespace("other").ttl(b"\0\xff").await.unwrap().unwrap();
        assert!(HOUR / 2 < ttl && ttl < HOUR, "{ttl:?}");
        let namespaces = client.list_namespaces().await.unwrap();
        let prices = namespaces.iter().find(|namespace| namespace.name == "prices").unwrap();
        assert_eq!((prices.policy, prices.max_bytes), (Policy::Cache, Some(1 << 30)));
        assert_eq!(client.with_namespace("prices").get("tea").await.unwrap(), None);
        let filter = client.bloom_filter("seen");
        let seen = filter.may_contain_many((0..2_000).map(|n| n.to_string())).await.unwrap();
        assert_eq!(seen, [[true; 1_000], [false; 1_000]].concat());
        assert_eq!(client.get("ephemeral").await.unwrap(), None);

        assert!(client.lock("lock").try_acquire().await.unwrap().unwrap().token() > later_token);
        let resumed = async { client.watch("k").after(cursor).await?.next().await };
        assert_eq!(resumed.await.unwrap_err().code(), ErrorCode::Resync);
    });
}

#[test]
fn one_survivor_of_three_gives_a_new_cluster() {
    run(async {
        let mut old = Cluster::start(Spec::small(Fjall)).await;
        let mut ledger = Ledger::default();
        ledger.write(&old.client().await, 1_000, 100).await;
        old.converge().await;
        old.kill_all();
        old.nodes[1].start();
        until("the loss to be reported", async || old.report()["health"] == "unavailable").await;
        assert!(old.report()["next_steps"].to_string().contains("cluster recover"));

        let file = old.path("salvage");
        let recovered = old.command(&["cluster", "recover", &file]).succeeded();
        assert!(recovered.stdout.contains("may be missing"), "{recovered:?}");
        let new = Cluster::start(Spec::single(Fjall)).await;
        let restored = new.command(&["restore", &file]).succeeded();
        assert!(restored.stderr.contains("taken from a survivor"), "{restored:?}");
        ledger.check(&new.client().await).await;
    });
}

#[test]
fn nodes_that_cannot_reach_each_other_are_recovered_whole_from_where_they_listen() {
    run(async {
        let mut old = Cluster::start(Spec::small(Fjall)).await;
        let mut ledger = Ledger::default();
        ledger.write(&old.client().await, 1_000, 100).await;
        // Nothing gets through at the addresses that they advertise.
        old.kill_all();
        (0..3).for_each(|node| old.isolate(node));
        old.set_client_links(Link::Cut);
        old.start_stopped();

        let file = old.path("salvage");
        let listening = Vec::from_iter(old.nodes.iter().map(Node::listen_address)).join(",");
        let recovered =
            ringkeep(&["cluster", "recover", &file, "--endpoints", &listening]).succeeded();
        let said = recovered.stderr + &recovered.stdout;
        assert!(!said.contains("lost") && !said.contains("missing"), "{said}");
        let new = Cluster::start(Spec::single(Fjall)).await;
        new.command(&["restore", &file]).succeeded();
        ledger.check(&new.client().await).await;
    });
}
