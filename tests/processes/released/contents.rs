//! Something of every kind that a cluster stores. A release's files never change, so what a later one
//! adds gets functions of its own.

use std::time::Duration;

use ringkeep_client::{Client, ErrorCode, Lease, LockGuard, Policy, Tls};
use ringkeep_proto::slot::shard_of;
use ringkeep_proto::v1::{self, CutStep};

use crate::harness::{Cluster, PATIENCE, until};
use crate::operations::User;
use crate::redis::Wire;

const CENTURY: Duration = Duration::from_secs(99 * 365 * 24 * 3_600);
/// Outlasts the wait for a checkpoint.
const BRIEF_MS: u32 = 30_000;
const BINARY: &[u8] = b"\0\xff\r\n";
const SWEPT_LATER: usize = 600;

fn redis(cluster: &Cluster) -> Wire {
    Wire::connect(&cluster.nodes[0].resp_address())
}

fn items() -> impl Iterator<Item = String> {
    (0..200).map(|number| number.to_string())
}

async fn text(client: &Client, key: &str) -> Option<String> {
    let record = client.get(key.to_owned()).await.unwrap()?;
    Some(String::from_utf8(record.value.into()).unwrap())
}

/// What a backup has too.
pub async fn write_lasting(cluster: &Cluster) {
    let client = cluster.client().await;
    client.put("plain", "first").await.unwrap();
    client.put("large", "0123456789".repeat(10_000)).await.unwrap();
    client.with_namespace("other").put(BINARY, BINARY).ttl(CENTURY).await.unwrap();
    client.set_namespace("other", Policy::Store, Some(1 << 30)).await.unwrap();
    for number in 0..SWEPT_LATER {
        client.put(format!("{{gone}}{number}"), "").await.unwrap();
    }
    client.delete_prefix("{gone}").await.unwrap();

    let build = client.bloom_filter("seen").rebuild(100, 0.000_001).await.unwrap();
    build.add_many(items().take(100)).await.unwrap();
    build.finish().await.unwrap();
    redis(cluster).expect(
        "HSET hash a 1 b 2 => :2
         SADD set x y => :2
         RPUSH list 1 3 => :2
         LINSERT list BEFORE 3 2 => :3
         INCRBY counter 41 => :41",
    );
}

/// Enough that a collection is not packed, and a tree has inner nodes.
const LARGE: usize = 1_000;
const LIBRARY: &str =
    "#!lua name=frozen\nredis.register_function('answer', function() return 42 end)";

