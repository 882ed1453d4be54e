//! Whatever can destroy data or let someone in leaves a line, with the user and the address.

use ringkeep_proto::v1::{DeletePrefixRequest, kv_client::KvClient};
use ringkeep_storage::EngineKind::Fjall;
use serde_json::Value;

use crate::harness::{Cluster, Spec, run, until_some};
use crate::operations::User;
use crate::redis::wire::Wire;

fn lines(cluster: &Cluster) -> Vec<String> {
    let log = cluster.nodes[0].log();
    let lines = log.lines().filter_map(|line| serde_json::from_str::<Value>(line).ok());
    let show = |line: Value| {
        assert!(line["address"].as_str().unwrap().starts_with("127.0.0.1:"), "{line}");
        ["event", "user", "subject"].map(|field| line[field].as_str().unwrap()).join(" ")
    };
    lines.filter(|line| line["message"] == "audit").map(show).collect()
}

async fn expect(cluster: &Cluster, expected: &[&str]) {
    let all = async || Some(lines(cluster)).filter(|lines| lines.len() > expected.len());
    let found = until_some("the audit lines", all).await;
    assert!(found[0].starts_with("form_cluster"), "{found:?}");
    assert_eq!(found[1..], *expected);
}

const FLAGS: &[&str] = &["--log-format", "json", "--log-level", "warn"];

#[test]
#[ignore = "run `tests/faults healing`"]
fn logins_users_members_flushes_and_broken_locks_are_logged() {
    run(async {
        let cluster =
            Cluster::start(Spec { secure: true, flags: FLAGS, ..Spec::single(Fjall) }).await;
        let user = User::set(&cluster, "ops", "admin:shop").await;
        let shop = user.builder().namespace("shop").connect(cluster.addresses()).await.unwrap();
        let _held = shop.lock("a\nlock").await.unwrap();
        shop.break_lock("a\nlock", None).await.unwrap();
        shop.delete_prefix("a session's id").await.unwrap();
        shop.with_namespace("denied").delete_prefix("a").await.unwrap_err();
        cluster.command(&["namespace", "flush", "shop"]).succeeded();
        for name in ["ops", "a password in the wrong field"] {
            let dialer = user.dialer.clone().with_user(name, "not the password");
            dialer
                .describe((&cluster.nodes[0].address, None), crate::harness::PATIENCE)
                .await
                .unwrap_err();
        }
        cluster.command(&["cluster", "set", "--rebuild-after", "1s"]).succeeded();
        cluster.command(&["user", "delete", "ops"]).succeeded();
        let expected = [
            "set_user (administrator) ops password admin:shop",
            "break_lock ops shop a\nlock",
            "delete_prefix ops shop",
            "flush (administrator) shop",
            "failed_login ops ",
            "failed_login (unknown) ",
            "change_members (administrator) rebuild after 1000 ms",
            "delete_user (administrator) ops",
        ];
        expect(&cluster, &expected).await;
    });
}

#[test]
#[ignore = "run `tests/faults healing`"]
fn a_flush_is_logged_on_every_port() {
    run(async {
        let cluster = Cluster::start(Spec { flags: FLAGS, ..Spec::single(Fjall) }).await;
        let flush = DeletePrefixRequest {
            namespace: "unary".into(),
            whole_namespace: true,
            ..Default::default()
        };
        KvClient::new(cluster.nodes[0].channel()).delete_prefix(flush).await.unwrap();
        let mut wire = Wire::connect(&cluster.nodes[0].resp_address());
        wire.expect("FLUSHDB => +OK\nSELECT 3 => +OK");
        assert_eq!(wire.call(&["EVAL", "return redis.call('flushdb')", "0"]).marker, b'+');
        expect(&cluster, &["flush (anyone) unary", "flush (anyone) default", "flush (anyone) db3"])
            .await;
    });
}
