//! Credentials that change, certificates that are renewed, and callers that are too many.

use std::fs;
use std::sync::Arc;

use ringkeep_client::{Client, ErrorCode};
use ringkeep_proto::v1::{
    self, Operation, leases_client::LeasesClient, locks_client::LocksClient, put_request::Expiry,
};
use ringkeep_routing::dial::Dialer;
use ringkeep_routing::frames::{self, Purpose};
use ringkeep_routing::tls::{NODE_NAME, Tls};
use ringkeep_storage::EngineKind::Fjall;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio::time::timeout;
use tokio_rustls::TlsConnector;
use tokio_rustls::rustls::pki_types::{CertificateDer, PrivateKeyDer, pem::PemObject};
use tokio_rustls::rustls::{ClientConfig, RootCertStore, crypto};

use super::{User, anonymous};
use crate::harness::{Cluster, PATIENCE, Spec, files, http_get, ringkeep, run, until};

#[test]
fn a_change_of_rights_reaches_open_connections_and_no_secret_is_kept() {
    run(async {
        let spec = Spec { secure: true, flags: &["--log-level", "trace"], ..Spec::small(Fjall) };
        let cluster = Cluster::start(spec).await;
        let app = User::set(&cluster, "app", "write:default").await;
        let client = app.builder().connect(cluster.addresses()).await.unwrap();
        client.put("key", "value").await.unwrap();
        let mut watch = client.watch("key").await.unwrap();
        let elsewhere = client.with_namespace("other").get("key").await;
        assert_eq!(elsewhere.unwrap_err().code(), ErrorCode::PermissionDenied);

        cluster.command(&["user", "set", "app", "--right", "read:default"]).succeeded();
        let fails_with =
            async |code| client.put("other", "v").await.is_err_and(|e| e.code() == code);
        until("the right to go", async || fails_with(ErrorCode::PermissionDenied).await).await;
        client.get("key").await.unwrap();
        let renewed = User::set(&cluster, "app", "write:default").await;
        assert!(fails_with(ErrorCode::Unauthenticated).await);
        let watched = timeout(PATIENCE, watch.next()).await.unwrap();
        assert_eq!(watched.unwrap_err().code(), ErrorCode::Unauthenticated);

        let key = fs::read_to_string(cluster.scratch("certs/node-localhost/key.pem")).unwrap();
        for node in &cluster.nodes {
            let stored = files::list(&node.dir).into_iter().flat_map(|file| fs::read(file).ok());
            let stored: String =
                stored.map(|bytes| String::from_utf8_lossy(&bytes).replace('\0', "")).collect();
            for secret in [&app.password, &renewed.password, key.lines().nth(1).unwrap()] {
                assert!(!node.log().contains(secret) && !stored.contains(secret));
            }
            assert!(!node.log().contains("$argon2") && stored.contains("$argon2id$"));
        }
    });
}

#[test]
fn a_lease_is_of_use_only_to_its_user_and_a_deleted_user_stops_waiting() {
    run(async {
        let cluster = Cluster::start(Spec { secure: true, shards: 1, ..Spec::single(Fjall) }).await;
        let [alice, bob] = [
            User::set(&cluster, "alice", "write:*").await,
            User::set(&cluster, "bob", "write:*").await,
        ];
        let connect =
            async |user: &User| user.dialer.connect(&cluster.nodes[0].address, None).await.unwrap();
        let client = alice.builder().connect(cluster.addresses()).await.unwrap();
        let grant = v1::GrantLeaseRequest {
            ttl_ms: 600_000,
            end_on_disconnect: true,
            ..Default::default()
        };
        let v1::GrantLeaseResponse { lease_id, .. } =
            client.wire().call_shard(0, grant.into()).await.unwrap();

        let (renew, expiry) = (v1::RenewLeaseRequest { lease_id }, Some(Expiry::LeaseId(lease_id)));
        let put = Operation::from(v1::PutRequest { expiry, ..Default::default() });
        let txn = v1::TxnRequest { success: vec![put.clone()], ..Default::default() };
        let other = bob.builder().connect(cluster.addresses()).await.unwrap();
        for operation in [renew.into(), v1::RevokeLeaseRequest { lease_id }.into(), put, txn.into()]
        {
            let outcome = other.wire().forward(operation).await;
            assert_eq!(outcome.error().unwrap().code(), v1::ErrorCode::PermissionDenied);
        }
        other.close().await;

        let _held = client.lock("lock").await.unwrap();
        let acquire = v1::AcquireRequest {
            name: "lock".into(),
            lease: Some(v1::acquire_request::Lease::TtlMs(60_000)),
            wait_ms: 600_000,
            ..Default::default()
        };
        let mut locks = LocksClient::new(connect(&bob).await);
        let waiting = tokio::spawn(async move { locks.acquire(acquire).await });
        let waiters = async || cluster.command(&["locks", "--json"]).json()["waiter_count"].clone();
        until("the waiter to queue", async || waiters().await == 1).await;
        cluster.command(&["user", "delete", "bob"]).succeeded();
        assert_eq!(waiting.await.unwrap().unwrap_err().code(), tonic::Code::Unauthenticated);
        until("the waiter to leave", async || waiters().await == 0).await;
        // By now the other's connection has long closed.
        LeasesClient::new(connect(&alice).await).renew(renew).await.unwrap();
    });
}