/// The kinds that came with feature level 2, each small and large. A backup has them too.
pub fn write_level_2(cluster: &Cluster) {
    let (mut wire, century_s) = (redis(cluster), CENTURY.as_secs());
    for n in 1..=LARGE {
        wire.expect(&format!(
            "HSET large:hash field{n} {n} => :1
             SADD large:set member{n} => :1
             RPUSH large:list item{n} => :{n}
             ZADD large:sorted {n} member{n} => :1
             XADD large:stream {n}-1 number {n} => {n}-1"
        ));
    }
    wire.expect(&format!(
        "ZADD sorted 1.5 a -2 b => :2
         GEOADD places 13.361389 38.115556 Palermo => :1
         XADD stream 1-1 job first => 1-1
         XGROUP CREATE large:stream workers 0 => +OK
         XREADGROUP GROUP workers one COUNT 3 STREAMS large:stream > => [[large:stream...
         XACK large:stream workers 2-1 => :1
         SETBIT bitmap 1000000 1 => :0
         PFADD visitors a b c => :1
         BF.ADD filter a => :1
         HSET expiring a 1 b 2 => :2
         HEXPIRE expiring {century_s} FIELDS 1 a => [:1]
         HEXPIRE large:hash {century_s} FIELDS 1 field7 => [:1]"
    ));
    assert_eq!(wire.call(&["FUNCTION", "LOAD", LIBRARY]).text(), "frozen");
}

pub fn check_level_2(cluster: &Cluster) {
    redis(cluster).expect(&format!(
        "HLEN large:hash => :{LARGE}
         HGET large:hash field777 => 777
         SMISMEMBER large:set member777 other => [:1 :0]
         LINDEX large:list 776 => item777
         ZRANK large:sorted member777 => :776
         XRANGE large:stream 777 777 => [[777-1 [number 777]]]
         XPENDING large:stream workers => [:2 1-1 3-1 [[one 2]]]
         ZRANGE sorted 0 -1 WITHSCORES => [b -2 a 1.5]
         GEOHASH places Palermo => [sqc8b49rny0]
         XRANGE stream - + => [[1-1 [job first]]]
         BITPOS bitmap 1 => :1000000
         PFCOUNT visitors => :3
         BF.MEXISTS filter a b => [:1 :0]
         HPERSIST expiring FIELDS 2 a b => [:1 :-1]
         HPERSIST large:hash FIELDS 2 field7 field8 => [:1 :-1]
         FCALL answer 0 => :42"
    ));
}

/// Needs TLS, which the other steps go without, since they use the Redis port.
pub async fn write_user(cluster: &Cluster) {
    let user = User::set(cluster, "app", "read:other").await;
    cluster.client().await.put("password", user.password).await.unwrap();
}

pub async fn check_user(cluster: &Cluster) {
    let password = text(&cluster.client().await, "password").await.unwrap();
    let tls = Tls::from_dir(cluster.scratch("certs/client")).unwrap();
    let user = Client::builder().timeout(PATIENCE).tls(tls).user("app", &password);
    let client = user.connect(cluster.addresses()).await.unwrap();
    assert!(client.with_namespace("other").get(BINARY).await.unwrap().is_some());
    assert_eq!(client.get("plain").await.unwrap_err().code(), ErrorCode::PermissionDenied);
}

fn loaded(row: Option<u32>) -> std::io::Result<Option<u32>> {
    Ok(row)
}

/// What only the log has.
pub async fn write_last(cluster: &Cluster) {
    redis(cluster).expect(
        "MSET plain second last written => +OK
         HSET hash c 3 => :1
         INCR counter => :42",
    );
}

pub async fn check_lasting(cluster: &Cluster) {
    let client = cluster.client().await;
    assert_eq!(text(&client, "plain").await.unwrap(), "second");
    assert_eq!(text(&client, "last").await.unwrap(), "written");
    assert_eq!(text(&client, "large").await.unwrap(), "0123456789".repeat(10_000));
    assert_eq!(text(&client, "{gone}7").await, None);
    let other = client.with_namespace("other");
    assert_eq!(other.get(BINARY).await.unwrap().unwrap().value, BINARY);
    assert!(other.ttl(BINARY).await.unwrap().unwrap() > CENTURY / 2);
    let namespaces = client.list_namespaces().await.unwrap();
    let other = namespaces.iter().find(|namespace| namespace.name == "other").unwrap();
    assert_eq!((other.policy, other.max_bytes, other.keys), (Policy::Store, Some(1 << 30), 1));

    let seen = client.bloom_filter("seen").may_contain_many(items()).await.unwrap();
    assert_eq!(seen, [[true; 100], [false; 100]].concat());
    redis(cluster).expect(
        "HMGET hash a b c => [1 2 3]
         HLEN hash => :3
         SMISMEMBER set x y z => [:1 :1 :0]
         LRANGE list 0 -1 => [1 2 3]
         GET counter => 42",
    );
}

/// What a backup leaves out: cached rows, and all that is under way when the node is killed.
pub async fn write_passing(cluster: &Cluster) -> (Lease, LockGuard) {
    let (client, brief) = (cluster.client().await, Duration::from_millis(BRIEF_MS.into()));
    let cache = client.cache().with_ttl(CENTURY).with_jitter(0.0).with_tags(["tag"]);
    cache.with_not_found_ttl(CENTURY).get_or_load("absent", async || loaded(None)).await.unwrap();
    cache.get_or_load("cached", async || loaded(Some(7))).await.unwrap();
    let lease = client.lease(brief).await.unwrap();
    lease.put("ephemeral", "here").await.unwrap();
    let guard = client.lock("lock").ttl(brief).await.unwrap();
    client.put("token", guard.token().to_string()).await.unwrap();
    redis(cluster).expect(&format!(
        "RK.GET loading {BRIEF_MS} => [+LOAD...
         RK.HOLD held {BRIEF_MS} => :..."
    ));

    let shard = |key: &str| shard_of(key.as_bytes(), cluster.map.shard_count());
    for step in [CutStep::Pause, CutStep::Resume] {
        let cut = v1::CutRequest { cut: 1, step: step.into(), pause_ms: 10_000 };
        client.wire().call_shard::<v1::CutResponse>(shard("plain"), cut.into()).await.unwrap();
    }
    client.put("plain", "changed since the cut").await.unwrap();

    // Committed, and not yet finished on one of its shards.
    let part = |key: &'static str| {
        let put = v1::PutRequest { key: key.into(), value: "both".into(), ..Default::default() };
        Some(v1::TxnRequest { success: vec![put.into()], ..Default::default() })
    };
    let (primary, other) = (shard("{a}decided"), shard("{b}prepared"));
    assert_ne!(primary, other);
    let (attempt, ttl_ms) = (1, BRIEF_MS);
    let prepare = v1::PrepareRequest {
        attempt,
        primary,
        part: part("{b}prepared"),
        ttl_ms,
        ..Default::default()
    };
    let prepared: v1::PrepareResponse =
        client.wire().call_shard(other, prepare.into()).await.unwrap();
    let decide = v1::DecideRequest {
        attempt,
        part: part("{a}decided"),
        participants: vec![other],
        deadline_us: prepared.deadline_us,
        guards_hold: true,
        success_room: Some(1_000),
        failure_room: Some(1_000),
        ..Default::default()
    };
    client.wire().call_shard::<v1::DecideResponse>(primary, decide.into()).await.unwrap();
    (lease, guard)
}

pub async fn check_passing(cluster: &Cluster) {
    let client = cluster.client().await;
    let (cache, load) = (client.cache(), async || loaded(Some(0)));
    assert_eq!(cache.get_or_load("absent", load).await.unwrap(), None);
    assert_eq!(cache.get_or_load("cached", load).await.unwrap(), Some(7));
    for key in ["{a}decided", "{b}prepared"] {
        assert_eq!(text(&client, key).await.unwrap(), "both");
    }
    let old_token: u64 = text(&client, "token").await.unwrap().parse().unwrap();
    let guard = client.lock("lock").wait(PATIENCE).await.unwrap();
    assert!(guard.token() > old_token);
    guard.release().await.unwrap();
    until("the lease to end", async || text(&client, "ephemeral").await.is_none()).await;
    for key in ["loading", "held"] {
        let ask = async || format!("{:?}", redis(cluster).say(&format!("RK.GET {key} 100")));
        until("a new ticket", async || ask().await.starts_with("[+LOAD")).await;
    }
}
