//! What the dashboard shows, gathered from the whole cluster. Its shape is the page's own affair.

use std::time::{Duration, Instant};

use bytes::Bytes;
use futures_util::future::join_all;
use ringkeep_client::Client;
use ringkeep_cluster::activity::{Activity, key_as_text};
use ringkeep_cluster::health::assess;
use ringkeep_proto::v1::{self, ClusterMap, Error, MemberState, StatusRequest};
use serde_json::{Value, json};
use tokio::sync::Mutex;

use crate::server::{Services, survey};

/// However many pages are open, the cluster is asked no more often.
const KEPT_FOR: Duration = Duration::from_secs(1);
const ASK_TIMEOUT: Duration = Duration::from_secs(1);
const MAX_LOCKS: usize = 100;
/// Listing a namespace's locks asks every shard.
const MAX_LOCK_CALLS: usize = 2_048;

#[derive(Default)]
pub struct Overview(Mutex<Option<(Instant, Bytes)>>);

impl Overview {
    pub async fn json(&self, services: &Services) -> Result<Bytes, Error> {
        let mut kept = self.0.lock().await;
        if let Some((_, json)) = kept.as_ref().filter(|(at, _)| at.elapsed() < KEPT_FOR) {
            return Ok(json.clone());
        }
        let json = Bytes::from(gather(services).await?.to_string());
        *kept = Some((Instant::now(), json.clone()));
        Ok(json)
    }
}

async fn gather(services: &Services) -> Result<Value, Error> {
    let (map, now) = (services.node.member_of()?.map, crate::server::now());
    let client = services.forwarder.own_client()?.with_timeout(ASK_TIMEOUT);
    let asked = survey(&services.dialer, &map, StatusRequest { with_traffic: true }, ASK_TIMEOUT);
    let (survey, contents, followers) =
        tokio::join!(asked, contents(&client, &map), super::followers::list(services));
    let followers = Vec::from_iter(followers.into_iter().map(|(name, status)| {
        let v1::FollowerStatus { lag_ms, problem, rows, gaps, last_gap } = status;
        json!({
            "name": name,
            "lag_ms": lag_ms,
            "problem": problem,
            "rows": rows,
            "gaps": gaps,
            "last_gap": last_gap,
        })
    }));
    let survey = survey?;
    let report = assess(&map, &survey);
    Ok(json!({
        "at_ms": now.mono.as_millis() as u64,
        "margin": report.tolerates.sentence(),
        "report": report,
        "activity": Activity::of(&map, &survey),
        "ring": ring(&map),
        "followers": followers,
        "contents": contents.unwrap_or_else(|error| json!({ "error": error.message })),
    }))
}

fn ring(map: &ClusterMap) -> Value {
    let active: Vec<_> =
        map.members.iter().filter(|m| m.state() == MemberState::Active).cloned().collect();
    let (nodes, shards) = ringkeep_cluster::ring_order(&active, map.shard_count());
    let addresses: Vec<_> = active.iter().map(|member| &member.address).collect();
    json!({ "addresses": addresses, "nodes": nodes, "shards": shards })
}

async fn contents(client: &Client, map: &ClusterMap) -> Result<Value, Error> {
    let namespaces = client.forward_list_namespaces().await?.namespaces;
    let searched = &namespaces[..namespaces.len().min(MAX_LOCK_CALLS / map.shards.len())];
    let lists = join_all(searched.iter().map(|v1::Namespace { name, .. }| {
        let (namespace, limit) = (name.clone(), MAX_LOCKS as u32);
        client.forward_list_locks(v1::ListLocksRequest { namespace, limit, ..Default::default() })
    }));
    let (mut locks, mut more_locks) = (Vec::new(), searched.len() < namespaces.len());
    for (namespace, list) in searched.iter().zip(lists.await) {
        let list = list?;
        more_locks |= list.next_name.is_some() || locks.len() + list.locks.len() > MAX_LOCKS;
        let room = MAX_LOCKS - locks.len();
        locks.extend(list.locks.iter().take(room).map(|lock| {
            let first = lock.holders.first().cloned().unwrap_or_default();
            json!({
                "namespace": namespace.name,
                "name": key_as_text(&namespace.name, &lock.name),
                "holder": first.label,
                "age_ms": first.age_ms,
                "holders": lock.holder_count,
                "waiters": lock.waiter_count,
            })
        }));
    }
    let show = |namespace: &v1::Namespace| {
        let settings = namespace.settings.unwrap_or_default();
        json!({
            "name": namespace.name,
            "policy": if settings.policy() == v1::Policy::Cache { "cache" } else { "store" },
            "max_bytes": settings.max_bytes,
            "keys": namespace.keys,
            "bytes": namespace.bytes,
        })
    };
    let namespaces: Vec<_> = namespaces.iter().map(show).collect();
    Ok(json!({ "namespaces": namespaces, "locks": locks, "more_locks": more_locks }))
}