/// Trusts the cluster's authority, and shows the certificate in `certs/HOLDER`.
fn connector(cluster: &Cluster, holder: Option<&str>) -> TlsConnector {
    let file = |holder: &str, name: &str| cluster.scratch("certs").join(holder).join(name);
    let mut roots = RootCertStore::empty();
    roots.add(CertificateDer::from_pem_file(file("admin", "ca.pem")).unwrap()).unwrap();
    #[expect(deprecated, reason = "the nodes use ring")]
    let provider = Arc::new(crypto::ring::default_provider());
    let builder = ClientConfig::builder_with_provider(provider);
    let builder =
        builder.with_safe_default_protocol_versions().unwrap().with_root_certificates(roots);
    let config = match holder {
        None => builder.with_no_client_auth(),
        Some(holder) => {
            let chain = vec![CertificateDer::from_pem_file(file(holder, "cert.pem")).unwrap()];
            let key = PrivateKeyDer::from_pem_file(file(holder, "key.pem")).unwrap();
            builder.with_client_auth_cert(chain, key).unwrap()
        }
    };
    Arc::new(config).into()
}

#[test]
fn only_a_nodes_certificate_may_use_frames() {
    run(async {
        let cluster = Cluster::start(Spec { secure: true, shards: 1, ..Spec::single(Fjall) }).await;
        for (holder, refusal) in [
            (None, Some(v1::ErrorCode::Unauthenticated)),
            (Some("admin"), Some(v1::ErrorCode::PermissionDenied)),
            (Some("node-localhost"), None),
        ] {
            for purpose in [Purpose::Raft, Purpose::Calls] {
                let tcp = TcpStream::connect(&cluster.nodes[0].address).await.unwrap();
                let tls = connector(&cluster, holder).connect(NODE_NAME.try_into().unwrap(), tcp);
                let opened = frames::open(Box::new(tls.await.unwrap()), purpose, 0).await;
                assert_eq!(opened.err().map(|error| error.code()), refusal, "{holder:?}");
            }
        }
    });
}

#[test]
fn certificates_are_replaced_while_the_node_runs() {
    run(async {
        let cluster = Cluster::start(Spec { secure: true, ..Spec::single(Fjall) }).await;
        let (node, client) = (&cluster.nodes[0], cluster.client().await);
        client.put("before", "the change").await.unwrap();
        let plain = Client::connect([&node.address]).await.unwrap_err();
        assert!(plain.to_string().contains("TLS"), "{plain}");
        ringkeep(&["certs", &cluster.path("next"), "localhost"]).succeeded();
        let next =
            Dialer::default().with_tls(Some(Tls::from_dir(cluster.scratch("next/admin")).unwrap()));
        let reaches =
            async |dialer: &Dialer| dialer.describe((&node.address, None), PATIENCE).await.is_ok();
        let copy = |file| {
            let [from, to] =
                ["next", "certs"].map(|dir| cluster.scratch(dir).join("node-localhost").join(file));
            fs::copy(from, to).unwrap();
        };

        copy("cert.pem");
        until("the half-made change to be reported", async || {
            let (_, metrics) = http_get(&node.dialer, &node.http_address(), "/metrics").await;
            metrics.contains("ringkeep_tls_reload_failed 1")
        })
        .await;
        assert!(reaches(&node.dialer).await && !reaches(&next).await);

        ["key.pem", "ca.pem"].into_iter().for_each(copy);
        until("the new certificates to be used", async || reaches(&next).await).await;
        assert!(!reaches(&node.dialer).await);
        client.put("on", "the connection that was open").await.unwrap();
    });
}

