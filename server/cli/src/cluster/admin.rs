//! Calls to single nodes, each bounded in time, and the survey that asks all members at once.

use std::collections::BTreeMap;
use std::error::Error;
use std::time::Duration;

use futures_util::StreamExt;
use futures_util::future::join_all;
use futures_util::stream::FuturesUnordered;
use ringkeep_proto::HexId;
use ringkeep_proto::limits::MAX_MESSAGE_BYTES;
use ringkeep_proto::v1::admin_client::AdminClient;
use ringkeep_proto::v1::cluster_client::ClusterClient;
use ringkeep_proto::v1::{self, ClusterMap, Member, ReplicaStatus, StatusResponse};
use serde::Serialize;
use tonic::transport::{Channel, Endpoint};

use crate::failure::{Failure, Result};
use crate::output::printable;

/// How long a node may take over one call, where the command would try again anyway.
pub const CALL_TIMEOUT: Duration = Duration::from_secs(3);
pub const POLL_INTERVAL: Duration = Duration::from_millis(100);

/// A node's reply, or in a few words why there is none.
pub type Answer<T> = std::result::Result<T, String>;

async fn call<T>(
    address: &str,
    timeout: Duration,
    rpc: impl AsyncFnOnce(Channel) -> tonic::Result<tonic::Response<T>>,
) -> Answer<T> {
    let attempt = async {
        let endpoint = Endpoint::from_shared(format!("http://{address}"));
        let channel = endpoint.map_err(|e| cause(&e))?.connect().await.map_err(|e| cause(&e))?;
        let response = rpc(channel).await.map_err(|status| match status.source() {
            Some(source) => format!("no gRPC reply: {}", cause(source)),
            None if status.message().is_empty() => status.code().description().into(),
            None => printable(status.message()),
        })?;
        Ok(response.into_inner())
    };
    let late = |_| Err(format!("no answer in {}", humantime::format_duration(timeout)));
    tokio::time::timeout(timeout, attempt).await.unwrap_or_else(late)
}

/// The innermost error, which is the one that says what happened.
fn cause(error: &dyn Error) -> String {
    error.source().map_or_else(|| printable(error.to_string()), cause)
}

fn admin(channel: Channel) -> AdminClient<Channel> {
    AdminClient::new(channel).max_decoding_message_size(MAX_MESSAGE_BYTES)
}

fn checked(map: ClusterMap) -> Answer<ClusterMap> {
    ringkeep_cluster::validate(&map).map(|()| map).map_err(|error| error.to_string())
}

#[derive(Clone)]
pub struct Description {
    pub node: Member,
    pub map: Option<ClusterMap>,
}

pub async fn describe(address: &str, timeout: Duration) -> Answer<Description> {
    let rpc = async |channel| ClusterClient::new(channel).describe(v1::DescribeRequest {}).await;
    let reply = call(address, timeout, rpc).await?;
    let node = reply.node.ok_or("it does not say which node it is")?;
    Ok(Description { node, map: reply.map.map(checked).transpose()? })
}

/// Returns the map that the node has now, which may be another than the one offered.
pub async fn bootstrap(address: &str, map: &ClusterMap) -> Answer<ClusterMap> {
    let request = v1::BootstrapRequest { map: Some(map.clone()) };
    let rpc = async |channel| admin(channel).bootstrap(request).await;
    checked(call(address, CALL_TIMEOUT, rpc).await?.map.ok_or("it returned no map")?)
}

/// Returns the log index at which the group's replicas will hash their state.
pub async fn start_digest(address: &str, group: u32) -> Answer<u64> {
    let rpc = async |channel| admin(channel).start_digest(v1::StartDigestRequest { group }).await;
    Ok(call(address, CALL_TIMEOUT, rpc).await?.index)
}

