//! What the dashboard shows, gathered from the whole cluster. Its shape is the page's own affair.

use std::time::{Duration, Instant};

use bytes::Bytes;
use ringkeep_cluster::activity::Activity;
use ringkeep_cluster::health::assess;
use ringkeep_proto::v1::{
    ClusterMap, Error, ErrorCode, FollowerStatus, MemberState, StatusRequest,
};
use serde_json::{Value, json};
use tokio::sync::Mutex;

use super::contents::{self, LockSearch};
use super::followers;
use crate::server::Services;
use crate::server::survey;

/// However many pages are open, the cluster is asked no more often.
const KEPT_FOR: Duration = Duration::from_secs(1);
const ASK_TIMEOUT: Duration = Duration::from_secs(1);

#[derive(Default)]
pub struct Overview(Mutex<State>);

#[derive(Default)]
struct State {
    /// The latest overview, and when it was finished.
    kept: Option<(Instant, Bytes)>,
    lock_search: LockSearch,
}

impl Overview {
    pub async fn json(&self, services: &Services) -> Result<Bytes, Error> {
        let mut state = self.0.lock().await;
        if let Some((_, json)) = state.kept.as_ref().filter(|(at, _)| at.elapsed() < KEPT_FOR) {
            return Ok(json.clone());
        }
        let json = Bytes::from(gather(services, &mut state.lock_search).await?.to_string());
        state.kept = Some((Instant::now(), json.clone()));
        Ok(json)
    }
}

async fn gather(services: &Services, lock_search: &mut LockSearch) -> Result<Value, Error> {
    let (map, now) = (services.node.member_of()?.map, crate::server::now());
    // Its map gets no more updates, so any verdict would be of a cluster that has moved on.
    let own = map.member(services.node.id).ok_or_else(|| {
        Error::new(ErrorCode::Unavailable, "this node was removed from its cluster")
    })?;
    let client = services.forwarder.own_client()?.with_timeout(ASK_TIMEOUT);
    let (survey, contents, followers) = tokio::join!(
        survey(&services.dialer, &map, StatusRequest { with_traffic: true }, ASK_TIMEOUT),
        contents::gather(&client, map.shard_count(), lock_search),
        followers::try_list(services),
    );
    let survey = survey?;
    let report = assess(&map, &survey);
    Ok(json!({
        "at_ms": now.mono.as_millis() as u64,
        "served_by": own.address,
        "margin": report.tolerates.sentence(),
        "report": report,
        "activity": Activity::of(&map, &survey),
        "ring": ring(&map),
        "followers": followers.map(|all| Vec::from_iter(all.into_iter().map(show_follower))),
        "contents": contents,
    }))
}

fn show_follower((name, status): (String, FollowerStatus)) -> Value {
    let FollowerStatus { lag_ms, problem, rows, gaps, last_gap } = status;
    json!({
        "name": name,
        "lag_ms": lag_ms,
        "problem": problem,
        "rows": rows,
        "gaps": gaps,
        "last_gap": last_gap,
    })
}

fn ring(map: &ClusterMap) -> Value {
    let active: Vec<_> =
        map.members.iter().filter(|m| m.state() == MemberState::Active).cloned().collect();
    let (nodes, shards) = ringkeep_cluster::ring_order(&active, map.shard_count());
    let addresses: Vec<_> = active.iter().map(|member| &member.address).collect();
    json!({ "addresses": addresses, "nodes": nodes, "shards": shards })
}