#[test]
#[ignore = "takes long; run tests/faults lengthy"]
fn lengthy_a_certificate_that_runs_out_is_warned_of_and_then_ends_readiness() {
    run(async {
        let cluster = Cluster::start(Spec { secure: true, ..Spec::single(Fjall) }).await;
        let node = &cluster.nodes[0];
        // It is no longer accepted once it has expired, so these are asked over an open connection.
        let channel = node.dialer.connect(&node.address, None).await.unwrap();
        let mut health = tonic_health::pb::health_client::HealthClient::new(channel);
        let mut is_ready = async || {
            let answer = health.check(tonic_health::pb::HealthCheckRequest::default()).await;
            answer.unwrap().into_inner().status == tonic_health::ServingStatus::Serving as i32
        };
        until("the node to be ready", async || is_ready().await).await;
        assert_eq!(cluster.report()["warnings"], serde_json::json!([]));

        let renew = |valid_for| {
            fs::remove_dir_all(cluster.scratch("certs/node-localhost")).unwrap();
            let dir = cluster.path("certs");
            ringkeep(&["certs", &dir, "localhost", "--valid-for", valid_for]).succeeded();
        };
        renew("20d");
        until("a warning", async || {
            cluster.report()["warnings"].to_string().contains("expires within 20 days")
        })
        .await;
        assert!(is_ready().await);
        renew("8s");
        until("the node to be unready", async || !is_ready().await).await;
        renew("1y");
        until("the node to be ready again", async || is_ready().await).await;
    });
}

#[test]
fn connections_are_bounded_and_idle_unadmitted_ones_shut_no_one_out() {
    run(async {
        let spec = Spec { secure: true, flags: &["--max-connections", "8"], ..Spec::single(Fjall) };
        let cluster = Cluster::start(spec).await;
        let node = &cluster.nodes[0];
        let mut idle = Vec::new();
        for _ in 0..600 {
            idle.push(TcpStream::connect(&node.address).await.unwrap());
        }
        idle[599].write_all(&[0x16, 3, 1, 0xff]).await.unwrap();
        cluster.client().await.put("key", "value").await.unwrap();
        assert_eq!(timeout(PATIENCE, idle[0].read(&mut [0])).await.unwrap().unwrap_or(0), 0);
        drop(idle);

        let (user, mut open) = (User::set(&cluster, "app", "read:default").await, Vec::new());
        let refusal = loop {
            let connection = user.dialer.connect(&node.address, None).await.unwrap();
            match ringkeep_routing::dial::describe_after(connection.clone(), 0).await {
                Ok(_) => open.push(connection),
                Err(status) => break status,
            }
            assert!(open.len() <= 8);
        };
        assert!(refusal.message().contains("--max-connections"), "{refusal}");
        assert_eq!(http_get(&anonymous(&cluster), &node.http_address(), "/livez").await.0, 200);
        cluster.command(&["cluster", "status"]).succeeded();
        open.clear();
        until("a place to be free", async || user.builder().connect([&node.address]).await.is_ok())
            .await;
    });
}

#[test]
fn a_node_that_checks_no_one_stays_on_loopback() {
    let dir = tempfile::tempdir().unwrap();
    let serve = ["serve", "--exit-with-stdin", "--data-dir", dir.path().to_str().unwrap()];
    for ports in [
        ["--listen", "0.0.0.0:0", "--advertise", "127.0.0.1:1"],
        ["--listen", "127.0.0.1:0", "--http-listen", "0.0.0.0:0"],
    ] {
        ringkeep(&[serve, ports].concat()).assert_failed(3, "--insecure");
    }
}