/// The map of the first endpoint to answer as a member.
pub async fn find_map(endpoints: &[String], timeout: Duration) -> Result<ClusterMap> {
    let ask = async |address| (address, describe(address, timeout).await);
    let mut answers: FuturesUnordered<_> = endpoints.iter().map(String::as_str).map(ask).collect();
    let mut reasons = Vec::new();
    let mut remedy = "check --endpoints, or start a local cluster with `ringkeep dev`";
    while let Some((address, answer)) = answers.next().await {
        match answer {
            Ok(Description { map: Some(map), .. }) => return Ok(map),
            Ok(_) => {
                reasons.push(format!("{address}: not in a cluster yet"));
                remedy = "form one with `ringkeep cluster init ADDR...`";
            }
            Err(reason) => reasons.push(format!("{address}: {reason}")),
        }
    }
    reasons.sort();
    Err(Failure::unavailable(format!("cannot reach a cluster ({}); {remedy}", reasons.join("; "))))
}

/// What was found at a member's address.
#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum NodeState {
    Up,
    Down,
    OtherNode,
    OtherCluster,
    Uninitialized,
}

/// Why a member's own status is missing.
pub struct Absence {
    pub state: NodeState,
    /// Follows the address in a sentence.
    pub reason: String,
}

/// Every member's status, by node id. A stranger's answer is never taken for a member's.
pub struct Survey(BTreeMap<u64, std::result::Result<StatusResponse, Absence>>);

impl Survey {
    pub async fn take(map: &ClusterMap, timeout: Duration) -> Self {
        Self::take_at(map, map.members.iter().map(|member| member.address.as_str()), timeout).await
    }

    /// `addresses` go with the map's members, in order.
    pub async fn take_at(
        map: &ClusterMap,
        addresses: impl Iterator<Item = &str>,
        timeout: Duration,
    ) -> Self {
        let ask = |address| {
            call(address, timeout, async |channel| {
                admin(channel).status(v1::StatusRequest {}).await
            })
        };
        Self::new(map, join_all(addresses.map(ask)).await)
    }

    pub fn new(
        map: &ClusterMap,
        answers: impl IntoIterator<Item = Answer<StatusResponse>>,
    ) -> Self {
        let judge = |member: &Member, answer: Answer<StatusResponse>| {
            let (state, reason) = match answer {
                Err(reason) => (NodeState::Down, format!("is down: {reason}")),
                Ok(status) if ![0, map.cluster_id].contains(&status.cluster_id) => {
                    let cluster = HexId(status.cluster_id);
                    (NodeState::OtherCluster, format!("is a node of another cluster, {cluster}"))
                }
                Ok(status) if status.node_id != member.node_id => {
                    let (found, member) = (HexId(status.node_id), HexId(member.node_id));
                    let remedy = "start it with that member's data directory";
                    (NodeState::OtherNode, format!("is node {found}, not {member}; {remedy}"))
                }
                Ok(status) if status.cluster_id == 0 => {
                    let reason = "has not joined yet; run `ringkeep cluster init` again";
                    (NodeState::Uninitialized, reason.into())
                }
                Ok(mut status) => {
                    status.replicas.sort_by_key(|replica| replica.group);
                    return Ok(status);
                }
            };
            Err(Absence { state, reason })
        };
        Self(map.members.iter().zip(answers).map(|(m, a)| (m.node_id, judge(m, a))).collect())
    }

    /// The node must be a member.
    pub fn node(&self, node_id: u64) -> std::result::Result<&StatusResponse, &Absence> {
        self.0[&node_id].as_ref()
    }

    pub fn replica(&self, node_id: u64, group: u32) -> Option<&ReplicaStatus> {
        let replicas = &self.node(node_id).ok()?.replicas;
        replicas.binary_search_by_key(&group, |replica| replica.group).ok().map(|i| &replicas[i])
    }

    /// The serving replica and its node. Answers are not simultaneous, so the highest term wins.
    pub fn leader(&self, group: u32) -> Option<(u64, &ReplicaStatus)> {
        let replicas = self.0.keys().filter_map(|&node| Some((node, self.replica(node, group)?)));
        replicas.filter(|(_, replica)| replica.serving).max_by_key(|(_, replica)| replica.term)
    }
}

/// The node must be a member.
pub fn address_of(map: &ClusterMap, node_id: u64) -> &str {
    &map.member(node_id).expect("a valid map's replicas are on members").address
}
